"""Stage 3: autograd is handed a reference in place of each weight that it saves, and backward gathers it again.

That serves ordinary backward, `autograd.grad`, `retain_graph`, checkpointing and compiled graphs. It serves double
backward too: the graph that the first backward builds holds the tensors that it unpacked, while it needs them.

What autograd saves can differ between ranks: `reshape` gives a view of a weight for one batch and a copy for another,
and a loop saves its weight once for each element of a sequence. It can also differ between a forward and its
recomputation. Two rules keep that from mattering:

- A backward that reaches a forward gathers that forward's weights once, together, whatever this rank has saved of them.
  It leaves out only those that the ranks have agreed on; see `unsaved`.
- Enclosing hooks, such as checkpointing's, are shown every saved tensor, as in plain torch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.recomputation.derivatives import is_sharded
from gan_zero.torch_private import base_of, version_of
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.stage3.prefetch import EXACT
from gan_zero.zero.stage3.shard import SHARD, SavedReference, Shard, ShardAccess, State
from gan_zero.zero.stage3.unsaved import Usage
from gan_zero.zero.streams import current_stream, record_use

Restore = Callable[[], Tensor]
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"


class SavingByReference:
    """A context for one forward, in which autograd saves references to `shards` in place of their values.

    Args:
        user: The name of the module's class, or of the operation.
        saves_alike: Whether the forward saves the same weights for any batch. If not, enclosing hooks get the weights:
            checkpointing recomputes when it is first asked for a tensor, which must be at one point on all ranks.
        cast: The weight of one of torch's own layers, whose copy by autocast is saved by reference too.
        precision: That of autocast's copies, if backward needs no more of the weights than those.
    """

    def __init__(
        self,
        owner: ShardAccess,
        shards: Sequence[Shard] = (),
        user: str = "",
        *,
        saves_alike: bool = False,
        cast: Shard | None = None,
        precision: int = EXACT,
    ) -> None:
        self._owner, self._cast = owner, cast
        self._is_open = False
        outer = torch_private.top_saved_tensors_hooks()
        parent: SavingByReference | None = outer[0].args[0] if outer and outer[1] is _unpack else None
        self.outer: tuple[Any, Any] | None = parent.outer if parent else outer  # Never our own hooks.
        self._takes_references = saves_alike or self.outer is None
        self.weights: _BackwardWeights = _BackwardWeights(
            owner, shards if self._takes_references else (), user, precision, parent.weights if parent else None
        )

    def __enter__(self) -> None:
        self._is_open = torch_private.allows_saved_tensors_hooks()
        if self._is_open:
            pack = functools.partial(SavingByReference._pack, self)
            torch_private.mark_as_internal(pack, self.outer)
            torch_private.push_saved_tensors_hooks(pack, _unpack)

    def __exit__(self, *error: object) -> None:
        if self._is_open:
            torch_private.pop_saved_tensors_hooks()

    def watch(self, output: Any) -> None:
        """Gather as soon as a backward reaches the forward's output, even if this rank has saved nothing."""
        if self.weights.shards:
            for leaf in [output] if type(output) is Tensor else torch_private.tree_leaves(output):
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                    leaf.grad_fn.register_prehook(self.weights.on_reaching)

    @uncompiled
    def _pack(self, tensor: Tensor) -> tuple["_BackwardWeights", Restore]:
        """Return the weights to gather first, and what then restores the tensor."""
        shard = self._weight_behind(tensor)
        restore = self._by_reference(shard, tensor) if shard else None
        if shard and shard.is_unsharded and tensor is shard.param:
            tensor = tensor.detach()  # The parameter is about to lose these values.
        if self.outer is not None:
            # Checkpointing matches its two runs by counting these calls. It keeps no tensor whose result was dropped.
            packed, unpack = self.outer[0](tensor), self.outer[1]
            restore = restore or (lambda: unpack(packed))
        restore = restore or _by_value(tensor)
        return self.weights, _unless_updated(shard, restore) if shard else restore

    def _weight_behind(self, tensor: Tensor) -> Shard | None:
        """Return the shard of which a tensor is the parameter, a view or a cast."""
        if type(tensor) is not Tensor:
            shard = tensor.__dict__.get(SHARD)
            # An average may have been swapped in for the whole values.
            return None if shard and shard.is_unsharded and tensor.data_ptr() != shard.whole.data_ptr() else shard
        if not torch_private.has_storage(tensor):
            return None
        if (shard := self._owner.find(tensor)) is not None:
            return shard if tensor.dtype == shard.stub.dtype else None
        cast = self._cast
        return cast if cast and not cast.is_pinned and _is_cast_of(tensor, cast.param) else None

    def _by_reference(self, shard: Shard, tensor: Tensor) -> Restore | None:
        """Return what rebuilds a weight, or this view or cast of it, or `None` if its values must be kept."""
        weights = self.weights
        if not self._takes_references or shard.state is State.PER_RANK:
            return None
        if weights.precision != EXACT and tensor.dtype == shard.stub.dtype:  # The layer's input is a view of a weight.
            return None
        # A persistent weight needs no gather. A custom `autograd.Function` saves a resharded parameter on all ranks.
        is_alone = shard.state is State.PERSISTENT or (tensor is shard.param and not shard.is_unsharded)
        if not weights.add_reference(shard) and not is_alone:
            return None
        if tensor is shard.param:
            return lambda: weights.take(shard).detach()
        dtype, shape, stride, offset = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        base, saved = base_of(tensor), SavedReference(dtype)
        cast_stride = None if dtype == shard.stub.dtype else base.stride()
        # Checkpointing would recompute with the edited weight. A tensor that is no view stands for the parameter.
        if self.outer is None and (cast_stride is not None or base is not tensor):
            shard.saved.add(saved)
            if cast_stride is not None and State.REFERENCED in shard.states:
                saved.values = base.detach()  # An edit could come unseen.

        def restore() -> Tensor:
            whole = weights.take(shard)  # Even if it is not needed, as the other ranks may need theirs.
            if saved.values is not None:
                record_use([whole := saved.values], whole.device)
            if cast_stride is not None and (whole.dtype, whole.stride()) != (dtype, cast_stride):
                whole = whole.new_empty_strided(whole.shape, cast_stride, dtype=dtype).copy_(whole)
            return whole.as_strided(shape, stride, whole.storage_offset() + offset)

        return restore


