"""The page on moving a GAN over: each program ends with the same weights before and after its change, on two ranks."""

import os
import re

import pytest
import torch
from parity import assert_same
from processes import ROOT

import gan_zero

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/migrating.md").read_text()
START, RANK_0, FROM_DATA = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
CHANGES = dict(re.findall(r"^### (\w+)\n[^#]*?^```diff\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))


def run(program, folder):
    os.chdir(folder)
    exec(program, names := {"__name__": "__main__"})
    return names


def weights_after(change, sign, folder):
    if sign == "-" and "deepspeed" in change:
        import stock_deepspeed

        stock_deepspeed.start()
    names = run(START + "".join(line[1:] for line in change.splitlines(True) if line[0] in (" ", sign)), folder)
    parameters = [*names["generator"].parameters(), *names["discriminator"].parameters()]
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone() for p in parameters]


@pytest.mark.parametrize("tool", ["DDP", "DeepSpeed", "accelerate", "Fabric", "FSDP2"])
def test_the_change_keeps_the_result(ranks, tool, tmp_path):
    before, after = (ranks(2).run(weights_after, CHANGES[tool], sign, tmp_path, disposable=True) for sign in "-+")
    assert_same(after, before)
    assert not torch.equal(after[0][0], run(START, ".")["generator"][0].weight)


def test_rank_0_writes_whole_weights_and_samples(ranks, tmp_path):
    ranks(2).run(lambda: bool(run(RANK_0, tmp_path)))
    assert_same(torch.load(tmp_path / "generator.pt"), gan_zero.load_weights(tmp_path / "last.ckpt", submodule="g"))
    assert torch.load(tmp_path / "samples.pt").isfinite().all()


def test_every_rank_starts_from_the_data_of_rank_0(ranks, tmp_path):
    def shift_and_mean():
        names = run(FROM_DATA, tmp_path)
        return names["critic"].shift.detach().clone(), names["batch"].mean(0)

    shifts, means = zip(*ranks(2).run(shift_and_mean), strict=True)
    gradient = sum(2 * (mean - means[0]) / 64 for mean in means) / 2
    assert_same(list(shifts), [-means[0] - 0.1 * gradient] * 2)
