"""`time_report`. Most tests run on a simulated clock, so that every figure is exact on any machine."""

import contextlib
import io
import pickle
import time
import types
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_support import Manual, Scheduled, loader, trainer
from parity import build, every_stage, shard
from plain_torch import alternate, batches, d_loss, g_loss, sgd
from processes import EMULATED
from ranks_harness import layout

import gan_zero
from gan_zero import time_report
from gan_zero.comm import collectives, tree
from gan_zero.timing import clocks

KINDS = "forward", "backward", "step", "waiting"
PLAYERS = "discriminator", "generator"


class Clock:
    """Stands still, except in `sleep`. An agreement ends when the last rank has come."""

    def __init__(self):
        self.now = 0.0

    def sleep(self, seconds):
        self.now += seconds

    def slow(self, loss, forward, backward):
        self.sleep(forward)
        loss.register_hook(lambda _: self.sleep(backward))
        return loss

    def slow_step(self, optimizer_class, seconds):
        step = optimizer_class.step
        return mock.patch.object(optimizer_class, "step", lambda *a, **k: self.sleep(seconds) or step(*a, **k))


@contextlib.contextmanager
def simulated(seconds_a_collective=0):
    clock, union, start = Clock(), tree.Tree.union, collectives.Started.__init__

    def meeting(*args):
        dist.all_reduce(latest := torch.tensor(clock.now, dtype=torch.float64), dist.ReduceOp.MAX)
        clock.now = latest.item()
        return union(*args)

    def slow_start(self, work, *args):
        start(self, types.SimpleNamespace(wait=lambda: clock.sleep(seconds_a_collective) or work.wait()), *args)

    with (
        mock.patch.object(clocks, "time", types.SimpleNamespace(perf_counter=lambda: clock.now)),
        mock.patch.object(tree.Tree, "union", meeting),
        mock.patch.object(collectives.Started, "__init__", slow_start),
    ):
        yield clock


def figures(report, phase):
    """Each rank's seconds of each kind."""
    return [list(rank) for rank in zip(*(report.seconds(phase, kind) for kind in KINDS), strict=True)]


def by_phases(stage, losses=lambda player, loss: loss, before=lambda index: None, count=6, backwards=1, **options):
    zero, model = shard(stage, **options)
    for index, (real, z) in enumerate(batches(count, device=options.get("device", "cpu"))):
        before(index)
        for player in PLAYERS:
            with zero.phase(player) as optimizer:
                for _ in range(backwards):
                    fake = model.generator(z)
                    loss = g_loss(model, fake) if player == "generator" else d_loss(model, real, fake)
                    zero.backward(losses(player, loss))
                optimizer.step()
    return zero, model


def test_a_simultaneous_phases_update_belongs_to_its_run(ranks):
    def job():
        with simulated() as clock, clock.slow_step(torch.optim.SGD, 4):
            zero, model = shard(2)
            losses = {
                "discriminator": lambda batch: clock.slow(d_loss(model, batch[0], batch[0]), 3, 5),
                "generator": lambda batch: clock.slow(g_loss(model, model.generator(batch[1])), 1, 2),
            }
            for batch in batches(8):
                zero.run({"phases": [{"name": name} for name in losses], "simultaneous": True}, losses, batch)
            report = time_report(model)
        assert [figures(report, phase) for phase in report.phases] == [[[3, 5, 4, 0]], [[1, 2, 0, 0]]]

    ranks(1).run(job)


@every_stage
def test_each_kind_has_its_own_time_and_the_slow_rank_is_named(ranks, stage):
    def job():
        with simulated() as clock, clock.slow_step(torch.optim.SGD, 4):
            late = 8 * dist.get_rank()
            slow = {"generator": (1, 2 + late), "discriminator": (3, 5)}
            zero, model = by_phases(stage, lambda player, loss: clock.slow(loss, *slow[player]))
            report = time_report(model.generator)
        zero.close()
        return report

    first, second = ranks(2).run(job)
    assert first.phases == PLAYERS and str(first) == str(second)
    assert figures(first, "generator") == [[1, 2, 0, 8], [1, 10, 0, 0]]
    assert figures(first, "discriminator") == [[3, 5, 4, 0]] * 2
    assert first.seconds() == [23, 23] and first.seconds(kind="forward") == [4, 4]
    assert first.slow_ranks == [1] and "Try" not in str(first)
    assert 'Rank 1 holds the others up. It takes 8.00 s longer than rank 0 in the backward of "generator"' in str(first)


def test_a_real_sleep_is_found(ranks):
    def job():
        def losses(player, loss):
            if player == "generator":
                dist.barrier()
                time.sleep(0.05 * dist.get_rank())
            return loss

        zero, model = by_phases(2, losses)
        zero.close()
        return time_report(model)

    report = ranks(2).run(job)[0]
    assert report.seconds("generator", "forward")[1] >= 0.05
    assert all(seconds > 0 for kind in KINDS for seconds in report.seconds("generator", kind))


