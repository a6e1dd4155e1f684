"""The one agreement between ranks: each says what it is about to do, and all learn whether that is the same.

Collectives that don't match hang, abort the process, or mix up two tensors of equal size. An agreement can't mismatch,
because every rank first sends a message of fixed size. It runs over gloo, so it never waits for the device.

A round has up to three exchanges, and the first tells every rank which of the others follow:

1. The head: a tag for what the rank is doing, and the start of its payload.
2. A vote, if any rank may leave. A rank whose time is up, or that gets Ctrl-C, queues "I have left" behind its head
   and raises. Those who come later read that, and begin a new round.
3. The rest of the payloads, if any is long.
"""

import ctypes
import dataclasses
import datetime
import math
import pickle
import struct
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gan_zero.comm.errors import CollectiveError, by_text, did_not_reach, name_ranks
from gan_zero.comm.liveness import Liveness
from gan_zero.comm.waits import MAIN, Series

_INLINE_BYTES = 112
_HEAD = struct.Struct(f"<Q?xxxI{_INLINE_BYTES}s")  # Tag, may leave, length of the payload, and its start.
_STAYED, _LEFT = b"\1", b"\0"
_GLANCE = datetime.timedelta(milliseconds=50)
_ADVICE = (
    "Every rank must make the same calls to backward, step and clipping, and at stage 3 run the same modules in the "
    "same order. To use weights on one rank alone, to sample pictures for instance, enter `with "
    "gan_zero.gathered(module):` on every rank, or call `gan_zero.full_state_dict(module)` on every rank. Read "
    "`p.grad`, and log with `sync_dist=True`, on every rank or on none."
)


@dataclasses.dataclass(frozen=True)
class Call:
    """What one rank is doing."""

    what: str
    level: int = 0  # Twice the number of enclosing `together` blocks. The end of one lies between inside and outside.
    key: int = 0  # Stands for any detail that must match too, but is not worth spelling out.
    collectives: int | None = None  # How many it has queued, where a stray one would not block.
    timeout: float | None = None  # For the others to arrive at a call of the user's. It may be infinite.
    silence: float | None = None  # With no timeout: for a rank that has stopped giving signs of life.
    failure: str | None = None
    recent_error: str | None = None  # One that the rank is handling, or that has ended its `fit`.

    @property
    def tag(self) -> int:
        return hash((zlib.crc32(self.what.encode()), self.level, self.key, self.collectives or 0)) % 2**64

    @property
    def urgency(self) -> tuple[int, bool]:
        """When ranks are at different calls, the least urgent go on waiting for the others, which raise."""
        return self.level, self.timeout is not None and self.recent_error is None


