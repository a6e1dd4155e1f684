"""One `GANZero` for networks and optimizers that a framework passes in several calls, in any order."""

import contextlib
import dataclasses
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.comm import hybrid
from gan_zero.comm.group import Group
from gan_zero.core import GANZero, state_of
from gan_zero.frameworks.scaler import refuse_two_loss_scales
from gan_zero.uncompiled import uncompiled
from gan_zero.zero import checks
from gan_zero.zero.layout import parameters_of
from gan_zero.zero.loss_scale import LossScale
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3 import placement
from gan_zero.zero.stage3.init_sharded import sharding_new_parameters
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.stage3.weights import shards_of
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict.modules import Networks

_NAMING_OPTIONS = ("keep_whole", "offload_parameters")
_Players = dict[str, Optimizer]


class GANZeroBuilder:
    """Collects networks and optimizers into one `GANZero`.

    The networks are called `model_0`, `model_1` and so on, in the order of their arrival, and the players likewise.

    Until training begins, each call lays everything out anew, which leaves one engine. Putting that off until the first
    use would make a forward collective, and the first one may be rank 0 drawing samples. A cast in that
    time is followed by one more layout, when training begins.
    """

    def __init__(self, verb: str, options: dict[str, Any], device: torch.device, scale: LossScale | None) -> None:
        """Start empty. `verb` is the framework's call that adds things, and `options` are for `GANZero`."""
        self._verb, self._options, self._device = verb, options, device
        self.settings = check_options(options)
        refuse_two_loss_scales(self.settings, scale)
        self.loss_scale = self.settings.new_loss_scale() if scale is None or self.settings.loss_scale else scale
        self._networks: list[nn.Module] = []
        self._calls: list[_Players] = []  # The optimizers of each call. Once training has begun, only those that wait.
        self._names: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._count = 0  # Of all optimizers so far.
        self._forms: dict[Tensor, tuple[Any, ...]] = {}
        self.wrappers: dict[nn.Module, nn.Module | None] = {}  # See `Networks`. Set a network's before adding it.
        self._zero: GANZero | None = None
        self._is_training = False
        self._batch: tuple[list[nn.Module], list[Optimizer]] | None = None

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
        if not self._is_training:
            placement.check_names(state_of(self.current()).model, self.settings)
            self._keep_layout()
        return self.current()

    def _keep_layout(self) -> None:
        if not self._is_training:
            self._follow_casts(state_of(self.current()))
            state = state_of(self.current())
            for shard in shards_of(state.slots):
                shard.may_be_cast = False
            self._is_training, self._calls, self._forms = True, _waiting(self._calls, state), {}

    # Adding networks and optimizers.

    def add(self, networks: Iterable[nn.Module] = (), optimizers: Iterable[Optimizer] = ()) -> None:
        """Shard more networks and optimizers. Collective.

        An optimizer waits until the networks of all its parameters have been added. It replaces the earlier ones that
        it shares a parameter with, but those keep their state and can still step.
        """
        if self._batch is not None:
            self._batch[0].extend(networks)
            self._batch[1].extend(optimizers)
            return
        networks = list(dict.fromkeys([*self._networks, *networks]))
        new = [each for each in dict.fromkeys(optimizers) if each not in self._names]
        named = {f"optimizer_{index}": each for index, each in enumerate(new, self._count)}
        calls = [*self._calls, named] if named else self._calls
        if networks and (named or networks != self._networks):
            calls = self._lay_out(networks, calls)
        self._networks, self._calls, self._count = networks, calls, self._count + len(named)
        self._names.update(zip(new, named, strict=True))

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

    def _lay_out(self, networks: list[nn.Module], calls: list[_Players]) -> list[_Players]:
        """Shard these networks and the optimizers of these calls. Returns those that a later layout needs."""
        model = Networks({f"model_{index}": network for index, network in enumerate(networks)})
        model.wrappers = self.wrappers
        known = set(model.parameters())
        ready = [{name: each for name, each in call.items() if known.issuperset(parameters_of(each))} for call in calls]
        if self._zero is not None and (self._is_training or _has_gradients(state_of(self._zero))):
            self._keep_layout()
            _extend(state := state_of(self._zero), model, _in_turn(state.optimizers, _waiting(ready, state)))
            return _waiting(calls, state)
        first, *later = _in_turn({}, ready)
        for players in later:  # Before anything changes.
            checks.checked_slots(model, players, self.settings)
        options: dict[str, Any] = self._options | _present_names(self.settings, model)
        self._zero = GANZero(model, first, device=self._device, **options)
        (state := state_of(self._zero)).use_loss_scale(self.loss_scale)
        for players in later:
            state.replace_optimizers(players)
        self._forms = _forms_of(state)
        for shard in shards_of(state.slots):
            shard.may_be_cast = True
        return calls

    def _follow_casts(self, state: ShardedState) -> None:
        """Lay everything out anew if weights have been cast or resized since they were added. Collective, if so."""
        forms = _forms_of(state)
        if (
            changed := next((param for param, form in self._forms.items() if forms.get(param, form) != form), None)
        ) is None:
            return
        problem = f"{state.slots[changed].name} was converted after {self._verb}"
        if self.settings.weight_dtype not in (None, changed.dtype):
            raise RuntimeError(
                f'{problem}, but "{self.settings.precision}" gives all weights one dtype. Remove the cast, or use '
                "another precision."
            )
        if _has_gradients(state):
            raise RuntimeError(f"{problem}, and a bare `loss.backward()` has run since. Convert the model first.")
        # A forward may have run, whose backward needs this rank's own buffers. A new layout would send rank 0's.
        buffers = {buffer: buffer.clone() for buffer in state.model.buffers() if 0 not in buffer.stride()}
        not_due = state.buffers.not_due()
        with torch.inference_mode(False), torch.autocast(self._device.type, enabled=False):
            self._lay_out(self._networks, self._calls)
        state_of(self.current()).buffers.restore(not_due)
        for buffer, values in buffers.items():
            buffer.data.copy_(values)

    # Training.

    @contextlib.contextmanager
    def no_sync(self, network: nn.Module) -> Iterator[None]:
        """A context that means what DDP's `no_sync` does for this network. Collective after a cast."""
        if not self._is_training and (earlier := self.state) is not None:
            self._follow_casts(earlier)  # Now, because a new layout in the first backward would not know of the block.
        if (state := self.state) is None:
            yield
            return
        with state.no_sync(network), state.buffers.no_sync(network):
            yield

    @uncompiled
    def backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        """Have `run` backpropagate the scaled loss, and reduce the gradients. Collective."""
        state_of(self.begin_training()).backward(loss, run)

    def require_player(self, optimizer: Optimizer) -> None:
        """Raise unless an optimizer that was added can step or clip now. Collective, if it has other parameters."""
        state = state_of(self.begin_training())
        if any(player.optimizer is optimizer and player.has_changed for player in state.replaced):
            state.replace_optimizers(_in_turn(state.optimizers, [{self._names[optimizer]: optimizer}])[-1])
        if any(optimizer in call.values() for call in self._calls):
            stray = next(param for param in parameters_of(optimizer) if param not in state.slots)
            raise RuntimeError(
                f"This {type(optimizer).__name__} holds a tensor of shape {tuple(stray.shape)} that is in none of the "
                f"networks, so each rank would train its own. Pass its module to {self._verb}. Put a lone parameter "
                "in an `nn.ParameterList` first."
            )

    # Saving.

    def finish_saving(self, what: str) -> None:
        """Wait for a background save, and raise its failure. Collective."""
        with self.group.together(what):
            if (state := self.state) is not None:
                state.writer.wait()

    def close(self) -> None:
        if self._zero is not None:
            self._zero.close()

    def forget(self) -> None:
        """Drop the networks and optimizers, which have been made plain again."""
        self._zero, self._networks, self._calls, self._is_training = None, [], [], False
        self._names.clear()
        self.wrappers.clear()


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


