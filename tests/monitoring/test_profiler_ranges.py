"""Profilers show each phase, gather, reduction and step by name."""

import pstats
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from lightning_support import PLAIN, Scheduled, loader, trainer
from parity import shard, train
from plain_torch import batches

NAMES = {f"gan_zero.{kind}.{player}" for kind in ("phase", "step") for player in ("generator", "discriminator")}
NAMES |= {f"gan_zero.{name}" for name in ("backward", "gather", "gather.wait", "reduce", "reduce.wait", "agree.wait")}


@pytest.mark.parametrize("stage", [1, 3])
def test_torchs_profiler_has_them_nested_and_without_it_no_range_is_opened(ranks, stage):
    def job():
        zero, model = shard(stage)
        with mock.patch.object(torch.profiler, "record_function", wraps=torch.profiler.record_function) as opened:
            train(zero, model, count=1)
            assert not opened.called
            with torch.profiler.profile() as profile:
                train(zero, model, count=1)
            assert opened.called
        zero.close()
        events = [event for event in profile.events() if event.name.startswith("gan_zero.")]
        assert {event.name for event in events} == NAMES
        for event in events:
            if event.name == "gan_zero.step.generator":
                while event.cpu_parent is not None:
                    event = event.cpu_parent
                assert event.name == "gan_zero.phase.generator"

    ranks(2).run(job)


def test_a_scheduled_module_names_its_phases_under_lightnings_own_strategies(ranks):
    def job():
        run = trainer(PLAIN, profiler="simple")
        with mock.patch.object(run.profiler, "describe"):
            run.fit(Scheduled(), loader(batches(1)))
        assert run.profiler.recorded_durations.keys() >= {"gan_zero.phase.generator", "gan_zero.step.discriminator"}

    ranks(1).run(job)


@pytest.mark.parametrize("kind", ["simple", "advanced", "pytorch"])
def test_lightnings_profilers_have_them(ranks, tmp_path, kind):
    def job():
        run = trainer(3, profiler=kind, default_root_dir=tmp_path)
        profiler, found = run.profiler, {}

        def describe():
            if kind == "simple":
                found.update(profiler.recorded_durations)
                assert len(found["gan_zero.phase.generator"]) == 2
            elif kind == "advanced":
                found.update(profiler.profiled_actions)
                # The loss calls this after the gathers, which are ranges inside the phase.
                assert "softplus" in str(list(pstats.Stats(found["gan_zero.phase.generator"]).stats))
            else:
                profiler.summary()
                found.update((event.key, None) for event in profiler.function_events)

        with mock.patch.object(profiler, "describe", describe):
            run.fit(Scheduled(), loader(batches(2)))
        assert found.keys() >= NAMES
        if isinstance(profiler, pl.profilers.SimpleProfiler):  # It gets nothing once its run has ended.
            train(*shard(2), count=1)
            assert len(profiler.recorded_durations["gan_zero.phase.generator"]) == 2

    ranks(2).run(job)
