"""A phase's loss function under `torch.compile`."""

import contextlib
import inspect
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gan_zero import torch_private
from gan_zero.schedule import Phase, ScheduleError
from gan_zero.schedule.errors import fault
from gan_zero.training.loop import Loop
from gan_zero.zero.stage3.compiled import Region

BACKEND = "inductor"


class CompiledLoss:
    """A compiled loss function. For one that yields, a call returns the list of what was yielded."""

    def __init__(self, loop: Loop, phase: Phase, *, retains_graphs: bool) -> None:
        self._loop, self._phase, self._retains_graphs = loop, phase, retains_graphs
        self._region = Region(loop.model)
        self._compiled = {
            yields: torch.compile(_own_copy(_call_all if yields else _call, phase), backend=_first_order)
            for yields in (False, True)
        }

    @property
    def yields(self) -> bool:
        return inspect.isgeneratorfunction(inspect.unwrap(self._loop.loss_function(self._phase)))

    def __call__(self, batch: Any) -> Any:
        call = (_call_all if self.yields else _call) if self._region.is_unknown else self._compiled[self.yields]
        with (
            self._loop.without_collectives(self._phase),
            self._loop.deferring_logs() as entries,
            torch_private.tracing_for_phases(),
            self._region.running(),
        ):
            result = call(self._loop.loss_function(self._phase), batch)
        self._loop.emit(entries)
        return result

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Set the compiler up for the calls and their backwards in this block, and explain its errors."""
        try:
            with torch_private.differentiating_for_phases(retains_graphs=self._retains_graphs):
                yield
        except torch_private.compiler_error() as error:
            if "InvalidCxxCompiler" in str(error):
                raise self._refusal(
                    "on a CPU that takes a C++ compiler, and none was found.\n"
                    "Install g++, or point the variable CXX at a compiler, or remove `compile` from this phase."
                ) from None
            error.add_note(f'Phase "{self._phase.name}" could not be compiled. Remove its `compile` to run it eagerly.')
            raise
        except RuntimeError as error:
            if not isinstance(error, _SecondOrder) and not _arose_in_autograd_grad(error):
                raise
            raise self._refusal(
                "it takes a gradient inside its loss, as a gradient penalty does, and compiled code can't be "
                "differentiated that way.\nRemove `compile` from this phase; `cuda_graph` does work on it. If the loss "
                "has other terms, give the penalty a phase of its own."
            ) from error

    def _refusal(self, reason: str) -> ScheduleError:
        return fault(self._phase.where, f'phase "{self._phase.name}" can\'t be compiled: {reason}')


def _call(method: Callable[[Any], Any], batch: Any) -> Any:
    return method(batch)


def _call_all(method: Callable[[Any], Any], batch: Any) -> list[Any]:
    """Return all that `method` yields. The compiler follows a generator only if one compiled call exhausts it."""
    return list(method(batch))


def _own_copy(function: Callable[..., Any], phase: Phase) -> Callable[..., Any]:
    """Copy the function with new code, so that phases don't share the compiler's limit on variants for each code."""
    return types.FunctionType(function.__code__.replace(co_name=f"{phase.name}_phase"), function.__globals__)


class _SecondOrder(RuntimeError):
    """Raised when a compiled graph is differentiated twice."""


def _first_order(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
    """Compile with `BACKEND`, and refuse `create_graph`, under which a penalty could silently train nothing."""
    compiled = torch_private.compiler_backend(BACKEND)(graph, example_inputs)

    def run(*inputs: Any) -> Any:
        outputs = compiled(*inputs)
        for output in outputs:
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(_refuse_second_order)
        return outputs

    return run


def _refuse_second_order(gradients: Any) -> None:
    if torch.is_grad_enabled():
        raise _SecondOrder("A compiled graph was differentiated with `create_graph=True`.")


def _arose_in_autograd_grad(error: RuntimeError) -> bool:
    """Whether `autograd.grad` raised it, as it does for a tensor from the middle of a compiled graph."""
    frames = traceback.walk_tb(error.__traceback__)
    inside = any(frame.f_code is torch.autograd.grad.__code__ for frame, _ in frames)
    return inside and not isinstance(error, torch.OutOfMemoryError)
