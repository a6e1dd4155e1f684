"""Run directories: a new run gets a new one, and a resumed run only adds to its own."""

import errno
import fcntl
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from gan_zero import load_metadata

from .config import Config
from .data import ImageDataset
from .errors import InputError


class Progress(NamedTuple):
    """How far a run has come."""

    iterations: int
    images: int


def _numbered(outdir: Path) -> dict[int, Path]:
    matches = ((re.match(r"(\d{5,})-", path.name), path) for path in outdir.iterdir())
    return {int(match[1]): path for match, path in matches if match}


def create_run(outdir: Path, description: str) -> Path:
    """Makes `outdir/NNNNN-description` with the next free number."""
    try:
        outdir.mkdir(parents=True, exist_ok=True)
        number = max(_numbered(outdir), default=-1)
        while True:
            number += 1
            run = outdir / f"{number:05d}-{description}"
            try:
                run.mkdir()
            except FileExistsError:  # another run started at the same moment
                continue
            return run
    except OSError as error:
        raise InputError(f"Can't make a run in {outdir}: {error.strerror}. Choose another --outdir.") from None


def own_folder(checkpoint: Path, done: Progress) -> Path:
    """The run that wrote `checkpoint`, if going on there would replace no later work."""
    run = checkpoint.parent if checkpoint.name not in ("", "..") else checkpoint.resolve().parent
    if not (run / "config.yaml").is_file():
        raise InputError(f"{checkpoint} is not in a run's folder. Add --outdir, for a new one.")
    for other in sorted(run.glob("*.ckpt"), reverse=True):
        kimg = re.fullmatch(r"network-snapshot-(\d+)(\.\d+)?\.ckpt", other.name)
        may_be_later = int(kimg[1]) >= done.images // 1000 if kimg else other.name == "last.ckpt"
        if may_be_later and other.is_dir() and read_checkpoint(other)[1].images > done.images:
            raise InputError(
                f"{run} has trained past {checkpoint.name}. "
                f"Resume {other}, or add --outdir to branch off in a new folder."
            )
    return run


@contextmanager
def claimed(run: Path) -> Iterator[None]:
    """Keeps a second trainer out of the folder, where it would replace this one's snapshots."""
    with (run / ".lock").open("w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other is from a file system that has no locks
                raise InputError(f"{run} is still training. Stop it first, or add --outdir to branch off.") from None
        yield


def link_last(snapshot: Path) -> bool:
    """Points `last.ckpt` at a checkpoint beside it, which is at least as new. False where there are no links."""
    last, link, old = (snapshot.with_name(name) for name in ("last.ckpt", ".last.tmp", ".last.old"))
    shutil.rmtree(old, ignore_errors=True)
    try:
        link.unlink(missing_ok=True)
        link.symlink_to(snapshot.name, target_is_directory=True)
        if last.is_dir() and not last.is_symlink():  # a signal saved it, and a link can't replace a directory
            last.rename(old)
        link.replace(last)
    except OSError:
        link.unlink(missing_ok=True)
        return False
    shutil.rmtree(old, ignore_errors=True)
    return True


def require_apart(outdir: Path, dataset: ImageDataset) -> None:
    """Raise if the output folder lies inside the data."""
    if dataset.would_include(outdir):
        raise InputError(
            f"{outdir} is inside the data, so the sample grids would be trained on. Choose another --outdir."
        )


def find_checkpoint(path: Path) -> Path:
    """Return the checkpoint that `path` means.

    `path` is a checkpoint, a run, or a folder of runs, which stands for the newest that has a checkpoint.
    """
    if path.is_file():
        raise InputError(
            f"{path} is a file, and a checkpoint is a directory. To start from a file of weights, use --init."
        )
    if not path.is_dir():
        raise InputError(f"{path} does not exist. Give a checkpoint such as runs/00000-digits-tiny/last.ckpt.")
    for run in (path, *(run for _, run in sorted(_numbered(path).items(), reverse=True))):
        if (run / "last.ckpt").is_dir():
            return run / "last.ckpt"
        if (link := run / "last.ckpt").is_symlink():
            raise InputError(f"{link} is a link to {link.readlink()}, which is gone. Name a snapshot that is left.")
    return path


def read_checkpoint(path: Path) -> tuple[Config, Progress]:
    """The settings of the run that wrote it, and how far it had come."""
    saved = load_metadata(path)
    if "images_seen" not in saved:
        raise InputError(f"{path} is a checkpoint of another model. Give one that this trainer wrote.")
    return Config(**saved["hyper_parameters"]["settings"]), Progress(saved["global_step"], saved["images_seen"])
