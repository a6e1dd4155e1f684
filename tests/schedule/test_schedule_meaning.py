"""What a schedule that loads tells the trainer."""

import copy
import dataclasses
import doctest
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gan_zero import Schedule, ScheduleError
from gan_zero.schedule import Phase, PlayerRules

pytest_plugins = ["schedule_fixtures"]

PLAYERS = ("generator", "discriminator")
HORIZON = 80
FULL = {
    "phases": [
        {"name": "discriminator", "repeat": 2, "micro_batches": 4, "compile": True},
        {"name": "r1", "player": "discriminator", "every": 16, "lazy": True, "weight": 0.5},
        {"name": "generator", "every": 5, "offset": [1, 3], "start": 10, "stop": 99, "cuda_graph": True},
    ],
    "players": {"generator": {"clip_norm": 1.0, "clip_value": 1e-7, "nonfinite": "error"}},
}


@st.composite
def timings(draw):
    every = draw(st.integers(1, 9))
    return {
        "every": every,
        "offset": draw(st.lists(st.integers(0, every - 1), min_size=1, unique=True)),
        "start": draw(st.integers(0, 20)),
        "stop": draw(st.none() | st.integers(0, 40)),
    }


def iterations_of(timing):
    """Counted out rather than computed with a remainder."""
    beats = {beat for offset in timing["offset"] for beat in range(offset, HORIZON, timing["every"])}
    return beats & set(range(timing["start"], HORIZON if timing["stop"] is None else timing["stop"]))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(timings(), min_size=1, max_size=3))
def test_due_matches_counting_and_only_phases_that_never_run_are_refused(drawn):
    source = {"phases": [{"name": f"p{index}", **timing} for index, timing in enumerate(drawn)]}
    expected = [iterations_of(timing) for timing in drawn]
    if not all(expected):
        with pytest.raises(ScheduleError, match="can never run"):
            Schedule.load(source)
        return
    schedule = Schedule.load(source)
    assert [phase.first_iteration for phase in schedule.phases] == [min(runs) for runs in expected]
    for iteration in range(HORIZON):
        names = [f"p{index}" for index, runs in enumerate(expected) if iteration in runs]
        assert [phase.name for phase in schedule.due(iteration)] == names


def test_default_runs_players_last_to_first():
    due = Schedule.default(PLAYERS).due(7)
    assert [(phase.name, phase.player) for phase in due] == [("discriminator",) * 2, ("generator",) * 2]


def test_phase_listed_twice_is_due_twice_and_a_repeated_one_once():
    schedule = Schedule.load({"phases": [{"name": "d"}, {"name": "g", "repeat": 3}, {"name": "d"}]})
    assert [phase.name for phase in schedule.due(0)] == ["d", "g", "d"]


def test_only_a_lazy_loss_is_multiplied_by_every():
    assert Phase(name="r1", every=16, weight=0.5, lazy=True).loss_factor == 8
    assert Phase(name="r1", every=16, weight=0.5).loss_factor == 0.5


def test_lazy_correction_sums_over_the_lazy_phases_of_that_player_alone():
    schedule = Schedule(
        (
            Phase(name="d"),
            Phase(name="a", player="d", every=4, lazy=True, start=1000),
            Phase(name="b", player="d", every=12, lazy=True),
            Phase(name="c", player="d", every=2),
            Phase(name="g", every=3),
        )
    )
    assert schedule.lazy_correction("d") == pytest.approx(3 / 4)
    assert schedule.lazy_correction("g") == 1


def test_player_without_rules_gets_the_defaults():
    schedule = Schedule.load(FULL)
    assert schedule.rules("generator") == PlayerRules(1.0, 1e-7, "error")
    assert schedule.rules("discriminator") == PlayerRules(None, None, "skip")


def test_schedule_survives_json_pickle_and_deepcopy(write_schedule):
    schedule = Schedule.load(FULL)
    assert json.loads(json.dumps(schedule.to_dict())) == schedule.to_dict()
    from_file = Schedule.load(write_schedule(json.dumps(schedule.to_dict())))
    for twin in (from_file, Schedule.load(schedule.to_dict()), copy.deepcopy(schedule), Schedule.load(schedule)):
        assert twin == schedule
        assert hash(twin) == hash(schedule)
    unpickled = pickle.loads(pickle.dumps(from_file))
    assert unpickled == schedule
    assert unpickled.phases[0].where == "schedule.yaml, line 1"


def test_numpy_numbers_become_plain_ones():
    phase = Phase(name="g", every=np.int64(4), weight=np.float32(0.5))
    assert (phase.every, type(phase.every), phase.weight, type(phase.weight)) == (4, int, 0.5, float)


