"""The agreement that precedes every collective on weights or gradients.

Collectives that don't match hang, abort the process, or mix up two tensors of equal size. So the ranks first tell each
other what they are about to do, in a message of fixed size over a CPU group: that can't mismatch, and it never waits
for the device. The same message carries bit masks, such as which parameters received a gradient.
"""

import atexit
import contextlib
import json
import threading
import time
import uuid
import weakref
import zlib
from typing import Any

import torch
import torch.distributed as dist

from gan_zero.ranks import CollectiveError, Ranks, name_ranks
from gan_zero.zero.comm.lifelines import Lifelines
from gan_zero.zero.comm.network import find_interface, listening_on
from gan_zero.zero.comm.pulse import Pulse

_TAG_BYTES = 8
_MASK_BYTES = 120
_DESCRIPTION_BYTES = 256
_PATIENCE_SECONDS = 3.0
_STUCK = "waiting in a collective of its own, such as a barrier"
_ADVICE = (
    "Every rank must make the same calls to backward, step and clipping, and at stage 3 run the same modules in the "
    "same order. To use weights on one rank alone, to sample pictures for instance, enter `with "
    "gan_zero.gathered(module):` on every rank, or call `gan_zero.full_state_dict(module)` on every rank. Read "
    "`p.grad`, and log with `sync_dist=True`, on every rank or on none."
)


