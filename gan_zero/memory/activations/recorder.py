"""A mode of fake tensors that counts the bytes of every storage from its first operator until it is freed.

Torch's `MemTracker` gives only peaks by module, and refuses a network that runs twice.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gan_zero.memory.activations.lines import users_line
from gan_zero.memory.activations.mixing import Mixing
from gan_zero.memory.activations.timeline import Event, Mark, Timeline
from gan_zero.recomputation.derivatives import block_elements
from gan_zero.torch_private import current_backward, fake_tensors, has_storage, storage_id

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.convolution.default, _aten.convolution_backward.default)
_RNN_VALUES = 6  # An LSTM's four gates and two states.


class Recorder(fake_tensors.FakeMode):
    """Makes a module's weights fake, and records what is allocated beside them.

    Args:
        dtype: What to convert the floating-point weights and buffers to, if anything.
    """

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.device, self.live = device, 0
        self.mixing: Mixing | None = None
        self.lengths: set[int] = set()  # Of every dimension so far.
        self.guesses: dict[str | None, None] = {}  # The lines that have read a number, and were given 1.0.
        self._backward = -1  # The one that ran the latest operator.
        self._storages: dict[int, tuple[Any, int]] = {}  # By id: a weak reference, and the bytes.
        self._casts: dict[int, int] = {}  # From the storages of autocast's copies to their parameters.
        self._blocks: dict[int, int] = {}  # For each parameter, the size of its recomputed block in the latest forward.
        self._gradients: set[int] = set()
        for tensor in (*module.parameters(), *module.buffers()):
            fake_tensors.make_fake(
                tensor, self, device, dtype if dtype and tensor.is_floating_point() else tensor.dtype
            )
        self.index: dict[Tensor, int] = {param: index for index, param in enumerate(module.parameters())}
        self._weights = {storage_id(param): index for param, index in self.index.items()}
        for param in self.index:
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(self._take_gradient)
        self.begin()

    def begin(self) -> None:
        """Start a timeline."""
        self._marks: list[Mark] = []
        self._readings: list[tuple[int, int]] = []
        self._highest = self._start = self.live
        self._block = 0
        self._held = frozenset(self._gradients)

    def end(self) -> Timeline:
        """Return the timeline since `begin`, and start the next."""
        self.mark(Event.END)
        highest, now = np.array(self._readings, dtype=float).T
        timeline = Timeline(tuple(self._marks), highest, now, self._start, self._held)
        self.begin()
        return timeline

    def mark(self, event: Event, index: int = -1) -> None:
        self._marks.append((event, index))
        self._readings.append((self._highest, self.live))
        self._highest = self.live

    def clear(self, params: Iterable[Tensor]) -> None:
        """Note that these parameters' gradients are dropped."""
        for index in sorted(self._gradients.intersection(map(self.index.get, params))):
            self._gradients.remove(index)
            self.mark(Event.CLEAR, index)

    def step(self, params: list[Tensor]) -> None:
        """Note the step of the optimizer that has these parameters. It frees their gradients."""
        if params:
            self.mark(Event.STEP, self.index[params[0]])
        self.clear(params)

    def made_up_float(self) -> float:
        """A float is mostly read for the logs. Any other value decides a branch or a shape, and raises."""
        self.guesses[users_line()] = None
        return 1.0

    def after(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        inputs = list(_tensors((*args, *kwargs.values())))
        read = list(map(storage_id, inputs))
        backward, before = current_backward(), self._backward
        self._backward = backward
        if 0 <= backward < before:
            self.mark(Event.RELEASE)
        event = Event.KEEP if backward >= 0 and torch.is_grad_enabled() else Event.READ
        for key in () if func.is_view else read:
            index = self._weights.get(key, self._casts.get(key))
            if index is not None and self._marks[-1:] != [(event, index)]:
                self._note_block(index, in_backward=backward >= 0)
                self.mark(event, index)
        outputs = list(_tensors([result]))
        self.lengths.update(*(tensor.shape for tensor in outputs))
        new = [tensor for tensor in outputs if (key := storage_id(tensor)) not in read and key not in self._storages]
        for tensor in new:
            if self.device.type == "cpu" or tensor.device.type == self.device.type:
                storage, key = tensor.untyped_storage(), storage_id(tensor)
                is_reserve = func in fake_tensors.FUSED_RNNS and tensor is outputs[3]
                size = _reserve(func, args, outputs[0]) if is_reserve else storage.nbytes()
                self._storages[key] = weakref.ref(storage, functools.partial(self._free, key)), size
                self.live += size
        self._highest = max(self._highest, self.live + _workspace(func, inputs, outputs))
        if func is fake_tensors.cast and new and read[0] in self._weights and backward < 0:
            self._casts[storage_id(result)] = self._weights[read[0]]
            self.mark(Event.CAST, self._weights[read[0]])
        if self.mixing is not None:
            self.mixing.follow(func, args, kwargs, inputs, outputs)

    def _note_block(self, index: int, *, in_backward: bool) -> None:
        """Mark where the weights enter or leave recomputed blocks. A backward meets those that its forward did."""
        if not in_backward:
            self._blocks[index] = block_elements()
        if (block := self._blocks.get(index, 0)) != self._block:
            self._block = block
            self.mark(Event.BLOCK, block)

    def _free(self, key: int, _: Any) -> None:
        self.live -= self._storages.pop(key)[1]
        if key in self._casts:
            self.mark(Event.UNCAST, self._casts.pop(key))

    def _take_gradient(self, param: Tensor) -> None:
        param.grad = None
        self._gradients.add(self.index[param])
        self.mark(Event.GRADIENT, self.index[param])


def _workspace(func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Return the bytes that a kernel allocates and frees again.

    A convolution copies an operand to put its channels last, and before that to make it contiguous.
    """
    if func not in _CONVOLUTIONS:
        return 0
    operands = inputs if func is _aten.convolution_backward.default else (*inputs, *outputs)
    copied = (tensor for tensor in operands if not tensor.is_contiguous(memory_format=torch.channels_last))
    return sum(tensor.numel() * tensor.element_size() * (1 if tensor.is_contiguous() else 2) for tensor in copied)


def _reserve(func: Any, args: Any, output: Tensor) -> int:
    """Return the bytes that a fused RNN saves for backward. On fake tensors, torch leaves that result empty."""
    layers = 1 if func is _aten.mkldnn_rnn_layer.default else args[9]
    return _RNN_VALUES * layers * output.numel() * output.element_size()


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            if has_storage(value):
                yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
