"""Under accelerate and Fabric, the ranks are in step again after one has read alone or has failed."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from accelerate_scripts import forget_accelerate, make  # noqa: F401
from lightning_fabric import Fabric
from parity import SMALL, assert_same
from plain_torch import LATENT, WIDTH, batches, mlp

import gan_zero


def new_network():
    torch.manual_seed(0)
    network = mlp(LATENT, 7, WIDTH)
    network.register_buffer("constant", torch.ones(1))
    return network, torch.optim.SGD(network.parameters(), 0.1, momentum=0.5)


def under_accelerate(network, optimizer):
    accelerator = make(3, gradient_accumulation_steps=1)
    accelerator.prepare(network, optimizer)
    return accelerator.wait_for_everyone


def under_fabric(network, optimizer):
    fabric = Fabric(accelerator="cpu", devices=2, strategy=gan_zero.FabricStrategy(stage=3, deepspeed_config=SMALL))
    fabric.launch()
    fabric.setup(network, optimizer)
    return lambda: fabric.all_reduce(torch.ones(1))


@pytest.mark.parametrize("start", [under_accelerate, under_fabric], ids=["accelerate", "fabric"])
def test_all_ranks_read_together_after_one_has_read_alone(ranks, start):
    def job():
        expected, (network, optimizer) = new_network()[0].state_dict(), new_network()
        wait = start(network, optimizer)
        held = [param.data for param in network.parameters() if dist.get_rank() == 0]
        wait()
        found = {name: value.clone() for name, value in network.state_dict().items()}
        dist.barrier()  # From here, rank 0 could not serve a rank that still lacked what it holds.
        assert_same(found, dict(expected))
        assert len(held) == 4 * (dist.get_rank() == 0)

    ranks(2).run(job)


def run_out_of_memory(*arguments):
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("stage", [0, 1, 3])
@pytest.mark.parametrize("gathers", [False, True])
def test_a_micro_batch_is_skipped(ranks, stage, gathers):
    """The other rank finishes a forward under `no_sync`, and may wait in `accelerator.gather`."""
    failures = {2: (0, "forward"), 5: (1, "backward"), 8: (1, "forward")}

    def script(stage):
        accelerator = make(stage, gradient_accumulation_steps=2)
        network, optimizer = accelerator.prepare(*new_network())
        for index, (real, z) in enumerate(batches(12)):
            rank, place = failures.get(index, (None, None))
            with accelerator.accumulate(network), contextlib.ExitStack() as stack:
                if stage != "stock":
                    stack.enter_context(gan_zero.skip_on_error(network))
                elif place:
                    network.zero_grad()
                    continue
                if (rank, place) == (dist.get_rank(), "forward"):
                    stack.enter_context(network[1].register_forward_pre_hook(run_out_of_memory))
                loss = (network(z) - real).square().mean()
                if (rank, place) == (dist.get_rank(), "backward"):
                    loss.register_hook(run_out_of_memory)
                if gathers:
                    accelerator.gather(loss.detach())
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        return [param.detach().clone() for param in network.parameters()]

    ranks(2).run(lambda: assert_same(script(stage), script("stock")))
