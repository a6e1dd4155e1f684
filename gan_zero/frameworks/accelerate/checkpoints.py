"""`save_state` and `load_state`: with sharded checkpoints, and with accelerate's own files."""

import contextlib
import functools
import os
import tempfile
import warnings
import zlib
from pathlib import Path
from typing import Any, TypeVar

from accelerate.checkpointing import save_accelerator_state, save_custom_state
from accelerate.utils import RNG_STATE_NAME
from torch import nn
from torch.optim import Optimizer

from gan_zero.checkpoint import CheckpointError, Reader, is_checkpoint, remove
from gan_zero.checkpoint.url import is_url
from gan_zero.frameworks import named_entries
from gan_zero.frameworks.accelerate.hook_note import HookNote
from gan_zero.frameworks.accelerate.numbered_checkpoints import NumberedCheckpoints
from gan_zero.frameworks.accelerate.whole_weights import WholeWeights, separate, separately
from gan_zero.frameworks.builder import GANZeroBuilder
from gan_zero.patching import patched
from gan_zero.zero.layout import HALF, parameters_of
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict.load import open_checkpoint
from gan_zero.zero.state_dict.modules import state_dict_of
from gan_zero.zero.state_dict.save import Contents, save_checkpoint

_SAVE, _LOAD = "accelerator.save_state()", "accelerator.load_state()"
_T = TypeVar("_T")


