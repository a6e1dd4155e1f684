"""A backward that raises is never completed by another. Ranks whose backwards all raise at one point go on."""

import contextlib
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, assert_same_weights, build, check, every_device, every_stage, shard
from plain_torch import WIDTH, Pair, Plain, batches, mlp, sgd, update

import gan_zero
from gan_zero.comm import watcher

SIZES = {"reduce_bucket_size": 100, "stage3_prefetch_bucket_size": 100, "stage3_param_persistence_threshold": 0}
CONFIG = {"zero_optimization": SIZES}  # Each layer has its own reduction and its own gather.
first_or_later = pytest.mark.parametrize("earlier", [0, 4], ids=["first pass", "follows the trace"])


def deep():
    return Pair(discriminator=mlp(WIDTH, *[9] * 6, 1))


def run_out_of_memory(gradient):
    raise torch.OutOfMemoryError("out of memory")


def loss_of(network, x, fails_at=None):
    """A loss whose backward raises once it has come down to that layer."""
    for index, layer in enumerate(network):
        x = layer(x)
        if index == fails_at:
            x.register_hook(run_out_of_memory)
    return x.square().mean()


def attempt(run, model, real, fails_at=None):
    """One update, which is skipped if it runs out of memory."""
    with run.phase("discriminator") as optimizer, contextlib.suppress(torch.OutOfMemoryError):
        run.backward(loss_of(model.discriminator, real, fails_at))
        optimizer.step()


@first_or_later
@pytest.mark.parametrize(
    ("stage", "layers", "cause"),
    [
        *((stage, (None, 6), "on some ranks only.* failed on rank 1") for stage in range(4)),
        *((stage, (12, None), "on some ranks only.* failed on rank 0") for stage in (2, 3)),
        *((stage, (2, 8), "(at different points|on some ranks only).* failed on rank") for stage in (2, 3)),
    ],
)
def test_a_backward_that_fails_unevenly_is_refused_before_any_update(ranks, stage, layers, cause, earlier):
    def work():
        data = [real for real, _ in batches(earlier + 2)]
        plain_model, optimizers = build(deep)
        zero, model = shard(stage, deep, deepspeed_config=CONFIG)

        def train_both(reals):
            for run, each in (Plain(plain_model, optimizers), plain_model), (zero, model):
                for real in reals:
                    update(run, "discriminator", lambda each=each, real=real: loss_of(each.discriminator, real))

        train_both(data[:earlier])
        refusal = pytest.raises(gan_zero.CollectiveError, match=f"(?s)a backward failed {cause}.*OutOfMemoryError")
        with mock.patch.object(watcher, "_STALL_SECONDS", 0.4), refusal as caught:
            attempt(zero, model, data[-2], layers[dist.get_rank()])
            attempt(zero, model, data[-1])
        assert "gan_zero.skip_on_error(module)" in str(caught.value)
        assert_same_weights(model, plain_model)
        train_both(data[-2:])
        assert_same_weights(model, plain_model)
        zero.close()

    ranks(2).run(work, timeout=60)


@pytest.mark.parametrize(("stage", "cause"), [(0, "on some ranks only.* failed on rank 1"), (2, "at different points")])
def test_two_failures_on_one_rank_are_not_taken_for_one_on_each(ranks, stage, cause):
    """At stage 0 the second backward opens with an agreement, which settles that both ranks had the first failure."""

    def work():
        zero, model = shard(stage, deep, deepspeed_config=CONFIG)
        real = batches(1)[0][0]
        for _ in range(1 + dist.get_rank()):
            attempt(zero, model, real, fails_at=12)
        with pytest.raises(gan_zero.CollectiveError, match=f"(?s)a backward failed {cause}"):
            attempt(zero, model, real)
        zero.close()

    ranks(2).run(work)


@every_stage
@first_or_later
def test_ranks_that_all_fail_at_one_point_go_on(ranks, stage, earlier):
    def loop(run, model, index, real, z):
        attempt(run, model, real, 6 if index in (earlier, earlier + 2) else None)

    ranks(2).run(check, stage, loop, deep, count=earlier + 5, deepspeed_config=CONFIG)


@every_device
@pytest.mark.parametrize("stage", [0, 2])
def test_a_bare_backward_may_fail_on_all_ranks_but_not_on_one(ranks, stage, device):
    def work():
        plain_model, optimizers = build(deep, device=device)
        zero, model = shard(stage, deep, device=device, deepspeed_config=CONFIG)
        bare = types.SimpleNamespace(phase=zero.phase, backward=torch.Tensor.backward)
        real = batches(1, device=device)[0][0]
        for fails_at in (None, 6, None):
            attempt(Plain(plain_model, optimizers), plain_model, real, fails_at)
            attempt(bare, model, real, fails_at)
        with pytest.raises(gan_zero.CollectiveError, match=r"a backward failed on some ranks only.* on rank 1"):
            attempt(bare, model, real, 6 if dist.get_rank() else None)
            attempt(bare, model, real)
        assert_same_weights(model, plain_model)
        zero.close()

    ranks.on(device, 2).run(work)


@pytest.mark.parametrize("stage", [0, 1])
def test_a_failure_on_one_rank_under_no_sync_equals_ddp(ranks, stage):
    def train(network, optimizer, backward, no_sync):
        for index, (real, _) in enumerate(batches(6)):
            fails_at = 6 if index == 2 and dist.get_rank() == 1 else None
            with contextlib.nullcontext() if index % 2 else no_sync():
                try:
                    backward(network(real, fails_at))
                except torch.OutOfMemoryError:
                    optimizer.zero_grad()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return [param.detach().clone() for param in network.parameters()]

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.network = deep().discriminator

        def forward(self, x, fails_at):
            return loss_of(self.network, x, fails_at)

    def work():
        ddp = torch.nn.parallel.DistributedDataParallel(Loss())
        expected = train(ddp, sgd(ddp.parameters()), torch.Tensor.backward, ddp.no_sync)
        accelerator = gan_zero.Accelerator(cpu=True, stage=stage)
        network, optimizer = accelerator.prepare(network := Loss(), sgd(network.parameters()))
        assert_same(train(network, optimizer, accelerator.backward, lambda: accelerator.no_sync(network)), expected)

    ranks(2).run(work, disposable=True)
