"""Batches, losses and trainer options that a schedule must read rightly, or refuse."""

import collections
import copy
import dataclasses
import functools
import math
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_support import PLAIN, Scheduled, loader, trainer
from parity import assert_same, assert_same_weights, build, shard
from plain_torch import Plain, batches, d_loss, g_loss, two_optimizers, update
from test_compiled_phases import counted_backend
from test_own_loop import losses_of
from torch.optim.lr_scheduler import LambdaLR

from gan_zero import EMA, ScheduleError

D, G = {"name": "discriminator"}, {"name": "generator"}
Pair = collections.namedtuple("Pair", "real fake")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Posterior:
    """It refers to itself and to the model, and computes an attribute when first asked."""

    def __init__(self, mean, model):
        self.inner, self.model, self.itself = {"logits": torch.distributions.Bernoulli(logits=mean)}, model, self

    def mean(self):
        return self.inner["logits"].probs.logit()


def parts_of(batch, count=2):
    """The parts that a phase with `micro_batches` is given."""
    (zero, model), parts = shard(0), []

    def loss(part):
        parts.append(part)
        return model.generator[0].weight.sum()

    zero.run({"phases": [G | {"micro_batches": count}]}, {"generator": loss}, batch)
    return parts


def test_micro_batches_split_whatever_has_an_item_for_each_sample(ranks):
    def job():
        samples = [
            {"image": torch.tensor([index]), "text": "abcde"[index], "tags": [f"{index}"] * 2} for index in range(5)
        ]
        batch = torch.utils.data.default_collate(samples) | {
            "array": np.arange(5),
            "nested": Frozen(collections.UserDict(paths=tuple("vwxyz"), sizes=[(each, each) for each in range(5)])),
            "records": [{"id": index} for index in range(5)],
            "whole": types.SimpleNamespace(shape=(8, 8), title="12345", scale=torch.tensor(2.0)),
        }
        before = copy.deepcopy(batch["nested"])
        for part, rows in zip(parts_of(batch), ([0, 1, 2], [3, 4]), strict=True):
            assert part["image"].flatten().tolist() == part["array"].tolist() == rows
            assert part["text"] == ["abcde"[row] for row in rows]
            assert part["tags"] == [tuple(map(str, rows))] * 2
            assert part["records"] == [{"id": row} for row in rows]
            assert part["nested"].value == {"paths": tuple("vwxyz"[r] for r in rows), "sizes": [(r, r) for r in rows]}
            assert part["whole"] == batch["whole"]
        assert batch["nested"] == before
        first, _ = parts_of([torch.arange(2), ("a", "b")])  # It is as long as the batch, but is no list of samples.
        assert (first[0].tolist(), first[1]) == ([0], ("a",))
        for unclear, message in [
            ([("a", "b"), ("c", "d")], "either the lists or their items"),
            (torch.distributions.Normal(torch.zeros(2), 1), "inside its Normal"),
            (collections.deque("ab"), "inside its deque"),
            ([torch.zeros(3), torch.zeros(4)], r"\[2, 3, 4\] rows"),
        ]:
            with pytest.raises(ScheduleError, match=message):
                parts_of({"images": torch.zeros(2), "other": unclear})

    ranks(1).run(job)


def test_a_list_as_long_as_the_batch_is_read_as_in_earlier_batches_or_refused(ranks):
    def last_parts(*batches):
        (zero, model), parts = shard(0), []

        def loss(part):
            parts.append(part[1:])
            return model.generator[0].weight.sum()

        for size, *others in batches:
            zero.run({"phases": [G | {"micro_batches": 2}]}, {"generator": loss}, [torch.zeros(size), *others])
        return parts[-2:]

    def job():
        assert last_parts([4, (8, 9)], [2, (8, 9)]) == [[(8, 9)], [(8, 9)]]
        assert last_parts([4, [0.1, 0.2, 0.3]], [3, [0.1, 0.2, 0.3]]) == [[[0.1, 0.2, 0.3]]] * 2
        assert last_parts([4, [0, 1, 2, 3]], [2, [8, 9]]) == [[[8]], [[9]]]
        assert last_parts([4, (8, 9), [0, 1, 2, 3]], [2, (8, 9), [0, 1]]) == [[(8, 9), [0]], [(8, 9), [1]]]
        names = {"classes": ["cat", "dog", "owl"]}
        assert last_parts([4, names, list("abcd")], [3, names, list("efg")]) == [[names, ["e", "f"]], [names, ["g"]]]
        assert [len(mean) for (mean,) in last_parts([4, np.ones(3)], [3, np.ones(3)])] == [3, 3]
        assert last_parts([4, []], [4, list("abcd")], [4, []], [2, list("ef")]) == [[["e"]], [["f"]]]
        for unclear in ((8, 9), [8, 9]):
            with pytest.raises(ScheduleError, match=r"8, 9. may have a number for each of the 2 samples"):
                last_parts([2, unclear])
        with pytest.raises(ScheduleError, match=r"batch\[1\]\['classes'\] has 3 items for 2 samples"):
            last_parts([3, names], [2, names])

    ranks(1).run(job)


