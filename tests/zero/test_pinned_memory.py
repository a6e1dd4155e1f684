"""How much host memory offloading pins. Only the emulator sees CUDA's allocation calls."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parity import check, shard
from plain_torch import LATENT, WIDTH, Pair, batches, d_loss, g_loss, mlp, two_optimizers, update
from processes import EMULATED

from gan_zero.comm.liveness import start_daemon
from gan_zero.memory.estimate import Estimator
from gan_zero.zero import pinned
from gan_zero.zero.pinned import HostRows, pinned_empty
from gan_zero.zero.settings import Settings

on_emulator = pytest.mark.skipif(not EMULATED, reason="reads the emulator's counters")
OPTIMIZER, WEIGHTS = {"offload_optimizer": True}, {"offload_parameters": True}
AWKWARD = 257  # Each rank's part of a square layer takes just over a power of two.


def wide():
    hidden = [AWKWARD] * 3
    teacher = mlp(WIDTH, *hidden, 1).requires_grad_(False)
    return Pair(mlp(LATENT, *hidden, WIDTH), mlp(WIDTH, *hidden, 1), teacher=teacher)


def stateless(model):
    """The plan then counts nothing on the host that is not pinned, so it hides no waste."""
    return {name: torch.optim.SGD(getattr(model, name).parameters(), 1e-3) for name in ("generator", "discriminator")}


@pytest.fixture(scope="module", autouse=True)
def new_ranks(ranks):
    """A run that an earlier file has left open may pin some bytes, and free them in the middle of a count."""
    ranks.on("cuda", 2).close()


def pinned_at_rest():
    """Free what earlier tests have left on this rank, which would hide a run's allocations, and reset the peak."""
    from cuda_emulator import pinned_memory

    gc.unfreeze()
    gc.collect()
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    return pinned_memory()[0]


def pinned_in_a_run(folder, stage, options):
    """The peak as a multiple of the plan's host memory, and the bytes that are still pinned after the run."""
    from cuda_emulator import pinned_memory

    settings = Settings(stage=stage, **options)
    model = wide()
    planned = sum(Estimator(model, stateless(model)).estimate(settings, dist.get_world_size())["host"].values())
    before = pinned_at_rest()

    config = {"zero_optimization": {"reduce_bucket_size": AWKWARD**2}}
    zero, model = shard(stage, wide, stateless, "cuda", deepspeed_config=config, **options)
    ema, dtype = zero.ema("generator", decay=0.9), settings.weight_dtype or torch.float32
    for index, batch in enumerate(batches(2, device="cuda")):
        real, z = (each.to(dtype) for each in batch)
        with zero.phase("discriminator") as optimizer:
            for part in z.split(2):
                zero.backward(d_loss(model, real, model.generator(part)))
            # These reach only a part of some buckets. The first begins as the earlier ones did, so it is not agreed.
            critic = model.discriminator
            zero.backward(critic[0].bias.sum() + critic[2].bias.sum() + critic[4:](real.new_ones(AWKWARD)).sum())
            zero.backward(sum(layer.bias.sum() for layer in critic[::2]))
            optimizer.step()
        with zero.phase("generator") as optimizer:
            for part in z.split(2):
                zero.backward(g_loss(model, fake := model.generator(part)) + model.teacher(fake).mean())
            optimizer.step()
        ema.update()
        with ema.applied():
            model.generator(z)
        zero.save(folder)
        zero.load(folder)
        if stage == 1 and index == 0:  # A parameter that joins brings a bucket, and must not bring a second block.
            zero.optimizers["generator"].add_param_group({"params": [model.teacher[0].bias]})
    zero.close()
    del zero, model, ema, optimizer, fake, critic
    _, peak = pinned_memory()
    return (peak - before) / planned, pinned_at_rest() - before


