"""Weights from a checkpoint of this trainer, or from a file of state dicts with the official names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from gan_zero import load_weights

from .architecture import Architecture
from .errors import InputError, listing
from .generator import Generator, SynthesisBlock
from .runs import find_checkpoint, read_checkpoint

StateDict = Mapping[str, Tensor]


def _is_state_dict(state: Any) -> bool:
    return isinstance(state, Mapping) and all(isinstance(value, Tensor) for value in state.values())


def _is_generator(state: Any) -> bool:
    landmarks = "mapping.w_avg", "synthesis.b4.conv1.bias", "synthesis.b4.torgb.bias"
    return _is_state_dict(state) and all(name in state for name in landmarks)


def read_file(path: Path) -> Mapping[str, StateDict]:
    """Read a generator's state dict, or several under `G`, `D` and `G_ema`. No code in the file is run."""
    content: Any
    try:
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception:  # unpickling other bytes raises nearly every type
        content = None
    if _is_generator(content):
        return {"G_ema": content}
    if isinstance(content, Mapping):
        states = {name: content[name] for name in ("G", "D", "G_ema") if name in content}
        generators = [state for name, state in states.items() if name != "D"]
        if generators and all(map(_is_generator, generators)) and _is_state_dict(states.get("D", {})):
            return states
    raise InputError(
        f"{path} holds no state dict of a StyleGAN2 generator. An official .pkl runs code when it is opened, "
        "so export it where you trust it: "
        'torch.save({name: snapshot[name].state_dict() for name in ("G", "D", "G_ema")}, "weights.pt").'
    )


def require_fit(network: nn.Module, state: StateDict, origin: Path) -> None:
    """Raise an error that lists the tensors whose names or shapes differ from the network's."""
    wanted = {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
    found = {name: list(tensor.shape) for name, tensor in state.items()}
    if faults := [
        f"{name}: {found.get(name, 'absent')} there, {wanted.get(name, 'absent')} here"
        for name in {**wanted, **found}
        if wanted.get(name) != found.get(name)
    ]:
        raise InputError(
            f"The weights in {origin} don't fit this {type(network).__name__.lower()}:{listing(faults, 5)}"
            "Export them again, whole, from a StyleGAN2 with a skip generator."
        )


def architecture_of(state: StateDict, *, residual: bool = True) -> Architecture:
    """Infer the architecture from a generator's weights, which don't tell whether its discriminator is `residual`."""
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
        residual=residual,
        precision="fp16",  # the official default, which brings the clamp
    )


def load_generator(path: Path) -> Generator:
    """The averaged generator, on the CPU. It runs in fp32, with the clamp that it was trained with."""
    if path.is_file():
        states = read_file(path)
        state = states.get("G_ema") or states["G"]
        architecture = architecture_of(state)
    else:
        path = find_checkpoint(path)
        architecture, _ = read_checkpoint(path)
        state = load_weights(path, submodule="generator", ema=True)
    generator = Generator(architecture)
    for block in generator.modules():
        if isinstance(block, SynthesisBlock):
            block.dtype = torch.float32
    require_fit(generator, state, path)
    generator.load_state_dict(state)
    return generator.eval().requires_grad_(False)
