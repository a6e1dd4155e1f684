"""Checkpoints on a real S3 server, and on fsspec's other file systems. test_store_commit.py has the commit."""

# ruff: noqa: F811  (the fixtures are imported)

import contextlib
import importlib
import itertools
import os
import signal
import socket
import sys
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
from s3_server import Store, downloaded, requests, s3, s3_server  # noqa: F401
from small_checkpoints import error_of, save, spare_objects, step_of

from gan_zero import CheckpointError, GANZero, load_metadata, load_weights
from gan_zero.checkpoint import Piece, Reader, Snapshot, Writer, remove
from gan_zero.cli import main
from gan_zero.comm.group import Group

pytestmark = pytest.mark.slow

MB = 2**20
CHANGES = ("put_object", "delete_object")


def at_change(point, action):
    """Do `action` just before this process's `point`th change to the store."""
    counter = itertools.count()
    return requests(lambda method, _: action() if method in CHANGES and next(counter) == point else None)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train(stage, steps, *, resume=None, save_to=None, **options):
    """Returns the weights. All ranks have the same batches, so stage `None` is plain torch's result on any number."""
    torch.manual_seed(1 if resume else 0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    zero = None if stage is None else GANZero(model, {"critic": optimizer}, stage=stage, **options)
    for step in range(zero.load(resume)["steps"] if resume else 0, steps):
        with zero.phase("critic") if zero else contextlib.nullcontext():
            optimizer.zero_grad()
            loss = model(torch.arange(6.0).view(2, 3).add(step).sin()).square().mean()
            zero.backward(loss) if zero else loss.backward()
            optimizer.step()
    if zero is None:
        return model.state_dict()
    zero.save(save_to, {"steps": steps})
    zero.close()
    return load_weights(save_to)


def test_a_run_resumes_from_a_store_on_other_ranks_with_the_result_of_plain_torch(ranks, s3, capsys, tmp_path):
    def start():
        with requests() as seen:
            train(2, 2, save_to=path, async_save=True)
        return [each["Key"].rpartition("/")[2] for method, each in seen if method == "put_object"]

    path = f"{s3.url}/run[1]/last.ckpt"  # Not a pattern.
    first, second = ranks(2).run(s3.run, start)
    assert sorted(second) == ["rank-1-0.safetensors", "rank-1.json", "rank-1.pt"]
    assert "rank-0-0.safetensors" in first and first[-1] == "manifest.json"
    (weights,) = ranks(1).run(s3.run, train, 3, 4, resume=path, save_to=path)
    torch.testing.assert_close(weights, train(None, 4))
    assert load_metadata(path) == {"extra": {"steps": 4}} and not spare_objects(s3, path)

    assert main(["inspect", path]) == main(["verify", "--quiet", path]) == 0
    assert f"{path} is intact" in capsys.readouterr().out
    for output in (str(tmp_path / "weights.pt"), f"{s3.url}/weights.pt"):
        assert [main(["export", "--quiet", path, output, *force]) for force in ([], [], ["--force"])] == [0, 1, 0]
        with fsspec.open(output) as file:
            torch.testing.assert_close(torch.load(file), weights, rtol=0, atol=0)
    assert main(["export", "--quiet", "--ema", path, f"{s3.url}/none.pt"]) == 1 and "none.pt" not in s3.objects()


def test_a_checkpoint_can_be_copied_between_a_disk_and_a_store(s3, tmp_path):
    save(tmp_path / "up", 1)
    s3.fs.put(str(tmp_path / "up"), f"{s3.url}/up", recursive=True)
    save(f"{s3.url}/down", 2)
    s3.fs.get(f"{s3.url}/down", str(tmp_path / "down"), recursive=True)
    assert (step_of(f"{s3.url}/up/"), step_of(tmp_path / "down")) == (1, 2)


def test_a_doubled_slash_counts_as_one_and_other_characters_are_kept(s3):
    save(f"{s3.url}//./é %2F+?#/last.ckpt", 1)
    assert step_of(path := f"{s3.url}/é %2F+?#/last.ckpt") == 1 and not spare_objects(s3, path)


def test_a_rank_downloads_its_own_ranges_in_few_requests(s3):
    values = torch.randn(12 * MB)  # 48 MiB, which is two files.
    small = [Piece(f"small {i}", (MB // 16,), 0, each) for i, each in enumerate(values.split(MB // 16))]
    with requests() as seen:
        Writer(Group()).save(f"{s3.url}/large", Snapshot([Piece("x", values.shape, 0, values)]))
    assert "create_multipart_upload" not in dict(seen)
    Writer(Group()).save(f"{s3.url}/small", Snapshot(small))

    with requests() as seen:
        reader = Reader(f"{s3.url}/large")
    assert len(seen) <= 5
    with requests() as seen:
        reader.read_into("x", 3 * MB, quarter := torch.empty(3 * MB))
    assert torch.equal(quarter, values[3 * MB : 6 * MB])
    assert len(seen) == 2 and sum(downloaded(seen)) == 13 * MB  # The 1 MiB chunks that overlap its 12 MiB.

    reader = Reader(f"{s3.url}/small")
    with requests() as seen:
        assert all(torch.equal(reader.read(piece.key), piece.data) for piece in small)
    assert len(small) == 192 and len(seen) <= 20 and sum(downloaded(seen)) <= 48.1 * MB
    reader = Reader(f"{s3.url}/small")
    with requests() as seen:
        assert all(torch.equal(reader.read(piece.key), piece.data) for piece in small[1::16])
    assert downloaded(seen) == [MB] * 12


def test_a_damaged_chunk_that_is_read_ahead_fails_only_the_tensor_that_is_in_it(s3):
    pieces = [Piece(f"t{i:02}", (MB // 4,), 0, torch.randn(MB // 4)) for i in range(16)]  # A chunk each.
    Writer(Group()).save(path := f"{s3.url}/last.ckpt", Snapshot(pieces))
    shard = next(str(file) for file in Reader(path).files if "safetensors" in file.name)
    data = bytearray(s3.fs.cat_file(shard))
    data[11 * MB + MB // 2] ^= 1
    s3.fs.pipe_file(shard, bytes(data))
    reader = Reader(path)
    with requests() as seen:
        assert all(torch.equal(reader.read(piece.key), piece.data) for piece in pieces[:10])
    assert sum(downloaded(seen)) >= 12 * MB  # So the damaged chunk has come too.
    with pytest.raises(CheckpointError, match='"t11", fail their checksum'):
        reader.read("t11")


def test_a_rank_killed_while_it_uploads_fails_the_others_and_the_next_save_clears_up(ranks, s3):
    def work():
        save(path, 1)
        with at_change(1, die) if dist.get_rank() else contextlib.nullcontext():
            return error_of(save, path, 2)

    path = f"{s3.url}/last.ckpt"
    first, second = ranks(2).outcomes(s3.run, work)
    assert second.died and "rank 1" in str(first.value).lower()
    assert step_of(path) == 1 and spare_objects(s3, path)
    save(path, 3)
    assert step_of(path) == 3 and not spare_objects(s3, path)


def test_an_error_of_the_store_on_one_rank_is_raised_on_all_and_keeps_a_checkpoint(ranks, s3):
    def refuse():
        raise RuntimeError("out of order")

    def work():
        save(path, 1)
        results = []
        with s3.connected(secret="wrong") if dist.get_rank() else contextlib.nullcontext():
            results.append((error_of(save, path, 2), None))
            results.append((error_of(train, 2, 1, resume=path), None))
        for rank, point, background in [(1, 0, False), (1, 2, True), (0, 0, False), (0, 1, False), (0, 6, False)]:
            with at_change(point, refuse) if dist.get_rank() == rank else contextlib.nullcontext():
                results.append((error_of(save, path, 2, background=background), step_of(path)))
        return results

    path = f"{s3.url}/last.ckpt"
    for results in ranks(2).run(s3.run, work, timeout=120):
        assert all(path in str(error) and "Forbidden" in str(error) for error, _ in results[:2]), results
        assert all("out of order" in str(error) and step == 1 for error, step in results[2:]), results


def test_a_download_that_fails_on_one_rank_at_any_point_of_a_load_raises_on_all(ranks, s3):
    def work():
        def refuse(method, _):
            if method == "get_object" and dist.get_rank() == 1 and next(counter) == len(errors):
                raise RuntimeError("out of order")

        errors = []
        model = torch.nn.Linear(3, 4)
        zero = GANZero(model, {"critic": torch.optim.Adam(model.parameters())}, stage=2)
        zero.ema("", decay=0.5)
        zero.run({"phases": [{"name": "critic"}]}, {"critic": lambda batch: model(batch).sum()}, torch.ones(3))
        zero.save(s3.url)
        while not errors or "out of order" in str(errors[-1]):
            counter = itertools.count()
            with requests(refuse):
                errors.append(error_of(zero.load, s3.url))
        zero.close()
        return errors

    for found in ranks(2).run(s3.run, work, timeout=120):
        assert len(found) > 6 and found[-1] is None, found


def test_no_cached_listing_hides_a_change(s3):
    users, path = fsspec.filesystem("s3"), f"{s3.url}/last.ckpt"
    save(f"{s3.url}/first.ckpt", 1)
    users.ls(s3.url)
    assert step_of(path) is None
    for name in s3.objects(f"{s3.url}/first.ckpt"):  # As if by another job.
        s3.fs.cp_file(f"{s3.url}/first.ckpt/{name}", f"{path}/{name}")
    assert not users.exists(path) and step_of(path) == 1
    save(f"{s3.url}/third.ckpt", 3)
    assert users.exists(f"{s3.url}/third.ckpt")


def test_a_reader_notices_damage_and_newer_saves(s3):
    save(path := f"{s3.url}/last.ckpt", 1)
    reader = Reader(path)
    save(path, 2)
    with pytest.raises(CheckpointError, match="A newer save replaced"):
        reader.read("x")
    shard, size = next((str(file), size) for file, size in Reader(path).files.items() if "safetensors" in file.name)
    for damage, message in [
        (lambda: s3.fs.pipe_file(shard, b"x" * size), "fail their checksum"),
        (lambda: s3.fs.pipe_file(shard, b"x"), f"1 bytes instead of {size}"),
        (lambda: s3.fs.rm_file(shard), "is missing"),
        (lambda: s3.fs.pipe_file(f"{path}/manifest.json", b""), "manifest.json is damaged"),
    ]:
        damage()
        with pytest.raises(CheckpointError, match=message):
            step_of(path)
    save(path, 3)
    assert step_of(path) == 3 and not spare_objects(s3, path)


def test_bad_requests_name_the_fix_and_change_nothing(s3):
    save(path := f"{s3.url}/run/last.ckpt", 1)
    s3.fs.pipe({f"{s3.url}/plain.ckpt": b"plain", f"{s3.url}/site/manifest.json": b"{}", f"{path}/notes": b"mine"})
    before = s3.objects()
    for request, message in [
        (lambda: save("s3://missing/last.ckpt", 1), 'The bucket "missing" .* does not exist'),
        (lambda: Reader("s3://missing/last.ckpt"), 'The bucket "missing" .* does not exist'),
        (lambda: save("s3://runs", 1), "is a bucket"),
        (lambda: save(f"{s3.url}/plain.ckpt", 1), "is a file"),
        (lambda: save(f"{s3.url}/site", 1), "which is not ours"),
        (lambda: remove(f"{s3.url}/site"), "not a checkpoint"),
        (lambda: Reader(f"{s3.url}/plain.ckpt"), "is a file"),
        (lambda: Reader(f"{s3.url}/run"), f"Did you mean {path}"),
        (lambda: Reader(f"{s3.url}/nothing"), "no checkpoint at"),
        (lambda: save(f"simplecache::{path}", 1), "the store's own URL"),
        (lambda: save("nonsense://bucket/last.ckpt", 1), "Protocol not known"),
        (lambda: Writer(Group()).link(path, f"{s3.url}/link"), "save_last=True"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            request()
    assert s3.objects() == before and not s3.fs.exists("missing")
    remove(path)
    assert s3.objects(path) == {"notes"}

    registry = importlib.import_module("fsspec.registry")._registry
    without_s3fs = mock.patch.dict(sys.modules, s3fs=None), mock.patch.dict(registry, clear=True)
    with without_s3fs[0], without_s3fs[1], pytest.raises(CheckpointError, match="Install s3fs"):
        save(path, 1)


def test_a_store_that_does_not_answer_is_not_taken_for_an_empty_one():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Ours, and not listening.
        with Store(f"http://127.0.0.1:{closed.getsockname()[1]}").connected() as store:
            store.fs.retries = 1
            with pytest.raises(CheckpointError, match=f"Could not read {store.url}.*Could not connect"):
                step_of(store.url)


@pytest.mark.parametrize("scheme", ["memory", "local"])
def test_other_file_systems_of_fsspec_hold_checkpoints_too(tmp_path, scheme):
    path = f"{scheme}://{tmp_path}/new/folder/last.ckpt"
    save(path, 1)
    save(path, 2, background=True)
    fs, folder = fsspec.url_to_fs(f"{scheme}://{tmp_path}")
    assert step_of(path) == 2 and len(fs.find(folder)) == len(Reader(path).files) + 1
    remove(path)
    assert not fs.find(folder) and not fs.exists(path)
