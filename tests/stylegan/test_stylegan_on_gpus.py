"""`train.py` on two GPUs with its default fast path, against `--plain`."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from counted_graphs import counted_graphs
from PIL import Image
from processes import EMULATED
from ranks_harness import layout
from sklearn.datasets import load_sample_image

from gan_zero import load_weights
from gan_zero.trainer.fast import compiling

pytestmark = pytest.mark.gpu

BATCH = 8
PRESET = f"""
batch: {BATCH}
latent_dim: 8
mapping_layers: 1
channel_base: 64
channel_max: 8
lr: 0.002
ema_kimg: 0.02
ada_kimg: 0.32
target: 0
p: 0.5
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Patches of the two photographs that come with scikit-learn."""
    folder = tmp_path_factory.mktemp("photos")
    (folder / "data").mkdir()
    for name in ("china", "flower"):
        photo = Image.fromarray(load_sample_image(f"{name}.jpg"))
        for index in range(12):
            left, top = 128 * (index % 4), 128 * (index // 4)
            photo.crop((left, top, left + 128, top + 128)).save(folder / "data" / f"{name}-{index}.png")
    (folder / "narrow.yaml").write_text(PRESET)
    return ["--data", folder / "data", "--cfg", folder / "narrow.yaml", "--resolution", 8]


@contextlib.contextmanager
def watched():
    """Gives what ran, once the block has ended. Compiled code draws the random numbers that eager code does."""
    from stylegan2.ops import kernels

    seen = {"compiled": 0, "kernels": set()}

    def backend(graph, example_inputs):
        seen["compiled"] += 1
        return torch._dynamo.lookup_backend("aot_eager" if EMULATED else "inductor")(graph, example_inputs)

    def noting(name, kernel):
        def launch(x, *arguments):
            if x.shape[1] == 8:  # The networks' width, which the check at the start does not use.
                seen["kernels"].add((name, x.dtype, x.is_contiguous(memory_format=torch.channels_last)))
            return kernel(x, *arguments)

        return launch

    torch.compiler.reset()
    launchers = {name: noting(name, getattr(kernels, name)) for name in ("fir", "bias_act", "gate")}
    with (
        mock.patch.object(compiling, "BACKEND", backend),
        mock.patch.multiple(kernels, **launchers),
        torch._inductor.config.patch(fallback_random=True),
        counted_graphs() as seen["replays"],
    ):
        yield seen


def run_train(outdir, iterations, *options):
    import train

    os.environ["XDG_CACHE_HOME"] = str(outdir.parent / "cache")
    ranks = "--devices", layout()["devices"], "--nodes", layout()["num_nodes"], "--workers", 0
    with watched() as seen:
        train.main([*map(str, ("--outdir", outdir, "--kimg", iterations * BATCH / 1000, *ranks, *options))])
    return seen


def trained(checkpoint):
    weights = load_weights(checkpoint)
    return {
        network: torch.cat([tensor.flatten() for name, tensor in weights.items() if name.startswith(network)])
        for network in ("generator", "discriminator")
    }


def distances(found, expected, start):
    """For each network, as a share of the distance that training moved it."""
    return {name: float((found[name] - end).norm() / (end - start[name]).norm()) for name, end in expected.items()}


@pytest.mark.timeout(900)
def test_the_fast_path_trains_like_the_plain_one_saves_resumes_and_generates(ranks, inputs, tmp_path):
    import generate

    pool, run = ranks.on("cuda", 2), "00000-data-narrow"
    pool.run(run_train, tmp_path / "first", 1, *inputs, "--plain", timeout=300)
    start = tmp_path / "first" / run / "last.ckpt"
    for path, options in {"plain": ["--plain"], "fast": []}.items():
        seen = pool.run(run_train, tmp_path / path, 13, "--resume", start, *options, timeout=600)
        print(path, seen)
    fast, plain = (tmp_path / path / run / "last.ckpt" for path in ("fast", "plain"))
    print(
        distances(trained(fast), trained(plain), trained(start)),
        load_weights(fast)["augment.p"],
        load_weights(plain)["augment.p"],
    )
    generate.main(["--network", str(fast), "--seeds", "1", "--outdir", str(tmp_path / "images")])
    assert len(Image.open(tmp_path / "images/seed0001.png").getcolors()) > 32
    assert 0
