"""`ModelCheckpoint` and `EarlyStopping`, for the length of a `fit`: every rank decides alike, and no save is lost."""

import contextlib
import functools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gan_zero.checkpoint import CheckpointError
from gan_zero.checkpoint.paths import refuse_flattened_url
from gan_zero.checkpoint.storage import raise_if_lost
from gan_zero.checkpoint.url import is_url
from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.extending import extended
from gan_zero.frameworks.lightning.namespace import lightning
from gan_zero.frameworks.lightning.resume import on_stores
from gan_zero.frameworks.lightning.resume.top_k import Run, RunNote, TopK, kept_by
from gan_zero.patching import patched


@contextlib.contextmanager
def extended_callbacks(trainer: Any) -> Iterator[None]:
    """Extend the trainer's `ModelCheckpoint`s and `EarlyStopping`s for one `fit`. Collective."""
    callbacks = lightning(trainer, "callbacks")
    with contextlib.ExitStack() as stack:
        for callback in trainer.callbacks:
            if isinstance(callback, callbacks.ModelCheckpoint):
                stack.enter_context(extended(callback, Saver))
                callback.adopt_resumed_link(trainer)
                callback.spare_resumed_file(trainer)
            elif isinstance(callback, callbacks.EarlyStopping):
                stack.enter_context(extended(callback, Stopper))
        if savers := _savers(trainer):
            for saver, attributes in zip(savers, _search_disk(trainer, savers), strict=True):
                stack.enter_context(patched(saver, _unwanted=[], **attributes))
                saver.rank_earlier_checkpoints(trainer)
        yield


def origin(trainer: Any, path: str) -> dict[str, Any]:
    """Return what the checkpoint to be saved at `path` must say, for a resumed run to know it as its own."""
    entries: dict[str, Any] = {}
    for saver in _savers(trainer):
        entries |= saver.describe_origin(trainer, path)
    return entries


def _savers(trainer: Any) -> list["Saver"]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Saver)]


def _search_disk(trainer: Any, savers: list["Saver"]) -> list[dict[str, Any]]:
    """Return each saver's attributes for this run, from the checkpoints that rank 0 finds. Collective."""
    strategy, found = trainer.strategy, []
    request, strategy.requested_checkpoint = strategy.requested_checkpoint, ""
    with strategy.group.together("finding the run's checkpoints", error_type=CheckpointError):
        if trainer.is_global_zero:
            lasts = {os.path.abspath(path) for saver in savers for path in _last_paths(saver, trainer)}
            folders = (saver.dirpath for saver in savers if saver.save_last and request == "last")
            note = RunNote(next(folders, None), is_due=not trainer.ckpt_path)
            if resumed := trainer.ckpt_path:
                is_last = request in (None, "last", "hpc") or os.path.abspath(resumed) in lasts
                run = Run.resuming(resumed, is_last=is_last)
            else:
                run = note.read()
            targets = {os.path.realpath(path) for path in [*lasts, resumed or ""] if os.path.islink(path)}
            for saver in savers:
                top_k = TopK.search(run, saver)
                linked = {path for path in [*kept_by(saver), *top_k.found] if os.path.realpath(path) in targets}
                found.append({"_top_k": top_k, "_linked": linked, "_note": note})
    return strategy.group.from_rank_0("sharing the run's checkpoints", found)


def _last_paths(saver: "Saver", trainer: Any) -> set[str]:
    """Return the saver's `last` checkpoints. A bad folder is refused now, and not hours later at the first save."""
    if not is_url(folder := str(saver.dirpath)):
        refuse_flattened_url(folder)
        return saver.find_last_paths(trainer)
    raise_if_lost(folder)
    return on_stores.last_paths(saver, folder)


