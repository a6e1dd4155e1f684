"""The distillation of `examples/distill` as a plain PyTorch loop. It imports neither gan_zero nor the example."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers import UNet2DModel
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

ADAM = functools.partial(torch.optim.Adam, lr=1e-5, betas=(0.0, 0.99))


class Critic(nn.Module):
    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet, width = unet, unet.config.block_out_channels[-1]
        pool = nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.head = nn.Sequential(nn.Conv2d(width, width, 3, 2, 1), nn.GroupNorm(1, width), *pool, nn.Linear(width, 1))

    def forward(self, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        with self.unet.mid_block.register_forward_hook(lambda *args: seen.append(args[2])):
            return self.unet(x, t).sample, self.head(seen[0])


def build(load: Callable[[], UNet2DModel], lora: int = 0) -> nn.ModuleDict:
    def trainable() -> nn.Module:
        unet = load()
        layers = [name for name, layer in unet.named_modules() if type(layer) in (nn.Conv2d, nn.Linear)]
        return get_peft_model(unet, LoraConfig(r=lora, lora_alpha=lora, target_modules=layers)) if lora else unet

    torch.manual_seed(0)
    networks = {"teacher": load().requires_grad_(False), "student": trainable(), "critic": Critic(trainable())}
    return nn.ModuleDict(networks)


def shard(networks: nn.ModuleDict, device: torch.device) -> None:
    """FSDP2, with each network as a root, and a unit for each residual or attention block."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for network in networks.values():
        blocks = [each for each in network.modules() if type(each).__name__ in ("ResnetBlock2D", "Attention")]
        for unit in [*blocks, network]:
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)


def train(
    networks: Any,
    scheduler: Any,
    timestep: int,
    batches: Iterable[Tensor],
    make_optimizer: Callable[..., torch.optim.Optimizer] = ADAM,
    gan_weight: float = 3e-3,
    sharded: bool = False,
) -> dict[str, torch.optim.Optimizer]:
    """One step for each batch of real images, on a schedule of 1,000 timesteps."""
    trained = {name: [p for p in networks[name].parameters() if p.requires_grad] for name in ("student", "critic")}
    optimizers = {name: make_optimizer(weights) for name, weights in trained.items()}
    kind = scheduler.config.prediction_type

    def denoised(output: Tensor, x: Tensor, t: Tensor) -> Tensor:
        signal = scheduler.alphas_cumprod.to(x.device)[t][:, None, None, None]
        if kind == "v_prediction":
            return signal.sqrt() * x - (1 - signal).sqrt() * output
        return output if kind == "sample" else (x - (1 - signal).sqrt() * output) / signal.sqrt()

    def generate(like: Tensor) -> Tensor:
        z, t = torch.randn_like(like), torch.tensor([timestep] * len(like), device=like.device)
        return denoised(networks.student(z, t).sample, z, t)

    def noised(x: Tensor, low: int = 0, high: int = 1000) -> tuple[Tensor, Tensor, Tensor]:
        t, noise = torch.randint(low, high, (len(x),), device=x.device), torch.randn_like(x)
        return scheduler.add_noise(x, noise, t), t, noise

    def judged(logit: Tensor, label: float) -> Tensor:
        return gan_weight * F.binary_cross_entropy_with_logits(logit, torch.full_like(logit, label))

    def update(name: str) -> None:
        for weight in () if sharded else trained[name]:
            dist.all_reduce(weight.grad.div_(dist.get_world_size()))
        nn.utils.clip_grad_norm_(trained[name], 10.0)
        optimizers[name].step()
        optimizers[name].zero_grad()

    torch.manual_seed(1 + dist.get_rank())
    for step, real in enumerate(batches):
        with torch.no_grad():
            fake = generate(real)
        x, t, noise = noised(fake)
        output, logit = networks.critic(x, t)
        targets = {"epsilon": noise, "sample": fake, "v_prediction": scheduler.get_velocity(fake, noise, t)}
        ((output - targets[kind]).square().mean() + judged(logit, 0.0)).backward()
        judged(networks.critic(*noised(real)[:2])[1], 1.0).backward()
        update("critic")
        if step % 5:
            continue

        for weight in trained["critic"]:
            weight.requires_grad_(False)
        fake = generate(real)
        x, t, _ = noised(fake, 20, 980)
        output, logit = networks.critic(x, t)
        with torch.no_grad():
            wanted = denoised(networks.teacher(x, t).sample, x, t)
            slope = (denoised(output, x, t) - wanted) / (fake - wanted).abs().flatten(1).mean(1)[:, None, None, None]
        ((slope * fake).mean() + judged(logit, 1.0)).backward()
        update("student")
        for weight in trained["critic"]:
            weight.requires_grad_(True)
    return optimizers
