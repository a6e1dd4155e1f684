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
from gan_zero.recomputation.derivatives import Originals, Replay, is_sharded, running_block, set_history, take_history
from gan_zero.recomputation.operators import Traits, default_generator, map_leaves, tensors_in, traits_of
from gan_zero.recomputation.program import Program, Read, Step, Value
from gan_zero.torch_private import recording, storage_id, version_of
from gan_zero.uncompiled import uncompiled

_CLONE, _DETACH = torch.ops.aten.clone.default, torch.ops.aten.detach.default
_NEW_CONSTANT = torch.ops.aten.lift_fresh.default  # `torch.tensor` has made its argument where no mode sees.
_UNREPEATABLE = "a replay can't repeat one of its operations"
_LARGEST_COPIED_BUFFER = 2**20  # Elements. A larger one is copied only if the forward writes to it.


@dataclasses.dataclass(eq=False)
class _Memory:
    """One storage, which all views of it share."""

    writes: list[Step] = dataclasses.field(default_factory=list)
    outside: list["_Outside"] = dataclasses.field(default_factory=list)  # Its tensors that no recorded step made.
    is_changing: bool = False  # The forward has made it or written to it, and the next one may write again.
    has_differentiable_write: bool = False


@dataclasses.dataclass(eq=False)
class _Outside:
    """A tensor that the forward has read and no step has made: an argument, a parameter, a buffer or any other."""

    tensor: Tensor
    alias: Tensor  # `tensor.data = ...` leaves it alone.
    copy: Tensor | None = None  # From before the forward wrote to it.