class Checkpointing(WholeWeights):
    """Saves all that accelerate spreads over several files in one checkpoint, which is committed at once."""

    _builder: GANZeroBuilder
    _models: list[nn.Module]
    _optimizers: list[Any]
    _schedulers: list[Any]
    gradient_accumulation_steps: int

    def save_state(
        self,
        output_dir: Any = None,
        safe_serialization: bool = True,
        *,
        exclude_frozen_parameters: bool = False,
        **save_model_func_kwargs: Any,
    ) -> Any:
        """Save a sharded checkpoint if all ranks call this, and otherwise accelerate's own files."""
        project = self.project_configuration
        if output_dir is None and not project.automatic_checkpoint_naming:
            raise ValueError("Pass `output_dir`, or turn on `automatic_checkpoint_naming`.")
        # While the main process saves alone, the others may wait in a later save of all ranks. So names must match.
        key = 0 if project.automatic_checkpoint_naming else zlib.crc32(os.fsencode(Path(str(output_dir)).name))
        state = self._builder.state
        if state is None or state.group.try_agree(_SAVE, key=key, priority=int(not self.is_main_process)) is None:
            output_dir = self._choose_folder(output_dir, refuse_existing=self.is_main_process)
            self._save_alone(output_dir, safe_serialization)
            self._prune()
        else:
            output_dir = self._save_together(state, output_dir, exclude_frozen_parameters)
        project.iteration += 1
        return output_dir if is_url(output_dir) else Path(output_dir)

    def _save_together(self, state: ShardedState, output_dir: Any, exclude_frozen: bool) -> Any:
        """Have each rank write its own shard, and return the folder. Collective."""
        project, group = self.project_configuration, state.group
        project.iteration = max(group.collect(_SAVE, project.iteration))  # The main process may have saved alone.
        with group.together(_SAVE):
            note = HookNote(output_dir := self._choose_folder(output_dir))
        if group.agree(_SAVE, bool(self._save_model_state_pre_hook)):
            self._builder.finish_saving(_SAVE)  # If that save has failed, this one must change nothing.
            with group.together(_SAVE):
                if self.is_main_process:
                    note.begin()
        collect = functools.partial(self._contents, output_dir, note)
        save_checkpoint(state, output_dir, _SAVE, collect, exclude_frozen=exclude_frozen)
        with group.together(_SAVE):
            self._prune()
        return output_dir

    def _save_alone(self, output_dir: Any, safe_serialization: bool) -> None:
        """Write what accelerate does on this rank: on the main process everything, and elsewhere its random state."""
        state = self._builder.state
        if is_url(output_dir) or (state is not None and state.averages):
            lost = "be on an object store" if is_url(output_dir) else "hold the averages of `zero.ema`"
            raise CheckpointError(
                f"One rank alone saves accelerate's own files, which can't {lost}. Call {_SAVE} on every rank."
            )
        if state is not None:
            state.writer.wait()
            state.finish_checks()
        os.makedirs(output_dir, exist_ok=True)
        note, on_each_node = HookNote(output_dir), self.project_configuration.save_on_each_node
        if self.is_main_process and self._save_model_state_pre_hook:
            note.begin()
        weights = [state_dict_of(model) for model in self._models]
        for hook in self._save_model_state_pre_hook.values():
            hook(self._models, weights, output_dir)
        # In a folder of their own first, so that an earlier save stays whole for as long as it can.
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=output_dir) as scratch:
            weights, optimizers = (list(map(separate, weights)), self._optimizers) if self._writes_files else ([], [])
            others = self._schedulers, self._dataloaders, self.process_index, self.step, self.scaler
            save_accelerator_state(scratch, weights, optimizers, *others, on_each_node, safe_serialization)
            for index, each in enumerate(self._custom_objects):
                save_custom_state(each, scratch, index, save_on_each_node=on_each_node)
            with note.replacing() if self.is_main_process else contextlib.nullcontext():
                for name in sorted(os.listdir(scratch), key=lambda name: name.startswith(RNG_STATE_NAME)):
                    os.replace(os.path.join(scratch, name), os.path.join(output_dir, name))
                if self.is_main_process and is_checkpoint(output_dir):  # `load_state` would prefer that.
                    remove(os.path.realpath(output_dir))

    def _choose_folder(self, output_dir: Any, *, refuse_existing: bool = True) -> Any:
        """Return `output_dir`, or under `automatic_checkpoint_naming` the next folder."""
        if not (project := self.project_configuration).automatic_checkpoint_naming:
            return output_dir
        numbered = NumberedCheckpoints(self.project_dir)
        if refuse_existing and numbered.is_complete(project.iteration):
            raise ValueError(
                f"{numbered.path(project.iteration)} exists already. Resume with `load_state()`, or set "
                "`accelerator.project_configuration.iteration` to the number to go on with."
            )
        return numbered.path(project.iteration)

    def _prune(self) -> None:
        project = self.project_configuration
        if project.automatic_checkpoint_naming and project.total_limit is not None and self.is_main_process:
            NumberedCheckpoints(self.project_dir).prune(project.total_limit, project.iteration)

    def _contents(self, output_dir: Any, note: HookNote) -> Contents:
        """Run the save hooks, and return what to save. Collective."""
        weights = [state_dict_of(model) for model in self._models]
        if hooks := list(self._save_model_state_pre_hook.values()):
            if not is_url(output_dir):
                os.makedirs(output_dir, exist_ok=True)
            left = list(weights) if self._has_masters else weights  # A hook's own files would lack the masters.
            for hook in hooks:
                hook(self._models, left, output_dir)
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
        choose = NumberedCheckpoints(self.project_dir).newest if input_dir is None else lambda: _expanded(input_dir)
        input_dir, is_sharded = named_entries.find(builder, _LOAD, choose)
        if not is_sharded:
            self._load_own_files(input_dir, load_kwargs, options)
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
                        hook(models, input_dir)
            self._require_one_save(input_dir, saved)  # Another job may have begun to save while the hooks read.
            networks = _numbered("model", models)
            if self._has_masters and all(name in saved for name in _numbered("model", self._models)):
                networks = _numbered("model", self._models)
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

    def _load_own_files(self, input_dir: Any, load_kwargs: dict[str, Any] | None, options: dict[str, Any]) -> None:
        """Load a folder of accelerate's own files. Each rank reads them whole, into host memory. Collective."""
        self._require_one_save(input_dir, {})
        with contextlib.ExitStack() as stack:
            for model in self._models if self._builder.settings.stage == 3 else ():  # safetensors reads the storages.
                stack.enter_context(patched(model, state_dict=functools.partial(separately, model.state_dict)))
            super().load_state(input_dir, load_kwargs, **{"map_location": "cpu"} | options)
        # It is in the file of each rank's random state, which only the ranks that saved have.
        self.step = self._builder.group.from_rank_0(_LOAD, self.step)
        if (
            self.project_configuration.automatic_checkpoint_naming
            and (number := NumberedCheckpoints.number_of(input_dir)) is not None
        ):
            self.project_configuration.iteration = max(self.project_configuration.iteration, number + 1)

    @property
    def _has_masters(self) -> bool:
        return any(param.dtype in HALF for each in self._optimizers for param in parameters_of(each))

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


def _expanded(path: Any) -> Any:
    return path if is_url(path) else os.path.expanduser(path)


def _numbered(kind: str, objects: list[_T]) -> dict[str, _T]:
    return {f"{kind}_{index}": each for index, each in enumerate(objects)}