@pytest.mark.gpu
@on_emulator
@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (1, OPTIMIZER | {"precision": "bf16-true"}),
        (2, OPTIMIZER),
        (2, OPTIMIZER | {"precision": "16-mixed", "shard_size": 1}),
        (3, OPTIMIZER | {"precision": "16-true"}),
        (3, WEIGHTS),
        (3, {"offload_parameters": ["teacher"], "precision": "bf16-mixed"}),
        (3, OPTIMIZER | WEIGHTS | {"precision": "bf16-true"}),
    ],
    ids=str,
)
def test_offloading_pins_what_the_plan_says_and_gives_it_back(ranks, tmp_path, stage, options):
    for peak, left in ranks.on("cuda", 2).run(pinned_in_a_run, tmp_path / "saved", stage, options, timeout=120):
        # At stage 3, torch's kernels pin some kilobytes of their own, which show beside so small a model.
        assert 0.9 < peak < (1.2 if stage == 3 else 1.05) and left == 0


def uneven_losses(run, model, index, real, z):
    """Both players hold gradients at once, and backwards reach parts of buckets, which differ between the ranks."""
    critic, layers = model.discriminator, 1 + 2 * ((index + dist.get_rank()) % 3)
    for optimizer in run.optimizers.values():
        optimizer.zero_grad()
    run.backward(d_loss(model, real, model.generator(z)))
    run.backward(critic[:layers](real).square().mean())
    run.backward(g_loss(model, model.generator(z)))
    run.backward((critic[2].bias.sum() + model.generator[0].weight.sum()) / 10)
    for optimizer in run.optimizers.values():
        optimizer.step()
    update(run, "generator", lambda: g_loss(model, model.generator(z)))


@pytest.mark.gpu
@pytest.mark.parametrize(("stage", "options"), [(2, {}), (2, {"shard_size": 1})], ids=str)
def test_rows_that_are_reused_keep_every_sum(ranks, stage, options):
    ranks.on("cuda", 2).run(check, stage, uneven_losses, Pair, two_optimizers, 4, "cuda", **OPTIMIZER, **options)


@pytest.mark.gpu
@on_emulator
def test_pinned_memory_has_its_exact_size_and_lives_as_long_as_any_view(ranks):
    def job():
        from cuda_emulator import pinned_memory

        device = torch.device("cuda", torch.cuda.current_device())
        values = torch.ones(1, device=device)
        before = pinned_at_rest()
        view = pinned_empty(2**16 + 1, torch.float32, device)[5:]
        assert view.is_pinned() and pinned_memory()[0] == before + 4 * (2**16 + 1)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):  # Freeing would break the capture, so it is put off.
            held = pinned_memory()[0]
            values.add_(1)
            del view
            assert pinned_memory()[0] == held
        with pytest.raises(RuntimeError, match=r'could not pin 1.1 TB .*"pin_memory": false'):
            pinned_empty(2**40, torch.uint8, device)
        pinned_empty(1, torch.uint8, device)
        assert pinned_memory()[0] == held - 4 * (2**16 + 1) and (values + 1).item() == 2

    ranks.on("cuda", 2).run(job)


def test_a_row_is_reused_only_when_no_tensor_refers_to_it():
    rows = HostRows(lambda: 1024, torch.device("cpu"), pinned=False)
    first, second = rows.take(100, torch.float32), rows.take(100, torch.float32)
    address, view = first.data_ptr(), first.fill_(1)[90:].detach()
    second.fill_(2)
    del first
    third = rows.take(100, torch.float32).fill_(3)
    assert [set(each.tolist()) for each in (view, second, third)] == [{1}, {2}, {3}]
    del view
    assert rows.take(50, torch.float64).data_ptr() == address


@pytest.mark.gpu
def test_memory_that_a_watchers_thread_drops_is_freed_later_by_another(ranks):
    def work():
        device, held = torch.device("cuda", torch.cuda.current_device()), []
        held.append(pinned_empty(1000, torch.float32, device))
        with mock.patch.object(torch.cuda, "synchronize", wraps=torch.cuda.synchronize) as synchronize:
            start_daemon(held.clear).join()
            assert not synchronize.called and pinned._unused
            pinned_empty(1, torch.float32, device)
        assert not pinned._unused

    ranks.on("cuda", 2).run(work)
