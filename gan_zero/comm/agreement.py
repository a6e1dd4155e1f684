"""The one agreement between ranks: each says what it is about to do, and all learn whether that is the same.

Collectives that don't match hang, abort the process, or mix up two tensors of equal size. An agreement can't mismatch,
because every rank first sends a message of fixed size. It runs over gloo, so it never waits for the device.

A round has up to three parts, and the first tells every rank which of the others follow:

1. The header: a tag for what the rank is doing, digests of its value and its history, and its mask if that is short.
2. A vote, if any rank may leave. A rank whose time is up, or that gets Ctrl-C, queues "I have left" behind its header
   and raises. Those who come later read that, and begin a new round.
3. The calls, values or long masks themselves, only if the ranks' differ.

Ranks at different calls raise, unless a call is optional or is a read. The optional call gives way, all ranks run the
read, and the rest begin a new round.
"""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
import math
import operator
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gan_zero import activity
from gan_zero.comm import backends
from gan_zero.comm.calls import (
    IN_A_PASS,
    STUCK,
    Call,
    advise,
    disagreement,
    first_to_serve,
    giving_way,
    has_stray_collective,
    must_catch_up,
    not_served,
)
from gan_zero.comm.errors import CollectiveError, did_not_reach, is_timeout, name_ranks
from gan_zero.comm.servers import Servers
from gan_zero.comm.trace import Trace, TracedCollective
from gan_zero.comm.tree import Tree, Wait
from gan_zero.comm.watcher import MAIN, Series, Watcher

# The bits of a header. A tag or digest is followed by its complement, so that their union shows any difference.
_MAY_LEAVE, _HAS_LEFT, _IS_LONG = 1, 2, 4
_WIDTH, _HISTORY_WIDTH = 64, 32
_TAG, _DIGEST, _HISTORY, _MASK = 8, 136, 264, 328
_HEADER_BYTES, _VOTE_BYTES = 128, 1
_POLL = datetime.timedelta(milliseconds=50)
# To find that a rank has followed the trace alone can take seconds. If it does so often, agreements cost less.
_BACKWARDS_AFTER_A_STALL = 200
_AGAIN = object()  # The result of a round after which this rank must begin another.


