"""The student and the critic, which both start as copies of the teacher."""

import copy
import warnings
from pathlib import Path

from diffusers import DDIMPipeline, UNet2DModel
from torch import Tensor, nn

from gan_zero import load_weights

from .diffusion import Diffusion


def trainable_copy(teacher: UNet2DModel, lora: int) -> nn.Module:
    """Return a copy of the teacher to train. With a LoRA rank, it shares the frozen weights, and adds adapters."""
    if not lora:
        return copy.deepcopy(teacher).requires_grad_(True)
    from peft import LoraConfig, get_peft_model

    unet = copy.deepcopy(teacher, memo={id(weight): weight for weight in teacher.parameters()})
    layers = [name for name, layer in unet.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    return get_peft_model(unet, LoraConfig(r=lora, lora_alpha=lora, target_modules=layers))


class Critic(nn.Module):
    """A denoiser of the student's samples. A head on its bottleneck tells noisy real images from noisy samples."""

    def __init__(self, unet: nn.Module, diffusion: Diffusion) -> None:
        super().__init__()
        self.unet, self.diffusion = unet, diffusion
        width = unet.config.block_out_channels[-1]
        self.head = nn.Sequential(
            nn.Conv2d(width, width, 3, stride=2, padding=1),
            nn.GroupNorm(1, width),
            nn.SiLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(width, 1),
        )

    def forward(self, noisy: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The UNet's prediction, and the logit that the image is real."""
        bottleneck: list[Tensor] = []
        with self.unet.mid_block.register_forward_hook(lambda _block, _inputs, output: bottleneck.append(output)):
            prediction = self.diffusion.predict(self.unet, noisy, t)
        return prediction, self.head(bottleneck[0]).float()


def export(checkpoint: Path, diffusion: Diffusion, lora: int, timestep: int, folder: Path) -> None:
    """Write a checkpoint's averaged student as a stock pipeline. It runs in one process, on the CPU."""
    student = trainable_copy(diffusion.load_unet(), lora)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*exclude_frozen_parameters")  # Under LoRA, the teacher provides them.
        student.load_state_dict(load_weights(checkpoint, submodule="student", ema=True), strict=not lora)
    unet = student.merge_and_unload() if lora else student
    channels, last = diffusion.shape[0], unet.conv_out  # One step has no use for a predicted variance.
    last.weight.data, last.bias.data = last.weight[:channels].clone(), last.bias[:channels].clone()
    unet.register_to_config(out_channels=channels)
    DDIMPipeline(unet, diffusion.one_step_scheduler(timestep)).save_pretrained(folder)