class Saver(private.SaverHooks):
    """A `ModelCheckpoint` that decides alike on all ranks, and keeps `save_top_k` true across resumes.

    Lightning calls a module's hook after the callbacks'. Saving waits for it, or a resumed run would miss it.
    """

    _top_k: TopK
    _note: RunNote
    _unwanted: list[str]
    _linked: set[str]  # Those that a link leads to, which must stay until it has moved.

    def adopt_resumed_link(self, trainer: Any) -> None:
        """Take the link that leads to the resumed checkpoint for this run's `last` one. Collective."""
        if self.save_last == "link" and trainer.ckpt_path and not self.last_model_path:
            # A run's first checkpoint is older than the link to it, which would be taken for another run's.
            resumed = os.path.realpath(trainer.ckpt_path)
            links = (path for path in sorted(self.find_last_paths(trainer)) if os.path.realpath(path) == resumed)
            link, group = next(links, ""), trainer.strategy.group
            self.last_model_path = group.from_rank_0("finding the last checkpoint", link, within_timeout=True)

    def spare_resumed_file(self, trainer: Any) -> None:
        """Go on in `last-v1.ckpt` if `last.ckpt` is an ordinary file on a store, which can't replace it."""
        if is_url(self.last_model_path) and _ask_rank_0(trainer, on_stores.is_file, self.last_model_path):
            self.last_model_path = ""

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        hook = functools.partial(super().on_train_batch_end, trainer, pl_module, *args, **kwargs)
        _defer(trainer, "on_train_batch_end", functools.partial(self._after_batch, trainer, hook))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        hook = functools.partial(super().on_validation_end, trainer, pl_module)
        if trainer.sanity_checking:
            hook()
        else:
            _defer(trainer, "on_validation_end", hook)

    def save_as_last(self, trainer: Any) -> str:
        """Save everything where `ckpt_path="last"` looks, whatever this callback usually saves."""
        with patched(self, save_last=True, save_weights_only=False):
            self.save_or_link_last(trainer, self.collect_candidates(trainer))
        self.path_last_saved = self.last_model_path
        return self.last_model_path

    def _after_batch(self, trainer: Any, hook: Callable[[], None]) -> None:
        manual, every = not trainer.lightning_module.automatic_optimization, self.steps_between_saves
        if manual and every and trainer.global_step % every == 0:
            with warnings.catch_warnings():
                # It advises keeping a whole copy of the weights from before the step, which would not resume.
                warnings.filterwarnings("ignore", "Using ModelCheckpoint with manual optimization")
                hook()
        else:
            hook()
        if manual and self.time_between_saves is not None:
            self._save_if_time_is_up(trainer, self.time_between_saves.total_seconds())

    def _save_if_time_is_up(self, trainer: Any, seconds: float) -> None:
        """Save by `train_time_interval`, which Lightning overlooks under manual optimization. Collective."""
        due = self.time_last_checked is not None and time.monotonic() - self.time_last_checked >= seconds
        if not trainer.strategy.group.agree("timing a checkpoint", due) or self.skips_saving_now(trainer):
            return
        candidates = self.collect_candidates(trainer)
        if self.monitor is None or self.monitor in candidates:
            self.save_if_among_best(trainer, candidates)
        else:
            self.saves_after_validation = True
        self.save_or_link_last(trainer, candidates)
        self.time_last_checked = time.monotonic()

    def agree_on_candidates(self, trainer: Any, candidates: dict[str, Tensor]) -> dict[str, Tensor]:
        return candidates | _agreed(trainer, "ModelCheckpoint's choice of a checkpoint", candidates)

    def rank_earlier_checkpoints(self, trainer: Any) -> None:
        """Rank the run's checkpoints that the resumed state lacks, and remove the worst. Collective."""
        beaten = self._top_k.rank(self, step := self._top_k.run.first_step)
        self._top_k.forget(beaten, before=step)
        self._unwanted += (path for path in beaten if self._may_remove(trainer, path))
        with _sharing_failures(trainer):
            self._remove_unwanted(trainer)

    @contextlib.contextmanager
    def choosing_the_best(self, trainer: Any, candidates: dict[str, Tensor]) -> Iterator[None]:
        """Include the checkpoints that were found on disk in Lightning's choice of the best. Collective."""
        if self._top_k.found and (self.monitor is None or self.monitor in candidates):
            score = math.nan if self.monitor is None else float(candidates[self.monitor])
            beaten = self._top_k.rank(self, trainer.global_step, score)
            self._top_k.forget(beaten, before=trainer.global_step + 1)
            self._unwanted += (path for path in beaten if self._may_remove(trainer, path))
        with _sharing_failures(trainer):
            yield
            self._top_k.forget(kept_by(self))
            self._remove_unwanted(trainer)

    def describe_origin(self, trainer: Any, path: str) -> dict[str, Any]:
        """Return this callback's part of `origin`."""
        origin = self._top_k.origin(self, path, trainer.global_step)
        if "callback" in origin and trainer.is_global_zero:
            self._note.write(self._top_k.run)
        return origin

    def file_exists(self, filepath: Any, trainer: Any) -> bool:
        """Whether a name is taken, also by a save in progress. A step that is done again gets its old name back."""
        if is_url(filepath):
            exists = _ask_rank_0(trainer, on_stores.is_taken, filepath)
        else:
            exists = super().file_exists(filepath, trainer)
        return filepath in self.best_k_models or (exists and filepath not in self._unwanted)

    def remove_now_or_later(self, trainer: Any, filepath: str) -> None:
        if not is_url(filepath) or self._may_remove(trainer, filepath):
            self._unwanted.append(filepath)
        self._remove_unwanted(trainer)

    @contextlib.contextmanager
    def replacing_the_last(self, trainer: Any) -> Iterator[None]:
        """After the block has moved the `last` checkpoint, remove those that only its link kept. Collective."""
        if not self.save_last:
            yield
            return
        with _sharing_failures(trainer):
            yield
            self._linked = {self.path_last_saved} if self.save_last == "link" else set()
            self._remove_unwanted(trainer)
            if trainer.is_global_zero:
                self._note.remove(trainer.strategy.sharded.writer)

    def _may_remove(self, trainer: Any, path: str) -> bool:
        """Whether it is neither the resumed checkpoint nor in another folder. Lightning checks that only on disks."""
        if is_url(path):
            is_resumed = path == str(trainer.ckpt_path).rstrip("/")
            if is_resumed or not path.startswith(os.path.join(str(self.dirpath), "")):
                return False
        return self.allows_removing(trainer, path, "")

    def _remove_unwanted(self, trainer: Any) -> None:
        unwanted = [path for path in dict.fromkeys(self._unwanted) if path not in kept_by(self)]
        self._unwanted = [path for path in unwanted if path in self._linked]
        for path in unwanted:
            if path not in self._linked:
                self.remove_at_once(trainer, path)

    def link_to_last(self, trainer: Any, filepath: str, linkpath: str) -> None:
        with trainer.strategy.group.together("linking the last checkpoint"):
            if trainer.is_global_zero:
                trainer.strategy.sharded.writer.link(filepath, linkpath)


