"""Weights from a checkpoint of this trainer, or from a file of state dicts with the official names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from gan_zero import load_weights

from .architecture import Architecture
from .discriminator import Discriminator
from .errors import InputError, listing
from .generator import Generator, SynthesisBlock
from .runs import find_checkpoint, read_checkpoint

StateDict = Mapping[str, Tensor]


def _is_generator(state: object) -> bool:
    landmarks = "mapping.w_avg", "synthesis.b4.conv1.bias", "synthesis.b4.torgb.bias"
    return isinstance(state, Mapping) and all(name in state for name in landmarks)


def _read_file(path: Path) -> Mapping[str, StateDict]:
    """The file holds a generator's state dict, or several under `G`, `D` and `G_ema`. No code in it is run."""
    content: Any
    try:
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception:  # unpickling other bytes raises nearly every type
        content = None
    if _is_generator(content):
        return {"G_ema": content}
    if isinstance(content, Mapping) and _is_generator(content.get("G_ema", content.get("G"))):
        return content
    raise InputError(
        f"{path} holds no state dict of a StyleGAN2 generator. An official .pkl runs code when it is opened, "
        "so export it where you trust it: "
        'torch.save({name: snapshot[name].state_dict() for name in ("G", "D", "G_ema")}, "weights.pt").'
    )


def _require_fit(network: nn.Module, state: StateDict, origin: Path) -> None:
    wanted = {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
    found = {name: list(tensor.shape) for name, tensor in state.items()}
    if faults := [
        f"{name}: {found.get(name, 'absent')} there, {wanted.get(name, 'absent')} here"
        for name in {**wanted, **found}
        if wanted.get(name) != found.get(name)
    ]:
        raise InputError(
            f"The weights in {origin} don't fit this {type(network).__name__.lower()}:{listing(faults, 5)}"
            "Use the --cfg, --resolution, --channels and --cond that they were trained with."
        )


def _architecture_of(state: StateDict) -> Architecture:
    blocks = {
        int(name.split(".")[1][1:]): len(tensor) for name, tensor in state.items() if name.endswith(".conv1.bias")
    }
    return Architecture(
        resolution=max(blocks),
        image_channels=len(state["synthesis.b4.torgb.bias"]),
        label_dim=state["mapping.embed.weight"].shape[1] if "mapping.embed.weight" in state else 0,
        latent_dim=len(state["mapping.w_avg"]),
        mapping_layers=sum(name.startswith("mapping.fc") and name.endswith(".bias") for name in state),
        channel_base=max(resolution * channels for resolution, channels in blocks.items()),
        channel_max=max(blocks.values()),
        precision="fp16",  # the official default, which brings the clamp
    )


def load_generator(path: Path) -> Generator:
    """The averaged generator, on the CPU. It runs in fp32, with the clamp that it was trained with."""
    if path.is_file():
        states = _read_file(path)
        state = states.get("G_ema") or states["G"]
        architecture = _architecture_of(state)
    else:
        path = find_checkpoint(path)
        architecture, _ = read_checkpoint(path)
        state = load_weights(path, submodule="generator", ema=True)
    generator = Generator(architecture)
    for block in generator.modules():
        if isinstance(block, SynthesisBlock):
            block.dtype = torch.float32
    _require_fit(generator, state, path)
    generator.load_state_dict(state)
    return generator.eval().requires_grad_(False)


def read_initial(path: Path, architecture: Architecture) -> dict[str, StateDict]:
    """`G`, `D` and `G_ema` for transfer learning: the weights alone, with no optimizer state and no count of images."""
    if path.is_file():
        states = _read_file(path)
        if "G" not in states or "D" not in states:
            raise InputError(f'--init needs both networks, and {path} lacks one. Save them as {{"G": ..., "D": ...}}.')
    else:
        path = find_checkpoint(path)
        read_checkpoint(path)  # refuses that of another model
        states = {
            "G": load_weights(path, submodule="generator"),
            "D": load_weights(path, submodule="discriminator"),
            "G_ema": load_weights(path, submodule="generator", ema=True),
        }
    initial = {"G": states["G"], "D": states["D"], "G_ema": states.get("G_ema", states["G"])}
    with torch.device("meta"):
        for name, state in initial.items():
            _require_fit(Discriminator(architecture) if name == "D" else Generator(architecture), state, path)
    return initial
