"""What can't be sharded exactly, refused before the first change to the model or its optimizers."""

import gc
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.comm.group import Group
from gan_zero.zero.layout import Slot, assign_slots, overlapping, parameters_of, sharing_memory
from gan_zero.zero.optimizer import player_of
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.stage3.weights import coordinator_of, is_shardable
from gan_zero.zero.weights.arrival import wait_for
from gan_zero.zero.weights.drift import checksums_in


def checked_slots(model: nn.Module, optimizers: Mapping[str, Optimizer], settings: Settings) -> dict[Tensor, Slot]:
    """Return a slot for each parameter, or raise if the model and its optimizers can't be sharded exactly."""
    if not isinstance(optimizers, Mapping) or not all(
        isinstance(name, str) and isinstance(optimizer, Optimizer) for name, optimizer in optimizers.items()
    ):
        raise TypeError(
            '`optimizers` must map names to torch optimizers: {"generator": opt_g, "discriminator": opt_d}.'
        )
    _check_no_ddp(model)
    wait_for(model.parameters())  # An earlier engine may have just stepped.
    slots = assign_slots(model, optimizers)
    _check_parameters(slots, settings)
    if settings.stage:
        _check_no_overlap(slots.values())
    for name, optimizer in optimizers.items():
        _check_optimizer(name, optimizer)
    return slots


def facts(
    model: nn.Module, slots: Mapping[Tensor, Slot], optimizers: Mapping[str, Optimizer], settings: Settings
) -> list[str]:
    """Describe the settings, the model and the optimizers, in lines that must be the same on all ranks."""
    found = [f"{name}={value}" for name, value in vars(settings).items() if name != "collective_timeout"]
    for slot in slots.values():
        state = "trainable" if slot.param.requires_grad else "frozen"
        found.append(f"{slot.name} {tuple(slot.shape)} ({slot.param.dtype}, {state}, player {slot.player})")
    found += [f"buffer {name} {tuple(buffer.shape)} ({buffer.dtype})" for name, buffer in model.named_buffers()]
    for name, optimizer in optimizers.items():
        for group in optimizer.param_groups:
            options = {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
            found.append(f'{type(optimizer).__name__} {options} for "{name}"')
            found += [f'{slots[param].name} in the optimizer of "{name}"' for param in group["params"]]
        if settings.stage and player_of(optimizer) is None:
            found += _loaded_state(optimizer, slots)
    return found


def require_same_shards(model: nn.Module, group: Group) -> None:
    """Raise if the weights are already sharded among other ranks than this group's, since they stay where they are."""
    if (coordinator := coordinator_of(model)) is None:
        return
    held = coordinator.group
    if held.size != group.size or (group.size > 1 and held.process_group is not group.process_group):
        difference = "over another process group"
    elif held.shards.size != group.shards.size:
        difference = f"among {held.shards.size} ranks, not {group.shards.size}"
    else:
        return
    raise ValueError(
        f"The model's weights are already sharded {difference}. Give `init_sharded` and every `GANZero` of this model "
        "the same `shard_size` and `process_group`, or build a new model and load a checkpoint."
    )


def _loaded_state(optimizer: Optimizer, slots: Mapping[Tensor, Slot]) -> Iterator[str]:
    """Describe the state that an optimizer already has, but for vectors, which may be slices of a sharded one's."""
    for param in (param for param in parameters_of(optimizer) if param.ndim > 1):
        if whole := [each for each in optimizer.state.get(param, {}).values() if getattr(each, "ndim", 0) > 1]:
            yield f"optimizer state for {slots[param].name} with the checksums {checksums_in(whole)}"


def _check_no_ddp(model: nn.Module) -> None:
    """Raise if any part of the model is wrapped in `DistributedDataParallel`.

    The wrapper may be outside the model. It leaves no mark on what it wraps, so only the garbage collector knows of it.
    """
    names = {module: name or "the model" for name, module in model.named_modules()}

    def find() -> str | None:
        wrappers = (each for each in (*names, *gc.get_objects()) if issubclass(type(each), DistributedDataParallel))
        return next((names.get(each, names[inner]) for each in wrappers if (inner := _inside(each)) in names), None)

    if find() is None:
        return
    gc.collect()  # The user may have dropped it.
    if (name := find()) is not None:
        raise TypeError(
            f"gan_zero averages the gradients itself, but {name} is wrapped in `DistributedDataParallel`. Remove the "
            "wrapper."
        )


def _inside(wrapper: nn.Module) -> nn.Module | None:
    return getattr(wrapper, "module", None)  # Its constructor may have failed.


def _check_optimizer(name: str, optimizer: Optimizer) -> None:
    """Raise if an optimizer wraps another, or its `step` was replaced."""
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
    """Raise if a trained parameter shares memory with another. Sharding would untie them."""
    for first, second in overlapping(slot for slot in slots if shard_of(slot.param) is None):
        if first.player or second.player:
            raise sharing_memory(first, second)


def _check_parameters(slots: Mapping[Tensor, Slot], settings: Settings) -> None:
    """Raise if a parameter has a dtype or a class that these settings can't train."""
    for slot in slots.values():
        param = slot.param
        if slot.player is not None and settings.stage and not param.is_floating_point():
            raise ValueError(f"Parameter {slot.name} is {param.dtype}, which can't be sharded. Use stage 0.")
        if slot.player is not None and param.dtype == torch.float16 and settings.precision != "16-true":
            raise ValueError(
                f'Parameter {slot.name} is float16, whose gradients underflow. Keep it in float32 under "16-mixed", '
                'or use "16-true", which scales the loss and keeps fp32 masters.'
            )
        doubled = param.dtype == torch.float64 or settings.precision == "64-true"
        if slot.player is not None and doubled and (settings.offload_optimizer or settings.offload_parameters):
            raise ValueError(f"Offloaded masters are float32, but {slot.name} is float64. Turn offloading off.")
        if settings.stage == 3 and is_shardable(param) and shard_of(param) is None and type(param) is not nn.Parameter:
            raise TypeError(
                f"Parameter {slot.name} is a {type(param).__name__}, and stage 3 shards only plain `nn.Parameter`s. "
                "Use stage 2."
            )
