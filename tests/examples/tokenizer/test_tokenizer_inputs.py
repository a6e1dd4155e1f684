"""The tokenizer example's folders, configs and flags as people have them, and using a trained tokenizer."""

import contextlib
import io
import os

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from processes import ROOT
from tokenizer_kit import ARCHITECTURE, TERMS, run, save_config, save_pictures
from vqgan.config import Architecture, Config
from vqgan.images import Pictures, find_pictures, read, split_folder
from vqgan.module import VQGAN
from vqgan.networks import Tokenizer

SHAPE = Architecture(**ARCHITECTURE)


def colours(image):
    """The distinct colours of a tensor, from 0 to 255."""
    return image.add(1).mul(127.5).round().flatten(1).T.unique(dim=0).tolist()


@pytest.mark.parametrize(
    ("name", "picture", "colour"),
    [
        ("grey.PNG", Image.new("L", (3, 50), 77), [77, 77, 77]),
        ("bits.bmp", Image.new("1", (9, 9), 1), [255, 255, 255]),
        ("palette.gif", Image.new("RGB", (40, 20), (10, 20, 30)).quantize(), [10, 20, 30]),
        ("cmyk.tif", Image.new("CMYK", (16, 16), (255, 0, 0, 0)), [0, 255, 255]),
        ("clear.png", Image.new("RGBA", (16, 16), (9, 9, 9, 0)), [255, 255, 255]),
        ("half-clear.png", Image.new("LA", (16, 16), (0, 102)), [153, 153, 153]),
        ("deep.png", Image.new("I;16", (16, 16), 100 * 257), [100, 100, 100]),
        ("big-endian.tiff", Image.fromarray(np.full((8, 8), 25600, ">u2")), [100, 100, 100]),
        ("large.JPG", Image.new("RGB", (900, 600), (128, 128, 128)), [128, 128, 128]),
    ],
)
def test_any_size_and_mode_keeps_its_colour(tmp_path, name, picture, colour):
    picture.save(tmp_path / name)
    (path,) = find_pictures(tmp_path)
    image = read(path, SHAPE)
    assert image.shape == (3, 16, 16) and colours(image) == [colour]


def test_a_picture_is_turned_upright_and_cropped_to_its_middle(tmp_path):
    upright = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "turned.png", exif=exif)
    expected = torch.tensor(upright[:, 4:20]).permute(2, 0, 1) / 127.5 - 1
    assert read(tmp_path / "turned.png", SHAPE).equal(expected)


def test_nested_and_linked_folders_count_once_and_clutter_not_at_all(tmp_path):
    data, elsewhere = save_pictures(tmp_path / "data", 1), save_pictures(tmp_path / "elsewhere", 2)
    for name in ("album.png", ".thumbnails", "@eaDir", "__MACOSX"):
        save_pictures(data / name, 1)
    (data / "linked").symlink_to(elsewhere)
    (data / "album.png" / "loop").symlink_to(data)
    for name in ("._0.png", "notes.txt", "phone.HEIC"):
        (data / name).write_text("not a picture")
    with pytest.warns(match=r"Skipping 2 other files in .* \(\.heic, \.txt\)"):
        found = [path.relative_to(data).as_posix() for path in find_pictures(data)]
    assert found == ["0.png", "album.png/0.png", "linked/0.png", "linked/1.png"]


@pytest.mark.parametrize("fault", ["empty", "truncated", "dangling", "float"])
def test_a_broken_picture_is_named_and_the_next_stands_in(tmp_path, fault):
    good, bad = save_pictures(tmp_path / "data", 1) / "0.png", tmp_path / "bad.tif"
    if fault == "dangling":
        bad.symlink_to("gone")
    elif fault == "float":
        Image.new("F", (4, 4), 0.5).save(bad)
    else:
        bad.write_bytes(good.read_bytes()[: 80 if fault == "truncated" else 0])
    with pytest.warns(match="Skipping .*bad.tif: "):
        assert Pictures([good, bad], SHAPE)[1].equal(read(good, SHAPE))
    with pytest.warns(match="bad.tif"), pytest.raises(ValueError, match="None of the training pictures can be read"):
        Pictures([bad], SHAPE)[0]


def test_held_out_pictures_are_not_trained_on_wherever_the_folder_is(tmp_path):
    training, held_out = split_folder(save_pictures(tmp_path / "data", 40), SHAPE, 100)
    both = torch.cat([held_out, torch.stack([training[index] for index in range(len(training))])])
    assert len(held_out) == 4 and len(both) == len(both.unique(dim=0)) == 40
    assert split_folder((tmp_path / "data").rename(tmp_path / "moved"), SHAPE, 100)[1].equal(held_out)


