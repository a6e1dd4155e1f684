"""Every private name of Lightning that gan_zero uses: accessors, and the points at which our overrides hook in.

Importing the public classes runs `check` on their namespace. It catches a name that is gone or has other parameters,
but not one whose meaning has changed, so run the tests on each new Lightning.
"""

import dis
import functools
import importlib
import inspect
import operator
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gan_zero.frameworks.lightning.namespace import FABRIC, lightning
from gan_zero.patching import patched
from gan_zero.signatures import describe_change
from gan_zero.zero.state_dict.loaders import WRAPPED_SAMPLER

if TYPE_CHECKING:
    from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
    from pytorch_lightning.loops import _FitLoop, _TrainingEpochLoop
    from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector
else:
    EarlyStopping = ModelCheckpoint = _CheckpointConnector = _FitLoop = _TrainingEpochLoop = object

TESTED = ">=2.6,<2.7"
_ATTRIBUTE = None
# For each class or module: its functions with their parameters, and the other names that it has or assigns. Some have
# no underscore, but their classes do.
NAMES: dict[str, dict[str, str | None]] = {
    "{package}:LightningModule": dict.fromkeys(("_trainer", "_current_fx_name", "_compiler_ctx"), _ATTRIBUTE),
    "{package}:Trainer": {
        **dict.fromkeys(("_signal_connector", "_checkpoint_connector", "_logger_connector"), _ATTRIBUTE),
        "_teardown": "...",
    },
    "{package}.callbacks:EarlyStopping": {"_run_early_stopping_check": "trainer", "_validate_condition_metric": "logs"},
    "{package}.callbacks:ModelCheckpoint": {
        "_ModelCheckpoint__resolve_ckpt_dir": "trainer, ...",
        "_defer_save_until_validation": _ATTRIBUTE,
        "_every_n_train_steps": _ATTRIBUTE,
        "_find_last_checkpoints": "trainer, ...",
        "_last_checkpoint_saved": _ATTRIBUTE,
        "_last_time_checked": _ATTRIBUTE,
        "_link_checkpoint": "trainer, filepath, linkpath",
        "_monitor_candidates": "trainer",
        "_remove_checkpoint": "trainer, filepath",
        "_save_last_checkpoint": "trainer, monitor_candidates",
        "_save_topk_checkpoint": "trainer, monitor_candidates",
        "_should_remove_checkpoint": "trainer, previous, current, ...",
        "_should_skip_saving_checkpoint": "trainer, ...",
        "_train_time_interval": _ATTRIBUTE,
    },
    "{package}.core.optimizer": {
        "_configure_optimizers": "optim_conf, ...",
        "_configure_schedulers_automatic_opt": "schedulers, monitor, ...",
    },
    "{package}.core.saving": {"pl_load": "path_or_url, map_location, ..."},
    "{package}.loops:_FitLoop": {
        **dict.fromkeys(("reset", "run", "advance", "on_run_start", "on_advance_start", "on_advance_end"), ""),
        **dict.fromkeys(("on_run_end", "on_iteration_done", "on_save_checkpoint", "setup_data", "teardown"), ""),
        "is_resuming": _ATTRIBUTE,
        "_can_stop_early": _ATTRIBUTE,
        "_combined_loader": _ATTRIBUTE,
        "_data_fetcher": _ATTRIBUTE,
        "_last_train_dl_reload_epoch": _ATTRIBUTE,
        "_load_combined_loader_states": "",
        "_should_reload_train_dl": _ATTRIBUTE,
    },
    "{package}.loops:_TrainingEpochLoop": {
        **dict.fromkeys(("run", "advance", "on_run_start", "on_advance_end", "_should_check_val_fx"), "data_fetcher"),
        **dict.fromkeys(("reset", "on_save_checkpoint", "teardown"), ""),
        "update_lr_schedulers": "interval, update_plateau_schedulers",
        "_broadcast_sigterm_tensor": "",
        "_num_ready_batches_reached": "...",
        "_on_before_fetch": "",
        "_results": _ATTRIBUTE,
        "_should_accumulate": "...",
    },
    "{package}.loops.fetchers:_DataFetcher": dict.fromkeys(("_start_profiler", "length"), _ATTRIBUTE),
    "{package}.loops.fetchers:_PrefetchDataFetcher": {"prefetch_batches": _ATTRIBUTE},
    "{package}.plugins:Precision": {"_clip_gradients": "model, optimizer, clip_val, gradient_clip_algorithm"},
    "{package}.strategies:DDPStrategy": {"_layer_sync": _ATTRIBUTE},
    "{package}.trainer.call": {
        **dict.fromkeys(("_call_callback_hooks", "_call_lightning_module_hook"), "trainer, hook_name, ..."),
        "_interrupt": "trainer, exception, ...",
    },
    "{package}.trainer.connectors.checkpoint_connector:_CheckpointConnector": {
        "_hpc_resume_path": _ATTRIBUTE,
        "_loaded_checkpoint": _ATTRIBUTE,
        "_parse_ckpt_path": "state_fn, ckpt_path, model_provided, model_connected, ...",
        "_restore_modules_and_callbacks": "checkpoint_path, ...",
        "dump_checkpoint": "...",
        "hpc_save_path": "folderpath, ...",
        "resume_end": "",
    },
    "{package}.trainer.connectors.logger_connector:_LoggerConnector": {"_callback_metrics": _ATTRIBUTE},
    "{package}.trainer.connectors.logger_connector.result:_ResultCollection": {
        "update_metrics": "key, value, batch_size, ...",
    },
    "{package}.trainer.connectors.signal_connector:_SignalConnector": {
        "received_sigterm": _ATTRIBUTE,
        "register_signal_handlers": "",
        "teardown": "",
    },
    "{package}.trainer.setup": {"_val_check_time_interval": _ATTRIBUTE},
    "{package}.utilities:CombinedLoader": {"_mode": _ATTRIBUTE},
    "{fabric}.plugins.io.torch_io": {"pl_load": "path_or_url, map_location, ..."},
    "{fabric}.strategies:DDPStrategy": {"_backward_sync_control": _ATTRIBUTE},
    "{fabric}.utilities.distributed:_DatasetSamplerWrapper": {
        **dict.fromkeys((WRAPPED_SAMPLER, "_sampler_list"), _ATTRIBUTE),
        "reset": "",
    },
}


