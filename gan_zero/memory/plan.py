"""The text of `gan-zero plan`."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import yaml
from torch.optim import Optimizer

from gan_zero.memory.activations.timeline import Event
from gan_zero.memory.estimate import Estimator, shard_ranks
from gan_zero.memory.remedies import listed_settings
from gan_zero.memory.search import Choice, Planner
from gan_zero.reports.common import needing_matplotlib, save_figure
from gan_zero.schedule import Phase, Schedule
from gan_zero.text import align, readable_size
from gan_zero.zero.settings import Settings

_CONTEXT_BYTES = 10**9  # CUDA's context, its libraries' workspaces, and NCCL's buffers.
_ALLOCATOR_SHARE = 0.1  # Of the card: what the allocator can't use, and the plan's own error.


@dataclasses.dataclass(frozen=True)
class Row:
    """The bytes on the fullest rank under one setting."""

    state: int
    host: int
    peaks: Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class Answer:
    """The plan for one number of GPUs. If a choice fits the card, it is the last of the rows."""

    ranks: int
    rows: Mapping[str, Row]
    card_bytes: int | None
    choice: Choice | None

    @property
    def room(self) -> float | None:
        return None if self.card_bytes is None else _room(self.card_bytes)


def answer(planner: Planner, fixed: Settings, ranks: int, card_bytes: int | None) -> Answer:
    """Work out the peaks under each listed setting, and the fastest choice that fits the card, if one is given."""
    choices = {label: Choice(settings, planner.given, 0) for label, settings in listed_settings(fixed).items()}
    if choice := None if card_bytes is None else planner.fastest(fixed, ranks, _room(card_bytes)):
        choices["fastest that fits"] = choice
    rows = {
        label: Row(*_state(planner.estimator, each.settings, ranks), planner.peaks(each.settings, ranks, each.keys))
        for label, each in choices.items()
    }
    return Answer(ranks, rows, card_bytes, choice)


def players(estimator: Estimator, optimizers: Mapping[str, Optimizer]) -> list[str]:
    """Return the plan's first lines: the module, and each player's optimizer and size."""
    assumed = "" if hasattr(estimator.module, "configure_optimizers") else " (assumed)"
    kinds: dict[str | None, str] = {name: type(each).__name__ + assumed for name, each in optimizers.items()}
    kinds |= {None: ""} if estimator.elements(None) else {}
    rows = [
        [f"  {name or 'no player'}", kind, f"{estimator.elements(name):,} parameters"] for name, kind in kinds.items()
    ]
    return [type(estimator.module).__name__, *align(rows, 2)]


def model_state(
    estimator: Estimator, fixed: Settings, gpus: Sequence[int], card_bytes: int | None, *, also_half: bool
) -> Iterator[str]:
    """Yield the plan without a batch: a table of the model state, with a row for each stage and offload."""
    for shared in [fixed, *[dataclasses.replace(fixed, precision="bf16-true")] * also_half]:
        rows = [["", *(cell for count in gpus for cell in (_gpus(count), "+ host"))]]
        lowest: dict[int, str] = {}
        for label, settings in listed_settings(shared).items():
            rows.append([f"  {label}"])
            for count in gpus:
                device, host = _state(estimator, settings, count)
                rows[-1] += [readable_size(device), readable_size(host) if host else ""]
                left = _room(card_bytes) - device - estimator.in_flight(settings, count) if card_bytes else 0
                if left > 0:
                    lowest.setdefault(
                        count, f"{label} is the lowest to leave any room for activations: {readable_size(left)}"
                    )
        also = ", bf16-mixed or 16-mixed" * (also_half and shared is fixed)
        yield from ["", f"Model state per GPU: {shared.precision}{also}{_given(fixed)}", "", *align(rows, left=1)]
        for count in gpus if card_bytes else ():
            none = f"no setting leaves room for activations. Use {_more(fixed, count)} or a smaller model"
            yield from [""] * (count == gpus[0])
            yield f"  On {_gpus(count)} of {readable_size(card_bytes or 0)}, {lowest.get(count, none)}."
    yield from ["", "Model state is weights, optimizer state, buffers, any EMA, and one player's gradients."]
    yield "Activations come on top, and often take more. To count them, add a batch, such as `--batch 8x3x256x256`."
    yield from _reserve(card_bytes)


def peaks(planner: Planner, fixed: Settings, answers: Sequence[Answer]) -> Iterator[str]:
    """Yield the plan with a batch: a table of the peaks for each number of GPUs, and what fits."""
    run = planner.run
    for each in answers:
        rows = [["", "+ host", "model state", *planner.given]]
        for label, row in each.rows.items():
            sizes = map(readable_size, (row.state, *row.peaks.values()))
            rows.append([f"  {label}", readable_size(row.host) if row.host else "", *sizes])
        title = f"Peak of each phase per GPU: {_gpus(each.ranks)}, batch {run.batch}, {fixed.precision}{_given(fixed)}"
        yield from ["", title, "", *align([[row[0], *row[2:], row[1]] for row in rows], left=1)]
        if each.room is not None:
            yield from ["", *(f"  {line}".rstrip() for line in _verdict(planner, fixed, each, each.room))]
    yield from ["", "A peak is the model state, the activations, and the buckets and layers in flight."]
    if not run.on_gpu:
        yield "It assumes the CPU's kernels."
    elif run.device.type == "cuda":
        yield "It assumes a GPU's kernels, and comes from fake CUDA tensors."
    else:
        yield "It assumes a GPU's attention, dropout and autocast. With no GPU here, the fake tensors were on the CPU."
    yield from _reserve(answers[0].card_bytes)
    reasons = {label: survey.mixing.reason for label, survey in run.surveys.items() if survey.can_split}
    for reason in filter(None, dict.fromkeys(reasons.values())):
        labels = [label for label in reasons if reasons[label] == reason]
        yield from [f"Splitting the batch would change the result of {_quoted(labels)}:", f"  {reason}"]
    for label in planner.run.phases:
        if not any(event is Event.GRADIENT for event, _ in planner.timelines[label].marks):
            yield f'Phase "{label}" gave no loss here, so its peak is too low.'
    if any(phase.compile or phase.cuda_graph for phase in planner.run.phases.values()):
        yield "The phases ran eagerly. `compile` often lowers a peak, and a `cuda_graph` keeps its memory between runs."
    if any(phase.cuda_graph for phase in planner.run.phases.values()):
        yield "Stage 3 can't run a `cuda_graph`, so the plan doesn't choose it."
    if planner.refusal:
        yield f"The plan leaves out `recompute`, which raised: {planner.refusal}"
    yield from (f"Fake tensors have no values, so 1.0 was read at {line}" for line in run.recorder.guesses)


def optimizer_notes(estimator: Estimator) -> Iterator[str]:
    """Yield what is unusual about the gradients and the optimizers' state."""
    if any(len(players) > 1 for players in estimator.held_at_once):
        yield "This module's schedule holds several gradients at once. The table has them all."
    for name, count in estimator.frozen.items():
        yield f'{count:,} parameters of "{name}" are frozen. If you thaw them, add their gradients and optimizer state.'
    for name in estimator.on_owners:
        yield f'The optimizer of "{name}" keeps each tensor\'s state on one GPU. The table has the fullest.'
    for name, reason in estimator.unsharded.items():
        yield f'The optimizer of "{name}" keeps its whole state on every rank, as {reason}.'


