"""Stage 3: each rank holds and updates a partition of every weight."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from gan_zero import torch_private
from gan_zero.comm.group import Group
from gan_zero.zero.layout import Bucket, Slot
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3 import compiled, hooks, placement
from gan_zero.zero.stage3.coordinator import Coordinator, holder_of
from gan_zero.zero.stage3.parameter import name_stub, shard_of
from gan_zero.zero.stage3.shard import Shard, State
from gan_zero.zero.storage import aliased
from gan_zero.zero.weights.drift import drifted
from gan_zero.zero.weights.on_use import raw_data
from gan_zero.zero.weights.replicated import Source, Weights

_SHARDED_AT_ONCE = 2**22  # Elements.


def is_shardable(param: nn.Parameter) -> bool:
    """Whether a parameter has floating-point values that stage 3 can partition now."""
    return placement.is_shardable(param) and not param.is_meta


def shards_of(params: Iterable[Tensor]) -> list[Shard]:
    """Return the shards of those parameters that have one."""
    return [shard for param in params if (shard := shard_of(param)) is not None]


def coordinator_of(model: nn.Module) -> Coordinator | None:
    """Return the coordinator that `_unite` will give all the weights to. Each `init_sharded` block has its own."""
    shards = shards_of(model.parameters())
    return next((holder_of(shard) for shard in [each for each in shards if each.is_laid_out] or shards), None)


def _unite(model: nn.Module, coordinator: Coordinator | None = None) -> Coordinator | None:
    """Give all the model's shards to one coordinator, a tensor at a time, and return it. Collective."""
    if (coordinator := coordinator or coordinator_of(model)) is None:
        return None
    others = [shard for shard in shards_of(model.parameters()) if shard.owner is not coordinator]
    if any(shard.is_laid_out for shard in others):
        raise ValueError(
            "Parts of this model were sharded separately, each by another `GANZero`. Pass them all to the first one, "
            "or load `gan_zero.full_state_dict(module)` into a new network."
        )
    for holder in dict.fromkeys(map(holder_of, others)):
        holder.configure(holder.settings, holder.device, shards := [each for each in others if each.owner is holder])
        coordinator.names_to_keep_whole += holder.names_to_keep_whole
        for shard in shards:
            is_held, values = shard.state is State.REFERENCED, holder.fetch(shard)
            coordinator.take_over(shard, values)
            coordinator.keep_updated({coordinator.shards[-1]: values} if is_held else {})
        holder.reset_prefetcher()
    return coordinator


@contextlib.contextmanager
def converting(model: nn.Module) -> Iterator[None]:
    """A context in which sharded parameters may change their dtype. No engine may hold them. Collective."""
    if (coordinator := _unite(model)) is None:
        yield
        return
    coordinator.configure(coordinator.settings, coordinator.device, shards_of(model.parameters()))
    with coordinator.building():
        yield


def unshard_model(model: nn.Module) -> None:
    """Make a sharded model plain again, as a lower stage needs it. Collective."""
    if (coordinator := _unite(model)) is not None:
        coordinator.configure(coordinator.settings, coordinator.device, shards := shards_of(model.parameters()))
        for shard in shards:
            coordinator.remove(shard, coordinator.fetch(shard))
        for module in model.modules():
            hooks.remove(module)
            compiled.unwrap(module)


