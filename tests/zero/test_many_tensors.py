"""Work grows in proportion to the number of tensors. It is counted in the calls that we and DeepSpeed make."""

import contextlib
import cProfile
import importlib.util
from pathlib import Path

import pytest
import torch
from memory_models import FEATURES, Manual, fit
from torch import nn

from gan_zero import GANZero, comm

pytestmark = pytest.mark.slow

FEW, MANY = 4, 8  # Blocks in a network, and layers in a block: 64 and 256 tensors in all.
MOST_GROWTH = 1.05 * (MANY / FEW) ** 2
CALLERS = tuple(str(Path(importlib.util.find_spec(name).origin).parent) for name in ("gan_zero", "deepspeed"))
WAITING = str(Path(comm.__file__).parent)  # A wait makes more calls the longer it lasts.


def network(side):
    """Nested, as torch's own `load_state_dict` goes through a module's keys once for each child."""
    return nn.Sequential(*(nn.Sequential(*(nn.Linear(FEATURES, FEATURES) for _ in range(side))) for _ in range(side)))


@contextlib.contextmanager
def counting(calls, part):
    with cProfile.Profile() as profile:
        yield
    files = ((entry, getattr(entry.code, "co_filename", "")) for entry in profile.getstats())
    callers = (entry for entry, file in files if file.startswith(CALLERS) and not file.startswith(WAITING))
    calls[part] = sum(callee.callcount for caller in callers for callee in caller.calls or ())


def own_loop(side, stage, folder):
    calls, model = {}, nn.ModuleDict({name: network(side) for name in Manual.players})
    with counting(calls, "start"):
        zero = GANZero(model, {name: torch.optim.Adam(model[name].parameters()) for name in model}, stage=stage)
    for part in ("first iteration", "second iteration", "third iteration"):
        with counting(calls, part):
            for name in model:
                with zero.phase(name) as optimizer:
                    zero.backward(model.discriminator(model.generator(torch.ones(2, FEATURES))).mean())
                    optimizer.step()
    with counting(calls, "save"):
        zero.save(folder / str(side))
    with counting(calls, "load"):
        zero.load(folder / str(side))
    zero.close()
    return calls


def under_lightning(side, stage, folder):
    calls, module = {}, Manual()
    module.generator, module.discriminator = network(side), network(side)
    with counting(calls, "fit"):
        fit(module, steps=4, stage=stage)
    return calls


@pytest.mark.parametrize(("loop", "stage"), [(own_loop, 0), (own_loop, 2), (own_loop, 3), (under_lightning, 1)])
def test_calls_grow_no_faster_than_the_tensors(ranks, tmp_path, loop, stage):
    _, few, many = (ranks(2).run(loop, side, stage, tmp_path)[0] for side in (1, FEW, MANY))  # The first imports.
    assert {part: many[part] / few[part] for part in few if many[part] > MOST_GROWTH * few[part]} == {}
