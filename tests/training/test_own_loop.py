"""`zero.run`, `zero.ema` and a mapping of networks, against the same training written out in plain torch."""

import copy
import math
import subprocess
import sys

import pytest
import torch
from counted_graphs import counted_graphs
from lightning_support import Scheduled, loader, r1, trainer
from parity import SMALL, assert_same, assert_same_optimizer, assert_same_weights, build, every_stage, shard
from plain_torch import Plain, alternate, batches, d_loss, g_loss, update
from test_compiled_phases import counted_backend
from torch.nn.utils import clip_grad_norm_

import gan_zero

SCHEDULE = """
phases:
  - {name: discriminator, repeat: 2, micro_batches: 2}
  - {name: r1, player: discriminator, every: 3, offset: 1, weight: 5}
  - {name: generator, every: 2}
players:
  generator: {clip_norm: 0.05}
"""
ALTERNATING = {"phases": [{"name": "discriminator"}, {"name": "generator"}]}


def losses_of(model):
    return {
        "discriminator": lambda batch: d_loss(model, batch[0], model.generator(batch[1])),
        "generator": lambda batch: g_loss(model, model.generator(batch[1])),
        "r1": lambda batch: r1(model, batch[0]),
    }


def train_plainly(count):
    """`SCHEDULE`, and an average of the generator with a half-life of 2 that ramps up."""
    model, optimizers = build()
    plain, losses, average, history = Plain(model, optimizers), losses_of(model), copy.deepcopy(model.generator), []
    for index, batch in enumerate(batches(count)):
        history.append(seen := {})
        for name in ["discriminator"] * 2 + ["r1"] * (index % 3 == 1) + ["generator"] * (index % 2 == 0):
            with plain.phase("generator" if name == "generator" else "discriminator") as optimizer:
                seen[name] = (loss := losses[name](batch)).detach()
                plain.backward(loss * (5 if name == "r1" else 1))
                if name == "generator":
                    clip_grad_norm_(model.generator.parameters(), 0.05)
                optimizer.step()
        for mean, live in zip(average.parameters(), model.generator.parameters(), strict=True):
            mean.data.lerp_(live.data, 1 - 0.5 ** (1 / min(2, 0.5 * index)) if index else 1)
    return model, optimizers, average, history


@every_stage
@pytest.mark.parametrize("average_first", [True, False])
def test_a_schedule_and_an_average_train_and_resume_like_plain_torch(ranks, stage, average_first, tmp_path):
    (path := tmp_path / "schedule.yaml").write_text(SCHEDULE)

    def job():
        expected, plain_optimizers, plain_average, plain_history = train_plainly(7)
        history, data = [], batches(7)
        for leg, (leg_stage, end) in enumerate([(stage, 3), (3 - stage, 7)]):
            model, optimizers = build()
            zero = gan_zero.GANZero(dict(model.named_children()), optimizers, stage=leg_stage, deepspeed_config=SMALL)
            if leg and not average_first:
                zero.load(tmp_path / "saved")
            ema = zero.ema(model.generator if leg else "generator", half_life=2, ramp_up=0.5)
            if leg and average_first:
                zero.load(tmp_path / "saved")
            while zero.iteration < end:
                history.append(zero.run(path, losses_of(model), data[zero.iteration]))
                ema.update()
            zero.save(tmp_path / "saved")
        assert_same(history, plain_history)
        with ema.applied():
            assert_same(list(model.generator.parameters()), list(plain_average.parameters()))
        assert_same_weights(model, expected)
        for name, optimizer in plain_optimizers.items():
            assert_same_optimizer(zero.optimizers[name], optimizer)
        saved = gan_zero.load_weights(tmp_path / "saved", submodule="generator", ema=True)
        assert_same(dict(saved), dict(plain_average.state_dict()))

    ranks(2).run(job)


@every_stage
def test_a_shared_forward_under_autocast(ranks, stage):
    def job():
        plain_model, optimizers = build()
        plain, (zero, model) = Plain(plain_model, optimizers, torch.bfloat16), shard(stage, precision="bf16-mixed")
        losses = {"discriminator": lambda pair: d_loss(model, *pair), "generator": lambda pair: g_loss(model, pair[1])}
        for real, z in batches():
            alternate(plain, plain_model, 0, real, z)
            zero.run(ALTERNATING, losses, (real, z), shared_forward=lambda batch: (batch[0], model.generator(batch[1])))
        assert_same_weights(model, plain_model)

    ranks(2).run(job)


def test_a_schedule_may_change_and_its_rules_end_with_the_iteration(ranks):
    def job():
        (plain_model, optimizers), (zero, model), (batch,) = build(), shard(2), batches(1)
        plain, schedule = Plain(plain_model, optimizers), copy.deepcopy(ALTERNATING)
        for names in (["discriminator", "generator"], ["discriminator"]):
            assert list(zero.run(schedule, losses_of(model), batch)) == names
            schedule["phases"].pop()
            for name in names:
                update(plain, name, lambda name=name: losses_of(plain_model)[name](batch))
        zero.run(ALTERNATING, dict.fromkeys(losses_of(model), lambda batch: None), batch)
        assert_same_weights(model, plain_model)
        update(zero, "discriminator", lambda: losses_of(model)["discriminator"](batch) * math.nan)
        assert model.discriminator[0].weight.isnan().all()

    ranks(2).run(job)


