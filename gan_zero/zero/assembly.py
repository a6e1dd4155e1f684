"""From a model and its optimizers to sharded state: at the start, and again whenever the optimizers have changed.

What is sharded already stays where it is, so that no state has to move. Parameters that join an optimizer later get
buckets of their own, which one more engine lays out.
"""

import dataclasses
import itertools
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.checkpoint import Writer
from gan_zero.comm import collectives, hybrid, launch
from gan_zero.torch_private import own_parameters
from gan_zero.zero import checks, registry
from gan_zero.zero.buffers.start import check_kept_weights, kept_per_rank
from gan_zero.zero.deepspeed.engine import start_engine
from gan_zero.zero.gradients.all_reduce import Gradients
from gan_zero.zero.gradients.reduce_scatter import ShardedGradients
from gan_zero.zero.layout import Slot, assign_owners, fill_buckets, parameters_of
from gan_zero.zero.optim.runner import OptimizerRunner
from gan_zero.zero.optim.traits import CPU_ADAM, FUSED_ADAM, examine, is_a
from gan_zero.zero.optimizer import adopt, make_plain, player_of
from gan_zero.zero.player import Player
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3 import placement
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.stage3.weights import PartitionedWeights, converting, unshard_model
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict.modules import Networks
from gan_zero.zero.state_dict.optimizer_state import shard_existing
from gan_zero.zero.weights.flat_buffers import FlatWeights
from gan_zero.zero.weights.replicated import Weights


def as_module(model: nn.Module | Mapping[str, nn.Module]) -> nn.Module:
    """Return the one module that holds all of the user's networks."""
    if isinstance(model, nn.Module):
        return model
    if not isinstance(model, Mapping) or not all(isinstance(network, nn.Module) for network in model.values()):
        raise TypeError(
            '`model` must map names to networks, as in {"generator": g, "discriminator": d}, or be one `nn.Module` '
            "that holds them all, such as an `nn.ModuleDict`."
        )
    try:
        return Networks(model)
    except (KeyError, TypeError) as error:
        raise ValueError(f"`model` has a name that torch refuses for a submodule: {error}. Rename it.") from None


def assemble(
    model: nn.Module,
    optimizers: Mapping[str, Optimizer],
    settings: Settings,
    device: torch.device | str | None,
    process_group: launch.ProcessGroup | None = None,
) -> ShardedState:
    """Check a model and its optimizers, and shard them. Collective."""
    slots = checks.checked_slots(model, optimizers, settings)
    placement.check_names(model, settings)
    device = launch.resolve_device(device or next((p.device for p in model.parameters()), "cpu"))
    _check_kernels(optimizers, settings, device)
    group = launch.join(device, settings.collective_timeout, process_group)
    group.require_same("model and optimizers", checks.facts(model, slots, optimizers, settings))
    check_kept_weights(model, slots.values(), optimizers, settings, group)
    if not settings.stage:
        hybrid.resolve_shard_size(group, settings.shard_size)  # Stage 0 shards nothing, but a fault is still one.
    group = hybrid.divide(group, settings.shard_size if settings.stage else None)
    if settings.stage == 3:
        checks.require_same_shards(model, group)
    for optimizer in optimizers.values():
        make_plain(optimizer)
    registry.close_overlapping_states(model, slots, settings)
    _place(model, settings, device)
    weights = Weights()
    if settings.stage == 3:
        weights = PartitionedWeights(model, settings, group, device)
    elif settings.stage:
        weights = FlatWeights(model, group, settings.overlap_comm)
    gradients = Gradients([], [], group, device)
    state = ShardedState(model, dict(optimizers), settings, group, device, weights, gradients, Writer(group), _follow)
    _extend(state, slots)
    return state


def _follow(state: ShardedState) -> None:
    """Shard what has changed in the optimizers since they were last sharded. Collective."""
    slots = checks.checked_slots(state.model, state.optimizers, state.settings)
    _check_kernels(state.optimizers, state.settings, state.device)
    state.group.require_same("model and optimizers", checks.facts(state.model, slots, state.optimizers, state.settings))
    check_kept_weights(state.model, slots.values(), state.optimizers, state.settings, state.group)
    if any(average.is_applied for average in state.averages.values()):
        raise RuntimeError("The optimizers can't change inside `ema.applied()`. Leave it first.")
    state.weights.end_pass()
    starts = {slot: slot.start for slot in state.slots.values()}
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(state.device.type, enabled=False):
        if (dtype := state.settings.weight_dtype) is not None:
            for module in _holding(state.model, slots.keys() - state.slots.keys()):
                module.to(dtype)
        bucketed = _extend(state, slots)
        for average in state.averages.values():
            average.add_new_weights({slot: starts[slot] for slot in bucketed if slot in starts})


def _place(model: nn.Module, settings: Settings, device: torch.device) -> None:
    """Give the model its dtype and device. At stage 3 the parameters move later, as they are partitioned."""
    if settings.stage < 3:
        unshard_model(model)
        model.to(device)
    if (dtype := settings.weight_dtype) is not None:
        with converting(model):
            model.to(dtype)


def _holding(model: nn.Module, params: set[Tensor]) -> list[nn.Module]:
    return [module for module in model.modules() if not params.isdisjoint(own_parameters(module).values())]


