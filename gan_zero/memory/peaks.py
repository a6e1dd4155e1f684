"""What only shows while a phase runs: its peak of memory, and its gradients.

Only the first runs of each phase are measured, and the next ones after each report. The allocator's own peak is never
reset. It gives a phase's peak exactly if the phase raised it; otherwise the peak is the highest of the readings taken
during the backward and around the step, which miss what one operation allocates and frees again.

A reading can take milliseconds, as the C library walks the heap. So a backward is read only once its nodes have made
enough gradients to matter, and at a fixed number of other nodes, for what else they allocate.
"""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gan_zero.memory.accounting import Account, count_gradients
from gan_zero.memory.allocator import allocated_bytes
from gan_zero.memory.out_of_memory import explain
from gan_zero.zero.observer import Observer
from gan_zero.zero.state import ShardedState

_MEASURED_RUNS = 2  # The second has the optimizer's state.
_BACKWARDS_PER_PLAYER = 4
_UNREAD_SHARE = 0.005  # Of the peak so far: how many bytes of new gradients call for a reading.
_SPACED_READINGS = 16  # In each backward.


class Peaks(Observer):
    """Measures each phase's peak and gradients. In a manual loop, a player's phase is what leads up to its step."""

    def __init__(self, state: ShardedState) -> None:
        self._state, self._device, self._players = weakref.ref(state), state.device, list(state.players)
        self.bytes: dict[str, int] = {}
        self.gradients: dict[Account, int] = {}  # The most that each player has held.
        self.gradients_at_once: dict[str, int] = {}  # By place, over all players.
        self.stepped: set[str] = set()
        self._phase: str | None = None
        self._peak_before: int | None = None  # The allocator's peak when the measurement began. None outside one.
        self._highest = 0
        self._unread = 0  # The bytes of gradients that backward has made since the last reading.
        self._trained = self._updated = False
        self.measure_again()

    @property
    def is_measuring(self) -> bool:
        """Whether this run is being measured, which slows it down."""
        return self._peak_before is not None

    def measure_again(self) -> None:
        """Have the next runs of each phase measured."""
        self._runs: collections.Counter[str] = collections.Counter()
        # A manual backward doesn't say whose it is, and a player may never step, so their number is limited.
        self._manual_backwards = _BACKWARDS_PER_PLAYER * len(self._players)

    @contextlib.contextmanager
    def watching(self, phase: str) -> Iterator[None]:
        """Measure one run of a phase, if it leads to one of its first updates."""
        self._phase, self._peak_before, self._manual_backwards = phase, None, 0
        self._trained = self._updated = False
        if self._runs[phase] < _MEASURED_RUNS:
            self._begin()
        try:
            yield
            if self._trained:  # Else its loss was None, and it says nothing about later runs.
                self._end(phase, counts=self._updated)
        except Exception as error:
            self._explain(error, "")
            raise
        finally:
            self._phase = self._peak_before = None

    @contextlib.contextmanager
    def watching_batch(self) -> Iterator[None]:
        """Measure from the start of one training step of Lightning's, and so leave out validation before it."""
        if self._manual_backwards:
            self._begin()
        try:
            yield
        except Exception as error:
            self._explain(error, "")
            raise

    @contextlib.contextmanager
    def watching_backward(self, loss: Tensor) -> Iterator[None]:
        """Take readings during a backward, and count the gradients after it."""
        if self._phase is None:
            if not self._manual_backwards:
                self._peak_before = None
            else:
                self._manual_backwards -= 1
                if self._peak_before is None:
                    self._begin()
        hooks = self._hook_graph(loss) if self._peak_before is not None else []
        try:
            yield
        except Exception as error:
            self._explain(error, "the backward")
            raise
        finally:
            for hook in hooks:
                hook.remove()
        self.note_gradients()

    @contextlib.contextmanager
    def watching_step(self, player: str) -> Iterator[None]:
        """Note that a player has stepped. In a manual loop, that ends its phase."""
        manual = self._phase is None
        if manual and self._peak_before is None and self._runs[player] < _MEASURED_RUNS:
            self._begin()
        try:
            yield
        except Exception as error:
            self._explain(error, "the step", player)
            raise
        self.stepped.add(player)
        self._updated = True
        if manual and self._peak_before is not None:
            self._end(player)
            if self._runs[player] < _MEASURED_RUNS:
                self._manual_backwards = _BACKWARDS_PER_PLAYER * len(self._players)
            elif all(self._runs[name] >= _MEASURED_RUNS for name in self._players):
                self._manual_backwards = 0
            if self._manual_backwards:
                self._begin()

    def note_gradients(self) -> None:
        """Count the gradients that are held now, during a measurement."""
        if self._peak_before is None or (state := self._state()) is None:
            return
        self._trained = True
        self.sample()
        at_once: collections.Counter[str] = collections.Counter()
        for account, count in count_gradients(state).items():
            self.gradients[account] = max(count, self.gradients.get(account, 0))
            at_once[account.place] += count
        for place, count in at_once.items():
            self.gradients_at_once[place] = max(count, self.gradients_at_once.get(place, 0))

    def sample(self) -> None:
        """Take a reading of the allocated bytes, during a measurement."""
        if self._peak_before is not None:
            now, peak = allocated_bytes(self._device)
            self._unread = 0
            self._highest = max(self._highest, now, peak if peak > self._peak_before else 0)

    def _begin(self) -> None:
        if not torch.compiler.is_compiling():
            self._highest, self._peak_before = allocated_bytes(self._device)

    def _end(self, phase: str, *, counts: bool = True) -> None:
        if self._peak_before is not None:
            self.sample()
            self._runs[phase] += counts
            self._peak_before = None
            if self._highest:
                self.bytes[phase] = max(self._highest, self.bytes.get(phase, 0))

    def _hook_graph(self, loss: Tensor) -> list[Any]:
        """Hook the graph's nodes to take readings, and return the handles."""
        self.sample()
        seen: set[Any] = set()
        waiting: list[Any] = [loss.grad_fn]
        while waiting:
            # Leaves are passed over: they outlive the graph.
            if (node := waiting.pop()) is not None and node not in seen and node.next_functions:
                seen.add(node)
                waiting += (following for following, _ in node.next_functions)
        spacing, finished = -(-len(seen) // _SPACED_READINGS), itertools.count()

        def after_node(made: tuple[Tensor | None, ...], _: Any) -> None:
            self._unread += sum(each.numel() * each.element_size() for each in made if each is not None)
            if next(finished) % spacing == 0 or self._unread > _UNREAD_SHARE * self._highest > 0:
                self.sample()

        return [node.register_hook(after_node) for node in seen]

    def _explain(self, error: Exception, part: str, player: str | None = None) -> None:
        if (state := self._state()) is None:
            return
        phase = self._phase or player
        if phase is None:  # A loop that toggles its optimizers shows whose turn it is.
            trainable = {slot.player for slot in state.slots.values() if slot.player and slot.param.requires_grad}
            phase = trainable.pop() if len(trainable) == 1 else None
        if phase is not None:
            where = f'in {part} of phase "{phase}"' if part else f'in phase "{phase}"'
        else:
            where = f"in {part or 'the training step'}, with no player's phase open"
        explain(error, where, state.settings, self._device, state, activations=part != "the step")


def peaks_of(state: ShardedState) -> Peaks:
    return state.observer.find(Peaks)
