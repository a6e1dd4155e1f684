"""The options that `GANZero`, the two strategies and `Accelerator` all take. `Settings` checks their values."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from gan_zero.schedule.errors import did_you_mean
from gan_zero.zero.settings import DeepSpeedConfig, Settings

_Class = TypeVar("_Class", bound=type)


class Options(TypedDict, total=False):
    """How to shard and save.

    Args:
        stage: 0 shards nothing, 1 the optimizer state, 2 also the gradients, 3 also the weights. By default,
            that of `deepspeed_config`, or else 2.
        offload_optimizer: Keep the optimizer state in host memory, and update there. Stages 1 to 3. By default,
            as `deepspeed_config` says, or else not.
        offload_parameters: Keep the shards of all weights in host memory, or those of the named submodules. Stage 3.
            By default, as `deepspeed_config` says, or else none.
        keep_whole: The names of submodules whose weights stay whole at stage 3.
        shard_size: Shard within each run of this many ranks, or within each "node", and replicate across them.
        broadcast_buffers: Give each network rank 0's buffers at the start and before its forwards, as DDP does.
        forward_sync_buffers: If given, buffers are broadcast at the start, and this says whether before forwards too.
        deepspeed_config: A DeepSpeed config, as a file or a mapping. It gives the precision if nothing else does.
        async_save: A save returns once the shard is copied to the host, and writes it in the background.
        collective_timeout: A limit in seconds on the wait for a silent rank, or for one to enter a save, `gathered`
            and the like. By default, the process group's timeout is the only limit.
    """

    stage: int | None
    offload_optimizer: bool | None
    offload_parameters: bool | Sequence[str] | None
    keep_whole: Sequence[str]
    shard_size: int | Literal["node"] | None
    broadcast_buffers: bool
    forward_sync_buffers: bool | None
    deepspeed_config: DeepSpeedConfig | None
    async_save: bool
    collective_timeout: float | None


DEFAULTS: dict[str, Any] = {name: getattr(Settings, name, None) for name in Options.__annotations__}
DEFAULTS |= dict.fromkeys(("stage", "offload_optimizer", "offload_parameters"))  # A DeepSpeed config may state these.


def takes_options(cls: _Class) -> _Class:
    """Spell out a constructor's `**options` in its signature and its class's docstring, for `help` and `LightningCLI`.

    The docstring must end with its "Args:" section.
    """
    constructor = vars(cls)["__init__"]
    signature = inspect.signature(constructor)
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=DEFAULTS[name], annotation=annotation)
        for name, annotation in Options.__annotations__.items()
    ]
    own = [parameter for parameter in signature.parameters.values() if parameter.name != "options"]
    constructor.__signature__ = signature.replace(parameters=sorted(options + own, key=lambda each: each.kind))
    cls.__doc__ = inspect.cleandoc(cls.__doc__ or "") + inspect.cleandoc(Options.__doc__ or "").partition("Args:")[2]
    return cls


def refuse_unknown(names: Iterable[str], instance: object, *classes: type) -> None:
    """Raise a `TypeError` if one of these names is a parameter of none of the classes that construct `instance`."""
    parameters = [each for cls in classes for each in inspect.signature(cls).parameters.values()]
    known = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if (unknown := next((name for name in names if name not in known), None)) is not None:
        raise TypeError(
            f"{type(instance).__name__} has no option `{unknown}`. {did_you_mean(unknown, known)}"
            f"It takes {', '.join(known)}."
        )
