"""From a model and its optimizers to sharded state. All checks come before the first change to either."""

import itertools
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.checkpoint import Writer
from gan_zero.comm import collectives, launch
from gan_zero.comm.group import Group
from gan_zero.zero import registry
from gan_zero.zero.deepspeed.engine import start_engine
from gan_zero.zero.elementwise import OptimizerTraits, examine
from gan_zero.zero.gradients.all_reduce import Gradients
from gan_zero.zero.gradients.overlapped import OverlappedGradients
from gan_zero.zero.gradients.reduce_scatter import ShardedGradients
from gan_zero.zero.layout import Bucket, Slot, assign_slots, fill_buckets
from gan_zero.zero.optimizer import make_plain
from gan_zero.zero.player import Player
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.stage3.weights import PartitionedWeights, converting, is_shardable, unshard
from gan_zero.zero.state import ShardedState
from gan_zero.zero.weights.flat_buffers import FlatWeights
from gan_zero.zero.weights.replicated import Weights


def as_module(model: nn.Module | Mapping[str, nn.Module]) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if not isinstance(model, Mapping) or not all(isinstance(network, nn.Module) for network in model.values()):
        raise TypeError(
            '`model` must map names to networks, as in {"generator": g, "discriminator": d}, or be one `nn.Module` '
            "that holds them all, such as an `nn.ModuleDict`."
        )
    try:
        return nn.ModuleDict(model)
    except (KeyError, TypeError) as error:
        raise ValueError(f"`model` has a name that torch refuses for a submodule: {error}. Rename it.") from None


def assemble(
    model: nn.Module, optimizers: Mapping[str, Optimizer], settings: Settings, device: torch.device | str | None
) -> ShardedState:
    _check_arguments(model, optimizers)
    slots = assign_slots(model, optimizers)
    _check_parameters(slots, settings)
    if settings.stage:
        _check_no_overlap(slots.values())
    for name, optimizer in optimizers.items():
        _check_optimizer(name, optimizer)
    device = launch.resolve_device(device or next((p.device for p in model.parameters()), "cpu"))
    group = launch.join(device, settings.collective_timeout)
    for optimizer in optimizers.values():
        make_plain(optimizer)
    traits = {name: _examine(name, optimizer, settings, device) for name, optimizer in optimizers.items()}
    group.require_same("model and optimizers", _facts(model, slots, optimizers, settings))

    if (earlier := registry.find(model)) is not None:
        earlier.close()
    _place(model, settings, device)
    for slot in slots.values():
        slot.share_evenly(group.rank, group.size)
    buckets = [
        bucket
        for name, optimizer in optimizers.items()
        for bucket in fill_buckets(
            name, [[slots[p] for p in each["params"]] for each in optimizer.param_groups], settings
        )
    ]
    weights: Weights
    if settings.stage == 3:
        weights = PartitionedWeights(model, slots.values(), settings, group, device)
    else:
        weights = FlatWeights(buckets, group) if settings.stage else Weights()
    model.to(device)
    collectives.broadcast(group, (t for t in itertools.chain(model.parameters(), model.buffers()) if not shard_of(t)))
    engine = start_engine(model, buckets, settings, group, device) if buckets else None
    weights.adopt([slot for bucket in buckets for slot in bucket.slots])

    gradients = _gradients(list(slots.values()), buckets, settings, group, device)
    players = {
        name: Player(
            name,
            o,
            traits[name],
            [s for s in slots.values() if s.player == name],
            weights,
            gradients,
            settings.offload_optimizer,
        )
        for name, o in optimizers.items()
    }
    return ShardedState(model, settings, group, device, slots, players, weights, gradients, engine, Writer(group))


def _check_arguments(model: nn.Module, optimizers: Mapping[str, Optimizer]) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("GANZero averages the gradients itself. Pass the model without `DistributedDataParallel`.")
    if not isinstance(optimizers, Mapping) or not all(
        isinstance(name, str) and isinstance(optimizer, Optimizer) for name, optimizer in optimizers.items()
    ):
        raise TypeError(
            '`optimizers` must map names to torch optimizers: {"generator": opt_g, "discriminator": opt_d}.'
        )


def _check_optimizer(name: str, optimizer: Optimizer) -> None:
    held = (item for value in vars(optimizer).values() for item in (value if isinstance(value, list) else [value]))
    if inner := next((item for item in held if isinstance(item, Optimizer)), None):
        raise ValueError(
            f'The optimizer of "{name}", {type(optimizer).__name__}, wraps another, whose state could be '
            f"neither sharded nor saved. Pass the {type(inner).__name__} itself, and apply the wrapper's rule yourself."
        )
    step = vars(optimizer).get("step")
    if step and not (
        hasattr(step, torch_private.WRAPPED_BY_SCHEDULER) and getattr(step, "__wrapped__", None) is type(optimizer).step
    ):
        raise ValueError(
            f'`step` was replaced on the optimizer of "{name}", and would run on the wrong tensors. Use '
            "`optimizer.register_step_pre_hook` or `register_step_post_hook` instead."
        )


