"""A user's `ds_config.json`, read with DeepSpeed's own parser and config classes.

Only what the config states counts. DeepSpeed's defaults, such as stage 0 and clipping at 1.0, would change a run whose
config only sets bucket sizes. Keys without effect here are checked by name alone.
"""

import difflib
import functools
import math
import os
from collections.abc import Collection, Mapping
from typing import Any

import hjson
import pydantic
import torch
from deepspeed.runtime import config as runtime_config
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig, read_zero_config_deprecated
from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig, DeepSpeedZeroOffloadParamConfig

from gan_zero.text import printable
from gan_zero.zero.deepspeed.config_keys import REFUSED, WITHOUT_EFFECT
from gan_zero.zero.deepspeed.version import logging_only_errors
from gan_zero.zero.loss_scale import DynamicLossScale, LossScale, StaticLossScale

_LARGEST_FILE = 2**20
_NOT_UTF_8 = "it is not UTF-8 text. Check the path, or save the file as UTF-8."
_ZERO = "zero_optimization"
_SIZES = {
    "reduce_bucket_size": "bucket_elements",
    "prefetch_bucket_size": "prefetch_elements",
    "max_reuse_distance": "reuse_elements",
    "max_live_parameters": "live_elements",
    "param_persistence_threshold": "persistent_elements",
    "model_persistence_threshold": "total_persistent_elements",
}
_OFFLOADS = {"offload_optimizer": "offload_optimizer", "offload_param": "offload_parameters"}
_OFFLOAD_OPTIONS = {*DeepSpeedZeroOffloadOptimizerConfig.model_fields, *DeepSpeedZeroOffloadParamConfig.model_fields}
_ZERO_SPELLINGS = {
    **{field.alias or name: name for name, field in DeepSpeedZeroConfig.model_fields.items()},
    **{name: name for name in DeepSpeedZeroConfig.model_fields},
    "cpu_offload_params": "cpu_offload_param",  # Early releases of DeepSpeed read this, and templates still have it.
}
# The values of `enabled`, besides false, with which the rest of a section does not count.
_PRECISION_SECTIONS = {"fp16": (None,), "bf16": (None,), "torch_autocast": (None, "auto"), "amp": (None, "auto")}
_BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu")
_READ = {_ZERO, "fp16", "bf16", "torch_autocast", "gradient_clipping", "communication_data_type"}
_DECISIVE = _READ | {path.partition(".")[0] for path in REFUSED}


def read_config(source: Any) -> dict[str, Any]:
    """The fields of `Settings` that a mapping or a file states. The caller names the source in a `ValueError`."""
    config = _load(source) if isinstance(source, str | os.PathLike) else source
    if not isinstance(config, Mapping):
        raise ValueError(f"it must be a mapping or a JSON file that holds one, not {_shown(config)}.")
    config = _stated(config)
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    for key, inactive in _PRECISION_SECTIONS.items():
        if isinstance(section := config.get(key), Mapping) and section.get("enabled") in inactive:
            del config[key]
    for path, (harmless, complaint) in REFUSED.items():
        value = functools.reduce(_entry, path.split("."), config)
        if not _is_off(value) and value not in harmless and _number(value) not in harmless:
            raise ValueError(f"`{path}` {complaint}")
    with logging_only_errors():  # DeepSpeed warns on every rank.
        fields = _zero_fields(config) | _precision_fields(config) | _gradient_fields(config)
    sizes = tuple(config.get(key) for key in _BATCH_SIZES)
    if all(type(size) is int and size > 0 for size in sizes) and "gradient_accumulation_steps" not in config:
        fields["batch_sizes"] = sizes
    return fields | {"ignored": _ignored(config)}


def _load(path: str | os.PathLike[str]) -> Any:
    """Read a file as DeepSpeed does, as Hjson: JSON with comments and trailing commas."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"it can't be read: {error.strerror}. Pass a JSON file's path, or a mapping.") from None
    if len(data) > _LARGEST_FILE:
        raise ValueError("it is larger than 1 MB, so it is not a DeepSpeed config. Check the path.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(_NOT_UTF_8) from None
    if "\0" in text:  # As in UTF-16 without a byte order mark.
        raise ValueError(_NOT_UTF_8)
    try:
        if "{" not in text:  # Hjson finds a mapping in an empty file, and in much YAML.
            raise ValueError("there is no `{`")
        return hjson.loads(text, object_pairs_hook=dict)
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {printable(str(error), 200)}.") from None


def _stated(section: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a section without its comments, and without the entries that leave the choice to us."""
    return {
        str(key): value
        for key, value in section.items()
        if value is not None and value != "auto" and not str(key).startswith(("_", "#", "//", "comment"))
    }


