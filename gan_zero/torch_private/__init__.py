"""Every private name of torch that gan_zero uses. Importing this file checks their names and their parameters.

Functions that torch writes in plain C show no parameters, and no check sees a change of meaning. So `pyproject.toml`
admits only versions that the tests have passed on.
"""

import contextlib
import functools
import importlib
import operator
import pickle
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.patching import patched
from gan_zero.signatures import describe_change

VERSIONS = ">=2.11,<2.17"  # As in `pyproject.toml`.


def find(path: str, *parameters: str, root: Any = torch) -> Any:
    """Return the attribute at a dotted path, or raise an error that names the torch to install.

    For a function, `parameters` are the lists that it may have; see `describe_change`.
    """
    fix = f'Run `pip install "torch{VERSIONS}"`.'
    try:
        found = functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        raise ImportError(f"gan_zero needs `{path}`, which torch {torch.__version__} lacks. {fix}") from None
    if parameters and (change := describe_change(found, *parameters)):
        raise ImportError(f"gan_zero needs `{path}`, which in torch {torch.__version__} {change}. {fix}")
    return found


def _getter(name: str, sample: Any) -> Callable[[Any], Any]:
    """Return a function that gets an attribute, after checking that `sample` has it."""
    find(name, root=sample)
    return operator.attrgetter(name)


# Arithmetic on lists of tensors, in one kernel.
foreach_clamp_max_, foreach_clamp_min_ = find("_foreach_clamp_max_"), find("_foreach_clamp_min_")
foreach_add_, foreach_sub_ = find("_foreach_add_"), find("_foreach_sub_")
foreach_copy_, foreach_lerp_, foreach_norm = find("_foreach_copy_"), find("_foreach_lerp_"), find("_foreach_norm")
foreach_mul, foreach_mul_, chunk_cat = find("_foreach_mul"), find("_foreach_mul_"), find("_chunk_cat")
foreach_norm_operator = find("ops.aten._foreach_norm.Scalar")
tree_leaves = find("utils._pytree.tree_leaves", "tree, is_leaf, ...")
tree_map = find("utils._pytree.tree_map", "func, tree, ...")
tree_map_only = find("utils._pytree.tree_map_only", "type_or_types_or_pred, func, tree, ...")
register_pytree_node = find("utils._pytree.register_pytree_node", "cls, flatten_fn, unflatten_fn, ...")

# Operators.
TorchDispatchMode: Any = find("utils._python_dispatch.TorchDispatchMode")
schema_of = _getter("_schema", torch.ops.aten.add.Tensor)
_is_key_excluded = find("_C._dispatch_tls_is_dispatch_key_excluded", "arg0, ...")
_ABOVE_PYTHON_DISPATCH = find("_C.DispatchKey.PythonTLSSnapshot")  # It is excluded inside `__torch_dispatch__`.
_compile_context = find("_guards.CompileContext.try_get", "")


def in_compiler() -> bool:
    """Whether the compiler is building a graph or its guards on this thread, and not running one."""
    return _compile_context() is not None


def is_inspecting() -> bool:
    """Whether this thread is in the compiler, or in a `__torch_dispatch__`, as on a compiled graph's first run."""
    return in_compiler() or _is_key_excluded(_ABOVE_PYTHON_DISPATCH)


_profiler = find("autograd.profiler")
find("_is_profiler_enabled", root=_profiler)


def is_profiling() -> bool:
    """Whether one of torch's profilers is recording, on any thread."""
    return _profiler._is_profiler_enabled


# Tensors and their subclasses.
version_of: Callable[[Tensor], int] = _getter("_version", Tensor)
_base = _getter("_base", Tensor)
sparse_indices, sparse_values = find("Tensor._indices"), find("Tensor._values")
make_subclass, make_wrapper_subclass = find("Tensor._make_subclass"), find("Tensor._make_wrapper_subclass")
data_property, to_copy = find("_C.TensorBase.data"), find("ops.aten._to_copy.default")
no_torch_function, without_subclasses = (
    find("_C._disabled_torch_function_impl"),
    find("_C.DisableTorchFunctionSubclass"),
)
has_compatible_shallow_copy_type = find("_has_compatible_shallow_copy_type")
in_func_transform = find("_C._are_functorch_transforms_active", "...")
outside_func_transforms = find("_C._DisableFuncTorch")
without_func_levels = find("_functorch.pyfunctorch.temporarily_clear_interpreter_stack", "...")
_is_func_wrapper = find("_C._functorch.is_functorch_wrapped_tensor", "arg0, ...")
_is_zeros = find("Tensor._is_zerotensor")
PROPERTIES_WITHOUT_VALUES = ("_version", "_base", "_backward_hooks", "_post_accumulate_grad_hooks")
_storage_use_count = find("_C._storage_Use_Count", "arg0, ...")
_storage_handle = _getter("_cdata", torch.UntypedStorage)
_set_access_error = find("_C._set_storage_data_ptr_access_error_msg", "arg0, arg1, ...")


