"""What `accelerate launch`, or a plugin, asks of DeepSpeed or FSDP, as options of `GANZero`."""

import os
from typing import Any

from accelerate import PartialState
from accelerate.utils import DeepSpeedPlugin, parse_flag_from_env
from accelerate.utils.deepspeed import HfDeepSpeedConfig

# In the order of the numbers that accelerate also takes for them, from 1.
_FSDP_STRATEGIES: dict[str, dict[str, Any]] = {
    "FULL_SHARD": {"stage": 3},
    "SHARD_GRAD_OP": {"stage": 2},
    "NO_SHARD": {"stage": 0},
    "HYBRID_SHARD": {"stage": 3, "shard_size": "node"},
    "HYBRID_SHARD_ZERO2": {"stage": 2, "shard_size": "node"},
}
_OTHER_PARALLELISM = {
    "megatron_lm_plugin": "ACCELERATE_USE_MEGATRON_LM",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
    "torch_tp_plugin": "",
    "fsdp_plugin": "",
}
# In place of "true": accelerate reads it as false, and a second `Accelerator` of ours still finds the launch config.
_HIDDEN = "OFF"


def add_to_options(arguments: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with what the launcher adds, and remove the DeepSpeed plugin from accelerate's `arguments`.

    Accelerate then takes the job for plain data parallelism, as do the libraries that read its variables.
    """
    for name, variable in _OTHER_PARALLELISM.items():
        if arguments.get(name) is not None or parse_flag_from_env(variable):
            raise ValueError(
                f"gan_zero shards the networks itself, and can't be combined with `{name}`. Remove it from the script "
                "or from the launch config, and pass `stage=3`."
            )
    plugin = arguments.pop("deepspeed_plugin", None) or arguments.pop("deepspeed_plugins", None)
    if isinstance(plugin, dict):
        raise ValueError("One engine trains all the networks. Pass one `deepspeed_plugin`, or `stage=` in its place.")
    if _take_flag("ACCELERATE_USE_DEEPSPEED") and plugin is None:
        plugin = DeepSpeedPlugin()
    if PartialState._shared_state.get("distributed_type") in ("DEEPSPEED", "FSDP"):  # noqa: SLF001
        raise RuntimeError(
            "accelerate has already been started for DeepSpeed or FSDP. Make `gan_zero.Accelerator` before any "
            "`PartialState` or other `Accelerator`."
        )
    config = options["deepspeed_config"]
    if plugin is not None and config is not None:
        raise ValueError("`deepspeed_config` is given, and accelerate has a DeepSpeed config too. Remove one of them.")
    if plugin is not None:
        options = options | {"deepspeed_config": dict(plugin.deepspeed_config)}
    elif config is not None:
        options = options | {"deepspeed_config": _read(config)}
    if _take_flag("ACCELERATE_USE_FSDP"):
        options = _with_fsdp(options)
    return options


def accumulation_steps(arguments: dict[str, Any], stated: int) -> int:
    """Return how many steps to accumulate, given accelerate's `arguments` and the number in the DeepSpeed config."""
    plugin = arguments.get("gradient_accumulation_plugin")
    launched = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", stated)
    given = int(arguments.get("gradient_accumulation_steps", launched) if plugin is None else plugin.num_steps)
    if stated not in (1, given):
        raise ValueError(
            f'`gradient_accumulation_steps` is {given}, but {stated} in the DeepSpeed config. Set it to "auto" there, '
            "or leave the argument out."
        )
    return given


def _take_flag(variable: str) -> bool:
    """Return whether the launcher set this variable, and hide it from accelerate."""
    if parse_flag_from_env(variable):
        os.environ[variable] = _HIDDEN
    return os.environ.get(variable) == _HIDDEN


def _read(config: Any) -> dict[str, Any]:
    return HfDeepSpeedConfig(os.fspath(config) if isinstance(config, str | os.PathLike) else dict(config)).config


def _with_fsdp(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with the equivalents of the launcher's FSDP settings."""
    if parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING"):
        raise ValueError(
            "gan_zero takes FSDP's place, so nothing would apply `fsdp_activation_checkpointing`. Turn it off in the "
            "launch config, and call the model's `enable_gradient_checkpointing()` or `torch.utils.checkpoint`."
        )
    if os.environ.get("FSDP_VERSION") == "2":
        strategy = "FULL_SHARD" if parse_flag_from_env("FSDP_RESHARD_AFTER_FORWARD", True) else "SHARD_GRAD_OP"
    else:
        strategy = os.environ.get("FSDP_SHARDING_STRATEGY", "FULL_SHARD").upper()
    numbered = {str(number): each for number, each in enumerate(_FSDP_STRATEGIES.values(), 1)}
    if (asked := (_FSDP_STRATEGIES | numbered).get(strategy)) is None:
        raise ValueError(f"`fsdp_sharding_strategy` is {strategy}. Use one of {', '.join(_FSDP_STRATEGIES)}.")
    for name, value in asked.items():
        if options[name] not in (None, value):
            raise ValueError(
                f"The launch config asks FSDP for {strategy}, which is `{name}={value!r}`, but `{name}` is "
                f"{options[name]!r}. Leave that argument out, or set `distributed_type: MULTI_GPU`."
            )
    if parse_flag_from_env("FSDP_OFFLOAD_PARAMS"):
        offloads = {"offload_optimizer": asked["stage"] > 0, "offload_parameters": asked["stage"] == 3}
        asked = asked | {name: value for name, value in offloads.items() if options[name] is None}
    return options | asked
