"""Presets, the user's changes to them, and run directories."""

from dataclasses import asdict

import pytest
import yaml
from stylegan2.config import read_preset, resolve
from stylegan2.errors import InputError
from stylegan2.runs import create_run, find_checkpoint

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("resolution", "ranks", "batch", "group", "lr", "gamma", "ema_kimg"),
    [
        (32, 1, 32, 4, 0.0025, 0.0064, 10),
        (256, 8, 64, 4, 0.0025, 0.2048, 20),
        (1024, 1, 4, 4, 0.002, 52.4288, 1.25),
        (1024, 32, 64, 2, 0.002, 3.2768, 20),
        (32, 3, 60, 4, 0.0025, 0.2048 / 60, 18.75),
        (32, 12, 48, 4, 0.0025, 0.2048 / 48, 15),
    ],
)
def test_auto_follows_the_official_rules(resolution, ranks, batch, group, lr, gamma, ema_kimg):
    config = resolve(read_preset("auto"), resolution=resolution, ranks=ranks)
    assert (config.batch, config.stddev_group(ranks), config.lr, config.ema_kimg) == (batch, group, lr, ema_kimg)
    assert config.gamma == pytest.approx(gamma)


def test_fewer_ranks_than_the_paper_accumulate_unless_the_batch_is_given():
    preset = read_preset("paper256")
    assert [resolve(preset, resolution=256, ranks=ranks).micro_batches(ranks) for ranks in (1, 2, 8)] == [8, 4, 1]
    assert resolve(preset, resolution=256, batch=32).micro_batches(1) == 1
    assert resolve(preset, resolution=256, batch=32, micro_batch=20).micro_batches(1) == 2


def test_a_saved_config_is_a_preset(tmp_path):
    config = resolve(read_preset("auto"), resolution=8, gamma=1e-7)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(asdict(config)))
    assert resolve(read_preset(str(tmp_path / "config.yaml")), resolution=8) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama: 1", "Did you mean gamma"),
        ("batch: 2.5", "whole number"),
        ("batch: 0", "more than 0"),
        ("batch: 33", "Use --batch 34"),
        ("lr: 1,5", "Use a number"),
        ("lr: .nan", "finite"),
        ("p: 1.5", "from 0 to 1"),
        ("aug: yes", "Use text"),
        ("seed: auto", "whole number"),
        ("", "holds no settings"),
        ("a: [", "not valid YAML"),
    ],
)
def test_bad_presets_name_the_fix(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        resolve(read_preset(str(tmp_path / "mine.yaml")), resolution=32, ranks=2)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_a_preset_is_read_as_editors_save_it_or_refused_for_its_encoding(tmp_path, encoding, newline):
    (path := tmp_path / "mine.yaml").write_text("batch: 8  # Größe\nlr: 0.5\n", encoding, newline=newline)
    if encoding == "latin-1":
        with pytest.raises(InputError, match=r"mine\.yaml .* Save it as UTF-8"):
            read_preset(str(path))
    else:
        assert read_preset(str(path)) == {"batch": 8, "lr": 0.5}


def test_exponents_are_numbers(tmp_path):
    (tmp_path / "mine.yaml").write_text("lr: 2e-3")
    assert read_preset(str(tmp_path / "mine.yaml")) == {"lr": 0.002}


def test_runs_are_numbered_and_the_newest_checkpoint_is_found(tmp_path):
    runs = [create_run(tmp_path, name) for name in ("a", "b", "a")]
    assert [run.name for run in runs] == ["00000-a", "00001-b", "00002-a"]
    for run in runs[:2]:
        (run / "last.ckpt").mkdir()
    assert find_checkpoint(tmp_path) == runs[1] / "last.ckpt"
    assert find_checkpoint(runs[0]) == find_checkpoint(runs[0] / "last.ckpt") == runs[0] / "last.ckpt"
    (runs[2] / "last.ckpt").symlink_to("deleted.ckpt")
    with pytest.raises(InputError, match=r"deleted\.ckpt, which is gone"):
        find_checkpoint(tmp_path)
