"""Optimizers that are replaced, added or given more parameters during a run."""

import pytest
import torch
from parity import (
    assert_same,
    assert_same_optimizer,
    assert_same_weights,
    build,
    check,
    every_device,
    every_stage,
    shard,
    state_elements,
    train,
)
from plain_torch import WIDTH, Pair, Plain, adam, alternate, average_gradients, batches, g_loss, mlp, sgd, update
from torch import nn

import gan_zero


def new_layer(model):
    torch.manual_seed(len(model.generator))
    return nn.Linear(WIDTH, WIDTH).to(next(model.parameters()).device)


def replace(run, model):
    run.optimizers["generator"] = sgd(model.generator.parameters())
    run.optimizers["discriminator"] = adam(model.discriminator[2:].parameters())


def grow_a_group(run, model):
    model.generator.append(layer := new_layer(model))
    run.optimizers["generator"].add_param_group({"params": layer.parameters(), "lr": 0.03})


def grow_and_replace(run, model):
    model.generator.append(new_layer(model))
    run.optimizers = {**run.optimizers, "generator": adam(model.generator.parameters())}


def swap_a_layer(run, model):
    old, model.generator[4] = model.generator[4], nn.Linear(11, WIDTH, device=next(model.parameters()).device)
    with torch.no_grad():
        for p in model.generator[4].parameters():
            p.fill_(0.1)
    optimizer = run.optimizers["generator"]
    optimizer.param_groups[0]["params"][4:6] = model.generator[4].parameters()
    for p in old.parameters():
        optimizer.state.pop(p, None)


def trade(run, model):
    """Each player gets a layer of the other's."""
    first, second = list(model.generator.parameters()), list(model.discriminator.parameters())
    run.optimizers = {"generator": adam(first[2:] + second[:2]), "discriminator": sgd(first[:2] + second[2:])}


def needs_whole_tensors(run, model):
    run.optimizers["generator"] = torch.optim.Adafactor(model.generator.parameters())


CHANGES = [replace, grow_a_group, grow_and_replace, swap_a_layer, trade, needs_whole_tensors]


def changing(change):
    def loop(run, model, index, real, z):
        if index in (1, 3):
            change(run, model)
        alternate(run, model, index, real, z)

    return loop


@every_stage
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_changes_equal_plain_torch(ranks, size, stage, change):
    ranks(size).run(check, stage, changing(change))


@every_device
@pytest.mark.parametrize("stage", [2, 3])
def test_growing_with_offloading(ranks, stage, device):
    options = {"offload_optimizer": True, "offload_parameters": stage == 3}
    ranks.on(device, 2).run(check, stage, changing(grow_a_group), device=device, **options)


@every_stage
def test_thawing_a_network_and_adding_a_player(ranks, stage):
    def model():
        return Pair(encoder=mlp(WIDTH, 7, WIDTH).requires_grad_(False), decoder=mlp(WIDTH, WIDTH))

    def loop(run, model, index, real, z):
        if index == 2:
            run.optimizers["generator"].add_param_group({"params": model.encoder.requires_grad_().parameters()})
            run.optimizers["decoder"] = adam(model.decoder.parameters())
        for player in run.optimizers:
            update(run, player, lambda: g_loss(model, model.decoder(model.encoder(model.generator(z)))))

    ranks(3).run(check, stage, loop, model)


@every_stage
def test_two_optimizers_take_turns(ranks, stage):
    def loop(run, model, index, real, z):
        if index == 0:
            model.spare = sgd(model.generator.parameters())
        alternate(run, model, index, real, z)
        model.spare, run.optimizers["generator"] = run.optimizers["generator"], model.spare

    ranks(2).run(check, stage, loop, count=6)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("change", [grow_a_group, grow_and_replace, swap_a_layer])
def test_what_is_new_is_sharded_averaged_reported_and_saved(ranks, tmp_path, stage, change):
    def job():
        (plain_model, optimizers), (zero, model) = build(), shard(stage)
        plain, ema, average = Plain(plain_model, optimizers), zero.ema("generator", decay=0.5), {}
        for index, batch in enumerate(batches(3)):
            if index == 1:
                change(plain, plain_model)
                change(zero, model)
            for p in plain_model.generator.parameters():
                average.setdefault(p, p.detach().clone())
            alternate(plain, plain_model, index, *batch)
            alternate(zero, model, index, *batch)
            ema.update()
            for p in plain_model.generator.parameters():
                average[p].lerp_(p.detach(), 0.5)
        with ema.applied():
            expected = [average[p] for p in plain_model.generator.parameters()]
            assert_same([p.detach().clone() for p in model.generator.parameters()], expected)
        assert "generator" in str(gan_zero.memory_report(model))
        zero.save(tmp_path / "saved")

        fresh_model, fresh = build()
        change(made := Plain(fresh_model, fresh), fresh_model)
        resumed = gan_zero.GANZero(fresh_model, made.optimizers, stage=4 - stage)
        resumed.load(tmp_path / "saved")
        train(plain, plain_model, count=2)
        train(resumed, fresh_model, count=2)
        assert_same_weights(fresh_model, plain_model)
        assert_same_optimizer(resumed.optimizers["generator"], plain.optimizers["generator"])
        return state_elements(zero.optimizers["generator"]), state_elements(plain.optimizers["generator"])

    (first, whole), (second, _) = ranks(2).run(job)
    assert first + second == whole


