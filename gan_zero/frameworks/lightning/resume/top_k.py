"""Keeps `save_top_k` true across kills.

A resumed `ModelCheckpoint` knows its checkpoints as they were when the resumed one was written. Since then, the run
may have saved others, and removed some or failed to. So each checkpoint says which run and callback saved it, and a
resumed run looks for its own in its folder. Without that proof, it touches nothing.
"""

import contextlib
import dataclasses
import glob
import math
import os
import secrets
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gan_zero.checkpoint import CheckpointError, Writer
from gan_zero.checkpoint.errors import as_checkpoint_error
from gan_zero.checkpoint.manifest import MANIFEST, read_head, read_start
from gan_zero.checkpoint.paths import Location, locate
from gan_zero.checkpoint.url import is_url
from gan_zero.frameworks.lightning.resume import on_stores

_MOST_FORKS = 100
_NOTE = ".gan-zero-run"


@dataclasses.dataclass(frozen=True)
class Run:
    """The identity of a run, which its checkpoints record.

    A run goes on when it resumes from its last checkpoint. Resuming from a chosen one starts a branch of it.
    """

    name: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    forks: dict[str, int] = dataclasses.field(default_factory=dict)  # The runs that it comes from, and at which step.
    first_step: int = 0
    has_past: bool = False

    @classmethod
    def resuming(cls, path: str, *, is_last: bool) -> "Run":
        """Return the run that goes on, or branches off, from this checkpoint."""
        origin = _origin_of(path)
        with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):
            name, step = str(origin["run"]), int(origin["step"])
            forks = {run: int(at) for run, at in dict(origin["forks"]).items()}
            if is_last:
                return cls(name, forks, step, has_past=True)
            return cls(forks=dict([*forks.items(), (name, step)][-_MOST_FORKS:]), first_step=step, has_past=True)
        return cls()

    def has_saved(self, name: str, step: int) -> bool:
        """Whether that checkpoint belongs to this run. The one that it branched off does not, so it is kept."""
        return name == self.name or step < self.forks.get(name, 0)


