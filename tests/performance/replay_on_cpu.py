"""CUDA graphs' semantics on a CPU, to test everything around the real ones.

A capture notes each kernel with the memory that it touched, and leaves no effect. A replay runs those kernels on that
memory, and no Python. Reading a value back fails a capture. The pool is as hostile as it may be: a replay destroys
whatever the other graphs have made.
"""

import contextlib
import math
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gan_zero.trainer.fast import capture


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _pinned(tensor):
    """The same memory, whatever becomes of the tensor, and with a version counter of its own."""
    return tensor.data


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.made, self.before = [], {}, {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        assert func.namespace != "c10d", "a collective was captured"
        inputs = _tensors((args, kwargs))
        for tensor in inputs:
            if _address(tensor) not in self.made and _address(tensor) not in self.before:
                self.before[_address(tensor)] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        arguments = tree_map_only(torch.Tensor, _pinned, (args, kwargs))
        result = func(*args, **kwargs)
        old = {_address(tensor) for tensor in inputs}
        new = {index: _pinned(tensor) for index, tensor in enumerate(_tensors(result)) if _address(tensor) not in old}
        self.made.update({_address(tensor): tensor for tensor in new.values()})
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.kernels.append((func, arguments, new))
        return result

    def undo(self):
        for storage, saved in self.before.values():
            storage.copy_(saved)
        self.destroy()

    def destroy(self):
        for tensor in self.made.values():
            tensor.fill_(math.nan if tensor.is_floating_point() else 1)

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, (args, kwargs), new in self.kernels:
                results = _tensors(func(*args, **kwargs))
                for index, tensor in new.items():
                    tensor.copy_(results[index])


class CpuRecorder:
    device = torch.device("cpu")
    rehearsing = staticmethod(contextlib.nullcontext)

    def __init__(self):
        self._tapes = []

    @contextlib.contextmanager
    def capturing(self):
        tape = Tape()

        def replay():
            for each in self._tapes:
                each.destroy()
            tape.replay()

        with torch.random.fork_rng(devices=[]), tape:
            yield replay
        tape.undo()
        self._tapes.append(tape)


@contextlib.contextmanager
def counted_graphs(device):
    """Real graphs on "cuda", and the stand-in on "cpu". Gives the number of replays of each graph, as a list."""
    replays, real = [], capture.recorder_for

    def recorder_for(root_device):
        recorder = CpuRecorder() if device == "cpu" else real(root_device)
        capturing = recorder.capturing

        @contextlib.contextmanager
        def counting():
            index = len(replays)
            replays.append(0)

            def counted():
                replays[index] += 1
                replay()

            with capturing() as replay:
                yield counted

        recorder.capturing = counting
        return recorder

    with mock.patch.object(capture, "recorder_for", recorder_for):
        yield replays
