"""The emulator's own checks."""

import subprocess
import sys

import pytest
from processes import EMULATED, ROOT


@pytest.mark.gpu
@pytest.mark.skipif(not EMULATED, reason="only the emulated tests rely on it")
@pytest.mark.parametrize("program", ["selftest.py", "planted_races.py"])
def test_the_emulator_passes_its_own_checks(program):
    command = [sys.executable, ROOT / "tests/emulator" / program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert "checks passed" in result.stdout, result.stdout + result.stderr
