"""The files in a folder or a zip, as one tree in which a zip is like any other folder."""

import io
import os
import threading
import zipfile
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import InputError
from .clutter import is_clutter

_UTF8_FLAG = 0x800
_LARGEST_MEMBER = 2**30  # bytes that are read of it, should a zip also hold a film
_ZIP_LOCK = threading.Lock()  # in Python 3.12.3, threads that share a ZipFile move each other's position


class Entry(NamedTuple):
    """A file on the disk, or a member of a zip."""

    name: str  # from the top of the tree, with forward slashes
    file: str
    member: str | None = None  # if `file` is a zip

    def __str__(self) -> str:
        return self.file if self.member is None else f"{self.file}/{self.member}"

    def open(self) -> IO[bytes]:
        if self.member is None:
            return open(self.file, "rb")
        with _ZIP_LOCK, _archive(self.file, os.getpid(), os.stat(self.file).st_mtime_ns).open(self.member) as member:
            return io.BytesIO(member.read(_LARGEST_MEMBER))


@lru_cache(maxsize=128)
def _archive(file: str, process: int, modified: int) -> zipfile.ZipFile:
    """Return an open zip. Each process has its own, since forked loaders would otherwise share a file position."""
    return zipfile.ZipFile(file)


def is_in_tree(path: Path, root: Path) -> bool:
    path, root = Path(os.path.realpath(path)), Path(os.path.realpath(root))
    return path.is_relative_to(root) and not is_clutter(path.relative_to(root).as_posix())


def list_tree(root: Path) -> list[Entry]:
    """Return the files under a folder or zip, sorted by name, without clutter and what lies in it."""
    return sorted(_folders(root) if root.is_dir() else _zip(str(root), ""))


def _folders(root: Path) -> Iterator[Entry]:
    """Lists each folder once, however many links lead to it, and by its own name if it has one in the tree."""
    top = Path(os.path.realpath(root))
    seen = set(map(str, top.parents))
    waiting = deque([(str(root), "", str(top))])
    while waiting:
        path, prefix, real = waiting.popleft()
        if real in seen:
            continue
        seen.add(real)
        for child in _children(path):
            name = prefix + child.name
            if is_clutter(name, top.name):
                continue
            if os.path.isdir(child):
                if child.is_symlink():
                    waiting.append((child.path, f"{name}/", os.path.realpath(child)))
                else:
                    waiting.appendleft((child.path, f"{name}/", os.path.join(real, child.name)))
            elif os.path.isfile(child) or not os.path.exists(child):  # the survey reports a link that leads nowhere
                yield from _zip(child.path, f"{name}/") if name.lower().endswith(".zip") else [Entry(name, child.path)]


def _children(path: str) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(path), key=lambda child: child.name)
    except OSError as error:
        raise InputError(
            f"Can't list {path}: {error.strerror}. Make it readable, or move it out of the data."
        ) from None


def _zip(file: str, prefix: str) -> Iterator[Entry]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"{file} can't be read as a zip ({error}). Copy it again, or move it out of the data."
        ) from None
    for member in members:
        name = _decoded(member).replace("\\", "/").removeprefix("./")
        if name.endswith("/") or not name or is_clutter(name):
            continue
        if name.lower().endswith(".zip"):
            raise InputError(f"{file} holds another zip, {name}, which can't be read in place. Unpack the outer one.")
        yield Entry(prefix + name, file, member.filename)


def _decoded(member: zipfile.ZipInfo) -> str:
    """Return a member's name.

    macOS and Info-ZIP write names in UTF-8 without saying so, and Python then reads them as code page 437.
    """
    try:
        return member.filename if member.flag_bits & _UTF8_FLAG else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename
