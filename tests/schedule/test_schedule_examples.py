"""The shipped schedules do what their comments say, and the manual's page is true."""

import re
import shlex
from pathlib import Path

import pytest

from gan_zero import Schedule, ScheduleError
from gan_zero.cli import main

pytest_plugins = ["schedule_fixtures"]

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "schedules"
PAGE = (ROOT / "docs" / "schedules.md").read_text(encoding="utf-8")


def example(name):
    return Schedule.load(EXAMPLES / f"{name}.yaml")


def updates(schedule, iterations):
    """For each iteration, the initial of the player of each update."""
    return ["".join(phase.player[0] * phase.repeat for phase in schedule.due(iteration)) for iteration in iterations]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, flags=re.DOTALL | re.MULTILINE)


def test_alternating_players_never_share_a_batch():
    assert updates(example("alternating"), range(6)) == ["d", "g"] * 3


def test_wgan_critic_sees_five_fresh_batches_before_each_generator_update():
    assert updates(example("wgan"), range(15)) == ["d", "d", "d", "d", "dg"] * 3


def test_stylegan_has_the_intervals_and_corrections_of_the_paper():
    schedule = example("stylegan")
    assert updates(schedule, range(32)) == (["ggdd", "gd", "gd", "gd"] + ["ggd", "gd", "gd", "gd"] * 3) * 2
    factors = {phase.name: phase.loss_factor for phase in schedule.phases}
    assert factors == {"generator": 1, "path_length": 4, "discriminator": 1, "r1": 16}
    assert schedule.lazy_correction("generator") == pytest.approx(4 / 5)
    assert schedule.lazy_correction("discriminator") == pytest.approx(16 / 17)
    assert schedule.rules("generator").nonfinite == schedule.rules("discriminator").nonfinite == "zero"


def test_late_discriminator_takes_over_with_no_gap_and_no_overlap():
    schedule = example("late_discriminator")
    assert updates(schedule, range(10_002)) == ["g"] * 10_000 + ["dg"] * 2
    assert [schedule.due(iteration)[-1].name for iteration in (9_999, 10_000)] == ["reconstruction", "generator"]


def test_distillation_updates_the_fake_score_five_times_as_often_as_the_student():
    schedule = example("distillation")
    schedule.check(("student", "fake_score"), {"student", "fake_score"})
    assert updates(schedule, range(10)) == ["f", "f", "f", "f", "fs"] * 2


def test_page_lists_every_example_and_every_key():
    data = example("stylegan").to_dict()
    for key in [*data["phases"][0], *data["players"]["generator"]]:
        assert f"| `{key}` |" in PAGE
    assert set(re.findall(r"\(\.\./examples/schedules/(.+?)\)", PAGE)) == {path.name for path in EXAMPLES.iterdir()}


@pytest.mark.parametrize("block", blocks("yaml"))
def test_yaml_on_the_page_loads_and_fits_the_default_players(write_schedule, block):
    schedule = Schedule.load(write_schedule(block))
    assert {phase.player for phase in schedule.phases} == {"generator", "discriminator"}


def test_python_on_the_page_runs():
    [block] = blocks("python")
    names = {}
    exec(block, names)
    assert updates(names["schedule"], range(2)) == ["dg", "d"]


def test_command_on_the_page_prints_what_is_shown(monkeypatch, capsys):
    [block] = blocks("console")
    command, shown = block.split("\n", 1)
    monkeypatch.chdir(ROOT)
    assert main(shlex.split(command.removeprefix("$ gan-zero"))) == 0
    assert capsys.readouterr().out == shown


def test_error_on_the_page_is_the_real_one(write_schedule):
    with pytest.raises(ScheduleError) as error:
        Schedule.load(write_schedule(blocks("yaml")[0].replace("every: 16", "evrey: 16")))
    assert f"{error.value}\n" in blocks("text")