class Stopper(private.StopperHooks):
    """An `EarlyStopping` that decides alike on all ranks."""

    def agree_on_metric(self, trainer: Any) -> dict[str, Tensor]:
        values = trainer.callback_metrics
        own = {self.monitor: values[self.monitor]} if self.monitor in values else {}
        return _agreed(trainer, "EarlyStopping's check", own)


def _sharing_failures(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context in which one rank's failure to update the files raises on all. Collective.

    A removal can't be collective itself: ranks that resumed from their own copies disagree on what to spare.
    """
    return trainer.strategy.group.together("updating ModelCheckpoint's files", error_type=CheckpointError)


def _ask_rank_0(trainer: Any, question: Callable[[str], bool], path: str) -> bool:
    """Return rank 0's answer to a question about a path. Collective."""
    group = trainer.strategy.group
    with group.together("looking for a checkpoint", error_type=CheckpointError):
        answer = trainer.is_global_zero and question(path)
    return group.from_rank_0("sharing what was found", answer, within_timeout=True)


def _agreed(trainer: Any, what: str, values: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return each scalar as the lowest rank that logged it has it, or non-finite if it is so on any. Collective."""
    if trainer.world_size == 1:
        return {}
    scalars = {
        name: [value.item(), str(value.dtype).removeprefix("torch.")]
        for name, value in values.items()
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
    }
    chosen: dict[str, list[Any]] = {}
    for found in trainer.strategy.group.meet(what, scalars):
        for name, entry in found.items():
            if name not in chosen or not math.isfinite(entry[0]):
                chosen[name] = entry
    return {name: torch.tensor(value, dtype=getattr(torch, dtype)) for name, (value, dtype) in chosen.items()}


def _defer(trainer: Any, name: str, hook: Callable[[], None]) -> None:
    """Run a callback's hook after the module's, in the stage and with the logging defaults that it has now."""
    stage = trainer.state.stage

    def run() -> None:
        with patched(trainer.state, stage=stage), private.inside_hook(trainer.lightning_module, name):
            hook()

    trainer.fit_loop.epoch_loop.defer(run)
