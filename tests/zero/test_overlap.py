"""Stages 0 and 1, and the replicas of `shard_size`, send a gradient once, during its last backward."""

import contextlib
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, assert_same_weights, build, check, every_device, shard, train
from plain_torch import LATENT, WIDTH, Pair, Plain, batches, d_loss, g_loss, mlp, update
from reductions import assert_overlapped, elements, recording
from torch import nn
from torch.utils.checkpoint import checkpoint

import gan_zero
from gan_zero.comm import watcher
from gan_zero.comm.agreement import Agreement

lazy_stages = pytest.mark.parametrize("stage", [0, 1])


def deep():
    return Pair(mlp(LATENT, 12, 12, 12, 12, WIDTH), mlp(WIDTH, 12, 12, 12, 12, 1))


def critic_loss(model, real, z):
    return d_loss(model, real, model.generator(z))


def in_parts(count):
    """A loop whose critic takes `count(index)` backwards for an update."""

    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            for part in range(count(index)):
                run.backward(critic_loss(model, real + part, z))
            optimizer.step()
        update(run, "generator", lambda: g_loss(model, model.generator(z)))

    return loop


SCHEDULES = {
    "one backward": ({}, {}),
    "micro_batches": ({"micro_batches": 3}, {}),
    "accumulate": ({"accumulate": 2}, {}),
    "repeat": ({"repeat": 2, "micro_batches": 2}, {}),
    "yields": ({"micro_batches": 2, "accumulate": 2}, {}),
    "simultaneous": ({"micro_batches": 2}, {"simultaneous": True}),
}


def check_schedule(stage, name, device="cpu", **options):
    keys, top = SCHEDULES[name]
    schedule = {"phases": [{"name": "discriminator", **keys}, {"name": "generator"}], **top}
    (zero, model), (plain_model, optimizers) = shard(stage, deep, device=device, **options), build(deep, device=device)

    def yielding(batch):
        for _ in range(2):
            yield critic_loss(model, *batch) / 2

    losses = {"generator": lambda batch: g_loss(model, model.generator(batch[1]))}
    losses["discriminator"] = yielding if name == "yields" else lambda batch: critic_loss(model, *batch)
    data = batches(4, device=device)
    for batch in data[:2]:
        zero.run(schedule, losses, batch)
    with recording() as sent:
        for batch in data[2:]:
            zero.run(schedule, losses, batch)
    updates = 2 * keys.get("repeat", 1) // keys.get("accumulate", 1)
    expected = updates * elements(model.discriminator) + 2 * elements(model.generator)
    if "shard_size" in options:
        sent = [each for each in sent if each.kind == "all_reduce"]
        own = sum(each.elements for each in sent)
        dist.all_reduce(total := torch.tensor(own, device=device))
        assert total == 2 * expected  # Each of the two replicas has sent every element once.
        expected = own
    assert_overlapped(sent, expected, updates + 2)

    def add_gradients(player, loss):
        loss.backward(inputs=list(getattr(plain_model, player).parameters()))

    def step(player):
        for param in getattr(plain_model, player).parameters():
            dist.all_reduce(param.grad)
            param.grad /= dist.get_world_size()
        optimizers[player].step()
        optimizers[player].zero_grad()

    for index, (real, z) in enumerate(data, 1):
        for _ in range(keys.get("repeat", 1)):
            add_gradients("discriminator", critic_loss(plain_model, real, z) / keys.get("accumulate", 1))
            if not top and index % keys.get("accumulate", 1) == 0:
                step("discriminator")
        add_gradients("generator", g_loss(plain_model, plain_model.generator(z)))
        for player in ("discriminator", "generator") if top else ("generator",):
            step(player)
    assert_same_weights(model, plain_model)
    zero.close()


@lazy_stages
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_sends_each_update_once_and_during_backward(ranks, stage, name):
    ranks(2).run(check_schedule, stage, name)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_replicas_are_averaged_once_and_during_backward(ranks, stage):
    ranks(4).run(check_schedule, stage, "micro_batches", shard_size=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("stage", "options"), [(0, {}), (1, {}), (2, {"shard_size": 1, "offload_optimizer": True})])
