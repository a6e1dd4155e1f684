"""Turns a checkpoint into the dicts of plain PyTorch and Lightning, in one process with no GPU."""

import collections
import dataclasses
import importlib.metadata
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from tqdm import tqdm

from gan_zero import torch_private
from gan_zero.checkpoint.errors import CheckpointError
from gan_zero.checkpoint.keys import buffer_key, ema_callback_key, group_keys, weight_key
from gan_zero.checkpoint.paths import PathLike
from gan_zero.checkpoint.reader import Reader, again_if_replaced
from gan_zero.checkpoint.sums import LIGHTNING_SUMS, whole_sums
from gan_zero.text import listed

# The section for the `optimizer_states` of a Lightning checkpoint, if a hook has changed them.
HOOKED_OPTIMIZERS = "optimizer_states"


@again_if_replaced
def load_weights(
    path: PathLike, *, submodule: str | None = None, ema: bool | str = False, weights_only: bool = True
) -> dict[str, Any]:
    """A state dict on the CPU, with rank 0's buffers, ready for `load_state_dict`.

    With `submodule="generator"`, that part alone, with keys relative to it. With `ema=True`, averaged tensors take the
    place of live ones wherever there is an average. Where two averages overlap, name one by the path of the submodule
    that it follows: `ema="generator"`, or `ema=""` for the root.

    If frozen weights were left out of the checkpoint, the dict lacks them, and a warning says so.
    """
    reader = Reader(path, weights_only=weights_only)
    selection = Selection.of(reader, submodule, ema)
    return selection.state_dict(read_tensors(reader, selection.sources.values()))


@again_if_replaced
def load_metadata(path: PathLike, *, weights_only: bool = True) -> dict[str, Any]:
    """What a checkpoint says of its run, without reading a weight.

    From Lightning, its checkpoint dict less `state_dict` and `optimizer_states`: `global_step`, `hyper_parameters`,
    what `on_save_checkpoint` added, and so on. From `GANZero.save`, `{"extra": extra}`.
    """
    reader = Reader(path, weights_only=weights_only)
    if "trainer" in reader.sections:
        return lightning_state(reader)
    return {"extra": reader.state("extra") if "extra" in reader.sections else None}


def to_lightning(
    reader: Reader, *, ema: bool | str = False, optimizers: bool = True, progress: bool = False
) -> dict[str, Any]:
    """An ordinary Lightning checkpoint, for `torch.save`. It has optimizer states if asked and if any were saved."""
    checkpoint: dict[str, Any] = {"lr_schedulers": []} | lightning_state(reader)
    selection = Selection.of(reader, None, ema)
    entries = group_keys(reader.tensors, "optimizer") if optimizers else {}
    entry_keys = [key for keys in entries.values() for key in keys.values()]
    averages = group_keys(reader.tensors, "ema") if optimizers else {}
    ema_keys = [key for keys in averages.values() for key in keys.values()]
    tensors = read_tensors(reader, [*selection.sources.values(), *entry_keys, *ema_keys], progress)
    if has_state_dict(reader):
        checkpoint["state_dict"] = selection.state_dict(tensors)
    for label, keys in averages.items():  # Where the `EMA` callback keeps them under Lightning's own strategies.
        state = checkpoint.setdefault("callbacks", {}).setdefault(ema_callback_key(label), {})
        state["weights"] = {name: tensors[key] for name, key in keys.items()}
    if optimizers and {"players", HOOKED_OPTIMIZERS} & set(reader.sections):
        if sums := whole_sums(reader):
            checkpoint[LIGHTNING_SUMS] = sums
        return checkpoint | optimizer_states(reader, tensors.__getitem__)
    del checkpoint["lr_schedulers"]
    return checkpoint


def has_state_dict(reader: Reader) -> bool:
    """Return whether the checkpoint has a state dict, which `on_save_checkpoint` may have deleted."""
    return not reader.state("model").get("deleted")