def check(package: str) -> None:
    """Raise an error that names the Lightning to install, unless this one has every name, with its parameters."""
    project = package.partition(".")[0].replace("_", "-")
    release = f"{project} {importlib.import_module(package).__version__}"
    fix = f'Run `pip install "{project}{TESTED}"`.'
    for template, names in NAMES.items():
        path = template.format(package=package, fabric=FABRIC[package])
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            owner = None
        for name, parameters in names.items():
            need = f"gan_zero needs `{path.replace(':', '.')}.{name}`"
            if owner is None or not (hasattr(owner, name) or (parameters is None and _assigns(owner, name))):
                raise ImportError(f"{need}, which {release} lacks. {fix}")
            if parameters is not None:
                found = getattr(owner, name)
                if change := describe_change(getattr(found, "without_gan_zero", found), parameters):
                    raise ImportError(f"{need}, which in {release} {change}. {fix}")


def _assigns(owner: Any, name: str) -> bool:
    """Whether the class's code assigns this attribute. Making a `Trainer` to look at would probe devices and print."""
    members = (member for each in getattr(owner, "__mro__", [owner]) for member in vars(each).values())
    codes = (inspect.unwrap(member).__code__ for member in members if inspect.isfunction(member))
    steps = (step for code in codes if name in code.co_names for step in dis.get_instructions(code))
    return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)


def _alias(name: str) -> Any:
    return property(operator.attrgetter(name), lambda owner, value: setattr(owner, name, value))


