"""`ShardedState`: all that one rank holds of a model in training."""

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.checkpoint import Piece, Writer
from gan_zero.comm.group import Group
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.buffers.broadcast import Buffers
from gan_zero.zero.freezing import frozen
from gan_zero.zero.gradients.all_reduce import Gradients
from gan_zero.zero.gradients.bare_backward import Backward, BareBackwards
from gan_zero.zero.gradients.partial_sums import PartialSum
from gan_zero.zero.layout import Bucket, Slot, mask_of, parameters_of
from gan_zero.zero.lifetime import KeepingAlive
from gan_zero.zero.loss_scale import LossScale, use_lowest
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

    def add_new_weights(self, moved: Mapping[Slot, int]) -> None: ...


@dataclasses.dataclass(eq=False, repr=False)
class ShardedState:
    """The model, its players, and this rank's part of their weights and gradients."""

    model: nn.Module
    optimizers: dict[str, Optimizer]  # The user may change this, and the optimizers in it. See `shard_changes`.
    settings: Settings
    group: Group
    device: torch.device
    weights: Weights
    gradients: Gradients
    writer: Writer
    shard_anew: "Callable[[ShardedState], None]"  # Lays out what has been added. `assembly`, a layer above, does it.
    slots: dict[Tensor, Slot] = dataclasses.field(default_factory=dict)
    modules: weakref.WeakSet[nn.Module] = dataclasses.field(default_factory=weakref.WeakSet)  # Those seen so far.
    buckets: list[Bucket] = dataclasses.field(default_factory=list)
    players: dict[str, Player] = dataclasses.field(default_factory=dict)
    replaced: weakref.WeakSet[Player] = dataclasses.field(default_factory=weakref.WeakSet)
    engines: list[Any] = dataclasses.field(default_factory=list)
    observer: Observer = dataclasses.field(default_factory=Observer)
    averages: dict[str, AveragedWeights] = dataclasses.field(default_factory=dict)  # By the path of their submodule.
    shared_scale: LossScale | None = None
    sums: dict[str, PartialSum] = dataclasses.field(default_factory=dict)  # By the label of their phase.
    active: tuple[str, ...] = ()  # The players whose phase is open.
    is_last_backward: bool | None = None  # Of those players before their updates, while a schedule knows.
    closed: bool = False

    def __post_init__(self) -> None:
        self.buffers = Buffers(self.group, enabled=self.settings.broadcasts_before_forwards)
        self._keeping_alive = KeepingAlive(self)
        self._bare = BareBackwards(weakref.WeakMethod(self._finish_bare), self.group)
        if self.optimizers and self.group.rank == 0 and (notice := self.settings.notice(self.group.size)):
            warnings.warn(notice, stacklevel=1)

    @property
    def all_players(self) -> list[Player]:
        return [*self.players.values(), *self.replaced]

    def shard_changes(self) -> None:
        """Shard any optimizer that has been replaced, added or given other parameters. Collective, if there is one."""
        self.buffers.wrap_calls()
        players = self.players
        if not self.closed and (
            len(players) != len(self.optimizers)
            or any(
                self.optimizers.get(name) is not each.optimizer or each.has_changed for name, each in players.items()
            )
        ):
            self.shard_anew(self)

    def replace_optimizers(self, optimizers: Mapping[str, Optimizer]) -> None:
        """Train with these optimizers from now on. Collective."""
        replacements = dict(optimizers)
        self.optimizers.clear()
        self.optimizers.update(replacements)
        self.shard_changes()

    def watch_added(self, params: Iterable[Tensor]) -> None:
        """Notice a bare backward into parameters that have just joined an optimizer, and are not sharded yet."""
        if not self.closed and self._watches_backwards:
            self._bare.watch_early(param for param in params if param not in self.slots)

    @property
    def _watches_backwards(self) -> bool:
        offloads = self.settings.stage > 1 and (self.settings.offload_optimizer or self.settings.offload_parameters)
        return bool(self.optimizers) and bool(self.group.size > 1 or self.settings.scales_loss or offloads)

    def use_gradients(self, gradients: Gradients) -> None:
        gradients.take_over(self.gradients)
        self.gradients = gradients
        if self._watches_backwards:
            self._bare.watch(slot for slot in self.slots.values() if slot.can_train)
        self._keeping_alive.hold_in(self.model, {param for param, slot in self.slots.items() if slot.player})

    def observe(self, observer: Observer) -> None:
        self.observer = self.gradients.observer = observer
        for player in self.players.values():
            player.observer = observer

    @contextlib.contextmanager
    def training_only(self, players: Sequence[str], phase: str) -> Iterator[None]:
        """Clear these players' gradients, and freeze all other parameters."""
        self.shard_changes()
        for player in players:
            if player not in self.players:
                raise ValueError(f'There is no player "{player}". Use one of: {", ".join(self.players)}.')
            if self.active:
                raise RuntimeError(f'The phase of "{self.active[0]}" is still open. End it before that of "{player}".')
            self.players[player].optimizer.zero_grad()
        use_lowest([self.players[player].own_scale for player in players])
        self.weights.announce(phase)
        idle = [slot.param for slot in self.slots.values() if slot.player not in players and slot.param.requires_grad]
        self.active = tuple(players)
        try:
            with frozen(idle), self.observer.watching(phase):
                yield
        finally:
            self.active = ()

    def backward(self, loss: Tensor, run: Callable[[Tensor], None], *, average_now: bool = True) -> None:
        """Have `run` backpropagate the scaled loss, and reduce. Collective. See `Gradients.backward`."""
        if self.closed:
            raise RuntimeError("This `GANZero` is closed. Build a new one to train on.")
        self.shard_changes()
        for player in self.all_players:
            player.state_dict_copy.release()
        factor = 1.0
        if (scale := self.loss_scale) is not None:
            factor = scale.scale
            loss = loss.float() * factor
            for player in self.all_players:
                if not self.active or player.name in self.active:
                    player.scale_in_use = player.own_scale if self.active else scale
        if self.settings.stage > 1:
            self._bare.keep_hooks_last()
        backward = Backward(factor, average_now, self.is_last_backward, loss, players=self.active)
        with self._bare.running(backward):
            with self.observer.watching_backward(loss):
                self.gradients.backward(lambda: run(loss), backward)
            self.weights.end_pass()

    @uncompiled
    def _finish_bare(self, backward: Backward) -> None:
        """Reduce the gradients of a backward that has just ended: a `loss.backward()`, or that of another state."""
        backward.players = self.active
        if self.shared_scale is not None and not backward.is_foreign and not self.gradients.is_lone(backward):
            raise RuntimeError(
                f'A bare `loss.backward()` can\'t scale the loss, as "{self.settings.precision}" must. Call '
                "`zero.backward(loss)`, or under Lightning `self.manual_backward(loss)`, and remove any `GradScaler` "
                "of your own."
            )
        with BareBackwards.unwatched():
            known = len(self.slots)
            self.shard_changes()
            backward.reached |= (1 << len(self.slots)) - (1 << known)  # The parameters that this adds had no bits.
            self.gradients.finish_bare(backward)
        self.weights.end_pass()

    def average_assigned(self, listed: Container[int]) -> None:
        """Do `Gradients.average_assigned`, after sharding any new parameters among those with these gradients."""
        if any(player.runner.is_running for player in self.all_players) or torch_private.in_backward():
            return
        added = (p for optimizer in self.optimizers.values() for p in parameters_of(optimizer) if p not in self.slots)
        if any(id(param.grad) in listed for param in added):
            self.shard_changes()
        self.gradients.average_assigned(listed)

    def no_sync(self, network: nn.Module, *, needs_forward: bool = True) -> contextlib.AbstractContextManager[None]:
        """Return a context that means what DDP's `no_sync` does for this network. See `NoSync`."""
        if self.group.size == 1:
            return contextlib.nullcontext()
        return self.gradients.no_sync.block(network, self._mask_of(network), needs_forward=needs_forward)

    def syncing(self, network: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a backward averages this network's gradients, even inside `no_sync`."""
        return self.gradients.no_sync.suspended(self._mask_of(network))

    def _mask_of(self, network: nn.Module) -> int:
        return mask_of(slot for param in network.parameters() if (slot := self.slots.get(param)))

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = self.settings.autocast_dtype
        return torch.autocast(self.device.type, dtype, cache_enabled=False) if dtype else contextlib.nullcontext()

    @property
    def loss_scale(self) -> LossScale | None:
        """The fp16 loss scale: in a phase its player's own, and elsewhere one that all players share, as in torch."""
        return self.players[self.active[0]].own_scale if self.active else self.shared_scale

    def use_loss_scale(self, scale: LossScale | None) -> None:
        self.shared_scale = scale
        for player in self.players.values():
            player.own_scale, player.scale_in_use = scale and dataclasses.replace(scale), scale

    def finish_checks(self) -> None:
        """Raise if the last step of any player found that the ranks' weights differ. Call it before they are saved."""
        for player in self.all_players:
            player.drift.finish()

    def close(self, *, serves_readers: bool = True) -> None:
        """End the training: release the engines, and wait for a background save."""
        if not self.closed:
            if serves_readers:
                self.group.serve_readers("the end of training")
            with self.group.draining():
                torch.get_device_module(self.device).synchronize(self.device)
            self.closed = True
            for player in self.all_players:
                player.blocked = "after `close()` or the end of `fit`. Build a new `GANZero`, or call `fit` again."
                player.runner.is_closed = True
                player.state_dict_copy.release()
            self.observer.close()
            self._bare.close()
            self.buffers.close()
            self._keeping_alive.release()
            self.gradients.close()
            self.weights.release()
            for slot in self.slots.values():
                if slot.master is not None and slot.master is not slot.weight:
                    slot.master = slot.master.cpu()
            while self.engines:
                self.engines.pop().destroy()
        self.writer.wait()
        self.finish_checks()
