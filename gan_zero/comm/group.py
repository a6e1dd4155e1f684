"""`Group`: the ranks that train one model together."""

import contextlib
import copy
import math
import pickle
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.comm.agreement import Agreement
from gan_zero.comm.calls import Call, Priority, describe_failures
from gan_zero.comm.connection import Connection
from gan_zero.comm.errors import CollectiveError, by_text, first_differing, quote
from gan_zero.comm.subgroups import Alone, Ranks

_T = TypeVar("_T")
_FAILURE_CHARACTERS = 4000  # Every rank receives each distinct one.
_START_ALIKE = "Start every rank with the same code and configuration."


class Group:
    """The ranks of a process group, by default torch's default one, or this process alone if there is none.

    Making one is not collective, and any two on one process group take part in the same agreements. `timeout` is the
    number of seconds that `meet` and `together` wait for the other ranks to arrive. Without one they wait as long as
    the process group, as `agree` and `collect` always do.
    """

    def __init__(self, timeout: float | None = None, process_group: dist.ProcessGroup | None = None) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"The collective timeout must be a positive number of seconds, not {timeout!r}.")
        self.timeout = math.inf if timeout is None else timeout
        world = dist.group.WORLD if process_group is None and dist.is_initialized() else process_group
        self.rank, self.size = (0, 1) if world is None else (world.rank(), world.size())
        self._world = None if world is None else weakref.ref(world)
        self.background: Agreement | None = None
        self._subgroups: tuple[Ranks, Ranks] | None = None

    @property
    def shards(self) -> Ranks:
        """The ranks among which one copy of the state is sharded."""
        return self if self._subgroups is None else self._subgroups[0]

    @property
    def replicas(self) -> Ranks:
        """The ranks that hold the same shard as this one."""
        return Alone() if self._subgroups is None else self._subgroups[1]

    def divided(self, shards: Ranks, replicas: Ranks) -> "Group":
        """Return these ranks, with the state sharded among fewer of them. Agreements still span them all."""
        twin = copy.copy(self)
        twin._subgroups = shards, replicas  # noqa: SLF001
        return twin

    @property
    def process_group(self) -> dist.ProcessGroup:
        """The process group that carries weights and gradients. Raises once it has been destroyed."""
        if self._world is None or (world := self._world()) is None or not torch_private.is_alive(world):
            raise CollectiveError(
                "The process group that shares these weights has been destroyed. Call `gan_zero.full_state_dict` or "
                "save a checkpoint before destroying it."
            )
        return world

    @property
    def backend(self) -> str:
        return dist.get_backend(self.process_group)

    def process_group_for(self, device: torch.device) -> dist.ProcessGroup:
        """A process group for tensors on this device. NCCL can't carry a model that was moved back to the CPU."""
        carried = {kind.type for kind in torch_private.device_types_of(self.process_group)}
        return self.process_group if device.type in carried else self.connect().host_group

    # Agreements. All are collective.

    def agree(self, what: str, mask: int = 0, *, key: int = 0, in_pass: bool = False) -> int:
        """Check that all ranks are about to do `what`, with the same `key`. Returns the union of their bit masks.

        It confirms the pass so far, and ends it unless it is `in_pass`; see `trace`.
        """
        return self._union(what, mask, key, in_pass, None)

    def try_agree(
        self, what: str, mask: int = 0, *, key: int = 0, priority: int = Priority.OCCASIONAL, in_pass: bool = False
    ) -> int | None:
        """Do `agree` if all ranks make this call, and otherwise return `None` as soon as that is known.

        Of the ranks' different calls, those of the lowest `priority` give way, and the other ranks wait on in theirs.
        """
        return self._union(what, mask, key, in_pass, priority)

    def collect(self, what: str, value: Any) -> list[Any]:
        """Check that all ranks are about to do `what`. Returns each one's picklable `value`.

        If all have the same value, only its digest travels. Otherwise each distinct one travels once.
        """
        return self._gather(what, value, timeout=None)

    def meet(self, what: str, value: Any = None) -> list[Any]:
        """Do `collect` within the timeout, for a call of the user's that they may have made on one rank alone."""
        return self._gather(what, value, timeout=self.timeout)

    def from_rank_0(self, what: str, value: _T, *, within_timeout: bool = False) -> _T:
        """Return rank 0's `value`, by `collect`, or `within_timeout` by `meet`. The other ranks' values stay there."""
        exchange = self.meet if within_timeout else self.collect
        return exchange(what, value if self.rank == 0 else None)[0]

    def all_same(self, what: str, value: Any) -> bool:
        """Return whether all ranks have an equal `value`. Pass the fingerprint of one that holds tensors."""
        return first_differing(self.collect(what, value)) is None

    def select(
        self, what: str, items: Sequence[_T], test: Callable[[_T], bool], *, on: Literal["all", "any"]
    ) -> list[_T]:
        """Return the items that pass `test` on all ranks, or on any. Every rank must list them in the same order."""
        decisive = on == "any"  # The result that one rank alone can decide by.
        union = self.agree(what, sum(1 << index for index, item in enumerate(items) if bool(test(item)) == decisive))
        return [item for index, item in enumerate(items) if bool(union >> index & 1) == decisive]

    @contextlib.contextmanager
    def together(self, what: str, *, error_type: Callable[[str], Exception] = CollectiveError) -> Iterator[None]:
        """Run a block on all ranks, and leave it only when all have finished.

        A rank on which the block raised gets its own exception, and the others an `error_type` that quotes it. The
        block may take any time: the timeout applies to entering it, and to a rank that gives no sign of life.
        """
        if self.size == 1:
            yield
            return
        self.meet(what)
        agreement = self._agreement(what, self.timeout)
        level = 2 * agreement.open_blocks + 1

        def finish(failure: str | None) -> list[str | None]:
            call = Call(f"the end of {what}", level, max_silence=self.timeout, failure=failure)
            return agreement.reach(call, pickle.dumps(failure))

        try:
            with agreement.in_block():
                yield
        except Exception as error:
            # With a rank known to be missing, another agreement would only wait for it again.
            if not (isinstance(error, CollectiveError) and error.missing):
                with contextlib.suppress(CollectiveError):
                    finish(f"{type(error).__name__}: {error}"[:_FAILURE_CHARACTERS])
            raise
        if failures := describe_failures(finish(None)):
            raise error_type(f"{what} failed on {failures}")

    @contextlib.contextmanager
    def surviving(self, what: str, is_expected: Callable[[Exception], bool]) -> Iterator[list[str]]:
        """Run a block on all ranks, and end it on all if one raises an expected error, which is suppressed.

        Afterwards the list that it yields quotes those errors on every rank, and the ranks are in step again.
        """
        failures, failure = list[str](), None
        agreement = None if self.size == 1 else self.connect().main
        level = 0 if agreement is None else 2 * agreement.open_blocks + 1
        with contextlib.nullcontext() if agreement is None else agreement.in_block():
            try:
                yield failures
            except CollectiveError as error:
                if not error.follows_failure:
                    raise
            except Exception as error:
                if not is_expected(error):
                    raise
                failure = quote(error)
                traceback.clear_frames(error.__traceback__)  # They hold the activations, and catching up takes memory.
        found = [failure]
        if agreement is not None:
            agreement.trace.failed_backwards = []
            with contextlib.suppress(CollectiveError):  # The watcher may have learnt of a failure for this rank.
                agreement.resync()
            found = agreement.reach(Call(f"the end of {what}", level, failure=failure), pickle.dumps(failure))
        failures += (f"{ranks}: {text}" for ranks, text in by_text(found))

    def agree_and_compare(self, what: str, mask: int, subject: str, facts: Sequence[str], fix: str) -> int:
        """Do `agree(what, mask)` and `require_same(subject, facts, fix)`, in one message while the facts match."""
        digest = zlib.crc32("\n".join(facts).encode())
        # The digest travels beside its complement, so the union has a bit set in both wherever two ranks differ.
        union = self.agree(what, mask << 64 | digest << 32 | ~digest % 2**32)
        if (union & union >> 32) % 2**32:
            self.require_same(subject, facts, fix)
        return union >> 64

    def require_same(self, what: str, facts: Sequence[str], fix: str = _START_ALIKE) -> None:
        """Raise on all ranks, with the first fact on which one differs from rank 0."""
        lists = self.collect(f"comparing the {what}", [*facts, "nothing more"])
        if (rank := first_differing(lists)) is None:
            return
        first, other = next(pair for pair in zip(lists[0], lists[rank], strict=False) if pair[0] != pair[1])
        raise CollectiveError(
            f"The ranks differ in their {what}: where rank 0 has {first}, rank {rank} has {other}. {fix}"
        )

    def for_background(self) -> "Group":
        """Return these ranks, for `meet` and `together` on another thread. It outlives the process group."""
        twin = copy.copy(self)
        if self.size > 1:
            twin.background = self.connect().background()
        return twin

    # Reports of this rank's errors. Neither waits for another rank.

    def count_failed_backward(self, error: Exception | None = None) -> None:
        """Count a backward that communicates and has raised. The next agreement checks that all ranks' have.

        Otherwise this rank's next backward would complete the collectives of the one that the others are still in.
        """
        # A `CollectiveError` has already told the ranks that they are out of step.
        if not isinstance(error, CollectiveError) and (connection := self._existing()) is not None:
            connection.main.trace.fail_backward("an error in `loss.backward()`" if error is None else quote(error))

    def report_failure(self, error: BaseException) -> None:
        """Report that this error has ended the run here. Ranks that wait for this one will quote it, and give up."""
        if (connection := self._existing()) is not None:
            connection.watcher.report_stop(error)

    # Lost ranks.

    def connect(self, what: str = "the start of training", timeout: float | None = None) -> Connection:
        """Connect the hosts and start the watcher, which notices lost ranks. Collective on the first call."""
        return Connection.of(self.process_group, what, timeout)

    @property
    def is_connected(self) -> bool:
        return self._existing() is not None

    def serve_readers(self, what: str) -> None:
        """Serve the ranks that read alone, until they come here too, or to another call."""
        if (connection := self._existing()) is not None:
            connection.serve_readers(what, timeout=self.timeout)

    def exit_on_silence(self, is_training: Callable[[], bool]) -> None:
        """While `is_training()`, end this process if another rank is silent for somewhat longer than the timeout."""
        if self.size > 1:
            self.connect().watcher.exit_on_silence(is_training, self.timeout)

    def diagnose(self) -> str | None:
        """Say which ranks are gone, and why, after a collective has lost its connection. Not collective."""
        return None if (connection := self._existing()) is None else connection.watcher.diagnose().text

    def draining(self) -> contextlib.AbstractContextManager[None]:
        """A context around a run's last wait for the device. Afterwards, another rank's end no longer stops this one.

        A run that is closed in an `except` or `finally` block has ended with that block's error.
        """
        if (connection := self._existing()) is None:
            return contextlib.nullcontext()
        if (error := connection.watcher.error_in_flight()) is not None:
            self.report_failure(error)
        return connection.watcher.draining()

    def _existing(self) -> Connection | None:
        return Connection.existing(None if self._world is None else self._world())

    def _agreement(self, what: str, timeout: float | None) -> Agreement:
        return self.background or self.connect(what, timeout).main

    def _union(self, what: str, mask: int, key: int, in_pass: bool, priority: int | None) -> Any:
        if self.size == 1:
            return mask
        agreement = self.connect().main
        call = Call(what, 2 * agreement.open_blocks, key, agreement.trace.count_others(), priority=priority)
        return agreement.reach(call, int(mask), in_pass=in_pass)

    def _gather(self, what: str, value: Any, timeout: float | None) -> list[Any]:
        if self.size == 1:
            return [value]
        agreement = self._agreement(what, timeout)
        call = Call(what, 2 * agreement.open_blocks, timeout=timeout)
        return agreement.reach(call, pickle.dumps(value))
