"""Clutter, odd bit depths, damage, loops and huge values: each gets the right result or a short error."""

import io
import json
import os
import shutil
import struct
import zlib

import numpy as np
import pytest
import train
import yaml
from PIL import Image
from stylegan2.config import read_preset
from stylegan2.data import open_dataset, read_image
from stylegan2.errors import InputError

pytestmark = pytest.mark.slow

LONG = "a" * 30_000
DIGITS = "9" * 5000
RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def encoded(image, format="PNG", **options):
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@pytest.fixture
def data(tmp_path):
    put(tmp_path / "data/cats/a.png", encoded(Image.new("L", (8, 8), 200)))
    return tmp_path / "data"


def names(root):
    return [entry.name for entry in open_dataset(str(root)).source.entries]


def warnings(root):
    return "\n".join(open_dataset(str(root)).source.warnings)


def refusal(*options):
    with pytest.raises(SystemExit) as stop:
        train.main(["--outdir", "unused", "--cpu", "--dry-run", *map(str, options)])
    assert len(str(stop.value)) < 1000
    return str(stop.value)


CLUTTER = [
    "cats/@eaDir/a.png/SYNOPHOTO_THUMB_M.jpg",
    "cats/@eaDir/a.png/other.jpg",
    "#recycle/a.png",
    "#snapshot/GMT+01/a.png",
    "@Recycle/a.png",
    "@Recently-Snapshot/a.png",
    "cats/.@__thumb/a.png",
    "cats/@__thumb/a.png",
    "$Recycle.Bin/S-1-5/$R1.png",
    "RECYCLER/a.png",
    "System Volume Information/a.png",
    "lost+found/#12",
    ".Trash-1000/files/a.png",
    "Network Trash Folder/a.png",
    "Catalog Previews.lrdata/0/a",
    "cats/CaptureOne/Cache/Thumbnails/a.cot",
    "cats/MVI_1.THM",
    "cats/@thumbnail/a.png",
    "anna/files_trashbin/files/a.png.d1700000000",
    "Mine.photoslibrary/resources/derivatives/a.jpeg",
]


def test_thumbnails_and_trash_are_not_trained_on(data):
    kept = ["@handle/a.png", "Mine.photoslibrary/originals/0/a.jpeg", "recycled/a.png", "trash/a.png"]
    for name in CLUTTER + kept:
        put(data / name, (data / "cats/a.png").read_bytes())
    archive = shutil.make_archive(str(data.parent / "packed"), "zip", data)
    assert names(data) == names(archive) == sorted([*kept, "cats/a.png"])
    assert names(data / "Mine.photoslibrary") == ["originals/0/a.jpeg"]
    assert "trash/a.png: trained on, though the folder's name suggests" in warnings(data)


def deep_png(values):
    """Pillow writes no 16-bit colour."""

    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def deep_tiff(values, order, deflated=False):
    body = values.astype(f"{order}u2").tobytes()
    body = zlib.compress(body) if deflated else body
    tags = {256: 8, 257: 8, 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 122, 277: 3, 278: 8, 279: len(body)}
    directory = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    return (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 9) + directory + bytes(4) + body


def coloured(values):
    return np.stack([values, values.T, values[::-1]], 2)


CONTAINERS = {
    "16-bit TIFF": lambda values: encoded(Image.fromarray(values.astype(np.uint16)), "TIFF"),
    "16-bit PNG": lambda values: encoded(Image.fromarray(values.astype(np.uint16))),
    "32-bit TIFF": lambda values: encoded(Image.fromarray(values.astype(np.int32)), "TIFF"),
    "float TIFF": lambda values: encoded(Image.fromarray(values.astype(np.float32)), "TIFF"),
    "colour PNG": lambda values: deep_png(coloured(values)),
    "colour TIFF": lambda values: deep_tiff(coloured(values), "<"),
    "colour TIFF, big-endian": lambda values: deep_tiff(coloured(values), ">"),
    "colour TIFF, deflated": lambda values: deep_tiff(coloured(values), ">", deflated=True),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_values_are_scaled_by_the_bits_that_the_whole_set_fills(tmp_path, container):
    for bits in (8, 10, 12, 14, 16):
        folder, white = tmp_path / str(bits), 2**bits - 1
        for name, exposure in (("bright", 1), ("dark", 0.1)):
            put(folder / name, CONTAINERS[container]((RAMP * exposure * white).round()))
        dataset = open_dataset(str(folder))
        expected = 255 * (coloured(RAMP).transpose(2, 0, 1) if "colour" in container else RAMP[None])
        np.testing.assert_allclose(dataset[0], expected, atol=1)
        np.testing.assert_allclose(dataset[1], expected * 0.1, atol=1)
        np.testing.assert_allclose(read_image(folder / "bright", 8, dataset.channels), expected, atol=1)
        if bits > 8:
            assert (f"{white:,} is taken as white" in warnings(folder)) == (bits < 16)


def test_images_that_stay_nearly_black_are_named(tmp_path):
    for name, white in (("full.tif", 65535), ("twelve.tif", 4095)):
        put(tmp_path / name, CONTAINERS["16-bit TIFF"](RAMP * white))
    assert "twelve.tif: nearly black" in warnings(tmp_path)
    put(tmp_path / "mask.png", encoded(Image.fromarray(RAMP.round().astype(np.uint8))))
    assert "mask.png and 1 more: nearly black" in warnings(tmp_path)


def test_a_hot_pixel_does_not_hide_that_an_image_is_nearly_black(tmp_path):
    values = np.tile(RAMP * 4095, (4, 4))
    values[0, 0] = 65535
    put(tmp_path / "hot.tif", CONTAINERS["16-bit TIFF"](values))
    assert "hot.tif: nearly black" in warnings(tmp_path)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "TIFF", "WEBP", "BMP"])
