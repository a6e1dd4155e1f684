"""From a phase's loss function to the scalars that are backpropagated: its results, checked and weighted."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gan_zero.schedule import Phase
from gan_zero.schedule.errors import closest, fault
from gan_zero.training.compiling import CompiledLoss
from gan_zero.training.loop import Loop, Results
from gan_zero.training.micro_batches import Splitter
from gan_zero.training.shared_forward import Graph


class Losses:
    """A phase's loss function, run on each micro-batch."""

    def __init__(self, loop: Loop, phase: Phase, compiled: CompiledLoss | None) -> None:
        self._loop, self._phase, self._compiled = loop, phase, compiled
        self._splitter = Splitter(phase)
        self._weights: dict[str, float] = {}
        # A CUDA graph would keep a number for good, so it reads each ramp's weight from the device.
        self._ramps = {
            name: torch.zeros((), dtype=torch.float64, device=loop.device)
            for name, weight in (phase.terms or {}).items()
            if phase.cuda_graph and isinstance(weight, Mapping)
        }

    def set_iteration(self, iteration: int) -> None:
        """Give the terms their weights for this iteration."""
        self._weights = self._phase.term_weights(iteration)
        for name, weight in self._ramps.items():
            weight.fill_(self._weights[name])

    def backpropagate(self, batch: Any, backward: Callable[..., None], graph: Graph = "none") -> Results:
        """Pass each weighted loss to `backward`. Returns the values to log, which are none if there was no loss."""
        phase, names = self._phase, set[str]()
        results: Results = {}
        with self._compiled.running() if self._compiled else contextlib.nullcontext():
            parts = list(self._splitter.split(batch))
            for number, (part, share) in enumerate(parts, 1):
                given = (self._compiled or self._loop.loss_function(phase))(part)
                several = inspect.isgenerator(given)
                at_once = self._compiled is not None and self._compiled.yields
                losses: Iterable[Tensor] = self._scalars(
                    given if several or at_once else [given], share, results, names
                )
                if at_once and (losses := list(losses)):  # They come out of one compiled graph, which has one backward.
                    losses = [functools.reduce(torch.add, losses)]
                factor = phase.loss_factor * share / phase.accumulate
                retain = graph == "needed later" or (graph == "last use" and several)
                # A generator goes on after each backward, so nothing tells which of its losses is the last.
                is_last = number == len(parts) and (None if several and not at_once else True)
                for loss in losses:
                    with torch.autocast(loss.device.type, enabled=False):
                        backward(loss if factor == 1 else loss * factor, retain_graph=retain, is_last=is_last)
        if results:
            self._require_listed_terms(names)
        return results

    def _scalars(self, given: Iterable[Any], share: float, results: Results, names: set[str]) -> Iterator[Tensor]:
        """Yield a scalar for each loss that is given. Adds its `share` to the `results`, and its terms to `names`."""
        for loss in given:
            terms: dict[str, Tensor] = {}
            if isinstance(loss, Mapping):
                self._require_no_total(loss)
                names.update(map(str, loss))
                terms = {str(name): self._term(name, term) for name, term in loss.items() if term is not None}
                weighted = [self._weighted(name, term) for name, term in terms.items()]
                loss = functools.reduce(torch.add, weighted) if weighted else None
            if loss is None:
                continue
            self._require_trainable_scalar(loss)
            phase = self._phase.name
            for key, value in ({phase: loss} | {f"{phase}/{name}": term for name, term in terms.items()}).items():
                value = value.detach().reshape(()) if share == 1 else value.detach().reshape(()) * share
                results[key] = results[key] + value if key in results else value
            yield loss

    def _weighted(self, name: str, term: Tensor) -> Tensor:
        if name in self._ramps:
            return (term * self._ramps[name]).to(torch.result_type(term, 1.0))
        return term if (weight := self._weights.get(name, 1)) == 1 else term * weight

    def _term(self, name: object, term: Any) -> Tensor:
        if not _is_scalar(term):
            raise TypeError(
                f'{self._loop.name_loss(self._phase)} gave {_describe(term)} as the term "{name}". Give one scalar '
                "tensor, such as `term.mean()`, or `None` to leave the term out."
            )
        return term.reshape(())

    def _require_no_total(self, terms: Mapping[Any, Any]) -> None:
        """Raise for the dict that a `training_step` returns, whose other entries are only for the logs."""
        if "loss" in terms and len(terms) > 1 and "loss" not in self._weights:
            raise ValueError(
                f'{self._loop.name_loss(self._phase)} gave "loss" beside other terms, and all of them would be added '
                "up. Return either the total or its terms, and log anything else yourself. "
                'If "loss" is one of the terms, list it in the phase\'s `terms`.'
            )

    def _require_trainable_scalar(self, loss: Any) -> None:
        name = self._loop.name_loss(self._phase)
        if not _is_scalar(loss):
            raise TypeError(
                f"{name} gave {_describe(loss)}. Return one scalar, such as `loss.mean()`, or a dict of named ones; or "
                "`None` to skip the update; or `yield` several scalars."
            )
        if not loss.requires_grad:
            players = " or ".join(f'"{player}"' for player in self._phase.players)
            raise RuntimeError(
                f"The result of {name} does not depend on any trainable parameter of {players}. Check the phase's "
                "`player`, and look for a `detach()` or `no_grad()` too many. Only a player's first phase gets the "
                "graph of `shared_forward`."
            )

    def _require_listed_terms(self, given: set[str]) -> None:
        """Raise if the loss lacks a term of the schedule's. It may while the weight is 0, if no other is unlisted."""
        phase, unlisted = self._phase, given - self._weights.keys()
        may_wait = given and not unlisted and not phase.cuda_graph
        for name, weight in self._weights.items():
            if name in given or (may_wait and weight == 0):
                continue
            loss = self._loop.name_loss(phase)
            if given:
                found, meant = f"gave only {', '.join(sorted(given))}", closest(name, unlisted)
                fix = f'Did you mean "{meant}"? ' if meant else ""
                fix += "Use the same name in both. To leave a term out for a while, give `None` as its value."
            else:
                found, fix = "gave no named terms", f'Return a dict, such as `{{"{name}": loss}}`, or remove `terms`.'
            raise fault(phase.where, f'phase "{phase.name}" weighs the term "{name}", but {loss} {found}.', fix)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _describe(value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