def save_picture(planner: Planner, answers: Sequence[Answer], path: str) -> None:
    try:
        with needing_matplotlib():
            from gan_zero.memory.plan_picture import draw
    except ModuleNotFoundError as error:
        raise ValueError(str(error)) from error
    panels = {_gpus(each.ranks): {k: (row.state, row.peaks) for k, row in each.rows.items()} for each in answers}
    title = f"{type(planner.estimator.module).__name__}: batch {planner.run.batch}, {planner.run.settings.precision}"
    save_figure(draw(title, panels, answers[0].room), path)


def _verdict(planner: Planner, fixed: Settings, answer: Answer, room: float) -> Iterator[str]:
    """Yield the settings that fit as lines to paste, and the largest batches."""
    cards = f"{_gpus(answer.ranks)} of {readable_size(answer.card_bytes or 0)}"
    unsized = f"The plan can't split or resize the batch. With another size: {planner.resizing_error}"

    def largest(choice: Choice) -> str:
        count = planner.largest_batch(choice, answer.ranks, room)
        return f"{count:,}{' or more' * (count == planner.most_samples)} per GPU"

    if answer.choice is not None:
        yield from [f"The fastest that fits {cards}:", "", *_to_paste(planner, answer.choice), ""]
        split = (
            label
            for label, keys in answer.choice.keys.items()
            if keys.micro_batches > planner.given[label].micro_batches
        )
        if changed := [label for label in split if planner.run.surveys[label].mixing.reason]:
            yield f"This changes the result of {_quoted(changed)}. Nothing that keeps it fits."
        if planner.resizing_error:
            yield unsized
            return
        yield f"The largest batch with these settings is {largest(answer.choice)}."
        lean = planner.leanest(fixed, answer.ranks, offloading=answer.choice.settings.offload_optimizer)
        recomputed = " and `recompute`" * (lean.keys != planner.given)
        yield f"With `{_arguments(lean.settings)}`{recomputed}, and no further splitting, it is {largest(lean)}."
    elif planner.resizing_error:
        yield from [f"Nothing fits {cards} with this batch.", unsized]
    elif planner.largest_batch(lean := planner.leanest(fixed, answer.ranks, offloading=True), answer.ranks, room):
        yield f"Nothing fits {cards} with this batch. The largest that does is {largest(lean)}, with:"
        yield from ["", *_to_paste(planner, lean)]
    else:
        yield f"Nothing fits {cards}, not even the smallest batch. Use {_more(fixed, answer.ranks)} or a smaller model."


def _to_paste(planner: Planner, choice: Choice) -> Iterator[str]:
    """Yield the strategy, and the schedule's phases if any of them changes."""
    yield f"    strategy = GANZeroStrategy({_arguments(choice.settings)})"
    if any(keys.everywhere for keys in choice.keys.values()):
        either = "|".join(re.escape(pattern).replace(r"\*", "[^.]*") for pattern in planner.run.loose_patterns())
        yield from ["", "    import re  # These two lines go where the networks have been built."]
        yield f'    gan_zero.recompute(m for path, m in module.named_modules() if re.fullmatch(r"{either}", path))'
    if not (changes := planner.changes(choice.keys)):
        return
    yield from ["", "    phases:"]
    for label, phase in planner.run.phases.items():
        both = Schedule((dataclasses.replace(phase, **changes.get(label, {})), Phase(name=phase.name)))
        keys, defaults = both.to_dict()["phases"]
        keys = {key: value for key, value in keys.items() if key == "name" or value != defaults[key]}
        yield f"      - {yaml.safe_dump(keys, default_flow_style=True, sort_keys=False, width=math.inf).strip()}"


def _arguments(settings: Settings) -> str:
    values = (
        (name, getattr(settings, name))
        for name in ("shard_size", "keep_whole", "offload_optimizer", "offload_parameters")
    )
    others = (f"{name}={json.dumps(value) if isinstance(value, tuple) else value}" for name, value in values if value)
    return ", ".join([f"stage={settings.stage}", *others])


def _given(fixed: Settings) -> str:
    """Return the options of the command line that all rows share, for a title."""
    return _arguments(fixed).removeprefix("stage=3").replace(",", ";", 1)


def _state(estimator: Estimator, settings: Settings, ranks: int) -> tuple[int, int]:
    estimate = estimator.estimate(settings, ranks)
    return sum(estimate["device"].values()), sum(estimate["host"].values())


def _room(card_bytes: int) -> float:
    return card_bytes * (1 - _ALLOCATOR_SHARE) - _CONTEXT_BYTES


def _reserve(card_bytes: int | None) -> Iterator[str]:
    if card_bytes is not None:
        context, allocator = readable_size(_CONTEXT_BYTES), readable_size(_ALLOCATOR_SHARE * card_bytes)
        usable = readable_size(max(_room(card_bytes), 0))
        yield f"Of each card, {usable} is usable. CUDA's context gets {context}, and the allocator {allocator}."


def _quoted(labels: Sequence[str]) -> str:
    return ", ".join(f'"{label}"' for label in labels)


def _more(fixed: Settings, ranks: int) -> str:
    return "a larger --shard-size" if shard_ranks(fixed, ranks) < ranks else "more GPUs"


def _gpus(count: int) -> str:
    return f"{count} GPU{'s' * (count > 1)}"
