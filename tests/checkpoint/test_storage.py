"""What is saved comes back, from any layout, with bounded reads and bounded memory."""

import argparse
import itertools
import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from resident_memory import extra_bytes

from gan_zero import CheckpointError
from gan_zero.checkpoint import Piece, Reader, Snapshot, Writer, is_checkpoint, shards
from gan_zero.comm.group import Group

MB = 2**20
DTYPES = [*shards.SAFETENSORS_DTYPES, torch.complex64, torch.complex128]


def whole(key, tensor):
    return Piece(key, tuple(tensor.shape), 0, tensor.reshape(-1))


def save(path, *pieces, background=False, **state):
    writer = Writer(Group())
    writer.save(path, Snapshot(list(pieces), state, {}), background=background)
    writer.wait()
    return Reader(path)


def assorted():
    generator = torch.Generator().manual_seed(0)
    tensors = {str(dtype): (torch.rand(3, 7, generator=generator) * 9).to(dtype) for dtype in DTYPES}
    large = torch.randn(700, 1001, generator=generator)
    return tensors | {"large": large, "scalar": torch.tensor(7), "empty": torch.empty(4, 0), "größe/a@0": large[0]}


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(actual.reshape(-1).view(torch.uint8), expected.reshape(-1).view(torch.uint8))


def save_my_share(path, background):
    rank, size = dist.get_rank(), dist.get_world_size()
    pieces = []
    for key, tensor in assorted().items():
        start, stop = (tensor.numel() * edge // size for edge in (rank, rank + 1))
        pieces.append(Piece(key, tensor.shape, start, tensor.reshape(-1)[start:stop]))
    writer = Writer(Group())
    writer.save(path, Snapshot(pieces, {"who": rank}, {"rng": torch.tensor([rank])}), background=background)
    writer.wait()
    return Reader(path).world_size


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("size", [2, 3])
def test_pieces_from_several_ranks_come_back_whole(ranks, tmp_path, size, background):
    path = tmp_path / "new" / "folders" / "last.ckpt"
    assert ranks(size).run(save_my_share, path, background) == [size] * size
    reader = Reader(path)
    reader.verify()
    assert is_checkpoint(path) and not is_checkpoint(path.parent)
    assert list(reader.tensors) == list(assorted())
    for key, tensor in assorted().items():
        assert reader.tensors[key] == (tensor.shape, tensor.dtype)
        assert_same_bits(reader.read(key), tensor)
    assert (reader.sections, reader.state("who")) == (("who",), 0)
    assert [reader.rank_state(rank)["rng"].item() for rank in range(size)] == list(range(size))
    assert {file for file in path.rglob("*") if file.is_file()} == {path / "manifest.json", *reader.files}


def test_shards_are_bounded_files_that_safetensors_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "FILE_BYTES", MB + 1)
    tensors = assorted()
    reader = save(tmp_path / "c", *(whole(key, tensor) for key, tensor in tensors.items()))
    files = [file for file in reader.files if file.suffix == ".safetensors"]
    assert len(files) == 3 and all(file.stat().st_size < MB + 4096 for file in files)
    entries = {name: data for file in files for name, data in safetensors.torch.load_file(file).items()}
    runs = sorted((int(name.split("@")[1]), data) for name, data in entries.items() if name.startswith("large@"))
    assert torch.equal(torch.cat([data for _, data in runs]), tensors["large"].reshape(-1))
    for dtype in shards.SAFETENSORS_DTYPES:
        assert_same_bits(entries[f"{dtype}@0"], tensors[str(dtype)].reshape(-1))


def test_any_run_of_elements_can_be_read_into_any_dtype(tmp_path):
    values = torch.arange(900_000, dtype=torch.float32)
    edges = [0, 1, 262_000, 262_001, 800_000, 900_000]
    pieces = [Piece("x", (900, 1000), a, values[a:b]) for a, b in itertools.pairwise(edges)]
    reader = save(tmp_path / "c", whole("odd", torch.ones(3, dtype=torch.int8)), *reversed(pieces))
    edge = st.integers(0, len(values)) | st.sampled_from(edges)

    @settings(deadline=None, max_examples=60, database=None)
    @given(edge, edge, st.sampled_from([torch.float32, torch.float64, torch.bfloat16]), st.integers(1, 2))
    def check(a, b, dtype, stride):
        start, stop = sorted((a, b))
        out = torch.zeros((stop - start) * stride, dtype=dtype)[::stride].requires_grad_()
        reader.read_into("x", start, out)
        assert torch.equal(out, values[start:stop].to(dtype))

    check()


@pytest.mark.parametrize("background", [False, True])
def test_views_and_parameters_are_saved_by_value_and_left_alone(tmp_path, background):
    tensors = {
        "strided": torch.arange(20.0)[1::3],
        "expanded": torch.tensor([2.0]).expand(5),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "parameter": torch.nn.Parameter(torch.arange(4.0)),
    }
    reader = save(tmp_path / "c", *(Piece(k, t.shape, 0, t) for k, t in tensors.items()), background=background)
    for key, tensor in tensors.items():
        assert torch.equal(reader.read(key), tensor)
        assert tensor.untyped_storage().resizable()


