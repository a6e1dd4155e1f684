"""`recompute` at each stage, as a phase key, and under torch's own wrappers."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning_support import PLAIN, Scheduled, loader, r1, trainer
from parity import assert_same, assert_same_weights, check, every_stage, shard
from plain_torch import LATENT, WIDTH, Pair, Plain, alternate, batches, d_loss, g_loss, mlp, update
from stage3_meters import sizes, watching_memory
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations

import gan_zero
from gan_zero import ScheduleError, recompute

pytestmark = pytest.mark.filterwarnings("error:`recompute`")


class Residual(nn.Module):
    def __init__(self, wrap=lambda layer: layer, width=WIDTH):
        super().__init__()
        self.layers, self.gain = mlp(width, width, width, wrap=wrap), nn.Parameter(torch.full([width], 0.5))

    def forward(self, x):
        return x + self.layers(F.dropout(x, 0.1)) * self.gain


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(3, 1, 8, dropout=0.0, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.layer(x.view(-1, 3, 3)).flatten(1)


def networks():
    wraps = (parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm, Equalised)
    discriminator = nn.Sequential(*map(Residual, wraps), Transformer(), nn.Linear(WIDTH, 1))
    return Pair(nn.Sequential(nn.Linear(LATENT, WIDTH), Residual(), Residual()), discriminator).double()


def path_length(run, model, z):
    z = z.detach().requires_grad_()
    output = model.generator(z) * torch.randn(len(z), WIDTH, device=z.device)
    (slope,) = torch.autograd.grad(output.sum(), z, create_graph=True) if type(run) is Plain else run.grad(output, z)
    return (slope.norm(dim=1) - 1).square().mean()


def with_penalties(run, model, index, real, z):
    """Only the sharded run recomputes. The plain one needs the math backend throughout."""
    real, z = real.double(), z.double()
    with sdpa_kernel(SDPBackend.MATH) if type(run) is Plain else recompute([*model.generator, *model.discriminator]):
        alternate(run, model, index, real, z)
        update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)) + r1(model, real))
        update(run, "generator", lambda: path_length(run, model, z))
    return torch.get_rng_state()


@every_stage
def test_penalties_train_like_plain_torch(ranks, stage):
    ranks(2).run(check, stage, with_penalties, networks, count=2, precision="64-true")


@pytest.mark.parametrize("stage", [2, 3])
def test_mixed_precision_trains_like_plain_torch(ranks, stage):
    def loop(run, model, index, real, z):
        with recompute([] if type(run) is Plain else [model.generator, model.discriminator]):
            alternate(run, model, index, real, z)

    ranks(2).run(check, stage, loop, count=3, autocast=torch.bfloat16, precision="bf16-mixed")


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
def test_penalties_train_like_plain_torch_on_gpus(ranks, stage):
    ranks.on("cuda", 2).run(check, stage, with_penalties, networks, count=2, device="cuda", precision="64-true")


@pytest.mark.gpu
def test_sync_batch_norm_trains_like_plain_torch_on_gpus(ranks):
    def normalised():
        blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SyncBatchNorm(WIDTH), nn.Tanh()) for _ in range(2))
        return Pair(discriminator=nn.Sequential(*blocks, nn.Linear(WIDTH, 1))).double()

    def loop(run, model, index, real, z):
        with recompute([] if type(run) is Plain else model.discriminator):
            alternate(run, model, index, real.double(), z.double())

    ranks.on("cuda", 2).run(check, 3, loop, normalised, count=2, device="cuda", precision="64-true")


class Equalised(nn.Module):
    """It scales the weight of a layer that it never calls."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return F.linear(x, self.layer.weight * 0.3, self.layer.bias)


@pytest.mark.parametrize(
    "wrap", [lambda layer: layer, parametrizations.weight_norm, parametrizations.spectral_norm, Equalised]
)
def test_stage_3_has_two_of_sixteen_blocks_gathered_beside_the_one_that_runs(ranks, wrap):
    def deep():
        return Pair(discriminator=nn.Sequential(*(Residual(wrap) for _ in range(16))))

    def job():
        zero, model = shard(3, deep, deepspeed_config=sizes(tiny=0))
        block, seen = sum(param.nbytes for param in model.discriminator[0].parameters()), []

        def loss(real):
            x = real = real.detach().requires_grad_()
            for each in model.discriminator:
                (x := each(x)).register_hook(lambda _: seen.append(alive()))
                seen.append(alive())
            return torch.autograd.grad(x.sum(), real, create_graph=True)[0].square().mean()

        with watching_memory() as alive, recompute(model.discriminator):
            for real, _ in batches(3):
                update(zero, "discriminator", functools.partial(loss, real))
        zero.close()
        assert 0 < max(seen) <= 2 * block

    ranks(2).run(job)


def schedule(*patterns, **keys):
    penalty = {"name": "r1", "player": "discriminator", "every": 2, "recompute": list(patterns), **keys}
    return {"phases": [{"name": "discriminator"}, penalty, {"name": "generator"}]}


