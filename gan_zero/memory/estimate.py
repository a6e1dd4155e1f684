"""The model state of the fullest rank under any settings, from shapes alone."""

import collections
import dataclasses
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.schedule import Schedule
from gan_zero.torch_private import own_parameters, persistent_buffers
from gan_zero.training.average import find_submodule
from gan_zero.zero.deepspeed.stage3 import partition_elements
from gan_zero.zero.layout import HALF, Bucket, Slot, assign_owners, fill_buckets, widened
from gan_zero.zero.optim.exchange import round_elements
from gan_zero.zero.optim.traits import FUSED_ADAM, examine, is_a, step_copy
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3 import placement, prefetch
from gan_zero.zero.stage3.hooks import STOCK_LAYERS

_PROBE_SHAPE = (2, 64, 96)  # One step on a matrix.
_ByPlace = dict[str, dict[str, float]]


@dataclasses.dataclass(frozen=True)
class _Parameter:
    """What the estimate needs to know of one parameter."""

    elements: int
    dtype: torch.dtype
    player: str | None
    trainable: bool
    moments: float  # Values of optimizer state for each element.
    averages: int


class Estimator:
    """Estimates a module's memory under many settings. `averaged` names the submodules that have an `EMA`."""

    def __init__(self, module: nn.Module, optimizers: Mapping[str, Optimizer], averaged: Sequence[str] = ()) -> None:
        self.unsharded: dict[str, str] = {}  # The players whose optimizers keep whole state, each with the reason.
        self.on_owners: list[str] = []  # Those whose optimizers need whole tensors, one at a time.
        self._fused: set[str] = set()
        owners: dict[Tensor, tuple[str, float]] = {}
        for player, optimizer in optimizers.items():
            if is_a(optimizer, FUSED_ADAM) or optimizer.defaults.get("fused"):
                self._fused.add(player)
            for group in optimizer.param_groups:
                group.update({key: False for key in ("capturable", "fused") if group.get(key)})  # These need a GPU.
                owners |= dict.fromkeys(group["params"], (player, _moments(player, optimizer, group)))
            if (traits := examine(optimizer, torch.device("cpu"))).is_per_tensor:
                self.on_owners.append(player)
            elif traits.needs_wholes and not traits.is_elementwise:
                self.unsharded[player] = traits.needs_wholes
        slots = {param: Slot(name, param, 0, param.shape, param) for name, param in module.named_parameters()}
        self._groups = {
            player: [[slots[p] for p in group["params"] if p in slots] for group in optimizer.param_groups]
            for player, optimizer in optimizers.items()
        }
        self.frozen: collections.Counter[str] = collections.Counter()  # Elements that are in an optimizer all the same.
        for param, (player, _) in owners.items():
            if not param.requires_grad:
                self.frozen[player] += param.numel()
        parts = [find_submodule(module, name, "--ema-of") for name in averaged]
        averages = collections.Counter(p for part in parts for p in part.parameters() if p.is_floating_point())
        self.module, self.players = module, list(optimizers)
        self.held_at_once = [[player] for player in optimizers]  # Lists of players whose gradients coexist.
        self._accumulating: set[str] = set()
        self._one_backward: set[str] = set()  # The players that are known to make just one for each update.
        if isinstance(schedule := getattr(module, "schedule", None), Schedule):
            self.held_at_once += schedule.gradients_at_once()
            self._accumulating = {name for phase in schedule.phases if phase.accumulate > 1 for name in phase.players}
            self._one_backward = set(optimizers) - self._accumulating
            for phase in schedule.phases:
                if phase.micro_batches > 1 or inspect.isgeneratorfunction(getattr(module, f"{phase.name}_loss", None)):
                    self._one_backward -= set(phase.players)
        self._parameters: dict[Tensor, _Parameter] = {}
        for param in module.parameters():
            owner, moments = owners.get(param, (None, 0.0))
            trainable = param.requires_grad and owner is not None
            self._parameters[param] = _Parameter(param.numel(), param.dtype, owner, trainable, moments, averages[param])
        self._buffers = [("buffers", buffer.numel(), buffer.dtype) for buffer in module.buffers()]
        for part in parts:
            self._buffers += [("ema", b.numel(), b.dtype) for b in set(persistent_buffers(part).values())]

    def elements(self, player: str | None) -> int:
        return sum(param.elements for param in self._parameters.values() if param.player == player)

    def in_flight(self, settings: Settings, ranks: int) -> int:
        """What comes and goes on top of the model state: buckets being reduced, and at stage 3 gathered weights."""
        shards = shard_ranks(settings, ranks)
        sliced = self._sliced_in_backward(settings, ranks)
        reducing, is_half = 0, settings.weight_dtype in HALF
        for player in self._groups if ranks > 1 or settings.offload_optimizer else ():
            sizes = [
                sum(slot.shape.numel() * widened(converted(slot.param.dtype, settings)).itemsize for slot in b.slots)
                for b in self.buckets(player, settings, ranks)
                if b.slots[0].param.requires_grad
            ]
            largest, second = [*sorted(sizes, reverse=True), 0, 0][:2]
            # A bucket is packed into a copy while the one before it is under way. If whole gradients are
            # model state, those of the earlier bucket have made room for it. Half ones are packed, then widened.
            packed = largest + largest // shards + is_half * largest // 2
            reducing = max(reducing, 2 * largest + second if player in sliced else packed)
        reducing += self.gathered(settings, ranks)
        return max(reducing, *(self._gathered_to_step(player, settings, shards) for player in self._groups))

    def gathered(self, settings: Settings, ranks: int, block: int = 0) -> int:
        """Return the bytes of the weights that stage 3 has gathered for now and ahead, beside those that stay whole.

        `block` is the size of the recomputed block that is running, if any.
        """
        shardable = set(filter(placement.is_shardable, self._parameters)) if settings.stage == 3 else set()
        if not (sharded := shardable - self.place(settings, ranks).whole):
            return 0
        budget = prefetch.budget_for(_elements(shardable), settings, shard_ranks(settings, ranks))
        largest = max(sharded, key=Tensor.numel)
        elements = max(budget.kept, min(budget.live, 2 * largest.numel()), largest.numel())
        if block and budget.follows_blocks:
            elements = min(elements, 2 * block, max(2 * budget.window, block))
        halved = _elements(sharded & self.rounded(settings)) / _elements(sharded)
        return int(min(elements, _elements(sharded)) * converted(largest.dtype, settings).itemsize * (1 - halved / 2))

    def rounded(self, settings: Settings) -> set[Tensor]:
        """Return the weights that stage 3 gathers in autocast's dtype, and of which it saves no copy for backward."""
        layers = (each for each in self.module.modules() if settings.autocast_dtype and type(each) in STOCK_LAYERS)
        weights = (own_parameters(layer).get("weight") for layer in layers)
        return {weight for weight in weights if weight is not None and weight.dtype == torch.float32}

    def buckets(self, player: str, settings: Settings, ranks: int) -> list[Bucket]:
        return fill_buckets(player, self._groups[player], settings, shard_ranks(settings, ranks))

    def stepping(self, player: str, settings: Settings, ranks: int, *, on_gpu: bool) -> float:
        """Return the bytes that a player's step needs for a while, beside its gradients."""
        shards = shard_ranks(settings, ranks) if settings.stage else 1
        sizes = [
            param.elements * widened(converted(param.dtype, settings)).itemsize
            for param in self._parameters.values()
            if param.player == player and param.trainable and param.moments > 1
        ]
        # Adam and its like make a denominator. On a GPU torch makes all at once, and on the CPU one in two steps.
        own = sum(sizes) / shards if on_gpu else 2 * max(sizes, default=0) / (shards if settings.stage == 3 else 1)
        own *= player not in self._fused and not settings.offload_optimizer
        return own + self._gathered_to_step(player, settings, shards)

    def _gathered_to_step(self, player: str, settings: Settings, shards: int) -> int:
        """An optimizer that needs whole tensors gets its gradients, and any masters that are apart from the weights."""
        copies = 1 + (settings.stage == 3 or settings.weight_dtype in HALF)
        if not settings.stage or settings.offload_optimizer:
            return 0
        if player not in self.on_owners:
            return 4 * copies * self.elements(player) * (player in self.unsharded)
        owned = [[self._parameters[param].elements for param in params] for params in self._owned(shards)[player]]
        # A round may overflow by one tensor. It is packed, received and unpacked.
        largest = max((count for counts in owned for count in counts), default=0)
        passing = min(max(map(sum, owned)), round_elements(self.elements(player), shards) + largest)
        return 4 * (copies * max(map(sum, owned)) + 2 * passing * (shards > 1))

    def estimate(self, settings: Settings, ranks: int) -> dict[str, dict[str, int]]:
        """Bytes by place, "device" or "host", and by kind. Of gradients, the most that the schedule holds at once."""
        counts, gradients = self.count(settings, ranks)
        for place in counts:
            totals = (sum(gradients[place][player] for player in players) for players in self.held_at_once)
            counts[place]["gradients"] = max(totals, default=0)
        return {place: {kind: math.ceil(count) for kind, count in kinds.items()} for place, kinds in counts.items()}

    def count(self, settings: Settings, ranks: int) -> tuple[_ByPlace, _ByPlace]:
        """Return the bytes that last, by place and kind; and those of the gradients, by place and player."""
        stage, shards, places = settings.stage, shard_ranks(settings, ranks), self.place(settings, ranks)
        optimizer_at = "host" if settings.offload_optimizer else "device"
        reduces, sliced = shards_gradients(settings, ranks), self._sliced_in_backward(settings, ranks)
        counts: _ByPlace = {place: collections.defaultdict(float) for place in ("device", "host")}
        gradients: _ByPlace = {place: collections.defaultdict(float) for place in counts}
        for tensor, param in self._parameters.items():
            dtype, weights_at = converted(param.dtype, settings), "host" if tensor in places.offloaded else "device"
            size, exact_size = dtype.itemsize, widened(dtype).itemsize
            share = stored = param.elements / shards  # Below stage 3, whole buckets are cut.
            if stage == 3 and placement.is_shardable(tensor):
                stored = partition_elements(param.elements, dtype, shards)
                share = min(stored, param.elements)
                counts[weights_at]["weights"] += stored * size
                counts["device"]["weights"] += (tensor in places.whole and shards > 1) * shards * stored * size
            else:
                counts["device"]["weights"] += param.elements * size
            has_master = param.player is not None and dtype in HALF
            counts[optimizer_at if has_master else weights_at]["ema"] += param.averages * share * exact_size
            if param.player is None:
                continue
            updated, masters = (share, stored) if stage else (param.elements, param.elements)
            copied = has_master or settings.offload_optimizer or weights_at == "host"
            moments = (param.elements if param.player in self.unsharded else updated) * param.moments * param.trainable
            moments *= param.player not in self.on_owners
            counts[optimizer_at]["optimizer"] += (masters * copied + moments) * exact_size
            if not param.trainable:
                continue
            held: dict[str, float] = {optimizer_at: stored * exact_size} if reduces else {}
            if (
                param.player not in sliced or not reduces
            ):  # The whole gradient waits for the step, and at stage 0 its fp32 sum.
                summed = exact_size if has_master and stage == 0 and ranks > 1 else 0
                # It is unscaled or added up in fp32, and at stage 1 only that is kept.
                if dtype == torch.float16 or (has_master and param.player in self._accumulating):
                    summed = exact_size - (size if reduces else 0)
                held["device"] = max(held.get("device", 0), param.elements * (size + summed))
            for place, count in held.items():
                gradients[place][param.player] += count
        by_rank = zip(*self._owned(shards if stage else 1).values(), strict=True)
        states = (sum(self._state_bytes(param, settings) for params in each for param in params) for each in by_rank)
        counts[optimizer_at]["optimizer"] += max(states, default=0)
        for kind, elements, dtype in self._buffers:
            counts["device"][kind] += elements * converted(dtype, settings).itemsize
        return counts, gradients

    def _sliced_in_backward(self, settings: Settings, ranks: int) -> set[str]:
        """Return the players whose whole gradients never pile up. Stage 1 reduces only in an update's last backward."""
        if settings.stage != 1 or ranks == 1:
            return set(self.players) if settings.stage > 1 else set()
        return {player for player in self._one_backward if len(self.buckets(player, settings, ranks)) > 1}

    def _owned(self, shards: int) -> dict[str, list[list[Tensor]]]:
        """For each player in `on_owners`, the parameters that each rank owns. Idle ranks may be left out."""
        slots = {
            player: [dataclasses.replace(slot) for group in self._groups[player] for slot in group]
            for player in self.on_owners
        }
        everyone = [slot for each in slots.values() for slot in each]
        ranks = min(shards, len(everyone) + 1)
        owned: dict[str, list[list[Tensor]]] = {player: [[] for _ in range(ranks)] for player in slots}
        for player, each in slots.items():
            assign_owners(each, everyone, ranks)
            for slot in each:
                owned[player][slot.owner].append(slot.param)
        return owned

    def _state_bytes(self, tensor: Tensor, settings: Settings) -> float:
        param = self._parameters[tensor]
        return param.elements * param.moments * param.trainable * widened(converted(param.dtype, settings)).itemsize

    def place(self, settings: Settings, ranks: int) -> placement.Placement:
        """Return which weights stay whole or are offloaded."""
        if settings.stage < 3:
            return placement.Placement(set(), set())
        return placement.place(self.module, settings, shard_ranks(settings, ranks))