@dataclasses.dataclass(eq=False)
class _Seen:
    """What the tape knows of a tensor until it commits."""

    value: Value
    tensor: "weakref.ref[Tensor]"
    memory: _Memory
    is_differentiable: bool
    outside: _Outside | None = None
    # Below autograd, torch swaps a lazily conjugated or negated argument for a copy, which shows no need of a gradient.
    hides_gradient: bool = False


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
        self._backward = torch_private.current_backward()  # Torch's checkpointing runs forwards in one.
        self._is_paused = False
        self._function: Step | None = None  # The `autograd.Function` whose forward is running.
        self._function_storages = set[int]()  # Those of its arguments, and of what it has made.
        self._is_custom_operator = False  # The next operator runs without a graph, which its own function then adds.
        self._entries: dict[Value, _Seen] = {}
        self.forget()

    def forget(self) -> None:
        """Start afresh."""
        for seen in self._entries.values():
            seen.memory.outside.clear()  # The circle would keep these tensors until the next garbage collection.
        self._entries = {}
        self._seen: dict[int, _Seen] = {}  # The latest entry for each tensor's `id`.
        self._memories = weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory]()
        self._saved = weakref.WeakSet[_Saved]()
        # What `empty` or `zeros` has made and no step has written. A kernel that is no operator may have filled it.
        self._unfilled: dict[_Memory, tuple[Value, Tensor]] = {}
        self._count = 0  # Of the steps.
        self._open: Step | None = None  # The one that has begun and not ended.
        self._first_node = recording.next_node_number()

    def _keep_graph(self, reason: str) -> None:
        """Leave all that has run so far with its usual graph, and the open step too."""
        if self._saved:
            warn_of_kept(self.modules[-1], reason)
        self.forget()

    # Recording.

    def is_recording(self) -> bool:
        """Whether the running code is the forward's own, and neither the tape's nor that of a backward inside it."""
        if self._is_paused:
            return False
        if is_in_backward := torch_private.current_backward() != self._backward:
            self._keep_graph("it takes a gradient")
        return not is_in_backward

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is _NEW_CONSTANT or not self.is_recording():
            return operator(*args, **kwargs)
        traits = traits_of(operator)
        written = traits.written_in(args, kwargs)
        is_grad_enabled, self._is_custom_operator = torch.is_grad_enabled() or self._is_custom_operator, False
        with torch_private.without_subclasses():
            step = self._function or self._begin(operator, traits, is_grad_enabled, args, kwargs)
            is_repeatable = not traits.is_collective
            if traits.may_draw(args, kwargs) and not _note_generators(step, [*args, *kwargs.values()]):
                is_repeatable = not traits.is_random
                if traits.is_random and self._function:
                    self._keep_graph("a CUDA graph can't repeat its random draws")
            if self._function and not _storages(written) <= self._function_storages:
                self._keep_graph("an autograd function edits a tensor that is none of its arguments")
            self._before_writes(step, written, is_repeatable=is_repeatable)
        result = operator(*args, **kwargs)
        with torch_private.without_subclasses():
            if not self._function:
                self._end(step, tensors_in(result) if is_repeatable else [])  # To later steps, they come from outside.
            elif not traits.is_view:
                self._function_storages |= _storages(tensors_in(result))
        return result

    def run_function(self, function: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the forward of an `autograd.Function`, and record it as one step."""
        if self._function or not recording.is_inside_function():
            return forward(*args, **kwargs)
        if function.__name__.startswith(recording.CUSTOM_OPERATOR_PREFIX):
            self._is_custom_operator = True
            return forward(*args, **kwargs)
        context = args[0] if args and isinstance(args[0], FunctionCtx) else None
        inputs = args[context is not None :]
        tensors = tensors_in((inputs, kwargs))
        with self._paused():
            step = self._begin(function.apply, None, True, inputs, kwargs)
            self._function_storages = _storages(tensors)
            _note_generators(step, tensors)  # A kernel of its own may draw.
            device_types = filter(torch.is_autocast_enabled, {each.device.type for each in tensors} - {"meta"})
            step.autocast = {each: torch.get_autocast_dtype(each) for each in device_types}
            if function is recording.REENTRANT_CHECKPOINT:
                self._keep_graph("it uses reentrant checkpointing")
        with patched(self, _function=step):
            result = forward(*args, **kwargs)
        with self._paused():
            same = {id(tensor) for tensor in tensors}
            dirty = [tensor for tensor in tensors_in(result) if id(tensor) in same]
            if context is not None:  # Without one, it has yet to say which of them it has edited.
                dirty = list(getattr(context, "dirty_tensors", None) or ())
                # Autograd would make these views too, but where they can't be told from any other.
                same -= {id(tensor) for tensor in dirty}
                result = map_leaves(Tensor, lambda x: x.view_as(x) if id(x) in same else x, result)
            self._before_writes(step, dirty, is_repeatable=True)
            self._end(step, tensors_in(result))
        return result

    def before_hook(self, tensor: Tensor) -> None:
        """Keep the graph of a tensor that is given a hook, which only that graph would call."""
        if self._has_new_graph(tensor):
            self._keep_graph("it puts a hook on a gradient")

    def note_gathered(self, whole: Tensor, param: Tensor) -> None:
        """Have a replay read a sharded parameter, where the forward reads these values of it."""
        with self._paused():
            self._add_outside(whole, param)

    def _begin(self, function: Any, traits: Traits | None, is_grad_enabled: bool, args: Any, kwargs: Any) -> Step:
        step = self._open = Step(self._count, function, traits, is_grad_enabled)

        def read(tensor: Tensor) -> Read:
            requires_grad = is_grad_enabled and tensor.requires_grad
            if (seen := self._find(tensor, differentiable=requires_grad)) is None:
                if self._count and self._has_new_graph(tensor):
                    self._keep_graph(_UNREPEATABLE)
                seen = self._add_outside(tensor, tensor)
            step.reads.append(Read(seen.value, requires_grad or (is_grad_enabled and seen.hides_gradient)))
            return step.reads[-1]

        step.arguments = map_leaves(Tensor, read, (args, kwargs))
        return step

    def _end(self, step: Step, results: Sequence[Tensor]) -> None:
        if step is not self._open:
            self.forget()
            return
        self._count += 1
        arguments = [self._entries[read.value].tensor() for read in step.reads]
        is_differentiable = step.function is not _DETACH and step.is_differentiable
        for tensor in results:
            if any(tensor is argument for argument in arguments):
                step.results.append(None)
                continue
            seen = self._add(tensor, step, is_differentiable)
            seen.memory.is_changing |= not seen.memory.outside
            if step.function is _CLONE and is_differentiable and (source := arguments[0]) is not None:
                seen.hides_gradient = source.is_conj() or source.is_neg()
            if step.traits and step.traits.is_blank:
                self._unfilled[seen.memory] = seen.value, tensor
            step.results.append(seen.value)
        if results and torch_private.has_storage(results[0]):
            step.layout = results[0].shape, results[0].stride()

    def _before_writes(self, step: Step, tensors: Sequence[Tensor], *, is_repeatable: bool) -> None:
        """Note a step's edits. A replay repeats them on its own tensors, and reads copies of any others."""
        for tensor in tensors:
            if not torch_private.has_storage(tensor) or not (memory := self._memories.get(tensor.untyped_storage())):
                continue
            if is_repeatable and not memory.outside:
                memory.writes.append(step)
                memory.has_differentiable_write |= step.is_differentiable
                self._unfilled.pop(memory, None)
            elif tensor.requires_grad and step.is_grad_enabled:
                self._keep_graph("it edits one of its inputs in place")
            else:
                while memory.outside:
                    outside = memory.outside.pop()
                    outside.copy = outside.alias.clone()
                self._memories[tensor.untyped_storage()] = _Memory(is_changing=True)

    def _find(self, tensor: Tensor, *, differentiable: bool) -> _Seen | None:
        """Return the entry of a tensor, unless it has since got other values or a graph in a way that no step shows."""
        seen = self._seen.get(id(tensor))
        if seen is None or seen.tensor() is not tensor:
            return None
        if torch_private.has_storage(tensor) and seen.memory is not self._memories.get(tensor.untyped_storage()):
            return None
        return None if differentiable and not (seen.is_differentiable or seen.memory.has_differentiable_write) else seen

    def _has_new_graph(self, tensor: Tensor) -> bool:
        """Whether a tensor's node was made since the tape began."""
        try:
            node = tensor.grad_fn
        except RuntimeError:  # A view that autograd can't follow through an edit has none.
            return False
        return node is not None and self._first_node <= recording.node_number(node) < recording.next_node_number()

    def _add(self, tensor: Tensor, step: Step | None, is_differentiable: bool) -> _Seen:
        memory = _Memory()
        if torch_private.has_storage(tensor):
            memory = self._memories.setdefault(tensor.untyped_storage(), memory)
        seen = _Seen(Value(step, memory.writes), weakref.ref(tensor), memory, is_differentiable)
        self._seen[id(tensor)] = self._entries[seen.value] = seen
        return seen

    def _add_outside(self, tensor: Tensor, source: Tensor) -> _Seen:
        seen = self._add(tensor, None, tensor.requires_grad)
        seen.outside = _Outside(source, tensor.detach())
        seen.memory.outside.append(seen.outside)
        return seen

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        with patched(self, _is_paused=True), torch_private.without_subclasses():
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
            alive, entries, unfilled = self._find_alive(), self._entries, self._unfilled
            for saved in self._saved:
                saved.tensor = None
            self.forget()
            kept = alive | dict(unfilled.values())
            buffers = {id(buffer) for buffer in self.modules[0].buffers()} if alive else set()
            for value in sorted(alive, key=lambda value: value.last_change):
                program, inputs, originals = Program(value, kept), [], {}
                for source, has_gradient in program.inputs.items():
                    if (outside := entries[source].outside) is None:
                        inputs.append(kept[source])
                    elif entries[source].memory.is_changing or _may_change(outside, buffers):
                        originals[len(inputs)] = None if is_sharded(outside.tensor) else (outside.tensor, outside.alias)
                        copy = outside.alias.clone() if outside.copy is None else outside.copy.detach()
                        inputs.append(take_history(copy, outside.tensor) if has_gradient else copy)
                    else:
                        inputs.append(outside.tensor)
                _replace_graph(alive[value], program, inputs, originals)
            self._first_node = recording.next_node_number()

    def _find_alive(self) -> dict[Value, Tensor]:
        """Return the recorded tensors that have a graph, and that somebody still holds."""
        alive = {}
        for seen in list(self._seen.values()):
            if (tensor := seen.tensor()) is None or not self._has_new_graph(tensor):
                continue
            if tensor.retains_grad or not self._find(tensor, differentiable=True):
                self._keep_graph("a tensor retains its gradient" if tensor.retains_grad else _UNREPEATABLE)
                return {}
            if seen.value.step:
                alive[seen.value] = tensor
        return alive


def _replace_graph(tensor: Tensor, program: Program, inputs: list[Tensor], originals: Originals) -> None:
    if program.only_takes_views:  # They save nothing, so the tensor may later be edited in place.
        take_history(tensor, program.run(inputs))
    else:
        with recording.keeping_view_rules(tensor):
            set_history([tensor], Replay(program, originals), inputs, list(program.inputs.values()))


def _may_change(outside: _Outside, buffers: set[int]) -> bool:
    """Whether a tensor may have other values in the backward than the forward has read.

    DDP's broadcast or a forward in another mode may write a buffer. Older code keeps its buffers as frozen parameters.
    """
    if outside.copy is not None:
        return True
    tensor = outside.tensor
    if is_sharded(tensor) or not torch_private.has_storage(tensor):
        return False
    is_frozen_vector = isinstance(tensor, nn.Parameter) and not tensor.requires_grad and tensor.ndim < 2
    is_buffer = id(tensor) in buffers or is_frozen_vector
    return (is_buffer and tensor.numel() <= _LARGEST_COPIED_BUFFER) or storage_id(tensor) != storage_id(outside.alias)


def _storages(tensors: Sequence[Tensor]) -> set[int]:
    return {storage_id(tensor) for tensor in tensors if torch_private.has_storage(tensor)}


def _note_generators(step: Step, arguments: Sequence[Any]) -> bool:
    """Note the state of each generator from which a step may draw. Returns false while a CUDA graph is captured."""
    devices = {each.device for each in arguments if isinstance(each, Tensor)}
    devices.update(each for each in arguments if isinstance(each, torch.device))
    on_gpu = torch.cuda.is_initialized() and any(device.type == "cuda" for device in devices)
    if on_gpu and torch.cuda.is_current_stream_capturing():
        return False
    generators = [each for each in arguments if isinstance(each, torch.Generator)]
    for generator in generators or filter(None, map(default_generator, devices or [torch.device("cpu")])):
        step.draws.setdefault(generator, generator.get_state())
    return True


def warn_of_kept(module: nn.Module, reason: str) -> None:
    """Warn that a recomputed module saves less memory than it was asked to."""
    warnings.warn(
        f"`recompute` keeps activations of {type(module).__name__}, because {reason}. The result is the same. To save "
        "their memory, recompute the modules inside it.",
        stacklevel=1,
    )


class _Current(threading.local):
    tape: Tape | None = None


_current = _Current()


def _wrap_forward(function: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    if _current.tape is None or not _current.tape.is_recording():
        return forward
    return functools.wraps(forward)(functools.partial(_current.tape.run_function, function, forward))


def _before_hook(tensor: Tensor) -> None:
    if _current.tape is not None:
        _current.tape.before_hook(tensor)


_interceptor = recording.Interceptor(_wrap_forward, _before_hook)


def note_gathered(whole: Tensor, param: Tensor) -> None:
    """Tell a recomputed forward that these values stand for a sharded parameter, so that it need not keep them."""
    if _current.tape is not None and _current.tape.is_recording():
        _current.tape.note_gathered(whole, param)


def record(module: nn.Module, forward: Callable[[], Any]) -> Any:
    """Run a module's forward, and have backward recompute it. One that it calls is recomputed apart from the rest."""
    with contextlib.ExitStack() as stack:
        if (tape := _current.tape) is None:
            stack.enter_context(patched(_current, tape=(tape := Tape())))
            stack.enter_context(_interceptor.installed())
            stack.enter_context(tape)
            stack.callback(tape.forget)
        elif recording.is_inside_function() or not tape.is_recording():
            return forward()
        stack.enter_context(running_block(module.parameters()))
        tape.modules.append(module)
        stack.callback(tape.modules.pop)
        with torch.autograd.graph.saved_tensors_hooks(functools.partial(Tape.pack, tape), _Saved.unpack):
            tape.commit()
            result = forward()
            if len(tape.modules) > 1:  # A checkpoint between the two modules has lost its inputs with the usual graph.
                tape.commit()
        tape.commit()
    return result
