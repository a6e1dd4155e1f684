"""The first broadcast: rank 0's weights and buffers, except those that DDP would leave to each rank."""

import itertools
from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.comm.group import Group
from gan_zero.zero.buffers.networks import ignored_by_ddp
from gan_zero.zero.layout import Slot, parameters_of
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3.parameter import shard_of
from gan_zero.zero.stage3.weights import is_shardable
from gan_zero.zero.state_dict.modules import Networks
from gan_zero.zero.weights.drift import differing


def kept_per_rank(model: nn.Module, optimizers: Mapping[str, Optimizer], settings: Settings) -> set[Tensor]:
    """Return the parameters and buffers of which each rank keeps its own values at the start."""
    kept: set[Tensor] = set()
    if isinstance(model, Networks) and None in model.wrappers.values():
        trained = {param for optimizer in optimizers.values() for param in parameters_of(optimizer)}
        unwrapped = (network for network in model.children() if model.wrappers.get(network, network) is None)
        own = {network for network in unwrapped if trained.isdisjoint(network.parameters())}
        kept = _tensors(own) - _tensors(set(model.children()) - own)
    if not settings.broadcast_buffers and settings.forward_sync_buffers is None:
        kept.update(model.buffers())
    return kept | ignored_by_ddp(model, optimizers)


def check_kept_weights(
    model: nn.Module, slots: Iterable[Slot], optimizers: Mapping[str, Optimizer], settings: Settings, group: Group
) -> None:
    """Raise if each rank should keep its own values of a weight, but can't. Collective."""
    kept = kept_per_rank(model, optimizers, settings) if group.size > 1 else set()
    slots = [slot for slot in slots if slot.param in kept]
    if trained := next((slot for slot in slots if slot.player is not None and slot.param.requires_grad), None):
        raise ValueError(
            f"DDP is told to ignore {trained.name}, so that each rank trains its own, but gan_zero trains one version "
            "of each weight. Take it out of `_ddp_params_and_buffers_to_ignore`, or out of its optimizer."
        )
    sharded = [slot for slot in slots if settings.stage == 3 and is_shardable(slot.param) and not shard_of(slot.param)]
    differs = differing(group, [slot.param for slot in sharded], "comparing the weights that DDP would not broadcast")
    if slot := next(itertools.compress(sharded, differs), None):
        raise ValueError(
            f"The ranks have different values of {slot.name}. DDP would leave each rank its own, but stage 3 shards "
            "one version. Load the same weights on every rank; or keep that network away from gan_zero, and move it "
            "to the device yourself; or use stage 2."
        )


def _tensors(modules: Iterable[nn.Module]) -> set[Tensor]:
    return {tensor for module in modules for tensor in itertools.chain(module.parameters(), module.buffers())}
