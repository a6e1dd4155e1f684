"""Every step compares the ranks, so that sharding never stitches one model together from several."""

import contextlib
import multiprocessing.util
import os

import pytest
import torch
import torch.distributed as dist
from parity import both, check, every_device, shard, train
from plain_torch import adam, alternate, update
from torch import nn, optim

import gan_zero

sharded_stages = pytest.mark.parametrize("stage", [1, 2, 3])


@sharded_stages
@pytest.mark.parametrize(("key", "value"), [("lr", 0.5), ("betas", [0.5, 0.9]), ("maximize", True)])
def test_options_that_differ_by_rank_are_refused_before_the_update(ranks, stage, key, value):
    def job():
        zero, model = shard(stage, optimizers=both(adam))
        train(zero, model, count=5)
        before = gan_zero.full_state_dict(model.generator)
        if dist.get_rank() == 1:
            zero.optimizers["generator"].param_groups[0][key] = value
        with pytest.raises(gan_zero.CollectiveError, match=rf'stepping "generator".*`{key}`.*ReduceLROnPlateau'):
            train(zero, model, count=1)
        torch.testing.assert_close(gan_zero.full_state_dict(model.generator), before, rtol=0, atol=0)

    ranks(2).run(job)


@every_device
def test_a_learning_rate_in_a_tensor_is_compared_too(ranks, device):
    def job():
        make = both(lambda params: optim.Adam(params, torch.tensor(0.01, device=device), fused=True))
        zero, model = shard(2, optimizers=make, device=device)
        train(zero, model, count=2, device=device)
        zero.optimizers["generator"].param_groups[0]["lr"].add_(0.01 * dist.get_rank())
        with pytest.raises(RuntimeError, match="`lr` of group 0"):
            train(zero, model, count=1, device=device)
            zero.close()

    ranks.on(device, 2).run(job)


def test_options_are_compared_when_a_method_steps_by_itself(ranks):
    class TwoSteps(optim.SGD):
        def second_step(self):
            super().step()

    def job():
        zero, model = shard(2, optimizers=both(lambda params: TwoSteps(params, 0.1)))
        zero.optimizers["generator"].param_groups[0]["lr"] *= 1 + dist.get_rank()
        zero.backward(model.generator(torch.ones(2, 5)).sum())
        with pytest.raises(gan_zero.CollectiveError, match="`lr` of group 0"):
            zero.optimizers["generator"].second_step()

    ranks(2).run(job)


def test_stage_0_lets_the_rates_differ_as_ddp_does(ranks):
    def loop(run, model, index, real, z):
        run.optimizers["generator"].param_groups[0]["lr"] = 0.01 * (1 + dist.get_rank())
        alternate(run, model, index, real, z)

    ranks(2).run(check, 0, loop)


EDITS = {
    "rows": lambda weight: weight[1].fill_(dist.get_rank()),
    "one bit": lambda weight: weight.view(torch.int32)[0, 0].bitwise_xor_(dist.get_rank() == 2),
    "signs": lambda weight: weight[:2].mul_(-1 if dist.get_rank() else 1),
    # The middle rank has the mean of all three.
    "evenly": lambda weight: weight.view(torch.int32)[0, 0].add_(dist.get_rank() - 1),
    "order of rows": lambda weight: weight.copy_(weight.roll(2 * dist.get_rank(), 0)),
    "two values swapped": lambda weight: swap(weight.view(-1), 0, 2 * dist.get_rank()),
    "two signs": lambda weight: weight.view(-1)[1:4:2].mul_(-1 if dist.get_rank() else 1),
}


def swap(flat, first, second):
    flat[[first, second]] = flat[[second, first]]


@sharded_stages
@pytest.mark.parametrize("edit", EDITS)
def test_a_single_edit_that_differs_by_rank_is_refused_on_every_rank(ranks, stage, edit):
    def job():
        zero, model = shard(stage)
        train(zero, model, count=5)
        EDITS[edit](model.generator[0].weight.data)
        with pytest.raises(RuntimeError, match=r"edited generator\.0\.weight differently"):
            train(zero, model, count=1)

    ranks(3).run(job)


