"""An error about ranks gives the advice for its own cause, and for no other."""

import contextlib
import os
import signal

import pytest
import torch
import torch.distributed as dist
from parity import shard, train
from plain_torch import LATENT, WIDTH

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
        (3, sample, ["gan_zero.gathered"]),
        (2, read_a_gradient, ["p.grad"]),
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
