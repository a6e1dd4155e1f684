"""Reads the checkpoint of a stock DeepSpeed engine: which elements of which file belong to each tensor.

DeepSpeed's `zero_to_fp32` finds the files and knows the partitions. Its loaders aren't called, because they drop the
optimizer's state, join every partition in memory, and run whatever the pickles ask for.
"""

import dataclasses
import functools
import glob
import itertools
import math
import operator
import pickle
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from deepspeed.checkpoint import constants as keys
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils import zero_to_fp32
from deepspeed.utils.tensor_fragment import fragment_address
from torch import Tensor

from gan_zero import torch_private
from gan_zero.checkpoint import CheckpointError
from gan_zero.text import printable, readable_size
from gan_zero.zero.deepspeed import same_save

_RECORDS: list[Any] = [DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]
# What an engine writes beside the client's state, and a run under gan_zero has no use for.
_ENGINE_KEYS = {
    *("module", "optimizer", "ds_config", "dp_world_size", "mp_world_size", "sparse_tensor_module_names"),
    *("shared_params", "data_sampler", "random_ltd", "skipped_steps", keys.BUFFER_NAMES, keys.PARAM_SHAPES),
    *(keys.FROZEN_PARAM_SHAPES, keys.FROZEN_PARAM_FRAGMENTS, keys.DS_VERSION, keys.UNIVERSAL_CHECKPOINT_INFO),
    keys.CHECKPOINT_PARALLEL_DIMS,
}
_PICKLE_START = b"\x80"  # Of a file in torch's format from before zip archives.


class Run(NamedTuple):
    """Consecutive elements of the tensor that `key_path` leads to in `file`."""

    file: Path
    key_path: tuple[Any, ...]
    elements: range

    def read(self, content: Any) -> Tensor:
        """These elements, from what `load` has returned for the file."""
        values = functools.reduce(operator.getitem, self.key_path, content)
        return values.detach().reshape(-1)[self.elements.start : self.elements.stop]


@dataclasses.dataclass(frozen=True)
class ScatteredTensor:
    """A tensor whose elements are those of its runs, in order."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    runs: list[Run]


@dataclasses.dataclass
class ParamGroup:
    """One group of the engine's optimizer: its options, and the names of its parameters."""

    options: dict[str, Any]
    names: list[str]


def load(file: Path, *, trust: bool) -> Any:
    """Open one of DeepSpeed's files. Its tensors are mapped, and take no memory until they are read."""
    _require_whole(file)
    try:
        with torch.serialization.safe_globals(_RECORDS):
            return torch.load(file, map_location="cpu", mmap=True, weights_only=not trust)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{file} is a pickle that holds more than tensors, plain data and DeepSpeed's own records. Opening it can "
            "run any code. If you trust whoever wrote it, pass --trust."
        ) from error
    except (RuntimeError, ImportError, AttributeError, OSError, EOFError, ValueError) as error:
        raise CheckpointError(f"Could not open {file}: {str(error)[:300]}") from error


def _require_whole(file: Path) -> None:
    """Raise unless the file ends with the index of a zip archive, which `torch.save` writes last."""
    with file.open("rb") as stream:
        start = stream.read(1)
        if zipfile.is_zipfile(stream):
            return
    if start == _PICKLE_START:
        raise CheckpointError(
            f"{file} is in torch's older format, which can't be read a part at a time. Convert each file with "
            "`torch.save(torch.load(file, weights_only=False), file)`, if you trust whoever wrote it."
        )
    fault = f"is cut off or damaged, at {readable_size(file.stat().st_size)}" if start else "is empty"
    raise CheckpointError(f"{file} {fault}, so this save is incomplete. Copy the file again, or import another tag.")