def _check_no_overlap(slots: Iterable[Slot]) -> None:
    """Sharding moves each parameter into memory of its own, which would untie them."""
    plain = [
        slot for slot in slots if shard_of(slot.param) is None and slot.shape.numel() and slot.param.is_contiguous()
    ]
    for first, second in itertools.pairwise(sorted(plain, key=lambda slot: slot.param.data_ptr())):
        if first.param.data_ptr() + first.param.nbytes > second.param.data_ptr() and (first.player or second.player):
            raise ValueError(
                f"Parameters {first.name} and {second.name} share memory, which sharding would undo. Tie them by "
                "assigning the parameter itself, as in `b.weight = a.weight`, or clone one, or use stage 0."
            )


def _check_parameters(slots: Mapping[Tensor, Slot], settings: Settings) -> None:
    for slot in slots.values():
        param = slot.param
        if slot.player is not None and settings.stage and not param.is_floating_point():
            raise ValueError(f"Parameter {slot.name} is {param.dtype}, which can't be sharded. Use stage 0.")
        if slot.player is not None and param.dtype == torch.float16:
            raise ValueError(
                f'Parameter {slot.name} is float16, whose gradients underflow. Keep it in float32 under "16-mixed", '
                'or use "bf16-true".'
            )
        doubled = param.dtype == torch.float64 or settings.precision == "64-true"
        if slot.player is not None and doubled and (settings.offload_optimizer or settings.offload_parameters):
            raise ValueError(f"Offloaded masters are float32, but {slot.name} is float64. Turn offloading off.")
        if settings.stage == 3 and is_shardable(param) and shard_of(param) is None and type(param) is not nn.Parameter:
            raise TypeError(
                f"Parameter {slot.name} is a {type(param).__name__}, and stage 3 shards only plain `nn.Parameter`s. "
                "Use stage 2."
            )


def _examine(name: str, optimizer: Optimizer, settings: Settings, device: torch.device) -> OptimizerTraits:
    traits = examine(optimizer, torch.device("cpu") if settings.offload_optimizer else device)
    if settings.stage and not traits.elementwise:
        where = " on the CPU" if settings.offload_optimizer and device.type != "cpu" else ""
        raise ValueError(
            f'The optimizer of "{name}", {type(optimizer).__name__}, is not elementwise{where}: on the slices that '
            f"stage {settings.stage} gives each rank it would compute another update. Use stage 0, or an elementwise "
            "optimizer such as Adam, AdamW, SGD or RMSprop."
        )
    return traits


def _facts(
    model: nn.Module, slots: Mapping[Tensor, Slot], optimizers: Mapping[str, Optimizer], settings: Settings
) -> list[str]:
    facts = [f"{name}={value}" for name, value in vars(settings).items() if name != "collective_timeout"]
    for slot in slots.values():
        state = "trainable" if slot.param.requires_grad else "frozen"
        facts.append(f"{slot.name} {tuple(slot.shape)} ({slot.param.dtype}, {state}, player {slot.player})")
    facts += [f"buffer {name} {tuple(buffer.shape)} ({buffer.dtype})" for name, buffer in model.named_buffers()]
    for name, optimizer in optimizers.items():
        for group in optimizer.param_groups:
            options = {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
            facts.append(f'{type(optimizer).__name__} {options} for "{name}"')
            facts += [f'{slots[param].name} in the optimizer of "{name}"' for param in group["params"]]
    return facts


def _place(model: nn.Module, settings: Settings, device: torch.device) -> None:
    """At stage 3 the parameters go to the device later, one at a time, as they are partitioned."""
    if settings.stage < 3:
        unshard(model)
        model.to(device)
    if (dtype := settings.weight_dtype) is not None:
        with converting(model):
            model.to(dtype)


def _gradients(
    slots: list[Slot], buckets: list[Bucket], settings: Settings, group: Group, device: torch.device
) -> Gradients:
    trainable = [s for s in slots if s.player is None and (s.param.is_floating_point() or s.param.is_complex())]
    unowned = fill_buckets(None, [trainable], settings)
    offloads = settings.offload_optimizer or settings.offload_parameters
    if settings.stage == 0 or (group.size == 1 and not offloads):
        return Gradients(slots, buckets + unowned, group, device)
    kind = ShardedGradients if settings.stage == 1 else OverlappedGradients
    return kind(slots, unowned, group, device, buckets, settings.offload_optimizer)
