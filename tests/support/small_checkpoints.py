"""A checkpoint in which every value is the step, so that a mix of two saves shows."""

import json
import os

import torch

from gan_zero import CheckpointError, CollectiveError
from gan_zero.checkpoint import Piece, Reader, Snapshot, Writer, is_checkpoint, manifest
from gan_zero.comm.group import Group

NUMEL = 1000


def snapshot(step, numel=NUMEL):
    group = Group()
    piece = Piece("x", (group.size, numel), group.rank * numel, torch.full((numel,), float(step)))
    return Snapshot([piece], {"step": step}, {"step": step})


def save(path, step, *, timeout=60, background=False, numel=NUMEL):
    writer = Writer(Group(timeout))
    writer.save(path, snapshot(step, numel), background=background)
    writer.wait()


def step_of(path):
    """The step that `path` holds, after checking that all of it is from that one step."""
    if isinstance(path, str):  # A URL.
        if not is_checkpoint(path):
            return None
    elif not os.path.lexists(path):
        return None
    elif path.is_file():
        return int(path.read_text())
    reader = Reader(path)
    reader.verify()
    step = reader.state("step")
    assert reader.read("x").eq(step).all()
    assert all(reader.rank_state(rank) == {"step": step} for rank in range(reader.world_size))
    return step


def leftovers(path, *others):
    reader = Reader(path)
    expected = {path, path / "manifest.json", *reader.files, *(file.parent for file in reader.files), *others}
    return {*path.parent.iterdir(), *path.rglob("*")} - expected


def spare_objects(store, *paths):
    """The objects under a store's prefix that are part of none of these checkpoints, or are missing from one."""
    used = {str(file) for path in paths for file in [f"{path}/manifest.json", *Reader(path).files]}
    return {f"{store.url}/{name}" for name in store.objects()} ^ used


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (CheckpointError, CollectiveError) as error:
        return error
    return None


def make_link(path):
    save(path.with_name("best"), 1)
    path.symlink_to("best")


BEFORE = {
    "nothing": lambda path: None,
    "checkpoint": lambda path: save(path, 1),
    "file": lambda path: path.write_text("1"),
    "link": make_link,
}


def edit_manifest(path, edit, *, sign=True):
    body = json.loads((path / "manifest.json").read_text())
    checksum = body.pop("checksum")
    edit(body)
    body["checksum"] = manifest.body_checksum(body) if sign else checksum
    (path / "manifest.json").write_text(json.dumps(body))
