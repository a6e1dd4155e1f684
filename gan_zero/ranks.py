"""Agreement between ranks that fails with names instead of hanging.

Everything here goes through the default process group's key-value store, never through its collectives. A collective
that only some ranks enter blocks for half an hour and then leaves the group unusable; a roll call on the store can give
up early, say who is missing, and be followed by another.
"""

import contextlib
import json
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist

from gan_zero.roll_call import Call, RollCall, Watch, heartbeat

_MESSAGE_CHARACTERS = 4000  # Of another rank's error: every rank receives every rank's.


class CollectiveError(RuntimeError):
    """Ranks failed to do something together. `missing` lists those that never arrived, or died."""

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = tuple(missing)


class Ranks:
    """The ranks of the default process group, or this process alone if there is none.

    Instances hold only their settings, so any two take part in the same roll calls. Calls from the main thread meet the
    other ranks' main threads, and calls from any other thread meet their other threads; see also `pinned`.
    """

    def __init__(self, timeout: float = 60.0) -> None:
        if not timeout > 0:
            raise ValueError(f"The collective timeout must be a positive number of seconds, not {timeout!r}.")
        self.timeout = timeout

    @property
    def rank(self) -> int:
        return dist.get_rank() if _has_group() else 0

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if _has_group() else 1

    def meet(self, what: str, value: Any = None) -> list[Any]:
        """Wait for all ranks to arrive for `what`, and return each one's small, JSON-able `value` in rank order.

        Raises `CollectiveError` if some are not there within the timeout, or came for something else.
        """
        call = Call(self.rank, what, value, level=2 * _open_blocks.count)
        if self.world_size == 1:
            return [json.loads(json.dumps(value))]
        deadline = time.monotonic() + self.timeout
        with _store_errors(what):
            calls = self._roll_call().attend(call, lambda: time.monotonic() > deadline)
        if missing := self._missing(calls):
            raise CollectiveError(
                f"{name_ranks(missing).capitalize()} did not reach {what} within {self.timeout:g} s "
                f"({_who_called_what(calls)}). It is collective: call {what} on every rank, not only under a "
                "condition such as `if rank == 0`. If a rank was merely slow, raise `collective_timeout`.",
                missing,
            )
        _require_same_call(calls)
        return [call.value for call in calls]

    @contextlib.contextmanager
    def together(self, what: str, *, error_type: Callable[[str], Exception] = CollectiveError) -> Iterator[None]:
        """Run a block on all ranks, and leave it only when all have finished.

        A rank on which the block raised gets its own exception, and the others an `error_type` that quotes it. The
        block may take any time: the timeout applies to entering it, and to a rank whose heartbeat has stopped.
        """
        if self.world_size == 1:
            yield
            return
        with _store_errors(what):
            store = self._roll_call().store
            store.add(f"heartbeat/{self.rank}", 1)  # The key must exist before anyone reads it.
        self.meet(what)
        level = 2 * _open_blocks.count + 1
        with heartbeat(store, self.rank, self.timeout):
            _open_blocks.count += 1
            try:
                yield
            except Exception as error:
                # With a rank known to be missing, another roll call would only wait for it again.
                if not (isinstance(error, CollectiveError) and error.missing):
                    with contextlib.suppress(CollectiveError):
                        self._finish(what, level, f"{type(error).__name__}: {error}"[:_MESSAGE_CHARACTERS])
                raise
            finally:
                _open_blocks.count -= 1
            if failures := _describe_failures(self._finish(what, level, None)):
                raise error_type(f"{what} failed on {failures}")

    def pinned(self, channel: str) -> "Ranks":
        """These ranks, for a thread that meets only its like on `channel` and may outlive the process group."""
        return _PinnedRanks(self, channel)

    def _finish(self, what: str, level: int, failure: str | None) -> list[Call]:
        """The roll call that ends a `together` block."""
        call = Call(self.rank, f"the end of {what}", None, level, failure)
        with _store_errors(what):
            roll_call = self._roll_call()
            watch = Watch(roll_call.store, self.world_size, self.timeout, failure)
            while True:
                calls = roll_call.attend(call, watch.someone_is_silent)
                if missing := self._missing(calls):
                    silent = watch.silent(self.timeout / 2).intersection(missing) or missing
                    failures = _describe_failures(calls)
                    also = f" It also failed on {failures}" if failures else ""
                    raise CollectiveError(
                        f"{name_ranks(silent).capitalize()} gave no sign of life for {self.timeout:g} s during {what}. "
                        f"Look in its log for a crash or a kill.{also}",
                        sorted(silent),
                    )
                # Ranks at a roll call inside this block are raising now, and will come here next.
                levels = {other.level for other in calls}
                if len(levels) == 1 or level != min(levels):
                    _require_same_call(calls)
                    return calls

    def _missing(self, calls: list[Call]) -> list[int]:
        return sorted(set(range(self.world_size)) - {call.rank for call in calls})

    def _roll_call(self) -> RollCall:
        channel = "main" if threading.current_thread() is threading.main_thread() else "background"
        return RollCall(dist.PrefixStore(f"gan_zero/{channel}", _connection()), self.world_size, self.timeout)