class Agreement:
    """A series of rounds on one tree. One thread at a time may use it, beside the watcher's `answer`."""

    def __init__(self, name: str, tree: Tree, watcher: Watcher) -> None:
        self.name, self.tree, self._watcher = name, tree, watcher
        self.trace = watcher.trace if name == MAIN else Trace({}, lambda: None)
        self.servers, self.open_blocks = Servers(), 0
        self._histories_differ = self._is_reconciling = False
        self._alone_at: dict[str, int] | None = None  # The counts of collectives when another rank was found stuck.
        self._lock = threading.Lock()
        self._mismatch: str | None = None  # The error for collectives that were started, and don't match.
        self._rank, self._size, self._rounds = watcher.rank, watcher.size, watcher.heartbeats.rounds
        self._rounds[name] = self._first_round = 0
        self._series = watcher.series[name] = Series(name, tree, self.answer)

    def reach(self, call: Call, payload: int | bytes = 0, *, in_pass: bool = False) -> Any:
        """Wait until all ranks are at this call, and serve their reads meanwhile.

        Returns the union of their masks, or the values that they pickled. It returns `None` for an optional call or a
        read that not all ranks have made.
        """
        # A rank that is stuck in a collective stays there until this one enters it, so its watcher is asked only once.
        if self._alone_at is not None and call.priority is not None and call.request is None and not call.only_serves:
            if self._alone_at == backends.count_collectives():
                return None
            self._alone_at = None
        while callable(result := self._wait_for_all(call, payload)):
            result()
            if call.collectives is not None:  # Serving has queued some.
                call = dataclasses.replace(call, collectives=self.trace.count_others())
        if result is None:
            return None
        self.trace.confirm(ends_pass=not in_pass)
        self.servers.count_from(self._rounds[self.name])
        if self.name == MAIN:
            self._watcher.after_agreement()
        if self._histories_differ and not self._is_reconciling:
            self.trace.suspend(1)
            if call.request is None and not call.is_last:
                self._reconcile(call.level)
        return result

    @contextlib.contextmanager
    def in_block(self) -> Iterator[None]:
        """A context in which this rank's calls are one block deeper. See `Call.level`."""
        self.open_blocks += 1
        try:
            yield
        finally:
            self.open_blocks -= 1

    def resync(self) -> None:
        """Do `Trace.resync`."""
        with self._lock:
            self.trace.resync()

    def follow(self, accepts: Callable[[TracedCollective], bool]) -> TracedCollective | None:
        """Return the collective that all ranks expect, if this one accepts it. The caller must then start it."""
        self._watcher.before_collective()
        with self._lock:
            return self.trace.follow(accepts)

    def answer(self, rounds: int, is_ahead: bool) -> None:
        """Take part in the round after `rounds` on behalf of the training thread. The watcher calls this.

        That thread is stuck: in a traced collective if it `is_ahead`, and otherwise in a barrier or the like.
        """
        with self._lock:
            if self._rounds[self.name] != rounds:
                return
            call = Call(IN_A_PASS, 2 * self.open_blocks) if is_ahead else Call(STUCK)
            self._series.what = call.what
            try:
                self._attempt(dataclasses.replace(call, collectives=self.trace.count_others()), 0, None)
            except CollectiveError as error:
                self._watcher.exit_under_nccl(str(error))
                if self._mismatch is not None:
                    gloo = [each for each in backends.watched().values() if not backends.is_nccl(each)]
                    self._watcher.abort_collectives(gloo, str(error))
            finally:
                self._series.what = None

    def lost(self, error: RuntimeError, call: Call, series: str) -> CollectiveError:
        """The error for a connection that has closed, in any collective. Under NCCL, training ends the process.

        Ranks that have no connection to the lost one learn of it from ours, which this closes.
        """
        if is_timeout(error):
            self._watcher.record_timeout(series)
        self.tree.disconnect()
        if self.name == MAIN:
            self._watcher.disconnect_subgroups()
        if self._mismatch is not None or call.only_serves:
            return CollectiveError(self._mismatch or str(error))
        if (found := self._watcher.diagnose()).has_exited:
            alone = f"If no rank failed, call {call.what} on every rank: it is collective."
            found = found.followed_by(advise([call.what]) if call.timeout is None else alone)
        during = "while" if call.timeout is call.max_silence is None else "during"
        message = f"Rank {self._rank} lost another rank {during} {call.what}. {found.text}"
        if self.name == MAIN:
            self._watcher.exit_under_nccl(message)
        return CollectiveError(message, found.ranks)

    def _wait_for_all(self, call: Call, payload: int | bytes) -> Any:
        """Run rounds until one has a result. That may be a function, which serves another rank's read."""
        deadline = None if call.timeout is None else time.monotonic() + call.timeout
        if self.name == MAIN:
            self._watcher.before_collective()
        with activity.waiting("agree") if self.name == MAIN else contextlib.nullcontext(), self._lock:
            self._series.what, self._first_round = call.what, self._rounds[self.name] + 1
            try:
                self.trace.resync()
                while (result := self._attempt(call, payload, deadline)) is _AGAIN:
                    self.trace.resync()
            finally:
                self._series.what = None
        return result

    def _reconcile(self, level: int) -> None:
        """Make the state of the servers alike on all ranks again. Collective."""
        call = Call("catching up with the other ranks", level)
        self._is_reconciling = True
        try:
            self.servers.reconcile(lambda servers: self.reach(call, pickle.dumps(servers), in_pass=True))
        finally:
            self._is_reconciling = False
        self.trace.history = 0

    def _attempt(self, call: Call, payload: int | bytes, deadline: float | None) -> Any:
        """Run one round. Returns `_AGAIN` if this rank should wait on, as the others have left or will raise."""
        try:
            return self._round(call, payload, deadline)
        except CollectiveError:
            raise
        except RuntimeError as error:
            raise self.lost(error, call, self.name) from error

    def _round(self, call: Call, payload: int | bytes, deadline: float | None) -> Any:
        self._rounds[self.name] += 1
        wait = _wait if call.max_silence is None else functools.partial(self._wait_while_alive, call, call.max_silence)
        header = _pack(call.tag(self.trace.traced, len(self.trace.failed_backwards)), payload)
        header |= _with_complement(self.trace.history % 2**_HISTORY_WIDTH, _HISTORY_WIDTH) << _HISTORY
        if deadline is None:
            header = self.tree.union(header, _HEADER_BYTES, wait)
        else:
            header = self.tree.union(
                header | _MAY_LEAVE, _HEADER_BYTES, functools.partial(self._wait_until, call, deadline)
            )
        if header & _MAY_LEAVE and self.tree.union(0, _VOTE_BYTES, wait) & _HAS_LEFT:
            return _AGAIN
        if _differs(header >> _TAG):
            return self._handle_mismatch(call, wait)
        self._histories_differ = _differs(header >> _HISTORY, _HISTORY_WIDTH)
        if isinstance(payload, bytes):
            return self._values(payload, wait) if _differs(header >> _DIGEST) else [pickle.loads(payload)] * self._size
        if not header & _IS_LONG:
            return header >> _MASK
        return self.tree.merge(payload, _union, wait) if _differs(header >> _DIGEST) else payload

    def _values(self, pickled: bytes, wait: Wait) -> list[Any]:
        """Return every rank's value. Each distinct one travels once, with a mask of the ranks that have it."""
        values: list[Any] = [None] * self._size
        for each, ranks in self.tree.merge({pickled: 1 << self._rank}, _holders, wait).items():
            value = pickle.loads(each)
            while ranks:
                values[rank := ranks.bit_length() - 1] = value
                ranks ^= 1 << rank
        return values

    def _handle_mismatch(self, call: Call, wait: Wait) -> object:
        """Exchange the ranks' different calls, and raise, or return what `_wait_for_all` does, or `_AGAIN`."""
        expected = None if (collective := self.trace.expected()) is None else collective.what
        recent = self._watcher.recent_error() if self.name == MAIN else None
        traced, failed = self.trace.traced, tuple(self.trace.failed_backwards)
        call = dataclasses.replace(call, recent_error=recent, traced=traced, failed_backwards=failed, expected=expected)
        call = dataclasses.replace(call, last_reduction=self.trace.last_reduction)
        calls: list[Call] = self._values(pickle.dumps(call), wait)
        if yielding := giving_way(calls):
            if call in yielding and any(other.what == STUCK for other in calls):
                self._alone_at = backends.count_collectives()
            return None if call in yielding else _AGAIN
        self.trace.note(self._rank)  # The ranks may now hold different weights.
        furthest, is_uneven = max(other.traced for other in calls), must_catch_up(calls)
        self.trace.suspend(_BACKWARDS_AFTER_A_STALL if is_uneven else 1)
        if is_uneven:
            self.trace.request_resync(furthest, None)
            return _AGAIN
        if (read := first_to_serve(calls)) is not None:
            return self._begin_read(call, read, calls, wait)
        urgencies = {other.urgency for other in calls}
        raising = [other for other in calls if len(urgencies) == 1 or other.urgency > min(urgencies)]
        error = disagreement(call, calls) if call in raising else None
        if has_stray_collective(calls):
            if error is not None:
                self._watcher.exit_under_nccl(str(error))
                self._watcher.is_diagnosed, self._mismatch = True, str(error)
        # If only the ranks that are furthest behind raise, they may yet come back to the trace.
        elif max(other.traced for other in raising) > min(other.traced for other in calls) or (
            raising == calls and all(other.what != STUCK for other in calls)
        ):
            self.trace.request_resync(furthest, error)
            return _AGAIN
        if error is not None:
            raise error
        return _AGAIN

    def _begin_read(self, call: Call, read: Call, calls: list[Call], wait: Wait) -> Callable[[], object] | None:
        """Return the function that serves a read, or `None` if the read is this rank's own."""
        assert read.request is not None
        is_own = call.request is not None and call.key == read.key
        serve = None if is_own else self.servers.prepare(read.request)
        if self.tree.union(not is_own and serve is None, _VOTE_BYTES, wait):
            raise not_served(read, calls)
        return serve

    def _wait_until(self, call: Call, deadline: float, work: Any) -> None:
        """Wait for an exchange, but leave the round and raise if a rank has not arrived by the deadline."""
        try:
            if math.isfinite(deadline) and not _ends_soon(work):
                self._watcher.heartbeats.publish()  # Or a rank with less time left may name this one.
            while not _ends_soon(work):
                if time.monotonic() > deadline and (missing := self._watcher.late_ranks(self.name, self._first_round)):
                    arrived = name_ranks(set(range(self._size)) - set(missing))
                    raise did_not_reach(missing, call.what, f" within {call.timeout:g} s ({arrived} reached it)")
        except BaseException:  # Ctrl-C too, or this header would stand for this rank in the others' next round.
            with contextlib.suppress(RuntimeError):
                self.tree.leave(_MAY_LEAVE | _HAS_LEFT, _VOTE_BYTES)
            raise
        work.wait()

    def _wait_while_alive(self, call: Call, seconds: float, work: Any) -> None:
        """Wait for an exchange, but raise if a rank has been silent for that long."""
        while not _ends_soon(work):
            if silent := self._watcher.silent_ranks(seconds):
                raise CollectiveError(
                    f"{name_ranks(silent).capitalize()} gave no sign of life for {seconds:g} s before {call.what}. "
                    "Look in its log for a crash or a kill.",
                    silent,
                )
        work.wait()


