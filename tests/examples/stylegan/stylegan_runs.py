"""Small runs for the tests of the commands. These functions are called on the ranks."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image

PRESET = """
batch: 8
micro_batch: 2
latent_dim: 4
mapping_layers: 1
channel_base: 32
channel_max: 4
lr: 0.01
ema_kimg: 0.02
ada_kimg: 0.32
target: 0
p: 0.5
"""


def write_inputs(folder):
    """A preset and twenty images in two classes. Returns the options that name them."""
    pixels = np.random.default_rng(0)
    for index in range(20):
        path = folder / "data" / str(index % 2) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)
    (folder / "small.yaml").write_text(PRESET)
    return ["--data", folder / "data", "--cfg", folder / "small.yaml", "--cond", "--labels", "folders", "--cpu"]


def run_train(outdir, *options):
    import train

    os.environ["XDG_CACHE_HOME"] = str(Path(outdir).parent / "cache")
    train.main(["--outdir", str(outdir), "--devices", os.environ["WORLD_SIZE"], *map(str, options)])


def resume_in_place(path, *options):
    import train

    os.environ["XDG_CACHE_HOME"] = str(Path(path).parent / "cache")
    train.main(["--resume", str(path), "--cpu", "--devices", os.environ["WORLD_SIZE"], *map(str, options)])


class Patches(torch.nn.Module):
    """A feature network for FID: the mean of each quarter of each channel."""

    def forward(self, images):
        return torch.nn.functional.adaptive_avg_pool2d(images.double(), 2).flatten(1)
