"""Reads ranges of a shard directory's files as whole chunks, each checked against its checksum."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterator

import xxhash

from gan_zero.checkpoint.errors import CheckpointError
from gan_zero.checkpoint.interface import Files
from gan_zero.checkpoint.manifest import Manifest

_Fetch = Callable[[str, range], Iterator[bytearray]]  # As `Files.read`.


class ChecksumError(CheckpointError):
    """A chunk that a read needs is damaged. `span` has its bytes in the file."""

    def __init__(self, span: range) -> None:
        super().__init__()
        self.span = span


class ChunkCache:
    """Keeps the chunks that a later read is likely to need, and reads ahead where the storage gains from that.

    A chunk that one read uses only in part holds neighbouring tensors. Only verified chunks are kept.
    """

    def __init__(self, manifest: Manifest, files: Files) -> None:
        self._manifest = manifest
        self._capacity, self._most_ahead = files.chunks_to_cache, files.chunks_to_read_ahead
        self._chunks: collections.OrderedDict[tuple[str, int], bytearray] = collections.OrderedDict()
        self._fetched: collections.defaultdict[str, set[int]] = collections.defaultdict(set)
        self._lock = threading.Lock()

    def read(self, name: str, start: int, stop: int, fetch: _Fetch) -> Iterator[memoryview]:
        """Yield the bytes of a file from `start` to `stop`, as views that are each valid until the next.

        `fetch` gets the chunks that are not cached.
        """
        step, file = self._manifest.chunk_bytes, self._manifest.files[name]
        indices, end = range(start // step), -(-stop // step)
        while (first := indices.stop) < end:
            with self._lock:
                cached = self._chunks.get((name, first))
                indices = range(first, first + 1) if cached else self._indices_to_fetch(name, first, end)
            for index, chunk in zip(indices, [cached] if cached else fetch(name, indices), strict=True):
                span = range(index * step, min((index + 1) * step, file.size))
                if not cached and xxhash.xxh3_64_hexdigest(chunk) != file.checksums[index]:
                    if index < end:
                        raise ChecksumError(span)
                    continue  # It was read ahead, and fails only the read that needs it.
                # No other read will want a chunk that this one uses up. But a small file of state is read many times.
                is_used_up = start <= span.start and span.stop <= stop and file.size > step
                self._store(name, index, None if is_used_up else cached or chunk.copy())
                if index < end:
                    yield memoryview(chunk)[max(start - span.start, 0) : stop - span.start]

    def _indices_to_fetch(self, name: str, first: int, end: int) -> range:
        """Return the needed chunks up to the next cached one, or more if those before `first` were all read.

        So a rank that reads many small tensors in a row makes few requests, and one that skips reads nothing extra.
        """
        fetched, files = self._fetched[name], len({name, *(each for each, _ in self._chunks)})
        before = itertools.takewhile(fetched.__contains__, range(first - 1, first - 1 - 2 * self._most_ahead, -1))
        ahead = min(len(list(before)) // 2, self._capacity // (2 * files))
        stop = min(max(end, first + ahead), len(self._manifest.files[name].checksums))
        for index in range(first + 1, stop):
            if (name, index) in self._chunks or (index >= end and index in fetched):
                return range(first, index)
        return range(first, stop)

    def _store(self, name: str, index: int, chunk: bytearray | None) -> None:
        """Make the chunk the most recently used, or drop it for `None`."""
        with self._lock:
            self._fetched[name].add(index)
            self._chunks.pop((name, index), None)
            if chunk is not None:
                self._chunks[name, index] = chunk
            if len(self._chunks) > self._capacity:
                self._chunks.popitem(last=False)
