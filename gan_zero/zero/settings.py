"""The user's options and DeepSpeed config, merged and checked before anything is sharded."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Literal

import torch

from gan_zero.text import printable
from gan_zero.zero.loss_scale import LossScale

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true", "64-true")
DeepSpeedConfig = Mapping[str, Any] | str | os.PathLike[str]

_HOST_ONLY = "True offloads to host memory; NVMe is not offered."
# DeepSpeed passes over an offload at a stage that has nothing to offload.
_OFFLOAD_STAGES = {"offload_optimizer": ("offload_optimizer", 1), "offload_parameters": ("offload_param", 3)}
_MOST_NAMED = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of one run. Sizes count elements, and `None` means that a size follows the model's."""

    stage: int = 2
    offload_optimizer: bool = False
    offload_parameters: bool | tuple[str, ...] = False  # All, or the submodules of these names.
    keep_whole: tuple[str, ...] = ()
    shard_size: int | Literal["node"] | None = None
    broadcast_buffers: bool = True
    forward_sync_buffers: bool | None = None
    pin_memory: bool = True
    precision: str = "32-true"
    communication_dtype: torch.dtype | None = None  # Of gradients between ranks. By default, at least fp32.
    loss_scale: LossScale | None = None  # What a config starts from, in place of torch's rule. It is only copied.
    gradient_clipping: float | None = None  # The most that each player's gradients may have as their norm.
    ignored: tuple[str, ...] = ()  # Keys of the config that the user should know to have no effect.
    batch_sizes: tuple[int, int] | None = None  # Of a step and of a rank, if DeepSpeed would infer accumulation.
    async_save: bool = False
    collective_timeout: float | None = None
    # Whether a step returns before its gather ends; by default, for large weights. `False` also stops early reductions.
    overlap_comm: bool | None = None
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
        for name in ("broadcast_buffers", "forward_sync_buffers"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise ValueError(f"`{name}` must be True or False, not {value!r}.")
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
        for key in ("stage", "precision", "broadcast_buffers", *_OFFLOAD_STAGES):
            if arguments.get(key) is None:
                arguments.pop(key, None)
        if hasattr(timeout := arguments.get("collective_timeout"), "total_seconds"):
            arguments["collective_timeout"] = timeout.total_seconds()  # type: ignore[union-attr]
        if "precision" in arguments:
            precision = str(arguments["precision"])
            arguments["precision"] = {"32": "32-true", "64": "64-true"}.get(precision, precision)
        return cls(**(arguments if deepspeed_config is None else _merged(arguments, deepspeed_config)))

    def master_device(self, device: torch.device) -> torch.device:
        """Return where the masters and the optimizer's state are, for a model on this device."""
        return torch.device("cpu") if self.offload_optimizer else device

    def notice(self, ranks: int) -> str | None:
        """Return a warning that lists what the config asks for and this run will not do, if there is any."""
        notes = []
        if replaced := [f"`{key}`" for key in ("optimizer", "scheduler") if key in self.ignored]:
            notes.append(f"The players' own optimizers and schedulers are used in place of {' and '.join(replaced)}.")
        if others := [f"`{key}`" for key in self.ignored if f"`{key}`" not in replaced]:
            listed = ", ".join(others[:_MOST_NAMED]) + ", ..." * (len(others) > _MOST_NAMED)
            notes.append(f"These keys have no effect, here or in DeepSpeed: {listed}.")
        if self.batch_sizes and (steps := self.batch_sizes[0] // (self.batch_sizes[1] * ranks)) > 1:
            notes.append(
                f"From `train_batch_size`, DeepSpeed would accumulate {steps} backwards for each update, but here each "
                "`step()` makes one. Use the schedule's `micro_batches`, or call backward several times per step."
            )
        return f"deepspeed_config: {' '.join(notes)}" if notes else None

    def new_loss_scale(self) -> LossScale | None:
        """Return the loss scale to start from, or `None` if the precision needs none."""
        return dataclasses.replace(self.loss_scale or LossScale()) if self.scales_loss else None

    @property
    def broadcasts_before_forwards(self) -> bool:
        return self.broadcast_buffers if self.forward_sync_buffers is None else self.forward_sync_buffers

    @property
    def scales_loss(self) -> bool:
        return self.precision in ("16-mixed", "16-true")

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(self.precision)

    @property
    def weight_dtype(self) -> torch.dtype | None:
        return {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}.get(self.precision)


def _merged(arguments: dict[str, Any], source: DeepSpeedConfig) -> dict[str, Any]:
    """Return the arguments together with what the config states.

    If the two ask for different stages or precisions, it raises. In what to offload, the arguments win.
    """
    from gan_zero.zero.deepspeed.config import read_config  # Importing DeepSpeed takes seconds.

    name = printable(os.fsdecode(source), 200) if isinstance(source, str | os.PathLike) else "deepspeed_config"
    try:
        stated = read_config(source)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    for key in ("stage", "precision"):
        if key in stated and key in arguments and stated[key] != arguments[key]:
            raise ValueError(
                f"{name} asks for {key} {stated[key]!r}, but `{key}` is {arguments[key]!r}. Pass "
                f"`{key}={stated[key]!r}`, or leave it out, or change the config."
            )
    stage = (arguments | stated).get("stage", Settings.stage)
    for field, (key, least) in _OFFLOAD_STAGES.items():
        if stage in range(least) and stated.pop(field, False):
            stated["ignored"] += (f"zero_optimization.{key}",)
    return stated | arguments
