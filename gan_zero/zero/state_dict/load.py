"""Loading a checkpoint of any stage and number of ranks. Each rank reads only the elements that it now owns."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gan_zero.checkpoint import HOOKED_OPTIMIZERS, CheckpointError, Reader, optimizer_states
from gan_zero.checkpoint.paths import PathLike
from gan_zero.comm.group import Group
from gan_zero.text import listed
from gan_zero.zero.loss_scale import LossScale
from gan_zero.zero.optimizer import player_of
from gan_zero.zero.player import Player
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict import (
    loader_position,
    loaders,
    optimizer_loading,
    random_state,
    same_checkpoint,
)
from gan_zero.zero.state_dict.loading import Loading
from gan_zero.zero.state_dict.modules import load_into
from gan_zero.zero.state_dict.optimizer_entries import outline
from gan_zero.zero.state_dict.pending_gradients import load_gradients
from gan_zero.zero.state_dict.stored import StoredTensors, fingerprint_of_stored


class OpenCheckpoint:
    """A checkpoint that all ranks are loading, from `opening` to `close`.

    The tensors that it returns stay on disk until they are used. After `close` nothing reads the disk any more, so a
    save may then replace the checkpoint.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._reader: Reader | None = None
        self._fingerprint = ""
        self._stored = StoredTensors()
        self._loadings: list[Loading] = []

    # Opening and closing.

    @contextlib.contextmanager
    def opening(self, path: PathLike, what: str, state: ShardedState | None) -> Iterator[None]:
        """Wait for any background save, run the block, and check that all ranks opened the same contents. Collective.

        The block calls one of `open_directory`, `open_file` and `open_dict`. `what` is the user's call, for messages.
        """
        if state is not None:
            state.writer.wait()
        with self._group.together(what, error_type=CheckpointError):
            yield
        same_checkpoint.require_same(self._group, path, self._fingerprint)

    def open_directory(self, path: PathLike, *, weights_only: bool) -> None:
        """Open a sharded checkpoint."""
        self._reader = Reader(path, weights_only=weights_only)
        self._fingerprint = self._reader.fingerprint

    def open_file(self, path: PathLike, *, weights_only: bool) -> dict[str, Any]:
        """Open one of Lightning's ordinary checkpoint files, and return its dict."""
        checkpoint, self._fingerprint = same_checkpoint.load_file(path, weights_only=weights_only)
        self._stored.take_over_mapped(checkpoint)
        return checkpoint

    def open_dict(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Accept and return an ordinary checkpoint that Lightning has read already."""
        self._fingerprint = same_checkpoint.fingerprint_of_dict(checkpoint)
        return checkpoint

    def close(self) -> None:
        """Read whatever the user's code still holds of the checkpoint, and drop the reader. Collective."""
        with self._group.together("reading the rest of the checkpoint", error_type=CheckpointError):
            while self._loadings:
                self._loadings.pop(0).fill_new_masters()
            self._stored.read_kept()
        self._reader = None

    # Reading a sharded checkpoint.

    @property
    def is_sharded(self) -> bool:
        return self._reader is not None

    @property
    def reader(self) -> Reader:
        """The reader of a sharded checkpoint. Don't keep it beyond `close`."""
        assert self._reader is not None, "The checkpoint is closed, or is an ordinary file."
        return self._reader

    def section(self, name: str, default: Any = None) -> Any:
        """Return one of the `sections` that were saved."""
        return self.reader.state(name) if name in self.reader.sections else default

    def state_dict(self) -> dict[str, Any]:
        """Return the model's state dict."""
        return self._stored.state_dict(self.reader, self._group)

    def optimizer_states(self) -> dict[str, Any]:
        """Return Lightning's entry "optimizer_states", in a dict that is empty if the checkpoint has none."""
        return optimizer_states(self.reader, functools.partial(self._stored.tensor, self.reader))

    def optimizers_by_name(self) -> dict[str, Any]:
        """Return each saved player's state dict."""
        return dict(zip(self.section("players", {}), self.optimizer_states().get("optimizer_states", []), strict=False))

    # Loading into the user's objects. All of these are collective.

    @contextlib.contextmanager
    def loading_model(self, model: nn.Module, state: ShardedState | None, *, strict: bool) -> Iterator[None]:
        """Return a context for the `load_state_dict` of a model that has its final layout."""
        if state is not None:
            state.weights.before_writes()
        loading = Loading(model, self._group)
        loading.strict = strict
        with loading.watching("loading the model"):
            yield
        self.finish_model(loading, state)

    def finish_model(self, loading: Loading, state: ShardedState | None) -> None:
        """Copy the weights in. `close` then fills the masters of any that have joined an optimizer since."""
        loading.finish(state)
        if state is not None and self.is_sharded:
            state.buffers.restore(self.section("model").get("no_broadcast", ()))
        self._loadings.append(loading)

    def load_model_and_players(self, state: ShardedState, *, strict: bool) -> None:
        """Load the weights and all the optimizers. Without `strict`, load what fits, and warn of the rest."""
        with self.loading_model(state.model, state, strict=strict):
            if strict:
                optimizer_loading.check_players(state, self.reader)
            missing, unexpected = load_into(state.model, self.state_dict(), strict=strict)
        is_other_model = not strict and self._group.agree("comparing the keys", bool(missing or unexpected))
        if strict or (not is_other_model and _players_fit(state, self.reader)):
            self.load_players(state)
            return
        faults = [f"Missing, and left as they were: {listed(missing)}."] if missing else []
        faults += [f"Unexpected, and not loaded: {listed(unexpected)}."] if unexpected else []
        faults += self._load_players_that_fit(state)
        if faults and self._group.rank == 0:
            warnings.warn(f"{self.reader.path} was loaded in part.\n  " + "\n  ".join(faults), stacklevel=4)

    def load_players(self, state: ShardedState, hooked: Sequence[Any] | None = None) -> None:
        """Load all the optimizers. `hooked` is Lightning's list of their states, as its hooks have left it."""
        if not state.players:
            return
        with self._loading_optimizers(state.shared_scale) as players:
            if not self.is_sharded:
                optimizer_loading.load_by_position(state, hooked or [])
                state.use_loss_scale(state.shared_scale)  # The file has one loss scale, for every player.
                return
            saved = self.optimizer_states().get("optimizer_states")
            is_edited = hooked is not None and fingerprint_of_stored(hooked) != fingerprint_of_stored(saved)
            is_edited = bool(self._group.agree("comparing the optimizer states", is_edited))
            if is_edited or HOOKED_OPTIMIZERS in self.reader.sections:
                optimizer_loading.load_by_position(state, (saved if hooked is None else hooked) or [])
            else:
                optimizer_loading.load_by_name(state, self.reader, saved or [])
            for player, name in optimizer_loading.paired(state, players):
                _restore_counters(player, players[name])
                load_gradients(player, players[name], self.reader)

    def load_optimizers(
        self, optimizers: Mapping[str, Optimizer], states: Mapping[str, Any], loss_scale: LossScale | None
    ) -> None:
        """Give some optimizers, sharded or not, the state dicts of their names."""
        with self._loading_optimizers(loss_scale) as players:
            for name, optimizer in optimizers.items():
                if (player := player_of(optimizer)) is None:
                    optimizer.load_state_dict(states[name])
                else:
                    _load_player(player, states[name], players.get(name, {}))
                    if name in players:
                        load_gradients(player, players[name], self.reader)

    def load_loader(self, loader: Any, device: torch.device) -> None:
        """Move a data loader to its saved position. If one rank's position does not fit, no rank's is used."""
        group = self._group
        with group.together("loading the position in the data", error_type=CheckpointError):
            saved = self._own_state().get("loader")
            fits = saved is not None and saved["layout"] == [group.size, loaders.describe(loader)]
            if all(group.meet("comparing the loaders", fits)):
                assert saved is not None
                loader_position.restore(loader, saved, device)
            elif group.rank == 0:
                reason = "was saved with another number of ranks, batch size, length or number of workers"
                warnings.warn(
                    f"{self.reader.path} {reason if saved else 'was saved without `loader=`'}, so the loader starts "
                    "from its first batch.",
                    stacklevel=3,
                )

    def load_random_state(self, device: torch.device) -> None:
        """Restore the random generators. A rank that did not exist then keeps its own, so as to draw its own noise."""
        with self._group.together("loading the random state", error_type=CheckpointError):
            if saved := self._own_state().get("random"):
                random_state.restore(saved, device)

    def _own_state(self) -> dict[str, Any]:
        """Return what this rank saved for itself, which is nothing if it did not exist."""
        return self.reader.rank_state(self._group.rank) if self._group.rank < self.reader.world_size else {}

    @contextlib.contextmanager
    def _loading_optimizers(self, loss_scale: LossScale | None) -> Iterator[dict[str, Any]]:
        """Yield the descriptions of the saved players, and afterwards restore the loss scale that they share."""
        with self._group.together("loading the optimizers", error_type=CheckpointError):
            yield self.section("players", {}) if self.is_sharded else {}
            if loss_scale is not None and self.is_sharded:
                loss_scale.restore(self.section("loss_scale"))

    def _load_players_that_fit(self, state: ShardedState) -> list[str]:
        """Load each optimizer's state by the names of its parameters. Returns what did not fit, as sentences."""
        with self._loading_optimizers(state.shared_scale) as players:
            faults = [f'Unexpected player "{name}".' for name in players if name not in state.players]
            states = {} if HOOKED_OPTIMIZERS in self.reader.sections else self.optimizers_by_name()
            for name, player in state.players.items():
                if name not in states or (saved := _renumbered(player, players[name], states[name])) is None:
                    faults.append(f'No saved optimizer fits "{name}", so it keeps its own state.')
                    continue
                player.optimizer.zero_grad()
                _load_player(player, saved, players[name])
                before = {each for group in players[name]["param_groups"] for each in group["params"]}
                if new := [slot.name for slot in player.slots.values() if slot.name not in before]:
                    faults.append(f'"{name}" has no optimizer state for {listed(new)}.')
        return faults


@contextlib.contextmanager
def open_checkpoint(
    group: Group, state: ShardedState | None, path: PathLike, what: str, *, weights_only: bool
) -> Iterator[OpenCheckpoint]:
    """Open a sharded checkpoint for the length of a block. Collective."""
    if state is not None:
        state.shard_changes()
    checkpoint = OpenCheckpoint(group)
    with checkpoint.opening(path, what, state):
        checkpoint.open_directory(path, weights_only=weights_only)
    yield checkpoint
    checkpoint.close()


def _load_player(player: Player, state_dict: Any, description: Mapping[str, Any]) -> None:
    optimizer_loading.load_state_dict(player, state_dict)
    _restore_counters(player, description)


def _restore_counters(player: Player, description: Mapping[str, Any]) -> None:
    """Restore a player's counts of skipped updates and of backwards, and its own loss scale."""
    player.skips.restore(description)
    player.runner.gradients.backward_counts[player.name].restore(description.get("backwards", {}))
    if player.own_scale is not None:
        player.own_scale.restore(description.get("loss_scale"))


def _players_fit(state: ShardedState, reader: Reader) -> bool:
    try:
        optimizer_loading.check_players(state, reader)
    except CheckpointError:
        return False
    return True


def _renumbered(player: Player, description: Mapping[str, Any], saved: dict[str, Any]) -> dict[str, Any] | None:
    """Return a saved state dict with the numbers that its parameters have in `player`, or `None` if it can't fit.

    A parameter that is new to the optimizer starts without state.
    """
    ours, theirs = ([group["params"] for group in groups] for groups in (outline(player), description["param_groups"]))
    if description["class"].rpartition(".")[2] != player.optimizer_class.__name__:
        return None
    if ours == theirs:
        return saved
    if len(ours) != len(theirs) or "state_dict" in description or description.get("loose"):  # Those go by position.
        return None
    before = {name: number for number, name in enumerate(name for names in theirs for name in names)}
    now = {name: number for number, name in enumerate(name for names in ours for name in names)}
    groups = [
        {key: value for key, value in group.items() if key != "param_names"} | {"params": [*map(now.get, names)]}
        for group, names in zip(saved["param_groups"], ours, strict=True)
    ]
    state = {now[name]: saved["state"][before[name]] for name in now if before.get(name) in saved["state"]}
    return {"state": state, "param_groups": groups}