def shard_ranks(settings: Settings, ranks: int) -> int:
    """How many of the ranks share one copy of the state. "node" can't be known here, and counts as all."""
    return min(settings.shard_size, ranks) if isinstance(settings.shard_size, int) else ranks


def shards_gradients(settings: Settings, ranks: int) -> bool:
    """Return whether gradients are reduced into slices, in backward or for the step."""
    return settings.stage > 0 and bool(ranks > 1 or settings.offload_optimizer or settings.offload_parameters)


def _elements(params: Iterable[Tensor]) -> int:
    return sum(param.numel() for param in params)


def converted(dtype: torch.dtype, settings: Settings) -> torch.dtype:
    """Return a weight's dtype under these settings."""
    return settings.weight_dtype if settings.weight_dtype and dtype.is_floating_point else dtype


def _moments(player: str, optimizer: Optimizer, group: dict[str, object]) -> float:
    """Step a copy of the real optimizer, and weigh the state that it makes. Factored state is too small to count."""
    if is_a(optimizer, FUSED_ADAM):  # Its kernel needs a GPU.
        return 2.0
    values = torch.randn(_PROBE_SHAPE, generator=torch.Generator().manual_seed(0), device="cpu")
    try:
        param, state = step_copy(optimizer, group, values)
    except Exception as error:
        raise ValueError(
            f'Can\'t size the state of "{player}": {type(optimizer).__name__} does not step on a plain CPU tensor '
            f"({error}). Measure a short run with `gan_zero.memory_report` instead."
        ) from error
    tensors = (value for value in state.values() if isinstance(value, Tensor) and value.numel() >= param.numel())
    return sum(tensor.nbytes for tensor in tensors) / param.nbytes
