"""Train a small diffusion model to distil, in plain PyTorch. A CPU is enough.

python examples/distill/train_teacher.py --data train-images-idx3-ubyte.gz --outdir runs/teacher
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from dmd2.images import Images
from torch.utils.data import DataLoader, RandomSampler
from tqdm import tqdm


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of pictures, or an MNIST-style file")
    parser.add_argument("--outdir", type=Path, required=True, help="the folder for train.py's --teacher")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, default=16, help="the side of an image, a multiple of 4")
    parser.add_argument("--channels", type=int, choices=[1, 3], default=1)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    unet = UNet2DModel(
        sample_size=args.size,
        in_channels=args.channels,
        out_channels=args.channels,
        block_out_channels=(16, 32, 48),
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=24,
    ).to(device)
    scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
    optimizer = torch.optim.Adam(unet.parameters(), betas=(0.9, 0.99))
    rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, args.steps, pct_start=0.05, cycle_momentum=False)
    images = Images(args.data, (args.channels, args.size, args.size))
    batches = DataLoader(images, args.batch, sampler=RandomSampler(images, num_samples=args.steps * args.batch))

    progress = tqdm(batches)
    for step, real in enumerate(progress, 1):
        real = real.to(device)
        noise = torch.randn_like(real)
        t = torch.randint(len(scheduler), (len(real),), device=device)
        loss = F.mse_loss(unet(scheduler.add_noise(real, noise, t), t).sample, scheduler.get_velocity(real, noise, t))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        rate.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
        if step % 250 == 0 or step == args.steps:
            DDPMPipeline(unet, scheduler).save_pretrained(args.outdir)


if __name__ == "__main__":
    main()
