"""The YAML file that describes a run. images.yaml explains each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

Width = Annotated[int, Field(gt=0, multiple_of=8)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """A mapping in the file. A misspelt key is an error."""


class Architecture(Section):
    """All that it takes to build the tokenizer again."""

    size: PositiveInt
    channels: Literal[1, 3]
    widths: list[Width] = Field(min_length=1)
    codes: PositiveInt
    code_dim: PositiveInt

    @property
    def stride(self) -> int:
        """The side of the square of pixels that one token stands for."""
        return 2 ** (len(self.widths) - 1)


class Config(Section):
    """The whole file."""

    tokenizer: Architecture
    discriminator: list[Width] = Field(min_length=1)
    perceptual: str | None
    learning_rate: PositiveFloat
    betas: tuple[Beta, Beta]
    ema_half_life: PositiveFloat
    batch_size: PositiveInt
    steps: PositiveInt
    save_every: PositiveInt
    held_out: PositiveInt
    schedule: dict[str, Any]

    @model_validator(mode="after")
    def check_size(self) -> Self:
        size, stride = self.tokenizer.size, self.tokenizer.stride
        if size % stride:
            raise ValueError(f"`size` must be a multiple of {stride}, since each of `widths` but the first halves it")
        if size < 2 ** len(self.discriminator):
            raise ValueError(f"`discriminator` has too many widths for a `size` of {size}, since each halves it")
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file. A fault raises `ValueError`, which names the key."""
        try:
            return cls.model_validate(yaml.safe_load(path.read_bytes()))
        except yaml.YAMLError as error:
            raise ValueError(f"{path} is not YAML: {error}") from None
        except ValidationError as error:
            faults = (": ".join(map(str, [path, *fault["loc"], fault["msg"]])) for fault in error.errors())
            raise ValueError("\n".join(faults)) from None
