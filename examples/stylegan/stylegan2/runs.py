"""Run directories: each start gets a new one, so nothing is ever overwritten."""

import re
from pathlib import Path
from typing import NamedTuple

from gan_zero import load_metadata

from .config import Config
from .data import ImageDataset
from .errors import InputError


class Progress(NamedTuple):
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


def link_last(snapshot: Path) -> bool:
    """Points `last.ckpt` at a snapshot beside it, in one step. False on a file system that has no links."""
    link = snapshot.with_name(".last.tmp")
    try:
        link.symlink_to(snapshot.name, target_is_directory=True)
        link.replace(snapshot.with_name("last.ckpt"))
    except OSError:
        link.unlink(missing_ok=True)
        return False
    return True


def require_apart(outdir: Path, dataset: ImageDataset) -> None:
    if dataset.would_include(outdir):
        raise InputError(
            f"{outdir} is inside the data, so the sample grids would be trained on. Choose another --outdir."
        )


def find_checkpoint(path: Path) -> Path:
    """`path` is a checkpoint, a run, or a folder of runs, which stands for the newest that has a checkpoint."""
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
