"""The one engine and its one merged optimizer."""

import contextlib
import sys
import types
from typing import Any, NoReturn

import deepspeed
import torch
from deepspeed.runtime.zero.config import ZERO_OPTIMIZATION
from deepspeed.utils.debug import debug_clear_module_and_param_names
from deepspeed.utils.timer import NoopTimer
from torch import nn

from gan_zero.comm.subgroups import Ranks
from gan_zero.patching import patched, patched_items
from gan_zero.zero.deepspeed.environment import accelerator_for, deepspeed_config, deepspeed_on
from gan_zero.zero.deepspeed.stage3 import PartitionedOptimizer
from gan_zero.zero.deepspeed.stage_1_and_2 import FlatOptimizer
from gan_zero.zero.deepspeed.version import require_methods
from gan_zero.zero.layout import Bucket
from gan_zero.zero.settings import Settings

# To ask whether our optimizer is its Muon, stage 3 would import that and with it torch's compiler, for seconds.
_WITHOUT_MUON = {"deepspeed.runtime.zero.muon.muon_optimizer": types.SimpleNamespace(MuonWithAuxAdam=types.NoneType)}


def _refuse(call: str, fix: str) -> NoReturn:
    raise RuntimeError(f"`engine.{call}` would treat all players as one, which trains a different model. {fix}")


class MergedOptimizer(torch.optim.Optimizer):
    """The players' groups, in buckets, each tagged with its `player`. The players' own optimizers do the arithmetic."""

    def __init__(self, buckets: list[Bucket]) -> None:
        super().__init__(
            [{"params": [s.deepspeed_param for s in b.slots], "player": b.player} for b in buckets], {"lr": 0.0}
        )

    def step(self, closure: Any = None) -> NoReturn:
        _refuse("optimizer.step", "Call `zero.optimizers[player].step()`.")


class Engine(deepspeed.DeepSpeedEngine):
    """An engine that lays out memory, and leaves the model's forward and the order of steps to the user."""

    def _broadcast_model(self) -> None:
        """Do nothing. We have broadcast the model already, with the buffers that DeepSpeed leaves out."""

    def _check_for_duplicates(self, optimizer: Any) -> None:
        """Do nothing. We have checked already, and DeepSpeed compares every pair of parameters."""

    def _do_optimizer_sanity_check(self, basic_optimizer: Any) -> str | None:
        """Return the kind of wrapper for the optimizer. DeepSpeed's own check would import its Muon, for seconds."""
        return ZERO_OPTIMIZATION if self.zero_optimization() else None

    def _configure_zero_optimizer(self, optimizer: Any) -> FlatOptimizer | PartitionedOptimizer:
        """Build our subclass of the stage's optimizer. Only the arguments that decide the layout are passed."""
        shared = {
            "timers": NoopTimer(),
            "dp_process_group": self.seq_data_parallel_group,
            "offload_optimizer_config": self.zero_offload_optimizer(),
        }
        if self.zero_optimization_stage() < 3:
            return FlatOptimizer(
                optimizer,
                self.param_names,
                optimizer_params=None,
                partition_grads=self.zero_optimization_stage() == 2,
                parameter_alignment=True,  # Matrix kernels slow down on unaligned weights.
                **shared,
            )
        with patched_items(sys.modules, **_WITHOUT_MUON):
            return PartitionedOptimizer(
                self.module,
                optimizer,
                self.param_names,
                ds_config=self.config,
                offload_param_config=self.zero_offload_param(),
                offload_ratio=1.0,  # If any of the optimizer is offloaded, all of it is.
                sub_group_size=2**62,  # A bucket is never split.
                **shared,
            )

    def _create_module_forward_pre_hook(self) -> None:
        return None

    def _create_module_forward_post_hook(self) -> None:
        return None

    def destroy(self) -> None:
        with accelerator_for(getattr(self, "device", torch.device("cpu"))):  # It synchronizes the current device.
            super().destroy()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("backward", "Call `zero.backward(loss)`.")

    def step(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("step", "Call `zero.optimizers[player].step()`.")

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("save_checkpoint", "Call `zero.save(path)`.")

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("load_checkpoint", "Call `zero.load(path)`.")


require_methods(
    deepspeed.DeepSpeedEngine,
    _broadcast_model="",
    _check_for_duplicates="optimizer",
    _do_optimizer_sanity_check="basic_optimizer",
    _configure_zero_optimizer="optimizer",
    _create_module_forward_pre_hook="",
    _create_module_forward_post_hook="",
)


def start_engine(
    model: nn.Module, buckets: list[Bucket], settings: Settings, group: Ranks, device: torch.device
) -> Engine:
    """Have DeepSpeed partition the buckets, and note in their slots what this rank was given."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(deepspeed_on(group, device))
        stack.enter_context(patched(deepspeed, DeepSpeedEngine=Engine))  # `initialize` has no argument for the class.
        stack.callback(debug_clear_module_and_param_names)  # These globals would keep the model alive.
        for param in (slot.deepspeed_param for bucket in buckets for slot in bucket.slots):
            # DeepSpeed leaves out what is frozen at this moment, and it could then never be trained.
            stack.callback(param.requires_grad_, param.requires_grad)
            param.requires_grad_(True)
        config = deepspeed_config(settings, device)
        engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=MergedOptimizer(buckets), config=config)
        if settings.stage:
            if settings.pin_memory and device.type == "cuda":
                optimizer.pin(device)
            optimizer.fill_slots(buckets, group.rank, separate_masters=settings.offload_optimizer)
    return engine
