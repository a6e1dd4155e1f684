"""The autograd node that stands for a recomputed tensor, or for a derivative of one. It saves only its inputs.

Checkpointing saves nothing under a gradient penalty, because the graph of the first backward holds every block that it
has recomputed. Here the result of that backward is one more such node, so only one block at a time has a graph.
"""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gan_zero import torch_private
from gan_zero.patching import patched
from gan_zero.recomputation.program import Program
from gan_zero.torch_private import version_of
from gan_zero.torch_private.recording import keeping_view_rules
from gan_zero.uncompiled import uncompiled

# Takes the inputs and how often its results will be differentiated. A result that is zero may be `None`.
Evaluate = Callable[[Sequence[Tensor], int], Sequence[Tensor | None]]
# By the position of an input that is a copy: the tensor and an alias of what the forward read, unless it is sharded.
Originals = Mapping[int, tuple[Tensor, Tensor] | None]
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"


class _Block(threading.local):
    elements = 0


_block = _Block()


def block_elements() -> int:
    """Return the size of the weights of the recomputed block that is using them on this thread, or else 0."""
    return _block.elements


def running_block(params: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `block_elements` counts these parameters."""
    with torch_private.without_subclasses():
        return patched(_block, elements=sum(param.numel() for param in params))


@dataclasses.dataclass(frozen=True)
class Replay:
    """Evaluates a program."""

    program: Program
    originals: Originals

    def __call__(self, inputs: Sequence[Tensor], derivatives: int) -> list[Tensor]:
        inputs = [tensor.clone() if index in self.originals else tensor for index, tensor in enumerate(inputs)]
        result = self.program.run(inputs, differentiable_twice=derivatives > 1)
        # Torch's backward reads a saved buffer as it is now. Hand-written spectral norm has changed its vectors since.
        for index, pair in self.originals.items():
            if pair is not None:
                original, alias = pair
                inputs[index].data.copy_(alias)  # A saved view sees the edits in place, but no assignment to `data`.
                if original.shape == alias.shape:
                    inputs[index].data = original.detach()
        return [result]


@dataclasses.dataclass(frozen=True)
class _Gradients:
    """Evaluates the gradients of a function's `wanted` inputs, from its inputs and those of its `reached` results."""

    function: Evaluate
    reached: Sequence[int]
    wanted: Sequence[int]

    def __call__(self, arguments: Sequence[Tensor], derivatives: int) -> Sequence[Tensor | None]:
        inputs, gradients = arguments[: -len(self.reached)], arguments[-len(self.reached) :]
        # Only the results' graph is kept, and not their values.
        edges = [
            get_gradient_edge(result) if result is not None and result.requires_grad else None
            for result in self.function(inputs, derivatives + 1)
        ]
        roots = [(edges[i], gradient) for i, gradient in zip(self.reached, gradients, strict=True) if edges[i]]
        if not roots:
            return [None] * len(self.wanted)
        outputs, gradients = zip(*roots, strict=True)
        wanted = [inputs[index] for index in self.wanted]
        return torch.autograd.grad(outputs, wanted, gradients, create_graph=derivatives > 0, allow_unused=True)


def set_history(
    tensors: Sequence[Tensor | None], function: Evaluate, inputs: Sequence[Tensor], differentiable: Sequence[bool]
) -> None:
    """Make these tensors, in place, the results of a node that evaluates `function` to differentiate it.

    The node has edges only to the `differentiable` inputs, so a backward reaches no more than it would have.
    """
    _Recomputed.apply(function, tensors, inputs, differentiable, *itertools.compress(inputs, differentiable))


def take_history(tensor: Tensor, source: Tensor) -> Tensor:
    """Have the gradient of `tensor` go to `source`, in place of where it went. Returns `tensor`."""
    with keeping_view_rules(tensor):
        return _Identity.apply([tensor], source)


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], source: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Evaluate, results: Any, inputs: Any, differentiable: Any, *edges: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.function, ctx.differentiable = function, differentiable
        # Saved-tensor hooks would read a parameter's values, which may be sharded by now.
        ctx.parameters = {i: (x, version_of(x)) for i, x in enumerate(inputs) if isinstance(x, nn.Parameter)}
        ctx.save_for_backward(*(None if isinstance(x, nn.Parameter) else x for x in inputs))
        return tuple(results)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        edges = list(itertools.compress(itertools.count(), ctx.differentiable))  # The position of each one's input.
        wanted = [index for index, (node, _) in zip(edges, ctx.next_functions, strict=True) if _is_wanted(node)]
        reached = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        found: dict[int, Tensor | None] = {}
        if reached and wanted:
            function, inputs = _Gradients(ctx.function, list(reached), wanted), _saved_inputs(ctx)
            with running_block(param for param, _ in ctx.parameters.values()):
                leaves = [*map(_new_leaf, inputs, ctx.differentiable), *(each.detach() for each in reached.values())]
            with torch.enable_grad():
                results = function(leaves, 0)
            if torch.is_grad_enabled():
                results = [None if result is None else result.detach() for result in results]
                differentiable = [*ctx.differentiable, *(each.requires_grad for each in reached.values())]
                set_history(results, function, [*inputs, *reached.values()], differentiable)
            found = dict(zip(wanted, results, strict=True))
        return None, None, None, None, *map(found.get, edges)


def _is_wanted(node: Any) -> bool:
    """Whether the running backward needs the gradient that goes to this node."""
    try:
        return node is not None and torch_private.will_engine_execute_node(node)
    except RuntimeError:  # Torch won't answer for a leaf that `autograd.grad` was asked about.
        return True


def _saved_inputs(ctx: Any) -> list[Tensor]:
    try:
        inputs = list(ctx.saved_tensors)
        for index, (param, version) in ctx.parameters.items():
            if version_of(param) != version:
                raise RuntimeError(f"{_MODIFIED}: a parameter of shape {tuple(param.shape)}.")
            inputs[index] = param
    except RuntimeError as error:
        if _MODIFIED in str(error):
            error.add_note(
                "A recomputed module has read that tensor, and needs it again. Edit a copy, as in `x = x + block(x)`, "
                "or run backward first, or leave the module out of `recompute`."
            )
        raise
    return inputs


def _new_leaf(tensor: Tensor, requires_grad: bool) -> Tensor:
    """Return a leaf with a tensor's values and none of its hooks."""
    # An alias would keep a sharded parameter whole until the ranks next compare what they hold. A copy goes at once.
    with torch.no_grad():
        return (tensor.clone() if is_sharded(tensor) else tensor.detach()).requires_grad_(requires_grad)


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a parameter that fetches its values for each operation."""
    return isinstance(tensor, nn.Parameter) and type(tensor).__torch_function__ != nn.Parameter.__torch_function__