class Forwarding:
    """It can't be copied or pickled in the ordinary way."""

    def __init__(self, **entries):
        self.entries = entries

    def __getattr__(self, name):
        return self.entries[name]


class Cached:
    """It leaves an attribute out of its pickles."""

    def __init__(self, fake):
        self.fake, self.factor = fake, 1

    def __getstate__(self):
        return {"fake": self.fake}


WRAPPERS = {
    "forwarding": (lambda fake, model: Forwarding(fake=fake), lambda held: held.fake),
    "cached": (lambda fake, model: Cached(fake), lambda held: held.fake * held.factor),
    "slots": (lambda fake, model: Frozen([fake]), lambda held: held.value[0]),
    "namespace": (lambda fake, model: types.SimpleNamespace(pair=Pair(None, fake)), lambda held: held.pair.fake),
    "mapping": (lambda fake, model: collections.UserDict(fake=fake), lambda held: held.pop("fake")),
    "posterior": (Posterior, Posterior.mean),
}


@pytest.mark.parametrize("phases", [[D, G], [G, D]], ids=["critic first", "critic last"])
def test_tensors_inside_any_object_are_detached_for_the_other_player(ranks, phases):
    def job():
        for wrap, unwrap in WRAPPERS.values():
            (plain_model, optimizers), (zero, model) = build(), shard(2)
            plain = Plain(plain_model, optimizers)
            losses = {  # The critic's has no `detach()`.
                "discriminator": lambda held, m=model, f=unwrap: m.discriminator(f(held)).square().mean(),
                "generator": lambda held, m=model, f=unwrap: g_loss(m, f(held)),
            }
            for _, z in batches(2):
                zero.run({"phases": phases}, losses, z, shared_forward=lambda z: wrap(model.generator(z), model))  # noqa: B023
                fake = plain_model.generator(z)
                for phase in phases:
                    with plain.phase(phase["name"]) as optimizer:
                        critic = plain_model.discriminator
                        plain.backward(
                            g_loss(plain_model, fake) if phase == G else critic(fake.detach()).square().mean()
                        )
                        optimizer.step()
            assert_same_weights(model, plain_model)

    ranks(1).run(job)


def test_the_shared_forward_has_a_graph_only_to_players_that_run_and_is_freed_at_once(ranks):
    def job():
        (zero, model), has_graph, fakes = shard(3), [], []
        schedule = {"phases": [D | {"stop": 7}, G | {"every": 2, "probability": 0.6}]}

        def shared(batch):
            fakes.append(weakref.ref(fake := model.generator(batch[1])))
            has_graph.append(fake.grad_fn is not None)
            return batch[0], fake

        losses = {"discriminator": lambda pair: d_loss(model, *pair), "generator": lambda pair: g_loss(model, pair[1])}
        ran = []
        for batch in batches(12):
            ran.append("generator" in zero.run(schedule, losses, batch, shared_forward=shared))
            assert fakes[-1]() is None
        assert has_graph == ran and 0 < sum(ran) < 6
        assert all(param.requires_grad for param in model.parameters())

    ranks(2).run(job)


