"""Buffers under `GANZero`, beside the same networks in real `DistributedDataParallel`s."""

import contextlib
import copy
import io
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from codebooks import Quantiser, inner, networks, train, under_ddp, values
from parity import SMALL, assert_same, every_stage
from plain_torch import LATENT, WIDTH, Pair, batches, mlp
from processes import EMULATED
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gan_zero
from gan_zero import torch_private
from gan_zero.comm.tree import Tree

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def sharded(stage, device="cpu", make=Quantiser, hold=lambda g, d: {"g": g, "d": d}, **options):
    """Return the `GANZero`, and the arguments of `train`."""
    g, d, opt_g, opt_d = networks(device, make)
    zero = gan_zero.GANZero(hold(g, d), {"g": opt_g, "d": opt_d}, stage=stage, deepspeed_config=SMALL, **options)
    return zero, (g, d, opt_g, opt_d, zero.backward)


def edit_on_each_rank(g, z):
    inner(g).codes.data.add_(z[0, 0])


@every_stage
def test_buffers_are_broadcast_when_ddp_would(ranks, stage):
    def job():
        for loop in ({}, {"fakes": contextlib.nullcontext}, {"between": edit_on_each_rank}):
            assert_same(train(*sharded(stage)[1], **loop), train(*under_ddp(), **loop))

    ranks(2).run(job)


@pytest.mark.parametrize(("stage", "shard_size"), [(2, 2), pytest.param(3, 2, marks=pytest.mark.slow)])
def test_replicas_take_rank_0s_buffers_too(ranks, stage, shard_size):
    ranks(4).run(lambda: assert_same(train(*sharded(stage, shard_size=shard_size)[1]), train(*under_ddp())))


def test_the_options_mean_what_ddps_do(ranks):
    def job():
        assert_same(train(*sharded(2, broadcast_buffers=False)[1]), train(*under_ddp(broadcast_buffers=False)))
        g, d, *optimizers = under_ddp()
        g.broadcast_buffers = d.broadcast_buffers = False  # Older DDPs have no `forward_sync_buffers`.
        assert_same(train(*sharded(3, forward_sync_buffers=False)[1]), train(g, d, *optimizers))
        with pytest.raises(ValueError, match="`broadcast_buffers` must be True or False"):
            sharded(2, broadcast_buffers="no")

    ranks(2).run(job)


class Sampler(Pair):
    def forward(self, z):
        return self.generator(z)


def test_one_module_may_hold_the_networks_or_be_one(ranks):
    def job():
        expected = train(*under_ddp())
        for hold in (Pair, Sampler, lambda g, d: nn.ModuleDict({"g": g, "critics": nn.ModuleList([d])})):
            assert_same(train(*sharded(2, hold=hold)[1]), expected)

        def fit(wrap):
            g, d, *optimizers = networks()
            model, backward = wrap(
                nn.Sequential(g, d, nn.Linear(1, WIDTH, bias=False).requires_grad_(False), d), optimizers
            )
            for _, z in batches(3):
                backward(model(z).square().mean())
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            return values(model)

        found = fit(lambda model, both: (model, gan_zero.GANZero(model, dict(zip("gd", both, strict=True))).backward))
        assert_same(found, fit(lambda model, _: (DistributedDataParallel(model), torch.Tensor.backward)))

    ranks(2).run(job)


def ignoring(*names):
    def make():
        network = Quantiser()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(network, list(names))
        network.layers[0].bias.requires_grad_(False)
        return network

    return make


def test_what_ddp_is_told_to_ignore_stays_each_ranks_own(ranks):
    def job():
        make = ignoring("codes", "layers.0.bias")
        assert_same(train(*sharded(2, make=make)[1]), train(*under_ddp(make=make)))
        with pytest.raises(ValueError, match=r"different values of g.layers.0.bias.*use stage 2"):
            sharded(3, make=make)
        with pytest.raises(ValueError, match=r"told to ignore g.layers.0.weight"):
            sharded(2, make=ignoring("layers.0.weight"))

    ranks(2).run(job)


def test_a_cache_whose_shape_differs_by_rank_is_left_alone(ranks):
    class Cached(Quantiser):
        def forward(self, x):
            self.register_buffer("table", torch.ones(1 + dist.get_rank()), persistent=False)
            return super().forward(x)

    def job():
        found = train(*sharded(2, make=Cached)[1])
        assert_same(found.pop(7), torch.ones(1 + dist.get_rank()))
        assert_same(found, train(*under_ddp()))

    ranks(2).run(job)


