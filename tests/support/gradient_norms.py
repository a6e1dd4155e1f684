"""The ways in which trainers spell the norms of a network's gradients."""

import torch
from pytorch_lightning.utilities import grad_norm
from torch.nn.utils import get_total_norm


def every_norm(network):
    gradients = [p.grad for p in network.parameters() if p.grad is not None]
    assert gradients
    each = [
        [
            g.norm(),
            g.data.norm(2),
            g.detach().norm(),
            torch.norm(g),
            torch.norm(g.detach(), p=2),
            torch.linalg.norm(g),
            (g**2).sum(),
            (g * g).sum().sqrt(),
            g.pow(2).mean(),
            g.abs().square().sum(),
            g.flatten().double().norm().float(),
            g.detach().cpu().norm(),
            torch.tensor((g.detach().data.norm(p=2) / g.numel()).item()),  # diffusers' `log_grad_norm`.
        ]
        for g in gradients
    ]
    totals = get_total_norm(gradients), get_total_norm(gradients, foreach=True), torch._foreach_norm(gradients)
    return each, totals, torch.cat([g.reshape(-1) for g in gradients]).norm(), grad_norm(network, 2)
