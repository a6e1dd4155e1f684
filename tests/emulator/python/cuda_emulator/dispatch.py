"""Each operator on a CUDA tensor runs twice: torch's real CUDA code, for its checks, allocations and launches, and
then the CPU kernel on the same memory, for the numbers."""

import ctypes
import enum
import functools
import threading
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from cuda_emulator import graphs, native, races, triton_kernels
from cuda_emulator.host import HostCall, leaves, map_leaves, on_host
from cuda_emulator.sparse import SPARSE_STAND_INS
from cuda_emulator.stand_ins import STAND_INS

# fmt: off
# These need no kernel, so the native half does all of their work.
NO_ARITHMETIC = {
    "_local_scalar_dense", "_pin_memory", "_unsafe_view", "empty", "empty_like", "empty_strided", "is_pinned",
    "is_same_size", "is_set_to", "new_empty", "new_empty_strided", "record_stream", "resize_", "set_",
}
# Given a CPU tensor, these of them read its values.
READS_ON_HOST = {"_local_scalar_dense", "_pin_memory"}
# These call cuBLAS, cuDNN, cuFFT, cuSOLVER or NVRTC, which need a real driver. In-place forms are included.
NEEDS_LIBRARY = {
    "_addmm_activation", "addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv", "vdot",
    "convolution", "convolution_backward", "_fft_c2c", "_fft_c2r", "_fft_r2c",
    "_linalg_eigh", "_linalg_svd", "linalg_cholesky_ex", "linalg_inv_ex", "linalg_qr",
    "digamma", "erfc", "erfinv", "exp2", "i0", "lgamma", "prod", "sinc",
}
# These wait for a kernel's result on the host, to size their output or to return it.
READS_BACK = {
    "_unique2", "allclose", "bincount", "equal", "isin", "masked_select", "nonzero", "unique_consecutive", "unique_dim",
}
# fmt: on

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# A generator's offset can't be read in a capture, so each random operator's step is remembered from eager calls.
_draws: dict[tuple[OpOverload, torch.Size], int] = {}
FEWEST_DRAWS = 4


class Route(enum.Enum):
    CUDA_ONLY = enum.auto()
    HOST_ONLY = enum.auto()
    SYNC_THEN_HOST = enum.auto()
    BOTH = enum.auto()
    BY_PARTS = enum.auto()  # Written in terms of other operators, each of which comes back to the mode.


@functools.cache
def _name(op: OpOverload) -> str:
    return op.overloadpacket.__name__.removesuffix("_")


@functools.cache
def _route(op: OpOverload) -> Route:
    if op.namespace != "aten":
        return Route.CUDA_ONLY if op.namespace in ("c10d", "prim", "profiler") else Route.BY_PARTS
    if not torch._C._dispatch_has_kernel(op.name()):  # Such as `aten.sym_size`, which only TorchScript knows.
        return Route.CUDA_ONLY
    has_kernel = op.has_kernel_for_dispatch_key
    if has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CUDA):
        return Route.BY_PARTS
    if op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket.__name__ in NO_ARITHMETIC:
        return Route.CUDA_ONLY
    if _name(op) in NEEDS_LIBRARY:
        return Route.HOST_ONLY
    return Route.SYNC_THEN_HOST if _name(op) in READS_BACK else Route.BOTH


@functools.cache
def _implementation(op: OpOverload) -> DispatchKey:
    keys = DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeImplicitAutograd
    return next(key for key in keys if op.has_kernel_for_dispatch_key(key))


def _cuda_device(args: Args, kwargs: Kwargs) -> torch.device | None:
    for value in leaves((args, kwargs)):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.device
        if isinstance(value, torch.device) and value.type == "cuda":
            return value
    return None


def _selects_by_mask(op: OpOverload, args: Args) -> bool:
    return _name(op) == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])


def _is_sparse(op: OpOverload, args: Args) -> bool:
    return _name(op).startswith("_sparse_coo") or any(isinstance(x, torch.Tensor) and x.is_sparse for x in leaves(args))


def _host_call(op: OpOverload, args: Args, kwargs: Kwargs) -> HostCall:
    kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
    return HostCall(STAND_INS.get(_name(op), op), map_leaves(on_host, args), map_leaves(on_host, kwargs))


