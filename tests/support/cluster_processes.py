"""Starting whole programs, on loopback and without GPUs, and making sure that none outlives its test."""

import contextlib
import os
import socket
import subprocess

import psutil

SECONDS = 200


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextlib.contextmanager
def started(command, log, *, cwd=None, **environment):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", **environment}
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, stdout=output, stderr=output)
    try:
        yield process
    finally:
        kill(process)


def kill(process):
    """The process and all that it started."""
    if process.poll() is None:
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def run(command, log, **options):
    """Its output, once it has succeeded."""
    with started(command, log, **options) as process:
        assert process.wait(SECONDS) == 0, log.read_text()
    return log.read_text()
