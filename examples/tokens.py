"""Use a tokenizer that autoencoder.py has trained: turn pictures into indices, and indices into pictures.

python examples/tokens.py encode runs/photos/tokenizer.safetensors photos tokens.npz
python examples/tokens.py decode runs/photos/tokenizer.safetensors tokens.npz copies
"""

import argparse
import zipfile
from pathlib import Path

import numpy as np
import torch
from vqgan.images import find_pictures, read, to_picture
from vqgan.networks import Tokenizer

BATCH = 32


def encode(tokenizer: Tokenizer, source: Path, target: Path, device: str) -> None:
    """Write the `indices` [N, h, w] of a picture or of a folder of them, with their `names`, to an .npz file."""
    folder, paths = (source.parent, [source]) if source.is_file() else (source, find_pictures(source))
    names, indices = [], []
    for start in range(0, len(paths), BATCH):
        images = {path: read(path, tokenizer.architecture) for path in paths[start : start + BATCH]}
        if images := {path: image for path, image in images.items() if image is not None}:
            names += [path.relative_to(folder).as_posix() for path in images]
            indices.append(tokenizer.encode(torch.stack(list(images.values())).to(device)).int().cpu())
    if not names:
        raise ValueError(f"No picture in {source} can be read. The warnings above say why.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("xb") as file:
        np.savez_compressed(file, indices=torch.cat(indices).numpy(), names=names)
    print(f"Encoded {len(names)} pictures into {target}")


def decode(tokenizer: Tokenizer, source: Path, target: Path, device: str) -> None:
    """Write a picture for each grid of indices in an .npz file, under its name or else its number, plus ".png"."""
    with source.open("rb") as file:
        if not zipfile.is_zipfile(file) or "indices" not in (arrays := np.load(source)):
            raise ValueError(f"{source} is not an .npz file with an array named `indices`.")
    indices, codes = arrays["indices"], tokenizer.architecture.codes
    if indices.ndim != 3 or indices.dtype.kind not in "iu" or ((indices < 0) | (indices >= codes)).any():
        raise ValueError(f"The indices in {source} must be [N, h, w], and whole numbers from 0 to {codes - 1}.")
    names = arrays.get("names", [f"{number:06d}" for number in range(len(indices))])
    paths = [target / f"{name}.png" for name in names]
    if len(paths) != len(indices) or not all(path.resolve().is_relative_to(target.resolve()) for path in paths):
        raise ValueError(f"The names in {source} must be relative paths without .., one for each grid of indices.")
    images = (each for part in torch.tensor(indices).long().split(BATCH) for each in tokenizer.decode(part.to(device)))
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        to_picture(image).save(path)
    print(f"Decoded {len(paths)} pictures into {target}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["encode", "decode"])
    parser.add_argument("tokenizer", type=Path, help="a run's tokenizer.safetensors")
    parser.add_argument("source", type=Path, help="to encode, a picture or a folder; to decode, an .npz file")
    parser.add_argument("target", type=Path, help="a new .npz file, or a new folder")
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        if args.target.exists() and (args.target.is_file() or any(args.target.iterdir())):
            raise ValueError(f"{args.target} exists. Remove it, or give another name.")
        action = encode if args.action == "encode" else decode
        action(Tokenizer.load(args.tokenizer).to(device), args.source, args.target, device)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
