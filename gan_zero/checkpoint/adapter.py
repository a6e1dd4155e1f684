"""Writes a LoRA adapter alone, as the files that peft and diffusers load."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import TypedDict

from torch import Tensor

from gan_zero.checkpoint.errors import CheckpointError, as_checkpoint_error
from gan_zero.checkpoint.manifest import read_start
from gan_zero.checkpoint.paths import PathLike, locate, require_absent
from gan_zero.checkpoint.plain import Selection, read_tensors
from gan_zero.checkpoint.reader import Reader
from gan_zero.checkpoint.storage import atomic_file

_CONFIG = "adapter_config.json"


class Adapter(TypedDict):
    """An entry of `adapters`, in a checkpoint's section "model"."""

    network: str  # The path of the module that peft has adapted.
    name: str
    config: str  # Peft's, as JSON.
    component: str | None  # The prefix by which diffusers loads it, if the network is of diffusers.
    tensors: dict[str, str]  # For each of peft's keys, the tensor's name in the whole model.


def export_from_checkpoint(
    reader: Reader, folder: PathLike, name: str, *, submodule: str | None, ema: bool | str, overwrite: bool
) -> None:
    """Write the adapter of this name from a checkpoint into `folder`."""
    model = reader.state("model")
    adapter = choose_adapter(model.get("adapters", []), name, submodule, str(reader.path))
    renamed = {own: key for key, own in model.get("renamed", {}).items()}
    keys = {own: renamed.get(own, own) for own in adapter["tensors"].values()}
    if absent := sorted(set(keys.values()).difference(model["keys"])):
        raise CheckpointError(
            f"{reader.path} lacks {absent[0]} of the adapter, which was frozen or is not in the state dict. Export "
            "it from the model, with `gan_zero.export_adapter(network, folder)`."
        )
    sources = Selection.of_names(reader, list(keys.values()), ema, submodule).sources
    tensors = read_tensors(reader, sources.values())
    write_adapter(adapter, {own: tensors[sources[key]] for own, key in keys.items()}, folder, overwrite=overwrite)


def choose_adapter(adapters: Sequence[Adapter], name: str, submodule: str | None, source: str) -> Adapter:
    """Return the one adapter of this name inside `submodule`, or raise an error that lists the choices."""
    prefix = f"{submodule}." if submodule else ""
    fitting = [each for each in adapters if each["name"] == name and f"{each['network']}.".startswith(prefix)]
    if len(fitting) == 1:
        return fitting[0]
    if not adapters:
        raise CheckpointError(f"{source} has no LoRA adapter of peft's. Export its weights instead.")
    choices = ", ".join(f'"{each["name"]}" in {each["network"] or "the root"}' for each in adapters)
    raise CheckpointError(f"{source} has these adapters: {choices}. Name one of them, and the submodule that it is in.")


def write_adapter(adapter: Adapter, tensors: Mapping[str, Tensor], folder: PathLike, *, overwrite: bool) -> None:
    """Write peft's config and weights into `folder`, and diffusers' file if the network is of diffusers."""
    try:
        import safetensors.torch
    except ImportError:
        raise CheckpointError("Exporting an adapter needs safetensors. Run `pip install safetensors`.") from None

    def weights(prefix: str, **metadata: str) -> bytes:
        # Copies, since safetensors refuses tied tensors.
        named = {f"{prefix}.{key}": tensors[name].contiguous().clone() for key, name in adapter["tensors"].items()}
        return safetensors.torch.save(named, {"format": "pt", **metadata})

    config = json.loads(adapter["config"])
    files = {
        _CONFIG: json.dumps(config | {"inference_mode": True}, indent=2, sort_keys=True).encode(),
        "adapter_model.safetensors": weights("base_model.model"),
    }
    if component := adapter["component"]:
        metadata = json.dumps({f"{component}.{key}": value for key, value in config.items()})
        files["pytorch_lora_weights.safetensors"] = weights(component, lora_adapter_metadata=metadata)
    paths = {locate(folder) / name: contents for name, contents in files.items()}
    for path in () if overwrite else paths:
        require_absent(path)
    # The files take their places when all are written, and the config last. peft refuses a folder that has none, but
    # would scale the new weights by an old one.
    with contextlib.ExitStack() as stack:
        for path, contents in paths.items():
            (file := stack.enter_context(atomic_file(path, overwrite))).write(contents)
            file.flush()
        with as_checkpoint_error("replace", old := locate(folder) / _CONFIG):
            if overwrite and old.is_file() and read_start(old, len(files[_CONFIG]) + 1) != files[_CONFIG]:
                old.unlink()
