"""A path on an object store, or on any other file system of fsspec's. Every call to fsspec is made from here."""

import contextlib
import dataclasses
import datetime
import errno
import fnmatch
import os
import posixpath
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import fsspec

from gan_zero.checkpoint import clients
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


class ChangedError(OSError):
    """A write through `Url.if_unchanged` failed, because the object has changed."""


class Stat(NamedTuple):
    """The one field of `os.stat_result` that a store gives."""

    st_size: int


@dataclasses.dataclass(frozen=True)
class Url:
    """A path on a store, with the names of `pathlib.Path` where it does the same.

    It caches nothing, and raises only `OSError`.
    """

    text: str
    _key: str = dataclasses.field(compare=False)
    _fs: Any = dataclasses.field(compare=False, repr=False)
    _condition: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Url":
        """Check a URL, and connect to its store."""
        scheme, _, rest = text.partition("://")
        if is_unfit(text):
            raise CheckpointError(
                f"Can't keep a checkpoint at {text}: a cache would hide new saves, and a web server can't be listed. "
                "Use the store's own URL, such as s3://bucket/last.ckpt."
            )
        if ".." in rest.split("/"):
            raise CheckpointError(f'{text} has "..", which a store takes for a name. Write the URL without it.')
        text = f"{scheme}://{rest.rstrip('/')}"
        try:
            fs, key = fsspec.url_to_fs(text, **clients.options(fsspec.get_filesystem_class(scheme)))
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
        """Whether it has buckets, takes requests from many threads, and shows an object whole or not at all.

        The file systems that fsspec calls synchronously, such as SFTP and HDFS, have directories and renames instead.
        """
        return self._fs.async_impl

    @property
    def is_bucket(self) -> bool:
        return "/" not in self._key

    def require_bucket(self) -> None:
        """Raise if the store says that the bucket is missing. It would look like an empty one, or be created.

        Credentials for one container or prefix may not ask, and each client reports that in its own way. So any other
        error is left for the next request to raise.
        """
        if not self.is_object_store:
            return
        try:
            with self._request() as fs:
                try:
                    fs.info(self._bucket)
                except FileNotFoundError:  # gcsfs also says so of an empty bucket whose settings it may not read.
                    fs.ls(self._bucket)
        except FileNotFoundError:
            message = f'The bucket "{self._bucket}" of {self} does not exist. Create it, or check its name.'
            raise CheckpointError(message) from None
        except OSError:
            pass

    def require_whole_writes(self) -> None:
        """Raise if the bucket is missing, or if an upload that is cut short would replace a good object there."""
        self.require_bucket()
        with self._request() as fs:
            if clients.writes_in_place(fs, self._bucket):
                raise CheckpointError(
                    f"Can't write {self}: in a zonal bucket, or under `rcu_rapid_write`, an upload replaces the old "
                    "file before the new one is whole. Use a regional bucket, without that option."
                )

    def stat(self) -> Stat:
        with self._request() as fs:
            return Stat(fs.size(self._key))

    def modified(self) -> datetime.datetime:
        """Return the time of the last write, by the store's clock."""
        with self._request() as fs:
            return fs.modified(self._key)

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def sizes(self) -> dict[str, int]:
        """Return the size of each entry of this directory, by name, from one listing."""
        try:
            with self._request() as fs:
                entries = clients.list_directory(fs, self._key)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        paths = {entry["name"].strip("/"): entry["size"] for entry in entries}
        return {posixpath.basename(path): size for path, size in paths.items() if path != self._key.strip("/")}

    def glob(self, pattern: str) -> Iterator["Url"]:
        first, _, rest = pattern.partition("/")
        for name in fnmatch.filter(self.sizes(), first):
            yield from (self / name).glob(rest) if rest else [self / name]

    def read(self, start: int, stop: int) -> bytes:
        """Return a range of bytes from one request, and so from one version of the object.

        `stop` may be past the end.
        """
        with self._request() as fs:
            return fs.cat_file(self._key, start=start, end=stop)

    def if_unchanged(self) -> "Url":
        """Return this path, such that `write_bytes` raises `ChangedError` if the object has changed since this call.

        A store that has no conditional writes, or ignores them, replaces the object all the same.
        """
        return dataclasses.replace(self, _condition=clients.if_unchanged(self._fs, self._info()))

    def write_bytes(self, data: bytes) -> None:
        """Upload a whole object, under the condition of `if_unchanged` if this path has one."""
        try:
            with self._request() as fs:
                self._make_parent()
                fs.pipe_file(self._key, data, **self._condition)
        except OSError as error:
            if self._condition and self.if_unchanged()._condition != self._condition:  # noqa: SLF001
                raise ChangedError(f"{self} has changed") from error
            if not self._condition or not clients.refuses_conditions(error):
                raise
            dataclasses.replace(self, _condition={}).write_bytes(data)

    def write_at_once(self, data: bytes, scratch: "Url") -> None:
        """Write so that a kill leaves the old contents or the new, and perhaps a file at `scratch`."""
        if self.is_object_store:
            self.write_bytes(data)
        else:
            scratch.write_bytes(data)
            self._replace_with(scratch)

    @contextlib.contextmanager
    def streaming(self) -> Iterator[Callable[[memoryview], None]]:
        """Write a file of any size, which appears only if the block succeeds.

        fsspec's `autocommit=False` can't do this, because adlfs and others ignore it.
        """

        def write(data: memoryview) -> None:
            with self._request():
                file.write(data)

        target = self if self.is_object_store else self.parent / f".gan-zero-{secrets.token_hex(8)}.tmp"
        with self._request() as fs:
            self._make_parent()
            file = fs.open(target._key, "wb")  # noqa: SLF001
        try:
            yield write
            with self._request():
                file.close()
            if target is not self:
                self._replace_with(target)
        except BaseException:
            with contextlib.suppress(Exception):
                if target is self:
                    file.closed = True  # Closing would publish the cut file, and a file closes when it is collected.
                    file.discard()
                else:
                    file.close()
                    target.unlink()
            raise

    def unlink(self) -> None:
        """Delete the file, if it exists."""
        with contextlib.suppress(FileNotFoundError), self._request() as fs:
            fs.rm_file(self._key)

    def rmdir(self) -> None:
        """Delete the directory, if it is empty and the file system has directories."""
        if not self.is_object_store:
            with contextlib.suppress(OSError), self._request() as fs:
                fs.rmdir(self._key)

    def refresh(self) -> None:
        """Drop the listings that are cached in the file system which the user and Lightning share."""
        fsspec.url_to_fs(self.text)[0].invalidate_cache()

    def _make_parent(self) -> None:
        if not self.is_object_store:
            self._fs.makedirs(posixpath.dirname(self._key), exist_ok=True)

    def _replace_with(self, source: "Url") -> None:
        with self._request() as fs:
            fs.mv(source._key, self._key)  # noqa: SLF001

    @property
    def _bucket(self) -> str:
        return self._key.partition("/")[0]

    def _type(self) -> str | None:
        return None if (info := self._info()) is None else info["type"]

    def _info(self) -> dict[str, Any] | None:
        """Return fsspec's details, or None only for a missing path. fsspec's `exists` takes any error for a no."""
        try:
            with self._request() as fs:
                return fs.info(self._key)
        except (FileNotFoundError, NotADirectoryError):
            return None

    @contextlib.contextmanager
    def _request(self) -> Iterator[Any]:
        """Give the client with its cache cleared, and raise any of its errors as an `OSError`."""
        self._fs.invalidate_cache()
        try:
            yield self._fs
        except OSError:
            raise
        except Exception as error:  # The clients have errors of their own, such as botocore's `NoCredentialsError`.
            raise OSError(errno.EIO, f"{type(error).__name__}: {error}") from error
