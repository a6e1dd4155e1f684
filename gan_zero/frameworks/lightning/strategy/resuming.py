"""The part of the strategy that loads a checkpoint, and lets the hooks see and edit it."""

import contextlib
import dataclasses
import functools
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from gan_zero import checkpoint as storage
from gan_zero.checkpoint.url import is_unfit, is_url
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.lightning.resume import on_stores
from gan_zero.frameworks.lightning.strategy.base import StrategyBase
from gan_zero.zero.state_dict import optimizer_loading, restore, same_checkpoint
from gan_zero.zero.state_dict.contents import fingerprint
from gan_zero.zero.state_dict.loading import Loading
from gan_zero.zero.state_dict.modules import explaining_mismatch
from gan_zero.zero.state_dict.stored import StoredTensors


@dataclasses.dataclass
class _Opened:
    """The checkpoint that is being loaded, as it was before the hooks."""

    handout: StoredTensors
    reader: storage.Reader | None = None  # `None` for an ordinary file.
    keys: frozenset[str] = frozenset()
    callbacks: frozenset[str] = frozenset()
    fit_loop: str = ""  # A fingerprint.
    loaded: Loading | None = None  # Once the model has its values.


class Resuming(StrategyBase):
    _position: dict[str, Any] | None = None
    _own_paths: frozenset[str] = frozenset()  # Those that this run has saved to or resumed from.
    _opened: _Opened | None = None
    _loading: Loading | None = None  # From the first hook of a run's load until the model is sharded.

    def setup_environment(self) -> None:
        self._position = None
        self._changes.callback(self._forget_load)
        super().setup_environment()

    @contextlib.contextmanager
    def restoring(self, path: Any, checkpoint: Any) -> Iterator[None]:
        """Around the load with which a run begins. `checkpoint()` gives the dict as the hooks have left it.

        Lightning loads before `setup`, when a rank does not know yet which elements are its own.
        """
        same_checkpoint.require_all_or_none(self.group, path)
        if not path:
            yield
            return
        self._loading = Loading(self._module, self.group)
        with self._loading.watching("loading a checkpoint"):
            yield
            if self._opened and self._opened.reader and self._module.trainer.state.fn == "fit":
                self._heed_hooks(checkpoint(), self._opened, self._opened.reader)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        weights_only = weights_only is not False
        if self._zero is not None:
            self.sharded.writer.wait()
        self._own_paths |= {os.path.abspath(checkpoint_path)}
        self._opened = opened = _Opened(StoredTensors())
        with self.group.together("opening a checkpoint", error_type=storage.CheckpointError):
            if self._is_for_lightning(checkpoint_path):
                checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
                contents = same_checkpoint.fingerprint_of_dict(checkpoint)
            elif os.path.isfile(checkpoint_path):
                checkpoint, contents = same_checkpoint.load_file(checkpoint_path, weights_only=weights_only)
                opened.handout.take_over_mapped(checkpoint)
            else:
                self._refuse_checkpoint_plugin()
                opened.reader = storage.Reader(checkpoint_path, weights_only=weights_only)
                checkpoint, contents = self._open(opened, opened.reader), opened.reader.fingerprint
        same_checkpoint.require_same(self.group, checkpoint_path, contents)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with contextlib.ExitStack() as stack:
            if (loading := self._loading) is None:  # In the middle of a run, as `Tuner` does.
                state = self.sharded if self._zero is not None else None
                loading = stack.enter_context(restore.loading_model(self._module, self.group, state))
                if self._opened is not None:
                    self._opened.loaded = loading
            loading.strict = strict
            with explaining_mismatch():
                super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.follow_optimizers()
        if (opened := self._opened) is not None and opened.reader is not None:
            restore.restore_snapshot(self.sharded, opened.reader, opened.handout, checkpoint["optimizer_states"])
            schedulers = [config.scheduler for config in self.lr_scheduler_configs]
            optimizer_loading.order_schedulers(self.sharded, opened.reader, checkpoint, schedulers)
        else:
            with self.group.together("loading the optimizers", error_type=storage.CheckpointError):
                optimizer_loading.load_by_position(self.sharded, checkpoint["optimizer_states"])
            # The file has one loss scale, and every player starts from it.
            self.sharded.use_loss_scale(self.sharded.shared_scale)

    def end_resume(self) -> None:
        """Lightning has let go of the checkpoint."""
        if self._opened is not None:
            with self.group.together("reading the rest of the checkpoint", error_type=storage.CheckpointError):
                if self._opened.loaded is not None:
                    self._opened.loaded.fill_new_masters()
                self._opened.handout.read_kept()
        self._forget_load()

    def reader_for(self, state_key: str, checkpoint: Mapping[str, Any]) -> storage.Reader | None:
        """For a callback that has tensors in the checkpoint, unless a hook has deleted that callback's state."""
        if self._opened is None or state_key in self._opened.callbacks - checkpoint["callbacks"].keys():
            return None
        return self._opened.reader

    def _with_loaded_weights(self) -> contextlib.AbstractContextManager[None]:
        """Around the user's code between the load and the sharding."""
        return self._loading.watching("configuring the optimizers") if self._loading else contextlib.nullcontext()

    def _finish_loading(self) -> None:
        loading, self._loading = self._loading, None
        if loading is not None:
            loading.finish(self.sharded)
            if (opened := self._opened) is not None:
                opened.loaded = loading
                if opened.reader and self._module.trainer.state.fn != "fit":
                    restore.restore_snapshot(self.sharded, opened.reader, opened.handout, weights_only=True)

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

    def _open(self, opened: _Opened, reader: storage.Reader) -> dict[str, Any]:
        fitting = self._module.trainer.state.fn == "fit"
        if fitting and "trainer" not in reader.sections:
            raise storage.CheckpointError(
                f"{reader.path} was saved without Lightning, so `fit` can't tell where it stopped. Resume it with "
                "`GANZero.load`, or convert it with `gan-zero export`, which keeps the optimizers and starts at step 0."
            )
        checkpoint = storage.lightning_state(reader, hyper_parameters=False)
        with _skipping_pickled_objects():  # The module has its hyperparameters already.
            checkpoint |= storage.lightning_state(reader)
        with contextlib.nullcontext() if fitting else _skipping_pickled_objects():
            checkpoint |= storage.optimizer_states(reader, functools.partial(opened.handout.tensor, reader))
        checkpoint.setdefault("callbacks", {})  # Or Lightning would not show the checkpoint to the EMA.
        if storage.has_state_dict(reader):
            checkpoint["state_dict"] = opened.handout.state_dict(reader, self.group)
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
        opened.keys, opened.callbacks = frozenset(checkpoint), frozenset(checkpoint["callbacks"] or ())
        opened.fit_loop = fingerprint(fit_loop_state(checkpoint))
        return checkpoint

    def _heed_hooks(self, checkpoint: Mapping[str, Any], opened: _Opened, reader: storage.Reader) -> None:
        if {"optimizer_states", "lr_schedulers"} - opened.keys - checkpoint.keys():
            raise optimizer_loading.weights_only_error(reader)
        if fingerprint(fit_loop_state(checkpoint)) != opened.fit_loop:
            self._position = None  # Lightning's own rules say where the edited counters lead.


def fit_loop_state(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    return (checkpoint.get("loops") or {}).get("fit_loop", {})


@contextlib.contextmanager
def _skipping_pickled_objects() -> Iterator[None]:
    try:
        yield
    except storage.CheckpointError as error:
        if not isinstance(error.__cause__, pickle.UnpicklingError):
            raise
