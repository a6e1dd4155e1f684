"""Users' names stay text, in pictures, tables and terminals."""

import io
from unittest import mock
from xml.etree import ElementTree

import matplotlib
import torch

from gan_zero import GANZero, memory_report
from gan_zero.checkpoint import Piece, Snapshot, Writer
from gan_zero.cli import main
from gan_zero.comm.group import Group
from gan_zero.text import align

SHOWN = {"cost_$1_$2": "cost_$1_$2", "_$x$ {0} %s <&>": "_$x$ {0} %s <&>", "a\nb\x1b[2J": r"a\nb\x1b[2J"}


def test_the_memory_report_shows_names_as_they_are(ranks, tmp_path):
    def train():
        networks = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in SHOWN)
        players = dict(zip(SHOWN, networks, strict=True))
        zero = GANZero(networks, {name: torch.optim.SGD(net.parameters()) for name, net in players.items()})
        for name, network in players.items():
            with zero.phase(name) as optimizer:
                zero.backward(network(torch.ones(2)).sum())
                optimizer.step()
        return memory_report(networks)

    [report] = ranks(1).run(train)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        report.save(tmp_path / "memory.svg")
    texts = set(ElementTree.parse(tmp_path / "memory.svg").getroot().itertext())
    for name, shown in SHOWN.items():
        assert f"{shown}: weights" in texts and (shown in texts) == (name in report.peaks)
        assert f"\n  {shown}  " in str(report)


def test_inspect_shows_names_as_they_are_on_any_terminal(tmp_path):
    player = {"class": "Odd", "param_groups": [{"params": [], "lr": "auto"}], "state": {"w": {"step": torch.ones(2)}}}
    pieces = [Piece("weights/größe\x07.w", (1,), 0, torch.ones(1))]
    path = tmp_path / "[{0}*$HOME\x1b].ckpt"
    Writer(Group()).save(path, Snapshot(pieces, {"players": dict.fromkeys(SHOWN, player)}))
    with mock.patch("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        assert main(["inspect", "--tensors", str(path)]) == 0
    output = terminal.buffer.getvalue().decode()
    assert output.replace("\n", "").isprintable()
    assert all(text in output for text in [*SHOWN.values(), r"gr\xf6\xdfe\x07.w", r"[{0}*$HOME\x1b].ckpt"])


def test_columns_line_up_with_wide_characters_and_ignore_one_endless_cell():
    assert align([["生成器", "1"], ["critic", "2"]]) == ["生成器  1", "critic  2"]
    assert len(align([["x" * 4000, "1"], ["y", "2"]])[1]) < 300
