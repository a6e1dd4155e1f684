"""One player's update: its reduction, its checks, the user's optimizer on this rank's slices, and its gather."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.comm import collectives
from gan_zero.patching import patched_items
from gan_zero.schedule import PlayerRules
from gan_zero.zero.gradients.all_reduce import Gradients, Pieces
from gan_zero.zero.layout import Slot
from gan_zero.zero.loss_scale import LossScale, StaticLossScale
from gan_zero.zero.observer import Observer
from gan_zero.zero.optim.presenter import Presenter
from gan_zero.zero.optim.trial import closure_parameter
from gan_zero.zero.skips import Skips
from gan_zero.zero.weights.drift import differing, drifted, require_same_replicas
from gan_zero.zero.weights.replicated import Weights

_CHECK_EVERY = 1024
Closure = Callable[[], Any]


class Player:
    def __init__(self, presenter: Presenter, follow: Callable[[], None]) -> None:
        """`follow` takes in any change that the user has made to the optimizers."""
        self.presenter, self.follow = presenter, follow
        self.optimizer: Optimizer = presenter.optimizer
        self.optimizer_class, self.traits, self.observer = type(self.optimizer), presenter.traits, Observer()
        self.rules: PlayerRules | None = None  # A schedule's. A manual loop treats NaN as torch does.
        self.skips = Skips(self.name)
        self.own_scale: LossScale | None = None
        self.scale_in_use: LossScale | None = None
        self.blocked: str | None = None  # Why it can't step now.
        self.had_gradients = False  # At its last step, on any rank.
        self.loaded: list[int] | None = None  # Checksums of a loaded state, until the ranks have compared them.
        self._updates = 0
        closure = closure_parameter(self.optimizer_class)
        self._takes_closure = closure is not None and not self.traits.is_stock
        self._needs_closure = closure is not None and closure.default is closure.empty

    @property
    def name(self) -> str:
        return self.presenter.player

    def attach(self, slots: list[Slot], weights: Weights, gradients: Gradients) -> None:
        """At the start, and whenever the optimizers have changed."""
        self.presenter.attach(slots, weights, gradients)
        self.slots, self._updated = {id(slot.param): slot for slot in slots}, self.presenter.slots
        self.group, self.device = gradients.group, gradients.device
        self._weights, self._gradients, self._attached = weights, gradients, self._parameter_ids()
        self._master_device = torch.device("cpu") if self.presenter.settings.offload_optimizer else self.device

    @property
    def has_changed(self) -> bool:
        """Whether the optimizer has gained or lost parameters."""
        return not self.presenter.is_running and self._parameter_ids() != self._attached

    def step(self, *args: Any, closure: Closure | None = None, **kwargs: Any) -> Any:
        if self.blocked:
            raise RuntimeError(f'"{self.name}" can\'t step {self.blocked}')
        with self.presenter.suspended():  # One of the optimizer's own methods may have called this.
            self.follow()
            self.require_same_state()
            has_checks = self.rules is not None or self.scale_in_use is not None  # They come between closure and step.
            if self._needs_closure or (
                self.traits.drives_closure and self._takes_closure and closure and not has_checks
            ):
                result = self._let_it_drive(closure, args, kwargs)
            else:
                result = self._evaluate_and_update(closure, args, kwargs)
        torch.clear_autocast_cache()  # It may hold casts of the old weights.
        return result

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

    def require_same_state(self) -> None:
        """Collective after `load_state_dict`, which is not: ranks may take turns at it, to save memory."""
        if self.loaded is not None:
            found = self.group.collect(f'comparing the loaded optimizer state of "{self.name}"', self.loaded)
            if any(each != found[0] for each in found):
                raise RuntimeError(
                    f'The ranks have loaded different states into the optimizer of "{self.name}", and each keeps only '
                    "a part. Call `optimizer.load_state_dict` with the same state on every rank."
                )
            self.loaded = None

    def slot_of(self, param: Tensor) -> Slot:
        if (slot := self.slots.get(id(param))) is None:
            raise ValueError(f'A tensor of shape {tuple(param.shape)} is not in the optimizer of "{self.name}".')
        return slot

    def _collect_to_clip(self, parameters: Iterable[Tensor] | Tensor | None) -> Pieces:
        self.follow()
        slots = self._updated
        if parameters is not None:
            chosen = {self.slot_of(param) for param in ([parameters] if isinstance(parameters, Tensor) else parameters)}
            slots = [slot for slot in slots if slot in chosen]
        return self._gradients.precise(self._gradients.collect(slots, f'clipping "{self.name}"'))

    def _parameter_ids(self) -> list[int]:
        return [id(param) for group in self.optimizer.param_groups for param in group["params"]]

    def _evaluate_and_update(self, closure: Closure | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loss = result = None
        if closure is not None:
            with torch.enable_grad():
                loss = result = closure()
            if self._takes_closure:
                losses = [loss]
                kwargs["closure"] = lambda: losses.pop() if losses else self._evaluate(closure)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            self._gradients.flag = self.group.size > 1 and self._weights.notices_edits(self._updated)
            pieces = self._gradients.precise(self._gradients.collect(self._updated, f'stepping "{self.name}"'))
            if self._gradients.flag:
                self._require_alike(list(pieces))
            self.observer.note_gradients()
            self.had_gradients = bool(pieces)
            # An optimizer of the user's own may count the steps that have no gradients.
            skip = self._judge(pieces) if pieces else self.traits.is_stock
            if skip is not True:
                returned = self._call_step(pieces, None if skip is False else skip, args, kwargs)
                result = loss if returned is None else returned
            self._consume()
        return result

    def _let_it_drive(self, closure: Closure | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For an optimizer that evaluates the loss when it likes, as LBFGS does."""
        if closure is None or self.scale_in_use is not None:
            raise ValueError(f"{self.optimizer_class.__name__} needs a closure, and a precision other than fp16.")
        result = self._call_step(None, None, args, kwargs | {"closure": lambda: self._evaluate(closure)})
        self.had_gradients = self._consume()
        return result

    def _evaluate(self, closure: Closure) -> Any:
        """The optimizer may decide by the loss, so all ranks must see the same one."""
        with self.presenter.suspended(), torch.enable_grad():
            loss = closure()
            if (max_norm := self.presenter.settings.gradient_clipping) is not None:
                self.clip_norm(max_norm, 2.0, None)
            if self.group.agree(f'averaging the loss of "{self.name}"', not isinstance(loss, Tensor)):
                return loss
            return collectives.all_reduce(self.group, loss.detach().to(self.device, copy=True)) / self.group.size

    def _consume(self) -> bool:
        self._gradients.consume(used := [slot for slot in self._updated if slot.param.grad is not None])
        return bool(used)

    def _judge(self, pieces: Pieces) -> bool | Tensor:
        """Check and clip the gradients. Returns whether to skip, perhaps as a flag on the device."""
        rules, scale, max_norm = self.rules, self.scale_in_use, self.presenter.settings.gradient_clipping
        skip: bool | Tensor = False
        if scale is None and rules is None and max_norm is None:
            return skip
        clipper = self._gradients.clipper(pieces)
        if scale is not None:
            scale.update(skip := bool(clipper.find_nonfinite()))
            self.skips.record(skip, limited=rules is not None or isinstance(scale, StaticLossScale))
        elif rules is not None and rules.nonfinite != "zero":
            found = clipper.find_nonfinite()
            if rules.nonfinite == "skip" and self._skips_by(found):
                self.skips.record_later(skip := found)
            else:
                skip = self.skips.judge(bool(found), rules)
        if skip is not True:
            rules = rules or PlayerRules()
            clipper.apply(rules if rules.clip_norm or not max_norm else dataclasses.replace(rules, clip_norm=max_norm))
        return skip

    def _call_step(
        self, pieces: Pieces | None, skip_flag: Tensor | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._updates += 1
        if self._updates % _CHECK_EVERY == 0 or self._updates.bit_count() == 1:
            self._require_alike(self._updated if pieces is None else list(pieces))
        # The hooks run around our own `step`, where they see the parameters.
        with (
            torch_private.without_step_hooks(self.optimizer),
            self._flags(skip_flag),
            self.presenter.presenting(pieces),
        ):
            result = self.optimizer_class.step(self.optimizer, *args, **kwargs)
            self.observer.sample()
        return result

    def _require_alike(self, slots: list[Slot]) -> None:
        """A pass over the weights and a read of the device, so it is made often at first and seldom later."""
        copies = {
            slot: copy for slot in slots if slot.sliced and (copy := self._weights.copy_on_rank(slot)) is not None
        }
        for slot, differs in zip(
            copies, differing(self.group, list(copies.values()), "comparing weights"), strict=True
        ):
            if differs:
                raise drifted(slot.name, has_replicas=self.group.replicas.size > 1)
        if self.group.replicas.size > 1:
            require_same_replicas(self.group, {slot.name: slot.master for slot in slots})

    def _skips_by(self, flag: Tensor) -> bool:
        """Torch's fused Adam can be told to skip by a flag that stays on its device."""
        return (
            self.optimizer_class in (torch.optim.Adam, torch.optim.AdamW)
            and all(group.get("fused") for group in self.optimizer.param_groups)
            and self._master_device == flag.device
        )

    @contextlib.contextmanager
    def _flags(self, skip_flag: Tensor | None) -> Iterator[None]:
        """A `GradScaler` leaves these for a fused optimizer, which would copy them to the host without waiting."""
        attributes = vars(self.optimizer)
        flags = {name: attributes[name] for name in ("found_inf", "grad_scale") if attributes.get(name) is not None}
        if self._master_device.type == "cpu":
            flags = {name: torch.as_tensor(value).cpu() for name, value in flags.items()}
        if skip_flag is not None:
            flags["found_inf"] = skip_flag
        with patched_items(attributes, **flags):
            yield