def _forms_of(state: ShardedState) -> dict[Tensor, tuple[Any, ...]]:
    """Return what the layout rests on, for each parameter that is sharded or may get a gradient."""
    return {
        param: (param.dtype, param.shape, shard_of(param))
        for param, slot in state.slots.items()
        if slot.player is not None or param.requires_grad or shard_of(param) is not None
    }


def _has_gradients(state: ShardedState) -> bool:
    return any(param.grad is not None for param in state.slots)


def _in_turn(players: _Players, calls: list[_Players]) -> list[_Players]:
    """Return the sets of players to shard one after another, so that the optimizers of all these calls are sharded.

    An optimizer replaces the earlier ones that it shares a parameter with.
    """
    turns = [dict(players)]
    for call in calls:
        taken = {param for optimizer in call.values() for param in parameters_of(optimizer)}
        kept = {name: each for name, each in turns[-1].items() if taken.isdisjoint(parameters_of(each))}
        if len(kept) < len(turns[-1]):
            turns.append(kept)
        turns[-1] |= call
    return turns


def _waiting(calls: list[_Players], state: ShardedState) -> list[_Players]:
    """Return the optimizers that are not sharded yet. Keeping the others would keep a replaced one's state alive."""
    sharded = {player.optimizer for player in state.all_players}
    return [rest for call in calls if (rest := {name: each for name, each in call.items() if each not in sharded})]


def _extend(state: ShardedState, model: nn.Module, turns: list[_Players]) -> None:
    """Add networks and optimizers to a state that is training already. Collective."""
    for players in turns:  # Before anything changes.
        checks.checked_slots(model, players, state.settings)
    for name, network in model.named_children():
        state.model.add_module(name, network)
    for players in turns:
        state.optimizers.clear()
        state.optimizers.update(players)
        state.shard_anew(state)
