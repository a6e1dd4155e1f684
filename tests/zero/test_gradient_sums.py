"""Under "bf16-true", gradients are summed in fp32, over the ranks and over micro-batches."""

import pytest
import torch
import torch.distributed as dist
from parity import every_device, every_stage
from torch import nn

import gan_zero
from gan_zero.core import state_of


def gradient_applied(stage, device, terms, between=lambda weight: None, average_now=True, **options):
    """The fp32 gradient that the optimizer gets, after one backward for each of the terms."""
    model = nn.Linear(16, 1, bias=False).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    zero = gan_zero.GANZero(model, {"only": optimizer}, stage=stage, precision="bf16-true", **options)
    for term in terms:
        loss = model(torch.full((16,), term, dtype=torch.bfloat16, device=device)).sum()
        state_of(zero).backward(
            loss, lambda scaled: scaled.backward(), average_now=average_now
        )  # As a schedule calls it.
        between(model.weight)
    optimizer.clip_grad_value_(1000)
    optimizer.step()
    (value,) = optimizer.state_dict()["state"][0]["momentum_buffer"].unique().tolist()
    zero.close()
    return value


@every_stage
@pytest.mark.parametrize("size", [1, 2])
@every_device
def test_terms_that_bf16_would_lose_are_kept(ranks, size, stage, device):
    def job():
        terms = [256, 1, 1, 1] if dist.get_rank() == 0 else [0.25] * 4  # In bf16, 256 + 1 is 256.
        expected = (259 + (size - 1)) / size
        assert gradient_applied(stage, device, terms) == expected
        assert gradient_applied(stage, device, terms, average_now=False, offload_optimizer=stage > 0) == expected
        assert gradient_applied(stage, device, terms[:1], shard_size=1) == (256 + 0.25 * (size - 1)) / size

    ranks.on(device, size).run(job)


@pytest.mark.parametrize("stage", [0, 1])
def test_an_edit_between_backwards_replaces_the_sum(ranks, stage):
    def halve(weight):
        weight.grad.data.mul_(0.5)

    assert ranks(2).run(gradient_applied, stage, "cpu", [8, 4, 2], halve) == [3, 3]


@pytest.mark.parametrize(("stage", "shard_size"), [(0, None), (2, 1)])
@every_device
def test_communication_data_type_chooses_bf16(ranks, stage, shard_size, device):
    def job():
        terms, config = [1 if dist.get_rank() else 256], {"communication_data_type": "bf16"}
        return gradient_applied(stage, device, terms, shard_size=shard_size, deepspeed_config=config)

    assert ranks.on(device, 2).run(job) == [128, 128]


@pytest.mark.parametrize("graphed", [False, True])
@every_device
def test_a_schedules_micro_batches_are_summed_in_fp32(ranks, graphed, device):
    def job():
        model = nn.Linear(1, 1, bias=False).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.5, dampening=0.5)  # A constant's average.
        zero = gan_zero.GANZero({"only": model}, {"only": optimizer}, stage=1, precision="bf16-true")
        schedule = {"phases": [{"name": "only", "micro_batches": 8, "cuda_graph": graphed}]}
        losses = {"only": lambda batch: model(batch).mean()}
        batch = torch.tensor([[256.0], [1], [1], [1], [1], [1], [1], [0]], dtype=torch.bfloat16, device=device)
        for _ in range(5):
            zero.run(schedule, losses, batch)
        return optimizer.state_dict()["state"][0]["momentum_buffer"].item()

    assert ranks.on(device, 1).run(job) == [262 / 8]