def test_a_slow_loader_is_told_from_a_slow_phase_and_one_slow_batch_names_nobody(ranks):
    def job(slow_batches):
        with simulated() as clock:
            zero, model = by_phases(
                2,
                lambda player, loss: clock.slow(loss, 1, 1),
                lambda index: clock.sleep(6 * (dist.get_rank() == 0 and index in slow_batches)),
            )
            zero.close()
            return time_report(model)

    report = ranks(2).run(job, range(6))[0]
    assert figures(report, "discriminator") == [[1, 1, 0, 0], [1, 1, 0, 6]]
    assert 'Rank 0 holds the others up. It takes 6.00 s longer than rank 1 before "discriminator"' in str(report)
    assert ranks(2).run(job, [4])[0].slow_ranks == []


@pytest.mark.parametrize(
    ("stage", "backwards", "nodes", "advice"),
    [(0, 1, 1, "`stage=2`"), (2, 2, 1, "`stage=1`"), (3, 1, 1, "`keep_whole`"), (3, 1, 2, '`shard_size="node"`')],
)
def test_long_waits_on_all_ranks_name_a_setting(ranks, stage, backwards, nodes, advice):
    def job():
        with simulated(1) as clock, mock.patch.dict("os.environ", NODE_RANK=str(dist.get_rank() % nodes)):
            zero, model = by_phases(stage, lambda player, loss: clock.slow(loss, 0.25, 0), count=5, backwards=backwards)
            zero.close()
            return time_report(model)

    report = ranks(2).run(job)[0]
    assert report.seconds("generator", "forward") == [0.25 * backwards] * 2
    assert report.seconds(kind="backward") == report.seconds(kind="step") == [0, 0]
    assert advice in str(report).splitlines()[-1] and report.slow_ranks == []


def test_a_gather_costs_its_bytes_where_it_starts_and_its_wait_where_it_is_needed(ranks):
    def job():
        with simulated(3):
            zero, model = shard(0)
            group, waits = gan_zero.core.state_of(zero).group, []
            for _ in range(5):
                for player in PLAYERS:
                    with zero.phase(player) as optimizer:
                        while waits:
                            waits.pop().wait()
                        optimizer.step()
                        if player == "discriminator":
                            waits += collectives.start_all_gather(group, torch.zeros(100))
            zero.close()
            return time_report(model)

    report = ranks(2).run(job)[0]
    assert [report.bytes_sent(player)[0] for player in PLAYERS] == [200, 0]
    assert [report.seconds(player, "waiting")[0] > 0 for player in PLAYERS] == [False, True]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_bytes_are_those_of_a_ring(ranks, size):
    def job():
        def model():
            return torch.nn.ModuleDict({"only": torch.nn.Linear(300, 300, bias=False)})

        found = []
        for stage in range(4):
            zero, net = shard(stage, model, lambda m: {"only": torch.optim.SGD(m.parameters())}, deepspeed_config=None)
            for _ in range(4):
                with zero.phase("only") as optimizer:
                    zero.backward(net.only(torch.ones(300)).sum())
                    optimizer.step()
            found += time_report(net).bytes_sent("only")
            zero.close()
        return found

    assert ranks(size).run(job)[0] == pytest.approx([2 * 360_000 * (size - 1) / size] * 4 * size, rel=0.001)


def test_only_recent_runs_count_and_not_the_warm_up_or_a_save(ranks, tmp_path):
    def job():
        with simulated() as clock:
            zero, model = shard(2, optimizers=lambda model: {"discriminator": sgd(model.discriminator.parameters())})

            def train(count, seconds):
                for real, z in batches(count):
                    clock.sleep(seconds)
                    zero.backward(d_loss(model, real, model.generator(z)))
                    zero.optimizers["discriminator"].step()
                    model.zero_grad()
                return time_report(model)

            assert "No phase has run yet" in str(time_report(model)) and time_report(model).seconds() == [0]
            assert "Still warming up" in str(report := train(3, 100)) and report.seconds() == [100]
            assert "warming" not in str(report := train(2, 1)) and report.seconds() == [1]
            model.register_state_dict_pre_hook(lambda *_: clock.sleep(100))
            zero.save(tmp_path / "saved")
            assert train(1, 1).seconds() == [1]
            assert train(24, 2).seconds() == [2] and "(24 runs)" in str(time_report(model))
            gan_zero.memory_report(model)  # It slows the next two runs down.
            assert train(2, 100).seconds() == [2]
            zero.close()

    ranks(1).run(job)


