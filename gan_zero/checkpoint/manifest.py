"""The manifest: which files make up a checkpoint, and where each tensor's elements are in them."""

import collections
import dataclasses
import io
import itertools
import json
import math
import re
import reprlib
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash

from gan_zero.checkpoint.errors import CheckpointError, as_checkpoint_error
from gan_zero.checkpoint.paths import Location, revalidate
from gan_zero.checkpoint.url import Url
from gan_zero.text import printable

FORMAT = "gan-zero"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SHARD_DIRECTORY = re.compile(r"shards-[0-9a-f]{16}")
CHUNK_BYTES = 2**20
ALIGNMENT = 16  # The widest element. Chunks and data start at multiples of it, so no element spans two chunks.

# The limits, which a save and a load check alike.
MAX_MANIFEST_BYTES = 2**30  # About 20 million fragments.
MAX_NUMBER = 2**63 - 1
MAX_DIMENSIONS = 64  # As for most of torch's operators.
MAX_KEY_CHARACTERS = 4096
_MAX_CHUNK_BYTES = 2**26
_FILE_NAME = re.compile(r"\w[\w.-]{0,254}", re.ASCII)
_QUANTIZED = re.compile(r"qu?int")

_HEAD_BYTES = 2**16
_REASON_CHARACTERS = 500


class TensorInfo(NamedTuple):
    """The shape and dtype of a whole tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


class Fragment(NamedTuple):
    """Elements `[start, start + numel)` of a flattened tensor, stored from byte `offset` of `file`."""

    start: int
    numel: int
    file: str
    offset: int


class FileInfo(NamedTuple):
    """A file's size in bytes, and the checksums of its chunks."""

    size: int
    checksums: list[str]  # One for each chunk.