def optimizer_states(reader: Reader, tensor: Callable[[str], Tensor]) -> dict[str, Any]:
    """Return `{"optimizer_states": [...]}` as Lightning has it, or `{}`. `tensor` gives the tensor under a key."""
    players = reader.state("players") if "players" in reader.sections else {}
    entries = group_keys(reader.tensors, "optimizer")
    states = {name: _optimizer_state(player, entries, tensor) for name, player in players.items()}
    if HOOKED_OPTIMIZERS not in reader.sections:
        resumes = players or "lr_schedulers" in lightning_state(reader, hyper_parameters=False)
        return {"optimizer_states": list(states.values())} if resumes else {}
    hooked = reader.state(HOOKED_OPTIMIZERS)
    for position, name in hooked.pop("sharded").items():
        hooked["optimizer_states"][position] = states[name]
    return hooked


def lightning_state(reader: Reader, *, hyper_parameters: bool = True) -> dict[str, Any]:
    """A Lightning checkpoint, less its weights and optimizers."""
    checkpoint: dict[str, Any] = {"epoch": 0, "global_step": 0}
    for section in ("trainer", "hyper_parameters") if hyper_parameters else ("trainer",):
        if section in reader.sections:
            checkpoint |= reader.state(section)
    if "pytorch-lightning_version" not in checkpoint:  # Saved without Lightning, which can't load it without this.
        checkpoint["pytorch-lightning_version"] = importlib.metadata.version("pytorch-lightning")
    return checkpoint


