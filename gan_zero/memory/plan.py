"""The text of `gan-zero plan`."""

import dataclasses
from collections.abc import Sequence

from gan_zero.memory.estimate import Estimator, shard_ranks
from gan_zero.text import align, readable_size
from gan_zero.zero.settings import Settings

# By label: the stage, and whether the optimizer and the weights are offloaded. Each is slower than those before it.
# Offloading the weights alone saves nothing in fp32, as their masters then stay on the GPU.
CHOICES = {
    **{f"stage {stage}": (stage, False, False) for stage in range(4)},
    **{f"stage {stage}, offload optimizer": (stage, True, False) for stage in (1, 2, 3)},
    "stage 3, offload both": (3, True, True),
}


def format_table(estimator: Estimator, shared: Settings, gpus: Sequence[int], card_bytes: int | None) -> list[str]:
    """Return the table of estimates, with a row for each stage and offload.

    `shared` is for stage 3, with what all rows have in common. Only rows of that stage offload its named weights.
    """
    rows = [["", *(cell for count in gpus for cell in (_gpus(count), "+ host"))]]
    fitting: dict[int, str] = {}
    for label, (stage, optimizer, weights) in CHOICES.items():
        if optimizer and shared.precision == "64-true":  # Training refuses this.
            break
        offloaded = weights or (stage == 3 and shared.offload_parameters)
        settings = dataclasses.replace(shared, stage=stage, offload_optimizer=optimizer, offload_parameters=offloaded)
        rows.append([f"  {label}"])
        for count in gpus:
            estimate = estimator.estimate(settings, count)
            device, host = (sum(estimate[place].values()) for place in ("device", "host"))
            rows[-1] += [readable_size(device), readable_size(host) if host else ""]
            needed = device + estimator.in_flight(settings, count)
            if card_bytes is not None and needed <= card_bytes and count not in fitting:
                fitting[count] = f"{label}, which leaves {readable_size(card_bytes - needed)} for activations"
    lines = align(rows, left=1)
    if card_bytes is not None:
        lines.append("")
        for count in gpus:
            more = "a larger --shard-size" if shard_ranks(shared, count) < count else "more GPUs"
            choice = fitting.get(count, f"none; use {more} or a smaller model")
            lines.append(f"  Lowest that fits {_gpus(count)} of {readable_size(card_bytes)}: {choice}.")
    return lines


def _gpus(count: int) -> str:
    return f"{count} GPU{'s' * (count > 1)}"
