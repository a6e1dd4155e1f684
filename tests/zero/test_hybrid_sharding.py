"""`shard_size`: the state is sharded within each run of ranks, and replicated across them."""

import collections
import math
import os

import lightning_support
import pytest
import torch
import torch.distributed as dist
from parity import (
    SMALL,
    assert_same,
    assert_same_optimizer,
    assert_same_weights,
    build,
    check,
    every_device,
    held,
    shard,
    train,
)
from plain_torch import (
    LATENT,
    WIDTH,
    Pair,
    Plain,
    alternate,
    batches,
    d_loss,
    g_loss,
    mlp,
    two_optimizers,
    update,
)
from torch.nn.utils import clip_grad_norm_
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gan_zero
from gan_zero.checkpoint.manifest import Manifest

sharded_stages = pytest.mark.parametrize("stage", [1, 2, 3])


def as_nodes(*nodes):
    os.environ["GROUP_RANK"] = str(nodes[dist.get_rank()])


def of_all_ranks(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found


def looking_between_backwards(run, model, index, real, z):
    """Each look averages the replicas, and what is added afterwards must be averaged again."""
    params, seen = list(model.discriminator.parameters()), []
    with run.phase("discriminator") as optimizer:
        run.backward(d_loss(model, real[:2], model.generator(z[:2])))
        seen.append(clip_grad_norm_(params, 0.3) if isinstance(run, Plain) else optimizer.clip_grad_norm_(0.3))
        run.backward(d_loss(model, real[2:4], model.generator(z[2:4])))
        params[0].grad.mul_(0.5)
        run.backward(lightning_support.r1(model, real))
        seen += [params[2].grad.clone(), params[0].grad.norm()]
        run.backward(d_loss(model, real[4:], model.generator(z[4:])))
        optimizer.step()
    with run.phase("generator") as optimizer:
        fake = model.generator(z)
        run.backward(g_loss(model, fake) + (model.generator[0].bias * (dist.get_rank() == 3)).sum())
        optimizer.step()
    return seen


@sharded_stages
@pytest.mark.parametrize(("shard_size", "offload"), [(1, False), (2, False), (2, True)])
@every_device
def test_replicas_train_as_plain_torch(ranks, stage, shard_size, offload, device):
    options = {"shard_size": shard_size, "offload_optimizer": offload, "device": device}
    ranks.on(device, 4).run(check, stage, looking_between_backwards, count=2, **options)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_parameter_that_one_replica_alone_reaches(ranks, stage):
    def loop(run, model, index, real, z):
        layers = model.generator if dist.get_rank() == 3 else model.generator[:3]
        update(run, "generator", lambda: layers(z).square().mean())

    ranks(4).run(check, stage, loop, count=2, shard_size=2)


@pytest.mark.parametrize("stage", [2, 3])
def test_an_optimizer_that_needs_whole_tensors_joins_during_the_run(ranks, stage):
    def loop(run, model, index, real, z):
        if index == 1:
            model.generator.append(torch.nn.Linear(WIDTH, WIDTH))
            run.optimizers["generator"] = torch.optim.Adafactor(model.generator.parameters(), 0.01)
        alternate(run, model, index, real, z)

    ranks(4).run(check, stage, loop, count=3, shard_size=2)


@pytest.mark.parametrize("stage", [1, 3])
def test_an_overflow_on_one_rank_skips_the_step_on_every_replica(ranks, stage):
    def job():
        zero, model = shard(stage, precision="16-mixed", shard_size=2)
        before, z = gan_zero.full_state_dict(model), batches()[0][1]
        update(zero, "generator", lambda: model.generator(z).mean() * (math.inf if dist.get_rank() == 3 else 1e-3))
        assert zero.optimizers["generator"].skipped_steps == 1
        assert_same(gan_zero.full_state_dict(model), before, rtol=0, atol=0)

    ranks(4).run(job)


class Crossing(TorchDispatchMode):
    """Sums the bytes that this rank gives to or takes from collectives that span both pairs of ranks."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        if func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
            if group.size() != 2 or dist.get_process_group_ranks(group) not in ([0, 1], [2, 3]):
                self.bytes += sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        return func(*args, **(kwargs or {}))


@sharded_stages
def test_one_all_reduce_of_a_shard_crosses_nodes_and_the_replicas_stay_identical(ranks, stage):
    def job():
        as_nodes(0, 0, 1, 1)
        wide = lambda: Pair(mlp(LATENT, 200, 200, WIDTH), mlp(WIDTH, 200, 200, 1))  # noqa: E731
        shard_bytes = sum(param.nbytes for param in wide().parameters()) / 2
        zero, model = shard(stage, wide, shard_size="node", deepspeed_config=None)
        for real, z in batches(3):
            with Crossing() as crossing:
                for player, loss in {"discriminator": lambda m, f: d_loss(m, real, f), "generator": g_loss}.items():  # noqa: B023
                    with zero.phase(player) as optimizer:
                        for part in z.split(2):
                            zero.backward(loss(model, model.generator(part)))
                        optimizer.clip_grad_norm_(0.01)
                        optimizer.step()
        assert 0.99 <= crossing.bytes / shard_bytes <= 1.1
        states = [state for each in zero.optimizers.values() for state in each.state.values()]
        moments = of_all_ranks(torch.cat([held(value).flatten() for state in states for value in state.values()]))
        weights = of_all_ranks([param.detach().clone() for param in model.parameters()])
        assert_same((moments[:2], weights[:2]), (moments[2:], weights[2:]), rtol=0, atol=0)

    ranks(4).run(job)


@pytest.mark.parametrize("stage", [2, 3])
def test_replicas_that_update_differently_are_an_error(ranks, stage):
    def job():
        zero, model = shard(stage, shard_size=2)
        zero.optimizers["generator"].param_groups[0]["lr"] *= 1 + dist.get_rank() // 2
        with pytest.raises(RuntimeError, match="same learning rate"):
            train(zero, model, count=2)

    ranks(4).run(job)


def test_a_checkpoint_is_written_once_and_resumes_in_any_layout(ranks, tmp_path):
    legs = [(4, 3, 2), (2, 2, None), (4, 1, 1), (4, 2, 2)]  # Ranks, stage and shard size.

    def same_on_all_ranks(run, model, index, *_):
        alternate(
            run, model, index, *torch.randn(6, WIDTH + LATENT, generator=torch.manual_seed(index)).split(WIDTH, 1)
        )

    def leg(number, stage, shard_size):
        zero, model = shard(stage, shard_size=shard_size)
        ema = zero.ema("generator", decay=0.5)
        if number:
            zero.load(tmp_path / str(number - 1))
        same_on_all_ranks(zero, model, number)
        ema.update()
        zero.save(tmp_path / str(number))

        plain_model, optimizers = build()
        average = plain_model.generator[0].weight.detach().clone()
        for index in range(number + 1):
            same_on_all_ranks(Plain(plain_model, optimizers), plain_model, index)
            average.lerp_(plain_model.generator[0].weight.detach(), 0.5)
        assert_same_weights(model, plain_model)
        assert_same_optimizer(zero.optimizers["generator"], optimizers["generator"])
        with ema.applied():
            assert_same(model.generator[0].weight.detach(), average)

    for number, (size, stage, shard_size) in enumerate(legs):
        ranks(size).run(leg, number, stage, shard_size)

    manifest, written = Manifest.read(tmp_path / "3" / "manifest.json"), collections.Counter()
    for fragment in (each for fragments in manifest.fragments.values() for each in fragments):
        written[int(fragment.file.split("-")[1])] += fragment.numel
    assert manifest.version == 1
    assert written.total() == sum(math.prod(info.shape) for info in manifest.tensors.values())
    assert all(abs(written[rank] - written[rank + 2]) <= len(manifest.tensors) for rank in (0, 1))


def test_a_model_built_into_shards_starts_from_rank_0_and_reuses_the_groups(ranks):
    def job():
        plain_model, optimizers = build()
        train(Plain(plain_model, optimizers), plain_model, count=2)
        torch.manual_seed(dist.get_rank())
        with gan_zero.GANZero.init_sharded("cpu", shard_size=2):
            model = Pair()
        groups = set(gan_zero.torch_private.process_groups())
        zero = gan_zero.GANZero(model, two_optimizers(model), stage=3, shard_size=2, deepspeed_config=SMALL)
        train(zero, model, count=2)
        assert_same_weights(model, plain_model)
        assert set(gan_zero.torch_private.process_groups()) == groups
        with pytest.raises(ValueError, match="same `shard_size`"):
            gan_zero.GANZero(model, two_optimizers(model), stage=3)

    ranks(4).run(job)


def test_the_strategy_builds_and_trains_within_nodes(ranks):
    class Deferred(lightning_support.Scheduled):
        def configure_model(self):
            lightning_support.add_networks(self)

    def job():
        as_nodes(0, 0, 1, 1)
        plain_model, optimizers = build()
        for real, z in batches(2):
            alternate(Plain(plain_model, optimizers), plain_model, 0, real, z)
        strategy = lambda **options: gan_zero.GANZeroStrategy(shard_size="node", **options)  # noqa: E731
        module = Deferred({"phases": [{"name": "discriminator"}, {"name": "generator"}]})
        trainer = lightning_support.trainer(3, strategy_class=strategy)
        trainer.fit(module, lightning_support.loader(batches(2)))
        assert_same_weights(module, plain_model)
        assert 2 * len(module.generator[2].weight.ds_tensor) >= module.generator[2].weight.numel()

    ranks(4).run(job)


@pytest.mark.parametrize(
    ("stage", "shard_size", "nodes", "message"),
    [
        (0, 3, (0, 0, 0, 0), "does not divide the number of ranks, 4. Use 1, 2, 4"),
        (2, 8, (0, 0, 0, 0), "does not divide"),
        (2, "node", (0, 0, 0, 1), r"the nodes have \[3, 1\]"),
        (3, "node", (0, 1, 0, 1), "consecutive"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_on_all_ranks(ranks, stage, shard_size, nodes, message):
    def job():
        as_nodes(*nodes)
        with pytest.raises(ValueError, match=message):
            shard(stage, shard_size=shard_size)

    ranks(4).run(job)
