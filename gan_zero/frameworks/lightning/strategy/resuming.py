"""The part of the strategy that loads a checkpoint, and lets the hooks see and edit it."""

import contextlib
import dataclasses
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from gan_zero import checkpoint as storage
from gan_zero.checkpoint.keys import ema_callback_key, group_keys
from gan_zero.checkpoint.url import is_unfit, is_url
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.lightning.resume import on_stores
from gan_zero.frameworks.lightning.strategy.base import StrategyBase
from gan_zero.training.average import SavedAverage
from gan_zero.zero.gradients.partial_sums import put_back, take_gradients
from gan_zero.zero.state_dict import optimizer_loading, same_checkpoint
from gan_zero.zero.state_dict.contents import fingerprint
from gan_zero.zero.state_dict.load import OpenCheckpoint
from gan_zero.zero.state_dict.loading import Loading
from gan_zero.zero.state_dict.modules import explaining_mismatch
from gan_zero.zero.state_dict.sums import load_sums


@dataclasses.dataclass
class _BeforeHooks:
    """What Lightning's dict held before `on_load_checkpoint` could edit it."""

    keys: frozenset[str] = frozenset()
    callbacks: frozenset[str] = frozenset()
    fit_loop: str = ""  # A fingerprint.


class Resuming(StrategyBase):
    """Maps the steps of Lightning's load onto an `OpenCheckpoint`."""

    _position: dict[str, Any] | None = None  # Where this rank's loops resume. See `FitLoop.position`.
    _own_paths: frozenset[str] = frozenset()  # Those that this run has saved to or resumed from.
    _opened: OpenCheckpoint | None = None
    _before_hooks = _BeforeHooks()
    _gradients: dict[Tensor, Tensor] | None = None  # The checkpoint's pending ones, until training starts.
    _loading: Loading | None = None  # From the first hook of a run's load until the model is sharded.

    def setup_environment(self) -> None:
        self._position = self._gradients = None
        self._changes.callback(self._forget_load)
        super().setup_environment()

    @contextlib.contextmanager
    def restoring(self, path: Any, checkpoint: Any) -> Iterator[None]:
        """Surround the load with which a run begins. `checkpoint()` gives the dict as the hooks have left it.

        Lightning loads before `setup`, when a rank does not know yet which elements are its own.
        """
        same_checkpoint.require_all_or_none(self.group, path)
        if not path:
            yield
            return
        self._loading = Loading(self._module, self.group)
        with self._loading.watching("loading a checkpoint"):
            yield
            if self._opened and self._opened.is_sharded and self._module.trainer.state.fn == "fit":
                self._apply_edits(checkpoint(), self._opened.reader)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        weights_only = weights_only is not False
        self._own_paths |= {os.path.abspath(checkpoint_path)}
        self._opened = opened = OpenCheckpoint(self.group)
        with opened.opening(checkpoint_path, "opening a checkpoint", self.sharded if self.is_sharded else None):
            if self._is_for_lightning(checkpoint_path):
                return opened.open_dict(super().load_checkpoint(checkpoint_path, weights_only))
            if os.path.isfile(checkpoint_path):
                return opened.open_file(checkpoint_path, weights_only=weights_only)
            self._refuse_checkpoint_plugin()
            opened.open_directory(checkpoint_path, weights_only=weights_only)
            return self._lightning_dict(opened)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with contextlib.ExitStack() as stack:
            if self._loading is None:  # In the middle of a run, as `Tuner` does.
                state = self.sharded if self.is_sharded else None
                stack.enter_context(self._checkpoint.loading_model(self._module, state, strict=strict))
            else:
                self._loading.strict = strict
            with explaining_mismatch():
                super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.shard_changes()
        (opened := self._checkpoint).load_players(self.sharded, checkpoint["optimizer_states"])
        if opened.is_sharded:
            load_sums(self.sharded, opened.reader)
            self._gradients = take_gradients(self.sharded.slots)  # Lightning clears `p.grad` before it starts.
            schedulers = [config.scheduler for config in self.lr_scheduler_configs]
            optimizer_loading.order_schedulers(self.sharded, opened.reader, checkpoint, schedulers)

    def on_train_start(self) -> None:
        super().on_train_start()
        gradients, self._gradients = self._gradients, None
        put_back(gradients or {}, self.sharded.gradients)

    def end_resume(self) -> None:
        """Close the checkpoint, once Lightning has dropped its dict. Collective."""
        if self._opened is not None:
            self._opened.close()
        self._forget_load()

    def read_average(self, label: str, checkpoint: Mapping[str, Any]) -> SavedAverage | None:
        """Read an `EMA`'s tensors, if the open checkpoint has them and no hook has deleted that callback's state."""
        opened = self._checkpoint
        if (
            not opened.is_sharded
            or ema_callback_key(label) in self._before_hooks.callbacks - checkpoint["callbacks"].keys()
        ):
            return None
        keys = group_keys(opened.reader.tensors, "ema").get(label)
        return None if keys is None else SavedAverage(opened.reader, keys, self.group, self.root_device)

    @property
    def _checkpoint(self) -> OpenCheckpoint:
        """The open checkpoint, or an empty one if the user has passed a dict of their own."""
        return self._opened or OpenCheckpoint(self.group)

    def _with_loaded_weights(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for the user's code between the load and the sharding, which may read the weights."""
        return self._loading.watching("configuring the optimizers") if self._loading else contextlib.nullcontext()

    def _finish_loading(self) -> None:
        """Copy in the weights that the run began by loading, now that the model is sharded. Collective."""
        loading, self._loading = self._loading, None
        if loading is not None:
            self._checkpoint.finish_model(loading, self.sharded)

    def _forget_load(self) -> None:
        self._opened = self._loading = None

    def _is_for_lightning(self, path: Any) -> bool:
        """Whether it is an ordinary checkpoint that only the `CheckpointIO` can read."""
        if self._has_checkpoint_plugin:
            return not storage.is_checkpoint(path)
        return is_url(path) and (is_unfit(os.fspath(path)) or on_stores.is_file(path))

    @property
    def _has_checkpoint_plugin(self) -> bool:
        return type(self.checkpoint_io) is not lightning(self, "plugins").TorchCheckpointIO

    def _refuse_checkpoint_plugin(self) -> None:
        if self._has_checkpoint_plugin:
            raise ValueError(
                f"GANZeroStrategy can't use the CheckpointIO plugin {type(self.checkpoint_io).__name__}: each rank "
                "writes its own shard, so there is no single dict to hand to it. Remove the plugin. To save in the "
                "background, pass `async_save=True` to the strategy. To upload checkpoints, save to a URL."
            )

    def _lightning_dict(self, opened: OpenCheckpoint) -> dict[str, Any]:
        """Return a sharded checkpoint as the dict that Lightning expects, with its tensors still on disk."""
        reader, fitting = opened.reader, self._module.trainer.state.fn == "fit"
        if fitting and "trainer" not in reader.sections:
            raise storage.CheckpointError(
                f"{reader.path} was saved without Lightning, so `fit` can't tell where it stopped. Resume it with "
                "`GANZero.load`, or convert it with `gan-zero export`, which keeps the optimizers and starts at step 0."
            )
        checkpoint = storage.lightning_state(reader, hyper_parameters=False)
        with _skipping_pickled_objects():  # The module has its hyperparameters already.
            checkpoint |= storage.lightning_state(reader)
        with contextlib.nullcontext() if fitting else _skipping_pickled_objects():
            checkpoint |= opened.optimizer_states()
        checkpoint.setdefault("callbacks", {})  # Or Lightning would not show the checkpoint to the EMA.
        if storage.has_state_dict(reader):
            checkpoint["state_dict"] = opened.state_dict()
            if self._loading is not None:
                self._loading.expect(checkpoint["state_dict"])
        if fitting:
            existed = self.global_rank < reader.world_size
            own = reader.rank_state(self.global_rank if existed else 0)
            if reader.world_size == self.world_size:
                checkpoint |= {key: state for key, state in own.get("datamodule", {}).items() if key in checkpoint}
            self._position = own.get("position")
            if self._position is not None and not existed:
                self._position["generators"] = None  # Two ranks with one state would draw the same noise.
        callbacks, fit_loop = checkpoint["callbacks"] or (), fit_loop_state(checkpoint)
        self._before_hooks = _BeforeHooks(frozenset(checkpoint), frozenset(callbacks), fingerprint(fit_loop))
        return checkpoint

    def _apply_edits(self, checkpoint: Mapping[str, Any], reader: storage.Reader) -> None:
        """After the hooks: refuse a dict that has weights only, and drop the position if they edited the counters."""
        if {"optimizer_states", "lr_schedulers"} - self._before_hooks.keys - checkpoint.keys():
            raise optimizer_loading.weights_only_error(reader)
        if fingerprint(fit_loop_state(checkpoint)) != self._before_hooks.fit_loop:
            self._position = None  # Lightning's own rules say where the edited counters lead.


def fit_loop_state(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the training loop's counters in one of Lightning's checkpoints."""
    return (checkpoint.get("loops") or {}).get("fit_loop", {})


@contextlib.contextmanager
def _skipping_pickled_objects() -> Iterator[None]:
    """Suppress the error for a section that `weights_only` forbids reading."""
    try:
        yield
    except storage.CheckpointError as error:
        if not isinstance(error.__cause__, pickle.UnpicklingError):
            raise
