"""One rank may read sharded weights and moments alone. The others serve it from wherever they next wait."""

import copy
import io
import textwrap
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, both, build, check, every_device, every_stage, shard, train
from plain_torch import LATENT, WIDTH, Pair, Plain, adam, alternate, batches, d_loss, g_loss, mlp, update
from processes import run_python, torchrun
from torch import nn

import gan_zero
from gan_zero.comm import watcher

SIZES = {"reduce_bucket_size": 100, "stage3_prefetch_bucket_size": 100, "stage3_param_persistence_threshold": 0}
CONFIG = {"zero_optimization": SIZES}  # Each layer has its own reduction and its own gather.


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@torch.no_grad()
def sample(run, model, z):
    return model.generator(z)


READS = {
    "weights": lambda run, model, z: dict(saved(model.state_dict())),
    "optimizers": lambda run, model, z: [saved(each.state_dict())["state"] for each in run.optimizers.values()],
    "full_state_dict": lambda run, model, z: dict(
        saved(model.state_dict()) if isinstance(run, Plain) else gan_zero.full_state_dict(model)
    ),
    "sample": sample,
    "sample with a graph": lambda run, model, z: model.discriminator(model.generator(z)).detach(),
    "norms": lambda run, model, z: [p.data.norm() for p in model.parameters()],
    "copy": lambda run, model, z: copy.deepcopy(model.generator)(z).detach(),
    "moments": lambda run, model, z: [each["exp_avg"].norm() for each in run.optimizers["generator"].state.values()],
}


def read_all(run, model, z):
    return {name: read(run, model, z) for name, read in READS.items()}


@every_device
@every_stage
@pytest.mark.parametrize("reader", [0, 1])
def test_a_rank_reads_while_the_other_trains_on(ranks, device, stage, reader):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        return read_all(run, model, z) if index == 2 and dist.get_rank() == reader else None

    ranks.on(device, 2).run(check, stage, loop, device=device, deepspeed_config=CONFIG)


@pytest.mark.parametrize(("size", "options"), [(3, {}), (4, {"shard_size": 2}), (2, {"offload_optimizer": True})])
def test_several_ranks_read_different_things(ranks, size, options):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        read = list(READS.values())[(index + 3 * dist.get_rank()) % len(READS)]
        return None if dist.get_rank() == 2 else read(run, model, z)

    ranks(size).run(check, 3, loop, count=4, deepspeed_config=CONFIG, **options)


@every_device
@pytest.mark.parametrize("place", ["between two forwards", "before backward", "before the step"])
def test_a_rank_reads_in_the_middle_of_a_phase(ranks, device, place):
    def loop(run, model, index, real, z):
        found = []

        def read_at(here):
            if here == place and index == 3 and dist.get_rank() == 1:
                found.extend([sample(run, model, z), READS["weights"](run, model, z)])

        update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)))
        with run.phase("generator") as optimizer:
            fake = model.generator(z)
            read_at("between two forwards")
            loss = g_loss(model, fake)
            read_at("before backward")
            run.backward(loss)
            read_at("before the step")
            optimizer.step()
        return found

    def job():
        with mock.patch.object(watcher, "_STALL_SECONDS", 0.4):
            check(3, loop, count=6, device=device, deepspeed_config=CONFIG)

    ranks.on(device, 2).run(job)


@every_device
@pytest.mark.parametrize("others", ["train on", "wait"])
def test_sampling_when_the_step_has_gathered_weights_that_stay_whole(ranks, device, others):
    """That gather opens a pass, so a rank may start the next one without asking."""

    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        if index < 3:
            return None
        found = sample(run, model, z) if dist.get_rank() == 0 else None
        if others == "wait" and not isinstance(run, Plain):
            gan_zero.barrier(model)
        return found

    def job():
        config = {"zero_optimization": SIZES | {"stage3_param_persistence_threshold": 20}}
        with mock.patch.object(watcher, "_STALL_SECONDS", 0.4):
            check(3, loop, count=6, device=device, deepspeed_config=config)

    ranks.on(device, 2).run(job, disposable=True)


def test_a_state_dict_that_one_rank_keeps_follows_the_updates(ranks):
    kept = {}

    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        if dist.get_rank() == 0:
            return {key: each.clone() for key, each in kept.setdefault(model, model.generator.state_dict()).items()}
        return None

    ranks(2).run(check, 3, loop, deepspeed_config=CONFIG)


def test_an_average_on_one_rank_leaves_the_weights_sharded(ranks):
    def job():
        found = []
        for stage in (0, 3):
            zero, model = shard(stage, lambda: Pair(mlp(LATENT, *[9] * 6, WIDTH)), deepspeed_config=CONFIG)
            average, most = [torch.zeros(p.shape) for p in model.generator.parameters()], 0
            for index, batch in enumerate(batches(3)):
                alternate(zero, model, index, *batch)
                for mean, p in zip(average, model.generator.parameters(), strict=True):
                    if dist.get_rank() == 0:
                        mean.lerp_(p.data, 0.5)
                    most = max(most, whole_weights(model))
            gan_zero.barrier(model)
            found.append(average)
            assert most <= 2
            assert not whole_weights(model)
        assert_same(*found)

    def whole_weights(model):
        """How many are whole, beside those that were gathered for the next pass."""
        shards = (getattr(p, "_gan_zero_shard", None) for p in model.parameters())
        return sum(
            each is not None and each.whole is not None and each.index not in each.owner._live for each in shards
        )

    ranks(2).run(job)


