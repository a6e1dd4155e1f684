import math

import pytest
import torch
import torch.distributed as dist
from parity import assert_same_optimizer, assert_same_weights, build, check, every_device, every_stage, shard, train
from plain_torch import Pair, Plain, adam, alternate, batches, d_loss, g_loss, two_optimizers, update

import gan_zero


@every_stage
@every_device
def test_bf16_mixed(ranks, stage, device):
    ranks.on(device, 2).run(check, stage, device=device, autocast=torch.bfloat16, precision="bf16-mixed")


@every_stage
def test_float64(ranks, stage):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real.double(), z.double())

    ranks(2).run(check, stage, loop, lambda: Pair().double())


class PlainWithMasters(Plain):
    """bf16 weights, whose gradients are averaged in fp32 and applied to fp32 copies."""

    def __init__(self, model):
        self.masters = build(device=model.generator[0].bias.device)[0]
        self.masters.to(torch.bfloat16).float()
        super().__init__(model.to(torch.bfloat16), two_optimizers(self.masters))

    def update(self, player, loss):
        pairs = list(
            zip(getattr(self.model, player).parameters(), getattr(self.masters, player).parameters(), strict=True)
        )
        for gradient, (_, master) in zip(torch.autograd.grad(loss(), [p for p, _ in pairs]), pairs, strict=True):
            dist.all_reduce(total := gradient.float())
            master.grad = total / dist.get_world_size()
        self.optimizers[player].step()
        for p, master in pairs:
            p.data.copy_(master)


@every_stage
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("offload", [False, True])
@every_device
def test_bf16_true_keeps_fp32_masters(ranks, size, stage, offload, device):
    def job():
        plain_model, _ = build(device=device)
        plain = PlainWithMasters(plain_model)
        options = {"offload_optimizer": offload and stage > 0, "offload_parameters": offload and stage == 3}
        zero, model = shard(stage, precision="bf16-true", device=device, **options)
        for index, batch in enumerate(batches(device=device)):
            real, z = (tensor.bfloat16() for tensor in batch)
            plain.update("discriminator", lambda real=real, z=z: d_loss(plain_model, real, plain_model.generator(z)))
            plain.update("generator", lambda z=z: g_loss(plain_model, plain_model.generator(z)))
            alternate(zero, model, index, real, z)
            for edited in (model, plain_model, plain.masters):  # The other elements keep their extra precision.
                edited.generator[0].weight.data[0] = 0.25
        assert_same_weights(model, plain_model, rtol=0, atol=0)
        for name, optimizer in plain.optimizers.items():
            assert_same_optimizer(zero.optimizers[name], optimizer)

    ranks.on(device, size).run(job)


class PlainWithScalers(Plain):
    def __init__(self, model, optimizers, shared):
        super().__init__(model, optimizers, torch.float16)
        self.device = model.generator[0].bias.device.type
        scaler = torch.amp.GradScaler(self.device)
        self.scalers = {name: scaler if shared else torch.amp.GradScaler(self.device) for name in optimizers}

    def update(self, player, loss, clip):
        scaler = self.scalers[player]
        with self.phase(player) as optimizer:
            self.backward(scaler.scale(loss(lambda out, x: self.grad(scaler, out, x)).float()))
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_value_(getattr(self.model, player).parameters(), clip)
        scaler.step(optimizer)
        scaler.update()

    def grad(self, scaler, output, x):
        with torch.autocast(self.device, enabled=False):
            (scaled,) = torch.autograd.grad(scaler.scale(output.float().sum()), x, create_graph=True)
        return (scaled / scaler.get_scale(),)


def fp16_losses(model, index, real, z):
    def critic(grad):
        x = real.clone().requires_grad_()
        penalty = grad(0.1 * model.discriminator(x), x)[0].square().sum(1).mean()
        overflow = 1e6 if index == 3 and dist.get_rank() == dist.get_world_size() - 1 else 1
        return (d_loss(model, real, model.generator(z)).float() + 100 * penalty) * overflow

    return {"discriminator": critic, "generator": lambda grad: g_loss(model, model.generator(z))}