def test_a_module_that_joins_later_gets_rank_0s_buffers(ranks):
    def job():
        zero, (g, *rest) = sharded(2, forward_sync_buffers=False)
        train(g, *rest, steps=range(1))
        own, g.late = g.codes.clone(), Quantiser()
        zero.optimizers["g"].add_param_group({"params": g.late.parameters()})
        assert zero.optimizers and torch.equal(g.codes, own)
        return g.late.codes.tolist()

    first, second = ranks(2).run(job)
    assert first == second


# One rank alone.


def sample(rank, *, count=1, mode=torch.no_grad, training=True, wait=lambda: None):
    def between(g, z):
        if dist.get_rank() == rank:
            network = inner(g).train(training)
            with mode():
                for _ in range(count):
                    network(z)
            network.train()
        wait()

    return between


def train_and_meet(stage, make=Quantiser, device="cpu", **loop):
    """Without a meeting, the others would go from the last samples into a collective of the test's."""
    _, (g, d, *rest) = sharded(stage, device, make)
    steps = itertools.count(1)

    def between(g, z):
        loop["between"](g, z)
        if next(steps) == 3:
            gan_zero.barrier(g)

    return train(g, d, *rest, **loop | {"between": between})


@pytest.mark.parametrize(("stage", "rank"), [(2, 0), (0, 1)])
def test_one_rank_samples_while_the_others_go_on(ranks, stage, rank):
    def job():
        for fakes, options in [
            (torch.no_grad, {"training": False, "count": 50}),
            (torch.no_grad, {"mode": torch.enable_grad, "count": 2}),
            (contextlib.nullcontext, {"count": 2}),
            (contextlib.nullcontext, {"mode": torch.enable_grad, "training": False}),
        ]:
            loop = {"fakes": fakes, "between": sample(rank, **options)}
            assert_same(train_and_meet(stage, **loop), train(*under_ddp(), **loop))

    ranks(2).run(job)


def test_a_buffer_that_was_replaced_in_inference_mode_is_broadcast(ranks):
    def job():
        found = train_and_meet(2, fakes=contextlib.nullcontext, between=sample(1, mode=torch.inference_mode))
        assert_same(found, train(*under_ddp(), fakes=contextlib.nullcontext, between=sample(1)))

    ranks(2).run(job)


def test_one_rank_samples_at_stage_3(ranks):
    def job():
        loop = {"fakes": contextlib.nullcontext, "between": sample(0, count=3)}
        assert_same(train_and_meet(3, **loop), train(*under_ddp(), **loop))

    ranks(2).run(job)


def with_batch_norm():
    return nn.Sequential(mlp(LATENT, WIDTH), nn.BatchNorm1d(WIDTH))


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_rank_0_samples_in_the_same_modes_as_the_next_batch_begins_in(ranks, stage):
    def job():
        for mode in (torch.no_grad, torch.enable_grad) if stage < 3 else (torch.no_grad,):
            loop = {"fakes": mode, "between": sample(0, count=3, mode=mode)}
            found, expected = (
                train_and_meet(stage, with_batch_norm, **loop),
                train(*under_ddp(make=with_batch_norm), **loop),
            )
            if dist.get_rank():  # Its batch norm has rank 0's statistics from before the samples.
                del found[4:7], expected[4:7]
            assert_same(found, expected)

    ranks(2).run(job)


def with_spectral_norm():
    return nn.utils.spectral_norm(nn.Linear(LATENT, WIDTH))


@pytest.mark.parametrize(
    ("stage", "rank", "make", "mode"),
    [(2, 0, with_spectral_norm, torch.no_grad), (3, 1, Quantiser, torch.no_grad), (1, 0, Quantiser, torch.enable_grad)],
)
def test_such_a_sample_is_refused_if_it_changes_buffers_that_the_batch_reads(ranks, stage, rank, make, mode):
    def job():
        _, (g, *rest) = sharded(stage, make=make)
        found = train(g, *rest, fakes=mode, between=sample(rank, mode=mode, wait=lambda: gan_zero.barrier(g)))
        assert_same(found, train(*under_ddp(make=make), fakes=mode, between=sample(rank, mode=mode)))
        with pytest.raises(RuntimeError, match=r"has run g in training mode more often than the others"):
            train(g, *rest, fakes=mode, between=sample(rank, mode=mode))

    ranks(2).run(job)


@pytest.mark.slow
def test_one_rank_samples_while_the_others_wait_in_torchs_barrier(ranks):
    def job():
        loop = {"between": sample(0, count=50, wait=dist.barrier), "steps": range(2)}
        assert_same(train(*sharded(2)[1], **loop), train(*under_ddp(), **loop))

    ranks(2).run(job, timeout=60)  # Fifty waits for the watcher would take several times as long.


