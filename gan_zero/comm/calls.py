"""What a rank says in an agreement, and the error for ranks that say different things."""

import collections
import dataclasses
import enum
import re
import zlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gan_zero.comm.errors import CollectiveError, by_text, did_not_reach, name_ranks

STUCK = "waiting in a collective of its own, such as a barrier"
IN_A_PASS = "gathering weights or reducing gradients"

_ON_OWN_COLLECTIVES = (
    "Enter a barrier or other collective, or log with `sync_dist=True`, on every rank or on none. If the ranks reach "
    "one such as `SyncBatchNorm`'s through different layers, use stage 1."
)
_ON_STEPS = "Every rank must make the same calls to backward, step and clipping."
_ON_FAILED_BACKWARDS = (
    "To skip a batch after an error, run its forward and backward inside `with gan_zero.skip_on_error(module):` on "
    "every rank."
)
# What some rank is doing, and the advice for that.
_ADVICE = {
    r"gathering \S+|.* outside its module's forward": (
        "At stage 3, a rank that uses weights alone needs the others, which can't serve it from a collective of their "
        "own, or in the middle of a backward. Let them wait in `gan_zero.barrier(module)`, or enter "
        "`with gan_zero.gathered(module):` on every rank."
    ),
    r"gathering a tensor of .*": (
        "A rank may read an optimizer's state alone, but not a tensor that it has computed from that, and not while "
        "the others wait in a collective of their own. Read `optimizer.state_dict()`, and let the others wait in "
        "`gan_zero.barrier(module)`."
    ),
    r".* the gradient of \S+": (
        "A rank that reads `p.grad` alone needs the others. Let them wait in `gan_zero.barrier(module)`, or read it on "
        "every rank."
    ),
}


ServerId = tuple[int, int]


class Priority(enum.IntEnum):
    """Of calls that the other ranks need not make. The lowest gives way. Callers add to these to rank their own."""

    READING = -1  # It gives way to any other call, a rank's read included.
    OCCASIONAL = 0  # Such as a save, or a forward that is new at its place in the loop.
    TRAINING = 8  # A backward, or a forward of the training loop.
    SERVING = 100  # The rank only waits for the others to finish their reads.
    LEAVING = 1000


class Request(NamedTuple):
    """A read that the other ranks can serve from any agreement. See `reads`."""

    server: ServerId
    key: Hashable
    is_training: bool

    def digest(self) -> int:
        return zlib.crc32(repr((self.server, self.key)).encode())


@dataclasses.dataclass(frozen=True)
class Call:
    """What one rank is doing."""

    what: str
    # How deep the call is in `together` blocks: 2n inside n blocks, and 2n - 1 at the end of the innermost. When ranks
    # are at different calls, the deeper ones raise, and so leave their blocks, while the others wait. See `urgency`.
    level: int = 0
    key: int = 0  # Stands for any detail that must match too, but is not worth spelling out.
    collectives: int | None = None  # How many untraced ones it has queued, where a stray one would not block.
    timeout: float | None = None  # For the others to arrive at a call of the user's. It may be infinite.
    max_silence: float | None = None  # With no timeout: for how long another rank's heartbeats may stop.
    failure: str | None = None  # The error that has ended this rank's `together` block.
    request: Request | None = None
    priority: int | None = None  # Of a call that the other ranks need not make. See `Group.try_agree`.
    only_serves: bool = False  # The rank waits only to serve reads, so it has no use for an error.
    is_last: bool = False  # The rank is about to leave, so it has no use for `Reads`' reconciling.
    # Filled in only once the ranks are known to differ:
    recent_error: str | None = None  # One that the rank is handling, or that has ended its `fit`.
    traced: int = 0  # See `Trace`, for this and the next.
    failed_backwards: tuple[str, ...] = ()
    last_reduction: int = 0
    expected: str | None = None  # What the trace expects next.

    def tag(self, traced: int, failed_backwards: int) -> int:
        """A hash of all that must match between the ranks."""
        what = zlib.crc32(self.what.encode())
        return hash((what, self.level, self.key, self.collectives or 0, traced, failed_backwards)) % 2**64

    @property
    def urgency(self) -> tuple[int, bool]:
        """Decides who raises when ranks are at different calls. Those with the lowest go on waiting for the others."""
        return self.level, self.timeout is not None and self.recent_error is None


def giving_way(calls: list[Call]) -> list[Call]:
    """Return the optional calls that must now give way to the others."""
    if not (optional := [call for call in calls if call.priority is not None]) or any(call.failure for call in calls):
        return []
    if len({len(call.failed_backwards) for call in calls}) > 1 and not any(call.only_serves for call in calls):
        return []  # That is why the ranks differ, and they must be told.
    if len({(call.what, call.key) for call in calls}) == 1:
        # Under NCCL, the others may have queued a collective of their own, and gone on to a call like this one.
        most = max(call.collectives or 0 for call in calls)
        return [call for call in optional if (call.collectives or 0) < most]
    lowest = min(call.priority or 0 for call in optional)
    if lowest > Priority.READING and (must_catch_up(calls) or first_to_serve(calls) is not None):
        return []
    # Rank 0 has made a call such as `save` alone. It must raise, and the others' training must wait for it.
    is_misplaced = calls[0].priority is None and calls[0].timeout is not None and len(optional) == len(calls) - 1
    if is_misplaced and Priority.TRAINING <= lowest < Priority.SERVING:
        return []
    return [call for call in optional if call.priority == lowest]


