"""Running one iteration of a module on fake tensors, with every phase due."""

import contextlib
import dataclasses
import functools
import gc
import inspect
import itertools
import logging
import math
import re
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.memory.activations.batch import Batch
from gan_zero.memory.activations.blocks import find_blocks, matching
from gan_zero.memory.activations.kernels import gpu_kernels
from gan_zero.memory.activations.lines import users_line
from gan_zero.memory.activations.mixing import Findings, Mixing
from gan_zero.memory.activations.recorder import Recorder
from gan_zero.memory.activations.timeline import Event, Timeline
from gan_zero.patching import patched
from gan_zero.recomputation.modules import Recomputation
from gan_zero.schedule import Phase, Schedule, ScheduleError
from gan_zero.torch_private import fake_tensors, in_backward, is_scripted, tree_leaves
from gan_zero.training.loop import Loop
from gan_zero.training.micro_batches import Splitter
from gan_zero.training.nested import LOOK_INSIDE, replace
from gan_zero.training.runner import Runner
from gan_zero.training.updates import Updates
from gan_zero.zero.layout import parameters_of
from gan_zero.zero.settings import Settings

SHARED = "shared_forward"
_LATE = 2**8 * 3**2 * 5**6 * 7  # An iteration after any warm-up, which the usual intervals divide.


@dataclasses.dataclass
class Survey:
    """What a run shows of a phase, besides its bytes."""

    blocks: tuple[str, ...] = ()  # What its `recompute` could name.
    can_split: bool = False
    mixing: Findings = dataclasses.field(default_factory=Findings)


