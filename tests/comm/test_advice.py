"""An error about ranks gives the advice for its own cause, and for no other."""

import contextlib
import os
import signal

import pytest
import torch
import torch.distributed as dist
from parity import shard, train
from plain_torch import LATENT, WIDTH

import gan_zero

pytestmark = pytest.mark.slow

ADVICE = ("gan_zero.gathered", "sync_dist", "p.grad", "same calls to backward")


def sample(zero, model):
    with torch.no_grad():
        model.generator(torch.ones(LATENT))


def read_a_gradient(zero, model):
    model.discriminator[0].weight.grad.tolist()


def step(zero, model):
    zero.optimizers["generator"].step()


def leave(zero, model):
    dist.destroy_process_group()


def die(zero, model):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("stage", "alone", "expected"),
    [
        (2, lambda zero, model: dist.barrier(), ["sync_dist"]),
        (2, step, ["same calls to backward"]),
        (2, leave, ["same calls to backward"]),
        (3, die, []),
    ],
)
def test_the_advice_fits_what_one_rank_did(ranks, stage, alone, expected):
    def work():
        zero, model = shard(stage)
        train(zero, model, count=1)
        model.zero_grad()
        zero.backward(model.discriminator(torch.ones(WIDTH)).sum())
        if dist.get_rank() == 1:
            return alone(zero, model)
        with contextlib.closing(zero):  # This tells a rank that waits in a barrier of the error.
            return zero.optimizers["discriminator"].step()

    message = str(ranks(2).outcomes(work, timeout=30)[0].error)
    assert "rank" in message and [each for each in ADVICE if each in message] == expected


@pytest.mark.parametrize(
    ("stage", "read", "expected"), [(3, sample, "gan_zero.gathered"), (2, read_a_gradient, "p.grad")]
)
def test_the_advice_for_a_read_while_the_others_wait_in_torchs_barrier(ranks, stage, read, expected):
    def work():
        zero, model = shard(stage)
        zero.backward(model.discriminator(torch.ones(WIDTH)).sum())
        if dist.get_rank() == 1:
            with pytest.raises(gan_zero.CollectiveError, match=r"gan_zero\.barrier") as caught:
                read(zero, model)
            assert [each for each in ADVICE if each in str(caught.value)] == sorted(
                [expected, "sync_dist"], key=ADVICE.index
            )
        dist.barrier()

    ranks(2).run(work, timeout=30)
