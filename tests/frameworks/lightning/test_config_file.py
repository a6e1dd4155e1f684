"""A DeepSpeed config under Lightning, and scripts under the `deepspeed` launcher."""

import importlib
import json
import os
import socket
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from lightning_support import PLAIN, Manual, Scheduled, loader, trainer
from parity import SMALL, assert_same, assert_same_optimizer, assert_same_weights, build, train
from plain_fp16 import FP16, TINY, PlainFp16, tiny_loss, tiny_optimizers
from plain_torch import Plain, batches
from processes import ROOT, run_python

import gan_zero

BF16 = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}


def trainer_with(config, namespace=pl, ours=gan_zero, **options):
    return trainer(None, namespace, lambda **_: ours.GANZeroStrategy(deepspeed_config=config), **options)


@pytest.mark.parametrize("names", [("pytorch_lightning", "gan_zero"), ("lightning.pytorch", "gan_zero.lightning")])
def test_the_trainer_takes_the_configs_precision_unless_it_contradicts_it(ranks, names):
    def job():
        packages = [importlib.import_module(name) for name in names]
        for options in ({}, {"precision": "bf16-true"}):
            run = trainer_with(BF16, *packages, **options)
            assert (run.precision, run.strategy.settings.stage) == ("bf16-true", 3)
            assert run.precision_plugin.convert_input(torch.ones(1)).dtype == torch.bfloat16
        for precision in (32, "32-true", "bf16-mixed", "16-true"):
            with pytest.raises(ValueError, match="asks for precision 'bf16-true', but `precision` is"):
                trainer_with(BF16, *packages, precision=precision)
        assert trainer_with({"bf16": {"enabled": "auto"}}, *packages, precision="bf16-true").precision == "bf16-true"
        run = trainer_with({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, *packages)
        with run.precision_plugin.forward_context():
            assert torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16

    ranks(1).run(job)


class Tiny(Scheduled):
    def configure_optimizers(self):
        return list(tiny_optimizers(self).values())

    def generator_loss(self, batch):
        return tiny_loss(self, "generator", *batch, self.global_step)

    def discriminator_loss(self, batch):
        return tiny_loss(self, "discriminator", *batch, self.global_step)


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_an_fp16_file_trains_clips_and_resumes(ranks, stage, tmp_path):
    config = {"zero_optimization": SMALL["zero_optimization"] | {"stage": stage}, "fp16": FP16}
    (path := tmp_path / "ds_config.json").write_text(json.dumps(config | {"gradient_clipping": 0.02 * TINY}))

    def job():
        plain = PlainFp16(build()[0], max_norm=0.02 * TINY).train(batches(2) * 3)
        (first := trainer_with(str(path))).fit(Tiny(), loader(batches(2)))
        first.save_checkpoint(tmp_path / "middle")
        run = trainer_with(str(path), max_epochs=3)
        run.fit(module := Tiny(), loader(batches(2)), ckpt_path=tmp_path / "middle")
        assert_same_weights(module, plain.model, rtol=0, atol=0)
        for optimizer, (name, plain_optimizer) in zip(run.optimizers, plain.optimizers.items(), strict=True):
            assert_same_optimizer(optimizer, plain_optimizer, rtol=1e-4, atol=2e-6 * TINY)
            assert run.strategy.sharded.players[name].own_scale.scale == plain.scalers[name].loss_scale

    ranks(2).run(job)


def test_an_auto_fp16_section_gives_16_mixed_its_loss_scale(ranks):
    def job():
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu")
        config = {"fp16": {"enabled": "auto", "initial_scale_power": 5, "loss_scale_window": 2}}
        (run := trainer_with(config, plugins=[plugin])).fit(Scheduled(), loader(batches(5)))
        return [player.own_scale.scale for player in run.strategy.sharded.players.values()]

    assert ranks(1).run(job) == [[2**7, 2**7]]  # It doubles at the third update and the fifth.


class ClippedByHand(Manual):
    def on_before_optimizer_step(self, optimizer):
        assert torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.02) > 0.02


def test_a_manual_loop_is_clipped_after_its_own_clipping(ranks):
    def job():
        trainer(PLAIN).fit(expected := ClippedByHand(), loader(batches()))
        trainer_with({"gradient_clipping": 0.02}).fit(module := Manual(), loader(batches()))
        assert_same_weights(module, expected)

    ranks(2).run(job)


def test_lightning_learns_a_later_nodes_rank_from_the_deepspeed_launcher():
    variables = {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "6", "CROSS_RANK": "2", "CROSS_SIZE": "3"}
    with mock.patch.dict(os.environ, variables, LOCAL_SIZE="2"), mock.patch.object(pl.utilities.rank_zero_only, "rank"):
        run = pl.Trainer(strategy=gan_zero.GANZeroStrategy(), accelerator="cpu", devices=2, num_nodes=3, logger=False)
        assert (run.global_rank, run.node_rank, run.local_rank, run.world_size) == (5, 2, 1, 6)
        run = pl.Trainer(strategy=gan_zero.GANZeroStrategy(), accelerator="cpu", devices=2, logger=False)
        with pytest.raises(ValueError, match=r"does not match the world size \(6\)"):
            run.strategy.launcher.launch(print)


@pytest.mark.slow
def test_a_script_starts_under_the_deepspeed_launcher(ranks, tmp_path):
    (tmp_path / "ds_config.json").write_text(json.dumps({"zero_optimization": {"stage": 3}, "optimizer": {}}))
    (tmp_path / "hostfile").write_text("localhost slots=2\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["-m", "deepspeed.launcher.runner", "--hostfile=hostfile", "--no_ssh", "--node_rank=0"]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    script = ROOT / "tests/frameworks/lightning/launched_by_deepspeed.py"
    run_python(*launcher, script, "--deepspeed", "--deepspeed_config=ds_config.json", cwd=tmp_path)

    def plain_weights():
        model, optimizers = build()
        train(Plain(model, optimizers), model)
        return dict(model.state_dict())

    expected = ranks(2).run(plain_weights)[0]
    for name in ("own_loop", "lightning"):
        assert_same(dict(gan_zero.load_weights(tmp_path / name)), expected)
