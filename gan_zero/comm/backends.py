"""The gloo and NCCL backends of torch's process groups: finding them, counting their collectives, and ending those."""

import contextlib
import datetime
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from gan_zero import torch_private

# Torch may name a split group differently on each rank, so those of gan_zero have a shared name as their description.
OWN_PREFIX = "gan_zero-"
_UNUSED_TAG = 2**31 - 7


def is_nccl(backend: Any) -> bool:
    """Whether this is one of torch's NCCL backends, which have names such as "nccl" and "nccl2"."""
    return "nccl" in backend.name()


def nccl_of(group: dist.ProcessGroup) -> Any:
    """The group's NCCL backend, or `None`. The name that the group was started with does not tell."""
    return next(filter(is_nccl, _backends_of(group)), None)


def counts_collectives(backend: Any) -> bool:
    """Whether the backend knows how many collectives this rank has entered."""
    try:
        torch_private.count_collectives(backend)
    except RuntimeError:
        return False
    return True


def watched() -> dict[str, Any]:
    """The gloo and NCCL backends of all this rank's groups, under names that all members share: "GROUP/BACKEND"."""
    return {
        f"{group.group_desc if group.group_desc.startswith(OWN_PREFIX) else name}/{backend.name()}": backend
        for group, name in torch_private.process_groups().items()
        for backend in _backends_of(group)
        if (backend.name() == "gloo" or is_nccl(backend)) and counts_collectives(backend)
    }


def count_collectives() -> dict[str, int]:
    """How many collectives this rank has entered on each backend that is `watched`."""
    return {name: torch_private.count_collectives(backend) for name, backend in watched().items()}


def ahead_of(counts: Mapping[str, int]) -> list[Any]:
    """The backends on which this rank is in a collective that a rank with these `counts` has not entered."""
    ahead = {
        name: backend
        for name, backend in watched().items()
        if name in counts and torch_private.count_collectives(backend) > counts[name]
    }
    # Gloo also counts sends and receives, of which healthy ranks make different numbers.
    unfinished = torch_private.groups_with_unfinished_gloo_collectives() if ahead else set()
    return [each for name, each in ahead.items() if is_nccl(each) or name.rpartition("/")[0] in unfinished]


def disconnect(gloo: Any) -> None:
    """Make all of a group's collectives raise. Gloo can't abort, but closes every connection if a receive times out.

    A receive from a rank that has already disconnected fails at once and closes nothing, so each rank is tried.
    """
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))


def _backends_of(group: dist.ProcessGroup) -> list[Any]:
    found = []
    for device in torch_private.device_types_of(group):
        with contextlib.suppress(RuntimeError):
            found.append(torch_private.backend_of(group, device))
    return found
