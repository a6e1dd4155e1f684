"""The collective save: each rank writes its own pieces, then rank 0 commits them."""

import dataclasses
import io
import mmap
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gan_zero.checkpoint import pickles
from gan_zero.checkpoint.background import BackgroundSave
from gan_zero.checkpoint.errors import CheckpointError, as_checkpoint_error, cancelled_save
from gan_zero.checkpoint.interface import Save, noticing_other_jobs
from gan_zero.checkpoint.manifest import ALIGNMENT, Manifest
from gan_zero.checkpoint.paths import Location, PathLike, locate, revalidate
from gan_zero.checkpoint.shards import blocks, write_bytes, write_shards
from gan_zero.checkpoint.snapshot import Piece, Snapshot
from gan_zero.checkpoint.storage import link, remove, storage_of
from gan_zero.comm.errors import by_rank
from gan_zero.comm.group import Group

_VISIBILITY_SECONDS = 60.0  # The longest that NFS caches a directory by default.


class Writer:
    """Saves checkpoints. A failure on any rank raises on all, and leaves the checkpoint that was there before."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._pending: BackgroundSave | None = None

    def save(self, path: PathLike, snapshot: Snapshot, *, background: bool = False) -> None:
        """Write every rank's snapshot as one checkpoint.

        Collective. With `background`, return once it is copied to the host.

        If the previous background save failed, this raises that failure and saves nothing.
        """
        group = self._group
        with group.together("save", error_type=CheckpointError):
            target = locate(path)
            _require_same_request(group.meet("save", [os.fspath(path), str(target), bool(background)]))
            BackgroundSave.join_all()  # Other writers' too: one copy on the host, and one thread, at a time.
            self.wait()
            payload = _Payload.of(snapshot, group.rank, copy=background)
        if background:
            apart = group.for_background()
            self._pending = BackgroundSave(str(target), lambda: _write(apart, target, payload))
        else:
            _write(group, target, payload)

    def wait(self) -> None:
        """Block until this writer's background save is committed, and raise its failure. Not collective."""
        if (pending := self._pending) is not None:
            pending.join()
            self._pending = None
            pending.report()

    def remove(self, path: PathLike) -> None:
        """Delete a checkpoint, once any background save has succeeded: until then, `path` may be the only whole one."""
        target = locate(path)
        self._after_save(lambda: remove(target))

    def link(self, target: PathLike, path: PathLike) -> None:
        """Make `path` a link to the checkpoint at `target`, once that is whole. Call it on one rank."""
        paths = locate(target), locate(path)
        self._after_save(lambda: link(*paths))

    def _after_save(self, action: Callable[[], None]) -> None:
        if self._pending is None:
            action()
        else:
            self._pending.after_success(action)


@dataclasses.dataclass(frozen=True)
class _Payload:
    """A snapshot with its objects serialised."""

    pieces: list[Piece]
    sections: dict[str, bytes]
    rank_state: bytes
    origin: dict[str, Any]

    @classmethod
    def of(cls, snapshot: Snapshot, rank: int, *, copy: bool) -> "_Payload":
        for piece in snapshot.pieces:
            piece.check()
        state = snapshot.state if rank == 0 else {}
        return cls(
            sections={name: _serialise(f'the section "{name}"', value) for name, value in state.items()},
            rank_state=_serialise(f"the state of rank {rank}", snapshot.rank_state),
            origin=snapshot.origin if rank == 0 else {},
            pieces=_host_copies(snapshot.pieces) if copy else list(snapshot.pieces),
        )


def _write(group: Group, path: Location, payload: _Payload) -> None:
    """Write the payload and commit it, or leave the path as it was. Collective."""
    storage, created = storage_of(path), None
    try:
        with group.together("save (creating the directory)", error_type=CheckpointError):
            if group.rank == 0:
                created = storage.begin(path)
        names = (created.shards.parent.name, created.shards.name) if created else ("", "")
        root, shards = group.from_rank_0("save (sharing the directory)", names, within_timeout=True)
        save = created or storage.join(path, path.parent / root / shards)
        _require_seen_by_all(save, group)

        with group.together("save (writing)", error_type=CheckpointError), noticing_other_jobs(save):
            manifest = _write_files(save, group, payload)

        with group.together("save (committing)", error_type=CheckpointError):
            if group.rank == 0:
                with noticing_other_jobs(save):
                    _merge_parts(manifest, save, group)
                if fault := manifest.find_fault():
                    raise CheckpointError(f"Nothing was saved to {path}: {fault}. Build the same model on every rank.")
                save.commit(manifest)
        revalidate(path)
    except BaseException:
        if created is not None:
            created.abandon()
        raise
    finally:
        payload.pieces.clear()  # A traceback would keep the host copy alive.


