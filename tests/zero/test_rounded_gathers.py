"""Stage 3 under autocast: weights that only autocast's layers use travel in half precision, and change no bit."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity import assert_same, assert_same_weights, build, every_device, shard
from plain_torch import Plain, sgd
from stage3_meters import sizes, watching_agreements, watching_gathers
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import gan_zero

EXACTLY = {"rtol": 0, "atol": 0}


class Scaled(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * 1.7, self.bias)


class Network(nn.Module):
    """Those in `stock` are used by autocast's layers alone, and each of the others in some other way."""

    def __init__(self):
        super().__init__()
        self.stock = nn.Sequential(
            nn.Conv1d(4, 4, 3, padding="same", padding_mode="reflect"),
            nn.ConvTranspose1d(4, 4, 1),
            nn.Unflatten(2, (2, 4)),
            nn.Conv2d(4, 4, 3, padding="same").requires_grad_(False),
            nn.ConvTranspose2d(4, 4, 1, bias=False),
            nn.Unflatten(3, (2, 2)),
            nn.Conv3d(4, 4, 1),
            nn.ConvTranspose3d(4, 4, 1),
            nn.Flatten(2),
            nn.Linear(8, 8),
        )
        self.norm, self.scaled, self.table = nn.LayerNorm(8), Scaled(8, 8), nn.Embedding(8, 8)
        self.tied, self.hooked, self.read, self.outside = (nn.Linear(8, 8, bias=False) for _ in range(4))
        self.tied.weight = self.table.weight
        self.hooked.register_forward_hook(lambda layer, _, y: y + layer.weight.sum())

    def forward(self, x):
        x = self.stock(self.stock(x).float().tanh())
        x = self.tied(self.scaled(self.norm(x.float()))) + self.table(torch.arange(4, device=x.device))
        x = self.read(self.hooked(x)) + self.read.weight.mean()
        with torch.autocast(x.device.type, enabled=False):
            return self.outside(x.float())


def optimizers(model):
    return {"all": sgd([p for p in model.parameters() if p.requires_grad])}


def steps(run, model, dtype, device, way="plain"):
    found = []
    for step in range(4):
        x = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(step)).to(device).requires_grad_()
        with torch.autocast(device, dtype, cache_enabled=way != "no cache", enabled=(way, step) != ("not always", 2)):
            y = checkpoint(model.stock, x, use_reentrant=False) if way == "checkpoint" else model(x)
            loss = y.float().square().mean()
        if way == "penalty":
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        run.backward(loss / 100)
        found += [y.detach(), x.grad]
        if way == "not always":
            found.append(model.stock[-1].weight.detach().clone())
        run.optimizers["all"].step()
        run.optimizers["all"].zero_grad()
    return found


@every_device
@pytest.mark.parametrize(
    ("dtype", "way", "options"),
    [
        (torch.bfloat16, "plain", {}),
        (torch.float16, "no cache", {}),
        (torch.bfloat16, "checkpoint", {"offload_parameters": True}),
        (torch.bfloat16, "penalty", {}),
        (torch.bfloat16, "not always", {}),
    ],
)
def test_the_result_is_the_same_bit_for_bit(ranks, device, dtype, way, options):
    def job():
        plain_model, plain_optimizers = build(Network, optimizers, device)
        expected = steps(Plain(plain_model, plain_optimizers), plain_model, dtype, device, way)
        config = sizes(0, prefetch_bucket_size=100)
        zero, model = shard(3, Network, optimizers, device, deepspeed_config=config, **options)
        assert_same(steps(zero, model, dtype, device, way), expected, **EXACTLY)
        assert_same_weights(model, plain_model, **EXACTLY)
        zero.close()

    ranks.on(device, 2).run(job, timeout=120)


def test_only_the_weights_of_stock_layers_travel_rounded(ranks):
    def job():
        zero, model = shard(3, Network, optimizers, deepspeed_config=sizes(0, prefetch_bucket_size=100))
        steps(zero, model, torch.bfloat16, "cpu")
        with watching_gathers() as gathers:
            steps(zero, model, torch.bfloat16, "cpu")
        stock = {name for name, _ in model.stock.named_parameters("stock")}
        assert gathers.rounded == stock & set(gathers) >= stock - {"stock.3.bias"}  # That is frozen, and may be kept.
        assert gathers.bytes == sum(model.get_parameter(name).numel() * (2 if name in stock else 4) for name in gathers)

    ranks(2).run(job)


def test_a_hook_on_one_rank_sees_exact_values_and_soon_costs_no_message(ranks):
    def job():
        plain_model, plain_optimizers = build(Network, optimizers)
        zero, model = shard(3, Network, optimizers, deepspeed_config=sizes(0, prefetch_bucket_size=100))
        seen = {model: [], plain_model: []}
        for each, values in seen.items() if dist.get_rank() == 0 else ():
            each.stock[-1].register_forward_pre_hook(
                lambda layer, *_, to=values: to.append(layer.weight.detach().clone())
            )
        for _ in range(2):
            steps(Plain(plain_model, plain_optimizers), plain_model, torch.bfloat16, "cpu")
            with watching_agreements() as topics, watching_gathers() as gathers:
                steps(zero, model, torch.bfloat16, "cpu")
        assert not [topic for topic in topics if "rounded" in topic]
        assert "stock.0.weight" in gathers.rounded and "stock.9.weight" not in gathers.rounded
        assert_same(*seen.values(), **EXACTLY)
        assert_same_weights(model, plain_model, **EXACTLY)

    ranks(2).run(job)


