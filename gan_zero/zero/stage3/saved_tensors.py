"""Stage 3: autograd is handed a reference in place of each weight that it saves, and backward gathers it again.

That one rule serves ordinary backward, `autograd.grad`, `retain_graph`, checkpointing and compiled graphs. It serves
double backward too: the graph that the first backward builds holds the tensors that it unpacked, while it needs them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gan_zero import torch_private
from gan_zero.torch_private import version_of
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.stage3.shard import SHARD, Shard, ShardAccess, State

Restore = Callable[[], Tensor]
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"


class SavingByReference:
    """A context in which autograd saves references to weights in place of their values.

    `cast` is a weight whose copy in another dtype can be told by its size.
    """

    def __init__(self, owner: ShardAccess, cast: Shard | None = None) -> None:
        self._owner, self._cast = owner, cast
        self._outer: tuple[Any, Any] | None = None
        self._is_open = False

    def __enter__(self) -> None:
        self._is_open = torch_private.allows_saved_tensors_hooks()
        if self._is_open:
            self._outer = torch_private.top_saved_tensors_hooks()
            torch_private.push_saved_tensors_hooks(self._pack, _unpack)

    def __exit__(self, *error: object) -> None:
        if self._is_open:
            torch_private.pop_saved_tensors_hooks()

    def note_saved(self, shard: Shard) -> None:
        """Note that the forward has saved this weight."""

    def gather(self, shard: Shard) -> None:
        """Gather a weight that a backward needs. Collective."""
        self._owner.use([shard])

    def leaves_to_outer_hooks(self, shard: Shard) -> bool:
        """Whether enclosing hooks, such as checkpointing's, are to save this weight.

        Compiled code runs without the modules' hooks, and checkpointing may then repeat a part of it with them. It must
        be handed the same tensors both times.
        """
        return shard.is_compiled

    @uncompiled
    def _pack(self, tensor: Tensor) -> Restore:
        """Return what restores a tensor. Only the innermost hooks apply, so all but weights go on to the outer ones."""
        shard, outer = self._weight_behind(tensor), self._outer
        if shard and shard.state is not State.PER_RANK and (outer is None or not self.leaves_to_outer_hooks(shard)):
            return self._by_reference(shard, None if tensor is shard.param else tensor)
        if outer is None:
            return _by_value(tensor)
        packed = outer[0](tensor)
        return lambda: outer[1](packed)

    def _weight_behind(self, tensor: Tensor) -> Shard | None:
        """Return the shard of which a tensor is the parameter, a view or a cast."""
        if type(tensor) is not Tensor:
            shard = tensor.__dict__.get(SHARD)
            # An average may have been swapped in for the whole values.
            return None if shard and shard.is_unsharded and tensor.data_ptr() != shard.whole.data_ptr() else shard
        if not torch_private.has_storage(tensor):
            return None
        if (shard := self._owner.find(tensor)) is not None and tensor.dtype == shard.stub.dtype:
            return shard
        cast = self._cast
        return cast if cast and tensor.dtype != cast.stub.dtype and tensor.numel() == cast.stub.numel() else None

    def _by_reference(self, shard: Shard, view: Tensor | None) -> Restore:
        """Return what gathers this view or cast of a weight again, or with `None` the weight itself."""
        form = None if view is None else (view.dtype, view.shape, view.stride(), view.storage_offset())
        updates = shard.updates
        self.note_saved(shard)

        def restore() -> Tensor:
            if shard.updates != updates:
                raise RuntimeError(
                    f"{_MODIFIED}: {shard.name} was updated after this forward. Run backward before step."
                )
            self.gather(shard)
            assert shard.whole is not None
            if form is None:
                return shard.whole.detach()
            whole = shard.whole.to(form[0])
            return whole.as_strided(form[1], form[2], whole.storage_offset() + form[3])

        return restore


@uncompiled
def _unpack(restore: Restore) -> Tensor:
    return restore()


def _by_value(tensor: Tensor) -> Restore:
    """Return what restores any other tensor. It checks the version, which autograd skips when there are hooks."""
    version = version_of(saved := tensor.detach())

    def restore() -> Tensor:
        if version_of(saved) != version:
            raise RuntimeError(f"{_MODIFIED}: a tensor of shape {tuple(saved.shape)}, saved at version {version}.")
        return saved

    return restore
