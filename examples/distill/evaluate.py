"""Give the FID of a teacher and of its student, and a grid of each from the same noise."""

import argparse
from pathlib import Path

import timm
import torch
from dmd2.diffusion import Diffusion
from dmd2.images import Images, save_grid
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchmetrics.image.fid import FrechetInceptionDistance


class Features(nn.Module):
    """The pooled features of a timm network, for images from -1 to 1."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.network, self.size = timm.create_model(name, pretrained=True, num_classes=0).eval(), size
        self.num_features = self.network(torch.zeros(1, 3, size, size)).shape[1]
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.network.pretrained_cfg[key]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        images = interpolate(images.clamp(-1, 1) / 2 + 0.5, self.size, mode="bilinear", antialias=True)
        return self.network((images - self.mean) / self.std)


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--teacher", required=True, metavar="NAME_OR_FOLDER")
    add("--student", required=True, metavar="FOLDER", help="the one that train.py ends with")
    add("--data", required=True, type=Path, help="real images: a folder, or an MNIST-style file")
    add("--outdir", required=True, type=Path, help="for the grids")
    add("--samples", type=int, default=2000, help="of each kind")
    add("--teacher-steps", type=int, default=25, help="DDIM steps")
    add("--features", default="hf_hub:timm/resnet18.a1_in1k", help="a timm network")
    add("--size", type=int, default=32, help="the side to which images are scaled for it")
    add("--batch", type=int, default=50)
    args = parser.parse_args(argv)
    try:
        teacher, student = Diffusion(args.teacher), Diffusion(args.student)
        images = Images(args.data, teacher.shape)
        if not 32 <= args.samples <= len(images) // 2:
            raise ValueError(f"--samples must be 32 or more, and at most half of the {len(images)} real images.")
        args.outdir.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    noise, order = torch.randn(args.samples, *teacher.shape), torch.randperm(len(images))
    real, other_real = torch.stack([images[index] for index in order[: 2 * args.samples].tolist()]).chunk(2)
    fid = FrechetInceptionDistance(Features(args.features, args.size), reset_real_features=False).to(device)
    for part in real.split(args.batch):
        fid.update(part.to(device), real=True)

    def report(name: str, samples: Tensor) -> None:
        fid.reset()
        for part in samples.split(args.batch):
            fid.update(part.to(device), real=False)
        save_grid(samples[:32], args.outdir / f"{name}.png")
        print(f"{name:20}{fid.compute():8.2f}", flush=True)

    def draw(weights: Diffusion, schedule: Diffusion, steps: int) -> Tensor:
        unet = weights.load_unet().to(device)
        return torch.cat([schedule.sample(unet, part.to(device), steps).cpu() for part in noise.split(args.batch)])

    report("real", other_real)
    report("student-1-step", draw(student, student, 1))
    report("student-untrained", draw(teacher, student, 1))
    report("teacher-1-step", draw(teacher, teacher, 1))
    report(f"teacher-{args.teacher_steps}-steps", draw(teacher, teacher, args.teacher_steps))


if __name__ == "__main__":
    main()