def test_forwards_in_gathered_or_with_the_average_count_for_nothing(ranks):
    def job():
        zero, arguments = sharded(3)
        ema = zero.ema("g", decay=0.5)

        def between(g, z):
            ema.update()
            with ema.applied(), torch.no_grad():
                g.eval()(z)
            with gan_zero.gathered(g):
                sample(0)(g.train(), z)

        assert_same(train(*arguments, between=between), train(*under_ddp(), between=sample(0)))

    ranks(2).run(job)


def test_a_network_stays_a_plain_module_to_copy_pickle_and_script(ranks):
    def job():
        zero, (g, *rest) = sharded(2, make=with_batch_norm)
        train(g, *rest, steps=range(1))
        if dist.get_rank() == 0:
            torch.save(g, file := io.BytesIO())
            assert b"gan_zero" not in file.getvalue()
            z = torch.randn(4, LATENT)
            copies = [copy.deepcopy(g.eval()), torch.export.export(g, (z,), strict=True).module()]
            if hasattr(torch.jit, "script"):
                copies += [torch.jit.script(g), torch.jit.trace(g, z)]
            assert_same([each(z) for each in copies], [g(z)] * len(copies))
        zero.close()
        assert torch_private.COMPILED_CALL not in vars(g)

    ranks(2).run(job)


# Other ways to call a network.


def test_a_network_that_is_trained_through_a_method_gets_rank_0s_buffers_after_each_step(ranks):
    def job():
        _, (g, d, *rest) = sharded(2)
        caller = nn.Module()
        caller.network, caller.forward = g, g.encode
        found = train(caller, d, *rest, fakes=contextlib.nullcontext)
        expected = train(*(wrapped := under_ddp()), fakes=contextlib.nullcontext)
        for index in range(4, 7):  # DDP would send these before the next forward.
            dist.broadcast(expected[index], 0)
        assert wrapped[0].require_forward_param_sync
        assert_same(found, expected)

    ranks(2).run(job)


