"""Whether an optimizer updates each tensor independently of the others, so that each may live on another rank.

Copies of it step on small stand-ins for its parameters: one copy on all of them, two on a half each, and one on none.
They must agree bit for bit.
"""

import copy
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.zero.layout import widened
from gan_zero.zero.optim import trial
from gan_zero.zero.state_dict import random_state
from gan_zero.zero.state_dict.contents import fingerprint

PER_PARAMETER = ("params", "param_names")  # The keys of a group that hold a list, with an item for each parameter.
# The longest side of a stand-in. Some optimizers treat large tensors differently, so those are tried too, at the start.
_SMALL, _LARGE = 8, 67
# Of the gradients of the two halves. A rule may wait for a norm to be large or small, or for an overflow.
_SCALES = ((1.0, 1.0), (1e-4, 1e4), (1e4, 1e-4), (1e-4, 1e-3))
_OVERFLOW = (math.inf, 1.0)
_StandIn = tuple[Tensor, int]  # The parameter that it is modelled on, and the half that it is in.
_Groups = list[tuple[dict[str, Any], list[_StandIn]]]


class Rehearsal:
    def __init__(self, optimizer: Optimizer, traits: trial.OptimizerTraits, device: torch.device) -> None:
        self._optimizer, self._class, self._traits, self._device = optimizer, type(optimizer), traits, device
        is_torchs = self._class in (torch.optim.Adafactor, torch.optim.Muon)
        self.is_needed = not is_torchs and trial.class_name(self._class) != "transformers.optimization.Adafactor"
        self._states: dict[_StandIn, dict[str, Any]] = {}
        self._random, self._steps = torch.Generator().manual_seed(0), 0
        self._tried_sizes: list[int] = []  # Of the groups, when each parameter last had a stand-in.

    def at_start(self) -> str | None:
        """How the optimizer couples its tensors, as in "it draws random numbers". `None` if it doesn't."""
        if not self.is_needed:
            return None
        closure = trial.closure_parameter(self._class)
        if trial.refers_to_parameters(self._optimizer):
            return trial.REFERS_TO_PARAMETERS
        if self._traits.drives_closure or (closure is not None and closure.default is closure.empty):
            return "it works with the loss"
        for side in (_LARGE, _SMALL):
            self._states = {}
            for scales in _SCALES if side == _SMALL else _SCALES[:2]:
                if coupling := self._try_pairs(side, scales):
                    return coupling
        return self._try_pairs(_SMALL, _OVERFLOW) or self._try_places()

    def before_step(self) -> str | None:
        """The same for the coming step, with the options and the step counts that the optimizer has now."""
        if not self.is_needed:
            return None
        if trial.refers_to_parameters(self._optimizer):
            return trial.REFERS_TO_PARAMETERS
        self._steps += 1
        return self._try_pairs(_SMALL, _SCALES[1 + self._steps % 2]) or self._try_places()

    def _try_pairs(self, side: int, scales: tuple[float, float]) -> str | None:
        return self._find_coupling(self._choose_pairs(), side, scales)

    def _try_places(self) -> str | None:
        """A stand-in for every parameter, for a rule that goes by its place, as in `zip(names, group["params"])`."""
        groups = self._optimizer.param_groups
        if (sizes := [len(group["params"]) for group in groups]) == self._tried_sizes:
            return None
        everyone = [(g, [(p, place % 2) for place, p in enumerate(g["params"]) if p.numel()]) for g in groups]
        self._tried_sizes = sizes
        return self._find_coupling(everyone, _SMALL, _SCALES[0])

    def _find_coupling(self, groups: _Groups, side: int, scales: tuple[float, float]) -> str | None:
        starts = {each: self._start(each, side, scales[each[1]]) for _, stand_ins in groups for each in stand_ins}
        random = random_state.capture(self._device)
        try:
            (shared, outcomes), *parts = (self._step(groups, starts, halves) for halves in ((0, 1), (0,), (1,), ()))
        except _TalksToOthers:
            return "it runs collectives of its own"
        except Exception as error:
            return None if scales is _OVERFLOW else f"a trial on some of its tensors raised {type(error).__name__}"
        finally:
            if has_drawn := fingerprint(random_state.capture(self._device)) != fingerprint(random):
                random_state.restore(random, self._device)
        if has_drawn:
            return "it draws random numbers"
        for part_shared, part_outcomes in parts:
            if any(fingerprint(outcome) != fingerprint(outcomes[each]) for each, outcome in part_outcomes.items()):
                return "the update of one tensor depends on the others, or on its place among them"
            if names := [name for name in shared | part_shared if shared.get(name) != part_shared.get(name)]:
                return f"its `{names[0]}` depends on all its tensors"
        if scales is not _OVERFLOW:
            self._states |= {each: state for each, (_, state) in outcomes.items()}
        return None

    def _choose_pairs(self) -> _Groups:
        """A pair for each number of dimensions in each group, but for groups that differ only in their rates."""
        chosen: dict[str, tuple[dict[str, Any], list[_StandIn]]] = {}
        for group in self._optimizer.param_groups:
            models = {param.ndim: param for param in group["params"] if param.numel()}
            kind = [
                bool(v) if isinstance(v, float) else v for k, v in group.items() if k not in (*PER_PARAMETER, "name")
            ]
            stand_ins = [(model, half) for model in models.values() for half in (0, 1)]
            chosen.setdefault(fingerprint([kind, sorted(models)], lambda tensor: None), (group, stand_ins))
        return list(chosen.values())

    def _start(self, stand_in: _StandIn, side: int, scale: float) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Its values, its gradient and its state."""
        model, dtype = stand_in[0], widened(stand_in[0].dtype)

        def shrunk(tensor: Tensor) -> Tensor:
            shape = [min(length, side) for length in tensor.shape]
            like = dtype if tensor.is_floating_point() else tensor.dtype
            return torch.zeros(shape, dtype=like, device=self._device) if shape else tensor

        real = self._optimizer.state.get(model, {})
        if state := self._states.get(stand_in):
            state = state | {key: value for key, value in real.items() if key == "step" or isinstance(value, int)}
        else:  # The constructor may have made some.
            state = torch_private.tree_map_only(Tensor, shrunk, real)
        shape = [2, *(min(length, side) for length in model.shape)]
        values, gradient = torch.randn(shape, generator=self._random, dtype=dtype, device="cpu").to(self._device)
        return values, gradient * scale, state

    def _step(
        self,
        groups: _Groups,
        starts: dict[_StandIn, tuple[Tensor, Tensor, dict[str, Any]]],
        halves: tuple[int, ...],
    ) -> tuple[dict[str, str], dict[_StandIn, tuple[Tensor, dict[str, Any]]]]:
        """Step a copy that has only these halves. Returns its `shared_state`, and each stand-in's values and state."""
        twin, params = trial.empty_copy(self._optimizer, self._class), {}
        twin.state.update(copy.deepcopy(_loose(self._optimizer)))
        for group, stand_ins in groups:
            shown = [each for each in stand_ins if each[1] in halves]
            for each in shown:
                values, gradient, state = starts[each]
                params[each] = param = nn.Parameter(values.clone())
                vars(param).update({k: v for k, v in vars(each[0]).items() if is_scalar(v)})  # Such as an `lr_scale`.
                param.grad, twin.state[param] = gradient.clone(), copy.deepcopy(state)
            options = copy.deepcopy(_options(group) | trial.trial_options(group))
            if "param_names" in group:
                names = dict(zip(group["params"], group["param_names"], strict=False))
                options["param_names"] = [names[model] for model, _ in shown]
            twin.param_groups.append(options | {"params": [params[each] for each in shown]})
        losses = [torch.ones((), device="cpu")]  # A second call of the closure raises.
        with torch.no_grad(), trial.bare(twin), _Alone():
            twin.step(**{"closure": losses.pop} if trial.closure_parameter(self._class) else {})
        frozen = {"requires_grad": "changed"} if not all(param.requires_grad for param in params.values()) else {}
        return shared_state(twin) | frozen, {each: (p.detach(), twin.state[p]) for each, p in params.items()}


class _TalksToOthers(BaseException):
    """Not an `Exception`, which the optimizer might catch."""


class _Alone(torch_private.TorchDispatchMode):
    """An optimizer's own collectives would not match among ranks that hold different tensors."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise _TalksToOthers
        return func(*args, **kwargs or {})


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | str) or (isinstance(value, Tensor) and not value.ndim)


def shared_state(optimizer: Optimizer) -> dict[str, str]:
    """A fingerprint of each thing in it that belongs to no one parameter."""
    attributes = trial.own_attributes(optimizer).items()
    found = {k: v for k, v in attributes if not k.endswith("_hooks") and not inspect.ismodule(v)}
    found |= {"param_groups": list(map(_options, optimizer.param_groups)), "state": _loose(optimizer)}
    return {name: fingerprint(value) for name, value in found.items()}


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in PER_PARAMETER}


def _loose(optimizer: Optimizer) -> dict[Any, Any]:
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
