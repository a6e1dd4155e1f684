"""Train one loop with gan_zero and in plain torch, on the calling ranks, and require the same result."""

import gc

import pytest
import torch
import torch.distributed as dist
from plain_torch import Pair, Plain, alternate, batches, two_optimizers

import gan_zero

STAGES = (0, 1, 2, 3)
every_stage = pytest.mark.parametrize("stage", STAGES)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
# Several buckets per player, several windows per pass, and gathers that outlast their step, as a large model has.
SMALL = {"zero_optimization": {"reduce_bucket_size": 150, "stage3_prefetch_bucket_size": 150, "overlap_comm": True}}


def state_elements(optimizer):
    """How many elements of its state this rank holds, scalars aside."""
    entries = (value for state in optimizer.state.values() for value in state.values() if getattr(value, "ndim", 0))
    return sum(held(value).numel() for value in entries)


def held(tensor):
    """The part of a tensor that is on this rank."""
    return tensor.to_local() if isinstance(tensor, gan_zero.ShardedTensor) else tensor


def both(make):
    """The `optimizers` that give each network `make(its parameters)`."""
    return lambda model: {name: make(network.parameters()) for name, network in model.named_children()}


def build(model=Pair, optimizers=two_optimizers, device="cpu"):
    gc.freeze()  # DeepSpeed collects garbage when it starts, which is slow over all that has been imported.
    torch.manual_seed(0)
    model = model().to(device)
    return model, optimizers(model)


def shard(stage, model=Pair, optimizers=two_optimizers, device="cpu", **options):
    model, optimizers = build(model, optimizers, device)
    return gan_zero.GANZero(model, optimizers, stage=stage, **{"deepspeed_config": SMALL, **options}), model


def train(run, model, loop=alternate, count=5, device="cpu"):
    return [loop(run, model, index, *batch) for index, batch in enumerate(batches(count, device=device))]


def assert_same(found, expected, **tolerance):
    torch.testing.assert_close(found, expected, check_device=False, **(tolerance or {"rtol": 1e-4, "atol": 2e-6}))


def assert_same_weights(model, plain_model, **tolerance):
    state = gan_zero.full_state_dict(model)
    if dist.get_rank() == 0:
        assert_same(dict(state), dict(plain_model.state_dict()), **tolerance)
    # Without the broadcast of `gathered`: each rank's own copy must be right.
    assert_same(
        [p.detach().clone() for p in model.parameters()], [p.detach() for p in plain_model.parameters()], **tolerance
    )


def assert_same_optimizer(optimizer, plain_optimizer, **tolerance):
    found, expected = optimizer.state_dict(), plain_optimizer.state_dict()
    states = ({key: state for key, state in each["state"].items() if state} for each in (found, expected))
    assert_same(*states, **tolerance)
    for group, plain_group in zip(found["param_groups"], expected["param_groups"], strict=True):
        assert {key: group[key] for key in plain_group} == plain_group


def check(
    stage, loop=alternate, model=Pair, optimizers=two_optimizers, count=5, device="cpu", autocast=None, **options
):
    """Compares the weights, the optimizers' state and step counts, and whatever the loop returns."""
    plain_model, plain_optimizers = build(model, optimizers, device)
    start = {p: p.detach().clone() for p in plain_model.parameters()}
    with torch.compiler.set_stance("force_eager"):
        expected = train(plain := Plain(plain_model, plain_optimizers, autocast), plain_model, loop, count, device)
    assert any((p - before).abs().max() > 1e-3 for p, before in start.items() if p.numel())

    zero, sharded_model = shard(stage, model, optimizers, device, **options)
    assert_same(train(zero, sharded_model, loop, count, device), expected)
    assert_same_weights(sharded_model, plain_model)
    for name, optimizer in plain.optimizers.items():
        assert_same_optimizer(zero.optimizers[name], optimizer)
    zero.close()
