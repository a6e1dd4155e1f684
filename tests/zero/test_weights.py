"""What users do with the weights themselves."""

import copy
import io
import time

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, assert_same_weights, build, check, every_stage, shard, train
from plain_torch import LATENT, WIDTH, Pair, Plain, alternate, batches, mlp
from torch import nn

import gan_zero


def then(action):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        return action(model, z)

    return loop


@every_stage
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("offload", [False, True])
def test_edits_in_place(ranks, size, stage, offload):
    def edit(model, z):
        first, second, third, *_ = model.discriminator.parameters()
        first.data.clamp_(-0.2, 0.2)
        second.data = second.data * 0.9
        with torch.no_grad():
            third[0] *= 0.5
            model.generator[0].bias -= 0.01
        nn.init.constant_(model.generator[2].bias, 0.1)

    options = {"offload_optimizer": offload and stage > 0, "offload_parameters": offload and stage == 3}
    ranks(size).run(check, stage, then(edit), **options)


class Drifting(nn.Linear):
    def forward(self, x):
        self.bias.data.add_(0.01)
        with torch.no_grad():
            self.weight.mul_(0.99)
        return super().forward(x)


@every_stage
def test_edits_inside_forward(ranks, stage):
    ranks(2).run(check, stage, model=lambda: Pair(Drifting(LATENT, WIDTH)))


@every_stage
def test_edits_inside_gathered(ranks, stage):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        with gan_zero.gathered(model.discriminator):
            if isinstance(run, Plain) or index % 2 or dist.get_rank() == 0:
                for p in model.discriminator.parameters():
                    p.detach().clamp_(-0.2, 0.2)

    ranks(3).run(check, stage, loop)


@every_stage
def test_training_inside_gathered(ranks, stage):
    def loop(run, model, index, real, z):
        with gan_zero.gathered(model), gan_zero.gathered(model.generator):
            alternate(run, model, index, real, z)
            return model.generator(z).detach()

    ranks(2).run(check, stage, loop)


@every_stage
def test_a_hand_written_ema(ranks, stage):
    def model():
        pair = Pair()
        pair.average = copy.deepcopy(pair.generator).requires_grad_(False)
        return pair

    def average(model, z):
        for slow, fast in zip(model.average.parameters(), model.generator.parameters(), strict=True):
            slow.data.mul_(0.5).add_(fast.data, alpha=0.5)
        with torch.no_grad():
            torch._foreach_lerp_(list(model.average.parameters()), list(model.generator.parameters()), 0.2)
        return model.average(z)

    ranks(2).run(check, stage, then(average), model)


@every_stage
def test_state_dict_and_load_state_dict(ranks, stage):
    def loop(run, model, index, real, z):
        if index == 0:
            run.live = model.generator.state_dict()  # In torch these tensors follow the weights.
        alternate(run, model, index, real, z)
        if index == 2:
            model.discriminator.load_state_dict({k: v / 2 for k, v in model.discriminator.state_dict().items()})
        return copy.deepcopy(dict(run.live)), copy.deepcopy(dict(model.state_dict()))

    ranks(2).run(check, stage, loop)


@every_stage
def test_deepcopy_and_pickle(ranks, stage):
    def copies(model, z):
        outside = copy.deepcopy(model.generator)
        with gan_zero.gathered(model.generator):
            inside = copy.deepcopy(model.generator)
        torch.save(model.generator, file := io.BytesIO())
        file.seek(0)
        made = outside, inside, torch.load(file, weights_only=False)
        assert {type(p) for network in made for p in network.parameters()} == {nn.Parameter}
        return [network(z).detach() for network in made[: 3 - dist.get_rank()]]

    ranks(2).run(check, stage, then(copies), count=2)


@every_stage
def test_swapping_weights_out_and_back(ranks, stage):
    def swap(model, z):
        kept = [p.data for p in model.generator.parameters()]
        for p in model.generator.parameters():
            p.data = torch.full_like(p, 0.1)
        result = model.generator(z).detach()
        for p, data in zip(model.generator.parameters(), kept, strict=True):
            p.data = data
        return result

    ranks(2).run(check, stage, then(swap))


@every_stage
def test_sampling_on_rank_0_inside_gathered(ranks, stage):
    def sample(model, z):
        with gan_zero.gathered(model.generator), torch.inference_mode():
            return model.generator(z) if dist.get_rank() == 0 else None

    ranks(2).run(check, stage, then(sample))


@every_stage
@pytest.mark.parametrize("others", ["train on", "wait in a barrier"])
def test_sampling_on_rank_0_outside_gathered(ranks, stage, others):
    def sample(model, z):
        with torch.no_grad():
            return model.generator(z) if dist.get_rank() == 0 else None

    def job():
        if stage < 3 or others == "train on":
            return check(stage, then(sample))
        _, model = shard(stage)
        if dist.get_rank() == 0:
            with pytest.raises(gan_zero.CollectiveError, match=r"rank 1: waiting in a collective.*gathered"):
                model.generator(batches()[0][1])
        dist.barrier()
        return None

    ranks(2).run(job, timeout=30)


