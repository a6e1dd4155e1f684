"""Two nodes on one Linux machine: network namespaces, joined by a virtual cable whose rate `tc` limits.

Everything lives in a user namespace of its own, so it needs no root, touches none of the machine's interfaces, and is
gone when the process ends.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

NAME = "slow"
_ISOLATED = "GAN_ZERO_BENCHMARK_ISOLATED"
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def isolate() -> None:
    """Start this script again, where it may make namespaces and can reach no network."""
    if os.environ.pop(_ISOLATED, None):
        _run(["ip", "link", "set", "lo", "up"], "Allow unprivileged user namespaces, or run this as root.")
        return
    os.environ["PATH"] = _PATH
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc") if shutil.which(tool) is None]:
        sys.exit(f"This benchmark needs Linux, with {' and '.join(missing)}. Install util-linux and iproute2.")
    _run([*_UNSHARE, "true"], "Allow unprivileged user namespaces, or run this as root.")
    os.execvpe(_UNSHARE[0], [*_UNSHARE, *sys.orig_argv], os.environ | {_ISOLATED: "1"})


@contextlib.contextmanager
def two_nodes(megabits: int) -> Iterator[tuple[int, ...]]:
    """The ids of two processes that hold the nodes. The link carries this many megabits a second each way."""
    with contextlib.ExitStack() as stack:
        ids = []
        for _ in range(2):
            command = ["unshare", "--net", "cat"]  # It echoes once it is inside, and ends when its input closes.
            holder = stack.enter_context(subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdin and holder.stdout
            holder.stdin.write(b".")
            holder.stdout.read(1)
            ids.append(holder.pid)
        cable = f"ip link add name {NAME} netns {ids[0]} type veth peer name {NAME} netns {ids[1]}"
        _run(cable.split(), "The kernel needs its veth module.")
        for node, holder_id in enumerate(ids):
            for step in (
                f"ip address add 10.77.0.{node + 1}/24 dev {NAME}",
                "ip link set lo up",
                f"ip link set {NAME} up",
                # The queue is long enough to drop nothing, so that no byte crosses twice.
                f"tc qdisc add dev {NAME} root tbf rate {megabits}mbit burst 128kb limit 64mb",
            ):
                _run(f"nsenter --net --target {holder_id} {step}".split(), "The kernel needs its sch_tbf module.")
        yield tuple(ids)


@contextlib.contextmanager
def slow_loopback(megabits: int) -> Iterator[tuple[int, ...]]:
    """Limit the loopback of this script's own namespace to twice this rate, as both ways share it. It has no nodes."""
    command = f"tc qdisc add dev lo root tbf rate {2 * megabits}mbit burst 256kb limit 64mb"
    _run(command.split(), "The kernel needs its sch_tbf module.")
    yield ()


def enter(holder_id: int) -> None:
    """Move this process, which must have no other thread yet, to that node."""
    with Path(f"/proc/{holder_id}/ns/net").open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), "Can't enter the node's network namespace")


def crossed_bytes(name: str = NAME) -> int:
    """The kernel's count of what has crossed so far, both ways, with the packets' headers."""
    rows = dict(line.strip().split(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:])
    counts = rows[name].split()
    return int(counts[0]) + (0 if name == "lo" else int(counts[8]))  # A loopback receives all that it sends.


def _run(command: list[str], fix: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"`{' '.join(command)}` failed: {done.stderr.strip()}\n{fix}")
