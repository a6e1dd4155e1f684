"""`skip_on_error` skips a batch on all ranks, wherever each of them has failed."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_same_optimizer, assert_same_weights, build, every_device, every_stage, shard
from plain_torch import WIDTH, Pair, Plain, batches, mlp, update

import gan_zero
from gan_zero.comm import watcher

SIZES = {"reduce_bucket_size": 100, "stage3_prefetch_bucket_size": 100, "stage3_param_persistence_threshold": 0}
CONFIG = {"zero_optimization": SIZES}  # Each layer has its own reduction and its own gather.
PLACES = [None, ("forward", 0), ("forward", 8), ("backward", 12), ("backward", 6), ("backward", 0), "before the step"]


def deep():
    return Pair(discriminator=mlp(WIDTH, *[9] * 6, 1))


def run_out_of_memory(*arguments):
    raise torch.OutOfMemoryError("out of memory")


def loss_of(network, x, place=None):
    for index, layer in enumerate(network):
        hook = layer.register_forward_pre_hook(run_out_of_memory) if place == ("forward", index) else None
        try:
            x = layer(x)
        finally:
            if hook is not None:
                hook.remove()
        if place == ("backward", index):
            x.register_hook(run_out_of_memory)
    return x.square().mean()


def check_skipping(stage, placements, device="cpu", **options):
    """Trains on two batches before each that fails, so that the failing one follows the trace."""
    plain_model, optimizers = build(deep, device=device)
    plain, (zero, model) = Plain(plain_model, optimizers), shard(stage, deep, device=device, **options)
    schedule = [each for places in placements for each in (None, None, places)] + [None]
    for places, (real, _) in zip(schedule, batches(len(schedule), device=device), strict=True):
        place = places and places[dist.get_rank()]
        with (
            mock.patch.object(watcher, "_STALL_SECONDS", 0.4),
            gan_zero.skip_on_error(model) as attempt,
            zero.phase("discriminator") as optimizer,
        ):
            zero.backward(loss_of(model.discriminator, real, place))
            if place == "before the step":
                run_out_of_memory()
            optimizer.step()
        assert attempt.skipped == bool(places)
        if places:
            assert all(p.grad is None for p in model.parameters())
            assert all("OutOfMemoryError: out of memory" in error for error in attempt.errors)
        else:
            update(plain, "discriminator", lambda real=real: loss_of(plain_model.discriminator, real))
    assert_same_weights(model, plain_model)
    assert_same_optimizer(zero.optimizers["discriminator"], optimizers["discriminator"])
    zero.close()


@every_device
@every_stage
def test_a_batch_is_skipped_on_all_ranks(ranks, device, stage):
    placements = [(PLACES[a], PLACES[b]) for a, b in [(0, 2), (4, 0), (3, 5), (1, 4), (6, 0), (4, 4)]]
    ranks.on(device, 2).run(check_skipping, stage, placements, device, deepspeed_config=CONFIG)


@pytest.mark.slow
@every_stage
def test_every_pair_of_places(ranks, stage):
    placements = list(itertools.combinations_with_replacement(PLACES, 2))[1:]
    ranks(2).run(check_skipping, stage, placements, deepspeed_config=CONFIG, timeout=120)


@pytest.mark.parametrize(("size", "options"), [(1, {}), (3, {}), (4, {"shard_size": 2})])
def test_other_numbers_of_ranks(ranks, size, options):
    placements = [(PLACES[4], None, PLACES[2], None), (PLACES[5], PLACES[3], None, None)]
    ranks(size).run(check_skipping, 3, placements, deepspeed_config=CONFIG, **options)


def test_other_errors_and_errors_in_an_update_are_not_suppressed(ranks):
    class Overflowing(torch.optim.SGD):
        step = run_out_of_memory

    def job():
        zero, model = shard(0, optimizers=lambda model: {"all": Overflowing(model.parameters())})
        with pytest.raises(KeyError), gan_zero.skip_on_error(model):
            raise KeyError
        with pytest.raises(torch.OutOfMemoryError), gan_zero.skip_on_error(model):
            update(zero, "all", lambda: model.discriminator(batches(1)[0][0]).mean())
        with gan_zero.skip_on_error(model, (KeyError, OSError)) as attempt:
            if dist.get_rank() == 1:
                raise OSError("a broken picture")
        assert attempt.errors == ["rank 1: OSError: a broken picture"]

    ranks(2).run(job)
