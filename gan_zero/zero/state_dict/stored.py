"""Tensors that are still on disk, so that a rank can read only its own elements of them."""

import collections
import contextlib
import copy
import functools
import gc
import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.checkpoint import CheckpointError, Reader, TensorInfo, buffer_key, weight_key
from gan_zero.comm.group import Group
from gan_zero.zero.state_dict.contents import digest, fingerprint, is_dense
from gan_zero.zero.weights.on_use import CONVERSIONS, WITHOUT_VALUES
from gan_zero.zero.weights.replicated import Source

_CPU = torch.device("cpu")


class Stored(Tensor):
    """A tensor that is still on disk. The user's code may treat it as any other: what needs its values reads them."""

    key: str
    source: Source
    per_rank: bool  # Whether each rank has one of its own.
    loaded: Tensor | None = None  # Once it is read, this tensor is all there is.
    checksum: int | None = None  # Of a frozen weight that was left out of the checkpoint, and so can't be read.
    tracked_by: "StoredTensors | None" = None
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
        """Return what `tensor.to(device, dtype)` would, without converting anything yet."""
        return cls.of("", TensorInfo(tuple(tensor.shape), dtype), source_of(tensor), device=device)

    @classmethod
    def left_out(cls, key: str, saved: Mapping[str, Any]) -> "Stored":
        """Make the entry for a weight that was not saved. Copying it into a parameter leaves that as it is."""

        def refuse(start: int, out: Tensor) -> None:
            raise CheckpointError(
                f"The loading code reads {key}, which is frozen and was left out of the checkpoint. Have it pass over "
                "that entry."
            )

        stored = cls.of(key, TensorInfo(tuple(saved["shape"]), saved["dtype"]), refuse)
        stored.checksum = saved["checksum"]
        return stored

    def unread(self) -> "Stored":
        """Return the tensor as it was saved, whatever happens to this one."""
        return Stored.of(self.key, vars(self)["info"], self.source, per_rank=self.per_rank)

    @property
    def is_edited(self) -> bool:
        return self.loaded is not None and digest(self.loaded) != self._digest

    def full_tensor(self) -> Tensor:
        """Return its values, which the first call reads."""
        if self.loaded is None:
            with torch.inference_mode(False):
                values = torch.empty(self.shape, dtype=self.dtype, device=self.device)
                self.source(0, values.view(-1))
            self.loaded, self._digest = values, digest(values)
        return self.loaded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], Stored) and first.loaded is None:
            with torch_private.without_subclasses():
                if func in WITHOUT_VALUES and func not in (Tensor.requires_grad_, Tensor.new_tensor):
                    return func(*args, **kwargs)
                if func in CONVERSIONS and "memory_format" not in kwargs:
                    sample = torch.empty(0, dtype=first.dtype, device=first.device)
                    if func(sample, *args[1:], **kwargs) is sample:
                        return first
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = torch_private.tree_map_only(Stored, Stored.full_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self.full_tensor().data = value

    def detach(self) -> Tensor:
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        if self.checksum is None:
            return repr(self.full_tensor())
        return f"Frozen weight of shape {tuple(self.shape)}, left out of the checkpoint"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.checksum is not None:
            return self
        if self.loaded is not None or self.tracked_by is None:
            return self.full_tensor().clone()
        return self.tracked_by.add(self.unread())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)


class StoredTensors:
    """The stored tensors that one load gives to the user's code."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Stored] = weakref.WeakValueDictionary()

    def add(self, stored: Stored) -> Stored:
        stored.tracked_by, self._alive[id(stored)] = self, stored
        return stored

    def tensor(self, reader: Reader, key: str, *, per_rank: bool = False) -> Stored:
        return self.add(
            Stored.of(key, reader.tensors[key], functools.partial(reader.read_into, key), per_rank=per_rank)
        )

    def state_dict(self, reader: Reader, group: Group) -> dict[str, Any]:
        """Return the saved state dict: with this rank's buffers on the same number of ranks, and else rank 0's."""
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
        entries.update((name, Stored.left_out(name, saved)) for name, saved in model.get("frozen", {}).items())
        torch_private.set_metadata(entries, model["metadata"])
        return entries

    def take_over_mapped(self, checkpoint: dict[str, Any]) -> None:
        """Put stored tensors into the dict of an ordinary file, which `torch.load` has mapped into memory."""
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
        """Read those that the user's code has kept after the load, before a save replaces their files."""
        if self._alive:
            gc.collect()
        while self._alive:
            stored = self._alive.popitem()[1]
            values = stored.full_tensor().detach()
            with contextlib.suppress(RuntimeError), torch_private.without_subclasses():  # Then it serves as it is.
                torch.utils.swap_tensors(stored, values)


def source_of(tensor: Tensor) -> Source:
    """Return what reads runs of a tensor's elements: from the disk, if it is `Stored` and no hook has used it."""
    if isinstance(tensor, Stored) and tensor.loaded is None:
        return tensor.source

    def source(start: int, out: Tensor) -> None:
        out.copy_(tensor.detach().reshape(-1)[start : start + len(out)])

    return source


def origin_of(tensor: Tensor) -> str:
    """Return a text that is the same on all ranks that load the same entry or values. It reads nothing from disk."""
    if isinstance(tensor, Stored) and not tensor.is_edited:
        return "the rank's own" if tensor.per_rank else tensor.key
    return digest(tensor)


def fingerprint_of_stored(value: Any) -> str:
    return fingerprint(value, origin_of)