def _run_on_both(op: OpOverload, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
    tape = graphs.current_tape()
    generator = _generator(args, kwargs, device) if torch.Tag.nondeterministic_seeded in op.tags else None
    offset = generator.get_offset() if generator and tape is None else 0

    native.emulator_set_dry_run(True)
    try:
        result = op(*args, **kwargs)
    finally:
        native.emulator_set_dry_run(False)

    call = _host_call(op, args, kwargs)  # Only now, since the operator may have resized its `out`.
    call.outputs, call.generator = map_leaves(on_host, result), generator
    if generator:
        key = op, next(leaves(result)).shape
        if tape is None:
            _draws[key] = generator.get_offset() - offset
        call.draws = _draws.get(key, FEWEST_DRAWS)
    if tape is None:
        call.run(offset)
    else:
        tape.append(call)
    return result


def _generator(args: Args, kwargs: Kwargs, device: torch.device) -> torch.Generator:
    for value in leaves((args, kwargs)):
        if isinstance(value, torch.Generator):
            return value
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


def _launch(device: torch.device) -> None:
    native.emulator_launch(ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream))


def _run_on_host(op: OpOverload, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
    """The CUDA code can't run, so the CPU kernel also decides the result's shape."""
    tape = graphs.current_tape()
    call = _host_call(op, args, kwargs)
    if op._schema.is_mutable:
        written = [kwargs[argument.name] for argument in op._schema.arguments if argument.is_out] or [args[0]]
        result = written[0] if len(written) == 1 else tuple(written)
        if tape is None:
            call.run()
    else:
        values = call.kernel(*call.args, **call.kwargs)
        # Without cuDNN a convolution's result is row-major, and compiled code counts on that.
        layout = torch.contiguous_format if _name(op).startswith("convolution") else torch.preserve_format
        allocate = functools.partial(torch.empty_like, device=device, memory_format=layout)
        result = map_leaves(lambda x: allocate(x) if isinstance(x, torch.Tensor) else x, values)
        call.outputs = map_leaves(on_host, result)
        if tape is None:
            call.store(values)
    if tape is not None:
        tape.append(call)
    return result


def _compute(op: OpOverload, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
    if _route(op) is Route.HOST_ONLY:
        _check_same_device(op, args, kwargs)
        _launch(device)
        return _run_on_host(op, args, kwargs, device)
    if _route(op) is Route.SYNC_THEN_HOST or _selects_by_mask(op, args):
        _launch(device)
        torch.cuda.current_stream(device).synchronize()
        result = _run_on_host(op, args, kwargs, device)
        if not isinstance(result, bool):
            _launch(device)  # Another kernel fills the output, now that its size is known.
        return result
    return _run_on_both(op, args, kwargs, device)


def _check_same_device(op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    devices = {str(value.device) for value in leaves((args, kwargs)) if isinstance(value, torch.Tensor)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {sorted(devices)}")


class Arithmetic(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or `torch.compile` would leave every frame uncompiled."""
        return True

    def __torch_dispatch__(
        self, op: OpOverload, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return op(*args, **kwargs)  # Nothing is computed while shapes are traced.
        if any(kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl for kind in types):
            return NotImplemented  # A subclass such as DTensor goes first, and comes back with plain tensors.
        device = _cuda_device(args, kwargs)
        if device is None:
            result = op(*args, **kwargs)
            if _route(op) is not Route.CUDA_ONLY or _name(op) in READS_ON_HOST:
                races.note_on_host(op, args, kwargs, result)
            return result
        if (_route(op) is Route.CUDA_ONLY and op.is_view) or str(kwargs.get("device")) == "meta":
            return op(*args, **kwargs)
        races.begin(op)
        if _route(op) is Route.CUDA_ONLY:
            return op(*args, **kwargs)
        if _is_sparse(op, args):
            with self:
                kernel = SPARSE_STAND_INS.get(op) or functools.partial(op._op_dk, DispatchKey.SparseCUDA)
                return kernel(*args, **kwargs)
        if _route(op) is Route.BY_PARTS:
            with self:
                return op._op_dk(_implementation(op), *args, **kwargs)
        result = _compute(op, args, kwargs, device)
        races.note_on_device(op, args, kwargs, result)
        return result


def _enter_in_new_threads() -> None:
    """Modes belong to a thread. Autograd's threads inherit them, but Python's don't."""
    real_bootstrap = threading.Thread._bootstrap_inner

    def bootstrap(thread: threading.Thread) -> None:
        torch._C._push_on_torch_dispatch_stack(Arithmetic())
        try:
            real_bootstrap(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = bootstrap


def activate() -> None:
    torch.backends.cudnn.enabled = False
    for enable in ("enable_flash_sdp", "enable_mem_efficient_sdp", "enable_cudnn_sdp"):
        getattr(torch.backends.cuda, enable)(False)  # Fused attention has no CPU twin.
    graphs.patch_cuda_graph()
    races.patch_host_reads()
    races.patch_ddp()
    triton_kernels.patch_interpreter()
    _enter_in_new_threads()
    torch._C._push_on_torch_dispatch_stack(Arithmetic())
    ctypes.c_bool.in_dll(native, "emulator_has_arithmetic").value = True
