"""`torch.save` and `torch.load` for the objects in a checkpoint, which must outlive the layout of this package.

A pickle names each class and function by its import path. What is saved now names only public paths of ours: a public
class has that path as its `__module__`, and plain data as its state. Releases up to 0.1.0 stored the paths of their own
files, and `MOVED` says what each of those is now.
"""

import collections
import inspect
import pickle
import types
from typing import Any

import torch
from torch import Tensor, nn

_HERE, _RECORD = __name__, "types.SimpleNamespace"  # A record stands for an object that only has to hold its values.
_LIGHTNING = "gan_zero.frameworks.lightning"
_ON_LIGHTNING = ("EMA", "FabricStrategy", "GANZeroModule", "GANZeroStrategy")


def _moved_to(package: str, old_modules: list[str], *names: str) -> dict[str, str]:
    return {f"gan_zero.{module}.{name}": f"{package}.{name}" for module in old_modules for name in names}


def _replaced_by(path: str, old_modules: list[str], *names: str) -> dict[str, str]:
    return dict.fromkeys(_moved_to("", old_modules, *names), path)


MOVED = {
    # The public names.
    **_moved_to("gan_zero", ["checkpoint.errors"], "CheckpointError"),
    **_moved_to("gan_zero", ["checkpoint.plain"], "load_metadata", "load_weights"),
    **_moved_to("gan_zero", ["devices", "comm.free_devices"], "free_devices"),
    **_moved_to("gan_zero", ["ranks", "comm.errors"], "CollectiveError"),
    **_moved_to("gan_zero", ["zero.core", "core"], "GANZero"),
    **_moved_to("gan_zero", ["zero.access", "zero.full_weights"], "full_state_dict", "gathered"),
    **_moved_to("gan_zero", ["zero.saving.adapters"], "export_adapter"),
    **_moved_to("gan_zero", ["frameworks.accelerate.accelerator"], "Accelerator"),
    **_moved_to("gan_zero", ["trainer.standalone", "frameworks.lightning.pytorch_lightning"], *_ON_LIGHTNING),
    **_moved_to("gan_zero.lightning", ["trainer.unified", "frameworks.lightning.lightning_pytorch"], *_ON_LIGHTNING),
    **_moved_to("gan_zero", ["schedule.errors"], "ScheduleError"),
    **_moved_to("gan_zero", ["schedule.schedule"], "Schedule"),
    **_moved_to("gan_zero.schedule", ["schedule.phase"], "Phase", "PlayerRules"),
    **_moved_to("gan_zero", ["memory.report"], "memory_report"),
    **_moved_to("gan_zero.memory", ["memory.report"], "MemoryReport"),
    # In a memory report.
    **_moved_to("gan_zero.memory.accounting", ["zero.usage.census", "memory.census"], "Account"),
    **_replaced_by(_RECORD, ["memory.report"], "_Rank"),
    **_replaced_by(_RECORD, ["memory.measurements"], "RankMeasurements"),
    # In an `EMA` that has trained under one of Lightning's own strategies.
    **_replaced_by(f"{_HERE}._StoredAverage", ["zero.averaging", "training.average"], "Average"),
    **_replaced_by(_RECORD, ["zero.averaging", "training.average"], "_Shadow"),
    **_replaced_by(_RECORD, ["zero.layout"], "Slot"),
    # In a `ModelCheckpoint` or an `EarlyStopping` that was pickled during `fit`.
    **_replaced_by(f"{_HERE}._new_instance", ["trainer.extending", "frameworks.lightning.extending"], "_blank"),
    **_replaced_by(_RECORD, ["trainer.resuming.monitors", "frameworks.lightning.resume.monitors"], "Saver", "Stopper"),
    **_replaced_by(_RECORD, ["frameworks.lightning.resume.top_k"], "Found", "Run", "RunNote", "TopK"),
    # On a loader.
    **_moved_to(f"{_LIGHTNING}.resume.signals", ["trainer.resuming.signals"], "_start_worker"),
    **_moved_to(f"{_LIGHTNING}.resume.signals", ["frameworks.lightning.resume.signals"], "_ShieldedStart"),
    # On a module that was sharded at stage 3, or a copy of one.
    **_replaced_by(f"{_HERE}._do_nothing", ["zero.weights.hooks", "zero.stage3.hooks"], "_enter", "_leave"),
    **_moved_to("gan_zero.zero.stage3.exporting", ["zero.stage3.exporting"], "refuse_export"),
}


