"""An autoencoder trained as VQGAN's is: a discriminator that starts late, and an adaptive weight on its verdict.

    python examples/autoencoder.py --devices 2 --stage 3

The data is scikit-learn's bundled copy of the UCI handwritten digits.
"""

import argparse
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader

from gan_zero import GANZeroModule, GANZeroStrategy, gathered


def mlp(inputs: int, outputs: int, width: int = 256) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, outputs)
    )


class Autoencoder(GANZeroModule):
    """An autoencoder and its discriminator, with a loss for each."""

    players = ("autoencoder", "discriminator")

    def __init__(self, discriminator_start: int, latent: int = 12) -> None:
        phases = [{"name": "autoencoder"}, {"name": "discriminator", "start": discriminator_start}]
        super().__init__(schedule={"phases": phases})
        self.discriminator_start = discriminator_start
        self.autoencoder = nn.Sequential(*mlp(64, latent), *mlp(latent, 64))
        self.discriminator = mlp(64, 1)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        networks = self.autoencoder, self.discriminator
        return [torch.optim.Adam(network.parameters(), 2e-3, betas=(0.5, 0.9)) for network in networks]

    def shared_forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return images, self.autoencoder(images)  # Only the autoencoder's phase gets the graph.

    def autoencoder_loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, copies = batch
        content = F.l1_loss(copies, images)
        if self.global_step < self.discriminator_start:
            return content
        adversarial = -self.discriminator(copies).mean()
        # Make both losses pull equally hard on the last layer, then give the discriminator a tenth of that.
        last = self.autoencoder[-1].weight
        pulls = [torch.autograd.grad(loss, last, retain_graph=True)[0].norm() for loss in (content, adversarial)]
        return content + 0.1 * (pulls[0] / (pulls[1] + 1e-4)).clamp(max=1e4) * adversarial

    def discriminator_loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, copies = batch
        return F.relu(1 - self.discriminator(images)).mean() + F.relu(1 + self.discriminator(copies)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--out", type=Path, default=Path("runs/autoencoder.png"))
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The `deepspeed` launcher passes it.
    options = parser.parse_args()

    pl.seed_everything(0, verbose=False)
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1
    training, held_out = images[:-200], images[-200:]
    module = Autoencoder(discriminator_start=options.steps // 3)
    strategy = GANZeroStrategy(stage=options.stage)
    trainer = pl.Trainer(
        devices=options.devices, strategy=strategy, max_steps=options.steps, logger=False, enable_checkpointing=False
    )
    trainer.fit(module, DataLoader(training, batch_size=32, shuffle=True, drop_last=True))

    with gathered(module.autoencoder), torch.no_grad():
        if trainer.is_global_zero:
            copies = module.autoencoder(held_out.to(module.device)).cpu()
            tiles = F.pad(torch.stack([held_out[:16], copies[:16]]).view(2, 16, 8, 8), (1, 1, 1, 1), value=-1)
            rows = tiles.transpose(1, 2).reshape(20, 160)
            options.out.parent.mkdir(parents=True, exist_ok=True)
            picture = Image.fromarray((127.5 * (rows + 1)).clamp(0, 255).byte().numpy())
            picture.resize((1280, 160), Image.Resampling.NEAREST).save(options.out)
            print(f"Held-out L1 error: {F.l1_loss(copies, held_out):.4f}. Digits above their copies: {options.out}")


if __name__ == "__main__":
    main()
