"""What the `Accelerator` saves and loads: whole weights for other programs, and sharded checkpoints to resume from."""

import collections
import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import accelerate
from torch import nn
from torch.optim import Optimizer

from gan_zero.checkpoint import CheckpointError, Reader
from gan_zero.checkpoint.url import is_url
from gan_zero.core import state_of
from gan_zero.frameworks import named_entries
from gan_zero.frameworks.accelerate.hook_note import HookNote
from gan_zero.frameworks.accelerate.numbered_checkpoints import NumberedCheckpoints
from gan_zero.frameworks.builder import GANZeroBuilder
from gan_zero.patching import patched
from gan_zero.zero.full_weights import full_state_dict
from gan_zero.zero.stage3.weights import shards_of
from gan_zero.zero.state_dict.detached import detaching_lazily
from gan_zero.zero.state_dict.load import open_checkpoint
from gan_zero.zero.state_dict.modules import map_tensors, state_dict_of
from gan_zero.zero.state_dict.save import Contents, save_checkpoint

_SAVE, _LOAD = "accelerator.save_state()", "accelerator.load_state()"
_T = TypeVar("_T")


class Checkpointing(accelerate.Accelerator):
    """Saves all that accelerate spreads over several files in one checkpoint, which is committed at once."""

    _builder: GANZeroBuilder
    _models: list[nn.Module]
    _optimizers: list[Any]
    _schedulers: list[Any]
    gradient_accumulation_steps: int
    _is_in_hook = False  # There, one rank may read sharded weights alone.

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Return the whole weights. If that takes a gather, only the ranks that save get them."""
        if not self._is_in_hook and any(not shard.is_pinned for shard in shards_of(model.parameters())):
            self._builder.group.meet("accelerator.get_state_dict(model) or save_model")
            if not self.project_configuration.save_on_each_node:
                return full_state_dict(model)
        return _separately(model.state_dict) if self._is_stage_3 else model.state_dict()

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        is_state_dict = self._is_stage_3 and safe_serialization and isinstance(obj, collections.OrderedDict)
        super().save(_separate(obj) if is_state_dict else obj, f, safe_serialization)

    def save_state(
        self, output_dir: Any = None, safe_serialization: bool = True, *, exclude_frozen_parameters: bool = False
    ) -> Any:
        project, group = self.project_configuration, self._builder.group
        numbered = NumberedCheckpoints(self.project_dir) if project.automatic_checkpoint_naming else None
        with group.together(_SAVE):
            if numbered is not None:
                output_dir = numbered.path(project.iteration)
                if numbered.is_complete(project.iteration):
                    raise ValueError(
                        f"{output_dir} exists already. Resume with `load_state()`, or set "
                        "`accelerator.project_configuration.iteration` to the number to go on with."
                    )
            elif output_dir is None:
                raise ValueError("Pass `output_dir`, or turn on `automatic_checkpoint_naming`.")
            note = HookNote(output_dir)
        if group.agree(_SAVE, bool(self._save_model_state_pre_hook)):
            self._builder.finish_saving(_SAVE)  # If that save has failed, this one must change nothing.
            with group.together(_SAVE):
                if self.is_main_process:
                    note.begin()
        state, collect = state_of(self._builder.current()), functools.partial(self._contents, output_dir, note)
        save_checkpoint(state, output_dir, _SAVE, collect, exclude_frozen=exclude_frozen_parameters)
        with group.together(_SAVE):
            if numbered is not None and project.total_limit is not None and self.is_main_process:
                numbered.prune(project.total_limit, project.iteration)
        project.iteration += 1
        return output_dir if is_url(output_dir) else Path(output_dir)

    def _contents(self, output_dir: Any, note: HookNote) -> Contents:
        """Run the save hooks, and return what to save. Collective."""
        weights = [state_dict_of(model) for model in self._models]
        if hooks := list(self._save_model_state_pre_hook.values()):
            if not is_url(output_dir):
                os.makedirs(output_dir, exist_ok=True)
            self._is_in_hook = True
            try:
                for hook in hooks:
                    hook(self._models, self._list_for_hooks(weights), output_dir)
            finally:
                self._is_in_hook = False
        extra: dict[str, Any] = {"step": self.step, "iteration": self.project_configuration.iteration}
        extra[HookNote.KEY] = note.confirm() if self.is_main_process else None
        extra |= {name: [each.state_dict() for each in objects] for name, objects in self._small_objects().items()}
        loaders = [loader.state_dict() for loader in self._stateful_loaders()]
        networks, optimizers = _numbered("model", weights), self._plain_optimizers()
        return named_entries.contents_of(self._builder, networks, optimizers, extra, {"loaders": loaders})

    def load_state(self, input_dir: Any = None, load_kwargs: dict[str, Any] | None = None, **options: Any) -> None:
        builder, project, group = self._builder, self.project_configuration, self._builder.group
        if input_dir is None and not project.automatic_checkpoint_naming:
            raise ValueError("Pass `input_dir`, or turn on `automatic_checkpoint_naming`.")
        choose = NumberedCheckpoints(self.project_dir).newest if input_dir is None else lambda: input_dir
        input_dir, is_sharded = named_entries.find(builder, _LOAD, choose)
        if not is_sharded:
            self._require_one_save(input_dir, {})
            with contextlib.ExitStack() as stack:
                for model in self._models if self._is_stage_3 else ():  # safetensors looks at their storages.
                    stack.enter_context(patched(model, state_dict=functools.partial(_separately, model.state_dict)))
                super().load_state(input_dir, load_kwargs, **options)
            return
        weights_only = (options | (load_kwargs or {})).get("weights_only", True)
        with open_checkpoint(group, builder.state, input_dir, _LOAD, weights_only=weights_only) as checkpoint:
            entries = named_entries.NamedEntries(builder, checkpoint, _LOAD)
            saved = entries.remaining
            self._require_same_objects(input_dir, saved)
            self._require_one_save(input_dir, saved)
            models = list(self._models)
            if hooks := list(self._load_model_state_pre_hook.values()):
                with group.together(_LOAD):
                    for hook in hooks:
                        hook(self._list_for_hooks(models), input_dir)
            self._require_one_save(input_dir, saved)  # Another job may have begun to save while the hooks read.
            networks = _numbered("model", models)
            if missing := [name for name in networks if name not in saved]:
                raise CheckpointError(f"{input_dir} has no {missing[0]}. Prepare the models that were saved.")
            entries.load_networks(networks, strict=options.get("strict", True))
            entries.load_optimizers(self._plain_optimizers())
            with group.together(_LOAD):
                for name, objects in self._small_objects().items():
                    for each, state in zip(objects, saved[name], strict=False):
                        each.load_state_dict(state)
                self._load_loaders(checkpoint.reader)
            self.step = saved["step"]
            project.iteration = max(project.iteration, saved["iteration"] + 1)
            checkpoint.load_random_state(self.device)
            saved.clear()  # Or closing would read the models and optimizers that this script does not have.

    @property
    def _is_stage_3(self) -> bool:
        return self._builder.settings.stage == 3

    def _list_for_hooks(self, entries: list[_T]) -> list[_T]:
        """Return the list for a hook to remove what it saves itself. With masters, which it would miss, a copy."""
        return entries if self._builder.settings.weight_dtype is None else list(entries)

    def _plain_optimizers(self) -> dict[str, Optimizer]:
        return _numbered("optimizer", [each.optimizer for each in self._optimizers])

    def _small_objects(self) -> dict[str, list[Any]]:
        return {"schedulers": self._schedulers, "registered objects": self._custom_objects}

    def _stateful_loaders(self) -> list[Any]:
        return [loader for loader in self._dataloaders if getattr(loader, "use_stateful_dataloader", False)]

    def _require_one_save(self, input_dir: Any, extra: dict[str, Any]) -> None:
        """Raise if the hooks' files in the folder are from another save than the checkpoint. Collective."""
        with self._builder.group.together(_LOAD):
            if self.is_main_process:
                HookNote(input_dir).require(extra.get(HookNote.KEY))

    def _require_same_objects(self, path: Any, saved: dict[str, Any]) -> None:
        """Raise unless the checkpoint has an entry for each optimizer, scheduler and registered object."""
        if "iteration" not in saved:
            raise CheckpointError(
                f"{path} is not from `save_state`. Take its weights with `gan_zero.load_weights(path, submodule=...)`."
            )
        counts = {name: len(saved[name]) for name in self._small_objects()}
        counts["optimizers"] = sum(name.startswith("optimizer_") for name in saved)
        for name, objects in (self._small_objects() | {"optimizers": self._optimizers}).items():
            # Like accelerate, pass over optimizers and schedulers that a script for sampling has no use for.
            if counts[name] < len(objects) or (objects is self._custom_objects and counts[name] > len(objects)):
                raise CheckpointError(
                    f"{path} has {counts[name]} {name}, and this script {len(objects)}. Prepare and register the same "
                    "objects as the script that saved it, in the same order."
                )

    def _load_loaders(self, reader: Reader) -> None:
        loaders = self._stateful_loaders()
        if loaders and reader.world_size == self.num_processes:
            for loader, saved in zip(loaders, reader.rank_state(self.process_index)["loaders"], strict=False):
                loader.load_state_dict(saved)
        elif loaders and self.is_main_process:
            warnings.warn(
                f"{reader.path} was saved with another number of ranks, so the loaders start from their first batch.",
                stacklevel=3,
            )


def _numbered(kind: str, objects: list[_T]) -> dict[str, _T]:
    return {f"{kind}_{index}": each for index, each in enumerate(objects)}


def _separately(state_dict: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Call a module's `state_dict`, and copy the result to the host one weight at a time."""
    with detaching_lazily():
        entries = state_dict(*args, **kwargs)
    return entries if args or kwargs else _separate(entries)  # With arguments, it is part of a parent's.


def _separate(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Copy a state dict to the host, with ties kept. safetensors refuses the padded storage of a gathered weight."""
    separate = copy.copy(state_dict)
    separate.update(map_tensors(state_dict, lambda tensor: tensor.detach().to("cpu", copy=True)))
    return separate
