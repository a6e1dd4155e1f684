"""What a captured graph assumes: of the whole run, and as values to compare from one run of a phase to the next."""

import dataclasses
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gan_zero.schedule import Schedule
from gan_zero.schedule.errors import fault
from gan_zero.torch_private import forward_pre_hooks, own_buffers, own_parameters

# Each fact has the name by which a message calls it.
Facts = dict[str, Any]

_NUMBERS = (bool, int, float)

# A circumstance, and what to do about it.
Obstacle = tuple[str, str]
SYNCHRONISED: Obstacle = (
    "with synchronised batch norm, whose collectives would be inside the graph",
    "Use plain batch norm",
)
_STAGE_3 = "at stage 3, which gathers and frees weights from Python in the middle of a pass", "Use stage 0, 1 or 2"


def check_cuda_graph(
    schedule: Schedule, model: nn.Module, stage: int | None, ranks: int, to_graphs: Obstacle | None = None
) -> None:
    """Raise if a phase has `cuda_graph` where it can't work. The answer is the same on a CPU, so a dry run tells.

    `to_graphs` is an obstacle that the framework knows of.
    """
    if ranks > 1 and any(type(module) is nn.SyncBatchNorm for module in model.modules()):
        to_graphs = to_graphs or SYNCHRONISED
    for phase in schedule.phases:
        if phase.cuda_graph and (obstacle := _STAGE_3 if stage == 3 else to_graphs):
            problem = f'phase "{phase.name}" can\'t use `cuda_graph` {obstacle[0]}.'
            raise fault(phase.where, problem, f"{obstacle[1]}, or remove `cuda_graph`.")


def leaves(value: Any, path: str = "batch") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a batch, with its path."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{path}.{field.name}")
    else:
        yield path, value


def of_batch(batch: Any, device: torch.device) -> Facts:
    """Describe a batch. Only tensors on the device can be copied into a graph, so all else counts by value."""
    facts: Facts = {}
    for path, leaf in leaves(batch):
        if isinstance(leaf, Tensor) and leaf.device == device and leaf.layout == torch.strided:
            facts[path] = leaf.shape, leaf.dtype, leaf.requires_grad
        elif leaf is None or isinstance(leaf, (*_NUMBERS, str, bytes)):
            facts[path] = leaf
        else:
            facts[path] = object()  # It may have changed in ways that can't be seen, so it equals nothing.
    return facts


def of_module(module: nn.Module) -> Facts:
    """Describe where each tensor is, whether it trains, and each submodule's mode."""
    facts: Facts = {}
    for prefix, part in module.named_modules(prefix="self"):
        facts[f"{prefix}.training"] = part.training
        # The hooks of the older `weight_norm` and `spectral_norm` assign a new `weight` before each use.
        attributes = {} if forward_pre_hooks(part) else vars(part)
        for group in (own_parameters(part), own_buffers(part), attributes):
            for name, tensor in group.items():
                if isinstance(tensor, Tensor):
                    address = (tensor.data_ptr(), tensor.stride()) if tensor.layout == torch.strided else id(tensor)
                    facts[f"{prefix}.{name}"] = address, tensor.shape, tensor.dtype, tensor.requires_grad
    return facts


def of_python(module: nn.Module) -> Facts:
    """Describe what Python code may change in a loss, and a replay would not."""
    facts = of_module(module)
    for prefix, part in module.named_modules(prefix="self"):
        facts.update((f"{prefix}.{name}", repr(value)) for name, value in vars(part).items() if type(value) in _NUMBERS)
    return facts


def of_host_generators() -> Facts:
    """Return the states of the random generators that a replay does not advance."""
    return {
        "Python's `random`": random.getstate(),
        "NumPy's generator": [np.asarray(part).tobytes() for part in np.random.get_state()],
        "torch's CPU generator": torch.get_rng_state().numpy().tobytes(),
    }


def changes(before: Facts, after: Facts) -> list[str]:
    """Return the names of the facts that differ."""
    return [name for name in before | after if name not in before or name not in after or before[name] != after[name]]
