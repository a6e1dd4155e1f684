"""The networks that FID can be measured with. Each takes uint8 [N, 3, H, W] and gives [N, features]."""

import importlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import InputError

INCEPTION = "inception"
_INSTALL = 'Run `pip install ".[examples,fid]"` in the repository.'


class TimmFeatures(nn.Module):
    """The pooled features of a timm model, at its own input size unless another is given."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size: int | None) -> None:
        import timm

        super().__init__()
        self.network = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0)
        settings = timm.data.resolve_model_data_config(self.network)
        self.size = (size, size) if size else settings["input_size"][1:]
        self.register_buffer("mean", torch.tensor(settings["mean"])[:, None, None])
        self.register_buffer("std", torch.tensor(settings["std"])[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        x = F.interpolate(images / 255, self.size, mode="bilinear", antialias=True)
        return self.network(((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last))


def load_features(name: str, size: int | None = None) -> nn.Module:
    """`name` is `inception`, a timm model on Hugging Face (`timm/...`), or `module:function` that builds a network."""
    if size is not None and (name == INCEPTION or ":" in name):
        raise InputError(f'--fid-size applies to timm models, and "{name}" is not one. Leave it out.')
    if ":" in name:
        module, _, function = name.partition(":")
        try:
            return getattr(importlib.import_module(module), function)().eval()
        except (ImportError, AttributeError) as error:
            raise InputError(
                f'--fid-network "{name}" can\'t be loaded: {error}. Put its module on PYTHONPATH.'
            ) from None
    if name != INCEPTION and "/" not in name:
        raise InputError(
            f'--fid-network "{name}" is unknown. Use inception, timm/resnet18.a1_in1k or the like, or module:function.'
        )
    try:
        return (_inception() if name == INCEPTION else TimmFeatures(name, size)).eval()
    except ImportError as error:
        raise InputError(f"FID with {name} needs a package that is missing ({error.msg}). {_INSTALL}") from None
    except (OSError, RuntimeError) as error:
        fix = (
            f"Without access to GitHub, copy torch-fidelity's weights into {Path(torch.hub.get_dir(), 'checkpoints')}, "
            "or add --fid-network timm/resnet18.a1_in1k."
            if name == INCEPTION
            else "Check its name and the connection to Hugging Face."
        )
        raise InputError(f"The FID network {name} can't be loaded: {error}\n{fix}") from None


def _inception() -> nn.Module:
    from torchmetrics.image.fid import NoTrainInceptionV3

    # Published scores resize as TensorFlow did, without antialiasing.
    return NoTrainInceptionV3("inception-v3-compat", ["2048"], antialias=False)
