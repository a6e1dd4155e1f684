"""A GAN with an R1 penalty in a plain PyTorch loop. Run it again, on any number of ranks, and it resumes.

    torchrun --nproc-per-node 2 examples/plain_loop.py --stage 3

The data is scikit-learn's bundled copy of the UCI handwritten digits.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from gan_zero import GANZero, gathered

LATENT, BATCH = 16, 64


def mlp(inputs: int, outputs: int, width: int = 256) -> nn.Sequential:
    hidden = nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--outdir", type=Path, default=Path("runs/plain_loop"))
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The `deepspeed` launcher passes it.
    options = parser.parse_args()

    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    images = torch.tensor(load_digits().data, dtype=torch.float32, device=device) / 8 - 1
    torch.manual_seed(int(os.environ.get("RANK", 0)))  # Each rank draws its own noise; all start from rank 0's weights.
    generator, discriminator = nn.Sequential(mlp(LATENT, 64), nn.Tanh()), mlp(64, 1)
    model = nn.ModuleDict({"generator": generator, "discriminator": discriminator})
    optimizers = {name: torch.optim.Adam(net.parameters(), 1e-3, betas=(0.5, 0.99)) for name, net in model.items()}
    zero = GANZero(model, optimizers, stage=options.stage, device=device)

    checkpoint = options.outdir / "last.ckpt"
    first = zero.load(checkpoint)["step"] if os.path.lexists(checkpoint) else 0  # A broken link is an error.
    for step in range(first, options.steps):
        with zero.phase("discriminator") as optimizer:
            real = images[torch.randint(len(images), (BATCH,))].requires_grad_()
            scores, fake = discriminator(real), generator(torch.randn(BATCH, LATENT, device=device))
            (slope,) = zero.grad(scores, real)
            penalty = 0.1 * slope.square().sum(1).mean()
            zero.backward(F.softplus(-scores).mean() + F.softplus(discriminator(fake)).mean() + penalty)
            optimizer.step()
        with zero.phase("generator") as optimizer:
            loss = F.softplus(-discriminator(generator(torch.randn(BATCH, LATENT, device=device)))).mean()
            zero.backward(loss)
            optimizer.clip_grad_norm_(10.0)
            optimizer.step()
        if (step + 1) % 500 == 0 or step + 1 == options.steps:
            zero.save(checkpoint, {"step": step + 1})
            if dist.get_rank() == 0:
                print(f"step {step + 1}: generator loss {loss.item():.4f}")

    with gathered(generator), torch.no_grad():
        if dist.get_rank() == 0:
            samples = generator(torch.randn(64, LATENT, device=device)).cpu()
            grid = F.pad(samples.view(4, 16, 8, 8), (1, 1, 1, 1), value=-1).transpose(1, 2).reshape(40, 160)
            picture = Image.fromarray((127.5 * (grid + 1)).byte().numpy())
            picture.resize((1280, 320), Image.Resampling.NEAREST).save(options.outdir / "samples.png")
    zero.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
