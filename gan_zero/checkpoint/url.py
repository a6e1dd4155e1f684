"""A path on an object store, or on any other file system of fsspec's. Every call to fsspec is here."""

import contextlib
import dataclasses
import datetime
import errno
import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import fsspec

from gan_zero.checkpoint.errors import CheckpointError

_SCHEME = re.compile(r"(?!file://)([A-Za-z][\w+.:-]*)://")
# fsspec drops its clients in a forked process, such as a loader's worker. If that process collected one, it would take
# the client's sockets out of the event loop that it shares with its parent, whose next request would then time out.
_CLIENTS: set[Any] = set()


def is_url(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and _SCHEME.match(os.fspath(path)) is not None


def is_scheme(name: str) -> bool:
    return name in fsspec.available_protocols()


def is_unfit(url: str) -> bool:
    """Whether it is a web address or one of fsspec's chains, which may hold a file but not a checkpoint directory."""
    scheme = url.partition("://")[0]
    return "::" in scheme or scheme in ("http", "https")


class Stat(NamedTuple):
    st_size: int


@dataclasses.dataclass(frozen=True)
class Url:
    """It has the names of `pathlib.Path` where it does the same. It remembers no answer, and raises only `OSError`."""

    text: str
    _key: str = dataclasses.field(compare=False)
    _fs: Any = dataclasses.field(compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Url":
        scheme, _, rest = text.partition("://")
        if is_unfit(text):
            raise CheckpointError(
                f"Can't keep a checkpoint at {text}: a cache would hide new saves, and a web server can't be listed. "
                "Use the store's own URL, such as s3://bucket/last.ckpt."
            )
        text = f"{scheme}://{rest.rstrip('/')}"
        try:
            # Other file systems hand the options that they don't know to their connection.
            options = {"use_listings_cache": False} if fsspec.get_filesystem_class(scheme).async_impl else {}
            fs, key = fsspec.url_to_fs(text, **options)
        except Exception as error:
            raise CheckpointError(f"Can't open {text}: {error}") from error
        _CLIENTS.add(fs)
        return cls(text, str(PurePosixPath(key)), fs)  # Stores differ in what they make of "a//b" and "a/./b".

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}", f"{self._key}/{name}", self._fs)

    @property
    def name(self) -> str:
        return posixpath.basename(self._key)

    @property
    def parent(self) -> "Url":
        return Url(self.text.removesuffix(f"/{self.name}"), posixpath.dirname(self._key), self._fs)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self._key)[1]

    @property
    def is_object_store(self) -> bool:
        """These have buckets, take requests from many threads, and show an object whole or not at all.

        The file systems that fsspec calls synchronously, such as SFTP and HDFS, have directories and renames instead.
        """
        return self._fs.async_impl

    @property
    def is_bucket(self) -> bool:
        return "/" not in self._key

    def require_bucket(self) -> None:
        """A missing bucket would look like an empty one, or be created."""
        if self.is_object_store:
            try:
                with contextlib.suppress(PermissionError), self._asking() as fs:  # Access may be to one prefix alone.
                    fs.info(bucket := self._key.partition("/")[0])
            except FileNotFoundError:
                message = f'The bucket "{bucket}" of {self} does not exist. Create it, or check its name.'
                raise CheckpointError(message) from None

    def stat(self) -> Stat:
        with self._asking() as fs:
            return Stat(fs.size(self._key))

    def modified(self) -> datetime.datetime:
        """By the store's clock."""
        with self._asking() as fs:
            return fs.modified(self._key)

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def sizes(self) -> dict[str, int]:
        """Of the entries of this directory, by name, from one listing."""
        try:
            with self._asking() as fs:
                entries = fs.ls(self._key, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        paths = {entry["name"].strip("/"): entry["size"] for entry in entries}
        return {posixpath.basename(path): size for path, size in paths.items() if path != self._key.strip("/")}

    def glob(self, pattern: str) -> Iterator["Url"]:
        first, _, rest = pattern.partition("/")
        for name in fnmatch.filter(self.sizes(), first):
            yield from (self / name).glob(rest) if rest else [self / name]

    def read(self, start: int, stop: int) -> bytes:
        """In one request, so all from one version of the object. `stop` may be past the end."""
        with self._asking() as fs:
            return fs.cat_file(self._key, start=start, end=stop)

    def write_bytes(self, data: bytes) -> None:
        with self._asking() as fs:
            self._make_parent()
            fs.pipe_file(self._key, data)

    def write_at_once(self, data: bytes, scratch: "Url") -> None:
        """A kill leaves the old contents or the new, and perhaps a file at `scratch`."""
        if self.is_object_store:
            self.write_bytes(data)
            return
        scratch.write_bytes(data)
        with self._asking() as fs:
            fs.mv(scratch._key, self._key)  # noqa: SLF001

    @contextlib.contextmanager
    def streaming(self) -> Iterator[Callable[[memoryview], None]]:
        """Writes a file of any size, which appears only if the block succeeds."""

        def write(data: memoryview) -> None:
            with self._asking():
                file.write(data)

        with self._asking() as fs:
            self._make_parent()
            file = fs.open(self._key, "wb", autocommit=False)
        try:
            yield write
            with self._asking():
                file.close()
                file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.close()
            with contextlib.suppress(Exception):
                file.discard()
            raise

    def unlink(self) -> None:
        """If it exists."""
        with contextlib.suppress(FileNotFoundError), self._asking() as fs:
            fs.rm_file(self._key)

    def rmdir(self) -> None:
        """If it is empty, and the file system has directories."""
        if not self.is_object_store:
            with contextlib.suppress(OSError), self._asking() as fs:
                fs.rmdir(self._key)

    def refresh(self) -> None:
        """Drop the listings that are cached in the file system which the user and Lightning share."""
        fsspec.url_to_fs(self.text)[0].invalidate_cache()

    def _make_parent(self) -> None:
        if not self.is_object_store:
            self._fs.makedirs(posixpath.dirname(self._key), exist_ok=True)

    def _type(self) -> str | None:
        """fsspec's `exists` and `isfile` take any error, such as a lost connection, for a no."""
        try:
            with self._asking() as fs:
                return fs.info(self._key)["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Any]:
        self._fs.invalidate_cache()
        try:
            yield self._fs
        except OSError:
            raise
        except Exception as error:  # The clients have errors of their own, such as botocore's `NoCredentialsError`.
            raise OSError(errno.EIO, f"{type(error).__name__}: {error}") from error
