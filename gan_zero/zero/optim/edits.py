"""Noticing edits of an optimizer's state that sharding would stitch together, or lose."""

import numbers
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.torch_private import tree_leaves
from gan_zero.zero import operators
from gan_zero.zero.layout import Slot
from gan_zero.zero.state_dict.contents import fingerprint, is_dense
from gan_zero.zero.tensor import ShardedStorage, ShardedTensor, storage_of
from gan_zero.zero.weights.checksum import checksums, host_checksum


class MomentEdits:
    """A checksum of the operators that the user has applied to each moment since the last step.

    Each rank keeps only its slice of an edit, so the moments themselves can't show that the ranks' edits differ.
    """

    def __init__(self) -> None:
        self._histories = weakref.WeakKeyDictionary[ShardedStorage, int]()

    def record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Note an operator, for each `ShardedTensor` that it has written or made."""
        arguments = operators.by_name(func, args, kwargs)
        outputs = [result, *(arguments.get(name) for name in operators.written_arguments(func))]
        if storages := set(filter(None, map(storage_of, tree_leaves(outputs)))):
            history = zlib.crc32(repr([str(func), *map(self._describe, tree_leaves((args, kwargs)))]).encode())
            self._histories.update(dict.fromkeys(storages, history))

    def describe(
        self, optimizer: Optimizer, slots: Sequence[Slot], layout_of: Callable[[Slot, str, Any], Slot | None]
    ) -> list[str]:
        """Return a line for each moment that was edited or assigned, and one with the number of all moments."""
        lines, count, has_edits = [], 0, bool(self._histories)
        for slot in slots:
            for key, value in optimizer.state.get(slot.param, {}).items():
                if type(value) is ShardedTensor:
                    is_edited = has_edits and value.sharded_storage in self._histories
                elif key != "step" and layout_of(slot, key, value) is not None:
                    is_edited = True
                else:
                    continue
                count += 1
                if is_edited:
                    lines.append(f"an edit of `{key}` of {slot.name} with the checksum {self._describe(value)[-1]}")
        return [*sorted(lines), f"{count} moments"]

    def history_of(self, storage: ShardedStorage) -> int | None:
        """Return the checksum of a moment's edits, if there were any."""
        return self._histories.get(storage)

    def clear(self) -> None:
        self._histories.clear()

    def _describe(self, operand: Any) -> tuple[Any, ...]:
        """Return what must be the same on all ranks. For a plain tensor on a GPU, that waits for the device."""
        if type(operand) is ShardedTensor:
            history = self._histories.get(operand.sharded_storage)
            return operand.shape, operand.stride(), operand.storage_offset(), history
        if isinstance(operand, Tensor):
            has_bits = type(operand) in (Tensor, nn.Parameter) and is_dense(operand)
            return (int(checksums([operand], operand.device)) if has_bits else None,)
        return (operand,) if isinstance(operand, numbers.Number) else ()


class StateDictCopy:
    """Watches the entries that `optimizer.state_dict()` has gathered, until the next backward or step.

    Torch's entries are the optimizer's own, so a script may edit the state through them. Ours are copies.
    """

    def __init__(self) -> None:
        self.forget()

    def watch(self, state_dict: Any) -> None:
        self._entries = list(state_dict["state"].values())
        self._fingerprint = fingerprint(self._entries, _contents)

    def release(self) -> None:
        """Note whether the entries have been edited, and stop holding their memory."""
        if self._entries:
            self._is_edited |= fingerprint(self._entries, _contents) != self._fingerprint
            self._entries = []

    def forget(self) -> None:
        """Stop watching, as a load replaces the state."""
        self._entries, self._fingerprint, self._is_edited = [], "", False

    def require_unedited(self, player: str) -> None:
        self.release()
        if self._is_edited:
            raise RuntimeError(
                f'The state in `optimizer.state_dict()` of "{player}" was edited. Above stage 0 it is a copy, so the '
                "edit would be lost. Pass the edited dict to `optimizer.load_state_dict`, or make the edit in "
                "`optimizer.state[p]`. To change only what you save, edit a `copy.deepcopy` of the dict."
            )


def _contents(tensor: Tensor) -> int | None:
    return host_checksum(tensor) if is_dense(tensor) else None
