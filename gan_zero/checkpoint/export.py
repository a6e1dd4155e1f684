"""Writes a checkpoint out as one file."""

import warnings
from typing import Any

import torch

from gan_zero.checkpoint import pickles
from gan_zero.checkpoint.errors import CheckpointError
from gan_zero.checkpoint.paths import PathLike, locate, require_absent
from gan_zero.checkpoint.plain import Selection, byte_bar, read_tensors, to_lightning
from gan_zero.checkpoint.reader import Reader
from gan_zero.checkpoint.shards import BLOCK_BYTES, SAFETENSORS_DTYPES, ChecksummedFile, safetensors_header
from gan_zero.checkpoint.storage import atomic_file


def export(
    reader: Reader,
    path: PathLike,
    *,
    submodule: str | None = None,
    ema: bool | str = False,
    optimizers: bool = True,
    overwrite: bool = False,
    progress: bool = False,
) -> None:
    """Write weights (`.safetensors`, `.pt`, `.pth`) or a Lightning checkpoint (`.ckpt`), whole or not at all."""
    output = locate(path)
    if output.suffix not in (".safetensors", ".pt", ".pth", ".ckpt"):
        raise CheckpointError(
            f"Can't tell the format from the name {output.name}. End it in .safetensors or .pt for weights, "
            "or in .ckpt for a Lightning checkpoint."
        )
    if output.suffix == ".ckpt" and submodule:
        raise CheckpointError(
            "A Lightning checkpoint holds the whole module. Export a submodule to .safetensors or .pt instead."
        )
    if output.is_dir() or output in reader.files:
        raise CheckpointError(f"{output} is a directory or a part of the checkpoint. Choose another name.")
    if not overwrite:
        require_absent(output)

    with atomic_file(output, overwrite) as file:
        if output.suffix == ".ckpt":
            _torch_save(to_lightning(reader, ema=ema, optimizers=optimizers, progress=progress), file, progress)
        elif output.suffix == ".safetensors":
            _stream_safetensors(reader, Selection.of(reader, submodule, ema), file, progress)
        else:
            selection = Selection.of(reader, submodule, ema)
            tensors = read_tensors(reader, selection.sources.values(), progress)
            _torch_save(selection.state_dict(tensors), file, progress)


def _stream_safetensors(reader: Reader, selection: Selection, file: ChecksummedFile, progress: bool) -> None:
    """Write the selected tensors block by block. A tied one goes under each of its names, for a strict load."""
    infos = {name: reader.tensors[key] for name, key in selection.sources.items()}
    if "__metadata__" in infos:
        raise CheckpointError('safetensors keeps the name "__metadata__" for itself. Export to .pt instead.')
    for name, info in infos.items():
        if info.dtype not in SAFETENSORS_DTYPES:
            raise CheckpointError(f'"{name}" is {info.dtype}, which safetensors can\'t hold. Export to .pt instead.')
    if selection.extra:
        warnings.warn(
            f"safetensors holds only tensors, so these are left out: {', '.join(selection.extra)}. "
            "Export to .pt to keep them.",
            stacklevel=3,
        )
    header, offsets = safetensors_header(infos)
    file.write(header)
    with byte_bar("Exporting", sum(info.nbytes for info in infos.values()), progress) as bar:
        for name in offsets:
            info = infos[name]
            step = BLOCK_BYTES // info.dtype.itemsize
            for start in range(0, info.numel, step):
                block = torch.empty(min(step, info.numel - start), dtype=info.dtype, device="cpu")
                reader.read_into(selection.sources[name], start, block)
                file.write_tensor(block)
                bar.update(block.nbytes)


def _torch_save(value: Any, file: ChecksummedFile, progress: bool) -> None:
    """Write `value` as `torch.save` does, and raise the file's own error if a write fails."""
    failures: list[OSError] = []

    class Sink:
        flush = file.flush

        def write(self, data: memoryview) -> None:
            try:
                file.write(data)
            except OSError as error:
                failures.append(error)
                raise
            bar.update(len(data))

    with byte_bar("Writing", None, progress) as bar:
        try:
            pickles.save(value, Sink())
        except RuntimeError as error:
            # torch reports a full disk as an "unexpected pos" in its archive.
            raise (failures[0] if failures else error) from None
