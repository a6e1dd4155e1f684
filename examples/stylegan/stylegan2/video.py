"""From frames to a GIF or an MP4 file."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch import Tensor

from .cache import writing
from .errors import InputError
from .pictures import to_picture


def check_video(path: Path) -> None:
    """Raise unless a video of this name can be written."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise InputError(f"--video {path} is neither a GIF nor an MP4. End its name in .gif or .mp4.")
    if path.suffix.lower() == ".mp4" and not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise InputError(
            'An MP4 needs ffmpeg. Run `pip install ".[examples,video]"` in the repository, or write a .gif.'
        )


def save_video(frames: Iterable[Tensor], path: Path, fps: int) -> None:
    """Write a GIF or an MP4 file. Each frame is uint8 [1 or 3, H, W]."""
    pictures = map(to_picture, frames)
    with writing(path, "Choose another --video.") as temporary:
        if path.suffix.lower() == ".gif":
            # A GIF counts in hundredths of a second.
            next(pictures).save(
                temporary, save_all=True, append_images=pictures, duration=round(1000 / fps, -1), loop=0
            )
            return
        import imageio.v2 as imageio

        with imageio.get_writer(temporary, fps=fps, quality=8, macro_block_size=2) as writer:
            for picture in pictures:
                writer.append_data(np.asarray(picture))
