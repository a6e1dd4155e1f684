"""`ShardedState`: all that one rank holds of a model in training."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gan_zero.checkpoint import Piece, Writer
from gan_zero.comm.group import Group
from gan_zero.zero.freezing import frozen
from gan_zero.zero.gradients.all_reduce import Gradients
from gan_zero.zero.layout import Slot
from gan_zero.zero.loss_scale import LossScale
from gan_zero.zero.observer import Observer
from gan_zero.zero.player import Player
from gan_zero.zero.settings import Settings
from gan_zero.zero.weights.replicated import Weights


class AveragedWeights(Protocol):
    """An EMA, as saving and the memory report see it."""

    is_applied: bool

    @property
    def tensors(self) -> dict[str, Tensor]: ...

    def pieces(self) -> list[Piece]: ...


@dataclasses.dataclass(eq=False, repr=False)
class ShardedState:
    model: nn.Module
    settings: Settings
    group: Group
    device: torch.device
    slots: dict[Tensor, Slot]
    players: dict[str, Player]
    weights: Weights
    gradients: Gradients
    engine: Any
    writer: Writer
    observer: Observer = dataclasses.field(default_factory=Observer)
    averages: dict[str, AveragedWeights] = dataclasses.field(default_factory=dict)  # By the path of their submodule.
    shared_scale: LossScale | None = None
    active: str | None = None  # The player whose phase is open.
    closed: bool = False

    def observe(self, observer: Observer) -> None:
        self.observer = self.gradients.observer = observer
        for player in self.players.values():
            player.observer = observer

    @contextlib.contextmanager
    def turn(self, player: str, phase: str) -> Iterator[None]:
        """Clear this player's gradients, and freeze all other parameters."""
        if player not in self.players:
            raise ValueError(f'There is no player "{player}". Use one of: {", ".join(self.players)}.')
        if self.active is not None:
            raise RuntimeError(f'The phase of "{self.active}" is still open. End it before that of "{player}".')
        self.players[player].optimizer.zero_grad()
        self.weights.announce(phase)
        idle = [slot.param for slot in self.slots.values() if slot.player != player and slot.param.requires_grad]
        self.active = player
        try:
            with frozen(idle), self.observer.watching(phase):
                yield
        finally:
            self.active = None

    def backward(self, loss: Tensor, run: Callable[[Tensor], None], *, settle: bool = True) -> None:
        """Collective. `run` backpropagates the scaled loss. See `Gradients.backward` for `settle`."""
        if self.closed:
            raise RuntimeError("This `GANZero` is closed. Build a new one to train on.")
        factor = 1.0
        if (scale := self.loss_scale) is not None:
            factor = scale.scale
            loss = loss.float() * factor
            for player in self.players.values():
                if self.active in (None, player.name):
                    player.scale_in_use = scale
        with self.observer.watching_backward(loss):
            self.gradients.backward(lambda: run(loss), factor, settle=settle)
        self.weights.end_pass()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = self.settings.autocast_dtype
        return torch.autocast(self.device.type, dtype, cache_enabled=False) if dtype else contextlib.nullcontext()

    @property
    def loss_scale(self) -> LossScale | None:
        """In a phase, its player's own. Elsewhere a backward may feed any player, so they share one, as in torch."""
        return self.shared_scale if self.active is None else self.players[self.active].own_scale

    def use_loss_scale(self, scale: LossScale | None) -> None:
        self.shared_scale = scale
        for player in self.players.values():
            player.own_scale, player.scale_in_use = scale and dataclasses.replace(scale), scale

    def close(self) -> None:
        if not self.closed:
            with self.group.draining():
                torch.get_device_module(self.device).synchronize(self.device)
            self.closed = True
            for player in self.players.values():
                player.blocked = "after `close()` or the end of `fit`. Build a new `GANZero`, or call `fit` again."
            self.gradients.close()
            self.weights.release()
            for slot in self.slots.values():
                if slot.master is not None and slot.master is not slot.weight:
                    slot.master = slot.master.cpu()
            if self.engine is not None:
                self.engine.destroy()
                self.engine = None
        self.writer.wait()
