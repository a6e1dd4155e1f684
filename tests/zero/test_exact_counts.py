"""Bytes and read-backs are exact, so their targets are tests. The meters are the benchmark's, not the library's."""

import contextlib
import functools
import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fast_path_gans import D, G, Toy, batches, fit
from live_memory import live_bytes
from parity import every_device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(BENCHMARKS))

from zero import contenders  # noqa: E402
from zero.measure import short_run  # noqa: E402
from zero.memory import Peak  # noqa: E402
from zero.traffic import Traffic  # noqa: E402
from zero.workloads import PLAYERS, Stack  # noqa: E402

CPU = torch.device("cpu")
BUCKET = 2**15  # Elements.


def stack(device=CPU):
    torch.manual_seed(0)
    workload = Stack(128, 8, depth=6).to(device)
    workload.list_parameters()
    return workload


def sharded(workload, stage, **keys):
    from gan_zero import GANZero

    config = {"zero_optimization": {"reduce_bucket_size": BUCKET, **keys}}
    optimizers = {player: workload.optimizer(player) for player in PLAYERS}
    return contextlib.closing(GANZero(workload, optimizers, stage=stage, deepspeed_config=config))


def weight_bytes(workload):
    return {player: sum(param.nbytes for param in getattr(workload, player).parameters()) for player in PLAYERS}


def test_meters_agree_with_sums_done_by_hand(ranks):
    def check():
        with Traffic() as traffic:
            dist.all_reduce(torch.ones(100))
            dist.broadcast(torch.ones(10), 0)
            dist.all_gather([torch.empty(5), torch.empty(5)], torch.ones(5))
        with Peak(CPU) as peak:
            torch.empty(10**6)
            kept = torch.empty(1000)
            peak.mark()
            torch.empty(500)
            torch.empty(300)
        return traffic.bytes, traffic.calls, peak.bytes - kept.nbytes

    assert ranks(2).run(check) == [(4 * (200 + 10 + 10), 3, 2000)] * 2


@pytest.mark.parametrize("stage", [1, 2])
def test_a_phase_moves_one_all_reduce_of_its_own_player(ranks, stage):
    def check():
        workload = stack()
        sizes, real = weight_bytes(workload), workload.real(CPU, dist.get_rank())
        with sharded(workload, stage) as zero:
            for step in workload.steps * 2:
                with Traffic() as traffic, zero.phase(step.player) as optimizer:
                    zero.backward(workload.loss(step, real))
                    optimizer.step()
                # The idle player is about as large, so even a twentieth of it would show.
                assert 1 <= traffic.bytes / (2 * sizes[step.player]) <= 1.05

    ranks(2).run(check)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_model_state_follows_the_formula_of_zero(ranks, size):
    def check(stage):
        gc.collect()
        gc.freeze()
        try:
            workload = stack()
            sizes, real = weight_bytes(workload), workload.real(CPU, dist.get_rank())
            weights = sum(sizes.values())
            # Stage 3's weights for the next pass would come on top.
            with sharded(workload, stage, stage3_prefetch_bucket_size=0, stage3_max_reuse_distance=0) as zero:
                for index, step in enumerate(workload.steps * 2):
                    with zero.phase(step.player) as optimizer:
                        zero.backward(workload.loss(step, real))
                        if index >= len(workload.steps):  # Adam's two moments exist by now.
                            # Each with the first stage that shards it. This backward is the last before its update.
                            parts = (2 * weights, 1), (sizes[step.player], 1), (weights, 3)
                            formula = sum(part / (size if stage >= first else 1) for part, first in parts)
                            # No bucket is in flight after a backward, so none is allowed for.
                            assert 0.9 * formula <= live_bytes() <= 1.1 * formula, (stage, live_bytes(), formula)
                        optimizer.step()
        finally:
            gc.unfreeze()

    for stage in range(4):
        ranks(size).run(check, stage, timeout=120)
    if size > 2:
        ranks(size).close()


