"""Schedule files as people type and save them: read like the clean file, or refused with the line and the fix."""

import codecs
import json
import random
import re
import time
from pathlib import Path

import pytest

from gan_zero import Schedule, ScheduleError
from gan_zero.schedule import Phase, PlayerRules

pytest_plugins = ["schedule_fixtures"]

CLEAN = """\
phases:  # régularisation
  - name: discriminator
  - {name: r1, player: discriminator, every: 16, lazy: true}
  - name: generator
    offset: [0]
    start: 1000
players:
  generator: {clip_norm: 0.5}
"""
EXPECTED = Schedule(
    (
        Phase(name="discriminator"),
        Phase(name="r1", player="discriminator", every=16, lazy=True),
        Phase(name="generator", start=1000),
    ),
    {"generator": PlayerRules(clip_norm=0.5)},
)
SAVED_AS = {
    "clean": CLEAN,
    "utf-8 with mark": codecs.BOM_UTF8 + CLEAN.encode(),
    **{f"{encoding} with mark": f"\ufeff{CLEAN}".encode(encoding) for encoding in ("utf-16-le", "utf-16-be")},
    "utf-16 with crlf": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "no-break space in a comment": CLEAN.replace("# ", "#\u00a0"),
    "full-width letters": CLEAN.replace("r1", "\uff52\uff11"),
    "tab and address in a comment": CLEAN.replace("# ", "#\tsee // "),
    "document markers": f"---\n{CLEAN}---\n",
    "json": json.dumps(EXPECTED.to_dict(), indent=2),
    "json with tabs": json.dumps(EXPECTED.to_dict(), indent="\t"),
    "json with tabs in utf-16": json.dumps(EXPECTED.to_dict(), indent="\t").encode("utf-16"),
    "json on one line": json.dumps(EXPECTED.to_dict(), separators=(",", ":")),
}


def refusal(source):
    with pytest.raises(ScheduleError) as error:
        Schedule.load(source)
    return str(error.value)


@pytest.mark.parametrize("form", SAVED_AS)
def test_file_reads_like_the_clean_one(write_schedule, form):
    assert Schedule.load(Path(write_schedule(SAVED_AS[form]))) == EXPECTED


NOT_YAML_TEXT = {
    **{
        encoding: (CLEAN.encode(encoding), 1, "Save the schedule as plain UTF-8")
        for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    },
    **{
        f"{encoding} with mark": (f"\ufeff{CLEAN}".encode(encoding), 1, "Save the schedule as plain UTF-8")
        for encoding in ("utf-32-le", "utf-32-be")
    },
    "utf-16 cut short": (CLEAN.encode("utf-16")[:-1], 8, "not UTF-16"),
    "control character in utf-16": (CLEAN.replace("1000", "\a").encode("utf-16"), 6, "control character U+0007"),
    "windows-1252 comment": (CLEAN.encode("cp1252"), 1, "not UTF-8"),
    "no-break spaces": (CLEAN.replace(" ", "\u00a0"), 1, "invisible character U+00A0"),
    "no-break space in a player": (CLEAN.replace("generator:", "generator\u00a0:"), 8, "invisible character U+00A0"),
    "zero-width space": (CLEAN.replace("every", "every\u200b"), 3, "invisible character U+200B"),
}


@pytest.mark.parametrize("form", NOT_YAML_TEXT)
def test_other_encodings_and_invisible_characters_are_refused(write_schedule, form):
    content, line, words = NOT_YAML_TEXT[form]
    message = refusal(write_schedule(content))
    assert message.startswith(f"schedule.yaml, line {line}: ")
    assert words in message


@pytest.mark.parametrize("form", ["clean", "crlf", "cr", "utf-16-le with mark"])
def test_phases_know_their_lines(write_schedule, form):
    phases = Schedule.load(write_schedule(SAVED_AS[form])).phases
    assert [phase.where for phase in phases] == [f"schedule.yaml, line {line}" for line in (2, 3, 4)]


