"""Find the latent and the noise for which a trained StyleGAN2 gives a picture."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from stylegan2 import arguments
from stylegan2.data import read_image
from stylegan2.distance import Distance, PerceptualFeatures
from stylegan2.errors import InputError, exit_on_input_error
from stylegan2.hardware import one_device
from stylegan2.latents import label_for, save_projection
from stylegan2.ops import use_backend
from stylegan2.outputs import make_folder, require_free
from stylegan2.pictures import grid, save_png, to_bytes
from stylegan2.projector import project
from stylegan2.weights import load_generator

FEATURES = "timm/resnet18.a1_in1k"
OUTPUTS = "projected_w.npz", "target.png", "proj.png", "comparison.png"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = arguments.Parser(__doc__)
    add = parser.add_argument
    arguments.add_network_argument(parser)
    add("--target", type=Path, required=True, metavar="IMAGE", help="cropped and resized as a training image is")
    add("--outdir", type=Path, required=True, help=f"gets {', '.join(OUTPUTS)}")
    add("--steps", "--num-steps", type=arguments.at_least(1), default=1000, metavar="N", help="(1000)")
    add("--features", default=FEATURES, metavar="NAME", help=f"a timm network, or none for pixels alone ({FEATURES})")
    arguments.add_label_arguments(parser)
    add("--seed", type=arguments.at_least(0, 2**32 - 1), default=0, help="(0)")
    add("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    add("--overwrite", action="store_true", help="replace files that are already there")
    return parser.parse_args(argv)


def run(args: argparse.Namespace) -> None:
    paths = [args.outdir / name for name in OUTPUTS]
    if not args.overwrite:
        require_free(paths)
    device = one_device(cpu=args.cpu)
    generator = load_generator(args.network).to(device)
    architecture = generator.architecture
    label = None
    if args.class_index is not None or args.label is not None:
        label = label_for(architecture.label_dim, args.class_index, args.label).to(device)
    target = read_image(args.target, architecture.resolution, architecture.image_channels).to(device)
    if any(path.exists() and path.samefile(args.target) for path in paths):
        raise InputError(f"The results would replace {args.target}. Choose another --outdir.")
    features = None
    if args.features.lower() != "none":
        features = PerceptualFeatures(args.features, architecture.resolution).to(device)
    make_folder(args.outdir)

    torch.manual_seed(args.seed)
    projection = project(generator, Distance(target[None] / 127.5 - 1, features), steps=args.steps, label=label)
    generator.load_state_dict(projection.noise, strict=False)
    result = to_bytes(generator.synthesis(projection.ws, "const"))[0]

    save_projection(projection, paths[0])
    save_png(target, paths[1])
    save_png(result, paths[2])
    save_png(grid(torch.stack([target, result]), 2), paths[3], zoom=max(128 // architecture.resolution, 1))
    error = (result.float() - target).square().mean().sqrt()
    print(f"Wrote {paths[0]} and {paths[3]}. The pixels are off by {error:.1f} of 255 (root mean square).")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    with exit_on_input_error(), use_backend("plain"):
        run(args)


if __name__ == "__main__":
    main()
