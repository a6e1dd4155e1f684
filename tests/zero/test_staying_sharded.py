"""Stage 3 under function transforms, under the compiler, and when a forward reads another module's weights."""

import copy
import operator
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from parity import assert_same, assert_same_weights, build, check, shard, train
from plain_torch import LATENT, WIDTH, Pair, Plain, alternate, batches, g_loss, mlp, sgd, update
from stage3_meters import sizes, watching_agreements, watching_memory, whole_names
from torch import func, nn
from torch.utils.checkpoint import checkpoint

import gan_zero
from gan_zero.training import compiling

pytestmark = pytest.mark.slow

WIDE, DEPTH = 150, 12
LAYER_BYTES = 4 * WIDE * WIDE


def measured(model, loss):
    """Train the generator on `loss` as plain torch does. Returns the most layers held between forward and backward."""
    config = sizes(0, prefetch_bucket_size=WIDE * WIDE)
    (plain_model, optimizers), (zero, sharded), seen = build(model), shard(3, model, deepspeed_config=config), []
    for _, z in batches(3, size=2):
        with torch.compiler.set_stance("force_eager"):
            update(Plain(plain_model, optimizers), "generator", lambda z=z: loss(plain_model, z))
        with zero.phase("generator") as optimizer, watching_memory() as alive:
            value = loss(sharded, z)
            seen.append(alive() / LAYER_BYTES)
            zero.backward(value)
            optimizer.step()
            del value
            assert alive() <= sum(p.nbytes for p in sharded.discriminator.parameters()), seen  # Those may be kept.
    assert not whole_names(sharded)
    assert_same_weights(sharded, plain_model)
    return max(seen)


def deep():
    return Pair(mlp(LATENT, *[WIDE] * (DEPTH + 1), WIDTH))


class Reader(nn.Module):
    """Never calls its layers."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(LATENT, *[WIDE] * (DEPTH + 1), WIDTH)[::2]

    def forward(self, x):
        for layer in self.layers:
            x = F.linear(x, layer.weight, layer.bias).tanh()
        return x


TRANSFORMS = {
    "jvp": lambda net, z: sum(each.square().mean() for each in func.jvp(net, (z,), (z.cos(),))),
    "vmap": lambda net, z: func.vmap(net)(z).square().mean(),
    "jacfwd": lambda net, z: func.jacfwd(net)(z[0]).square().sum() + net(z).mean(),
    "grad": lambda net, z: func.grad(lambda z: net(z).sin().sum())(z).square().sum() + net(z).mean(),
    "vjp": lambda net, z: (pair := func.vjp(net, z))[1](pair[0])[0].square().sum() + pair[0].mean(),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("model", [deep, lambda: Pair(Reader())], ids=["called", "read"])
def test_weights_stay_sharded_under_function_transforms(ranks, name, model):
    held = ranks(2).run(measured, model, lambda model, z: TRANSFORMS[name](model.generator, z))
    if name not in ("grad", "vjp"):  # Those are a double backward, whose graph holds the weights.
        assert max(held) < DEPTH / 3


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([mlp(LATENT, WIDE, WIDE), *(Block() for _ in range(DEPTH // 2)), mlp(WIDE, WIDTH)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDE, WIDE), nn.Linear(WIDE, WIDE)

    def forward(self, x):
        return x + self.first(x).tanh() @ self.second.weight.t() + self.second.bias


class Backend:
    """Counts its graphs, and notes how many of the model's weights are whole whenever one runs."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs, self.whole, self.model = 0, set(), None

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*inputs):
            self.whole.add(len(whole_names(self.model)))
            return compiled(*inputs)

        return run


@pytest.mark.parametrize("way", ["wrapped", "in place", "blocks"])
def test_a_compiled_module_is_one_graph_and_whole_only_while_it_runs(ranks, way):
    def job():
        backend = Backend()

        def model():
            network = Blocks()
            for module in {"in place": [network], "blocks": network.blocks[1:-1]}.get(way, []):
                module.compile(backend=backend, fullgraph=True)
            backend.model = Pair(
                torch.compile(network, backend=backend, fullgraph=True) if way == "wrapped" else network
            )
            return backend.model

        held = measured(model, lambda model, z: g_loss(model, model.generator(z)))
        return backend.graphs, backend.whole, held

    for graphs, whole, held in ranks(2).run(job, timeout=120):
        assert (graphs, whole) == (1, {4 if way == "blocks" else 6 + 2 * DEPTH})
        assert held < DEPTH / 2


def test_a_compiled_network_is_compiled_again_on_one_rank_gathered_copied_and_called_in_parts(ranks):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z[index * torch.distributed.get_rank() :])
        with gan_zero.gathered(model.generator):
            alone = model.generator(z).detach() if torch.distributed.get_rank() == 0 else None
        with torch.compiler.set_stance("force_eager"):
            return alone, model.generator.blocks[0](z).detach(), copy.deepcopy(model.generator)(z).detach()

    ranks(2).run(torch.compiler.reset)
    ranks(2).run(check, 3, loop, lambda: Pair(torch.compile(Blocks(), backend="aot_eager")), count=2, timeout=120)


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(LATENT, 7), nn.Linear(7, WIDTH)

    def segment(self, x):
        x = self.first(x).tanh()
        torch._dynamo.graph_break()
        return self.second(x)

    def forward(self, z):
        return checkpoint(self.segment, z, use_reentrant=False)


