"""`compile: true`. Most tests use a backend that needs no C++ compiler."""

import contextlib
import os
import re
import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fast_path_gans import HALVES, R1, D, G, Toy, assert_same, batches, fit, fit_plainly, without_statistics

from gan_zero import ScheduleError
from gan_zero.training import compiling

pytestmark = pytest.mark.slow

needs_compiler = pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler")


@contextlib.contextmanager
def counted_backend(name="aot_eager"):
    """Gives the list of the graphs that were compiled."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(name)(graph, inputs)

    torch.compiler.reset()
    with mock.patch.object(compiling, "BACKEND", backend):
        yield graphs


@pytest.mark.parametrize("stage", [0, 1, 2, 3, "ddp_find_unused_parameters_true"])
def test_compiled_phases_train_like_plain_torch_with_one_graph_each(ranks, stage):
    def check():
        data, phases = batches([8] * 5), [D | {"compile": True}, R1, G | {"compile": True}]
        with counted_backend() as graphs:
            state, logged = fit(Toy(phases), data, stage=stage)
        assert len(graphs) == 2  # Neither `self.log` nor the other player's freezing breaks or repeats one.
        assert_same(without_statistics(state), without_statistics(fit_plainly(Toy(phases), data)))
        assert_same(logged, fit(Toy([D, R1, G]), data, stage=stage)[1])

    ranks(2).run(check)


def test_yielded_losses_and_micro_batches_are_compiled(ranks):
    def check():
        data, phases = batches([8] * 3), [HALVES | {"micro_batches": 2, "weight": 2}, G | {"micro_batches": 2}]
        with counted_backend() as graphs:
            state, _ = fit(Toy(phases, compile=True), data, stage="auto")
        assert len(graphs) == 2
        assert_same(state, fit_plainly(Toy(phases), data))

    ranks(1).run(check)


def test_global_step_stays_current_and_none_skips_without_compiling_each_time(ranks):
    class Ramped(Toy):
        def step_now(self):
            return self.global_step

        def epoch_now(self):
            return self.trainer.current_epoch + self.current_epoch

        def discriminator_loss(self, real):
            if self.step_now() % 3 == 2:
                return None
            return F.softplus(-self.discriminator(real)).mean() * min(
                1.0, (self.step_now() + 1) / 20 + self.epoch_now()
            )

    def check():
        data = batches([8] * 14)
        with counted_backend() as graphs:
            state, _ = fit(Ramped([D], compile=True), data)
        assert 1 <= len(graphs) <= 3

        def count(module, iteration):
            module.step_now, module.epoch_now = lambda: iteration, lambda: 0

        assert_same(state, fit_plainly(Ramped([D]), data, count))

    ranks(1).run(check)


@pytest.mark.parametrize("stage", [1, "auto"])
def test_a_compiled_phase_follows_freezing_and_thawing(ranks, stage):
    def toggle(module, iteration):
        module.discriminator[0].requires_grad_(iteration in (2, 3))

    class Thawed(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            toggle(self, batch_idx)

    def check():
        data = batches([8] * 6)
        with counted_backend():
            state, _ = fit(Thawed([D, G], compile=True), data, stage=stage)
        assert_same(state, fit_plainly(Toy([D, G]), data, toggle))

    ranks(1).run(check)


def test_compiled_phases_take_the_graph_of_shared_forward(ranks):
    class Shared(Toy):
        def shared_forward(self, real):
            fake = self.fake(real)
            return fake, self.discriminator(fake), real

        def generator_loss(self, batch):
            return (batch[0] - batch[2]).tanh().square().mean()

        def discriminator_loss(self, batch):
            return F.softplus(-self.discriminator(batch[2])).mean() + batch[1].tanh().square().mean()

    def check():
        data, phases = batches([8] * 4), [D, G | {"every": 2, "offset": 1}]
        with counted_backend() as graphs:
            state, _ = fit(Shared(phases, compile=True), data)
        assert graphs
        assert_same(state, fit(Shared(phases), data)[0])

    ranks(1).run(check)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_backward_of_a_compiled_phase_is_outside_autocast(ranks, precision):
    class Careful(Toy):
        def discriminator_loss(self, real):
            with torch.autocast("cpu", enabled=False):
                return F.softplus(-self.discriminator(real)).mean()

    def check():
        data = batches([8] * 3)
        with counted_backend():
            state, _ = fit(Careful([D], compile=True), data, precision=precision)
        assert_same(state, fit_plainly(Careful([D]), data))

    ranks(1).run(check)


class Penalties(Toy):
    def linear_loss(self, real):
        """Torch itself raises nothing here: the penalty would be a constant."""
        real = real.detach().requires_grad_()
        logits = real @ (self.discriminator[0].weight * 2).t()
        (gradient,) = torch.autograd.grad(logits.sum(), real, create_graph=True)
        return logits.mean() + gradient.square().mean()

    def path_loss(self, real):
        hidden = self.discriminator[0](real)
        (gradient,) = torch.autograd.grad(self.discriminator[2](hidden.tanh()).sum(), hidden, create_graph=True)
        return gradient.square().mean()


@pytest.mark.parametrize("name", ["r1", "linear", "path"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_compiler)])
def test_second_order_phase_is_exact_or_refused_by_name(ranks, name, backend):
    """The newest torch can trace a gradient that is taken within one compiled function."""

    def check():
        data, phases = batches([8] * 3), [{"name": name, "player": "discriminator"}]
        try:
            with counted_backend(backend):
                state, _ = fit(Penalties(phases, compile=True), data)
        except ScheduleError as error:
            assert re.search(f'(?s)"{name}" can.t be compiled.*Remove `compile`', str(error))
        else:
            assert_same(state, fit_plainly(Penalties(phases), data))

    ranks(1).run(check, timeout=280)


def test_cuda_graph_at_stage_3_is_refused_before_training(ranks):
    def check():
        module = Toy([D, G | {"cuda_graph": True, "start": 100}])
        with pytest.raises(ScheduleError, match=r'(?s)"generator" can.t use `cuda_graph` at stage 3.*Use stage'):
            fit(module, batches([8]), stage=3)
        assert module.global_step == 0

    ranks(1).run(check)


def test_missing_compiler_is_named(ranks, tmp_path):
    def check():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
        with (
            mock.patch("torch._inductor.config.cpp.cxx", (str(tmp_path / "g++"),)),
            pytest.raises(ScheduleError, match=r'(?s)"discriminator" can.t be compiled.*C\+\+ compiler.*Install g'),
        ):
            torch.compiler.reset()
            fit(Toy([D], compile=True), batches([8]))

    ranks(1).close()  # Torch remembers a compiler that it has found, or missed.
    ranks(1).run(check, disposable=True)


class Steady(Toy):
    """Inductor's random numbers are not eager's."""

    def fake(self, real):
        return self.generator(real.flip(1))


def check_inductor(device, phases):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    data = batches([8] * 6)
    state, _ = fit(Steady(phases, compile=True), data, device=device)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == len(phases)
    return state, data


@needs_compiler
def test_inductor_trains_like_plain_torch(ranks):
    def check():
        state, data = check_inductor("cpu", [D])
        assert_same(state, fit_plainly(Steady([D]), data))

    ranks(1).run(check, timeout=280)


@pytest.mark.gpu
@pytest.mark.real_gpu("Inductor's kernels")
@pytest.mark.parametrize("graphed", [False, True])
def test_inductor_on_a_gpu_trains_like_eager(ranks, graphed):
    def check():
        state, data = check_inductor("cuda", [D | {"cuda_graph": graphed}, G | {"cuda_graph": graphed}])
        assert_same(state, fit(Steady([D, G]), data, device="cuda")[0])

    ranks(1, backend="nccl").run(check, timeout=240)
