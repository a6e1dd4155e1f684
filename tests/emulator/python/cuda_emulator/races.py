"""Tells the race detector, native/races.c, which memory each operator touches and which source lines called it."""

import ctypes
import functools
import math
import os
import re
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn.parallel import DistributedDataParallel

from cuda_emulator import native
from cuda_emulator.host import leaves

LINES_SHOWN = 4
# A report leaves out the lines of these and of Python's own library, to get to those of the program.
LIBRARIES = re.compile(r"/cuda_emulator/|-packages/(torch|triton)/|^<frozen ")

for _function in (native.emulator_note_on_device, native.emulator_note_on_host):
    _function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_bool]
_copies_pinned_memory = ctypes.c_bool.in_dll(native, "emulator_copies_pinned_memory")
_sources: dict[tuple[Any, ...], bytes] = {}  # The native half keeps pointers to these.


def begin(operator: object) -> None:
    """Name this thread's coming accesses after `operator` and the lines that call it."""
    native.emulator_begin_operator(_source(operator))


def begin_replay() -> None:
    native.emulator_begin_replay(_source("a graph's replay"))


def note_on_device(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """After `begin` and the operator's launches. The native half sees the host's side of a copy."""
    for tensor, writes in _accesses(op, args, kwargs, result):
        if tensor.is_cuda:
            note_launched(tensor, writes=writes)


def note_launched(tensor: Tensor, *, writes: bool) -> None:
    """This thread's last launch reads or writes the tensor."""
    native.emulator_note_on_device(*region(tensor), writes)


def note_on_host(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """An operator on CPU tensors, which can race only with a copy to or from pinned memory."""
    if _copies_pinned_memory.value:
        begin(op)
        for tensor, writes in _accesses(op, args, kwargs, result):
            if tensor.is_cpu:
                native.emulator_note_on_host(*region(tensor), writes)


def patch_host_reads() -> None:
    """Count `tolist` and `numpy` as reads. They call no operator."""

    def reading(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            result = method(tensor, *args, **kwargs)
            if _copies_pinned_memory.value and type(tensor) is Tensor and tensor.is_cpu and _has_memory(tensor):
                begin(method.__name__)
                native.emulator_note_on_host(*region(tensor), False)
            return result

        return read

    Tensor.tolist, Tensor.numpy = reading(Tensor.tolist), reading(Tensor.numpy)


def patch_ddp() -> None:
    """Wait for the device before and after DDP is built. Lightning builds it on a new stream, with neither wait."""
    build = DistributedDataParallel.__init__

    def synchronize() -> None:
        if torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream():
            torch.cuda.synchronize()

    @functools.wraps(build)
    def build_in_order(*args: Any, **kwargs: Any) -> None:
        synchronize()
        build(*args, **kwargs)
        synchronize()

    DistributedDataParallel.__init__ = build_in_order


def _source(operator: object) -> bytes:
    lines, node = _program_lines(sys._getframe(2)), torch._C._current_autograd_node()
    if node is not None and not lines:  # Autograd's thread has no callers in Python.
        lines = _program_lines(sys._current_frames().get(threading.main_thread().ident))
    key = operator, node and node.name(), *lines
    if (text := _sources.get(key)) is None:
        title = f"{operator} in {key[1]}" if node else str(operator)
        text = _sources.setdefault(key, "".join([title, *(f"\n      {file}:{line}" for file, line in lines)]).encode())
    return text


def _program_lines(frame: FrameType | None) -> list[tuple[str, int]]:
    lines = []
    while frame is not None and len(lines) < LINES_SHOWN:
        if _is_program(file := frame.f_code.co_filename):
            lines.append((file, frame.f_lineno))
        frame = frame.f_back
    return lines


@functools.cache
def _is_program(file: str) -> bool:
    is_pythons = file.startswith(os.path.dirname(os.__file__)) and "-packages/" not in file
    return not is_pythons and not LIBRARIES.search(file)


def _accesses(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[tuple[Tensor, bool]]:
    """Each tensor that the operator touches, and whether it writes it."""
    values = [(args[at] if at < len(args) else kwargs.get(name), writes) for at, name, writes in _tensor_arguments(op)]
    return [
        (tensor, writes)
        for value, writes in (*values, (result, True))
        for tensor in leaves(value)
        if isinstance(tensor, Tensor) and _has_memory(tensor)
    ]


@functools.cache
def _tensor_arguments(op: OpOverload) -> list[tuple[int, str, bool]]:
    """The position and name of each, and whether it is written."""
    name = op.overloadpacket.__name__
    takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
    return [
        (position, argument.name, argument.alias_info is not None and argument.alias_info.is_write)
        for position, argument in enumerate(op._schema.arguments)
        if "Tensor" in str(argument.type) and not (takes_only_a_shape and position == 0)
    ]


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor._is_zerotensor()


def region(tensor: Tensor) -> tuple[int, int, int, int]:
    """The fields of `Region` in native/emulator.h."""
    # Unlike the tensor's `data_ptr`, this makes no call to a subclass.
    start = torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize
    if tensor.is_contiguous():
        return start, tensor.nbytes, tensor.nbytes, 0
    size, width, pitch = 1, 1, 0
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        size += (length - 1) * stride
        if stride <= width and not pitch:
            width = size
        elif length > 1:
            pitch = math.gcd(pitch, stride)
    return start, size * tensor.itemsize, width * tensor.itemsize, pitch * tensor.itemsize
