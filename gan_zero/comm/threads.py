"""The watcher's threads, which must never keep a process from exiting."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any


def start(target: Callable[..., Any], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="gan_zero liveness", daemon=True)
    with contextlib.suppress(RuntimeError):  # From Python 3.12 on, once the interpreter is exiting.
        thread.start()
    return thread
