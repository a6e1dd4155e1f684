"""The tokenizer example on two ranks, beside a plain-torch loop."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning_support import loader, trainer
from parity import assert_same, every_stage
from PIL import Image
from safetensors.torch import load_file
from tokenizer_kit import TERMS, run, save_config, save_pictures
from vqgan.config import Config
from vqgan.module import VQGAN
from vqgan.networks import PerceptualDistance

from gan_zero import full_state_dict, load_metadata, load_weights

pytestmark = pytest.mark.slow

SGD = functools.partial(torch.optim.SGD, lr=0.02, momentum=0.5)  # Adam would hide a gradient of the wrong scale.


@pytest.fixture(scope="module")
def perceptual(tmp_path_factory):
    """The folder of a small timm model with batch norm."""
    import timm

    folder = tmp_path_factory.mktemp("perceptual")
    timm.models.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return str(folder)


def by_hand(model, batches):
    """The schedule of `save_config`, with a perceptual term of 0.5."""
    networks = model.tokenizer, model.discriminator
    optimizers = [SGD(network.parameters()) for network in networks]
    for iteration, images in enumerate(batches):
        copies, terms = model.tokenizer(images)
        content = 2 * F.l1_loss(copies, images) + 0.5 * model.perceptual(copies, images)
        adversarial, last = -model.discriminator(copies).mean(), model.tokenizer.decoder[-1].weight
        ours, theirs = (torch.autograd.grad(loss, last, retain_graph=True)[0].norm() for loss in (content, adversarial))
        weight = min(max(iteration - 2, 0) * 0.2, 0.8) * ours / (theirs + 1e-4)
        loss = content + terms["codebook"] + 0.25 * terms["commitment"] + weight * adversarial
        (loss / 2).backward(inputs=list(model.tokenizer.parameters()))
        if iteration >= 1:
            real, fake = model.discriminator(images), model.discriminator(copies.detach())
            ((F.relu(1 - real).mean() + F.relu(1 + fake).mean()) / 2).backward()
            player = 1 - iteration % 2  # The discriminator's sums begin one batch later.
            for param in networks[player].parameters():
                dist.all_reduce(param.grad.div_(dist.get_world_size()))
            optimizers[player].step()
            optimizers[player].zero_grad()


@every_stage
def test_eight_iterations_equal_a_plain_loop(ranks, tmp_path, perceptual, stage):
    path = save_config(tmp_path / "config.yaml", TERMS | {"perceptual": 0.5}, perceptual=perceptual)

    def build():
        torch.manual_seed(0)
        return VQGAN(Config.load(path))

    def job():
        generator = torch.Generator().manual_seed(dist.get_rank())
        batches = list(torch.rand(8, 2, 3, 16, 16, generator=generator) * 2 - 1)
        module, plain = build(), build()
        module.configure_optimizers = lambda: [
            SGD(net.parameters()) for net in (module.tokenizer, module.discriminator)
        ]
        trainer(stage).fit(module.train(), loader(batches))
        by_hand(plain, batches)
        return full_state_dict(module), plain.state_dict(), build().state_dict()

    ours, plain, before = ranks(2).run(job, timeout=240)[0]
    assert_same(dict(ours), dict(plain))
    changed = {name.split(".")[0] for name in ours if not ours[name].equal(before[name])}
    assert changed == {"tokenizer", "discriminator"}


@pytest.fixture
def train(ranks, tmp_path, perceptual):
    """Runs the script on two ranks, and returns the run's folder."""
    config = save_config(tmp_path / "config.yaml", perceptual=perceptual)
    common = f"--data {save_pictures(tmp_path / 'data')} --config {config} --devices 2"

    def train(name, flags=""):
        ranks(2).run(run, "autoencoder", f"{common} --outdir {tmp_path / name} {flags}", timeout=240)
        return tmp_path / name

    return train


def test_a_resume_within_a_sum_and_an_epoch_changes_no_bit(train):
    whole = train("whole", "--stage 3")
    train("broken", "--stage 3 --steps 3")
    broken = train("broken", "--stage 3")

    assert load_metadata(broken / "last.ckpt")["global_step"] == 8
    for name in ("tokenizer.safetensors", "reconstructions.png", "reconstructions/000008.png"):
        assert (broken / name).read_bytes() == (whole / name).read_bytes()
    average = load_weights(whole / "last.ckpt", submodule="tokenizer", ema=True)
    torch.testing.assert_close(load_file(whole / "tokenizer.safetensors"), dict(average), rtol=0, atol=0)
    assert Image.open(whole / "reconstructions.png").size == (144, 144)  # Two pictures are held out.

    finished = train("broken", "--stage 0")  # Nothing is left to do.
    assert (finished / "tokenizer.safetensors").read_bytes() == (whole / "tokenizer.safetensors").read_bytes()


@pytest.mark.filterwarnings("ignore:.*exclude_frozen_parameters")
def test_without_the_discriminator_it_stays_untrained(train):
    start, end = (
        train(f"run{steps}", f"--no-discriminator --steps {steps} --precision bf16-mixed") for steps in (1, 8)
    )
    before, after = (load_weights(folder / "last.ckpt") for folder in (start, end))
    assert {name.split(".")[0] for name in after if not after[name].equal(before[name])} == {"tokenizer"}


@pytest.mark.gpu
def test_the_script_runs_on_gpus(ranks, tmp_path, perceptual):
    config, data = save_config(tmp_path / "config.yaml", perceptual=perceptual), save_pictures(tmp_path / "data")
    flags = f"--data {data} --config {config} --outdir {tmp_path / 'run'} --devices 2 --stage 3 --precision bf16-mixed"
    ranks.on("cuda", 2).run(run, "autoencoder", flags, timeout=240)
    weights = load_file(tmp_path / "run/tokenizer.safetensors")
    torch.manual_seed(0)
    before = VQGAN(Config.load(config)).tokenizer.state_dict()
    assert all(0 < (weights[name] - before[name]).abs().max() < 0.05 for name in before)


def test_the_pretrained_network_minds_blur_more_than_a_change_of_brightness():
    images = F.interpolate(torch.rand(4, 1, 16, 16, generator=torch.Generator().manual_seed(0)), 32) - 0.5
    blurred = F.avg_pool2d(images, 3, 1, 1)
    brighter = images + F.l1_loss(blurred, images)  # The same error in pixels.
    distance = PerceptualDistance("timm/resnet18.a1_in1k")
    assert distance(images, images) == 0
    assert distance(blurred, images) > 2 * distance(brighter, images) > 0