def _batches(slots: Iterable[Slot]) -> Iterator[list[Slot]]:
    """Cut the slots into runs that are sharded together. A run is whole on the device meanwhile."""
    slots = list(slots)
    ends = itertools.accumulate(slot.shape.numel() for slot in slots)
    for _, batch in itertools.groupby(zip(ends, slots, strict=True), lambda pair: pair[0] // _SHARDED_AT_ONCE):
        yield [slot for _, slot in batch]


def _is_expanded(tensor: Tensor) -> bool:
    """Whether a tensor repeats its elements. Torch can't update such a parameter either."""
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _is_swapped(shard: Shard) -> bool:
    """Whether `torch.utils.swap_tensors` has cut a parameter off from its shard.

    A `load_state_dict` that swaps tensors has not: it leaves a view of the whole values, which follows the updates.
    """
    return shard_of(shard.param) is not shard and (shard.whole is None or not shard.param.is_set_to(shard.whole))


class PartitionedWeights(Weights):
    """All weights of a model at stage 3: the players', and also the frozen ones and those in no optimizer."""

    def __init__(self, model: nn.Module, settings: Settings, group: Group, device: torch.device) -> None:
        self._coordinator = coordinator = _unite(model) or Coordinator(settings, group, device)
        settings = dataclasses.replace(settings, keep_whole=settings.keep_whole or coordinator.names_to_keep_whole)
        placement.check_names(model, settings)
        built = {name: shard for name, param in model.named_parameters() if (shard := shard_of(param))}
        group.require_same("order of building", [f"{name} as number {shard.index}" for name, shard in built.items()])
        coordinator.names_to_keep_whole = ()
        coordinator.configure(settings, device, shards_of(model.parameters()))
        self._model, self._settings = model, settings
        self._shards: dict[Slot, Shard] = {}
        self._whole: set[Tensor] = set()
        self._whole_until_updated: set[Slot] = set()
        self._is_starting = True

    def add(self, slots: Sequence[Slot]) -> None:
        _unite(self._model, self._coordinator)
        coordinator, is_training = self._coordinator, bool(self._shards)
        coordinator.release_unused()  # The partitions may move.
        places = placement.place(self._model, self._settings, coordinator.group.shards.size)
        slots = [slot for slot in slots if is_shardable(slot.param)]
        gradients = [slot.param.grad if is_training else None for slot in slots]
        plain = [slot for slot in slots if shard_of(slot.param) is None]
        held = aliased(slot.param for slot in plain if slot.param.device == coordinator.device)
        for batch in _batches(plain):
            self._shard_batch(batch, places.offloaded, held)
        for slot, shard, gradient in zip(slots, shards_of(slot.param for slot in slots), gradients, strict=True):
            self._shards[slot], shard.name, slot.param.grad = shard, slot.name, gradient
            slot.deepspeed_param, slot.start, slot.size = shard.partition.twin, shard.start, shard.size
            slot.offloaded, shard.is_laid_out = slot.param in places.offloaded, True
            coordinator.place(shard, offloaded=slot.offloaded)
            name_stub(shard.stub, slot.name)
        self._whole.update(slot.param for slot in slots if slot.param in places.whole)

    def _shard_batch(self, slots: list[Slot], offloaded: set[Tensor], held: set[Tensor]) -> None:
        """Shard plain parameters. The user holds the memory of those in `held`, which must not go stale. Collective."""
        old = [raw_data(slot.param) for slot in slots]
        kept = self._coordinator.group.select(
            "sharding parameters",
            range(len(slots)),
            lambda i: slots[i].param in held and not _is_expanded(old[i]),
            on="any",
        )
        shards = self._coordinator.add_many({slot.param: slot.name for slot in slots}, offloaded)
        self._coordinator.keep_updated({shards[i]: old[i] for i in kept})

    def keep_whole_until_updated(self, slots: Sequence[Slot]) -> None:
        added = [slot for slot in slots if slot in self._shards and not self._shards[slot].is_pinned]
        self._coordinator.make_persistent([self._shards[slot] for slot in added])
        self._whole_until_updated.update(added)

    def adopt(self, buckets: Sequence[Bucket]) -> None:
        for slot in (slot for bucket in buckets for slot in bucket.slots):
            self._shards[slot].updated_view = slot.weight
        whole = self._whole | self._scripted()
        self._coordinator.make_persistent(shards_of(slot.param for slot in self._shards if slot.param in whole))
        self._coordinator.reset_prefetcher()
        for module in self._model.modules():
            params = module.parameters(recurse=hooks.reads_weights(module))
            if any(param not in whole and shard_of(param) for param in params):
                hooks.install(module)
            elif not torch_private.is_scripted(module):
                hooks.remove(module)
        self._is_starting = True
        self._wrap_compiled()

    def _wrap_compiled(self) -> None:
        """Wrap compiled modules. Until the first update, as a network may be compiled after the start."""
        for module in filter(torch_private.is_compiled, self._model.modules() if self._is_starting else ()):
            if not self._whole.issuperset(module.parameters()):
                compiled.wrap(module)

    def _scripted(self) -> set[Tensor]:
        """Return the weights of TorchScript modules, which stay whole, since it reads them without Python."""
        scripted = {name: module for name, module in self._model.named_modules() if torch_private.is_scripted(module)}
        params: set[Tensor] = {param for module in scripted.values() for param in module.parameters()}
        if shards_of(params - self._whole):
            warnings.warn(
                f"Stage 3 keeps the weights of {next(iter(scripted)) or 'the model'} whole, because it is scripted. "
                "Leave it eager or use `torch.compile` to shard them, or name it in `keep_whole`.",
                stacklevel=2,
            )
        return params

    def announce(self, label: str) -> None:
        self._wrap_compiled()

    def end_pass(self) -> None:
        self._coordinator.end_pass()
        self._coordinator.unsaved.compare()
        self._wrap_compiled()

    def before_update(self, slots: Sequence[Slot]) -> None:
        self._prepare_to_write(slots)
        if different := self._coordinator.end_per_rank([self._shards[slot] for slot in slots]):
            raise drifted(different[0].name)
        if swapped := next((slot for slot in slots if _is_swapped(self._shards[slot])), None):
            raise RuntimeError(
                f"Parameter {swapped.name} has lost its shard, as happens in `torch.utils.swap_tensors`. Assign "
                "`p.data = new` instead."
            )
        self._coordinator.gathered.write_back(self._shards[slot] for slot in slots)
        super().before_update(slots)

    def after_update(self, slots: Sequence[Slot]) -> None:
        super().after_update(slots)
        self._is_starting = False
        for slot in slots:
            self._shards[slot].refuse_stale_views()
        self._coordinator.after_update([self._shards[slot] for slot in slots])
        if self._whole_until_updated:
            self._coordinator.end_persistence(
                [self._shards[slot] for slot in slots if slot in self._whole_until_updated]
            )
            self._whole_until_updated.difference_update(slots)

    def finish_gathers(self) -> None:
        self._coordinator.gathered.finish()

    def copy_on_rank(self, slot: Slot) -> Tensor | None:
        shard = shard_of(slot.param)
        return super().copy_on_rank(slot) if shard is None else shard.whole if shard.is_pinned else None

    def keep_on_rank(self, slot: Slot) -> None:
        if (shard := shard_of(slot.param)) is not None:
            self._coordinator.keep_per_rank([shard])

    def before_writes(self) -> None:
        self._prepare_to_write(self._shards)
        self._coordinator.gathered.write_back(self._shards.values())

    def _prepare_to_write(self, slots: Collection[Slot]) -> None:
        """End the pass, drop the copies that would go stale, and finish those from offloaded partitions. Collective."""
        self._coordinator.end_pass()
        self._coordinator.release_unused(self._shards[slot] for slot in slots)
        if any(slot.offloaded for slot in slots):
            self._coordinator.gathered.finish_copies()

    def after_writes(self) -> None:
        self._coordinator.release_unused()
        self._coordinator.gathered.refresh(self._shards.values())

    def release(self) -> None:
        """Drop what was prefetched. One rank has nothing to gain from a sharded model, and gets a plain one again."""
        if self._coordinator.gathered.can_finish:  # After an error, the other ranks may never join a gather.
            self._coordinator.reset_prefetcher()
        if self._coordinator.group.size == 1 and not any(slot.offloaded for slot in self._shards):
            unshard_model(self._model)
            for slot in self._shards:
                slot.master = None if slot.master is slot.weight else slot.master
                slot.weight = None

    def _owned(self, slot: Slot) -> Tensor:
        if (shard := shard_of(slot.param)) is None:
            return super()._owned(slot)
        self._coordinator.gathered.write_back([shard])
        return shard.owned

    def _write_weight(self, slot: Slot, source: Source) -> None:
        if (shard := shard_of(slot.param)) is None or shard.state is State.PER_RANK:
            super()._write_weight(slot, source)
        else:
            source(shard.start, shard.owned)
