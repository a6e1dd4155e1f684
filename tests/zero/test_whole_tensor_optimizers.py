"""Optimizers that need whole tensors: known ones on each tensor's owner, and any other on `ShardedTensor`s."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import (
    assert_same,
    assert_same_optimizer,
    assert_same_weights,
    both,
    build,
    check,
    every_device,
    held,
    shard,
    state_elements,
)
from plain_torch import Pair, Plain, alternate, mlp
from saved_runs import start, tensors_of
from torch import nn, optim
from torch.profiler import ProfilerActivity, profile

import gan_zero
from gan_zero.checkpoint import Reader, to_lightning
from gan_zero.comm import collectives
from gan_zero.memory.estimate import Estimator
from gan_zero.zero.layout import Slot, assign_owners
from gan_zero.zero.settings import Settings

EXACT = {"rtol": 0, "atol": 0}


class Came(optim.Optimizer):
    """After Luo et al., 2023: factored second moments, and a factored confidence in the momentum."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.02})

    @property
    def supports_flat_params(self):
        return False

    @property
    def energy(self):
        return sum(self.state[p]["mean"].square().sum() for p in self.param_groups[0]["params"])

    def normalize(self):
        total = self.energy.sqrt()
        for state in self.state.values():
            state["mean"] = state["mean"] / total

    def scale_of(self, state, name, squares):
        squares = squares.reshape(len(squares), -1) + 1e-6
        rows = state.setdefault(f"{name}_rows", squares.new_zeros(len(squares), 1)).lerp_(squares.mean(1, True), 0.1)
        columns = state.setdefault(f"{name}_columns", torch.zeros_like(squares[0])).lerp_(squares.mean(0), 0.1)
        return (rows / rows.mean() * columns).rsqrt()

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                update = p.grad * self.scale_of(state, "second", p.grad**2).view_as(p)
                mean = state.setdefault("mean", torch.zeros_like(p)).lerp_(update, 0.5)
                confidence = self.scale_of(state, "residual", (update - mean) ** 2).view_as(p)
                p.data = p.data - group["lr"] * confidence * mean


class Normalized(optim.Optimizer):
    """Momentum of normalized gradients, after a call of `rule`. As some Muons do, it decays idle parameters too."""

    def __init__(self, params, rule=lambda optimizer, group: None):
        super().__init__(params, {"lr": 0.05, "steps": 0})
        self.rule = rule

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
            self.rule(self, group)
            for p in group["params"]:
                p.mul_(0.99)
                if p.grad is not None:
                    mean = self.state[p].setdefault("mean", torch.zeros_like(p))
                    p.sub_(mean.lerp_(p.grad / (1 + p.grad.norm()), 0.5), alpha=group["lr"])


def gradients(group):
    return [p.grad for p in group["params"] if p.grad is not None]


def clip(group, limit):
    total = sum(gradient.square().sum().item() for gradient in gradients(group)) ** 0.5
    for gradient in gradients(group) if total > limit else ():
        gradient.mul_(limit / total)


def skip_overflows(optimizer, group):
    if not all(gradient.isfinite().all() for gradient in gradients(group)):
        optimizer.zero_grad()


def muon(params):
    return optim.Muon([p for p in params if p.ndim == 2], 0.02)


def from_timm(name, **options):
    def make(params):
        return getattr(pytest.importorskip("timm.optim"), name)(params, lr=0.02, **options)

    return make


def from_transformers(params):
    return pytest.importorskip("transformers.optimization").Adafactor(params, beta1=0.5)


LAMB = from_timm("Lamb", max_grad_norm=None)


def steps(run, model, count):
    """Each rank's gradients are small integers, so their mean is exact. One weight has none at every other step."""
    for index in range(count):
        random = torch.Generator().manual_seed(index)
        for name, network in model.named_children():
            with run.phase(name) as optimizer:
                terms = []
                for p in list(network.parameters())[index % 2 :]:
                    gradient = torch.randint(-9, 10, p.shape, generator=random) * dist.get_world_size()
                    terms.append((p * gradient.to(p.device, p.dtype)).sum())
                run.backward(sum(terms))
                optimizer.step()