class DryRun:
    """Records a module's phases: those of its schedule, or the steps of its `training_step`.

    The module's weights become fake for good.

    Args:
        on_gpu: Whether to plan for a GPU's kernels, or else the CPU's.
    """

    def __init__(
        self, module: Any, optimizers: Mapping[str, Optimizer], batch: Batch, precision: str, *, on_gpu: bool
    ) -> None:
        self.module, self.optimizers, self.batch, self.on_gpu = module, optimizers, batch, on_gpu
        self.schedule = schedule if isinstance(schedule := getattr(module, "schedule", None), Schedule) else None
        self.phases = self.schedule.by_label if self.schedule else {}
        if not hasattr(module, "training_step"):
            raise ValueError(
                f"{type(module).__name__} has no losses to run on the batch. Name a `GANZeroModule`, or a "
                "`LightningModule` with a `training_step`, or leave out `--batch`."
            )
        self.device = torch.device("cuda", 0) if on_gpu and torch.cuda.is_available() else torch.device("cpu")
        self.settings = Settings(precision=precision)
        self.recorder = Recorder(module, self.device, self.settings.weight_dtype)
        self.surveys: dict[str, Survey] = {}
        self.phase: str | None = None  # The running one, for messages.
        self._timelines: dict[str, Timeline] = {}
        self._can_split = False
        self._kept: dict[nn.Module, int] | None = None  # In the first run, the bytes that each forward has left.

    def record(self, size: int, *, in_phases: bool = False, everywhere: bool = False) -> dict[str, Timeline]:
        """Return the timelines for a batch of this size, unsplit. The first call also fills `surveys`.

        Args:
            in_phases: Whether each phase of the schedule recomputes its `patterns`.
            everywhere: Whether `gan_zero.recompute` has the `loose_patterns`.
        """
        self._timelines, self.phase = {}, None
        loose = matching(self.module, self.loose_patterns()) if everywhere else []
        with self._explaining_errors(), self._faking(), self._surveying(), Recomputation(loose):
            self.recorder.clear(self.recorder.index)
            batch = self.batch.resized(size, self._new_input)
            self.recorder.begin()
            trainer = self.module.trainer
            trainer.global_step, trainer.current_epoch = _LATE, trainer.max_epochs - 1
            if self.schedule:
                self._run_schedule(self.schedule, batch, in_phases)
            else:
                self._run_training_step(batch)
        if not any(event is Event.GRADIENT for each in self._timelines.values() for event, _ in each.marks):
            raise ValueError("No loss gave a gradient on this batch, so there is no peak to plan for.")
        return self._timelines

    def record_mixing(self) -> tuple[int, dict[str, Timeline]]:
        """Add `mixing` to the `surveys`, from a run on a larger batch. Returns its size and its timelines."""
        primes = (n for n in itertools.count(3, 2) if all(n % factor for factor in range(3, math.isqrt(n) + 1)))
        lengths = {self.batch.size, *self.recorder.lengths} - {0}
        prime = next(prime for prime in primes if all(length % prime for length in lengths))
        with patched(self.recorder, mixing=Mixing(size := prime * self.batch.size, prime)):
            return size, self.record(size)

    def patterns(self, label: str) -> tuple[str, ...]:
        """Return what a phase's `recompute` could be: what it has already, and the blocks that were found."""
        phase = self.phases.get(label)
        return (*phase.recompute, *self.surveys[label].blocks) if phase and self.surveys[label].blocks else ()

    def loose_patterns(self) -> tuple[str, ...]:
        """Return the blocks that no key of a phase reaches: those of `shared_forward`, or of a `training_step`."""
        found = (survey.blocks for label, survey in self.surveys.items() if label not in self.phases)
        return tuple(dict.fromkeys(itertools.chain(*found)))

    def backward(self, loss: Tensor, *args: Any, **options: Any) -> None:
        if self.recorder.mixing is not None:
            self.recorder.mixing.check(loss)
        with torch.autocast(self.device.type, enabled=False):
            loss.backward(*args, **options)
        self.recorder.mark(Event.END)

    def end_phase(self, label: str) -> None:
        """Keep the timeline that has been recorded since the last one."""
        self._timelines[label] = self.recorder.end()
        if self._kept is not None:
            self.surveys[label] = Survey(find_blocks(self.module, self._kept), self._can_split)
            self._kept, self._can_split = {}, False
        elif self.recorder.mixing is not None:
            self.surveys[label].mixing = self.recorder.mixing.end_phase()

    def offer(self, phase: Phase, batch: Any) -> None:
        """Note whether the batch that a phase gets could be split."""
        graphs: list[Any] = []
        replace(batch, lambda value: graphs.append(value.grad_fn) if isinstance(value, Tensor) else LOOK_INSIDE)
        shares_graph = any(graphs) or (self.schedule and self.schedule.simultaneous and SHARED in self._timelines)
        if self._kept is not None and not shares_graph:
            with contextlib.suppress(ScheduleError):
                self._can_split = any(Splitter(dataclasses.replace(phase, micro_batches=2)).split(batch))

    def _run_schedule(self, schedule: Schedule, batch: Any, in_phases: bool) -> None:
        """Run each phase once, eagerly and unsplit, whenever it would be due."""
        phases = []
        for label, phase in self.phases.items():
            blocks = (in_phases and self.patterns(label)) or phase.recompute
            phases.append(
                Phase(name=phase.name, player=phase.player, terms=phase.terms, recompute=blocks, where=phase.where)
            )
        shared = self.module.shared_forward if self.module._has_shared_forward else None  # noqa: SLF001
        loop, schedule = _Loop(self), dataclasses.replace(schedule, phases=tuple(phases))
        Runner(loop, _Updates(self, loop), schedule, shares_graphs=shared is not None).run_iteration(batch, shared)

    def _run_training_step(self, batch: Any) -> None:
        """Run an ordinary module's step. Each optimizer's step ends a phase, as it does in `memory_report`."""
        module, recorder = self.module, self.recorder

        def step(name: str, closure: Callable[[], Any] | None = None) -> None:
            if closure is not None:
                closure()
            recorder.step(parameters_of(self.optimizers[name]))
            count = sum(label.partition("#")[0] == name for label in self._timelines)
            self.end_phase(f"{name}#{count + 1}" if count else name)

        optimizers = [
            types.SimpleNamespace(
                optimizer=optimizer,
                param_groups=optimizer.param_groups,
                step=functools.partial(step, name),
                zero_grad=lambda *_, each=optimizer, **__: recorder.clear(parameters_of(each)),
            )
            for name, optimizer in self.optimizers.items()
        ]
        self.phase = "`training_step`"
        arguments = (batch, 0)[: len(inspect.signature(module.training_step).parameters)]
        with patched(
            module,
            optimizers=lambda *_, **__: optimizers if len(optimizers) > 1 else optimizers[0],
            manual_backward=self.backward,
            clip_gradients=_nothing,
        ):
            result = module.training_step(*arguments)
            if module.automatic_optimization and result is not None:
                self.backward(result["loss"] if isinstance(result, Mapping) else result)
                optimizers[0].step()
        rest = recorder.end()
        if any(event is Event.GRADIENT for event, _ in rest.marks):  # Its step comes in another iteration.
            self._timelines["training_step"] = rest
            self.surveys.setdefault("training_step", Survey())

    def _new_input(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        converted = self.settings.weight_dtype if dtype.is_floating_point else None
        return torch.empty(shape, dtype=converted or dtype, device=self.device)

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        """A context in which tensors are fake, and the module has the trainer's precision, and logs nothing."""
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # It would free a cycle's tensors at another mark in each run.
                gc.disable()
                stack.callback(gc.enable)
            stack.callback(gc.collect, 0)
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(patched(logging.getLogger("torch._subclasses.fake_tensor"), disabled=True))
            stack.enter_context(patched(self.module, log=_nothing, log_dict=_nothing, print=_nothing))
            stack.enter_context(patched(type(self.module), device=self.device))
            if dtype := self.settings.weight_dtype:
                stack.enter_context(patched(type(self.module), dtype=dtype))
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(dtype)
            if dtype := self.settings.autocast_dtype:
                stack.enter_context(torch.autocast(self.device.type, dtype, cache_enabled=False))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self.on_gpu:
                stack.enter_context(gpu_kernels(self.device))
            with torch.autograd.set_multithreading_enabled(False), self.recorder:
                yield

    @contextlib.contextmanager
    def _surveying(self) -> Iterator[None]:
        """Watch each module's forward: in the first run for its bytes, and in that of `Mixing` for its samples."""
        if (mixing := self.recorder.mixing) is None and self.surveys:
            yield
            return
        starts: list[int | None] = []  # `None` inside a module that is recomputed already.

        def enter(module: nn.Module, args: Any) -> None:
            if mixing and not starts and args and isinstance(args[0], Tensor):
                mixing.rows.update(args[0].shape[:1])
            starts.append(None if None in starts or "forward" in vars(module) else self.recorder.live)

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            has_graph = not in_backward() and any(getattr(leaf, "grad_fn", None) for leaf in tree_leaves(output))
            if (start := starts.pop()) is not None and has_graph and self._kept is not None:
                self._kept[module] = max(self.recorder.live - start, self._kept.get(module, 1))

        with contextlib.ExitStack() as stack, patched(self, _kept=None if mixing else {}):
            for module in self.module.modules():
                if module is not self.module and not is_scripted(module):
                    stack.enter_context(module.register_forward_pre_hook(enter))
                    stack.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except ScheduleError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}."
            if isinstance(error, fake_tensors.NEEDS_VALUES) or ".numpy()" in problem:
                problem = "It needs a tensor's values, and fake tensors have none."
                fix = "Use `torch.where` for a branch or a mask, or plan a subclass that leaves the line out."
            elif re.search(r"derivative for .*attention.* not implemented", problem):
                problem = "Fused attention has no second derivative, so training would fail here too."
                fix = "Name the attention blocks in the phase's `recompute`, or use `sdpa_kernel(SDPBackend.MATH)`."
            elif isinstance(error, AttributeError) and (error.obj is None or error.obj is self.module.trainer):
                fix = "If it needs a trainer, a logger or what a hook sets, plan a subclass that leaves the line out."
            else:
                fix = f"Check that the batch, {self.batch}, is what the loss expects."
            raise ValueError(
                f"{self.phase or 'The module'} can't run on fake tensors, at {users_line(error) or 'its backward'}\n"
                f"{problem}\n{fix} Without a batch, the plan has the model state alone."
            ) from error


