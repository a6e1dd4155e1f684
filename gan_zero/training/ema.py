"""An exponential moving average of a network: its options, and when it starts from what."""

import warnings
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from gan_zero.training.average import Average, find_submodule
from gan_zero.uncompiled import uncompiled, uncompiled_context
from gan_zero.zero.state import ShardedState


class MovingAverage:
    """Keeps an exponential moving average of a submodule's weights, sharded like the optimizer state.

    It is updated after each iteration, and buffers are copied. Give either `decay` or `half_life`.

    Args:
        submodule: Its path in the module, such as "generator", or the submodule itself.
        decay: The share of the average that each update keeps.
        half_life: The number of iterations after which a weight's share has halved.
        ramp_up: Caps the half-life at this fraction of the iterations averaged so far. StyleGAN uses 0.05.
        start: Before this iteration the average equals the live weights.
    """

    def __init__(
        self,
        submodule: str | nn.Module,
        *,
        decay: float | None = None,
        half_life: float | None = None,
        ramp_up: float | None = None,
        start: int = 0,
    ) -> None:
        if (decay is None) == (half_life is None):
            raise ValueError("Give EMA either `decay`, such as 0.999, or `half_life` in iterations.")
        if decay is not None and not 0 <= decay < 1:
            raise ValueError(f"`decay` must be at least 0 and below 1, such as 0.999, not {decay}.")
        for name, value in {"half_life": half_life, "ramp_up": ramp_up}.items():
            if value is not None and not value > 0:
                raise ValueError(f"`{name}` must be above 0, not {value}.")
        if start < 0:
            raise ValueError(f"`start` must be an iteration, 0 or later, not {start}.")
        self._submodule, self._ramp_up, self._start = submodule, ramp_up, start
        self._decay = decay if half_life is None else 0.5 ** (1 / half_life)
        self._label = submodule if isinstance(submodule, str) else None
        self._average: Average | None = None
        self._iterations = 0

    @uncompiled
    def update(self) -> None:
        """Update the average from the live weights. Call it on every rank, once for each iteration."""
        self._attached().update(self._current_decay())
        self._iterations += 1

    @uncompiled_context
    def applied(self) -> Iterator[None]:
        """Give the submodule the averaged weights, whole and on every rank, within this context. Collective."""
        with self._attached().applied():
            yield

    # Methods that the training loop calls, and the user does not.

    @property
    def label(self) -> str | None:
        """The submodule's path, once that is known."""
        return self._label

    @property
    def updates(self) -> int:
        return self._iterations

    def find_in(self, model: nn.Module) -> str:
        """Return the submodule's path in `model`, and keep it as the label."""
        if not isinstance(self._submodule, str):
            self._label = next((name for name, module in model.named_modules() if module is self._submodule), None)
        if self._label is None:
            raise ValueError("EMA was given a module that is not part of the one being trained. Pass its path.")
        return self._label

    def attach(self, model: nn.Module, state: ShardedState | None) -> None:
        """Shard the average like the weights. It goes on from an earlier one of this model, or else from them."""
        label, earlier = self.find_in(model), self._average
        find_submodule(model, label, "EMA")
        self._average = average = Average(model, label, state)
        if earlier is not None and earlier.model is model:
            for name in average.names:
                average.write(name, earlier.whole(name))

    def restore(self, saved: Mapping[str, Tensor] | None, updates: int) -> None:
        """Take the saved tensors by name, or with `None` start from the live weights. Collective."""
        average, self._iterations = self._attached(), updates
        if saved is None:
            self._warn_of_fresh_start(average.group.rank)
            average.update(decay=0.0)
            return
        for name in average.names:
            if (values := saved.get(name)) is not None:  # A frozen weight's average may have been left out.
                average.write(name, values)

    def _warn_of_fresh_start(self, rank: int) -> None:
        if rank == 0:
            message = f'The checkpoint has no EMA of "{self._label}", so the average starts from its live weights.'
            warnings.warn(message, stacklevel=3)

    def _attached(self) -> Average:
        if self._average is None:
            raise RuntimeError(
                "There is no average yet. Pass this EMA in `Trainer(callbacks=...)`, and start it. Without Lightning, "
                "use `zero.ema(...)`."
            )
        return self._average

    def _current_decay(self) -> float:
        assert self._decay is not None
        averaged = self._iterations - self._start
        if averaged < 0 or (self._ramp_up is not None and averaged == 0):
            return 0.0
        return self._decay if self._ramp_up is None else min(self._decay, 0.5 ** (1 / (self._ramp_up * averaged)))
