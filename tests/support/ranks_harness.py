"""Run a function on several real processes that share a process group.

Starting ranks is the slow part of a distributed test, so they are kept between tests::

    def total(number):
        value = torch.tensor(number + dist.get_rank())
        dist.all_reduce(value)
        return value.item()

    def test_total(ranks):
        assert ranks(2).run(total, 10) == [21, 21]

The ranks look as if torchrun had started them. Their environment, working directory and signal handlers are put back
after each call; anything else that a function changes in its process is still there for the next test, unless the call
is `disposable`.
"""

import contextlib
import contextvars
import dataclasses
import datetime
import faulthandler
import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import uuid
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest
from processes import python_path

START_SECONDS = 240  # Covers importing everything on a busy machine; not part of a test's own time limit.
# Reading the heap's size walks all of it. In a rank that has run many tests, that would take most of each test's time.
# So it reads as unknown, as it does without glibc, except in the tests that are marked `heap`.
READS_HEAP = contextvars.ContextVar("READS_HEAP", default=False)
GRACE_SECONDS = 2  # After one rank fails, the others may have a more telling error on its way.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a call ended on one rank: with a value, an exception, or the death of the process."""

    value: object = None
    error: BaseException | None = None
    traceback: str = ""
    exitcode: int | None = None  # Negative for a signal: -9 after SIGKILL.

    @property
    def died(self):
        return self.exitcode is not None

    @property
    def ok(self):
        return self.error is None and not self.died


class Pool:
    """`size` ranks, started when first needed and again after anything went wrong."""

    def __init__(self, size, backend="gloo", device="cpu"):
        self.size, self.backend, self.device = size, backend, device
        self._processes, self._pipes, self._logs = [], [], []
        self._folder = None

    def run(self, function, /, *args, timeout=60, disposable=False, **kwargs):
        """Each rank's result of `function(*args, **kwargs)`. An exception, a death or a time-out fails the test."""
        __tracebackhide__ = True
        outcomes = self._call(function, args, kwargs, timeout, disposable, patient=False)
        return [outcome.value for outcome in outcomes]

    def outcomes(self, function, /, *args, timeout=60, disposable=False, **kwargs):
        """Each rank's `Outcome`. Only a time-out fails the test."""
        __tracebackhide__ = True
        return self._call(function, args, kwargs, timeout, disposable, patient=True)

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        for handle in self._pipes + self._logs:
            handle.close()
        if self._folder is not None:
            self._folder.cleanup()
        self._processes, self._pipes, self._logs, self._folder = [], [], [], None

    def _call(self, function, args, kwargs, timeout, disposable, patient):
        __tracebackhide__ = True
        request = pickle.dumps((sys.path, os.getcwd(), READS_HEAP.get(), cloudpickle.dumps((function, args, kwargs))))
        reusable = False
        try:
            if not self._processes or not all(process.is_alive() for process in self._processes):
                self._start()
            for pipe in self._pipes:
                pipe.send_bytes(request)
            outcomes = self._collect(timeout, patient)
            reusable = not disposable and all(outcome.ok for outcome in outcomes)
            return outcomes
        finally:
            for rank, log in enumerate(self._logs):
                if text := log.read():
                    print(f"--- output of rank {rank} ---\n{text}")
            if not reusable:
                self.close()

    def _start(self):
        __tracebackhide__ = True
        self.close()
        context = multiprocessing.get_context("forkserver")
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            environment = {
                "WORLD_SIZE": str(self.size),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(listener.getsockname()[1]),
                "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
                "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
                "NCCL_SOCKET_IFNAME": "lo",
            }
            for rank in range(self.size):
                stem = Path(self._folder.name, str(rank))
                stem.with_suffix(".log").touch()
                self._logs.append(stem.with_suffix(".log").open(errors="replace"))
                ours, theirs = context.Pipe()
                variables = environment | self._placement(rank)
                arguments = (rank, variables, self.backend, self.device, None if rank else listener, theirs, stem)
                process = context.Process(target=_serve, args=arguments, name=f"rank-{rank}")
                with mock.patch("multiprocessing.forkserver.connect_to_new_process", _fork_server(self.device)):
                    process.start()
                theirs.close()
                self._processes.append(process)
                self._pipes.append(ours)
        self._collect(START_SECONDS, patient=False)

    def _placement(self, rank):
        """NCCL refuses two ranks of one host on one GPU. With too few GPUs, each rank poses as a host with one."""
        if self.backend == "nccl" and _count_gpus() < self.size:
            return {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GROUP_RANK": str(rank)} | as_own_host(rank)
        return {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(self.size), "GROUP_RANK": "0"}

    def _collect(self, timeout, patient):
        __tracebackhide__ = True
        outcomes = {}
        deadline = time.monotonic() + timeout
        while len(outcomes) < self.size and time.monotonic() < deadline:
            waiting = [rank for rank in range(self.size) if rank not in outcomes]
            # A dead rank's children, such as loader workers, may keep its pipe open.
            handles = [handle for rank in waiting for handle in (self._pipes[rank], self._processes[rank].sentinel)]
            multiprocessing.connection.wait(handles, deadline - time.monotonic())
            for rank in waiting:
                if self._pipes[rank].poll() or not self._processes[rank].is_alive():
                    outcomes[rank] = self._receive(rank)
                    if not patient and not outcomes[rank].ok:
                        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)

        failures = [
            f"Rank {rank} died with exit code {outcome.exitcode}."
            if outcome.died
            else f"Rank {rank} raised:\n{outcome.traceback}"
            for rank, outcome in outcomes.items()
            if not outcome.ok
        ]
        if hung := [rank for rank in range(self.size) if rank not in outcomes]:
            headline = [] if failures and not patient else [f"Timed out after {timeout} s."]
            pytest.fail("\n".join(headline + failures + self._stacks(hung)), pytrace=False)
        if failures and not patient:
            pytest.fail("\n".join(failures), pytrace=False)
        return [outcomes[rank] for rank in range(self.size)]

    def _receive(self, rank):
        with contextlib.suppress(EOFError, ConnectionError):
            if self._pipes[rank].poll():
                return pickle.loads(self._pipes[rank].recv_bytes())
        self._processes[rank].join()
        return Outcome(exitcode=self._processes[rank].exitcode)

    def _stacks(self, ranks):
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._processes[rank].pid, signal.SIGQUIT)
        time.sleep(0.5)
        paths = {rank: Path(self._folder.name, f"{rank}.stacks") for rank in ranks}
        return [
            f"Rank {rank} was still at:\n{path.read_text() if path.exists() else 'its start'}"
            for rank, path in paths.items()
        ]


