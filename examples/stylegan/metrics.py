"""Score a trained StyleGAN2 against real images: FID, KID, and precision and recall."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from stylegan2 import arguments
from stylegan2.cache import cache_path, writing
from stylegan2.config import Config
from stylegan2.data import ImageDataset, open_dataset
from stylegan2.errors import InputError, exit_on_input_error, shown
from stylegan2.features import STANDARD_SAMPLES, features_name, fingerprint, load_features
from stylegan2.generator import Generator
from stylegan2.hardware import one_device, tf32
from stylegan2.ops import use_backend
from stylegan2.scores import METRICS, NEIGHBOURS, describe_method, fake_images, features_of
from stylegan2.weights import load_generator
from torch.utils.data import DataLoader

_OFFICIAL_NAMES = {"fid50k_full": "fid", "kid50k_full": "kid", "pr50k3_full": "pr"}
_LARGEST_DEFAULT_BATCH = 32


def metric_names(text: str) -> list[str]:
    """Parse a list of metrics with commas, under our names or the official ones."""
    names = [_OFFICIAL_NAMES.get(name, name) for name in map(str.strip, text.lower().split(","))]
    if unknown := [name for name in names if name not in METRICS]:
        raise argparse.ArgumentTypeError(f"{shown(unknown[0])} is not a metric; use some of {','.join(METRICS)}")
    return list(dict.fromkeys(names))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = arguments.Parser(__doc__)
    add = parser.add_argument
    arguments.add_network_argument(parser)
    add("--data", metavar="PATH", help="a folder or zip of images, IDX files, or `digits` (what the run trained on)")
    add("--labels", choices=("file", "folders"), help="where a conditional network's labels are (as in the run)")
    add("--metrics", type=metric_names, default=["fid"], metavar="fid,kid,pr", help="what to measure (fid)")
    arguments.add_fid_arguments(add)
    add("--batch", type=arguments.at_least(1), metavar="N", help="images at once (the run's, up to 32)")
    add("--workers", type=arguments.at_least(0, 1024), default=0, metavar="N", help="processes that read images (0)")
    add("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    return parser.parse_args(argv)


def open_reals(args: argparse.Namespace, generator: Generator) -> ImageDataset:
    """Open the real images.

    At the generator's resolution and in its colours. A checkpoint knows its data, and a file of weights doesn't.
    """
    trained = generator.architecture
    data, labels = (trained.data, trained.labels) if isinstance(trained, Config) else (None, "file")
    if not (data := args.data or data):
        raise InputError(f"{args.network} doesn't say what it was trained on. Add --data.")
    if args.labels and not trained.label_dim:
        raise InputError("This network is unconditional. Leave out --labels.")
    labels = (args.labels or labels) if trained.label_dim else None
    dataset = open_dataset(data, resolution=trained.resolution, labels=labels, channels=trained.image_channels)
    if dataset.label_dim != trained.label_dim:
        raise InputError(
            f"The labels of {data} have size {dataset.label_dim}, and the network's have {trained.label_dim}. "
            "Give --data with the labels that it was trained on."
        )
    return dataset


def measure(args: argparse.Namespace) -> dict[str, Any]:
    """Return the scores that were asked for, and how they were measured."""
    device = one_device(cpu=args.cpu)
    generator = load_generator(args.network).to(device)
    dataset, samples = open_reals(args, generator), args.fid_samples or STANDARD_SAMPLES
    for warning in dataset.source.warnings:
        print(f"Warning: {warning}")
    if min(len(dataset), samples) < (fewest := NEIGHBOURS + 1 if "pr" in args.metrics else 2):
        raise InputError(f"These metrics need {fewest} images of each kind. Give more --data or --fid-samples.")
    trained = generator.architecture
    batch = args.batch or min(trained.images_at_once(1) if isinstance(trained, Config) else 8, _LARGEST_DEFAULT_BATCH)

    name, network = features_name(args.fid_network, args.fid_size), load_features(args.fid_network, args.fid_size)
    key = dataset.source.version, dataset.resolution, dataset.channels, name, fingerprint(network)
    network.to(device)
    if not (cached := cache_path("features.safetensors", *key)).exists():
        loader = DataLoader(dataset, batch, num_workers=args.workers)
        with writing(cached) as temporary:
            save_file({"real": features_of(loader, network, device, len(dataset), "Real images")}, temporary)
    fake = features_of(fake_images(generator, dataset, samples, batch), network, device, samples, "Generated images")
    real, fake = (features.to(device, torch.float64) for features in (load_file(cached)["real"], fake))
    if not (real.isfinite().all() and fake.isfinite().all()):
        raise InputError(f"{name} gives features that are not finite. Choose another --fid-network.")
    scores = {key: value for metric in args.metrics for key, value in METRICS[metric](real, fake).items()}
    method = describe_method(name, fakes=samples, reals=len(dataset))
    print(", ".join(f"{key} {value:.4g}" for key, value in scores.items()), f"({method['note']})")
    return scores | method


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    # TF32 would make the scores depend on the GPU.
    with exit_on_input_error(), use_backend("plain"), tf32(False), torch.no_grad():
        print(json.dumps(measure(args)))


if __name__ == "__main__":
    main()
