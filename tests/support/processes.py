"""Running a program as a user would: in fresh processes, all of which end when its time is up."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
EMULATED = "CUDA_EMULATOR_GPUS" in os.environ  # See tests/emulator.


def python_path(*folders):
    """PYTHONPATH with these in front. It may already name packages that were installed with `--target`."""
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])


def torchrun(count):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        f"--nproc-per-node={count}",
    ]


def run_python(*arguments, cwd, timeout=240):
    """Returns what it printed, and fails the test unless it succeeds."""
    __tracebackhide__ = True
    environment = os.environ | {"PYTHONPATH": python_path(SUPPORT), "CUDA_VISIBLE_DEVICES": ""}
    for name in ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE"):
        environment.pop(name, None)
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=cwd, env=environment, **options) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        pytest.fail(f"{command} ended with status {process.returncode}:\n{output[-6000:]}", pytrace=False)
    return output
