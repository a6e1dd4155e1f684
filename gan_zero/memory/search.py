"""The peaks of a module's phases under any settings and batch size, and the fastest settings that fit."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from gan_zero.memory import remedies
from gan_zero.memory.activations.dry_run import SHARED, DryRun
from gan_zero.memory.activations.replay import Replay
from gan_zero.memory.activations.timeline import Event, Timeline
from gan_zero.memory.estimate import Estimator, shard_ranks
from gan_zero.zero.settings import Settings

NODE = 8  # GPUs.
_MOST_SAMPLES = 2**20
_CHANGES_THE_RESULT = 10**4  # A cost above that of all exact remedies together.


@dataclasses.dataclass(frozen=True)
class Keys:
    """What saves activations in one phase."""

    recompute: bool = False  # With the blocks of its `Survey`, beside any that the schedule names.
    micro_batches: int = 1
    everywhere: bool = False  # No key, but a call of `gan_zero.recompute`. It is the same for all phases.


@dataclasses.dataclass(frozen=True)
class Choice:
    """Settings, the keys of each phase, and their cost in the units of `remedies`."""

    settings: Settings
    keys: Mapping[str, Keys]
    cost: float


class Planner:
    """Answers from dry runs at two batch sizes, with and without `recompute`. Other sizes are interpolated."""

    def __init__(self, estimator: Estimator, run: DryRun) -> None:
        self.estimator, self.run, self.size = estimator, run, run.batch.size
        self.refusal: str | None = None  # Why the blocks can't be recomputed.
        self._records: dict[tuple[int, bool, bool], dict[str, Timeline] | ValueError] = {}
        self._replay = functools.cache(functools.partial(Replay, estimator, on_gpu=run.on_gpu))
        self._is_linear = functools.cache(self._can_interpolate)
        self.timelines = self._record(self.size, Keys())
        self.given = {  # The keys as the schedule has them.
            label: Keys(micro_batches=run.phases[label].micro_batches if label in run.phases else 1)
            for label in self.timelines
        }
        self.resizing_error: str | None = None  # Why no other size runs, as when it is a hyperparameter.
        self.second_size = self.size
        try:
            self.second_size, timelines = run.record_mixing()
            self._records[self.second_size, False, False] = timelines
        except ValueError as error:
            self.resizing_error = str(error).partition("\n")[0]

    def peaks(self, settings: Settings, ranks: int, keys: Mapping[str, Keys], size: int = 0) -> dict[str, float]:
        """Return the most bytes on a GPU in each phase."""
        return {label: self._peak(label, settings, ranks, keys[label], size or self.size) for label in self.given}

    def changes(self, keys: Mapping[str, Keys]) -> dict[str, dict[str, Any]]:
        """Return what to write into each phase of the schedule, for these keys."""
        changes: dict[str, dict[str, Any]] = {label: {} for label in keys}
        for label, each in keys.items():
            if each.recompute:
                changes[label]["recompute"] = list(self.run.patterns(label))
            if each.micro_batches != self.given[label].micro_batches:
                changes[label]["micro_batches"] = each.micro_batches
        return {label: change for label, change in changes.items() if change}

    def fastest(self, fixed: Settings, ranks: int, room: float) -> Choice | None:
        """Return the cheapest choice whose peaks are at most `room`. It keeps what `fixed` names."""
        best: Choice | None = None
        for settings in sorted(self._candidates(fixed, ranks), key=lambda each: self._cost(each, ranks)):
            networks = list(self._gathered) if settings.stage == 3 and not settings.offload_parameters else []
            if best and self._cost(dataclasses.replace(settings, keep_whole=tuple(networks)), ranks) >= best.cost:
                continue
            if (choice := self._with_keys(settings, ranks, room)) is None:
                continue
            for name in sorted(networks, key=lambda name: -self._gathered[name]):
                whole = dataclasses.replace(choice.settings, keep_whole=(*choice.settings.keep_whole, name))
                choice = min(choice, self._with_keys(whole, ranks, room) or choice, key=lambda each: each.cost)
            best = min(best or choice, choice, key=lambda each: each.cost)
        return best

    @property
    def most_samples(self) -> int:
        """The largest batch that the plan can judge. A phase that isn't linear in it is known only up to the runs."""
        return _MOST_SAMPLES if all(self._is_linear(label, Keys()) for label in self.given) else self.second_size

    def leanest(self, fixed: Settings, ranks: int, *, offloading: bool) -> Choice:
        """Return the choice that holds the largest batch without splitting it any further."""
        candidates = [each for each in self._candidates(fixed, ranks) if offloading or not each.offload_optimizer]
        settings = min(candidates, key=lambda each: max(self.peaks(each, ranks, self.given).values()))
        keys = {}
        for label, given in self.given.items():
            lean = Keys(bool(self.run.patterns(label)), given.micro_batches, bool(self.run.loose_patterns()))
            keys[label] = lean if self._runs_with(lean) else given
        return Choice(settings, keys, self._cost(settings, ranks))

    def largest_batch(self, choice: Choice, ranks: int, room: float) -> int:
        """Return the most samples on each GPU for which a choice fits, in equal parts of whole groups. It may be 0."""
        surveys = self.run.surveys
        step = math.lcm(*(surveys[label].mixing.group * keys.micro_batches for label, keys in choice.keys.items()))

        def overflows(size: int) -> bool:
            return not all(
                self._fits(label, choice.settings, ranks, keys, size, room) for label, keys in choice.keys.items()
            )

        limit = self.size
        while limit < self.most_samples and not overflows(limit):
            limit *= 2
        return step * bisect.bisect(range(step, min(limit, self.most_samples) + 1, step), False, key=overflows)

    def _fits(self, label: str, settings: Settings, ranks: int, keys: Keys, size: int, room: float) -> bool:
        """Return whether a phase runs within `room`. One sample alone is tried, as BatchNorm or `squeeze` may fail."""
        is_given = (size, keys.micro_batches) == (self.size, self.given[label].micro_batches)
        try:
            if self._peak(label, settings, ranks, keys, size) > room:
                return False
            return is_given or size >= 2 * keys.micro_batches or bool(self._record(1, Keys()))
        except ValueError:
            return False

    def _peak(self, label: str, settings: Settings, ranks: int, keys: Keys, size: int) -> float:
        if size > self.size and not self._is_linear(label, keys):  # Only its peak can be extrapolated.
            sizes = self.size, self.second_size
            first, second = (self._replayed(label, settings, ranks, keys, each) for each in sizes)
            return first + max((second - first) / (sizes[1] - sizes[0]), 0) * (size - self.size)
        return self._replayed(label, settings, ranks, keys, size)

    def _replayed(self, label: str, settings: Settings, ranks: int, keys: Keys, size: int) -> float:
        whole, part = (self._timeline(label, each, keys) for each in (size, -(-size // keys.micro_batches)))
        phase, schedule = self.run.phases.get(label), self.run.schedule
        resumed = min(keys.micro_batches, size) > 1 or (phase is not None and phase.accumulate > 1)
        waiting = [
            player
            for other, each in self.run.phases.items()
            if other != label and (each.accumulate > 1 or (schedule and schedule.simultaneous and label != SHARED))
            for player in each.players
        ]
        return self._replay(settings, ranks).peak(part, resumed=resumed, waiting=waiting) + whole.start - part.start

    def _timeline(self, label: str, size: int, keys: Keys) -> Timeline:
        if size == self.size or not self._is_linear(label, keys):
            return self._record(size, keys)[label]
        first, second = (self._record(each, keys)[label] for each in (self.size, self.second_size))
        return first.towards(second, (size - self.size) / (self.second_size - self.size))

    def _record(self, size: int, keys: Keys) -> dict[str, Timeline]:
        if (key := (size, keys.recompute, keys.everywhere)) not in self._records:
            try:
                self._records[key] = self.run.record(size, in_phases=keys.recompute, everywhere=keys.everywhere)
            except ValueError as error:
                self._records[key] = error
        if isinstance(found := self._records[key], ValueError):
            raise found
        return found

    def _can_interpolate(self, label: str, keys: Keys) -> bool:
        """Return whether a phase is linear in the batch's size. It isn't with pairs of samples, or a loop over them."""
        if self.resizing_error or self.run.surveys[label].mixing.has_pairs:
            return False
        first, second = (self._record(each, keys)[label] for each in (self.size, self.second_size))
        return first.marks == second.marks

    def _runs_with(self, keys: Keys) -> bool:
        """Return whether the module runs with the recomputation that these keys have."""
        if not (keys.recompute or keys.everywhere):
            return True
        try:
            return self.refusal is None and bool(self._record(self.size, keys))
        except ValueError as error:
            self.refusal = str(error.__cause__ or error).partition("\n")[0]
            return False

    def _with_keys(self, settings: Settings, ranks: int, room: float) -> Choice | None:
        """Return the cheapest keys with which every phase fits under these settings, if there are any."""
        choices = []
        for everywhere in (False, True) if self.run.loose_patterns() else (False,):
            keys = {}
            for label in self.given:
                options = self._options(label, everywhere)
                fitting = (each for each in options if self._fits(label, settings, ranks, each, self.size, room))
                if (found := next(fitting, None)) is None:
                    break
                keys[label] = found
            else:
                cost = self._cost(settings, ranks) + sum(itertools.starmap(self._cost_of_keys, keys.items()))
                choices.append(Choice(settings, keys, cost))
                if keys == self.given:
                    break
        return min(choices, key=lambda choice: choice.cost, default=None)

    def _options(self, label: str, everywhere: bool) -> Iterator[Keys]:
        """Return a phase's keys, the cheapest first. Micro-batches are equal, hold whole groups, and are no fewer."""
        given, survey = self.given[label].micro_batches, self.run.surveys[label]
        groups = self.size // survey.mixing.group if survey.can_split and not self.resizing_error else 0
        counts = [given, *(n for n in range(2 * given, groups + 1, given) if groups % n == 0)]
        recomputed = (False, True) if self.run.patterns(label) else (False,)
        options = [Keys(recompute, count, everywhere) for recompute in recomputed for count in counts]
        return filter(self._runs_with, sorted(options, key=functools.partial(self._cost_of_keys, label)))

    def _cost_of_keys(self, label: str, keys: Keys) -> float:
        doublings = math.log2(keys.micro_batches / self.given[label].micro_batches)
        cost = (
            doublings * remedies.MICRO_BATCHES.cost + max(keys.recompute, keys.everywhere / 2) * remedies.RECOMPUTE.cost
        )
        share = self._runs(label) / sum(map(self._runs, self.given))
        return cost * share + _CHANGES_THE_RESULT * bool(doublings and self.run.surveys[label].mixing.reason)

    def _runs(self, label: str) -> float:
        """Return how often a phase runs in an iteration."""
        if (phase := self.run.phases.get(label)) is None:
            return float(label != SHARED)
        return phase.repeat * phase.probability * len(phase.offset) / phase.every

    def _cost(self, settings: Settings, ranks: int) -> float:
        cost = remedies.STAGES[settings.stage].cost
        if settings.stage == 3:
            spared = sum(self._gathered.get(name, 0) for name in settings.keep_whole)
            cost -= spared * (cost - remedies.STAGES[2].cost - 1)
        if (shards := shard_ranks(settings, ranks)) > NODE:
            cost *= 1 + remedies.ACROSS_NODES.cost * shards / ranks
        offloaded = 0.5 if isinstance(settings.offload_parameters, tuple) else settings.offload_parameters
        return (
            cost
            + settings.offload_optimizer * remedies.OFFLOAD_OPTIMIZER.cost
            + offloaded * remedies.OFFLOAD_PARAMETERS.cost
        )

    def _candidates(self, fixed: Settings, ranks: int) -> Iterator[Settings]:
        """Yield the settings to choose from, but for `keep_whole`."""
        listed = remedies.listed_settings(fixed)
        children, kept = self.estimator.module.named_children(), {name.partition(".")[0] for name in fixed.keep_whole}
        frozen = [name for name, child in children if not any(param.requires_grad for param in child.parameters())]
        if not fixed.offload_parameters and (names := tuple((self._gathered.keys() & frozen) - kept)):
            listed["frozen networks offloaded"] = dataclasses.replace(listed["stage 3"], offload_parameters=names)
        nodes = [size for size in (NODE << power for power in range(ranks.bit_length())) if size < ranks]
        given = [fixed.shard_size if shard_ranks(fixed, ranks) < ranks else None]
        is_graphed = any(phase.cuda_graph for phase in self.run.phases.values())  # Stage 3 refuses that.
        for shard_size in given if fixed.shard_size else [*(n for n in nodes if ranks % n == 0), None]:
            for settings in (each for each in listed.values() if each.stage < 3 or not is_graphed):
                yield dataclasses.replace(settings, shard_size=shard_size if settings.stage else None)

    @functools.cached_property
    def _gathered(self) -> dict[str, float]:
        """For each network that runs, its part of the elements that stage 3 gathers in an iteration."""
        named = list(self.estimator.module.named_parameters())
        counts: dict[str, float] = {}
        for label, timeline in self.timelines.items():
            for event, index in timeline.marks:
                if event in (Event.READ, Event.KEEP) and "." in named[index][0]:
                    network = named[index][0].partition(".")[0]
                    counts[network] = counts.get(network, 0) + named[index][1].numel() * (self._runs(label) or 1)
        return {network: count / sum(counts.values()) for network, count in counts.items()}