@dataclasses.dataclass(frozen=True)
class Selection:
    """The entries of a state dict, and where in the checkpoint each comes from."""

    names: list[str]
    sources: dict[str, str]  # The checkpoint's key for each tensor.
    extra: dict[str, Any]  # The values that are not tensors.
    metadata: dict[str, Any]

    @classmethod
    def of(cls, reader: Reader, submodule: str | None, ema: bool | str) -> "Selection":
        """Select the whole model or a submodule, with averages in place of live tensors as `ema` asks."""
        model = reader.state("model")
        prefix = f"{submodule}." if submodule else ""
        names = [name for name in model["keys"] if name.startswith(prefix)]
        if frozen := [name for name in model.get("frozen", ()) if name.startswith(prefix)]:
            lacks = f"{reader.path} was saved with `exclude_frozen_parameters=True`, and lacks"
            if not names:
                raise CheckpointError(f'{lacks} all of "{submodule or ""}". Take it from where the run took it.')
            warnings.warn(
                f"{lacks} {listed(frozen, 3)}. Load the rest with `strict=False`, into a model that has those weights.",
                stacklevel=4,
            )
        if submodule and not names and submodule not in (model.get("metadata") or {}):
            raise _no_such_submodule(reader, submodule, [*model["keys"], *model.get("frozen", ())])
        return cls.of_names(reader, names, ema, submodule, prefix)

    @classmethod
    def of_names(
        cls, reader: Reader, names: list[str], ema: bool | str, submodule: str | None, prefix: str = ""
    ) -> "Selection":
        """Select the entries of these names, and take `prefix` off them."""
        model = reader.state("model")
        aliases, extra, metadata = (model.get(entry) or {} for entry in ("aliases", "extra", "metadata"))
        first_names = {name: aliases.get(name, name) for name in names if name not in extra}
        averages = {}
        if isinstance(ema, str) or ema:
            # An average is kept under the model's own name for a tensor, whatever a hook calls it.
            renamed = {name: key for key, name in model.get("renamed", {}).items()}
            averages = _averages(reader, ema, set(first_names.values()), aliases | renamed, submodule)
        sources = {name: averages.get(first) or _live_key(reader, first) for name, first in first_names.items()}
        return cls(
            [name.removeprefix(prefix) for name in names],
            {name.removeprefix(prefix): key for name, key in sources.items()},
            {name.removeprefix(prefix): extra[name] for name in names if name in extra},
            {path[len(prefix) :]: entry for path, entry in metadata.items() if f"{path}.".startswith(prefix)},
        )

    def state_dict(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Build the state dict from tensors by key. Tied parameters share one, as in `Module.state_dict`."""
        state: Any = collections.OrderedDict(
            (name, tensors[self.sources[name]] if name in self.sources else self.extra[name]) for name in self.names
        )
        torch_private.set_metadata(state, collections.OrderedDict(self.metadata))
        return state


def read_tensors(reader: Reader, keys: Iterable[str], progress: bool = False) -> dict[str, Tensor]:
    """Read whole tensors onto the CPU, each key once."""
    keys = dict.fromkeys(keys)
    tensors = {}
    with byte_bar("Reading", sum(reader.tensors[key].nbytes for key in keys), progress) as bar:
        for key in keys:
            tensors[key] = reader.read(key)
            bar.update(tensors[key].nbytes)
    return tensors


def byte_bar(label: str, total: int | None, shown: bool) -> tqdm:
    """Return a progress bar that counts bytes."""
    return tqdm(desc=label, total=total, unit="B", unit_scale=True, disable=not shown)


def _live_key(reader: Reader, name: str) -> str:
    for key in (weight_key(name), buffer_key(0, name)):
        if key in reader.tensors:
            return key
    raise CheckpointError(
        f'{reader.path} lists "{name}" in its model but has no tensor for it. Use another checkpoint.'
    )


def _averages(
    reader: Reader, ema: bool | str, wanted: set[str], aliases: dict[str, str], submodule: str | None
) -> dict[str, str]:
    """The key of the average of each wanted tensor that has one."""
    saved = group_keys(reader.tensors, "ema")
    if not saved:
        raise CheckpointError(f"{reader.path} has no EMA. Ask for the live weights, or train with the `EMA` callback.")
    labels = ", ".join(f'"{label}"' for label in saved)
    if isinstance(ema, str) and ema not in saved:
        raise CheckpointError(f'{reader.path} has no EMA of "{ema}". Name one that it has: {labels}.')

    averages: dict[str, str] = {}
    owners: dict[str, str] = {}
    for label in [ema] if isinstance(ema, str) else saved:
        for name, key in saved[label].items():
            first = aliases.get(name, name)
            if first not in wanted:
                continue
            if owners.setdefault(first, label) != label:
                raise CheckpointError(
                    f'In {reader.path}, the EMAs of "{owners[first]}" and "{label}" both average "{first}". '
                    f'Choose one, as in `ema="{label}"` (`--ema-of` on the command line).'
                )
            averages[first] = key
    if not averages:
        raise CheckpointError(
            f'No EMA that was asked for covers "{submodule or ""}"; {reader.path} has EMAs of {labels}. '
            "Ask for one of those submodules, or for the live weights."
        )
    return averages


def _no_such_submodule(reader: Reader, submodule: str, names: list[str]) -> CheckpointError:
    parent = submodule.split(".")[:-1]
    paths = [name.split(".")[:-1] for name in names]
    while not (near := {".".join(p[: len(parent) + 1]) for p in paths if p[: len(parent)] == parent != p}) and parent:
        parent.pop()
    fix = f"Choose from {', '.join(sorted(near))}." if near else "Its model has none: ask for the whole."
    return CheckpointError(f'{reader.path} has no submodule "{submodule}". {fix}')


def _optimizer_state(
    player: dict[str, Any], entries: dict[str, dict[str, str]], tensor: Callable[[str], Tensor]
) -> Any:
    """Return a player's state as `Optimizer.state_dict` has it: by number, with no entry for one never stepped."""
    if "state_dict" in player:  # The optimizer's own code made it.
        keys = set(player["keys"])
        return torch_private.tree_map_only(
            str, lambda text: tensor(text) if text in keys else text, player["state_dict"]
        )
    names = [name for group in player["param_groups"] for name in group["params"]]
    numbers = {name: number for number, name in enumerate(names)}
    state = {}
    for name, number in numbers.items():
        elementwise = {key: tensor(each[name]) for key, each in entries.items() if name in each}
        if entry := player["state"].get(name, {}) | elementwise:
            state[number] = entry
    groups = [group | {"params": [numbers[name] for name in group["params"]]} for group in player["param_groups"]]
    return {"state": state | player.get("loose", {}), "param_groups": groups}
