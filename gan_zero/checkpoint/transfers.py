"""Moves shard files to and from a store in few, large requests, several at a time."""

import collections
import contextlib
import errno
import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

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
    """Apply a function that makes requests to each item, on several threads if the store allows."""
    with ThreadPoolExecutor(SMALL_REQUESTS if store.is_object_store else 1) as pool:
        yield from pool.map(function, items)


@contextlib.contextmanager
def uploading(shards: Url) -> Iterator[Create]:
    """Give a function that makes files in `shards`. Each is built in memory, and goes up while the next is built."""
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


class StoreFiles:
    """The files of a shard directory on a store. Neighbouring chunks come in one request."""

    def __init__(self, shards: Url, chunk_bytes: int, world_size: int) -> None:
        self._shards, self._chunk_bytes = shards, chunk_bytes
        self._per_request = self.chunks_to_read_ahead = max(REQUEST_BYTES // chunk_bytes, 1)
        # A tensor may have a fragment in every rank's file, and the next tensor in the same chunks.
        self.chunks_to_cache = max(CACHE_BYTES // chunk_bytes, 2 * world_size)
        self._sizes: dict[str, int] | None = None

    def size(self, name: str) -> int:
        if self._sizes is None:
            self._sizes = self._shards.sizes()
        if name not in self._sizes:
            raise FileNotFoundError(errno.ENOENT, "No such file")
        return self._sizes[name]

    def read(self, name: str, indices: range) -> Iterator[bytearray]:
        step = self._chunk_bytes

        def download(run: range) -> bytes:
            return (self._shards / name).read(run.start * step, min(run.stop * step, self.size(name)))

        for batch in _split(indices, TRANSFERS * self._per_request):
            runs = _split(batch, self._per_request)
            for run, data in zip(runs, list(concurrently(self._shards, download, runs)), strict=True):
                for place in range(len(run)):
                    yield bytearray(memoryview(data)[place * step : (place + 1) * step])


def _split(indices: range, length: int) -> list[range]:
    return [indices[first : first + length] for first in range(0, len(indices), length)]
