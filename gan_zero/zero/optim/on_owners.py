"""An optimizer that needs whole tensors, but one at a time. Each tensor has an *owner*, which holds its state.

In a step, the optimizer's groups hold only this rank's own tensors. Other ranks keep a copy of a tensor's scalar
entries, such as its step count. An optimizer that turns out to couple its tensors goes on as under `OnWholes`.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gan_zero.comm import collectives
from gan_zero.patching import patched_items
from gan_zero.text import readable_size
from gan_zero.torch_private import tree_leaves, tree_map_only
from gan_zero.zero.gradients.all_reduce import Gradients, Pieces
from gan_zero.zero.layout import Slot, mask_of
from gan_zero.zero.optim.exchange import Exchange, of_own_shards
from gan_zero.zero.optim.on_wholes import OnWholes, holding
from gan_zero.zero.optim.rehearsal import PER_PARAMETER, Rehearsal, is_scalar, shared_state
from gan_zero.zero.stage3.parameter import raw_data
from gan_zero.zero.state_dict.lazy import LazyDict
from gan_zero.zero.weights.replicated import Weights


@dataclasses.dataclass(eq=False)
class _Step:
    slots: list[Slot]  # All that their owners are shown.
    shared: dict[str, str]  # The optimizer's `shared_state` before it.
    wholes: dict[Slot, Tensor] = dataclasses.field(default_factory=dict)  # The new values, unless updated in place.
    cleared: int = 0  # The mask of the gradients that the optimizer has set to `None`.


@dataclasses.dataclass(frozen=True)
class _Outline:
    """Stands for a tensor in a message."""

    shape: torch.Size
    dtype: torch.dtype
    is_cpu: bool
    item: Any = None


class _StateOnDemand(LazyDict):
    @property
    def is_filled(self) -> bool:
        return self._get is None

    def fill(self) -> None:
        if self._get is not None:
            get, self._get = self._get, None
            dict.update(self, get())

    def __missing__(self, key: Any) -> Any:
        return self.setdefault(key, {})


class OnOwners(OnWholes):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._is_replicated = self._is_tried = False
        self._step: _Step | None = None
        self._lent = contextlib.ExitStack()
        self._shows_wholes = False

    def attach(self, slots: Sequence[Slot], weights: Weights, gradients: Gradients) -> None:
        super().attach(slots, weights, gradients)
        self._exchange: Exchange | None = None
        self._held = {
            slot: dataclasses.replace(slot, start=0, size=slot.shape.numel() * self._owns(slot)) for slot in self.slots
        }
        if not self._is_tried:
            self._is_tried, place = True, torch.device("cpu") if self.settings.offload_optimizer else self.device
            self._rehearsal = Rehearsal(self.optimizer, self.traits, place)
            if coupling := self._first_of(self._rehearsal.at_start()):
                self._replicate(coupling)

    # The state, as it is between the optimizer's calls.

    def shards_state(self, slot: Slot) -> bool:
        return not self._is_replicated

    def held(self, slot: Slot) -> Slot:
        return self._held.get(slot, slot)

    def kept_entries(self, slot: Slot, entries: dict[str, Any]) -> dict[str, Any]:
        if self._is_replicated or self._owns(slot) or slot not in self._held:
            return entries
        return {key: value for key, value in entries.items() if is_scalar(value)}

    def complete(self, state: dict[Any, Any]) -> None:
        if not self._is_replicated:
            state.update(self._whole_state(state))

    @contextlib.contextmanager
    def for_property(self) -> Iterator[None]:
        """The whole state is gathered only on use, so code that doesn't use it may run on one rank alone."""
        optimizer, held = self.optimizer, self.optimizer.state
        if self._is_replicated or self.is_running or isinstance(held, _StateOnDemand):
            yield
            return
        lent: Any = _StateOnDemand.of("", lambda: self._whole_state(held))
        optimizer.state = lent
        try:
            yield
        finally:
            now, optimizer.state = optimizer.state, held
            if now is not lent or lent.is_filled:
                entries = dict(now.items())
                held.clear()
                held.update(entries)
                for slot in self.slots:
                    if kept := self.kept_entries(slot, held.pop(slot.param, {})):
                        held[slot.param] = kept

    def _owns(self, slot: Slot) -> bool:
        return slot.owner == self.group.shards.rank

    def _whole_state(self, held: dict[Any, Any]) -> dict[Any, Any]:
        """Collective."""
        own = {slot.bit: held[slot.param] for slot in self.slots if self._owns(slot) and slot.param in held}
        outlines = tree_map_only(Tensor, lambda each: _Outline(each.shape, each.dtype, each.is_cpu), own)
        found = self.group.meet(f'gathering the optimizer state of "{self.player}"', outlines)
        tensors = (leaf for leaf in tree_leaves(own) if isinstance(leaf, Tensor))

        def share(outline: _Outline, is_own: bool) -> Tensor:
            piece = next(tensors).detach().reshape(-1) if is_own else torch.empty(0, dtype=outline.dtype)
            whole = collectives.gather_uneven(self.group.shards, piece, 0, outline.shape, self.device)
            return whole.cpu() if outline.is_cpu else whole

        state, by_owner = dict(held), of_own_shards(self.group, found)
        for slot in self.slots:
            if (outline := by_owner[slot.owner].get(slot.bit)) is not None:
                entries = tree_map_only(_Outline, functools.partial(share, is_own=self._owns(slot)), outline)
                state[slot.param] = own.get(slot.bit, entries)
            else:
                state.pop(slot.param, None)
        return state

    def _first_of(self, coupling: str | None) -> str | None:
        """Collective: any rank's finding."""
        what = f'choosing how to step "{self.player}"'
        return (
            next(filter(None, self.group.collect(what, coupling))) if self.group.agree(what, bool(coupling)) else None
        )

    def _replicate(self, coupling: str) -> None:
        self._is_replicated = True
        if self.group.rank == 0:
            size = sum(slot.shape.numel() * self.empty_master(slot).itemsize for slot in self.slots)
            warnings.warn(
                f'The optimizer of "{self.player}", {type(self.optimizer).__name__}, needs all its tensors on one '
                f"rank: {coupling}. It trains exactly, but every rank keeps its whole state. That is "
                f"{readable_size(size)} for each value that it stores per weight, where Adam would take "
                f"{readable_size(size // self.group.shards.size)}. During its step, every rank also holds this "
                "player's whole weights and gradients.",
                stacklevel=2,
            )

    # Showing and hiding.

    def suspended(self) -> Any:
        if self._step is not None and self._is_shown:
            raise RuntimeError(
                f'The optimizer of "{self.player}" runs the model or reads its own `state_dict` in the middle of a '
                "step, while each rank has only some of its tensors. Do that outside `step`, or use stage 0."
            )
        return super().suspended()

    def _helps_methods(self) -> bool:
        return not self._is_replicated or super()._helps_methods()

    def _show(self, pieces: Pieces | None) -> None:
        self._step = None
        if pieces is not None and not self._is_replicated:
            coupling = "its `step` was given arguments" if self.has_arguments else self._rehearsal.before_step()
            if not (coupling := self._first_of(coupling)):
                self._show_own(pieces)
                return
            self.complete(self.optimizer.state)
            self._replicate(coupling)
        self._shows_wholes = self._is_replicated or super()._helps_methods()
        if self._shows_wholes:
            super()._show(pieces)
        self._lent.enter_context(self.for_property())

    def _show_own(self, pieces: Pieces) -> None:
        # An optimizer that we don't know may also update the parameters that have no gradient.
        is_known = not self._rehearsal.is_needed
        slots = [slot for slot in self.slots if slot in pieces or not is_known]
        self._stepped = set(pieces)
        self._in_place = {slot for slot in pieces if self.settings.stage < 3 and not self._has_other_master(slot)}
        self._exchange = self._exchange or Exchange(self.group, self.slots, self.device, self.empty_master)
        self.weights.before_update(slots)
        self.group.agree(f'sending the tensors of "{self.player}" to their owners')
        gradients = self._exchange.to_owners(pieces)
        values = self._exchange.to_owners({slot: slot.master for slot in slots if slot not in self._in_place})
        hidden = {slot.param for slot in self.slots if not self._owns(slot)}
        for param in hidden:
            self.optimizer.state.pop(param, None)
        with contextlib.ExitStack() as stack:
            for slot in filter(self._owns, slots):
                stack.enter_context(holding(slot.param, values.get(slot), gradients.get(slot)))
            for group in self.optimizer.param_groups:
                places = [place for place, param in enumerate(group["params"]) if param not in hidden]
                lists = {key: [group[key][place] for place in places] for key in PER_PARAMETER if key in group}
                stack.enter_context(patched_items(group, **lists))
            self._step = _Step(slots, {} if is_known else shared_state(self.optimizer))
            self._stack = stack.pop_all()

    def _hide(self) -> list[Slot]:
        self._lent.close()
        if (step := self._step) is None:
            return super()._hide() if self._shows_wholes else []
        own = list(filter(self._owns, step.slots))
        step.wholes = {slot: raw_data(slot.param) for slot in own if slot not in self._in_place}
        step.cleared = mask_of(slot for slot in own if slot in self._stepped and slot.param.grad is None)
        self._stack.close()
        self.gradients.drop_accumulators()  # Torch makes new ones for a parameter whose dtype has changed.
        return step.slots

    def _publish(self, slots: list[Slot]) -> None:
        step, self._step = self._step, None
        if step is None:
            if self._shows_wholes:
                super()._publish(slots)
            return
        assert self._exchange is not None
        self._compare_notes(step)
        with torch.no_grad():
            in_place = [slot for slot in slots if slot in self._in_place and self._owns(slot)]
            self.weights.before_update(in_place)  # The optimizer may have assigned `p.data`.
            step.wholes |= {slot: raw_data(slot.param) for slot in in_place}
            written = list(self._stepped)
            for slot, piece in self._exchange.from_owners(slots, step.wholes):
                if slot.master is not None and slot.size:
                    if slot not in self._stepped and not torch.equal(slot.master, piece):
                        written.append(slot)
                    slot.master.copy_(piece)
        self._in_place = set()
        super()._publish(written)

    def _compare_notes(self, step: _Step) -> None:
        """Collective: share the scalar entries, and check that the ranks agree on the rest of the optimizer."""
        state = self.optimizer.state
        scalars = {
            slot.bit: {key: _as_message(value) for key, value in state[slot.param].items() if is_scalar(value)}
            for slot in self.slots
            if self._owns(slot) and slot.param in state
        }
        now = shared_state(self.optimizer) if step.shared else {}
        changes = {name: value for name, value in now.items() if value != step.shared.get(name)}
        found = self.group.collect(f'ending the step of "{self.player}"', (scalars, step.cleared, changes))
        for _, _, other in found:
            if differences := sorted(other.items() ^ found[0][2].items()):
                raise RuntimeError(
                    f'The optimizer of "{self.player}" has set its `{differences[0][0]}` from the tensors of each rank '
                    "alone, which no trial of it had shown. Keep such values in `state[p]`, or use stage 0."
                )
        notes = of_own_shards(self.group, found)
        for slot in self.slots:
            if not self._owns(slot):
                scalars, cleared, _ = notes[slot.owner]
                if entries := scalars.get(slot.bit):
                    state[slot.param] = {key: _from_message(value) for key, value in entries.items()}
                if slot.bit & cleared:
                    slot.param.grad = None


def _as_message(value: Any) -> Any:
    return _Outline(value.shape, value.dtype, True, value.item()) if isinstance(value, Tensor) else value


def _from_message(value: Any) -> Any:
    return torch.tensor(value.item, dtype=value.dtype, device="cpu") if isinstance(value, _Outline) else value
