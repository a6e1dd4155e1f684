"""The batch of a plan: shapes from the command line, or the first batch of a loader, in any size."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from gan_zero.memory.meta_model import explaining_errors, find
from gan_zero.training.nested import LOOK_INSIDE, replace

_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int": "int64"}
_TENSOR = re.compile(r"(?:([^\W\d]\w*)=)?([1-9]\d{0,8}(?:x[1-9]\d{0,8})*)(?::(?:torch\.)?(\w+))?")
_FORMS = "Write 8x3x256x256, or 8x3x256x256,8:int64 for a pair, or image=8x3x256x256,label=8:int64 for a dict."


class Batch:
    """A batch like `example`, on one GPU. Its size is the length of most of its tensors."""

    def __init__(self, example: Any, size: int | None = None) -> None:
        self._example = example
        self.tensors: list[Tensor] = []
        replace(example, lambda value: self.tensors.append(value) if isinstance(value, Tensor) else LOOK_INSIDE)
        lengths = collections.Counter(len(tensor) for tensor in self.tensors if tensor.ndim)
        if not lengths:
            raise ValueError(f"The batch has no tensor with samples in it. Give `--batch` their shapes. {_FORMS}")
        [(self._length, _)] = lengths.most_common(1)
        self.size = size or self._length

    def resized(self, size: int, make: Callable[[tuple[int, ...], torch.dtype], Tensor]) -> Any:
        """Return the batch with this many samples, and with tensors from `make`."""

        def change(value: Any) -> Any:
            if isinstance(value, Tensor):
                return make(self._shape(value, size), value.dtype)
            if isinstance(value, list | tuple) and len(value) == self._length and isinstance(value[-1], str):
                return [value[index % len(value)] for index in range(size)]
            return LOOK_INSIDE

        return replace(self._example, change)

    def __str__(self) -> str:
        tensors = [tensor for tensor in self.tensors if tensor.ndim and tensor.numel()]
        shapes = ("x".join(map(str, self._shape(tensor, self.size))) for tensor in tensors)
        dtypes = (f":{tensor.dtype}".replace("torch.", "").removesuffix(":float32") for tensor in tensors)
        return ",".join(map(str.__add__, shapes, dtypes))

    def _shape(self, tensor: Tensor, size: int) -> tuple[int, ...]:
        return (size, *tensor.shape[1:]) if tensor.shape[:1] == (self._length,) else tuple(tensor.shape)


def read_batch(words: list[str], module: nn.Module) -> Batch:
    """Return the batch that each `--batch` describes: shapes, or else a size, a function, or both.

    Without shapes or a function, it comes from the module's `train_dataloader`.
    """
    sizes = [int(word) for word in words if re.fullmatch(r"[1-9]\d{0,8}", word)]
    functions = [word for word in words if re.fullmatch(r"(.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*", word)]
    if len(sizes) > 1 or len(functions) > 1 or len(sizes) + len(functions) < len(words):
        return Batch(_from_shapes(words))
    if functions:
        function = find(functions[0])
        with explaining_errors(functions[0]):
            example = _first(function())
    elif has_loader(module):
        with explaining_errors("`train_dataloader`", f"Give `--batch` the shapes instead. {_FORMS}"):
            example = _first(module)
    else:
        raise ValueError(f"{type(module).__name__} has no `train_dataloader`, so `--batch` needs the shapes. {_FORMS}")
    return Batch(example, *sizes)


def has_loader(module: Any) -> bool:
    """Return whether a module has a `train_dataloader` other than Lightning's, which only raises."""
    return not getattr(getattr(module, "train_dataloader", None), "__qualname__", "DataHooks").startswith("DataHooks")


def _first(source: Any) -> Any:
    """Return the first batch of a loader, or of a module or data module that has one. Anything else is a batch."""
    if not has_loader(source):
        return next(iter(source)) if isinstance(source, DataLoader | Iterator) else source
    try:
        loader = source.train_dataloader()
    except (AttributeError, TypeError):  # Its dataset is missing, or `None`.
        source.setup("fit")
        loader = source.train_dataloader()
    several = replace(loader, lambda value: _first(value) if isinstance(value, DataLoader) else LOOK_INSIDE)
    is_loaders = isinstance(loader, dict) or (isinstance(loader, list | tuple) and isinstance(loader[0], DataLoader))
    return several if is_loaders else next(iter(loader))


def _from_shapes(words: list[str]) -> Any:
    """Return meta tensors for texts such as `8x3x32x32`, `8,3,32,32` and `image=(8, 3, 32, 32) label=8:int64`."""
    found = []
    for word in words:
        text = re.sub(r"(?<=\d) *[xX*\N{MULTIPLICATION SIGN}] *(?=\d)", "x", word.strip())
        text = re.sub(r"[(\[]([\d, ]+)[)\]]", lambda group: "x".join(re.findall(r"\d+", group[1])), text)
        if not re.search(r"\dx\d", text):  # Then the commas are between dimensions.
            text = re.sub(r"(?<=\d)[, ]+(?=\d)", "x", text)
        for part in re.split(r"[, ]+", text.strip("()[]{},")):
            if (match := _TENSOR.fullmatch(part)) is None:
                raise ValueError(f'--batch can\'t be "{word}". {_FORMS}')
            name, shape, kind = match.groups("")
            dtype = vars(torch).get(_SHORT_DTYPES.get(kind, kind or "float32"))
            if not isinstance(dtype, torch.dtype):
                raise ValueError(f'--batch has "{kind}", which is no dtype. Use one such as uint8, int64 or bfloat16.')
            with explaining_errors(f"--batch {word}", "Give a smaller shape."):
                found.append((name, torch.empty([*map(int, shape.split("x"))], dtype=dtype, device="meta")))
    if not any(name for name, _ in found):
        return found[0][1] if len(found) == 1 else [tensor for _, tensor in found]
    if "" in (named := dict(found)) or len(named) < len(found):
        raise ValueError(f"--batch must give every tensor a name of its own, or none of them. {_FORMS}")
    return named
