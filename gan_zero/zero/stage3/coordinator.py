"""Stage 3: deciding when each weight is gathered and released, and moving it from one `State` to the next.

Releasing only drops a reference, so a tensor that someone still holds stays valid.
"""

import contextlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from gan_zero.comm import collectives
from gan_zero.comm.calls import Priority
from gan_zero.comm.group import Group
from gan_zero.patching import registered
from gan_zero.recomputation.derivatives import block_elements
from gan_zero.zero.deepspeed.stage3 import Partitioner
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3.exporting import require_not_exporting, watch_torch_export
from gan_zero.zero.stage3.gather import GatheredWeights, outside_autograd
from gan_zero.zero.stage3.parameter import ShardedParameter, Stage3Parameter, new_stub, set_values
from gan_zero.zero.stage3.prefetch import EXACT, Prefetcher, budget_for
from gan_zero.zero.stage3.read_ahead import ReadAhead
from gan_zero.zero.stage3.references import References
from gan_zero.zero.stage3.shard import SHARD, Shard, State
from gan_zero.zero.stage3.unsaved import UnsavedWeights
from gan_zero.zero.storage import with_own_storage
from gan_zero.zero.weights.drift import differing
from gan_zero.zero.weights.on_use import raw_data, set_data

_WORTH_A_CHECK = 2**22  # Elements. Fewer take little memory, and no longer to gather than a message takes.


