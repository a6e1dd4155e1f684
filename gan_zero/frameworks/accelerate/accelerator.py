"""`Accelerator`: a thin adapter from accelerate to `GANZero`."""

import collections
import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack, overload

import accelerate
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import AORecipeKwargs, DDPCommunicationHookType, TERecipeKwargs
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.comm import launch
from gan_zero.core import GANZero
from gan_zero.frameworks.accelerate import ending, launch_config
from gan_zero.frameworks.accelerate.checkpoints import Checkpointing
from gan_zero.frameworks.accelerate.waiting import Waiting
from gan_zero.frameworks.builder import GANZeroBuilder, check_options
from gan_zero.frameworks.scaler import Scaler, read_loss_scale
from gan_zero.zero import registry
from gan_zero.zero.options import DEFAULTS, Options, refuse_unknown, takes_options

_MIXED_PRECISION = {"bf16-true": "bf16", "bf16-mixed": "bf16", "16-true": "fp16", "16-mixed": "fp16"}


@takes_options
class Accelerator(Checkpointing, Waiting):
    """accelerate's `Accelerator`, which trains all the prepared models and optimizers under ZeRO, in one engine.

    `keep_whole` and `offload_parameters` call the models "model_0", "model_1" and so on, in the order in which they are
    prepared.

    Args:
        *args, **kwargs: Those of accelerate's `Accelerator`.
    """

    @overload
    def __init__(self, *args: Any, **options: Unpack[Options]) -> None: ...

    @overload
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse_unknown(kwargs, self, Accelerator, accelerate.Accelerator)
        options = {name: kwargs.pop(name, default) for name, default in DEFAULTS.items()}
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        self._options = options = launch_config.add_to_options(arguments, options)
        steps = (options["deepspeed_config"] or {}).pop("gradient_accumulation_steps", "auto")
        precision = check_options(options).precision
        asked = str(arguments.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION", "no"))
        _refuse_incompatible(asked, arguments.get("kwargs_handlers") or ())
        if half := _MIXED_PRECISION.get(precision):
            # `accelerate launch` sets its variable to "no" by default, so only an argument can ask for that.
            if asked != half and (asked != "no" or arguments.get("mixed_precision")):
                raise ValueError(
                    f'The DeepSpeed config enables {half}, but `mixed_precision` is "{asked}". Remove one.'
                )
            arguments["mixed_precision"] = half
        with launch.ignoring_earlier_attempts():
            super().__init__(**arguments)
        if steps not in ("auto", None):
            self.gradient_accumulation_steps = launch_config.accumulation_steps(arguments, int(steps))
        self._scale = read_loss_scale(self)
        if not half and self._scale is not None:
            options["precision"] = "16-mixed"
        elif not half and self.mixed_precision == "bf16":
            options["precision"] = "bf16-mixed"
        self._start_engine()

    def _start_engine(self) -> None:
        self._builder = builder = GANZeroBuilder("`accelerator.prepare`", self._options, self.device, self._scale)
        self.scaler = None if builder.loss_scale is None else Scaler(builder.loss_scale)

    @property
    def zero(self) -> GANZero:
        """The `GANZero` that trains what has been prepared."""
        return self._builder.begin_training()

    # Preparing.

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        with self._registering(), self._builder.adding_at_once():
            return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        with self._registering():
            # Evaluation mode leaves out DDP. The engine moves the weights, one by one at stage 3.
            model = super().prepare_model(model, device_placement=False, evaluation_mode=True)
            if self.ddp_handler is not None and not self.ddp_handler.broadcast_buffers:
                self._options["broadcast_buffers"] = False
            # Stock accelerate would give these no DDP. It makes the exception for a frozen model only on GPUs.
            is_plain = evaluation_mode or (
                self.device.type != "cpu" and not any(p.requires_grad for p in model.parameters())
            )
            self._builder.wrappers.setdefault(model, None if is_plain else model)
            self._builder.add(networks=[model])
        if not hasattr(model, "no_sync") or isinstance(model.no_sync, _NoSync):
            vars(model)["no_sync"] = _NoSync(self, model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        plain = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        self._builder.add(optimizers=[plain])
        ending.remember(plain)
        if (prepared := next((each for each in self._optimizers if each.optimizer is plain), None)) is None:
            self._optimizers.append(prepared := _PreparedOptimizer(plain, self._builder))
        return prepared

    @contextlib.contextmanager
    def _registering(self) -> Iterator[None]:
        """Undo accelerate's registrations if the block raises, so that `save_state` omits what was refused."""
        before = list(self._models), list(self._optimizers), list(self._schedulers)
        try:
            yield
        except Exception:
            self._models, self._optimizers, self._schedulers = before
            raise
        ending.remember(self._builder, *self._models[len(before[0]) :])
        if (state := self._builder.state) is not None and state.group.size != self.num_processes:
            raise RuntimeError(
                f"The job has {state.group.size} ranks, but accelerate counts {self.num_processes}, so all would read "
                "the same data. Start it with `accelerate launch` or torchrun, and without GPUs pass `cpu=True`."
            )

    # Training.

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self._builder.backward(loss / self.gradient_accumulation_steps, lambda scaled: scaled.backward(**kwargs))

    def no_sync(self, model: Any) -> contextlib.AbstractContextManager[None]:
        """Skip the reduction in this block. Like accelerate, do nothing if `accumulate` was given a list."""
        return self._builder.no_sync(model) if isinstance(model, nn.Module) else contextlib.nullcontext()

    @staticmethod
    def trigger_sync_in_backward(model: Any) -> contextlib.AbstractContextManager[None]:
        """Have the backwards in this block average the model's gradients, even inside `no_sync`."""
        state = registry.find(model) if isinstance(model, nn.Module) else None
        return contextlib.nullcontext() if state is None else state.syncing(model)

    def clip_grad_norm_(self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2) -> Tensor:
        owners = self._by_optimizer(parameters)
        if len(owners) == 1 and (optimizer := next(iter(owners))) is not None:
            return optimizer.clip_grad_norm_(max_norm, norm_type, parameters=owners[optimizer])
        return super().clip_grad_norm_([param for params in owners.values() for param in params], max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor] | Tensor, clip_value: float) -> None:
        for optimizer, params in self._by_optimizer(parameters).items():
            if optimizer is None:
                super().clip_grad_value_(params, clip_value)
            else:
                optimizer.clip_grad_value_(clip_value, parameters=params)

    def _by_optimizer(self, parameters: Iterable[Tensor] | Tensor) -> dict[Any, list[Tensor]]:
        """Group parameters by their optimizer. `None` has those that are in none but have a gradient."""
        found: dict[Any, list[Tensor]] = collections.defaultdict(list)
        if (state := self._builder.state) is not None:
            state.shard_changes()
        for param in [parameters] if isinstance(parameters, Tensor) else parameters:
            if state is not None and (slot := state.slots.get(param)) is not None and slot.player is not None:
                found[state.optimizers[slot.player]].append(param)
            elif param.grad is not None:
                found[None].append(param)
        return found

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Do nothing: gradients are unscaled as soon as their backward ends."""

    @contextlib.contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        if self.num_processes > 1:
            raise NotImplementedError(
                "Every rank must take every step, since each holds a part of the optimizers. Remove "
                "`join_uneven_inputs`, and keep `even_batches=True` or pass `drop_last=True`."
            )
        yield

    def end_training(self) -> None:
        """Stop the trackers and the training. The process group is destroyed only if nothing needs it any more."""
        self._builder.close()
        if ending.make_whole():
            super().end_training()
        else:
            for tracker in self.trackers:
                tracker.finish()

    def free_memory(self, *objects: Any) -> Any:
        self._builder.close()
        self._start_engine()
        return super().free_memory(*objects)


def _refuse_incompatible(mixed_precision: str, handlers: Sequence[Any]) -> None:
    """Refuse fp8 and DDP's hooks. It runs before accelerate starts, which would ask for fp8's packages."""
    if mixed_precision == "fp8" or any(isinstance(each, TERecipeKwargs | AORecipeKwargs) for each in handlers):
        raise ValueError('gan_zero does not train in fp8. Use `mixed_precision="bf16"`, with no fp8 recipe.')
    if any(getattr(each, "comm_hook", None) not in (None, DDPCommunicationHookType.NO) for each in handlers):
        raise ValueError(
            "gan_zero averages the gradients itself, so DDP's `comm_hook` would never run. Remove it. To send "
            'bf16, pass `deepspeed_config={"communication_data_type": "bf16"}`.'
        )


class _NoSync:
    """`model.no_sync`, which DDP's wrapper would have. In a copy or a pickle of the model, it does nothing."""

    def __init__(self, accelerator: Accelerator, model: nn.Module) -> None:
        self._accelerator, self._model = weakref.ref(accelerator), weakref.ref(model)

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        accelerator = self._accelerator()
        return contextlib.nullcontext() if accelerator is None else accelerator.no_sync(self._model())

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (contextlib.nullcontext,)


class _PreparedOptimizer(AcceleratedOptimizer):
    """accelerate's wrapper, but the engine places the state, and the player skips updates that overflow."""

    def __init__(self, optimizer: Optimizer, builder: GANZeroBuilder) -> None:
        super().__init__(optimizer, device_placement=False)
        self._builder, self._was_skipped = builder, False
        self.scaler = None if builder.loss_scale is None else Scaler(builder.loss_scale)

    def step(self, closure: Any = None) -> None:
        if self.gradient_state.sync_gradients:
            self._builder.require_player(self.optimizer)
            before = self.optimizer.skipped_steps
            self.optimizer.step(closure)
            self._was_skipped = self.optimizer.skipped_steps > before

    @property
    def step_was_skipped(self) -> bool:
        return self._was_skipped

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy as accelerate's own wrapper, around a plain optimizer with whole state."""
        return AcceleratedOptimizer, (self.optimizer, False)