def test_checkpointing_that_the_compiler_leaves_eager(ranks):
    ranks(2).run(check, 3, model=lambda: Pair(torch.compile(Broken(), backend="aot_eager")), count=2, timeout=120)


def test_a_network_may_be_compiled_after_it_is_sharded(ranks):
    def loop(run, model, index, real, z):
        if index == 0:
            model.generator.compile(backend="aot_eager", fullgraph=True)
        alternate(run, model, index, real, z)

    ranks(2).run(check, 3, loop, count=2, timeout=120)


def test_a_compiled_phase_gathers_the_networks_that_it_runs(ranks):
    def job():
        def model():
            return Pair(idle=mlp(WIDTH, 50), late=mlp(WIDTH, WIDTH).requires_grad_(False))

        def loss(model, z):
            fake = model.generator(z)
            return g_loss(model, model.late(fake) if len(z) == 3 else fake) + model.generator[0].weight.square().sum()

        backend, schedule = Backend(), {"phases": [{"name": "generator", "compile": True}]}
        plain_model, optimizers = build(model, lambda model: {"generator": sgd(model.generator.parameters())})
        zero, sharded = shard(3, model, lambda model: {"generator": sgd(model.generator.parameters())})
        backend.model, losses, idle = sharded, {"generator": lambda z: loss(sharded, z)}, whole_names(sharded)
        with mock.patch.object(compiling, "BACKEND", backend):
            for data in (batches(3), batches(3, size=3)):
                for _, z in data:
                    update(Plain(plain_model, optimizers), "generator", lambda z=z: loss(plain_model, z))
                    zero.run(schedule, losses, z)
                if len(z) > 3:
                    assert (backend.graphs, backend.whole, whole_names(sharded)) == (1, {12}, idle)
        assert max(backend.whole) == 14
        assert_same_weights(sharded, plain_model)

    ranks(2).run(job, timeout=120)


class Transformer(nn.Module):
    """With tied embeddings, and each of torch's ways to normalise a weight."""

    def __init__(self, depth):
        super().__init__()
        self.embedding = nn.Linear(LATENT, 8)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0) for _ in range(depth))
        norms = nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm
        self.norms = nn.Sequential(*(mlp(8, 8, wrap=wrap) for wrap in norms * depth))
        self.children_read = nn.ModuleList(nn.Linear(8, 8) for _ in range(depth))
        self.last = nn.Linear(LATENT, WIDTH)

    def forward(self, z):
        x = self.embedding(z)
        for layer, child in zip(self.layers, self.children_read, strict=True):
            x = layer(x) @ child.weight.t()
            x = checkpoint(lambda x, child=child: (x * child.bias).tanh() + x, x, use_reentrant=False)
        return self.last(F.linear(self.norms(x), self.embedding.weight.t()))


def test_reading_other_modules_weights_takes_no_more_messages_in_a_deeper_model(ranks):
    def job(depth):
        def model():
            return Pair(Transformer(depth))

        (plain_model, optimizers), (zero, sharded) = build(model), shard(3, model, deepspeed_config=sizes(0))
        for count in (2, 1):
            train(Plain(plain_model, optimizers), plain_model, count=count)
            with watching_agreements() as topics:
                train(zero, sharded, count=count)
        assert_same_weights(sharded, plain_model)
        return topics

    shallow, deeper = (ranks(2).run(job, depth)[0] for depth in (1, 4))
    assert len(shallow) == len(deeper) <= 6, (shallow, deeper)


class Editor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.view = nn.Linear(LATENT, WIDTH), None

    def forward(self, z):
        with torch.no_grad():
            self.layer.weight.mul_(0.9)
            if self.view is None:
                self.view = self.layer.bias.detach()[:3]
            self.view += 0.1
        return self.layer(z) + self.view.sum()


def test_edits_and_views_of_another_modules_weights_outlast_the_forward(ranks):
    ranks(2).run(check, 3, model=lambda: Pair(Editor()))


@pytest.mark.parametrize("transform", ["grad", "vjp"])
def test_a_sharded_parameter_as_an_input_of_a_transform_is_refused(ranks, transform):
    def work():
        plain_model, (zero, model) = build()[0], shard(3)

        def differentiate(network, convert):
            def loss(params):
                return torch.func.functional_call(network, params, torch.ones(LATENT)).sum()

            params = {name: convert(param) for name, param in network.named_parameters()}
            if transform == "grad":
                return torch.func.grad(loss)(params)
            return torch.func.vjp(loss, params)[1](torch.ones(()))[0]

        with pytest.raises(RuntimeError, match=r"generator\.0\.weight is an input .* Pass `p\.detach\(\)`"):
            differentiate(model.generator, lambda param: param)
        detach = operator.methodcaller("detach")
        assert_same(differentiate(model.generator, detach), differentiate(plain_model.generator, detach))
        zero.close()

    ranks(2).run(work)
