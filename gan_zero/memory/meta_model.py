"""Building a user's module and its optimizers on the meta device, where they take no memory."""

import contextlib
import importlib
import importlib.util
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gan_zero.comm import launch
from gan_zero.patching import patched
from gan_zero.training.players import name_optimizers

# What `configure_optimizers` and the losses commonly ask the trainer. None of it bears on memory.
_TRAINER = {
    "estimated_stepping_batches": 10**6,
    "max_steps": 10**6,
    "max_epochs": 1000,
    "num_training_batches": 1000,
    "accumulate_grad_batches": 1,
    "world_size": 1,
    "num_devices": 1,
    "num_nodes": 1,
    "global_rank": 0,
    "local_rank": 0,
    "global_step": 0,
    "current_epoch": 0,
    "is_global_zero": True,
    "training": True,
    "log_every_n_steps": 50,
    "loggers": (),
    **dict.fromkeys(("progress_bar_callback", "logger", "strategy", "precision_plugin", "datamodule")),
}


def build(target: str, arguments: Mapping[str, Any]) -> tuple[nn.Module, dict[str, Optimizer]]:
    """Return the module and optimizers of "file.py:Class" or "package.module:Class".

    A function may stand for the class.
    """
    factory = find(target)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*meta")  # Loading pretrained weights does nothing here.
        with explaining_errors(f"Building {target}"), torch.device("meta"):
            module = factory(**arguments)
        if not isinstance(module, nn.Module):
            raise ValueError(f"{target} gave a {type(module).__name__}. Name a module class, or a function giving one.")
        if isinstance(getattr(type(module), "trainer", None), property):
            module.trainer = types.SimpleNamespace(**_TRAINER)  # type: ignore[assignment]
        if hasattr(module, "configure_model"):
            with explaining_errors("`configure_model`"), torch.device("meta"):
                module.configure_model()  # type: ignore[operator]
    if next(module.parameters(), None) is None:
        raise ValueError(f"{target} has no parameters. Build the networks in `__init__` or in `configure_model`.")
    if lazy := [name for name, param in module.named_parameters() if nn.parameter.is_lazy(param)]:
        raise ValueError(f"Parameter {lazy[0]} has no shape until its lazy module has run. Give it its input size.")
    if not hasattr(module, "configure_optimizers"):
        return module, _assumed_optimizers(module)
    with explaining_errors("`configure_optimizers`"):
        found = list(dict.fromkeys(_leaves(module.configure_optimizers())))  # type: ignore[operator]
    optimizers = [each for each in found if isinstance(each, Optimizer)]
    if isinstance(trainer := getattr(module, "trainer", None), types.SimpleNamespace):
        trainer.optimizers = optimizers
        trainer.lr_scheduler_configs = [types.SimpleNamespace(scheduler=s) for s in found if s not in optimizers]
    return module, name_optimizers(module, optimizers)


def find(target: str) -> Any:
    """Import what "file.py:name" or "package.module:name" names."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise ValueError(f'"{target}" names no class. Write it as train.py:MyGAN, or as package.module:MyGAN.')
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise ValueError(f"There is no file {source}. Give its path from the current directory.")
    root = _root_of(Path(source).resolve()) if is_file else Path.cwd()  # As `python -m` has it.
    sys.path.insert(0, str(root))
    with explaining_errors(f"Importing {source}"), _no_training():
        found: Any = _import_file(Path(source).resolve(), root) if is_file else importlib.import_module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            classes = [k for k, v in vars(found).items() if isinstance(v, type) and v.__module__ == found.__name__]
            raise ValueError(f'{source} has no "{name}". Its classes are: {", ".join(classes) or "none"}.')
        found = getattr(found, part)
    return found


def _root_of(path: Path) -> Path:
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    return root


def _import_file(path: Path, root: Path) -> types.ModuleType:
    """Import a file, as a member of its package if it is in one, so that relative imports work."""
    if root != path.parent:
        return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
    spec = importlib.util.spec_from_file_location(f"_planned_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _no_training() -> Iterator[None]:
    """Stop a script that begins to train as it is imported, for lack of a guard for `__main__`."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise SystemExit("it began to train")

    packages = ["pytorch_lightning"]
    unified = importlib.util.find_spec("lightning")  # The user may have a module of that name.
    if unified and unified.origin and Path(unified.origin).with_name("pytorch").is_dir():
        packages.append("lightning.pytorch")
    with contextlib.ExitStack() as stack:
        stack.enter_context(launch.before_joining(refuse))
        for package in packages:
            stack.enter_context(patched(importlib.import_module(package).Trainer, fit=refuse))
        yield


@contextlib.contextmanager
def explaining_errors(what: str, fix: str | None = None) -> Iterator[None]:
    """Raise an error of the user's code as a `ValueError` that says where it was, and the likely fix."""
    try:
        yield
    except (Exception, SystemExit) as error:
        text = str(error)
        if fix is not None:
            pass
        elif isinstance(error, SystemExit):
            fix = 'Put the code that trains under `if __name__ == "__main__":`.'
        elif isinstance(error, TypeError) and "argument" in text:
            fix = "Give the constructor's arguments after the class, as NAME=VALUE."
        elif "meta" in text.lower():
            fix = 'Tensors have no values on the meta device. Make any that are read with `device="cpu"`.'
        elif isinstance(error, ImportError):
            fix = "Install it, or run the command where Python can import it."
        elif "configure_" in what:
            fix = f"If it needs data or a running trainer, name a subclass whose {what} does without them."
        else:
            fix = "If it needs data or a running trainer, name a function that builds the module without them."
        raise ValueError(f"{what} raised {type(error).__name__}: {text.rstrip('.')}. {fix}") from error


def _leaves(value: Any) -> Iterator[Any]:
    """Yield the optimizers and the schedulers in what `configure_optimizers` returns."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif hasattr(value, "step"):
        yield value


def _assumed_optimizers(module: nn.Module) -> dict[str, Optimizer]:
    """Return an Adam for each child of a plain module, which says nothing of its optimizers."""
    groups: dict[str, list[nn.Parameter]] = {}
    for name, param in module.named_parameters():
        if param.requires_grad:
            groups.setdefault(name.partition(".")[0], []).append(param)
    return {name: torch.optim.Adam(params) for name, params in groups.items()}