def moment_elements(optimizer):
    """What this rank holds of the state, but for CAME's small factors, which every rank computes and keeps."""
    factors = (v for state in optimizer.state.values() for k, v in state.items() if k.endswith(("_rows", "_columns")))
    return state_elements(optimizer) - sum(held(factor).numel() for factor in factors)


def compare(make, stage, device="cpu", count=3, **options):
    """Returns this rank's elements of state, the plain optimizer's, and the warnings."""
    plain_model, plain = build(optimizers=both(make), device=device)
    steps(Plain(plain_model, plain), plain_model, count)
    with warnings.catch_warnings(record=True, action="always") as notices:
        zero, model = shard(stage, optimizers=both(make), device=device, **options)
        steps(zero, model, count)
    tolerance = EXACT if device == "cpu" and dist.get_world_size() != 3 else {}
    assert_same_weights(model, plain_model, **tolerance)
    for name, optimizer in plain.items():
        assert_same_optimizer(zero.optimizers[name], optimizer, **tolerance)
    zero.close()
    counts = (sum(map(moment_elements, each.values())) for each in (zero.optimizers, plain))
    return *counts, [str(notice.message) for notice in notices if "keeps its whole state" in str(notice.message)]


def assert_held_once(results, copies=1):
    assert sum(held for held, _, _ in results) == copies * results[0][1] > 0
    assert all(held < whole and not notices for held, whole, notices in results)


@pytest.mark.parametrize(
    "make",
    [muon, optim.Adafactor, from_transformers, Came, LAMB, Normalized],
    ids=["Muon", "Adafactor", "transformers", "CAME", "LAMB", "idle"],
)
def test_the_state_is_held_once_and_the_result_is_torchs_bit_for_bit(ranks, make):
    results = ranks(2).run(lambda: [compare(make, stage) for stage in (1, 2, 3)], timeout=180)
    for of_stage in zip(*results, strict=True):
        assert_held_once(of_stage)


@every_device
def test_with_offloading_and_more_ranks_than_tensors(ranks, device):
    def job():
        first = lambda params: Came(list(params)[:2])  # noqa: E731
        return [
            compare(first, 2, device),
            compare(lambda params: optim.Adafactor(list(params)[:2]), 2, device),
            compare(Came, 1, device, offload_optimizer=True),
            compare(optim.Adafactor, 1, device, offload_optimizer=True),
            compare(optim.Adafactor, 3, device, offload_optimizer=True, offload_parameters=True),
            compare(Normalized, 3, device, offload_optimizer=True, offload_parameters=True),
        ]

    for of_case in zip(*ranks.on(device, 3).run(job, timeout=300), strict=True):
        assert_held_once(of_case)


@pytest.mark.parametrize("make", [Came, muon])
def test_each_replica_holds_the_state_once(ranks, make):
    for of_stage in zip(*ranks(4).run(lambda: [compare(make, stage, shard_size=2) for stage in (1, 3)]), strict=True):
        assert_held_once(of_stage, copies=2)


def test_owners_are_balanced_by_size_within_each_player_and_over_all():
    def slots(*sizes):
        return [Slot("", p, 0, p.shape, p) for p in (nn.Parameter(torch.empty(size)) for size in sizes)]

    def loads(counted):
        return sorted(sum(slot.shape.numel() for slot in counted if slot.owner == rank) for rank in range(3))

    first, second = slots(1, 4, 9, 3, 2, 5), slots(6, 1, 1)
    for each in (first, second):
        assign_owners(each, first + second, 3)
    assert (loads(first), loads(second), loads(first + second)) == ([7, 8, 9], [1, 1, 6], [9, 10, 13])


def with_rule(rule):
    return functools.partial(Normalized, rule=rule)


def normalize_large(optimizer, group):
    """No small stand-in for the parameters would show this."""
    large = [gradient for gradient in gradients(group) if gradient.numel() > 60]
    total = sum(gradient.norm() for gradient in large)
    for gradient in large:
        gradient.div_(total)