def _extend(state: ShardedState, found: Mapping[Tensor, Slot]) -> list[Slot]:
    """Shard what is not sharded yet, and make the players. Returns the slots that were given a bucket."""
    model, group, settings, is_start = state.model, state.group, state.settings, not state.slots
    added = _merge_slots(state, found)
    state.weights.add(added)
    model.to(state.device)
    _broadcast_new(state, added)

    placed = {slot for bucket in state.buckets for slot in bucket.slots}
    buckets = []
    for name, optimizer in state.optimizers.items():
        unplaced = []
        for each in optimizer.param_groups:
            slots = dict.fromkeys(state.slots[param] for param in each["params"])
            unplaced.append([slot for slot in slots if slot not in placed])
            placed.update(slots)
        buckets += fill_buckets(name, unplaced, settings, group.shards.size)
    for offloaded in (False, True):  # An engine keeps all of its partitions in one place.
        if alike := [bucket for bucket in buckets if bucket.slots[0].offloaded == offloaded]:
            placed_settings = dataclasses.replace(settings, offload_parameters=offloaded)
            state.engines.append(start_engine(model, alike, placed_settings, group.shards, state.device))
    state.buckets += buckets
    state.weights.adopt(buckets)
    if not is_start:
        state.weights.keep_whole_until_updated(added)
    state.use_gradients(_gradients(state))
    _assign_players(state)
    state.buffers.follow(model, state.optimizers)
    return [slot for bucket in buckets for slot in bucket.slots]


def _broadcast_new(state: ShardedState, added: list[Slot]) -> None:
    """Give every rank rank 0's values of the added parameters, and of the buffers of the modules that are new."""
    modules = [module for module in state.model.modules() if module not in state.modules]
    state.modules.update(modules)
    kept = kept_per_rank(state.model, state.optimizers, state.settings)
    fresh = itertools.chain((slot.param for slot in added), *(module.buffers(recurse=False) for module in modules))
    collectives.broadcast(state.group, (tensor for tensor in fresh if tensor not in kept and not shard_of(tensor)))


def _merge_slots(state: ShardedState, found: Mapping[Tensor, Slot]) -> list[Slot]:
    """Add these slots to the state, and return the new ones. A parameter that has left the model keeps its own."""
    for slot in state.slots.values():
        slot.player = None
    added = []
    for param, slot in found.items():
        if (known := state.slots.setdefault(param, slot)) is slot:
            slot.bit = 1 << (len(state.slots) - 1)
            slot.share_evenly(state.group.shards.rank, state.group.shards.size)
            added.append(slot)
        known.name, known.player = slot.name, slot.player
    return added


def _gradients(state: ShardedState) -> Gradients:
    """Make what reduces the gradients at this stage."""
    slots, settings, buckets = list(state.slots.values()), state.settings, list(state.buckets)
    placed = {slot for bucket in buckets for slot in bucket.slots}
    unplaced = [slot for slot in slots if slot not in placed and slot.can_train]
    unowned = fill_buckets(None, [unplaced], settings, state.group.shards.size)
    offloads = settings.offload_optimizer or settings.offload_parameters
    if settings.stage == 0 or (state.group.size == 1 and not offloads):
        return Gradients(
            slots, buckets + unowned, state.group, state.device, overlaps=settings.overlap_comm is not False
        )
    return ShardedGradients(slots, unowned, state.group, state.device, buckets, settings)


def _assign_players(state: ShardedState) -> None:
    """Give each optimizer a player. One that was replaced keeps its state, and can go on stepping or come back."""
    before, known = state.players, {*state.players.values(), *state.replaced}
    state.players = {}
    for name, optimizer in state.optimizers.items():
        slots = [state.slots[param] for param in dict.fromkeys(parameters_of(optimizer))]
        player = player_of(optimizer)
        if player is not None and player in known:
            player.runner.player, joined = name, {*slots} - {*player.slots.values()}
            _attach(state, player, slots)
            shard_existing(player, joined)
        else:
            player = _new_player(state, name, optimizer, slots)
            if (scale := before[name].own_scale if name in before else state.shared_scale) is not None:
                player.own_scale, player.scale_in_use = dataclasses.replace(scale), state.shared_scale
        state.players[name] = player
    state.replaced.clear()
    for player in known.difference(state.players.values()):
        player.attach(list(player.slots.values()), state.weights, state.gradients)
        state.replaced.add(player)
    state.observe(state.observer)


def _new_player(state: ShardedState, name: str, optimizer: Optimizer, slots: list[Slot]) -> Player:
    make_plain(optimizer)
    traits = examine(optimizer, state.settings.master_device(state.device))
    player = Player(OptimizerRunner(name, optimizer, traits, state.settings), state.shard_changes, state.watch_added)
    _attach(state, player, slots)
    adopt(player)
    return player


def _attach(state: ShardedState, player: Player, slots: list[Slot]) -> None:
    if player.traits.is_per_tensor:
        assign_owners(slots, state.slots.values(), state.group.shards.size)
    player.attach(slots, state.weights, state.gradients)


def _check_kernels(optimizers: Mapping[str, Optimizer], settings: Settings, device: torch.device) -> None:
    """Refuse a DeepSpeed optimizer whose kernel runs elsewhere than the masters. It gets only their addresses."""
    for name, optimizer in optimizers.items() if device.type == "cuda" else ():
        if is_a(optimizer, CPU_ADAM) and not settings.offload_optimizer:
            raise ValueError(
                f'The optimizer of "{name}", DeepSpeedCPUAdam, runs on the host. Pass `offload_optimizer=True`, or use '
                "`torch.optim.AdamW(..., fused=True)`."
            )
        if is_a(optimizer, FUSED_ADAM) and settings.offload_optimizer:
            raise ValueError(
                f'The optimizer of "{name}", FusedAdam, runs on the GPU, but `offload_optimizer` keeps its state on '
                "the host. Use `torch.optim.AdamW(..., fused=True)` or `DeepSpeedCPUAdam`."
            )
