"""Results that are slow to compute and safe to delete."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError


def cache_path(name: str, *key: object) -> Path:
    """A file named for everything that its contents depend on."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gan_zero_stylegan"
    return root / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}-{name}"


def file_version(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


@contextmanager
def writing(path: Path, fix: str = "Set XDG_CACHE_HOME to a writable folder.") -> Iterator[Path]:
    """Yields a temporary path, and renames it at the end, so that no process reads half a file."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
    except OSError as error:
        raise InputError(f"Can't write to {path.parent}: {error.strerror}. {fix}") from None
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
