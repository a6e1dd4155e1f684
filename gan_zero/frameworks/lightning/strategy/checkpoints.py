"""The part of the strategy that saves. `resuming` loads."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from gan_zero import checkpoint as storage
from gan_zero.checkpoint.keys import ema_callback_key
from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.extending import extend
from gan_zero.frameworks.lightning.resume import loops, monitors, signals
from gan_zero.frameworks.lightning.strategy.resuming import Resuming, fit_loop_state
from gan_zero.zero.stage3.weights import coordinator_of
from gan_zero.zero.state_dict.detached import with_values
from gan_zero.zero.state_dict.lazy import LazyDict
from gan_zero.zero.state_dict.modules import state_dict_of
from gan_zero.zero.state_dict.on_demand import serving_reads
from gan_zero.zero.state_dict.optimizer_entries import OptimizerEntries
from gan_zero.zero.state_dict.save import Contents, save_checkpoint

_SAVE = "trainer.save_checkpoint(path)"
_HYPERPARAMETER_KEYS = (
    "hyper_parameters",
    "hparams_name",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_name",
    "datamodule_hparams_type",
)


class Checkpointing(Resuming):
    """Saves the dict that Lightning's hooks have built, and sets up the loops and callbacks for an exact resume."""

    exclude_frozen_parameters = False
    _launches_from_outside: bool  # Whether the process that starts the ranks is none of them.
    _optimizer_entries: Mapping[str, OptimizerEntries] = {}  # By player, from the start of a save to its end.

    def setup_environment(self) -> None:
        self._changes.close()  # Lightning does not tear down if an `on_exception` hook raises.
        if self._module.trainer.state.fn == "fit":
            self._refuse_checkpoint_plugin()
        extend(private.checkpoint_connector(self._module.trainer), private.CheckpointHooks)  # Also for after the run.
        signals.install_handlers(self._module.trainer)
        super().setup_environment()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        module = self.lightning_module
        with signals.waiting(None if module is None else private.trainer_of(module)):
            super().barrier(*args, **kwargs)

    def setup_precision_plugin(self) -> None:
        """Also extend the loops and callbacks: at this last step of `setup`, any checkpoint is open."""
        super().setup_precision_plugin()
        if (trainer := self._module.trainer).state.fn == "fit":
            self._changes.enter_context(loops.extended_loops(trainer, self._position))
            self._changes.enter_context(monitors.extended_callbacks(trainer))

    def process_dataloader(self, dataloader: object) -> object:
        signals.shield_workers(dataloader, self._module.trainer, self._changes)
        return super().process_dataloader(dataloader)

    @property
    def launcher(self) -> Any:
        launcher = super().launcher
        if launcher is not None and self._launches_from_outside:
            signals.forward_sigterm(launcher)
        return launcher

    @contextlib.contextmanager
    def dumping(self) -> Iterator[None]:
        """Surround the hooks of a save, which may then read sharded tensors on any one rank. Collective."""
        with self.group.together(_SAVE):
            self.shard_changes()
            with serving_reads(self._module, self.group):
                yield

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return state_dict_of(self._module)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        if not (optimizers := self._optimizers_by_player()):
            return {}
        name = next((name for name, each in optimizers.items() if each is optimizer), None)
        if name is None:
            return super().optimizer_state(optimizer)
        entries = OptimizerEntries(self.sharded.players[name])
        self._optimizer_entries = {**self._optimizer_entries, name: entries}
        return LazyDict.of(name, entries.whole) if type(entries.state_dict) is dict else entries.whole()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("GANZeroStrategy takes no `storage_options`. Set a store's options in `fsspec.config`.")
        if self._zero is None and coordinator_of(self._module) is None:  # As in the process that spawned the ranks.
            super().save_checkpoint(checkpoint, filepath)
            return
        self._refuse_checkpoint_plugin()
        contents = self._contents_of(checkpoint)
        path = self.group.from_rank_0(_SAVE, os.fspath(filepath), within_timeout=True)
        contents.origin = monitors.origin(self._module.trainer, path)
        self._own_paths |= {os.path.abspath(path)}
        save_checkpoint(self.sharded, path, _SAVE, lambda: contents, exclude_frozen=self.exclude_frozen_parameters)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self.sharded.writer.remove(filepath)

    def is_own_path(self, path: str) -> bool:
        """Whether this run saved or resumed that checkpoint. Also of a link to one: a save replaces the link alone."""
        return os.path.realpath(path) in map(os.path.realpath, self._own_paths)

    def _optimizers_by_player(self) -> dict[str, Any]:
        return {name: player.optimizer for name, player in self.sharded.players.items()} if self._zero else {}

    def _entries_of(self, player: str) -> OptimizerEntries:
        """Return a player's entries for the save in progress. If there is none, make them, which is collective."""
        return self._optimizer_entries.get(player) or OptimizerEntries(self.sharded.players[player])

    def _contents_of(self, checkpoint: Mapping[str, Any]) -> Contents:
        """Return what to save of rank 0's dict as the hooks left it, which is what Lightning saves. Collective."""
        state, players = dict(checkpoint), list(self._optimizers_by_player())
        state_dict = state.pop("state_dict") if isinstance(state.get("state_dict"), Mapping) else None
        with self.dumping():
            hooked = _without_sharded_states(state) if self.is_global_zero else {"sharded": {}}
            state.pop("optimizer_states", None)
            state = {key: with_values(value) for key, value in state.items()}
        outline = (
            "optimizer_states" in hooked,
            "lr_schedulers" in state,
            hooked["sharded"],
            [*state.get("callbacks", ())],
        )
        has_optimizers, has_schedulers, sharded, callbacks = self.group.from_rank_0("outlining the checkpoint", outline)
        contents = Contents(
            state_dict=state_dict,
            players=self.sharded.players if has_optimizers else {},
            optimizers={name: self._entries_of(name) for name in sharded.values()},
            sections={"hyper_parameters": {key: state.pop(key) for key in _HYPERPARAMETER_KEYS if key in state}},
            rank_state={},
        )
        contents.sections["trainer"], self._optimizer_entries = state, {}
        if has_optimizers or has_schedulers:  # Otherwise this is a save of the weights only.
            if players and hooked != {"optimizer_states": [None] * len(players), "sharded": dict(enumerate(players))}:
                contents.sections[storage.HOOKED_OPTIMIZERS] = hooked
            contents.dropped_averages = [
                each for each in self.sharded.averages if ema_callback_key(each) not in callbacks
            ]
            self._add_what_resumes(contents.rank_state, state)
        return contents

    def _add_what_resumes(self, rank_state: dict[str, Any], state: dict[str, Any]) -> None:
        """Add this rank's position and data module to `rank_state`, and one loss scale to `state`. Collective."""
        trainer, saved = self._module.trainer, fit_loop_state(state)
        loop = trainer.fit_loop
        counters = {"epoch_progress": loop.epoch_progress, "epoch_loop.batch_progress": loop.epoch_loop.batch_progress}
        is_edited = any(saved.get(key) != counter.state_dict() for key, counter in counters.items())
        if not self.group.agree("comparing the counters", is_edited) and isinstance(loop, loops.FitLoop):
            rank_state["position"] = loop.position()
        if (key := type(trainer.datamodule).__qualname__) in state:
            rank_state["datamodule"] = {key: state[key]}
        # An export has room for one loss scale, and the lowest overflows for no player.
        scales = [player.scale_in_use for player in self.sharded.players.values() if player.scale_in_use]
        if scales and (key := type(self.precision_plugin).__qualname__) in state:
            lowest = min(scales, key=lambda scale: scale.scale)
            state[key] = state[key] | {"scale": lowest.scale, "_growth_tracker": lowest.good_steps}


def _without_sharded_states(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return its "optimizer_states" with `None` for each that no hook edited, and under "sharded" whose those are."""
    if not isinstance(states := checkpoint.get("optimizer_states"), list):
        return {"sharded": {}} | ({} if states is None else {"optimizer_states": with_values(states)})
    lazy = {position: each for position, each in enumerate(states) if isinstance(each, LazyDict)}
    sharded = {position: each.label for position, each in lazy.items() if each.label and not each.is_edited}
    whole = [None if position in sharded else with_values(each) for position, each in enumerate(states)]
    return {"optimizer_states": whole, "sharded": sharded}