def test_a_shared_graph_that_cant_be_used_names_the_fix(ranks):
    def job():
        (zero, model), ((_, z),) = shard(0), batches(1)
        both = {"discriminator": lambda get: get().mean(), "generator": lambda get: -get().mean()}
        with pytest.raises(RuntimeError, match="not through `self` or a closure"):
            zero.run({"phases": [D, G]}, both, z, shared_forward=lambda z: model.discriminator(model.generator(z)).mean)
        direct = dict.fromkeys(both, torch.mean)

        def score(z):
            return model.discriminator(model.generator(z))

        with pytest.raises(RuntimeError, match="set `simultaneous: true`"):
            zero.run({"phases": [D, G]}, direct, z, shared_forward=score)
        for keys in ({"micro_batches": 2}, {"cuda_graph": True}, {"repeat": 2}):
            with pytest.raises(ScheduleError, match=f"(?s)phase 2: .*Remove `{next(iter(keys))}`"):
                late = G | keys | {"start": 1000}
                zero.run({"phases": [D, late], "simultaneous": True}, direct, z, shared_forward=score)

    ranks(1).run(job)


class ThroughData(torch.optim.Optimizer):
    """It writes to `p.data`, which autograd doesn't notice."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param.data.add_(param.grad, alpha=-group["lr"])


class Outdating(Scheduled):
    """Its generator's loss leads through the weights that the discriminator's update has just changed."""

    def __init__(self, optimizer):
        super().__init__()
        self.make_optimizer = optimizer

    def configure_optimizers(self):
        return [self.make_optimizer(network.parameters()) for network in (self.generator, self.discriminator)]

    def shared_forward(self, batch):
        return self.discriminator(self.generator(batch[1])).mean()

    def discriminator_loss(self, score):
        return score

    def generator_loss(self, score):
        return -score


@pytest.mark.parametrize("stage", [0, 3, PLAIN])
def test_no_optimizer_outdates_a_shared_graph_unnoticed(ranks, stage):
    def job():
        for optimizer in (functools.partial(torch.optim.Adam, fused=True), ThroughData):
            with pytest.raises(RuntimeError, match="set `simultaneous: true`"):
                trainer(stage).fit(Outdating(optimizer), loader(batches(1)))

    ranks(1).run(job)


def test_terms_that_the_schedule_and_the_loss_disagree_on_are_refused_before_any_update(ranks):
    def job():
        (zero, model), ((_, z),) = shard(2), batches(1)

        def run(terms, result):
            loss = {"generator": lambda z: result(model.generator(z).square().mean())}
            return zero.run({"phases": [G | {"terms": terms}]}, loss, z)

        for terms, result, message in [
            ({"contnet": 2}, lambda loss: {"content": loss}, 'phase 1: .*"contnet".*\nDid you mean "content"'),
            ({"advresarial": {9: 0, 99: 1}}, lambda loss: {"adversarial": loss}, 'Did you mean "adversarial"'),
            ({"content": 1, "kl": 1}, lambda loss: {"content": loss}, "give `None` as its value"),
            ({"content": 1}, lambda loss: loss, "gave no named terms"),
            (None, lambda loss: {"content": loss.expand(2)}, r'shape \(2,\) as the term "content"'),
            (None, lambda loss: {"content": loss, "kl": 0.0}, 'a float as the term "kl"'),
        ]:
            with pytest.raises((ScheduleError, TypeError), match=message):
                run(terms, result)
        with pytest.raises(ValueError, match="either the total or its terms"):
            run(None, lambda loss: {"loss": 2 * loss, "content": loss})
        assert_same_weights(model, build()[0])
        assert "generator/loss" in run({"loss": 1}, lambda loss: {"loss": loss, "content": loss})
        expected = ["generator", "generator/content"]
        assert list(run({"content": 1, "kl": {9: 0, 99: 1}}, lambda loss: {"content": loss})) == expected
        assert list(run({"kl": 1}, lambda loss: {"content": loss, "kl": None})) == expected

    ranks(1).run(job)


def test_probability_draws_alike_on_all_ranks_and_from_no_generator_of_the_users(ranks):
    def job():
        (zero, model), schedule = shard(1), {"phases": [D | {"probability": 0.5}, G | {"probability": 0.5}]}
        data = batches(12)
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(dist.get_rank())
        before = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        ran = [tuple(zero.run(schedule, losses_of(model), batch)) for batch in data]
        assert before == (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate())
        return ran

    first, second = ranks(2).run(job)
    assert first == second and len(set(first)) > 2


def warm_up(optimizer):
    return LambdaLR(optimizer, lambda count: min(1, (count + 1) / 4))


@pytest.mark.parametrize("stage", [2, PLAIN, "zero.run"])
def test_a_scheduler_that_follows_updates_waits_for_a_late_critic_and_passes_over_a_skip(ranks, stage):
    schedule = {"phases": [D | {"start": 2, "accumulate": 2}, G | {"repeat": 2, "every": 4}]}

    def spoilt(loss, iteration):
        return loss * math.nan if iteration == 4 else loss

    class Warming(Scheduled):
        def configure_optimizers(self):
            optimizers = super().configure_optimizers()
            return optimizers, [{"scheduler": warm_up(each), "interval": "update"} for each in optimizers]

        def discriminator_loss(self, batch):
            return spoilt(super().discriminator_loss(batch), self.global_step)

    def job():
        expected, optimizers = build()
        plain, schedulers = Plain(expected, optimizers), {name: warm_up(each) for name, each in optimizers.items()}
        losses, data = losses_of(expected), batches(8)
        for index, batch in enumerate(data):
            if index in (3, 7):
                update(
                    plain, "discriminator", lambda i=index: sum(map(losses["discriminator"], data[i - 1 : i + 1])) / 2
                )
                schedulers["discriminator"].step()
            for _ in range(2 * (index % 4 == 0)):
                update(plain, "generator", lambda batch=batch: losses["generator"](batch))
                schedulers["generator"].step()
        if stage == "zero.run":
            zero, model = shard(3)
            found, losses = [warm_up(each) for each in zero.optimizers.values()], losses_of(model)
            critic = losses["discriminator"]
            losses["discriminator"] = lambda batch: spoilt(critic(batch), zero.iteration)
            for batch in data:
                zero.run(schedule, losses, batch, schedulers=found)
            with pytest.raises(ValueError, match="belongs to no player"):
                zero.run(schedule, losses, batch, schedulers=list(schedulers.values()))
        else:
            (run := trainer(stage)).fit(model := Warming(schedule), loader(data))
            found = [config.scheduler for config in run.lr_scheduler_configs]
        assert [scheduler.last_epoch for scheduler in found] == [4, 2]
        assert_same_weights(model, expected)

    ranks(2).run(job)


def test_the_manuals_recipe_skips_a_strong_critic_on_all_ranks_alike(ranks):
    class Skipping(Scheduled):
        def discriminator_loss(self, batch):
            loss = super().discriminator_loss(batch)
            mean = self.trainer.strategy.reduce(loss.detach().clone())
            return None if mean < 1.3 else loss

    def job():
        (expected, optimizers), skipped = build(), []
        plain, losses = Plain(expected, optimizers), losses_of(expected)
        for batch in batches(8):
            dist.all_reduce(total := losses["discriminator"](batch).detach())
            skipped.append(bool(total / 2 < 1.3))
            for name in ["discriminator", "generator"][skipped[-1] :]:
                update(plain, name, lambda name=name, batch=batch: losses[name](batch))
        assert any(skipped) and not all(skipped)
        trainer(3).fit(module := Skipping(), loader(batches(8)))
        assert_same_weights(module, expected)

    ranks(2).run(job)


@pytest.mark.parametrize(("stage", "algorithm"), [(1, "norm"), (PLAIN, "value")])
def test_the_trainers_accumulation_and_clipping_apply_to_every_player(ranks, stage, algorithm):
    def follow(average, network):
        for mean, live in zip(average, network.parameters(), strict=True):
            mean.lerp_(live.detach(), 0.5)

    def job():
        (expected, optimizers), data = build(), batches(6)
        plain, losses = Plain(expected, optimizers), losses_of(expected)
        clip = getattr(torch.nn.utils, f"clip_grad_{algorithm}_")
        average = list(copy.deepcopy(expected.generator).requires_grad_(False).parameters())
        for first, second in zip(data[::2], data[1::2], strict=True):
            follow(average, expected.generator)  # An EMA counts batches, with or without an update.
            early = torch.autograd.grad(losses["generator"](first) / 2, list(expected.generator.parameters()))
            for name in ("discriminator", "generator"):
                with plain.phase(name) as optimizer:
                    for param, gradient in zip(expected.generator.parameters(), early, strict=True):
                        param.grad = gradient if name == "generator" else None
                    plain.backward(sum(map(losses[name], [second] if name == "generator" else [first, second])) / 2)
                    clip(getattr(expected, name).parameters(), 0.02)
                    optimizer.step()
            follow(average, expected.generator)
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.02, "gradient_clip_algorithm": algorithm}
        run = trainer(stage, callbacks=[ema := EMA("generator", decay=0.5)], **options)
        run.fit(module := Scheduled(), loader(data))
        assert_same_weights(module, expected)
        assert (run.accumulate_grad_batches, run.gradient_clip_val, run.global_step) == (2, 0.02, 6)
        with ema.applied():
            assert_same(list(module.generator.parameters()), average)

    ranks(2).run(job)


def test_options_that_contradict_the_schedule_name_its_key(ranks):
    def with_scheduler(**keys):
        class Configured(Scheduled):
            def configure_optimizers(self):
                optimizers = list(two_optimizers(self).values())
                return optimizers, [{"scheduler": warm_up(optimizers[0]), **keys}]

        return Configured()

    def job():
        own = {"phases": [D, G | {"accumulate": 3}], "players": {"generator": {"clip_norm": 2}}}
        for module, options, message in [
            (Scheduled(own), {"accumulate_grad_batches": 2}, "its own `accumulate`"),
            (Scheduled(own), {"gradient_clip_val": 1}, "its own `clip_norm`"),
            (Scheduled(), {"callbacks": [pl.callbacks.GradientAccumulationScheduler({1: 2})]}, "phases `accumulate`"),
            (with_scheduler(interval="updates"), {}, 'Use "update", "step" or "epoch"'),
            (with_scheduler(interval="update", frequency=2), {}, "can't have a `frequency`"),
        ]:
            with pytest.raises(ValueError, match=message):
                (run := trainer("auto", **options)).fit(module, loader(batches()))
            assert run.accumulate_grad_batches == options.get("accumulate_grad_batches", 1)

    ranks(1).run(job)


@pytest.mark.parametrize("stage", [3, PLAIN])
def test_a_schedule_assigned_during_fit_applies_from_the_next_iteration(ranks, stage):
    """The generator's sum goes on through the change of its weight, and its compiled code is kept."""

    class Changing(Scheduled):
        def discriminator_loss(self, batch):
            self.schedule = {"phases": [G | {"accumulate": 2, "weight": 3, "compile": True}]}
            return super().discriminator_loss(batch)

    def job():
        (expected, optimizers), data = build(), batches(4)
        plain, losses = Plain(expected, optimizers), losses_of(expected)
        update(plain, "discriminator", lambda: losses["discriminator"](data[0]))
        update(plain, "generator", lambda: (losses["generator"](data[0]) + 3 * losses["generator"](data[1])) / 2)
        update(plain, "generator", lambda: 1.5 * sum(map(losses["generator"], data[2:])))
        with counted_backend() as graphs:
            trainer(stage).fit(
                module := Changing({"phases": [D, G | {"accumulate": 2, "compile": True}]}), loader(data)
            )
        assert_same_weights(module, expected)
        assert len(graphs) == 1

    ranks(2).run(job)


