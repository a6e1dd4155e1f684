"""Counting how often each CUDA graph is replayed."""

import contextlib
from unittest import mock

from gan_zero.training.graphs.capture import Recorder


@contextlib.contextmanager
def counted_graphs():
    """Gives the number of replays of each graph, as a list in the order of their captures."""
    replays, capturing = [], Recorder.capturing

    @contextlib.contextmanager
    def counting(recorder):
        index = len(replays)
        replays.append(0)

        def counted():
            replays[index] += 1
            replay()

        with capturing(recorder) as replay:
            yield counted

    with mock.patch.object(Recorder, "capturing", counting):
        yield replays
