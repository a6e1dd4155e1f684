"""`optimizer.state[p]` and `p.grad` behave as in plain torch, though each rank holds only a part."""

import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, both, build, check, every_device, every_stage, shard, state_elements, train
from plain_torch import Plain, adam, alternate, g_loss, update
from torch import nn, optim

import gan_zero


def moments(run, model):
    return [value for value in run.optimizers["generator"].state[model.generator[0].weight].values() if value.ndim]


def through_numpy(moment):
    moment.numpy()[-1] = 0.25


def in_inference_mode(moment):
    with torch.inference_mode():
        moment.reshape(-1)[3:9].mul_(0.5)


EDITS = {
    "rows": lambda moment: moment.__setitem__([0, -1], 0),
    "one row": lambda moment: moment.__setitem__(0, 0.5),
    "a column": lambda moment: moment[:, -1].mul_(2),
    "a mask": lambda moment: moment.masked_fill_(moment > moment.mean(), 0),
    "a transpose": lambda moment: moment.t().add_(torch.arange(len(moment)) / 100),
    "index_fill": lambda moment: moment.index_fill_(0, torch.tensor([0]), 0.1),
    "data": lambda moment: setattr(moment, "data", moment.flip(0)),
    "a collective": lambda moment: dist.all_reduce(moment),
    "numpy": through_numpy,
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("make", [adam, optim.Adafactor])
@pytest.mark.parametrize("edit", EDITS)
def test_edits_of_the_moments(ranks, edit, make):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        for moment in moments(run, model) if index == 1 else ():
            EDITS[edit](moment)
        return [(moment.shape, moment.sum(0)) for moment in moments(run, model)]

    ranks(3).run(lambda: [check(stage, loop, optimizers=both(make), count=3) for stage in (2, 3)])


@every_device
@pytest.mark.parametrize("offload", [False, True])
def test_clearing_the_rows_of_restarted_codes(ranks, device, offload):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        for moment in moments(run, model) if index == 1 else ():
            moment[[1, 3]] = 0

    ranks.on(device, 2).run(check, 2, loop, optimizers=both(adam), device=device, offload_optimizer=offload)


def test_a_view_of_a_moment_follows_later_steps_and_writes_through(ranks):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        row = vars(model).setdefault("row", moments(run, model)[0][-1])
        return row.mul_(0.5).tolist()

    ranks(2).run(check, 2, loop, optimizers=both(adam))


@pytest.mark.parametrize("make", [adam, optim.NAdam, optim.ASGD, optim.Adafactor, lambda p: optim.SGD(p, 0.1, 0.9)])
def test_every_rank_has_every_entry_with_its_whole_shape(ranks, make):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        states = [run.optimizers["generator"].state[p] for p in model.generator.parameters()]
        return [{key: value.shape if value.ndim else value.item() for key, value in each.items()} for each in states]

    ranks(4).run(check, 1, loop, optimizers=both(make), count=3)


def test_elementwise_operators_send_nothing_and_reading_leaves_the_state_sharded(ranks):
    def job():
        zero, model = shard(2, optimizers=both(adam))
        train(zero, model, count=1)
        held, (mean, square) = state_elements(zero.optimizers["generator"]), moments(zero, model)
        with mock.patch("torch.distributed.all_reduce", side_effect=AssertionError):
            if dist.get_rank() == 0:
                results = [mean / (square.sqrt() + 1), torch.zeros_like(mean), mean.double()]
                assert all(type(each) is gan_zero.ShardedTensor and each.shape == mean.shape for each in results)
            assert "ShardedTensor" in repr(mean.mul_(1))
        torch.save(mean, file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())), mean.full_tensor())
        assert gan_zero.memory_report(model).bytes(kind="optimizer")[dist.get_rank()] < 4 * sum(
            2 * p.numel() for p in model.parameters()
        )
        assert state_elements(zero.optimizers["generator"]) == held

    ranks(2).run(job)


def test_a_method_that_a_subclass_adds_leaves_the_step_on_plain_slices(ranks):
    class Decaying(optim.Adam):
        @torch.no_grad()
        def decay(self):
            for p, state in self.state.items():
                p.sub_(0.1 * state["exp_avg"] / (1 + p.norm()))

    def loop(run, model, index, real, z):
        with run.phase("generator") as optimizer:
            run.backward(g_loss(model, model.generator(z)))
            with mock.patch.object(gan_zero.ShardedTensor, "__torch_dispatch__", side_effect=AssertionError):
                optimizer.step()
        optimizer.decay()

    ranks(2).run(lambda: [check(stage, loop, optimizers=both(Decaying)) for stage in (1, 2, 3)])


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_gradient_that_is_clamped_stays_sharded(ranks, stage):
    def loop(run, model, index, real, z):
        with run.phase("generator") as optimizer:
            run.backward(g_loss(model, model.generator(z)))
            torch.nn.utils.clip_grad_value_(model.generator.parameters(), 0.01)
            assert isinstance(run, Plain) or type(model.generator[0].weight.grad) is gan_zero.ShardedTensor
            optimizer.step()

    ranks(2).run(check, stage, loop)


