"""The emulator's own checks."""

import subprocess
import sys

import pytest
from processes import EMULATED, ROOT


@pytest.mark.gpu
@pytest.mark.skipif(not EMULATED, reason="only the emulated tests rely on it")
def test_the_emulator_passes_its_own_checks():
    command = [sys.executable, ROOT / "tests/emulator/selftest.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert "checks passed" in result.stdout, result.stdout + result.stderr