class _PinnedRanks(Ranks):
    def __init__(self, ranks: Ranks, channel: str) -> None:
        super().__init__(ranks.timeout)
        self._rank, self._world_size = ranks.rank, ranks.world_size
        if self._world_size > 1:
            # On rank 0 the store's server lives only as long as the original store.
            self._original = dist.distributed_c10d._get_default_store()
            self._store = dist.PrefixStore(f"gan_zero/pinned/{channel}", _connection())

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    def _roll_call(self) -> RollCall:
        return RollCall(self._store, self._world_size, self.timeout)


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in words, such as "rank 1" or "ranks 0, 2, 4-7"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(parts)}"


def _require_same_call(calls: list[Call]) -> None:
    if len({(call.what, call.level) for call in calls}) == 1:
        return
    if failures := _describe_failures(calls):
        raise CollectiveError(f"Stopped by a failure on {failures}")
    raise CollectiveError(
        f"The ranks are out of step: {_who_called_what(calls)}. "
        "Make the same collective calls, in the same order, on every rank."
    )


def _group(pairs: Iterable[tuple[str, int]]) -> list[tuple[str, str]]:
    ranks: dict[str, list[int]] = {}
    for text, rank in pairs:
        ranks.setdefault(text, []).append(rank)
    return [(name_ranks(group), text) for text, group in ranks.items()]


def _who_called_what(calls: list[Call]) -> str:
    return "; ".join(f"{ranks} reached {what}" for ranks, what in _group((call.what, call.rank) for call in calls))


def _describe_failures(calls: list[Call]) -> str:
    groups = _group((call.failure, call.rank) for call in calls if call.failure)
    return "\nand on ".join(f"{ranks}: {failure}" for ranks, failure in groups[:4])


@contextlib.contextmanager
def _store_errors(what: str) -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise CollectiveError(
            f"Lost the process group's store during {what}: rank 0, or the launcher that hosts the store, has ended. "
            f"If it finished normally, call {what} on every rank. If not, look in its log.",
            missing=[0],
        ) from error


class _OpenBlocks(threading.local):
    count = 0


_open_blocks = _OpenBlocks()
_connections: "weakref.WeakKeyDictionary[Any, dist.Store]" = weakref.WeakKeyDictionary()
_connections_lock = threading.Lock()


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _connection() -> dist.Store:
    """Our own connection to the default group's store: torch blocks its one while it sets up a communicator."""
    with _connections_lock:
        if dist.group.WORLD not in _connections:
            store: Any = dist.distributed_c10d._get_default_store()
            _connections[dist.group.WORLD] = store.clone()
        return _connections[dist.group.WORLD]
