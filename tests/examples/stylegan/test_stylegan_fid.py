"""FID across ranks against NumPy and SciPy in one process."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from scipy.linalg import sqrtm
from stylegan2.data import open_dataset
from stylegan2.fid import FID
from stylegan2.networks import build_networks
from stylegan_runs import Patches, write_inputs

pytestmark = pytest.mark.slow


def measure_twice(folder):
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    strategy = DDPStrategy(parallel_devices=[torch.device("cpu")] * 2, cluster_environment=TorchElasticEnvironment())
    torch.manual_seed(0)
    generator, _ = build_networks("tiny", 8)
    fakes = []
    generator.register_forward_hook(lambda _, inputs, images: fakes.append(images))
    dataset = open_dataset(str(folder / "data"))
    metrics = [FID(dataset, Patches(), name="patches", samples=51, batch=8) for _ in range(2)]
    random_state = torch.get_rng_state()
    first = metrics[0].measure(generator, strategy)
    first_fakes = torch.cat(fakes)
    dist.barrier()
    dataset.source.image = None  # the second measurement has to manage with the cache
    second = metrics[1].measure(generator, strategy)
    return first, second, first_fakes, torch.equal(random_state, torch.get_rng_state())


def test_fid_across_ranks_is_the_frechet_distance_and_reuses_the_reals(ranks, tmp_path):
    write_inputs(tmp_path)
    firsts, seconds, fakes, untouched = zip(*ranks(2).run(measure_twice, tmp_path, timeout=120), strict=True)
    assert [len(each) for each in fakes] == [26, 25]
    assert not torch.equal(fakes[0][0], fakes[1][0])
    dataset = open_dataset(str(tmp_path / "data"))
    real = Patches()(torch.stack([dataset[index] for index in range(20)])).numpy()
    fake = Patches()((torch.cat(fakes) * 127.5 + 128).clamp(0, 255).floor()).numpy()
    a, b = np.cov(real.T), np.cov(fake.T)
    expected = np.square(real.mean(0) - fake.mean(0)).sum() + np.trace(a + b - 2 * sqrtm(a @ b).real)
    assert [*firsts, *seconds] == pytest.approx([expected] * 4)
    assert all(untouched)


def test_cache_depends_on_the_images_and_the_resolution(tmp_path):
    write_inputs(tmp_path)

    def cache(**options):
        return FID(open_dataset(str(tmp_path / "data"), **options), Patches(), name="patches").cache

    caches = [cache(), cache(resolution=16)]
    assert cache() == caches[0]
    (tmp_path / "data/0/0.png").unlink()
    assert len({*caches, cache()}) == 3
