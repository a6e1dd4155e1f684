"""Torch's hooks and overridable methods, on tensors, modules and optimizers, see and decide what they do under DDP."""

import pytest
import torch
from parity import check, every_stage
from plain_torch import Pair, d_loss, g_loss, mlp, sgd, update
from torch import nn
from torch.nn.utils import parametrize


def on_gradients(run, model):
    for p in model.parameters():
        p.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))


def after_accumulating(run, model):
    def clamp(p):
        p.grad.clamp_(-0.02, 0.02)

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(clamp)


def around_forward(run, model):
    for layer in (model.generator[2], model.discriminator[2]):
        layer.register_forward_pre_hook(lambda layer, args: args[0] * layer.weight.norm(), prepend=True)
        layer.register_forward_hook(lambda layer, args, kwargs, output: output - layer.bias.mean(), with_kwargs=True)


def around_backward(run, model):
    layer = model.discriminator[2]
    layer.register_full_backward_pre_hook(lambda layer, outer: (outer[0] * layer.bias.detach().norm(),))
    layer.register_full_backward_hook(lambda layer, inner, outer: (inner[0] * layer.weight.detach().norm(),))


def around_step(run, model):
    def normalise(optimizer, args, kwargs):
        for p in optimizer.param_groups[0]["params"]:
            p.grad /= 1 + p.grad.norm()

    @torch.no_grad()
    def project(optimizer, args, kwargs):
        for p in optimizer.param_groups[0]["params"]:
            p /= p.norm().clamp(min=1)

    for optimizer in run.optimizers.values():
        optimizer.register_step_pre_hook(normalise)
        optimizer.register_step_post_hook(project)


def parametrized(run, model):
    parametrize.register_parametrization(model.generator[2], "weight", nn.Tanh())


def with_a_new_buffer_and_frozen_weight(run, model):
    layer = model.generator[0]
    layer.register_buffer("shift", torch.full((13,), 0.1))
    layer.gain = nn.Parameter(torch.full((13,), 0.9), requires_grad=False)
    layer.register_forward_hook(lambda layer, args, output: output * layer.gain + layer.shift)


def swapping_tensors(run, model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict({key: 0.9 * value for key, value in model.state_dict().items()})
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def applying(run, model):
    model.apply(lambda module: nn.init.constant_(module.bias, 0.1) if isinstance(module, nn.Linear) else None)
    model.share_memory()


INSTALLERS = [on_gradients, after_accumulating, around_forward, around_backward, around_step, parametrized]
INSTALLERS += [with_a_new_buffer_and_frozen_weight, swapping_tensors, applying]


@every_stage
@pytest.mark.parametrize("install", INSTALLERS)
def test_what_is_installed_during_training(ranks, stage, install):
    if install is swapping_tensors and stage == 3 and torch.__version__ < "2.14":
        pytest.skip("this torch's `swap_tensors` raises an error for a sharded parameter")

    def loop(run, model, index, real, z):
        if index == 1:
            install(run, model)
        with run.phase("discriminator") as optimizer:
            for half in (slice(3), slice(3, None)):
                run.backward(d_loss(model, real[half], model.generator(z[half])))
            optimizer.step()
        update(run, "generator", lambda: g_loss(model, model.generator(z)))

    ranks(2).run(check, stage, loop, count=3)


class Merging(nn.Linear):
    """As LoRA layers do, it folds its low-rank part into the frozen weight for evaluation."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight.requires_grad = False
        self.down, self.up = nn.Parameter(0.3 * torch.randn(2, sizes[0])), nn.Parameter(0.3 * torch.randn(sizes[1], 2))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
        return super().train(mode)

    def __call__(self, x):
        return super().__call__(x) + (x @ self.down.T @ self.up.T if self.training else 0)


class Decaying(torch.optim.SGD):
    def zero_grad(self, set_to_none=True):
        self.param_groups[0]["lr"] *= 0.9
        super().zero_grad(set_to_none=False)

    def add_param_group(self, group):
        super().add_param_group({**group, "momentum": 0.3})


@every_stage
def test_overridden_methods(ranks, stage):
    def optimizers(model):
        return {
            "generator": Decaying(model.generator.parameters(), 0.1),
            "discriminator": sgd(model.discriminator.parameters()),
        }

    def loop(run, model, index, real, z):
        model.train()
        update(run, "generator", lambda: g_loss(model, model.generator(z)))
        return model.eval().generator(z).detach()

    ranks(2).run(
        check,
        stage,
        loop,
        lambda: Pair(mlp(5, 13, 9, wrap=lambda layer: Merging(*layer.weight.shape[::-1]))),
        optimizers,
    )
