"""Kills, full disks, damaged files and absent ranks: a whole checkpoint survives, and the error names the cause."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from small_checkpoints import BEFORE, NUMEL, error_of, leftovers, make_link, save, snapshot, step_of

from gan_zero import CheckpointError, CollectiveError
from gan_zero.checkpoint import Piece, Reader, Snapshot, Writer, directory, is_checkpoint, remove
from gan_zero.checkpoint import leftovers as leftovers_module
from gan_zero.checkpoint import writer as writer_module
from gan_zero.comm.group import Group

pytestmark = pytest.mark.slow

DISK_CALLS = ["open", "write", "fsync", "mkdir", "rename", "replace", "unlink", "rmdir"]


@contextlib.contextmanager
def killed_at(point, calls=DISK_CALLS):
    """SIGKILL this process just before its `point`th change to the disk, or halfway through it if it is a write."""
    counter = itertools.count()

    def deadly(name, original):
        def call(*args, **kwargs):
            is_change = name != "open" or args[1] & os.O_WRONLY
            if is_change and next(counter) == point:
                if name == "write":
                    original(args[0], args[1][: len(args[1]) // 2])
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args, **kwargs)

        return call

    with mock.patch.multiple(os, **{name: deadly(name, getattr(os, name)) for name in calls}):
        yield


def kill_at_every_point(folder, prepare, action, check):
    """Run `action` in a new process for each point, until one finishes. Returns what `check` saw after each."""
    dist.destroy_process_group()

    def doomed(path, point):
        with killed_at(point):
            action(path)

    seen = []
    for point in itertools.count():
        path = folder / str(point) / "last.ckpt"
        path.parent.mkdir()
        prepare(path)
        child = multiprocessing.get_context("fork").Process(target=doomed, args=(path, point))
        child.start()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        seen.append(check(path))
        if child.exitcode == 0:
            return seen
    raise AssertionError("unreachable")


@pytest.mark.parametrize("before", BEFORE)
def test_a_kill_at_any_point_leaves_the_old_or_the_new_and_the_next_save_clears_up(ranks, tmp_path, before):
    def check(path):
        step = step_of(path)
        # Nothing else that Lightning's ckpt_path="last" or its SLURM auto-resume would take.
        assert not [name for name in os.listdir(path.parent) if name != path.name and "ckpt" in name]
        save(path, 3)
        assert step_of(path) == 3 and not leftovers(path, path.with_name("best"))
        assert before != "link" or step_of(path.with_name("best")) == 1
        return step

    [seen] = ranks(1).run(kill_at_every_point, tmp_path, BEFORE[before], lambda p: save(p, 2), check, disposable=True)
    old = None if before == "nothing" else 1
    assert [step for step, _ in itertools.groupby(seen)] == [old, 2]
    assert seen.count(old) > 10 and seen.count(2) > 1


def test_a_plain_file_survives_a_kill_where_names_cannot_be_exchanged(ranks, tmp_path):
    def save_as_on_nfs(path):
        with mock.patch.object(directory, "_exchange", return_value=False):
            save(path, 2)

    def check(path):
        if path.exists():
            return step_of(path)
        [aside] = path.parent.glob("last.ckpt.replaced-*")
        assert f"Rename {aside} back" in str(error_of(Reader, path))
        return f"{step_of(aside)} aside"

    [seen] = ranks(1).run(kill_at_every_point, tmp_path, BEFORE["file"], save_as_on_nfs, check, disposable=True)
    assert [step for step, _ in itertools.groupby(seen)] == [1, "1 aside", 2]


def test_a_kill_at_any_point_of_a_removal_leaves_all_or_nothing(ranks, tmp_path):
    def check(path):
        step = step_of(path)
        save(path.with_name("next.ckpt"), 2)
        assert not leftovers(path.with_name("next.ckpt"), path)
        return step

    [seen] = ranks(1).run(kill_at_every_point, tmp_path, BEFORE["checkpoint"], remove, check, disposable=True)
    assert [step for step, _ in itertools.groupby(seen)] == [1, None]


@pytest.mark.parametrize(("victim", "calls"), [(0, ["fsync", "replace", "rmdir"]), (1, ["write", "fsync"])])
def test_the_other_rank_raises_when_one_is_killed_during_an_overwrite(ranks, tmp_path, victim, calls):
    path = tmp_path / "last.ckpt"

    def overwrite(point):
        save(path, 1)
        assert dist.get_rank() != 0 or not leftovers(path)
        dist.barrier()
        with killed_at(point if dist.get_rank() == victim else -1, calls):
            save(path, 2, timeout=1)

    seen = []
    for point in itertools.count():
        outcomes = ranks(2).outcomes(overwrite, point)
        seen.append(step_of(path))
        if all(outcome.ok for outcome in outcomes):
            break
        assert outcomes[victim].exitcode == -signal.SIGKILL
        assert isinstance(outcomes[1 - victim].error, CollectiveError), outcomes[1 - victim].traceback
        assert f"rank {victim}" in str(outcomes[1 - victim].error).lower()
    assert [step for step, _ in itertools.groupby(seen)] == [1, 2] and len(seen) > 5


def test_everything_is_synced_before_the_manifest_is_replaced_and_that_before_the_old_is_deleted(tmp_path):
    path = tmp_path / "last.ckpt"
    save(path, 1)
    events = []

    def spy(name, describe):
        original = getattr(os, name)
        return lambda *args, **kwargs: (events.append(describe(args[0])), original(*args, **kwargs))[1]

    fsync = spy("fsync", lambda descriptor: os.fstat(descriptor).st_ino)
    replace, unlink = spy("replace", lambda _: "commit"), spy("unlink", lambda _: "delete")
    with mock.patch.multiple(os, fsync=fsync, replace=replace, unlink=unlink):
        save(path, 2)
    commit = events.index("commit")
    assert {entry.stat().st_ino for entry in [path, *path.rglob("*")]} <= set(events[:commit])
    assert path.stat().st_ino in events[commit : events.index("delete")]


@contextlib.contextmanager
def full_disk():
    """The kernel refuses to grow any file past 100 kB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_full_disk_raises_on_all_ranks_and_keeps_the_old_checkpoint(ranks, tmp_path, victim, background):
    path = tmp_path / "last.ckpt"

    def work():
        save(path, 1)
        with full_disk() if dist.get_rank() == victim else contextlib.nullcontext():
            return error_of(save, path, 2, background=background, numel=100_000)

    for error in ranks(2).run(work):
        assert isinstance(error, CheckpointError)
        assert f"Could not write {path}" in str(error) and f"rank-{victim}-0.safetensors" in str(error)
    assert step_of(path) == 1 and not leftovers(path)


