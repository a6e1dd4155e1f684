"""What is done with a trained generator: videos, projection and scores."""

import json
import math
import os
import sys
from unittest import mock

import generate
import metrics
import numpy as np
import project
import pytest
import stylegan_reference as reference
import torch
from PIL import Image, ImageSequence
from scipy.linalg import sqrtm
from sklearn.metrics.pairwise import polynomial_kernel
from sklearn.neighbors import NearestNeighbors
from stylegan2 import scores
from stylegan2.errors import InputError
from stylegan2.features import load_features
from stylegan2.generator import Generator
from stylegan2.networks import build_networks
from stylegan2.projector import learning_rate, noise_penalty
from stylegan_runs import Patches, write_inputs

pytestmark = pytest.mark.slow


def save_generator(path, **changes):
    """Untrained, but with noise that shows and with few clipped pixels."""
    torch.manual_seed(0)
    state = build_networks("tiny", 16, latent_dim=8, channel_max=16, **changes)[0].state_dict()
    for name, tensor in state.items():
        if name.endswith("noise_strength"):
            tensor.fill_(0.1)
        if name.endswith("torgb.weight"):
            tensor.mul_(0.15)
    torch.save(state, path)
    return path


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return save_generator(tmp_path_factory.mktemp("tools") / "G.pt")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def call(command, network, options):
    command.main(["--network", str(network), "--cpu", *options.split()])


def fails(command, network, options, capsys):
    with pytest.raises(SystemExit) as stop:
        call(command, network, options)
    return f"{stop.value} {capsys.readouterr().err}"


def pixels(path):
    return np.asarray(Image.open(path)).astype(float)


def style(state, seed):
    return reference.mapping(state, torch.from_numpy(np.random.RandomState(seed).randn(1, 8)).float(), None)


def drawn(state, w):
    image = reference.synthesis(state, w[:, None].repeat(1, 6, 1))[0].permute(1, 2, 0)
    return (image * 127.5 + 127.5).clamp(0, 255).numpy()


def expected_walk(network):
    state = torch.load(network)
    a, b, c = (style(state, seed) for seed in (1, 2, 3))
    return np.stack([drawn(state, w) for w in (a, (a + b) / 2, b, (b + c) / 2, c, (c + a) / 2)])


def test_a_gif_walks_through_the_seeds_and_back_with_pillow_alone(network, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "imageio", None)
    call(generate, network, "--seeds 1-3 --video new/walk.gif --frames 2 --fps 10")
    with Image.open("new/walk.gif") as gif:
        assert (gif.info["duration"], gif.info["loop"]) == (100, 0)
        frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_allclose(frames, expected_walk(network), atol=0.51)  # 256 pixels fit in a GIF's palette
    assert "--overwrite" in fails(generate, network, "--seeds 1-3 --video new/walk.gif", capsys)
    assert "[examples,video]" in fails(generate, network, "--seeds 1-3 --video walk.mp4", capsys)


def test_a_video_may_come_back_to_a_seed(network):
    call(generate, network, "--seeds 1,2,1,3 --video walk.gif --frames 1 --outdir .")
    with Image.open("walk.gif") as gif:
        frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_array_equal(frames, [pixels(f"seed000{seed}.png") for seed in (1, 2, 1, 3)])


def test_ctrl_c_ends_a_command_without_a_traceback(network, capsys):
    with mock.patch.object(generate, "save_png", side_effect=KeyboardInterrupt):
        assert fails(generate, network, "--seeds 1 --outdir .", capsys).split() == ["130", "Stopped", "by", "Ctrl-C."]


def test_a_size_that_the_fid_network_does_not_take_is_refused_when_it_is_loaded(tmp_path):
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    with pytest.raises(InputError, match="doesn't take --fid-size 8"):
        load_features(str(tmp_path), 8)  # less than one patch


def test_an_mp4_holds_the_same_walk(tmp_path):
    imageio = pytest.importorskip("imageio.v2")
    network = save_generator(tmp_path / "grey.pt", image_channels=1)
    call(generate, network, "--seeds 1-3 --video walk.MP4 --frames 2 --outdir stills")
    with imageio.get_reader("walk.MP4") as reader:
        assert reader.get_meta_data()["fps"] == 25
        frames = np.stack(list(reader.iter_data()))
    expected = expected_walk(network)
    errors = np.abs(frames[:, None] - expected).mean((2, 3, 4))
    assert errors.argmin(1).tolist() == list(range(6))
    np.testing.assert_allclose(pixels("stills/seed0002.png"), expected[2, ..., 0], atol=0.51)


