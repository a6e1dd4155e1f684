"""Generate images from a trained StyleGAN2: one for each seed, or a grid that mixes their styles."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from stylegan2.arguments import at_least, number_list
from stylegan2.errors import InputError, exit_on_input_error, listing
from stylegan2.generator import Generator, Noise
from stylegan2.ops import use_backend
from stylegan2.pictures import grid, save_png, to_bytes
from stylegan2.weights import load_generator
from torch import Tensor
from tqdm import tqdm


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--network",
        type=Path,
        required=True,
        metavar="PATH",
        help="a checkpoint, a run, a folder of runs, or a state dict",
    )
    add("--outdir", type=Path, required=True)
    add("--seeds", type=number_list, required=True, metavar="1,4-6")
    add("--trunc", type=float, default=1.0, metavar="PSI", help="below 1 trades variety for quality (1)")
    add("--trunc-cutoff", type=at_least(1), metavar="N", help="truncate the first N styles only (all)")
    label = parser.add_mutually_exclusive_group()
    label.add_argument("--class", dest="class_index", type=int, metavar="N", help="for a conditional network")
    label.add_argument("--label", type=float, nargs="+", metavar="X", help="for one trained on label vectors")
    add("--noise-mode", choices=("const", "random", "none"), default="const", help="(const)")
    add(
        "--mix",
        type=number_list,
        metavar="SEEDS",
        help="write style-mixing.png, with --seeds as rows and these as columns",
    )
    add("--styles", type=number_list, metavar="0-3", help="the styles that come from the column (the coarser half)")
    add("--overwrite", action="store_true", help="replace images that are already there")
    args = parser.parse_args(argv)
    if args.styles and not args.mix:
        parser.error("--styles does nothing without --mix; add it")
    if not math.isfinite(args.trunc):
        parser.error("--trunc must be a finite number, such as 0.7")
    return args


def label_for(size: int, class_index: int | None, vector: list[float] | None) -> Tensor:
    """[1, size]"""
    if not size:
        if class_index is not None or vector is not None:
            raise InputError("This network is unconditional. Leave out --class and --label.")
        return torch.zeros(1, 0)
    if vector is not None:
        if len(vector) != size:
            raise InputError(f"This network's labels have {size} numbers, not {len(vector)}. Give --label all of them.")
        return torch.tensor([vector])
    if class_index is None or not 0 <= class_index < size:
        raise InputError(f"This network is conditional. Give --class a number from 0 to {size - 1}.")
    return torch.nn.functional.one_hot(torch.tensor([class_index]), size).float()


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


def generate(args: argparse.Namespace) -> None:
    paths = [
        args.outdir / name
        for name in (["style-mixing.png"] if args.mix else [f"seed{seed:04d}.png" for seed in args.seeds])
    ]
    if not args.overwrite and (taken := [str(path) for path in paths if path.exists()]):
        raise InputError(f"These images are already there:{listing(taken)}Choose another --outdir, or add --overwrite.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    generator = load_generator(args.network).to(device)
    architecture = generator.architecture
    label = label_for(architecture.label_dim, args.class_index, args.label).to(device)
    styles = args.styles or list(range(architecture.num_ws // 2))
    if max(styles) >= architecture.num_ws:
        raise InputError(
            f"This network has {architecture.num_ws} styles. Keep --styles within 0-{architecture.num_ws - 1}."
        )

    def styles_of(seed: int) -> Tensor:
        # The official trainer's latents, so that a seed gives the same image from the same weights.
        z = torch.from_numpy(np.random.RandomState(seed).randn(1, architecture.latent_dim)).float()
        return generator.styles(z.to(device), label, psi=args.trunc, cutoff=args.trunc_cutoff)

    try:
        args.outdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't make {args.outdir}: {error.strerror}. Choose another --outdir.") from None
    if args.mix:
        rows, columns = ([styles_of(seed) for seed in seeds] for seeds in (args.seeds, args.mix))
        save_png(mixing_grid(generator, rows, columns, styles, args.noise_mode), paths[0])
    else:
        for seed, path in zip(tqdm(args.seeds, unit="img", delay=1), paths, strict=True):
            save_png(to_bytes(generator.synthesis(styles_of(seed), args.noise_mode))[0], path)
    print(f"Wrote {paths[0]}" + (f" and {len(paths) - 1} more" if len(paths) > 1 else ""))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    with exit_on_input_error(), use_backend("plain"):  # Building the kernels would take longer than the images do.
        generate(args)


if __name__ == "__main__":
    main()