def test_a_directory_that_a_rank_cannot_see_raises_on_all(ranks, tmp_path):
    def work():
        node = tmp_path / f"node{dist.get_rank()}"
        node.mkdir()
        os.chdir(node)
        dist.barrier()
        return error_of(save, "last.ckpt", 1, timeout=1)

    for error in ranks(2).run(work):
        assert "Rank 1 can't see" in str(error) and "every node shares" in str(error)
    assert not list(tmp_path.glob("*/*"))


@contextlib.contextmanager
def remembered_as_absent(folder):
    """NFS on a node that has listed everything: no name in a directory exists until that directory is opened again."""
    opened, real_open, real_stat = set(), os.open, os.stat

    def open_(path, *args, **kwargs):
        opened.add(os.fspath(path))
        return real_open(path, *args, **kwargs)

    def stat(path, *args, **kwargs):
        parents = [] if isinstance(path, int) else Path(path).parents
        if any(parent.is_relative_to(folder) and str(parent) not in opened for parent in parents):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        return real_stat(path, *args, **kwargs)

    with mock.patch("os.open", open_), mock.patch("os.stat", stat):
        yield


def test_a_node_that_has_cached_the_absence_of_a_checkpoint_saves_and_reads_it(ranks, tmp_path):
    def work():
        path = tmp_path / "new" / "last.ckpt"
        cache = remembered_as_absent if dist.get_rank() else contextlib.nullcontext
        with cache(tmp_path):
            save(path, 1, timeout=2)
        with cache(tmp_path):
            return Reader(path, check_files=False).world_size

    assert ranks(2).run(work) == [2, 2]