# The module and the strategy.
def is_compiled(module: Any) -> bool:
    """Whether the trainer was given `torch.compile(module)`."""
    return module._compiler_ctx is not None


def trainer_of(module: Any) -> Any:
    """Return the module's trainer, or `None` where the public property would raise."""
    return module._trainer


def inside_hook(module: Any, name: str) -> AbstractContextManager[None]:
    """Make `self.log` use the defaults of this hook, within this context."""
    return patched(module, _current_fx_name=name)


def call_hook(trainer: Any, name: str, *args: Any, **kwargs: Any) -> None:
    """Call a hook of the callbacks, if they have it, and then of the module, as Lightning's loops do."""
    call = lightning(trainer, "trainer.call")
    if hasattr(lightning(trainer).Callback, name):
        call._call_callback_hooks(trainer, name, *args, **kwargs)
    call._call_lightning_module_hook(trainer, name, *args, **kwargs)


def clipping_by(trainer: Any, clip: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Have each step call `clip(optimizer)` where automatic optimization clips, within this context.

    That is after the module's `on_before_optimizer_step`, where Lightning has no hook for manual optimization.
    """
    return patched(trainer.precision_plugin, _clip_gradients=lambda model, optimizer, *_, **__: clip(optimizer))


def parse_optimizers(module: Any, configured: Any) -> tuple[list[Any], list[Any]]:
    """Return the optimizers, and their schedulers with all the options that automatic optimization reads."""
    parsing = lightning(module, "core.optimizer")
    optimizers, schedulers, monitor = parsing._configure_optimizers(configured)
    intervals = [each.get("interval") if isinstance(each, dict) else None for each in schedulers]
    if unknown := set(intervals) - {None, "step", "epoch", "update"}:
        raise ValueError(f'A scheduler\'s `interval` is {unknown.pop()!r}. Use "update", "step" or "epoch".')
    # Lightning refuses our own interval.
    known = [
        each | {"interval": "step"} if kind == "update" else each
        for each, kind in zip(schedulers, intervals, strict=True)
    ]
    configs = parsing._configure_schedulers_automatic_opt(known, monitor)
    for config, interval in zip(configs, intervals, strict=True):
        config.interval = interval or config.interval
    return list(optimizers), configs


def is_built_without_precision(strategy: Any) -> bool:
    """Whether the `Trainer` that is being built was given no `precision`.

    It turns that into "32-true" before it calls the strategy, and keeps no trace. So this reads its stack frame.
    """
    constructor, frame = inspect.unwrap(lightning(strategy).Trainer.__init__).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not constructor:
        frame = frame.f_back
    return frame is not None and frame.f_locals["precision"] is None


def layer_sync(strategy: Any) -> Any:
    return getattr(strategy, "_layer_sync", None)  # A strategy for one device has none.


def control_backward_sync(strategy: Any) -> None:
    """Have `fabric.no_backward_sync` call the method of that name on Fabric's strategy itself."""
    strategy._backward_sync_control = strategy


def wrap_file_readers(package: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` around Lightning's two readers of checkpoint files, in place of any earlier one.

    It gets the reader, whether optimizers are wanted, and the arguments.

    One reader serves `load_from_checkpoint`, which has no hook. The other serves the default `CheckpointIO`, which only
    the user can replace.
    """
    for name, optimizers in ((f"{package}.core.saving", False), (f"{FABRIC[package]}.plugins.io.torch_io", True)):
        module: Any = importlib.import_module(name)
        original = getattr(module.pl_load, "without_gan_zero", module.pl_load)
        module.pl_load = functools.partial(wrapper, original, optimizers)
        vars(module.pl_load)["without_gan_zero"] = original


def wrap_checkpoint_choice(package: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` around Lightning's resolving of `ckpt_path`, in place of any earlier one.

    It gets Lightning's function, the trainer and the path.
    """
    owner = importlib.import_module(f"{package}.trainer.connectors.checkpoint_connector")._CheckpointConnector
    original = getattr(owner._parse_ckpt_path, "without_gan_zero", owner._parse_ckpt_path)

    def parse(connector: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(lambda path: original(connector, state_fn, path, *args, **kwargs), connector.trainer, ckpt_path)

    vars(parse)["without_gan_zero"] = original
    owner._parse_ckpt_path = parse


def with_newest_slurm_path(trainer: Any, path: str | None) -> AbstractContextManager[None]:
    """Have Lightning take `path` for the newest `hpc_ckpt`, within this context."""
    return patched(type(trainer._checkpoint_connector), _hpc_resume_path=path)


def checkpoint_folder(saver: Any, trainer: Any) -> str:
    """Return the folder that a `ModelCheckpoint` will use. Until `setup`, `dirpath` is only what the user passed."""
    return str(saver._ModelCheckpoint__resolve_ckpt_dir(trainer))


# The trainer.
def is_accumulating(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def is_last_batch(trainer: Any) -> bool:
    """Whether the epoch ends with this batch. `trainer.is_last_batch` knows only that the loader has run out."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def validates_by_clock(trainer: Any) -> bool:
    return trainer._val_check_time_interval is not None


def training_results(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop._results


def log_for_step(trainer: Any, name: str, value: Any) -> None:
    """Log a scalar tensor for this training step, unless the user logs that name.

    `self.log` takes ten times as long, and would raise if the user's call had other options.
    """
    results = training_results(trainer)
    if (key := f"gan_zero.{name}") in results:
        results.update_metrics(key, value, 1)
    elif not any(result.meta.name == name for result in results.values()):
        results.log("gan_zero", name, value, on_step=True, on_epoch=False, add_dataloader_idx=False, batch_size=1)


def latest_metrics(trainer: Any) -> dict[str, Any]:
    """Return the logged metrics. `trainer.callback_metrics` would compute them anew, which may take a collective."""
    return trainer._logger_connector._callback_metrics


def next_slurm_path(trainer: Any) -> str:
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def checkpoint_connector(trainer: Any) -> Any:
    return trainer._checkpoint_connector


def signal_connector(trainer: Any) -> Any:
    return trainer._signal_connector


def set_signal_connector(trainer: Any, connector: Any) -> None:
    trainer._signal_connector = connector


def interrupt(trainer: Any, exception: BaseException) -> None:
    """Do what `fit` does about an exception, short of raising it."""
    lightning(trainer, "trainer.call")._interrupt(trainer, exception)
    trainer._teardown()


# Data.
def cycles(combined_loader: Any) -> bool:
    return combined_loader._mode == "max_size_cycle"


def draws_into_list(sampler: Any) -> bool:
    """Whether this is Lightning's wrapper, whose `dataset.reset` draws all the indices of the sampler in it."""
    return hasattr(getattr(sampler, "dataset", None), "_sampler_list")


def before_each_fetch(fetcher: Any, action: Callable[[], None]) -> AbstractContextManager[None]:
    """Have the fetcher call `action` before it reads a batch, within this context."""
    return patched(fetcher, _start_profiler=action)


# Hook points. Each override calls a method with a plain name, which the subclass in `resume` supplies.
class FitLoopHooks(_FitLoop):
    """Public names for the private parts of Lightning's loop over epochs."""

    loading_states: Callable[[], AbstractContextManager[None]]

    can_stop_early = _alias("_can_stop_early")
    combined_loader = _alias("_combined_loader")
    fetcher = _alias("_data_fetcher")
    loaded_in_epoch = _alias("_last_train_dl_reload_epoch")
    reloads_data = _alias("_should_reload_train_dl")

    def _load_combined_loader_states(self) -> None:
        with self.loading_states():
            super()._load_combined_loader_states()


class EpochLoopHooks(_TrainingEpochLoop):
    """Public names for the private parts of Lightning's loop over batches."""

    before_fetch: Callable[[], None]
    should_validate: Callable[[Any], bool]

    def lightning_would_validate(self, fetcher: Any) -> bool:
        return super()._should_check_val_fx(fetcher)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self.should_validate(data_fetcher)

    def _on_before_fetch(self) -> None:
        self.before_fetch()
        super()._on_before_fetch()

    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing. Lightning's version heeds only rank 0, and waits for the device on each batch."""


class SaverHooks(ModelCheckpoint):
    """Public names for the private parts of `ModelCheckpoint`. They are long, so as not to hide a subclass's own."""

    agree_on_candidates: Callable[[Any, dict[str, Tensor]], dict[str, Tensor]]
    choosing_the_best: Callable[[Any, dict[str, Tensor]], AbstractContextManager[None]]
    replacing_the_last: Callable[[Any], AbstractContextManager[None]]
    remove_now_or_later: Callable[[Any, str], None]
    link_to_last: Callable[[Any, str, str], None]

    steps_between_saves = _alias("_every_n_train_steps")
    time_between_saves = _alias("_train_time_interval")
    time_last_checked = _alias("_last_time_checked")
    path_last_saved = _alias("_last_checkpoint_saved")
    saves_after_validation = _alias("_defer_save_until_validation")
    find_last_paths = _alias("_find_last_checkpoints")
    allows_removing = _alias("_should_remove_checkpoint")
    skips_saving_now = _alias("_should_skip_saving_checkpoint")
    collect_candidates = _alias("_monitor_candidates")
    save_if_among_best = _alias("_save_topk_checkpoint")
    save_or_link_last = _alias("_save_last_checkpoint")

    def remove_at_once(self, trainer: Any, filepath: str) -> None:
        super()._remove_checkpoint(trainer, filepath)

    def _monitor_candidates(self, trainer: Any) -> dict[str, Tensor]:
        return self.agree_on_candidates(trainer, super()._monitor_candidates(trainer))

    def _save_topk_checkpoint(self, trainer: Any, monitor_candidates: dict[str, Tensor]) -> None:
        with self.choosing_the_best(trainer, monitor_candidates):
            super()._save_topk_checkpoint(trainer, monitor_candidates)

    def _save_last_checkpoint(self, trainer: Any, monitor_candidates: dict[str, Tensor]) -> None:
        with self.replacing_the_last(trainer):
            super()._save_last_checkpoint(trainer, monitor_candidates)

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        self.remove_now_or_later(trainer, filepath)

    def _link_checkpoint(self, trainer: Any, filepath: str, linkpath: str) -> None:  # type: ignore[override]
        self.link_to_last(trainer, filepath, linkpath)


class CheckpointHooks(_CheckpointConnector):
    """Tells the strategy where a save or a load begins and ends, which Lightning does only after some hooks."""

    trainer: Any

    def dump_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with self.trainer.strategy.dumping():
            return super().dump_checkpoint(*args, **kwargs)

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        with self.trainer.strategy.restoring(checkpoint_path, lambda: self._loaded_checkpoint):
            super()._restore_modules_and_callbacks(checkpoint_path, *args, **kwargs)

    def resume_end(self) -> None:
        super().resume_end()
        self.trainer.strategy.end_resume()


class StopperHooks(EarlyStopping):
    """Has `EarlyStopping` check the value that the ranks have agreed on."""

    agree_on_metric: Callable[[Any], dict[str, Tensor]]
    agreed_metric: dict[str, Tensor]

    def _run_early_stopping_check(self, trainer: Any) -> None:
        self.agreed_metric = self.agree_on_metric(trainer)
        try:
            super()._run_early_stopping_check(trainer)
        finally:
            del self.agreed_metric

    def _validate_condition_metric(self, logs: dict[str, Tensor]) -> bool:
        logs.update(self.agreed_metric)  # Lightning reads the value from here next.
        return super()._validate_condition_metric(logs)
