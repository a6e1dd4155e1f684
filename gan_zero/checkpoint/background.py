"""Runs a save on a thread, and sees to it that its failure is never missed."""

import atexit
import concurrent.futures.thread  # noqa: F401
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import ClassVar

from gan_zero.checkpoint.errors import CheckpointError
from gan_zero.comm.watcher import SAVE_THREAD

_log = logging.getLogger(__name__)


class BackgroundSave:
    """One save on a thread of its own. It is not a daemon, so the interpreter finishes the save before it exits."""

    unreported: ClassVar[list["BackgroundSave"]] = []

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._name = name
        self.error: BaseException | None = None
        self._lock = threading.Lock()
        self._follow_ups: list[Callable[[], None]] | None = []  # None once the thread has run them.
        self._thread = threading.Thread(target=self._run, args=(work,), name=SAVE_THREAD, daemon=False)
        self._thread.start()
        self.unreported.append(self)

    def after_success(self, action: Callable[[], None]) -> None:
        """Run `action` once the save has succeeded, which may be now or never."""
        with self._lock:
            if self._follow_ups is not None:
                self._follow_ups.append(action)
                return
        if self.error is None:
            action()

    def join(self) -> None:
        self._thread.join()

    def report(self) -> None:
        """After `join`, raise the save's failure if it had one."""
        self.unreported.remove(self)
        if self.error is not None:
            raise CheckpointError(self.describe()) from self.error

    @classmethod
    def join_all(cls) -> None:
        """Wait for every save of this process."""
        for save in list(cls.unreported):
            save.join()

    @classmethod
    def exit_if_any_failed(cls) -> None:
        """Wait for every save, and end the process with status 1 if one failed and nobody was told."""
        cls.join_all()
        if failures := [save.describe() for save in cls.unreported if save.error is not None]:
            try:
                print(*failures, sep="\n", file=sys.stderr, flush=True)
                sys.stdout.flush()
            finally:
                os._exit(1)  # An exit handler has no other way to change the exit status.

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            with self._lock:
                for action in self._follow_ups or ():
                    action()
                self._follow_ups = None
        except BaseException as error:
            self.error = error
            self._follow_ups = None
            _log.error("%s", self.describe())  # The next save may be hours away.

    def describe(self) -> str:
        """Return the message for a save that has failed."""
        return f"The background save to {self._name} failed. {self.error}"


# Handlers run last to first, so registering on import lets most others run before `os._exit`.
atexit.register(BackgroundSave.exit_if_any_failed)
# Thread pools refuse work before Python joins its threads, and an upload needs them. So this runs ahead of their hook.
threading._register_atexit(BackgroundSave.join_all)  # type: ignore[attr-defined]  # noqa: SLF001
os.register_at_fork(after_in_child=BackgroundSave.unreported.clear)