@every_device
def test_edits_of_a_large_weight_that_keep_its_sum_are_refused_wherever_they_are(ranks, device):
    row = 2 * 2039  # On a GPU, the checksum adds up rows of this many floats, and their columns.
    edits = [
        lambda flat: swap(flat, 0, 2),
        lambda flat: swap(flat, 1, 1 + row),
        lambda flat: swap(flat, -1, -3),
        lambda flat: flat[1:4:2].neg_(),
        lambda flat: flat[1 : 2 + row : row].neg_(),
    ]

    def job():
        for edit in (*edits, lambda flat: None):
            torch.manual_seed(0)
            layer = nn.Linear(211, 101).to(device)
            zero = gan_zero.GANZero(layer, {"layer": optim.SGD(layer.parameters(), 0.1)})
            if dist.get_rank():
                edit(layer.weight.data.view(-1))
            refusal = pytest.raises(RuntimeError, match="edited weight differently")
            with refusal if edit in edits else contextlib.nullcontext():
                update(zero, "layer", lambda layer=layer: layer(torch.ones(211, device=device)).sum())
                zero.close()

    ranks.on(device, 2).run(job)


@pytest.mark.parametrize(
    ("stage", "options"), [(2, {}), (2, {"precision": "bf16-true"}), (3, {"keep_whole": ["generator"]})]
)
@pytest.mark.parametrize("holds_parameters", [False, True])
def test_a_method_that_rewrites_the_weights_does_not_hide_an_edit(ranks, stage, options, holds_parameters):
    class Shrinking(optim.SGD):
        def __init__(self, params):
            super().__init__(params := list(params), 0.1)
            self.held = params if holds_parameters else None  # That has it run on whole tensors.

        @torch.no_grad()
        def shrink(self):
            for p in self.param_groups[0]["params"]:
                p.mul_(0.5)

    def job():
        zero, model = shard(stage, optimizers=both(Shrinking), **options)
        zero.optimizers["generator"].shrink()
        model.generator[0].weight.data[1] = dist.get_rank()
        z = torch.ones(5, dtype=model.generator[0].bias.dtype)
        with pytest.raises(RuntimeError, match=r"edited generator\.0\.weight differently"):
            zero.optimizers["generator"].shrink()
            update(zero, "generator", lambda: model.generator(z).sum())

    ranks(2).run(job)


def test_an_edit_is_refused_in_a_weight_that_has_no_gradient_but_is_gathered_with_its_bucket(ranks):
    def job():
        zero, model = shard(2, deepspeed_config=None)
        train(zero, model, count=2)
        model.generator[0].bias.requires_grad_(False).add_(dist.get_rank())
        with pytest.raises(RuntimeError, match=r"edited generator\.0\.bias differently"):
            train(zero, model, count=1)

    ranks(2).run(job)


@pytest.mark.parametrize("stage", [2, 3])
def test_replicas_whose_optimizers_draw_other_numbers_are_refused(ranks, stage):
    class Noisy(optim.SGD):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.add_(torch.randn_like(p), alpha=0.01)

    def job():
        zero, model = shard(stage, optimizers=both(Noisy), shard_size=2)
        torch.manual_seed(dist.get_rank() // 2)
        with pytest.raises(RuntimeError, match="same seed"):
            train(zero, model, count=2)

    ranks(4).run(job)


@pytest.mark.gpu
@pytest.mark.parametrize("then", ["step", "save", "full_state_dict", "close"])
def test_on_gpus_an_edit_is_refused_a_step_later_or_before_the_weights_are_saved(ranks, tmp_path, then):
    def job():
        zero, model = shard(2, device="cuda")
        train(zero, model, count=2, device="cuda")
        model.generator[0].weight.data[1] = dist.get_rank()
        train(zero, model, alternate, count=1, device="cuda")
        actions = {
            "step": lambda: (torch.cuda.synchronize(), train(zero, model, count=1, device="cuda")),
            "save": lambda: zero.save(tmp_path / "saved"),
            "full_state_dict": lambda: gan_zero.full_state_dict(model),
            "close": zero.close,
        }
        with pytest.raises(RuntimeError, match=r"edited generator\.0\.weight differently"):
            actions[then]()

    ranks.on("cuda", 2).run(job)
    assert not (tmp_path / "saved").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("differs", [False, True])
def test_on_gpus_the_last_step_is_checked_when_the_process_ends(ranks, capsys, differs):
    def job():
        zero, model = shard(2, device="cuda")
        train(zero, model, count=1, device="cuda")
        model.generator[0].weight.data[1] = dist.get_rank() * differs
        train(zero, model, count=1, device="cuda")
        multiprocessing.util._exit_function()  # What a rank's process runs at its end.
        os._exit(0)

    outcomes = ranks.on("cuda", 2).outcomes(job)
    assert [outcome.exitcode for outcome in outcomes] == [int(differs)] * 2
    assert ("edited generator.0.weight differently" in capsys.readouterr().out) == differs
