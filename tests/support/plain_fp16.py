"""The reference for "16-true": fp16 weights and fp32 masters in plain torch, scaled by DeepSpeed's own scaler."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed.runtime.fp16 import loss_scaler
from deepspeed.runtime.precision_config import DeepSpeedFP16Config
from plain_torch import d_loss, g_loss

FP16 = {"enabled": True, "initial_scale_power": 26, "loss_scale_window": 2, "hysteresis": 2}
TINY = 2.0**-14  # Of the losses. Without a scale, most gradients would underflow in fp16.


def deepspeeds_scaler(section):
    config = DeepSpeedFP16Config(**section)
    dynamic = config.dynamic_loss_scale_args()
    return loss_scaler.CreateLossScaler(torch.half, config.loss_scale, not config.loss_scale, dynamic)


def update_scale(scaler, overflowed):
    with mock.patch.object(loss_scaler, "dist"), mock.patch.object(loss_scaler, "log_dist"):  # They only log.
        scaler.update_scale(overflowed)


def tiny_optimizers(model):
    return {
        "generator": torch.optim.Adam(model.generator.parameters(), 1e-2, (0.5, 0.99), eps=1e-3 * TINY),
        "discriminator": torch.optim.SGD(model.discriminator.parameters(), 0.05 / TINY, momentum=0.9),
    }


def tiny_loss(model, player, real, z, index):
    """The discriminator's overflows on the last rank, in iterations 1 and 2."""
    fake = model.generator(z.half())
    if player == "generator":
        return g_loss(model, fake).float() * TINY
    overflows = index in (1, 2) and dist.get_rank() == dist.get_world_size() - 1
    return d_loss(model, real.half(), fake).float() * (1.0 if overflows else TINY)


class PlainFp16:
    def __init__(self, model, section=FP16, max_norm=None, optimizers=tiny_optimizers):
        self.model, self.max_norm = model.half(), max_norm
        self.masters = copy.deepcopy(model).float()
        self.optimizers = optimizers(self.masters)
        self.scalers = {name: deepspeeds_scaler(section) for name in self.optimizers}
        self.skipped = dict.fromkeys(self.optimizers, 0)

    def update(self, player, losses):
        weights, masters = (list(getattr(each, player).parameters()) for each in (self.model, self.masters))
        scale = self.scalers[player].loss_scale
        each_loss = [torch.autograd.grad(loss * scale, weights) for loss in losses]
        for master, *gradients in zip(masters, *each_loss, strict=True):
            dist.all_reduce(total := sum(gradient.float() / scale for gradient in gradients))
            master.grad = total / dist.get_world_size()
        update_scale(self.scalers[player], overflowed := not all(master.grad.isfinite().all() for master in masters))
        self.skipped[player] += overflowed
        if not overflowed:
            if self.max_norm:
                assert torch.nn.utils.clip_grad_norm_(masters, self.max_norm) > self.max_norm
            self.optimizers[player].step()
            for weight, master in zip(weights, masters, strict=True):
                weight.data.copy_(master)

    def train(self, batches, parts=1):
        for index, (real, z) in enumerate(batches):
            for player in ("discriminator", "generator"):
                halves = zip(real.chunk(parts), z.chunk(parts), strict=True)
                self.update(player, [tiny_loss(self.model, player, *half, index) for half in halves])
        assert self.skipped == {"generator": 0, "discriminator": 2}
        return self
