"""`gan-zero schedule`, and the frame that every subcommand shares."""

import os
import subprocess
import sys

import pytest

import gan_zero.cli
from gan_zero.cli import main

pytest_plugins = ["schedule_fixtures"]


@pytest.fixture
def draw(write_schedule, capsys):
    def run(phases, *options, status=0):
        assert main(["schedule", write_schedule(f"phases: [{phases}]"), *options]) == status
        return capsys.readouterr()

    return run


def drawn_runs(output, name):
    """Reads the charts back: {iteration: whether the phase is drawn as due}."""
    cells = {}
    for block in output.split("\n\n"):
        if block.startswith("iteration"):
            rows = dict(line.split(maxsplit=1) for line in block.splitlines())
            cells |= {
                iteration: mark != "." for iteration, mark in enumerate(rows[name], int(rows["iteration"].split()[0]))
            }
    return cells


def test_chart_shows_repeats_offsets_and_idle_iterations(draw):
    phases = "{name: discriminator, every: 4, offset: [0, 1], repeat: 3}, {name: generator, every: 4, offset: 2}"
    output = draw(phases, "--iterations", "12")
    assert output.err == ""
    assert (
        "iteration      0         10\n"
        "discriminator  33..33..33..\n"
        "generator      ..#...#...#.\n"
        "(no update)       ^   ^   ^\n"
    ) in output.out


def test_the_recomputed_modules_are_shown(draw):
    assert (
        "recomputes generator.blocks.* and head\n"
        in draw("{name: generator, recompute: [generator.blocks.*, head]}").out
    )


def test_tables_show_every_option(draw):
    phase = (
        "{name: r1, player: generator, every: 4, lazy: on, weight: 2, micro_batches: 2, compile: on, cuda_graph: on}"
    )
    output = draw(phase).out
    assert "every 4  lazy, loss x 8, 2 micro-batches, compiled, CUDA graph\n" in output
    assert "generator  nonfinite skip, lr x 0.8 and betas ^ 0.8 (lazy)\n" in output


@pytest.mark.parametrize("width", ["5", "50"])
def test_late_first_run_and_stop_are_drawn_from_both_sides(draw, width):
    output = draw("{name: generator, every: 1000, start: 1, stop: 1000000000001}", "--iterations", width).out
    cells = drawn_runs(output, "generator")
    assert {iteration for iteration, due in cells.items() if due} == {1000, 10**12}
    assert {0, 999, 1001, 10**12 + 1} <= set(cells)


def test_from_draws_that_stretch_alone(draw):
    output = draw("{name: generator, every: 2, stop: 9000}", "--from", "77", "--iterations", "3").out
    assert drawn_runs(output, "generator") == {77: False, 78: True, 79: False}


def test_changes_past_the_last_chart_are_mentioned(draw):
    output = draw(", ".join(f"{{name: generator, start: {n}000}}" for n in range(10))).out
    assert output.count("\niteration ") == 8
    assert "--from 7990" in output


def test_unusual_player_is_noted_until_the_players_are_given(draw):
    assert 'line 1: note: "GENERATOR" is not a default player' in draw("{name: pl, player: GENERATOR}").err
    assert 'Did you mean "generator"?' in draw("{name: generater}").err
    output = draw("{name: student}", "--players", "student,critic")
    assert output.err == ""
    assert "critic   never updated" in output.out


@pytest.mark.parametrize(
    ("phases", "options", "words"),
    [
        ("{name: generator, evrey: 2}", [], 'schedule.yaml, line 1: unknown key "evrey"'),
        ("{name: r1}", ["--players", "generator,discriminator"], "Add `player: discriminator`."),
        ("{name: generator}", ["--players", ","], "--players names nobody"),
        ("{name: generator}", ["--iterations", "0"], "from 1 to 1000"),
        ("{name: generator}", ["--from", "-1"], "count from 0"),
    ],
)
def test_bad_input_is_explained_on_stderr(draw, phases, options, words):
    output = draw(phases, *options, status=1)
    assert output.out == ""
    assert output.err.startswith("gan-zero: ")
    assert words in output.err


def test_rules_for_a_player_with_no_phase_are_refused(write_schedule, capsys):
    assert main(["schedule", write_schedule("phases: [{name: generator}]\nplayers: {generater: {clip_norm: 1}}")]) == 1
    assert 'line 2: there are rules for "generater"' in capsys.readouterr().err


def test_no_command_prints_the_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "usage: gan-zero" in capsys.readouterr().err


def test_new_module_becomes_a_command_and_its_os_error_a_message(tmp_path, monkeypatch, capsys):
    (tmp_path / "opener.py").write_text(
        "def add_parsers(subparsers):\n"
        "    subparsers.add_parser('open').set_defaults(run=lambda arguments: open('absent.txt'))\n"
    )
    monkeypatch.setattr(gan_zero.cli, "__path__", [str(tmp_path)])
    monkeypatch.chdir(tmp_path)
    assert main(["open"]) == 1
    assert capsys.readouterr().err == "gan-zero: [Errno 2] No such file or directory: 'absent.txt'\n"


def test_closed_pipe_ends_quietly(write_schedule):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "gan_zero.cli", "schedule", write_schedule("phases: [{name: generator}]")]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


def test_sums_draws_terms_and_joint_players_are_drawn(write_schedule, capsys):
    path = write_schedule(
        "simultaneous: true\n"
        "phases:\n"
        "  - {name: generator, player: [generator, encoder], accumulate: 3, every: 2, start: 1,\n"
        "     terms: {content: 2, adversarial: {5: 0.1, 1: 0}}}\n"
        "  - {name: discriminator, probability: 0.5}\n"
    )
    assert main(["schedule", path, "--from", "4", "--iterations", "12"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    due = [gan_zero.Schedule.load(path).due(iteration) for iteration in range(4, 16)]
    for line in (
        "generator generator + encoder every 2, from 1 accumulates 3",
        "discriminator discriminator every iteration, with probability 0.5",
        "generator/content 2",
        "generator/adversarial 0 at 1, to 0.1 at 5",
        "encoder nonfinite skip",
        "generator o.#.o.o.#.o.",
        "discriminator " + "".join("#" if phases and phases[-1].name == "discriminator" else "-" for phases in due),
    ):
        assert line in lines
    assert any(line.startswith("simultaneous: ") for line in lines)
    assert lines[-1].endswith("o adds to its sum - left out by chance")