def test_ranks_must_agree_on_the_path_but_not_on_its_spelling(ranks, tmp_path):
    for error in ranks(2).run(lambda: error_of(save, tmp_path / f"loss={dist.get_rank()}.ckpt", 1)):
        assert isinstance(error, CheckpointError) and f"rank 1: {tmp_path}/loss=1.ckpt" in str(error)
    for error in ranks(2).run(lambda: error_of(save, tmp_path / "c", 1, background=dist.get_rank() == 1)):
        assert "async_save" in str(error)
    assert not list(tmp_path.iterdir())
    ranks(2).run(lambda: save([tmp_path / "c", os.path.relpath(tmp_path / "c")][dist.get_rank()], 1))
    assert step_of(tmp_path / "c") == 1


def test_a_save_on_one_rank_names_the_others_and_the_next_save_works(ranks, tmp_path):
    def work():
        error = error_of(save, tmp_path / "alone", 1, timeout=0.2) if dist.get_rank() == 0 else None
        dist.barrier()
        save(tmp_path / "all", 2)
        return error

    assert "Ranks 1, 2 did not reach save" in str(ranks(3).run(work)[0])
    assert os.listdir(tmp_path) == ["all"] and step_of(tmp_path / "all") == 2


def test_pieces_that_two_ranks_both_claim_raise_on_all(ranks, tmp_path):
    claim = Snapshot([Piece("x", (2,), 0, torch.ones(2))])
    for error in ranks(2).run(lambda: error_of(Writer(Group()).save, tmp_path / "c", claim)):
        assert isinstance(error, CheckpointError) and '"x" are given twice' in str(error)
    assert not list(tmp_path.iterdir())


def flip_a_bit(file, position=-20):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


DAMAGE = {"missing": os.unlink, "truncated": lambda file: os.truncate(file, 50), "corrupted": flip_a_bit}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["rank-0-0.safetensors", "rank-0.pt", "state-0.pt", "manifest.json"])
def test_a_damaged_file_is_named_and_can_be_saved_over(tmp_path, name, damage):
    path = tmp_path / "last.ckpt"
    save(path, 1)
    [file] = path.rglob(name)
    DAMAGE[damage](file)
    with pytest.raises(CheckpointError, match=str(file)):
        reader = Reader(path)
        reader.read("x"), reader.state("step"), reader.rank_state(0)
    with pytest.raises(CheckpointError, match=str(file)):
        Reader(path, check_files=False).verify()
    save(path, 2)
    assert step_of(path) == 2 and not leftovers(path)


def test_damage_that_one_rank_finds_raises_on_all(ranks, tmp_path):
    path = tmp_path / "last.ckpt"
    ranks(2).run(save, path, 1)
    [file] = path.rglob("rank-1-0.safetensors")
    flip_a_bit(file)

    def load():
        with Group().together("load"):
            Reader(path).read_into("x", dist.get_rank() * NUMEL, torch.empty(NUMEL))

    for error in ranks(2).run(error_of, load):
        assert f"{file} is damaged" in str(error) and '"x"' in str(error)


def test_a_reader_overtaken_by_a_save_says_so(tmp_path):
    save(tmp_path / "c", 1)
    reader = Reader(tmp_path / "c")
    save(tmp_path / "c", 2)
    with pytest.raises(CheckpointError, match="Open it again"):
        reader.read("x")


def test_other_files_in_the_directory_outlive_saves_and_removal(tmp_path):
    (tmp_path / "shards-mine").mkdir()
    (tmp_path / "notes.txt").write_text("mine")
    save(tmp_path, 1)
    save(tmp_path, 2)
    assert step_of(tmp_path) == 2
    remove(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["notes.txt", "shards-mine"]
    with pytest.raises(CheckpointError, match="not a checkpoint, so it was not removed"):
        remove(tmp_path)


def test_what_is_not_ours_is_not_overwritten(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "manifest.json").write_text("{}")
    (tmp_path / "link").symlink_to("site")
    assert not is_checkpoint(tmp_path / "site")
    assert "which is not ours" in str(error_of(save, tmp_path / "site", 1))
    assert "would replace the link" in str(error_of(save, tmp_path / "link", 1))
    assert "Could not create" in str(error_of(save, tmp_path / "site" / "manifest.json" / "c", 1))
    assert [file.read_text() for file in (tmp_path / "link").iterdir()] == ["{}"]


def test_removal_takes_files_and_links_but_not_what_they_point_to(tmp_path):
    make_link(tmp_path / "link")
    (tmp_path / "file").touch()
    for name in ("link", "file", "absent"):
        remove(tmp_path / name)
    assert os.listdir(tmp_path) == ["best"] and step_of(tmp_path / "best") == 1


def test_another_jobs_temporary_is_cleared_only_once_it_is_old(tmp_path):
    with mock.patch("socket.gethostname", return_value="another-node"):
        theirs = leftovers_module.temporary_beside(tmp_path / "theirs.ckpt")
    theirs.mkdir()
    save(tmp_path / "ours.ckpt", 1)
    assert theirs.exists()
    os.utime(theirs, (0, time.time() - leftovers_module.ABANDONED_SECONDS - 1))
    save(tmp_path / "ours.ckpt", 2)
    assert not theirs.exists()


@contextlib.contextmanager
def slow_disk():
    """Holds a background save before its first write, until the block ends."""
    reached, release = threading.Event(), threading.Event()
    original = writer_module.write_shards

    def held(*args):
        reached.set()
        assert release.wait(60)
        original(*args)

    with mock.patch.object(writer_module, "write_shards", held):
        try:
            yield
            assert reached.wait(60)
        finally:
            release.set()


def test_training_may_go_on_during_a_background_save(ranks, tmp_path):
    path = tmp_path / "last.ckpt"

    def work():
        writer, live = Writer(Group()), snapshot(1)
        with slow_disk():
            writer.save(path, live, background=True)
            live.pieces[0].data.add_(5)
            live.state["step"] = live.rank_state["step"] = 6
            visible = Group().meet("training", path.exists())
        writer.wait()
        return visible

    assert ranks(2).run(work) == [[False, False]] * 2
    assert step_of(path) == 1


def test_a_background_save_outlives_the_process_group(ranks, tmp_path):
    def work():
        writer = Writer(Group())
        with slow_disk():
            writer.save(tmp_path / "c", snapshot(1), background=True)
            dist.destroy_process_group()
        writer.wait()

    ranks(2).run(work, disposable=True)
    assert step_of(tmp_path / "c") == 1 and Reader(tmp_path / "c").world_size == 2


def test_a_background_failure_is_raised_once_at_the_next_save(ranks, tmp_path):
    def work():
        writer = Writer(Group())
        writer.save(tmp_path / "a", Snapshot([Piece("x", (9,), dist.get_rank(), torch.ones(1))]), background=True)
        return [error_of(writer.save, tmp_path / name, snapshot(2)) for name in "bc"]

    for first, second in ranks(2).run(work):
        assert f"The background save to {tmp_path / 'a'} failed" in str(first) and second is None
    assert os.listdir(tmp_path) == ["c"]


@pytest.mark.parametrize("succeeds", [True, False])
def test_an_old_checkpoint_is_removed_only_after_the_background_save_succeeds(tmp_path, succeeds):
    save(tmp_path / "old", 1)
    writer = Writer(Group())
    with slow_disk():
        new = snapshot(2) if succeeds else Snapshot([Piece("x", (9,), 0, torch.ones(1))])
        writer.save(tmp_path / "new", new, background=True)
        writer.remove(tmp_path / "old")
        assert step_of(tmp_path / "old") == 1
    assert (error_of(writer.wait) is None) == succeeds
    assert os.listdir(tmp_path) == ["new" if succeeds else "old"]


@pytest.mark.parametrize(("numel", "status"), [(4, 0), (5, 1)])
def test_exit_waits_for_a_background_save_and_reports_its_failure(tmp_path, numel, status):
    script = f"""
import concurrent.futures, os, threading, time, torch
from gan_zero.checkpoint import *
from gan_zero.comm.group import Group
fsync = os.fsync
threading._register_atexit((exiting := threading.Event()).set)
def late_fsync(descriptor):
    exiting.wait()
    time.sleep(0.05)
    concurrent.futures.ThreadPoolExecutor().submit(fsync, descriptor).result()  # As an upload needs a pool.
os.fsync = late_fsync
Writer(Group()).save({str(tmp_path / "c")!r}, Snapshot([Piece("x", ({numel},), 0, torch.ones(4))]), background=True)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    assert ("The background save to" in result.stderr) == bool(status)
    assert is_checkpoint(tmp_path / "c") == (not status)
