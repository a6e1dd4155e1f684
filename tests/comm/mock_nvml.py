"""A machine's GPUs, behind the functions of the real `pynvml`."""

import dataclasses
import types

import pynvml

MIB = 2**20


@dataclasses.dataclass
class Gpu:
    bus: int
    model: str = "H100"
    processes: tuple = ()
    used: int = 3 * MIB
    reserved: int = 550 * MIB
    mig: bool = False
    mode: int = pynvml.NVML_COMPUTEMODE_DEFAULT
    lost: bool = False

    @property
    def uuid(self):
        return f"GPU-{self.bus:02x}c0ffee-0000"


def install(gpus, put=setattr):
    """`gpus` is in NVML's order."""

    def memory(gpu, version=None):
        if gpu.lost:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return types.SimpleNamespace(used=gpu.used + (0 if version == pynvml.nvmlMemory_v2 else gpu.reserved))

    def mig_mode(gpu):
        if gpu.model != "H100":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [int(gpu.mig)] * 2

    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": gpus.__getitem__,
        "nvmlDeviceGetHandleByUUID": lambda uuid: next(gpu for gpu in gpus if gpu.uuid[4:] == uuid[4:]),
        "nvmlDeviceGetPciInfo": lambda gpu: types.SimpleNamespace(busId=f"00000000:{gpu.bus:02X}:00.0"),
        "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
        "nvmlDeviceGetName": lambda gpu: gpu.model,
        "nvmlDeviceGetMigMode": mig_mode,
        "nvmlDeviceGetComputeMode": lambda gpu: gpu.mode,
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [types.SimpleNamespace(pid=pid) for pid in gpu.processes],
        "nvmlDeviceGetMemoryInfo": memory,
    }
    for name, function in functions.items():
        assert hasattr(pynvml, name)
        put(pynvml, name, function)
