"""`GANZero`: the public verbs, over one `ShardedState`."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero import torch_private
from gan_zero.checkpoint import Reader
from gan_zero.comm import hybrid, launch
from gan_zero.memory.out_of_memory import explaining_start
from gan_zero.memory.peaks import Peaks
from gan_zero.schedule import Schedule
from gan_zero.training.ema import MovingAverage
from gan_zero.training.own_loop import OwnLoop
from gan_zero.uncompiled import uncompiled, uncompiled_context
from gan_zero.zero import assembly, registry
from gan_zero.zero.freezing import input_gradients
from gan_zero.zero.optimizer import PlayerOptimizer
from gan_zero.zero.settings import DeepSpeedConfig, Settings
from gan_zero.zero.stage3.init_sharded import sharding_new_parameters
from gan_zero.zero.state import ShardedState
from gan_zero.zero.state_dict import (
    frozen,
    loader_position,
    loaders,
    optimizer_loading,
    partial,
    restore,
    same_checkpoint,
)
from gan_zero.zero.state_dict.modules import load_into, state_dict_of
from gan_zero.zero.state_dict.on_demand import OnDemand, with_values
from gan_zero.zero.state_dict.optimizer_entries import OptimizerEntries
from gan_zero.zero.state_dict.snapshot import take_snapshot
from gan_zero.zero.state_dict.stored import StoredTensors


class GANZero:
    """Trains `model` with several ordinary optimizers under ZeRO, with the result of plain data parallelism.

    Every rank constructs it, and makes the same calls on it. The optimizers are converted in place, so schedulers that
    were built on them go on working.

    Args:
        model: A mapping of networks by name, or one module that holds them. Include frozen networks too. Training
            starts from rank 0's weights and buffers.
        optimizers: One for each player, by name.
        stage: 0 shards nothing, 1 the optimizer state, 2 also the gradients, 3 also the weights. By default,
            that of `deepspeed_config`, or else 2.
        offload_optimizer: Keep the optimizer state in host memory, and update there. Stages 1 to 3.
        offload_parameters: Keep the shards of all weights in host memory, or those of the named submodules. Stage 3.
        keep_whole: The names of submodules whose weights stay whole at stage 3.
        shard_size: Shard within each run of this many ranks, or within each "node", and replicate across them.
        deepspeed_config: A DeepSpeed config, as a file or a mapping.
        async_save: `save` returns once the shard is copied to the host, and writes it in the background.
        collective_timeout: A limit in seconds on the wait for a silent rank, or for one to enter a save, `gathered`
            and the like. By default, the process group's timeout is the only limit.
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
        stage: int | None = None,
        offload_optimizer: bool = False,
        offload_parameters: bool | Sequence[str] = False,
        keep_whole: Sequence[str] = (),
        shard_size: int | Literal["node"] | None = None,
        deepspeed_config: DeepSpeedConfig | None = None,
        async_save: bool = False,
        collective_timeout: float | None = None,
        precision: str | None = None,
        device: torch.device | str | None = None,
        process_group: launch.ProcessGroup | None = None,
    ) -> None:
        settings = Settings.parse(
            deepspeed_config,
            stage=stage,
            offload_optimizer=offload_optimizer,
            offload_parameters=offload_parameters,
            keep_whole=keep_whole,
            shard_size=shard_size,
            async_save=async_save,
            collective_timeout=collective_timeout,
            precision=precision,
        )
        model = assembly.as_module(model)
        torch_private.make_compiler_notice_freezing()
        with explaining_start(settings, device, model):
            self._state = state = assembly.assemble(model, optimizers, settings, device, process_group)
        self._loop = OwnLoop(state)
        state.observe(Peaks(state))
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
        """Collective: a context in which modules are built straight into stage 3's shards, on `device`.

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
        """By player. To replace an optimizer or to add a player, assign to this mapping on every rank."""
        self._state.follow()
        return cast(dict[str, PlayerOptimizer], self._state.optimizers)

    @optimizers.setter
    @uncompiled
    def optimizers(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._state.replace_optimizers(optimizers)

    @property
    def iteration(self) -> int:
        """How many iterations `run` has completed. It is saved with the checkpoint."""
        return self._loop.iteration

    @uncompiled
    def run(
        self,
        schedule: str | os.PathLike[str] | Mapping[str, Any] | Schedule,
        losses: Mapping[str, Callable[[Any], Any]],
        batch: Any,
        *,
        shared_forward: Callable[[Any], Any] | None = None,
    ) -> dict[str, Tensor]:
        """Collective: run the phases that are due on this iteration, and return this rank's loss of each by name.

        Args:
            schedule: A YAML file, which is read once; a mapping of the same shape; or a `Schedule`.
            losses: For each phase's name, a function of the batch. It returns a scalar; or `None` on every rank, to
                skip the update; or yields several scalars.
            shared_forward: Runs once before the phases, with every player trainable. Its result is their batch.
        """
        return self._loop.run(schedule, losses, batch, shared_forward)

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
        """Collective: a sharded moving average of a network, with the options of `EMA`.

        Call its `update()` after each iteration. It is saved with the checkpoint.
        """
        average = MovingAverage(submodule, decay=decay, half_life=half_life, ramp_up=ramp_up, start=start)
        self._loop.add_average(average)
        return average

    @uncompiled_context
    def phase(self, player: str) -> Iterator[PlayerOptimizer]:
        """Clear this player's gradients, freeze all other parameters, and enter the precision's autocast."""
        with self._state.turn(player, player), self._state.autocast():
            yield self.optimizers[player]

    @uncompiled
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Collective: `loss.backward(...)`, averaged over the ranks, and scaled meanwhile under fp16."""
        state = self._state
        with torch.autocast(state.device.type, enabled=False) if state.active else contextlib.nullcontext():
            state.backward(loss, lambda scaled: scaled.backward(*args, **kwargs))

    def grad(self, output: Tensor, inputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The differentiable gradients of `output.sum()`, for a penalty. Under fp16 they use the loss scale."""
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
        """Collective: write a checkpoint directory, each rank its own shard.

        `extra` is rank 0's to keep, such as the schedulers' state dicts; `load` returns it. With a `loader`, such as
        torchdata's `StatefulDataLoader`, each rank's position in it is saved too.

        `exclude_frozen_parameters` leaves out the weights that were not being trained at the start, and have not
        changed since. `load` then checks that the model has the same ones.
        """
        state = self._state
        with state.group.together("zero.save(path)"):
            state.follow()
            with OnDemand(state.model, state.group).block():
                position = None if loader is None else loader_position.capture(loader, state.group.size, state.device)
                state_dict, extra = state_dict_of(state.model), with_values(extra)
                optimizers = {name: OptimizerEntries(player) for name, player in state.players.items()}
        snapshot = take_snapshot(state, state_dict, optimizers, exclude_frozen=exclude_frozen_parameters)
        snapshot.rank_state["loader"] = position
        snapshot.state["extra"] = extra
        self._loop.add_to(snapshot)
        state.writer.save(path, snapshot, background=state.settings.async_save)

    @uncompiled
    def load(
        self, path: str | os.PathLike[str], *, loader: Any = None, weights_only: bool = True, strict: bool = True
    ) -> Any:
        """Collective: resume from a checkpoint of any stage and number of ranks. Returns the `extra` of `save`.

        With `weights_only=False`, `extra` may hold any pickled object: use it only on a checkpoint that you trust.

        With `strict=False`, the weights and the optimizer state load wherever their names match, and a warning lists
        what was missing or unexpected.
        """
        state = self._state
        state.writer.wait()
        state.follow()
        with state.group.together("zero.load(path)"):
            if loader is not None:
                loaders.require_stateful(loader)
            reader = Reader(path, weights_only=weights_only)
        same_checkpoint.require_same(state.group, path, reader.fingerprint)
        handout = StoredTensors()
        with restore.loading_model(state.model, state.group, state) as loading:
            extra = reader.state("extra") if "extra" in reader.sections else None
            loading.strict = strict
            if strict:
                optimizer_loading.check_players(state, reader)
            missing, unexpected = load_into(state.model, handout.state_dict(reader, state.group), strict=strict)
        is_other_model = not strict and state.group.agree("comparing the keys", bool(missing or unexpected))
        if strict or (not is_other_model and partial.players_fit(state, reader)):
            restore.restore_snapshot(state, reader, handout)
        else:
            faults = restore.restore_what_fits(state, reader, handout)
            if state.group.rank == 0:
                restore.warn_of_mismatch(reader, missing, unexpected, faults)
        with state.group.together("reading the rest of the checkpoint"):
            loading.fill_new_masters()
            handout.read_kept()
        self._loop.restore(reader)
        if loader is not None:
            restore.restore_loader(reader, state.group, loader, state.device)
        restore.restore_random_state(reader, state.group, state.device)
        return extra

    @uncompiled
    def close(self) -> None:
        """Wait for a background save, and release the engine. The weights can still be used and saved."""
        self._state.close()


def state_of(zero: GANZero) -> ShardedState:
    """For the adapters in `frameworks`."""
    return zero._state  # noqa: SLF001


def loop_of(zero: GANZero) -> OwnLoop:
    """For the adapters that save `zero.ema` in checkpoints of their own."""
    return zero._loop  # noqa: SLF001