def test_a_trainers_checkpoint_goes_on_without_lightning(ranks, tmp_path):
    def job():
        for steps in (5, 3):
            callback = gan_zero.EMA("generator", decay=0.9, ramp_up=0.5)
            run = trainer(2, callbacks=[callback])
            run.fit(Scheduled(), loader(batches(5)[:steps]))
            run.save_checkpoint(tmp_path / str(steps))
        zero, model = shard(3)
        ema = zero.ema("generator", decay=0.9, ramp_up=0.5)
        zero.load(tmp_path / "3")
        for batch in batches(5)[zero.iteration :]:
            zero.run(ALTERNATING, losses_of(model), batch)
            ema.update()
        zero.save(tmp_path / "own")
        for averaged in (False, True):
            assert_same(*(dict(gan_zero.load_weights(tmp_path / name, ema=averaged)) for name in ("own", "5")))

    ranks(2).run(job)


def test_an_average_that_the_checkpoint_lacks_starts_from_its_weights(ranks, tmp_path):
    def job():
        zero, model = shard(2)
        zero.run(ALTERNATING, losses_of(model), batches(1)[0])
        zero.save(tmp_path / "saved")
        zero, other = shard(2)
        ema = zero.ema("generator", decay=0.9)
        with pytest.warns(UserWarning, match='no EMA of "generator"'):
            zero.load(tmp_path / "saved")
        with ema.applied():
            assert_same(list(other.parameters()), list(model.parameters()))

    ranks(1).run(job)


def train_fast(device, key, fresh_functions):
    (plain_model, optimizers), (zero, model) = build(device=device), shard(1, device=device)
    schedule, losses = {"phases": [phase | {key: True} for phase in ALTERNATING["phases"]]}, losses_of(model)
    for real, z in batches(6, device=device):
        alternate(Plain(plain_model, optimizers), plain_model, 0, real, z)
        if fresh_functions:  # Each holds this iteration's latents, which are not in the batch.
            losses = {name: lambda real, f=f, z=z: f((real, z)) for name, f in losses_of(model).items()}
        zero.run(schedule, losses, real if fresh_functions else (real, z))
    assert_same_weights(model, plain_model)


@pytest.mark.parametrize("fresh_functions", [False, True])
def test_phases_are_compiled_once(ranks, fresh_functions):
    def job():
        with counted_backend() as graphs:
            train_fast("cpu", "compile", fresh_functions)
        return len(graphs)

    assert ranks(2).run(job) == [2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize(("fresh_functions", "expected"), [(False, [4, 4]), (True, [])])
def test_a_graph_is_replayed_only_for_the_function_that_was_captured(ranks, fresh_functions, expected):
    def job():
        with counted_graphs() as replays:
            train_fast("cuda", "cuda_graph", fresh_functions)
        return replays

    assert ranks.on("cuda", 2).run(job) == [expected] * 2


def test_bad_input_names_the_fix_and_changes_nothing(ranks):
    def job():
        (zero, model), (batch,) = shard(3), batches(1)
        losses, graphed = losses_of(model), {"phases": [{"name": "generator", "cuda_graph": True}]}
        zero.ema("generator", decay=0.9)
        for message, call in {
            'no function in `losses`.\nDid you mean "generater"': lambda: zero.run(
                ALTERNATING, {"discriminator": losses["discriminator"], "generater": losses["generator"]}, batch
            ),
            "`losses` must map": lambda: zero.run(ALTERNATING, list(losses.values()), batch),
            "Add `player: discriminator`": lambda: zero.run({"phases": [{"name": "r1"}]}, losses, batch),
            "`cuda_graph` at stage 3": lambda: zero.run(graphed, losses, batch),
            r'`losses\["discriminator"\]` gave a float': lambda: zero.run(
                ALTERNATING, losses | {"discriminator": lambda batch: 1.0}, batch
            ),
            "has an average already": lambda: zero.ema(model.generator, decay=0.5),
            "Name one of: generator, discriminator": lambda: zero.ema("critic", decay=0.5),
            "must map names to networks": lambda: gan_zero.GANZero([model.generator], {}),
            "Rename it": lambda: gan_zero.GANZero({"a.b": model.generator}, {}),
        }.items():
            with pytest.raises((TypeError, ValueError), match=message):
                call()
        assert zero.iteration == 0
        assert_same_weights(model, build()[0])

    ranks(1).run(job)


@pytest.mark.slow
def test_it_needs_no_lightning():
    program = """
import sys, torch, gan_zero
network = torch.nn.Linear(2, 1)
zero = gan_zero.GANZero({"g": network}, {"g": torch.optim.SGD(network.parameters())})
zero.run({"phases": [{"name": "g"}]}, {"g": lambda batch: network(batch).sum()}, torch.ones(2))
zero.ema("g", decay=0.5).update()
assert not {"pytorch_lightning", "lightning", "lightning_fabric"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
