"""Finding out whether an optimizer gives the same result on slices of a tensor as on the whole."""

import collections
import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_SHAPE = (67, 71)  # Above the size at which 8-bit optimizers begin to work in blocks.
_CUT = 1531
_STEPS = 4


@dataclasses.dataclass(frozen=True)
class OptimizerTraits:
    elementwise: bool
    # Entries of the state that describe a whole parameter, such as `step`. One element alone would not show it.
    whole_entries: frozenset[str]


def examine(optimizer: Optimizer, device: torch.device) -> OptimizerTraits:
    """Try copies of the optimizer, one on a matrix and one on each of two flat slices of it, as two ranks would."""
    elementwise, whole_entries = True, {"step"}
    trials = {repr(group): group for group in map(trial_options, optimizer.param_groups)}
    random = torch.Generator().manual_seed(0)
    values = torch.randn(_STEPS + 1, *_SHAPE, generator=random, dtype=torch.float32, device="cpu").to(device)
    # Rows of unequal size, large in the weights where they are small in the gradients, and a direction that persists,
    # bring out any use of norms or of statistics across elements.
    sizes = torch.linspace(0.05, 2, _SHAPE[0], device=device, dtype=torch.float32)[:, None]
    values = torch.cat([values[:1] * sizes.flip(0), (values[1:] + 2 * values[-1]) * sizes])
    flat = values.flatten(1)
    # Adam hides a constant scale of the gradients, so clipping shows only if the slices' sizes vary apart.
    flat[1:, :_CUT] *= flat.new_tensor([1, 30, 0.01, 5])[:, None]
    flat[1:, _CUT:] *= flat.new_tensor([10, 0.02, 3, 0.001])[:, None]
    for options in trials.values():
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                whole, state = train_copy(optimizer, options, values)
                whole_entries.update(key for key, value in state.items() if getattr(value, "shape", None) != _SHAPE)
                slices = [train_copy(optimizer, options, part)[0] for part in (flat[:, :_CUT], flat[:, _CUT:])]
        except Exception:  # It insists on matrices, sparse gradients or a closure.
            elementwise = False
            continue
        moved = (whole - values[0]).norm()
        elementwise &= bool((torch.cat(slices) - whole.flatten()).norm() < 1e-3 * moved)
    return OptimizerTraits(elementwise, frozenset(whole_entries))


def trial_options(group: dict[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in group.items() if key not in ("params", "param_names", "initial_lr", "name")}
    if options.get("lr") is not None:
        options["lr"] = 0.1  # A warm-up may have set it to 0, at which all optimizers agree.
    return options


def train_copy(optimizer: Optimizer, options: dict[str, Any], values: Tensor) -> tuple[Tensor, dict[str, Any]]:
    param = torch.nn.Parameter(values[0].clone())
    trial = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name not in ("step", "state", "param_groups"):
            vars(trial)[name] = type(value)() if name.endswith("_hooks") else copy.copy(value)
    trial.param_groups = [{**copy.deepcopy(options), "params": [param]}]
    trial.state = collections.defaultdict(dict)
    # Some optimizers, Adagrad for one, make their state in the constructor.
    for model, state in list(optimizer.state.items())[:1]:
        for key, value in state.items():
            per_element = isinstance(value, Tensor) and value.shape == model.shape and key != "step"
            trial.state[param][key] = torch.zeros_like(param) if per_element else copy.deepcopy(value)
    for gradient in values[1:]:
        param.grad = gradient.clone()
        trial.step()
    return param.detach(), trial.state[param]
