"""What the user asked for, checked before anything is sharded."""

import dataclasses
import difflib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from gan_zero.zero.loss_scale import LossScale

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "bf16-true", "64-true")
DeepSpeedConfig = Mapping[str, Any] | str | os.PathLike[str]

_IN_CONFIG = ("stage", "precision")
_ZERO = "zero_optimization."
_SIZES = {
    _ZERO + "reduce_bucket_size": "bucket_elements",
    _ZERO + "stage3_prefetch_bucket_size": "prefetch_elements",
    _ZERO + "stage3_max_reuse_distance": "reuse_elements",
    _ZERO + "stage3_max_live_parameters": "live_elements",
    _ZERO + "stage3_param_persistence_threshold": "persistent_elements",
    _ZERO + "stage3_model_persistence_threshold": "total_persistent_elements",
}
# These tune DeepSpeed's own step, reduction or logging. None changes a result, so existing files may keep them.
_WITHOUT_EFFECT = {
    "dump_state",
    "steps_per_print",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "wall_clock_breakdown",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    *(
        _ZERO + key
        for key in (
            "allgather_bucket_size",
            "allgather_partitions",
            "contiguous_gradients",
            "ignore_unused_parameters",
            "log_trace_cache_warnings",
            "memory_efficient_linear",
            "overlap_comm",
            "reduce_scatter",
            "round_robin_gradients",
            "stage3_gather_16bit_weights_on_model_save",
            "stage3_module_granularity_threshold",
            "sub_group_size",
            "use_multi_rank_bucket_allreduce",
        )
    ),
}
_COMMUNICATION = "communication_data_type"
_COMMUNICATION_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_HOST_ONLY = "True offloads to host memory; NVMe is not offered."
_PRECISION_FIX = "Pass `precision=` instead."
_QUANTIZED = "Quantized communication changes the result. Remove it."
# Key: the one value that is harmless, and what to do about any other.
_BREAKING: dict[str, tuple[Any, str]] = {
    "gradient_clipping": (0, "It would clip all players by one norm. Use the schedule's `clip_norm` or "
                          "`optimizer.clip_grad_norm_(max_norm)`."),
    "gradient_accumulation_steps": (1, "Use the schedule's `micro_batches`, or call backward several times per step."),
    "managed_gradient_accumulation": (False, "Each player decides when it steps. Remove it."),
    "optimizer": (None, "The players' own torch optimizers do the updates. Remove it."),
    "scheduler": (None, "Give each player's optimizer a torch scheduler instead."),
    "fp16": (False, _PRECISION_FIX),
    "bf16": (False, _PRECISION_FIX),
    "amp": (False, _PRECISION_FIX),
    "torch_autocast": (False, _PRECISION_FIX),
    "data_types": (None, _PRECISION_FIX),
    "prescale_gradients": (False, "Gradients are averaged as in plain data parallelism. Remove it."),
    "gradient_predivide_factor": (1, "Gradients are averaged as in plain data parallelism. Remove it."),
    _ZERO + "zero_quantized_weights": (False, _QUANTIZED),
    _ZERO + "zero_quantized_nontrainable_weights": (False, _QUANTIZED),
    _ZERO + "zero_quantized_gradients": (False, _QUANTIZED),
    _ZERO + "zero_hpz_partition_size": (1, "Its second copy of the weights would miss updates. Remove it."),
    _ZERO + "zenflow": (None, "It delays part of each update. Remove it."),
}  # fmt: skip
_NVME_OPTIONS = {"nvme_path", "buffer_count", "buffer_size", "max_in_cpu", "fast_init"}  # Unused on the host.
_OFFLOADS = {_ZERO + "offload_optimizer": "offload_optimizer", _ZERO + "offload_param": "offload_parameters"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Sizes count elements; `None` means that the size follows the model's."""

    stage: int = 2
    offload_optimizer: bool = False
    offload_parameters: bool | tuple[str, ...] = False  # All, or the submodules of these names.
    keep_whole: tuple[str, ...] = ()
    shard_size: int | Literal["node"] | None = None
    pin_memory: bool = True
    precision: str = "32-true"
    communication_dtype: torch.dtype | None = None  # Of gradients between ranks. By default, at least fp32.
    async_save: bool = False
    collective_timeout: float | None = None
    bucket_elements: int | None = None
    prefetch_elements: int | None = None
    reuse_elements: int | None = None
    live_elements: int | None = None
    persistent_elements: int | None = None
    total_persistent_elements: int = 2**62

    def __post_init__(self) -> None:
        if type(self.stage) is not int or not 0 <= self.stage <= 3:
            raise ValueError(f"`stage` must be 0, 1, 2 or 3, not {self.stage!r}.")
        if not isinstance(self.offload_optimizer, bool):
            raise ValueError(f"`offload_optimizer` must be True or False, not {self.offload_optimizer!r}. {_HOST_ONLY}")
        if not isinstance(self.offload_parameters, bool):
            self._check_names("offload_parameters", "True or False, or ", _HOST_ONLY)
        self._check_names("keep_whole")
        if self.shard_size not in (None, "node") and not (type(self.shard_size) is int and self.shard_size > 0):
            raise ValueError(f'`shard_size` must be a number of ranks, "node" or None, not {self.shard_size!r}.')
        if self.offload_optimizer and self.stage == 0:
            raise ValueError("`offload_optimizer` needs a sharded optimizer. Use stage 1, 2 or 3.")
        if self.offload_parameters and self.stage != 3:
            raise ValueError(f"`offload_parameters` needs sharded weights. Use stage 3, not stage {self.stage}.")
        if self.precision not in PRECISIONS:
            raise ValueError(f"Precision {self.precision!r} is not supported. Use one of {', '.join(PRECISIONS)}.")
        if (timeout := self.collective_timeout) is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"`collective_timeout` must be a number of seconds above 0, or None, not {timeout!r}.")

    def _check_names(self, field: str, alternative: str = "", note: str = "") -> None:
        names = getattr(self, field)
        if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in names):
            raise ValueError(
                f'`{field}` must be {alternative}a list of the names of submodules, such as ["teacher"], not '
                f"{names!r}. {note}".rstrip()
            )
        object.__setattr__(self, field, tuple(sorted(set(names))))

    @classmethod
    def parse(cls, deepspeed_config: DeepSpeedConfig | None = None, **arguments: Any) -> "Settings":
        """Merge the constructor's arguments with a config in DeepSpeed's JSON shape. `None` is left out."""
        arguments = {name: value for name, value in arguments.items() if value is not None or name not in _IN_CONFIG}
        if hasattr(timeout := arguments.get("collective_timeout"), "total_seconds"):
            arguments["collective_timeout"] = timeout.total_seconds()  # type: ignore[union-attr]
        precision = str(arguments.get("precision", cls.precision))
        arguments["precision"] = {"32": "32-true", "64": "64-true"}.get(precision, precision)
        for key, value in _entries(_read(deepspeed_config)):
            if value != "auto":
                arguments.update(_translate(key, value, arguments.get("stage", cls.stage)))
        return cls(**arguments)

    def new_loss_scale(self) -> LossScale | None:
        return LossScale() if self.precision == "16-mixed" else None

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(self.precision)

    @property
    def weight_dtype(self) -> torch.dtype | None:
        return {"bf16-true": torch.bfloat16, "64-true": torch.float64}.get(self.precision)


