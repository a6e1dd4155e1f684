"""One `GANZero` for networks and optimizers that a framework passes in several calls, in any order."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.comm import collectives, hybrid
from gan_zero.comm.group import Group
from gan_zero.core import GANZero, state_of
from gan_zero.frameworks.scaler import refuse_two_loss_scales
from gan_zero.uncompiled import uncompiled
from gan_zero.zero import assembly, checks
from gan_zero.zero.layout import parameters_of
from gan_zero.zero.loss_scale import LossScale
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3 import placement
from gan_zero.zero.stage3.init_sharded import sharding_new_parameters
from gan_zero.zero.state import ShardedState

_NAMING_OPTIONS = ("keep_whole", "offload_parameters")


class GANZeroBuilder:
    """Collects networks and optimizers into one `GANZero`.

    The networks are called `model_0`, `model_1` and so on, in the order of their arrival, and the players likewise.

    Until training begins, each call lays everything out anew, which leaves one engine. Putting that off until the first
    use would make a forward collective, and the first one may be rank 0 drawing samples.
    """

    def __init__(self, verb: str, options: dict[str, Any], device: torch.device, scale: LossScale | None) -> None:
        """Start empty. `verb` is the framework's call that adds things, and `options` are for `GANZero`."""
        self._verb, self._options, self._device = verb, options, device
        self.settings = check_options(options)
        refuse_two_loss_scales(self.settings, scale)
        self.loss_scale = self.settings.new_loss_scale() if scale is None or self.settings.loss_scale else scale
        self._networks: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        self._zero: GANZero | None = None
        self._is_training = False
        self._batch: tuple[list[nn.Module], list[Optimizer]] | None = None
        self._unsynced: frozenset[nn.Module] = frozenset()
        self._is_averaged = True

    @property
    def state(self) -> ShardedState | None:
        """The sharded state, or `None` until a network has been added."""
        return None if self._zero is None else state_of(self._zero)

    @property
    def group(self) -> Group:
        return Group(self.settings.collective_timeout) if (state := self.state) is None else state.group

    def current(self) -> GANZero:
        """Return the `GANZero`, which a later `add` may still replace."""
        if self._zero is None:
            raise RuntimeError(f"There are no networks yet. Pass them and their optimizers to {self._verb} first.")
        return self._zero

    def begin_training(self) -> GANZero:
        """Return the `GANZero`, and keep it from now on, since it may hold masters and gradients."""
        zero = self.current()
        if not self._is_training:
            placement.check_names(state_of(zero).model, self.settings)
            self._is_training = True
        return zero

    # Adding networks and optimizers.

    def add(self, networks: Iterable[nn.Module] = (), optimizers: Iterable[Optimizer] = ()) -> None:
        """Shard more networks and optimizers. Collective.

        An optimizer waits until the networks of all its parameters have been added.
        """
        if self._batch is not None:
            self._batch[0].extend(networks)
            self._batch[1].extend(optimizers)
            return
        networks = list(dict.fromkeys([*self._networks, *networks]))
        optimizers = list(dict.fromkeys([*self._optimizers, *optimizers]))
        if networks and (networks, optimizers) != (self._networks, self._optimizers):
            model = assembly.as_module({f"model_{index}": network for index, network in enumerate(networks)})
            known = set(model.parameters())
            players = {
                f"optimizer_{index}": optimizer
                for index, optimizer in enumerate(optimizers)
                if known.issuperset(parameters_of(optimizer))
            }
            state = self.state
            if state is not None and (self._is_training or any(param.grad is not None for param in state.slots)):
                _extend(state, model, players)
            else:
                self._start(model, players)
        self._networks, self._optimizers = networks, optimizers

    @contextlib.contextmanager
    def adding_at_once(self) -> Iterator[None]:
        """Make the block's calls of `add` take effect together, at its end. Collective."""
        batch: tuple[list[nn.Module], list[Optimizer]] = [], []
        outer, self._batch = self._batch, batch
        try:
            yield
        finally:
            self._batch = outer
        self.add(*batch)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """At stage 3, shard the modules that are built in this block. Collective."""
        if self.settings.stage < 3:
            yield
            return
        settings = dataclasses.replace(
            self.settings, keep_whole=()
        )  # `_start` passes the names as their networks arrive.
        group = hybrid.divide(Group(settings.collective_timeout), settings.shard_size)
        with sharding_new_parameters(settings, group, self._device):
            yield

    def _start(self, model: nn.Module, players: dict[str, Optimizer]) -> None:
        options: dict[str, Any] = self._options | _present_names(self.settings, model)
        self._zero = GANZero(model, players, device=self._device, **options)
        state_of(self._zero).use_loss_scale(self.loss_scale)

    # Training.

    @contextlib.contextmanager
    def no_sync(self, network: nn.Module) -> Iterator[None]:
        """Mark a network for a block. While all that train are marked, stages 0 and 1 send nothing in backward."""
        outer, self._unsynced = self._unsynced, self._unsynced.union(network.modules())
        try:
            yield
        finally:
            self._unsynced = outer

    @uncompiled
    def backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        """Have `run` backpropagate the scaled loss, and reduce the gradients. Collective."""
        synced = (network for network in self._networks if network not in self._unsynced)
        self._is_averaged = not self._unsynced or any(p.requires_grad for each in synced for p in each.parameters())
        state_of(self.begin_training()).backward(loss, run, average_now=self._is_averaged)

    def average_unsynced(self) -> None:
        """After a backward under `no_sync`, make `p.grad` the mean over the ranks. Collective."""
        if not self._is_averaged and (state := self.state) is not None:
            state.gradients.backward(lambda: None)
            self._is_averaged = True

    def require_player(self, optimizer: Optimizer) -> None:
        """Raise if an optimizer that is about to step or clip still waits for one of its networks."""
        state = state_of(self.begin_training())
        if optimizer not in state.optimizers.values() and optimizer in self._optimizers:
            stray = next(param for param in parameters_of(optimizer) if param not in state.slots)
            raise RuntimeError(
                f"This {type(optimizer).__name__} holds a tensor of shape {tuple(stray.shape)} that is in none of the "
                f"networks, so each rank would train its own. Pass its module to {self._verb}. Put a lone parameter "
                "in an `nn.ParameterList` first."
            )

    def share_buffers(self, optimizer: Optimizer) -> None:
        """Give rank 0's buffers to the networks that an optimizer has just updated. Collective.

        DDP does so before their next forward. But the user can't unwrap ours, and may run that one on one rank.
        """
        if self.group.size > 1 and (holders := [each for each in self._networks if any(True for _ in each.buffers())]):
            own = set(parameters_of(optimizer))
            trained = nn.ModuleList(each for each in holders if not own.isdisjoint(each.parameters()))
            collectives.broadcast(self.group, trained.buffers())

    # Saving.

    def finish_saving(self, what: str) -> None:
        """Wait for a background save, and raise its failure. Collective."""
        with self.group.together(what):
            if (state := self.state) is not None:
                state.writer.wait()

    def close(self) -> None:
        if self._zero is not None:
            self._zero.close()


