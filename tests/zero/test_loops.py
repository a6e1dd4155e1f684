"""The kinds of adversarial loop that people write, each against plain torch."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity import check, every_device, every_stage
from plain_torch import LATENT, WIDTH, Pair, adam, alternate, d_loss, g_loss, mlp, sgd, update
from torch import nn
from torch.utils.checkpoint import checkpoint


@every_stage
@pytest.mark.parametrize("size", [1, 2, 3])
def test_alternating_updates(ranks, size, stage):
    ranks(size).run(check, stage)


@every_stage
def test_default_bucket_and_window_sizes(ranks, stage):
    ranks(2).run(check, stage, deepspeed_config=None)


@pytest.mark.gpu
@every_stage
@pytest.mark.parametrize("offload", [False, True])
def test_penalties_on_cuda(ranks, stage, offload):
    options = {"offload_optimizer": offload and stage > 0, "offload_parameters": offload and stage == 3}
    ranks(2, backend="nccl").run(check, stage, with_penalties, device="cuda", **options)


@pytest.mark.gpu
@every_stage
def test_two_gloo_ranks_on_cuda(ranks, stage):
    ranks(2, device="cuda").run(check, stage, with_penalties, device="cuda")


def with_penalties(run, model, index, real, z):
    def r1():
        x = real.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model.discriminator(x).sum(), x, create_graph=True)
        return 5 * slope.square().sum(1).mean()

    def path_length():
        w = z.detach().requires_grad_()
        (slope,) = torch.autograd.grad((model.generator(w) * real).sum(), w, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    alternate(run, model, index, real, z)
    if index % 3 == 0:
        update(run, "discriminator", r1)
    if index % 2 == 0:
        update(run, "generator", path_length)


@every_stage
@pytest.mark.parametrize("size", [1, 2, 3])
def test_double_backward(ranks, size, stage):
    def both_adam(model):  # The last biases get no gradient from a penalty, so their step counts fall behind.
        return {name: adam(network.parameters()) for name, network in model.named_children()}

    ranks(size).run(check, stage, with_penalties, optimizers=both_adam, count=7)


@every_stage
def test_gradient_penalty_within_the_main_loss(ranks, stage):
    def loop(run, model, index, real, z):
        def critic_loss():
            fake = model.generator(z)
            mixed = (0.3 * real + 0.7 * fake).requires_grad_()
            (slope,) = torch.autograd.grad(model.discriminator(mixed).sum(), mixed, create_graph=True)
            return d_loss(model, real, fake) + (slope.norm(dim=1) - 1).square().mean()

        update(run, "discriminator", critic_loss)
        update(run, "generator", lambda: g_loss(model, model.generator(z)))

    ranks(2).run(check, stage, loop)


@every_stage
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("clear", ["optimizer", "module"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_shared_forward_with_stray_gradients(ranks, size, stage, clear, set_to_none):
    def loop(run, model, index, real, z):
        fake = model.generator(z)
        losses = {"discriminator": lambda: d_loss(model, real, fake), "generator": lambda: g_loss(model, fake)}
        for name, loss in losses.items():
            (run.optimizers[name] if clear == "optimizer" else getattr(model, name)).zero_grad(set_to_none)
            run.backward(loss())
            run.optimizers[name].step()

    ranks(size).run(check, stage, loop)


@every_stage
def test_stray_gradients_that_are_not_cleared_count(ranks, stage):
    def loop(run, model, index, real, z):
        for name in ("generator", "discriminator"):
            fake = model.generator(z)
            run.backward(g_loss(model, fake) if name == "generator" else d_loss(model, real, fake))
            run.optimizers[name].step()
            run.optimizers[name].zero_grad()

    ranks(2).run(check, stage, loop)


@every_stage
def test_several_backwards_per_step(ranks, stage):
    def loop(run, model, index, real, z):
        fake = model.generator(z)
        run.backward(fake.square().mean(), retain_graph=True)
        run.backward(F.l1_loss(fake, real))
        run.backward(d_loss(model, real, fake))
        for name, every in (("discriminator", 1), ("generator", 3)):
            if index % every == every - 1:
                run.optimizers[name].step()
                run.optimizers[name].zero_grad()

    ranks(3).run(check, stage, loop, count=6)


@every_stage
def test_one_backward_feeds_three_players(ranks, stage):
    def model():
        return Pair(encoder=mlp(WIDTH, 6, LATENT))

    def optimizers(model):
        return {name: (sgd if name == "encoder" else adam)(net.parameters()) for name, net in model.named_children()}

    def loop(run, model, index, real, z):
        model.zero_grad()
        copy = model.generator(model.encoder(real))
        run.backward(F.mse_loss(copy, real) + g_loss(model, copy))
        for optimizer in list(run.optimizers.values())[:: 1 if index % 2 else -1]:
            optimizer.step()

    ranks(2).run(check, stage, loop, model, optimizers)


@every_stage
def test_backward_into_chosen_inputs(ranks, stage):
    def loop(run, model, index, real, z):
        model.zero_grad()
        score = model.discriminator(model.generator(z)).mean()
        run.backward(-score, inputs=list(model.generator.parameters()), retain_graph=True)
        run.backward(score, inputs=list(model.discriminator.parameters()))
        for optimizer in run.optimizers.values():
            optimizer.step()

    ranks(2).run(check, stage, loop)


@every_stage
def test_frozen_at_the_start_and_thawed_later(ranks, stage):
    def model():
        pair = Pair()
        pair.discriminator[0].requires_grad_(False)
        pair.generator.requires_grad_(False)
        return pair

    def loop(run, model, index, real, z):
        model.generator.requires_grad_(True)
        model.discriminator[0].requires_grad_(index >= 2)
        model.discriminator[2].bias.requires_grad_(index != 3)
        alternate(run, model, index, real, z)

    ranks(2).run(check, stage, loop, model)


@every_stage
def test_tied_parameters(ranks, stage):
    def model():
        pair = Pair(generator=mlp(LATENT, WIDTH, WIDTH, WIDTH))
        pair.generator[4].weight = pair.generator[2].weight
        return pair

    ranks(3).run(check, stage, model=model)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(LATENT, WIDTH)
        self.branches = nn.ModuleList(mlp(WIDTH, 12, WIDTH) for _ in range(3))
        self.empty = nn.Parameter(torch.zeros(0))
        self.chosen = [0]

    def forward(self, z):
        x = self.trunk(z)
        for index in self.chosen:
            x = x + self.branches[index](x)
        return x


@every_stage
def test_parameters_unused_on_some_steps(ranks, stage):
    def loop(run, model, index, real, z):
        model.generator.chosen = [[0], [1, 0], [], [0], [1]][index]
        alternate(run, model, index, real, z)

    ranks(2).run(check, stage, loop, lambda: Pair(Branches()))


@every_stage
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_reach_different_parameters(ranks, size, stage):
    def loop(run, model, index, real, z):
        model.generator.chosen = [[0], [1, 0], [], [2, 1], [1]][(index + dist.get_rank()) % 5]
        alternate(run, model, index, real, z)

    ranks(size).run(check, stage, loop, lambda: Pair(Branches()))


@every_stage
def test_parameters_in_no_optimizer_and_probes_of_a_weight(ranks, stage):
    def model():
        return Pair(perceptual=mlp(WIDTH, 7).requires_grad_(False), log_variance=nn.Parameter(torch.tensor(0.3)))

    def loop(run, model, index, real, z):
        update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)))
        run.optimizers["generator"].zero_grad()
        fake, last = model.generator(z), model.generator[-1].weight
        content = (model.perceptual(fake) - model.perceptual(real)).square().mean() / model.log_variance.exp()
        adversarial = g_loss(model, fake)
        norms = [torch.autograd.grad(loss, last, retain_graph=True)[0].norm() for loss in (content, adversarial)]
        run.backward(content + (norms[0] / norms[1]).detach() * adversarial)
        run.optimizers["generator"].step()
        return model.log_variance.grad.clone()

    ranks(2).run(check, stage, loop, model)


@every_stage
def test_penalty_on_gradients_of_weights(ranks, stage):
    def loop(run, model, index, real, z):
        def loss():
            plain = d_loss(model, real, model.generator(z))
            gradients = torch.autograd.grad(plain, list(model.discriminator.parameters()), create_graph=True)
            return plain + sum(gradient.square().sum() for gradient in gradients)

        update(run, "discriminator", loss)

    ranks(2).run(check, stage, loop)


@every_stage
@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize("parametrized", [False, True])
def test_weight_norm_and_spectral_norm(ranks, stage, kind, parametrized):
    def model():
        wrap = getattr(nn.utils.parametrizations if parametrized else nn.utils, kind)
        return Pair(mlp(LATENT, 13, WIDTH, wrap=wrap), mlp(WIDTH, 17, 1, wrap=wrap))

    ranks(2).run(check, stage, model=model)


@every_stage
def test_batch_norm(ranks, stage):
    def model():
        return Pair(nn.Sequential(nn.Linear(LATENT, 11, bias=False), nn.BatchNorm1d(11), mlp(11, WIDTH)))

    ranks(2).run(check, stage, model=model)


class NormOverRanks(nn.Module):
    """Collectives in forward and backward, as in `SyncBatchNorm`, which itself runs on GPUs only."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        from torch.distributed.nn.functional import all_reduce

        mean, square = all_reduce(torch.stack([x.mean(0), x.square().mean(0)])) / dist.get_world_size()
        return (x - mean) * (square - mean.square() + 0.1).rsqrt() * self.weight


