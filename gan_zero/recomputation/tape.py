"""Recording a forward's operators, and then giving each tensor that outlives it a graph that replays them.

The forward runs as it would anyway, and builds its usual graph. `Tape.commit` replaces that graph. Where a replay would
be wrong, the tape forgets what it has so far, and that part of the usual graph stays.
"""

import contextlib
import dataclasses
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from gan_zero import torch_private
from gan_zero.patching import patched
from gan_zero.recomputation.derivatives import Replay, set_history, take_history
from gan_zero.recomputation.operators import Traits, default_generator, map_leaves, tensors_in, traits_of
from gan_zero.recomputation.program import Program, Read, Step, Value
from gan_zero.torch_private import recording, version_of
from gan_zero.uncompiled import uncompiled

_LARGEST_COPIED_BUFFER = 2**20  # Elements. A larger one is copied only if the forward writes to it.


@dataclasses.dataclass(eq=False)
class _Memory:
    """One storage, which all views of it share."""

    writes: list[Step] = dataclasses.field(default_factory=list)
    outside: list["_Seen"] = dataclasses.field(default_factory=list)  # Its tensors that no recorded step made.
    is_changing: bool = False  # The forward has made it or written to it, and the next one may write again.
    has_differentiable_write: bool = False


@dataclasses.dataclass(eq=False)
class _Seen:
    """What the tape knows of a tensor until it commits."""

    value: Value
    tensor: "weakref.ref[Tensor]"
    memory: _Memory
    is_differentiable: bool
    held: Tensor | None = None  # The tensor, if no replay can compute it.
    alias: Tensor | None = (
        None  # Its values, which `data = ...` doesn't replace. A weight has none, as it may be sharded.
    )
    copy: Tensor | None = None  # Its values when it was read, if they may change.


class _Saved:
    """A tensor that the usual graph has saved."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self._version = version_of(tensor)

    def unpack(self) -> Tensor:
        if self.tensor is None:
            raise RuntimeError(
                "This backward began at a `grad_fn` from inside a recomputed module. Begin at a tensor, or leave the "
                "module out of `recompute`."
            )
        if version_of(self.tensor) != self._version:  # Autograd skips this check when there are hooks.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"tensor of shape {tuple(self.tensor.shape)}, saved at version {self._version}."
            )
        return self.tensor


class Tape(recording.RecordingMode):
    """The operators that one thread has run in recomputed modules since it last committed."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: list[nn.Module] = []  # Those whose forwards are open, the innermost last.
        self.is_paused = False
        self._function: Step | None = None  # The `autograd.Function` whose forward is running.
        self._is_custom_operator = False  # The next operator runs without a graph, which its own function then adds.
        self._forget()

    def _forget(self) -> None:
        self._count = 0  # Of the steps.
        self._first_node = recording.next_node_number()
        self._seen: dict[int, _Seen] = {}  # By the tensor's `id`.
        self._entries: dict[Value, _Seen] = {}
        self._memories = weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory]()
        self._saved = weakref.WeakSet[_Saved]()

    def keep_graph(self, reason: str) -> None:
        """Leave all that has run so far with its usual graph."""
        if self._saved:
            name = type(self.modules[-1]).__name__
            message = f"`recompute` keeps some activations of {name}, because {reason}. Recompute its parts instead."
            warnings.warn(message, stacklevel=1)
        self._forget()

    # Recording.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return operator(*args, **kwargs)
        traits = traits_of(operator)
        is_grad_enabled, self._is_custom_operator = torch.is_grad_enabled() or self._is_custom_operator, False
        with torch_private.without_subclasses():
            step = self._function or self._begin(operator, traits, is_grad_enabled, args, kwargs)
            if traits.written:
                named = traits.by_name(args, kwargs)
                written = tensors_in([named.get(name) for name in traits.written])
                self._before_writes(step, written, is_repeatable=not traits.is_collective)
            if traits.is_random and (not traits.is_fused_attention or traits.by_name(args, kwargs).get("dropout_p")):
                self._before_draws(step, [*args, *kwargs.values()], is_certain=operator.namespace == "aten")
        result = operator(*args, **kwargs)
        if step is not self._function:
            with torch_private.without_subclasses():
                self._end(step, tensors_in(result))
        return result

    def run_function(self, function: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the forward of an `autograd.Function`, and record it as one step."""
        if self.is_paused or self._function or not recording.is_inside_function():
            return forward(*args, **kwargs)
        if function.__name__.startswith(recording.CUSTOM_OPERATOR_PREFIX):
            self._is_custom_operator = True
            return forward(*args, **kwargs)
        context = args[0] if args and isinstance(args[0], FunctionCtx) else None
        inputs = args[context is not None :]
        tensors = tensors_in((inputs, kwargs))
        with self._paused():
            step = self._begin(function.apply, None, True, inputs, kwargs)
            self._before_draws(step, tensors, is_certain=False)
            device_types = {tensor.device.type for tensor in tensors if not tensor.is_meta}
            step.autocast = {
                each: torch.get_autocast_dtype(each) for each in device_types if torch.is_autocast_enabled(each)
            }
        with patched(self, _function=step):
            result = forward(*args, **kwargs)
        with self._paused():
            if context is not None:
                dirty = list(getattr(context, "dirty_tensors", None) or ())
                self._before_writes(step, dirty, is_repeatable=True)
                # Autograd would make these views too, but where they can't be told from any other.
                same = {id(tensor) for tensor in tensors} - {id(tensor) for tensor in dirty}
                result = map_leaves(Tensor, lambda x: x.view_as(x) if id(x) in same else x, result)
            if function is recording.REENTRANT_CHECKPOINT:
                self.keep_graph("it uses reentrant checkpointing")
            self._end(step, tensors_in(result))
        return result

    def before_hook(self, tensor: Tensor) -> None:
        """Keep the graph of a tensor that is given a hook, which only that graph would call."""
        if not self.is_paused and self._is_ours(tensor.grad_fn):
            self.keep_graph("it puts a hook on a gradient")

    def _begin(self, function: Any, traits: Traits | None, is_grad_enabled: bool, args: Any, kwargs: Any) -> Step:
        step = Step(self._count, function, traits, is_grad_enabled)
        if is_grad_enabled and self._count and any(map(self._has_unseen_graph, tensors_in((args, kwargs)))):
            self.keep_graph("autograd was told of an operation that no operator shows")
            step.index = -1

        def read(tensor: Tensor) -> Read:
            requires_grad = tensor.requires_grad and is_grad_enabled
            seen = self._find(tensor, differentiable=requires_grad) or self._add_outside(tensor)
            step.reads.append(Read(seen.value, requires_grad))
            return step.reads[-1]

        step.arguments = map_leaves(Tensor, read, (args, kwargs))
        return step

    def _end(self, step: Step, results: Sequence[Tensor]) -> None:
        if step.index != self._count or not all(read.value in self._entries for read in step.reads):
            self._forget()  # The graph was kept meanwhile, and with it this step's.
            return
        self._count += 1
        arguments = {id(self._entries[read.value].tensor()) for read in step.reads}
        is_differentiable = step.function is not torch.ops.aten.detach.default and _is_differentiable(step)
        for tensor in results:
            if id(tensor) in arguments and step.function is not torch.ops.aten.lift_fresh.default:
                step.results.append(None)
                continue
            seen = self._add(tensor, step, is_differentiable)
            seen.memory.is_changing |= not seen.memory.outside
            seen.held = tensor if step.traits and step.traits.is_uninitialised else None
            step.results.append(seen.value)
        if results and torch_private.has_storage(results[0]):
            step.layout = results[0].shape, results[0].stride()

    def _before_writes(self, step: Step, tensors: Sequence[Tensor], *, is_repeatable: bool) -> None:
        """Note a step's edits. A replay repeats them on its own tensors, and reads copies of any others."""
        for tensor in tensors:
            if not torch_private.has_storage(tensor) or not (memory := self._memories.get(tensor.untyped_storage())):
                continue
            is_differentiable = _is_differentiable(step) and not self._is_side_effect(step, tensor)
            if is_repeatable and not memory.outside:
                memory.writes.append(step)
                memory.has_differentiable_write |= is_differentiable
            elif is_differentiable or (tensor.requires_grad and not is_repeatable):
                self.keep_graph("it edits a tensor from outside in place")
                step.index = -1
            else:
                for seen in memory.outside:
                    seen.copy = _values_of(seen).clone()
                self._memories[tensor.untyped_storage()] = _Memory(is_changing=True)

    @staticmethod
    def _is_side_effect(step: Step, tensor: Tensor) -> bool:
        """Whether a step that has results of its own edits a tensor without giving it a graph, as batch norm does."""
        is_statistic = step.traits is None or "running_mean" in step.traits.written
        return is_statistic and not tensor.requires_grad

    def _before_draws(self, step: Step, arguments: Sequence[Any], *, is_certain: bool) -> None:
        """Note the state of each generator from which a step may draw."""
        devices = {each.device if isinstance(each, Tensor) else each for each in arguments if _has_device(each)}
        if any(device.type == "cuda" for device in devices) and _is_capturing():
            if is_certain:
                self.keep_graph("a CUDA graph can't repeat its random draws")
                step.index = -1
            return
        generators = [each for each in arguments if isinstance(each, torch.Generator)]
        for generator in generators or filter(None, map(default_generator, devices or [torch.device("cpu")])):
            step.draws.setdefault(generator, generator.get_state())

    def _find(self, tensor: Tensor, *, differentiable: bool) -> _Seen | None:
        """Return the entry of a tensor, unless it has since got other values or a graph in a way that no step shows."""
        seen = self._seen.get(id(tensor))
        if seen is None or seen.tensor() is not tensor:
            return None
        if torch_private.has_storage(tensor) and seen.memory is not self._memories.get(tensor.untyped_storage()):
            return None
        return None if differentiable and not (seen.is_differentiable or seen.memory.has_differentiable_write) else seen

    def _has_unseen_graph(self, tensor: Tensor) -> bool:
        return tensor.requires_grad and not self._find(tensor, differentiable=True) and self._is_ours(tensor.grad_fn)

    def _is_ours(self, node: Any) -> bool:
        return node is not None and self._first_node <= recording.node_number(node) < recording.next_node_number()

    def _add(self, tensor: Tensor, step: Step | None, is_differentiable: bool) -> _Seen:
        memory = _Memory()
        if torch_private.has_storage(tensor):
            memory = self._memories.setdefault(tensor.untyped_storage(), memory)
        seen = _Seen(Value(step, memory.writes), weakref.ref(tensor), memory, is_differentiable)
        self._seen[id(tensor)] = self._entries[seen.value] = seen
        return seen

    def _add_outside(self, tensor: Tensor) -> _Seen:
        seen = self._add(tensor, None, tensor.requires_grad)
        seen.held = tensor
        is_weight = isinstance(tensor, nn.Parameter) and (tensor.requires_grad or tensor.ndim > 1)
        if seen.memory.is_changing or not is_weight:
            seen.alias = tensor.detach()
        seen.memory.outside.append(seen)
        return seen

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        with patched(self, is_paused=True), torch_private.without_subclasses():
            yield

    @uncompiled
    def pack(self, tensor: Tensor) -> _Saved:
        """Hold a tensor for the usual graph, until that is replaced."""
        with self._paused():
            saved = _Saved(tensor)
        if self._count:  # Otherwise it belongs to a node that stays, or else goes with its node.
            self._saved.add(saved)
        return saved

    # Committing.

    def commit(self) -> None:
        """Replace the graph of each recorded tensor that is still alive, and start afresh."""
        with self._paused(), torch.enable_grad():
            if any(tensor.retains_grad or self._has_unseen_graph(tensor) for tensor in self._alive().values()):
                self.keep_graph("a tensor retains its gradient, or has a graph that no operator shows")
            alive, entries, saved = self._alive(), self._entries, list(self._saved)
            self._forget()
            for each in saved:
                each.tensor = None
            buffers = {id(buffer) for module in self.modules for buffer in module.buffers()} if alive else set()
            # What only an unrecorded kernel has filled can't be computed again.
            kept = alive | {value: seen.held for value, seen in entries.items() if _is_unfilled(seen)}
            for value in sorted(alive, key=lambda value: value.last_change):
                program, inputs, originals = Program(value, kept), [], {}
                for index, (source, is_reached) in enumerate(program.inputs.items()):
                    seen = entries[source]
                    tensor = kept.get(source, seen.held)
                    assert tensor is not None
                    if source.step is None and (copy := _copy_if_changing(seen, buffers)) is not None:
                        originals[index] = tensor
                        tensor = take_history(copy.detach(), tensor) if is_reached else copy
                    inputs.append(tensor.detach() if tensor.grad_fn and not is_reached else tensor)
                _replace_graph(alive[value], program, inputs, originals)

    def _alive(self) -> dict[Value, Tensor]:
        """Return the recorded tensors that have a graph, and that somebody still holds."""
        return {
            seen.value: tensor
            for seen in self._seen.values()
            if seen.value.step and (tensor := seen.tensor()) is not None and tensor.grad_fn is not None
        }


def _replace_graph(tensor: Tensor, program: Program, inputs: list[Tensor], originals: dict[int, Tensor]) -> None:
    if program.only_takes_views:  # They save nothing, so the tensor may later be edited in place.
        take_history(tensor, program.run(inputs))
    else:
        with recording.keeping_view_rules(tensor):
            set_history([tensor], Replay(program, originals), inputs)


def _copy_if_changing(seen: _Seen, buffers: set[int]) -> Tensor | None:
    """Return a copy of a tensor from outside, if it is of a kind that may change before the backward."""
    if seen.copy is None and seen.alias is not None:
        is_state = isinstance(seen.held, nn.Parameter) or id(seen.held) in buffers
        if seen.memory.is_changing or (is_state and seen.alias.numel() <= _LARGEST_COPIED_BUFFER):
            seen.copy = seen.alias.detach().clone()
    return seen.copy


def _values_of(seen: _Seen) -> Tensor:
    assert seen.held is not None
    return (seen.held if seen.alias is None else seen.alias).detach()


def _is_unfilled(seen: _Seen) -> bool:
    return seen.value.step is not None and seen.held is not None and not seen.value.writes


def _is_differentiable(step: Step) -> bool:
    return any(read.requires_grad for read in step.reads)


def _has_device(argument: Any) -> bool:
    return isinstance(argument, Tensor | torch.device)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class _Current(threading.local):
    tape: Tape | None = None


_current = _Current()


def _wrap_forward(function: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    if _current.tape is None or _current.tape.is_paused:
        return forward
    return functools.wraps(forward)(functools.partial(_current.tape.run_function, function, forward))


_interceptor = recording.Interceptor(_wrap_forward, lambda tensor: _current.tape and _current.tape.before_hook(tensor))  # type: ignore[arg-type]


def record(module: nn.Module, forward: Callable[[], Any]) -> Any:
    """Run a module's forward, and have backward recompute it. One that it calls is recomputed apart from the rest."""
    tape = _current.tape or Tape()
    with contextlib.ExitStack() as stack:
        if _current.tape is None:
            stack.enter_context(patched(_current, tape=tape))
            stack.enter_context(_interceptor.installed())
            stack.enter_context(tape)
        tape.modules.append(module)
        stack.callback(tape.modules.pop)
        with torch.autograd.graph.saved_tensors_hooks(functools.partial(Tape.pack, tape), _Saved.unpack):
            tape.commit()
            result = forward()
        tape.commit()
    return result