@pytest.mark.heap
@every_device
def test_peak_on_one_rank_is_that_of_plain_torch(ranks, device):
    def peak(name):
        where = torch.device(device)
        measured = short_run(contenders.load(name), functools.partial(stack, where), where)["peak_bytes"]
        gc.collect()
        return measured - (torch.cuda.memory_allocated() if device == "cuda" else 0)  # cuBLAS's large workspaces stay.

    pool = ranks.on(device, 1)
    plain = pool.run(peak, "plain")[0]
    assert plain > 3 * sum(weight_bytes(stack()).values())
    for stage in range(3):
        assert pool.run(peak, f"ganzero-{stage}")[0] <= 1.05 * plain


class ReadBacks(TorchDispatchMode):
    """Counts reads of values that come from this iteration's batch. On a GPU, each would wait for the device."""

    def __init__(self, batch):
        super().__init__()
        self.count, self._fresh = 0, {batch.untyped_storage()._cdata: batch}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        inputs, outputs = ([t for t in tree_leaves(x) if torch.is_tensor(t)] for x in ((args, kwargs), result))
        if any(tensor.untyped_storage()._cdata in self._fresh for tensor in inputs):
            self.count += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
            if func.namespace == "c10d":
                outputs = inputs
            elif result is None:  # The `_foreach` operations that work in place.
                outputs = args[0]
            self._fresh.update({t.untyped_storage()._cdata: t.data for t in outputs if t.numel()})
        return result


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(("fused", "expected"), [(True, 0), (False, 1)])
def test_read_backs_of_a_step_with_clipping_and_the_finite_check(ranks, stage, fused, expected):
    class Counted(Toy):
        def configure_optimizers(self):
            return [torch.optim.Adam(net.parameters(), fused=fused) for net in (self.generator, self.discriminator)]

        def training_step(self, batch, batch_idx):
            with ReadBacks(batch) as reads:
                super().training_step(batch, batch_idx)
            self.counts.append(reads.count)

    def check():
        module = Counted([D, G])
        # One update in each iteration, so that a flag which is read at the next update is not fresh.
        phases = [D | {"every": 2}, G | {"every": 2, "offset": 1}]
        module.schedule = {"phases": phases, "players": {player: {"clip_norm": 0.1} for player in PLAYERS}}
        module.counts = []
        fit(module, batches([8] * 4), stage=stage)
        return module.counts

    assert ranks(2).run(check) == [[expected] * 4] * 2


@pytest.mark.slow
def test_benchmark_command_writes_its_table_record_and_plot(tmp_path):
    options = "--device cpu --ranks 2 --models small --rounds 1 --blocks 1 --contenders strategy-1 merged-adam"
    command = [sys.executable, BENCHMARKS / "compare.py", *options.split(), "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    plain, ours, merged = json.loads((tmp_path / "compare.json").read_text())["models"]["small"]["rows"]
    assert ours["distance"] < 1e-5 and merged["distance"] > 0.1
    assert 0 < ours["peak_bytes"] < plain["peak_bytes"]
    assert 0 < plain["traffic_bytes"] < merged["traffic_bytes"]
    assert "| strategy-1 " in (tmp_path / "compare.md").read_text()
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_many_small_tensors_do_not_overfill_a_bucket():
    from gan_zero.zero.layout import Slot, fill_buckets
    from gan_zero.zero.settings import Settings

    def sizes(*counts):
        params = [torch.nn.Parameter(torch.empty(count)) for count in counts]
        slots = [Slot("", param, 1 << index, param.shape, param) for index, param in enumerate(params)]
        buckets = fill_buckets("player", [slots], Settings(bucket_elements=160), 2)
        return [sum(slot.shape.numel() for slot in bucket.slots) for bucket in buckets]

    assert sizes(*[5] * 100) == [170, 170, 160]
    assert sizes(500, 5, 500, 5) == [505, 505]
    assert sizes(5, 500, 5, 100, 100) == [505, 105, 100]
