"""Generate from a trained StyleGAN2: an image for each seed, a grid that mixes them, a video, or a saved latent."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from stylegan2.arguments import Parser, add_label_arguments, add_network_argument, at_least, number_list
from stylegan2.errors import InputError, exit_on_input_error
from stylegan2.generator import Generator, Noise
from stylegan2.hardware import one_device
from stylegan2.latents import label_for, latent_of, load_projection, walk
from stylegan2.ops import use_backend
from stylegan2.outputs import make_folder, require_free
from stylegan2.pictures import grid, save_png, to_bytes
from stylegan2.video import check_video, save_video
from stylegan2.weights import load_generator
from torch import Tensor
from tqdm import tqdm

FRAMES, FPS = 50, 25


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add_network_argument(parser)
    add("--outdir", type=Path, help="for the images; --video needs none")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--seeds", type=number_list, metavar="1,4-6")
    source.add_argument("--projected-w", type=Path, metavar="FILE", help="render what project.py found")
    add("--trunc", type=float, default=1.0, metavar="PSI", help="below 1 trades variety for quality (1)")
    add("--trunc-cutoff", type=at_least(1), metavar="N", help="truncate the first N styles only (all)")
    add_label_arguments(parser)
    add("--noise-mode", choices=("const", "random", "none"), default="const", help="(const)")
    add(
        "--mix",
        type=number_list,
        metavar="SEEDS",
        help="write style-mixing.png, with --seeds as rows and these as columns",
    )
    add("--styles", type=number_list, metavar="0-3", help="the styles that come from the column (the coarser half)")
    add("--video", type=Path, metavar="FILE", help="a .gif or .mp4 that walks through the seeds and back to the first")
    add("--frames", type=at_least(1, 10_000), metavar="N", help=f"from one seed to the next ({FRAMES})")
    add("--fps", type=at_least(1, 60), metavar="N", help=f"frames a second ({FPS})")
    add("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    add("--overwrite", action="store_true", help="replace files that are already there")
    args = parser.parse_args(argv)
    if args.outdir is None and (args.mix or not args.video):
        parser.error("the images need --outdir; add it")
    if args.styles and not args.mix:
        parser.error("--styles does nothing without --mix; add it")
    if (args.frames or args.fps) and not args.video:
        parser.error("--frames and --fps do nothing without --video; add it")
    if args.projected_w and (
        args.mix or args.video or args.label or args.class_index is not None or args.trunc != 1 or args.trunc_cutoff
    ):
        parser.error("--projected-w is rendered as it is; leave out --class, --label, --trunc, --mix and --video")
    if args.video and len(args.seeds) < 2:
        parser.error("--video walks from seed to seed; give --seeds at least two")
    if not math.isfinite(args.trunc):
        parser.error("--trunc must be a finite number, such as 0.7")
    return args


def mixing_grid(
    generator: Generator, rows: list[Tensor], columns: list[Tensor], styles: list[int], noise: Noise
) -> Tensor:
    """The sources along the top and the left, and in each cell its row with those styles of its column."""
    cells = list(columns)
    taken = torch.tensor([index in styles for index in range(rows[0].shape[1])], device=rows[0].device)[:, None]
    for row in rows:
        cells += [row, *(torch.where(taken, column, row) for column in columns)]
    images = [to_bytes(generator.synthesis(ws, noise)).cpu() for ws in cells]
    return grid(torch.cat([torch.zeros_like(images[0]), *images]), len(columns) + 1)


def render_projection(args: argparse.Namespace, generator: Generator) -> list[Path]:
    """Save an image for each latent of a projection, and return the paths."""
    projection = load_projection(args.projected_w, generator)
    paths = [args.outdir / f"proj{index:02d}.png" for index in range(len(projection.ws))]
    if not args.overwrite:
        require_free(paths)
    make_folder(args.outdir)
    generator.load_state_dict(projection.noise, strict=False)
    for ws, path in zip(projection.ws.to(generator.mapping.w_avg.device), paths, strict=True):
        save_png(to_bytes(generator.synthesis(ws[None], args.noise_mode))[0], path)
    return paths


def render_seeds(args: argparse.Namespace, generator: Generator) -> list[Path]:
    """Save the images, the mixing grid or the video of the seeds, and return the paths."""
    seeds = list(dict.fromkeys(args.seeds))  # only a video comes back to a seed
    names = ["style-mixing.png"] if args.mix else [f"seed{seed:04d}.png" for seed in seeds]
    images = [args.outdir / name for name in names] if args.outdir else []
    paths = [args.video, *images] if args.video else images
    if not args.overwrite:
        require_free(paths)
    architecture, device = generator.architecture, generator.mapping.w_avg.device
    label = label_for(architecture.label_dim, args.class_index, args.label).to(device)
    styles = args.styles or list(range(architecture.num_ws // 2))
    if max(styles) >= architecture.num_ws:
        raise InputError(
            f"This network has {architecture.num_ws} styles. Keep --styles within 0-{architecture.num_ws - 1}."
        )

    def styles_of(seed: int) -> Tensor:
        z = latent_of(seed, architecture.latent_dim).to(device)
        return generator.styles(z, label, psi=args.trunc, cutoff=args.trunc_cutoff)

    def render(ws: Tensor) -> Tensor:
        return to_bytes(generator.synthesis(ws, args.noise_mode))[0]

    if args.outdir:
        make_folder(args.outdir)
    if args.mix:
        rows, columns = ([styles_of(seed) for seed in side] for side in (seeds, dict.fromkeys(args.mix)))
        save_png(mixing_grid(generator, rows, columns, styles, args.noise_mode), images[0])
    elif images:
        for seed, path in zip(tqdm(seeds, unit="img", delay=1), images, strict=True):
            save_png(render(styles_of(seed)), path)
    if args.video:
        frames = args.frames or FRAMES
        steps = walk([styles_of(seed) for seed in args.seeds], frames)
        bar = tqdm(steps, total=frames * len(args.seeds), unit="frame", delay=1)
        save_video(map(render, bar), args.video, args.fps or FPS)
    return paths


def generate(args: argparse.Namespace) -> None:
    if args.video:
        check_video(args.video)
    generator = load_generator(args.network).to(one_device(cpu=args.cpu))
    paths = (render_projection if args.projected_w else render_seeds)(args, generator)
    print(f"Wrote {paths[0]}" + (f" and {len(paths) - 1} more" if len(paths) > 1 else ""))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    with exit_on_input_error(), use_backend("plain"):  # Building the kernels would take longer than the images do.
        generate(args)


if __name__ == "__main__":
    main()