@dataclasses.dataclass
class RunNote:
    """A file that names the run from its first checkpoint until it has a last one, which is what names it later."""

    folder: Any  # None unless the next start will look there with `ckpt_path="last"`.
    is_due: bool

    def read(self) -> Run:
        # On a store, a failed request must not pass for a new run.
        with (
            as_checkpoint_error("read", self.folder),
            contextlib.suppress(FileNotFoundError if is_url(self.folder) else OSError),
        ):
            if self.folder is not None and self._path.is_file():
                name = read_start(self._path, 16).decode(errors="replace")
                return Run(name, has_past=True) if name else Run()
        return Run()

    def write(self, run: Run) -> None:
        if self.folder is not None and self.is_due:
            self.is_due = False
            with contextlib.suppress(OSError):  # The save will say what is wrong with the folder.
                if isinstance(path := self._path, Path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(run.name.encode())

    def remove(self, writer: Writer) -> None:
        with contextlib.suppress(OSError):  # On rank 0 alone, and a note that stays does no harm.
            if self.folder is not None and self._path.exists():
                writer.remove(str(self._path))
        self.folder = None

    @property
    def _path(self) -> Location:
        return locate(os.path.join(self.folder, _NOTE))


class Found(NamedTuple):
    """A checkpoint that was found on disk."""

    step: int
    score: float


@dataclasses.dataclass
class TopK:
    """The checkpoints of one callback that its own state doesn't list. It is the same on all ranks."""

    run: Run
    found: dict[str, Found] = dataclasses.field(default_factory=dict)  # Its checkpoints that it has yet to rank.
    missing: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def search(cls, run: Run, saver: Any) -> "TopK":
        """Find the checkpoints that this run and callback saved, and note which listed ones are gone."""
        if not run.has_past or saver.save_top_k <= 0:
            return cls(run)
        found = {}
        for path in set(_paths_like_those_of(saver)) - kept_by(saver):
            origin = _origin_of(path)
            with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):
                # The path tells it from a copy that the user wants to keep.
                own = (origin["callback"], origin["path"]) == (saver.state_key, path)
                if own and run.has_saved(origin["run"], origin["step"]):
                    found[path] = Found(int(origin["step"]), float(origin["score"]))
        missing = [path for path in saver.best_k_models if not on_stores.is_taken(path)]
        return cls(run, dict(sorted(found.items(), key=lambda item: (item[1].step, item[0]))), missing)

    def origin(self, saver: Any, path: str, step: int) -> dict[str, Any]:
        """Return what a new checkpoint must record for `search` to find it."""
        origin = {"run": self.run.name, "forks": self.run.forks, "step": step}
        if saver.save_top_k > 0 and path in kept_by(saver):
            score = float(saver.best_k_models.get(path, 0))  # As text, because JSON has no infinity.
            origin |= {"callback": saver.state_key, "path": path, "score": repr(score)}
        return origin

    def rank(self, saver: Any, step: int, score: float = math.nan) -> list[str]:
        """Let the checkpoints up to `step` compete with those that `saver` keeps. Returns the ones to remove.

        Later ones wait until the run is back at their step. There, one gives way to a `score` that is as good.
        """
        due = {path: found for path, found in self.found.items() if found.step <= step}
        if saver.monitor is None:
            return [path for path in due if path != saver.best_model_path]
        if not due and not self.missing:
            return []
        sign, room = (1 if saver.mode == "min" else -1), max(saver.save_top_k, len(saver.best_k_models))
        scores = {path: value for path, value in saver.best_k_models.items() if path not in self.missing}
        scores |= {path: torch.tensor(due[path].score, dtype=torch.float64) for path in due if path not in scores}
        redone = {path for path, found in due.items() if found.step == step and sign * score <= sign * found.score}
        ranked = sorted((path for path in scores if path not in redone), key=lambda path: sign * float(scores[path]))
        self.missing = []
        _keep(saver, {path: value for path, value in scores.items() if path in ranked[:room]}, sign)
        return [path for path in scores if path not in saver.best_k_models]

    def forget(self, paths: Collection[str], before: int = 0) -> None:
        """Stop tracking these paths, and the checkpoints from before that step."""
        self.found = {path: found for path, found in self.found.items() if path not in paths and found.step >= before}


def kept_by(saver: Any) -> set[str]:
    """Return the paths that a `ModelCheckpoint` keeps as its best."""
    return {saver.best_model_path} if saver.monitor is None else set(saver.best_k_models)


def _keep(saver: Any, scores: dict[str, Any], sign: int) -> None:
    """Make these the callback's best checkpoints. `sign` is 1 if lower scores are better."""

    def badness(path: str) -> float:
        return sign * float(scores[path])

    saver.best_k_models = scores
    saver.best_model_path = min(scores, key=badness, default="")
    saver.best_model_score = scores.get(saver.best_model_path)
    saver.kth_best_model_path = max(scores, key=badness, default="")
    saver.kth_value = scores.get(saver.kth_best_model_path, torch.tensor(sign * math.inf))


def _paths_like_those_of(saver: Any) -> Iterator[str]:
    """Yield the paths that the callback's file names may match. One such as "{val/loss}" makes directories."""
    for depth in range(1 + (saver.filename or "").count("/")):
        pattern = os.path.join(*["*"] * depth, f"*{glob.escape(saver.FILE_EXTENSION)}")
        if is_url(saver.dirpath):
            yield from on_stores.matching(saver.dirpath, pattern)
        else:
            paths = glob.iglob(os.path.join(glob.escape(saver.dirpath), pattern), include_hidden=True)
            yield from (path for path in paths if not os.path.islink(path))


def _origin_of(path: str) -> Any:
    try:
        manifest = locate(path) / MANIFEST
    except CheckpointError:  # A URL that only Lightning can read.
        return None
    with as_checkpoint_error("read", manifest):
        return read_head(manifest).get("origin")
