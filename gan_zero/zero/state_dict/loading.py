"""Running the user's loading code on tensors that are still on disk.

`load_state_dict` really runs, with its overrides and hooks. But its `param.copy_(stored)` is only noted, and done at
the end, when each rank knows which elements and masters are its own. If any code uses the parameter before that, the
copy is made first, so that code sees what it would in plain torch.
"""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gan_zero import torch_private
from gan_zero.checkpoint import CheckpointError
from gan_zero.comm.errors import first_differing
from gan_zero.comm.group import Group
from gan_zero.patching import patched
from gan_zero.text import listed
from gan_zero.zero.layout import Slot
from gan_zero.zero.stage3.coordinator import holder_of
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.stage3.weights import shards_of
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict import frozen
from gan_zero.zero.state_dict.contents import is_dense
from gan_zero.zero.state_dict.detached import detaching_lazily, is_lazy, plain_values, weight_behind
from gan_zero.zero.state_dict.modules import identity
from gan_zero.zero.state_dict.on_demand import serving_reads
from gan_zero.zero.state_dict.stored import Stored, origin_of, source_of
from gan_zero.zero.weights.on_use import WITHOUT_VALUES
from gan_zero.zero.weights.replicated import fill

_SET_DATA = torch_private.data_property.__set__
_SHARDED = None  # In place of the address of a storage.


class _Copies(TorchFunctionMode):
    """A context in which copies of stored tensors into the model wait until their targets are used."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.waiting: dict[int | None, dict[Tensor, Stored]] = {}  # By the target's storage.
        self.latest: dict[Tensor, Tensor] = {}  # What was last copied into each tensor of the model.
        self.into_shards: dict[str, str] = {}
        self.left_out: dict[Tensor, Stored] = {}
        self._targets = {tensor for tensor in _tensors_of(model).values() if identity(tensor) is not None}
        self._by_identity = {identity(tensor): tensor for tensor in self._targets}
        self._holders = {holder_of(shard) for shard in shards_of(model.parameters())}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_copy = func is Tensor.copy_ and len(args) > 1
        is_left_out = is_copy and isinstance(args[1], Stored) and args[1].checksum is not None
        if is_left_out and (kept := self._of_model(args[0])) is not None:
            self.left_out[kept] = args[1]
            return args[0]
        target = self._target_of(*args[:2]) if is_copy else None
        if target in self._targets and isinstance(args[1], Stored) and not args[1].is_edited:
            self.postpone(target, args[1].unread())
            return args[0]
        for each in torch_private.tree_leaves((args[1:] if func in WITHOUT_VALUES else args, kwargs)):
            if isinstance(each, Tensor):
                # Any operation may be part of a gather, whose arguments don't say which sharded weights it reads.
                self.run_postponed(_SHARDED)
                if identity(each) is not None:
                    self.run_postponed(_storage(weight_behind(each)))
        if func == _SET_DATA and is_lazy(args[1]):
            self.record_source(*args)
            args = args[0], plain_values(args[1])
        if target is None:
            return func(*args, **kwargs)
        self.record_source(target, args[1])
        if shard_of(target) is None:
            return func(*args, **kwargs)
        write(target, args[1])
        return args[0]

    def postpone(self, target: Tensor, stored: Stored) -> None:
        """Put off a copy."""
        self.record_source(target, stored)
        copies = self.waiting.setdefault(_storage(target), {})
        copies.pop(target, None)
        copies[target] = stored

    def record_source(self, target: Tensor, source: Tensor) -> None:
        """Record where a tensor of the model now has its values from."""
        self.latest[target] = source.unread() if isinstance(source, Stored) and not source.is_edited else source
        if (shard := shard_of(target)) is not None:
            self.into_shards[f"{shard.name} ({shard.index})"] = origin_of(source)

    def run_postponed(self, storage: int | None) -> None:
        """Make the copies that wait for the tensors in this storage."""
        for target, stored in self.waiting.pop(storage, {}).items():
            write(target, stored)

    def _target_of(self, target: Tensor, source: Any) -> Tensor | None:
        """Return the model's tensor, if this copy replaces all its elements outside autograd, even by an alias."""
        is_plain = type(source) in (Tensor, nn.Parameter) and is_dense(source)
        if not (is_plain or isinstance(source, Stored)) or identity(target) is None:
            return None
        if target.shape != source.shape or (target.requires_grad and torch.is_grad_enabled()):
            return None
        return self._of_model(target)

    def _of_model(self, target: Tensor) -> Tensor | None:
        place = identity(target)
        if isinstance(target := weight_behind(target), nn.Parameter) or target in self._targets:
            return target
        lent = [holder.gathered.find(target) for holder in self._holders]
        candidates = [self._by_identity.get(place), *(shard.param for shard in lent if shard is not None)]
        return next((each for each in candidates if identity(each) == place), None)


