"""Whole weights that a step has begun to gather. The first use of one waits for its gather, and nothing else does.

A use is an operation on the parameter, or a look-up in its module, as `self.weight` is. A weight that could be read
without either is waited for at once: by compiled code, a CUDA graph, TorchScript, or whoever holds its data.
"""

import contextlib
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gan_zero import torch_private
from gan_zero.comm.connection import Connection
from gan_zero.torch_private import own_parameters, set_own_parameters
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.layout import Slot
from gan_zero.zero.storage import aliased, with_own_storage
from gan_zero.zero.streams import current_stream, on_stream
from gan_zero.zero.weights.on_use import ServedParameter, raw_data, set_data

# Waits for a gather. It returns the data of any parameters that it has laid out anew.
Finish = Callable[[], Mapping[Tensor, Tensor]]

_ARRIVAL = "_gan_zero_arrival"  # The attribute under which a parameter holds it.
_WORTH_OVERLAPPING = 2**17  # Mean bytes of a tensor. A smaller one travels in less time than its stub takes to swap.

_lock = threading.RLock()
_pending: weakref.WeakKeyDictionary["_Arrival", None] = weakref.WeakKeyDictionary()  # In the order of their start.
_watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# For each stream that steps: the event after its latest wait for a gather, until the GPU has passed it.
_waits: dict[torch.Stream, torch.Event] = {}
_has_graphs = False


class _Arrival:
    """One gather, and the parameters that it writes. Each has its stub as its data until one of them is used."""

    def __init__(self, finish: Finish, stubs: Mapping[Tensor, Tensor]) -> None:
        self._finish, self._stream = finish, current_stream(next(iter(stubs)).device)
        self._before = {param: (type(param), raw_data(param)) for param in stubs}
        with _lock:
            _pending[self] = None
            for param, stub in stubs.items():
                set_data(param, stub)
                param.__dict__[_ARRIVAL], param.__class__ = self, ArrivingParameter
        torch_private.before_compiling(_make_plain)

    @uncompiled
    def wait(self) -> None:
        """Give the parameters their new values. On a GPU, the step's stream and the current one wait, not the host."""
        with _lock:
            if self in _pending:
                with on_stream(self._stream), torch.inference_mode(False), torch_private.outside_modes():
                    changed = self._finish()
                for param, (cls, data) in self._before.items():
                    set_data(param, changed.get(param, data))
                    param.__class__ = cls
                    param.__dict__.pop(_ARRIVAL, None)
                if self._stream is not None:
                    _waits[self._stream] = self._stream.record_event()
                del _pending[self], self._before, self._finish
        _follow_waits()


class ArrivingParameter(ServedParameter):
    """The class of a parameter from its step to its first use."""

    @staticmethod
    def call_with_values(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if found := [leaf for leaf in torch_private.tree_leaves((args, kwargs)) if type(leaf) is ArrivingParameter]:
            wait_for(found)
        else:  # It is in a container that pytrees don't open.
            wait_for_all()
        return func(*args, **kwargs)

    def detach(self) -> Tensor:
        """Do as in torch. `nn.Parameter(p)` calls this for any subclass, and then wants the class that `p` has now."""
        wait_for([self])
        is_wrapped = sys._getframe(1).f_code.co_qualname == "Parameter.__new__"  # noqa: SLF001
        return nn.Parameter(self) if is_wrapped else self.detach()

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Do as in torch, which does not dispatch this."""
        wait_for([self])
        return Tensor.set_(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        wait_for([self])
        return self.__reduce_ex__(protocol)


class _Watching(dict[str, Any]):
    """A module's own parameters. Looking one up waits for it, so it may then go to a C++ extension or TorchScript."""

    def __getitem__(self, name: str) -> Any:
        if type(param := super().__getitem__(name)) is ArrivingParameter:
            wait_for([param])
        elif _waits:
            _follow_waits()
        return param

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


class Arrivals:
    """The arriving weights of one model. `overlap` is the setting `overlap_comm`."""

    def __init__(self, model: nn.Module, overlap: bool | None) -> None:
        self._model, self._overlap = model, overlap
        self._stubs: dict[Slot, Tensor] = {}
        self._holders: dict[Tensor, list[nn.Module]] = {}
        _install_hooks()

    def is_worthwhile(self, slots: Sequence[Slot]) -> bool:
        """Whether a gather of these should outlast its step. All ranks find the same."""
        if self._overlap is not None:
            return self._overlap
        return sum(slot.shape.numel() * slot.param.itemsize for slot in slots) >= _WORTH_OVERLAPPING * len(slots)

    def defer(self, places: Mapping[Slot, tuple[Tensor, tuple[int, ...]]], finish: Finish) -> None:
        """Call `finish` at the first use of one of these weights. See `can_arrive_late` for which they may be.

        `places` are the views of the gathered buffer that the weights lie in, each with the strides that it will have.
        """
        for slot, (place, strides) in places.items():
            if slot not in self._stubs:
                self._prepare(slot, with_own_storage(place).as_strided(slot.shape, strides))
            for module in self._holders.get(slot.param, ()):
                if type(own_parameters(module)) is not _Watching:
                    set_own_parameters(module, _Watching(own_parameters(module)))
                    _watched.add(module)
        _Arrival(finish, {slot.param: self._stubs[slot] for slot in places})

    def forget(self) -> None:
        """Drop the stubs, which hold the weights' memory, and leave the modules as they were."""
        wait_for(slot.param for slot in self._stubs)
        _unwatch(itertools.chain(*self._holders.values()))
        self._stubs.clear()
        self._holders.clear()

    def _prepare(self, slot: Slot, stub: Tensor) -> None:
        self._stubs[slot] = stub  # `torch.func`, `zeros_like` and `randn_like` go by its strides.
        torch_private.refuse_access(
            stub,
            f"The last step is still gathering {slot.name}, which went from `parameters()` straight to code that "
            "gan_zero can't make wait, such as a C++ extension. Pass `p.detach()` in its place, or set `overlap_comm` "
            "to false in the DeepSpeed config.",
        )
        if slot.param not in self._holders:
            self._holders = {slot.param: []}
            for module in self._model.modules():
                for param in own_parameters(module).values():
                    self._holders.setdefault(param, []).append(module)


def may_be_captured() -> bool:
    """Whether a CUDA graph may read any weight, by its address."""
    return _has_graphs


def may_be_compiled(slots: Iterable[Slot]) -> bool:
    """Whether compiled code may read any of a player's weights.

    If the compiler has seen one, it may not have seen all: repeated blocks run the code of the first.
    """
    return any(torch_private.is_held_by_compiler(slot.param) for slot in slots)


def can_arrive_late(slots: Sequence[Slot]) -> bool:
    """Whether these parameters' classes are ours to swap, and neither C++ code nor another tensor holds them."""
    params = [slot.param for slot in slots]
    return all(type(p) is nn.Parameter and not torch_private.is_held_in_cpp(p) for p in params) and not aliased(params)


def _unwatch(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if type(own_parameters(module)) is _Watching:
            set_own_parameters(module, dict(own_parameters(module).items()))


def wait_for(params: Iterable[Tensor]) -> None:
    """Wait for those of these parameters that are arriving."""
    for param in params:
        if (arrival := param.__dict__.get(_ARRIVAL)) is not None:
            arrival.wait()


def wait_for_all() -> None:
    """Wait for the arriving parameters of all models."""
    with _lock:  # A loader's thread gets here too, by `wait_stream`.
        for arrival in list(_pending):
            arrival.wait()


def _follow_waits() -> None:
    """Have the current stream wait for the gathers that have been waited for on another."""
    for stream, event in list(_waits.items()):
        if event.query():
            _waits.pop(stream, None)
        elif (current := current_stream(stream.device)) is not None and current != stream:
            current.wait_event(event)


def _make_plain(*_: object) -> None:
    """Leave nothing of this file in any model, for the compiler or a capture to see."""
    wait_for_all()
    _unwatch(_watched)


def _wait_before_leaving() -> None:
    """Finish the gathers, which other ranks need this one for. If a rank is lost, the parameters keep their stubs."""
    with contextlib.suppress(RuntimeError):
        wait_for_all()


def _before_capture() -> None:
    global _has_graphs
    _has_graphs = True
    _make_plain()
    _waits.clear()


def _call_first(owner: type, name: str, hook: Callable[[], None]) -> None:
    method = getattr(owner, name)

    def hooked(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            hook()
        return method(*args, **kwargs)

    setattr(owner, name, hooked)


@functools.cache
def _install_hooks() -> None:
    """Wait for all gathers wherever weights may come to be read unseen. Torch has no hooks for the first two."""
    _call_first(torch.cuda.Stream, "wait_stream", wait_for_all)  # That stream expects the step's result.
    for graph in filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))):
        _call_first(graph, "capture_begin", _before_capture)
    os.register_at_fork(before=_wait_before_leaving)  # A loader's worker may use the model.
    Connection.before_leaving.append(_wait_before_leaving)
