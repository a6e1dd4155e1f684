"""Stage 3: which weights are whole on this rank right now, and why.

A weight is whole while it is *bound* (in its module's forward, in `gathered`, or for good if persistent), while it is
*lent* (something read it elsewhere, and may still hold the tensor), or because the prefetcher wants it. Releasing
only drops a reference, so a tensor that someone still holds stays valid.
"""

import itertools
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from gan_zero.comm import collectives
from gan_zero.comm.group import Group
from gan_zero.torch_private import foreach_copy_, version_of
from gan_zero.zero.deepspeed.stage3 import Partitioner
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3.exporting import require_not_exporting
from gan_zero.zero.stage3.gather import GatheredWeights, outside_autograd
from gan_zero.zero.stage3.parameter import BoundParameter, ShardedParameter, raw_data, set_data, set_values
from gan_zero.zero.stage3.prefetch import Budget, Prefetcher, default_window
from gan_zero.zero.stage3.shard import SHARD, Shard
from gan_zero.zero.weights.drift import differing, drifted

_MOST_LIVE = 10**9
_LOANS_WORTH_RECALLING = 2**22  # Elements. Fewer take little memory, and no longer to gather than a message takes.


class Coordinator:
    """The sharded parameters of one model. It outlives the engine, as the weights must."""

    def __init__(self, settings: Settings, group: Group, device: torch.device) -> None:
        self.settings, self.group, self.device = settings, group, device
        self.shards: list[Shard] = []
        self.gathered = GatheredWeights(self.shards, group, device)
        self.building = False
        self.names_to_keep_whole: tuple[str, ...] = ()  # From `init_sharded`, which can't tell what they name.
        self._partitioner = Partitioner(group, device)
        self._lent: set[Shard] = set()
        self._busy_loans = 0  # How many the last recall had to leave.
        self._unannounced: set[Shard] = set()  # The loans that a pass has begun since then, without a message.
        self._unannounced_elements = 0
        self._in_use: set[Shard] = set()  # What the latest use and its prefetch asked for.
        self._prefetched: frozenset[int] = frozenset()
        self.forget_traces()
        group.on_desync(self._forget_pass)

    def add(self, param: nn.Parameter, name: str, *, offloaded: bool) -> Shard:
        """Collective: shard a plain parameter, with rank 0's values."""
        self.group.agree(f"sharding a parameter of shape {tuple(param.shape)}")
        return self.add_alike({param: name}, {param} if offloaded else set())[0]

    def add_alike(self, names: Mapping[nn.Parameter, str], offloaded: Container[Tensor]) -> list[Shard]:
        """`add`, for parameters that the ranks have found to be alike. They are all on the device at once."""
        first = len(self.shards)
        with outside_autograd():
            partitions = self._partitioner.partition([raw_data(param) for param in names])
            for (param, name), partition in zip(names.items(), partitions, strict=True):
                stub = torch.full((), torch.nan, dtype=param.dtype, device=self.device).expand(param.shape)
                share, count = partition.length, param.numel()
                start = min(self.group.shards.rank * share, count)
                shard = Shard(self, param, name, len(self.shards), partition, stub, start, min(share, count - start))
                self.shards.append(shard)
                param.grad, param.__dict__[SHARD] = None, shard
                set_values(param, ShardedParameter, stub)
                self.place(shard, offloaded=param in offloaded)
        return self.shards[first:]

    def place(self, shard: Shard, *, offloaded: bool) -> None:
        """Put its partition in host memory or on the device."""
        shard.offloaded = offloaded
        pinned = offloaded and self.settings.pin_memory and self.device.type == "cuda"
        with outside_autograd():
            shard.partition.move(torch.device("cpu") if offloaded else self.device, pinned=pinned)

    def remove(self, shard: Shard, values: Tensor) -> None:
        """Make a parameter plain again."""
        self._lent.discard(shard)
        self.gathered.release(shard)
        shard.param.__class__ = nn.Parameter
        del shard.param.__dict__[SHARD]
        shard.partition.tensor.data = shard.stub.new_empty(0)
        shard.param.data, shard.stepped = values, None
        shard.param = nn.Parameter()  # The shard keeps its place in the list, but must not keep these values alive.

    def take_over(self, shard: Shard, values: Tensor) -> None:
        """Collective: shard a parameter anew with these values, whichever coordinator has held it."""
        param = shard.param
        holder_of(shard).remove(shard, values)
        self.add(param, shard.name, offloaded=shard.offloaded)

    def configure(self, settings: Settings, device: torch.device, shards: Sequence[Shard]) -> None:
        """Collective: release these, for a new engine."""
        kept = [] if self.building else [shard for shard in shards if shard.kept_whole and not shard.private]
        wholes = [cast(Tensor, shard.whole) for shard in kept]
        for shard in itertools.compress(kept, differing(self.group, wholes, "comparing weights")):
            self.make_private(shard)
        self.end_persistence(shards)
        self.end_pass()
        self._return_loans(self._lent)
        if device != self.device:
            raise ValueError(f"These weights are sharded on {self.device}, so they can't be trained on {device}.")
        self.settings = settings

    def forget_traces(self, held: int = 0) -> None:
        """`held` elements of the budget are spent on frozen networks."""
        settings = self.settings
        sizes = [shard.stub.numel() if SHARD in vars(shard.param) else 0 for shard in self.shards]
        window, reuse, live = settings.prefetch_elements, settings.reuse_elements or 0, settings.live_elements
        if window is None:
            window = default_window(sum(sizes), self.group.shards.size)
        if live is None:  # Two compiled networks are not to be whole at once, merely to gather one of them ahead.
            live = _MOST_LIVE if reuse else min(max(sum(sizes) // 2, 4 * window) + held, _MOST_LIVE)
        self.budget = Budget(window, reuse, live - held)
        self.prefetcher = Prefetcher(sizes, self.budget)

    # Use by a forward or a backward.

    def use(self, shards: Sequence[Shard]) -> None:
        """Make these whole, and move the prefetch window on."""
        if pinned := [shard for shard in shards if shard.pins]:
            self.gathered.wait(pinned)
        if not (shards := [shard for shard in shards if not shard.pins]):
            return
        require_not_exporting()
        self.gathered.order.join()
        for shard in shards:
            shard.uses += 1
        # The prefetcher knows only the weights of a finished model.
        wanted = frozenset() if self.building else self.prefetcher.request(tuple([shard.index for shard in shards]))
        if wanted and wanted is self._prefetched:
            self.gathered.obtain(shards)
            return
        self._prefetched, ahead = wanted, [self.shards[index] for index in sorted(wanted)]
        self._move_on({*shards, *ahead})
        self.gathered.obtain(shards)
        self.gathered.request(ahead)

    def find(self, tensor: Tensor) -> Shard | None:
        return self.gathered.find(tensor)

    def bind(self, shards: Sequence[Shard]) -> None:
        """Put whole values into the parameters themselves. They must be held already."""
        for shard in shards:
            if not shard.binds:
                assert shard.whole is not None
                set_values(shard.param, BoundParameter, shard.whole)
                shard.version_at_bind = version_of(shard.param)
            shard.binds += 1

    def unbind(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            shard.binds -= 1
            if not shard.binds:
                shard.edited |= version_of(shard.param) != shard.version_at_bind
                if shard.edited and shard not in self._lent:  # It stays until the ranks have compared their edits.
                    self._begin_loan(shard)
                    self._unannounced.add(shard)
                set_values(shard.param, ShardedParameter, shard.stub)
                self._release_if_unused(shard)

    def end_pass(self) -> None:
        """Collective: release all that is not in use."""
        self.gathered.order.join()
        self.prefetcher.end_pass()
        self._prefetched = frozenset()
        if self._lent:
            self._recall("releasing weights that were read outside their module's forward")
        self._move_on(set())

    def _forget_pass(self) -> None:
        """The ranks have parted. Drop whatever this one holds or has counted that the others may not."""
        self.prefetcher.forget()
        self._prefetched = frozenset()
        if not self.building:
            self._return_loans(self._unannounced & self._lent)
        self._move_on(set())
        for shard in self.shards:
            shard.uses = 0

    # Use by anything else.

    def pin(self, shards: Sequence[Shard]) -> None:
        """Collective: keep these whole, and their parameters usable on any one rank, until `unpin`."""
        for shard in shards:
            if shard.whole is None and shard.arriving is None and self.group.shards.size == 1 and not shard.offloaded:
                self.gathered.hold(shard, shard.owned.view(shard.stub.shape).data)
        self.gathered.obtain(shards)
        self.bind(shards)
        for shard in shards:
            shard.pins += 1

    def unpin(self, shards: Sequence[Shard]) -> None:
        self._write_back([shard for shard in shards if shard.binds == 1])
        for shard in shards:
            shard.pins -= 1
            if shard.binds == 1:
                shard.edited, shard.version_at_bind = False, version_of(shard.param)
        self.unbind(shards)

    def make_persistent(self, shards: Sequence[Shard]) -> None:
        """Collective: keep these whole for as long as this engine runs."""
        self.pin(added := [shard for shard in shards if not shard.kept_whole])
        for shard in added:
            shard.kept_whole = True

    def end_persistence(self, shards: Sequence[Shard]) -> None:
        self.unpin(ending := [shard for shard in shards if shard.kept_whole])
        for shard in ending:
            shard.kept_whole = False

    def make_private(self, shard: Shard) -> None:
        """Collective: keep it whole for good, and never again fill it from the partitions."""
        if not shard.private:
            shard.private = True
            self._lent.discard(shard)
            self.pin([shard])

    def read(self, shard: Shard) -> Tensor:
        return self.lend(shard)

    def lend(self, shard: Shard) -> Tensor:
        """Collective, unless it is lent already: a new tensor on the whole values. Edits through it are kept."""
        require_not_exporting()
        if shard not in self._lent:
            what = f"reading {shard.name} outside its module's forward"
            # A state dict holds on to every loan, so looking through them all each time would be quadratic.
            if len(self._lent) >= self._busy_loans + self._busy_loans // 8:
                self._recall(what)
            else:
                self.group.agree(what)
            self.gathered.obtain([shard])
            self._begin_loan(shard)
            shard.uses += 1
        self.gathered.wait([shard])
        assert shard.whole is not None
        return shard.whole.detach()

    def lend_to_forward(self, shard: Shard) -> Tensor:
        """`lend` for the forward of another module: a use like any other, so it is prefetched and needs no message.

        Earlier loans are recalled only once they are worth one.
        """
        if self.building or shard in self._lent:
            return self.lend(shard)
        require_not_exporting()
        if self._unannounced_elements > max(self.budget.window, _LOANS_WORTH_RECALLING):
            self._recall(f"reading {shard.name} outside its module's forward")
        self.use([shard])
        self._begin_loan(shard)
        self._unannounced.add(shard)
        self._unannounced_elements += shard.stub.numel()
        assert shard.whole is not None
        return shard.whole.detach()

    def cancel_loan(self, shard: Shard) -> None:
        """After `lend_to_forward`: the operation is over, and has handed out no view of the values."""
        if shard in self._lent and not self.building and not shard.may_be_edited:
            self._lent.remove(shard)
            self._unannounced.discard(shard)
            self._unannounced_elements -= shard.stub.numel()
            self._release_if_unused(shard)

    def is_lent(self, shard: Shard) -> bool:
        return shard in self._lent

    def fetch(self, shard: Shard) -> Tensor:
        """Collective: the whole values, for reading once. The coordinator does not keep them."""
        if shard.pins:
            self.gathered.wait([shard])
            return raw_data(shard.param)  # Averaged weights may have been swapped in.
        self.gathered.obtain([shard])
        whole = shard.whole
        assert whole is not None
        self._release_if_unused(shard)
        return whole

    def copy(self, param: nn.Parameter) -> nn.Parameter:
        clone = nn.Parameter(self.lend(param.__dict__[SHARD]).clone(), param.requires_grad)
        if self.building:
            self.add(clone, param.__dict__[SHARD].name, offloaded=param.__dict__[SHARD].offloaded)
        return clone

    def replace(self, shard: Shard, values: Tensor) -> None:
        """Serve `param.data = values`."""
        if (values.shape, values.dtype, values.device) != (shard.stub.shape, shard.stub.dtype, shard.stub.device):
            if not self.building and (shard.is_taken or shard.binds or values.device != shard.stub.device):
                raise RuntimeError(
                    f"Parameter {shard.name} is sharded, so its shape, dtype and device can't change. Convert the "
                    "model before you pass it to `GANZero`, `fit`, `prepare` or `setup`, or load "
                    "`gan_zero.full_state_dict(module)` into a new one."
                )
            self.take_over(shard, values)
            if not self.building:
                self.forget_traces()
            return
        if not shard.binds:
            self.lend(shard)
        if not shard.is_copy:  # The old tensor is the partition itself, and whoever holds it must see no update.
            shard.partition.tensor.data = shard.partition.tensor.clone()
            if shard.stepped is not None:
                shard.stepped.data = shard.owned
        self.gathered.release(shard)
        self.gathered.hold(shard, values.contiguous().data)
        shard.edited = True
        if shard.binds:
            assert shard.whole is not None
            set_data(shard.param, shard.whole)
        if values.ndim <= 1 and not shard.param.requires_grad and not self.building and not shard.pins:
            # Hand-written spectral norm replaces its vectors between two forwards of one graph. Torch's backward then
            # sees the new ones in both, which takes the parameter itself in the graph.
            self.make_persistent([shard])

    # Keeping the partitions and the whole values alike.

    def write_back(self, shards: Iterable[Shard]) -> None:
        """Copy this rank's elements of whatever may have been edited into its partitions."""
        self._write_back([shard for shard in shards if shard.binds or shard in self._lent])

    def refresh(self, shards: Iterable[Shard]) -> None:
        """Collective, after `end_pass`: the partitions have changed, so bring what is still whole up to date."""
        self.gathered.order.join()
        stale = []
        for shard in shards:
            shard.updates += 1
            if shard.whole is not None and not shard.private:
                torch.autograd.graph.increment_version([shard.whole, shard.param])
                if shard.pins:
                    shard.edited, shard.version_at_bind = False, version_of(shard.param)
                if shard.is_copy:
                    stale.append(shard)
        self.gathered.refill(stale)

    def finish_copies(self) -> None:
        """Wait until the device neither reads nor writes offloaded partitions. No gather may be on its way."""
        if (stream := self.gathered.order.join()) is not None:
            stream.synchronize()

    def _write_back(self, shards: Sequence[Shard]) -> None:
        self.gathered.order.join()
        if not (shards := [shard for shard in shards if shard.size and shard.is_copy]):
            return
        self.gathered.wait(shards)
        with outside_autograd():
            values = [cast(Tensor, each.whole).view(-1)[each.start : each.start + each.size] for each in shards]
            foreach_copy_([shard.owned for shard in shards], values, non_blocking=True)
        if any(shard.offloaded for shard in shards):
            self.finish_copies()

    def _recall(self, what: str) -> None:
        """Take back the lent weights that no rank refers to any more."""
        self.gathered.order.join()
        flags = [2 * shard.index for shard in self._lent if shard.binds or shard.is_referenced]
        flags += [2 * shard.index + 1 for shard in self._lent if shard.may_be_edited and not shard.pins]
        flags = _bits_in(self.group.agree(what, sum(1 << flag for flag in flags)))
        if not self.building and (edited := [self.shards[flag // 2] for flag in flags if flag % 2]):
            self._compare(edited)
        self._return_loans(self._lent.difference(self.shards[flag // 2] for flag in flags if not flag % 2))

    def _begin_loan(self, shard: Shard) -> None:
        assert shard.whole is not None
        shard.version_at_loan = version_of(shard.whole)
        self._lent.add(shard)

    def _compare(self, shards: Sequence[Shard]) -> None:
        """A codebook that follows each rank's own batches, say, can't be shared."""
        missing = self.group.agree("comparing edited weights", any(shard.whole is None for shard in shards))
        if missing:  # Some rank has not even read it.
            raise drifted(shards[0].name)
        self.gathered.wait(shards)
        wholes = [shard.whole for shard in shards if shard.whole is not None]
        for shard, differs in zip(shards, differing(self.group, wholes, "comparing edited weights"), strict=True):
            self._begin_loan(shard)
            shard.edited = False
            if differs:
                self.make_private(shard)

    def _return_loans(self, loans: Iterable[Shard]) -> None:
        shards = sorted(loans, key=lambda shard: shard.index)
        if self.building:  # Ranks may have been seeded apart. As under DDP, the model is rank 0's.
            collectives.broadcast(self.group, [cast(Tensor, shard.whole) for shard in shards])
        self._write_back(shards)
        for shard in shards:
            shard.edited = False
            self._lent.remove(shard)
            self._release_if_unused(shard)
        self._busy_loans, self._unannounced, self._unannounced_elements = len(self._lent), set(), 0

    def _move_on(self, in_use: set[Shard]) -> None:
        left, self._in_use = self._in_use - in_use, in_use
        for shard in left:
            self._release_if_unused(shard)

    def _release_if_unused(self, shard: Shard) -> None:
        if not shard.binds and shard.index not in self._prefetched and shard not in self._lent:
            self.gathered.release(shard)


def _bits_in(mask: int) -> list[int]:
    return [match.start() for match in re.finditer("1", f"{mask:b}"[::-1])]


def holder_of(shard: Shard) -> Coordinator:
    return cast(Coordinator, shard.owner)