@pytest.mark.parametrize("simultaneous", [False, True])
def test_a_shared_forward_has_a_row_and_a_step_is_spread_over_the_runs_that_it_sums(ranks, simultaneous):
    def job():
        with simulated() as clock, clock.slow_step(torch.optim.SGD, 4):
            zero, model = shard(2)
            phases = [{"name": "generator"}, {"name": "discriminator", "accumulate": 2}]
            losses = {
                "generator": lambda batch: clock.slow(g_loss(model, batch[1]), 1, 2),
                "discriminator": lambda batch: clock.slow(d_loss(model, *batch), 3, 5),
            }
            for batch in batches(8):
                zero.run(
                    {"phases": phases, "simultaneous": simultaneous},
                    losses,
                    batch,
                    shared_forward=lambda batch: clock.sleep(7) or (batch[0], model.generator(batch[1])),
                )
            zero.close()
            return time_report(model)

    report = ranks(1).run(job)[0]
    expected = {"shared_forward": [[7, 0, 0, 0]], "generator": [[1, 2, 0, 0]], "discriminator": [[3, 5, 2, 0]]}
    assert {phase: figures(report, phase) for phase in report.phases} == expected


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_compiling_is_left_out_and_the_timing_causes_no_recompiling(ranks, stage):
    def job():
        graphs = []

        def backend(graph, inputs):
            clock.sleep(100)
            graphs.append(graph)
            return graph

        with simulated() as clock:
            zero, model = shard(stage)
            loss = torch.compile(lambda z: g_loss(model, model.generator(z)), backend=backend)

            @torch.compile(backend=backend)
            def update(z):
                with zero.phase("generator") as optimizer:
                    zero.backward(torch.compiler.disable(clock.slow)(loss(z), 1, 2))
                    optimizer.step()

            counts = [update(z) or len(graphs) for _, z in batches(6)]
            zero.close()
            assert counts[2] == counts[-1] > 0
            return time_report(model)

    assert figures(ranks(2).run(job, timeout=120)[0], "generator") == [[1, 2, 0, 0]] * 2


def scheduled(clock):
    class Module(Scheduled):
        def generator_loss(self, batch):
            return clock.slow(super().generator_loss(batch), 1, 2 + 8 * dist.get_rank())

    return Module(), "generator"


def manual(clock):
    class Module(Manual):
        def manual_backward(self, loss):
            is_generator = self.generator[0].weight.requires_grad
            super().manual_backward(clock.slow(loss, 1, 2 + 8 * dist.get_rank()) if is_generator else loss)

    return Module(), "optimizer_0"


def automatic(clock):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.pair = build()[0]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def training_step(self, batch):
            return clock.slow(g_loss(self.pair, self.pair.generator(batch[1])), 1, 2 + 8 * dist.get_rank())

    return Module(), "optimizer_0"


@pytest.mark.parametrize(("make", "steps"), [(scheduled, 21), (manual, 5), (automatic, 5)])
def test_under_lightning_it_is_printed_once_and_leaves_out_the_hooks_between_batches(ranks, make, steps):
    def job():
        with (
            simulated() as clock,
            clock.slow_step(torch.optim.Adam, 4),
            contextlib.redirect_stdout(io.StringIO()) as out,
        ):
            module, phase = make(clock)
            end = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: print("<batch>") or clock.sleep(16))
            trainer(2, enable_model_summary=True, callbacks=[end]).fit(module, loader(batches(steps)))
            return figures(time_report(module), phase), out.getvalue()

    (found, first), (_, second) = ranks(2).run(job)
    assert found == [[1, 2, 4, 8], [1, 10, 4, 0]]
    before, after = first.split("Time on 2 ranks: stage 2, 32-true")
    assert before.count("<batch>") == min(steps, 19) and "Rank 1 holds the others up" in after
    assert "Time on" not in second


def test_lightning_prints_none_without_a_model_summary_or_in_the_warm_up(ranks):
    def job():
        with contextlib.redirect_stdout(io.StringIO()) as out:
            trainer(2).fit(Scheduled(), loader(batches(5)))
            trainer(2, enable_model_summary=True).fit(Scheduled(), loader(batches(3)))
        assert "Memory on" in out.getvalue() and "Time on" not in out.getvalue()

    ranks(1).run(job)


@pytest.mark.parametrize("framework", ["accelerate", "fabric"])
def test_accelerate_and_fabric(ranks, framework):
    def job():
        from accelerate.state import AcceleratorState
        from lightning_fabric import Fabric

        model, optimizers = build()
        with simulated() as clock, clock.slow_step(torch.optim.Adam, 4):
            if framework == "fabric":
                runner = Fabric(accelerator="cpu", strategy=gan_zero.FabricStrategy(stage=2), **layout())
                runner.launch()
                network, optimizer = runner.setup(model.generator, optimizers["generator"])
            else:
                AcceleratorState._reset_state(True)
                runner = gan_zero.Accelerator(cpu=True, stage=2)
                network, optimizer = runner.prepare(model.generator, optimizers["generator"])
            for _, z in batches(5):
                optimizer.zero_grad()
                runner.backward(clock.slow(network(z).sum(), 1, 2 + 8 * dist.get_rank()))
                optimizer.step()
            return time_report(network)

    report = ranks(2).run(job, disposable=framework == "accelerate")[0]
    assert figures(report, "optimizer_0") == [[1, 2, 4, 8], [1, 10, 4, 0]]
    assert "Forward is all since the last step, loading data too: optimizer_0." in str(report)


