"""The settings of a run: a preset, filled in for the data and the devices, with the user's changes on top."""

import difflib
import math
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args

import yaml

from .architecture import DTYPES, Architecture, largest_divisor
from .errors import InputError, shortened, shown

PRESETS = Path(__file__).parent / "presets"
AUGMENTATIONS = ("ada", "fixed", "noaug")
# The ADA paper's names for its groups of transforms, and for the first two to six of them together.
_GROUPS = ("blit", "geom", "color", "filter", "noise", "cutout")
AUGPIPES = {group: (group,) for group in _GROUPS} | {"bgcfnc"[:count]: _GROUPS[:count] for count in range(2, 7)}

_CHOICES: dict[str, tuple[Any, ...]] = {
    "image_channels": (1, 3),
    "precision": tuple(DTYPES),
    "aug": AUGMENTATIONS,
    "augpipe": tuple(AUGPIPES),
    "labels": ("file", "folders"),
}
_MAY_BE_ZERO = ("gamma", "path_length_weight", "freezed", "label_dim", "images", "seed", "p", "target", "style_mixing")
# Far above any run. A number beyond these would overflow, or take hours to fail.
_HIGHEST = {
    **dict.fromkeys(("p", "target", "style_mixing"), 1),
    **dict.fromkeys(("batch", "latent_dim", "channel_max"), 2**20),
    "mapping_layers": 1000,
    "seed": 2**32 - 1,
}
_HIGHEST_OF_TYPE = {int: 10**15, float: 1e30}
_AUTOMATIC = ("batch", "channel_base", "lr", "gamma", "ema_kimg")
_MAX_BYTES = 64 * 1024
_FORM = "Write one setting on each line, such as `batch: 32`."
_NESTED = f"not valid YAML for a setting, which can't be a list or a mapping. {_FORM}"
_DECIMAL = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True, kw_only=True)
class Config(Architecture):
    """Every setting of a run. The defaults are those of the StyleGAN2 paper's configuration F."""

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
    augpipe: str = "bgc"
    p: float = 0.0  # fixed, or where ADA starts
    target: float = 0.6
    ada_kimg: float = 500.0  # the time that p takes to go from 0 to 1

    def __post_init__(self) -> None:
        for field in fields(self):
            check_setting(field.name, getattr(self, field.name))
        if self.channel_base < self.resolution:
            raise InputError(
                f"channel_base is {self.channel_base}, which leaves no channel at a resolution of {self.resolution}. "
                f"Use --resolution {2 ** (self.channel_base.bit_length() - 1)} or less, or wider networks."
            )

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


_TYPES = {field.name: get_args(field.type) or (field.type,) for field in fields(Config)}


def check_setting(name: str, value: Any, where: str = "") -> None:
    """Raise an `InputError` that says what to use, unless the value suits the setting."""
    if wanted := _wanted(name, value):
        raise InputError(f"{where}{name} is {shown(value)}. Use {wanted}.")


def _wanted(name: str, value: Any) -> str | None:
    """What the value should be, if it isn't that."""
    types = _TYPES[name]
    if not (type(value) in types or (type(value) is int and float in types)):
        return {int: "a whole number", float: "a number, such as 0.5", bool: "true or false", str: "text"}[types[0]]
    if name in _CHOICES:
        return None if value in _CHOICES[name] else f"one of {', '.join(map(str, _CHOICES[name]))}"
    if name == "resolution":
        return None if value in (2**level for level in range(3, 17)) else "a power of two from 8 to 65536, such as 256"
    if type(value) not in (int, float):
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    highest = _HIGHEST.get(name, _HIGHEST_OF_TYPE[types[0]])
    if name in _MAY_BE_ZERO:
        return None if 0 <= value <= highest else f"a value from 0 to {highest}"
    return None if 0 < value <= highest else f"more than 0, and at most {highest}"


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_preset(name: str) -> dict[str, Any]:
    """The settings in a bundled preset, or in the YAML file of that path."""
    path = PRESETS / f"{name}.yaml" if name in preset_names() else Path(name)
    if not os.path.isfile(path):
        raise InputError(f'--cfg "{name}" is neither a preset nor a file. Use one of {", ".join(preset_names())}.')
    settings: dict[str, Any] = {}
    repeated = {}
    for key, node in _entries(_parse(path), set()):
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or not isinstance(node, yaml.ScalarNode):
            raise InputError(f"{where}: {_NESTED}")
        if key.value in settings:
            repeated[key.value] = where
        settings[key.value] = _setting(key.value, node, where)
    for setting, where in repeated.items():
        print(f"Warning: {where}: {setting} is set again, and this value counts.", file=sys.stderr)
    return settings


def _parse(path: Path) -> yaml.MappingNode:
    """Return the file as YAML's nodes, which have the line and the text of each value, and build no object."""
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is larger than {_MAX_BYTES // 1024} KiB, the limit for settings. Check the path.")
    try:
        root = yaml.compose(content := path.read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        problem = shortened(", ".join(filter(None, (error.context, error.problem))), 160)
        fix = "Replace the file's no-break spaces with plain ones." if "\xa0".encode() in content else _FORM
        raise InputError(f"{path}, line {error.problem_mark.line + 1}: not valid YAML: {problem}. {fix}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise InputError(f"{path} is not valid YAML: a character can't be read. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path}: {_NESTED}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no settings. {_FORM}")
    return root


def _entries(mapping: yaml.MappingNode, seen: set[yaml.Node]) -> list[tuple[yaml.Node, yaml.Node]]:
    """Return the keys and values of a mapping, with those that `<<` merges into it. No mapping is merged twice."""
    seen.add(mapping)
    entries, sources = [], []
    for key, value in mapping.value:
        listed = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if key.value == "<<" and all(isinstance(each, yaml.MappingNode) for each in listed):
            sources += listed
        else:
            entries.append((key, value))
    for source in sources:
        if source not in seen:
            names = [key.value for key, _ in entries]
            entries += [entry for entry in _entries(source, seen) if entry[0].value not in names]
    return entries


def _setting(name: str, node: yaml.ScalarNode, where: str) -> Any:
    """Return the checked value of one setting."""
    text = node.value
    try:
        value = yaml.constructor.SafeConstructor().construct_object(node, deep=True)
    except Exception:  # a tag, a date or a number that can't be built raises nearly every type
        raise InputError(f"{where}: the value {shown(text)} can't be read. {_FORM}") from None
    if name not in _TYPES:
        close = difflib.get_close_matches(name.lower(), _TYPES, n=1)
        fix = f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(_TYPES)}."
        raise InputError(f"{where}: {shown(name)} is not a setting. {fix}")
    if (value == "auto" and name in _AUTOMATIC) or (value is None and name in ("data", "resolution", "image_channels")):
        return value
    if name in _CHOICES and isinstance(value, str):
        value = value.lower()
    elif _TYPES[name][0] in (int, float):
        # To YAML, 2e-3 is text, 032 is 26, and 1:30 is 90.
        if _DECIMAL.fullmatch(text.strip()):
            value = float(text)
            if _TYPES[name][0] is int and value.is_integer() and not re.fullmatch(r"\d+\.\d{3}", text):
                value = int(value)  # but not 1.000, which may mean a thousand
            elif _TYPES[name][0] is int:
                value = text
        elif ":" in text:
            value = text
    check_setting(name, value, f"{where}: ")
    return value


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