def test_on_gpus(ranks, stage, options):
    ranks.on("cuda", 2).run(check_schedule, stage, "micro_batches", "cuda", **options)


@pytest.mark.parametrize(("stage", "backwards"), [(0, 1), (1, 1), (1, 3)])
def test_a_loop_of_the_users_overlaps_once_it_repeats(ranks, stage, backwards):
    def job():
        zero, model = shard(stage, deep)
        for count in (1, 2):
            with recording() as sent:
                train(zero, model, in_parts(lambda _: backwards), count)
            assert sum(each.elements for each in sent) < 1.2 * count * elements(model)
        assert_overlapped(sent[len(sent) // 2 :], elements(model), 2)

    ranks(2).run(job)


@lazy_stages
def test_an_update_that_repeats_takes_three_agreements(ranks, stage):
    def job():
        zero, model = shard(stage, deep)
        train(zero, model, count=4)
        with mock.patch.object(Agreement, "reach", autospec=True, side_effect=Agreement.reach) as reach:
            train(zero, model, count=2)
        assert reach.call_count == 3 * 4

    ranks(2).run(job)


def test_a_stray_gradient_is_never_sent(ranks):
    def loop(zero, model, index, real, z):
        for player, optimizer in zero.optimizers.items():
            optimizer.zero_grad()
            zero.backward(g_loss(model, model.generator(z)) if player == "generator" else critic_loss(model, real, z))
            optimizer.step()
            model.zero_grad()

    def job():
        zero, model = shard(1, deep)
        train(zero, model, loop, 3)
        with recording() as sent:
            train(zero, model, loop, 1)
        assert_overlapped(sent, elements(model), 2)

    ranks(2).run(job)


def check_resume(folder, stage, loop, make, saved_at, count, **options):
    """Compares a run that is resumed with the one that went on, bit for bit."""
    zero, model = shard(stage, make, **options)
    train(zero, model, loop, saved_at)
    zero.save(folder / "saved")
    results = []
    for is_resumed in (False, True):
        if is_resumed:
            zero, model = shard(stage, make, **options)
            zero.load(folder / "saved")
        for index, batch in list(enumerate(batches(count)))[saved_at:]:
            loop(zero, model, index, *batch)
        results.append([param.detach().clone() for param in model.parameters()])
        zero.close()
    assert_same(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("size", "stage", "options"), [(2, 1, {}), (3, 2, {"shard_size": 1})])
def test_a_wrong_guess_changes_neither_the_result_nor_a_resumed_run(ranks, tmp_path, size, stage, options):
    loop = in_parts([1, 1, 3, 2, 1].__getitem__)

    def job():
        check(stage, loop, deep, **options)
        check_resume(tmp_path, stage, loop, deep, saved_at=2, count=5, **options)

    ranks(size).run(job)


class Branching(nn.ModuleList):
    """Runs the layers that it is told to, in that order."""

    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(6))

    def forward(self, x, order):
        for index in order:
            x = self[index](x).tanh()
        return x.square().mean()


SMALLEST = {"deepspeed_config": {"zero_optimization": {"reduce_bucket_size": 90}}}


def branching():
    return Pair(discriminator=Branching())


@pytest.mark.parametrize(
    ("size", "stage", "options"), [(3, 0, {}), (3, 1, {}), (4, 1, {"shard_size": 2}), (4, 2, {"shard_size": 2})]
)
def test_ranks_that_depart_from_the_trace_and_from_each_other(ranks, size, stage, options):
    def loop(run, model, index, real, z):
        shared, own = random.Random(index), random.Random(1000 * dist.get_rank() + index + 1)
        with run.phase("discriminator") as optimizer:
            for _ in range(1 + (index % 7 > 3)):
                chooser = shared.choice([None, None, shared, own, own if dist.get_rank() else None])
                order = range(6) if chooser is None else [*chooser.sample(range(4), chooser.randint(0, 4)), 4, 5]
                run.backward(model.discriminator(real, order))
            reached = [param.grad is not None for param in model.discriminator.parameters()]
            optimizer.step()
        return reached

    ranks(size).run(check, stage, loop, branching, count=28, **SMALLEST, **options)


def summed(gradient):
    dist.all_reduce(gradient := gradient.clone())
    return gradient


def different_heads(run, model, index, real, z):
    with run.phase("discriminator") as optimizer:
        hidden = real
        for layer in list(model.discriminator)[:4]:
            (hidden := layer(hidden).tanh()).register_hook(summed)  # As in `SyncBatchNorm`.
        with recording() as sent:
            run.backward(model.discriminator(hidden, [4, 5] if (index + dist.get_rank()) % 2 else []))
        optimizer.step()
    assert isinstance(run, Plain) or not index or sum(each.in_backward for each in sent) >= 3


@every_device
@lazy_stages
def test_ranks_may_use_different_heads_above_a_collective_of_the_users(ranks, device, stage):
    ranks.on(device, 2).run(check, stage, different_heads, branching, device=device, **SMALLEST)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "device"), [(2, "cpu"), (3, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu)])
