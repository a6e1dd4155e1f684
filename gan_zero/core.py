"""`GANZero`: the public methods, over one `ShardedState`."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Unpack, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gan_zero import torch_private
from gan_zero.checkpoint import CheckpointError
from gan_zero.comm import hybrid, launch
from gan_zero.memory.out_of_memory import explaining_start
from gan_zero.memory.peaks import Peaks
from gan_zero.schedule import Schedule
from gan_zero.timing.timeline import Timeline
from gan_zero.training.ema import MovingAverage
from gan_zero.training.own_loop import OwnLoop
from gan_zero.uncompiled import uncompiled, uncompiled_context
from gan_zero.zero import assembly, registry
from gan_zero.zero.freezing import input_gradients
from gan_zero.zero.observer import Observers
from gan_zero.zero.optimizer import PlayerOptimizer
from gan_zero.zero.options import Options, refuse_unknown, takes_options
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3.init_sharded import sharding_new_parameters
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict import frozen, loader_position, loaders
from gan_zero.zero.state_dict.load import open_checkpoint
from gan_zero.zero.state_dict.modules import state_dict_of
from gan_zero.zero.state_dict.optimizer_entries import OptimizerEntries
from gan_zero.zero.state_dict.save import Contents, save_checkpoint


@takes_options
class GANZero:
    """Trains `model` with several ordinary optimizers under ZeRO, with the result of plain data parallelism.

    Every rank constructs it, and makes the same calls on it. The optimizers are converted in place, so schedulers that
    were built on them go on working.

    Args:
        model: A mapping of networks by name, or one module that holds them. Include frozen networks too. Training
            starts from rank 0's weights.
        optimizers: One for each player, by name.
        precision: One of "32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true" and "64-true". By default,
            that of `deepspeed_config`, or else "32-true".
        device: Where this rank trains. By default, where the model is.
        process_group: The ranks that train this model together. By default, all.
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        optimizers: Mapping[str, Optimizer],
        *,
        precision: str | None = None,
        device: torch.device | str | None = None,
        process_group: launch.ProcessGroup | None = None,
        **options: Unpack[Options],
    ) -> None:
        refuse_unknown(options, self, GANZero)
        settings = Settings.parse(precision=precision, **options)
        model = assembly.as_module(model)
        torch_private.make_compiler_notice_freezing()
        with explaining_start(settings, device, model):
            self._state = state = assembly.assemble(model, optimizers, settings, device, process_group)
        self._loop = OwnLoop(state)
        peaks = Peaks(state)
        state.observe(Observers(Timeline(state.device, peaks), peaks))
        state.use_loss_scale(settings.new_loss_scale())
        frozen.note_start(state)
        registry.register(state)
        reference = weakref.ref(state)
        state.group.exit_on_silence(lambda: (alive := reference()) is not None and not alive.closed)

    @staticmethod
    @contextlib.contextmanager
    def init_sharded(
        device: torch.device | str,
        *,
        offload_parameters: bool | Sequence[str] = False,
        keep_whole: Sequence[str] = (),
        shard_size: int | Literal["node"] | None = None,
        process_group: launch.ProcessGroup | None = None,
    ) -> Iterator[None]:
        """Build modules straight into stage 3's shards, on `device`, within this context. Collective.

        Give it the options that `GANZero` will get.
        """
        settings = Settings.parse(
            stage=3, offload_parameters=offload_parameters, keep_whole=keep_whole, shard_size=shard_size
        )
        device = launch.resolve_device(device)
        group = hybrid.divide(launch.join(device, process_group=process_group), shard_size)
        with explaining_start(settings, device), device, sharding_new_parameters(settings, group, device):
            yield

    @property
    def engine(self) -> Any:
        """The `DeepSpeedEngine`, or `None` after `close`."""
        return next(iter(self._state.engines), None)

    @property
    @uncompiled
    def optimizers(self) -> dict[str, PlayerOptimizer]:
        """The optimizers by player. To replace one or to add a player, assign to this mapping on every rank."""
        self._state.shard_changes()
        return cast(dict[str, PlayerOptimizer], self._state.optimizers)

    @optimizers.setter
    @uncompiled
    def optimizers(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._state.replace_optimizers(optimizers)

    @property
    def iteration(self) -> int:
        """How many iterations `run` has completed. It is saved with the checkpoint."""
        return self._loop.iteration

    @property
    @uncompiled
    def metrics(self) -> dict[str, Tensor]:
        """Each player's `grad_norm/PLAYER`, `skipped/PLAYER` and under fp16 `loss_scale/PLAYER`, as of its last update.

        They are the same on all ranks. Getting them is not collective, and does not wait for the device.
        """
        return {name: value for player in self._state.players.values() for name, value in player.metrics().items()}

    @uncompiled
    def run(
        self,
        schedule: str | os.PathLike[str] | Mapping[str, Any] | Schedule,
        losses: Mapping[str, Callable[[Any], Any]],
        batch: Any,
        *,
        shared_forward: Callable[[Any], Any] | None = None,
        schedulers: Sequence[LRScheduler] = (),
    ) -> dict[str, Tensor]:
        """Run the phases that are due on this iteration, and return this rank's loss of each by name. Collective.

        A loss's terms are returned too, each as "PHASE/TERM".

        Args:
            schedule: A YAML file, which is read once; a mapping of the same shape; or a `Schedule`.
            losses: For each phase's name, a function of the batch. It returns a scalar, or a dict of named ones; or
                `None` on every rank, to skip the phase; or it yields several such results.
            shared_forward: Runs once before the phases, with the players of all of them trainable. Its result is their
                batch.
            schedulers: Each of these is stepped after each update of its own optimizer.
        """
        return self._loop.run(schedule, losses, batch, shared_forward, schedulers)

    @uncompiled
    def ema(
        self,
        submodule: str | nn.Module,
        *,
        decay: float | None = None,
        half_life: float | None = None,
        ramp_up: float | None = None,
        start: int = 0,
    ) -> MovingAverage:
        """Start a sharded moving average of a network, with the options of `EMA`. Collective.

        Call its `update()` after each iteration. It is saved with the checkpoint, and may be made before or after
        `load`.
        """
        average = MovingAverage(submodule, decay=decay, half_life=half_life, ramp_up=ramp_up, start=start)
        self._loop.add_average(average)
        return average

    @uncompiled_context
    def phase(self, player: str) -> Iterator[PlayerOptimizer]:
        """Clear this player's gradients, freeze all other parameters, and enter the precision's autocast."""
        with self._state.training_only([player], player), self._state.autocast():
            yield self.optimizers[player]

    @uncompiled
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run `loss.backward(...)`, averaged over the ranks, and scaled meanwhile under fp16. Collective."""
        state = self._state
        with torch.autocast(state.device.type, enabled=False) if state.active else contextlib.nullcontext():
            state.backward(loss, lambda scaled: scaled.backward(*args, **kwargs))

    def grad(self, output: Tensor, inputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the differentiable gradients of `output.sum()`, for a penalty. Under fp16 they use the loss scale."""
        scale = self._state.loss_scale
        return input_gradients(output, inputs, scale.scale if scale else 1.0)

    @uncompiled
    def save(
        self,
        path: str | os.PathLike[str],
        extra: Any = None,
        *,
        loader: Any = None,
        exclude_frozen_parameters: bool = False,
    ) -> None:
        """Write a checkpoint directory, each rank its own shard. Collective.

        `extra` is rank 0's to keep, such as the schedulers' state dicts; `load` returns it. With a `loader`, such as
        torchdata's `StatefulDataLoader`, each rank's position in it is saved too.

        `exclude_frozen_parameters` leaves out the weights that were not being trained at the start, and have not
        changed since. `load` then checks that the model has the same ones.
        """
        state = self._state

        def collect() -> Contents:
            position = None if loader is None else loader_position.capture(loader, state.group.size, state.device)
            return Contents(
                state_dict=state_dict_of(state.model),
                players=state.players,
                optimizers={name: OptimizerEntries(player) for name, player in state.players.items()},
                sections={"extra": extra} | self._loop.sections(),
                rank_state={"loader": position},
            )

        save_checkpoint(state, path, "zero.save(path)", collect, exclude_frozen=exclude_frozen_parameters)

    @uncompiled
    def load(
        self, path: str | os.PathLike[str], *, loader: Any = None, weights_only: bool = True, strict: bool = True
    ) -> Any:
        """Resume from a checkpoint of any stage and number of ranks, and return the `extra` of `save`. Collective.

        With `weights_only=False`, `extra` may hold any pickled object: use it only on a checkpoint that you trust.

        With `strict=False`, the weights and the optimizer state load wherever their names match, and a warning lists
        what was missing or unexpected.
        """
        state = self._state
        with open_checkpoint(state.group, state, path, "zero.load(path)", weights_only=weights_only) as checkpoint:
            with state.group.together("zero.load(path)", error_type=CheckpointError):
                if loader is not None:
                    loaders.require_stateful(loader)
                extra = checkpoint.section("extra")
            checkpoint.load_model_and_players(state, strict=strict)
            self._loop.restore(checkpoint)
            if loader is not None:
                checkpoint.load_loader(loader, state.device)
            checkpoint.load_random_state(state.device)
        state.observer.note_pause()
        return extra

    @uncompiled
    def close(self) -> None:
        """Wait for a background save, and release the engine. The weights can still be used and saved."""
        self._state.close()


def state_of(zero: GANZero) -> ShardedState:
    """Return a `GANZero`'s state, for the adapters in `frameworks`."""
    return zero._state  # noqa: SLF001


def loop_of(zero: GANZero) -> OwnLoop:
    """Return a `GANZero`'s iteration count and averages, for the adapters that save them."""
    return zero._loop  # noqa: SLF001