@pytest.mark.gpu
@pytest.mark.parametrize("background", [False, True])
def test_device_tensors_are_saved_and_read_with_little_device_memory(tmp_path, background):
    values = torch.randn(64 * MB, device="cuda")[::2]
    out = torch.empty(len(values), dtype=torch.float64, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    save(tmp_path / "c", Piece("x", values.shape, 0, values), background=background).read_into("x", 0, out)
    assert torch.cuda.max_memory_allocated() - before <= 64 * MB
    assert torch.equal(out.float(), values)


@pytest.fixture
def chunks_read(monkeypatch):
    seen = []
    original = Reader._read_chunks

    def counting(self, name, indices):
        seen.extend((name, index) for index in indices)
        return original(self, name, indices)

    monkeypatch.setattr(Reader, "_read_chunks", counting)
    return seen


def test_a_read_touches_only_its_own_chunks(tmp_path, chunks_read):
    reader = save(tmp_path / "c", whole("x", torch.zeros(8 * MB, dtype=torch.uint8)))
    reader.read_into("x", 5 * MB, torch.empty(100))
    assert [index for _, index in chunks_read] == [5]


def test_small_tensors_share_their_chunks(tmp_path, chunks_read):
    reader = save(tmp_path / "c", *(whole(f"t{i}", torch.full((500,), float(i))) for i in range(2000)))
    for i in [*range(0, 2000, 2), *range(1, 2000, 2)]:
        assert reader.read(f"t{i}")[-1] == i
    assert len(chunks_read) == len(set(chunks_read))


def test_saving_and_reading_hold_no_copy_of_a_tensor(fresh_ranks, tmp_path):
    def check():
        values = torch.ones(80 * MB)
        halves = whole("contiguous", values[: 40 * MB]), Piece("strided", (40 * MB,), 0, values[::2])
        saving = extra_bytes(lambda: save(tmp_path / "c", *halves))
        return saving, extra_bytes(lambda: Reader(tmp_path / "c").read_into("strided", 0, values[::2]))

    [(saving, reading)] = fresh_ranks(1).run(check)
    assert saving < 100 * MB and reading < 100 * MB  # Each tensor has 160 MB.


def test_an_exotic_object_blocks_only_its_own_section(tmp_path):
    reader = save(tmp_path / "c", whole("x", torch.ones(1)), plain={"lr": 1}, exotic=argparse.Namespace(lr=2))
    assert reader.state("plain") == {"lr": 1} and reader.read("x") == 1
    with pytest.raises(CheckpointError, match=r'"exotic" holds argparse.Namespace.*weights_only=False'):
        reader.state("exotic")
    assert Reader(tmp_path / "c", weights_only=False).state("exotic").lr == 2


ONES = torch.ones(4)


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([Piece("x", (8,), 0, ONES)], 'elements 4 to 8 of "x" are missing'),
        ([Piece("x", (8,), 4, ONES)], 'elements 0 to 4 of "x" are missing'),
        ([Piece("x", (6,), 0, ONES), Piece("x", (6,), 2, ONES)], 'elements 2 to 4 of "x" are given twice'),
        ([Piece("x", (4,), 0, ONES)] * 2, "given twice"),
        ([Piece("x", (8,), 0, ONES), Piece("x", (2, 4), 4, ONES)], "disagree"),
        ([Piece("x", (8,), 0, ONES), Piece("x", (8,), 4, ONES.half())], "disagree"),
        ([Piece("x", (4,), 1, ONES)], "inside the shape"),
        ([Piece("x", (2, 2), 0, ONES.view(2, 2))], "1-D"),
        ([Piece("x", (4,), 0, ONES.to("meta"))], "meta device"),
        ([Piece("x", (4,), 0, ONES.to_sparse())], "sparse"),
    ],
)
def test_pieces_that_do_not_tile_are_refused_and_leave_nothing(tmp_path, pieces, message):
    with pytest.raises(CheckpointError, match=message):
        save(tmp_path / "c", *pieces)
    assert not list(tmp_path.iterdir())


def test_bad_requests_say_what_there_is(tmp_path):
    reader = save(tmp_path / "run" / "c", whole("x", ONES), model=1)
    for request, message in [
        (lambda: reader.read("y"), 'no tensor "y"'),
        (lambda: reader.read_into("x", 1, torch.empty(4)), r"inside the shape \(4,\)"),
        (lambda: reader.state("trainer"), r"It has \['model'\]"),
        (lambda: reader.rank_state(1), "saved by 1 rank"),
        (lambda: Reader(tmp_path / "run"), "Did you mean .*run/c"),
        (lambda: Reader(tmp_path / "nothing"), "no checkpoint at"),
        (lambda: Reader(tmp_path / "run" / "c" / "manifest.json"), "is a file"),
        (lambda: save(tmp_path / "d", hooks=lambda: 0), 'the section "hooks"'),
    ]:
        with pytest.raises(CheckpointError, match=message):
            request()


def test_the_manifest_may_be_reformatted(tmp_path):
    save(tmp_path / "c", whole("x", ONES))
    manifest = tmp_path / "c" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=2, sort_keys=True))
    assert is_checkpoint(tmp_path / "c") and torch.equal(Reader(tmp_path / "c").read("x"), ONES)


def test_the_package_imports_neither_deepspeed_nor_lightning():
    code = "import sys, gan_zero.checkpoint.export; print([m for m in sys.modules if m.startswith(%r)])"
    heavy = ("deepspeed", "lightning", "pytorch_lightning")
    result = subprocess.run([sys.executable, "-c", code % (heavy,)], capture_output=True, text=True, timeout=120)
    assert result.stdout.strip() == "[]", result.stderr
