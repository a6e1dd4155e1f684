"""A pass that repeats an earlier one needs no agreement for each collective, and ranks that diverge are still told."""

import contextlib
import os
import random
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_same_weights, build, check, every_device, shard, train
from plain_torch import LATENT, WIDTH, Pair, Plain, alternate, batches, g_loss, mlp, update
from torch import nn

import gan_zero
from gan_zero import CollectiveError
from gan_zero.comm import watcher
from gan_zero.comm.tree import Tree

pytestmark = pytest.mark.slow

TIGHT = {"reduce_bucket_size": 100, "stage3_prefetch_bucket_size": 100, "stage3_param_persistence_threshold": 0}
CONFIG = {"zero_optimization": TIGHT}


def deep(layers):
    return lambda: Pair(mlp(LATENT, *[9] * layers, WIDTH), mlp(WIDTH, *[9] * layers, 1))


def counting_exchanges():
    return mock.patch.object(Tree, "_start", autospec=True, side_effect=Tree._start)


def impatient():
    return mock.patch.object(watcher, "_STALL_SECONDS", 0.4)


@every_device
@pytest.mark.parametrize("stage", [2, 3])
def test_messages_do_not_grow_with_depth(ranks, stage, device):
    def count(layers):
        sizes = {"reduce_bucket_size": 10 * layers, "stage3_prefetch_bucket_size": 10 * layers}
        zero, model = shard(stage, deep(layers), device=device, deepspeed_config={"zero_optimization": TIGHT | sizes})
        train(zero, model, count=4, device=device)
        with counting_exchanges() as exchanges:
            train(zero, model, count=1, device=device)
        zero.close()
        return exchanges.call_count

    # The masks of the deepest don't fit in an agreement's first message.
    depths = (6, 120) if device == "cpu" else (6, 12)
    counts = ranks.on(device, 2).run(lambda: [count(layers) for layers in depths], timeout=120)
    assert counts == [[{2: 6, 3: 8}[stage]] * 2] * 2


@pytest.mark.parametrize(("reuse", "expected"), [(0, [7, 8, 8, 8, 8]), (None, [7, 12, 13, 13, 13])])
def test_a_loop_without_a_step_is_foreseen(ranks, reuse, expected):
    """Weights that are kept from the first round make the second one differ from it."""

    def count():
        config = {"zero_optimization": TIGHT | {"stage3_max_reuse_distance": reuse}}
        zero, model = shard(3, deep(6), deepspeed_config=config)
        with torch.no_grad(), counting_exchanges() as exchanges:
            counts = [(model.generator(torch.ones(LATENT)), exchanges.call_count)[1] for _ in range(5)]
        zero.close()
        return counts

    assert ranks(2).run(count) == [expected] * 2


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.head, self.chosen = nn.Linear(WIDTH, 1), range(5)

    def forward(self, x):
        for index in self.chosen:
            x = x + self.branches[index](x).tanh()
        return self.head(x)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("stage", "options"), [(2, {}), (3, {}), (2, {"offload_optimizer": True}), (2, {"shard_size": 1})]
)
def test_passes_that_depart_from_the_trace_are_exact(ranks, stage, options, seed):
    """At stage 2 each rank departs in its own way. A branch that no rank takes must get no gradient at all."""

    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            for micro in range(1 + seed % 2):
                draws = random.Random(f"{seed} {index} {micro} {dist.get_rank() * (stage == 2)}")
                is_usual = index % 4 < 2 or draws.random() < 0.3
                model.discriminator.chosen = range(5) if is_usual else draws.sample(range(5), draws.randrange(5))
                run.backward(model.discriminator(real + micro).sigmoid().mean())
            reached = [param.grad is not None for param in model.parameters()]
            optimizer.step()
        update(run, "generator", lambda: g_loss(model, model.generator(z)))
        return torch.tensor(reached[-12:])

    model = lambda: Pair(discriminator=Branches())  # noqa: E731
    ranks(2).run(check, stage, loop, model, count=16, deepspeed_config=CONFIG, **options)


def skip_a_layer(zero, model, real, z):
    model.discriminator.chosen = [0, 1, 3, 4]
    alternate(zero, model, 0, real, z)


def stop_early(zero, model, real, z):
    with zero.phase("discriminator") as optimizer:
        model.generator(z)
        optimizer.step()


def fail_and_go_on(zero, model, real, z):
    model.discriminator.chosen = [0, 1, 2, "no such branch"]
    with pytest.raises(TypeError):
        model.discriminator(model.generator(z))
    model.discriminator.chosen = range(5)
    alternate(zero, model, 0, real, z)


@every_device
@pytest.mark.parametrize("departure", [skip_a_layer, fail_and_go_on])
def test_a_rank_that_departs_from_the_trace_alone_is_served(ranks, departure, device):
    def loop(run, model, index, real, z):
        with impatient():
            departure(run, model, real, z) if index == 4 and dist.get_rank() == 1 else alternate(run, model, 0, real, z)
        model.discriminator.chosen = range(5)

    make = lambda: Pair(discriminator=Branches())  # noqa: E731
    ranks.on(device, 3).run(check, 3, loop, make, count=7, device=device, deepspeed_config=CONFIG)


