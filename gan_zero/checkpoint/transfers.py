"""Moves shard files to and from a store in few, large requests, several at a time."""

import collections
import contextlib
import errno
import functools
import io
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from gan_zero.checkpoint.errors import as_checkpoint_error
from gan_zero.checkpoint.interface import Item, Result
from gan_zero.checkpoint.shards import ChecksummedFile, Create
from gan_zero.checkpoint.url import Url

# A file of this size goes up in one request. The parts of a killed multipart upload would stay, unlisted but billed.
FILE_BYTES = 32 * 2**20
REQUEST_BYTES = 8 * 2**20  # Of one download.
TRANSFERS = 4  # At a time.
SMALL_REQUESTS = 16  # At a time.
CACHE_BYTES = 256 * 2**20


def concurrently(store: Url, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    with ThreadPoolExecutor(SMALL_REQUESTS if store.is_object_store else 1) as pool:
        yield from pool.map(function, items)


@contextlib.contextmanager
def uploading(shards: Url) -> Iterator[Create]:
    """Each file is built in memory, and goes up while the next is built."""
    uploads: collections.deque[Future[None]] = collections.deque()
    workers = TRANSFERS if shards.is_object_store else 1

    def upload(path: Url, data: bytes) -> None:
        with as_checkpoint_error("write", path):
            path.write_bytes(data)

    @contextlib.contextmanager
    def create(name: str) -> Iterator[ChecksummedFile]:
        buffer = io.BytesIO()
        yield (file := ChecksummedFile(buffer.write))
        file.flush()
        if len(uploads) == workers:
            uploads.popleft().result()
        uploads.append(pool.submit(upload, shards / name, buffer.getvalue()))

    with ThreadPoolExecutor(workers) as pool:
        yield create
        for each in uploads:
            each.result()


class Downloads:
    """The files of a shard directory. Many small tensors in a row are fetched together, by reading ahead."""

    def __init__(self, shards: Url, chunk_bytes: int, world_size: int) -> None:
        self._shards, self._step = shards, chunk_bytes
        # A tensor may have a fragment in every rank's file, and the next tensor in the same chunks.
        self._room = max(CACHE_BYTES // chunk_bytes, 2 * world_size, TRANSFERS * self._per_request)
        self._chunks: collections.OrderedDict[tuple[str, int], bytes] = collections.OrderedDict()
        self._fetched: collections.defaultdict[str, set[int]] = collections.defaultdict(set)
        self._sizes: dict[str, int] | None = None
        self._lock = threading.Lock()

    def size(self, name: str) -> int:
        if self._sizes is None:
            self._sizes = self._shards.sizes()
        if name not in self._sizes:
            raise FileNotFoundError(errno.ENOENT, "No such file")
        return self._sizes[name]

    def open(self, name: str, start: int, stop: int) -> io.RawIOBase:
        return _Download(functools.partial(self._take, name, start, stop))

    @property
    def _per_request(self) -> int:
        return max(REQUEST_BYTES // self._step, 1)

    def _take(self, name: str, start: int, stop: int, offset: int) -> bytes:
        key = name, offset // self._step
        with self._lock:
            if key not in self._chunks:
                self._fetch(name, self._choose(*key, needed=-(-(stop - offset) // self._step)))
            self._chunks.move_to_end(key)
            chunk = self._chunks[key]
            # No other read will want a chunk that this one uses up. But a small file of state is read many times.
            if start <= offset and offset + len(chunk) <= stop and self.size(name) > self._step:
                del self._chunks[key]
            while len(self._chunks) > self._room:
                self._chunks.popitem(last=False)
            return chunk

    def _choose(self, name: str, index: int, needed: int) -> range:
        """The chunks that are needed, or more if those before them were all read. A rank that skips reads no more."""
        fetched, files = self._fetched[name], len({name, *(each for each, _ in self._chunks)})
        before = itertools.takewhile(fetched.__contains__, range(index - 1, index - 1 - 2 * self._per_request, -1))
        ahead = min(len(list(before)) // 2, self._room // (2 * files))
        count = min(max(needed, ahead), TRANSFERS * self._per_request, -(-self.size(name) // self._step) - index)
        for more in range(1, count):
            if (name, index + more) in self._chunks or (more >= needed and index + more in fetched):
                return range(index, index + more)
        return range(index, index + count)

    def _fetch(self, name: str, indices: range) -> None:
        def download(run: range) -> bytes:
            return (self._shards / name).read(run.start * self._step, min(run.stop * self._step, self.size(name)))

        runs = [indices[first : first + self._per_request] for first in range(0, len(indices), self._per_request)]
        for run, data in zip(runs, concurrently(self._shards, download, runs), strict=True):
            for place, index in enumerate(run):
                self._chunks[name, index] = data[place * self._step : (place + 1) * self._step]
        self._fetched[name].update(indices)


class _Download(io.RawIOBase):
    def __init__(self, chunk_at: Callable[[int], bytes]) -> None:
        self._chunk_at, self._offset = chunk_at, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        chunk = self._chunk_at(self._offset)
        buffer[: len(chunk)] = chunk
        return len(chunk)
