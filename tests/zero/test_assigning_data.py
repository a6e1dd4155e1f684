"""`p.data = t` means what it does in torch: the parameter becomes `t`, and its old tensor is left alone."""

import pytest
import torch
from parity import check, every_device, every_stage, shard, train
from plain_torch import alternate, d_loss, g_loss, update
from torch.nn.utils import prune


def swapping(run, model, index, real, z):
    if index == 0:
        model.spare = [p.detach().clone() for p in model.generator.parameters()]
    alternate(run, model, index, real, z)
    for place, p in enumerate(model.generator.parameters()):
        p.data, model.spare[place] = model.spare[place], p.data


def unrolling(run, model, index, real, z):
    """The critic looks ahead for the generator's update, and then gets its old tensors back."""
    kept = [p.data for p in model.discriminator.parameters()]
    for p in model.discriminator.parameters():
        p.data = p.data.clone()
    alternate(run, model, index, real, z)
    for p, old in zip(model.discriminator.parameters(), kept, strict=True):
        p.data = old
    update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)))


def keeping_the_old(run, model, index, real, z):
    weight = model.generator[2].weight
    old, weight.data = weight.data, 0.9 * weight.data
    update(run, "generator", lambda: g_loss(model, model.generator(z)))
    return old.clone()


def keeping_the_new(run, model, index, real, z):
    weight = model.generator[2].weight
    weight.data = new = 0.9 * weight.detach()
    update(run, "generator", lambda: g_loss(model, model.generator(z)))
    updated = new.clone()
    new.mul_(0.9)
    return updated


def from_a_vector(run, model, index, real, z):
    vector = torch.nn.utils.parameters_to_vector(model.generator.parameters()).detach()
    torch.nn.utils.vector_to_parameters(0.9 * vector, model.generator.parameters())
    alternate(run, model, index, real, z)


def pruning(run, model, index, real, z):
    layer = model.generator[2]
    if index < 3:
        prune.l1_unstructured(layer, "weight", 0.2)
    elif index == 3:
        prune.remove(layer, "weight")
    alternate(run, model, index, real, z)


LOOPS = [swapping, unrolling, keeping_the_old, keeping_the_new, from_a_vector, pruning]


@every_stage
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("loop", LOOPS)
def test_assignments_equal_plain_torch(ranks, size, stage, loop):
    ranks(size).run(check, stage, loop)


@every_device
@pytest.mark.parametrize("stage", [2, 3])
def test_swapping_with_offloading(ranks, stage, device):
    ranks.on(device, 2).run(
        check, stage, swapping, device=device, offload_optimizer=True, offload_parameters=stage == 3
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_another_shape_is_refused(ranks, stage):
    def job():
        zero, model = shard(stage)

        def resize_and_train():
            model.generator[4].bias.data = torch.zeros(1)
            train(zero, model, count=1)

        with pytest.raises(RuntimeError, match=r"generator\.4\.bias.*shape"):
            resize_and_train()

    ranks(2).run(job, disposable=True)


def test_swapping_a_sharded_parameter_for_another_tensor_is_refused(ranks):
    def job():
        zero, model = shard(3)
        torch.utils.swap_tensors(model.generator[2].weight, torch.nn.Parameter(torch.ones(11, 13)))
        with pytest.raises(RuntimeError, match=r"generator\.2\.weight has lost its shard.*`p.data = new`"):
            train(zero, model, count=1)

    ranks(2).run(job, disposable=True)