class Pools:
    """What the `ranks` fixture gives: `ranks(2)` on the CPU, `ranks(2, backend="nccl")` on GPUs, or
    `ranks(2, device="cuda")` for gloo ranks on GPUs. Ranks share a GPU if there are too few."""

    def __init__(self):
        self._pools = {}

    def __call__(self, size, *, backend="gloo", device=None):
        key = (size, backend, device or ("cuda" if backend == "nccl" else "cpu"))
        if key not in self._pools:
            self._pools[key] = Pool(*key)
        return self._pools[key]

    def on(self, device, size):
        """Ranks that train on "cpu" over gloo, or on "cuda" over NCCL."""
        return self(size, backend="nccl" if device == "cuda" else "gloo")

    def close(self):
        for pool in self._pools.values():
            pool.close()


def layout():
    """On a rank: `devices` and `num_nodes` for a Trainer that spans its pool."""
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return {"devices": devices, "num_nodes": int(os.environ.get("WORLD_SIZE", 1)) // devices}


def as_own_host(node):
    """Variables under which NCCL takes a process for another machine, and reaches it by a socket."""
    return {"NCCL_HOSTID": f"node-{node}", "NCCL_NET": "Socket"}


def _count_gpus():
    import torch

    return torch.cuda.device_count()


@functools.cache
def _fork_server(device):
    """The function that forks a rank off a process which has done the slow imports. Each kind of device has its own."""
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload(["preloaded"])
    environment = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"} if device == "cpu" else {}
    # The fork server ignores our sys.path when it preloads.
    with mock.patch.dict(os.environ, environment, PYTHONPATH=python_path(Path(__file__).parent)):
        server.ensure_running()
    return server.connect_to_new_process


def _serve(rank, environment, backend, device, listener, pipe, stem):
    """The life of one rank."""
    log = os.open(stem.with_suffix(".log"), os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGQUIT, os.open(stem.with_suffix(".stacks"), os.O_WRONLY | os.O_CREAT))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Children inherit the start method; loader workers should get the platform's usual one.
    multiprocessing.set_start_method(None, force=True)
    os.environ.update(environment, RANK=str(rank))

    pipe.send_bytes(_attempt(_join_group, rank, backend, device, listener))
    with contextlib.suppress(EOFError):
        while True:
            pipe.send_bytes(_attempt(_answer, pipe.recv_bytes()))


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _join_group(rank, backend, device, listener):
    import torch
    import torch.distributed as dist
    from lightning_fabric.utilities.rank_zero import rank_zero_only

    rank_zero_only.rank = rank  # Lightning read it at import, before the fork.
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    size = int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore(
        "127.0.0.1",
        int(os.environ["MASTER_PORT"]),
        size,
        is_master=rank == 0,
        timeout=datetime.timedelta(seconds=START_SECONDS),
        master_listen_fd=listener.detach() if listener else None,
    )
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def _answer(request):
    from gan_zero.memory import allocator

    path, folder, reads_heap, call = pickle.loads(request)
    sys.path[:] = path
    os.chdir(folder)
    function, args, kwargs = pickle.loads(call)
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    handlers = {number: signal.getsignal(number) for number in numbers}
    try:
        heap = contextlib.nullcontext() if reads_heap else mock.patch.object(allocator, "_heap_info", lambda: None)
        with mock.patch.dict(os.environ), heap:
            return function(*args, **kwargs)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _attempt(function, *args):
    """The pickled `Outcome` of a call. Unlike multiprocessing's pickler, this one copies tensors."""
    try:
        return cloudpickle.dumps(Outcome(value=function(*args)))
    except BaseException as error:
        try:
            portable = pickle.loads(cloudpickle.dumps(error))
        except Exception:
            portable = RuntimeError(f"{type(error).__name__}: {error}")
        return cloudpickle.dumps(Outcome(error=portable, traceback=traceback.format_exc()))
