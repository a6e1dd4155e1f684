"""A manifest that is wrong or beyond a limit is refused by every reader, and no save writes one."""

import contextlib
import io
import os
import re
import zipfile
from unittest import mock

import pytest
import torch
import xxhash
from small_checkpoints import NUMEL, edit_manifest, leftovers, save, step_of

from gan_zero import CheckpointError, load_metadata, load_weights
from gan_zero.checkpoint import Piece, Reader, Snapshot, Writer, is_checkpoint, manifest
from gan_zero.cli import main
from gan_zero.comm.group import Group


def assert_refused_everywhere(path, message):
    for read in (Reader, load_weights, load_metadata):
        with pytest.raises(CheckpointError, match=message):
            read(path)
    for command in (["inspect"], ["verify", "--quiet"], ["export", str(path.with_name("out.safetensors"))]):
        assert re.search(message, failure_of(command[0], path, *command[1:]))


def failure_of(*arguments):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        assert main(list(map(str, arguments))) == 1
    assert len(errors.getvalue()) < 1500
    return errors.getvalue()


def add_empty(shape, key="y"):
    return lambda body: body["tensors"].update({key: {"shape": shape, "dtype": "float32", "fragments": []}})


def repeat_fragment(body):
    [[_, _, file, offset]] = (tensor := body["tensors"]["x"])["fragments"]
    tensor.update(shape=[50, NUMEL], fragments=[[index * NUMEL, NUMEL, file, offset] for index in range(50)])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda body: body.update(version=2, tensors=None), "format 2.*Upgrade"),
        (lambda body: body.update(directory=".."), "not a shard directory inside"),
        (lambda body: body["files"].update({"../x": {"size": 0, "checksums": []}}), "not a file inside"),
        (lambda body: body["files"].update({"/x": {"size": 0, "checksums": []}}), "not a file inside"),
        (lambda body: body["sections"].update(step="../x"), "not a file inside"),
        (lambda body: body["tensors"]["x"].update(fragments=[[0, NUMEL, "../x", 0]]), "not inside"),
        (lambda body: body["tensors"]["x"].update(shape=[NUMEL + 1]), "missing"),
        (lambda body: body["tensors"]["x"].update(shape=[-1]), "not a whole number"),
        (lambda body: body["tensors"]["x"].update(dtype="load"), "dtype load"),
        (lambda body: body.update(chunk_bytes=0), "chunk size"),
        (lambda body: body.pop("files"), "no entry 'files'"),
        (lambda body: body.update(world_size=0, rank_states=[]), "state of 0 ranks"),
        (lambda body: body.update(world_size=10**30), r"below 2\*\*63"),
        (lambda body: body.update(directory="\x1b[2J" * 10**5), r"\\x1b\[2J"),
        (lambda body: body["files"].update({"x" * 256: {"size": 0, "checksums": []}}), "not a file inside"),
        (lambda body: body["files"]["rank-0.pt"].update(size=2**62), "wrong number of checksums"),
        (lambda body: body["tensors"]["x"].update(dtype="qint32"), "quantized"),
        (lambda body: body["tensors"]["x"]["fragments"].append([NUMEL, 0, "rank-0.pt", 0]), "is empty"),
        (lambda body: body["tensors"].update(y=body["tensors"]["x"]), '"x" and "y" overlap'),
        (repeat_fragment, '"x" and "x" overlap'),
        (add_empty([0, 1e30]), "not a whole number"),
        (add_empty([0, 10**30]), r"below 2\*\*63"),
        (add_empty([0, 2**40, 2**40]), "too large for torch"),
        (add_empty([2**62] * 10**4), "10,000 dimensions, and the limit is 64"),
        (add_empty([0], key="y" * 4097), "4,097 characters, and the limit is 4,096"),
    ],
)
def test_a_bad_manifest_is_refused(tmp_path, edit, message):
    save(tmp_path / "c", 1)
    edit_manifest(tmp_path / "c", edit)
    assert_refused_everywhere(tmp_path / "c", message)


def test_a_manifest_that_is_wrong_but_well_formed_fails_its_checksum(tmp_path):
    save(tmp_path / "c", 1)
    edit_manifest(tmp_path / "c", lambda body: body["tensors"]["x"].update(dtype="int32"), sign=False)
    with pytest.raises(CheckpointError, match="checksum does not match"):
        Reader(tmp_path / "c")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: os.truncate(file, 20 * 10**9), "20,000,000,000 bytes, and the limit"),
        (lambda file: os.truncate(file, 2**30), "is zero"),
        (lambda file: file.write_text("[" * 10**6), "nested too deeply"),
        (lambda file: file.write_text(f'{{"version": {"9" * 10**6}}}'), "thousands of digits"),
        (lambda file: file.write_bytes(b"\xff" * 9), "is damaged"),
    ],
)
def test_a_file_that_is_no_manifest_is_refused_and_can_be_saved_over(tmp_path, damage, message):
    save(path := tmp_path / "c", 1)
    damage(path / "manifest.json")
    assert_refused_everywhere(path, message)
    save(path, 2)
    assert step_of(path) == 2 and not leftovers(path)