class Agreement:
    """A series of rounds on one gloo group. One thread at a time may use it."""

    def __init__(self, name: str, host_group: Callable[[], Any], liveness: Liveness) -> None:
        self.name, self.host_group, self._liveness = name, host_group, liveness
        self.lock = threading.Lock()
        self.open_blocks = 0
        self._rank, self._size = liveness.rank, liveness.size
        # The unfinished exchanges of rounds that this rank has left, and their group.
        self._left_behind: list[Any] = []
        liveness.heartbeats.rounds[name] = 0
        self._series = liveness.waits.series[name] = Series(name, host_group)

    def reach(self, call: Call, payload: bytes = b"") -> list[bytes]:
        """Wait until all ranks are at this call, and return their payloads."""
        deadline = None if call.timeout is None else time.monotonic() + call.timeout
        if self.name == MAIN:
            self._liveness.deadlocks.enter()
        with self.lock:
            self._series.what = call.what
            try:
                while (payloads := self.attempt(call, payload, deadline)) is None:
                    pass
            finally:
                self._series.what = None
        if self.name == MAIN:
            self._liveness.deadlocks.recover()
        return payloads

    def attempt(self, call: Call, payload: bytes = b"", deadline: float | None = None) -> list[bytes] | None:
        """One round, under `lock`. `None` if this rank should wait on, as the others have left or will raise."""
        if (found := self._round(call, call.tag, payload, deadline)) is None:
            return None
        tags, payloads = found
        if all(tag == call.tag for tag in tags):
            return payloads
        if self.name == MAIN:
            call = dataclasses.replace(call, recent_error=self._liveness.deadlocks.recent_error())
        described = self._round(call, 0, pickle.dumps(call), None)
        assert described is not None
        calls: list[Call] = [pickle.loads(each) for each in described[1]]
        urgencies = {other.urgency for other in calls}
        if len(urgencies) > 1 and call.urgency == min(urgencies):
            return None
        raise self._disagreement(call, calls)

    def close(self) -> None:
        """Gloo's destructor would wait for the rounds that this rank has left, so such a group is never freed."""
        if any(not work.is_completed() for work, _ in self._left_behind):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._left_behind))

    def _round(
        self, call: Call, tag: int, payload: bytes, deadline: float | None
    ) -> tuple[tuple[int, ...], list[bytes]] | None:
        self._liveness.heartbeats.rounds[self.name] += 1
        head = _HEAD.pack(tag, deadline is not None, len(payload), payload[:_INLINE_BYTES])
        tags, timed, lengths, starts = zip(*map(_HEAD.unpack, self._exchange(call, head, deadline)), strict=True)
        if any(timed) and _LEFT in self._exchange(call, _STAYED):
            return None
        rests = [b""] * self._size
        if (longest := max(lengths) - _INLINE_BYTES) > 0:
            rests = self._exchange(call, payload[_INLINE_BYTES:].ljust(longest))
        return tags, [(start + rest)[:length] for start, rest, length in zip(starts, rests, lengths, strict=True)]

    def _exchange(self, call: Call, message: bytes, deadline: float | None = None) -> list[bytes]:
        """Every rank's message. All have one length."""
        try:
            work, received = self._start(message)
            if deadline is not None:
                self._wait_or_leave(work, call, deadline)
            elif call.silence is not None:
                self._wait_while_alive(work, call, call.silence)
            work.wait()
            self._left_behind.clear()  # Every rank has passed those rounds.
        except CollectiveError:
            raise
        except RuntimeError as error:
            if "Timed out waiting" in str(error):
                self._liveness.blame_the_late(self.name)
            alone = f"If no rank failed, call {call.what} on every rank: it is collective."
            lost = self._liveness.diagnose(advice=_ADVICE if call.timeout is None else alone)
            during = "while" if call.timeout is call.silence is None else "during"
            raise CollectiveError(
                f"Rank {self._rank} lost another rank {during} {call.what}. {lost.text}", lost.ranks
            ) from error
        return [bytes(received[start : start + len(message)]) for start in range(0, len(received), len(message))]

    def _start(self, message: bytes) -> tuple[Any, bytearray]:
        """All-to-all takes one hop, where a ring would take one for each rank."""
        sent, received = bytearray(message * self._size), bytearray(len(message) * self._size)
        output, input_ = (torch.frombuffer(each, dtype=torch.uint8) for each in (received, sent))
        return dist.all_to_all_single(output, input_, group=self.host_group(), async_op=True), received

    def _wait_or_leave(self, work: Any, call: Call, deadline: float) -> None:
        try:
            if math.isfinite(deadline) and not _ends_soon(work):
                self._liveness.heartbeats.publish()  # Or a rank with less time left may name this one.
            while not _ends_soon(work):
                if time.monotonic() > deadline and (missing := self._liveness.behind(self.name)):
                    arrived = name_ranks(set(range(self._size)) - set(missing))
                    raise did_not_reach(missing, call.what, f" within {call.timeout:g} s ({arrived} reached it)")
        except BaseException:  # Ctrl-C too, or this head would stand for this rank in the others' next round.
            self._left_behind += [(each, self.host_group()) for each in (work, self._start(_LEFT)[0])]
            raise

    def _wait_while_alive(self, work: Any, call: Call, seconds: float) -> None:
        self._left_behind.append((work, self.host_group()))  # Unless it ends.
        with self._liveness.watching(seconds):
            while not _ends_soon(work):
                if silent := self._liveness.silent(seconds):
                    raise CollectiveError(
                        f"{name_ranks(silent).capitalize()} gave no sign of life for {seconds:g} s before {call.what}. "
                        "Look in its log for a crash or a kill.",
                        silent,
                    )

    def _disagreement(self, mine: Call, calls: list[Call]) -> CollectiveError:
        if failures := describe_failures([call.failure for call in calls]):
            return CollectiveError(f"Stopped by a failure on {failures}")
        errors = [call.recent_error for call in calls]
        # An error that every rank has had does not explain why they differ.
        cause = "" if all(errors) else describe_failures(errors)
        if mine.timeout is not None and not cause:
            reached = "; ".join(f"{ranks} reached {what}" for ranks, what in by_text(call.what for call in calls))
            absent = [rank for rank, call in enumerate(calls) if call.timeout is None]
            if absent and not mine.level:
                return did_not_reach(absent, mine.what, f" ({reached})", may_be_slow=False)
            return CollectiveError(
                f"The ranks are out of step: {reached}. Make the same collective calls, in the same order, on every "
                "rank."
            )
        texts = (call.what + (f", after {call.collectives} collectives" if call.collectives else "") for call in calls)
        summary = "; ".join(f"{ranks}: {text}" for ranks, text in by_text(texts))
        ending = f" after an error on {cause}" if cause else f". {_ADVICE}"
        error = CollectiveError(f"The ranks are out of step ({summary}){ending}")
        if len({call.collectives for call in calls} - {None}) > 1:
            self._liveness.breakdown = str(error)
        return error


def describe_failures(failures: list[str | None]) -> str:
    return "\nand on ".join(f"{ranks}: {failure}" for ranks, failure in by_text(failures)[:4])


def _ends_soon(work: Any) -> bool:
    """A wait that times out raises, but leaves the exchange running."""
    try:
        work.wait(_GLANCE)
    except CollectiveError:  # From an `Interruption`.
        raise
    except RuntimeError:
        return work.is_completed()
    return True
