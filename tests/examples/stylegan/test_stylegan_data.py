"""Data as people keep it, and the order in which it is streamed."""

import gzip
import itertools
import json
import pickle
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from stylegan2.data import open_dataset, training_loader
from stylegan2.errors import InputError

pytestmark = pytest.mark.slow


def write(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def shade(value, size=(8, 8)):
    return Image.new("L", size, value)


def shades(dataset):
    return [int(dataset[index][0, 0, 0]) for index in range(len(dataset))]


def classes(root, origin="file"):
    return open_dataset(str(root), labels=origin).classes.tolist()


@pytest.fixture
def folder(tmp_path):
    for value, name in enumerate(["cats/a.png", "cats/deep/B.PNG", "dogs/é.png"]):
        write(tmp_path / "data" / name, shade(value))
    return tmp_path / "data"


def label(folder, *values, encoding="utf-8"):
    pairs = list(zip(["cats/a.png", "cats/deep/B.PNG", "dogs/é.png"], values, strict=False))
    (folder / "dataset.json").write_text(json.dumps({"labels": pairs}, ensure_ascii=False), encoding)


def test_clutter_is_passed_over_in_folders_and_zips(folder):
    for name in (".hidden.png", ".thumbnails/x.png", "__MACOSX/cats/a.png"):
        write(folder / name, shade(99))
    for name in ("notes.txt", "Thumbs.db", "paper.pdf", "cats/._a.png", "README"):
        (folder / name).write_text("no image")
    write(folder / "dogs/ü", shade(3), format="PNG")
    label(folder, 2, 0, 1)
    archive = shutil.make_archive(str(folder.parent / "packed"), "zip", folder.parent, "data")
    (folder / "cats/loop").symlink_to(folder)
    assert shades(open_dataset(str(folder))) == shades(open_dataset(archive)) == [0, 1, 2, 3]


def test_zips_inside_a_folder_bring_their_own_labels(folder, tmp_path):
    for name, values in (("one", (0, 0, 1)), ("two", (2, 3, 3))):
        label(folder, *values)
        shutil.make_archive(str(tmp_path / "zips" / name), "zip", folder.parent, "data")
    assert classes(tmp_path / "zips") == [0, 0, 1, 2, 3, 3]


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.JPG", Image.new("RGB", (90, 50), (200, 100, 0)), (200, 100, 0)),
        ("a.jpeg", Image.new("CMYK", (9, 9), (0, 255, 255, 0)), (255, 0, 0)),
        ("a.WebP", Image.new("RGB", (5, 7), (128, 128, 128)), (128, 128, 128)),
        ("a.gif", Image.new("RGB", (8, 8), (0, 0, 255)), (0, 0, 255)),
        ("a.bmp", Image.new("1", (8, 8), 1), (255,)),
        ("a.png", Image.new("RGBA", (8, 8), (0, 0, 255, 51)), (204, 204, 255)),
        ("a.png", Image.new("LA", (8, 8), (0, 0)), (255,)),
        ("a.png", Image.new("I;16", (20, 20), 100 * 257), (100,)),
        ("a.pgm", Image.new("I;16", (8, 8), 100 * 257), (100,)),
        ("a.TIFF", Image.new("I;16B", (8, 8), 100 * 257), (100,)),
        ("a.tif", Image.new("F", (8, 8), 0.4), (102,)),
        ("a.tif", Image.new("I", (8, 8), 100), (100,)),
        ("a.tif", Image.new("LAB", (8, 8), (255, 128, 128)), (255, 255, 255)),
    ],
)
def test_formats_and_modes_keep_their_colour(tmp_path, name, image, expected):
    write(tmp_path / name, image)
    pixels = open_dataset(str(tmp_path), resolution=8)[0]
    jpeg_rounding = 1
    torch.testing.assert_close(
        pixels.int(), torch.tensor(expected).int().view(-1, 1, 1).expand(-1, 8, 8), atol=jpeg_rounding, rtol=0
    )


def test_one_colour_image_makes_the_set_colour(folder):
    write(folder / "z.png", Image.new("RGB", (8, 8), "red"))
    dataset = open_dataset(str(folder))
    assert [dataset[index][:, 0, 0].tolist() for index in (2, 3)] == [[2, 2, 2], [255, 0, 0]]


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.tif"])
def test_exif_rotation_comes_before_the_centre_crop(tmp_path, name):
    upright = np.full((96, 32), 128, np.uint8)
    upright[24:48], upright[48:72] = 255, 0
    exif = Image.Exif()
    exif[0x0112] = 6
    write(tmp_path / name, Image.fromarray(np.rot90(upright)), exif=exif)
    pixels = open_dataset(str(tmp_path), resolution=8)[0][0]
    assert pixels[:3].min() > 230
    assert pixels[5:].max() < 25