@torch.compile(backend="eager", fullgraph=True)
def compiled_normalize(gradient):
    gradient.div_(1 + gradient.norm())


class Late(Normalized):
    """It begins to clip at its 12th step, which is long after any trial at the start."""

    def __init__(self, params):
        super().__init__(params, lambda _, group: clip(group, 1) if group["steps"] >= 12 else None)


def with_names(params):
    """A list beside the group's, which says that the last tensor learns more slowly."""

    def rule(optimizer, group):
        for name, p in zip(group["names"], group["params"], strict=False):
            if name == "head" and p.grad is not None:
                p.grad.mul_(0.01)

    (group,) = (optimizer := Normalized(params, rule)).param_groups
    group["names"] = ["body"] * (len(group["params"]) - 1) + ["head"]
    return optimizer


def with_collectives(params):
    return Normalized(params, lambda _, group: [dist.all_reduce(each, dist.ReduceOp.MAX) for each in gradients(group)])


COUPLED = {
    "clipping": with_rule(lambda optimizer, group: clip(group, 10)),
    "overflows": with_rule(skip_overflows),
    "places": with_rule(lambda _, group: [g.mul_(n) for n, g in enumerate(gradients(group))]),
    "names": with_names,
    "a count in the group": with_rule(lambda _, group: group.update(seen=len(gradients(group)))),
    "a tensor in an attribute": with_rule(lambda optimizer, group: setattr(optimizer, "last", gradients(group)[-1:])),
    "random numbers": with_rule(lambda _, group: [each.normal_() for each in gradients(group)]),
    "the first tensor": with_rule(lambda _, group: group["params"][0].mul_(0.5)),
    "large tensors": with_rule(normalize_large),
    "compiled": with_rule(lambda _, group: [*map(compiled_normalize, gradients(group))]),
    "LAMB": from_timm("Lamb"),
    "late": Late,
}


@pytest.mark.parametrize("name", COUPLED)
def test_an_optimizer_that_couples_its_tensors_is_exact_with_sharded_state(ranks, name):
    count = 13 if name == "late" else 3
    results = ranks(2).run(lambda: [compare(COUPLED[name], stage, count=count) for stage in (1, 3)], timeout=120)
    for of_stage in zip(*results, strict=True):
        assert_held_once(of_stage)


class WithKernels(Normalized):
    """It writes through bare memory, as an extension does."""

    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.detach().numpy()[...] -= 0.01 * self.state[p].setdefault("mean", torch.zeros_like(p)).add_(1).numpy()


def with_references(params):
    optimizer = Normalized(params, lambda optimizer, group: optimizer.first.mul_(0.5))
    optimizer.first = optimizer.param_groups[0]["params"][0]
    return optimizer


NEED_WHOLES = {
    "collectives of its own": with_collectives,
    "kernels of its own": WithKernels,
    "refers to its parameters": with_references,
    "shape in place": with_rule(lambda _, group: [g.sub_(g.clone().unsqueeze_(0).mean()) for g in gradients(group)]),
}


@pytest.mark.parametrize("reason", NEED_WHOLES)
@pytest.mark.parametrize("stage", [2, 3])
def test_an_optimizer_that_cannot_run_on_sharded_tensors_keeps_its_whole_state(ranks, reason, stage):
    first, second = ranks(2).run(compare, NEED_WHOLES[reason], stage, timeout=120)
    assert first[0] == second[0] == first[1]
    assert len(first[2]) == 2 and all(reason in notice for notice in first[2])


