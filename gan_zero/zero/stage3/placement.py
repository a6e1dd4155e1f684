"""Stage 3: which weights stay whole, and which partitions lie in host memory. It needs only shapes and settings."""

import dataclasses
import difflib
import itertools

from torch import Tensor, nn

from gan_zero.zero.settings import Settings

_LARGEST_TINY = 100_000  # DeepSpeed's own default.
_TINY_PER_MODEL = 100


@dataclasses.dataclass(frozen=True)
class Placement:
    """The parameters that stay whole, and those whose partitions are in host memory. None is in both."""

    whole: set[Tensor]
    offloaded: set[Tensor]


def is_shardable(param: Tensor) -> bool:
    """Whether stage 3 partitions a parameter of this dtype and shape."""
    return param.is_floating_point() and param.numel() > 0


def check_names(model: nn.Module, settings: Settings) -> None:
    """Raise if the settings name a submodule that the model lacks. One that leaves it later is passed over."""
    for option, name in _names(settings):
        if _find(model, name) is None:
            known = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
            close = difflib.get_close_matches(name, known, n=1)
            children = ", ".join(f'"{child}"' for child, _ in model.named_children())
            raise ValueError(
                f'`{option}` names "{name}", which is not a submodule of the model. '
                + (f'Did you mean "{close[0]}"?' if close else f"Its networks are {children or 'none'}.")
                + " For a network that comes later, start with an empty `nn.ModuleList()` of that name."
            )
    _named(model, settings)


def place(model: nn.Module, settings: Settings, shard_ranks: int) -> Placement:
    """Decide where each parameter goes, by the named submodules first and then by its size."""
    params: list[Tensor] = [param for param in model.parameters() if is_shardable(param)]
    named, default = _named(model, settings), "offload_parameters" if settings.offload_parameters is True else None
    offloaded = {param for param in params if named.get(param, default) == "offload_parameters"}
    whole = {param for param in params if named.get(param) == "keep_whole"}
    threshold, room = settings.persistent_elements, settings.total_persistent_elements
    rest = [param for param in params if param not in whole]
    if threshold is None:
        rest = [param for param in rest if param not in offloaded]
        threshold = _tiny_threshold([param.numel() for param in rest], sum(param.numel() for param in params))
    for param in rest:
        if (count := param.numel()) <= min(threshold, room):
            room -= count
            whole.add(param)
    offloaded -= whole
    if shard_ranks == 1:  # A partition on the device is the whole weight.
        whole = {*params} - offloaded
    return Placement(whole, offloaded)


def _tiny_threshold(sizes: list[int], model_elements: int) -> int:
    """Return the largest size such that all tensors up to it make a negligible part of the model."""
    threshold, room = 0, model_elements // _TINY_PER_MODEL
    for size, alike in itertools.groupby(sorted(sizes)):
        if size > _LARGEST_TINY or (room := room - sum(alike)) < 0:
            break
        threshold = size
    return threshold


def _names(settings: Settings) -> list[tuple[str, str]]:
    offloaded = () if isinstance(settings.offload_parameters, bool) else settings.offload_parameters
    return [("keep_whole", name) for name in settings.keep_whole] + [("offload_parameters", name) for name in offloaded]


def _find(model: nn.Module, name: str) -> nn.Module | None:
    try:
        return model.get_submodule(name)
    except AttributeError:
        return None


def _named(model: nn.Module, settings: Settings) -> dict[Tensor, str]:
    """Return the option that names each parameter. Of two nested submodules, the inner one decides."""
    found = [(option, name, _find(model, name)) for option, name in _names(settings)]
    claims = [(option, name, {*module.parameters()}) for option, name, module in found if module is not None]
    for (option, name, params), (other_option, other, others) in itertools.combinations(claims, 2):
        if option != other_option and params & others and not (params < others or others < params):
            shared = next(path for path, param in model.named_parameters() if param in params and param in others)
            raise ValueError(
                f'{shared} would be both kept whole, as part of "{name}", and offloaded, as part of "{other}". Remove '
                "one of the names from `keep_whole` or `offload_parameters`, or name smaller submodules."
            )
    claims.sort(key=lambda claim: -len(claim[2]))
    return {param: option for option, _, params in claims for param in params}
