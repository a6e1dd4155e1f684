import re
import subprocess

import pytest
from PIL import Image
from processes import ROOT, run_python, torchrun

pytestmark = pytest.mark.slow


def test_the_autoencoder_learns_to_copy_digits(tmp_path):
    output = run_python(ROOT / "examples/autoencoder.py", "--devices=2", "--stage=3", "--steps=150", cwd=tmp_path)
    assert float(re.search(r"L1 error: (\d\.\d+)", output)[1]) < 0.3  # The best constant picture has 0.35.
    assert Image.open(tmp_path / "runs/autoencoder.png").size == (1280, 160)
    assert all(
        (tmp_path / "runs/autoencoder/version_0" / name).exists() for name in ("last.ckpt", "tokenizer.safetensors")
    )


def test_the_plain_loop_trains_on_two_ranks_and_resumes_on_one(tmp_path):
    script = ROOT / "examples/plain_loop.py"
    assert "step 20:" in run_python(*torchrun(2), script, "--stage=3", "--steps=20", cwd=tmp_path)
    picture = tmp_path / "runs/plain_loop/samples.png"
    picture.unlink()
    assert "step" not in run_python(script, "--stage=1", "--steps=20", cwd=tmp_path)  # Nothing is left to do.
    assert len(Image.open(picture).getcolors()) > 50


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 2), (1, 1), (8, 2)])
def test_the_demo_asks_for_no_more_gpus_than_there_are(gpus, ranks):
    command = ["make", "--dry-run", "--assume-old=install", "demo", f"GPUS={gpus}"]
    assert f"--devices {ranks}\n" in subprocess.check_output(command, cwd=ROOT, text=True)