@pytest.mark.parametrize("stage", [2, 3])
def test_reentrant_checkpointing_around_a_network(ranks, stage):
    def fit(g, optimizer, backward=torch.Tensor.backward):
        for real, z in batches(3):
            backward((checkpoint(g, z.requires_grad_(), use_reentrant=True) - real).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return values(g)

    ranks(2).run(lambda: assert_same(fit(*sharded(stage)[1][::2]), fit(*under_ddp()[::2])))


def test_a_broadcast_does_not_spoil_the_graph_of_an_earlier_forward(ranks):
    def job():
        zero, (g, *_) = sharded(2, make=lambda: with_batch_norm().eval())
        z = batches(1)[0][1]
        zero.backward((g(z) + g(z)).sum())  # Batch norm has saved its statistics, which DDP spoils in torch 2.11.
        assert_same(g[1].bias.grad + 0, torch.full((WIDTH,), 2.0 * len(z)))

    ranks(2).run(job)


def test_a_forward_in_a_func_transform_has_its_broadcast(ranks):
    def job():
        _zero, (g, *_) = sharded(2)
        z, g.training = torch.ones(3, LATENT), False
        expected = g(z)
        g.codes.add_(dist.get_rank())
        assert_same(torch.func.jvp(g, (z,), (z,))[0], expected)

    ranks(2).run(job)


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_networks_that_are_compiled_later_keep_their_broadcasts(ranks, stage):
    def job():
        zero, (g, d, *rest) = sharded(stage)
        options = {"backend": "eager", "fullgraph": stage < 3}
        d.compile(**options)
        with zero.phase("d"):
            pass
        assert_same(train(torch.compile(g, **options), d, *rest), train(*under_ddp()))

    ranks(2).run(job, timeout=120)


def scheduled(zero, g, d, *, twice=False, device="cpu", **keys):
    def d_loss(batch):
        with torch.no_grad():
            fake = g(batch[1])
        return (d(fake) - d(batch[0]) if twice else d(torch.cat([fake, batch[0]]))).square().mean()

    losses = {"d": d_loss, "g": lambda batch: (d(g(batch[1])) - 1).square().mean()}
    for batch in batches(5, device=device):
        if isinstance(zero, gan_zero.GANZero):
            zero.run({"phases": [{"name": name, **keys} for name in losses]}, losses, batch)
        else:
            for name, optimizer in zero.items():
                optimizer.zero_grad()
                losses[name](batch).backward()
                optimizer.step()
        edit_on_each_rank(g, batch[1])
    return values(g, d)


class InPlace(Quantiser):
    """A graph can't replay an assignment."""

    def encode(self, x):
        features = self.layers(x)
        return features - self.codes.lerp_(features.detach().mean(0), 0.5)


def check_schedule(stage, device="cpu", **keys):
    with (
        mock.patch.object(Quantiser, "encode", InPlace.encode),
        mock.patch("gan_zero.training.compiling.BACKEND", "aot_eager"),
    ):
        g, d, opt_g, opt_d = under_ddp(device)
        expected = scheduled({"d": opt_d, "g": opt_g}, g, d, device=device)
        zero, (g, d, *_) = sharded(stage, device)
        assert_same(scheduled(zero, g, d, device=device, **keys), expected)
        if keys:
            zero, (g, d, *_) = sharded(stage, device)
            with pytest.raises(RuntimeError, match=r"calls d twice.* d\.codes .*forward_sync_buffers=False"):
                scheduled(zero, g, d, twice=True, device=device, **keys)


@pytest.mark.parametrize(
    ("stage", "keys"),
    [(2, {}), (2, {"compile": True}), pytest.param(3, {"compile": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_schedule(ranks, stage, keys):
    ranks(2).run(check_schedule, stage, **keys, timeout=120)


@pytest.mark.gpu
def test_a_schedule_of_cuda_graphs(ranks):
    ranks.on("cuda", 2).run(check_schedule, 2, "cuda", cuda_graph=True, timeout=120)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
def test_broadcasts_on_gpus_never_wait_for_the_device(ranks, stage):
    def job():
        loop = {"fakes": contextlib.nullcontext, "between": sample(0, count=2)}
        assert_same(train_and_meet(stage, device="cuda", **loop), train(*under_ddp("cuda"), **loop))
        if EMULATED:
            from cuda_emulator import counters

            (_zero, (g, *_)), z = sharded(stage, "cuda"), torch.ones(3, LATENT, device="cuda")
            before = counters().host_syncs
            g(z), g(z)
            assert counters().host_syncs == before

    ranks.on("cuda", 2).run(job, timeout=120)


# Checkpoints, costs and layers that initialise from data.


def test_a_resumed_run_skips_the_broadcast_that_the_saved_one_skips(ranks, tmp_path):
    def evaluate(g, z):
        with torch.no_grad():
            g(z)

    def job():
        zero, arguments = sharded(2)
        train(*arguments, between=evaluate, steps=range(1))
        zero.save(tmp_path / "saved")
        zero, arguments = sharded(3)
        zero.load(tmp_path / "saved")
        assert_same(train(*arguments, between=evaluate, steps=range(1, 3)), train(*under_ddp(), between=evaluate))

    ranks(2).run(job)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_broadcast_costs_one_message_and_a_network_without_buffers_nothing(ranks, stage):
    def count(make, **options):
        _, arguments = sharded(stage, make=make, **options)
        train(*arguments)
        with (
            mock.patch.object(Tree, "union", autospec=True, side_effect=Tree.union) as messages,
            mock.patch.object(torch_private, "broadcast_coalesced", wraps=torch_private.broadcast_coalesced) as sent,
        ):
            train(*arguments, steps=range(1))
        return torch.tensor([messages.call_count, sent.call_count])

    def job():
        without = count(Quantiser, broadcast_buffers=False)
        # The discriminator runs three times. The generator runs twice, but the first forward has no gradients.
        assert (count(Quantiser) - without).tolist() == [4, 4]
        assert (count(lambda: mlp(LATENT, 7, WIDTH)) - without).tolist() == [3, 3]

    ranks(2).run(job)


class ActNorm(nn.Linear):
    def __init__(self):
        super().__init__(LATENT, WIDTH)
        self.register_buffer("initialized", torch.tensor(0, dtype=torch.uint8))

    def forward(self, x):
        if self.training and self.initialized.item() == 0:
            self.bias.data.copy_(-x.mean())
            self.initialized.fill_(1)
        return super().forward(x)


@every_stage
def test_actnorm_is_as_under_ddp_or_refused_with_a_fix_that_works(ranks, stage):
    def job():
        if stage == 0:
            assert_same(train(*sharded(0, make=ActNorm)[1]), train(*under_ddp(make=ActNorm)))
            return
        with pytest.raises(RuntimeError, match=r"edited g.bias differently.*gan_zero.gathered"):
            train(*sharded(stage, make=ActNorm)[1])
        _, (g, *rest) = sharded(stage, make=ActNorm)
        wrapped, z = under_ddp(make=ActNorm), batches(1)[0][1]
        with gan_zero.gathered(g), torch.no_grad():
            g(z)
        wrapped[0].module(z)
        dist.broadcast(wrapped[0].module.bias.data, 0)
        assert_same(train(g, *rest), train(*wrapped))

    ranks(2).run(job)
