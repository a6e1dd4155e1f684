"""The part of the strategy that saves and resumes."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from gan_zero import checkpoint as storage
from gan_zero.ranks import Ranks
from gan_zero.zero import restoring, saving
from gan_zero.zero.core import GANZero
from gan_zero.zero.settings import Settings

if TYPE_CHECKING:
    from pytorch_lightning.strategies import DDPStrategy as Base
else:
    Base = object

_HYPERPARAMETER_KEYS = (
    "hyper_parameters",
    "hparams_name",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_name",
    "datamodule_hparams_type",
)
READER = "gan_zero_reader"  # In a loaded checkpoint, for the callbacks that have tensors in it.


class Checkpointing(Base):
    _settings: Settings
    _zero: GANZero | None = None
    _unloaded: tuple[Mapping[str, Any], bool] | None = None

    @property
    def zero(self) -> GANZero:
        raise NotImplementedError

    @property
    def _module(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _ranks(self) -> Ranks:
        return Ranks(self._settings.collective_timeout)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The first thing that a save asks for, so the ranks meet here, before any hook can run a collective."""
        self._ranks.meet("trainer.save_checkpoint(path)")
        return self._module.state_dict(keep_vars=True)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("GANZeroStrategy writes to a shared file system. Remove `storage_options`.")
        state = dict(checkpoint)
        weights_only = state.pop("optimizer_states", None) is None
        snapshot = saving.take_snapshot(self.zero, state.pop("state_dict"), weights_only=weights_only)
        snapshot.state["hyper_parameters"] = {key: state.pop(key) for key in _HYPERPARAMETER_KEYS if key in state}
        snapshot.state["trainer"] = state
        path = self._ranks.meet("trainer.save_checkpoint(path)", os.fspath(filepath))[0]
        self.zero._writer.save(path, snapshot, background=self._settings.async_save and not self.zero._closed)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self.zero._writer.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        weights_only = weights_only is not False
        if self._zero is not None:
            self._zero._writer.wait()
        with self._ranks.together("loading a checkpoint", error_type=storage.CheckpointError):
            if os.path.isfile(checkpoint_path):  # An ordinary one. Mapped, a rank reads little more than its slices.
                return torch.load(checkpoint_path, map_location="cpu", mmap=True, weights_only=weights_only)
            reader = storage.Reader(checkpoint_path, weights_only=weights_only)
            checkpoint = reader.state("trainer")
            checkpoint["state_dict"] = restoring.stored_state_dict(reader, self._ranks)
            checkpoint[READER] = reader
            if "players" in reader.sections:
                checkpoint["optimizer_states"] = []
            return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Lightning loads before `setup`, when a rank does not know yet which elements are its own."""
        self._unloaded = checkpoint["state_dict"], strict
        if self._zero is not None and not self._zero._closed:
            self._finish_loading()

    def _finish_loading(self) -> None:
        if self._unloaded is not None:
            (state_dict, strict), self._unloaded = self._unloaded, None
            restoring.restore_model(self.zero, state_dict, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if READER in checkpoint:
            restoring.restore_players(self.zero, checkpoint[READER])
        else:
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
                optimizer.load_state_dict(state)