@pytest.mark.parametrize(
    ("key", "spellings", "value"),
    [
        ("start", ["1e3", "1E+3", "1.0e3", "1_000", '"1000"', "'1e3'", '" 1000 "', "1000.0", "+1000", "01000"], 1000),
        ("start", ["999999999999999"], 10**15 - 1),
        ("weight", ["1e-3", ".001", '"0.001"', "0.001_0"], 0.001),
        ("lazy", ["true", "True", "yes", "ON", '"true"'], True),
        ("lazy", ["false", "No", "off", '"false"'], False),
        ("stop", ["", "null", "~", "none", "None"], None),
        ("offset", ["0", "[0]", '["0"]'], (0,)),
        ("player", ["no", '"no"'], "no"),
    ],
)
def test_spellings_of_one_value(write_schedule, key, spellings, value):
    for spelling in spellings:
        [phase] = Schedule.load(write_schedule(f"phases:\n  - name: g\n    {key}: {spelling}\n")).phases
        assert getattr(phase, key) == value, spelling
        assert type(getattr(phase, key)) is type(value), spelling


def test_anchors_and_merges_are_written_out(write_schedule):
    text = "phases:\n  - &d {name: d, every: 2}\n  - {name: g, <<: *d, offset: 1}\n  - *d\n"
    d, g = Phase(name="d", every=2), Phase(name="g", every=2, offset=(1,))
    assert Schedule.load(write_schedule(text)).phases == (d, g, d)


@pytest.mark.parametrize(
    ("line", "problem", "fix"),
    [
        ("evrey: 2", 'unknown key "evrey"', 'Did you mean "every"?'),
        ("Every: 2", 'unknown key "Every"', 'Did you mean "every"?'),
        ("micro-batches: 2", "unknown key", 'Did you mean "micro_batches"?'),
        ("interval: 2", "unknown key", 'Did you mean "every"?'),
        ("player: encoder, decoder", "has a comma", "`player: [encoder, decoder]`"),
        ("where: here", 'unknown key "where"', "The keys are name, player, every,"),
        ("clip_norm: 1", "unknown key", "under `players`"),
        ("players: {}", "unknown key", "top level"),
        ("name: d", 'the key "name" is repeated; it is first on line 2', "put `- ` before it"),
        ("every:\t2", "found a tab", "spaces"),
        ("every:2", "not valid YAML", "colon and a space"),
        ("  every: 2", "not valid YAML", "indentation"),
        ("offset: [0, 1", "not valid YAML", "opens on line 3"),
        ("every: *nowhere", "undefined alias", "&NAME"),
        ("// every: 2", 'unknown key "// every"', "The keys are"),
        ("// a comment", "not valid YAML", "comments begin with #"),
        ("```", "'`' that cannot start", "Remove it"),
        ("every: 2\0", "control character U+0000", "UTF-8"),
        ('player: "\\UFFFFFFFF"', "escape", "Remove it"),
        ("[a]: 1", "a key must be a word", "key: value"),
        ("<<: 1", "merges mappings", "*NAME"),
        ("every:", "`every` has no value", "remove the key"),
        ('player: ""', "`player` has no value", "remove the key"),
        ("player: {a: b}", "must be a word, but is a mapping", "one word"),
        ("player: []", "empty list", "Name the player"),
        ("player: [a, b, a]", 'lists "a" more than once', "once"),
        ("accumulate: 0", "must be at least 1", "Raise it"),
        ("accumulate_grad_batches: 2", "unknown key", 'Did you mean "accumulate"'),
        ("accumulate: 4\n    every: 2\n    stop: 6", "can never update", "Lower `accumulate`"),
        ("probability: 50", "at most 1, but is 50", "0.25"),
        ("probability: 0", "must be above 0", "remove the phase"),
        ("terms: [a, b]", "must be a mapping", "content: 2"),
        ("terms: {a: 0,5}", 'the term "5" has no weight', "decimal point"),
        ("terms: {a:2}", 'the term "a:2" has no weight', "a colon and a space"),
        ("terms: {1000: 0, 5000: 1}", "a point of a ramp", "under a term's name"),
        ("terms: {a: -1}", "at least 0", "Negate"),
        ("terms: {a: [0, 1]}", "is a list", "ramp"),
        ("terms: {a: {}}", "has no points", "ramp"),
        ("terms: {a: {1,000: 0}}", 'has no weight at "1"', "no commas"),
        ("terms: {a: {start: 5}}", "`iteration` must be a whole number", "from iterations to weights"),
        ("terms: {a: {1000: 0, 1e3: 1}}", "iteration 1000 twice", "Keep one"),
        ("terms: {a: {0: .nan}}", "`terms.a` must be a number", "finite"),
        ("simultaneous: true", "unknown key", "top level"),
        ("every: often", 'must be a whole number, but is "often"', "digits"),
        ("every: true", "must be a whole number", "digits"),
        ("every: [2]", "but is a list", "digits"),
        ("every: 2.5", "must be a whole number, but is 2.5", "fraction"),
        ("start: 10k", "must be a whole number", "1e3"),
        ("start: 1:30", "must be a whole number", "digits"),
        ("start: 1,000", "must be a whole number", "no commas"),
        ("start: 1.000", "may mean 1 or 1000", "without the point"),
        ("start: 1.500", "may mean 1.5 or 1500", "without the point"),
        ("n_critic: 5", "unknown key", "the generator's phase `every: 5`"),
        ("start_epoch: 5", "unknown key", "count iterations"),
        ("weight_decay: 0.1", "unknown key", "on the optimizer"),
        ("start: 1e9999", "at most 1e15", "Lower it"),
        ("stop: .inf", "must be a whole number", "For no limit, remove the key"),
        ("weight: 0,5", "must be a number", "decimal point"),
        ("weight: .nan", "must be a number", "finite"),
        ("weight: 1e999", "too large", "Lower it"),
        ("weight: -1", "at least 0", "Negate the loss"),
        ("lazy: 16", "must be true or false", "`lazy: true`"),
        ("every: 0", "at least 1, but is 0", "Raise it"),
        ("repeat: 0", "at least 1", "Raise it"),
        ("micro_batches: 0", "at least 1", "Raise it"),
        ("start: -1", "at least 0", "Raise it"),
        ("offset: -1", "at least 0", "Raise it"),
        ("offset: 0, 2", "must be a whole number", "brackets"),
        ("offset: [0, 0]", "lists 0 more than once", "`repeat`"),
        ("offset: []", "can never run", "List one"),
        ("offset: 1", "can never run", "below `every`"),
        ("stop: 0", "can never run", "at least 1"),
        ("stop: 16\n    start: 1\n    every: 16", "first due on iteration 16", "at least 17"),
    ],
)
def test_fault_in_a_phase_names_its_line_and_the_fix(write_schedule, line, problem, fix):
    first, second = refusal(write_schedule(f"phases:\n  - name: g\n    {line}\n")).split("\n")
    assert first.startswith("schedule.yaml, line 3: ")
    assert problem in first
    assert fix in second


