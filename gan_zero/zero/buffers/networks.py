"""Which modules DDP would wrap, and what it would remember of each."""

import dataclasses
import weakref
from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.zero.layout import parameters_of
from gan_zero.zero.state_dict.modules import Networks


@dataclasses.dataclass(eq=False)
class Network:
    """A module whose buffers are broadcast. It holds no module, as its module's call holds it."""

    path: str
    module: weakref.ref[nn.Module]
    called: weakref.ref[nn.Module]  # The module itself, or a framework's wrapper around it.
    ignored: frozenset[str] = frozenset()
    outer: frozenset["Network"] = frozenset()  # The networks that it is a part of.
    inner: frozenset["Network"] = frozenset()
    # Whether the next forward begins with a broadcast. Only all ranks together clear it, but one may set it alone.
    is_due: bool = True
    is_running: bool = False
    # Whether it may be trained through calls that can't be seen, such as `vae.encode(x)`.
    is_unseen: bool = True
    # For each optimizer of its parameters, by name: whether a forward has been seen since its last step.
    seen_by: dict[str, bool] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path or "the model"

    def is_training(self) -> bool:
        return (module := self.module()) is not None and module.training

    def buffers(self, *, with_statistics: bool = True) -> dict[str, Tensor]:
        """Return the buffers to broadcast. They are looked up each time, since a forward may have replaced some.

        The statistics are those of batch norm, which writes them only in the mode in which it does not read them.
        """
        if (module := self.module()) is None:
            return {}
        parts = () if with_statistics else module.modules()
        norms = (part for part in parts if getattr(part, "track_running_stats", False))
        left_out = {buffer for norm in norms for buffer in norm.buffers(recurse=False)}
        return {
            f"{self.path}.{name}".lstrip("."): buffer
            for name, buffer in module.named_buffers()
            if name not in self.ignored and buffer not in left_out
            if torch_private.has_storage(buffer) and not buffer.is_meta
        }

    def note_forward(self) -> None:
        """Note that all ranks have called it."""
        for network in (self, *self.outer, *self.inner):
            network.is_unseen, network.seen_by = False, dict.fromkeys(network.seen_by, True)


def find_networks(
    model: nn.Module, optimizers: Mapping[str, Optimizer], known: Mapping[str, Network], *, as_one: bool = False
) -> dict[str, Network]:
    """Return the networks that train and have buffers, by path. Those that are `known` keep their records."""
    owners: dict[Tensor, str] = {param: name for name, each in optimizers.items() for param in parameters_of(each)}
    wrappers = model.wrappers if isinstance(model, Networks) else {}
    found: dict[nn.Module, Network] = {}
    for path, module in [("", model)] if as_one else _candidates(model, len(optimizers)):
        players = {owners[param]: False for param in module.parameters() if param in owners}
        called = wrappers.get(module, module)
        trains = players or (called is not None and any(param.requires_grad for param in module.parameters()))
        if module in found or not trains:
            continue
        network = known.get(path)
        if network is None or network.module() is not module:
            network = Network(path, weakref.ref(module), weakref.ref(module if called is None else called))
        network.ignored, network.seen_by = _ignored(model, path), players
        if network.buffers():
            found[module] = network
    for module, network in found.items():
        network.inner = frozenset(found[part] for part in module.modules() if part in found) - {network}
    for network in found.values():
        network.outer = frozenset(other for other in found.values() if network in other.inner)
    return {network.path: network for network in found.values()}


def ignored_by_ddp(model: nn.Module, optimizers: Mapping[str, Optimizer]) -> set[Tensor]:
    """Return the parameters and buffers that the user has told DDP to leave alone."""
    found: set[Tensor] = set()
    for _, module in (("", model), *_candidates(model, len(optimizers))):
        if names := torch_private.names_ignored_by_ddp(module):
            found.update(each for name, each in (*module.named_parameters(), *module.named_buffers()) if name in names)
    return found


def _candidates(model: nn.Module, optimizers: int) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that the user of DDP may have wrapped, with their paths."""
    is_whole = _has_forward(model)
    if is_whole:
        yield "", model
    if not is_whole or optimizers > 1:
        yield from _children(model, "")


def _children(holder: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the children, and those of any child that can't be called, such as a list of discriminators."""
    for name, child in holder.named_children():
        yield prefix + name, child
        if not _has_forward(child):
            yield from _children(child, f"{prefix}{name}.")


def _has_forward(module: nn.Module) -> bool:
    return torch_private.is_scripted(module) or "forward" in vars(module) or type(module).forward != nn.Module.forward


def _ignored(model: nn.Module, path: str) -> frozenset[str]:
    """Return the names within a network that it, or the model around it, has told DDP to leave alone."""
    outer = (name for name in torch_private.names_ignored_by_ddp(model) if name.startswith(f"{path}."))
    own = torch_private.names_ignored_by_ddp(model.get_submodule(path))
    return frozenset(name.removeprefix(f"{path}.") for name in outer) | own