def test_an_optimizer_that_decides_by_the_loss_gets_the_same_one_on_every_rank(ranks):
    class Polyak(Normalized):
        def step(self, closure=None):
            loss = closure()
            self.param_groups[0]["lr"] = 0.1 * loss.item()
            super().step()
            return loss

    def loop(run, model, index, real, z):
        optimizer, own = run.optimizers["generator"], []

        def closure():
            optimizer.zero_grad()
            run.backward(loss := model.generator(z).square().mean())
            own.append(loss)
            if isinstance(run, Plain):
                dist.all_reduce(mean := loss.detach() / dist.get_world_size())
                return mean
            return loss

        result = optimizer.step(closure)
        assert isinstance(run, Plain) or result is own[0]

    ranks(2).run(lambda: [check(stage, loop, optimizers=both(Polyak), count=3) for stage in (0, 2, 3)])


def test_arguments_of_a_step_may_couple_the_tensors(ranks):
    class Limited(Normalized):
        def step(self, closure=None, limit=float("inf")):
            clip(self.param_groups[0], limit)
            super().step()

    def loop(run, model, index, real, z):
        with run.phase("generator") as optimizer:
            run.backward(model.generator(z).square().mean())
            optimizer.step(**{"limit": 0.01} if index else {})

    ranks(2).run(check, 2, loop, optimizers=both(Limited), count=3)


@pytest.mark.parametrize("stage", [2, 3])
def test_methods_and_properties_find_the_whole_state_and_every_rank_the_step_counts(ranks, stage):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        optimizer = run.optimizers["generator"]
        if dist.get_rank() == 0:
            assert not optimizer.supports_flat_params
        energy, held = optimizer.energy, state_elements(optimizer)
        optimizer.normalize()
        assert state_elements(optimizer) == held
        if index == 1:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for p in model.generator.parameters() if index == 2 else ():
            optimizer.state[p]["mean"] = torch.full(p.shape, 0.1)
        return energy, [optimizer.state[p]["step"] for p in model.generator.parameters()]

    ranks(2).run(check, stage, loop, optimizers=both(Came), count=4)


@pytest.mark.parametrize("successor", [Came, lambda params: Normalized(params, lambda _, group: clip(group, 0.1))])
def test_a_new_optimizer_may_take_over_the_entries_and_more_parameters(ranks, successor):
    def loop(run, model, index, real, z):
        if index == 1:
            run.optimizers["generator"].add_param_group({"params": model.generator[2].parameters()})
        if index == 2:
            (new := successor(model.generator.parameters())).state.update(run.optimizers["generator"].state)
            run.optimizers["generator"] = new
        alternate(run, model, index, real, z)
        model.zero_grad()

    def optimizers(model):
        return both(Came)(model) | {"generator": Came(model.generator[0].parameters())}

    ranks(2).run(check, 2, loop, optimizers=optimizers, count=4)


def test_transformers_schedule_reads_the_state_on_every_rank(ranks):
    def rates(stage):
        run, model = start(stage, optimizers=both(from_transformers))
        schedule = pytest.importorskip("transformers.optimization").AdafactorSchedule(run.optimizers["discriminator"])
        steps(run, model, 1)
        return schedule.get_lr()

    for found, expected in ranks(2).run(lambda: (rates(2), rates(None)), timeout=120):
        assert_same(found, expected)


def two_kinds(model):
    return {"generator": Came(model.generator.parameters()), "discriminator": muon(model.discriminator.parameters())}


def test_it_resumes_on_any_layout_and_exports_the_plain_state(ranks, tmp_path):
    """Stage 0 writes whole state in equal parts from all ranks, as every stage did in earlier releases."""

    def save(stage, **options):
        run, model = start(stage, optimizers=two_kinds, **options)
        steps(run, model, 2)
        run.save(tmp_path / str(stage))

    def resume(stage, saved, **options):
        run, model = start(stage, optimizers=two_kinds, **options)
        run.load(tmp_path / str(saved))
        held = sum(map(moment_elements, run.optimizers.values()))
        steps(run, model, 2)
        return tensors_of(model), held

    def job():
        expected, whole = resume(None, None)
        found = [resume(3, 0), resume(1, 3, offload_optimizer=True), resume(2, 2), resume(0, 3)]
        for weights, _ in found:
            assert_same(weights, expected, **EXACT)
        return [held / whole for _, held in found]

    ranks(4).run(lambda: (save(None), save(0), save(2, shard_size=2), save(3)))
    assert [sum(shares) for shares in zip(*ranks(2).run(job), strict=True)] == pytest.approx([1, 1, 1, 2])
    plain = [each["state"] for each in torch.load(tmp_path / "None")[1:]]
    for stage in "23":
        exported = to_lightning(Reader(tmp_path / stage))["optimizer_states"]
        assert_same([each["state"] for each in exported], plain, **EXACT)


