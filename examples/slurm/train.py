"""A small GAN that learns a ring of points, on any number of nodes. Run it again, and it resumes."""

import argparse
from pathlib import Path

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import normalize, softplus
from torchdata.stateful_dataloader import StatefulDataLoader

from gan_zero import GANZeroModule, GANZeroStrategy

LATENT = 16


def network(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class RingGAN(GANZeroModule):
    """A generator of points on a ring, and its discriminator."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.generator, self.discriminator = network(LATENT, width, 2), network(2, width, 1)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(getattr(self, name).parameters(), 2e-4, (0.5, 0.999)) for name in self.players]

    def fake(self, real: torch.Tensor) -> torch.Tensor:
        return self.generator(real.new_empty(len(real), LATENT).normal_())

    def generator_loss(self, real: torch.Tensor) -> torch.Tensor:
        return softplus(-self.discriminator(self.fake(real))).mean()

    def discriminator_loss(self, real: torch.Tensor) -> torch.Tensor:
        return (softplus(-self.discriminator(real)) + softplus(self.discriminator(self.fake(real)))).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1, help="GPUs, or CPU ranks, on each node")
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--outdir", type=Path, default=Path("runs/gan"))
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The `deepspeed` launcher passes it.
    args = parser.parse_args()

    trainer = Trainer(
        strategy=GANZeroStrategy(stage=args.stage),
        num_nodes=args.nodes,
        devices=args.devices,
        max_steps=args.steps,
        default_root_dir=args.outdir,
        callbacks=[ModelCheckpoint(args.outdir, every_n_train_steps=500, save_last=True)],
        logger=False,
    )
    torch.manual_seed(0)
    points = normalize(torch.randn(65536, 2))
    torch.manual_seed(1 + trainer.global_rank)  # Each rank draws its own latents.
    # The newest is a periodic one, or the one that was saved when SLURM's time ran out.
    newest = max(args.outdir.glob("*.ckpt"), key=lambda path: path.stat().st_mtime, default=None)
    trainer.fit(RingGAN(), StatefulDataLoader(points, batch_size=64), ckpt_path=newest)
    trainer.save_checkpoint(args.outdir / "last.ckpt")


if __name__ == "__main__":
    main()