def test_all_ranks_edit_the_weights_while_one_lags_behind(ranks):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        found = READS["weights"](run, model, z) if dist.get_rank() == index % 2 else None
        for p in model.discriminator.parameters():
            p.data.mul_(0.9)
        return found

    ranks(2).run(check, 3, loop, deepspeed_config=CONFIG)


def test_an_edit_on_one_rank_is_still_refused(ranks):
    def job():
        zero, model = shard(3, deepspeed_config=CONFIG)
        train(zero, model, count=1)
        for p in model.generator.parameters() if dist.get_rank() == 0 else ():
            p.data.mul_(0.9)
        with pytest.raises(RuntimeError, match=r"generator\.0\.weight"):
            train(zero, model, count=1)

    ranks(2).run(job)


def test_ranks_that_run_different_modules(ranks):
    def model():
        return Pair(discriminator=nn.ModuleList(mlp(WIDTH, 11, 7, 1) for _ in range(3)))

    def loop(run, model, index, real, z):
        head = model.discriminator[index * dist.get_rank() % 3]
        update(run, "discriminator", lambda: head(real).square().mean())
        update(run, "generator", lambda: head(model.generator(z)).mean())

    def job():
        with mock.patch.object(watcher, "_STALL_SECONDS", 0.4):
            check(3, loop, model, count=6, deepspeed_config=CONFIG)

    ranks(2).run(job)


class HalvedMoments(torch.optim.Adam):
    def state_dict(self):
        found = super().state_dict()
        return found | {"state": {number: each["exp_avg"] * 0.5 for number, each in found["state"].items()}}


@pytest.mark.parametrize(
    "make", [lambda params: HalvedMoments(params, 1e-2, eps=1e-3), torch.optim.Adafactor], ids=["own code", "owners"]
)
def test_other_optimizers_are_saved_alone(ranks, make):
    def job():
        plain_model, optimizers = build(optimizers=both(make))
        zero, model = shard(2, optimizers=both(make))
        train(Plain(plain_model, optimizers), plain_model, count=2)
        train(zero, model, count=2)
        if dist.get_rank() == 1:
            assert_same(*(each["generator"].state_dict()["state"] for each in (zero.optimizers, optimizers)))
        zero.close()

    ranks(2).run(job)


EDITS = {
    "cleared": lambda optimizer, before: optimizer.state.clear(),
    "loaded": lambda optimizer, before: optimizer.load_state_dict(before),
    "zeroed": lambda optimizer, before: [each["exp_avg"].zero_() for each in optimizer.state.values()],
}


@pytest.mark.parametrize("edit", EDITS)
def test_moments_that_the_others_have_changed_since_are_not_served(ranks, edit):
    def job():
        zero, model = shard(2, optimizers=both(adam))
        train(zero, model, count=1)
        before = (optimizer := zero.optimizers["generator"]).state_dict()
        train(zero, model, count=1)
        with pytest.raises(gan_zero.CollectiveError, match=r"changed or deleted.*rank 0.*gan_zero\.barrier"):
            if dist.get_rank() == 0:
                optimizer.state_dict()
            EDITS[edit](optimizer, before)
            gan_zero.barrier(model)

    ranks(2).run(job)


SCRIPT = """
    import sys
    import torch
    import torch.distributed as dist
    from torch.distributed import destroy_process_group
    from parity import assert_same, build, shard, train
    from plain_torch import Plain

    def main():
        zero, model = shard(3)
        train(zero, model, count=2)
        plain_model, optimizers = build()
        train(Plain(plain_model, optimizers), plain_model, count=2)
        if dist.get_rank() == int(sys.argv[2]):
            assert_same(dict(model.state_dict()), dict(plain_model.state_dict()))
            assert_same(*(each["generator"].state_dict()["state"] for each in (zero.optimizers, optimizers)))
            print("saved")

    main()
    if sys.argv[1] == "destroy":
        destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "reader"), [("exit", 0), ("destroy", 1)])
def test_the_others_serve_from_the_end_of_the_script(tmp_path, ending, reader):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    assert "saved" in run_python(*torchrun(2), "train.py", ending, reader, cwd=tmp_path)


@every_device
def test_the_others_serve_while_they_destroy_the_process_group(ranks, device):
    def job():
        plain_model, optimizers = build(device=device)
        train(Plain(plain_model, optimizers), plain_model, count=2, device=device)
        zero, model = shard(3, device=device)
        train(zero, model, count=2, device=device)
        zero.close()
        if dist.get_rank() == 0:
            assert_same(dict(model.state_dict()), dict(plain_model.state_dict()))
        dist.destroy_process_group()

    ranks.on(device, 2).run(job, disposable=True)
