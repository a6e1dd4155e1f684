"""Triton kernels: `run` selects Triton's interpreter, and a launch has it work on the tensors' own memory."""

import ctypes
import dataclasses
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from cuda_emulator import graphs, native, races
from cuda_emulator.host import HostCall, leaves, map_leaves, on_host

_written: set[int] = set()  # One address from each store of the running kernel.


def _noting_address(store: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of the interpreter that writes, to learn which of a kernel's tensors are its outputs."""
    names = list(inspect.signature(store).parameters)
    pointers_at = names.index("ptrs" if "ptrs" in names else "ptr")
    mask_at = names.index("mask") if "mask" in names else None

    def noting(*args: Any, **kwargs: Any) -> Any:
        addresses = args[pointers_at].data
        if mask_at is not None:
            addresses = addresses[args[mask_at].data.astype(bool)]
        _written.update(addresses.flat[:1].tolist())
        return store(*args, **kwargs)

    return noting


def patch_interpreter() -> None:
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    # Its checks of integer overflow take most of its time, and assert nothing outside Triton's debug mode.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    for name in ("create_masked_store", "create_atomic_rmw", "create_atomic_cas"):
        setattr(interpreter_builder, name, _noting_address(getattr(interpreter_builder, name)))
    interpret = GridExecutor.__call__

    def interpret_and_note(kernel: GridExecutor, *args: Any, **kwargs: Any) -> None:
        _written.clear()
        interpret(kernel, *args, **kwargs)
        for tensor in leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor):
                start, size, *_ = races.region(tensor)
                races.note_launched(tensor, writes=any(start <= address < start + size for address in _written))

    def launch(kernel: GridExecutor, *args: Any, **kwargs: Any) -> None:
        devices = {x.device for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        if not any(device.type == "cuda" for device in devices):
            interpret(kernel, *args, **kwargs)
            return
        if devices != {torch.device("cuda", torch.cuda.current_device())}:
            raise ValueError(f"A Triton kernel on cuda:{torch.cuda.current_device()} got tensors on {devices}")
        races.begin(f"the Triton kernel {kernel.fn.__name__}")
        native.emulator_launch(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        with _disable_current_modes():
            call = HostCall(interpret_and_note, (kernel, *map_leaves(on_host, args)), map_leaves(on_host, kwargs))
            if (tape := graphs.current_tape()) is None:
                call.run()
            else:
                tape.append(call)

    GridExecutor.__call__ = launch