class Coordinator:
    """The sharded parameters of one model. It outlives the engine, as the weights must."""

    def __init__(self, settings: Settings, group: Group, device: torch.device) -> None:
        self.settings, self.group, self.device = settings, group, device
        self.shards: list[Shard] = []
        self.gathered = GatheredWeights(self.shards, group, device, self._reconcile)
        self.unsaved = UnsavedWeights(group, self.gathered.note)
        self.names_to_keep_whole: tuple[str, ...] = ()  # From `init_sharded`, which can't tell what they name.
        self._references = References(self.shards, self.gathered, group)
        self._read_ahead = ReadAhead(self.shards)
        self._partitioner = Partitioner(group, device)
        self._is_building = False
        self._is_check_due = False  # Whole networks may be `REFERENCED`, and must go before activations take memory.
        self._live: set[int] = set()  # The indices of the weights that the latest plan has whole or on their way.
        self._exact_on_some_rank: set[Shard] = set()  # Those with `needs_exact`, when the ranks last differed.
        self.reset_prefetcher()
        watch_torch_export()

    def before_gathers(self, hook: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """A context in which `hook` is called before each gather, also one that only another rank needs.

        It is for code that may write the partitions, so nothing that was gathered for a later use outlasts its start.
        """
        self.release_unused()
        return registered(self.gathered.hooks, hook)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """A context in which the model is unfinished: shapes and dtypes may change, and rank 0's edits win."""
        before, self._is_building = self._is_building, True
        try:
            yield
        finally:
            self._is_building = before

    # Adding and removing parameters.

    def add(self, param: nn.Parameter, name: str, *, offloaded: bool) -> Shard:
        """Shard a plain parameter, with rank 0's values. Collective."""
        self.group.agree(f"sharding a parameter of shape {tuple(param.shape)}")
        return self.add_many({param: name}, {param} if offloaded else set())[0]

    def add_many(self, names: Mapping[nn.Parameter, str], offloaded: Container[Tensor]) -> list[Shard]:
        """Shard parameters that the ranks have agreed on. They are all on the device at once. Collective."""
        first = len(self.shards)
        with outside_autograd():
            partitions = self._partitioner.partition([raw_data(param) for param in names])
            for (param, name), partition in zip(names.items(), partitions, strict=True):
                stub = new_stub(param, name, self.device)
                share, count = partition.length, param.numel()
                start = min(self.group.shards.rank * share, count)
                shard = Shard(self, param, name, len(self.shards), partition, stub, start, min(share, count - start))
                self.shards.append(shard)
                param.grad, param.__dict__[SHARD] = None, shard
                set_values(param, ShardedParameter, stub)
                self.place(shard, offloaded=param in offloaded)
        return self.shards[first:]

    def keep_updated(self, tensors: Mapping[Shard, Tensor]) -> None:
        """Make these tensors the whole values of their shards, for as long as somebody holds them. Collective."""
        for shard, tensor in tensors.items():
            self.gathered.hold(shard, tensor)
            self._references.add(shard)
        self.gathered.refill(list(tensors))
        for shard in tensors:
            shard.mark_unedited()

    def place(self, shard: Shard, *, offloaded: bool) -> None:
        """Put a partition in host memory or on the device."""
        shard.offloaded = offloaded
        pinned = offloaded and self.settings.pin_memory and self.device.type == "cuda"
        with outside_autograd():
            shard.partition.move(torch.device("cpu") if offloaded else self.device, pinned=pinned)

    def remove(self, shard: Shard, values: Tensor) -> None:
        """Make a parameter plain again, with these values."""
        self._references.discard(shard)
        self.gathered.release(shard)
        shard.param.__class__ = nn.Parameter
        del shard.param.__dict__[SHARD]
        shard.partition.tensor.data = shard.stub.new_empty(0)
        shard.param.data, shard.updated_view = values, None
        shard.param = nn.Parameter()  # The shard keeps its place in the list, but must not keep these values alive.

    def take_over(self, shard: Shard, values: Tensor) -> None:
        """Shard a parameter anew with these values, whichever coordinator has held it. Collective."""
        param = shard.param
        holder_of(shard).remove(shard, values)
        self.add(param, shard.name, offloaded=shard.offloaded)

    def configure(self, settings: Settings, device: torch.device, shards: Sequence[Shard]) -> None:
        """Release those of these weights that nobody holds, and take the settings of a new engine. Collective."""
        persistent = [] if self._is_building else [shard for shard in shards if shard.state is State.PERSISTENT]
        self.keep_per_rank(list(itertools.compress(persistent, self._differing(persistent))))
        self.end_persistence(shards)
        self.end_pass()
        self.release_unused()
        self._write_back(self._references.shards)
        if device != self.device:
            raise ValueError(f"These weights are sharded on {self.device}, so they can't be trained on {device}.")
        self.settings = settings

    def reset_prefetcher(self) -> None:
        """Forget the recorded passes, and compute the budget anew."""
        self.release_unused()
        sizes = [shard.stub.numel() if SHARD in vars(shard.param) else 0 for shard in self.shards]
        self.budget = budget_for(sum(sizes), self.settings, self.group.shards.size)
        self._prefetcher = Prefetcher(sizes, self.budget)

    # A pass: the forwards and backwards between two calls of `end_pass`. All ranks normally run them alike.

    def use(self, shards: Sequence[Shard], precision: int = EXACT) -> None:
        """Gather these weights for a forward or a backward, and move the prefetch window on. Collective.

        With another `precision`, those that are not whole already may come as `rounded` values.
        """
        if pinned := [shard for shard in shards if shard.is_pinned]:
            self.gathered.wait(pinned)
            shards = [shard for shard in shards if not shard.is_pinned]
        if not shards:
            return
        require_not_exporting()
        if self._is_check_due and torch.is_grad_enabled():
            self._check_references("releasing weights that were kept whole", priority=Priority.READING)
            shards = [shard for shard in shards if not shard.is_pinned]
        self.gathered.order.join()
        for shard in shards:
            shard.uses += 1
        indices = tuple([shard.index for shard in shards])
        self.gathered.note((*indices, precision, block := block_elements()))
        if self._is_building:  # The prefetcher knows only the weights of a finished model.
            self._keep_only(set(indices))
        elif self._prefetcher.request((indices, precision), self._live, block):
            live, (current, *ahead) = self._prefetcher.plan(self._live)
            self._keep_only(live)
            if len(current) > len(indices):  # One use alone may be too large for one gather.
                self._prefetch([current])
            self.gathered.obtain(shards, precision)  # First, so that its buffer is free before the next is made.
            self._prefetch(ahead)
        self._live.update(indices)
        self.gathered.obtain(shards, precision)

    def choose_precision(self, shards: Sequence[Shard], allowed: int) -> int:
        """Return the precision for a forward under autocast, of which this rank's own code would allow that one.

        It may allow less than the others', as with a hook on rank 0. Then all ranks come to use `EXACT`.
        """
        shards[0].needs_exact = allowed == EXACT
        return EXACT if shards[0] in self._exact_on_some_rank else allowed

    def find(self, tensor: Tensor) -> Shard | None:
        """Return the shard whose gathered values this tensor is a view of."""
        return self.gathered.find(tensor)

    def unshard(self, shards: Sequence[Shard], state: State = State.IN_FORWARD) -> None:
        """Enter a state, and put the whole values into the parameters. They must have been gathered."""
        for shard in shards:
            if (before := shard.state) < State.IN_FORWARD:
                assert shard.whole is not None
                set_values(shard.param, Stage3Parameter, shard.whole)
                if before is State.SHARDED:
                    shard.mark_unedited()
            shard.enter(state)

    def reshard(self, shards: Sequence[Shard], state: State = State.IN_FORWARD) -> None:
        """Leave a state, and take the whole values out of the parameters that no other state keeps unsharded."""
        for shard in shards:
            shard.leave(state)
            if not shard.is_unsharded:
                if shard.may_be_edited:  # The values stay until the ranks have compared their edits.
                    self._references.add(shard, announced=False)
                set_values(shard.param, ShardedParameter, shard.stub)
                self._release_if_unused(shard)

    def end_pass(self) -> None:
        """Release the weights that are not worth keeping for the coming passes. Collective.

        It starts no gather, since one rank may have made a backward alone.
        """
        self.gathered.order.join()
        if self._references.shards:
            self._check_references("releasing weights that were read outside their module's forward")
        has_ended = self._prefetcher.end_order()
        self._keep_only(self._live & self._prefetcher.plan(self._live).live if has_ended else self._live)

    def release_unused(self, shards: Iterable[Shard] | None = None) -> None:
        """Release these weights, or all, if they are whole only for a later use."""
        self._keep_only(set() if shards is None else self._live - {shard.index for shard in shards})

    def after_update(self, shards: Sequence[Shard]) -> None:
        """Refresh the weights that stay whole, and begin the gathers that the next pass starts with. Collective."""
        self._prefetcher.end_order()
        self.release_unused(shards)
        with self.gathered.common_pass(update := frozenset(shard.index for shard in shards)):
            self.gathered.refresh(shards)
            self._prefetcher.note_update(update)
            live, gathers = self._prefetcher.plan(self._live)
            self._keep_only(live)
            self._prefetch(gathers)

    def _reconcile(self) -> None:
        """Make all ranks hold and expect the same weights again, after some have used others. Collective."""
        self._prefetcher.restart()
        if not self.group.all_same("comparing the passes that the ranks have made", self._prefetcher.digest):
            self._prefetcher.forget_history()
        self.unsaved.forget_new()
        what = "comparing which weights may be rounded"
        self._exact_on_some_rank = set(self.group.select(what, self.shards, lambda each: each.needs_exact, on="any"))
        self.release_unused()
        for shard in self.shards:
            shard.uses = 0
        self._drop_unused_references()
        self._references.share()

    # Pinned weights, which one rank may use alone.

    def pin(self, shards: Sequence[Shard], state: State = State.GATHERED) -> None:
        """Gather and unshard these weights until `unpin`. Collective."""
        for shard in shards:
            if self.group.shards.size == 1 and shard not in self.gathered.held and not shard.offloaded:
                with outside_autograd():
                    self.gathered.hold(shard, with_own_storage(shard.owned.view(shard.stub.shape)))
        self.gathered.obtain_unpadded(shards)
        for shard in shards:
            _keep_saved(shard)
        self.unshard(shards, state)

    def unpin(self, shards: Sequence[Shard], state: State = State.GATHERED) -> None:
        """Undo `pin`, and keep any edits, which must be the same on all ranks."""
        ending = [shard for shard in shards if sum(each >= State.IN_FORWARD for each in shard.states) == 1]
        self.gathered.write_back(ending)
        for shard in ending:
            shard.mark_unedited()
        self.release_unused(shards)
        self.reshard(shards, state)

    def make_persistent(self, shards: Sequence[Shard]) -> None:
        """Keep these weights whole for as long as this engine runs. Collective."""
        self.pin([shard for shard in shards if State.PERSISTENT not in shard.states], State.PERSISTENT)

    def end_persistence(self, shards: Sequence[Shard]) -> None:
        """Undo `make_persistent`. The values stay until the ranks have checked that nobody holds them."""
        self.keep_referenced([shard for shard in shards if shard.state is State.PERSISTENT])
        self.unpin([shard for shard in shards if State.PERSISTENT in shard.states], State.PERSISTENT)

    def keep_referenced(self, shards: Sequence[Shard]) -> None:
        """Have the whole values of these pinned weights follow the updates after `unpin`, while a rank holds them."""
        for shard in shards:
            self._references.add(shard)
            self._is_check_due = True

    def keep_per_rank(self, shards: Sequence[Shard]) -> None:
        """Let each rank keep whole values of its own for these weights. Collective."""
        self.pin([shard for shard in shards if shard.state is not State.PER_RANK], State.PER_RANK)
        for shard in shards:
            self._references.discard(shard)

    def end_per_rank(self, shards: Sequence[Shard]) -> list[Shard]:
        """Undo `keep_per_rank` where the ranks have the same values again, and return the others. Collective."""
        shards = [shard for shard in shards if shard.state is State.PER_RANK]
        differs = self._differing(shards)
        alike = [shard for shard, flag in zip(shards, differs, strict=True) if not flag]
        for shard in alike:
            if State.PERSISTENT not in shard.states:
                self._references.add(shard)
        self.unpin(alike, State.PER_RANK)
        return list(itertools.compress(shards, differs))

    # Reading and assigning a weight outside its module's forward.

    def read(self, shard: Shard) -> Tensor:
        """Return a tensor on the whole values, which follows updates and keeps edits. One rank may call this alone."""
        require_not_exporting()
        if State.REFERENCED in shard.states:
            self.gathered.obtain_unpadded([shard])
            return self._new_reference(shard, announced=True)
        is_alone = False
        if shard not in self._read_ahead.unread:
            what = f"reading {shard.name} outside its module's forward"
            if self._references.has_grown:
                is_alone = not self._check_references(what, priority=Priority.READING)
            else:
                is_alone = self.group.try_agree(what, priority=Priority.READING) is None
            if not (is_alone or self._is_building) and (run := self._read_ahead.extend(shard, self.budget.window)):
                self.gathered.obtain([shard, *run])
                self._is_check_due = True
        shard.uses += 1
        self._read_ahead.note_read(shard)
        self.gathered.obtain_unpadded([shard])
        if is_alone and shard.state is State.SHARDED:
            self._references.record_checksum(shard)
        return self._new_reference(shard, announced=True)

    def read_in_pass(self, shard: Shard) -> Tensor:
        """Return what `read` does, but as part of a pass, so that it is prefetched and needs no message."""
        if self._is_building or State.REFERENCED in shard.states:
            return self.read(shard)
        require_not_exporting()
        if self._references.unannounced_elements > max(self.budget.window, _WORTH_A_CHECK):
            self._check_references(f"reading {shard.name} outside its module's forward", priority=Priority.READING)
        self.use([shard])
        return self._new_reference(shard, announced=False)

    def end_read(self, shard: Shard) -> None:
        """Release a weight after `read_in_pass`, when the operation that read it has returned no view of it."""
        if State.REFERENCED in shard.states and not self._is_building and not shard.may_be_edited:
            self._references.discard(shard)
            self._release_if_unused(shard)

    def fetch(self, shard: Shard) -> Tensor:
        """Return the whole values for reading once, without keeping them. One rank may call this alone."""
        if shard.is_pinned:
            self.gathered.wait([shard])
            return raw_data(shard.param)  # Averaged weights may have been swapped in.
        self.gathered.obtain_unpadded([shard])
        whole = cast(Tensor, shard.whole)
        self._release_if_unused(shard)
        return whole

    def copy(self, shard: Shard) -> nn.Parameter:
        """Return a copy of a parameter, which is sharded too while the model is being built. Collective."""
        clone = nn.Parameter(self.read(shard).clone(), shard.param.requires_grad)
        if self._is_building:
            self.add(clone, shard.name, offloaded=shard.offloaded)
        return clone

    def replace(self, shard: Shard, values: Tensor) -> None:
        """Serve `param.data = values`. Collective, unless the weight is whole already."""
        if (values.shape, values.dtype, values.device) != (shard.stub.shape, shard.stub.dtype, shard.stub.device):
            is_idle = set(shard.states) <= {State.SHARDED, State.REFERENCED, State.PERSISTENT}
            if shard.may_be_cast and is_idle and values.device == shard.stub.device:
                self._cast(shard, values)
                return
            is_fixed = shard.is_laid_out or shard.is_unsharded or values.device != shard.stub.device
            if is_fixed and not self._is_building:
                raise RuntimeError(
                    f"Parameter {shard.name} is sharded, so its shape, dtype and device can't change. Convert the "
                    "model before you pass it to `GANZero`, `fit`, `prepare` or `setup`, or load "
                    "`gan_zero.full_state_dict(module)` into a new one."
                )
            self.take_over(shard, values)
            if not self._is_building:
                self.reset_prefetcher()
            return
        if not shard.is_unsharded:
            self.read(shard)
        _keep_saved(shard, views=True)
        if not shard.is_copy:  # The old tensor is the partition itself, and whoever holds it must see no update.
            shard.partition.tensor.data = shard.partition.tensor.clone()
            if shard.updated_view is not None:
                shard.updated_view.data = shard.owned
        self.gathered.release(shard)
        shard.released.clear()  # In torch too, what was taken from the old data keeps the old values.
        self.gathered.hold(shard, whole := values.contiguous().data)
        shard.mark_edited()
        if shard.is_unsharded:
            set_data(shard.param, whole)
        if values.ndim <= 1 and not shard.param.requires_grad and not self._is_building and not shard.is_pinned:
            # Hand-written spectral norm replaces its vectors between two forwards of one graph. Torch's backward then
            # sees the new ones in both, which takes the parameter itself in the graph.
            self.make_persistent([shard])

    def _cast(self, shard: Shard, values: Tensor) -> None:
        """Shard a parameter anew, in another dtype or shape. One that was kept whole stays so. Collective."""
        was_whole = shard.is_pinned
        self.end_persistence([shard])
        self.take_over(shard, values)
        self.shards[-1].may_be_cast = True
        self.make_persistent(self.shards[-1:] if was_whole else [])
        self.reset_prefetcher()

    def _new_reference(self, shard: Shard, *, announced: bool) -> Tensor:
        if shard.state is State.SHARDED:
            shard.mark_unedited()
        _keep_saved(shard)
        self._references.add(shard, announced=announced)
        return cast(Tensor, shard.whole).detach()

    def _check_references(self, what: str, priority: int | None = None) -> bool:
        """Compare the ranks' edits of the `REFERENCED` weights, and release those that no rank holds. Collective.

        With a `priority` of `try_agree`, returns whether the other ranks took part. Edits wait until they do.
        """
        self.gathered.order.join()
        self._is_check_due = False
        if (found := self._references.check(what, priority)) is None:
            self._drop_unused_references()
            return False
        held, edited = found
        if edited and not self._is_building:
            self.keep_per_rank(self._references.compare(edited))
        self._drop_references(self._references.shards - held)
        return True

    def _drop_unused_references(self) -> None:
        """Release the `REFERENCED` weights that this rank neither holds nor has edited. It sends nothing."""
        for shard in self._references.unused():
            self._references.discard(shard)
            self._release_if_unused(shard)

    def _drop_references(self, shards: Iterable[Shard]) -> None:
        self._write_back(shards := sorted(shards, key=lambda shard: shard.index))  # The ranks compare the order.
        for shard in shards:
            self._references.discard(shard)
            self._release_if_unused(shard)

    def _write_back(self, shards: Iterable[Shard]) -> None:
        shards = sorted(shards, key=lambda shard: shard.index)
        if self._is_building:  # Ranks may have been seeded apart. As under DDP, the model is rank 0's.
            collectives.broadcast(self.group, [cast(Tensor, shard.whole) for shard in shards])
        self.gathered.write_back(shards)

    def _differing(self, shards: Sequence[Shard]) -> list[bool]:
        self.gathered.wait(shards)
        return differing(self.group, [cast(Tensor, shard.whole) for shard in shards], "comparing weights")

    def _keep_only(self, live: set[int]) -> None:
        """Release what is whole only for a later use, but for the weights of these indices."""
        left, self._live = (self._live | {shard.index for shard in self._read_ahead.clear()}) - live, live
        for index in left:
            self._release_if_unused(self.shards[index])

    def _prefetch(self, gathers: Iterable[Mapping[int, int]]) -> None:
        for precisions in gathers:
            self.gathered.request({self.shards[index]: precision for index, precision in precisions.items()})

    def _release_if_unused(self, shard: Shard) -> None:
        if shard.index not in self._live and shard.state is State.SHARDED and shard not in self._read_ahead.unread:
            self.gathered.release(shard)


def _keep_saved(shard: Shard, *, views: bool = False) -> None:
    """Give values to the casts that autograd has saved of a whole weight, before the user may edit it.

    In torch they are copies, which no edit reaches. Saved `views` see edits in place, but no assignment to `data`.
    """
    for saved in shard.saved:
        if saved.values is None and (views or saved.dtype != shard.stub.dtype):
            with outside_autograd():
                saved.values = cast(Tensor, shard.whole).to(saved.dtype)


def holder_of(shard: Shard) -> Coordinator:
    """Return the coordinator of a shard."""
    return cast(Coordinator, shard.owner)