@pytest.mark.parametrize(("name", "message"), [("manifest.json", "not a checkpoint"), ("rank-0.pt", "not a regular")])
def test_a_pipe_is_not_waited_for(tmp_path, name, message):
    save(path := tmp_path / "c", 1)
    edit_manifest(path, lambda body: body["files"].update({"rank-0.pt": {"size": 0, "checksums": []}}))
    (file := next(path.rglob(name))).unlink()
    os.mkfifo(file)
    assert is_checkpoint(path) == (name != "manifest.json")
    assert_refused_everywhere(path, message)


def replace_file(path, name, data):
    next(path.rglob(name)).write_bytes(data)
    entry = {"size": len(data), "checksums": [xxhash.xxh3_64_hexdigest(data)]}
    edit_manifest(path, lambda body: body["files"].update({name: entry}))


def test_a_shards_header_has_no_say(tmp_path):
    save(path := tmp_path / "c", 1)
    file = next(path.rglob("*.safetensors"))
    file.write_bytes(data := (2**62).to_bytes(8, "little") + file.read_bytes()[8:])
    assert "fail their checksum" in failure_of("verify", path, "--quiet")
    replace_file(path, file.name, data)
    assert step_of(path) == 1


def test_a_state_file_that_unpacks_to_more_than_its_size_is_refused(tmp_path):
    save(path := tmp_path / "c", 1)
    torch.save(torch.zeros(10**5), plain := io.BytesIO())
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    replace_file(path, "state-0.pt", packed.getvalue())
    with pytest.raises(CheckpointError, match="unpacks to more than"):
        Reader(path).state("step")


@pytest.mark.parametrize("section", ["model", "players", "trainer"])
def test_a_section_that_names_the_wrong_file_is_refused(tmp_path, section):
    save(path := tmp_path / "c", 1)
    edit_manifest(path, lambda body: body["sections"].update({section: "state-0.pt"}))
    with pytest.raises(CheckpointError, match=f'does not hold the section "{section}"'):
        Reader(path).state(section)


def test_a_tensor_that_memory_cannot_hold_is_named(tmp_path):
    save(tmp_path / "c", 1)
    reader = Reader(tmp_path / "c")
    full = mock.patch("torch.empty", side_effect=RuntimeError("can't allocate memory"))
    with full, pytest.raises(CheckpointError, match=r'not enough memory for the 4\.0 kB of "x"'):
        reader.read("x")


@pytest.mark.parametrize(
    ("key", "shape", "limit"),
    [("x" * 4096, (1,) * 64, None), ("x" * 4097, (1,), "4,096"), ("x", (1,) * 65, "64")],
    ids=["at the limits", "name", "dimensions"],
)
def test_a_save_has_the_limits_of_a_load(tmp_path, key, shape, limit):
    with pytest.raises(CheckpointError, match=f"limit is {limit}") if limit else contextlib.nullcontext():
        Writer(Group()).save(tmp_path / "c", Snapshot([Piece(key, shape, 0, torch.ones(1))]))
    assert not os.listdir(tmp_path) if limit else Reader(tmp_path / "c").read(key).shape == shape


def test_a_dtype_that_torch_cannot_copy_comes_back(tmp_path):
    data = torch.arange(5, dtype=torch.uint8)
    Writer(Group()).save(tmp_path / "c", Snapshot([Piece("x", (5,), 0, data.view(torch.uint4))]))
    assert torch.equal(Reader(tmp_path / "c").read("x").view(torch.uint8), data)


def test_a_save_whose_manifest_is_too_large_keeps_the_old_checkpoint(tmp_path):
    save(path := tmp_path / "c", 1)
    with mock.patch.object(manifest, "MAX_MANIFEST_BYTES", (path / "manifest.json").stat().st_size):
        with pytest.raises(CheckpointError, match="the manifest would have"):
            save(path, 2, numel=10 * NUMEL)
        assert step_of(path) == 1 and not leftovers(path)


def test_a_manifest_of_thousands_of_ranks_and_tensors_opens(tmp_path):
    def enlarge(body, ranks=4096, tensors=12_000):
        shards = [f"rank-{rank}-0.safetensors" for rank in range(ranks)]
        body["files"] |= {name: {"size": 2**24, "checksums": ["0" * 16] * 16} for name in shards}
        body |= {"world_size": ranks, "rank_states": ["rank-0.pt"] * ranks}
        split = [[rank * 2**20, 2**20, name, 2**20] for rank, name in enumerate(shards)]
        body["tensors"] = {"split": {"shape": [ranks, 2**20], "dtype": "float32", "fragments": split}} | {
            f"t{index}": {"shape": [2], "dtype": "float32", "fragments": [[0, 2, shards[index % ranks], 8 * index]]}
            for index in range(tensors)
        }

    save(tmp_path / "c", 1)
    edit_manifest(tmp_path / "c", enlarge)
    reader = Reader(tmp_path / "c", check_files=False)
    assert (reader.world_size, len(reader.tensors), reader.tensors["split"].nbytes) == (4096, 12_001, 2**34)