def test_misuse_names_the_fix_and_64_ranks_fit_a_table_and_a_picture(ranks, tmp_path):
    def job():
        with simulated() as clock:
            zero, model = by_phases(2, lambda player, loss: clock.slow(loss, 1 + 5 * dist.get_rank(), 1))
            zero.close()
            return time_report(model)

    report = ranks(2).run(job)[0]
    with pytest.raises(ValueError, match=r"no phase 'critic'\. Use one of: discriminator, generator"):
        report.seconds("critic")
    with pytest.raises(ValueError, match="Use one of: forward, backward, step, waiting"):
        report.seconds(kind="idle")
    with pytest.raises(ValueError, match="Call `time_report` during `fit`"):
        time_report(torch.nn.Linear(1, 1))
    assert b"measurements" not in pickle.dumps(report)
    times = {f"${name}": tuple(two[40 <= rank < 48] for rank in range(64)) for name, two in report._times.items()}
    vars(report).update(_times=times, _frequencies=dict.fromkeys(times, 0.5), world_size=64)
    assert "Ranks 40-47 hold the others up" in str(report)
    assert max(len(line) for line in str(report).splitlines()[:-1]) < 80
    report.save(path := tmp_path / "new" / "time.svg")
    assert all(words in path.read_text() for words in ("$generator", "waiting", "Ranks 40-47"))


@pytest.mark.gpu
@pytest.mark.skipif(not EMULATED, reason="reads the emulator's counters")
@pytest.mark.parametrize("stage", [2, 3])
def test_on_gpus_neither_the_report_nor_the_metrics_wait_for_the_device(ranks, stage):
    def job():
        from cuda_emulator import counters

        def fused(model):
            return {name: torch.optim.Adam(net.parameters(), fused=True) for name, net in model.named_children()}

        zero, model = shard(stage, optimizers=fused, device="cuda")
        for index, batch in enumerate(batches(6, device="cuda")):
            if index == 3:
                before = counters().host_syncs
            alternate(zero, model, index, *batch)
        assert len(zero.metrics) == 4 and time_report(model).phases == PLAYERS
        assert counters().host_syncs == before
        torch.cuda.synchronize()
        report = time_report(model)
        zero.close()
        return report

    report = ranks.on("cuda", 2).run(job, timeout=120)[0]
    assert "generator (3 runs)" in str(report)
    assert all(seconds > 0 for kind in KINDS for seconds in report.seconds("generator", kind))


@pytest.mark.gpu
def test_a_cuda_graph_is_divided_into_forward_and_backward(ranks):
    def job():
        zero, model = shard(1, device="cuda")
        schedule = {"phases": [{"name": name, "cuda_graph": True} for name in PLAYERS]}
        losses = {
            "generator": lambda batch: g_loss(model, model.generator(batch[1])),
            "discriminator": lambda batch: d_loss(model, batch[0], model.generator(batch[1])),
        }
        for batch in batches(6, device="cuda"):
            zero.run(schedule, losses, batch)
        torch.cuda.synchronize()
        report = time_report(model)
        zero.close()
        return report

    report = ranks.on("cuda", 1).run(job, timeout=120)[0]
    assert "generator (3 runs)" in str(report) and "CUDA graph" not in str(report)
    if EMULATED:  # Any two events are 1 ms apart. The replay's has three parts, of which backward is one.
        assert report.seconds("generator", "backward") == pytest.approx([0.001 + 0.001 / 3])


@pytest.mark.gpu
def test_a_gpu_is_timed_in_few_runs_and_with_few_events(ranks):
    def job():
        model = torch.nn.Linear(1, 1, device="cuda")
        zero = gan_zero.GANZero(model, {"only": torch.optim.SGD(model.parameters())})

        def events_in(runs):
            with mock.patch.object(torch.cuda.Event, "record", autospec=True, side_effect=torch.cuda.Event.record) as m:
                for _ in range(runs):
                    zero.optimizers["only"].step()
                    torch.cuda.synchronize()
            return [call.args[0] for call in m.call_args_list]

        early, late = events_in(130), events_in(130)
        assert len(late) < len(early) / 4 and len(set(early + late)) < 16
        assert "(24 runs)" in str(time_report(model))
        zero.close()

    ranks.on("cuda", 1).run(job)