def save(value: Any, file: Any) -> None:
    """Do as `torch.save`, but leave our hooks off any module in `value`."""
    torch.save(value, file, pickle_module=_PICKLE)


def load(file: Any, *, weights_only: bool, mmap: bool = False) -> Any:
    """Do as `torch.load`, onto the CPU, and follow `MOVED`."""
    if not weights_only:
        return torch.load(file, "cpu", _PICKLE, weights_only=False, mmap=mmap)
    # A class that the user has allowed is allowed under its old paths too.
    allowed = {f"{each.__module__}.{each.__qualname__}": each for each in _allowed_classes()}
    with torch.serialization.safe_globals([(allowed[new], old) for old, new in MOVED.items() if new in allowed]):
        return torch.load(file, "cpu", weights_only=True, mmap=mmap)


def _allowed_classes() -> list[type]:
    return [each for each in torch.serialization.get_safe_globals() if isinstance(each, type)]


class _Unpickler(pickle.Unpickler):
    """Looks up the paths of earlier releases in `MOVED`."""

    def find_class(self, module: str, name: str) -> Any:
        if new := MOVED.get(f"{module}.{name}"):
            module, _, name = new.rpartition(".")
        return super().find_class(module, name)


class _Pickler(pickle.Pickler):
    """Leaves out the functions that we have put on a module. A module that is loaded is not sharded, and needs none."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, nn.Module) or not _has_our_hooks(vars(value)):
            return NotImplemented
        reduced = value.__reduce_ex__(torch.serialization.DEFAULT_PROTOCOL)
        if len(reduced) > 2 and isinstance(reduced[2], dict):
            return *reduced[:2], _without_our_hooks(reduced[2]), *reduced[3:]
        return reduced


_PICKLE = types.ModuleType("pickle")  # torch takes a whole module in place of the two classes.
vars(_PICKLE).update(vars(pickle), Pickler=_Pickler, Unpickler=_Unpickler)


def _is_our_hook(value: Any) -> bool:
    return inspect.isfunction(value) and (value.__module__ or "").startswith("gan_zero.")


def _has_our_hooks(attributes: dict[str, Any]) -> bool:
    tables = [each.values() for each in attributes.values() if type(each) is collections.OrderedDict]
    return any(_is_our_hook(each) for values in (attributes.values(), *tables) for each in values)


def _without_our_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in attributes.items() if not _is_our_hook(value)}
    for name, table in kept.items():
        if type(table) is collections.OrderedDict and any(map(_is_our_hook, table.values())):
            kept[name] = collections.OrderedDict((key, hook) for key, hook in table.items() if not _is_our_hook(hook))
    return kept


class _StoredAverage:
    """The whole tensors of a pickled `EMA`, which goes on from them when it next trains."""

    state = None
    _shadows: dict[str, Any]
    _buffers: dict[str, Tensor]

    @property
    def names(self) -> list[str]:
        return [*self._shadows, *self._buffers]

    def whole(self, name: str) -> Tensor:
        if name in self._buffers:
            return self._buffers[name]
        return self._shadows[name].values.view(self._shadows[name].slot.shape)


def _new_instance(cls: type, mixin: type) -> Any:
    """Return an empty instance of the class that a callback had before `fit` gave it the mixin."""
    return object.__new__(cls)


def _do_nothing(*args: Any) -> None:
    pass
