"""`train.py`, `generate.py` and the benchmark, as a user runs them."""

import contextlib
import io
import json
import multiprocessing
import os
import pickle
import runpy
import shutil
import signal
import subprocess
import sys
from unittest import mock

import generate
import metrics
import numpy as np
import pytest
import stylegan_reference as reference
import torch
import train
import yaml
from PIL import Image
from processes import ROOT
from stylegan2.errors import InputError
from stylegan2.interrupt import SaveOnInterrupt
from stylegan2.module import StyleGAN
from stylegan2.networks import build_networks
from stylegan2.runs import claimed, find_checkpoint, read_checkpoint
from stylegan_runs import resume_in_place, run_train, write_inputs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from gan_zero import load_weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("commands")


@pytest.fixture(scope="module")
def inputs(folder):
    return write_inputs(folder)


@pytest.fixture(scope="module")
def run(ranks, folder, inputs):
    """Twelve iterations with everything on, and a snapshot after six, between two of ADA's steps."""
    options = "--kimg 0.096 --snap 0.012 --stage 2 --mirror=1 --freezed 1 --metrics fid --fid-samples 16"
    ranks(2).run(
        run_train, folder / "runs", *inputs, *options.split(), "--fid-network", "stylegan_runs:Patches", timeout=180
    )
    return folder / "runs" / "00000-data-small"


def fails(command, *options):
    with pytest.raises(SystemExit) as stop:
        command.main(list(map(str, options)))
    return str(stop.value)


def test_digits_train_on_two_ranks_from_the_shell(tmp_path):
    options = f"--data digits --outdir {tmp_path} --kimg 1 --devices 2 --stage 2 --cpu"
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, ROOT / "examples/stylegan/train.py", *options.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, env=os.environ | loopback)
    assert result.returncode == 0, result.stderr
    assert "100%" in result.stderr
    (run,) = tmp_path.iterdir()
    assert {"reals.png", "fakes_init.png", "fakes000001.png", "last.ckpt"} <= set(os.listdir(run))
    assert yaml.safe_load((run / "config.yaml").read_text())["cfg"] == "tiny"
    scalars = EventAccumulator(str(run)).Reload().Tags()["scalars"]
    assert {f"loss/{phase}" for phase in ("generator", "path_length", "discriminator", "r1")} <= set(scalars)


def test_resume_is_bit_for_bit_and_leaves_the_old_run_alone(ranks, run, folder):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    ranks(2).run(
        run_train,
        folder / "runs",
        "--resume",
        run / "network-snapshot-000000.048.ckpt",
        "--stage",
        2,
        "--cpu",
        timeout=180,
    )
    resumed = folder / "runs" / "00001-data-small"
    for ema in (False, True):
        expected = load_weights(run / "last.ckpt", ema=ema)
        torch.testing.assert_close(load_weights(resumed / "last.ckpt", ema=ema), expected, rtol=0, atol=0)
    assert expected["path_length_mean"] > 0
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_the_same_command_goes_on_in_its_run_when_torchrun_restarts_it(ranks, run, inputs, tmp_path):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def attempt(port, killed_at):
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_PORT=str(port))
        start, steps = StyleGAN.on_train_batch_start, []

        def dying(module, *arguments):
            start(module, *arguments)
            steps.append(module.global_step)
            if module.global_step == killed_at:
                signal.raise_signal(signal.SIGKILL)

        options = "--kimg 0.096 --snap 0.012 --stage 2 --mirror=1 --freezed 1"
        with mock.patch.object(StyleGAN, "on_train_batch_start", dying):
            run_train(tmp_path / "runs", *inputs, *options.split())
        return steps

    assert all(outcome.died for outcome in ranks(2).outcomes(attempt, store.port, 8, timeout=180))
    assert ranks(2).run(attempt, store.port, None, timeout=180) == [list(range(6, 12))] * 2
    (restarted,) = (tmp_path / "runs").iterdir()
    torch.testing.assert_close(load_weights(restarted / "last.ckpt"), load_weights(run / "last.ckpt"), rtol=0, atol=0)