@every_stage
@every_device
def test_batch_norm_across_ranks(ranks, stage, device):
    def model():
        norm = NormOverRanks if device == "cpu" else nn.SyncBatchNorm
        return Pair(nn.Sequential(nn.Linear(LATENT, 31, bias=False), norm(31), mlp(31, 11, WIDTH), norm(WIDTH)))

    ranks.on(device, 2).run(check, stage, model=model, device=device)


@every_stage
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("segments", [1, 3])
def test_activation_checkpointing_of_a_network_that_runs_twice(ranks, stage, reentrant, segments):
    def loop(run, model, index, real, z):
        def score(x):
            x = x if x.requires_grad else x.detach().requires_grad_()
            layers = model.discriminator
            for part in [layers] if segments == 1 else [layers[:2], layers[2:4], layers[4:]]:
                x = checkpoint(part, x, use_reentrant=reentrant)
            return x

        update(run, "discriminator", lambda: (score(model.generator(z)) - score(real)).tanh().mean())
        update(run, "generator", lambda: -score(model.generator(z)).tanh().mean())

    ranks(2).run(check, stage, loop)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


class Reaching(nn.Module):
    """Uses weights in every way but a plain call of their module."""

    def __init__(self):
        super().__init__()
        self.first, self.codebook = nn.Linear(LATENT, 8), nn.Embedding(WIDTH, 8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.recurrent = nn.GRU(8, 8)
        self.gains = nn.ParameterList(torch.rand(WIDTH) + 0.5 for _ in range(2))
        self.constant = nn.Parameter(torch.randn(8))

    def forward(self, z):
        x = F.linear(z, self.first.weight, self.first.bias) + self.constant.expand(len(z), -1)
        x = checkpoint(lambda x: x * self.constant, x, use_reentrant=False)
        x = self.recurrent(x + self.attention(x, x, x)[0])[0] @ self.codebook.weight.t()
        return Scaled.apply(x, self.gains[0]) * torch.stack(list(self.gains)).mean(0)


@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_parameters_read_outside_their_modules_forward(ranks, size, stage):
    def loop(run, model, index, real, z):
        fake = model.generator(z)
        decay = sum(p.square().sum() for p in model.generator.parameters())
        update(run, "discriminator", lambda: d_loss(model, real, fake))
        update(run, "generator", lambda: g_loss(model, fake) + 0.01 * decay)

    ranks(size).run(check, stage, loop, lambda: Pair(Reaching()), offload_parameters=size == 1 and stage == 3)


@every_stage
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_frozen_network(ranks, stage):
    def loop(run, model, index, real, z):
        update(run, "generator", lambda: model.features(model.generator(z)).square().mean())

    ranks(2).run(check, stage, loop, lambda: Pair(features=torch.jit.script(mlp(WIDTH, 7, 3).requires_grad_(False))))


@every_stage
def test_more_ranks_than_elements(ranks, stage):
    def loop(run, model, index, real, z):
        with run.phase("gain") as optimizer:
            run.backward((model.gain * real - 1).square().mean())
            optimizer.step()

    def optimizers(model):
        return {"gain": adam([model.gain])}

    ranks(3).run(check, stage, loop, lambda: Pair(gain=nn.Parameter(torch.tensor(2.0))), optimizers)


@every_stage
def test_thousands_of_parameters(ranks, stage):
    """Their masks no longer fit in one message."""

    def loop(run, model, index, real, z):
        update(run, "many", lambda: torch.stack(list(model.many)[990 + index :]).sum(0).dot(real[0, :2]))

    def model():
        return Pair(many=nn.ParameterList(torch.ones(2) for _ in range(1000)))

    config = {"zero_optimization": {"stage3_param_persistence_threshold": 2}}
    ranks(2).run(check, stage, loop, model, lambda m: {"many": sgd(m.many)}, count=2, deepspeed_config=config)


@every_stage
def test_backward_through_weights_that_a_step_has_changed_raises_as_in_torch(ranks, stage):
    def loop(run, model, index, real, z):
        late = g_loss(model, model.generator(z))
        update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            run.backward(late)

    ranks(2).run(check, stage, loop, count=2)


@pytest.mark.parametrize("reuse", [0, 300, 10**9])
@pytest.mark.parametrize("window", [0, 100, 10**9])
@pytest.mark.parametrize("persistent", [0, 20])
def test_every_prefetch_setting(ranks, reuse, window, persistent):
    sizes = {"max_reuse_distance": reuse, "prefetch_bucket_size": window, "param_persistence_threshold": persistent}
    config = {"zero_optimization": {f"stage3_{key}": value for key, value in sizes.items()}}
    ranks(2).run(check, 3, with_penalties, count=7, deepspeed_config=config)


@every_stage
def test_function_transforms(ranks, stage):
    def loop(run, model, index, real, z):
        def score(x):
            return model.discriminator(x).sum() * model.discriminator[0].bias[0]

        update(run, "discriminator", lambda: torch.func.grad(score)(real).square().sum())
        update(run, "generator", lambda: torch.func.jvp(model.generator, (z,), (z,))[1].square().mean())

    ranks(2).run(check, stage, loop)


class ReadsAChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(LATENT, 8), nn.Linear(8, WIDTH)

    def forward(self, z):
        return F.linear(self.first(z).tanh(), self.second.weight, self.second.bias)


@every_stage
def test_a_compiled_network(ranks, stage):
    ranks(2).run(check, stage, model=lambda: Pair(torch.compile(ReadsAChild(), backend="aot_eager")), count=2)
