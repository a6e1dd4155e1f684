"""Adding to an error what its traceback doesn't say: the setting that would save memory, or the rank that was lost."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from gan_zero.comm.errors import CollectiveError, is_lost_connection
from gan_zero.comm.group import Group
from gan_zero.memory.accounting import count_state
from gan_zero.memory.remedies import ACTIVATIONS_ADVICE, next_setting
from gan_zero.text import readable_size
from gan_zero.zero.settings import Settings
from gan_zero.zero.state import ShardedState

AT_START = "while the model was being built and sharded"
_EXPLAINED = "_gan_zero_explained"
_HOST_SIGNS = ("DefaultCPUAllocator", "std::bad_alloc")
_DEVICE_SIGNS = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")


@contextlib.contextmanager
def explaining_start(
    settings: Settings, device: torch.device | str | None, model: nn.Module | None = None
) -> Iterator[None]:
    """Add advice to running out of memory while the model is built and sharded."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RuntimeError | MemoryError):
            device = device or next((param.device for param in (model.parameters() if model else ())), "cpu")
            with contextlib.suppress(RuntimeError):  # The error may be that there is no such device.
                explain(error, AT_START, settings, torch.device(device))
        raise


def explain(
    error: BaseException,
    where: str,
    settings: Settings,
    device: torch.device,
    state: ShardedState | None = None,
    *,
    activations: bool = False,
) -> None:
    """Add advice to an error for lack of memory or for a lost rank, once.

    It keeps its type, so handlers still know it.
    """
    if not isinstance(error, RuntimeError | MemoryError) or isinstance(error, CollectiveError):
        return
    if getattr(error, _EXPLAINED, False):
        return
    text, group = str(error), state.group if state else Group()
    on_host = isinstance(error, MemoryError) or any(sign in text for sign in _HOST_SIGNS)
    if on_host or isinstance(error, torch.OutOfMemoryError) or any(sign in text for sign in _DEVICE_SIGNS):
        addition = _describe_out_of_memory(where, settings, group, device, state, on_host, activations)
    elif is_lost_connection(error) and (diagnosis := group.diagnose()) is not None:
        addition = f"Rank {group.rank} lost another rank {where}. {diagnosis}"
    else:
        return
    setattr(error, _EXPLAINED, True)
    if len(error.args) <= 1 and text == "".join(map(str, error.args)):
        error.args = (f"{text}\n\n{addition}".lstrip(),)
    else:
        error.add_note(addition)


def _describe_out_of_memory(
    where: str,
    settings: Settings,
    group: Group,
    device: torch.device,
    state: ShardedState | None,
    on_host: bool,
    activations: bool,
) -> str:
    rank, ranks = group.rank, group.size
    lines = [
        f"Rank {rank} of {ranks} ran out of {'host' if on_host else 'GPU'} memory {where}, at stage {settings.stage}."
    ]
    if state is not None:
        place = "host" if on_host and device.type != "cpu" else "device"
        held = sum(count for account, count in count_state(state).items() if account.place == place)
        lines[0] += f" Model state took {readable_size(held)} of it."
    shards = group.shards.size if state is not None or not isinstance(settings.shard_size, int) else settings.shard_size
    advice = next_setting(settings, ranks, shards=shards, on_host=on_host, has_gpu=device.type != "cpu")
    lines.append(f"Next, try {advice}.")
    if state is None and settings.stage == 3:
        lines.append("Build large networks in `configure_model` or `GANZero.init_sharded`, so that none is ever whole.")
    if activations:
        lines.append(ACTIVATIONS_ADVICE)
    lines.append("`gan-zero plan`, with `--batch` and `--memory`, finds the fastest settings that fit.")
    return "\n".join(lines)
