"""The names of the tensors in a checkpoint, and of an `EMA` callback's state."""

from collections.abc import Iterable
from urllib.parse import unquote


def weight_key(name: str) -> str:
    """Return the key of a parameter. A tied one is kept under the first of its names."""
    return f"weights/{name}"


def buffer_key(rank: int, name: str) -> str:
    """Return the key of one rank's copy of a state-dict tensor that is not a parameter."""
    return f"buffers/{rank}/{name}"


def optimizer_key(name: str, entry: str) -> str:
    """Return the key of a parameter's elementwise optimizer state, such as the entry `exp_avg`."""
    return f"optimizer/{_escape(entry)}/{name}"


def ema_key(label: str, name: str) -> str:
    """Return the key of a tensor in the average of the submodule at `label`. `name` is from the root module."""
    return f"ema/{_escape(label)}/{name}"


def gradient_key(name: str) -> str:
    """Return the key of a parameter's gradient that no step had used."""
    return f"gradients/{name}"


def sum_key(label: str, part: str, name: str) -> str:
    """Return the key of one part, such as `rank-0`, of a parameter's gradient in the partial sum of a phase."""
    return f"sums/{_escape(label)}/{part}/{name}"


def ema_callback_key(label: str) -> str:
    """Return the key of an `EMA` callback's state in Lightning's checkpoints."""
    return f"EMA({label})"


def ema_callback_label(key: str) -> str | None:
    """Undo `ema_callback_key`, or return `None` for the key of another callback."""
    return key.removeprefix("EMA(").removesuffix(")") if key.startswith("EMA(") else None


def group_keys(keys: Iterable[str], kind: str) -> dict[str, dict[str, str]]:
    """The "buffers", "optimizer" or "ema" keys as `{rank, entry or label: {name: key}}`."""
    groups: dict[str, dict[str, str]] = {}
    for key in keys:
        parts = key.split("/", 2)
        if len(parts) == 3 and parts[0] == kind:
            groups.setdefault(unquote(parts[1]), {})[parts[2]] = key
    return groups


def _escape(part: str) -> str:
    return part.replace("%", "%25").replace("/", "%2F")