class Loading:
    """One load of a model's state: one or more `watching` blocks, and then `finish`.

    Between them the model may be converted, moved and sharded, but its values are not to be used.
    """

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model, self._group = model, group
        self.strict = True  # Whether the model must have the values of the frozen weights that were left out.
        # All by name, as a conversion replaces the buffers.
        self._waiting: dict[str, Stored] = {}
        self._latest: dict[str, Tensor] = {}
        self._per_rank: dict[str, Stored] = {}
        self._left_out: dict[str, Stored] = {}
        self._without_master: dict[Slot, Tensor] = {}

    def expect(self, saved: Mapping[str, Any]) -> None:
        """Note which entries are the rank's own, before any hook has seen them."""
        self._per_rank = {name: each.unread() for name, each in saved.items() if getattr(each, "per_rank", False)}

    @contextlib.contextmanager
    def watching(self, what: str) -> Iterator[None]:
        """Run the user's loading code in a block. Collective. If it raises, the copies that wait are not made."""
        copies, tensors = _Copies(self._model), _tensors_of(self._model)
        with self._group.together(what, error_type=CheckpointError):
            for name, stored in self._waiting.items():
                copies.postpone(tensors[name], stored)
            gathering = serving_reads(self._model, self._group, lambda: copies.run_postponed(_SHARDED))
            with gathering, detaching_lazily(), _loading_by_copy(), _parameters_with_values(copies), copies:
                yield
            self._read_attributes(copies)
            self._agree_on_postponed_copies(copies)

    def finish(self, state: ShardedState | None) -> None:
        """Make the copies that still wait, each rank reading the elements that it holds. Collective."""
        tensors = _tensors_of(self._model)
        self._check_left_out(state, tensors)
        if state is None:
            for name, stored in self._waiting.items():
                write(tensors[name], stored)
            return
        _require_same_parameters(state)
        for name, stored in self._waiting.items():
            if stored.per_rank and (slot := state.slots.get(tensors[name])) is not None:
                state.weights.keep_on_rank(slot)
        state.weights.before_writes()
        with state.group.together("loading the weights", error_type=CheckpointError), torch.no_grad():
            for name, source in (self._latest | self._waiting).items():
                slot = state.slots.get(tensors[name]) if name in tensors else None
                if name in self._waiting and slot is None:
                    write(tensors[name], source)
                elif name in self._waiting and slot is not None:
                    state.weights.write(slot, source_of(source))
                elif slot is not None:
                    _fill_master(slot, source)
                    frozen.forget(state, slot)
                if slot is not None and slot.player is None:
                    self._without_master[slot] = source
        state.weights.after_writes()

    @torch.no_grad()
    def fill_new_masters(self) -> None:
        """Load the masters of parameters that have joined an optimizer since `finish`, as in `on_fit_start`."""
        for slot, source in self._without_master.items():
            _fill_master(slot, source)

    def _check_left_out(self, state: ShardedState | None, tensors: Mapping[str, Tensor]) -> None:
        names = [name for name in self._left_out if name in tensors and name not in self._latest]
        if not (keys := frozen.differing(state, {tensors[name]: self._left_out[name] for name in names})):
            return
        fault = f"The checkpoint leaves out frozen weights, and the model has other values for {listed(keys, 3)}."
        if self.strict:
            raise CheckpointError(
                f"{fault} Give the model the weights that the saved run started from before you load. To go on with "
                "these, pass `strict=False`, or under Lightning set the module's `strict_loading = False`."
            )
        if self._group.rank == 0:
            warnings.warn(f"{fault} It keeps its own.", stacklevel=2)

    def _read_attributes(self, copies: _Copies) -> None:
        """Read the stored tensors that `assign=True`, or a hook that resizes a buffer, has put into the modules."""
        for module in self._model.modules():
            for holder in (torch_private.own_buffers(module), vars(module)):
                for name, value in holder.items():
                    if isinstance(value, Stored):
                        holder[name] = value.full_tensor()
                        copies.record_source(holder[name], value)

    def _agree_on_postponed_copies(self, copies: _Copies) -> None:
        """Keep postponing the copies that all ranks have alike, and make the others now. Collective."""
        names = {tensor: name for name, tensor in _tensors_of(self._model).items()}
        waiting = {target: stored for each in copies.waiting.values() for target, stored in each.items()}
        self._latest |= {names[target]: source for target, source in copies.latest.items() if target in names}
        self._left_out |= {names[target]: entry for target, entry in copies.left_out.items() if target in names}
        shapes = {name: tensor.shape for tensor, name in names.items() if identity(tensor) is not None}
        self._latest = {name: source for name, source in self._latest.items() if source.shape == shapes.get(name)}

        # Sharding starts from rank 0's values, so those that are the rank's own are copied again after it.
        own = {name: self._own_values(name, tensor) for tensor, name in names.items() if tensor not in waiting}
        plan = {name: stored for name, stored in own.items() if stored is not None}
        plan |= {names[target]: stored for target, stored in waiting.items() if target in names}
        mine = {name: origin_of(stored) for name, stored in plan.items()}, copies.into_shards
        found = self._group.collect("comparing what the ranks load", mine)
        if first_differing(found) is not None:
            plans, into_shards = zip(*found, strict=True)
            _require_same_values(into_shards)
            plan = {name: each for name, each in plan.items() if len({other.get(name) for other in plans}) == 1}
        for target, stored in waiting.items():
            if names.get(target) not in plan:
                write(target, stored)
        self._waiting = plan

    def _own_values(self, name: str, tensor: Tensor) -> Stored | None:
        """Return what this rank saved for itself, if the tensor now holds just that."""
        latest = self._latest.get(name)
        stored = latest if isinstance(latest, Stored) and latest.per_rank and latest.loaded is None else None
        if shard_of(tensor) is not None:
            return stored
        stored = self._per_rank.get(name) if stored is None else stored
        if stored is None or identity(tensor) is None:
            return None
        return stored if torch.equal(stored.unread().full_tensor().to(tensor), tensor) else None


