"""Models that use several CUDA streams, with only the waits that plain torch needs.

Each test compares with plain torch. Under the emulator, a race also ends the rank and so fails the test.
"""

import pytest
import torch
from counted_graphs import counted_graphs
from parity import SMALL, STAGES, assert_same, assert_same_weights, build, check, shard, train
from plain_torch import LATENT, WIDTH, Pair, Plain, alternate, batches, d_loss, g_loss, mlp, update
from processes import EMULATED
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.gpu


def sizes(**keys):
    return {"deepspeed_config": {"zero_optimization": SMALL["zero_optimization"] | keys}}


class Branches(nn.ModuleList):
    """The sum of its networks' outputs. The second network runs on the caller's stream, and each other on its own."""

    def __init__(self, *networks, joins=True):
        super().__init__(networks)
        self.streams, self.joins = [torch.cuda.Stream() for _ in networks], joins

    def forward(self, x):
        main, outputs = torch.cuda.current_stream(), []
        streams = [self.streams[0], main, *self.streams[2:]]
        for stream in streams:
            stream.wait_stream(main)
            x.record_stream(stream)
        for network, stream in zip(self, streams, strict=True):
            with torch.cuda.stream(stream):
                outputs.append(network(x))
                scribble()
        scribble()
        for output, stream in zip(outputs, streams, strict=True):
            if self.joins:
                main.wait_stream(stream)
            output.record_stream(main)
        return sum(outputs)


def scribble():
    """Write to the memory that was freed on the current stream, as a large model soon would."""
    return [torch.zeros(128, device="cuda") for _ in range(12)]


def critic():
    return mlp(WIDTH, 17, 7, 1)


def branched(make=critic):
    return Pair(Branches(mlp(LATENT, 13, WIDTH), mlp(LATENT, 11, WIDTH)), Branches(make(), make(), make()))


def run_check(ranks, stage, loop=alternate, model=branched, size=2, **options):
    ranks.on("cuda", size).run(check, stage, loop, model, count=3, device="cuda", timeout=120, **options)


def with_penalty(run, model, index, real, z):
    def penalty():
        x = real.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(model.discriminator(x).sum(), x, create_graph=True)
        return gradient.square().mean()

    alternate(run, model, index, real, z)
    update(run, "discriminator", penalty)


def accumulating(run, model, index, real, z):
    """Only an update makes the side streams wait for the main one, so they reuse memory whenever they like."""
    with run.phase("discriminator") as optimizer:
        for part in real.to(next(model.parameters()).dtype).split(2):
            run.backward(model.discriminator(part).square().mean())
            for stream in model.discriminator.streams:
                with torch.cuda.stream(stream):
                    scribble()
        optimizer.step()
    for stream in model.discriminator.streams:
        with torch.cuda.stream(stream):
            scribble()


@pytest.mark.parametrize(
    ("stage", "size", "options"),
    [
        *((stage, 2, {}) for stage in STAGES),
        (0, 1, {}),
        (2, 2, {"offload_optimizer": True}),
        (3, 2, {"offload_optimizer": True, "offload_parameters": True}),
        (3, 1, {"offload_parameters": True}),
        (3, 2, {"keep_whole": ["discriminator.0"]}),
        (3, 2, sizes(stage3_max_reuse_distance=10**6)),
        (2, 2, {"shard_size": 1}),
        (3, 4, {"shard_size": 2}),
    ],
    ids=str,
)
def test_branches_on_several_streams_train_like_plain_torch(ranks, stage, size, options):
    def loop(*arguments):
        with_penalty(*arguments)
        accumulating(*arguments)

    run_check(ranks, stage, loop, size=size, **options)


@pytest.mark.parametrize(("stage", "precision"), [(0, "bf16-true"), (1, "16-true"), (1, "bf16-true"), (3, "16-true")])
def test_fp32_sums_equal_those_of_one_stream(ranks, stage, precision):
    def job():
        scale = {"fp16": {"enabled": True, "initial_scale_power": 8}} if precision == "16-true" else {}
        models = []
        for is_branched in (False, True):
            zero, model = shard(stage, branched, device="cuda", precision=precision, deepspeed_config=SMALL | scale)
            if not is_branched:
                model.discriminator.streams = [torch.cuda.current_stream()] * 3
            before = model.discriminator[0][0].weight.detach().clone()
            train(zero, model, accumulating, count=2, device="cuda")
            assert not torch.equal(model.discriminator[0][0].weight.detach(), before)
            models.append([param.detach().clone() for param in model.parameters()])
            zero.close()
        assert_same(*models, rtol=0, atol=0)

    ranks.on("cuda", 2).run(job, timeout=120)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_bare_backward(ranks, stage):
    def loop(run, model, index, real, z):
        with run.phase("discriminator") as optimizer:
            for part in real.split(3):
                loss = model.discriminator(part).square().mean()
                run.backward(loss) if isinstance(run, Plain) else loss.backward()
            optimizer.step()

    run_check(ranks, stage, loop)


