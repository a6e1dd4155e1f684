"""One player's update: its reduction, its checks, the user's optimizer on this rank's slices, and its gather."""

import collections
import contextlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.comm import collectives
from gan_zero.schedule import PlayerRules
from gan_zero.zero.elementwise import OptimizerTraits
from gan_zero.zero.gradients.all_reduce import Gradients, Pieces, require_dense
from gan_zero.zero.layout import Slot
from gan_zero.zero.loss_scale import LossScale
from gan_zero.zero.observer import Observer
from gan_zero.zero.skips import Skips
from gan_zero.zero.weights.drift import differing, drifted
from gan_zero.zero.weights.replicated import Weights

_CHECK_EVERY = 1024
_NO_HOOKS: Mapping[int, Any] = types.MappingProxyType({})


class Player:
    def __init__(
        self,
        name: str,
        optimizer: Optimizer,
        traits: OptimizerTraits,
        slots: list[Slot],
        weights: Weights,
        gradients: Gradients,
        offloaded: bool,
    ) -> None:
        self.name, self.optimizer, self.traits = name, optimizer, traits
        self.group, self.device, self.observer = gradients.group, gradients.device, Observer()
        self.optimizer_class = type(optimizer)
        self.slots = {id(slot.param): slot for slot in slots}
        self.rules: PlayerRules | None = None  # A schedule's. A manual loop treats NaN as torch does.
        self.skips = Skips(name)
        self.own_scale: LossScale | None = None
        self.scale_in_use: LossScale | None = None
        self.blocked: str | None = None  # Why it can't step now.
        self.had_gradients = False  # At its last step, on any rank.
        self._weights, self._gradients = weights, gradients
        self._updates = 0
        self._updated = [slot for slot in slots if slot.shape.numel()]
        self._on_parameters = all(slot.master is slot.param for slot in self._updated)
        self._master_devices = {slot.master.device for slot in self._updated if slot.master is not None}
        if offloaded:  # Also on a rank that owns none of them, or it would skip in another way than the others.
            self._master_devices.add(torch.device("cpu"))
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self._reevaluates = closure is not None and closure.default is closure.empty

    def step(self, closure: Callable[[], Any] | None, **kwargs: Any) -> Any:
        if self.blocked:
            raise RuntimeError(f'"{self.name}" can\'t step {self.blocked}')
        if self._reevaluates:
            return self._step_with_closure(closure, **kwargs)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            pieces = self._gradients.collect(self._updated, f'stepping "{self.name}"')
            self.observer.note_gradients()
            self.had_gradients = bool(pieces)
            if pieces:
                self._update(pieces, kwargs)
            self._gradients.consume(pieces)
        torch.clear_autocast_cache()  # It may hold casts of the old weights.
        return loss

    @torch.no_grad()
    def clip_norm(self, max_norm: float, norm_type: float, parameters: Iterable[Tensor] | Tensor | None) -> Tensor:
        pieces = self._collect_to_clip(parameters)
        total = self._gradients.clipper(pieces).clip_norm(max_norm, norm_type)
        self._gradients.edited(pieces)
        return total

    @torch.no_grad()
    def clip_value(self, limit: float, parameters: Iterable[Tensor] | Tensor | None) -> None:
        pieces = self._collect_to_clip(parameters)
        self._gradients.clipper(pieces).clip_value(limit)
        self._gradients.edited(pieces)

    def slot_of(self, param: Tensor) -> Slot:
        if (slot := self.slots.get(id(param))) is None:
            raise ValueError(
                f'A tensor of shape {tuple(param.shape)} was not in the optimizer of "{self.name}" when training '
                "started. Put it there from the start, with `requires_grad=False` until it should train."
            )
        return slot

    def _collect_to_clip(self, parameters: Iterable[Tensor] | Tensor | None) -> Pieces:
        slots = self._updated
        if parameters is not None:
            chosen = {self.slot_of(param) for param in ([parameters] if isinstance(parameters, Tensor) else parameters)}
            slots = [slot for slot in slots if slot in chosen]
        return self._gradients.collect(slots, f'clipping "{self.name}"')

    def _update(self, pieces: Pieces, kwargs: dict[str, Any]) -> None:
        rules, scale = self.rules, self.scale_in_use
        skip_flag = None
        if scale is not None or rules is not None:
            clipper = self._gradients.clipper(pieces)
            if scale is not None:
                scale.update(overflowed := bool(clipper.find_nonfinite()))
                self.skips.record(overflowed, limited=rules is not None)
                if overflowed:
                    return
            elif rules is not None and rules.nonfinite != "zero":
                found = clipper.find_nonfinite()
                if rules.nonfinite == "skip" and self._skips_by(found):
                    self.skips.record_later(skip_flag := found)
                elif self.skips.judge(bool(found), rules):
                    return
            if rules is not None:
                clipper.apply(rules)
        slots = list(pieces)
        self._updates += 1
        if self._updates % _CHECK_EVERY == 0 or self._updates.bit_count() == 1:
            self._require_alike(slots)
        self._weights.before_update(slots)
        with self._presenting(pieces, skip_flag):
            self.optimizer_class.step(self.optimizer, **kwargs)
            self.observer.sample()
        self._weights.after_update(slots)

    def _require_alike(self, slots: list[Slot]) -> None:
        """A pass over the weights and a read of the device, so it is made often at first and seldom later."""
        copies = {
            slot: copy for slot in slots if slot.sliced and (copy := self._weights.copy_on_rank(slot)) is not None
        }
        for slot, differs in zip(
            copies, differing(self.group, list(copies.values()), "comparing weights"), strict=True
        ):
            if differs:
                raise drifted(slot.name)

    def _skips_by(self, flag: Tensor) -> bool:
        """Torch's fused Adam can be told to skip by a flag that stays on its device."""
        return (
            self.optimizer_class in (torch.optim.Adam, torch.optim.AdamW)
            and all(group.get("fused") for group in self.optimizer.param_groups)
            and self._master_devices <= {flag.device}
        )

    @contextlib.contextmanager
    def _presenting(self, pieces: Pieces, skip_flag: Tensor | None) -> Iterator[None]:
        """Prepare the user's optimizer for its plain step."""
        attributes = vars(self.optimizer)
        # The hooks have run already, around this call, where they saw the parameters.
        hooks = {name: attributes[name] for name in torch_private.STEP_HOOKS}
        attributes.update(dict.fromkeys(hooks, _NO_HOOKS))
        # A `GradScaler` leaves these for a fused optimizer, which would copy them to the host without waiting.
        scaling = {name: attributes[name] for name in ("found_inf", "grad_scale") if attributes.get(name) is not None}
        if torch.device("cpu") in self._master_devices:
            attributes.update({name: torch.as_tensor(value).cpu() for name, value in scaling.items()})
        if skip_flag is not None:
            attributes["found_inf"] = skip_flag
        try:
            if self._on_parameters:
                for group in self.optimizer.param_groups:
                    for stranger in (param for param in group["params"] if id(param) not in self.slots):
                        self.slot_of(stranger)
                yield
            else:
                with self._holding_masters(pieces):
                    yield
        finally:
            attributes.pop("found_inf", None)
            attributes.update(hooks, **scaling)

    @contextlib.contextmanager
    def _holding_masters(self, pieces: Pieces) -> Iterator[None]:
        """Have the optimizer hold masters in place of parameters, with their gradients and the parameters' state."""
        optimizer, state = self.optimizer, self.optimizer.state
        lists = [group["params"] for group in optimizer.param_groups]
        groups = [[self.slot_of(param) for param in params] for params in lists]
        stepped: list[tuple[Slot, Tensor, Tensor]] = []
        try:
            optimizer.state = collections.defaultdict(dict)
            for group, slots in zip(optimizer.param_groups, groups, strict=True):
                group["params"] = []
                for slot in slots:
                    if (master := slot.master) is not None and (piece := pieces.get(slot)) is not None:
                        group["params"].append(master)
                        optimizer.state[master] = state[slot.param]
                        stepped.append((slot, master, master.data))
                        if master is not slot.param:
                            master.grad = _as_gradient_of(master, slot, piece)
                            vars(master).update(vars(slot.param))  # Such as an `lr_scale` that it looks for.
            yield
        finally:
            for slot, master, home in stepped:
                state[slot.param] = optimizer.state[master]
                if master is not slot.param:
                    master.grad = None
                    if master.data_ptr() != home.data_ptr():  # It wrote `p.data = ...`.
                        master.data = home.copy_(master)
            optimizer.state = state
            for group, params in zip(optimizer.param_groups, lists, strict=True):
                group["params"] = params

    def _step_with_closure(self, closure: Callable[[], Any] | None, **kwargs: Any) -> Any:
        """LBFGS decides by the loss how often to call the closure, so all ranks must see the same loss."""
        if closure is None or not self._on_parameters or self.scale_in_use is not None:
            raise ValueError(f"{self.optimizer_class.__name__} needs a closure, stage 0 and unscaled fp32 weights.")

        def shared_loss() -> Any:
            loss = closure()
            self._gradients.collect(self._updated, f'stepping "{self.name}"')
            if not isinstance(loss, Tensor):
                return loss
            return collectives.all_reduce(self.group, loss.detach().to(self.device, copy=True)) / self.group.size

        with self._presenting({}, None):
            loss = self.optimizer_class.step(self.optimizer, shared_loss, **kwargs)
        self._gradients.consume(slot for slot in self._updated if slot.param.grad is not None)
        return loss


def _as_gradient_of(master: Tensor, slot: Slot, piece: Tensor) -> Tensor:
    require_dense(slot, piece)
    if piece.ndim == master.ndim and piece.dtype == master.dtype and piece.device == master.device:
        return piece
    return (piece.reshape(-1) if slot.sliced else piece).to(master)