def test_higher_stages_refuse_different_heads_above_a_collective_of_the_users(ranks, device, stage):
    def job():
        zero, model = shard(stage, branching, device=device, **SMALLEST)
        with mock.patch.object(watcher, "_STALL_SECONDS", 0.4):
            train(zero, model, different_heads, 1, device)

    # The first error ends the job, as under a launcher: at stage 3 the other rank is in its own collective.
    with pytest.raises(pytest.fail.Exception, match=r"CollectiveError: .*`SyncBatchNorm`.* use stage 1"):
        ranks.on(device, 2).run(job)


@pytest.mark.slow
def test_a_layer_that_one_rank_skips_between_collectives_of_the_users_needs_stage_1(ranks):
    def loop(run, model, index, real, z):
        def loss():
            hidden = real
            for place, layer in enumerate(model.discriminator):
                hidden = hidden if (place, dist.get_rank()) == (3, 1) else layer(hidden).tanh()
                if place in (1, 2, 4):
                    hidden.register_hook(summed)
            return hidden.square().mean()

        update(run, "discriminator", loss)

    def job(stage):
        with mock.patch.object(watcher, "_STALL_SECONDS", 0.4):
            check(stage, loop, branching, **SMALLEST)

    ranks(3).run(check, 1, loop, branching, **SMALLEST)
    with pytest.raises(pytest.fail.Exception, match=r"CollectiveError: .*`SyncBatchNorm`.* use stage 1"):
        ranks(3).run(job, 2)


@lazy_stages
def test_ranks_that_skip_different_layers_resume_bit_for_bit(ranks, tmp_path, stage):
    def loop(run, model, index, real, z):
        skipped = random.Random(1000 * dist.get_rank() + index).randrange(5) if index > 2 else None
        update(run, "discriminator", lambda: model.discriminator(real, [n for n in range(6) if n != skipped]))

    ranks(3).run(check_resume, tmp_path, stage, loop, branching, saved_at=3, count=8, **SMALLEST)


@lazy_stages
def test_without_overlap_comm_any_hook_finds_this_ranks_own_gradients(ranks, stage):
    def loop(run, model, index, real, z):
        seen = []
        with run.phase("discriminator") as optimizer:
            hidden = model.discriminator[:2](real)
            if dist.get_rank() == 0:
                hidden.register_hook(lambda _: seen.append(model.discriminator[4].weight.grad.norm()))
            run.backward(model.discriminator[2:](hidden).mean())
            optimizer.step()
        return seen

    config = {"zero_optimization": {"overlap_comm": False, "reduce_bucket_size": 150}}
    ranks(2).run(check, stage, loop, deep, count=3, deepspeed_config=config)


@lazy_stages
def test_a_layer_that_reentrant_checkpointing_runs_twice_is_sent_once(ranks, stage):
    def loop(run, model, index, real, z):
        first, rest = model.discriminator[:4], model.discriminator[4:]

        def score(x):
            return rest(checkpoint(first, x.clone().requires_grad_(), use_reentrant=True)).mean()

        update(run, "discriminator", lambda: score(real) + score(-real) ** 2)

    def job():
        check(stage, loop, deep)
        zero, model = shard(stage, deep)
        train(zero, model, loop, 3)
        with recording() as sent:
            train(zero, model, loop, 1)
        assert sum(each.elements for each in sent) < 1.2 * elements(model.discriminator)

    ranks(2).run(job)


