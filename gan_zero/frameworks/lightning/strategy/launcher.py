"""Support for the `deepspeed` launcher. Lightning does not know it, and would take each of its nodes for the first."""

import importlib
import os
from typing import Any

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE")


def environment_under_deepspeed(environment: Any) -> Any:
    """Return torchrun's cluster environment in place of Lightning's, if that launcher started this process.

    It sets the same variables but for the node's number, and Lightning then checks `devices` and `num_nodes` by them.
    """
    package = type(environment).__module__.rpartition(".")[0]
    is_lightnings = package in ("lightning_fabric.plugins.environments", "lightning.fabric.plugins.environments")
    if not is_lightnings or not all(name in os.environ for name in _VARIABLES):
        return environment
    os.environ["GROUP_RANK"] = os.environ["CROSS_RANK"]
    return importlib.import_module(package).TorchElasticEnvironment()
