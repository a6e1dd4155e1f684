"""Under autocast, most of a real model travels in half precision at stage 3, and the result is the same."""

import peft
import pytest
import torch
import torch.distributed as dist
from hf_models import llama, loss_of, unet
from parity import assert_same_weights, build, shard
from plain_torch import Plain
from stage3_meters import watching_gathers
from torch import nn

pytestmark = pytest.mark.slow


def networks():
    image = unet()
    image.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "conv_out"], init_lora_weights=False))
    return nn.ModuleDict({"image": image, "text": llama()})


def optimizers(model):
    return {
        name: torch.optim.SGD([param for param in network.parameters() if param.requires_grad], lr=0.125)
        for name, network in model.items()
    }


def train(run, model):
    for step in range(3):
        for name, network in model.items():
            with torch.autocast("cpu", torch.bfloat16):  # With the cache, as accelerate and Lightning have it.
                loss = loss_of(network, 10 * step + dist.get_rank())
            run.backward(loss)
            run.optimizers[name].step()
            run.optimizers[name].zero_grad()


def test_diffusers_transformers_and_peft(ranks):
    def job():
        plain_model, plain_optimizers = build(networks, optimizers)
        train(Plain(plain_model, plain_optimizers), plain_model)
        zero, model = shard(3, networks, optimizers, deepspeed_config=None)
        with watching_gathers() as gathers:
            train(zero, model)
        assert gathers.bytes < 0.55 * sum(model.get_parameter(name).nbytes for name in gathers)
        assert_same_weights(model, plain_model, rtol=0, atol=0)

    ranks(2).run(job, timeout=120)