@every_device
@lazy_stages
def test_a_gradient_may_arrive_again_after_it_has_been_sent(ranks, device, stage):
    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            hidden = checkpoint(model.discriminator[:-1], real.clone().requires_grad_(), use_reentrant=True)
            run.backward(model.discriminator(hidden[:, :WIDTH]).mean())
            optimizer.step()

    ranks.on(device, 2).run(check, stage, loop, deep, device=device)


@lazy_stages
def test_a_hook_on_one_rank_finds_this_ranks_own_gradients(ranks, stage):
    def loop(run, model, index, real, z):
        first, last, seen = model.discriminator[0].weight, model.discriminator[-3].weight, []
        with contextlib.ExitStack() as stack:
            if dist.get_rank() == 1 and index > 1:
                stack.enter_context(first.register_post_accumulate_grad_hook(lambda _: seen.append(last.grad.clone())))
            update(run, "discriminator", lambda: critic_loss(model, real, z))
        return seen

    ranks(2).run(check, stage, loop, deep)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_an_edit_of_a_gradient_in_flight_counts(ranks, precision):
    def loop(run, model, index, real, z):
        hidden = model.discriminator[:2](real)
        hidden.register_hook(lambda _: (model.discriminator[-3].weight.grad.mul_(3), None)[1])
        run.backward(model.discriminator[2:](hidden).mean())
        gradients = [param.grad.clone() for param in model.discriminator.parameters()]
        model.zero_grad()
        return gradients

    def job():
        plain_model, optimizers = build(deep)
        zero, model = shard(0, deep, precision=precision)
        assert_same(train(zero, model, loop, 3), train(Plain(plain_model, optimizers), plain_model, loop, 3))

    ranks(2).run(job)


@pytest.mark.parametrize("stage", [1, 2])
def test_scaling_a_gradient_that_is_being_scattered_counts(ranks, stage):
    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            hidden = model.discriminator[:4](real)
            hidden.register_hook(lambda _: (model.discriminator[4].weight.grad.mul_(3), None)[1])
            run.backward(model.discriminator[4:](hidden).mean())
            optimizer.step()

    ranks(2).run(check, stage, loop, deep, count=3)


def test_ranks_stay_alike_if_they_step_after_backwards_that_failed_at_different_places(ranks):
    def fail(_):
        raise ZeroDivisionError

    def job():
        zero, model = shard(0, deep)
        train(zero, model, count=2)
        with zero.phase("discriminator") as optimizer:
            hidden = model.discriminator[: 2 + 4 * dist.get_rank()](batches()[0][0])
            hidden.register_hook(fail)
            with pytest.raises(ZeroDivisionError):
                zero.backward(model.discriminator[2 + 4 * dist.get_rank() :](hidden).mean())
            with contextlib.suppress(gan_zero.CollectiveError):  # They may have to find each other first.
                gan_zero.barrier(model)
            optimizer.step()
        return [param.detach().clone() for param in model.parameters()]

    assert_same(*ranks(2).run(job), rtol=0, atol=0)


@lazy_stages
def test_a_rank_whose_last_micro_batch_has_no_loss(ranks, stage):
    def job():
        (zero, model), (plain_model, optimizers) = shard(stage, deep), build(deep)
        schedule = {"phases": [{"name": "discriminator", "micro_batches": 2}]}

        def loss(batch):
            return model.discriminator(batch[0]).mean() if batch[1].all() else None

        for real, _ in batches(3):
            kept = torch.tensor([1, 1, 1, *[dist.get_rank()] * 3])
            zero.run(schedule, {"discriminator": loss}, (real, kept))
            scores = plain_model.discriminator(real)[:, 0] * kept
            update(Plain(plain_model, optimizers), "discriminator", scores.mean)
        assert_same_weights(model, plain_model)

    ranks(2).run(job)
