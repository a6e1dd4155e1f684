"""The manual's `LightningCLI` file, under each way of starting ranks."""

import re

import pytest
import torch
from parity import assert_same, build, train
from plain_torch import Plain, d_loss, g_loss, update
from processes import ROOT, run_python, torchrun

pytestmark = pytest.mark.slow


def plain_weights():
    def loop(run, model, index, real, z):
        update(run, "discriminator", lambda: d_loss(model, real, model.generator(z)))
        if index % 2 == 0:
            update(run, "generator", lambda: g_loss(model, model.generator(z)))

    model, optimizers = build()
    train(Plain(model, optimizers), model, loop)
    return dict(model.state_dict())


@pytest.mark.parametrize("launcher", ["subprocess", "spawn", "torchrun"])
def test_one_yaml_file_under_each_launcher(ranks, launcher, tmp_path):
    (config,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/module.md").read_text(), re.DOTALL)
    (tmp_path / "config.yaml").write_text(config)
    arguments = ["fit", "--config=config.yaml", "--trainer.max_epochs=1", "--trainer.use_distributed_sampler=false"]
    if launcher == "spawn":
        arguments.append("--trainer.strategy.start_method=spawn")
    start = torchrun(2) if launcher == "torchrun" else []
    run_python(*start, ROOT / "tests/frameworks/lightning/launched.py", *arguments, cwd=tmp_path)
    assert_same(dict(torch.load(tmp_path / "weights.pt")), ranks(2).run(plain_weights)[0])
