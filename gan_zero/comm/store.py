"""The process group's store, with a time limit on each call.

A store whose host is paused, or has vanished, blocks its callers for ever. So one thread makes all the calls.
"""

import json
import queue
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch.distributed as dist

from gan_zero.comm import threads

_GLANCE_SECONDS = 0.1
_ANSWER_SECONDS = 3.0


class SilentStoreError(RuntimeError):
    """It may yet answer. Any other `RuntimeError` means that its host has ended."""

    def __init__(self) -> None:
        super().__init__(
            "The store on rank 0's node has stopped answering: rank 0 is paused, or its node or the network is down."
        )


class Store:
    """Values are plain data."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._overdue: Future[Any] | None = None
        self._has_ended = False
        threads.start(_serve, self._calls)  # Not an executor, whose thread the interpreter would wait for at exit.
        weakref.finalize(self, self._calls.put, None).atexit = False

    def set(self, key: str, value: Any) -> None:
        self._call(self._store.set, key, json.dumps(value))

    def set_default(self, key: str, value: Any) -> Any:
        """The value that stands: the first that any rank has set."""
        return json.loads(self._call(self._store.compare_set, key, "", json.dumps(value)))

    def get(self, key: str) -> Any:
        """`None` if it has not been set."""
        return json.loads(self._call(self._store.get, key)) if self._call(self._store.check, [key]) else None

    def get_all(self, keys: list[str]) -> list[Any] | None:
        if not self._call(self._store.check, keys):
            return None
        return [json.loads(each) for each in self._call(self._store.multi_get, keys)]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._has_ended:  # Torch would print a stack trace for each further call.
            raise RuntimeError("The store's host has ended.")
        if self._overdue is not None and not self._overdue.done():
            raise SilentStoreError
        future: Future[Any] = Future()
        self._calls.put((future, function, arguments))
        for _ in range(int(_ANSWER_SECONDS / _GLANCE_SECONDS)):  # Counted, as this process may itself be paused.
            if wait([future], _GLANCE_SECONDS).done:
                self._has_ended = isinstance(future.exception(), dist.DistNetworkError)
                return future.result()
        self._overdue = future
        raise SilentStoreError


def _serve(calls: "queue.SimpleQueue[Any]") -> None:
    for future, function, arguments in iter(calls.get, None):
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