class Channel:
    """One per default process group; get it from `Channel.current()`."""

    _latest: "Channel | None" = None

    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._world = weakref.ref(dist.group.WORLD)
        self._rounds = 0
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._group: Any = None
        # A stray collective blocks under gloo, and the watchdog finds it. NCCL returns at once, and would pair it with
        # the others' next. Only NCCL's count leaves out sends and receives, which need not be alike on all ranks.
        self._is_nccl = dist.group.WORLD._get_backend_name() == "nccl"  # type: ignore[union-attr]
        if self.world_size > 1:
            timeout = dist.group.WORLD._get_backend(_any_device()).options._timeout  # type: ignore[union-attr]
            ranks = Ranks(timeout.total_seconds())
            interface = find_interface(ranks) if self._is_nccl else None  # Else gloo has shown that it finds its way.
            self._pulse = Pulse(interface and Lifelines(ranks, interface.address))
            with listening_on(interface):
                # Held weakly, so that `destroy_process_group` closes its sockets.
                self._group = weakref.ref(dist.new_group(backend="gloo", timeout=timeout))
            self._name = self._exchange("starting", uuid.uuid4().bytes)[0].hex()  # A store may outlive a process group.
            self._watchdog = threading.Thread(target=self._watch, name="gan_zero watchdog", daemon=True)
            self._watchdog.start()
            atexit.register(self._close)

    @classmethod
    def current(cls) -> "Channel":
        """Collective on its first call in a process group."""
        if not dist.is_initialized():
            raise CollectiveError(
                "The process group that shares these weights has been destroyed. Call `gan_zero.full_state_dict` or "
                "save a checkpoint before destroying it."
            )
        if cls._latest is None or cls._latest._world() is not dist.group.WORLD:
            if cls._latest is not None:
                cls._latest._close()
            cls._latest = cls()
        return cls._latest

    @classmethod
    def running_pulse(cls) -> Pulse | None:
        """That of the default process group, if it has several ranks and a channel. Never collective."""
        latest = cls._latest
        if latest is None or latest.world_size == 1 or not dist.is_initialized():
            return None
        return latest._pulse if latest._world() is dist.group.WORLD else None

    def group_for(self, device: torch.device) -> Any:
        """NCCL can't carry a model that has been moved back to the CPU."""
        world: Any = dist.group.WORLD
        return world if any(kind.type == device.type for kind in world._device_types) else self._group()

    def agree(self, what: str, mask: int = 0, width: int = 0, key: int = 0) -> int:
        """Check that all ranks are about to do `what`, and return the union of their masks of `width` bits.

        `key` stands for any detail that must match too, but is not worth spelling out.
        """
        if self.world_size == 1:
            return mask
        with self._lock:
            return self._agree(what, mask, width, key)

    def collect(self, what: str, value: Any) -> list[Any]:
        """Every rank's picklable `value`."""
        if self.world_size == 1:
            return [value]
        self.agree(what)
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._group())
        return values

    def _agree(self, what: str, mask: int, width: int, key: int) -> int:
        self._rounds += 1
        count = self._position()[1] if self._is_nccl else 0
        tag = (hash((zlib.crc32(what.encode()), width, key, count)) % 2**64).to_bytes(_TAG_BYTES, "little")
        payload = mask.to_bytes(max(_MASK_BYTES, -(-width // 8)), "little")
        heads = self._exchange(what, tag + payload[:_MASK_BYTES])
        if any(head[:_TAG_BYTES] != tag for head in heads):
            raise self._disagreement(f"{what}, after {count} collectives" if self._is_nccl else what)
        tails = self._exchange(what, payload[_MASK_BYTES:]) if len(payload) > _MASK_BYTES else [b""] * len(heads)
        for head, tail in zip(heads, tails, strict=True):
            mask |= int.from_bytes(head[_TAG_BYTES:] + tail, "little")
        return mask

    def _exchange(self, what: str, message: bytes) -> list[bytes]:
        """All-to-all takes one hop, where a ring would take one per rank."""
        size = len(message)
        sent, received = bytearray(message * self.world_size), bytearray(size * self.world_size)
        try:
            dist.all_to_all_single(
                torch.frombuffer(received, dtype=torch.uint8),
                torch.frombuffer(sent, dtype=torch.uint8),
                group=self._group(),
            )
        except RuntimeError as error:
            raise CollectiveError(
                f"Rank {self.rank} lost another rank while {what}. {self._pulse.diagnose(advice=_ADVICE)}"
            ) from error
        return [bytes(received[start : start + size]) for start in range(0, len(received), size)]

    def _disagreement(self, what: str) -> CollectiveError:
        doing: dict[str, list[int]] = {}
        for rank, text in enumerate(self._exchange(what, what.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES))):
            doing.setdefault(text.decode(errors="ignore").strip(), []).append(rank)
        summary = "; ".join(f"{name_ranks(ranks)}: {text}" for text, ranks in doing.items())
        error = CollectiveError(f"The ranks are out of step ({summary}). {_ADVICE}")
        if self._is_nccl:
            self._pulse.breakdown = str(error)
        return error

    def _watch(self) -> None:
        """Break the one deadlock that messages can't: this rank sits in a barrier while another waits for its message.

        A slow rank is not mistaken for it, however slow. The sign is that this rank has entered more collectives of the
        default group than another, which in turn has sent more messages. The watchdog then answers for this rank.
        """
        seen, since = None, time.monotonic()
        with contextlib.suppress(Exception):  # The process group may be destroyed at any moment.
            while not self._closing.wait(0.5) and self._world() is dist.group.WORLD:
                if (position := self._position()) != seen:
                    seen, since = position, time.monotonic()
                elif time.monotonic() - since > _PATIENCE_SECONDS and self._is_awaited(position):
                    try:
                        with self._lock:
                            if self._position() == position:
                                self._agree(_STUCK, 0, 0, 0)
                    except CollectiveError:
                        self._pulse.interrupt()

    def _position(self) -> tuple[int, int]:
        return self._rounds, dist.group.WORLD._get_sequence_number_for_group()  # type: ignore[union-attr]

    def _is_awaited(self, position: tuple[int, int]) -> bool:
        """A rank that waits for messages publishes where it is; the others compare that with where they are."""
        store, key = dist.distributed_c10d._get_default_store(), f"gan_zero/waiting/{self._name}"
        if self._lock.locked():
            store.set(key, json.dumps(position))
        elif store.check([key]):
            rounds, collectives = json.loads(store.get(key))
            return rounds > position[0] and collectives < position[1]
        return False

    def _close(self) -> None:
        self._closing.set()
        if self.world_size > 1:
            self._pulse.close()
            self._watchdog.join(timeout=2)


def _any_device() -> torch.device:
    return dist.group.WORLD._device_types[0]  # type: ignore[union-attr]