def pass_for_parameter(tensor: Tensor) -> None:
    """Have `isinstance` take a tensor of a subclass for an `nn.Parameter`."""
    tensor._is_param = True


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor of which this one is a view, or else itself."""
    return tensor if (base := _base(tensor)) is None else base


def has_storage(tensor: Tensor) -> bool:
    """Whether a plain tensor has one block of memory. The wrappers of `torch.func` and its zero tangents have none."""
    return tensor.layout == torch.strided and not (tensor.is_nested or _is_func_wrapper(tensor) or _is_zeros(tensor))


def storage_id(tensor: Tensor) -> int:
    """Return a number that only this tensor's storage has, for as long as it lives. It reads no data."""
    return _storage_handle(Tensor.untyped_storage(tensor))


def refuse_access(tensor: Tensor, message: str) -> None:
    """Make every read or write of this tensor's storage raise a `RuntimeError` with this message, in C++ too."""
    _set_access_error(storage_id(tensor), message)


def count_sharers(tensor: Tensor) -> int:
    """Return how many tensors have this one's storage, itself included."""
    # Python's object for the storage holds one more reference.
    return _storage_use_count(storage_id(tensor)) - 1


_use_count = find("Tensor._use_count")


def is_held_in_cpp(param: Tensor) -> bool:
    """Whether C++ code holds a leaf tensor, as a TorchScript module does, or a graph that has saved it."""
    if (holders := _use_count(param) - 1) != 1 or not param.requires_grad:
        return holders > 0
    with torch.inference_mode(False):  # The one holder may be its `AccumulateGrad` node. Now there is such a node.
        _edge = torch.autograd.graph.get_gradient_edge(param)
        return _use_count(param) > 2


# Autograd.
will_engine_execute_node, current_backward = find("_C._will_engine_execute_node"), find("_C._current_graph_task_id")
at_end_of_backward = find("autograd.Variable._execution_engine.queue_callback")
accumulation_hooks = _getter("_post_accumulate_grad_hooks", Tensor)  # By their handles' ids, in order; or `None`.
push_saved_tensors_hooks = find("_C._autograd._push_saved_tensors_default_hooks", "arg0, arg1, ...")
pop_saved_tensors_hooks = find("_C._autograd._pop_saved_tensors_default_hooks", "...")
top_saved_tensors_hooks = functools.partial(find("_C._autograd._top_saved_tensors_default_hooks", "arg0, ..."), False)
allows_saved_tensors_hooks = find("_C._autograd._saved_tensors_hooks_is_enabled", "...")  # Not in `torch.func.grad`.
_count_modes, _modes = (
    find("_C._len_torch_dispatch_stack"),
    find("utils._python_dispatch._get_current_dispatch_mode_stack"),
)
_without_modes = find("utils._python_dispatch._disable_current_modes", "")
_without_top_mode = find("utils._python_dispatch._pop_mode_temporarily", "k")
_CHECKPOINT = importlib.import_module("torch.utils.checkpoint")
_SELECTIVE = find("_CachingTorchDispatchMode", root=_CHECKPOINT), find("_CachedTorchDispatchMode", root=_CHECKPOINT)


def outside_selective_checkpoint() -> contextlib.AbstractContextManager[Any]:
    """Return a context whose operators neither selective checkpointing nor `recompute` sees. Both run them again."""
    if not _count_modes():
        return contextlib.nullcontext()
    stack = contextlib.ExitStack()
    while any(isinstance(mode, _SELECTIVE) for mode in _modes()):  # The modes below them must still see everything.
        stack.enter_context(_without_top_mode())
    return stack


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """A context whose operators run on real tensors, and are neither traced nor recorded for a recomputation."""
    is_traced = _count_modes() and any(mode.is_infra_mode() for mode in _modes())
    with _without_modes() if is_traced else outside_selective_checkpoint(), outside_func_transforms():
        yield


def mark_as_internal(pack: Any, outer: tuple[Any, Any] | None) -> None:
    """Have selective checkpointing look past this hook to the `outer` ones. It raises under a hook of the user's."""
    pack._checkpoint_internal, pack._user_hooks = True, outer


def in_backward() -> bool:
    """Whether this thread is running a backward."""
    return current_backward() != -1


_CLIPPING = importlib.import_module("torch.nn.utils.clip_grad")
_group_for_clipping = find("_group_tensors_by_device_and_dtype", "tensorlistlist, ...", root=_CLIPPING)


def before_clipping(hook: Callable[[list[Tensor]], None]) -> None:
    """From now on, have torch's functions that clip or measure gradients first call `hook` with those.

    Torch has no hook there, nor for an assignment to `p.grad`. All these functions begin by grouping their tensors.
    """

    def group(lists: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            hook(lists[0])
        return _group_for_clipping(lists, *args, **kwargs)

    _compiler("_dynamo.eval_frame", "skip_code")(group.__code__)  # Unless its caller is compiled.
    vars(_CLIPPING)["_group_tensors_by_device_and_dtype"] = group


# Modules. These give a module's own containers, to read quickly or to edit.
_MODULE = nn.Module()
own_parameters, own_buffers = _getter("_parameters", _MODULE), _getter("_buffers", _MODULE)
forward_pre_hooks, forward_hooks = _getter("_forward_pre_hooks", _MODULE), _getter("_forward_hooks", _MODULE)
always_called_hooks = _getter("_forward_hooks_always_called", _MODULE)
_global_forward_hooks = find("nn.modules.module._global_forward_hooks")
COMPILED_CALL = "_compiled_call_impl"  # If a module has this attribute, calling the module calls it.
_compiled_call, eager_call = _getter(COMPILED_CALL, _MODULE), _getter("_call_impl", _MODULE)
_unsaved_buffers = _getter("_non_persistent_buffers_set", _MODULE)
_is_tracing = getattr(torch.jit, "is_tracing", bool)
_dispatch_mode, _PROXY_MODE = find("_C._get_dispatch_mode"), find("_C._TorchDispatchModeKey.PROXY")
rnn_weights = _getter("_flat_weights", nn.RNN(1, 1, device="meta"))


def has_global_forward_hooks() -> bool:
    """Whether any hook runs after the forward of every module."""
    return bool(_global_forward_hooks)


def set_own_parameters(module: nn.Module, params: dict[str, Any]) -> None:
    """Replace the dict in which a module keeps its own parameters."""
    vars(module)["_parameters"] = params


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that are saved, by name. `state_dict` would tell too, but the user may have overridden it."""
    return {
        f"{path}.{name}" if path else name: buffer
        for path, owner in module.named_modules(remove_duplicate=False)
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
        if name not in _unsaved_buffers(owner)
    }


def is_compiled(module: nn.Module) -> bool:
    """Whether a module was compiled, by `torch.compile(module)` or `module.compile()`."""
    call = _compiled_call(module)
    call = call.compiled if isinstance(call, _WrappedCall) else call
    return not is_scripted(module) and ("_orig_mod" in module._modules or call is not None)


class _WrappedCall:
    """What `wrap_call` puts in the place of a module's compiled call."""

    def __init__(self, module: nn.Module, compiled: Any, begin: Callable[[], Any]) -> None:
        self._module, self.compiled, self._begin = weakref.ref(module), compiled, begin

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        end, succeeded = self._begin(), False
        try:
            result = (self.compiled or self._module()._call_impl)(*args, **kwargs)  # type: ignore[union-attr]
            succeeded = True
        finally:
            if end is not None:
                end(succeeded)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """Become `None` in a copy of the module. Torch drops this attribute too, but not for every class."""
        return type(None), ()


def wrap_call(module: nn.Module, begin: Callable[[], Callable[[bool], None] | None] | None) -> None:
    """Have each call of a module first call `begin`, and last what that returns, with whether the call succeeded.

    `None` undoes that. Unlike hooks, it is in no copy, pickle or script of the module, and breaks no compiled graph.
    """
    call = vars(module).pop(COMPILED_CALL, None)
    call = call.compiled if isinstance(call, _WrappedCall) else call
    if begin is not None:
        _compiler("_dynamo.eval_frame", "skip_code")(_WrappedCall.__call__.__code__)  # But not what it calls.
        call = _WrappedCall(module, call, begin)
    if call is not None:
        vars(module)[COMPILED_CALL] = call


def is_call_wrapped(module: nn.Module) -> bool:
    """Whether `wrap_call` is in effect, and is the outermost wrapper."""
    return isinstance(_compiled_call(module), _WrappedCall)


def names_ignored_by_ddp(module: nn.Module) -> frozenset[str]:
    """Return the names of the parameters and buffers that a DDP around this module would leave alone."""
    return frozenset(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def is_scripted(module: object) -> bool:
    """Whether this is a TorchScript module."""
    return issubclass(type(module), getattr(torch.jit, "ScriptModule", ()))  # TorchScript is on its way out.


def is_exporting() -> bool:
    """Whether `jit.trace`, `torch.export`, an ONNX export or `make_fx` is recording the operators that run."""
    return _is_tracing() or torch.compiler.is_exporting() or _dispatch_mode(_PROXY_MODE) is not None


def before_export(hook: Callable[[nn.Module], None]) -> None:
    """From now on, have `torch.export` first call `hook` with the module. Torch has no hook there."""
    export, name = importlib.import_module("torch.export._trace"), "_get_original_state_dict"
    list_tensors = find(name, "mod", root=export)

    def check_and_list(mod: nn.Module) -> Any:
        hook(mod)
        return list_tensors(mod)

    vars(export)[name] = check_and_list


def metadata_of(state_dict: Any) -> Any:
    """Return the versions of the modules that made a state dict, which `load_state_dict` reads."""
    return getattr(state_dict, "_metadata", None)


def set_metadata(state_dict: Any, metadata: Any) -> None:
    """Set what `metadata_of` returns."""
    state_dict._metadata = metadata


# Optimizers and schedulers.
_OPTIMIZER = importlib.import_module("torch.optim.optimizer")
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_GLOBAL_STEP_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
_STATE_DICT_HOOKS = [f"_optimizer_{verb}state_dict_{when}_hooks" for verb in ("", "load_") for when in ("pre", "post")]
_CAST_ON_LOADING = "_process_value_according_to_param_policy"
for _name in _GLOBAL_STEP_HOOKS:
    find(_name, root=_OPTIMIZER)
find(f"optim.Optimizer.{_CAST_ON_LOADING}", "param, value, param_id, param_groups, key")
allow_foreach = find("_foreach_supported_types", root=_OPTIMIZER).append  # For a subclass of `Tensor`.
WRAPPED_BY_SCHEDULER = "_wrapped_by_lr_sched"  # A mark on `step`.


def note_step(optimizer: Optimizer) -> None:
    """Mark an optimizer as having stepped, or its scheduler warns that it was stepped before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def unscales_by_itself(optimizer: Optimizer) -> bool:
    """Whether a `GradScaler` hands this optimizer scaled gradients, as it does a fused one."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    """Whether any hook runs before this optimizer's step, beside the one global hook that gan_zero has."""
    return bool(getattr(optimizer, _STEP_HOOKS[0]) or len(getattr(_OPTIMIZER, _GLOBAL_STEP_HOOKS[0])) > 1)


def has_hooks(optimizer: Optimizer, method: str) -> bool:
    """Whether an optimizer has hooks on this method, `state_dict` or `load_state_dict`."""
    return any(getattr(optimizer, name) for name in _STATE_DICT_HOOKS if name.startswith(f"_optimizer_{method}"))


@contextlib.contextmanager
def without_step_hooks(optimizer: Optimizer) -> Iterator[None]:
    """A context in which an optimizer's step runs neither its own hooks nor the global ones."""
    with (
        patched(optimizer, **{name: {} for name in _STEP_HOOKS}),
        patched(_OPTIMIZER, **{name: {} for name in _GLOBAL_STEP_HOOKS}),
    ):
        yield


def loading_uncast(place: Callable[[Tensor, Tensor], Tensor]) -> contextlib.AbstractContextManager[None]:
    """Return a context in which an optimizer's `load_state_dict` passes each tensor to `place(parameter, value)`.

    Otherwise it would copy all state to the parameters' device, and round it to their dtype.
    """

    def cast(param: Tensor, value: Tensor, param_id: Any, param_groups: Any, key: Any = None) -> Tensor:
        return value if key == "step" else place(param, value)

    return patched(Optimizer, **{_CAST_ON_LOADING: staticmethod(cast)})


# Process groups.
default_store = find("distributed.distributed_c10d._get_default_store", "...")
broadcast_coalesced = find("distributed._broadcast_coalesced", "process_group, tensors, buffer_size, src, ...")
backend_of = find("distributed.ProcessGroup._get_backend", "device, ...")
device_types_of = _getter("_device_types", dist.ProcessGroup)
_dump_flight_recorder = find(
    "_C._distributed_c10d._dump_fr_trace", "includeCollectives, includeStackTraces, onlyActive, ..."
)
find("_C._distributed_c10d.Backend._get_sequence_number_for_group", "...")
find("distributed.ProcessGroup._register_backend", "device, backend_type, backend, ...")
find("distributed.ProcessGroup._set_default_backend", "backend_type, ...")
find("distributed.distributed_c10d._world.pg_names")
find("distributed.distributed_c10d._process_group_name", "ranks, use_hashed_name, ...")
find("distributed.distributed_c10d._get_split_source", "pg", "pg, requested_backend, ...")


def process_groups() -> dict[dist.ProcessGroup, str]:
    """Return the process groups that this rank is in, each with the name that all its members know it by."""
    return dict(dist.distributed_c10d._world.pg_names)


def is_alive(group: dist.ProcessGroup | None) -> bool:
    """Whether a process group has not been destroyed."""
    return group in dist.distributed_c10d._world.pg_names


def new_gloo_group(store: dist.Store, rank: int, size: int, timeout: Any) -> dist.ProcessGroup:
    """Make a gloo process group that torch does not list. Collective."""
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, rank, size, timeout))
    return group


