"""No store loses a checkpoint: the commit on s3://, gs:// and az://, each against a server on loopback."""

import asyncio
import contextlib
import errno
import gc
import itertools
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import azure_server
import fsspec
import gcs_server
import pytest
import s3_server
import torch.distributed as dist
from small_checkpoints import error_of, save, spare_objects, step_of
from store_servers import BUCKET, Prefix, free_ports, shared

from gan_zero import CheckpointError
from gan_zero.checkpoint import leftovers, remove, shards
from gan_zero.checkpoint.paths import locate
from gan_zero.checkpoint.storage import atomic_file, raise_if_lost
from gan_zero.checkpoint.url import Url

pytestmark = pytest.mark.slow

SERVERS = {"s3": s3_server, "gs": gcs_server, "az": azure_server}
MB = 2**20


class Memory(Prefix):
    """Stands for the stores that have no conditional writes."""

    scheme = "memory"

    def objects(self):
        return {name.partition(f"{self.url[-32:]}/")[2] for name in self.fs.find(self.url)}


def prefix_on(scheme, config):
    return SERVERS[scheme].Store(shared(SERVERS[scheme].serving, config))


@pytest.fixture
def store(request, pytestconfig):
    if request.param == "memory":
        yield Memory(None)
        return
    with prefix_on(request.param, pytestconfig).connected() as found:
        yield found


def on(*schemes):
    return pytest.mark.parametrize("store", schemes, indirect=True)


def an_hour_later():
    return mock.patch.object(leftovers, "ABANDONED_SECONDS", -9)


@contextlib.contextmanager
def at_change(point, action):
    """Do `action` just before the `point`th write or deletion. Yields a list that then has the path of that one."""
    counter, found, lock = itertools.count(), [], threading.Lock()

    def watched(original):
        def change(self, *args):
            with lock:
                if is_due := next(counter) == point:
                    found.append(self)
            if is_due:
                action()
            original(self, *args)

        return change

    with mock.patch.multiple(Url, write_bytes=watched(Url.write_bytes), unlink=watched(Url.unlink)):
        yield found