def test_rounded_values_are_never_shown_or_written_back(ranks, tmp_path):
    def job():
        plain_model, _ = build(Network, optimizers)
        zero, model = shard(3, Network, optimizers, deepspeed_config=sizes(0, max_live_parameters=10**6))
        x, layer, plain_layer = torch.ones(2, 4, 8), model.stock[-1], plain_model.stock[-1]

        def forward(network):
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                return network(x)

        forward(model)
        assert torch.equal(layer.weight, plain_layer.weight)
        forward(model)
        with gan_zero.gathered(model):
            assert torch.equal(layer.weight, plain_layer.weight)
        forward(model)
        assert torch.equal(layer(x), plain_layer(x))
        forward(model)
        zero.save(tmp_path / "saved")
        with torch.no_grad():
            model.stock[0].weight.mul_(3)
        assert not torch.equal(forward(model), forward(plain_model))
        zero.load(tmp_path / "saved")
        assert torch.equal(forward(model), forward(plain_model))
        assert_same_weights(model, plain_model, **EXACTLY)

    ranks(2).run(job)


def test_ctrl_c_inside_a_layer_leaves_no_rounded_weight_behind(ranks, tmp_path):
    def interrupt(frame, event, _):
        if event == "call" and frame.f_code is nn.Linear.forward.__code__:
            sys.setprofile(None)
            raise KeyboardInterrupt

    def job():
        plain_model, _ = build(Network, optimizers)
        zero, model = shard(3, Network, optimizers, deepspeed_config=sizes(0))
        sys.setprofile(interrupt)
        with pytest.raises(KeyboardInterrupt), torch.autocast("cpu", torch.bfloat16):
            model(torch.ones(2, 4, 8))
        assert_same(dict(model.state_dict()), dict(plain_model.state_dict()), **EXACTLY)
        zero.save(tmp_path / "saved")
        zero.load(tmp_path / "saved")
        assert_same_weights(model, plain_model, **EXACTLY)

    ranks(2).run(job, disposable=True)


def test_a_library_that_patches_torchs_layers_gets_exact_values(ranks):
    def job():
        linear = F.linear
        plain_model, plain_optimizers = build(Network, optimizers)
        zero, model = shard(3, Network, optimizers, deepspeed_config=sizes(0, prefetch_bucket_size=100))
        with (
            mock.patch.object(F, "linear", lambda x, weight, bias: linear(x, weight * 1.7, bias)),
            mock.patch.object(nn.Conv2d, "_conv_forward", lambda _, x, w, b: F.conv2d(x, w * 1.7, b, padding="same")),
        ):
            expected = steps(Plain(plain_model, plain_optimizers), plain_model, torch.bfloat16, "cpu")
            assert_same(steps(zero, model, torch.bfloat16, "cpu"), expected, **EXACTLY)
        assert_same_weights(model, plain_model, **EXACTLY)

    ranks(2).run(job)


class Rescaling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*((args[0], args[1] * 1.7, *args[2:]) if func is torch.conv2d else args), **kwargs or {})


def test_what_a_mode_makes_of_a_frozen_weight_is_not_taken_for_that_weight(ranks):
    def gradients(model):
        def layer(x):
            with Rescaling(), torch.autocast("cpu", torch.bfloat16):
                return model.stock[3](x).float().square().sum()

        x = torch.linspace(-1, 1, 64).view(2, 4, 2, 4).requires_grad_()
        return [torch.autograd.grad(loss, x) for loss in (layer(x), checkpoint(layer, x, use_reentrant=False))]

    def job():
        _, model = shard(3, Network, optimizers, deepspeed_config=sizes(0))
        assert_same(gradients(model), expected := gradients(build(Network, optimizers)[0]), **EXACTLY)
        with gan_zero.gathered(model):
            assert_same(gradients(model), expected, **EXACTLY)

    ranks(2).run(job)


def test_a_slice_of_a_batch_is_not_taken_for_a_frozen_layers_weight(ranks):
    def gradient(model):
        x = torch.linspace(-1, 1, 128).view(4, 4, 2, 4).bfloat16()[:2].requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            return torch.autograd.grad(model.stock[3](x).float().square().sum(), x)

    def job():
        _, model = shard(3, Network, optimizers, deepspeed_config=sizes(0))
        assert_same(gradient(model), gradient(build(Network, optimizers)[0]), **EXACTLY)

    ranks(2).run(job)


@every_device
def test_an_edit_between_forward_and_backward_reaches_the_gradients_as_in_torch(ranks, device):
    def gradients(model, autocast):
        found, network = [], nn.Sequential(model.stock[3], model.stock[4], nn.Flatten(2), model.stock[-1])
        for way in ("in place", "assigned", "gathered", "held", "checkpoint"):
            held = [p.data for p in network.parameters()] if way == "held" else None
            x = torch.linspace(-1, 1, 64, device=device).view(2, 4, 2, 4).requires_grad_()
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                y = checkpoint(network, x, use_reentrant=False) if way == "checkpoint" else network(x)
            with gan_zero.gathered(model) if way == "gathered" else contextlib.nullcontext():
                for place, p in enumerate(network.parameters()):
                    if way == "assigned":
                        p.data = p.data * 0.9
                    else:
                        (held[place] if held else p.data).mul_(0.9)
            found += torch.autograd.grad(y.float().square().sum(), x)
        return found

    def job():
        for autocast in (True, False):
            zero, model = shard(3, Network, optimizers, device, deepspeed_config=sizes(0))
            expected = gradients(build(Network, optimizers, device)[0], autocast)
            assert_same(gradients(model, autocast), expected, **EXACTLY)
            zero.close()

    ranks.on(device, 2).run(job, timeout=120)