def _folder_of_tag(path: Path) -> Path:
    """The folder that the file `latest` names, or `path` itself if it has no such file."""
    if not (latest := path / "latest").is_file():
        return path
    tag = latest.read_text(errors="replace").strip("\0").strip()
    if tag and (path / tag).is_dir():
        return path / tag
    fault = f'names the tag "{printable(tag, 100)}", which has no folder' if tag else "is empty"
    raise CheckpointError(
        f"{latest} {fault}, so this save is incomplete. Copy it again, or import the folder of one tag in {path}."
    )


class StockCheckpoint:
    """What `engine.save_checkpoint` wrote at stage 1, 2 or 3. `path` is its `save_dir`, or the folder of one tag.

    With `is_one_save`, the user vouches for the files, and they are not compared.
    """

    def __init__(self, path: Path, *, trust: bool, is_one_save: bool = False) -> None:
        self.path = _folder_of_tag(path)
        self.weights: dict[str, ScatteredTensor] = {}
        self.buffers: dict[str, ScatteredTensor] = {}
        self.extra: dict[str, Any] = {}  # The state dict's values that are not tensors.
        self.groups: list[ParamGroup] = []
        self.moments: dict[str, dict[str, ScatteredTensor]] = {}  # By parameter: its elementwise state.
        self.counters: dict[str, dict[str, Any]] = {}  # By parameter: the rest of its state, such as `step`.
        self.copies: dict[Run, Run] = {}  # For runs of masters, the same elements in a model file, to compare with.
        self._trust, self._compares = trust, not is_one_save
        try:
            self._read()
        except (LookupError, TypeError, AttributeError) as error:
            raise self._refusal(f"its files are not laid out as DeepSpeed's are ({error!r})") from error

    def _read(self) -> None:
        models, ranks = self._open("model"), self._open("optim")
        self._model = model = next(iter(models.values()))
        optimizer = next(iter(ranks.values()))[keys.OPTIMIZER_STATE_DICT]
        self._is_stage_3 = keys.FP32_FLAT_GROUPS in optimizer
        self._check(models, list(ranks), optimizer)
        if self._compares:
            same_save.require_same_records(models, ranks, is_stage_3=self._is_stage_3)
        self._read_optimizer({file: each[keys.OPTIMIZER_STATE_DICT] for file, each in ranks.items()})
        if self._compares:
            self._find_copies(models, list(ranks))
        if self._compares and self._is_stage_3:
            steps = {int(each["step"]) for each in self.counters.values() if "step" in each}
            same_save.require_same_steps(next(iter(models)), model, next(iter(ranks)), steps)
        self._read_module(models)
        self._unwrap()
        scaler = optimizer.get(keys.LOSS_SCALER)
        self.loss_scale: float | None = scaler.cur_scale if isinstance(scaler, DynamicLossScaler) else None
        config = model.get("ds_config")  # Older releases kept only the path of a file.
        self.optimizer_config: dict[str, Any] = (isinstance(config, dict) and config.get("optimizer")) or {}
        self.client_state = {key: value for key, value in model.items() if key not in _ENGINE_KEYS}

    def _open(self, kind: str) -> dict[Path, Any]:
        """Open every rank's file of this kind, in the order of the ranks."""
        try:
            files = zero_to_fp32.get_checkpoint_files(glob.escape(str(self.path)), f"*_{kind}_states.pt")
        except FileNotFoundError:
            raise CheckpointError(
                f"{self.path} has no *_{kind}_states.pt, so it is no DeepSpeed checkpoint of stage 1, 2 or 3. Name the "
                "folder that `save_checkpoint` wrote, with the files of every node in it."
            ) from None
        return {Path(file): load(Path(file), trust=self._trust) for file in files}

    def _check(self, models: dict[Path, Any], ranks: list[Path], optimizer: dict[str, Any]) -> None:
        model = self._model
        has_experts = any("expert" in file.name for file in models) or model.get(keys.AUTOEP_LAYERS_KEY)
        if has_experts or model["mp_world_size"] > 1 or model["module"] is None:
            raise self._refusal("it was trained with tensor, pipeline or expert parallelism")
        count = same_save.count_ranks(optimizer)
        if len(ranks) != count or len(models) != (count if self._is_stage_3 else 1):
            raise CheckpointError(
                f"{self.path} was saved by {count} ranks, but has {len(ranks)} optimizer and {len(models)} model "
                "files. Put the files of every node in it, and none from another save."
            )
        for rank, file in (*enumerate(ranks), *enumerate(models)):
            if (found := re.search(r"pp_rank_(\d+)", file.name)) and int(found[1]) != rank:
                raise CheckpointError(
                    f"{self.path} has {file.name} in place of rank {rank}'s file, so its files are from different "
                    "saves. Copy one save into an empty folder, or import another tag."
                )

    def _find_copies(self, models: dict[Path, Any], ranks: list[Path]) -> None:
        """Find the copies of the masters in the model files.

        Stage 3 has a rank's own part of a weight, and only of a network that was frozen for the other's turn.
        """
        table = keys.FROZEN_PARAM_FRAGMENTS if self._is_stage_3 else "module"
        beside = dict(zip(ranks, itertools.cycle(models), strict=False))
        for name, weight in self.weights.items():
            start = 0
            for run in weight.runs:
                copy = (models[beside[run.file]].get(table) or {}).get(name)
                elements = range(start, start + len(run.elements))
                if isinstance(copy, Tensor) and copy.is_floating_point() and copy.numel() >= elements.stop:
                    self.copies[run] = Run(beside[run.file], (table, name), elements)
                start = 0 if self._is_stage_3 else elements.stop

    def _read_optimizer(self, ranks: dict[Path, Any]) -> None:
        masters, base = keys.SINGLE_PARTITION_OF_FP32_GROUPS, keys.BASE_OPTIMIZER_STATE
        if self._is_stage_3:
            masters, base = keys.FP32_FLAT_GROUPS, keys.OPTIMIZER_STATE_DICT
        first = next(iter(ranks.values()))
        if not isinstance(first[base], dict):
            raise self._refusal("`elastic_checkpoint` left out its optimizer's groups")
        for group in first[base]["param_groups"]:
            if group.get("use_muon"):
                raise self._refusal("DeepSpeed's Muon keeps its state in a form of its own")
            self.groups.append(found := ParamGroup(_options(group), []))
            for flat in group["params"]:  # The optimizer saw only flat partitions: one for each group, or sub-group.
                state = first[base]["state"].get(flat, {})
                slots = {slot: value.dtype for slot, value in state.items() if _is_per_element(value)}
                counters = {key: value for key, value in state.items() if key not in slots}
                if slots and "step" in group:  # Some of DeepSpeed's kernels count by group.
                    counters.setdefault("step", group["step"])
                sizes = {file: rank[masters][flat].numel() for file, rank in ranks.items()}
                paddings = first.get(keys.PARAM_ALIGNMENT_PADDINGS)
                for name, shape, parts in self._parts(flat, sizes, paddings and paddings[flat]):
                    key_path = (keys.OPTIMIZER_STATE_DICT, masters, flat)
                    self.weights[name] = _scattered(shape, first[masters][flat].dtype, key_path, parts)
                    self.moments[name] = {
                        slot: _scattered(shape, dtype, (keys.OPTIMIZER_STATE_DICT, base, "state", flat, slot), parts)
                        for slot, dtype in slots.items()
                    }
                    self.counters[name] = counters
                    found.names.append(name)

    def _parts(
        self, flat: int, sizes: dict[Path, int], paddings: Sequence[int] | None
    ) -> Iterator[tuple[str, tuple[int, ...], dict[Path, range]]]:
        """Each parameter of one flat group, with its elements in each rank's partition of that group."""
        shapes, offset = self._model[keys.PARAM_SHAPES][flat], 0
        starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        for (name, shape), padding in zip(shapes.items(), paddings or itertools.repeat(0), strict=False):
            numel = math.prod(shape)
            if self._is_stage_3:  # Every parameter is cut in equal parts.
                parts = _equal_parts(numel, list(sizes), offset)
                offset += zero_to_fp32.zero3_partitioned_param_info(numel, len(sizes))[0]
            else:  # The parameters lie end to end, and that is cut.
                parts = {file: range(max(offset - at, 0), offset + numel - at) for file, at in starts.items()}
                offset += numel + padding
            parts = {file: range(part.start, min(part.stop, sizes[file])) for file, part in parts.items()}
            if sum(map(len, parts.values())) != numel:
                raise self._refusal(f'its partitions lack a part of "{name}", as they do after offload to NVMe')
            yield name, tuple(shape), parts

    def _read_module(self, models: dict[Path, Any]) -> None:
        """What no optimizer holds. A network that was frozen for the other's turn has its masters already."""
        model, file = self._model, next(iter(models))
        self.aliases: dict[str, str] = dict(model.get("shared_params") or {})
        self.metadata: dict[str, Any] = dict(torch_private.metadata_of(model["module"]) or {})
        buffers = set(model[keys.BUFFER_NAMES])
        for name, value in model["module"].items():
            if name in self.weights or name in self.aliases:
                continue
            if not isinstance(value, Tensor):
                self.extra[name] = value
            elif self._is_stage_3 and name in (model.get(keys.FROZEN_PARAM_SHAPES) or ()):
                shape, key_path = model[keys.FROZEN_PARAM_SHAPES][name], (keys.FROZEN_PARAM_FRAGMENTS, name)
                parts = _equal_parts(math.prod(shape), list(models), 0)
                self.weights[name] = _scattered(shape, model[key_path[0]][name].dtype, key_path, parts)
            elif name in buffers or value.numel() or not self._is_stage_3:  # Else it stands for a partitioned weight.
                whole = _scattered(value.shape, value.dtype, ("module", name), {file: range(value.numel())})
                (self.buffers if name in buffers else self.weights)[name] = whole
        known = {*self.weights, *self.buffers, *self.extra}
        self.aliases = {name: first for name, first in self.aliases.items() if first in known}
        names = dict.fromkeys([*model["module"], *self.weights])
        self.names = [name for name in names if name in known or name in self.aliases]
        self.lost = [name for name in names if name not in known and name not in self.aliases]

    def _unwrap(self) -> None:
        """Name everything as the user's module does."""
        for table in ("weights", "buffers", "extra", "moments", "counters", "metadata"):
            setattr(self, table, {_unwrapped(name): value for name, value in getattr(self, table).items()})
        self.aliases = {_unwrapped(name): _unwrapped(first) for name, first in self.aliases.items()}
        for names in (self.names, self.lost, *(group.names for group in self.groups)):
            names[:] = map(_unwrapped, names)

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"Can't import {self.path}: {reason}. For its weights alone, try DeepSpeed's zero_to_fp32.py."
        )


def _unwrapped(name: str) -> str:
    """Return the name without the wrapper that Lightning 1.8 to 2.0 put around the module."""
    return f"{name}.".removeprefix("_forward_module.").removesuffix(".")


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names", "step")}


def _is_per_element(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _equal_parts(numel: int, files: list[Path], offset: int) -> dict[Path, range]:
    """Return each rank's part of a tensor at stage 3, without the padding that makes the parts equal."""
    size = zero_to_fp32.zero3_partitioned_param_info(numel, len(files))[0]
    return {file: range(offset, offset + min(size, numel - rank * size)) for rank, file in enumerate(files)}


def _scattered(
    shape: Sequence[int], dtype: torch.dtype, key_path: tuple[Any, ...], parts: dict[Path, range]
) -> ScatteredTensor:
    return ScatteredTensor(tuple(shape), dtype, [Run(file, key_path, part) for file, part in parts.items() if part])
