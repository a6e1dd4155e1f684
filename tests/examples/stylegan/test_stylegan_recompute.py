"""`--recompute` changes nothing but the memory."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import ROOT
from stylegan2.architecture import DTYPES
from stylegan2.blank import BlankStyleGAN
from stylegan2.config import read_preset, resolve
from stylegan2.data import open_dataset
from stylegan2.hardware import Hardware
from stylegan2.module import StyleGAN, large_blocks
from stylegan2.ops import use_backend
from stylegan2.runs import find_checkpoint
from stylegan2.training import STAGE_3, build_module, build_trainer, fit
from stylegan_runs import run_train, write_inputs

from gan_zero import full_state_dict, load_weights, recompute

pytestmark = pytest.mark.slow

NARROW = {"latent_dim": 4, "channel_base": 128, "channel_max": 2, "image_channels": 1, "label_dim": 10}
RANDOM = {"aug": "ada", "augpipe": "bgcfnc", "p": 0.6, "ada_kimg": 0.32, "style_mixing": 0.9}


# These networks are so small that the example's own threshold would leave every tensor whole.
@mock.patch.dict(STAGE_3["zero_optimization"], stage3_param_persistence_threshold=8)
@mock.patch.dict(DTYPES, fp32=torch.float64)
def train_in_fp64(stage, parts, changes):
    """Weights, buffers and the generator's state after ADA's first step; and the batch sizes of D's first block."""
    hardware = Hardware(devices=dist.get_world_size(), stage=stage, recompute=parts)
    config = resolve(read_preset("tiny"), ranks=hardware.ranks, **NARROW | RANDOM | changes)
    dataset, sizes = open_dataset("digits", resolution=config.resolution, labels="file"), set()
    torch.set_default_dtype(torch.float64)
    try:
        module = build_module(config, hardware)
        module.on_before_batch_transfer = lambda batch, _: batch._make([batch[0], *(x.double() for x in batch[1:])])
        first = module.discriminator.get_submodule(f"b{config.resolution}")
        first.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
        fit(build_trainer(hardware, iterations=5, callbacks=[], enable_progress_bar=False), module, dataset, hardware)
    finally:
        torch.set_default_dtype(torch.float32)
    return (full_state_dict(module), torch.get_rng_state()), sizes


@pytest.mark.parametrize(
    ("count", "stage", "parts", "changes", "sizes"),
    [
        # One minibatch-stddev group, as in the papers. At this size, some blocks of both networks take it whole.
        (1, 0, 2, {"resolution": 128, "batch": 4, "augpipe": "color", "freezed": 2}, {2}),
        # Uneven parts that cut across two strided groups, and more parts than the path length has images.
        (2, 2, 4, {"resolution": 16, "batch": 20, "mbstd_group": 5}, {3, 1}),
        (2, 3, 2, {"resolution": 8, "batch": 16, "micro_batch": 4}, {2}),
    ],
)
def test_training_ends_the_same(ranks, count, stage, parts, changes, sizes):
    without, recomputed = (ranks(count).run(train_in_fp64, stage, each, changes, timeout=180) for each in (0, parts))
    assert without[0][0][0]["generator.synthesis.b8.conv0.weight"].dtype == torch.float64
    for (expected, _), (actual, seen) in zip(without, recomputed, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
        assert seen == sizes


def test_a_run_resumes_with_it_as_without(ranks, tmp_path, capsys):
    ranks(1).run(run_train, tmp_path / "first", *write_inputs(tmp_path), "--kimg", 0.008, timeout=120)
    resume = "--resume", tmp_path / "first", "--cpu", "--kimg", 0.016
    ranks(1).run(run_train, tmp_path / "without", *resume, timeout=120)
    ranks(1).run(run_train, tmp_path / "with", *resume, "--recompute", timeout=120)
    assert capsys.readouterr().out.count("with recomputation") == 1
    torch.testing.assert_close(*(load_weights(find_checkpoint(tmp_path / name)) for name in ("with", "without")))


@pytest.mark.parametrize("phase", ["generator", "path_length", "r1"])
def test_the_fast_ops_can_be_recomputed(kernel_device, phase):
    def gradients(parts, backend):
        torch.manual_seed(0)
        module = BlankStyleGAN("tiny", 8, parts, batch=4, **NARROW)
        batch = next(iter(module.train_dataloader()))
        module, batch = module.to(kernel_device), batch._make(each.to(kernel_device) for each in batch)
        with use_backend(backend), recompute(map(module.get_submodule, large_blocks(module.config))) as handle:
            if not parts:
                handle.remove()
            getattr(module, f"{phase}_loss")(batch).backward()
        return torch.cat([each.grad.flatten() for each in module.parameters() if each.grad is not None])

    expected = gradients(0, "plain")
    torch.testing.assert_close(gradients(2, "fast"), expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def test_every_phase_takes_less_than_half_the_memory(tmp_path):
    (tmp_path / "narrow.yaml").write_text("{latent_dim: 4, mapping_layers: 1, channel_max: 16, aug: noaug}")
    options = "--real", "--cfg", tmp_path / "narrow.yaml", "--resolution", "64"
    command = [sys.executable, ROOT / "benchmarks" / "stylegan_memory.py", *options]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120, check=True, env=environment).stdout
    without, recomputed = torch.tensor([int(peak) for peak in re.findall(r"(\d+) MiB", output)]).view(2, 4)
    assert (recomputed < without / 2).all(), output


def test_running_out_of_memory_names_it(ranks, tmp_path):
    def notes(*options):
        failing = mock.patch.object(StyleGAN, "generator_loss", side_effect=torch.OutOfMemoryError("out of memory"))
        with failing, pytest.raises(torch.OutOfMemoryError) as caught:
            run_train(tmp_path / "runs", *options)
        return caught.value.__notes__[-1]

    inputs = write_inputs(tmp_path)
    assert "add --recompute" in ranks(1).run(notes, *inputs, timeout=120)[0]
    assert "--micro-batch 1" in ranks(1).run(notes, *inputs, "--recompute", timeout=120)[0]
