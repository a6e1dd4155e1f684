"""The networks that quality is measured with. Each takes uint8 [N, 3, H, W] and gives [N, features]."""

import hashlib
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import InputError

INCEPTION = "inception"
STANDARD_SAMPLES = 50_000
_INSTALL = 'Run `pip install ".[examples,fid]"` in the repository.'


def create_timm(name: str, **options: Any) -> tuple[nn.Module, dict[str, Any]]:
    """A trained model and what it expects of its input, by its name in timm, on Hugging Face, or as a folder."""
    import timm

    source = f"local-dir:{name}" if os.path.isdir(name) else f"hf_hub:{name}" if "/" in name else name
    network = timm.create_model(source, pretrained=True, **options)
    return network.eval(), network.pretrained_cfg


@contextmanager
def loading(option: str, name: str, fix: str = "Check its name and the connection to Hugging Face.") -> Iterator[None]:
    """Report an error in loading a network as an `InputError` that names the option."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{option} {name} needs a package that is missing ({error.msg}). {_INSTALL}") from None
    except Exception as error:  # each library on the way to the hub has types of its own
        raise InputError(f"{option} {name} can't be loaded: {error}\n{fix}") from None


class TimmFeatures(nn.Module):
    """The pooled features of a timm model, at its own input size unless another is given."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size: int | None) -> None:
        super().__init__()
        self.network, settings = create_timm(name, num_classes=0)
        self.size = (size, size) if size else tuple(settings["input_size"][1:])
        self.register_buffer("mean", torch.tensor(settings["mean"])[:, None, None])
        self.register_buffer("std", torch.tensor(settings["std"])[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        x = F.interpolate(images / 255, self.size, mode="bilinear", antialias=True)
        return self.network(((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last))


def features_name(name: str | None, size: int | None) -> str:
    return f"{name} at {size} px" if size else name or INCEPTION


def fingerprint(network: nn.Module) -> str:
    """Return a hash of a network's layers and weights."""
    digest = hashlib.sha256(repr(network).encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def load_features(name: str | None, size: int | None = None) -> nn.Module:
    """Return the feature network.

    `name` is `inception`, a timm model on Hugging Face (`timm/...`), or `module:function` that builds a network.
    """
    name = name or INCEPTION
    if size is not None and (name == INCEPTION or ":" in name):
        raise InputError(f'--fid-size applies to timm models, and "{name}" is not one. Leave it out.')
    if ":" in name:
        module, _, function = name.partition(":")
        try:
            return getattr(importlib.import_module(module), function)().eval()
        except Exception as error:  # the user's code raises any type
            raise InputError(
                f'--fid-network "{name}" can\'t be loaded: {error}. '
                "Put its module on PYTHONPATH, and name a function that takes no arguments and returns a network."
            ) from None
    if name != INCEPTION and "/" not in name:
        raise InputError(
            f'--fid-network "{name}" is unknown. Use inception, timm/resnet18.a1_in1k or the like, or module:function.'
        )
    if name != INCEPTION:
        with loading("--fid-network", name):
            network = TimmFeatures(name, size).eval()
        if size:  # or training would stop at its first snapshot
            with loading("--fid-network", name, f"It doesn't take --fid-size {size}. Leave that out."), torch.no_grad():
                network(torch.zeros(1, 3, size, size))
        return network
    fix = (
        f"Without access to GitHub, copy torch-fidelity's weights into {Path(torch.hub.get_dir(), 'checkpoints')}, "
        "or add --fid-network timm/resnet18.a1_in1k."
    )
    with loading("--fid-network", name, fix):
        return _inception().eval()


def _inception() -> nn.Module:
    from torchmetrics.image.fid import NoTrainInceptionV3

    # Published scores resize as TensorFlow did, without antialiasing.
    return NoTrainInceptionV3("inception-v3-compat", ["2048"], antialias=False)
