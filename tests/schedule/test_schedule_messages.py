"""No input makes a schedule's error long, or turns it into another kind of error."""

import pytest

from gan_zero import Schedule, ScheduleError

LONG = "a" * 100_000
FILES = {
    "alias": f"phases: *{LONG}",
    "anchor twice": f"phases: [&{LONG} a, &{LONG} b]",
    "tag handle": f"phases: !{LONG}!b c",
    "name": f"phases: [{{name: {LONG}, offset: 3}}]",
    "name by many aliases": f"phases: [&a {{name: {LONG}}}{', *a' * 3000}]",
    "padded number": f"phases: [{{name: a, every: '1.000{' ' * 900}'}}]",
    "digits": f"phases: [{{name: a, every: {'9' * 5000}}}]",
    "version": f"%YAML 1.{'9' * 5000}\n---\nphases: []",
}
PHASES = {
    "every": {"name": "a", "every": 10**5000},
    "weight": {"name": "a", "weight": -(10**5000)},
    "flag": {"name": "a", "lazy": 10**5000},
    "key": {"name": "a", 10**5000: 1},
    "name": {"name": LONG, "offset": 3},
}


def refusal(source):
    with pytest.raises(ScheduleError) as refused:
        Schedule.load(source).check(["generator"], ["generator"])
    assert len(str(refused.value)) < 1100
    return str(refused.value)


@pytest.mark.parametrize("case", FILES)
def test_a_file_gets_a_short_message_with_its_line(tmp_path, case):
    (tmp_path / "mine.yaml").write_text(FILES[case])
    assert "mine.yaml, line 1: " in refusal(tmp_path / "mine.yaml")


@pytest.mark.parametrize("case", PHASES)
def test_a_mapping_gets_a_short_message_with_its_phase(case):
    assert refusal({"phases": [PHASES[case]]}).startswith("phase 1: ")


def test_a_path_that_leads_nowhere_gets_a_short_message(tmp_path):
    (tmp_path / "loop.yaml").symlink_to("loop.yaml")
    assert "loop.yaml: can't be read" in refusal(tmp_path / "loop.yaml")
    assert "can't be read" in refusal(tmp_path / LONG)
    assert "is not a path" in refusal("a\0.yaml")