@pytest.mark.parametrize("path", sorted((ROOT / "examples/vqgan").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_configs_build_and_their_discriminators_start_before_the_ramp(path):
    config = Config.load(path)
    module, size = VQGAN(config.model_copy(update={"perceptual": None})), config.tokenizer.size
    copies, _ = module.tokenizer(images := torch.zeros(1, config.tokenizer.channels, size, size))
    assert copies.shape == images.shape and module.discriminator(copies).shape[2] > 1
    tokenizer, discriminator = module.schedule.phases
    assert discriminator.start < min(tokenizer.terms["adversarial"]) < config.steps
    assert ("perceptual" in tokenizer.terms) == bool(config.perceptual)


def refusal(name, arguments):
    with contextlib.redirect_stderr(io.StringIO()) as message, pytest.raises(SystemExit, match="2"):
        run(name, arguments)
    return message.getvalue()


@pytest.mark.slow
def test_a_run_that_cannot_work_names_the_cause(ranks, tmp_path):
    def job():
        os.chdir(tmp_path)
        for name, count in (("data", 8), ("few", 2), ("empty", 0), ("raw", 0), ("broken", 0)):
            save_pictures(tmp_path / name, count)
        for name in ("raw/a.CR2", "broken/a.jpg", "bad.yaml"):
            (tmp_path / name).write_text("a: [")
        save_config(tmp_path / "config.yaml")
        run("autoencoder", "--data data --config config.yaml --outdir done --steps 1")
        for flags, changes, message in [
            ("--data missing", {}, "missing is not a folder"),
            ("--data data/0.png", {}, "0.png is not a folder"),
            ("--data empty", {}, "empty has no pictures."),
            ("--data raw", {}, "only other files (.cr2)"),
            ("--data broken", {}, "None of the pictures in broken can be read"),
            ("--data few", {}, "Too few pictures: 1 are left after holding out 1, and one iteration takes 2"),
            ("--outdir data/run", {}, "among the pictures"),
            ("--out results", {}, "--out must name a picture"),
            ("--config bad.yaml", {}, "bad.yaml is not YAML"),
            ("--config missing.yaml", {}, "missing.yaml"),
            ("", {"batchsize": 4}, "config.yaml: batchsize: Extra inputs"),
            ("", {"tokenizer": ARCHITECTURE | {"size": 15}}, "`size` must be a multiple of 2"),
            ("", {"discriminator": [8] * 5}, "`discriminator` has too many widths"),
            ("", {"perceptual": "empty"}, 'Can\'t load the perceptual network "empty"'),
            ("", {"schedule": {"phases": [{"name": "tokenizer", "acumulate": 2}]}}, 'Did you mean "accumulate"'),
            ("--outdir done", {"learning_rate": 0.1}, "has `learning_rate: 0.002`"),
            ("", {"terms": TERMS | {"perceptual": 1}}, 'weighs the term "perceptual"'),
        ]:
            save_config(tmp_path / "config.yaml", **changes)
            assert message in refusal("autoencoder", f"--data data --config config.yaml {flags}")

    ranks(1).run(job, timeout=240, disposable=True)


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    """A tokenizer, which is also saved as t.safetensors in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.manual_seed(0)
    (tokenizer := Tokenizer(SHAPE)).save(tmp_path / "t.safetensors")
    return tokenizer


def test_encoding_and_decoding_gives_the_copies_of_training(tokenizer, tmp_path):
    save_pictures(save_pictures(tmp_path / "data", 33) / "more", 1)
    (tmp_path / "data/1.png").write_text("broken")
    with pytest.warns(match="1.png"):
        run("tokens", "encode t.safetensors data tokens.npz")
    run("tokens", "decode t.safetensors tokens.npz copies")

    arrays = np.load("tokens.npz")
    assert arrays["indices"].shape == (33, 8, 8) and arrays["names"][-1] == "more/0.png"
    images, copies = (
        torch.stack([read(tmp_path / pattern.format(name), SHAPE) for name in arrays["names"]])
        for pattern in ("data/{}", "copies/{}.png")
    )
    torch.testing.assert_close(copies, tokenizer(images)[0].clamp(-1, 1), rtol=0, atol=1.01 / 255)


def test_each_latent_gets_its_nearest_code_and_passes_the_gradient_through(tokenizer):
    latents = torch.nn.functional.normalize(torch.randn(2, 4, 3, 5), dim=1).requires_grad_()
    codes, indices, terms = tokenizer.codebook(latents)
    nearest = torch.cdist(latents.permute(0, 2, 3, 1).flatten(0, 2), tokenizer.codebook.codes).argmin(1)
    assert indices.flatten().equal(nearest)
    for output, reaches in ((codes.sum(), [1, 0]), (terms["commitment"], [1, 0]), (terms["codebook"], [0, 1])):
        gradients = torch.autograd.grad(
            output, [latents, tokenizer.codebook.codes], retain_graph=True, allow_unused=True
        )
        assert [int(gradient is not None) for gradient in gradients] == reaches


def test_tokens_that_cannot_be_used_name_the_cause(tokenizer, tmp_path):
    grid = np.zeros((1, 2, 3), int)
    np.savez("good.npz", indices=grid)
    np.savez("large.npz", indices=grid + 32)
    np.savez("outside.npz", indices=grid, names=["../a"])
    run("tokens", "decode t.safetensors good.npz copies")
    assert Image.open("copies/000000.png").size == (6, 4)
    for arguments, message in [
        ("decode t.safetensors good.npz copies", "copies exists"),
        ("decode t.safetensors large.npz new", "whole numbers from 0 to 31"),
        ("decode t.safetensors outside.npz new", "must be relative paths"),
        ("decode t.safetensors t.safetensors new", "is not an .npz file"),
        ("decode good.npz good.npz new", "Can't read good.npz as a tokenizer"),
        ("encode copies copies new.npz", "Can't read copies as a tokenizer"),
        ("encode t.safetensors missing new.npz", "missing is not a folder"),
    ]:
        assert message in refusal("tokens", arguments)
    with pytest.raises(ValueError, match=r"multiples of 2, not \(5, 4\)"):
        tokenizer.encode(torch.zeros(1, 3, 5, 4))
