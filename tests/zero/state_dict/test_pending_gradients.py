"""A checkpoint holds the gradients that no step has used yet."""

import pytest
import torch
import torch.distributed as dist
from parity import assert_same_weights, build, every_device, shard
from plain_torch import Plain, batches, d_loss, g_loss


def micro_batches(run, model, indices, device, dtype=torch.float32):
    """The generator accumulates three backwards. Each leaves gradients in the discriminator, which that clears."""
    generator, discriminator = run.optimizers["generator"], run.optimizers["discriminator"]
    for index in indices:
        real, z = (each.to(dtype) for each in batches(6, device=device)[index])
        discriminator.zero_grad()
        run.backward(d_loss(model, real, model.generator(z)))
        discriminator.step()
        discriminator.zero_grad()
        run.backward(g_loss(model, model.generator(z)))
        if index % 3 == 2:
            generator.step()
            generator.zero_grad()


@every_device
@pytest.mark.parametrize(
    ("size", "saving", "loading"),
    [
        (1, {"stage": 2}, {"stage": 3}),
        (2, {"stage": 0}, {"stage": 2, "offload_optimizer": True}),
        (2, {"stage": 1}, {"stage": 3}),
        (2, {"stage": 3, "offload_optimizer": True}, {"stage": 0}),
        (2, {"stage": 2, "shard_size": 1}, {"stage": 1}),
    ],
    ids=str,
)
def test_an_accumulation_resumes_as_if_it_had_not_been_interrupted(ranks, tmp_path, device, size, saving, loading):
    def job():
        plain_model, optimizers = build(device=device)
        micro_batches(Plain(plain_model, optimizers), plain_model, range(6), device)
        zero, model = shard(device=device, **saving)
        micro_batches(zero, model, range(5), device)
        zero.save(tmp_path / "middle")
        micro_batches(zero, model, [5], device)
        assert_same_weights(model, plain_model)
        zero, model = shard(device=device, **loading)
        zero.load(tmp_path / "middle")
        micro_batches(zero, model, [5], device)
        assert_same_weights(model, plain_model)

    ranks.on(device, size).run(job)


def test_fp32_sums_of_bf16_gradients_resume_bit_for_bit(ranks, tmp_path):
    def job():
        zero, unbroken = shard(2, precision="bf16-true")
        micro_batches(zero, unbroken, range(2), "cpu", torch.bfloat16)
        zero.save(tmp_path / "middle")
        micro_batches(zero, unbroken, range(2, 6), "cpu", torch.bfloat16)
        expected = zero.optimizers["generator"].state_dict()["state"]
        zero, model = shard(2, precision="bf16-true")
        zero.load(tmp_path / "middle")
        micro_batches(zero, model, range(2, 6), "cpu", torch.bfloat16)
        torch.testing.assert_close(zero.optimizers["generator"].state_dict()["state"], expected, rtol=0, atol=0)

    ranks(3).run(job)


def test_a_gradient_that_one_rank_has_assigned_is_saved_as_its_mean(ranks, tmp_path):
    def job():
        zero, model = shard(2)
        if dist.get_rank() == 1:
            model.generator[0].bias.grad = torch.ones(13)
        zero.save(tmp_path / "saved")
        zero, model = shard(2)
        zero.load(tmp_path / "saved")
        assert model.generator[0].weight.grad is None
        torch.testing.assert_close(model.generator[0].bias.grad.clone(), torch.full((13,), 0.5))

    ranks(2).run(job)