def test_a_damaged_image_is_named_whatever_it_is_called(data, format):
    whole = encoded(Image.effect_noise((64, 64), 50), format)
    put(data / "half", whole[: len(whole) // 2])
    put(data / "header.2024", whole[:14])
    put(data / "photo.jpg.part", whole[: len(whole) // 2])
    with pytest.raises(InputError, match=r"data/half: .*\n.*data/header\.2024: .*\n.*data/photo\.jpg\.part: "):
        open_dataset(str(data))


def test_other_files_are_skipped_with_a_word(data):
    put(data / "film.mp4", b"\0\0\0\x18ftypmp42")
    put(data / "raw.NEF", encoded(Image.new("RGB", (8, 8)), "TIFF"))
    put(data / "readme.txt", b"BMW photos")
    os.mkfifo(data / ".pipe")
    (data / "pipe").symlink_to(".pipe")
    assert names(data) == ["cats/a.png"]
    assert "film.mp4 and 1 more: skipped" in warnings(data)


def test_links_between_folders_repeat_no_image(data):
    put(data / "dogs/b.png", (data / "cats/a.png").read_bytes())
    put(data.parent / "outside/c.png", (data / "cats/a.png").read_bytes())
    put(data.parent / "unrelated.png", (data / "cats/a.png").read_bytes())
    links = {
        "cats/dogs": "../dogs",
        "dogs/cats": "../cats",
        "alias": "cats",
        "here": ".",
        "up": "..",
        "x": "../outside",
    }
    for name, target in links.items():
        (data / name).symlink_to(target)
    assert names(data) == ["cats/a.png", "dogs/b.png", "x/c.png"]


@pytest.mark.parametrize("target", ["latest", "gone"])
def test_a_broken_link_that_is_not_called_an_image_is_skipped_with_a_word(data, target):
    (data / "latest").symlink_to(target)
    assert names(data) == ["cats/a.png"]
    assert "data/latest: skipped" in warnings(data)


@pytest.mark.parametrize("name", ["loop.png", "loop.zip", "dataset.json"])
def test_a_link_to_itself_in_the_data_is_named(data, name):
    (data / name).symlink_to(name)
    assert f"data/{name}" in refusal("--data", data, "--cond")


@pytest.mark.parametrize("option", ["--data", "--cfg", "--init", "--resume"])
def test_a_path_that_leads_nowhere_is_named(data, option):
    (loop := data.parent / "loop").symlink_to("loop")
    assert str(loop) in refusal("--data", data, option, loop)
    assert "aaaa" in refusal("--data", data, option, LONG)


def test_folders_may_be_nested_deeper_than_python_recurses(data):
    folders = (
        [data.joinpath(*"d" * depth) for depth in range(1, 1100)] if os.uname().sysname == "Linux" else [data / "d"]
    )
    for folder in folders:
        folder.mkdir()
    try:
        shutil.copy(data / "cats/a.png", folders[-1] / "a.png")
        assert len(names(data)) == 2
    finally:  # `rmtree` recurses
        (folders[-1] / "a.png").unlink()
        for folder in reversed(folders):
            folder.rmdir()


def labelled(*labels):
    return '{"labels": [' + ", ".join(f'["cats/a.png", {label}]' for label in labels) + "]}"


LABEL_FILES = {
    "past float32": (labelled("[1e300]"), "between -1e15 and 1e15"),
    "square past float32": (labelled("[0, -1e30]"), "between -1e15 and 1e15"),
    "below float32": (labelled("[1e-300, 0]"), "rounds them to 0"),
    "not a number": (labelled("[1, NaN]"), "between -1e15 and 1e15"),
    "digits": (labelled(DIGITS), '"cats/a.png" is too large'),
    "quoted digits": (labelled(f'"{DIGITS}"'), '"cats/a.png" is too large'),
    "digits in a vector": (labelled(f"[{DIGITS[:400]}]"), "between -1e15 and 1e15"),
    "deep": ("[" * 200_000, "nested too deeply"),
    "deep label": (labelled("[" * 500 + "]" * 500), "Use a whole number"),
    "long names": (labelled(f'"{LONG}"', f'"b{LONG}"'), "two labels"),
    "long vectors": (labelled([0] * 9999, [1] * 9999), "two labels"),
    "long path": (json.dumps({"labels": [["\n" * 9999, -1]]}), "is -1"),
    "half a surrogate pair": (json.dumps({"labels": [["\ud800", 0]]}), "no label"),
    "repeated key": ('{"labels": {"cats/a.png": 0, "cats/a.png": 1}}', "twice"),
}


@pytest.mark.parametrize("case", LABEL_FILES)
def test_a_bad_label_file_gets_a_short_error_that_names_it(data, case):
    text, words = LABEL_FILES[case]
    (data / "dataset.json").write_text(text)
    message = refusal("--data", data, "--cond")
    assert "dataset.json" in message and words in message


def test_a_vector_may_hold_tiny_numbers_beside_others(data):
    (data / "dataset.json").write_text(labelled("[1e-300, 1e15]"))
    assert open_dataset(str(data), labels="file").labels(np.array([0])).tolist() == [[0, np.float32(1e15)]]


BOMB = ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(30))
MERGES = ", ".join(f"&m{n + 1} {{<<: [{', '.join([f'*m{n}'] * 9)}]}}" for n in range(30))
SETTINGS = {
    "alias bomb": (f"batch: [&a0 1, {BOMB}]", "can't be a list"),
    "alias of the whole": ("&a {batch: *a}", "can't be a list"),
    "deep merges": ("{<<: " * 10_000, "can't be a list"),
    "merge bomb": (f"<<: [&m0 {{x: 1}}, {MERGES}]", "not a setting"),
    "deep": ("batch: " + "[" * 20_000, "can't be a list"),
    "deep from the top": ("- " * 20_000, "can't be a list"),
    "digits": (f"batch: {DIGITS}", "can't be read"),
    "hexadecimal digits": (f"lr: 0x{DIGITS}", "more than 30 digits"),
    "huge": ("kimg: 1e308", "at most"),
    "endless": ("mapping_layers: 1000000000", "at most 1000"),
    "huge resolution": (f"resolution: {2**70}", "power of two"),
    "no date": ("cfg: 2024-13-45", "can't be read"),
    "tag": ("mirror: !!bool maybe", "can't be read"),
    "time of day": ("snap: 1:30", "Use a number"),
    "point or thousands": ("batch: 1.000", "whole number"),
    "long value": (f"aug: {LONG}", "one of ada"),
    "long key": (f"? {LONG}\n: 1", "not a setting"),
    "long alias": (f"lr: *{LONG}", "not valid YAML"),
    "escape": ('cfg: "\\UFFFFFFFF"', "not valid YAML"),
    "no-break space": ("lr:\xa01\nbatch: 2", "no-break spaces"),
    "no value": ("aug:", "aug is empty"),
    "large": ("#" * 70_000, "larger than 64 KiB"),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_a_bad_settings_file_gets_a_short_error_that_names_it(data, tmp_path, case):
    text, words = SETTINGS[case]
    (tmp_path / "mine.yaml").write_text(text, "utf-8")
    message = refusal("--data", data, "--cfg", tmp_path / "mine.yaml")
    assert "mine.yaml" in message and words in message


@pytest.mark.parametrize(
    "text",
    [
        "<<: {batch: 8, seed: 1}\nseed: 2",
        "seed: 2\n<<: [{batch: 8, seed: 1}, {<<: {kimg: 5}, batch: 16, snap: 3}]",
        "&a {<<: *a, batch: 8}",
    ],
)
def test_merged_settings_mean_what_they_do_in_yaml(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    assert read_preset(str(tmp_path / "mine.yaml")) == yaml.safe_load(text)


def test_settings_are_read_as_people_mean_them(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(
        "batch: 032\nseed: '7'\nkimg: 1\nkimg: 2\nkimg: 25_000\nlr: &x 2e-3\ngamma: *x\naug: ADA"
    )
    expected = {"batch": 32, "seed": 7, "kimg": 25000, "lr": 0.002, "gamma": 0.002, "aug": "ada"}
    assert read_preset(str(tmp_path / "mine.yaml")) == expected
    (warning,) = capsys.readouterr().err.splitlines()
    assert "line 5: kimg is set again" in warning