def test_entries_made_in_python_check_themselves_and_are_frozen():
    with pytest.raises(ScheduleError, match="`every` must be at least 1"):
        Phase(name="g", every=0)
    with pytest.raises(ScheduleError, match="`clip_norm` must be above 0"):
        PlayerRules(clip_norm=0)
    with pytest.raises(ScheduleError, match="no phases"):
        Schedule(())
    with pytest.raises(dataclasses.FrozenInstanceError):
        Phase(name="g").every = 2


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "  - {name: r1, every: 16}",
            'schedule.yaml, line 3: phase "r1" has no player, and "r1" is not one (generator, discriminator).\n'
            "Add `player: discriminator`.",
        ),
        ("  - {name: generater}", 'Did you mean "generator"? Change `name`'),
        ("  - {name: r1, player: disc}", 'which is not one (generator, discriminator).\nDid you mean "discriminator"?'),
        ("  - {name: pl, player: generator}", 'line 3: phase "pl" has no method `pl_loss`.\nAdd `def pl_loss(self, '),
        ("  - {name: r1_loss, player: generator}", 'no method `r1_loss_loss`.\nDid you mean "r1"?'),
        ("  - {name: R1, player: generator}", 'Did you mean "r1"?'),
        ("players:\n  Generator: {}", 'line 4: there are rules for "Generator", which is not a player'),
    ],
)
def test_schedule_that_does_not_fit_the_module_is_refused(write_schedule, lines, message):
    schedule = Schedule.load(write_schedule(f"phases:\n  - name: generator\n{lines}\n"))
    with pytest.raises(ScheduleError) as error:
        schedule.check(PLAYERS, {"generator", "discriminator", "r1"})
    assert message in str(error.value)


def test_spare_players_and_loss_methods_are_allowed():
    assert Schedule.load(FULL).check((*PLAYERS, "encoder"), {"generator", "discriminator", "r1", "spare"}) is None


@pytest.mark.parametrize("kind", [Phase, Schedule])
def test_docstring_examples(kind):
    examples = doctest.DocTestParser().get_doctest(kind.__doc__, {kind.__name__: kind}, kind.__name__, None, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted and not result.failed


def test_schedules_and_the_command_line_import_nothing_heavy():
    script = (
        "import sys, gan_zero.schedule, gan_zero.cli\n"
        "try: gan_zero.cli.main(['--help'])\n"
        "finally: print(sorted({'torch', 'deepspeed', 'lightning', 'pytorch_lightning'} & set(sys.modules)))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "schedule" in output
    assert output.endswith("[]\n")


def test_a_ramp_is_linear_between_its_points_and_constant_outside_them():
    phase = Phase(name="g", terms={"content": 2, "adversarial": {"50": 1, 10: 0, 20: 4}, "late": {7: 3}})
    for iteration in range(60):
        ramp = pytest.approx(np.interp(iteration, [10, 20, 50], [0, 4, 1]))
        assert phase.term_weights(iteration) == {"content": 2, "adversarial": ramp, "late": 3}


def test_each_phase_runs_with_its_own_chance_and_the_draws_never_change():
    schedule = Schedule((Phase(name="d", probability=0.25), Phase(name="d", probability=0.5, every=2)))
    counts = [len(schedule.due(iteration)) for iteration in range(8000)]
    assert sum(counts[1::2]) / 4000 == pytest.approx(0.25, abs=0.02)
    assert [counts[::2].count(both) / 4000 for both in range(3)] == pytest.approx([3 / 8, 1 / 2, 1 / 8], abs=0.025)
    assert counts[:16] == [0, 1, 1, 0, 1, 1, 1, 0, 1, 0, 1, 0, 2, 0, 1, 1]  # A resumed run relies on these.


def test_the_newer_keys_survive_json_and_a_fault_in_a_term_names_its_own_line(write_schedule):
    phase = {"name": "g", "player": ["a", "b"], "accumulate": 2, "probability": 0.5, "terms": {"x": {1: 0, 9: 1}}}
    schedule = Schedule.load({"phases": [phase], "simultaneous": True})
    assert Schedule.load(write_schedule(json.dumps(schedule.to_dict()))) == schedule != Schedule(schedule.phases)
    with pytest.raises(ScheduleError, match='has the player "b", which is not one'):
        schedule.check(["a"], ["g"])
    with pytest.raises(ScheduleError, match=r"line 6: `terms\.x` must be a number"):
        Schedule.load(write_schedule("phases:\n  - name: g\n    terms:\n      x:\n        0: 1\n        9: half\n"))
    with pytest.raises(ScheduleError, match="line 2: `simultaneous` must be true or false"):
        Schedule.load(write_schedule("phases: [{name: g}]\nsimultaneous: maybe\n"))
