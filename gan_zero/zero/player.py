"""`Player`: one optimizer's step, from its gradients to the new weights on every rank."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero import activity, torch_private
from gan_zero.comm import collectives
from gan_zero.patching import patched_items
from gan_zero.schedule import PlayerRules
from gan_zero.torch_private.step_hooks import without_hooks
from gan_zero.zero.gradients.all_reduce import Gradients, Pieces
from gan_zero.zero.gradients.clipping import Clipper
from gan_zero.zero.gradients.reading import ReadableGradients
from gan_zero.zero.layout import Slot, mask_of, parameters_of, repeats
from gan_zero.zero.loss_scale import LossScale, StaticLossScale
from gan_zero.zero.metrics import GradientNorm, player_metrics
from gan_zero.zero.observer import Observer
from gan_zero.zero.optim.edits import StateDictCopy
from gan_zero.zero.optim.runner import OptimizerRunner
from gan_zero.zero.optim.traits import closure_parameter
from gan_zero.zero.skips import Skips
from gan_zero.zero.weights.drift import describe_options
from gan_zero.zero.weights.replicated import Weights

Closure = Callable[[], Any]
_NO_RULES = PlayerRules()
_NOTHING: contextlib.AbstractContextManager[None] = contextlib.nullcontext()


class Player:
    """An optimizer and its parameters, as gan_zero trains them."""

    def __init__(
        self, runner: OptimizerRunner, shard_changes: Callable[[], None], watch_added: Callable[[list[Tensor]], None]
    ) -> None:
        """The two callables are methods of the `ShardedState`, which the optimizer keeps alive through them."""
        self.runner, self.shard_changes, self.watch_added = runner, shard_changes, watch_added
        self.optimizer: Optimizer = runner.optimizer
        self.optimizer_class, self.traits, self.observer = type(self.optimizer), runner.traits, Observer()
        self.rules: PlayerRules | None = None  # A schedule's. A manual loop treats NaN as torch does.
        self.skips, self.gradient_norm = Skips(self.name), GradientNorm()
        self.drift = runner.drift
        self.own_scale: LossScale | None = None
        self.scale_in_use: LossScale | None = None
        self.blocked: str | None = None  # Why it can't step now.
        self.is_updating = False  # From a step's agreement to its end. An error meanwhile can't be undone.
        self.had_gradients = False  # At its last step, on any rank.
        self.loaded: list[int] | None = None  # Checksums of a loaded state, until the ranks have compared them.
        self._norms: tuple[list[Slot], Tensor | None] = [], None  # Of the gradients that were last checked.
        self.state_dict_copy = StateDictCopy()
        self._use_step_of(self.optimizer_class)

    @property
    def name(self) -> str:
        return self.runner.player

    def attach(self, slots: list[Slot], weights: Weights, gradients: Gradients) -> None:
        """Take the optimizer's parameters: at the start, and whenever the optimizers have changed."""
        self.runner.attach(slots, weights, gradients)
        self.slots = {id(slot.param): slot for slot in slots}
        self.group, self.device = gradients.group, gradients.device
        self._weights, self._gradients, self._attached = weights, gradients, self._parameter_ids()
        self._master_device = self.runner.settings.master_device(self.device)
        self.skips.warns = self.group.rank == 0

    def metrics(self) -> dict[str, Tensor]:
        """Return what is logged of the last update, by name. It does not wait for the device."""
        scale = self.scale_in_use
        return player_metrics(self.name, self.gradient_norm, self.skips, None if scale is None else scale.scale)

    @property
    def has_changed(self) -> bool:
        """Whether the optimizer has gained or lost parameters."""
        return not self.runner.is_running and self._parameter_ids() != self._attached

    def step(self, *args: Any, closure: Closure | None = None, **kwargs: Any) -> Any:
        """Check and clip the gradients, update this rank's part of the weights, and share it. Collective."""
        if self.blocked:
            raise RuntimeError(f'"{self.name}" can\'t step {self.blocked}')
        if self._needs_closure and (closure is None or self.scale_in_use is not None):
            raise ValueError(f"{self.optimizer_class.__name__} needs a closure, and a precision other than fp16.")
        if closure is not None:
            closure = functools.partial(_run_as_forward, closure)
        with self.runner.suspended():  # One of the optimizer's own methods may have called this.
            self.shard_changes()
            self.require_same_state()
            may_skip = self.rules is not None or self.scale_in_use is not None  # That must be known before the step.
            if closure is not None and (self._needs_closure or (self._takes_closure and not may_skip)):
                result = self._step_with_closure(closure, args, kwargs)
            else:
                result = self._step_after_closure(closure, args, kwargs)
            used = [slot for slot in self.runner.slots if slot.param.grad is not None]
            self._gradients.consume(used, *self._norms)
        self.is_updating = False
        torch.clear_autocast_cache()  # It may hold casts of the old weights.
        return result

    def step_as(self, base: type[Optimizer], *args: Any, **kwargs: Any) -> Any:
        """Do `step` with the `step` of one of the optimizer's base classes. Collective."""
        earlier = self._stepping_class
        self._use_step_of(base)
        try:
            return self.step(*args, **kwargs)
        finally:
            self._use_step_of(earlier)

    @torch.no_grad()
    def clip_norm(self, max_norm: float, norm_type: float, parameters: Iterable[Tensor] | Tensor | None) -> Tensor:
        if (pieces := self._collect_to_clip(listed := self._listed(parameters))) is None:
            return torch.nn.utils.clip_grad_norm_(listed, max_norm, norm_type)
        places: dict[Tensor, int] = {slot.param: place for place, slot in enumerate(pieces)}
        again = [places[param] for param in repeats(listed) if param in places]
        total = self._users_clipper(pieces).clip_norm(max_norm, norm_type, again)
        self._gradients.edited(pieces)
        return total

    @torch.no_grad()
    def clip_value(self, limit: float, parameters: Iterable[Tensor] | Tensor | None) -> None:
        if (pieces := self._collect_to_clip(listed := self._listed(parameters))) is None:
            torch.nn.utils.clip_grad_value_(listed, limit)
        else:
            self._users_clipper(pieces).clip_value(limit)
            self._gradients.edited(pieces)

    def require_same_state(self) -> None:
        """Raise if the ranks gave `load_state_dict` different states. Collective after such a call.

        That call itself is not collective, so that the ranks may take turns at it to save memory.
        """
        self.state_dict_copy.require_unedited(self.name)
        if self.loaded is not None:
            if not self.group.all_same(f'comparing the loaded optimizer state of "{self.name}"', self.loaded):
                raise RuntimeError(
                    f'The ranks have loaded different states into the optimizer of "{self.name}", and each keeps only '
                    "a part. Call `optimizer.load_state_dict` with the same state on every rank."
                )
            self.loaded, self.runner.loads = None, 0

    def slot_of(self, param: Tensor) -> Slot:
        if (slot := self.slots.get(id(param))) is None:
            raise ValueError(f'A tensor of shape {tuple(param.shape)} is not in the optimizer of "{self.name}".')
        return slot

    def _use_step_of(self, cls: type[Optimizer]) -> None:
        self._stepping_class, closure = cls, closure_parameter(cls)
        self._takes_closure = closure is not None and not self.traits.is_known
        self._needs_closure = closure is not None and closure.default is closure.empty

    def _listed(self, parameters: Iterable[Tensor] | Tensor | None) -> list[Tensor]:
        if parameters is None:
            return parameters_of(self.optimizer)
        return [parameters] if isinstance(parameters, Tensor) else list(parameters)

    def _collect_to_clip(self, parameters: list[Tensor]) -> Pieces | None:
        """Return the averaged gradients, or `None` if `no_sync` leaves it to torch to clip what `p.grad` shows."""
        self.shard_changes()
        chosen = {self.slot_of(param) for param in parameters}
        slots = [slot for slot in self.runner.slots if slot in chosen]
        if (unsynced := self._gradients.no_sync.unsynced) and unsynced & mask_of(slots):
            return None
        return self._gradients.precise(self._gradients.collect(slots, f'clipping "{self.name}"'))

    def _parameter_ids(self) -> list[int]:
        return list(map(id, parameters_of(self.optimizer)))

    def _users_clipper(self, pieces: Pieces) -> Clipper:
        """Return a clipper for a call before the step, after noting the gradients' norms for the log. Collective."""
        clipper = self._gradients.clipper(pieces)
        if pieces:
            self.gradient_norm.note_unclipped(pieces, clipper.each_norm(2), self._gradients.backwards)
        return clipper

    def _step_after_closure(self, closure: Closure | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call any closure first, as torch's optimizers do. If the optimizer asks for it, it gets that loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            if self._takes_closure:
                losses = [loss]
                kwargs["closure"] = lambda: losses.pop() if losses else self._evaluate(closure)[1]
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            pieces, skip = self._check_and_clip(self.runner.slots)
            # An optimizer of the user's own may count the steps that have no gradients.
            if skip is True or (not pieces and self.traits.is_known):
                return loss
            result = self._call_step(pieces, None if skip is False else skip, args, kwargs)
        return loss if result is None else result

    def _step_with_closure(self, closure: Closure, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Let an optimizer that we don't know call the closure when it likes, as LBFGS does."""
        losses: list[tuple[Any, Any]] = []

        def evaluate() -> Any:
            losses.append(self._evaluate(closure))
            return losses[-1][1]

        with torch.no_grad():
            pieces, _ = self._check_and_clip(self._gradients.unconsumed(self.runner.slots))
        result = self._call_step(pieces, None, args, kwargs | {"closure": evaluate})
        # An optimizer that only passes the loss on returns this rank's own, as under DDP.
        return result if self._needs_closure else next((own for own, mean in losses if mean is result), result)

    def _evaluate(self, closure: Closure) -> tuple[Any, Any]:
        """Run the closure in the middle of a step. Returns this rank's loss, and the mean over the ranks.

        The optimizer gets the mean, because it may decide by the loss, and all ranks must decide alike.
        """
        with self.runner.suspended():
            with torch.enable_grad():
                loss = closure()
            with torch.no_grad():
                self._gradients.edited(self._check_and_clip(self._gradients.unconsumed(self.runner.slots))[0])
            if self.group.agree(f'averaging the loss of "{self.name}"', not isinstance(loss, Tensor)):
                return loss, loss
            return loss, collectives.all_reduce(self.group, loss.detach().to(self.device, copy=True)) / self.group.size

    def _check_and_clip(self, slots: list[Slot]) -> tuple[Pieces, bool | Tensor]:
        """Make the step's one check. Returns the gradients, and whether to skip, perhaps as a flag on the device.

        One message between the hosts compares the optimizer's options. One all-reduce on the device compares the
        weights and measures the gradients.
        """
        runner = self.runner
        options = [*describe_options(self.optimizer), *runner.describe_edits()] if runner.compares_ranks else []
        if isinstance(self._gradients, ReadableGradients):
            options += self._gradients.describe_edits(self.name)
        pieces = self._gradients.precise(self._gradients.collect(slots, f'stepping "{self.name}"', options))
        runner.edits.clear()
        self.observer.note_gradients()
        self.had_gradients, self._norms, self.is_updating = bool(pieces), ([], None), True
        if not pieces:
            return pieces, False
        clipper, rules = self._gradients.clipper(pieces), self.rules or _NO_RULES
        if runner.compares_ranks:
            terms = runner.drift_terms(list(pieces))
            sums = clipper.measure(rules, terms.values)
            assert sums is not None
            self.drift.submit(terms, sums)
        else:
            clipper.measure(rules)
        self.gradient_norm.note_update(pieces, clipper.each_norm(2))
        if (skip := self._decide_to_skip(clipper)) is not True:
            max_norm = rules.clip_norm or self.runner.settings.gradient_clipping
            clipper.clip(rules if max_norm == rules.clip_norm else dataclasses.replace(rules, clip_norm=max_norm))
        self._norms = list(pieces), clipper.norms
        return pieces, skip

    def _decide_to_skip(self, clipper: Clipper) -> bool | Tensor:
        """Return whether the gradients are not finite, if a loss scale or a schedule wants such updates skipped."""
        rules, scale = self.rules, self.scale_in_use
        if scale is not None:
            limited, expected = rules is not None or isinstance(scale, StaticLossScale), scale.explains_overflows
            scale.update(skip := bool(clipper.find_nonfinite()))
            self.skips.record(skip, limited=limited, expected=expected)
            return skip
        if rules is None or rules.nonfinite == "zero":
            return False
        found = clipper.find_nonfinite()
        if rules.nonfinite == "skip" and self._can_skip_by(found):
            self.skips.record_later(found)
            return found
        return self.skips.should_skip(bool(found), rules)

    def _can_skip_by(self, flag: Tensor) -> bool:
        """Return whether the optimizer can be told to skip by a flag that stays on its device, as fused Adam can."""
        return (
            self.traits.is_known
            and isinstance(self.optimizer, torch.optim.Adam | torch.optim.AdamW)
            and all(group.get("fused") for group in self.optimizer.param_groups)
            and self._master_device == flag.device
        )

    def _call_step(
        self, pieces: Pieces, skip_flag: Tensor | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # The hooks run around our own `step`, where they see the parameters.
        step = self._stepping_class.step
        if self.traits.is_known and (inner := without_hooks(step)) is not None:
            step, no_hooks = inner, _NOTHING
        else:  # It may call the `step` of a base class.
            no_hooks = torch_private.without_step_hooks(self.optimizer)
        with no_hooks, self._scaler_flags(skip_flag), self.runner.running_step(pieces):
            result = step(self.optimizer, *args, **kwargs)
            self.observer.sample()
        return result

    def _scaler_flags(self, skip_flag: Tensor | None) -> contextlib.AbstractContextManager[None]:
        """Return a context with the flags by which a `GradScaler` steers a fused optimizer, on the masters' device."""
        attributes = vars(self.optimizer)
        flags = {name: attributes[name] for name in ("found_inf", "grad_scale") if attributes.get(name) is not None}
        if self._master_device.type == "cpu":  # The optimizer would copy them to the host without waiting.
            flags = {name: torch.as_tensor(value).cpu() for name, value in flags.items()}
        if skip_flag is not None:
            flags["found_inf"] = skip_flag
        return patched_items(attributes, **flags) if flags else _NOTHING


def _run_as_forward(closure: Closure) -> Any:
    """Call a step's closure, whose time is not the step's."""
    with activity.Span(None, activity.FORWARD):
        return closure()
