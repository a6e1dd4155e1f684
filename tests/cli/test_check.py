"""`gan-zero check`."""

import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import run_python, torchrun

from gan_zero.check import launch, trial
from gan_zero.cli import main

pytestmark = pytest.mark.slow

ROWS = ["stage 0", "stage 1", "stage 2", "stage 3", "stage 3, offloaded"]


def rows(output):
    return {cells[0]: cells[1:] for line in output.splitlines() if (cells := re.split(r"  +", line))[0] in ROWS}


def assert_passed(output):
    assert list(rows(output)) == ROWS, output
    for distance, resume, _, result in rows(output).values():
        assert float(distance) < 1e-4 and (resume, result) == ("bit for bit", "ok")
    assert output.count(f"{'torch':<20}{torch.__version__}") == output.count("All checks passed.") == 1


@pytest.mark.parametrize("launched", [False, True], ids=["alone", "under torchrun"])
def test_it_passes_and_leaves_the_folder_as_it_was(tmp_path, launched):
    (tmp_path / "notes.txt").write_text("mine")
    output = run_python(*(torchrun(2) if launched else []), "-m", "gan_zero.cli", "check", tmp_path, cwd=tmp_path)
    assert_passed(output)
    assert re.search(r"Ranks +2 on 1 node", output) and os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.gpu
def test_it_passes_on_gpus(tmp_path, capfd):
    assert main(["check", str(tmp_path), f"--devices={min(torch.cuda.device_count(), 2)}"]) == 0
    assert_passed(output := capfd.readouterr().out)
    assert torch.cuda.get_device_name() in output and "NCCL 2." in output


def test_a_rank_that_computes_something_else_fails_it(ranks, tmp_path, capsys):
    def run():
        with mock.patch.object(trial.GANZero, "backward", lambda _, loss: (loss * (1 + dist.get_rank())).backward()):
            return main(["check", str(tmp_path)])

    assert ranks(2).run(run, disposable=True) == [1, 1]
    assert [cells[-1] for cells in rows(capsys.readouterr().out).values()] == ["FAILED"] * 5


def test_a_folder_that_the_nodes_do_not_share_fails_it(ranks, tmp_path, capsys):
    def run():
        trial.PATIENCE_SECONDS = 3
        (own := tmp_path / str(dist.get_rank())).mkdir()
        os.chdir(own)
        return main(["check", "runs"])

    assert ranks(2).run(run, disposable=True) == [1, 1]
    output = capsys.readouterr().out
    assert {cells[1] for cells in rows(output).values()} == {"not saved"}
    assert "Save to a directory on a file system that every node shares" in output


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        (["--devices=0"], {}, "--devices must be from 1 to 64"),
        (["--devices=2"], {"RANK": "0"}, "Leave out --devices"),
        ([], {"PMI_RANK": "0", "PMI_SIZE": "4", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"}, "MASTER_ADDR"),
    ],
)
def test_bad_options_name_the_fix(tmp_path, capsys, monkeypatch, options, variables, message):
    monkeypatch.setattr(os, "environ", variables)
    assert main(["check", str(tmp_path), "--cpu", *options]) == 1
    assert message in capsys.readouterr().err


def test_under_mpirun_each_process_is_one_rank(monkeypatch, tmp_path):
    numbers = {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}
    monkeypatch.setattr(os, "environ", {f"OMPI_COMM_WORLD_{name}": value for name, value in numbers.items()})
    monkeypatch.setattr(launch, "_check", lambda *_: [os.environ[name] for name in ("RANK", "WORLD_SIZE")])
    assert launch.run(tmp_path, None, cpu=True) == ["1", "2"]
