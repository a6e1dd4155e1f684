"""Tiny configs and folders, and the example's scripts as functions."""

import runpy

import numpy as np
import yaml
from PIL import Image
from processes import ROOT

ARCHITECTURE = {"size": 16, "channels": 3, "widths": [8, 16], "codes": 32, "code_dim": 4}
TERMS = {"pixel": 2, "codebook": 1, "commitment": 0.25, "adversarial": {2: 0, 6: 0.8}}


def script(name):
    """Its globals."""
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def run(name, arguments):
    script(name)["main"](arguments.split())


def save_config(path, terms=TERMS, **changes):
    phases = [
        {"name": "tokenizer", "accumulate": 2, "terms": terms},
        {"name": "discriminator", "accumulate": 2, "start": 1},
    ]
    config = yaml.safe_load((ROOT / "examples/vqgan/digits.yaml").read_text())
    config |= {"tokenizer": ARCHITECTURE, "discriminator": [8, 8], "batch_size": 2, "steps": 8, "save_every": 4}
    path.write_text(yaml.safe_dump(config | {"schedule": {"phases": phases}} | changes))
    return path


def save_pictures(folder, count=24):
    folder.mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 6, 5, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder
