"""The LoRA adapters that peft has put into a model: noting them in a checkpoint, and exporting one alone."""

import importlib
import json
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from gan_zero import torch_private
from gan_zero.checkpoint import CheckpointError
from gan_zero.checkpoint.adapter import Adapter, choose_adapter, write_adapter
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.full_weights import copy_to_host
from gan_zero.zero.registry import finish_checks, group_of
from gan_zero.zero.state_dict.detached import detaching_lazily
from gan_zero.zero.state_dict.on_demand import serving_reads


@uncompiled
def export_adapter(network: nn.Module, folder: str | os.PathLike[str], *, adapter: str = "default") -> None:
    """Write the network's LoRA adapter alone, on rank 0, for the loaders of peft and diffusers. Collective.

    No other weight is gathered. `gan-zero export --adapter` writes the same from a checkpoint.
    """
    finish_checks(network)
    group = group_of(network)
    with group.together("gan_zero.export_adapter(network, folder)", error_type=CheckpointError):
        found = choose_adapter(find_adapters(network), adapter, None, "The network")
        with serving_reads(network, group):
            tensors = _tensors_of(network)
            values = {name: copy_to_host(tensors[name]) for name in found["tensors"].values() if group.rank == 0}
        if group.rank == 0:
            write_adapter(found, values, folder, overwrite=True)


def find_adapters(model: nn.Module) -> list[Adapter]:
    """Describe each LoRA adapter in the model, without gathering anything.

    One that peft fails to describe gets only a warning, so that the run still has its checkpoint.
    """
    if "peft" not in sys.modules:
        return []
    wrapper = importlib.import_module("peft.tuners.tuners_utils").BaseTuner  # It shares its model's `peft_config`.
    found = []
    for path, network in model.named_modules():
        for name in () if isinstance(network, wrapper) else vars(network).get("peft_config", ()):
            try:
                if vars(network)["peft_config"][name].peft_type == "LORA":
                    found.append(_describe(model, path, name))
            except Exception as error:
                warnings.warn(f'The adapter "{name}" of "{path}" can\'t be exported alone: {error!r}', stacklevel=2)
    return found


def as_saved(adapter: Adapter, renamed: Mapping[str, str]) -> Adapter:
    """Return the adapter with its network named as in the checkpoint's keys, which Fabric's user picks."""
    names = set(adapter["tensors"].values())
    for key, name in renamed.items():
        if name in names and key.endswith(inside := name.removeprefix(adapter["network"])):
            return adapter | {"network": key.removesuffix(inside).rstrip(".")}
    return adapter


def _describe(model: nn.Module, path: str, name: str) -> Adapter:
    """Describe one adapter. Peft itself picks its tensors, and names them."""
    network: Any = model.get_submodule(path)
    with detaching_lazily():
        picked = importlib.import_module("peft").get_peft_model_state_dict(
            network, _tensors_of(network), name, save_embedding_layers=False
        )
    names = {tensor: key for key, tensor in reversed(_tensors_of(model).items())}
    config = network.peft_config[name].to_dict()
    if config["task_type"] is None:  # By this, peft's `AutoPeftModel` finds the class.
        config["auto_mapping"] = {
            "base_model_class": type(network).__name__,
            "parent_library": type(network).__module__,
        }
    return {
        "network": path,
        "name": name,
        "config": json.dumps(config, default=sorted),
        "component": _pipeline_component(network),
        "tensors": {key: names[tensor] for key, tensor in picked.items()},
    }


def _pipeline_component(network: nn.Module) -> str | None:
    """Return the name that a pipeline of diffusers has for such a network, if it has one."""
    if not hasattr(network, "load_lora_adapter"):
        return None
    return "unet" if any("UNet" in cls.__name__ for cls in type(network).__mro__) else "transformer"


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | torch_private.persistent_buffers(module)
