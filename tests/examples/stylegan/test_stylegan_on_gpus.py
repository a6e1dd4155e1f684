"""`train.py` on two GPUs with its default fast path, against `--plain`."""

import contextlib
import functools
import os
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from counted_graphs import counted_graphs
from PIL import Image
from processes import EMULATED, ROOT
from ranks_harness import layout
from sklearn.datasets import load_sample_image
from stylegan2 import module
from stylegan2.architecture import DTYPES
from stylegan2.hardware import Hardware
from stylegan2.runs import find_checkpoint, read_checkpoint
from stylegan2.training import build_module

from gan_zero import load_weights
from gan_zero.training import compiling

pytestmark = pytest.mark.gpu

BATCH = 8
NOTHING_FAST = {"compiled": 0, "kernels": set(), "replays": []}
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
    """Gives what ran, once the block has ended."""
    from stylegan2.ops import kernels

    seen = {"compiled": 0, "kernels": set()}

    def backend(graph, example_inputs):
        seen["compiled"] += 1
        return torch._dynamo.lookup_backend("inductor")(graph, example_inputs)

    def noting(name, kernel):
        def launch(x, *arguments):
            if x.shape[1] == 8:  # The networks' width, which the check at the start does not use.
                seen["kernels"].add((name, x.dtype, x.is_contiguous(memory_format=torch.channels_last)))
            return kernel(x, *arguments)

        return launch

    torch.compiler.reset()
    # The penalties come every other iteration, so that a few iterations replay all four graphs.
    schedule = mock.Mock(**{"read_text.return_value": re.sub(r"every: \d+", "every: 2", module.SCHEDULE.read_text())})
    # The interpreter takes as long for a small tile as for a large one.
    tiles = {"TILE_ELEMENTS": 2**13, "MOST_TILE_PIXELS": 2**13} if EMULATED else {}
    launchers = {name: noting(name, getattr(kernels, name)) for name in ("fir", "bias_act", "gate")}
    with (
        mock.patch.object(compiling, "BACKEND", backend),
        mock.patch.multiple(kernels, **tiles, **launchers),
        mock.patch.object(module, "SCHEDULE", schedule),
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


def distance(outdir, reference):
    """Between the ends of two runs, as a share of the distance that training moved the network. The larger of two."""
    start = build_module(read_checkpoint(find_checkpoint(reference))[0], Hardware())
    ends = [load_weights(find_checkpoint(each)) for each in (outdir, reference)]
    shares = []
    for network in start.players:
        names = [name for name, _ in getattr(start, network).named_parameters(network)]
        found, expected, first = (torch.cat([each[n].flatten() for n in names]) for each in (*ends, start.state_dict()))
        shares.append(float((found - expected).norm() / (expected - first).norm()))
    return max(shares)


@pytest.fixture(scope="module")
def plain(ranks, inputs, tmp_path_factory):
    """The folders of runs with `--plain`, by precision and length."""
    folder = tmp_path_factory.mktemp("plain")

    @functools.cache
    def run(precision, iterations):
        outdir = folder / f"{precision}-{iterations}"
        seen = ranks.on("cuda", 2).run(run_train, outdir, iterations, *inputs, "--plain", "--precision", precision)
        assert seen == [NOTHING_FAST] * 2
        return outdir

    return run


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("stage", "compiled", "replays"), [(1, 2, [5, 5, 2, 2]), (2, 2, []), (3, 0, [])])
def test_the_default_path_trains_like_the_plain_one_saves_resumes_and_generates(
    ranks, inputs, plain, tmp_path, stage, compiled, replays
):
    import generate

    pool, runs = ranks.on("cuda", 2), tmp_path / "runs"
    for seen in pool.run(run_train, runs, 7, *inputs, "--stage", stage, timeout=600):
        assert (seen["compiled"], seen["replays"]) == (compiled, replays)
        half = DTYPES[Hardware(gpu=True).default_precision]
        assert {(kernel, half, True) for kernel in ("fir", "bias_act", "gate")} <= seen["kernels"]
    pool.run(run_train, runs, 9, "--resume", runs, "--stage", stage, timeout=600)
    config, progress = read_checkpoint(find_checkpoint(runs))
    assert (config.aug, progress.iterations) == ("ada", 9)
    assert load_weights(find_checkpoint(runs))["augment.p"] != config.p

    # Half precision itself moves the result. The fast path may not move it much further.
    rounding = distance(plain(config.precision, 9), plain("fp32", 9))
    assert distance(runs, plain("fp32", 9)) < 2 * rounding < 0.5

    for name, network in {"fast": runs, "plain": plain("fp32", 9)}.items():
        generate.main(["--network", str(network), "--seeds", "1", "--outdir", str(tmp_path / name)])
    found, expected = (np.asarray(Image.open(tmp_path / name / "seed0001.png"), float) for name in ("fast", "plain"))
    assert np.abs(found - expected).mean() < 0.1 * expected.std()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("parts", "compiled"), [(0, 2), pytest.param(2, 0, marks=pytest.mark.real_gpu("the interpreter takes a minute"))]
)
def test_in_fp32_the_fast_path_makes_the_plain_updates(ranks, inputs, plain, tmp_path, parts, compiled):
    options = *inputs, "--fp32", "--recompute", parts
    seen = ranks.on("cuda", 2).run(run_train, tmp_path / "runs", 5, *options, timeout=600)[0]
    assert (seen["compiled"], seen["replays"]) == (compiled, [3, 3, 1, 1])
    assert distance(tmp_path / "runs", plain("fp32", 5)) < 1e-2


def test_if_one_rank_cannot_build_a_kernel_all_train_plainly(ranks, inputs, plain, tmp_path, capsys):
    def run():
        from stylegan2.ops import kernels

        fir = mock.Mock(side_effect=RuntimeError("Failed to find C compiler.")) if dist.get_rank() else kernels.fir
        with mock.patch.object(kernels, "fir", fir):
            return run_train(tmp_path / "runs", 5, *inputs, "--fp32")

    assert ranks.on("cuda", 2).run(run, timeout=200) == [NOTHING_FAST] * 2
    assert re.search("on rank 1, the kernel for blurring can't be built.*Failed to find C", capsys.readouterr().out)
    assert distance(tmp_path / "runs", plain("fp32", 5)) < 1e-2


@pytest.mark.real_gpu("the interpreter needs no compiler")
def test_the_demo_trains_with_no_c_compiler(tmp_path):
    options = f"--data digits --outdir {tmp_path} --stage 2 --kimg 0.2"
    environment = os.environ | {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    environment.pop("CC", None)
    command = [sys.executable, ROOT / "examples/stylegan/train.py", *options.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)
    assert result.returncode == 0, result.stderr
    assert "Training goes on as with --plain" in result.stderr
