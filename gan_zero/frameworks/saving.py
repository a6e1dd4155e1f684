"""Saving and loading networks and optimizers under names that the caller picks each time, as Fabric's `save` does."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.checkpoint import CheckpointError, Reader, is_checkpoint, optimizer_states
from gan_zero.checkpoint.paths import PathLike
from gan_zero.core import loop_of, state_of
from gan_zero.frameworks.merged_engine import MergedEngine
from gan_zero.patching import patched
from gan_zero.zero.optimizer import player_of
from gan_zero.zero.state_dict import optimizer_state, restore, same_checkpoint
from gan_zero.zero.state_dict.modules import explaining_mismatch
from gan_zero.zero.state_dict.on_demand import OnDemand, with_values
from gan_zero.zero.state_dict.optimizer_entries import OptimizerEntries
from gan_zero.zero.state_dict.snapshot import take_snapshot
from gan_zero.zero.state_dict.stored import StoredTensors


@dataclasses.dataclass
class Contents:
    networks: dict[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)  # From `state_dict_of`.
    optimizers: dict[str, Optimizer] = dataclasses.field(default_factory=dict)
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)  # Rank 0's is kept.
    of_rank: dict[str, Any] = dataclasses.field(default_factory=dict)


def save(
    engine: MergedEngine, path: PathLike, what: str, collect: Callable[[], Contents], *, exclude_frozen: bool = False
) -> None:
    """Collective. The user's code in `collect` may read sharded weights on any one rank."""
    state = state_of(zero := engine.current())
    with state.group.together(what):
        state.follow()
        with OnDemand(state.model, state.group).block():
            contents = collect()
            players = {name: player for name, each in contents.optimizers.items() if (player := player_of(each))}
            entries = {name: OptimizerEntries(player) for name, player in players.items()}
            plain = {name: each.state_dict() for name, each in contents.optimizers.items() if name not in players}
            state_dict, extra = _joined(contents.networks), with_values(contents.extra | plain)
    with patched(state, players=players):
        snapshot = take_snapshot(state, state_dict, entries, exclude_frozen=exclude_frozen)
    snapshot.state["extra"] = extra
    snapshot.rank_state.update(contents.of_rank)
    loop_of(zero).add_to(snapshot)
    state.writer.save(path, snapshot, background=state.settings.async_save)


class Checkpoint:
    """One that is open on every rank. The tensors of `networks` and `optimizers` are still on disk."""

    def __init__(self, engine: MergedEngine, reader: Reader, handout: StoredTensors) -> None:
        self._engine, self.reader = engine, reader
        self._players = reader.state("players") if "players" in reader.sections else {}
        states = optimizer_states(reader, functools.partial(handout.tensor, reader)).get("optimizer_states", [])
        self.networks = _split(handout.state_dict(reader, engine.group))
        self.optimizers = dict(zip(self._players, states, strict=False))
        extra = reader.state("extra") if "extra" in reader.sections else None
        self.extra: dict[str, Any] = extra if isinstance(extra, dict) else {}

    def __contains__(self, name: str) -> bool:
        return name in self.networks or name in self.optimizers or name in self.extra

    def take(self, name: str) -> Any:
        return next(part for part in (self.networks, self.optimizers, self.extra) if name in part).pop(name)

    def load_networks(self, networks: Mapping[str, nn.Module], *, strict: bool) -> None:
        """Collective. Each rank reads only the elements that it holds."""
        with restore.loading_model(nn.ModuleList(networks.values()), self._engine.group, self._engine.state) as loading:
            loading.strict = strict
            for name, network in networks.items():
                with explaining_mismatch(name):
                    network.load_state_dict(self.take(name), strict=strict)

    def load_optimizers(self, optimizers: Mapping[str, Optimizer]) -> None:
        """Collective. With them come the loss scale and the moving averages."""
        engine, reader = self._engine, self.reader
        with engine.group.together("loading the optimizers", error_type=CheckpointError):
            for name, optimizer in optimizers.items():
                if (player := player_of(optimizer)) is None:
                    optimizer.load_state_dict(self.take(name))
                    continue
                with optimizer_state.loading_plain(player, recycling=True):
                    optimizer.load_state_dict(self.take(name))
                player.skips.restore(self._players.get(name, {}))
            if optimizers and engine.loss_scale is not None and "loss_scale" in reader.sections:
                engine.loss_scale.restore(reader.state("loss_scale"))
        if optimizers and engine.state is not None:
            loop_of(engine.current()).restore(reader)


def finish_saving(engine: MergedEngine, what: str) -> None:
    """Wait for a background save, and raise its failure. Collective."""
    with engine.group.together(what):
        if (state := engine.state) is not None:
            state.writer.wait()


def find(engine: MergedEngine, what: str, choose: Callable[[], PathLike]) -> tuple[PathLike, bool]:
    """Collective: the path to load, chosen once any save has ended, and whether that is a checkpoint of ours."""
    finish_saving(engine, what)
    with engine.group.together(what):
        is_ours = is_checkpoint(path := choose())
    return path, bool(engine.group.agree(what, is_ours))


@contextlib.contextmanager
def opened(engine: MergedEngine, path: PathLike, what: str, *, weights_only: bool) -> Iterator[Checkpoint]:
    """Collective. Tensors that anything still holds at the end are read whole."""
    if engine.state is not None:
        state_of(engine.begin_training()).follow()
    group, handout = engine.group, StoredTensors()
    with group.together(what):
        checkpoint = Checkpoint(engine, Reader(path, weights_only=weights_only), handout)
    same_checkpoint.require_same(group, path, checkpoint.reader.fingerprint)
    yield checkpoint
    with group.together("reading the rest of the checkpoint"):
        handout.read_kept()


def _joined(networks: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The state dict of a module that holds these networks."""
    entries: dict[str, Any] = collections.OrderedDict()
    metadata: dict[str, Any] = {}
    for name, part in networks.items():
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"A network is saved under a string without dots, not under {name!r}. Rename that key.")
        entries.update((f"{name}.{key}", value) for key, value in part.items())
        own: dict[str, Any] = {"": {}} | dict(torch_private.metadata_of(part) or {})
        metadata.update((f"{name}.{path}" if path else name, entry) for path, entry in own.items())
    torch_private.set_metadata(entries, metadata)
    return entries


def _split(entries: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    networks: dict[str, dict[str, Any]] = collections.defaultdict(collections.OrderedDict)
    metadata: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for whole, parts in ((entries, networks), (torch_private.metadata_of(entries) or {}, metadata)):
        for key, value in whole.items():
            name, _, rest = key.partition(".")
            parts[name][rest] = value
    for name in filter(None, metadata):
        torch_private.set_metadata(networks[name], metadata[name])
    return dict(networks)