@every_device
@every_stage
def test_one_rank_may_read_the_gradients_norms_after_the_step(ranks, stage, device):
    def loop(run, model, index, real, z):
        with run.phase("generator") as optimizer:
            run.backward(g_loss(model, model.generator(z)))
            torch.nn.utils.clip_grad_norm_(model.generator.parameters(), 0.05)
            optimizer.step()
        if dist.get_rank() == 0:
            return [(p.grad.norm(), p.grad.data.norm(2), p.grad.detach().norm()) for p in model.generator.parameters()]
        return []

    ranks.on(device, 2).run(check, stage, loop, optimizers=both(adam), device=device)


def test_the_norms_after_a_step_are_those_after_the_configs_clipping(ranks):
    def job():
        (plain_model, _), (zero, model) = build(), shard(2, deepspeed_config={"gradient_clipping": 0.01})
        z = torch.ones(2, 5)
        g_loss(plain_model, plain_model.generator(z)).backward()
        torch.nn.utils.clip_grad_norm_(plain_model.generator.parameters(), 0.01)
        with zero.phase("generator") as optimizer:
            zero.backward(g_loss(model, model.generator(z)))
            optimizer.step()
        assert_same(*([p.grad.norm() for p in each.generator.parameters()] for each in (model, plain_model)))

    ranks(2).run(job)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_moment_may_weigh_a_loss_that_differs_by_rank(ranks, stage):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        weight, (_, square) = model.generator[0].weight, moments(run, model)
        fisher = square / 1e-3
        update(run, "generator", lambda: g_loss(model, model.generator(z)) + (fisher * (weight - z[0]) ** 2).sum())
        return (fisher * 2).mul_(z[1]).sum()

    ranks(2).run(check, stage, loop, optimizers=both(adam), count=3)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_clone_of_a_moment_may_become_a_weights_data(ranks, stage):
    """As in validation with ASGD's average."""

    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        live = {p: p.data.clone() for p in model.generator.parameters()}
        for p in live:
            p.data = run.optimizers["generator"].state[p]["ax"].clone()
        with torch.no_grad():
            samples = model.generator(z)
        for p, values in live.items():
            p.data = values
        return samples

    ranks(2).run(check, stage, loop, optimizers=both(lambda params: optim.ASGD(params, 0.05, t0=1)), count=3)


def test_a_moment_itself_is_refused_as_a_parameter_or_as_its_data(ranks):
    def job():
        zero, model = shard(2, optimizers=both(adam))
        train(zero, model, count=1)
        with pytest.raises(RuntimeError, match="full_tensor"):
            nn.Parameter(moments(zero, model)[0])
        model.generator[0].weight.data = moments(zero, model)[0]
        with pytest.raises(RuntimeError, match="full_tensor"):
            model.generator(torch.ones(2, 5))

    ranks(2).run(job)


class Helpful(optim.Adam):
    def sizes(self, network):
        return [self.state[p]["exp_avg"].abs().sum() for p in network.parameters() if p in self.state]

    def forget(self, params):
        for p in params:
            self.state.pop(p, None)

    def minimize(self, loss, backward):
        assert all(p.grad is None or p.grad.shape == p.shape for p in self.param_groups[0]["params"])
        self.zero_grad()
        backward(loss)
        for p in self.param_groups[0]["params"]:
            p.grad = p.grad / (1 + p.grad.norm())
        self.step()

    def step_towards_zero(self):
        for p in self.param_groups[0]["params"]:
            p.grad = torch.ones(p.shape) if p.ndim == 1 else p.detach() * 2
        self.step()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_methods_may_use_the_real_parameters_as_keys_and_set_the_gradients(ranks, stage):
    def loop(run, model, index, real, z):
        with run.phase("generator") as optimizer:
            optimizer.minimize(g_loss(model, model.generator(z)), run.backward)
        optimizer.zero_grad()
        optimizer.step_towards_zero()
        if index == 1:
            optimizer.forget(model.generator[0].parameters())
        return optimizer.sizes(model.generator)

    ranks(2).run(check, stage, loop, optimizers=both(Helpful), count=3)