class _Loop(Loop):
    """The `Loop` of a dry run."""

    def __init__(self, run: DryRun) -> None:
        self._run, self.model, self.device = run, run.module, run.device

    @property
    def iteration(self) -> int:
        return _LATE

    def loss_function(self, phase: Phase) -> Callable[[Any], Any]:
        def loss(batch: Any) -> Any:
            self._run.offer(phase, batch)
            return getattr(self.model, f"{phase.name}_loss")(batch)

        return loss

    def name_loss(self, phase: Phase) -> str:
        return f"`{phase.name}_loss`"


class _Updates(Updates):
    """Updates that are only marked. Each phase steps at once, as `replay` adds the gradients that would wait."""

    def __init__(self, run: DryRun, loop: Loop) -> None:
        super().__init__(loop, run.optimizers, {})
        self._dry_run = run

    def backward(self, loss: Tensor, *, retain_graph: bool, prune: bool = False, is_last: bool | None = True) -> None:
        own = [param for param in self._parameters(self._run.phase.players) if prune and param.requires_grad]
        self._dry_run.backward(loss, retain_graph=retain_graph, inputs=own or None)

    def finish_run(self) -> None:
        for player in self._run.phase.players:
            self._dry_run.recorder.step(self._parameters([player]))

    def _all_parameters(self) -> Iterable[Tensor]:
        return self._dry_run.recorder.index

    @contextlib.contextmanager
    def _watching_shared_forward(self) -> Iterator[None]:
        self._dry_run.phase = f"`{SHARED}`"
        yield
        self._dry_run.end_phase(SHARED)

    @contextlib.contextmanager
    def _training_only(self, phase: Phase) -> Iterator[None]:
        run, label = self._dry_run, self._run.label
        run.phase, run.module.trainer.global_step = f'Phase "{label}"', _fullest(run.phases[label])
        run.recorder.begin()
        with self.freezing_all_but(phase.players):
            yield
        run.end_phase(label)


def _fullest(phase: Phase) -> int:
    """Return the latest iteration on which the most of a phase's terms have a weight. A loss may skip the others."""
    last = max(_LATE, phase.start) if phase.stop is None else phase.stop - 1
    points = {point for weight in (phase.terms or {}).values() if isinstance(weight, Mapping) for point in weight}
    middles = {(first + second) // 2 for first in points for second in points}
    candidates = [iteration for iteration in {last, *middles} if phase.start <= iteration <= last]
    return max(candidates, key=lambda iteration: (sum(map(bool, phase.term_weights(iteration).values())), iteration))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