def new_named_group(ranks: list[int], name: str, backend: str, timeout: Any) -> Any:
    """Make a process group under this name. Only these global ranks call it.

    Torch names a group after the count of groups made so far, and splits NCCL's communicator off the default one. Both
    need every rank of the job, or else the user's next `new_group` would hang.
    """
    order: Any = {} if ranks == sorted(ranks) else {"sort_ranks": False}  # A torch that lacks it makes no such group.
    with patched(
        dist.distributed_c10d, _process_group_name=lambda *_, **__: name, _get_split_source=lambda *_, **__: None
    ):
        return dist.new_group(ranks, timeout, backend, use_local_synchronization=True, **order)


def groups_with_unfinished_gloo_collectives() -> set[str]:
    """Return the names of those process groups, from torch's flight recorder. Sends and receives don't count."""
    entries = pickle.loads(_dump_flight_recorder(True, False, True)).get("entries", ())
    return {entry["process_group"][0] for entry in entries if not (entry["retired"] or entry["is_p2p"])}


def count_collectives(group_or_backend: Any) -> int:
    """Return how many collectives this rank has entered. Gloo counts sends and receives too, and NCCL doesn't."""
    return group_or_backend._get_sequence_number_for_group()


def timeout_of(group: dist.ProcessGroup) -> Any:
    """Return the timeout of a process group's collectives."""
    return find("options._timeout", root=backend_of(group, device_types_of(group)[0]))


