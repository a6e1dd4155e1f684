"""Reads any part of a checkpoint, in one process, checking every byte that it uses."""

import bisect
import contextlib
import errno
import functools
import io
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ParamSpec, TypeVar

import torch
import xxhash
from torch import Tensor

from gan_zero.checkpoint import pickles
from gan_zero.checkpoint.chunks import ChecksumError, ChunkCache
from gan_zero.checkpoint.errors import CheckpointError, ReplacedError, as_checkpoint_error
from gan_zero.checkpoint.manifest import MANIFEST, Manifest, TensorInfo, current_shards, damaged
from gan_zero.checkpoint.paths import Location, PathLike, locate, revalidate
from gan_zero.checkpoint.storage import storage_of
from gan_zero.text import listed, readable_size

_ATTEMPTS = 10

_P = ParamSpec("_P")
_T = TypeVar("_T")


def again_if_replaced(read: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make a function that opens and reads a checkpoint start again if a newer save replaces it meanwhile."""

    @functools.wraps(read)
    def retrying(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(ReplacedError):
                return read(*args, **kwargs)
        return read(*args, **kwargs)

    return retrying


class Reader:
    """An open checkpoint. It holds no file open, and needs no closing.

    With `weights_only=False`, state sections may hold any object, and reading them can run code: use it only on
    checkpoints that you trust. With `check_files=False`, a missing or truncated file raises only when it is read.
    """

    @again_if_replaced
    def __init__(self, path: PathLike, *, weights_only: bool = True, check_files: bool = True) -> None:
        self.path = locate(path)
        self._storage = storage_of(self.path)
        self.weights_only = weights_only
        revalidate(self.path / MANIFEST)
        self._root = self._storage.resolve(self.path)  # A link such as last.ckpt may move on while we read.
        _require_manifest(self.path)
        try:
            self._manifest = Manifest.read(self._root / MANIFEST)
        except CheckpointError as error:
            moved = self._root != self._storage.resolve(self.path)
            if moved or getattr(error.__cause__, "errno", None) == errno.ESTALE:
                raise self._replaced() from error
            raise
        if fault := self._manifest.find_fault():
            raise damaged(self._root / MANIFEST, fault)
        self._folder = self._root / self._manifest.directory
        self._drop_caches()
        if check_files:
            for name in self._manifest.files:
                self._require_file(name)

    @property
    def version(self) -> int:
        """The format that it was saved in."""
        return self._manifest.version

    @property
    def world_size(self) -> int:
        """The number of ranks that saved it."""
        return self._manifest.world_size

    @property
    def fingerprint(self) -> str:
        """A hash that is the same for two checkpoints with the same contents, wherever they lie."""
        return xxhash.xxh3_128_hexdigest(repr(sorted(self._manifest.files.items())).encode())

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return MappingProxyType(self._manifest.tensors)

    @property
    def sections(self) -> tuple[str, ...]:
        return tuple(self._manifest.sections)

    @property
    def files(self) -> dict[Location, int]:
        """The size of each file that the manifest lists."""
        return {self._folder / name: file.size for name, file in self._manifest.files.items()}

    def read_into(self, key: str, start: int, out: Tensor) -> None:
        """Fill the 1-D `out`, of any dtype and on any device, from element `start` of the flattened tensor `key`."""
        info = self._info(key)
        stop, width = start + out.numel(), info.dtype.itemsize
        if out.dim() != 1 or start < 0 or stop > info.numel:
            raise CheckpointError(
                f'Can\'t read the shape {tuple(out.shape)} from element {start} of "{key}" in {self.path}: '
                f"it must be a 1-D run of elements inside the shape {info.shape}."
            )
        out, dtype = out.detach(), info.dtype
        if width == 1 and out.dtype == dtype:  # torch can't copy its sub-byte dtypes, such as uint4.
            out, dtype = out.view(torch.uint8), torch.uint8
        fragments = self._manifest.fragments[key]
        index = bisect.bisect_right(fragments, start, key=lambda fragment: fragment.start) - 1
        position = start
        while position < stop:
            fragment = fragments[index]
            offset = fragment.offset + (position - fragment.start) * width
            size = (min(stop, fragment.start + fragment.numel) - position) * width
            for view in self._read_range(fragment.file, offset, size, f'"{key}"'):
                values = torch.frombuffer(view, dtype=dtype)
                out[position - start : position - start + len(values)].copy_(values)
                position += len(values)
            index += 1

    def read(self, key: str) -> Tensor:
        """The whole tensor, on the CPU."""
        info = self._info(key)
        try:
            tensor = torch.empty(info.shape, dtype=info.dtype, device="cpu")
        except RuntimeError as error:
            raise CheckpointError(
                f'There is not enough memory for the {readable_size(info.nbytes)} of "{key}" in {self.path}. Use a '
                "machine with more, or `gan-zero export` to .safetensors, which streams."
            ) from error
        self.read_into(key, 0, tensor.view(-1))
        return tensor

    def state(self, section: str) -> Any:
        """A fresh copy of one section of rank 0's state."""
        if section not in self._manifest.sections:
            raise CheckpointError(f'{self.path} has no section "{section}". It has {list(self.sections)}.')
        name = self._manifest.sections[section]
        state = self._load(name, f'the section "{section}"')
        if not _is_well_formed(section, state):
            raise damaged(self._folder / name, f'it does not hold the section "{section}"')
        return state

    def rank_state(self, rank: int) -> dict[str, Any]:
        """What one of the saving ranks kept for itself."""
        if not 0 <= rank < self.world_size:
            raise CheckpointError(f"{self.path} was saved by {self.world_size} rank(s), so it has no rank {rank}.")
        return self._load(self._manifest.rank_states[rank], f"the state of rank {rank}")

    def find_bad_files(self) -> list[str]:
        """What is wrong with each file that is missing or has the wrong size. It reads none of them."""
        return self._try_each_file(self._require_file)

    def verify(self, progress: Callable[[int], object] | None = None) -> None:
        """Read everything, and raise an error that lists each bad file. `progress` is given counts of bytes read."""

        def read_through(name: str) -> None:
            self._require_file(name)  # An empty file has no chunk that would open it.
            for view in self._read_range(name, 0, self._manifest.files[name].size, None):
                if progress is not None:
                    progress(len(view))

        self._drop_caches()
        if faults := self._try_each_file(read_through):
            raise CheckpointError("\n".join(faults))

    def _drop_caches(self) -> None:
        self._files = self._storage.files(self._folder, self._manifest.chunk_bytes, self.world_size)
        self._chunks = ChunkCache(self._manifest, self._files)

    def _try_each_file(self, check: Callable[[str], None]) -> list[str]:
        faults = []
        for name in self._manifest.files:
            try:
                check(name)
            except ReplacedError:
                raise
            except CheckpointError as error:
                faults.append(str(error))
        return faults

    def _info(self, key: str) -> TensorInfo:
        if key not in self._manifest.tensors:
            raise CheckpointError(f'{self.path} has no tensor "{key}". `gan-zero inspect --tensors` lists them.')
        return self._manifest.tensors[key]

    def _load(self, name: str, what: str) -> Any:
        buffer, size = io.BytesIO(), self._manifest.files[name].size
        for view in self._read_range(name, 0, size, what):
            if not buffer.tell() and view[:2] != b"PK":
                raise damaged(self._folder / name, "`torch.save` did not write it")
            buffer.write(view)
        try:
            # `torch.save` never compresses, but `torch.load` would unpack any amount.
            if sum(entry.file_size for entry in zipfile.ZipFile(buffer).infolist()) > size:
                raise ValueError(f"it unpacks to more than its {size} bytes. Restore it from a copy.")
            buffer.seek(0)
            return pickles.load(buffer, weights_only=self.weights_only)
        except Exception as error:
            if self.weights_only and isinstance(error, pickle.UnpicklingError):
                found = re.search(r"GLOBAL (\S+)", str(error))
                raise CheckpointError(
                    f"In {self.path}, {what} holds {found[1] if found else 'an object'}, and loading that could run "
                    "code. If you trust the checkpoint, pass `weights_only=False` (`--trust` on the command line), "
                    "or allow the type with `torch.serialization.add_safe_globals`."
                ) from error
            raise CheckpointError(f"Could not load {what} from {self._folder / name}: {error}") from error

    def _read_range(self, name: str, offset: int, size: int, what: str | None) -> Iterator[memoryview]:
        """Yield verified bytes of a file, at most a chunk at a time. `what` names them in an error."""
        try:
            yield from self._chunks.read(name, offset, offset + size, self._read_chunks)
        except ChecksumError as error:
            first, stop = error.span.start, error.span.stop
            what = what or self._describe_tensors_in(name, first, stop)
            raise damaged(self._folder / name, f"bytes {first} to {stop}, with {what}, fail their checksum") from None

    def _read_chunks(self, name: str, indices: range) -> Iterator[bytearray]:
        """Yield these chunks of a file, unverified. Raise if the file is missing or has the wrong size."""
        expected = self._manifest.files[name].size
        with self._reading(name):
            if (size := self._files.size(name)) != expected:
                raise damaged(self._folder / name, f"it has {size} bytes instead of {expected}")
            yield from self._files.read(name, indices)

    def _require_file(self, name: str) -> None:
        """Raise unless the file has the right size and can be opened."""
        list(self._read_chunks(name, range(0)))

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Report a missing or replaced file as such.

        On NFS, one that another node deletes fails with other errors too.
        """
        with as_checkpoint_error("read", self._folder / name):
            try:
                yield
            except OSError as error:
                if current_shards(self.path) not in (None, self._folder.name):
                    raise self._replaced() from None
                if not isinstance(error, FileNotFoundError):
                    raise
                raise CheckpointError(
                    f"{self._folder / name} is missing. Copy the whole checkpoint directory, to a place that every "
                    "node can read, or use an earlier checkpoint."
                ) from None

    def _replaced(self) -> ReplacedError:
        return ReplacedError(f"A newer save replaced {self.path} while it was being read. Open it again.")

    def _describe_tensors_in(self, name: str, first: int, stop: int) -> str:
        keys = [
            f'"{key}"'
            for key, info in self._manifest.tensors.items()
            for fragment in self._manifest.fragments[key]
            if fragment.file == name and first - fragment.numel * info.dtype.itemsize < fragment.offset < stop
        ]
        return listed(keys, 3) or "no tensor data"


def _require_manifest(path: Location) -> None:
    with as_checkpoint_error("read", path):
        if (path / MANIFEST).is_file():
            return
        if path.is_dir():
            inside = sorted(manifest.parent.name for manifest in path.glob(f"*/{MANIFEST}"))
            inside = [name for name in inside if not name.startswith(".")]
            hint = f"Did you mean {path / inside[-1]}?" if inside else "Pass the directory that a finished save wrote."
            raise CheckpointError(f"{path} is not a checkpoint: {path / MANIFEST} is missing. {hint}")
        if path.exists():
            raise CheckpointError(
                f"{path} is a file, and a gan-zero checkpoint is a directory. Pass the directory that holds "
                f"{MANIFEST}, or open an ordinary checkpoint with `torch.load`."
            )
        storage_of(path).raise_if_lost(path)
    raise CheckpointError(f"There is no checkpoint at {path}. Check the path, and that every node can see it.")


def _is_well_formed(section: str, state: Any) -> bool:
    """Return whether a section that we interpret has the right outline. A checksum doesn't show what a file is for."""
    if section == "model":
        return _has(state, keys=list)
    if section == "players":
        return _has(state) and all(map(_is_player, state.values()))
    return section not in ("trainer", "hyper_parameters") or _has(state)


def _is_player(player: Any) -> bool:
    outline = {"class": str, "param_groups": list, "state": dict}
    return _has(player, **outline) and all(_has(group, params=list) for group in player["param_groups"])


def _has(value: Any, **types: type) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(name), kind) for name, kind in types.items())