def _pack(tag: int, payload: int | bytes) -> int:
    """Make a header, which holds a short mask itself, and of anything else a digest."""
    header = _with_complement(tag) << _TAG
    if isinstance(payload, int):
        if payload.bit_length() <= 8 * _HEADER_BYTES - _MASK:
            return header | payload << _MASK | _with_complement(0) << _DIGEST
        payload = payload.to_bytes(payload.bit_length() // 8 + 1, "little")
    digest = int.from_bytes(hashlib.blake2b(payload, digest_size=_WIDTH // 8).digest(), "little")
    return header | _IS_LONG | _with_complement(digest) << _DIGEST


def _with_complement(bits: int, width: int = _WIDTH) -> int:
    return bits | (~bits % 2**width) << width


def _differs(union: int, width: int = _WIDTH) -> bool:
    return bool((union & union >> width) % 2**width)


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks)


def _holders(found: Iterable[dict[bytes, int]]) -> dict[bytes, int]:
    merged: dict[bytes, int] = {}
    for each in found:
        for value, ranks in each.items():
            merged[value] = merged.get(value, 0) | ranks
    return merged


def _wait(work: Any) -> None:
    work.wait()


def _ends_soon(work: Any) -> bool:
    """Wait briefly, and return whether the exchange has ended. One whose wait times out goes on running."""
    try:
        work.wait(_POLL)
    except RuntimeError:
        return work.is_completed()
    return True