ONE_PHASE = "phases: [{name: g}]\n"


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("", 1, "the schedule is empty"),
        ("# nothing\n", 1, "the schedule is empty"),
        ("- name: g\n", 1, "must be a mapping with the key `phases`"),
        ("# title\nphase:\n  - name: g\n", 2, 'Did you mean "phases"?'),
        ("phases: []\n", 1, "no phases"),
        ("players: {}\n", 1, "no phases"),
        ("phases:\n  name: g\n", 1, "must be a list, but is a mapping"),
        ("phases:\n\t- name: g\n", 2, "found a tab"),
        ("phases:\n  - generator\n", 2, "Write `- name: generator`"),
        ("phases:\n  - name: g\n  - every: 2\n", 3, "has no `name`"),
        ("phases:\n  - name: path-length\n", 2, "letters, digits and underscores"),
        ("phases:\n  - {name: g, every:2}\n", 2, "Write `every: VALUE`"),
        ("phases:\n  - {name: g, start: 1,000}\n", 2, "A comma has split a value"),
        ("phases:\n  - name: g\nevery: 2\n", 3, "It belongs in a phase"),
        ("phases:\n  - name: généré\n".encode("cp1252"), 2, "not UTF-8"),
        ('{"phases": [{"name": "g",\n "every": 2, "every": 3}]}', 2, '"every" is repeated'),
        (ONE_PHASE * 2, 2, '"phases" is repeated'),
        (f"{ONE_PHASE}---\n{ONE_PHASE}", 3, "second YAML document"),
        (f"{ONE_PHASE}players: [g, d]\n", 2, "must be a mapping from names to rules"),
        (f"{ONE_PHASE}players:\n  clip_norm: 1\n", 3, "under the name of a player"),
        (f"{ONE_PHASE}players:\n  g: {{}}\n  g: {{}}\n", 4, '"g" is repeated'),
        (f"{ONE_PHASE}players:\n  g:\n    clipnorm: 1\n", 4, 'Did you mean "clip_norm"?'),
        (f"{ONE_PHASE}players:\n  g:\n    clip_value: 0\n", 4, "must be above 0"),
        (f"{ONE_PHASE}players:\n  g:\n    nonfinite: zeros\n", 4, 'Did you mean "zero"?'),
    ],
)
def test_fault_in_the_layout_names_its_line(write_schedule, content, line, words):
    message = refusal(write_schedule(content))
    assert message.startswith(f"schedule.yaml, line {line}: ")
    assert words in message