def small():
    return Pair(discriminator=nn.Sequential(Residual(), Residual(), nn.Linear(WIDTH, 1)))


def run_schedule(stage, source, device="cpu", count=4):
    """Return the weights, the losses, and the phases in which the discriminator's first block was recomputed."""
    (zero, model), recomputed = shard(stage, small, device=device), set()
    functions = {
        "discriminator": lambda batch: d_loss(model, batch[0], model.generator(batch[1])),
        "generator": lambda batch: g_loss(model, model.generator(batch[1])),
        "r1": lambda batch: r1(model, batch[0]),
    }

    def watched(name):
        def note(block, args, output):
            recomputed.update([name] if "Recomputed" in output.grad_fn.name() else [])

        def loss(batch):
            with model.discriminator[0].register_forward_hook(note):
                return functions[name](batch)

        return loss

    losses = {name: watched(name) for name in functions}
    history = [zero.run(source, losses, batch) for batch in batches(count, device=device)]
    zero.close()
    return [p.detach().clone() for p in model.parameters()], history, recomputed


@pytest.mark.parametrize("stage", [1, 3])
def test_the_key_recomputes_in_its_phase_alone(ranks, stage):
    def job():
        *expected, none = run_schedule(stage, schedule(micro_batches=2))
        *found, recomputed = run_schedule(stage, schedule("disc*.*", micro_batches=2))
        assert_same(found, expected)
        assert (none, recomputed) == (set(), {"r1"})

    ranks(2).run(job)


@pytest.mark.gpu
def test_the_key_works_in_a_cuda_graph(ranks):
    def job():
        *expected, _ = run_schedule(2, schedule(every=1), "cuda", count=6)
        *found, _ = run_schedule(
            2, schedule("discriminator.*.layers", "discriminator.2", every=1, cuda_graph=True), "cuda", count=6
        )
        assert_same(found, expected)
        with pytest.warns(UserWarning, match="`recompute` keeps"):
            *found, _ = run_schedule(2, schedule("discriminator.*", every=1, cuda_graph=True), "cuda", count=6)
        assert_same(found, expected)

    ranks.on("cuda", 1).run(job)


@pytest.mark.parametrize("stage", [PLAIN, 3])
def test_the_key_works_under_lightning(ranks, stage):
    def job():
        modules = [Scheduled(schedule()), Scheduled(schedule("discriminator"))]
        for module, strategy in zip(modules, (PLAIN, stage), strict=True):
            trainer(strategy).fit(module, loader(batches(3)))
        assert_same_weights(modules[1], modules[0])

    ranks(2).run(job)


@pytest.mark.parametrize(
    ("pattern", "fix"),
    [
        ("discriminater.*", 'Did you mean "discriminator"? The model has generator, discriminator.'),
        ("discriminator.*.layer", 'Did you mean "layers"? "discriminator.*" has layers.'),
        ("*.layers", '"*" has 0, 1, 2, 3, 4.'),
        ("discriminator.2.*", '"discriminator.2" has no modules inside it. Shorten the path.'),
    ],
)
def test_a_pattern_that_matches_nothing_is_refused_before_any_phase(ranks, pattern, fix):
    def job():
        with pytest.raises(ScheduleError) as caught:
            run_schedule(0, schedule(pattern, start=100), count=1)
        assert str(caught.value) == f'phase 2: phase "r1" would recompute "{pattern}", which matches no module.\n{fix}'

    ranks(1).run(job)


@pytest.mark.parametrize("value", ["a, b", ["a..b"], [3], {"a": 1}, True, [""]])
def test_a_value_that_is_no_path_is_refused(value):
    with pytest.raises(ScheduleError, match="`recompute` lists the paths of modules"):
        gan_zero.Schedule.load({"phases": [{"name": "generator", "recompute": value}]})


class Codebook(nn.Module):
    """It updates itself in each forward, from the statistics of all ranks, and then uses the update."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("codes", torch.randn(WIDTH))

    def forward(self, x):
        y = self.layer(x) * self.codes.sin()
        dist.all_reduce(total := y.detach().sum(0))
        self.codes.data.lerp_(total, 0.1)
        return (y * total.cos() + self.codes).tanh()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_torchs_wrappers_and_a_collective_in_the_forward(ranks, wrapper):
    def train(recomputes):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        model = network = nn.Sequential(nn.Linear(WIDTH, WIDTH), Residual(), Codebook(), nn.Linear(WIDTH, 1))
        recompute(network[1:3] if recomputes else [])
        if wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(network)
        else:
            for unit in (network[1], network[2], network):
                fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
            network.set_reshard_after_backward(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for real, _ in batches(3):
            optimizer.zero_grad()
            scores = model(real.requires_grad_())
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            if wrapper == "fsdp2":
                network.set_reshard_after_backward(True)
            (scores.mean() + slope.square().mean()).backward()
            optimizer.step()
            if wrapper == "fsdp2":
                network.set_reshard_after_backward(False)
        return {name: getattr(value, "full_tensor", value.clone)() for name, value in network.state_dict().items()}

    ranks(2).run(lambda: assert_same(train(True), train(False)))