@every_device
def test_a_rank_that_leaves_out_a_backward_makes_all_raise_and_nothing_is_lost(ranks, device):
    def work():
        make = lambda: Pair(discriminator=Branches())  # noqa: E731
        plain_model, optimizers = build(make, device=device)
        zero, model = shard(3, make, device=device, deepspeed_config=CONFIG)
        train(plain := Plain(plain_model, optimizers), plain_model, device=device)
        train(zero, model, device=device)
        batch = batches(1, device=device)[0]
        with impatient(), pytest.raises(CollectiveError) as caught:
            stop_early(zero, model, *batch) if dist.get_rank() == 1 else alternate(zero, model, 0, *batch)
        assert_same_weights(model, plain_model)
        train(plain, plain_model, device=device), train(zero, model, device=device)
        assert_same_weights(model, plain_model)
        zero.close()
        return str(caught.value)

    for message in ranks.on(device, 3).run(work):
        assert "The ranks are out of step: ranks 0, 2 made a backward that other ranks did not" in message


def test_a_rank_that_calls_alone_in_a_pass_can_come_back(ranks):
    def loop(run, model, index, real, z):
        def loss():
            fake = model.generator(z)
            if index == 4 and dist.get_rank() == 0 and not isinstance(run, Plain):
                with pytest.raises(CollectiveError, match=r"Rank 1 did not reach gan_zero\.memory_report"):
                    gan_zero.memory_report(model)
            return g_loss(model, fake)

        with impatient():
            update(run, "generator", loss)

    ranks(2).run(check, 3, loop, deep(4), count=6, deepspeed_config=CONFIG)


@every_device
def test_a_stray_collective_in_a_pass_is_an_error_on_all_ranks(ranks, device, capsys):
    def work():
        zero, model = shard(3, deep(4), device=device, deepspeed_config=CONFIG)
        train(zero, model, device=device)
        if dist.get_rank() == 1:
            model.discriminator[2].register_forward_hook(lambda *_: dist.all_reduce(torch.ones(3, device=device)))
        with impatient():
            train(zero, model, device=device)

    first, second = ranks.on(device, 2).outcomes(work, disposable=True)
    if device == "cuda":
        assert first.exitcode == second.exitcode == 1
        assert len(re.findall(r"rank \d is stopping.*The ranks are out of step", capsys.readouterr().out)) == 2
        return
    assert isinstance(first.error, CollectiveError) and "The ranks are out of step" in str(first.error)
    assert "The ranks are out of step" in str(second.error) + capsys.readouterr().out


@every_device
def test_collectives_that_all_ranks_make_in_a_pass_cost_no_message(ranks, device):
    def work():
        zero, model = shard(3, deep(4), device=device, deepspeed_config=CONFIG)
        model.discriminator[2].register_forward_hook(lambda *_: dist.all_reduce(torch.ones(3, device=device)))
        train(zero, model, device=device)
        with counting_exchanges() as exchanges:
            train(zero, model, count=1, device=device)
        zero.close()
        return exchanges.call_count

    assert ranks.on(device, 2).run(work) == [8, 8]


def test_a_rank_that_is_slow_in_a_pass_is_named_and_waited_for(ranks):
    def work():
        zero, model = shard(3, deep(4), deepspeed_config=CONFIG)
        train(zero, model)
        pauses = [5 * dist.get_rank()]
        model.discriminator[2].register_forward_hook(lambda *_: time.sleep(pauses.pop()) if pauses else None)
        with impatient(), mock.patch.object(watcher, "WARNING_SECONDS", 1), mock.patch.object(watcher, "_log") as log:
            train(zero, model, count=1)
        zero.close()
        return str(log.warning.call_args_list)

    assert "Rank 1 on " in (warned := ranks(2).run(work)[0]) and "did not arrive yet" in warned


def test_a_rank_that_dies_in_a_pass_is_named(ranks):
    def work():
        zero, model = shard(3, deep(4), deepspeed_config=CONFIG)
        train(zero, model)
        if dist.get_rank() == 1:
            model.discriminator[2].register_forward_hook(lambda *_: os._exit(1))
        train(zero, model)

    error = ranks(2).outcomes(work)[0].error
    assert isinstance(error, CollectiveError) and error.missing == (1,) and "died without an error" in str(error)


def test_a_rank_that_leaves_the_process_group_in_a_pass_and_stays_is_named(ranks):
    def work():
        zero, model = shard(3, deep(4), deepspeed_config=CONFIG)
        with impatient():
            train(zero, model, count=5 - dist.get_rank())
            zero.close()
            dist.destroy_process_group()

    assert "Rank 1 on " in (message := str(ranks(2).outcomes(work, timeout=30)[0].error))
    assert "has exited or left the process group" in message


@pytest.mark.parametrize("others", ["barrier", "close"])
def test_a_rank_that_follows_the_trace_alone_is_served(ranks, others):
    def work():
        plain_model, _ = build(deep(4))
        zero, model = shard(3, deep(4), deepspeed_config=CONFIG)
        with torch.no_grad(), impatient():
            for _, z in batches(5 - 2 * dist.get_rank()):
                torch.testing.assert_close(model.generator(z), plain_model.generator(z))
            gan_zero.barrier(model) if others == "barrier" else zero.close()

    ranks(2).run(work, disposable=True)


@pytest.mark.parametrize("stage", [2, 3])
def test_gradients_can_be_zeroed_after_a_backward_that_raised_on_all_ranks(ranks, stage):
    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            run.backward(model.discriminator(real).mean())
            hidden = model.discriminator[:2](real)
            hidden.register_hook(lambda _: 1 / (index - 3) and None)
            with contextlib.suppress(ZeroDivisionError):
                run.backward(model.discriminator[2:](hidden).square().mean())
            optimizer.zero_grad(set_to_none=False)
            run.backward(model.discriminator(real).mean())
            optimizer.step()

    ranks(2).run(check, stage, loop, deep(4), count=6, deepspeed_config=CONFIG)
