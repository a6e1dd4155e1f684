"""The part of the strategy that saves and resumes."""

import os
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from gan_zero import checkpoint as storage
from gan_zero.frameworks.lightning.resume import loops, monitors, signals
from gan_zero.frameworks.lightning.strategy.base import StrategyBase
from gan_zero.zero.saving import restore
from gan_zero.zero.saving.snapshot import take_snapshot
from gan_zero.zero.stage3.weights import coordinator_of

_HYPERPARAMETER_KEYS = (
    "hyper_parameters",
    "hparams_name",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_name",
    "datamodule_hparams_type",
)
READER = "gan_zero_reader"  # In a loaded checkpoint, for the callbacks that have tensors in it.


class Checkpointing(StrategyBase):
    _launches_from_outside: bool  # Whether the process that starts the ranks is none of them.
    _unloaded: tuple[Mapping[str, Any], bool] | None = None
    _position: dict[str, Any] | None = None
    _own_paths: frozenset[str] = frozenset()  # Those that this run has saved to or resumed from.

    def setup_environment(self) -> None:
        self._changes.close()  # Lightning does not tear down if an `on_exception` hook raises.
        self._position = None
        signals.listen(self._module.trainer)
        super().setup_environment()

    def setup_precision_plugin(self) -> None:
        """The last step of `setup`. By now any checkpoint is open, and the callbacks are final."""
        super().setup_precision_plugin()
        if (trainer := self._module.trainer).state.fn == "fit":
            self._changes.enter_context(loops.taken_over(trainer, self._position))
            self._changes.enter_context(monitors.taken_over(trainer))

    def process_dataloader(self, dataloader: object) -> object:
        signals.shield_workers(dataloader, self._module.trainer, self._changes)
        return super().process_dataloader(dataloader)

    @property
    def launcher(self) -> Any:
        launcher = super().launcher
        if launcher is not None and self._launches_from_outside:
            signals.relay_through(launcher)
        return launcher

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The first thing that a save asks for, so the ranks meet here, before any hook can run a collective."""
        self.group.meet("trainer.save_checkpoint(path)")
        self.follow_optimizers()
        return self._module.state_dict(keep_vars=self._zero is not None)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("GANZeroStrategy writes to a shared file system. Remove `storage_options`.")
        if self._zero is None and coordinator_of(self._module) is None:  # As in the process that spawned the ranks.
            super().save_checkpoint(checkpoint, filepath)
            return
        state = dict(checkpoint)
        weights_only = state.pop("optimizer_states", None) is None
        snapshot = take_snapshot(self.sharded, state.pop("state_dict"), weights_only=weights_only)
        snapshot.state["hyper_parameters"] = {key: state.pop(key) for key in _HYPERPARAMETER_KEYS if key in state}
        snapshot.state["trainer"] = state
        if not weights_only:
            self._add_what_resumes(snapshot, state)
        path = self.group.meet("trainer.save_checkpoint(path)", os.fspath(filepath))[0]
        snapshot.origin.update(monitors.origin(self._module.trainer, path))
        self._own_paths |= {os.path.abspath(path)}
        self.sharded.writer.save(path, snapshot, background=self.settings.async_save and not self.sharded.closed)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self.sharded.writer.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        weights_only = weights_only is not False
        if self._zero is not None:
            self.sharded.writer.wait()
        self._own_paths |= {os.path.abspath(checkpoint_path)}
        with self.group.together("loading a checkpoint", error_type=storage.CheckpointError):
            if "://" in os.fspath(checkpoint_path) and not storage.is_checkpoint(checkpoint_path):
                return super().load_checkpoint(checkpoint_path, weights_only)
            if os.path.isfile(checkpoint_path):  # An ordinary one. Mapped, a rank reads little more than its slices.
                return torch.load(checkpoint_path, map_location="cpu", mmap=True, weights_only=weights_only)
            return self._open(storage.Reader(checkpoint_path, weights_only=weights_only))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Lightning loads before `setup`, when a rank does not know yet which elements are its own."""
        self._unloaded = checkpoint["state_dict"], strict
        if self._zero is not None and not self.sharded.closed:
            self._finish_loading()

    def _finish_loading(self) -> None:
        if self._unloaded is not None:
            (state_dict, strict), self._unloaded = self._unloaded, None
            restore.restore_model(self.sharded, state_dict, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.follow_optimizers()
        if READER in checkpoint:
            restore.restore_players(self.sharded, checkpoint[READER])
        else:
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
                optimizer.load_state_dict(state)
            # The file has one loss scale, and every player starts from it.
            self.sharded.use_loss_scale(self.sharded.shared_scale)

    def is_own_path(self, path: str) -> bool:
        """Whether this run saved or resumed that checkpoint. Also of a link to one: a save replaces the link alone."""
        return os.path.realpath(path) in map(os.path.realpath, self._own_paths)

    def _add_what_resumes(self, snapshot: storage.Snapshot, state: dict[str, Any]) -> None:
        trainer = self._module.trainer
        if isinstance(trainer.fit_loop, loops.FitLoop):
            snapshot.rank_state["position"] = trainer.fit_loop.position()
        if (key := type(trainer.datamodule).__qualname__) in state:
            snapshot.rank_state["datamodule"] = {key: state[key]}
        # An export has room for one loss scale, and the lowest overflows for no player.
        scales = [player.scale_in_use for player in self.sharded.players.values() if player.scale_in_use]
        if scales and (key := type(self.precision_plugin).__qualname__) in state:
            lowest = min(scales, key=lambda scale: scale.scale)
            state[key] = state[key] | {"scale": lowest.scale, "_growth_tracker": lowest.good_steps}

    def _open(self, reader: storage.Reader) -> dict[str, Any]:
        fitting = self._module.trainer.state.fn == "fit"
        if fitting and "trainer" not in reader.sections:
            raise storage.CheckpointError(
                f"{reader.path} was saved without Lightning, so `fit` can't tell where it stopped. Resume it with "
                "`GANZero.load`, or convert it with `gan-zero export`, which keeps the optimizers and starts at step 0."
            )
        checkpoint = storage.lightning_state(reader, hyper_parameters=False)
        if fitting and "lr_schedulers" not in checkpoint:
            raise restore.weights_only_error(reader)
        try:
            checkpoint |= storage.lightning_state(reader)
        except storage.CheckpointError as error:
            if not isinstance(error.__cause__, pickle.UnpicklingError):  # The module has its hyperparameters already.
                raise
        checkpoint.setdefault("callbacks", {})  # Or Lightning would not show the checkpoint to the EMA.
        checkpoint["state_dict"] = restore.stored_state_dict(reader, self.group)
        checkpoint["optimizer_states"] = []
        checkpoint[READER] = reader
        if fitting:
            existed = self.global_rank < reader.world_size
            own = reader.rank_state(self.global_rank if existed else 0)
            if reader.world_size == self.world_size:
                checkpoint |= own.get("datamodule", {})
            self._position = own.get("position")
            if self._position is not None and not existed:
                self._position["generators"] = None  # Two ranks with one state would draw the same noise.
        return checkpoint