@pytest.mark.parametrize(
    ("source", "start"),
    [
        ({"phases": [{"name": "g"}, {"name": "d", "every": True}]}, "phase 2: `every` must be a whole number"),
        ({"phases": [{"name": "g", "lazy": 1}]}, "phase 1: `lazy` must be true or false"),
        ({"phases": [{"name": "g", "weight": float("nan")}]}, "phase 1: `weight` must be a number"),
        ({"phases": [{"name": 1}]}, "phase 1: `name` must be a word"),
        ({"phases": [{"name": "g"}], "players": {"g": {"clip_norm": -1}}}, 'player "g": `clip_norm` must be above 0'),
        ({"phases": [{"name": "g"}], "players": {0: {}}}, "player 0: a player's name must be a string"),
        ([{"name": "g"}], "can't load a schedule from a value of type list"),
        ("phases:\n  - name: g\n", '"phases:\\n  - name: g\\n" is not a path'),
    ],
)
def test_fault_in_python_data_names_its_place(source, start):
    assert refusal(source).startswith(start)


def test_path_that_is_not_a_file_is_explained(write_schedule):
    write_schedule(CLEAN)
    assert refusal("schedule.yml").startswith('schedule.yml: there is no such file.\nDid you mean "schedule.yaml"?')
    assert refusal("nowhere/schedule.yaml").startswith("nowhere/schedule.yaml: there is no such file.\nCheck the path")
    assert refusal(".").startswith(".: can't be read")


def test_yaml_builds_no_objects(write_schedule):
    message = refusal(write_schedule("phases:\n  - name: !!python/object/apply:os.mkdir [made]\n"))
    assert message.startswith('schedule.yaml, line 2: found the tag "!!python/object/apply:os.mkdir"')
    assert not Path("made").exists()


def multiplying(pattern):
    """Thirty anchors, each holding the one before it nine times."""
    levels = (f"k{n + 1}: &a{n + 1} " + pattern % ", ".join([f"*a{n}"] * 9) for n in range(30))
    return "k0: &a0 {x: 1}\n" + "\n".join(levels)


PAST_A_LIMIT = {
    "large file": (CLEAN + "#" * 256 * 1024, "larger than 256 KiB"),
    "long list": ("phases: [" + "1," * 100_000 + "]", "more than 10000 values"),
    "deep brackets": ("phases: " + "[" * 100_000, "nested more than 12 deep"),
    "deep dashes": ("- " * 50_000, "nested more than 12 deep"),
    "alias in itself": ("phases: &a [*a]", "nested more than 12 deep"),
    "alias bomb": (multiplying("[%s]"), "more than 10000 values"),
    "merge bomb": (multiplying("{<<: [%s]}"), "more than 10000 values"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_file_past_a_limit_is_refused_at_once(write_schedule, case):
    content, words = PAST_A_LIMIT[case]
    began = time.process_time()
    assert words in refusal(write_schedule(content))
    assert time.process_time() - began < 3


def test_damaged_file_loads_or_is_refused_with_a_line(write_schedule):
    rng = random.Random(0)
    refused = 0
    for _ in range(500):
        data = bytearray(CLEAN.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 4)] = [rng.choice(b"\t\n :-,[]{}&*!|>?%\"'\\#0e.\xff\x01")]
        try:
            Schedule.load(write_schedule(bytes(data)))
        except ScheduleError as error:
            refused += 1
            assert re.fullmatch(r"schedule\.yaml, line \d+: .+\n.+", str(error)), bytes(data)
    assert refused > 250
