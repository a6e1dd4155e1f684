"""One frozen base with an adapter for the student and another for the critic. Without either, it is the teacher."""

import peft
import pytest
import torch
import torch.distributed as dist
from hf_models import llama
from parity import assert_same, every_stage
from plain_torch import Plain, sgd
from stage3_meters import sizes
from torch import nn
from torch.utils.checkpoint import checkpoint

import gan_zero
from gan_zero import GANZero, cli

pytestmark = pytest.mark.slow

PLAYERS = ("student", "critic")


def base():
    return llama(layers=1).model


def adapted():
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    network = peft.get_peft_model(base(), config, adapter_name="student")
    network.add_adapter("critic", peft.LoraConfig(r=3, target_modules=["v_proj", "up_proj"], init_lora_weights=False))
    return nn.ModuleDict({"network": network}).train()


def optimizers_of(model):
    return {name: sgd([p for key, p in model.named_parameters() if f".{name}." in key], lr=0.5) for name in PLAYERS}


def call(network, x, adapter=None):
    if adapter is not None:
        network.set_adapter(adapter)
    return network(inputs_embeds=x).last_hidden_state


def matching(network, noise):
    """The student's loss, with the teacher and the critic outside the graph."""
    fake = call(network, noise, "student")
    with torch.no_grad():
        with network.disable_adapter():
            by_teacher = call(network, fake)
        by_critic = call(network, fake, "critic")
    network.set_adapter("student")
    return (fake * (by_critic - by_teacher + 0.1)).mean()


def adversarial(network, noise, run=call):
    """The student's loss, which backpropagates through the critic."""
    loss = (run(network, run(network, noise, "student"), "critic") - noise).square().mean()
    network.set_adapter("student")
    return loss


def recomputed(network, noise):
    """Each recomputation selects its adapter again."""
    return adversarial(network, noise, lambda *inputs: checkpoint(call, *inputs, use_reentrant=False))


def train(run, model, losses):
    network = model.network
    for loss in losses:
        noise = torch.randn(2, 3, 16, generator=torch.Generator().manual_seed(dist.get_rank()))
        # The library's own checkpointing recomputes with whichever adapter is active in the backward.
        if loss is matching:
            network.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            network.gradient_checkpointing_disable()
        with run.phase("critic") as optimizer:
            with torch.no_grad():
                fake = call(network, noise, "student")
            run.backward((call(network, fake, "critic") - noise).square().mean())
            optimizer.step()
        with run.phase("student") as optimizer:
            run.backward(loss(network, noise))
            optimizer.step()


@every_stage
def test_two_adapters_on_one_base_train_resume_and_export(two_ranks, tmp_path, stage):
    noise = torch.randn(2, 3, 16)

    def job():
        plain = adapted()
        start = {name: value.clone() for name, value in plain.state_dict().items()}
        train(Plain(plain, optimizers_of(plain)), plain, [matching, adversarial, adversarial, matching])
        for name, value in plain.state_dict().items():
            assert ((value - start[name]).abs().max() > 1e-4) == ("lora_" in name), name

        model = adapted()
        zero = GANZero(model, optimizers_of(model), stage=stage, deepspeed_config=sizes(0, max_reuse_distance=0))
        train(zero, model, [matching, adversarial])
        zero.save(tmp_path / "early", exclude_frozen_parameters=True)
        train(zero, model, [recomputed, matching])
        zero.save(tmp_path / "last", exclude_frozen_parameters=True)
        for name in PLAYERS:
            gan_zero.export_adapter(model.network, tmp_path / f"live-{name}", adapter=name)

        resumed = adapted()
        again = GANZero(resumed, optimizers_of(resumed), stage=3 - stage)
        again.load(tmp_path / "early")
        train(again, resumed, [recomputed, matching])
        for ours in (model, resumed):
            assert_same(ours.state_dict(), plain.state_dict())
        return {name: call(plain.network, noise, name).detach() for name in PLAYERS}

    expected = two_ranks.run(job, timeout=240)[0]
    with pytest.warns(UserWarning, match="exclude_frozen_parameters"):
        saved = gan_zero.load_weights(tmp_path / "last")
    assert saved.keys() == {name for name in adapted().state_dict() if "lora_" in name}
    for name in PLAYERS:
        assert not cli.main(["export", str(tmp_path / "last"), str(tmp_path / f"saved-{name}"), "--adapter", name])
        for source in ("live", "saved"):
            opened = peft.PeftModel.from_pretrained(base(), tmp_path / f"{source}-{name}")
            assert_same(call(opened, noise), expected[name], rtol=1e-4, atol=1e-5)
