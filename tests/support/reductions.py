"""Recording when gradients are sent."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch

from gan_zero.comm import collectives


class Sent(NamedTuple):
    kind: str  # "all_reduce" or "reduce_scatter".
    elements: int
    in_backward: bool  # Whether autograd was still running.


@contextlib.contextmanager
def recording():
    """Yields a list that gets each reduction of gradients that starts in the block."""
    found = []

    def recorded(kind):
        original = getattr(collectives, f"start_{kind}")

        def start(ranks, tensor, *args):
            found.append(Sent(kind, tensor.numel(), torch._C._current_graph_task_id() != -1))
            return original(ranks, tensor, *args)

        return mock.patch.object(collectives, f"start_{kind}", start)

    with recorded("all_reduce"), recorded("reduce_scatter"):
        yield found


def elements(*networks):
    return sum(param.numel() for network in networks for param in network.parameters())


def assert_overlapped(sent, expected, updates=1):
    """`expected` elements went once, but for padding, and each update left only one bucket until autograd had ended."""
    assert expected <= sum(each.elements for each in sent) < 1.2 * expected, (sent, expected)
    assert sum(not each.in_backward for each in sent) <= updates < len(sent), sent