class _BackwardWeights:
    """The weights that a backward gathers for one forward. `parent` has those of the forward that called this one."""

    def __init__(
        self, owner: ShardAccess, shards: Sequence[Shard], user: str, precision: int, parent: "_BackwardWeights | None"
    ) -> None:
        self._owner, self.precision, self._parent = owner, precision, parent
        is_autocast = torch.is_autocast_enabled(owner.device.type)
        self.shards: dict[Shard, Usage | None] = {}  # Each with its usage, if the ranks have yet to compare that.
        for shard in shards:
            usage = Usage(shard.index, user, shard.param.requires_grad, is_autocast)
            if (is_saved := owner.unsaved.agreed.get(usage)) is not False and shard.state < State.PERSISTENT:
                # Views are recognised only in gathered values, and not in those that the user has supplied.
                is_new = is_saved is None and (shard.whole is None or owner.find(shard.whole) is shard)
                self.shards[shard] = usage if is_new else None
        self._references = dict.fromkeys(self.shards, 0)
        self._backward = -1  # The latest one that has gathered them.
        self._held: dict[Shard, tuple[Tensor, int]] = {}  # The values, and how many references have yet to take them.
        self._stream: torch.Stream | None = None

    def add_reference(self, shard: Shard) -> bool:
        """Count a reference to a weight, and return whether this forward or an enclosing one gathers it."""
        if shard in self.shards:
            self._references[shard] += 1
            return True
        return self._parent is not None and self._parent.add_reference(shard)

    @uncompiled
    def on_reaching(self, gradients: Any) -> None:
        """Do `gather_once`, as a hook of autograd."""
        self.gather_once()

    def gather_once(self) -> None:
        """Gather the weights, once in each backward, and after those of the enclosing forwards. Collective."""
        if (backward := torch_private.current_backward()) in (-1, self._backward):
            return
        self._backward = backward
        if self._parent is not None:
            self._parent.gather_once()
        if not (shards := [shard for shard in self.shards if not shard.is_pinned]):
            return
        self._owner.use(shards, self.precision)
        for shard in shards:
            if (usage := self.shards[shard]) is not None:
                self._owner.unsaved.note(usage, is_saved=self._references[shard] > 0)
        # The coordinator may release them for a submodule's sake. Asking again would depend on what this rank saved.
        self._held = {shard: (shard.gathered, count) for shard in shards if (count := self._references[shard])}
        if self._held:
            self._stream = current_stream(self._owner.device)
            torch_private.at_end_of_backward(self._held.clear)

    def take(self, shard: Shard) -> Tensor:
        """Return a weight's whole values, for one of its references. Collective, unless they are held or pinned."""
        if shard not in self.shards and self._parent is not None:
            return self._parent.take(shard)
        if shard not in self._held or self._backward != torch_private.current_backward():
            self._owner.use([shard], self.precision)
            return shard.gathered
        whole, count = self._held.pop(shard)
        if count > 1:
            self._held[shard] = whole, count - 1
        if (stream := current_stream(self._owner.device)) != self._stream:
            assert stream is not None and self._stream is not None
            stream.wait_stream(self._stream)
            whole.record_stream(stream)
        return whole


@uncompiled
def _unpack(packed: tuple[_BackwardWeights, Restore]) -> Tensor:
    weights, restore = packed
    weights.gather_once()
    return restore()


def _is_cast_of(tensor: Tensor, weight: Tensor) -> bool:
    """Whether a tensor that one of torch's own layers has saved comes from its weight, and not from its input.

    If the weight is frozen, the input must require a gradient.
    """
    if is_sharded(weight) or tensor.dtype == weight.dtype:  # Only the layer's own operator unshards it.
        return False
    if (node := base_of(tensor).grad_fn) is None:
        return not (weight.requires_grad or tensor.requires_grad)
    return node.name() == "ToCopyBackward0" and getattr(node.next_functions[0][0], "variable", None) is weight


def _unless_updated(shard: Shard, restore: Restore) -> Restore:
    """Return what restores a weight, and raises as autograd would if a step has changed it since."""
    updates = shard.updates

    def checked() -> Tensor:
        if shard.updates != updates:
            raise RuntimeError(f"{_MODIFIED}: {shard.name} was updated after this forward. Run backward before step.")
        return restore()

    return checked


def _by_value(tensor: Tensor) -> Restore:
    """Return what restores any other tensor. It checks the version, which autograd skips when there are hooks."""
    version = version_of(saved := tensor.detach())

    def restore() -> Tensor:
        if version_of(saved) != version:
            raise RuntimeError(f"{_MODIFIED}: a tensor of shape {tuple(saved.shape)}, saved at version {version}.")
        return saved

    return restore
