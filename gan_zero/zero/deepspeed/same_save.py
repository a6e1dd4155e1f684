"""Refuses files of a stock DeepSpeed checkpoint that belong to different saves.

DeepSpeed gives a save no identifier, and a save under an existing tag overwrites the files one by one. So this compares
what several files record: counters, settings, and the weights that a model file holds beside their masters.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deepspeed.checkpoint import constants as keys
from deepspeed.utils import zero_to_fp32
from packaging.version import Version
from torch import Tensor

from gan_zero.checkpoint import CheckpointError
from gan_zero.text import printable

# The rest of a config may hold paths and names that each rank makes for itself.
_CONFIG_KEYS = (
    *("optimizer", "scheduler", "fp16", "bf16", "gradient_clipping"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
)
# Other options of a group may be statistics of one rank's partition.
_GROUP_OPTIONS = ("step", "lr", "betas", "eps", "weight_decay", "momentum")
_COMPARED_ELEMENTS = 1024  # Of each part of a weight.

_Records = dict[str, Any]  # By the name that an error gives each. `None` if the file doesn't have it.


def count_ranks(optimizer: Mapping[str, Any]) -> int:
    """How many ranks saved, by the state dict of one rank's optimizer."""
    count = optimizer[keys.PARTITION_COUNT]
    return max(count) if isinstance(count, list) else count


def require_same_records(models: Mapping[Path, Any], ranks: Mapping[Path, Any], *, is_stage_3: bool) -> None:
    """Raise unless the model files and the optimizer files, with these contents, agree on all that they record."""
    records = {file: _shared_records(each) | _optimizer_records(each) for file, each in ranks.items()}
    records |= {file: _shared_records(each) | _model_records(each, is_stage_3) for file, each in models.items()}
    first: dict[str, tuple[Path, Any]] = {}
    for file, found in records.items():
        for name, value in found.items():
            if (value := _plain(value)) is not None:
                other, expected = first.setdefault(name, (file, value))
                if value != expected:
                    values = printable(repr(expected), 150), printable(repr(value), 150)
                    raise _different(other, file, f"{name} is {values[0]} in the first and {values[1]} in the second")


def require_same_steps(model_file: Path, model: Mapping[str, Any], optimizer_file: Path, steps: set[int]) -> None:
    """Raise unless the optimizer has counted the engine's updates. At stage 3, little else links the two files."""
    updates = model["global_steps"] - model["skipped_steps"]
    # Older releases stepped the optimizer once at the start, to make its state.
    is_old = Version(model.get(keys.DS_VERSION) or "0") < Version("0.14")
    if others := steps - {updates, updates + is_old}:
        raise _different(
            model_file,
            optimizer_file,
            f"the first counts {updates} updates and the second {min(others)}",
            "as after a resume without the optimizer's state",
        )


def require_same_weight(name: str, model_file: Path, copy: Tensor, optimizer_file: Path, master: Tensor) -> None:
    """Raise unless a part of a weight in a model file is its master, rounded, and perhaps clipped as in a WGAN."""
    found = copy[:_COMPARED_ELEMENTS]
    expected = master[:_COMPARED_ELEMENTS].to(found.dtype)
    if not ((found == expected) | (found == expected.clamp(found.min(), found.max())) | expected.isnan()).all():
        raise _different(
            model_file,
            optimizer_file,
            f'they hold different values of "{name}"',
            "as when your loop edits weights after the step",
        )


def _different(first: Path, second: Path, evidence: str, excuse: str = "as when its ranks differed") -> CheckpointError:
    return CheckpointError(
        f"{first} and {second} are from different saves: {evidence}. Copy one save into an empty folder, or import "
        f"another tag. If one save did write them so, {excuse}, pass --same-save."
    )


def _shared_records(content: Mapping[str, Any]) -> _Records:
    records = {"DeepSpeed's version": content.get(keys.DS_VERSION)}
    if isinstance(config := content.get("ds_config"), dict):
        records |= {f'the config\'s "{key}"': config.get(key, "left out") for key in _CONFIG_KEYS}
    return records


def _model_records(model: Mapping[str, Any], is_stage_3: bool) -> _Records:
    # `global_step` is Lightning's. Other client state may differ between ranks, as buffers do.
    records = {f"`{key}`": model.get(key) for key in ("global_steps", "skipped_steps", "global_samples", "global_step")}
    records["the list of parameters"] = shapes = model[keys.PARAM_SHAPES]
    records["the number of ranks"] = ranks = model["dp_world_size"]
    for flat, group in enumerate(shapes if is_stage_3 else ()):
        sizes = (zero_to_fp32.zero3_partitioned_param_info(math.prod(shape), ranks)[0] for shape in group.values())
        records[f"the size of partition {flat}"] = sum(sizes)
    return records


def _optimizer_records(content: Mapping[str, Any]) -> _Records:
    optimizer = content[keys.OPTIMIZER_STATE_DICT]
    records = {"the stage": optimizer.get(keys.ZERO_STAGE), "the number of ranks": count_ranks(optimizer)}
    for key in ("cur_iter", "cur_scale", "last_overflow_iter"):
        records[f"the loss scaler's `{key}`"] = getattr(optimizer.get(keys.LOSS_SCALER), key, None)
    for flat, masters in enumerate(optimizer.get(keys.FP32_FLAT_GROUPS, ())):
        records[f"the size of partition {flat}"] = masters.numel() or None  # Offload to NVMe leaves it empty.
    if isinstance(base := optimizer.get(keys.BASE_OPTIMIZER_STATE, optimizer.get(keys.OPTIMIZER_STATE_DICT)), dict):
        records["the optimizer's step"] = [state.get("step", 0) for state in base["state"].values()]
        for number, group in enumerate(base["param_groups"]):
            records |= {f"`{key}` of group {number}": group.get(key) for key in _GROUP_OPTIONS}
    return records


def _plain(value: Any) -> Any:
    """The value as data that `==` can compare. Of any other object, only the class's name is left."""
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value if value is None or isinstance(value, int | float | str) else type(value).__name__
