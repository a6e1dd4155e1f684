"""The trained networks that `--init` starts from, and how much of them fits the new run."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from gan_zero import load_weights

from .architecture import Architecture
from .config import Config
from .discriminator import Discriminator
from .errors import InputError
from .generator import Generator
from .runs import find_checkpoint, read_checkpoint
from .weights import StateDict, architecture_of, read_file, require_fit

# The data decides the rest of the architecture: the resolution, the colours and the labels.
INHERITED = ("latent_dim", "mapping_layers", "channel_base", "channel_max", "residual")


@dataclass(frozen=True)
class Initial:
    """The weights that a run starts from, with no optimizer state and no count of images."""

    path: Path
    architecture: Architecture
    states: Mapping[str, StateDict]  # G, D and G_ema

    def fitting(self, config: Config) -> dict[str, StateDict]:
        """The tensors that the new networks have under the same name and with the same shape."""
        return {name: _fitting(state, _outline(name, config)) for name, state in self.states.items()}

    def describe(self, config: Config) -> Iterator[str]:
        inherited = ", ".join(f"{name} {getattr(config, name)}" for name in INHERITED)
        yield f"Init: {self.path}, with its {inherited}"
        for name in ("G", "D"):
            network = _outline(name, config)
            loaded, wanted = _fitting(self.states[name], network), network.state_dict()
            line = f"  {name}: loaded {len(loaded)} of {len(wanted)} tensors"
            for verb, names in (("left out", self.states[name]), ("starts afresh", wanted)):
                if parts := _parts_outside(names, loaded):
                    line += f"; {verb}: {', '.join(parts)}"
            yield line
            frozen = [key for key, parameter in network.named_parameters() if not parameter.requires_grad]
            if random := _parts_outside(frozen, loaded):
                yield f"Warning: --freezed keeps {', '.join(random)} of D at random weights. Leave it out."


def read_initial(path: Path) -> Initial:
    """Read the networks from a checkpoint or a file of weights."""
    if path.is_file():
        found = read_file(path)
        if "G" not in found or "D" not in found:
            raise InputError(f'--init needs both networks, and {path} lacks one. Save them as {{"G": ..., "D": ...}}.')
        states = {"G": found["G"], "D": found["D"], "G_ema": found.get("G_ema", found["G"])}
        architecture = architecture_of(states["G"], residual="b8.skip.weight" in states["D"])
    else:
        path = find_checkpoint(path)
        architecture, _ = read_checkpoint(path)
        states = {
            "G": load_weights(path, submodule="generator"),
            "D": load_weights(path, submodule="discriminator"),
            "G_ema": load_weights(path, submodule="generator", ema=True),
        }
    with torch.device("meta"):
        for name, state in states.items():
            require_fit(Discriminator(architecture) if name == "D" else Generator(architecture), state, path)
    return Initial(path, architecture, states)


def _outline(name: str, config: Config) -> nn.Module:
    with torch.device("meta"):
        if name != "D":
            return Generator(config)
        discriminator = Discriminator(config)
    discriminator.freeze(config.freezed)
    return discriminator


def _fitting(state: StateDict, network: nn.Module) -> StateDict:
    wanted = network.state_dict()
    return {name: tensor for name, tensor in state.items() if name in wanted and tensor.shape == wanted[name].shape}


def _parts_outside(names: Collection[str], loaded: Collection[str]) -> list[str]:
    """The names that are not loaded. A block or a layer of which nothing is loaded is named once, as a whole."""

    def prefixes(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]

    touched = {prefix for name in loaded for prefix in prefixes(name)}
    outside = ([prefix for prefix in prefixes(name) if prefix not in touched] for name in names)
    return list(dict.fromkeys(each[0] for each in outside if each))