def _entry(section: Any, key: str) -> Any:
    return _stated(section).get(key) if isinstance(section, Mapping) and not _is_off(section) else None


def _is_off(value: Any) -> bool:
    return value is None or (value.get("enabled") if isinstance(value, Mapping) else value) in (False, "false")


def _section(parent: Mapping[str, Any], key: str, known: Collection[str], prefix: str = "") -> dict[str, Any]:
    if not isinstance(section := parent.get(key, {}), Mapping):
        raise ValueError(f"`{prefix}{key}` must be a mapping, not {_shown(section)}.")
    section = _stated(section)
    for name in section:
        if name not in known and (path := f"{prefix}{key}.{name}") not in REFUSED and path not in WITHOUT_EFFECT:
            raise _unknown(name, known, f"{prefix}{key}.")
    return {name: value for name, value in section.items() if name in known}


def _unknown(name: str, known: Collection[str], prefix: str = "") -> ValueError:
    fix = f"Did you mean `{prefix}{close}`?" if (close := _closest(name, known)) else "Remove it."
    return ValueError(f"`{prefix}{printable(name, 60)}` is not a setting of DeepSpeed's. {fix}")


def _closest(name: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name[:100].lower(), known, n=1, cutoff=0.85)), None)


def _number(value: Any) -> float:
    """Return the value as a number, or NaN if it is none. Templates that a shell fills in put numbers in quotes."""
    try:
        return math.nan if isinstance(value, bool) else value if isinstance(value, int) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _shown(value: Any) -> str:
    return printable(repr(value), 60)


