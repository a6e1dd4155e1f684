"""Stock DeepSpeed: an engine for each player, and the usual recipe of one engine with one merged Adam."""

import logging
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from zero.contenders.loop import Run, Weights
from zero.workloads import PLAYERS, Step


def two_engines(run: Run, stage: int) -> Weights:
    workload = run.workload
    engines = {p: _engine(run, getattr(workload, p), workload.optimizer(p), stage) for p in PLAYERS}

    def update(step: Step, real: Tensor) -> None:
        _step(run, engines[step.player], step, real)

    run.loop(update)

    def weights() -> dict[str, Tensor]:
        found = {}
        for name, param in workload.named_parameters():
            with deepspeed.zero.GatheredParameters([param], enabled=stage == 3):
                found[name] = param.detach().to("cpu", copy=True)
        return found

    return weights


def merged_adam(run: Run) -> Weights:
    workload = run.workload
    groups = [{"params": list(getattr(workload, player).parameters())} for player in PLAYERS]
    engine = _engine(run, workload, torch.optim.Adam(groups, **workload.adam), 2)
    run.loop(lambda step, real: _step(run, engine, step, real))
    return workload.state_dict


def _step(run: Run, engine: Any, step: Step, real: Tensor) -> None:
    run.workload.train_only(step.player)
    engine.optimizer.clear_backward_seen_flag()  # What `engine.forward` would do; a loss calls two networks.
    engine.backward(run.workload.loss(step, real))
    engine.step()


def _engine(run: Run, model: nn.Module, optimizer: torch.optim.Optimizer, stage: int) -> Any:
    deepspeed.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Every contender gets the same gloo.
    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
    # The default buckets are hundreds of megabytes, whatever the model.
    bucket = min(max(sum(param.numel() for param in model.parameters()) // 8, 2**20), 2**25)
    zero = {"stage": stage, "reduce_bucket_size": bucket, "overlap_comm": run.device.type == "cuda"}
    if stage == 3:
        # Nothing stays whole, as with FSDP2 and with our stage 3, so that their peaks are comparable.
        zero |= {
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": bucket,
        }
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "steps_per_print": 2**62,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
