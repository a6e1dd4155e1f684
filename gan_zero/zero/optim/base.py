"""What all ways of running an optimizer share: the player's shards, and the layout of `optimizer.state`."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.comm import collectives
from gan_zero.comm.reads import Reads
from gan_zero.text import readable_size
from gan_zero.zero.gradients.all_reduce import Gradients, Pieces, require_dense
from gan_zero.zero.layout import Slot, parameters_of, repeats, widened
from gan_zero.zero.optim.edits import MomentEdits
from gan_zero.zero.settings import Settings
from gan_zero.zero.sliced import SlicedStorage, covers_storage
from gan_zero.zero.tensor import ShardedTensor, storage_of
from gan_zero.zero.weights.drift import DriftCheck, Terms
from gan_zero.zero.weights.replicated import Weights

# Entries of torch's optimizers that are one number. On a parameter without dimensions, no shape would show that.
SCALAR_ENTRIES = ("step", "mu_product", "eta", "mu")
_MomentKey = tuple[str, int, int, int | None]  # See `OptimizerShards._moments`.


class OptimizerShards:
    """One optimizer, with this rank's part of its weights, gradients and state.

    Between the optimizer's calls, `optimizer.state` looks as in plain torch on every rank. Its sharded entries are
    `ShardedTensor`s, and this object is the `OptimizerAccess` of their storages.
    """

    def __init__(self, player: str, optimizer: Optimizer, settings: Settings) -> None:
        self.player, self.optimizer, self.settings = player, optimizer, settings
        self.is_closed = False
        self.swap: Swap | None = None  # The one that is in effect, while the optimizer's own code runs.
        self.step_swap: Swap | None = None
        self.is_stepping = False  # Whether that code is a step, and not another method.
        self.drift, self.edits = DriftCheck(), MomentEdits()
        self.is_alone = False  # Whether only some ranks are running the optimizer's saving code.
        self.loads = 0  # Of the state, since the last step.
        self._is_bypassed = self._has_warned = False

    @property
    def is_running(self) -> bool:
        """Whether the optimizer's own code has been called, and has not returned."""
        return self.swap is not None or self._is_bypassed

    def attach(self, slots: Sequence[Slot], weights: Weights, gradients: Gradients) -> None:
        """Take the player's parameters: at the start, and whenever the optimizers have changed."""
        self.slots = [slot for slot in slots if slot.shape.numel()]
        self.slot_by_id = {id(slot.param): slot for slot in self.slots}
        self.listed_again = {id(param) for param in repeats(parameters_of(self.optimizer))}  # These step each time.
        self.weights, self.gradients = weights, gradients
        self.group, self.device = gradients.group, gradients.device
        self.compares_ranks = self.group.size > 1 and self.settings.stage > 0
        self._slot_by_name = {slot.name: slot for slot in self.slots if slot.sliced}
        self._reads = Reads(self.group, self._prepare) if self._slot_by_name and self.group.shards.size > 1 else None

    def collect_gradients(self) -> Pieces:
        """Finish averaging the gradients that there are. Collective."""
        return self.gradients.collect(self.gradients.unconsumed(self.slots), f'stepping "{self.player}"')

    def empty_master(self, slot: Slot) -> Tensor:
        """Return a tensor with no elements, in the dtype and on the device of a parameter's masters."""
        device = self.settings.master_device(self.device)
        return torch.empty(0, dtype=widened(slot.param.dtype), device=device)

    def describe_size(self, share: int = 1) -> str:
        """Return the size of one value for each weight, or of a share of that, as text."""
        return readable_size(sum(s.shape.numel() * widened(s.param.dtype).itemsize for s in self.slots) // share)

    # Comparing the ranks.

    def drift_terms(self, slots: Sequence[Slot]) -> Terms:
        """Return this rank's checksums of the weights that an update of these would overwrite."""
        return Terms.of(slots, self.weights, self.optimizer, self.group, self.device)

    def terms_before_method(self) -> Terms | None:
        """Return `drift_terms` if the code that is about to run is not a step, which has compared the ranks itself."""
        return (
            self.drift_terms(self.slots) if self.compares_ranks and not (self.is_stepping or self.is_closed) else None
        )

    def compare(self, terms: Terms | None) -> None:
        """Add up the ranks' terms, if there are any, for `drift` to check. Collective."""
        if terms is not None:
            self.drift.submit(terms, collectives.all_reduce(self.group, terms.values))

    def describe_edits(self) -> list[str]:
        """Return what the user has done to the moments since the last step, as lines that all ranks must share."""
        return self.edits.describe(self.optimizer, self.slots, self.layout_of)

    # The state.

    def layout_of(self, slot: Slot, key: str, value: Any) -> Slot | None:
        """Return which elements of an entry of the state this rank holds, or `None` if every rank holds them all."""
        if self.step_swap is None or not isinstance(value, Tensor) or not slot.shape.numel():
            return None
        return self.step_swap.layout_of(slot, key, value)

    def sharded(self, layout: Slot, elements: Tensor) -> ShardedTensor:
        """Make an entry of the state from this rank's elements of it."""
        return SlicedStorage(self, layout, elements).tensor()

    def shard_entries(self, slot: Slot, entries: dict[str, Any]) -> dict[str, Any]:
        """Bring a parameter's entries into their layout, and return them with this rank's elements of the sharded ones.

        It is collective if any was sharded in another way, which is then so on every rank.
        """
        local, swap = {}, self.step_swap if slot.shape.numel() else None
        for key, value in entries.items():
            if swap is None or not isinstance(value, Tensor) or (layout := swap.layout_of(slot, key, value)) is None:
                local[key] = value
            elif covers_storage(value) and (storage := storage_of(value)).slot is layout:
                local[key] = storage.reshard()
            else:
                whole = value.full_tensor() if isinstance(value, ShardedTensor) else value.detach()
                local[key] = layout.own(whole).clone()
                entries[key] = self.sharded(layout, local[key])
        return local

    # The methods of `OptimizerAccess`, which a `SlicedStorage` calls.

    def before_use(self) -> None:
        if self.swap is not None:
            self.swap.before_use()

    def after_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if self.compares_ranks and not self.is_running:
            self.edits.record(func, args, kwargs, result)

    def all_gather(self, slot: Slot, elements: Tensor) -> Tensor:
        """Return the whole tensor of which this rank has these elements. Collective, unless it is in the state."""
        if self.group.shards.size == 1:
            return elements.detach().view(slot.shape)
        what = f'gathering a tensor of {slot.name} for the optimizer of "{self.player}"'
        moments = {} if self.swap is not None else self._moments(slot.name)
        key = next((key for key, storage in moments.items() if storage.elements is elements), None)
        if key is None or self._reads is None:
            self.group.agree(what)
        else:
            self._reads.ask(what, key)
        return self._gather(slot, elements)

    def _gather(self, slot: Slot, elements: Tensor) -> Tensor:
        flat = elements.detach().reshape(-1)
        return collectives.gather_uneven(self.group.shards, flat, slot.start, slot.shape, self.device).to(flat.device)

    def _moments(self, name: str) -> dict[_MomentKey, SlicedStorage]:
        """Return the storages in a parameter's state, by keys that match on ranks which have made the same edits."""
        state = self.optimizer.state.get(self._slot_by_name[name].param) if name in self._slot_by_name else None
        storages = (each for each in map(storage_of, torch_private.tree_leaves(state)) if type(each) is SlicedStorage)
        return {(name, place, self.loads, self.edits.history_of(each)): each for place, each in enumerate(storages)}

    def _prepare(self, key: _MomentKey) -> Callable[[], None] | None:
        """Return the function that serves another rank's `all_gather` of a moment."""
        if self.swap is not None or (storage := self._moments(key[0]).get(key)) is None:
            return None

        def serve() -> None:
            self._gather(storage.slot, storage.local())
            torch.get_device_module(self.device).synchronize(self.device)  # This rank may be about to end.

        return serve

    def warn_of_gather(self, call: str) -> None:
        """Say once that the optimizer's step costs more than an elementwise one."""
        if self.swap is not None and self.swap is self.step_swap and not self._has_warned:
            self._has_warned = True
            if self.group.shards.size > 1 and self.group.rank == 0:
                warnings.warn(
                    f'The optimizer of "{self.player}" has called {call}, which needs whole tensors. It stays exact, '
                    "and its state stays sharded, but each such call gathers its operands, which takes time.",
                    stacklevel=2,
                )


@dataclasses.dataclass(eq=False, repr=False)
class Swap:
    """One way to put other tensors in the place of an optimizer's parameters, while its own code runs."""

    shards: OptimizerShards

    def layout_of(self, slot: Slot, key: str, value: Tensor) -> Slot | None:
        """Return how an entry of the state is sharded, if the optimizer's steps use this swap."""
        return slot if slot.sliced and is_per_element(slot, key, value) else None

    def swap_in(self, pieces: Pieces | None) -> None:
        """Put the tensors in place. `pieces` are a step's gradients; a method gets whatever gradients there are."""
        raise NotImplementedError

    def before_use(self) -> None:
        """Do what was put off until the optimizer uses the values of a `ShardedTensor`."""

    def swap_out(self) -> list[Slot]:
        """Put the parameters back, and return those whose masters may have been written. It sends nothing."""
        raise NotImplementedError

    def publish(self, written: list[Slot]) -> None:
        """Give every rank the new weights. Collective."""
        self.shards.weights.after_update(written)


def is_per_element(slot: Slot, key: str, value: Any) -> bool:
    """Return whether an entry of the state has a value for each element of its parameter."""
    if key == "step" or (not slot.shape and key in SCALAR_ENTRIES):
        return False
    return isinstance(value, Tensor) and value.shape == slot.shape


def as_gradient_of(master: Tensor, slot: Slot, piece: Tensor) -> Tensor:
    """Return this rank's piece of a gradient in the shape, dtype and device of its master."""
    require_dense(slot, piece)
    if piece.ndim == master.ndim and piece.dtype == master.dtype and piece.device == master.device:
        return piece
    return (piece.reshape(-1) if slot.sliced else piece).to(master)
