"""Optimizers that gan_zero knows nothing about, and torch's own that are not elementwise."""

import abc
import contextlib
import copy
import math
import pickle
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from parity import (
    assert_same,
    assert_same_weights,
    build,
    check,
    every_device,
    every_stage,
    shard,
    state_elements,
    train,
)
from plain_torch import Plain, adam, alternate, batches, d_loss, g_loss, update
from torch import optim


def for_both(make):
    return lambda model: {name: make(network.parameters()) for name, network in model.named_children()}


def with_gradients(optimizer):
    return [(group, p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


class SignMomentum(optim.Optimizer):
    """Elementwise, with counters on the object and in the state. It assigns `p.data`, and reads an attribute."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.02})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group, p in with_gradients(self):
            state = self.state[p] = self.state[p] or {"count": 0, "mean": torch.zeros_like(p)}
            state["count"] += 1
            rate = group["lr"] * getattr(p, "rate_scale", 1) * state["count"] / self.calls**0.5
            p.data = p.data - rate * state["mean"].lerp_(p.grad, 0.5).tanh()


@every_device
@every_stage
def test_a_custom_elementwise_optimizer(ranks, stage, device):
    def optimizers(model):
        model.generator[0].weight.rate_scale = 3
        return for_both(SignMomentum)(model)

    ranks.on(device, 3).run(check, stage, optimizers=optimizers, device=device)


class Langevin(optim.Optimizer):
    """Each element's noise depends on its place in the random stream."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for group, p in with_gradients(self):
            p -= group["lr"] * p.grad + 0.01 * torch.randn_like(p)


class Lars(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for group, p in with_gradients(self):
            p -= group["lr"] * p.norm() / p.grad.norm() * p.grad


class ClippingAdam(optim.Adam):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        return super().step(closure)


class Late(optim.SGD):
    """Plain momentum for five steps. From then on it calls `later` before each."""

    def __init__(self, params, later):
        super().__init__(params, lr=0.05, momentum=0.5)
        self.later, self.calls = later, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group, p in with_gradients(self) if self.calls > 5 else ():
            self.later(group, p, self.state[p])
        super().step()


LATER = {
    "a sum over all": lambda group, p, state: p.grad.div_(1 + sum(q.grad.abs().sum().item() for q in group["params"])),
    "a mean of rows": lambda group, p, state: p.grad.sub_(p.grad.mean(-1, keepdim=True)),
    "a branch": lambda group, p, state: p.mul_(0.9) if (p > 0.3).any() else None,
    "an index": lambda group, p, state: state["momentum_buffer"][0].zero_(),
    "a transpose": lambda group, p, state: p.t().add_(0.01 * torch.arange(len(p))),
    "its size": lambda group, p, state: p.mul_(1 - 0.1 / p.numel() - 0.01 * p.ndim),
    "numpy": lambda group, p, state: p.sub_(0.1 * float(p.detach().numpy().max())),
}


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("later", LATER)
def test_a_step_that_stops_being_elementwise(ranks, stage, later):
    def job():
        with warnings.catch_warnings(record=True, action="always") as notices:
            check(stage, optimizers=for_both(lambda params: Late(params, LATER[later])), count=7)
        return sum("which needs whole tensors" in str(notice.message) for notice in notices)

    assert ranks(3).run(job) == [0 if later == "its size" else 2, 0, 0]


def matrices(cls, **options):
    return lambda params: cls([p for p in params if p.ndim == 2], **options)


NOT_ELEMENTWISE = {
    "Adafactor": matrices(optim.Adafactor, lr=0.05),
    "Lars": Lars,
    "ClippingAdam": lambda params: ClippingAdam(params, lr=0.01, eps=1e-3),
}


@every_stage
@pytest.mark.parametrize("name", NOT_ELEMENTWISE)
def test_optimizers_that_are_not_elementwise(ranks, stage, name):
    def job():
        with warnings.catch_warnings(record=True, action="always") as notices:
            check(stage, optimizers=for_both(NOT_ELEMENTWISE[name]))
        return [str(notice.message) for notice in notices if "keeps its whole state" in str(notice.message)]

    assert ranks(2).run(job) == [[], []]


@every_device
@every_stage
@pytest.mark.parametrize("make", [matrices(optim.Muon, lr=0.05), Langevin], ids=["Muon", "Langevin"])
def test_orthogonalising_and_random_optimizers(ranks, stage, make, device):
    ranks.on(device, 2).run(check, stage, optimizers=for_both(make), device=device)


@every_stage
def test_lbfgs(ranks, stage):
    def loop(run, model, index, real, z):
        optimizer = run.optimizers["discriminator"]

        def closure():
            optimizer.zero_grad()
            run.backward(loss := d_loss(model, real, model.generator(z)))
            return loss

        optimizer.step(closure)

    def optimizers(model):
        return {"discriminator": optim.LBFGS(model.discriminator.parameters(), lr=0.1, max_iter=2)}

    def job():
        (plain_model, plain), (zero, model) = build(optimizers=optimizers), shard(stage, optimizers=optimizers)
        train(Plain(plain_model, plain), plain_model, loop, count=1)
        train(zero, model, loop, count=1)
        assert_same_weights(model, plain_model)

    ranks(2).run(job)


class TwoPoints(optim.Optimizer):
    """SGD on a fast point. The weights are its mean in `eval()`, and halfway between the two in `train()`."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "steps": 0, "training": False})

    @torch.no_grad()
    def step(self, closure=None):
        if not self.param_groups[0]["training"]:
            raise RuntimeError("Call `train()` first.")  # So a trial of it raises.
        self.param_groups[0]["steps"] += 1
        for group, p in with_gradients(self):
            fast = self.state[p].setdefault("fast", p.clone())
            mean = 2 * p - fast
            fast.sub_(p.grad, alpha=group["lr"])
            p.copy_((mean.lerp(fast, 1 / group["steps"]) + fast) / 2)

    @torch.no_grad()
    def train(self, mode=True):
        for group in (group for group in self.param_groups if group["training"] != mode):
            group["training"] = mode
            for p in (p for p in group["params"] if "fast" in self.state[p]):
                p.lerp_(self.state[p]["fast"], 0.5 if mode else -1)

    @contextlib.contextmanager
    def averaged(self):
        self.train(False)
        yield
        self.train()


def schedule_free(run, model, index, real, z):
    for optimizer in run.optimizers.values():
        optimizer.train()
    alternate(run, model, index, real, z)
    with run.optimizers["generator"].averaged(), torch.inference_mode():
        return model.generator(z).clone()


@every_device
@every_stage
def test_methods_that_rewrite_the_weights(ranks, stage, device):
    ranks.on(device, 3).run(check, stage, schedule_free, optimizers=for_both(TwoPoints), device=device)


@pytest.mark.parametrize("options", [{"stage": 2}, {"stage": 3, "offload_parameters": True}], ids=str)
@pytest.mark.parametrize("cls", [TwoPoints, Lars])
def test_with_offloading(ranks, options, cls):
    loop = schedule_free if cls is TwoPoints else alternate
    ranks(2).run(check, loop=loop, optimizers=for_both(cls), offload_optimizer=True, **options)


@every_stage
def test_a_trial_that_raises_costs_no_sharding_and_methods_work_after_close(ranks, stage):
    def job():
        (plain_model, plain), (zero, model) = (
            build(optimizers=for_both(TwoPoints)),
            shard(stage, optimizers=for_both(TwoPoints)),
        )
        train(Plain(plain_model, plain), plain_model, schedule_free)
        train(zero, model, schedule_free)
        held = state_elements(zero.optimizers["generator"])
        zero.close()
        plain["generator"].train(False)
        zero.optimizers["generator"].train(False)
        assert_same_weights(model, plain_model)
        return held, state_elements(plain["generator"])

    (first, whole), (second, _) = ranks(2).run(job)
    assert first + second == (whole if stage else 2 * whole)


class Extragradient(optim.SGD):
    """It looks ahead in one method, keeps the old weights in a list, and steps from those in another."""

    @torch.no_grad()
    def look_ahead(self):
        self.kept = [p.data.clone() for p in self.param_groups[0]["params"]]
        for group, p in with_gradients(self):
            p.data.add_(p.grad.data, alpha=-group["lr"])

    @torch.no_grad()
    def step(self, closure=None):
        for p, before in zip(self.param_groups[0]["params"], self.__dict__.pop("kept"), strict=True):
            p.data = before - self.param_groups[0]["lr"] * p.grad


@every_stage
def test_methods_that_read_the_gradients(ranks, stage):
    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            run.backward(d_loss(model, real, model.generator(z)))
            optimizer.look_ahead()
        update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)))
        update(run, "generator", lambda: g_loss(model, model.generator(z)))

    def optimizers(model):
        return {
            "generator": adam(model.generator.parameters()),
            "discriminator": Extragradient(model.discriminator.parameters(), 0.1),
        }

    ranks(2).run(check, stage, loop, optimizers=optimizers)


class Updating(optim.SGD):
    """A loop calls `update` in place of `step`."""

    def __init__(self, params):
        super().__init__(params, 0.1, momentum=0.5)

    def update(self):
        super().step()


class UpdatingLars(Lars):
    """Its own `step` needs a closure, and that of its base does not."""

    def step(self, closure):
        closure()
        self.update()

    def update(self):
        super().step()


@every_stage
@pytest.mark.parametrize("cls", [Updating, UpdatingLars])
def test_a_step_of_the_base_class_in_a_method_is_clipped_and_skipped(ranks, stage, cls):
    def job():
        plain_model, plain = build(optimizers=for_both(cls))
        options = {"deepspeed_config": {"gradient_clipping": 0.01}, "precision": "16-mixed"}
        zero, model = shard(stage, optimizers=for_both(cls), **options)
        for index, (_, z) in enumerate(batches(3)):
            zero.optimizers["generator"].zero_grad()
            zero.backward(model.generator(z).square().mean() * (math.inf if index == dist.get_rank() == 1 else 1))
            zero.optimizers["generator"].update()
            if index != 1:
                plain_model.zero_grad()
                Plain(plain_model, plain).backward(plain_model.generator(z).square().mean())
                assert torch.nn.utils.clip_grad_norm_(plain_model.generator.parameters(), 0.01) > 0.01
                plain["generator"].update()
        assert zero.optimizers["generator"].skipped_steps == 1
        assert_same_weights(model, plain_model)

    ranks(2).run(job)


@every_stage
@pytest.mark.parametrize("cls", [SignMomentum, Lars, optim.Adafactor])
def test_bf16_weights_have_fp32_masters(ranks, stage, cls):
    """The same gradients on both ranks, so that their mean is exact."""

    def job():
        zero, model = shard(stage, optimizers=for_both(cls), precision="bf16-true")
        masters, _ = build()
        masters.bfloat16().float()
        plain, rounded = cls(masters.generator.parameters()), copy.deepcopy(masters).bfloat16()
        z = torch.randn(4, 5, generator=torch.Generator().manual_seed(1)).bfloat16()
        for _ in range(4):
            update(zero, "generator", lambda: model.generator(z).square().mean())
            rounded.load_state_dict(masters.state_dict())
            found = torch.autograd.grad(rounded.generator(z).square().mean(), rounded.generator.parameters())
            for p, gradient in zip(masters.generator.parameters(), found, strict=True):
                p.grad = gradient.float()
            plain.step()
        assert_same_weights(model, masters.bfloat16(), rtol=0, atol=0)

    ranks(2).run(job)


@every_stage
@pytest.mark.parametrize("make", [adam, optim.Adafactor])
def test_a_pickle_or_a_copy_is_the_plain_optimizer(ranks, stage, make):
    def job():
        (plain_model, plain), (zero, model) = build(optimizers=for_both(make)), shard(stage, optimizers=for_both(make))
        train(Plain(plain_model, plain), plain_model, count=2)
        train(zero, model, count=2)
        for twin in (
            pickle.loads(pickle.dumps(zero.optimizers["generator"])),
            copy.deepcopy(zero.optimizers["generator"]),
        ):
            assert type(twin) is type(plain["generator"])
            assert_same(twin.state_dict()["state"], plain["generator"].state_dict()["state"])
            assert_same(twin.param_groups[0]["params"], plain["generator"].param_groups[0]["params"])

    ranks(2).run(job)


class Abstract(abc.ABC, SignMomentum):
    """Its first base is no optimizer, as in `pytorch_optimizer`."""


class Slotted(SignMomentum):
    __slots__ = ("unused",)


class Restless(optim.SGD):
    """A trial of it must leave its scheduler, its nested counter and Python's random stream alone."""

    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.counts, self.decay = {"steps": [0]}, optim.lr_scheduler.StepLR(self, 2, 0.5)
        random.seed(0)

    def step(self, closure=None):
        self.counts["steps"][0] += 1
        for _, p in with_gradients(self):
            p.grad.mul_(random.random() + 1 / self.counts["steps"][0])
        super().step()
        self.decay.step()


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("cls", [Abstract, Slotted, Restless])
def test_unusual_classes(ranks, stage, cls):
    ranks(2).run(check, stage, optimizers=for_both(cls))


class Talkative(SignMomentum):
    @property
    def energy(self):
        return sum(state["mean"].square().sum() for state in self.state.values())

    def ahead(self):
        for p, state in list(self.state.items()):
            yield (p.detach() - state["mean"]).sum()

    def freeze_first(self):
        return [p.requires_grad_(False) for p in self.param_groups[0]["params"][:1]]


@pytest.mark.parametrize("stage", [2, 3])
def test_properties_generators_and_returned_parameters(ranks, stage):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        optimizer = run.optimizers["generator"]
        if index == 2:
            assert optimizer.freeze_first()[0] is model.generator[0].weight
        return optimizer.energy, sum(optimizer.ahead())

    ranks(2).run(check, stage, loop, optimizers=for_both(Talkative))


@pytest.mark.parametrize("view", [lambda tensor: tensor[:1], lambda tensor: tensor.view(-1)], ids=["rows", "flat"])
def test_a_view_that_is_kept_in_sharded_state_is_refused(ranks, view):
    def keep(group, p, state):
        state["view"] = view(state["momentum_buffer"])

    def job():
        zero, model = shard(2, optimizers=for_both(lambda params: Late(params, keep)))
        with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="keeps a view of a tensor"):
            train(zero, model, count=6)

    ranks(2).run(job)


@every_stage
@pytest.mark.parametrize("make", [adam, SignMomentum])
def test_assigning_whole_tensors_to_the_state(ranks, stage, make):
    def loop(run, model, index, real, z):
        for p, state in run.optimizers["generator"].state.items() if index == 2 else ():
            for key in state.keys() & {"exp_avg", "mean"}:
                state[key] = torch.linspace(0, 0.1, p.numel()).view(p.shape)
        alternate(run, model, index, real, z)

    ranks(3).run(check, stage, loop, optimizers=for_both(make))