# CUDA. A build without CUDA lacks these, so they are looked up when they are called.
def has_cuda_context(index: int) -> bool:
    """Whether this process has created a CUDA context on that GPU."""
    return find("_C._cuda_hasPrimaryContext")(index)


def clear_cublas_workspaces() -> None:
    """Free the memory that cuBLAS keeps for each stream."""
    find("_C._cuda_clearCublasWorkspaces")()


# The compiler takes seconds to import, so these too are looked up when they are called.
def _compiler(module: str, name: str) -> Any:
    return find(name, root=importlib.import_module(f"torch.{module}"))


def before_compiling(hook: Callable[..., None]) -> None:
    """Have the compiler call `hook` before it looks at any code. That lasts until `torch.compiler.reset`."""
    if hook not in (hooks := _compiler("_dynamo.callback", "callback_handler.start_callbacks")):
        hooks.append(hook)


def is_held_by_compiler(param: Tensor) -> bool:
    """Whether the compiler has seen a parameter, or any module that holds it. It marks them all."""
    return "_dynamo_static_input_type" in vars(param)


def compiler_backend(name: Any) -> Callable[..., Any]:
    """Return the backend of `torch.compile` that has this name."""
    return _compiler("_dynamo", "lookup_backend")(name)


def compiler_error() -> type[Exception]:
    """Return the base class of the compiler's errors."""
    return _compiler("_dynamo.exc", "TorchDynamoException")


def tracing_for_phases() -> Any:
    """Return a context in which a module's integers are not compiled in, and graphs are not split for DDP.

    `global_step` must not be a constant, and DDP's buckets take no account of frozen players.
    """
    return _compiler("_dynamo.config", "patch")(allow_unspec_int_on_nn_module=True, optimize_ddp=False)


def differentiating_for_phases(*, retains_graphs: bool) -> Any:
    """Return a context in which compiled backwards run outside autocast, and keep their inputs if asked to."""
    settings: MutableMapping[str, Any] = {"backward_pass_autocast": "off"}
    if retains_graphs:
        settings["donated_buffer"] = False
    return _compiler("_functorch.config", "patch")(settings)


def make_compiler_notice_freezing() -> None:
    """Have compiled code check whether each parameter is frozen, which in torch 2.11 it does only the first time.

    The setting is read when a function is compiled. It stays, as that may be any function, at any later time.
    """
    if torch.__version__ < "2.12":
        _compiler("_dynamo", "config").skip_tensor_guards_with_matching_dict_tags = False