@pytest.mark.parametrize(
    ("store", "action"),
    [("s3", "first save"), ("s3", "remove"), *((scheme, "overwrite") for scheme in SERVERS)],
    indirect=["store"],
)
def test_a_kill_at_any_change_leaves_the_old_or_the_new_and_a_later_save_clears_up(ranks, store, action):
    def doomed(path, point):
        if not point:  # As a loader's worker may, while it reads from a store. The parent's connections must survive.
            step_of(path)
            gc.collect()
        with at_change(point, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            remove(path) if action == "remove" else save(path, 2)

    def kill_at_every_point():
        dist.destroy_process_group()
        store.fs.exists(store.url)  # Warms the client up for the children.
        gc.freeze()  # A child must not collect an earlier test's process group, whose threads it lacks.
        seen, untidy, status = [], [], -signal.SIGKILL
        while status == -signal.SIGKILL:
            path = f"{(folder := store.another()).url}/last.ckpt"
            if action != "first save":
                save(path, 1)
            child = multiprocessing.get_context("fork").Process(target=doomed, args=(path, len(seen)))
            child.start()
            child.join()
            status = child.exitcode
            seen.append(step_of(path))
            with an_hour_later():
                save(other := f"{folder.url}/other.ckpt", 3)
            if spare_objects(folder, other, *[path] * (seen[-1] is not None)):
                # Killed just before its manifest, which no other job can tell from a suspension. As the manual says:
                (marker,) = locate(folder.url).glob(".gan-zero-*.publishing")
                marker.unlink()
                save(path, 4)
                untidy.append(spare_objects(folder, other, path))
        return status, seen, untidy

    ((status, seen, untidy),) = ranks(1).run(store.run, kill_at_every_point, disposable=True, timeout=240)
    expected = {"first save": [None, 2], "overwrite": [1, 2], "remove": [1, None]}[action]
    assert status == 0 and len(seen) > 6 and [step for step, _ in itertools.groupby(seen)] == expected
    assert untidy == ([] if action == "remove" else [set()])


@on(*SERVERS, "memory")
@pytest.mark.parametrize("other_job", ["cleans", "saves", "removes"])
def test_a_suspended_save_leaves_a_whole_checkpoint_and_raises_if_it_lost(store, other_job):
    def meanwhile():
        with an_hour_later():
            remove(path) if other_job == "removes" else save(other if other_job == "cleans" else path, 3)

    theirs, won = {"cleans": 1, "saves": 3, "removes": None}[other_job], (2, "returned")
    at_manifest = won if other_job == "cleans" or store.scheme == "memory" else (theirs, "raised")
    afterwards = won if other_job == "cleans" else (theirs, "returned")
    # The changes are a marker, three files, a marker, the manifest, a marker, the three old files, and a marker.
    expected = [won, *[(theirs, "raised")] * 4, at_manifest, *[afterwards] * 5]
    for point in range(len(expected)) if store.scheme == "memory" else (4, 5, 6):  # The servers are slow.
        path, other = f"{(folder := store.another()).url}/last.ckpt", f"{folder.url}/other.ckpt"
        save(path, 1)
        with at_change(point, meanwhile) as found:
            error = error_of(save, path, 2)
        assert found and (error is None or "Another job saved to" in str(error))
        assert (step := step_of(path), "raised" if error else "returned") == expected[point], found
        assert not spare_objects(folder, *[path] * (step is not None), *[other] * (other_job == "cleans")), found


@on(*SERVERS)
def test_a_first_save_that_wakes_up_late_does_not_replace_a_newer_one(store):
    path = f"{store.url}/last.ckpt"
    with at_change(5, lambda: save(path, 2)) as found, pytest.raises(CheckpointError, match="Another job saved to"):
        save(path, 1)
    assert found[0].name == "manifest.json" and step_of(path) == 2 and not spare_objects(store, path)


@on(*SERVERS)
def test_a_save_replaces_an_earlier_one_whose_manifest_arrives_just_before_its_own(store):
    def wait_then_upload(self, data, scratch, upload=Url.write_at_once):
        if threading.current_thread() is not threading.main_thread():
            is_waiting.set()
            assert may_go_on.wait(60)
        elif not may_go_on.is_set():
            may_go_on.set()
            earlier.result(60)
            assert step_of(path) == 1
        upload(self, data, scratch)

    path, is_waiting, may_go_on = f"{store.url}/last.ckpt", threading.Event(), threading.Event()
    with mock.patch.object(Url, "write_at_once", wait_then_upload), ThreadPoolExecutor() as pool:
        earlier = pool.submit(save, path, 1)
        assert is_waiting.wait(60)
        save(path, 2)
    assert step_of(path) == 2 and not spare_objects(store, path)


@on(*SERVERS)
def test_a_save_under_another_name_leaves_a_running_save_alone(store):
    with at_change(2, lambda: save(f"{store.url}/other.ckpt", 2)) as found:
        save(f"{store.url}/last.ckpt", 1)
    assert found and step_of(f"{store.url}/last.ckpt") == 1


@on(*SERVERS)
def test_a_manifest_that_is_sent_again_commits_once_and_never_replaces_a_later_one(store):
    def twice(self, data, scratch, upload=Url.write_at_once):
        requests.append(lambda: upload(self, data, scratch))
        for _ in range(2):
            requests[-1]()

    path, requests = f"{store.url}/last.ckpt", []
    with mock.patch.object(Url, "write_at_once", twice):
        for step in (1, 2, 3):
            save(path, step)
    for late in requests[:2]:
        with pytest.raises(OSError, match="has changed"):
            late()
    assert step_of(path) == 3 and not spare_objects(store, path)


@on(*SERVERS)
def test_a_commit_whose_answer_is_lost_keeps_its_shards(store):
    def lose_answer(self, data, scratch, upload=Url.write_at_once):
        upload(self, data, scratch)
        raise TimeoutError("no answer")

    save(path := f"{store.url}/last.ckpt", 1)
    with mock.patch.object(Url, "write_at_once", lose_answer):
        assert "no answer" in str(error_of(save, path, 2))
    assert step_of(path) == 2
    save(path, 3)
    assert not spare_objects(store, path)


@on("s3")
def test_a_manifest_that_times_out_keeps_the_old_checkpoint_and_the_new_is_whole_if_it_arrives_later(store):
    def hold_back(method, arguments):
        if method == "put_object" and arguments["Key"].endswith("manifest.json"):
            held.append(arguments)
            raise TimeoutError("no answer")

    path, held = f"{store.url}/last.ckpt", []
    save(path, 1)
    with s3_server.requests(hold_back), pytest.raises(CheckpointError, match="TimeoutError"):
        save(path, 2)
    with an_hour_later():
        save(f"{store.url}/other.ckpt", 3)
    assert step_of(path) == 1 and len(held) == 1
    store.fs.call_s3("put_object", **held[0])
    assert step_of(path) == 2


@on("s3")
def test_a_server_that_refuses_conditions_gets_none(store):
    def refuse(method, arguments):
        if {"IfMatch", "IfNoneMatch"} & set(arguments):
            refused.append(method)
            raise OSError(errno.ENOSYS, "NotImplemented")  # As s3fs reports it.

    path, refused = f"{store.url}/last.ckpt", []
    with s3_server.requests(refuse):
        save(path, 1)
        save(path, 2)
    assert len(refused) == 2 and step_of(path) == 2


@on("gs")
def test_an_older_client_that_knows_no_conditions_still_replaces_a_checkpoint(store):
    client = locate(path := f"{store.url}/last.ckpt")._fs
    upload = client.pipe_file
    with mock.patch.object(client, "pipe_file", lambda key, data, mode="overwrite": upload(key, data, mode=mode)):
        for step in (1, 2):
            save(path, step)
    assert step_of(path) == 2 and not [name for name in store.objects() if name.endswith("publishing")]


@on(*SERVERS, "memory")
def test_an_export_that_fails_keeps_the_old_file(store):
    def export(data, error=None):
        with atomic_file(locate(path), overwrite=True) as file:
            file.write(data)
            file.flush()
            if error:
                raise error

    path, large = f"{store.url}/weights.pt", b"0123456789" * (MB if store.scheme == "gs" else 6 * MB)  # Two parts.
    export(b"good")
    for data, error in [(b"", ValueError), (b"cut", KeyboardInterrupt), (large, ValueError)]:
        with pytest.raises(error):
            export(data, error)
        gc.collect()
        assert store.fs.cat_file(path) == b"good"
    export(large)
    assert store.fs.cat_file(path) == large and store.objects() == {"weights.pt"}
    store.fs.rm_file(path)


@on("gs")
def test_a_zonal_bucket_is_refused_before_any_write(store):
    from gcsfs.extended_gcsfs import BucketLayout, CachingTier, ExtendedGcsFileSystem, NamespaceLayout, StorageClass

    save(path := f"{store.url}/last.ckpt", 1)
    zonal = mock.AsyncMock(return_value=BucketLayout(StorageClass.RAPID, CachingTier.NONE, NamespaceLayout.UNKNOWN))
    with mock.patch.object(ExtendedGcsFileSystem, "_lookup_bucket_layout", zonal):
        with pytest.raises(CheckpointError, match="Use a regional bucket"):
            save(path, 2)
        with pytest.raises(CheckpointError, match="Use a regional bucket"), atomic_file(locate(f"{path}.pt"), True):
            pass
    assert step_of(path) == 1 and not spare_objects(store, path)


@contextlib.contextmanager
def with_access_to_one_folder(store):
    """On Azure, to one container."""

    def deny(method, arguments):
        if not arguments.get("Key", arguments.get("Prefix", "")).startswith(folder):
            raise PermissionError("Access Denied")

    folder = f"{store.url.rpartition('/')[2]}/"
    with {
        "s3": lambda: s3_server.requests(deny),
        "gs": lambda: store.connected(allowed=folder),
        "az": lambda: store.connected(one_container=True),
    }[store.scheme]():
        yield


@on(*SERVERS)
def test_credentials_for_one_container_or_prefix_are_enough(store):
    path = f"{store.url}/last.ckpt"
    with with_access_to_one_folder(store):
        with pytest.raises(Exception, match=r"Denied|Forbidden|not authorized"):
            store.fs.info(BUCKET)
        raise_if_lost(store.url)  # As Lightning does, in the empty folder.
        for step in (1, 2):
            save(path, step)
        with atomic_file(locate(f"{store.url}/weights.pt"), overwrite=False) as file:
            file.write(b"weights")
        assert step_of(path) == 2
        remove(path)
    assert store.objects() == {"weights.pt"}


def test_an_empty_bucket_whose_settings_may_not_be_read_is_not_taken_for_a_missing_one(tmp_path):
    with gcs_server.serving(tmp_path) as endpoint, gcs_server.Store(endpoint).connected(allowed="") as store:
        with pytest.raises(FileNotFoundError):
            store.fs.info(BUCKET)
        save(path := f"{store.url}/last.ckpt", 1)
        assert step_of(path) == 1


@on(*SERVERS)
def test_a_bad_url_is_refused_before_any_write(store):
    refusals = {
        f"{store.url}/run/../last.ckpt": 'has "..", which a store takes for a name',
        f"{store.scheme}://missing/last.ckpt": 'The bucket "missing" .* does not exist',
    }
    with at_change(0, lambda: pytest.fail("It wrote.")):
        for path, message in refusals.items():
            with pytest.raises(CheckpointError, match=message):
                save(path, 1)
    save(path := f"{store.url}/é [1]..%2F+?x#y/last.ckpt", 1)
    assert step_of(path) == 1


@contextlib.contextmanager
def relay(endpoint):
    """Yields another endpoint for a server, and a function that cuts its connections and refuses new ones for 4 s."""

    async def copy(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(MB):
                writer.write(data)

    async def forward(reader, writer):
        writers.append(writer)
        answers, upstream = await asyncio.open_connection("127.0.0.1", int(endpoint.rpartition(":")[2]))
        await asyncio.gather(copy(reader, upstream), copy(answers, writer))

    async def listen(delay=0):
        await asyncio.sleep(delay)
        servers.append(await asyncio.start_server(forward, "127.0.0.1", port))

    async def close():
        servers[-1].close()
        for writer in writers:
            writer.transport.abort()

    def go_away():
        fsspec.asyn.sync(loop, close)
        asyncio.run_coroutine_threadsafe(listen(4), loop)

    loop, port, servers, writers = fsspec.asyn.get_loop(), next(free_ports()), [], []
    fsspec.asyn.sync(loop, listen)
    try:
        yield f"http://127.0.0.1:{port}", go_away
    finally:
        fsspec.asyn.sync(loop, close)


def test_a_save_outlasts_a_store_that_is_away_for_four_seconds(pytestconfig):
    """All at once, since Azure's client waits 15 s before it tries again."""

    def write_shards(*args):
        here.go_away()
        shards.write_shards(*args)

    def timed_save(path, go_away):
        here.go_away, start = go_away, time.monotonic()
        save(path, 1)
        return step_of(path), time.monotonic() - start > 4

    here, jobs = threading.local(), []
    with contextlib.ExitStack() as stack:
        for scheme, server in SERVERS.items():
            endpoint, go_away = stack.enter_context(relay(shared(server.serving, pytestconfig)))
            defaults = {"config_kwargs": {"proxies": {}}} if scheme == "s3" else {}  # Without the tests' single try.
            jobs.append((stack.enter_context(server.Store(endpoint).connected(**defaults)).url, go_away))
        stack.enter_context(mock.patch("gan_zero.checkpoint.writer.write_shards", write_shards))
        with ThreadPoolExecutor(len(jobs)) as pool:
            assert list(pool.map(lambda job: timed_save(*job), jobs)) == [(1, True)] * 3
