"""From the command line to the settings and the data of a run, new or resumed."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from .architecture import Architecture
from .config import Config, read_preset, resolve
from .data import ImageDataset, open_dataset
from .errors import InputError
from .hardware import Hardware
from .runs import Progress, read_checkpoint

# A checkpoint's weights, optimizer state and buffers depend on these.
_FIXED = ({field.name for field in fields(Architecture)} - {"precision", "mbstd_group"}) | {"cond", "freezed"}


@dataclass(frozen=True)
class Plan:
    config: Config
    dataset: ImageDataset
    done: Progress

    @property
    def iterations(self) -> int:
        """The iteration at which the run ends."""
        return self.done.iterations - (self.done.images - round(self.config.kimg * 1000)) // self.config.batch


def _open(settings: Mapping[str, Any]) -> tuple[ImageDataset, dict[str, Any]]:
    """The data, and the settings that follow from it."""
    data = settings.get("data")
    if not data:
        raise InputError("There is no data to train on. Add --data with a folder, a zip, IDX files, or `digits`.")
    labels = settings.get("labels", Config.labels) if settings.get("cond") else None
    dataset = open_dataset(str(data), resolution=settings.get("resolution"), labels=labels)
    return dataset, {
        "data": data if data == "digits" else str(Path(data).expanduser().absolute()),
        "resolution": dataset.resolution,
        "image_channels": dataset.channels,
        "label_dim": dataset.label_dim,
    }


def _check_options(config: Config, changes: Mapping[str, Any]) -> None:
    if changes.get("aug") == "fixed" and "p" not in changes:
        raise InputError("--aug fixed needs a probability. Add --p 0.2 or the like.")
    if "p" in changes and config.aug != "fixed":
        raise InputError("--p sets a probability that does not adapt. Add --aug fixed.")
    if "target" in changes and config.aug != "ada":
        raise InputError("--target steers adaptive augmentation, which is off. Add --aug ada.")
    if "labels" in changes and not config.cond:
        raise InputError("--labels does nothing in an unconditional run. Add --cond.")


def plan_new(preset_name: str, changes: Mapping[str, Any], hardware: Hardware, *, transfer: bool = False) -> Plan:
    preset = {"precision": hardware.default_precision, **read_preset(preset_name), "cfg": preset_name}
    if transfer:  # trained networks overfit new data sooner, and their average needs no warm-up
        preset |= {"ada_kimg": 100.0, "ema_ramp_up": None}
    dataset, facts = _open({**preset, **changes})
    config = resolve(preset, ranks=hardware.ranks, **{**changes, **facts})
    _check_options(config, changes)
    if config.kimg < 0.001:
        raise InputError(f"--kimg {config.kimg:g} is less than one image. Raise it.")
    return Plan(config, dataset, Progress(iterations=0, images=0))


def plan_resumed(checkpoint: Path, preset_name: str | None, changes: Mapping[str, Any], hardware: Hardware) -> Plan:
    """The checkpoint's settings with `changes` on top. Naming its preset again, as a repeated command does, is fine."""
    before, done = read_checkpoint(checkpoint)
    dataset, facts = _open({**asdict(before), **changes})
    config = replace(before, **{**changes, **facts}).fitted_to(hardware.ranks)
    _check_options(config, changes)
    faults = [
        f"{name} from {getattr(before, name)} to {getattr(config, name)}"
        for name in sorted(_FIXED)
        if getattr(before, name) != getattr(config, name)
    ]
    if preset_name is not None and preset_name != before.cfg:
        faults.append(f"cfg from {before.cfg} to {preset_name}")
    if (before.aug == "noaug") != (config.aug == "noaug"):
        faults.append(f"aug from {before.aug} to {config.aug}")
    if (before.gamma == 0) != (config.gamma == 0):
        faults.append(f"gamma from {before.gamma} to {config.gamma}")
    if faults:
        raise InputError(
            f"--resume can't change {', '.join(faults)}. To start a new run from these weights, use --init."
        )
    if round(config.kimg * 1000) <= done.images:
        raise InputError(
            f"{checkpoint} has already seen {done.images / 1000:g} kimg. To train on, give a larger --kimg."
        )
    return Plan(config, dataset, done)
