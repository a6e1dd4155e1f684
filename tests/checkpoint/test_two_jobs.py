"""Jobs that save to one path, remove it or read it at the same time."""

import contextlib
import functools
import io
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fsspec
import pytest
import torch.distributed as dist
from small_checkpoints import BEFORE, error_of, leftovers, save, step_of

from gan_zero import load_metadata
from gan_zero.checkpoint import Reader, Snapshot, Writer, directory, reader, remove
from gan_zero.checkpoint import leftovers as leftovers_module
from gan_zero.checkpoint import writer as writer_module
from gan_zero.checkpoint.disk import DiskSave
from gan_zero.checkpoint.url import Url
from gan_zero.cli import main
from gan_zero.comm.group import Group

CHANGES = ["mkdir", "rename", "replace", "unlink", "rmdir", "symlink", "write"]
SEEDS = 12


def interleave(seed, jobs, check):
    """Run the jobs in turns that end at random calls to the file system, with `check` after each. Returns their errors.

    A job that is waiting for its turn looks, to the others and to `check`, just as if it had been killed there.
    """
    chance, local = random.Random(seed), threading.local()
    turns, paused = [threading.Semaphore(0) for _ in jobs], threading.Semaphore(0)
    patience, running = chance.choice([2, 6, 20]), list(range(len(jobs)))

    def pausing(original, weight):
        def call(*args, **kwargs):
            if hasattr(local, "turn") and chance.random() * patience < weight:
                paused.release()
                assert local.turn.acquire(timeout=20)
            return original(*args, **kwargs)

        return call

    def run(index):
        local.turn = turns[index]
        assert local.turn.acquire(timeout=20)
        try:
            return error_of(jobs[index])
        finally:
            running.remove(index)
            paused.release()

    calls = {name: pausing(getattr(os, name), 1 if name in CHANGES else 0.1) for name in [*CHANGES, "stat", "listdir"]}
    with (
        mock.patch.multiple(os, fsync=lambda _: None, **calls),
        mock.patch.object(io, "open", pausing(io.open, 1)),
        mock.patch.object(Url, "_request", pausing(Url._request, 1)),
        ThreadPoolExecutor(len(jobs)) as pool,
    ):
        futures = [pool.submit(run, index) for index in running.copy()]
        while running:
            turns[chance.choice(running)].release()
            assert paused.acquire(timeout=20)
            check()
    return [future.result() for future in futures]


def fresh_path(folder, seed, before):
    (folder / str(seed)).mkdir()
    with mock.patch("os.fsync"):
        BEFORE[before](path := folder / str(seed) / "last.ckpt")
    return path


@pytest.mark.parametrize("hasty", [False, True], ids=["", "taking each other for dead"])
@pytest.mark.parametrize("before", BEFORE)
def test_of_overlapping_saves_one_wins_and_the_path_always_opens(tmp_path, monkeypatch, before, hasty):
    monkeypatch.setattr(leftovers_module, "SUPERSEDED_SECONDS", -9 if hasty else 60)
    for seed in range(SEEDS):
        path, seen = fresh_path(tmp_path, seed, before), []
        jobs = [functools.partial(save, path, step) for step in (2, 3, 4)]
        errors = interleave(seed, jobs, lambda path=path, seen=seen: seen.append(step_of(path)))
        assert all("Another job saved to" in str(error) for error in errors if error), (seed, errors)
        assert seen[-1] in [step for step, error in zip((2, 3, 4), errors, strict=True) if not error], seed
        assert None not in seen[seen.count(None) :] and (before == "nothing" or None not in seen), seed
        assert not leftovers(path, path.with_name("best")), seed


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "among other files"])
def test_removals_during_a_save_leave_a_whole_checkpoint_or_none(tmp_path, shared):
    for seed in range(SEEDS):
        path = fresh_path(tmp_path, seed, "checkpoint")
        if shared:
            (path / "notes").touch()

        def check(path=path):
            assert not (path / "manifest.json").exists() or step_of(path) in (1, 2)

        jobs = [functools.partial(save, path, 2), *[functools.partial(remove, path)] * (1 if shared else 2)]
        saving, *removing = interleave(seed, jobs, check)
        assert (saving is None or "Another job" in str(saving)) and not any(removing), (seed, saving, removing)
        save(path, 3)
        assert not leftovers(path, path / "notes"), seed