def must_catch_up(calls: list[Call]) -> bool:
    """Whether some ranks have followed the trace further than others, which can now join those collectives."""
    if len({call.traced for call in calls}) == 1:
        return False
    # At the end of a block that some have failed in, nobody needs the results.
    ends_block = all(call.what == calls[0].what and call.level % 2 and not call.failed_backwards for call in calls)
    return ends_block or _can_serve(calls)


def first_to_serve(calls: list[Call]) -> Call | None:
    """Return the read that all ranks must now run, if one is asked for and they can.

    The rarest read outside training goes first, as the others' training would take them further from that rank.
    """
    if not (reads := [call for call in calls if call.request is not None]) or not _can_serve(calls):
        return None
    counts = collections.Counter(call.key for call in reads)
    return min(reads, key=lambda call: (call.request and call.request.is_training, counts[call.key]))


def _can_serve(calls: list[Call]) -> bool:
    """Whether all ranks are free to take part in gathers that only some need."""
    return not (
        has_stray_collective(calls)
        or any(call.what == STUCK or call.failure for call in calls)
        or len({call.failed_backwards and (len(call.failed_backwards), call.traced) for call in calls}) > 1
        # A rank can't catch up with a reduction, since it has yet to compute its part.
        or max(call.last_reduction for call in calls) > min(call.traced for call in calls)
    )


def not_served(read: Call, calls: list[Call]) -> CollectiveError:
    """The error for a read of values that some rank no longer has."""
    readers = name_ranks(rank for rank, call in enumerate(calls) if call.request == read.request)
    return CollectiveError(
        f"Other ranks have changed or deleted their part of what {readers} needs for {read.what}. After a read on some "
        "ranks only, call `gan_zero.barrier(module)` on every rank before you edit, load or delete anything."
    )


def disagreement(mine: Call, calls: list[Call]) -> CollectiveError:
    """The error for ranks that are at these different calls, given in rank order."""
    if failures := describe_failures([call.failure for call in calls]):
        error = CollectiveError(f"Stopped by a failure on {failures}")
        error.follows_failure = True
        return error
    backwards = [call.failed_backwards for call in calls]
    if any(backwards) and len({(len(call.failed_backwards), call.traced) for call in calls}) > 1:
        quoted = describe_failures([each[0] if each else None for each in backwards])
        where = "at different points on the ranks" if all(backwards) else "on some ranks only"
        return CollectiveError(
            f"The ranks are out of step: a backward failed {where}, so its gradients can't be averaged. "
            f"{_ON_FAILED_BACKWARDS} It failed on {quoted}"
        )
    errors = [call.recent_error for call in calls]
    # An error that every rank has had does not explain why they differ.
    cause = "" if all(errors) else describe_failures(errors)
    # Say what each rank did at the first collective where they differ, though some have followed the trace since.
    last = min(calls, key=lambda call: call.traced)
    doings = [call.what if call.traced == last.traced else last.expected or call.what for call in calls]
    if mine.timeout is not None and not cause:
        reached = "; ".join(f"{ranks} reached {what}" for ranks, what in by_text(doings))
        absent = [rank for rank, call in enumerate(calls) if call.timeout is None]
        if absent and not mine.level:
            return did_not_reach(absent, mine.what, f" ({reached})", may_be_slow=False)
        return CollectiveError(
            f"The ranks are out of step: {reached}. Make the same collective calls, in the same order, on every rank."
        )
    advice = advise(doings, has_own_collective=STUCK in doings or has_stray_collective(calls))
    if has_stray_collective(calls):
        counts = (f", after {call.collectives} collectives" if call.collectives else "" for call in calls)
        doings = [doing + count for doing, count in zip(doings, counts, strict=True)]
    elif len(set(doings)) == 1:
        ways = [call.key if call.traced == last.traced else None for call in calls]
        doings = [doings[0] + ("" if way == ways[0] else ", along with other weights") for way in ways]
    summary = "; ".join(f"{ranks}: {text}" for ranks, text in by_text(doings))
    ending = f" after an error on {cause}" if cause else f". {advice}"
    return CollectiveError(f"The ranks are out of step ({summary}){ending}")


def advise(doings: Sequence[str], *, has_own_collective: bool = False) -> str:
    """The advice for ranks that are at these different calls, and for no other cause."""
    found = [advice for pattern, advice in _ADVICE.items() if any(re.fullmatch(pattern, each) for each in doings)]
    return " ".join(found + [_ON_OWN_COLLECTIVES] * has_own_collective) or _ON_STEPS


def has_stray_collective(calls: list[Call]) -> bool:
    """Whether the ranks have started collectives that don't match, so that those may never end."""
    furthest = max(call.traced for call in calls)
    is_stuck_behind = any(call.what == STUCK and call.traced < furthest for call in calls)
    return is_stuck_behind or len({call.collectives for call in calls} - {None}) > 1


def describe_failures(failures: list[str | None]) -> str:
    """Quote the first few distinct errors of a list in rank order, each after its ranks."""
    return "\nand on ".join(f"{ranks}: {failure}" for ranks, failure in by_text(failures)[:4])