def test_a_restart_that_cannot_find_its_run_does_not_start_from_nothing(inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert "Continue that run with --resume" in fails(train, *inputs, "--outdir", tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_resume_keeps_the_count_with_another_batch_stage_and_ranks(ranks, run, folder):
    options = "--kimg 0.1 --batch 4 --stage 3 --aug fixed --p 0.25 --cpu"
    ranks(1).run(run_train, folder / "moved", "--resume", run, *options.split(), timeout=180)
    checkpoint, progress = read_checkpoint(folder / "moved/00000-data-small/last.ckpt")
    assert (checkpoint.batch, progress.iterations, progress.images) == (4, 13, 100)
    assert load_weights(folder / "moved/00000-data-small/last.ckpt")["augment.p"] == 0.25


@pytest.mark.parametrize("snapshots", [[], ["--snap", 0.004]], ids=["first", "after a snapshot"])
def test_sigterm_saves_into_the_run(ranks, inputs, tmp_path, snapshots):
    def train_until_signalled():
        start = StyleGAN.on_train_batch_start

        def signalling(module, *arguments):
            start(module, *arguments)
            if module.global_step == 2:
                signal.raise_signal(signal.SIGTERM)

        with mock.patch.object(StyleGAN, "on_train_batch_start", signalling), pytest.raises(SystemExit):
            run_train(tmp_path / "stopped", *inputs, *snapshots)

    ranks(1).run(train_until_signalled, timeout=120)
    assert read_checkpoint(tmp_path / "stopped/00000-data-small/last.ckpt")[1] == (3, 24)
    kept = [read_checkpoint(path)[1] for path in tmp_path.glob("stopped/*/network-snapshot-*")]
    assert kept == [(2, 16)] * bool(snapshots)


def test_ctrl_c_while_two_ranks_start_saves_and_the_run_goes_on_in_its_folder(ranks, inputs, tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    options = *inputs, "--outdir", tmp_path, "--devices", 2, "--stage", 2, "--workers", 1, "--kimg", 1
    command = [sys.executable, ROOT / "examples/stylegan/train.py", *map(str, options)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    run = tmp_path / "00000-data-small"
    with subprocess.Popen(command, env=os.environ | loopback, start_new_session=True, **pipes) as process:
        try:
            assert any("MEMBER: 1/2" in line for line in process.stdout)  # the second rank is still importing torch
            with pytest.raises(InputError, match="still training"), claimed(run):
                pass
            os.killpg(process.pid, signal.SIGINT)
            output, _ = process.communicate(timeout=120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0 and "Traceback" not in output, output
    assert f"To go on, use --resume {run}" in output
    done = read_checkpoint(run / "last.ckpt")[1]
    ranks(2).run(resume_in_place, run, "--kimg", (done.images + 8) / 1000, timeout=180)
    assert read_checkpoint(run / "last.ckpt")[1] == (done.iterations + 1, done.images + 8)
    assert (run / "last.ckpt").is_symlink() and not list(run.glob(".last*"))


def test_a_killed_run_goes_on_in_its_folder_with_one_curve(ranks, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / run.name, symlinks=True)
    first = copy / "network-snapshot-000000.048.ckpt"
    assert "has trained past" in fails(train, "--resume", first, "--cpu")
    shutil.rmtree(copy / "network-snapshot-000000.096.ckpt")  # as if it had died while saving that
    for events in copy.glob("events.*"):
        events.unlink()
    with SummaryWriter(tmp_path / "lost") as lost:
        lost.add_scalar("loss/generator", 1234, 15)
    next(tmp_path.glob("lost/events.*")).replace(copy / "events.out.tfevents.0")
    untouched = {path: path.read_bytes() for path in (copy / "fakes_init.png", *first.rglob("*")) if path.is_file()}

    def train_until_signalled():
        start = StyleGAN.on_train_batch_start

        def signalling(module, *arguments):
            start(module, *arguments)
            if module.global_step == 16:
                (worker,) = multiprocessing.active_children()
                os.kill(worker.pid, signal.SIGINT)  # as a terminal does
                signal.raise_signal(signal.SIGINT)

        before = signal.getsignal(signal.SIGINT)
        options = "--kimg 1 --snap 50 --micro-batch 8 --augpipe cutout --workers 1"
        with mock.patch.object(StyleGAN, "on_train_batch_start", signalling), pytest.raises(SystemExit):
            resume_in_place(first, *options.split())
        assert signal.getsignal(signal.SIGINT) is before

    ranks(1).run(train_until_signalled, timeout=180)
    assert {path.name for path in copy.glob("*.ckpt")} == {first.name, "last.ckpt"}
    assert read_checkpoint(copy / "last.ckpt")[1] == (17, 136)
    assert yaml.safe_load((copy / "config.yaml").read_text())["augpipe"] == "cutout"
    assert untouched == {path: path.read_bytes() for path in untouched}
    (point,) = EventAccumulator(str(copy)).Reload().Scalars("loss/generator")
    assert point.step == 15 and point.value != 1234


@pytest.mark.parametrize("early", [False, True])
def test_a_first_ctrl_c_waits_for_the_strategy_and_a_second_interrupts_at_once(early):
    before = signal.signal(signal.SIGTERM, heard := mock.Mock())
    try:
        with SaveOnInterrupt() as interrupt:
            if not early:
                interrupt.ready()
            signal.raise_signal(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            if early:
                assert not heard.called
                interrupt.ready()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard.call_count == 1


def test_a_checkpoint_outside_a_run_needs_an_outdir(run, tmp_path):
    shutil.copytree(run / "last.ckpt", tmp_path / "mine.ckpt")
    assert "Add --outdir" in fails(train, "--resume", tmp_path / "mine.ckpt", "--kimg", 1, "--cpu")


def test_a_new_learning_rate_scales_the_next_update(ranks, run, tmp_path):
    def step_with_each_rate():
        for lr in (0.01, 0.04):
            run_train(tmp_path / str(lr), "--resume", run, "--kimg", 0.104, "--lr", lr, "--cpu")

    ranks(1).run(step_with_each_rate, timeout=180)
    # Only the generator's phase moves the last bias before anything else has moved: path length doesn't reach it.
    start, slow, fast = (
        load_weights(find_checkpoint(path), submodule="generator")["synthesis.b8.torgb.bias"]
        for path in (run, tmp_path / "0.01", tmp_path / "0.04")
    )
    assert (slow - start).abs().min() > 1e-5
    torch.testing.assert_close(fast - start, 4 * (slow - start), rtol=1e-3, atol=0)


def test_transfer_starts_from_official_state_dicts_and_freezes(ranks, inputs, folder):
    generator, discriminator = build_networks(str(folder / "small.yaml"), 8, label_dim=2)
    torch.save({"G": generator.state_dict(), "D": discriminator.state_dict()}, folder / "official.pt")
    options = "--init", folder / "official.pt", "--freezed", 2, "--kimg", 0.016, "--seed", 5
    ranks(1).run(run_train, folder / "transfer", *inputs, *options, timeout=180)
    after = load_weights(folder / "transfer/00000-data-small/last.ckpt", submodule="discriminator")
    kept = {
        name.rpartition(".")[0] for name, each in discriminator.named_parameters() if torch.equal(each, after[name])
    }
    assert kept == {"b8.fromrgb", "b8.conv0"}


@pytest.mark.parametrize("stage", [1, 3])
def test_transfer_takes_the_generator_and_its_average_apart(ranks, run, inputs, tmp_path, stage):
    def first_state():
        def save_and_stop(module, *arguments):
            module.trainer.save_checkpoint(tmp_path / "first.ckpt")
            raise SystemExit

        with mock.patch.object(StyleGAN, "on_train_batch_start", save_and_stop), pytest.raises(SystemExit):
            run_train(tmp_path / "runs", *inputs, "--init", run, "--stage", stage)

    ranks(2).run(first_state, timeout=180)
    for part in ({"submodule": "generator"}, {"submodule": "generator", "ema": True}, {"submodule": "discriminator"}):
        expected = load_weights(run / "last.ckpt", **part)
        torch.testing.assert_close(load_weights(tmp_path / "first.ckpt", **part), expected, rtol=0, atol=0)


def test_transfer_takes_the_architecture_and_what_fits_another_size_without_labels(ranks, run, folder, tmp_path):
    def first_state():
        def save_and_stop(module, *arguments):
            module.trainer.save_checkpoint(tmp_path / "first.ckpt")
            raise SystemExit

        with (
            mock.patch.object(StyleGAN, "on_train_batch_start", save_and_stop),
            contextlib.redirect_stdout(io.StringIO()) as printed,
            pytest.raises(SystemExit),
        ):
            options = "--resolution 16 --batch 4 --stage 3 --cpu"
            run_train(tmp_path / "runs", "--data", folder / "data", "--init", run, *options.split())
        return printed.getvalue()

    [printed] = ranks(1).run(first_state, timeout=180)
    assert "left out: mapping.embed, mapping.fc0.weight; starts afresh: synthesis.b16, mapping.fc0.weight" in printed
    assert "left out: b8.fromrgb, mapping, b4.out; starts afresh: b16, b4.out" in printed
    config, _ = read_checkpoint(tmp_path / "first.ckpt")
    assert (config.cfg, config.latent_dim, config.channel_max, config.label_dim) == ("auto", 4, 4, 0)
    fresh = ("synthesis.b16.", "mapping.fc0.weight", "b16.", "b4.out.")
    for part in ({"submodule": "generator"}, {"submodule": "generator", "ema": True}, {"submodule": "discriminator"}):
        old = load_weights(run / "last.ckpt", **part)
        new = load_weights(tmp_path / "first.ckpt", **part)
        assert all(torch.equal(new[name], old[name]) for name in new if not name.startswith(fresh))


def test_transfer_reads_the_architecture_from_a_file_and_refuses_a_partial_one(tmp_path, capsys):
    generator, discriminator = build_networks("tiny", 8, latent_dim=6, mapping_layers=3, residual=False)
    states = {"G": generator.state_dict(), "D": discriminator.state_dict()}
    torch.save(states, tmp_path / "weights.pt")
    options = f"--data digits --init {tmp_path}/weights.pt --outdir {tmp_path} --freezed 1 --cpu -n".split()
    train.main(options)
    printed = capsys.readouterr().out
    for words in ("latent_dim: 6", "mapping_layers: 3", "residual: false", "colour images", "keeps b16 of D at random"):
        assert words in printed
    del states["D"]["b4.fc.bias"]
    torch.save(states, tmp_path / "weights.pt")
    assert "b4.fc.bias: absent there" in fails(train, *options)


def test_metrics_takes_the_data_and_the_labels_from_the_run(run, capsys):
    metrics.main(f"--network {run} --fid-network stylegan_runs:Patches --fid-samples 16 --cpu".split())
    record = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (record["reals"], record["fakes"], record["comparable"]) == (20, 16, False)
    assert "labels of digits have size 10" in fails(metrics, "--network", run, "--data", "digits", "--labels", "file")


def test_last_is_a_link_to_the_newest_snapshot(run):
    assert os.readlink(run / "last.ckpt") == "network-snapshot-000000.096.ckpt"


def test_resume_refuses_a_settings_file_that_was_edited(run, inputs, folder, tmp_path, capsys):
    options = *inputs, "--outdir", tmp_path, "--resume", run, "--kimg", 1, "--batch", 4, "--dry-run"
    train.main(list(map(str, options)))
    assert "0.096 to 1 kimg" in capsys.readouterr().out
    text = (folder / "small.yaml").read_text()
    (folder / "small.yaml").write_text(text.replace("lr: 0.01", "lr: 0.02"))
    try:
        assert "lr is 0.02 there and 0.01 in the checkpoint" in fails(train, *options)
    finally:
        (folder / "small.yaml").write_text(text)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--data {few} --batch 14 --gpus 2", "group is 1 and not 4, which turns that layer off"),
        ("--data {few} --channels 1", "Warning: the colour images will be turned grey"),
        ("--data {few} --cond", "Warning: 1,990 of the 1,991 classes have no image"),
        ("--data digits --channels 3 --fp32=1", "1,797 colour images"),
        ("--data {few} --resume {run} --kimg 1", "has trained on 20 images and now has 2"),
    ],
)
def test_the_summary_says_what_may_not_be_meant(run, tmp_path, capsys, options, expected):
    for name in "ab":
        (tmp_path / "few" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), "red").save(tmp_path / "few" / name / "x.png")
    (tmp_path / "few/dataset.json").write_text('{"labels": [["a/x.png", 1990], ["b/x.png", 1990]]}')
    options = options.format(few=tmp_path / "few", run=run)
    train.main([*options.split(), "--outdir", str(tmp_path / "out"), "--cpu", "--dry-run"])
    assert expected in capsys.readouterr().out


def test_fid_is_logged_and_marked_as_not_comparable(run):
    records = [json.loads(line) for line in (run / "metric-fid.jsonl").read_text().splitlines()]
    assert [(each["kimg"], each["reals"], each["comparable"]) for each in records] == [
        (0.048, 20, False),
        (0.096, 20, False),
    ]
    logged = EventAccumulator(str(run)).Reload().Scalars("fid_not_comparable/stylegan_runs:Patches")
    assert [event.value for event in logged] == pytest.approx([each["fid"] for each in records])


def test_dry_run_prints_the_settings_and_writes_nothing(inputs, tmp_path, capsys):
    train.main(
        [
            *map(str, inputs),
            "--outdir",
            str(tmp_path / "out"),
            "-n",
            "--gpus=2",
            "--gamma=7",
            "--lr=0.5",
            "--local_rank=0",
            "--resolution=16",
            "--precision=bf16-mixed",
        ]
    )
    printed = capsys.readouterr().out
    for expected in ("gamma: 7.0", "lr: 0.5", "precision: bf16", "20 colour images at 16 x 16, 2 classes", "2 x CPU"):
        assert expected in printed
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--resolution 28", "power of two"),
        ("--devices 3", "Use --batch 9"),
        ("--aug fixed", "Add --p"),
        ("--p 0.1", "Add --aug fixed"),
        ("--cfg paper", "Use one of auto, cifar"),
        ("--freezed 9", "has 4 layers"),
        ("--resume {run}", "already seen 0.096 kimg"),
        ("--resume {run} --kimg 1 --resolution 16", "resolution from 8 to 16"),
        ("--resume {run}/reals.png", "use --init"),
        ("--resume {run}/../../data", "not a checkpoint"),
        ("--init {run} --resolution 64", "Use --resolution 32 or less"),
        ("--aug noaug --augpipe bg", "Add --aug ada"),
        ("--lr 0", "more than 0"),
        ("--metrics fid --fid-network vgg", "Use inception"),
        ("--metrics fid50k_full --fid-network vgg --dry-run", "Use inception"),
        ("--outdir {run}/../../data/0/out", "is inside the data"),
    ],
)
def test_bad_options_stop_before_a_run_is_made(inputs, run, tmp_path, options, message):
    assert message in fails(train, *inputs, "--outdir", tmp_path / "out", *options.format(run=run).split())
    assert not (tmp_path / "out").exists()


def expected_styles(state, seed, psi=1.0):
    z = torch.from_numpy(np.random.RandomState(seed).randn(1, 4)).float()
    w = state["mapping.w_avg"].lerp(reference.mapping(state, z, torch.tensor([[0.0, 1.0]])), psi)
    return w[:, None].repeat(1, 4, 1)


def assert_shows(picture, state, ws):
    expected = (reference.synthesis(state, ws)[0].permute(1, 2, 0) * 127.5 + 128).clamp(0, 255)
    np.testing.assert_allclose(np.asarray(picture) + 0.5, expected, atol=0.51)  # the cast to bytes rounds down


@pytest.mark.parametrize("kind", ["folder of runs", "state dict"])
def test_generate_writes_the_averaged_generators_image_for_each_seed(run, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    state = load_weights(run / "last.ckpt", submodule="generator", ema=True)
    torch.save(state, tmp_path / "G.pt")
    network = tmp_path / "G.pt" if kind == "state dict" else run.parent
    options = [
        "--network",
        str(network),
        "--outdir",
        str(tmp_path / "out"),
        "--seeds=1,4-6",
        "--trunc=0.5",
        "--class=1",
    ]
    generate.main(options)
    assert sorted(os.listdir(tmp_path / "out")) == [f"seed000{seed}.png" for seed in (1, 4, 5, 6)]
    assert_shows(Image.open(tmp_path / "out/seed0005.png"), state, expected_styles(state, 5, psi=0.5))
    assert "--overwrite" in fails(generate, *options)


def test_mixing_grid_takes_the_named_styles_from_the_column(run, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    generate.main(f"--network {run} --outdir {tmp_path} --seeds 1,2 --mix 7-9 --styles 1-2 --class 1".split())
    state = load_weights(run / "last.ckpt", submodule="generator", ema=True)
    cells = np.asarray(Image.open(tmp_path / "style-mixing.png")).reshape(3, 12, 4, 12, 3)[:, 2:-2, :, 2:-2]
    row, column = expected_styles(state, 2), expected_styles(state, 9)
    assert_shows(cells[2, :, 0], state, row)
    assert_shows(cells[0, :, 3], state, column)
    assert_shows(cells[2, :, 3], state, torch.cat([row[:, :1], column[:, 1:3], row[:, 3:]], dim=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "from 0 to 1"),
        ("--class 2", "from 0 to 1"),
        ("--label 1", "have 2 numbers"),
        ("--class 0 --mix 1 --styles 4", "within 0-3"),
    ],
)
def test_generate_names_what_the_network_needs(run, tmp_path, options, message):
    assert message in fails(generate, "--network", run, "--outdir", tmp_path, "--seeds", 1, *options.split())


def test_a_pickle_is_refused_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "network.pkl").write_bytes(pickle.dumps({"G_ema": MakesFolder()}, protocol=2))
    assert "export it" in fails(generate, "--network", tmp_path / "network.pkl", "--outdir", tmp_path, "--seeds", 1)
    assert not (tmp_path / "ran").exists()


def test_benchmark_times_every_phase(ranks, tmp_path):
    def measure():
        os.environ["XDG_CACHE_HOME"] = str(tmp_path)
        benchmark = runpy.run_path(str(ROOT / "benchmarks/stylegan.py"))
        benchmark["write_noise"](tmp_path / "noise.zip", 8)
        options = "--cfg tiny --resolution 8 --batch 2 --warm-up 1 --cycles 1 --cpu"
        return benchmark["measure"](benchmark["parse"](options.split()), str(tmp_path / "noise.zip"))

    [result] = ranks(1).run(measure, timeout=180)
    assert result["calls"] == {"generator": 16, "path_length": 4, "discriminator": 16, "r1": 1, "EMA and loader": 16}
    seconds = sum(result["mean_ms"][name] * calls for name, calls in result["calls"].items()) / 1000
    assert result["images_per_second"] == pytest.approx(32 / seconds)
    assert result["peak_gib"]["resident"] > 0.05
