"""The watcher's threads, which must never keep a process from exiting, and the one that must: a save's."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

SAVING = "gan-zero-save"  # The name of a background save's thread.


def is_saving() -> bool:
    return any(thread.name == SAVING for thread in threading.enumerate())


def start(target: Callable[..., Any], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="gan_zero liveness", daemon=True)
    with contextlib.suppress(RuntimeError):  # From Python 3.12 on, once the interpreter is exiting.
        thread.start()
    return thread
