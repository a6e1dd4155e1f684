"""Stage 3: what is gathered ahead and what is kept, within a pass and from one to the next."""

import collections
import copy
import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, check, every_device, shard, train
from plain_torch import LATENT, WIDTH, Pair, Plain, alternate, d_loss, g_loss, mlp, update
from stage3_meters import sizes, watching_gathers, watching_memory

import gan_zero
from gan_zero.comm import watcher
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3.prefetch import EXACT, Budget, Prefetcher, budget_for

WIDE = 20
LAYER = WIDE * (WIDE + 1)


def deep():
    teacher = mlp(WIDTH, WIDE, WIDE, WIDTH).requires_grad_(False)
    return Pair(mlp(LATENT, *[WIDE] * 5, WIDTH), mlp(WIDTH, *[WIDE] * 5, 1), teacher=teacher)


def gathers_of(budget, events):
    """How many of each pass's weights are gathered ahead, and how many only when they are needed. A set is a step."""
    prefetcher, held, counts = Prefetcher([10] * 8, budget), set(), []

    def follow():
        live, gathers = prefetcher.plan(held)
        assert 10 * len(live) <= max(budget.kept, 2 * budget.window, 10)
        added = {index for each in gathers for index in each} - held
        held.intersection_update(live)
        held.update(added)
        return added

    for event in events:
        if isinstance(event, set):
            held -= event
            prefetcher.note_update(frozenset(event))
            counts.append((len(follow()), 0))
            continue
        ahead = late = 0
        for index in event:
            is_late = index not in held
            added = follow() if prefetcher.request(((index,), EXACT), held) else set()
            ahead, late = ahead + len(added) - is_late, late + is_late
        prefetcher.end_order()
        counts.append((ahead, late))
    return counts


def test_the_weights_that_are_needed_soonest_are_kept():
    there_and_back = [[0, 1, 2, 3, 4, 5, 5, 4, 3, 2, 1, 0], {0, 1, 2, 3, 4, 5}] * 4
    totals = [sum(map(sum, gathers_of(Budget(10, 100, kept), there_and_back)[-2:])) for kept in (0, 30, 50, 60)]
    assert totals == [10, 9, 7, 6]
    assert sum(map(sum, gathers_of(Budget(10, 100, 60, reuse=40), there_and_back)[-2:])) == 9


def test_nothing_is_late_once_the_sequence_of_passes_is_known():
    critic, generator, penalty = [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5, 2, 1, 0], [3, 4, 5, 4, 3]
    iteration = [critic] * 3 + [{3, 4, 5}, generator, {0, 1, 2}]
    period = iteration * 3 + [penalty, {3, 4, 5}]
    assert not any(late for _, late in gathers_of(Budget(10, 100, 30), period * 3)[-len(period) :])


def test_the_default_budget_is_a_small_part_of_a_large_model():
    for elements in (10**8, 10**9, 10**10):
        assert budget_for(elements, Settings(stage=3), 8).kept < elements / 15
    assert budget_for(10**8, Settings(stage=3, live_elements=10**7), 8).kept == 10**7
    assert budget_for(10**8, Settings(stage=3, reuse_elements=0), 8).kept == 0


def micro_batches(run, model, index, real, z):
    for player in ("discriminator", "generator"):
        with run.phase(player) as optimizer:
            for micro in range(4):
                fake = model.teacher(model.generator(z + micro))
                run.backward(d_loss(model, real, fake) if player == "discriminator" else g_loss(model, fake))
            optimizer.step()


def rollout(run, model, index, real, z):
    def generate():
        x = model.generator(z)
        for _ in range(3):
            x = model.generator(x[:, :LATENT])
        return model.teacher(x)

    update(run, "discriminator", lambda: d_loss(model, real, generate()))
    update(run, "generator", lambda: g_loss(model, generate()))


@pytest.mark.parametrize("loop", [micro_batches, rollout])
def test_with_room_a_weight_is_gathered_once_for_each_update_and_a_frozen_one_never_again(ranks, loop):
    def job():
        config = sizes(0, prefetch_bucket_size=LAYER, max_live_parameters=10**6)
        check(3, loop, deep, count=3, deepspeed_config=config)
        zero, model = shard(3, deep, deepspeed_config=config)
        train(zero, model, loop, count=3)
        with watching_gathers() as gathers:
            train(zero, model, loop, count=1)
        assert collections.Counter(gathers) == {name: 1 for name, p in model.named_parameters() if p.requires_grad}

    ranks(2).run(job)


def test_a_larger_budget_saves_gathers_and_is_never_exceeded(ranks):
    def count(layers):
        config = sizes(0, prefetch_bucket_size=LAYER, max_live_parameters=layers * LAYER)
        zero, model = shard(3, deep, deepspeed_config=config)
        with watching_memory() as whole_bytes:
            seen = []
            for module in model.modules():
                module.register_forward_pre_hook(lambda *_: seen.append(whole_bytes()))
            train(zero, model, rollout, count=3)
            with watching_gathers() as gathers:
                train(zero, model, rollout, count=1)
        assert max(seen) <= 4 * layers * LAYER
        return len(gathers)

    for few, more, most in ranks(2).run(lambda: [count(layers) for layers in (2, 4, 7)]):
        assert few > more > most


def test_no_phase_starts_by_gathering_what_it_needs_first(ranks):
    def job():
        zero, model = shard(3, deep, deepspeed_config=sizes(0, prefetch_bucket_size=LAYER))
        train(zero, model, count=3)
        for player in ("discriminator", "generator") * 2:
            with watching_gathers() as gathers:
                hook = model.generator[0].register_forward_hook(lambda *_: gathers.append("first layer"))
                real, z = torch.ones(2, WIDTH), torch.ones(2, LATENT)
                with zero.phase(player) as optimizer:
                    fake = model.generator(z)
                    zero.backward(d_loss(model, real, fake) if player == "discriminator" else g_loss(model, fake))
                    before_step = len(gathers)
                    optimizer.step()
                hook.remove()
            assert "generator.0.weight" not in gathers[: gathers.index("first layer")]
            # The generator runs first in both phases. Only its own step must come before its weights.
            assert ("generator.0.weight" in gathers[before_step:]) == (player == "generator")

    ranks(2).run(job)