@every_stage
def test_a_new_optimizer_skips_an_overflow(ranks, stage):
    def job():
        zero, model = shard(stage, precision="16-mixed")
        replace(zero, model)
        z, before = batches(1)[0][1], [p.detach().clone() for p in model.generator.parameters()]
        update(zero, "generator", lambda: 1e6 * model.generator(z).float().sum())
        assert zero.optimizers["generator"].skipped_steps == 1
        assert_same([p.detach().clone() for p in model.generator.parameters()], before, rtol=0, atol=0)

    ranks(2).run(job)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_an_optimizer_that_was_never_handed_over_is_named(ranks, precision):
    def job():
        _zero, model = shard(2, precision=precision)
        expect, kind = (pytest.warns, UserWarning) if precision == "32-true" else (pytest.raises, RuntimeError)
        with expect(kind, match=r'SGD that gan_zero was not given.*zero\.optimizers\["generator"\]'):
            sgd(model.generator.parameters()).step()

    ranks(1).run(job)


def test_a_change_on_one_rank_alone_is_an_error_on_all(ranks):
    def job():
        zero, model = shard(2)
        if torch.distributed.get_rank() == 0:
            zero.optimizers["generator"] = sgd(model.generator.parameters())
        with pytest.raises(gan_zero.CollectiveError, match="out of step"):
            train(zero, model, count=1)

    ranks(2).run(job, disposable=True)


@every_stage
def test_two_runs_share_a_frozen_network(ranks, stage):
    def trained(start):
        torch.manual_seed(1)
        teacher = mlp(WIDTH, 7).requires_grad_(False)
        made = [build(lambda: Pair(teacher=teacher)) for _ in range(2)]
        runs = [(start(*each), each[0]) for each in made]
        for index, (_, z) in enumerate(batches(5)):
            run, model = runs[index % 2]
            update(run, "generator", lambda model=model, z=z: teacher(model.generator(z)).square().mean())
        return [model for _, model in runs]

    def job():
        sharded = trained(lambda model, optimizers: gan_zero.GANZero(model, optimizers, stage=stage))
        for model, plain_model in zip(sharded, trained(Plain), strict=True):
            assert_same_weights(model, plain_model)

    ranks(2).run(job)


@every_stage
def test_a_bare_backward_averages_the_gradients_of_a_new_group(ranks, stage):
    def loop(run, model, index, real, z):
        if index == 2:
            grow_a_group(run, model)
        model.zero_grad()
        g_loss(model, model.generator(z)).backward()
        if isinstance(run, Plain):
            average_gradients(model)
        norm = nn.utils.clip_grad_norm_(model.generator.parameters(), 0.05)
        run.optimizers["generator"].step()
        return norm

    ranks(2).run(check, stage, loop)


class Noting(torch.optim.SGD):
    """It needs all its tensors, and keeps an entry that differs by rank."""

    def step(self, closure=None):
        total = sum(p.grad.norm() for p in self.param_groups[0]["params"])
        for p in self.param_groups[0]["params"]:
            p.grad.div_(total)
            self.state[p]["rank"] = torch.full((2, 2), float(torch.distributed.get_rank()))
        super().step()


def test_a_change_does_not_compare_the_state_of_the_optimizers_that_stay(ranks):
    def loop(run, model, index, real, z):
        if index == 1:
            run.optimizers["discriminator"] = adam(model.discriminator.parameters())
        alternate(run, model, index, real, z)

    def optimizers(model):
        return {
            "generator": Noting(model.generator.parameters(), 0.05),
            "discriminator": sgd(model.discriminator.parameters()),
        }

    ranks(2).run(check, 2, loop, optimizers=optimizers)


def test_stepping_a_new_player_on_gradients_that_nothing_has_averaged_is_refused(ranks):
    def job():
        zero, model = shard(2)
        model.head = new_layer(model)
        zero.optimizers["head"] = optimizer = sgd(model.head.parameters())
        before = model.head.weight.detach().clone()
        model.head(batches(1)[0][0]).square().mean().backward()
        with pytest.raises(RuntimeError, match=r'has not been sharded yet.*zero.optimizers\["head"\].step'):
            optimizer.step()
        assert torch.equal(model.head.weight, before)

    ranks(2).run(job)