def test_every_unreadable_image_is_named(folder):
    write(folder / "cut.jpg", Image.effect_noise((200, 200), 50))
    (folder / "cut.jpg").write_bytes((folder / "cut.jpg").read_bytes()[:2000])
    (folder / "dogs/empty.png").touch()
    (folder / "gone.png").symlink_to(folder / "nowhere")
    with pytest.raises(InputError, match=r"(?s)cut\.jpg: .*truncated.*dogs/empty\.png.*gone\.png"):
        open_dataset(str(folder))


def test_values_with_no_known_scale_are_named(folder):
    write(folder / "signed.tif", Image.new("F", (8, 8), -0.5))
    with pytest.raises(InputError, match=r"signed\.tif: its values run from -0\.5"):
        open_dataset(str(folder))


def test_threads_check_a_zip_whose_members_have_timestamps(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for index in range(1000):
            member = zipfile.ZipInfo(f"{index}.png")
            member.extra = struct.pack("<HHBI", 0x5455, 5, 1, 0)
            with archive.open(member, "w") as file:
                Image.effect_noise((32, 32), 50).save(file, "PNG")
    assert len(open_dataset(str(tmp_path / "set.zip"))) == 1000


def test_a_folder_named_digits_is_not_passed_over(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    Path("digits/00000-digits-tiny").mkdir(parents=True)
    assert len(open_dataset("digits")) == 1797
    folder.rename("digits/mine")
    with pytest.raises(InputError, match=r"--data \./digits"):
        open_dataset("digits")
    assert len(open_dataset("./digits")) == 3


def test_only_folders_that_are_read_count_as_part_of_the_data(folder):
    places = folder / "cats/runs", folder / ".runs", folder.parent
    assert [open_dataset(str(folder)).would_include(place) for place in places] == [True, False, False]


def test_an_image_that_breaks_later_is_not_hidden_by_the_cache(folder):
    open_dataset(str(folder))
    (folder / "cats/a.png").write_bytes(b"broken")
    with pytest.raises(InputError, match=r"cats/a\.png"):
        open_dataset(str(folder))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "holds no images"),
        ("missing", "does not exist"),
        ("notes.txt", "not a folder"),
        (".broken.zip", "as a zip"),
    ],
)
def test_data_that_is_no_data_is_named(tmp_path, name, message):
    for file in ("notes.txt", ".broken.zip"):
        (tmp_path / file).write_text("text")
    with pytest.raises(InputError, match=f"{tmp_path / name}.* {message}"):
        open_dataset(str(tmp_path / name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("values", [(2, 0, 1), (2.0, "0", " 1"), ("zebra", "ant", "bee"), ("Nan", "911", "Infinity")])
def test_classes_become_one_hot(folder, values, encoding):
    label(folder, *values, encoding=encoding)
    assert open_dataset(str(folder), labels="file").labels(np.arange(3)).tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0]]


def test_lists_become_vectors(folder):
    label(folder, [0.5, 1], [2, 3], [4, 5])
    assert open_dataset(str(folder), labels="file").labels(np.array([2, 0])).tolist() == [[4, 5], [0.5, 1]]


def test_label_paths_may_come_from_windows_or_macos(folder):
    pairs = [["./cats/a.png", 1], ["cats\\deep\\B.PNG", 0], ["dogs/e\u0301.png", 2], ["deleted.png", 7]]
    (folder / "dataset.json").write_text(json.dumps({"labels": pairs}))
    assert classes(folder) == [1, 0, 2]


def test_zip_names_may_be_utf8_without_the_flag(folder, tmp_path):
    label(folder, 1, 0, 2)
    (folder / "dogs/é.png").rename(folder / "dogs/XX.png")
    archive = Path(shutil.make_archive(str(tmp_path / "packed"), "zip", folder))
    archive.write_bytes(archive.read_bytes().replace(b"XX.png", "é.png".encode()))
    assert classes(archive) == [1, 0, 2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((0, 1), r"no label(?s:.*)dogs/é\.png"),
        ((0, None, 1), r"no label(?s:.*)B\.PNG"),
        ((0, -1, 1), r'B\.PNG" is -1'),
        ((0, 1.5, 1), r'B\.PNG" is 1\.5'),
        ((0, [1], 1), "one kind"),
        (([0], [1, 2], [1]), "a list of 2"),
        (("cat", "Cat", "dog"), "Spell them alike"),
    ],
)
def test_bad_labels_are_named(folder, values, message):
    label(folder, *values)
    with pytest.raises(InputError, match=message):
        classes(folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"labels": null}', "null"),
        ("{\n,}", "line 2"),
        ("[]", 'no "labels"'),
        ('{"labels": [["a", 0], ["a", 1]]}', "two labels"),
    ],
)
def test_bad_label_files_matter_only_to_conditional_runs(folder, text, message):
    (folder / "dataset.json").write_text(text)
    assert open_dataset(str(folder)).label_dim == 0
    with pytest.raises(InputError, match=message):
        classes(folder)