@dataclasses.dataclass(kw_only=True)
class Manifest:
    """A whole checkpoint or, before `merge`, one rank's part of it."""

    version: int = FORMAT_VERSION
    world_size: int
    directory: str
    chunk_bytes: int = CHUNK_BYTES
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    sections: dict[str, str] = dataclasses.field(default_factory=dict)
    rank_states: list[str] = dataclasses.field(default_factory=list)
    files: dict[str, FileInfo] = dataclasses.field(default_factory=dict)
    tensors: dict[str, TensorInfo] = dataclasses.field(default_factory=dict)
    fragments: dict[str, list[Fragment]] = dataclasses.field(default_factory=dict)

    def add_tensor(self, key: str, info: TensorInfo) -> None:
        """Enter a tensor, or raise if it is there with another shape or dtype."""
        known = self.tensors.setdefault(key, info)
        if known != info:
            raise CheckpointError(
                f'The pieces of "{key}" disagree: one is from {known.dtype} {known.shape} and another from '
                f"{info.dtype} {info.shape}. Build the same model on every rank."
            )
        self.fragments.setdefault(key, [])

    def merge(self, other: "Manifest") -> None:
        """Add the next rank's part."""
        self.sections |= other.sections
        self.rank_states += other.rank_states
        self.files |= other.files
        for key, info in other.tensors.items():
            self.add_tensor(key, info)
            self.fragments[key] += other.fragments[key]

    def find_fault(self) -> str | None:
        """Sort each tensor's fragments, and say why this is not a whole and self-contained checkpoint, if it isn't."""
        if not SHARD_DIRECTORY.fullmatch(self.directory):
            return f'"{self.directory}" is not a shard directory inside the checkpoint'
        if not 0 < self.chunk_bytes <= _MAX_CHUNK_BYTES or self.chunk_bytes % ALIGNMENT:
            return f"{self.chunk_bytes} is not a valid chunk size"
        for name, file in self.files.items():
            if not _FILE_NAME.fullmatch(name):
                return f'"{name}" is not a file inside the checkpoint'
            if len(file.checksums) != -(-file.size // self.chunk_bytes):
                return f"{name} has the wrong number of checksums"
        if not self.world_size or len(self.rank_states) != self.world_size:
            return f"it has the state of {len(self.rank_states)} ranks, not {self.world_size}"
        for name in [*self.sections.values(), *self.rank_states]:
            if name not in self.files:
                return f'"{name}" is not a file inside the checkpoint'
        return next(filter(None, map(self._find_tiling_fault, self.tensors)), None) or self._find_shared_bytes()

    def _find_tiling_fault(self, key: str) -> str | None:
        """Say why a tensor's fragments don't cover it exactly once, if they don't."""
        info, covered = self.tensors[key], 0
        if fault := find_tensor_fault(key, info):
            return fault
        width, total = info.dtype.itemsize, info.numel
        self.fragments[key].sort()
        for start, numel, file, offset in self.fragments[key]:
            if not numel:
                return f'a fragment of "{key}" is empty'
            if start < covered:
                return f'elements {start} to {min(covered, start + numel)} of "{key}" are given twice'
            if start > covered:
                return f'elements {covered} to {start} of "{key}" are missing'
            covered += numel
            inside = file in self.files and offset + numel * width <= self.files[file].size
            if not inside or offset % width or covered > total:
                return f'a fragment of "{key}" is not inside its tensor, or not inside a file of the checkpoint'
        return f'elements {covered} to {total} of "{key}" are missing' if covered < total else None

    def _find_shared_bytes(self) -> str | None:
        """Say which fragments overlap in a file, if any. Overlaps would let a small file ask for much memory."""
        spans = collections.defaultdict(list)
        for key, info in self.tensors.items():
            width = info.dtype.itemsize
            for _, numel, file, offset in self.fragments[key]:
                spans[file].append((offset, numel * width, key))
        for file, found in spans.items():
            for (offset, size, key), (following, _, other) in itertools.pairwise(sorted(found)):
                if following < offset + size:
                    return f'fragments of "{key}" and "{other}" overlap at byte {following} of {file}'
        return None

    def encode(self) -> bytes:
        """Return the contents of manifest.json, with its checksum."""
        body = {
            "format": FORMAT,
            "version": self.version,
            "world_size": self.world_size,
            "directory": self.directory,
            "chunk_bytes": self.chunk_bytes,
            **({"origin": self.origin} if self.origin else {}),
            "sections": self.sections,  # `read_head` stops here.
            "rank_states": self.rank_states,
            "files": {name: file._asdict() for name, file in self.files.items()},
            "tensors": {
                key: {"shape": info.shape, "dtype": dtype_name(info.dtype), "fragments": self.fragments[key]}
                for key, info in self.tensors.items()
            },
        }
        text = json.dumps(body | {"checksum": body_checksum(body)}, separators=(",", ":")).encode()
        if len(text) > MAX_MANIFEST_BYTES:
            raise CheckpointError(
                f"Can't save: the manifest would have {len(text):,} bytes, and the limit is {MAX_MANIFEST_BYTES:,}. "
                "Each rank's buffers add to it, and at stage 3 each rank's part of every weight. Use stage 2 or fewer "
                "ranks, or register buffers that needn't be saved with `persistent=False`."
            )
        return text

    @classmethod
    def read(cls, path: Location) -> "Manifest":
        """Read a manifest and check its checksum. `find_fault` checks what it says."""
        try:
            body = _read_json(path)
            if not isinstance(body, dict) or body.get("format") != FORMAT:
                raise CheckpointError(f"{path} is not the manifest of a gan-zero checkpoint.")
            if _natural(body["version"]) > FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} is of checkpoint format {body['version']}, and this gan-zero reads formats up to "
                    f"{FORMAT_VERSION}. Upgrade it: run `pip install .` in a newer clone."
                )
            if body.pop("checksum") != body_checksum(body):
                raise ValueError("its checksum does not match")
            return cls._from_json(body)
        except MemoryError:
            raise CheckpointError(f"There is not enough memory to read {path}. Use a machine with more.") from None
        except RecursionError:
            raise damaged(path, "its values are nested too deeply") from None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise damaged(path, f"it has no entry {error}" if isinstance(error, KeyError) else str(error)) from error

    @classmethod
    def _from_json(cls, body: dict[str, Any]) -> "Manifest":
        manifest = cls(
            version=body["version"],
            world_size=_natural(body["world_size"]),
            directory=str(body["directory"]),
            chunk_bytes=_natural(body["chunk_bytes"]),
            sections={section: str(name) for section, name in body["sections"].items()},
            rank_states=[str(name) for name in body["rank_states"]],
            files={name: FileInfo(_natural(f["size"]), list(f["checksums"])) for name, f in body["files"].items()},
        )
        for key, entry in body["tensors"].items():
            dtype = vars(torch).get(entry["dtype"])
            if not isinstance(dtype, torch.dtype):
                raise ValueError(f'"{key}" has the dtype {entry["dtype"]}, which this version of torch lacks')
            manifest.tensors[key] = TensorInfo(tuple(map(_natural, entry["shape"])), dtype)
            manifest.fragments[key] = [
                Fragment(_natural(start), _natural(numel), str(file), _natural(offset))
                for start, numel, file, offset in entry["fragments"]
            ]
        return manifest


