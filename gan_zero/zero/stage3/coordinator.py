"""Stage 3: which weights are whole on this rank right now, and why.

A weight is whole while it is *bound* (in its module's forward, in `gathered`, or for good if persistent), while it is
*lent* (something read it elsewhere, and may still hold the tensor), or because the prefetcher wants it. Releasing
only drops a reference, so a tensor that someone still holds stays valid.
"""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from gan_zero.comm import collectives
from gan_zero.comm.group import Group
from gan_zero.torch_private import version_of
from gan_zero.zero.deepspeed.stage3 import Partitioner
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3.exporting import require_not_exporting
from gan_zero.zero.stage3.gather import GatheredWeights, outside_autograd
from gan_zero.zero.stage3.parameter import SHARD, BoundParameter, ShardedParameter, raw_data, set_data
from gan_zero.zero.stage3.prefetch import Budget, Prefetcher
from gan_zero.zero.stage3.shard import Shard
from gan_zero.zero.weights.drift import differing, drifted

_WINDOWS_PER_MODEL = 16
_LARGEST_WINDOW = 5 * 10**7


class Coordinator:
    """The sharded parameters of one model. It outlives the engine, as the weights must."""

    def __init__(self, settings: Settings, group: Group, device: torch.device) -> None:
        self.settings, self.group, self.device = settings, group, device
        self.shards: list[Shard] = []
        self.gathered = GatheredWeights(self.shards, group, device)
        self.building = False
        self._partitioner = Partitioner(settings, group.shards, device)
        self.persistent: list[Shard] = []
        self._lent: set[Shard] = set()
        self._prefetched: frozenset[int] = frozenset()
        self.forget_traces()

    def add(self, param: nn.Parameter, name: str) -> Shard:
        """Collective: shard a plain parameter, with rank 0's values."""
        shape = param.shape
        self.group.agree(f"sharding a parameter of shape {tuple(shape)}")
        with outside_autograd():
            param.grad = None
            partition = self._partitioner.partition(raw_data(param))
            stub = torch.full((), torch.nan, dtype=param.dtype, device=self.device).expand(shape)
        share = len(partition.tensor)
        start = min(self.group.shards.rank * share, shape.numel())
        shard = Shard(self, param, name, len(self.shards), partition, stub, start, min(share, shape.numel() - start))
        self.shards.append(shard)
        param.__dict__[SHARD] = shard
        self._unbind(shard)
        return shard

    def remove(self, shard: Shard, values: Tensor) -> None:
        """Make a parameter plain again."""
        self._lent.discard(shard)
        self.gathered.release(shard)
        shard.param.__class__ = nn.Parameter
        del shard.param.__dict__[SHARD]
        shard.partition.tensor.data = shard.stub.new_empty(0)
        shard.param.data, shard.stepped = values, None
        shard.param = nn.Parameter()  # The shard keeps its place in the list, but must not keep these values alive.

    def configure(self, settings: Settings, device: torch.device, shards: Sequence[Shard]) -> None:
        """Collective: release these, and put their partitions where a new engine expects them."""
        self.end_persistence(shards)
        self.end_pass()
        for shard in sorted(self._lent, key=lambda shard: shard.index):
            self._return_loan(shard)
        if device != self.device:
            raise ValueError(f"These weights are sharded on {self.device}, so they can't be trained on {device}.")
        self.settings, self._partitioner = settings, Partitioner(settings, self.group.shards, device)
        for shard in shards:
            shard.partition.move(torch.device("cpu") if settings.offload_parameters else device)

    def forget_traces(self) -> None:
        sizes = [shard.stub.numel() if SHARD in vars(shard.param) else 0 for shard in self.shards]
        window = self.settings.prefetch_elements
        if window is None:
            window = min(sum(sizes) // _WINDOWS_PER_MODEL, _LARGEST_WINDOW)
        self.prefetcher = Prefetcher(sizes, Budget(window, self.settings.reuse_elements, self.settings.live_elements))

    # Use by a forward or a backward.

    def use(self, shards: Sequence[Shard]) -> None:
        """Make these whole, and move the prefetch window on."""
        if not (shards := [shard for shard in shards if not shard.pins]):
            return
        require_not_exporting()
        wanted = self.prefetcher.request(tuple(shard.index for shard in shards))
        moved, self._prefetched = wanted is not self._prefetched or not wanted, wanted
        if moved:
            self._release_unused(keep=shards)
        self.gathered.request(shards)
        if moved:
            self.gathered.request(self.shards[index] for index in sorted(wanted))
        self.gathered.wait(shards)

    def bind(self, shards: Sequence[Shard]) -> None:
        """Put whole values into the parameters themselves. They must be held already."""
        for shard in shards:
            if not shard.binds:
                assert shard.whole is not None
                shard.param.__class__ = BoundParameter
                set_data(shard.param, shard.whole)
                shard.version_at_bind = version_of(shard.param)
            shard.binds += 1

    def unbind(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            shard.binds -= 1
            if not shard.binds:
                shard.edited |= version_of(shard.param) != shard.version_at_bind
                if shard.edited and shard not in self._lent:  # It stays until the ranks have compared their edits.
                    self._begin_loan(shard)
                self._unbind(shard)
                if not self._is_needed(shard):
                    self.gathered.release(shard)

    def end_pass(self) -> None:
        """Collective: release all that is not in use."""
        self.prefetcher.end_pass()
        self._prefetched = frozenset()
        if self._lent:
            self._recall("releasing weights that were read outside their module's forward")
        self._release_unused()

    # Use by anything else.

    def pin(self, shards: Sequence[Shard]) -> None:
        """Collective: keep these whole, and their parameters usable on any one rank, until `unpin`."""
        for shard in shards:
            if shard.whole is None and shard.arriving is None and self.is_local:
                self.gathered.hold(shard, shard.partition.tensor.view(shard.stub.shape).data)
        self.gathered.obtain(shards)
        self.bind(shards)
        for shard in shards:
            shard.pins += 1

    def unpin(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            shard.pins -= 1
            if shard.binds == 1:
                self._write_back(shard)
                shard.edited, shard.version_at_bind = False, version_of(shard.param)
        self.unbind(shards)

    def make_persistent(self, shards: Sequence[Shard]) -> None:
        """Collective: keep these whole for as long as this engine runs."""
        known = set(self.persistent)
        self.pin(added := [shard for shard in shards if shard not in known])
        self.persistent += added

    def end_persistence(self, shards: Sequence[Shard]) -> None:
        ending = set(shards)
        self.unpin([shard for shard in self.persistent if shard in ending])
        self.persistent = [shard for shard in self.persistent if shard not in ending]

    def make_private(self, shard: Shard) -> None:
        """Collective: keep it whole for good, and never again fill it from the partitions."""
        if not shard.private:
            shard.private = True
            self._lent.discard(shard)
            self.pin([shard])

    def lend(self, shard: Shard) -> Tensor:
        """Collective, unless it is lent already: a new tensor on the whole values. Edits through it are kept."""
        require_not_exporting()
        if shard not in self._lent:
            self._recall(f"reading {shard.name} outside its module's forward")
            self.gathered.obtain([shard])
            self._begin_loan(shard)
        assert shard.whole is not None
        return shard.whole.detach()

    def is_lent(self, shard: Shard) -> bool:
        return shard in self._lent

    def fetch(self, shard: Shard) -> Tensor:
        """Collective: the whole values, for reading once. The coordinator does not keep them."""
        if shard.pins:
            return raw_data(shard.param)  # Averaged weights may have been swapped in.
        self.gathered.obtain([shard])
        whole = shard.whole
        assert whole is not None
        self._release_unused()
        return whole

    def copy(self, param: nn.Parameter) -> nn.Parameter:
        clone = nn.Parameter(self.lend(param.__dict__[SHARD]).clone(), param.requires_grad)
        if self.building:
            self.add(clone, param.__dict__[SHARD].name)
        return clone

    def replace(self, shard: Shard, values: Tensor) -> None:
        """Serve `param.data = values`."""
        if (values.shape, values.dtype, values.device) != (shard.stub.shape, shard.stub.dtype, shard.stub.device):
            if not self.building:
                raise RuntimeError(
                    f"Parameter {shard.name} is sharded, so its shape, dtype and device can't change. Convert the "
                    "model before training starts, or load `gan_zero.full_state_dict(module)` into a new one."
                )
            param = shard.param
            self.remove(shard, values)
            self.add(param, shard.name)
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
        for shard in shards:
            if shard.binds or shard in self._lent:
                self._write_back(shard)

    def refresh(self, shards: Iterable[Shard]) -> None:
        """Collective, after `end_pass`: the partitions have changed, so bring what is still whole up to date."""
        stale = []
        for shard in shards:
            shard.updates += 1
            if shard.whole is not None and not shard.private:
                torch.autograd.graph.increment_version([shard.whole, shard.param])
                if shard.is_copy:
                    stale.append(shard)
        self.gathered.refill(stale)

    @property
    def is_local(self) -> bool:
        """Whether a partition is the whole weight, on the device."""
        return self.group.size == 1 and not self.settings.offload_parameters

    def _write_back(self, shard: Shard) -> None:
        assert shard.whole is not None
        if shard.is_copy:
            with outside_autograd():
                shard.owned.copy_(shard.whole.view(-1)[shard.start : shard.start + shard.size])

    def _recall(self, what: str) -> None:
        """Take back the lent weights that no rank refers to any more."""
        busy = sum(1 << shard.index for shard in self._lent if shard.binds or shard.is_referenced)
        edited = sum(1 << shard.index for shard in self._lent if shard.may_be_edited and not shard.pins)
        width = len(self.shards)
        busy = self.group.agree(what, busy | edited << width)
        if busy >> width and not self.building:
            self._compare([shard for shard in self.shards if busy >> (width + shard.index) & 1])
        for shard in sorted(self._lent, key=lambda shard: shard.index):
            if not busy >> shard.index & 1:
                self._return_loan(shard)

    def _begin_loan(self, shard: Shard) -> None:
        assert shard.whole is not None
        shard.version_at_loan = version_of(shard.whole)
        self._lent.add(shard)

    def _compare(self, shards: Sequence[Shard]) -> None:
        """A codebook that follows each rank's own batches, say, can't be shared."""
        missing = self.group.agree("comparing edited weights", any(shard.whole is None for shard in shards))
        if missing:  # Some rank has not even read it.
            raise drifted(shards[0].name)
        wholes = [shard.whole for shard in shards if shard.whole is not None]
        for shard, differs in zip(shards, differing(self.group, wholes, "comparing edited weights"), strict=True):
            self._begin_loan(shard)
            shard.edited = False
            if differs:
                self.make_private(shard)

    def _return_loan(self, shard: Shard) -> None:
        if self.building:
            # Ranks may have been seeded apart. As under DDP, the model is rank 0's.
            assert shard.whole is not None
            collectives.broadcast(self.group, [shard.whole])
        self._write_back(shard)
        shard.edited = False
        self._lent.remove(shard)
        if not self._is_needed(shard):
            self.gathered.release(shard)

    def _release_unused(self, keep: Sequence[Shard] = ()) -> None:
        for shard in [shard for shard in self.gathered.held if not self._is_needed(shard) and shard not in keep]:
            self.gathered.release(shard)

    def _is_needed(self, shard: Shard) -> bool:
        return shard.binds > 0 or shard.index in self._prefetched or shard in self._lent

    def _unbind(self, shard: Shard) -> None:
        set_data(shard.param, shard.stub)
        shard.param.__class__ = ShardedParameter


def holder_of(shard: Shard) -> Coordinator:
    return cast(Coordinator, shard.owner)
