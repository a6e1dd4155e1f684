"""From the command line to the settings and the data of a run, new or resumed."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from .architecture import Architecture
from .config import Config, preset_names, read_preset, resolve
from .data import ImageDataset, open_dataset
from .errors import InputError, listing, shown
from .hardware import Hardware
from .initial import INHERITED
from .runs import Progress, read_checkpoint

# A checkpoint's weights, optimizer state and buffers depend on these.
_FIXED = ({field.name for field in fields(Architecture)} - {"precision", "mbstd_group"}) | {"cond", "freezed"}
# Trained networks overfit new data sooner, and their average needs no warm-up.
_TRANSFER: dict[str, Any] = {"ada_kimg": 100.0, "ema_ramp_up": None}


@dataclass(frozen=True)
class Plan:
    """The settings and the data of a run, and how far it has come."""

    config: Config
    dataset: ImageDataset
    done: Progress
    before: Config | None = None  # of the run that is resumed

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
    resolution, channels = settings.get("resolution"), settings.get("image_channels")
    dataset = open_dataset(str(data), resolution=resolution, labels=labels, channels=channels)
    return dataset, {
        "data": data if data == "digits" else str(Path(os.path.expanduser(data)).absolute()),
        "images": len(dataset),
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
    if "augpipe" in changes and config.aug == "noaug":
        raise InputError("--augpipe chooses the augmentations, which are off. Add --aug ada.")
    if "labels" in changes and not config.cond:
        raise InputError("--labels does nothing in an unconditional run. Add --cond.")


def plan_new(
    preset_name: str, changes: Mapping[str, Any], hardware: Hardware, *, trained: Architecture | None = None
) -> Plan:
    """Return the plan of a new run. `trained` is the architecture of the networks that it starts from."""
    preset = {"precision": hardware.default_precision, **read_preset(preset_name), "cfg": preset_name}
    if trained is not None:
        # A file of the user's own has the last word on training, and the weights have it on the networks.
        preset = preset | _TRANSFER if preset_name in preset_names() else _TRANSFER | preset
        preset |= {name: getattr(trained, name) for name in INHERITED}
        if trained.image_channels == 3:  # grey data suits colour networks too
            preset["image_channels"] = preset.get("image_channels") or 3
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
    config = replace(before, **{**changes, **facts})
    config.micro_batches(hardware.ranks)  # refuses a batch that the ranks can't share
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
    if preset_name is not None and preset_name not in preset_names():
        _require_unedited(preset_name, config, overridden={"cfg", *changes, *facts})
    if round(config.kimg * 1000) <= done.images:
        raise InputError(
            f"{checkpoint} has already seen {done.images / 1000:g} kimg. To train on, give a larger --kimg."
        )
    return Plan(config, dataset, done, before)


def _require_unedited(path: str, config: Config, overridden: set[str]) -> None:
    if "batch" in overridden:
        overridden = overridden | {"micro_batch"}
    if edits := [
        f"{name} is {shown(value)} there and {shown(getattr(config, name))} in the checkpoint"
        for name, value in read_preset(path).items()
        if name not in overridden and value not in ("auto", getattr(config, name))
    ]:
        raise InputError(
            f"--resume takes its settings from the checkpoint, and {path} has others:{listing(edits)}"
            "Leave out --cfg and give changes as options, such as --kimg; or start a new run with --init."
        )