@torch.no_grad()
def write(target: Tensor, values: Tensor) -> None:
    """Copy values into a tensor of the model. It is never collective, since only one rank may be using the target."""
    source = source_of(values)
    if (shard := shard_of(target)) is None:
        fill(target.detach(), source, 0)
        return
    holder_of(shard).gathered.wait([shard])
    if shard.offloaded:
        holder_of(shard).gathered.finish_copies()
    source(shard.start, shard.owned)
    if shard.whole is not None and shard.is_copy:
        fill(shard.whole, source, 0)


def _fill_master(slot: Slot, source: Tensor) -> None:
    """Load a master. An element that was edited since it was loaded does not round from it, and so keeps its edit."""
    if slot.master is not None and slot.master.dtype != slot.param.dtype:
        fill(slot.master, source_of(source), slot.start if slot.sliced else 0)


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: tensor for name, tensor in named if not is_lazy(tensor)}


def _storage(tensor: Tensor) -> int | None:
    return _SHARDED if shard_of(tensor) is not None else tensor.untyped_storage().data_ptr()


def _require_same_values(into_shards: tuple[dict[str, str], ...]) -> None:
    for rank, own in enumerate(into_shards):
        if differing := sorted(own.items() ^ into_shards[0].items()):
            raise CheckpointError(
                f"The loading code gives {differing[0][0].rpartition(' ')[0]} other values on rank {rank} than on "
                "rank 0, but at stage 3 each rank holds only a part of it. Make the same edits on every rank, and "
                "seed any random ones alike."
            )


def _require_same_parameters(state: ShardedState) -> None:
    parameters = set(state.model.parameters())
    for slot in state.slots.values():
        if slot.player is not None and not state.closed and slot.param not in parameters:
            raise CheckpointError(
                f"Loading replaced the parameter {slot.name}, so its optimizer would go on updating the old one. "
                "Load without `assign=True`, and have hooks write into parameters with `copy_`."
            )


@contextlib.contextmanager
def _loading_by_copy() -> Iterator[None]:
    """Make `load_state_dict` copy, even if the user has set torch to swap parameters, which would unshard them."""
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(False)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)


def _parameters_with_values(copies: _Copies) -> contextlib.AbstractContextManager[None]:
    """Let `nn.Parameter(entry)` read a lazy entry first. Torch can't make a plain parameter of a subclass."""
    construct = nn.Parameter.__new__

    def new(cls: type[nn.Parameter], data: Any = None, requires_grad: bool = True) -> nn.Parameter:
        if not is_lazy(data):
            return construct(cls, data, requires_grad)
        param = construct(cls, plain_values(data), requires_grad)
        copies.record_source(param, data)
        return param

    return patched(nn.Parameter, __new__=staticmethod(new))
