"""Triton kernels: `run` selects Triton's interpreter, and a launch has it work on the tensors' own memory."""

import ctypes
import dataclasses
import importlib.util
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from cuda_emulator import graphs, native
from cuda_emulator.host import HostCall, leaves, map_leaves, on_host


def patch_interpreter() -> None:
    if importlib.util.find_spec("triton") is None:
        return
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    # Its checks of integer overflow take most of its time, and assert nothing outside Triton's debug mode.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    interpret = GridExecutor.__call__

    def launch(kernel: GridExecutor, *args: Any, **kwargs: Any) -> None:
        devices = {x.device for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        if not any(device.type == "cuda" for device in devices):
            interpret(kernel, *args, **kwargs)
            return
        if devices != {torch.device("cuda", torch.cuda.current_device())}:
            raise ValueError(f"A Triton kernel on cuda:{torch.cuda.current_device()} got tensors on {devices}")
        native.emulator_launch(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        with _disable_current_modes():
            call = HostCall(interpret, (kernel, *map_leaves(on_host, args)), map_leaves(on_host, kwargs))
            if (tape := graphs.current_tape()) is None:
                call.run()
            else:
                tape.append(call)

    GridExecutor.__call__ = launch
