"""`gan-zero schedule FILE`: check a schedule and draw which phase runs when."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence

from gan_zero.schedule import Phase, Schedule
from gan_zero.schedule.errors import did_you_mean
from gan_zero.text import align

_DEFAULT_PLAYERS = ("generator", "discriminator")
_DEFAULT_ITERATIONS = 50
_MAX_ITERATIONS = 1000
_MAX_CHARTS = 8
_TICK = 10


def add_parsers(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the subcommand `schedule`."""
    parser = subparsers.add_parser(
        "schedule",
        help="check a schedule file and draw which phase runs when",
        description="Check a schedule file, list its phases, and draw them from iteration 0 and around each "
        "iteration where one first runs or stops.",
    )
    parser.add_argument("file", metavar="FILE", help="the schedule, in YAML or JSON")
    parser.add_argument(
        "--players",
        metavar="NAME,NAME",
        help="your module's players, to check the phases against (default: those that the phases name)",
    )
    parser.add_argument("--from", dest="first", type=int, metavar="N", help="draw one chart, from this iteration")
    parser.add_argument(
        "--iterations",
        type=int,
        default=_DEFAULT_ITERATIONS,
        metavar="N",
        help="iterations in each chart (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    """Check the schedule, print its phases and charts, and return the exit status."""
    if not 1 <= arguments.iterations <= _MAX_ITERATIONS:
        raise ValueError(f"--iterations is {arguments.iterations}. Pass a number from 1 to {_MAX_ITERATIONS}.")
    if arguments.first is not None and arguments.first < 0:
        raise ValueError(f"--from is {arguments.first}, but iterations count from 0. Pass 0 or more.")
    schedule = Schedule.load(arguments.file)
    players = _players(schedule, arguments.players)
    schedule.check(players, losses={phase.name for phase in schedule.phases})

    firsts = _chart_starts(schedule, arguments.iterations) if arguments.first is None else [arguments.first]
    charts = [_chart(schedule, range(first, first + arguments.iterations)) for first in firsts[:_MAX_CHARTS]]
    blocks = [
        _table([("phase", "player", "runs", "options"), *map(_phase_row, schedule.phases)]),
        _table([("player", "rules"), *((player, _describe_player(schedule, player)) for player in players)]),
        *charts,
        _legend(schedule, charts),
    ]
    if rows := [row for phase in schedule.phases for row in _term_rows(phase)]:
        blocks.insert(1, _table([("term", "weight"), *rows]))
    if schedule.simultaneous:
        blocks.insert(1, "simultaneous: all phases take their gradients from the same weights, and then all update")
    if len(firsts) > _MAX_CHARTS:
        blocks.append(f"Later changes are not drawn. For the next, pass --from {firsts[_MAX_CHARTS]}.")
    print("\n\n".join(blocks))
    if arguments.players is None:
        for note in _notes_on_players(schedule):
            print(note, file=sys.stderr)
    return 0


def _players(schedule: Schedule, option: str | None) -> list[str]:
    if option is None:
        return list(dict.fromkeys(player for phase in schedule.phases for player in phase.players))
    players = list(dict.fromkeys(option.replace(",", " ").split()))
    if not players:
        raise ValueError("--players names nobody. Pass the names with commas: --players generator,discriminator.")
    return players


def _notes_on_players(schedule: Schedule) -> Iterator[str]:
    """Yield a note for each player that may be a mistake. Without the module, that can't be known for sure."""
    seen = set(_DEFAULT_PLAYERS)
    for phase, player in ((each, name) for each in schedule.phases for name in each.players):
        if player not in seen:
            seen.add(player)
            yield (
                f'{phase.where}: note: "{player}" is not a default player, so the module must list it in '
                f"`players`. {did_you_mean(player, _DEFAULT_PLAYERS)}Pass --players to check."
            )


def _phase_row(phase: Phase) -> tuple[str, str, str, str]:
    return phase.name, " + ".join(phase.players), ", ".join(_when(phase)), ", ".join(_options(phase))


def _term_rows(phase: Phase) -> Iterator[tuple[str, str]]:
    for name, weight in (phase.terms or {}).items():
        if isinstance(weight, Mapping):
            yield f"{phase.name}/{name}", ", to ".join(f"{each:.10g} at {point}" for point, each in weight.items())
        else:
            yield f"{phase.name}/{name}", f"{weight:.10g}"


def _when(phase: Phase) -> Iterator[str]:
    if phase.every == 1:
        yield "every iteration"
    elif phase.offset == (0,):
        yield f"every {phase.every}"
    else:
        yield f"every {phase.every} at offset {' and '.join(map(str, phase.offset))}"
    if phase.start:
        yield f"from {phase.start}"
    if phase.stop is not None:
        yield f"before {phase.stop}"
    if phase.probability < 1:
        yield f"with probability {phase.probability:.10g}"
    if phase.repeat > 1:
        yield f"{phase.repeat} times"


def _options(phase: Phase) -> Iterator[str]:
    if phase.lazy:
        yield "lazy"
    if phase.loss_factor != 1:
        yield f"loss x {phase.loss_factor:.10g}"
    if phase.accumulate > 1:
        yield f"accumulates {phase.accumulate}"
    if phase.micro_batches > 1:
        yield f"{phase.micro_batches} micro-batches"
    if phase.recompute:
        yield f"recomputes {' and '.join(phase.recompute)}"
    if phase.compile:
        yield "compiled"
    if phase.cuda_graph:
        yield "CUDA graph"


def _describe_player(schedule: Schedule, player: str) -> str:
    if all(player not in phase.players for phase in schedule.phases):
        return "never updated: no phase has this player"
    rules, correction = schedule.rules(player), schedule.lazy_correction(player)
    limits = {"clip_norm": rules.clip_norm, "clip_value": rules.clip_value}
    parts = [f"{key} {limit:.10g}" for key, limit in limits.items() if limit is not None]
    parts.append(f"nonfinite {rules.nonfinite}")
    if correction != 1:
        parts.append(f"lr x {correction:.4g} and betas ^ {correction:.4g} (lazy)")
    return ", ".join(parts)


def _chart_starts(schedule: Schedule, width: int) -> list[int]:
    """Where charts begin, so that each phase's first run and each stop is seen with what comes after it."""
    changes = {phase.first_iteration for phase in schedule.phases}
    changes |= {phase.stop for phase in schedule.phases if phase.stop is not None}
    margin = width // 5
    starts = [0]
    for change in sorted(changes):
        if change + margin >= starts[-1] + width:
            first = change - margin
            starts.append(first - first % _TICK if margin >= _TICK else first)
    return starts


def _chart(schedule: Schedule, iterations: range) -> str:
    spacing = _TICK if len(str(iterations[-1])) < _TICK else 2 * _TICK
    rows = [("iteration", "".join(f"{tick:<{spacing}}" for tick in iterations[::spacing]))]
    due = [schedule.due_by_label(iteration) for iteration in iterations]
    for label, phase in schedule.by_label.items():
        rows.append((phase.name, "".join(_marks(phase, iterations, [label in each for each in due]))))
    if not all(due):
        rows.append(("(no update)", "".join(" " if each else "^" for each in due)))
    return _table(rows)


def _marks(phase: Phase, iterations: range, runs: Sequence[bool]) -> Iterator[str]:
    """Yield the mark of each iteration. `runs` says on which of them the phase runs."""
    count = phase.count_due(iterations[0]) * phase.repeat % phase.accumulate
    # Where a sum stands after earlier draws is known only by making them all.
    is_known = phase.accumulate == 1 or phase.probability == 1 or iterations[0] <= phase.first_iteration
    for iteration, is_run in zip(iterations, runs, strict=True):
        if not is_run:
            yield "-" if phase.is_due(iteration) else "."
            continue
        updates, count = divmod(count + phase.repeat, phase.accumulate)
        yield "?" if not is_known else "o#"[updates] if updates < 2 else str(updates) if updates < 10 else "+"


def _legend(schedule: Schedule, charts: Sequence[str]) -> str:
    entries = {
        "# one update   2-9 that many   + ten or more   . not due": True,
        "o adds to its sum": any(phase.accumulate > 1 for phase in schedule.phases),
        "- left out by chance": any(phase.probability < 1 for phase in schedule.phases),
        "? o or #, by earlier draws": any("?" in chart for chart in charts),
    }
    return "   ".join(entry for entry, is_used in entries.items() if is_used)


def _table(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(align(rows))