def test_projection_recovers_a_generated_image_with_its_style_and_noise(network):
    call(generate, network, "--seeds 7 --outdir .")
    call(project, network, "--target seed0007.png --steps 200 --features none --outdir found")
    call(generate, network, "--projected-w found/projected_w.npz --outdir again")
    target, result = pixels("seed0007.png"), pixels("found/proj.png")
    state, saved = torch.load(network), np.load("found/projected_w.npz")
    others = torch.cat([style(state, seed) for seed in range(10, 30)])
    usual_error = np.mean([np.abs(drawn(state, w[None]) - target).mean() for w in others])
    assert np.abs(result - target).mean() < usual_error / 10
    assert np.linalg.norm(saved["w"][0, 0] - style(state, 7).numpy()) < (others - style(state, 7)).norm(dim=1).min() / 3
    assert saved["w"].shape == (1, 6, 8)
    noise = saved["synthesis.b16.conv1.noise_const"]
    assert (noise * state["synthesis.b16.conv1.noise_const"].numpy()).mean() > 0.9
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=1e-5)
    np.testing.assert_array_equal(pixels("again/proj00.png"), result)
    sides = pixels("found/comparison.png")[::8, ::8]
    np.testing.assert_array_equal([sides[2:18, 2:18], sides[2:18, 22:38]], [target, result])


def test_projection_with_a_timm_network_and_no_class_recovers_a_grey_image(tmp_path):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    (tmp_path / "features").mkdir()
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "features", safe_serialization=True)
    network = save_generator(tmp_path / "G.pt", image_channels=1, label_dim=3)
    call(generate, network, "--seeds 7 --class 2 --outdir .")
    errors = []
    for steps, features in ((1, "none"), (80, "features"), (80, "none")):
        call(project, network, f"--target seed0007.png --steps {steps} --features {features} --outdir . --overwrite")
        errors.append(np.abs(pixels("proj.png") - pixels("seed0007.png")).mean())
    assert errors[1] < errors[0] / 3 and errors[1] != errors[2]


def test_the_projectors_schedule_and_penalty_are_the_papers():
    rates = [learning_rate(step / 1000) for step in (0, 25, 50, 750, 875, 1000)]
    assert rates == pytest.approx([0, 0.05, 0.1, 0.1, 0.05, 0])
    stripes = torch.tensor([1.0, -1.0]).repeat(32, 16)
    assert noise_penalty(stripes) == 2  # and nothing of them is left at half the size
    assert noise_penalty(torch.ones(32, 32)) == 2 * (1 + 2**4 + 4**4)


def test_a_file_of_styles_alone_is_rendered_with_the_networks_noise(network):
    state = torch.load(network)
    np.savez("official.npz", w=torch.cat([style(state, 1), style(state, 2)])[:, None].repeat(1, 6, 1).double().numpy())
    call(generate, network, "--projected-w official.npz --outdir .")
    np.testing.assert_allclose(pixels("proj01.png"), drawn(state, style(state, 2)), atol=0.51)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (generate, "--seeds 1 --video a.gif", "at least two"),
        (generate, "--seeds 1-2 --video a.avi", ".gif or .mp4"),
        (generate, "--seeds 1-2", "need --outdir"),
        (generate, "--seeds 0-4000000000 --outdir .", "more than 1,000,000"),
        (generate, "--projected-w small.npz --trunc 0.5 --outdir .", "leave out"),
        (generate, "--projected-w small.npz --outdir .", "takes [N, 6, 8]"),
        (generate, "--projected-w noise.npz --outdir .", "noise in noise.npz doesn't fit"),
        (generate, "--projected-w huge.npz --outdir .", "not finite"),
        (generate, "--projected-w pickled.npz --outdir .", "not an .npz file with an array"),
        (generate, "--projected-w gone.npz --outdir .", "gone.npz: No such file"),
        (generate, "--seeds 1-2 --frames 1 --video folder.gif --overwrite", "folder.gif: Is a directory"),
        pytest.param(generate, f"--seeds 1 --outdir . --class {'9' * 5000}", "--class", id="a class of 5,000 digits"),
        (project, "--target small.npz --outdir out", "small.npz can't be read"),
        (project, "--target target.png --outdir .", "--overwrite"),
        (project, "--target target.png --outdir . --overwrite", "would replace target.png"),
        (metrics, "--metrics fid,is", "not a metric"),
        (metrics, "--metrics pr", "Add --data"),
        (metrics, "--metrics pr --data .", "need 4 images"),
        (metrics, "--data digits --fid-network torch.nn:Linear", "takes no arguments"),
    ],
)
def test_bad_input_names_the_fix(network, capsys, command, options, message):
    np.savez("small.npz", w=np.zeros((1, 4, 8)))
    np.savez("noise.npz", w=np.zeros((1, 6, 8)), **{"synthesis.b4.conv1.noise_const": np.zeros(3)})
    np.savez("huge.npz", w=np.full((1, 6, 8), 1e300))
    np.savez("pickled.npz", w=np.array([{}]))
    Image.new("RGB", (8, 8)).save("target.png")
    os.mkdir("folder.gif")
    printed = fails(command, network, options, capsys)
    assert message in printed and len(printed) < 400


