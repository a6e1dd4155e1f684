"""Calling a model's own `state_dict` and `load_state_dict` as a plain program would, without gathering its weights."""

import collections
import contextlib
import re
import textwrap
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from gan_zero import torch_private
from gan_zero.checkpoint import CheckpointError
from gan_zero.zero.stage3.parameter import ShardedParameter, shard_of
from gan_zero.zero.state_dict.contents import is_dense
from gan_zero.zero.state_dict.detached import detaching_lazily, is_lazy, weight_behind
from gan_zero.zero.weights.arrival import wait_for
from gan_zero.zero.weights.on_use import raw_data

_LISTED = 20
_LINE_CHARACTERS = 1000
_TORCH_REFUSAL = "Error(s) in loading state_dict"
_SIZE_MISMATCH = re.compile(r"size mismatch for (.*): copying a param with shape \S+\[(.*?)\]\) from .*\[(.*?)\]\)\.")


class Networks(nn.ModuleDict):
    """Holds networks that were given by name. The user has no parent module, so each saves and loads itself."""

    # A framework's wrapper around a network, whose call stands for DDP's; or `None` if it would have no DDP.
    wrappers: Mapping[nn.Module, nn.Module | None] = {}


class MismatchError(CheckpointError, RuntimeError):
    """A state dict that does not fit the model. It is a `RuntimeError` too, as torch raises for that."""


def state_dict_of(model: nn.Module) -> Any:
    """Return the model's state dict, with stage 3's weights still sharded."""
    with detaching_lazily():
        if not isinstance(model, Networks):
            return model.state_dict()
        return join({name: network.state_dict() for name, network in model.items()})


def join(state_dicts: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the state dict of a module that would hold these networks."""
    entries: dict[str, Any] = collections.OrderedDict()
    metadata: dict[str, Any] = {}
    for name, part in state_dicts.items():
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"A network is saved under a string without dots, not under {name!r}. Rename that key.")
        entries.update((f"{name}.{key}", value) for key, value in part.items())
        own: dict[str, Any] = {"": {}} | dict(torch_private.metadata_of(part) or {})  # "" records an empty network.
        metadata.update((f"{name}.{path}" if path else name, entry) for path, entry in own.items())
    torch_private.set_metadata(entries, metadata)
    return entries


def split(entries: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each network's state dict. It undoes `join`."""
    networks: dict[str, dict[str, Any]] = collections.defaultdict(collections.OrderedDict)
    metadata: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for whole, parts in ((entries, networks), (torch_private.metadata_of(entries) or {}, metadata)):
        for key, value in whole.items():
            name, _, rest = key.partition(".")
            parts[name][rest] = value
    for name in filter(None, metadata):
        torch_private.set_metadata(networks[name], metadata[name])
    return dict(networks)


def load_into(model: nn.Module, saved: Mapping[str, Any], *, strict: bool = True) -> tuple[list[str], list[str]]:
    """Load a state dict, and return the missing and the unexpected keys. It may lack what `state_dict` leaves out."""
    if not isinstance(model, Networks):
        return _load_network(model, "", saved, strict)
    missing, unexpected = [], [key for key in saved if key.partition(".")[0] not in model]
    if strict and unexpected:
        raise _mismatch("", [f"{key} is only in the checkpoint" for key in unexpected])
    parts = split(saved)
    for name, network in model.items():
        lacking, extra = _load_network(network, name, parts.get(name, collections.OrderedDict()), strict)
        missing += [f"{name}.{key}" for key in lacking]
        unexpected += [f"{name}.{key}" for key in extra]
    return missing, unexpected


def _load_network(network: nn.Module, name: str, saved: Mapping[str, Any], strict: bool) -> tuple[list[str], list[str]]:
    seen = []  # An override of `load_state_dict` may return nothing.

    def excuse_unsaved(module: nn.Module, keys: Any) -> None:
        seen.append(keys)
        if keys.missing_keys:
            entries = state_dict_of(module)
            keys.missing_keys[:] = [key for key in keys.missing_keys if key in entries]

    with explaining_mismatch(name), contextlib.ExitStack() as stack:
        if not torch_private.is_scripted(network):  # It takes no hooks.
            stack.enter_context(network.register_load_state_dict_post_hook(excuse_unsaved))
        result = network.load_state_dict(saved) if strict else network.load_state_dict(saved, strict=False)
    keys = seen[-1] if seen else result
    return getattr(keys, "missing_keys", []), getattr(keys, "unexpected_keys", [])


def identity(value: Any) -> Hashable:
    """Return a key that a parameter or buffer shares with its entry in a state dict, or `None` without elements."""
    value = weight_behind(value)
    if isinstance(value, ShardedParameter) and (shard := shard_of(value)) is not None:
        return shard if shard.whole is None else identity(shard.whole)
    if not isinstance(value, Tensor) or is_lazy(value) or nn.parameter.is_lazy(value):
        return None
    wait_for([value])
    data = raw_data(value)
    if type(data) is not Tensor or not is_dense(data) or not data.numel():
        return None
    return data.device, data.data_ptr(), data.dtype, data.shape, data.stride(), data.is_conj()


def map_tensors(state_dict: Mapping[str, Any], function: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Return `function` of each tensor, by key. Tied tensors share one result."""
    places = {key: identity(value) or key for key, value in state_dict.items() if isinstance(value, Tensor)}
    results: dict[Hashable, Tensor] = {}
    for key, place in places.items():
        if place not in results:
            results[place] = function(state_dict[key])
    return {key: results[place] for key, place in places.items()}


@contextlib.contextmanager
def explaining_mismatch(network: str = "") -> Iterator[None]:
    """Turn torch's error from `load_state_dict` into one that names the fix."""

    def reword(found: re.Match[str]) -> str:
        name = f"{network}.{found[1]}" if network else found[1]
        return f"{name} is ({found[3]}) in the model and ({found[2]}) in the checkpoint"

    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith(_TORCH_REFUSAL):
            raise
        raise _mismatch(network, _SIZE_MISMATCH.sub(reword, str(error)).split("\n\t")[1:]) from error


def _mismatch(network: str, faults: list[str]) -> MismatchError:
    lines = [textwrap.shorten(fault, _LINE_CHARACTERS) for fault in faults[:_LISTED]]
    more = [f"and {len(faults) - _LISTED} more"] if len(faults) > _LISTED else []
    subject = f'The network "{network}"' if network else "The model"
    return MismatchError(
        f"{subject} does not match the checkpoint:\n  " + "\n  ".join(lines + more) + "\nBuild the model as it was "
        "saved, or take the parts that fit from `gan_zero.load_weights(path)`."
    )
