"""What the user's optimizer is shown in place of its parameters, while its own code runs.

| The optimizer is | It is shown | By |
|---|---|---|
| Torch's own and elementwise, or unsharded | Plain tensors: this rank's flat slices of the masters | `on_masters` |
| Not elementwise, but one tensor at a time | This rank's own parameters, holding the whole masters | `on_owners` |
| Not elementwise, and couples its tensors | All its parameters, holding the whole masters | `on_wholes` |
| Anything else | `Slice`s, which stay exact whatever is done to them | `on_slices` |
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero.comm import collectives
from gan_zero.patching import patched
from gan_zero.zero.gradients.all_reduce import Gradients, Pieces, require_dense
from gan_zero.zero.gradients.placeholders import Consumed
from gan_zero.zero.layout import HALF, Slot
from gan_zero.zero.optim.trial import OptimizerTraits
from gan_zero.zero.settings import Settings
from gan_zero.zero.weights.replicated import Weights


class Presenter:
    def __init__(self, player: str, optimizer: Optimizer, traits: OptimizerTraits, settings: Settings) -> None:
        self.player, self.optimizer, self.traits, self.settings = player, optimizer, traits, settings
        self.is_closed = False
        self.has_arguments = False  # Whether the coming step has any, besides a closure.
        self._is_shown = self._is_bypassed = False

    def attach(self, slots: Sequence[Slot], weights: Weights, gradients: Gradients) -> None:
        """At the start, and whenever the optimizers have changed."""
        self.slots = [slot for slot in slots if slot.shape.numel()]
        self.weights, self.gradients = weights, gradients
        self.group, self.device = gradients.group, gradients.device

    @contextlib.contextmanager
    def presenting(self, pieces: Pieces | None = None) -> Iterator[None]:
        """Collective, if the code inside uses any values. Without `pieces`, it gets whatever gradients there are."""
        self._enter(pieces)
        try:
            yield
        except BaseException:
            if self._is_shown:
                self._leave()  # Other ranks may not have raised, so nothing is sent.
            raise
        self._publish(self._leave())

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For the model's forward, or our own code, in the middle of the optimizer's."""
        if not self._is_shown:
            yield
            return
        self._publish(self._leave())
        yield
        self._enter(None)

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """For while the optimizer's state is laid out as in plain torch, so that its methods need no help."""
        with patched(self, _is_bypassed=True):
            yield

    def for_method(self) -> contextlib.AbstractContextManager[None]:
        """Around any method of the optimizer's own but `step`, such as a schedule-free optimizer's `eval`."""
        return self.presenting() if self._helps_methods() and not self.is_running else contextlib.nullcontext()

    def for_property(self) -> contextlib.AbstractContextManager[None]:
        """Around a property of the optimizer's own, unless it is treated as a method."""
        return contextlib.nullcontext()

    @property
    def is_running(self) -> bool:
        """Whether the optimizer's own code has been called, and has not returned."""
        return self._is_shown or self._is_bypassed

    def stand_in_for(self, value: Any) -> Any:
        """What the optimizer takes for this value, if it is one of its parameters."""
        return value

    # The state, as it is between the optimizer's calls.

    def slices_state(self, slot: Slot) -> bool:
        """Whether a rank holds only its own elements of the entries that have one for each of the parameter's."""
        return slot.sliced

    def shards_state(self, slot: Slot) -> bool:
        """Whether a rank lacks some of it, because it is sliced or because another rank owns it."""
        return self.slices_state(slot)

    def held(self, slot: Slot) -> Slot:
        """The slot, with the range of the elements whose state this rank holds."""
        return slot

    def kept_entries(self, slot: Slot, entries: dict[str, Any]) -> dict[str, Any]:
        """Those of a parameter's entries that this rank holds, whole or in part."""
        return entries

    def complete(self, state: dict[Any, Any]) -> None:
        """Collective, for the state of a new optimizer, into which the user may have put this one's entries."""

    def is_per_element(self, slot: Slot, key: str, value: Any) -> bool:
        shape = (slot.size,) if self.slices_state(slot) else slot.shape
        return isinstance(value, Tensor) and value.shape == shape and key not in self.traits.whole_entries

    def note_per_element(self, slot: Slot, keys: set[str]) -> None:
        """These are the entries per element of the state that was just loaded."""

    def empty_master(self, slot: Slot) -> Tensor:
        """No elements, in the dtype and on the device of this parameter's masters. A rank may own none to look at."""
        offloaded = self.settings.offload_optimizer
        dtype = torch.float32 if slot.param.dtype in HALF else slot.param.dtype
        return torch.empty(0, dtype=dtype, device="cpu" if offloaded else self.device)

    def gather(self, slot: Slot, piece: Tensor) -> Tensor:
        self.group.agree(f'gathering a tensor of {slot.name} for the optimizer of "{self.player}"')
        flat = piece.detach().reshape(-1)
        whole = collectives.gather_uneven(self.group.shards, flat, slot.start, slot.shape, self.device)
        return whole.to(piece.device)

    # For subclasses.

    def _helps_methods(self) -> bool:
        return False

    def _show(self, pieces: Pieces | None) -> None:
        raise NotImplementedError

    def _hide(self) -> list[Slot]:
        """Returns the slots whose masters were written. It sends nothing."""
        raise NotImplementedError

    def _publish(self, slots: list[Slot]) -> None:
        with torch.no_grad():
            self.weights.after_update(slots)

    def _collect(self) -> Pieces:
        usable = [slot for slot in self.slots if type(slot.param.grad) is not Consumed]
        return self.gradients.collect(usable, f'stepping "{self.player}"')

    def _enter(self, pieces: Pieces | None) -> None:
        with torch.no_grad():
            self._show(pieces)
        self._is_shown = True

    def _leave(self) -> list[Slot]:
        self._is_shown = False
        with torch.no_grad():
            return self._hide()


def as_gradient_of(master: Tensor, slot: Slot, piece: Tensor) -> Tensor:
    require_dense(slot, piece)
    if piece.ndim == master.ndim and piece.dtype == master.dtype and piece.device == master.device:
        return piece
    return (piece.reshape(-1) if slot.sliced else piece).to(master)
