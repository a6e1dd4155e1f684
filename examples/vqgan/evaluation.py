"""How well the tokenizer copies pictures that it has not trained on."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from gan_zero import EMA

from .images import save_rows
from .module import VQGAN
from .networks import Tokenizer


def detail(images: Tensor) -> Tensor:
    """Return the mean size of the second differences between neighbouring pixels, which blur lowers."""
    return images.diff(2, dim=2).abs().mean() + images.diff(2, dim=3).abs().mean()


def evaluate(tokenizer: Tokenizer, images: Tensor, picture: Path, device: torch.device) -> dict[str, float]:
    """Return the scores of the images' copies, and save a picture of the first images above theirs."""
    indices = [tokenizer.encode(part.to(device)) for part in images.split(16)]
    copies = torch.cat([tokenizer.decode(part).cpu() for part in indices])
    save_rows([images[:16], copies[:16]], picture)
    return {
        "l1": F.l1_loss(copies, images).item(),
        "psnr": 10 * (4 / F.mse_loss(copies, images)).log10().item(),
        "detail": (detail(copies) / detail(images)).item(),
        "codes": len(torch.cat(indices).unique()),
    }


class Evaluation(Callback):
    """Logs the averaged tokenizer's scores, and saves its copies, at each checkpoint. List it after the EMA."""

    def __init__(self, ema: EMA, images: Tensor) -> None:
        self.ema, self.images = ema, images

    def on_train_batch_end(self, trainer: Trainer, module: VQGAN, *_: Any) -> None:
        if (step := trainer.global_step) % module.config.save_every:
            return
        with self.ema.applied():  # Every rank enters, and then any one may run the tokenizer.
            if trainer.is_global_zero:
                picture = Path(trainer.logger.log_dir, "reconstructions", f"{step:06d}.png")
                scores = evaluate(module.tokenizer, self.images, picture, module.device)
                trainer.logger.log_metrics({f"held_out/{name}": score for name, score in scores.items()}, step)