@pytest.mark.parametrize("removing", [False, True], ids=["three saves", "two saves and a removal"])
def test_overlapping_jobs_on_a_store_leave_a_whole_checkpoint_at_every_request(tmp_path, monkeypatch, removing):
    monkeypatch.setattr(Url, "is_object_store", True)  # fsspec's memory is as atomic as one, and much faster.
    memory = fsspec.filesystem("memory")
    path = f"memory://{tmp_path.name}/last.ckpt"

    def check():
        if (objects := dict(memory.store)) not in states:
            states.append(objects)
            seen.append(step_of(path))

    for seed in range(2 * SEEDS):
        states, seen = [], []
        save(path, 1)
        jobs = [functools.partial(save, path, step) for step in (2, 3)]
        jobs.append(functools.partial(remove, path) if removing else functools.partial(save, path, 4))
        errors = interleave(seed, jobs, check)
        assert all("Another job saved to" in str(error) for error in errors if error), (seed, errors)
        assert removing or (None not in seen and errors[seen[-1] - 2] is None), seed
        save(path, 5)
        assert len(memory.find(path.removesuffix("last.ckpt"))) == len(Reader(path).files) + 1, seed
    memory.rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.parametrize("through_link", [False, True])
def test_a_reader_gets_one_whole_save_while_others_commit(tmp_path, through_link):
    def keep_saving(path):
        for step in (2, 3):
            save(path.with_name(str(step)) if through_link else path, step)
            if through_link:
                old = path.resolve()
                directory.link(path.with_name(str(step)), path)
                remove(old)

    def read(path):
        assert reader.again_if_replaced(step_of)(path) in (1, 2, 3)
        assert load_metadata(path) == {"extra": None}
        assert main(["inspect", str(path)]) == main(["verify", "--quiet", str(path)]) == 0

    for seed in range(SEEDS):
        path = fresh_path(tmp_path, seed, "link" if through_link else "checkpoint")
        jobs = [functools.partial(job, path) for job in (keep_saving, read)]
        assert interleave(seed, jobs, lambda: None) == [None, None], seed


def test_a_save_that_began_later_is_not_cancelled(tmp_path):
    save(path := tmp_path / "last.ckpt", 1)
    later = []

    def begin_another(*args, original=writer_module.write_shards):
        later.append(DiskSave.create(path))
        original(*args)

    with mock.patch.object(writer_module, "write_shards", begin_another):
        save(path, 2)
    assert step_of(path) == 2 and error_of(later[0].require_pending) is None


@pytest.mark.parametrize("before", ["nothing", "checkpoint"])
@pytest.mark.parametrize("job", ["dead here", "silent elsewhere", "recent elsewhere"])
def test_a_killed_jobs_files_go_with_the_next_save_and_first_if_it_is_known_to_be_dead(tmp_path, before, job):
    BEFORE[before](path := tmp_path / "last.ckpt")
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        here = job == "dead here"
    with mock.patch("os.getpid", return_value=ended.pid) if here else mock.patch("socket.gethostname", lambda: "n2"):
        killed = DiskSave.create(path).shards
    for entry in tmp_path.rglob("*") if job == "silent elsewhere" else ():
        os.utime(entry, (0, time.time() - leftovers_module.SUPERSEDED_SECONDS - 1))
    kept = []
    with mock.patch.object(writer_module, "write_shards", lambda *_: kept.append(killed.exists())):
        Writer(Group()).save(path, Snapshot([]))
    assert kept == [job == "recent elsewhere"] and not leftovers(path)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("step", ["_require_seen_by_all", "_write_files", "_merge_parts"])
def test_an_overtaken_save_is_refused_on_all_its_ranks_at_once(ranks, tmp_path, step, background):
    def work(path):
        def overtaken(*args, original=getattr(writer_module, step)):  # noqa: B008
            with mock.patch.object(writer_module, step, original), mock.patch.object(dist, "is_initialized", bool):
                writer_module._write(alone := Group(), path, writer_module._Payload.of(Snapshot([]), 0, copy=False))
            assert alone.size == 1
            return original(*args)

        save(path, 1)
        with mock.patch.object(writer_module, step, overtaken) if dist.get_rank() == 0 else contextlib.nullcontext():
            return error_of(save, path, 2, background=background)

    for error in ranks(2).run(work, path := tmp_path / "last.ckpt", timeout=30):
        assert "Another job saved to" in str(error)
    assert Reader(path).world_size == 1 and not leftovers(path)


def test_a_link_is_not_moved_to_a_checkpoint_that_another_job_has_removed(tmp_path, caplog):
    BEFORE["link"](path := tmp_path / "last.ckpt")
    directory.link(tmp_path / "gone", path)
    assert step_of(path) == 1 and "Something has removed" in caplog.text
