"""The tensors of a moving average, of which each rank holds the elements that it owns."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from gan_zero import torch_private
from gan_zero.checkpoint import CheckpointError, Piece, Reader, ema_key
from gan_zero.checkpoint.keys import group_keys
from gan_zero.comm import collectives
from gan_zero.comm.group import Group
from gan_zero.zero.full_weights import whole_weights
from gan_zero.zero.layout import HALF, Slot
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict.model_entries import pieces_of
from gan_zero.zero.weights.on_use import raw_data, set_data


@dataclasses.dataclass(eq=False)
class _Shadow:
    """This rank's averaged elements of one parameter."""

    slot: Slot
    values: Tensor


class Average:
    """The averaged tensors of one submodule. They start as a copy of its weights.

    With no `state`, as under Lightning's own strategies, every rank holds them whole.
    """

    def __init__(self, model: nn.Module, label: str, state: ShardedState | None) -> None:
        self.model, self.label, self.state = model, label, state
        self.is_applied = False
        if state is not None:
            state.shard_changes()
        self._shadows: dict[str, _Shadow] = {}
        self._buffers: dict[str, Tensor] = {}
        self.add_new_weights({})
        if state is not None:
            state.averages[label] = self

    def add_new_weights(self, moved: Mapping[Slot, int]) -> None:
        """Add any new weights, and reshard those in `moved`, which gives each slot's former start. Collective."""
        model, state, network = self.model, self.state, self.model.get_submodule(self.label)
        inside, known = set(network.parameters()), {shadow.slot.param: shadow for shadow in self._shadows.values()}
        self._shadows = {}
        for name, param in model.named_parameters():
            if (shadow := known.get(param)) is None and param in inside and param.is_floating_point():
                slot = state.slots[param] if state else Slot(name, param, 0, param.shape, param, size=param.numel())
                live = self._live(slot)
                shadow = _Shadow(slot, live.to(torch.float32 if live.dtype in HALF else None, copy=True))
            elif shadow is not None and state is not None and (slot := shadow.slot) in moved:
                shards = self.group.shards
                whole = collectives.gather_uneven(shards, shadow.values, moved[slot], slot.shape, state.device)
                shadow.values = slot.own(whole).to(shadow.values, copy=True)
            if shadow is not None:
                self._shadows[name] = shadow
        prefix = f"{self.label}." if self.label else ""
        self._buffers = {
            prefix + name: self._buffers.get(prefix + name, buffer.detach().clone())
            for name, buffer in torch_private.persistent_buffers(network).items()
        }
        self._buffer_places = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in self._buffers
        }

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """Move the average towards the live weights by `1 - decay`, and copy the buffers."""
        if self.is_applied:
            raise RuntimeError("The average would be updated with itself. Leave `ema.applied()` before training on.")
        shadows = [shadow for shadow in self._shadows.values() if shadow.slot.size]
        if shadows:
            slots = [shadow.slot for shadow in shadows]
            found = self.state.weights.read_many(slots) if self.state else map(self._live, slots)
            lives = [live.to(shadow.values) for live, shadow in zip(found, shadows, strict=True)]
            if decay:
                torch_private.foreach_lerp_([shadow.values for shadow in shadows], lives, 1 - decay)
            else:
                torch_private.foreach_copy_([shadow.values for shadow in shadows], lives)
        if self._buffers:
            torch_private.foreach_copy_(
                list(self._buffers.values()), [getattr(*place) for place in self._buffer_places.values()]
            )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Point the parameters at the whole averages for a block, without writing the live values. Collective."""
        if self.is_applied:
            yield
            return
        with contextlib.ExitStack() as stack:
            stack.enter_context(whole_weights(self.model.get_submodule(self.label), self.group, "ema.applied()"))
            with torch.inference_mode(False), torch.no_grad():
                for name, shadow in self._shadows.items():
                    param = shadow.slot.param
                    stack.callback(set_data, param, live := raw_data(param))
                    set_data(param, torch.empty_like(live).copy_(self.whole(name)))
                for name, values in self._buffers.items():
                    buffer = self.model.get_buffer(name)
                    stack.callback(set_data, buffer, raw_data(buffer))
                    set_data(buffer, values.to(buffer, copy=True))
            if self.state is not None:
                for player in self.state.all_players:
                    stack.callback(setattr, player, "blocked", player.blocked)
                    player.blocked = "inside `ema.applied()`. Leave it first."
            stack.callback(setattr, self, "is_applied", False)
            self.is_applied = True
            yield

    @property
    def group(self) -> Group:
        return self.state.group if self.state else Group()

    @property
    def names(self) -> list[str]:
        return [*self._shadows, *self._buffers]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """What this rank holds, by name."""
        return {name: shadow.values for name, shadow in self._shadows.items()} | self._buffers

    def whole(self, name: str) -> Tensor:
        """Gather one tensor of the average. Collective."""
        if name in self._buffers:
            return self._buffers[name]
        shadow = self._shadows[name]
        if self.state is None:
            return shadow.values.view(shadow.slot.shape)
        return collectives.gather_uneven(
            self.group.shards, shadow.values, shadow.slot.start, shadow.slot.shape, self.state.device
        )

    @torch.no_grad()
    def write(self, name: str, whole: Tensor) -> None:
        """Set one tensor of the average. This rank keeps only its own elements of it."""
        shape = self._buffers[name].shape if name in self._buffers else self._shadows[name].slot.shape
        if whole.shape != shape:
            raise CheckpointError(
                f"The saved average of {name} has the shape {tuple(whole.shape)}, not {tuple(shape)}. Build the "
                "networks as they were saved, and in the same order."
            )
        if name in self._buffers:
            self._buffers[name].copy_(whole)
        else:
            shadow = self._shadows[name]
            shadow.values.copy_(whole.reshape(-1)[shadow.slot.start : shadow.slot.start + len(shadow.values)])

    def pieces(self) -> list[Piece]:
        """Return what this rank writes of the average into a checkpoint."""
        found = [
            piece
            for name, shadow in self._shadows.items()
            for piece in pieces_of(ema_key(self.label, name), shadow.slot, shadow.values, self.group)
        ]
        if self.group.rank == 0:
            found += [Piece(ema_key(self.label, n), tuple(b.shape), 0, b.reshape(-1)) for n, b in self._buffers.items()]
        return found

    def _live(self, slot: Slot) -> Tensor:
        return self.state.weights.read(slot, copy_freely=True) if self.state else slot.param.detach().reshape(-1)


class SavedAverage(Mapping[str, Tensor]):
    """A checkpoint's average in host memory, where each rank holds an equal part of each tensor.

    It needs neither the checkpoint nor the model's layout afterwards. Looking a tensor up gathers it. Collective.
    """

    def __init__(self, reader: Reader, keys: Mapping[str, str], group: Group, device: torch.device) -> None:
        """Read this rank's parts. `keys` gives each tensor's key in the checkpoint, and `device` is where to gather."""
        self._group, self._device = group, device
        self._parts: dict[str, tuple[Tensor, int, torch.Size]] = {}
        for name, key in keys.items():
            info = reader.tensors[key]
            start, stop = (info.numel * rank // group.size for rank in (group.rank, group.rank + 1))
            reader.read_into(key, start, part := torch.empty(stop - start, dtype=info.dtype, device="cpu"))
            self._parts[name] = part, start, torch.Size(info.shape)

    def __getitem__(self, name: str) -> Tensor:
        return collectives.gather_uneven(self._group, *self._parts[name], self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def find_submodule(model: nn.Module, path: str, asker: str) -> nn.Module:
    """Return the submodule to average. `asker` begins the error for a wrong path."""
    try:
        return model.get_submodule(path)
    except AttributeError:
        children = ", ".join(name for name, _ in model.named_children())
        raise ValueError(f'{asker}: the module has no submodule "{path}". Name one of: {children}.') from None


def read_averages(reader: Reader, group: Group, device: torch.device) -> dict[str, Mapping[str, Tensor]]:
    """Read all of a checkpoint's averages, and return them by label."""
    saved = group_keys(reader.tensors, "ema")
    return {label: SavedAverage(reader, keys, group, device) for label, keys in saved.items()}
