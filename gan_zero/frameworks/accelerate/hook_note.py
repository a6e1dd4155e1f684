"""Ties the files that save hooks write into a folder to the checkpoint that is committed there after them."""

import contextlib
import secrets
from collections.abc import Iterator

from gan_zero.checkpoint.errors import CheckpointError, as_checkpoint_error, cancelled_save
from gan_zero.checkpoint.manifest import read_start
from gan_zero.checkpoint.paths import PathLike, locate, refuse_flattened_url, revalidate
from gan_zero.checkpoint.storage import atomic_file
from gan_zero.checkpoint.url import Url

_NAME_BYTES = 16


class HookNote:
    """A file with a random name for the last save that ran its hooks in the folder. The checkpoint holds that name too.

    Hooks write over their old files, so if the two names differ, the folder may mix two saves. Only rank 0 uses it.
    """

    KEY = "hook_note"  # In the checkpoint's `extra`.

    def __init__(self, folder: PathLike) -> None:
        self._path = locate(folder) / ".gan-zero-hooks"
        self._name: str | None = None

    def begin(self) -> None:
        """Write a new name, before any rank's hook runs."""
        if not isinstance(self._path, Url):
            refuse_flattened_url(self._path.parent)
        self._name = secrets.token_hex(_NAME_BYTES // 2)
        with atomic_file(self._path, overwrite=True) as file:
            file.write(self._name.encode())

    def confirm(self) -> str | None:
        """Return the name for the checkpoint, after the hooks. A save without hooks keeps the name that it finds."""
        found = self._read()
        if self._name not in (None, found):
            self.begin()  # These hooks may have written over the other job's files, so its checkpoint must not match.
            raise cancelled_save(self._path.parent)
        return found

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Mark the folder while a block puts accelerate's own files in it. They hold no name, so then it has none."""
        self.confirm()
        self.begin()
        yield
        self._path.unlink()

    def require(self, name: str | None) -> None:
        """Raise if hooks have run in the folder since the save that has this name."""
        if self._read() not in (None, name):
            raise CheckpointError(
                f"A save to {self._path.parent} ran its hooks and did not finish, so its files may be cut, or from "
                f"another save than the rest. Load another checkpoint. To load this one as it is, delete {self._path}."
            )

    def _read(self) -> str | None:
        with as_checkpoint_error("read", self._path):
            revalidate(self._path)
            return read_start(self._path, _NAME_BYTES).decode(errors="replace") if self._path.is_file() else None