def test_a_slow_rank_is_waited_for(ranks):
    def pause(model, z):
        time.sleep(4.5 * dist.get_rank() * (type(model.generator[0].weight) is not nn.Parameter))

    def job():
        zero, model = shard(3, collective_timeout=2)
        pause(model, None)
        train(zero, model, count=1)

    ranks(2).run(job)


@every_stage
def test_all_ranks_start_from_rank_0(ranks, stage):
    def model():
        pair = Pair(nn.Sequential(mlp(LATENT, WIDTH), nn.BatchNorm1d(WIDTH)), teacher=mlp(3, 4).requires_grad_(False))
        pair.generator[1].running_mean.normal_()
        return pair

    def reseeded():
        torch.manual_seed(dist.get_rank())
        return model()

    def job():
        plain_model, _ = build(model)
        _zero, sharded = shard(stage, reseeded)
        assert_same_weights(sharded, plain_model, rtol=0, atol=0)
        assert_same(list(sharded.buffers()), list(plain_model.buffers()), rtol=0, atol=0)

    ranks(2).run(job)


@every_stage
def test_full_state_dict_is_a_copy_on_rank_0(ranks, stage):
    def job():
        zero, model = shard(stage)
        before = gan_zero.full_state_dict(model.generator)
        train(zero, model, count=1)
        if dist.get_rank() == 0:
            assert_same(dict(before), dict(build()[0].generator.state_dict()), rtol=0, atol=0)
        return len(before)

    assert ranks(2).run(job) == [6, 0]


@every_stage
@pytest.mark.parametrize("size", [1, 2])
def test_the_model_works_after_close(ranks, size, stage):
    def job():
        plain_model, optimizers = build()
        train(Plain(plain_model, optimizers), plain_model)
        zero, model = shard(stage)
        train(zero, model)
        zero.close()
        z = batches()[0][1]
        assert zero.engine is None
        assert_same(model.generator(z), plain_model.generator(z))
        assert_same_weights(model, plain_model)
        with pytest.raises(RuntimeError, match="Build a new `GANZero`"):
            zero.optimizers["generator"].step()

    ranks(size).run(job)


class Codebook(nn.Module):
    """A frozen parameter that follows each rank's own batches."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(2, WIDTH), requires_grad=False)

    def forward(self, x):
        self.mean.data.lerp_(x.detach().mean(0), 0.5)
        return x - self.mean[0]


@every_stage
def test_frozen_parameters_may_differ_by_rank(ranks, stage, tmp_path):
    def model():
        return Pair(nn.Sequential(mlp(LATENT, 7, WIDTH), Codebook()))

    def job():
        plain_model, optimizers = build(model)
        for _ in range(2):
            train(Plain(plain_model, optimizers), plain_model, count=2)
        zero, sharded = shard(stage, model)
        train(zero, sharded, count=2)
        zero.save(tmp_path / "saved")
        state = gan_zero.full_state_dict(sharded)
        if dist.get_rank() == 0:
            assert_same(dict(gan_zero.load_weights(tmp_path / "saved")), dict(state), rtol=0, atol=0)
        zero, sharded = shard(stage, model)
        zero.load(tmp_path / "saved")
        train(zero, sharded, count=2)
        assert_same_weights(sharded, plain_model)

    ranks(2).run(job)


@every_stage
def test_trained_parameters_that_differ_by_rank(ranks, stage):
    def loop(run, model, index, real, z):
        model.generator[0].bias.data.add_(real.mean())
        alternate(run, model, index, real, z)

    def job():
        if stage == 0:
            plain_model, optimizers = build()
            train(Plain(plain_model, optimizers), plain_model, loop)
            train(*(run := shard(stage)), loop)
            return assert_same_weights(run[1], plain_model)
        with pytest.raises(RuntimeError, match=r"edited generator\.0\.bias differently.*gathered"):
            check(stage, loop)
        return None

    ranks(2).run(job)


class HandWrittenSpectralNorm(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        layer.left = nn.Parameter(torch.randn(layer.out_features), requires_grad=False)
        layer.right = nn.Parameter(torch.randn(layer.in_features), requires_grad=False)

    def forward(self, x):
        layer = self.layer
        layer.right.data = nn.functional.normalize(layer.weight.data.t() @ layer.left.data, dim=0)
        layer.left.data = nn.functional.normalize(layer.weight.data @ layer.right.data, dim=0)
        return nn.functional.linear(x, layer.weight / layer.left.dot(layer.weight.mv(layer.right)), layer.bias)


@every_stage
def test_vectors_replaced_between_two_forwards(ranks, stage):
    ranks(2).run(check, stage, model=lambda: Pair(None, mlp(WIDTH, 17, 7, 1, wrap=HandWrittenSpectralNorm)))


@every_stage
def test_a_forward_inside_gathered_and_its_backward_outside(ranks, stage):
    def loop(run, model, index, real, z):
        with run.phase("generator") as optimizer:
            with gan_zero.gathered(model):
                loss = (model.generator(z) * model.generator[4].bias).square().mean()
            run.backward(loss)
            optimizer.step()

    ranks(2).run(check, stage, loop)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_converting_a_network_and_back_between_steps(ranks, stage):
    """As loops do with `.cpu()` and `.cuda()` around a save."""
    ranks(2).run(check, stage, then(lambda model, z: model.generator.double().float()(z).detach()))