def test_state_that_the_optimizer_keeps_in_bf16_resumes_in_bf16(ranks, tmp_path):
    """Torch's loading widens it, and this optimizer's `__setstate__` casts it back."""
    optimizers = both(from_timm("AdafactorBigVision"))

    def resume(stage):
        run, model = start(stage, optimizers=optimizers)
        steps(run, model, 2)
        run.save(tmp_path / str(stage))
        run, model = start(stage, optimizers=optimizers)
        run.load(tmp_path / str(stage))
        steps(run, model, 2)
        return tensors_of(model)

    ranks(2).run(lambda: [assert_same(resume(stage), resume(None), **EXACT) for stage in (0, 3)])


def test_bf16_weights_with_offloaded_masters(ranks):
    def job():
        zero, model = shard(3, optimizers=two_kinds, precision="bf16-true", offload_optimizer=True)
        masters, plain = build(optimizers=two_kinds)
        masters.bfloat16().float()
        steps(zero, model, 3)
        steps(Plain(masters, plain), masters, 3)
        assert_same_weights(model, masters.bfloat16(), **EXACT)
        assert_same_optimizer(zero.optimizers["discriminator"], plain["discriminator"], **EXACT)

    ranks(2).run(job)


def test_the_plan_gives_the_fullest_rank_and_names_what_is_not_sharded(ranks):
    def optimizers(model):
        whole = with_references(model.discriminator.parameters())
        return {"generator": muon(model.generator.parameters()), "discriminator": whole}

    def job():
        zero, model = shard(2, optimizers=optimizers)
        steps(zero, model, 1)
        return gan_zero.memory_report(model).bytes(kind="optimizer")

    held, estimator = ranks(2).run(job)[0], Estimator(*build(optimizers=optimizers))
    assert (estimator.on_owners, [*estimator.unsharded]) == (["generator"], ["discriminator"])
    assert estimator.estimate(Settings(stage=2), 2)["device"]["optimizer"] == max(held) > min(held)


def deep():
    return Pair(*(mlp(*[256] * 33, wrap=lambda layer: nn.Linear(256, 256, bias=False)) for _ in range(2)))


def peak_during(action):
    """The most bytes that torch had allocated beyond those at the start."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        action()
    events = [each for each in trace.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize(("stage", "precision"), [(2, "32-true"), (3, "bf16-true")])
def test_a_step_takes_memory_for_a_ranks_share_and_the_plan_knows_it(ranks, stage, precision):
    def job():
        model, optimizers = build(deep, both(functools.partial(optim.Muon, ns_steps=1)))
        zero = gan_zero.GANZero(model, optimizers, stage=stage, precision=precision)
        steps(zero, model, 1)
        with zero.phase("generator") as optimizer:
            zero.backward(sum(p.sum() for p in model.generator.parameters()))
            # Gloo's all-gather of the new weights goes through a buffer, with any optimizer.
            with mock.patch.object(collectives, "start_all_gather", return_value=[]):
                peak = peak_during(optimizer.step)
        return peak, gan_zero.memory_report(model).bytes(kind="optimizer")

    results, share = ranks(4).run(job), 32 * 256 * 256 * 4 // 4
    estimator, settings = Estimator(*build(deep, both(optim.Muon))), Settings(stage=stage, precision=precision)
    wholes = 1 if stage == 2 else 2  # The gradients, and at stage 3 the weights.
    for peak, counted in results:
        assert wholes * share <= peak < (wholes + 1.25) * share
        assert counted == [estimator.estimate(settings, 4)["device"]["optimizer"]] * 4