@pytest.mark.gpu
def test_the_commands_run_on_a_gpu(tmp_path, network, capsys):
    def on_gpu(command, options):
        command.main(["--network", str(network), *options.split()])

    write_inputs(tmp_path)
    on_gpu(generate, "--seeds 1-3 --video walk.gif --frames 2 --outdir .")
    np.testing.assert_allclose(pixels("seed0002.png"), expected_walk(network)[2], atol=2)  # TF32 rounds
    on_gpu(project, "--target seed0002.png --steps 30 --features none --outdir found")
    on_gpu(generate, "--projected-w found/projected_w.npz --outdir .")
    found, target, other = map(pixels, ("proj00.png", "seed0002.png", "seed0001.png"))
    assert np.abs(found - target).mean() < np.abs(other - target).mean()
    on_gpu(metrics, "--data data --metrics fid,kid,pr --fid-network stylegan_runs:Patches --fid-samples 20")
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["fid"] > 0


def independent_scores(real, fake):
    """With SciPy and scikit-learn. KID is the estimate from all the images at once."""
    a, b = np.cov(real.T), np.cov(fake.T)

    def within(x):
        return polynomial_kernel(x)[~np.eye(len(x), dtype=bool)].mean()

    def share(probes, points):
        radii = NearestNeighbors(n_neighbors=3).fit(points).kneighbors()[0][:, -1]
        return (np.linalg.norm(probes[:, None] - points, axis=2) <= radii).any(1).mean()

    return {
        "fid": np.square(real.mean(0) - fake.mean(0)).sum() + np.trace(a + b - 2 * sqrtm(a @ b).real),
        "kid": within(real) + within(fake) - 2 * polynomial_kernel(real, fake).mean(),
        "precision": share(fake, real),
        "recall": share(real, fake),
    }


def test_each_metric_agrees_with_scipy_scikit_learn_and_torch_fidelity(monkeypatch):
    monkeypatch.setattr(scores, "_DISTANCES_AT_ONCE", 5000)
    torch.manual_seed(0)
    real, fake = torch.randn(150, 6).double(), torch.randn(110, 6).double() * 0.7 + 0.8
    expected = independent_scores(real.numpy(), fake.numpy())
    assert 0.1 < expected["recall"] < expected["precision"] < 0.95
    actual = scores.fid(real, fake) | scores.precision_recall(real, fake)
    assert actual == pytest.approx({name: expected[name] for name in actual})
    assert scores.kid(real, fake)["kid"] == pytest.approx(expected["kid"], rel=0.02)  # 100 subsets of 110 reals

    prc = pytest.importorskip("torch_fidelity.metric_prc").prc_features_to_metric(fake, real, verbose=False)
    assert [actual["precision"], actual["recall"]] == pytest.approx([prc["precision"], prc["recall"]])


def test_metrics_scores_the_generators_images_against_the_data_and_reuses_the_reals(tmp_path, network, capsys):
    write_inputs(tmp_path)
    fakes, forward = [], Generator.forward
    options = "--data data --metrics fid,kid50k_full,pr --fid-network stylegan_runs:Patches --fid-samples 20"
    with mock.patch.object(Generator, "forward", lambda *args: fakes.append(forward(*args)) or fakes[-1]):
        call(metrics, network, options)
    record = json.loads(capsys.readouterr().out.splitlines()[-1])
    reals = [Image.open(path).resize((16, 16), Image.Resampling.LANCZOS) for path in tmp_path.glob("data/*/*.png")]
    real = Patches()(torch.from_numpy(np.stack(reals)).permute(0, 3, 1, 2))
    fake = Patches()((torch.cat(fakes) * 127.5 + 128).clamp(0, 255).floor())
    expected = independent_scores(real.numpy(), fake.numpy())
    assert math.isfinite(expected["fid"]) and {name: record[name] for name in expected} == pytest.approx(expected)
    with mock.patch("stylegan2.data.files.ImageFiles.image", None):
        call(metrics, network, options)
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == record
