"""Tensors that are still on disk, so that a rank can read only its own elements of them."""

import collections
import contextlib
import copy
import functools
import gc
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.checkpoint import Reader, TensorInfo, buffer_key, weight_key
from gan_zero.comm.group import Group
from gan_zero.zero.state_dict.contents import digest, fingerprint, is_dense
from gan_zero.zero.state_dict.frozen import LeftOut
from gan_zero.zero.state_dict.lazy import Lazy
from gan_zero.zero.weights.replicated import Source

_CPU = torch.device("cpu")


class Stored(Lazy):
    """A tensor that is still on disk. A hook that edits the checkpoint may use it like any other."""

    key: str
    source: Source
    per_rank: bool  # Whether each rank has one of its own.
    handout: "StoredTensors | None" = None
    _digest = ""

    @classmethod
    def of(
        cls, key: str, info: TensorInfo, source: Source, *, per_rank: bool = False, device: torch.device = _CPU
    ) -> "Stored":
        stored: Any = torch_private.make_wrapper_subclass(cls, info.shape, dtype=info.dtype, device=device)
        stored.key, stored.source, stored.per_rank, stored.info = key, source, per_rank, info
        return stored

    @classmethod
    def converted(cls, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> "Stored":
        return cls.of("", TensorInfo(tuple(tensor.shape), dtype), source_of(tensor), device=device)

    def unread(self) -> "Stored":
        """The tensor as it was saved, whatever happens to this one."""
        return Stored.of(self.key, vars(self)["info"], self.source, per_rank=self.per_rank)

    @property
    def is_edited(self) -> bool:
        return self.loaded is not None and digest(self.loaded) != self._digest

    def values_or_raise(self) -> Tensor:
        if self.loaded is None:
            with torch.inference_mode(False):
                values = torch.empty(self.shape, dtype=self.dtype, device=self.device)
                self.source(0, values.view(-1))
            self.loaded, self._digest = values, digest(values)
        return self.loaded

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.loaded is not None or self.handout is None:
            return self.values_or_raise().clone()
        return self.handout.add(self.unread())


class StoredTensors:
    """The stored tensors that one load gives to the user's code."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Stored] = weakref.WeakValueDictionary()

    def add(self, stored: Stored) -> Stored:
        stored.handout, self._alive[id(stored)] = self, stored
        return stored

    def tensor(self, reader: Reader, key: str, *, per_rank: bool = False) -> Stored:
        return self.add(
            Stored.of(key, reader.tensors[key], functools.partial(reader.read_into, key), per_rank=per_rank)
        )

    def state_dict(self, reader: Reader, group: Group) -> dict[str, Any]:
        """The saved state dict, with this rank's own buffers if the number of ranks is the same, and else rank 0's."""
        model = reader.state("model")
        others = range(1, group.size if reader.world_size == group.size else 1)
        rank = group.rank if others else 0
        extra = model["extra"] | (reader.rank_state(rank).get("extra", {}) if rank and model["extra"] else {})
        entries: Any = collections.OrderedDict()
        tensors: dict[str, Stored] = {}  # Tied weights share one, as they share their memory in torch.
        for name in model["keys"]:
            if name in extra:
                entries[name] = extra[name]
                continue
            keys = (weight_key(model["aliases"].get(name, name)), buffer_key(rank, name), buffer_key(0, name))
            key = next(key for key in keys if key in reader.tensors)
            per_rank = key != keys[0] and any(buffer_key(other, name) in reader.tensors for other in others)
            entries[name] = tensors.setdefault(key, self.tensor(reader, key, per_rank=per_rank))
        entries.update((name, LeftOut.of(name, saved)) for name, saved in model.get("frozen", {}).items())
        torch_private.set_metadata(entries, model["metadata"])
        return entries

    def take_over_mapped(self, checkpoint: dict[str, Any]) -> None:
        """Do the same for an ordinary file, which `torch.load` has mapped into memory."""
        tensors: dict[Any, Stored] = {}
        numbers = itertools.count()

        def stored(value: Any) -> Any:
            if type(value) is not Tensor or not is_dense(value) or value.numel() < 2:
                return value
            place = value.data_ptr(), value.shape, value.stride(), value.dtype
            info = TensorInfo(tuple(value.shape), value.dtype)
            return tensors.setdefault(place, self.add(Stored.of(f"tensor {next(numbers)}", info, source_of(value))))

        if isinstance(saved := checkpoint.get("state_dict"), dict):
            checkpoint["state_dict"] = entries = copy.copy(saved)
            entries.update({name: stored(value) for name, value in saved.items()})
        if "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = torch_private.tree_map_only(Tensor, stored, checkpoint["optimizer_states"])

    def read_kept(self) -> None:
        """The load is over. Make plain tensors of those that the user's code has kept, before a save replaces them."""
        if self._alive:
            gc.collect()
        while self._alive:
            stored = self._alive.popitem()[1]
            values = stored.values_or_raise().detach()
            with contextlib.suppress(RuntimeError), torch_private.without_subclasses():  # Then it serves as it is.
                torch.utils.swap_tensors(stored, values)


def source_of(tensor: Tensor) -> Source:
    """Reads runs of a tensor's elements: from the disk if it is `Stored`, and no hook has used it."""
    if isinstance(tensor, Stored) and tensor.loaded is None:
        return tensor.source

    def source(start: int, out: Tensor) -> None:
        out.copy_(tensor.detach().reshape(-1)[start : start + len(out)])

    return source


def origin_of(tensor: Tensor) -> str:
    """The same on all ranks that load the same entry, or the same values. It reads nothing from the disk."""
    if isinstance(tensor, Stored) and not tensor.is_edited:
        return "the rank's own" if tensor.per_rank else tensor.key
    return digest(tensor)


def fingerprint_of_stored(value: Any) -> str:
    return fingerprint(value, origin_of)