def _validated(config_class: Any, key: str, values: Mapping[str, Any]) -> Any:
    try:
        return config_class(**values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        given = f", not {_shown(first['input'])}" if first["loc"] else ""
        path, reason = ".".join([key, *map(str, first["loc"])]), first["msg"].removeprefix("Value error, ")
        raise ValueError(f"`{path}` is invalid. {reason}{given}.") from None
    except (AssertionError, OverflowError) as error:
        raise ValueError(f"`{key}` is invalid. {error}.") from None


def _zero_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(config.get(_ZERO), bool):
        return {"stage": read_zero_config_deprecated(config)["stage"]}
    values: dict[str, Any] = {}
    for key, value in (section := _section(config, _ZERO, _ZERO_SPELLINGS)).items():
        if (name := _ZERO_SPELLINGS[key]) in _SIZES:
            least = int(name == "reduce_bucket_size")
            value = 0 if name == "max_reuse_distance" and value == -1 else value  # Older files turn it off so.
            if not least <= (size := _number(value)) < 2**63:
                raise ValueError(f"`{_ZERO}.{key}` must be a number of elements, {least} or more, not {_shown(value)}.")
            values[name] = int(size)  # Scripts compute these, as in 0.9 * hidden_size**2.
        elif name in _OFFLOADS:
            options = _section(section, key, _OFFLOAD_OPTIONS, f"{_ZERO}.")
            values[name] = {option: options[option] for option in ("device", "pin_memory") if option in options}
        elif name == "stage" and _number(value) not in range(4):
            raise ValueError(f"`{_ZERO}.stage` must be 0, 1, 2 or 3, not {_shown(value)}.")
        elif name in ("stage", "overlap_comm") or (name in ("cpu_offload", "cpu_offload_param") and value):
            values[name] = value
    zero = _validated(DeepSpeedZeroConfig, _ZERO, values)
    names = {"stage": "stage", **_SIZES}
    fields: dict[str, Any] = {field: int(getattr(zero, name)) for name, field in names.items() if name in values}
    if "overlap_comm" in values:
        fields["overlap_comm"] = zero.overlap_comm
    for name, field in _OFFLOADS.items():
        if (offload := getattr(zero, name)) is None:
            continue
        if offload.device == "nvme":
            raise ValueError(
                f"`{_ZERO}.{name}` asks for device 'nvme', but NVMe offload is not supported. Set it to 'cpu', or "
                f"remove it and pass `{field}=True`, to offload to host memory."
            )
        if offload.device == "cpu":
            fields[field] = True
        if not offload.pin_memory:
            fields["pin_memory"] = False
    return fields


def _precision_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the precision and the loss scale that the config asks for. An "auto" section still gives its scale."""
    fields: dict[str, Any] = {}
    asked = {}
    if not _is_off(config.get("fp16")):
        values = _section(config, "fp16", DeepSpeedFP16Config.model_fields)
        least = values.pop("min_loss_scale", 1)  # Many files have a fraction here, which only earlier releases took.
        fp16 = _validated(DeepSpeedFP16Config, "fp16", values)
        if fp16.enabled:
            asked["fp16"] = "16-true"
        if fp16.enabled or config["fp16"].get("enabled") == "auto":
            fields["loss_scale"] = _loss_scale(fp16, least)
    if not _is_off(config.get("bf16")):
        # Many files repeat fp16's loss scale here, where it never had an effect.
        values = _section(config, "bf16", {*DeepSpeedBF16Config.model_fields, *DeepSpeedFP16Config.model_fields})
        if _validated(DeepSpeedBF16Config, "bf16", {"enabled": values.get("enabled", False)}).enabled:
            asked["bf16"] = "bf16-true"
    if not _is_off(config.get("torch_autocast")):
        values = _section(config, "torch_autocast", ("enabled", "dtype", "lower_precision_safe_modules"))
        asked["torch_autocast"] = _mixed_precision(values.get("dtype"))
    if len(asked) > 1:
        raise ValueError(f"{' and '.join(f'`{key}`' for key in asked)} are enabled together. Keep one.")
    return fields | ({"precision": asked.popitem()[1]} if asked else {})


def _mixed_precision(dtype: Any) -> str:
    try:
        return {torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed"}[runtime_config.DtypeEnum(dtype).value]
    except (KeyError, ValueError):
        raise ValueError(f'`torch_autocast.dtype` must be "bfloat16" or "float16", not {_shown(dtype)}.') from None


def _loss_scale(fp16: Any, min_scale: Any) -> LossScale:
    if fp16.loss_scale:
        return StaticLossScale(fp16.loss_scale)
    for name, value, least, most in (
        ("initial_scale_power", fp16.initial_scale_power, 0, 126),
        ("loss_scale_window", fp16.loss_scale_window, 1, 2**62),
        ("min_loss_scale", min_scale, 0, 2**62),
    ):
        if not least <= _number(value) <= most:
            raise ValueError(f"`fp16.{name}` must be between {least} and {most:.3g}, not {_shown(value)}.")
    return DynamicLossScale(
        float(fp16.initial_dynamic_scale()),
        growth_interval=fp16.loss_scale_window,
        min_scale=max(float(min_scale), torch.finfo(torch.float32).tiny),
        hysteresis=fp16.hysteresis,
        consecutive_hysteresis=fp16.consecutive_hysteresis,
    )


def _gradient_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if not (max_norm := _number(value := config.get("gradient_clipping") or 0)) >= 0:
        raise ValueError(f"`gradient_clipping` must be a norm, or 0 for none, not {_shown(value)}.")
    if max_norm:
        fields["gradient_clipping"] = float(min(max_norm, torch.finfo(torch.float32).max))
    if (name := config.get("communication_data_type")) is not None:
        if (dtype := {"fp32": torch.float32, "bf16": torch.bfloat16}.get(str(name).lower())) is None:
            raise ValueError(
                f'`communication_data_type` must be "fp32" or "bf16", not {_shown(name)}. In fp16, small gradients '
                "would vanish and break exactness."
            )
        fields["communication_dtype"] = dtype
    return fields


def _ignored(config: Mapping[str, Any]) -> tuple[str, ...]:
    """The keys that deserve a notice. DeepSpeed passes over those that it does not know, even misspelt ones."""
    ignored = [key for key in config if key not in {*_DECISIVE, *WITHOUT_EFFECT, *_BATCH_SIZES}]
    for key in ignored:
        if _closest(key, _DECISIVE):
            raise _unknown(key, _DECISIVE)
    return tuple(printable(key, 60) for key in ignored)