def check_options(options: dict[str, Any]) -> Settings:
    """Parse the options, and check that they name networks by number."""
    settings = Settings.parse(**options)
    for option, names in _names_in(settings).items():
        if wrong := next((name for name in names if not re.fullmatch(r"model_\d+(\..+)?", name)), None):
            raise ValueError(
                f'`{option}` names "{wrong}", but the networks are numbered in the order that you hand them over. '
                'Write "model_0" for the first, or "model_0.encoder" for a part of it.'
            )
    return settings


def _names_in(settings: Settings) -> dict[str, tuple[str, ...]]:
    return {option: names for option in _NAMING_OPTIONS if isinstance(names := getattr(settings, option), tuple)}


def _present_names(settings: Settings, model: nn.Module) -> dict[str, list[str]]:
    """Return the options that name submodules, less the names of networks that are yet to come."""
    return {
        option: [name for name in names if hasattr(model, name.partition(".")[0])]
        for option, names in _names_in(settings).items()
    }


def _extend(state: ShardedState, model: nn.Module, players: dict[str, Optimizer]) -> None:
    """Add networks and optimizers to a state that is training already. Collective."""
    checks.checked_slots(model, players, state.settings)  # Before anything changes.
    for name, network in model.named_children():
        state.model.add_module(name, network)
    state.optimizers.update(players)
    state.shard_anew(state)
