"""A checkpoint that a release's `save_state` wrote, without the frozen weights, opens in every later one."""

from pathlib import Path

import pytest
import torch
from parity import assert_same

import gan_zero

SAVED = Path(__file__).with_name("format-1-state")


def build(teacher_scale=1.0):
    """With no random numbers, which may differ between releases of torch."""
    teacher, student = torch.nn.Linear(3, 2).requires_grad_(False), torch.nn.Linear(3, 2)
    for scale, network in (teacher_scale, teacher), (-1.0, student):
        torch.nn.utils.vector_to_parameters(scale * torch.arange(8.0) / 7, network.parameters())
    optimizer = torch.optim.Adam(student.parameters(), 0.1)
    return teacher, student, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def train(teacher, student, optimizer, scheduler, backward, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        backward((student(torch.eye(3)) - teacher(torch.eye(3))).square().mean())
        optimizer.step()
        scheduler.step()
    return [param.detach().clone() for param in student.parameters()]


def prepared(**options):
    """`SAVED` is from two steps of this on one rank, and `save_state(SAVED, exclude_frozen_parameters=True)`."""
    accelerator = gan_zero.Accelerator(cpu=True)
    return accelerator, accelerator.prepare(*build(**options))


def test_it_resumes_and_knows_its_frozen_weights(ranks):
    def resume():
        accelerator, _ = prepared(teacher_scale=2.0)
        with pytest.raises(gan_zero.CheckpointError, match="model_0"):
            accelerator.load_state(SAVED)
        accelerator, parts = prepared()
        accelerator.load_state(SAVED)
        return train(*parts, accelerator.backward, 2)

    (resumed,) = ranks(1).run(resume, disposable=True)
    assert_same(resumed, train(*build(), torch.Tensor.backward, 4))
