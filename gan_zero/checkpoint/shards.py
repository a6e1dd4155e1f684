"""Streams tensors into safetensors files of bounded size, and checksums the bytes on their way out.

The safetensors library wants whole tensors on the host and gives no sight of the bytes, so this writes the format.
"""

import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from gan_zero.checkpoint.errors import CheckpointError, as_checkpoint_error
from gan_zero.checkpoint.manifest import ALIGNMENT, CHUNK_BYTES, FileInfo, Fragment, Manifest, TensorInfo
from gan_zero.checkpoint.snapshot import Deferred, Piece

FILE_BYTES = 256 * 2**20  # Of tensor data in one shard file on a disk.
FILE_FRAGMENTS = 20_000  # Keeps a header far below the 100 MB that safetensors allows.
BLOCK_BYTES = 16 * 2**20  # The most that is copied at once, on the device or to the host.

SAFETENSORS_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}


class ChecksummedFile:
    """A file being written, with a checksum for each chunk. `sink` takes all of the bytes that it is given."""

    def __init__(self, sink: Callable[[memoryview], object]) -> None:
        self._sink = sink
        self._hash = xxhash.xxh3_64()
        self._checksums: list[str] = []
        self._size = 0
        self._small = bytearray()

    def write(self, data: bytes | memoryview) -> None:
        """Append the bytes. Small writes are collected until `flush`."""
        view = memoryview(data)
        while view:
            # Chunk by chunk, so that the kernel copies what the hash has just pulled into the cache.
            room = CHUNK_BYTES - self._size % CHUNK_BYTES
            part, view = view[:room], view[room:]
            self._hash.update(part)
            self._size += len(part)
            if len(part) == room:
                self._checksums.append(self._hash.hexdigest())
                self._hash.reset()
            gather = len(part) < CHUNK_BYTES // 16
            if gather:
                self._small += part
            if not gather or len(part) == room:
                self.flush()
            if not gather:
                self._sink(part)

    def write_tensor(self, data: Tensor | Deferred) -> None:
        """Write a 1-D tensor: straight from its memory if that is contiguous and on the host, else block by block."""
        for block in blocks(data):
            host = block.resolve_conj().resolve_neg().to("cpu").contiguous()
            # `Tensor.numpy` would mark the storage as never to be resized, and ZeRO may free it that way.
            self.write(memoryview((ctypes.c_char * host.nbytes).from_address(host.data_ptr())).cast("B"))

    def flush(self) -> None:
        small, self._small = self._small, bytearray()
        self._sink(memoryview(small))

    @property
    def info(self) -> FileInfo:
        return FileInfo(self._size, self._checksums + ([self._hash.hexdigest()] if self._size % CHUNK_BYTES else []))


# Makes a file of that name in the shard directory.
Create = Callable[[str], contextlib.AbstractContextManager[ChecksummedFile]]


class _DiskSink:
    """Writes bytes to an open file, and starts the disk's writeback as it goes."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._size = self._sent = 0

    def __call__(self, view: memoryview) -> None:
        self._size += len(view)
        while view:
            view = view[os.write(self._descriptor, view) :]
        if self._size - self._sent >= BLOCK_BYTES:
            self._start_writeback()

    def _start_writeback(self) -> None:
        """Let the disk work while the rest is hashed, instead of leaving all of it to `fsync`."""
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):  # Only advice.
                os.posix_fadvise(self._descriptor, self._sent, self._size - self._sent, os.POSIX_FADV_DONTNEED)
        self._sent = self._size


@contextlib.contextmanager
def create_file(path: Path, *, shown_as: Path | None = None, existing: bool = False) -> Iterator[ChecksummedFile]:
    """Write a new file, or new contents for an `existing` one. They are on the disk when the block ends."""
    with as_checkpoint_error("write", shown_as or path):
        descriptor = os.open(path, os.O_WRONLY | (os.O_TRUNC if existing else os.O_CREAT | os.O_EXCL), 0o666)
        try:
            file = ChecksummedFile(_DiskSink(descriptor))
            yield file
            file.flush()
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_bytes(create: Create, name: str, data: bytes) -> FileInfo:
    """Write a whole file, and return its size and checksums."""
    with create(name) as file:
        file.write(data)
    return file.info


def write_shards(create: Create, file_bytes: int, rank: int, pieces: Iterable[Piece], manifest: Manifest) -> None:
    """Write one rank's pieces, and enter them in `manifest`."""
    pieces = list(pieces)
    for piece in pieces:
        manifest.add_tensor(piece.key, TensorInfo(tuple(map(int, piece.shape)), piece.data.dtype))
    for index, batch in enumerate(_batches(pieces, file_bytes)):
        name = f"rank-{rank}-{index}.safetensors"
        entries = {f"{piece.key}@{piece.start}": piece for piece in batch}
        if len(entries) < len(batch):
            twice = next(piece for piece in batch if entries[f"{piece.key}@{piece.start}"] is not piece)
            raise CheckpointError(f'Elements from {twice.start} of "{twice.key}" are given twice on rank {rank}.')
        header, offsets = safetensors_header(
            {entry: TensorInfo((piece.data.numel(),), piece.data.dtype) for entry, piece in entries.items()}
        )
        with create(name) as file:
            file.write(header)
            for entry, offset in offsets.items():
                piece = entries[entry]
                file.write_tensor(piece.data)
                manifest.fragments[piece.key].append(Fragment(int(piece.start), piece.data.numel(), name, offset))
        manifest.files[name] = file.info


def safetensors_header(tensors: Mapping[str, TensorInfo]) -> tuple[bytes, dict[str, int]]:
    """A file's header, and the tensors in the order in which they must follow it, each with its offset in the file.

    A dtype that not every release of safetensors has is declared as its bytes.
    """
    if sys.byteorder != "little":
        raise CheckpointError("safetensors files are little-endian, and this machine is not.")
    entries, offsets, end = {}, {}, 0
    # The format allows no padding between tensors. Widest first keeps each one aligned without it.
    for name, info in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        dtype = SAFETENSORS_DTYPES.get(info.dtype)
        shape = info.shape if dtype else (info.nbytes,)
        entries[name] = {"dtype": dtype or "U8", "shape": shape, "data_offsets": (end, end + info.nbytes)}
        offsets[name] = end
        end += info.nbytes
    text = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + offset for name, offset in offsets.items()}


def blocks(data: Tensor | Deferred) -> Iterator[Tensor]:
    """Views of a 1-D tensor, each small enough to copy."""
    step = BLOCK_BYTES // data.element_size()
    values = (data.values() if isinstance(data, Deferred) else data).detach()
    return (values[start : start + step] for start in range(0, data.numel(), step))


def _batches(pieces: Iterable[Piece], file_bytes: int) -> Iterator[list[Piece]]:
    """The contents of each file. A piece is cut where a file is full."""
    batch: list[Piece] = []
    room = file_bytes
    for piece in pieces:
        data, start, width = piece.data, piece.start, piece.data.element_size()
        while data.numel():
            if room < width or len(batch) == FILE_FRAGMENTS:
                yield batch
                batch, room = [], file_bytes
            head, data = data[: room // width], data[room // width :]
            batch.append(Piece(piece.key, piece.shape, start, head))
            start += head.numel()
            room -= head.numel() * width
    if batch:
        yield batch
