"""The settings of a run: a preset, filled in for the data and the devices, with the user's changes on top."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args

import yaml

from .architecture import DTYPES, Architecture, largest_divisor
from .errors import InputError

PRESETS = Path(__file__).parent / "presets"
AUGMENTATIONS = ("ada", "fixed", "noaug")


@dataclass(frozen=True, kw_only=True)
class Config(Architecture):
    """The defaults are those of the StyleGAN2 paper's configuration F."""

    cfg: str = ""  # the preset that these came from
    data: str = ""
    images: int = 0  # in the data
    cond: bool = False
    labels: str = "file"  # or "folders"
    mirror: bool = False
    seed: int = 0

    kimg: float = 25000.0
    snap: float = 50.0  # ticks of 4 kimg between snapshots
    batch: int = 32  # over all ranks
    micro_batch: int | None = None  # the most images that a rank runs at once
    lr: float = 0.002
    gamma: float = 10.0
    path_length_weight: float = 2.0
    style_mixing: float = 0.9
    ema_kimg: float = 10.0
    ema_ramp_up: float | None = None
    freezed: int = 0

    aug: str = "ada"
    p: float = 0.0  # fixed, or where ADA starts
    target: float = 0.6
    ada_kimg: float = 500.0  # the time that p takes to go from 0 to 1

    def __post_init__(self) -> None:
        for field in fields(self):
            _check_type(field.name, getattr(self, field.name), field.type)
        positive = ("kimg", "snap", "batch", "micro_batch", "lr", "ema_kimg", "ema_ramp_up", "ada_kimg")
        for name in (*positive, "latent_dim", "mapping_layers", "channel_max", "mbstd_group"):
            self._require(name, getattr(self, name) is None or getattr(self, name) > 0, "more than 0")
        for name in ("gamma", "path_length_weight", "freezed", "label_dim"):
            self._require(name, getattr(self, name) >= 0, "0 or more")
        for name in ("p", "target", "style_mixing"):
            self._require(name, 0 <= getattr(self, name) <= 1, "a value from 0 to 1")
        check_resolution(self.resolution)
        self._require("seed", 0 <= self.seed < 2**32, "a value from 0 to 4294967295")
        self._require(
            "channel_base", self.channel_base >= self.resolution, f"at least the resolution, {self.resolution}"
        )
        self._require("image_channels", self.image_channels in (1, 3), "1 or 3")
        self._require("precision", self.precision in DTYPES, f"one of {', '.join(DTYPES)}")
        self._require("aug", self.aug in AUGMENTATIONS, f"one of {', '.join(AUGMENTATIONS)}")
        self._require("labels", self.labels in ("file", "folders"), "file or folders")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InputError(f"{name} is {getattr(self, name)!r}. Use {wanted}.")

    def micro_batches(self, ranks: int) -> int:
        """The fewest equal parts of a rank's batch that fit in `micro_batch`."""
        if self.batch % ranks:
            raise InputError(
                f"A batch of {self.batch} can't be split evenly over {ranks} ranks. "
                f"Use --batch {math.ceil(self.batch / ranks) * ranks}."
            )
        share = self.batch // ranks
        return share // largest_divisor(share, self.micro_batch or share)

    def images_at_once(self, ranks: int) -> int:
        return self.batch // ranks // self.micro_batches(ranks)

    def stddev_group(self, ranks: int) -> int:
        """`mbstd_group`, shrunk until it divides the micro-batch."""
        return largest_divisor(self.images_at_once(ranks), self.mbstd_group)


def check_resolution(resolution: object) -> None:
    if not isinstance(resolution, int) or resolution < 8 or resolution & (resolution - 1):
        raise InputError(f"resolution is {resolution!r}. Use a power of two from 8 up, such as 32 or 256.")


def _check_type(name: str, value: object, annotation: Any) -> None:
    allowed = get_args(annotation) or (annotation,)
    if not (type(value) in allowed or (type(value) is int and float in allowed)) or (
        isinstance(value, float) and not math.isfinite(value)
    ):
        words = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}
        raise InputError(f"{name} is {value!r}. Use {words[allowed[0]]}.")


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_preset(name: str) -> dict[str, Any]:
    """The settings in a bundled preset, or in the YAML file of that path."""
    path = PRESETS / f"{name}.yaml" if name in preset_names() else Path(name)
    if not path.is_file():
        raise InputError(f'--cfg "{name}" is neither a preset nor a file. Use one of {", ".join(preset_names())}.')
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML. Correct it: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings. Write one on each line, such as `batch: 32`.")
    types = {field.name: field.type for field in fields(Config)}
    for key, value in settings.items():
        if key not in types:
            close = difflib.get_close_matches(str(key), types, n=1)
            fix = f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(types)}."
            raise InputError(f'{path}: "{key}" is not a setting. {fix}')
        # YAML reads 2e-3 as text.
        if isinstance(value, str) and types[key] in (float, float | None) and value != "auto":
            try:
                settings[key] = float(value)
            except ValueError:
                raise InputError(f'{path}: {key} is "{value}". Use a number, such as 0.5.') from None
    return settings


def resolve(preset: Mapping[str, Any], *, resolution: int, ranks: int = 1, **changes: Any) -> Config:
    """Fills in the preset's `auto` values, then applies `changes`. A new batch is not split unless asked to be."""
    share = max(min(4096 // resolution, 32, 64 // ranks), 1)
    batch = ranks * (share // 4 * 4 or share)  # in whole minibatch-stddev groups, on any number of ranks
    automatic = {
        "batch": batch,
        "channel_base": 32768 if resolution >= 512 else 16384,
        "lr": 0.002 if resolution >= 1024 else 0.0025,
        "gamma": 0.0002 * resolution**2 / batch,
        "ema_kimg": batch * 10 / 32,
    }
    settings = {key: automatic.get(key, value) if value == "auto" else value for key, value in preset.items()}
    if "batch" in changes:
        settings["micro_batch"] = None
    config = Config(**{**settings, **changes, "resolution": resolution})
    config.micro_batches(ranks)  # refuses a batch that the ranks can't share
    return config