@pytest.mark.parametrize("stage", [1, 2])
def test_hooks_on_side_streams_read_sharded_gradients(ranks, stage):
    def loop(run, model, index, real, z):
        seen = []
        with run.phase("discriminator") as optimizer:
            run.backward(model.discriminator(real).square().mean())
            # Each hook runs before the gradient that it reads is added to.
            hooks = [
                network[-1].weight.register_hook(
                    lambda _, first=network[0]: seen.extend([first.weight.grad.norm(), first.bias.grad.sum()])
                )
                for network in model.discriminator
            ]
            run.backward(model.discriminator(real + 1).square().mean())
            optimizer.step()
        for hook in hooks:
            hook.remove()
        return seen

    run_check(ranks, stage, loop)


class Unusual(nn.Module):
    """It reads weights outside their modules, and recomputes a part in backward."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.rest = nn.Linear(WIDTH, 17), nn.Linear(17, 17), mlp(17, 7, 1)

    def forward(self, x):
        x = nn.functional.linear(x, self.first.weight, self.first.bias).tanh() @ self.second.weight.t()
        return checkpoint(self.rest, x + self.second.bias, use_reentrant=False)


@pytest.mark.parametrize(("make", "options"), [(critic, {"offload_parameters": True}), (Unusual, {})])
def test_all_branches_share_one_network(ranks, make, options):
    def model():
        return Pair(discriminator=Branches(*[make()] * 3))

    run_check(ranks, 3, with_penalty, model, **options)


@pytest.mark.parametrize("options", [sizes(stage3_max_reuse_distance=0), sizes(stage3_max_live_parameters=10**6)])
def test_a_teacher_runs_on_a_stream_that_never_waits(ranks, options):
    """It is gathered again and again, or it becomes whole for good after its first passes."""

    def model():
        pair = Pair(teacher=mlp(LATENT, 13, WIDTH).requires_grad_(False))
        pair.stream = torch.cuda.Stream()
        return pair

    def loop(run, model, index, real, z):
        if index == 0:
            torch.cuda.synchronize()
        for _ in range(2):
            with torch.cuda.stream(model.stream):
                target = model.teacher(torch.full((6, LATENT), float(index), device="cuda"))
            torch.cuda.current_stream().wait_stream(model.stream)
            target.record_stream(torch.cuda.current_stream())
            update(run, "generator", lambda target=target: (model.generator(z) - target).square().mean())

    run_check(ranks, 3, loop, model, **options)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_backward_and_step_on_different_streams(ranks, stage):
    def loop(run, model, index, real, z):
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        with run.phase("generator") as optimizer:
            with torch.cuda.stream(side):
                run.backward(g_loss(model, model.generator(z)))
            main.wait_stream(side)
            optimizer.step()
        with torch.cuda.stream(side):
            scribble()
        update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)))

    run_check(ranks, stage, loop, Pair)


def test_a_cuda_graph_replays_the_branches(ranks):
    def job():
        schedule = {"phases": [{"name": "discriminator", "cuda_graph": True}]}
        losses = {"discriminator": lambda batch: model.discriminator(batch).square().mean()}
        plain_model, optimizers = build(branched, device="cuda")
        zero, model = shard(2, branched, device="cuda")
        with counted_graphs() as replays:
            for real, _ in batches(4, device="cuda"):
                zero.run(schedule, losses, real)
                plain = Plain(plain_model, optimizers)
                update(plain, "discriminator", lambda real=real: plain_model.discriminator(real).square().mean())
        assert replays == [2]
        assert_same_weights(model, plain_model)
        zero.close()

    ranks.on("cuda", 2).run(job)


@pytest.mark.skipif(not EMULATED, reason="reads the emulator's counters")
def test_the_host_waits_for_no_stream(ranks):
    def job():
        from cuda_emulator import counters

        zero, model = shard(3, branched, device="cuda")
        for index, batch in enumerate(batches(3, device="cuda")):
            before = counters().host_syncs
            alternate(zero, model, index, *batch)
        waits = counters().host_syncs - before
        zero.close()
        return waits

    assert ranks.on("cuda", 2).run(job) == [0, 0]


@pytest.mark.skipif(not EMULATED, reason="only the emulator finds races")
def test_a_wait_that_the_model_leaves_out_is_reported(ranks, capsys):
    def job():
        zero, model = shard(2, lambda: Pair(discriminator=Branches(critic(), critic(), joins=False)), device="cuda")
        train(zero, model, count=1, device="cuda")

    assert all(outcome.died for outcome in ranks.on("cuda", 2).outcomes(job))
    report = capsys.readouterr().out
    assert "emulator: race" in report and "test_streams.py" in report