def test_folders_are_classes_only_when_asked(folder):
    with pytest.raises(InputError, match="--labels folders"):
        classes(folder)
    assert classes(folder, "folders") == classes(folder.parent, "folders") == [0, 0, 1]
    write(folder / "loose.png", shade(0))
    with pytest.raises(InputError, match=r"loose\.png"):
        classes(folder, "folders")


def test_train_and_val_are_not_classes(tmp_path):
    for name in ("Val/cat", "Val/dog", "train/cat", "train/dog", "train/eel"):
        write(tmp_path / name / "a.png", shade(0))
    assert classes(tmp_path, "folders") == [0, 1, 0, 1, 2]


def test_a_label_file_that_is_gone_is_named(folder):
    (folder / "dataset.json").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"dataset\.json can't be read"):
        classes(folder)


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype(np.uint8).tobytes()
    )


def test_idx_files_are_joined_with_their_labels(tmp_path):
    images = np.arange(5).reshape(5, 1, 1).repeat(28, 1).repeat(28, 2) * 10
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(images[:2]))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images[:2])))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(np.array([3, 1])))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images[2:])))
    with pytest.raises(InputError, match="Put train-labels-idx1-ubyte beside it"):
        classes(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(np.array([0, 2, 2]))))
    dataset = open_dataset(str(tmp_path))
    assert (dataset.resolution, shades(dataset), classes(tmp_path)) == (32, [0, 10, 20, 30, 40], [3, 1, 0, 2, 2])
    assert len(open_dataset(str(tmp_path / "train-images-idx3-ubyte.gz"))) == 3
    assert len(pickle.dumps(dataset)) < images.size
    assert shades(pickle.loads(pickle.dumps(dataset))) == shades(dataset)


@pytest.mark.parametrize(("pack", "message"), [(bytes, "cut short"), (gzip.compress, "damaged")])
def test_idx_file_that_was_cut_short_is_named(tmp_path, pack, message):
    (tmp_path / "x-idx3-ubyte.gz").write_bytes(pack(idx(np.ones((4, 8, 8))))[:-12])
    with pytest.raises(InputError, match=f"x-idx3-ubyte.gz is .*{message}"):
        open_dataset(str(tmp_path))


@pytest.fixture
def numbered(tmp_path):
    """Image i has i + 1 in its top left corner and the class i."""
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for index in range(10):
            image = shade(0)
            image.putpixel((0, 0), index + 1)
            with archive.open(f"{index}/image.png", "w") as file:
                image.save(file, "PNG")
    return open_dataset(str(tmp_path / "set.zip"), labels="folders")


def streamed(dataset, count, *, batch, ranks=1, **options):
    """The images in the order of the whole run, negative if mirrored."""
    loaders = [training_loader(dataset, batch=batch, rank=rank, ranks=ranks, **options) for rank in range(ranks)]
    parts = [part for parts in itertools.islice(zip(*loaders, strict=True), count // batch) for part in parts]
    images = torch.cat([part.images for part in parts]).int()
    numbers = images[:, 0, 0, 0] - images[:, 0, 0, -1]
    assert torch.cat([part.labels for part in parts]).argmax(1).tolist() == (numbers.abs() - 1).tolist()
    return numbers.tolist()


def test_each_pass_is_a_new_shuffle_of_images_and_mirror_images(numbered):
    order = streamed(numbered, 40, batch=8, mirror=True)
    assert sorted(order[:20]) == sorted(order[20:]) == [*range(-10, 0), *range(1, 11)]
    assert order[:20] != order[20:]
    assert order != streamed(numbered, 40, batch=8, mirror=True, seed=1)


def test_order_resumes_with_any_batch_ranks_and_workers(numbered):
    order = streamed(numbered, 36, batch=4)
    assert streamed(numbered, 24, batch=6, ranks=3, start=12) == order[12:]
    assert streamed(numbered, 24, batch=4, start=12, workers=2) == order[12:]


def test_each_phase_gets_its_own_labels_from_the_data(numbered):
    batch = next(iter(training_loader(numbered, batch=64)))
    drawn = [tuple(labels.argmax(1).tolist()) for labels in batch[1:]]
    assert len(set(drawn)) == 4
    assert set(drawn[1] + drawn[2] + drawn[3]) == set(range(10))
