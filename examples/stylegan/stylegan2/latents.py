"""What the commands feed a generator: seeds, labels, walks between styles, and projections saved as `.npz`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .data.labels import VECTOR_RANGE, fits_float32
from .errors import InputError, shown
from .generator import Generator


class Projection(NamedTuple):
    """The styles and the noise that the projector has found for a picture."""

    ws: Tensor  # [N, num_ws, latent_dim]
    noise: dict[str, Tensor]  # for the buffers of these names


def latent_of(seed: int, size: int) -> Tensor:
    """Return a seed's latent [1, size]. It is the official trainer's, so the same weights give the same image."""
    return torch.from_numpy(np.random.RandomState(seed).randn(1, size)).float()


def label_for(size: int, class_index: int | None, vector: list[float] | None) -> Tensor:
    """Return the label [1, size] to generate with."""
    if not size:
        if class_index is not None or vector is not None:
            raise InputError("This network is unconditional. Leave out --class and --label.")
        return torch.zeros(1, 0)
    if vector is not None:
        if len(vector) != size:
            raise InputError(f"This network's labels have {size} numbers, not {len(vector)}. Give --label all of them.")
        if not fits_float32(vector):
            raise InputError(f"--label is {shown(vector)}. {VECTOR_RANGE}")
        return torch.tensor([vector])
    if class_index is None or not 0 <= class_index < size:
        raise InputError(f"This network is conditional. Give --class a number from 0 to {size - 1}.")
    return torch.nn.functional.one_hot(torch.tensor([class_index]), size).float()


def walk(stops: Sequence[Tensor], frames: int) -> Iterator[Tensor]:
    """Interpolate from each stop to the next in `frames` steps, and from the last back to the first."""
    for start, end in zip(stops, [*stops[1:], stops[0]], strict=True):
        for frame in range(frames):
            yield start.lerp(end, frame / frames)


def noise_maps(generator: Generator) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in generator.named_buffers() if name.endswith(".noise_const")}


def save_projection(projection: Projection, path: Path) -> None:
    np.savez(path, **{name: each.cpu().numpy() for name, each in {"w": projection.ws, **projection.noise}.items()})


def load_projection(path: Path, generator: Generator) -> Projection:
    """Read a saved projection, and run no code in it. The official projector's files, with `w` alone, work too."""
    with path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as content:
                noise = {name: torch.tensor(content[name]).float() for name in content if name.endswith("noise_const")}
                ws = torch.tensor(content["w"]).float()
        except Exception:  # other bytes raise nearly every type
            raise InputError(f"{path} is not an .npz file with an array `w`. Give one that project.py wrote.") from None
    shape = generator.architecture.num_ws, generator.architecture.latent_dim
    if ws.shape[-2:] != shape or ws.ndim > 3 or not ws.numel():
        raise InputError(
            f"`w` in {path} has the shape {list(ws.shape)}, and this network takes [N, {shape[0]}, {shape[1]}]. "
            "Give the --network that it was projected with."
        )
    wanted = {name: each.shape for name, each in noise_maps(generator).items()}
    if any(wanted.get(name) != each.shape for name, each in noise.items()):
        raise InputError(
            f"The noise in {path} doesn't fit this network. Give the --network that it was projected with."
        )
    if not all(each.isfinite().all() for each in (ws, *noise.values())):
        raise InputError(f"{path} holds values that are not finite in float32. Project the image again.")
    return Projection(ws.reshape(-1, *shape), noise)