@every_device
@pytest.mark.parametrize("threshold", [0, WIDE], ids=["all sharded", "biases whole"])
def test_a_rank_that_samples_after_a_step_is_served_at_once(ranks, device, threshold):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        with torch.no_grad():
            sample = model.generator(z) if index % 3 == 2 and dist.get_rank() == 0 else None
        if index % 3 == 2 and not isinstance(run, Plain):
            gan_zero.barrier(model)
        return sample

    def job():
        # No watcher steps in, so a rank that followed the trace alone would wait for ever.
        with mock.patch.object(watcher, "_STALL_SECONDS", math.inf):
            config = sizes(threshold, prefetch_bucket_size=LAYER)
            check(3, loop, deep, count=7, device=device, deepspeed_config=config)

    ranks.on(device, 2).run(job)


@torch.no_grad()
def disturb(kind, run, model, z):
    """Do something that users do between a step and the next forward."""
    first, is_plain = model.generator[0].weight, isinstance(run, Plain)
    if kind == "edit":
        first.mul_(0.9), model.teacher[0].weight.data.add_(0.01)
    elif kind == "assign":
        first.data = first.data * 1.1
    elif kind == "load":
        model.load_state_dict({key: value * 0.95 for key, value in model.state_dict().items()})
    elif kind == "gathered":
        with torch.no_grad() if is_plain else gan_zero.gathered(model.teacher):
            model.teacher[2].weight.mul_(1.05)
    elif kind == "collective":
        dist.all_reduce(z.clone())
    elif kind == "sample" or (kind == "sample alone" and dist.get_rank() == 0):
        return model.teacher(model.generator(z))
    elif kind == "read alone" and dist.get_rank() == 1:
        return first.clone()
    return None


@every_device
@pytest.mark.parametrize(("live", "options"), [(3 * LAYER, {}), (10**6, {"offload_parameters": ["teacher"]})])
def test_what_is_gathered_ahead_never_goes_stale(ranks, device, live, options):
    kinds = ["edit", "assign", "load", "gathered", "collective", "sample", "sample alone", "read alone"]
    random.Random(live).shuffle(kinds)

    def loop(run, model, index, real, z):
        update(run, "discriminator", lambda: d_loss(model, real, model.teacher(model.generator(z))))
        update(run, "generator", lambda: g_loss(model, model.generator(z)))
        return disturb(kinds[index - 2], run, model, z) if 2 <= index < 10 else None

    def job():
        config = sizes(0, prefetch_bucket_size=LAYER, max_live_parameters=live)
        check(3, loop, deep, count=11, device=device, deepspeed_config=config, **options)

    ranks.on(device, 2).run(job, timeout=120)


def test_a_checkpoint_replaces_what_was_kept_and_close_releases_it(ranks, tmp_path):
    def job():
        config = sizes(0, prefetch_bucket_size=LAYER, max_live_parameters=10**6)
        with watching_memory() as whole_bytes:
            zero, model = shard(3, deep, deepspeed_config=config)
            train(zero, model, rollout, count=3)
            zero.save(tmp_path / "saved")
            found = []
            for _ in range(2):
                train(zero, model, rollout, count=2)
                with torch.no_grad():
                    found.append(model.discriminator(model.generator(torch.ones(LATENT))))
                zero.load(tmp_path / "saved")
            assert torch.equal(*found)
            train(zero, model, rollout, count=2)
            assert whole_bytes()
            zero.close()
            assert not whole_bytes()

    ranks(2).run(job)


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_loop_over_the_weights_is_served_in_a_few_gathers(ranks, is_inside):
    def make():
        pair = deep()
        pair.average = copy.deepcopy(pair.generator).requires_grad_(False)
        return pair

    def job():
        outside = {}

        def loop(run, model, index, real, z):
            alternate(run, model, index, real, z)
            average = model.average if is_inside else outside.setdefault(model, make().average.apply(zeroed))
            with torch.no_grad(), watching_gathers() as gathers:
                for mean, p in zip(average.parameters(), model.generator.parameters(), strict=True):
                    mean.lerp_(p, 0.5) if index % 2 else mean.data.mul_(0.5).add_(p.data, alpha=0.5)
                assert gathers.collectives <= 4
                return average(z)

        check(3, loop, make, count=4, deepspeed_config=sizes(0, prefetch_bucket_size=LAYER))

    def zeroed(module):
        for param in module.parameters(recurse=False):
            param.detach().zero_()

    ranks(2).run(job)


def test_a_loop_keeps_the_edits_that_no_version_counter_sees(ranks):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        for p in model.teacher.parameters():
            dist.all_reduce(p.detach())
        with torch.no_grad():
            return model.discriminator(real) if dist.get_rank() == 0 else None

    ranks(2).run(check, 3, loop, deep, count=2, deepspeed_config=sizes(0, prefetch_bucket_size=LAYER))


def test_one_rank_may_go_on_with_a_loop_that_all_have_begun(ranks):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        params = list(model.generator.parameters())
        found = [p.data.norm() for p in params[: 3 if dist.get_rank() else None]]
        assert_same(found[:3], [p.norm() for p in params[:3]])
        return found

    ranks(2).run(check, 3, loop, deep, count=4, deepspeed_config=sizes(0, prefetch_bucket_size=LAYER))
