"""`torch.compile` around a whole step or module: the user's code is compiled, and gan_zero's is not."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from lightning_support import PLAIN, Manual, Scheduled, loader, trainer
from parity import assert_same_weights, build, check, every_stage, shard, train
from plain_torch import Plain, alternate, average_gradients, batches, d_loss, g_loss, update
from torch._dynamo import convert_frame

import gan_zero

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def noting_frames():
    """The files and names of the functions that the compiler sets to work on."""
    seen, compile_frame = set(), convert_frame._compile

    def note(code, *args, **kwargs):
        seen.add((code.co_filename, code.co_name))
        return compile_frame(code, *args, **kwargs)

    torch.compiler.reset()
    with mock.patch.object(convert_frame, "_compile", note):
        yield seen
    assert not {frame for frame in seen if frame[0].startswith(os.path.dirname(gan_zero.__file__) + os.sep)}


def half_ported(run, model, index, real, z):
    for player, optimizer in run.optimizers.items():
        optimizer.zero_grad()
        fake = model.generator(z)
        loss = g_loss(model, fake) if player == "generator" else d_loss(model, real, fake)
        (loss + 0.01 * model.generator[0].weight.square().sum()).backward(inputs=optimizer.param_groups[0]["params"])
        if isinstance(run, Plain):
            average_gradients(model)
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
        optimizer.step()


@every_stage
@pytest.mark.parametrize("loop", [alternate, half_ported])
def test_a_compiled_step(ranks, stage, loop):
    def job():
        (plain_model, optimizers), (zero, model) = build(), shard(stage)
        train(Plain(plain_model, optimizers), plain_model, loop, count=3)
        ema = zero.ema("generator", decay=0.5)

        @torch.compile(backend="aot_eager")
        def step(*args):
            loop(*args)
            ema.update()

        with noting_frames() as seen:
            train(zero, model, step, count=3)
        assert seen
        assert_same_weights(model, plain_model)

    ranks(2).run(job, timeout=120)


def test_a_compiled_loss_may_use_sharded_weights_and_autocast(ranks):
    def job():
        @torch.compile(backend="aot_eager")
        def loss(generator, z):
            first = generator[0]
            hidden = torch.nn.functional.linear(z.sin(), first.weight, first.bias)
            return generator[2](hidden).float().square().mean() + first.weight.square().mean()

        def loop(run, model, index, real, z):
            update(run, "generator", lambda: loss(model.generator, z))

        with noting_frames():
            check(3, loop, count=3, autocast=torch.bfloat16, precision="bf16-mixed")

    ranks(2).run(job, timeout=120)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("cls", [Manual, Scheduled])
def test_a_compiled_lightning_module(ranks, stage, cls):
    def job():
        trainer(PLAIN).fit(plain_model := cls(), loader(batches(3)))
        module = cls()
        is_told = cls is Scheduled and torch.distributed.get_rank() == 0
        notice = pytest.warns(UserWarning, match="`compile: true`") if is_told else contextlib.nullcontext()
        with noting_frames(), notice:
            trainer(stage).fit(torch.compile(module, backend="aot_eager"), loader(batches(3)))
        assert_same_weights(module, plain_model)

    ranks(2).run(job, timeout=120)
