"""Train, save, load into a new model and train on: with gan_zero, and in plain torch."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from parity import assert_same, build, train
from plain_torch import Pair, Plain, two_optimizers

import gan_zero
from gan_zero.comm import collectives
from gan_zero.zero.stage3 import gather

RELEASE_ALL = {"zero_optimization": {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}}


class PlainRun(Plain):
    def save(self, path):
        parts = [part.state_dict() for part in (self.model, *self.optimizers.values())]
        if dist.get_rank() == 0:
            torch.save(parts, path)
        dist.barrier()

    def load(self, path):
        for part, saved in zip((self.model, *self.optimizers.values()), torch.load(path), strict=True):
            part.load_state_dict(saved)


def start(stage, model=Pair, optimizers=two_optimizers, device="cpu", **options):
    """Stage `None` is plain torch."""
    model, optimizers = build(model, optimizers, device)
    if stage is None:
        return PlainRun(model, optimizers), model
    return gan_zero.GANZero(model, optimizers, stage=stage, deepspeed_config=RELEASE_ALL, **options), model


def tensors_of(model):
    """Not through `state_dict`, which may be overridden, and each rank's own copy."""
    return {name: each.detach().clone() for name, each in [*model.named_parameters(), *model.named_buffers()]}


def save_trained(path, stage, **parts):
    run, model = start(stage, **parts)
    train(run, model, count=2, device=parts.get("device", "cpu"))
    run.save(path)
    return run, model


def resume(path, stage, **parts):
    run, model = start(stage, **parts)
    run.load(path)
    train(run, model, count=2, device=parts.get("device", "cpu"))
    return tensors_of(model)


def check_resume(folder, stages, later=None, **parts):
    """`stages` are those of the save and of the load. `later` has the parts that differ in the resumed run."""
    save_trained(folder / "plain", None, **parts)
    save_trained(folder / "zero", stages[0], **parts)
    parts |= later or {}
    assert_same(resume(folder / "zero", stages[1], **parts), resume(folder / "plain", None, **parts))


@contextlib.contextmanager
def counting_gathers():
    """Gives a function that says how often weights or optimizer state were gathered."""
    with (
        mock.patch.object(gather, "start_gather", wraps=gather.start_gather) as weights,
        mock.patch.object(collectives, "gather_uneven", wraps=collectives.gather_uneven) as state,
    ):
        yield lambda: weights.call_count + state.call_count