def test_a_faulty_schedule_assigned_during_fit_is_refused(ranks):
    class Changing(Scheduled):
        def on_train_batch_end(self, *args):
            self.schedule = {"phases": [{"name": "generater"}]}

    def job():
        with pytest.raises(ScheduleError, match='Did you mean "generator"'):
            trainer(2).fit(Changing(), loader(batches()))

    ranks(1).run(job)


def test_a_sum_is_dropped_at_its_stop_in_silence_and_by_a_new_schedule_with_a_warning(ranks):
    def job():
        (expected, optimizers), (zero, model), data = build(), shard(2), batches(5)
        schedule = {"phases": [D | {"accumulate": 2, "stop": 3}, G | {"accumulate": 5}]}
        with warnings.catch_warnings(action="error"):
            for batch in data[:4]:
                zero.run(schedule, losses_of(model), batch)
        with pytest.warns(UserWarning, match='"generator" had accumulated 4 of 5') as caught:
            zero.run({"phases": [G]}, losses_of(model), data[4])
        plain, losses = Plain(expected, optimizers), losses_of(expected)
        update(plain, "discriminator", lambda: sum(map(losses["discriminator"], data[:2])) / 2)
        update(plain, "generator", lambda: losses["generator"](data[4]))
        assert len(caught) == 1
        assert_same(list(model.parameters()), list(expected.parameters()))

    ranks(2).run(job)
