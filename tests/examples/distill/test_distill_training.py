"""The distillation example on two ranks, beside a plain-torch loop."""

import functools
import re
import signal
from unittest import mock

import distill_plain
import pytest
import torch
from diffusers import DDPMScheduler, DiffusionPipeline, UNet2DModel
from distill_kit import save_pictures, save_teacher, script
from dmd2.module import Distillation
from PIL import Image
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.utilities.exceptions import SIGTERMException

from gan_zero import full_state_dict, load_metadata, load_weights, memory_report

pytestmark = pytest.mark.slow

SGD = functools.partial(torch.optim.SGD, lr=0.02, momentum=0.5)  # Adam would hide a gradient of the wrong scale.


def train_both(teacher, data, outdir, lora, flags):
    """The example's weights, and the plain loop's before and after, on the same batches."""
    train = script("train")
    common = f"--teacher {teacher} --data {data} --outdir {outdir} --devices 2 --batch 4 --steps 6 --timestep 400"
    args = train["make_parser"]().parse_args(f"{common} --gan-weight 0.5 --lora {lora} {flags}".split())
    trainer, module, datamodule = train["build"](args)
    batches, reports = [], []
    module.configure_optimizers = lambda: [
        SGD(p for p in network.parameters() if p.requires_grad) for network in (module.student, module.critic)
    ]
    trainer.callbacks.append(
        LambdaCallback(
            on_train_batch_start=lambda _trainer, _module, batch, _index: batches.append(batch),
            on_train_end=lambda *_: reports.append(memory_report(module)),
        )
    )
    trainer.fit(module, datamodule=datamodule)

    with (device := trainer.strategy.root_device):
        networks = distill_plain.build(lambda: UNet2DModel.from_pretrained(teacher, subfolder="unet").to(device), lora)
    before = {name: value.to("cpu", copy=True) for name, value in networks.state_dict().items()}
    scheduler = DDPMScheduler.from_pretrained(teacher, subfolder="scheduler")
    distill_plain.train(networks, scheduler, 400, batches, SGD, gan_weight=0.5)
    frozen = {
        place: sum(reports[0].bytes(player="no player", kind="weights", place=place)) for place in ("device", "host")
    }
    return full_state_dict(module), before, networks.cpu().state_dict(), frozen, torch.stack(batches).cpu()


@pytest.mark.parametrize(
    ("device", "prediction_type", "lora", "flags"),
    [
        ("cpu", "epsilon", 0, "--stage 3 --checkpoint-activations"),
        ("cpu", "v_prediction", 2, "--stage 3 --offload-teacher"),
        ("cpu", "sample", 0, "--stage 2 --shard-size 1 --offload-optimizer"),
        pytest.param("cuda", "v_prediction", 0, "--offload-teacher --checkpoint-activations", marks=pytest.mark.gpu),
    ],
)
def test_six_steps_equal_a_plain_loop(ranks, tmp_path, device, prediction_type, lora, flags):
    teacher, data = save_teacher(tmp_path / "teacher", prediction_type), save_pictures(tmp_path / "data")
    first, second = ranks.on(device, 2).run(train_both, teacher, data, tmp_path / "run", lora, flags, timeout=240)
    ours, before, plain, frozen, batches = first

    assert batches.shape == (6, 2, 3, 4, 4) and not batches.equal(second[-1])
    assert ours.keys() == plain.keys()
    for network in ("teacher", "student", "critic.unet", "critic.head"):
        found, start, end = (
            torch.cat([weights[name].flatten() for name in plain if name.startswith(network)])
            for weights in (ours, before, plain)
        )
        assert start.equal(end) == (network == "teacher")
        assert (found - end).norm() <= 1e-3 * (end - start).norm(), network
    if "--offload-teacher" in flags:  # With LoRA too there is one copy of the frozen weights, plus padding.
        size = sum(value.nbytes for name, value in plain.items() if name.startswith("teacher"))
        assert frozen["device"] == 0 and size <= frozen["host"] < 1.5 * size


def run_main(*commands):
    for command in commands:
        script("train")["main"](command.split())


@pytest.mark.parametrize(("lora", "flags"), [(2, "--stage 3"), (0, "--stage 1 --precision bf16-true --data {data}")])
def test_a_resumed_run_ends_with_the_same_pipeline(ranks, tmp_path, lora, flags):
    teacher = save_teacher(tmp_path / "teacher", out_channels=6)  # It predicts a variance too.
    flags = flags.format(data=save_pictures(tmp_path / "data"))
    command = f"--teacher {teacher} --devices 2 --batch 2 --lr 1e-3 --ema 2 --snap 3 --lora {lora} {flags}"
    command += f" --teacher-samples 4 --teacher-steps 1 --outdir {tmp_path}"
    commands = f"{command}/whole --steps 6", f"{command}/parts --steps 4", f"{command}/parts --steps 6"
    ranks(2).run(run_main, *commands, timeout=240)

    whole, parts = (DiffusionPipeline.from_pretrained(tmp_path / run / "student") for run in ("whole", "parts"))
    torch.testing.assert_close(parts.unet.state_dict(), whole.unet.state_dict(), rtol=0, atol=0)
    grids = sorted((tmp_path / "parts" / "samples").iterdir())
    assert [int(grid.stem) for grid in grids] == [0, 3, 4, 6] and Image.open(grids[-1]).size == (512, 256)

    module, checkpoint = Distillation(teacher, lora=lora), tmp_path / "whole" / "last.ckpt"
    module.configure_model()
    with pytest.warns(UserWarning, match="lacks"):
        saved = load_weights(checkpoint, ema=True)
    assert saved.keys() == {name for name, weight in module.named_parameters() if weight.requires_grad}
    noise = torch.randn(3, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    untrained = module(noise)
    module.load_state_dict(saved, strict=False)
    assert (module(noise) - untrained).abs().max() > 1e-3
    images = whole(3, torch.Generator().manual_seed(0), num_inference_steps=1, output_type="pt").images
    torch.testing.assert_close(images, (module(noise) / 2 + 0.5).clamp(0, 1))

    with pytest.raises(ValueError, match=f"has --lora {lora}"):
        script("train")["check_same_run"](checkpoint, Distillation(teacher, lora=4))


def interrupt_the_first_step(command):
    press = mock.patch.object(Distillation, "on_train_batch_start", lambda *_: signal.raise_signal(signal.SIGINT))
    with press, pytest.raises(SIGTERMException):
        run_main(command)


def expect_refusal(command):
    with pytest.raises(SystemExit, match="2"):
        run_main(command)


def test_ctrl_c_saves_and_the_run_resumes_with_its_own_teacher_alone(ranks, tmp_path, capsys):
    teacher = save_teacher(tmp_path / "teacher")
    command = f"--outdir {tmp_path}/run --batch 1 --teacher-steps 1 --precision bf16-mixed --ema 0 --teacher"
    ranks(1).run(interrupt_the_first_step, f"{command} {teacher}", timeout=240)
    assert load_metadata(tmp_path / "run" / "last.ckpt")["global_step"] == 1
    ranks(1).run(run_main, f"{command} {teacher} --steps 1", timeout=240)  # Only the export is left to do.
    assert (tmp_path / "run" / "student" / "model_index.json").exists()

    other = UNet2DModel.from_pretrained(teacher, subfolder="unet")
    other.conv_in.bias.data += 1
    other.save_pretrained(tmp_path / "other")
    ranks(1).run(expect_refusal, f"{command} {tmp_path}/other --steps 2", timeout=240)
    assert re.search(r"error: .*teacher\.conv_in\.bias", capsys.readouterr().out, re.DOTALL)