def _write_files(save: Save, group: Group, payload: _Payload) -> Manifest:
    """Write this rank's files, and return its part of the manifest."""
    manifest = Manifest(world_size=group.size, directory=save.shards.name, rank_states=[f"rank-{group.rank}.pt"])
    manifest.origin = payload.origin
    objects = {manifest.rank_states[0]: payload.rank_state}
    for index, (section, data) in enumerate(payload.sections.items()):
        manifest.sections[section] = f"state-{index}.pt"
        objects[f"state-{index}.pt"] = data
    with save.creating() as create:
        write_shards(create, save.file_bytes, group.rank, payload.pieces, manifest)
        manifest.files |= {name: write_bytes(create, name, data) for name, data in objects.items()}
        if group.rank != 0:
            # Through a file, because reading it back shows that rank 0 sees what this rank wrote.
            write_bytes(create, _part_name(group.rank), manifest.encode())
    return manifest


def _merge_parts(manifest: Manifest, save: Save, group: Group) -> None:
    """Add the other ranks' parts to rank 0's manifest, and check that every file has arrived in full."""

    def take_part(rank: int) -> Manifest:
        with as_checkpoint_error("find", part := save.shards / _part_name(rank)):
            for is_late in _polling(part, group):
                if part.exists():
                    break
                save.require_pending()
                if is_late:
                    raise _unseen(part, 0, rank)
        found = Manifest.read(part)
        with as_checkpoint_error("remove", part):
            part.unlink()
        return found

    storage = storage_of(save.path)
    for part in storage.map(take_part, range(1, group.size)):
        manifest.merge(part)
    files = storage.files(save.shards, manifest.chunk_bytes, group.size)
    for name, file in manifest.files.items():
        with as_checkpoint_error("find", path := save.shards / name):
            if (size := files.size(name)) != file.size:
                raise CheckpointError(f"{path} has {size} of the {file.size} bytes written. Check the disk.")


def _part_name(rank: int) -> str:
    return f"rank-{rank}.json"


def _require_seen_by_all(save: Save, group: Group) -> None:
    """Wait until every rank sees the new shard directory.

    Collective, since only rank 0 can tell a slow one from a deleted one.
    """
    for is_late in _polling(save.shards, group):
        with group.together("save (looking for the directory)", error_type=CheckpointError):
            is_visible = save.is_visible()
        seen, late = zip(*group.meet("save (finding the directory)", (is_visible, is_late)), strict=True)
        if all(seen):
            return
        if not seen[0]:
            raise cancelled_save(save.path)
        if any(late):
            raise _unseen(save.shards, seen.index(False), 0)


def _polling(path: Location, group: Group) -> Iterator[bool]:
    """Yield each time that another node's `path` is worth looking for. The value says whether it is overdue."""
    deadline = time.monotonic() + min(group.timeout, _VISIBILITY_SECONDS)
    while True:
        revalidate(path)
        yield time.monotonic() > deadline
        time.sleep(0.05)


def _unseen(path: Location, rank: int, creator: int) -> CheckpointError:
    return CheckpointError(
        f"Rank {rank} can't see {path}, which rank {creator} created. "
        "Save to a directory on a file system that every node shares, or to one object store."
    )


def _require_same_request(requests: list[list[Any]]) -> None:
    given, resolved, background = zip(*requests, strict=True)
    # Nodes may mount one directory at different places; the save finds out whether it really is one.
    if len(set(given)) > 1 and len(set(resolved)) > 1:
        raise CheckpointError(
            f"The ranks want to save to different paths ({by_rank(given)}). Pass the same path on every rank: "
            "build it from values that all ranks share, or broadcast rank 0's."
        )
    if len(set(background)) > 1:
        raise CheckpointError(
            f"The ranks disagree on saving in the background ({by_rank(background)}). Set `async_save` alike on all."
        )


def _serialise(what: str, value: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        pickles.save(value, buffer)
    except Exception as error:
        raise CheckpointError(
            f"Can't save {what}: {error}. Keep it to tensors, numbers, strings, lists and dicts; "
            "`save_hyperparameters(ignore=[...])` leaves out a hyperparameter."
        ) from error
    return buffer.getvalue()


def _host_copies(pieces: list[Piece]) -> list[Piece]:
    """Copy the pieces into one mapping, which goes back to the system after the save. Heap memory might stay."""
    sizes = [piece.data.numel() * piece.data.element_size() for piece in pieces]
    padded = [size + -size % ALIGNMENT for size in sizes]
    memory = mmap.mmap(-1, sum(padded) + ALIGNMENT, access=mmap.ACCESS_COPY)  # A mapping can't be empty.
    rooms = torch.frombuffer(memory, dtype=torch.uint8).split([*padded, ALIGNMENT])[:-1]
    copies = []
    for piece, room, size in zip(pieces, rooms, sizes, strict=True):
        copy = room[:size].view(piece.data.dtype)
        # Block by block, because a strided tensor is first made contiguous on its device.
        for target, source in zip(blocks(copy), blocks(piece.data), strict=True):
            target.copy_(source)
        copies.append(dataclasses.replace(piece, data=copy))
    return copies
