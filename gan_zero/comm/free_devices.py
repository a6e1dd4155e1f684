"""`free_devices`: finding idle GPUs through NVML, which opens no CUDA context."""

import contextlib
import dataclasses
import hashlib
import json
import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

# A context takes more than this, so it also shows the processes that a container hides.
_IDLE_BYTES = 256 * 2**20
_INHERITED = "GAN_ZERO_FREE_DEVICES"
_TORCHRUN = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT", "GROUP_RANK")
_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_NODEID")

_held_files: list[IO[str]] = []


@dataclasses.dataclass(frozen=True)
class _Gpu:
    handle: Any
    uuid: str
    model: str


def free_devices(count: int) -> list[int]:
    """The indices of `count` idle GPUs, as `Trainer(devices=...)` and `torch.device("cuda", index)` count them.

    All ranks on a node get the same answer, even once the first of them occupy those GPUs. Nothing is reserved, so
    another job that starts at the same moment may choose the same ones.
    """
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"`count` must be the number of GPUs to use on this node, 1 or more, not {count!r}.")
    with _nvml() as nvml:
        gpus = _visible(nvml)
        uses = _same_for_all_ranks([gpu.uuid for gpu in gpus], lambda: [_use_of(nvml, gpu) for gpu in gpus])
    idle = [index for index, use in enumerate(uses) if use is None]
    if len(idle) >= count:
        return idle[:count]
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    masked = "" if mask is None else f" under CUDA_VISIBLE_DEVICES={mask!r}"
    busy = "".join(f" GPU {index} {use}." for index, use in enumerate(uses) if use is not None)
    fix = "Ask for fewer" if idle else "Use another machine"
    fix += ", or wait for those jobs to end." if busy else ", or make more GPUs visible."
    raise RuntimeError(f"Asked for {count} idle GPU(s), but found {len(idle)} of {len(gpus)}{masked}.{busy} {fix}")


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise RuntimeError(
            f"Can't look for GPUs: NVIDIA's driver does not answer ({error}). Check that `nvidia-smi` works, or train "
            'with `accelerator="cpu"`.'
        ) from None
    try:
        yield pynvml
    except pynvml.NVMLError as error:
        raise RuntimeError(f"NVML could not list the GPUs ({error}). Name them yourself: `devices=[0, 1]`.") from None
    finally:
        pynvml.nvmlShutdown()


def _visible(nvml: Any) -> list[_Gpu]:
    """List the GPUs in CUDA's order. Like CUDA, stop at the mask's first invalid entry, and see none if one repeats."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = None if mask is None else [entry.strip() for entry in mask.split(",")]
    if entries and entries[0].startswith("MIG-"):  # A process can use only one instance.
        return [_Gpu(nvml.nvmlDeviceGetHandleByUUID(entries[0]), entries[0], "MIG")]
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    handles.sort(key=lambda handle: nvml.nvmlDeviceGetPciInfo(handle).busId)
    gpus = [_Gpu(handle, nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)) for handle in handles]
    if entries is None:
        _require_known_order(gpus)
        return gpus
    visible: list[_Gpu] = []
    for entry in entries:
        if entry.isdecimal():
            _require_known_order(gpus)
            matches = gpus[int(entry) : int(entry) + 1]
        else:
            matches = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if any(gpu is matches[0] for gpu in visible):
            return []
        visible += matches
    return visible


def _require_known_order(gpus: list[_Gpu]) -> None:
    """Raise unless CUDA numbers the GPUs in the order of the bus. By default it puts the fastest model first."""
    models = sorted({gpu.model for gpu in gpus})
    if len(models) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise RuntimeError(
            f"This machine has unlike GPUs ({', '.join(models)}), which CUDA and NVML number differently. "
            "Run `export CUDA_DEVICE_ORDER=PCI_BUS_ID` before starting Python."
        )


def _use_of(nvml: Any, gpu: _Gpu) -> str | None:
    """Say why a GPU is not idle, or return `None` if it is."""

    def ask(function: Callable[..., Any], default: Any, **options: Any) -> Any:
        try:
            return function(gpu.handle, **options)
        except nvml.NVMLError as error:
            unsupported = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            if error.value not in (*unsupported, nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_INVALID_ARGUMENT):
                raise
            return default

    try:
        if gpu.model != "MIG" and ask(nvml.nvmlDeviceGetMigMode, [0])[0]:
            return "is split into MIG instances: name one in CUDA_VISIBLE_DEVICES"
        if ask(nvml.nvmlDeviceGetComputeMode, None) == nvml.NVML_COMPUTEMODE_PROHIBITED:
            return "is closed to computation"
        processes = {process.pid for process in ask(nvml.nvmlDeviceGetComputeRunningProcesses, [])}
        # The first version of this call counts the driver's reserve as used.
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, None, version=nvml.nvmlMemory_v2)
        memory = memory or ask(nvml.nvmlDeviceGetMemoryInfo, None)
    except nvml.NVMLError as error:
        return f"does not answer ({error})"
    if others := sorted(processes - {os.getpid()}):
        return f"runs process {', '.join(map(str, others))}"
    if not processes and memory is not None and memory.used > _IDLE_BYTES:
        return f"has {memory.used // 2**20} MiB in use"
    return None


def _same_for_all_ranks(uuids: list[str], look: Callable[[], list[str | None]]) -> list[str | None]:
    """Return what `look` gave in the first process of this launch on this node."""
    environment = os.environ
    is_worker = "LOCAL_RANK" in environment or multiprocessing.current_process().name != "MainProcess"
    # Lightning's launchers start the ranks from a process that has run this already.
    inherited = json.loads(environment.get(_INHERITED, "{}"))
    if is_worker and inherited.get("uuids") == uuids:
        return inherited["uses"]
    several = any(environment.get(name, "1") not in ("", "1") for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    parent = multiprocessing.parent_process()  # As under `torch.multiprocessing.spawn`.
    if several or parent is not None or "TORCHELASTIC_RUN_ID" in environment:
        launch = [socket.gethostname(), uuids, parent and parent.pid, *map(environment.get, _TORCHRUN + _SLURM)]
        uses = _shared_by_file(hashlib.sha256(json.dumps(launch).encode()).hexdigest()[:32], look)
    else:
        uses = look()
    environment[_INHERITED] = json.dumps({"uuids": uuids, "uses": uses})
    return uses


def _shared_by_file(launch: str, look: Callable[[], list[str | None]]) -> list[str | None]:
    """Share the first result of `look` through a file, among ranks that start side by side.

    Each holds a lock on the file until it exits, so a file that nobody locks is a past job's.
    """
    import fcntl

    folder = Path(tempfile.gettempdir(), f"gan_zero-devices-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise RuntimeError(f"{folder} belongs to another user. Set TMPDIR to a directory of your own.")
    with (folder / "gate").open("a") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        for path in folder.glob("*.json"):
            with path.open("a") as old, contextlib.suppress(BlockingIOError):
                fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
        if not (path := folder / f"{launch}.json").exists():
            path.write_text(json.dumps(look()))
        _held_files.append(answer := path.open())
        fcntl.flock(answer, fcntl.LOCK_SH)
        return json.load(answer)
