"""Tiny teachers and pictures, and the example's scripts as modules."""

import runpy

import numpy as np
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image
from processes import ROOT


def script(name):
    """Its globals. The StyleGAN example has a `train` too, so it can't be imported by name."""
    return runpy.run_path(str(ROOT / "examples" / "distill" / f"{name}.py"))


def tiny_unet(**changes):
    torch.manual_seed(0)
    config = {"sample_size": 4, "block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1, "dropout": 0.1}
    return UNet2DModel(**config | {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)} | changes)


def save_teacher(folder, prediction_type="epsilon", **changes):
    DDPMPipeline(tiny_unet(**changes), DDPMScheduler(prediction_type=prediction_type)).save_pretrained(folder)
    return str(folder)


def save_pictures(folder, count=12):
    folder.mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 6, 5, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return str(folder)