def find_tensor_fault(key: str, info: TensorInfo) -> str | None:
    """Say which limit this tensor is beyond, if any."""
    if len(key) > MAX_KEY_CHARACTERS:
        return f'the name "{key[:60]}..." has {len(key):,} characters, and the limit is {MAX_KEY_CHARACTERS:,}'
    if len(info.shape) > MAX_DIMENSIONS:
        return f'"{key}" has {len(info.shape):,} dimensions, and the limit is {MAX_DIMENSIONS}'
    # torch computes strides even for a tensor with no elements.
    if math.prod(filter(None, info.shape)) * info.dtype.itemsize > MAX_NUMBER:
        return f'the shape {list(info.shape)} of "{key}" is too large for torch'
    if _QUANTIZED.match(dtype_name(info.dtype)):
        return f'"{key}" has the quantized dtype {dtype_name(info.dtype)}'
    return None


def read_head(path: Location) -> dict[str, Any]:
    """Return the manifest's first entries, unchecked, or `{}`. The cost doesn't grow with the checkpoint."""
    try:
        if not path.is_file():
            return {}
        return json.loads(read_start(path, _HEAD_BYTES).partition(b',"sections":')[0] + b"}")
    except (FileNotFoundError, ValueError, RecursionError):
        return {}
    except OSError:
        if isinstance(path, Url):  # A request that failed says nothing about the file.
            raise
        return {}


def current_shards(checkpoint: Location) -> str | None:
    """Return the name of the shard directory that is the checkpoint now. `None` if the manifest is lost or damaged."""
    revalidate(checkpoint / MANIFEST)
    name = str(read_head(checkpoint / MANIFEST).get("directory"))
    return name if SHARD_DIRECTORY.fullmatch(name) else None


def names_the_format(path: Location) -> bool:
    """Whether a file begins like one of our manifests."""
    return re.search(rf'"format":\s*"{FORMAT}"'.encode(), read_start(path, 256)) is not None


def read_start(path: Location, size: int) -> bytes:
    """Return the first `size` bytes of a file."""
    with _open(path, size) as file:
        return file.read(size)


def body_checksum(body: dict[str, Any]) -> str:
    """The checksum of a manifest's other entries. It doesn't depend on their order or spacing."""
    return xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def damaged(path: Location, reason: str) -> CheckpointError:
    """Return the error for a file whose contents are wrong."""
    reason = printable(reason, _REASON_CHARACTERS)  # It may quote anything that is in the file.
    return CheckpointError(f"{path} is damaged: {reason}. Restore it from a copy, or use an earlier checkpoint.")


def _open(path: Location, most: int) -> BinaryIO:
    """Open a file, to read at most `most` bytes. A store gets one request, since a save may replace it between two."""
    if isinstance(path, Url):
        return io.BytesIO(path.read(0, most) if path.stat().st_size else b"")
    return path.open("rb")


def _read_json(path: Location) -> Any:
    text = bytearray()
    with as_checkpoint_error("read", path):
        if (size := path.stat().st_size) > MAX_MANIFEST_BYTES:
            raise damaged(path, f"it has {size:,} bytes, and the limit for a manifest is {MAX_MANIFEST_BYTES:,}")
        with _open(path, MAX_MANIFEST_BYTES) as file:
            while block := file.read(CHUNK_BYTES):
                if 0 in block:  # As in a hole, which costs nothing on the disk but its full size in memory.
                    raise damaged(path, f"byte {len(text) + block.index(0):,} is zero")
                text += block
    try:
        return json.loads(text)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise
    except ValueError:  # Python's own message advises raising its limit on digits.
        raise damaged(path, "it holds a number with thousands of digits") from None


def _natural(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= MAX_NUMBER:
        raise ValueError(f"{reprlib.repr(value)} is not a whole number below 2**63")
    return value