def _read(source: DeepSpeedConfig | None) -> Mapping[str, Any]:
    if isinstance(source, str | os.PathLike):
        try:
            source = json.loads(Path(source).read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(
                f"`deepspeed_config` must be a mapping or a JSON file. Reading {source}: {error}"
            ) from None
    if not isinstance(source, Mapping | None):
        raise ValueError(f"`deepspeed_config` must be a mapping or a JSON file that holds one, not {source!r}.")
    return source or {}


def _entries(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key != "zero_optimization":
            yield key, value
        elif not isinstance(value, Mapping):
            raise ValueError(f"deepspeed_config: `zero_optimization` must be a mapping, not {value!r}.")
        else:
            # DeepSpeed reads its stage 3 keys with or without their prefix.
            for name, item in value.items():
                yield _ZERO + (f"stage3_{name}" if f"{_ZERO}stage3_{name}" in _SIZES else name), item


def _translate(key: str, value: Any, stage: int) -> dict[str, Any]:
    """The fields of `Settings` that one entry sets."""
    if key in _WITHOUT_EFFECT:
        return {}
    if key in _SIZES:
        least = 1 if key.endswith("reduce_bucket_size") else 0
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < 2**63:
            raise ValueError(f"deepspeed_config: `{key}` must be a number of elements, {least} or more, not {value!r}.")
        return {_SIZES[key]: int(value)}
    if key in _OFFLOADS:
        return _translate_offload(key, value)
    if key == _COMMUNICATION:
        if (dtype := _COMMUNICATION_DTYPES.get(str(value).lower())) is None and value is not None:
            reason = "In fp16, small gradients would vanish and break exactness."
            raise ValueError(f'deepspeed_config: `{key}` must be "fp32" or "bf16", not {value!r}. {reason}')
        return {"communication_dtype": dtype}
    if key == _ZERO + "stage":
        if value != stage:
            raise ValueError(
                f"deepspeed_config asks for stage {value!r}, but `stage` is {stage}. Pass `stage={value}`."
            )
        return {}
    if key in _BREAKING:
        harmless, fix = _BREAKING[key]
        if (value.get("enabled", False) if harmless is False and isinstance(value, Mapping) else value) != harmless:
            raise ValueError(f"deepspeed_config: `{key}` would break exactness. {fix}")
        return {}
    close = difflib.get_close_matches(key, [*_SIZES, *_OFFLOADS, *_WITHOUT_EFFECT, _COMMUNICATION], n=1, cutoff=0.9)
    fix = f"Did you mean `{close[0]}`?" if close else "Remove it."
    raise ValueError(f"deepspeed_config: `{key}` is not a setting that is known to keep training exact. {fix}")


def _translate_offload(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ValueError(f'deepspeed_config: `{key}` must be a mapping such as {{"device": "cpu"}}, not {value!r}.')
    options = dict(value or {})
    device = options.pop("device", "none")
    if device not in ("cpu", "none"):
        raise ValueError(
            f"deepspeed_config: `{key}` asks for device {device!r}, but NVMe offload is not supported. "
            f"Pass `{_OFFLOADS[key]}=True` to offload to host memory."
        )
    fields: dict[str, Any] = {_OFFLOADS[key]: True} if device == "cpu" else {}
    if "pin_memory" in options:
        fields["pin_memory"] = bool(options.pop("pin_memory"))
    if unknown := sorted(options.keys() - _NVME_OPTIONS - ({"ratio"} if options.get("ratio") == 1 else set())):
        raise ValueError(f"deepspeed_config: `{key}` takes only `device` and `pin_memory`. Remove {unknown}.")
    return fields