@every_stage
@pytest.mark.parametrize("size", [1, 2])
@every_device
def test_fp16_overflow_on_one_rank_skips_that_player_on_all(ranks, size, stage, device):
    def job():
        plain_model, optimizers = build(device=device)
        plain = PlainWithScalers(plain_model, optimizers, shared=False)
        zero, model = shard(stage, precision="16-mixed", device=device)
        for index, (real, z) in enumerate(batches(6, device=device)):
            for player, loss in fp16_losses(plain_model, index, real, z).items():
                plain.update(player, loss, clip=0.05)
            for player, loss in fp16_losses(model, index, real, z).items():
                with zero.phase(player) as optimizer:
                    zero.backward(loss(zero.grad))
                    optimizer.clip_grad_value_(0.05)  # It must not hide the overflow.
                    optimizer.step()
        assert_same_weights(model, plain_model)
        for name, optimizer in optimizers.items():
            assert_same_optimizer(zero.optimizers[name], optimizer)
            assert zero.optimizers[name].skipped_steps == math.log2(2**16 / plain.scalers[name].get_scale())
        assert zero.optimizers["discriminator"].skipped_steps > zero.optimizers["generator"].skipped_steps

    ranks.on(device, size).run(job)


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, True), (3, False), (3, True)])
@pytest.mark.parametrize("fused", [False, True])
@every_device
def test_a_users_own_scaler_skips_and_unscales(ranks, stage, offload, fused, device):
    def loop(run, model, index, real, z):
        scaler = vars(run).setdefault("own_scaler", torch.amp.GradScaler(device, 256.0, growth_interval=2))
        overflow = math.inf if index == 1 and dist.get_rank() == 1 else 1
        with run.phase("discriminator") as optimizer:
            run.backward(scaler.scale(d_loss(model, real, model.generator(z)) * overflow))
            scaler.step(optimizer)
        with run.phase("generator") as optimizer:
            run.backward(scaler.scale(g_loss(model, model.generator(z))))
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    def optimizers(model):
        return {name: adam(network.parameters(), fused=fused) for name, network in model.named_children()}

    ranks.on(device, 2).run(check, stage, loop, optimizers=optimizers, device=device, offload_optimizer=offload)


@every_stage
def test_fp16_gradients_stay_true_when_the_scale_changes_between_backwards(ranks, stage):
    def loop(run, model, index, real, z):
        # In fp32, so that scaling by powers of two is exact. The overflow halves the scale under D's pending gradient.
        run.backward(model.discriminator(real).mean())
        if not isinstance(run, Plain):
            run.backward(model.generator(z).sum() * math.inf)
            run.optimizers["generator"].step()
        run.backward(d_loss(model, real, model.generator(z)))
        seen = model.discriminator[0].bias.grad.clone()
        run.optimizers["discriminator"].step()
        model.zero_grad()
        return seen

    ranks(2).run(check, stage, loop, precision="16-mixed")


@every_stage
def test_a_manual_loop_treats_nan_as_torch_does(ranks, stage):
    def job():
        zero, model = shard(stage)
        update(zero, "generator", lambda: model.generator(batches()[0][1]).sum() * math.nan)
        assert model.generator[0].weight.isnan().all()

    ranks(2).run(job)


def test_a_model_built_into_shards_takes_its_precision(ranks):
    def job():
        expected = build()[0].bfloat16()
        torch.manual_seed(0)
        with gan_zero.GANZero.init_sharded("cpu"):
            model = Pair()
        zero = gan_zero.GANZero(model, two_optimizers(model), stage=3, precision="bf16-true")
        assert_same_weights(model, expected, rtol=0, atol=0)
        train(
            zero, model, lambda run, model, index, real, z: alternate(run, model, index, real.bfloat16(), z.bfloat16())
        )
        assert {state["exp_avg"].dtype for state in zero.optimizers["generator"].state.values()} == {torch.float32}

    ranks(2).run(job)
