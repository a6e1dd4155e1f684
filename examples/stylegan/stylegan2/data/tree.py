"""The files in a folder or a zip, as one tree in which a zip is like any other folder."""

import io
import os
import threading
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import InputError

_UTF8_FLAG = 0x800
_LARGEST_MEMBER = 2**30  # bytes that are read of it, should a zip also hold a film
_ZIP_LOCK = threading.Lock()  # in Python 3.12.3, threads that share a ZipFile move each other's position


class Entry(NamedTuple):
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
    """One for each process: forked loaders would otherwise share a file position."""
    return zipfile.ZipFile(file)


def _hidden(part: str) -> bool:
    return (part.startswith(".") and part != ".") or part == "__MACOSX"


def is_in_tree(path: Path, root: Path) -> bool:
    path, root = path.resolve(), root.resolve()
    return path.is_relative_to(root) and not any(map(_hidden, path.relative_to(root).parts))


def list_tree(root: Path) -> list[Entry]:
    """Sorted by name, without dot-files and what lies in dot-folders."""
    return sorted(_folder(root, "", {root.resolve()}) if root.is_dir() else _zip(str(root), ""))


def _folder(path: Path, prefix: str, parents: set[Path]) -> Iterator[Entry]:
    try:
        children = [child for child in os.scandir(path) if not _hidden(child.name)]
    except OSError as error:
        raise InputError(
            f"Can't list {path}: {error.strerror}. Make it readable, or move it out of the data."
        ) from None
    for child in children:
        if child.is_dir():
            target = Path(child.path).resolve()
            if target not in parents:  # a link back up the tree
                yield from _folder(Path(child.path), f"{prefix}{child.name}/", parents | {target})
        elif child.name.lower().endswith(".zip"):
            yield from _zip(child.path, f"{prefix}{child.name}/")
        elif child.is_file() or child.is_symlink():
            yield Entry(prefix + child.name, child.path)


def _zip(file: str, prefix: str) -> Iterator[Entry]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, OSError) as error:
        raise InputError(
            f"{file} can't be read as a zip ({error}). Copy it again, or move it out of the data."
        ) from None
    for member in members:
        name = _decoded(member).replace("\\", "/").removeprefix("./")
        if name.endswith("/") or not name or any(map(_hidden, name.split("/"))):
            continue
        if name.lower().endswith(".zip"):
            raise InputError(f"{file} holds another zip, {name}, which can't be read in place. Unpack the outer one.")
        yield Entry(prefix + name, file, member.filename)


def _decoded(member: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write names in UTF-8 without saying so, and Python then reads them as code page 437."""
    try:
        return member.filename if member.flag_bits & _UTF8_FLAG else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename
