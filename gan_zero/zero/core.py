"""`GANZero`: the players' optimizers on one DeepSpeed engine."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.checkpoint import Reader, Writer
from gan_zero.ranks import Ranks
from gan_zero.zero import assembly, registry
from gan_zero.zero.comm import process_group
from gan_zero.zero.comm.channel import Channel
from gan_zero.zero.failures import explaining_start
from gan_zero.zero.loss_scale import LossScale
from gan_zero.zero.optimizer import PlayerOptimizer, adopt
from gan_zero.zero.phases import frozen, input_gradients, make_compiler_notice_freezing
from gan_zero.zero.settings import DEFAULT_TIMEOUT, DeepSpeedConfig, Settings
from gan_zero.zero.state import loaders, restoring, saving
from gan_zero.zero.usage.peaks import Peaks
from gan_zero.zero.weights.building import sharding_new_parameters


class GANZero:
    """Trains `model` with several ordinary optimizers under ZeRO, with the result of plain data parallelism.

    Every rank constructs it, and makes the same calls on it. The optimizers are converted in place, so schedulers that
    were built on them go on working.

    Args:
        model: Holds every network, frozen ones too. It starts from rank 0's weights and buffers.
        optimizers: One for each player, by name.
        stage: 0 shards nothing, 1 the optimizer state, 2 also the gradients, 3 also the weights.
        offload_optimizer: Keep the optimizer state in host memory, and update there. Stages 1 to 3.
        offload_parameters: Keep the shards of the weights in host memory. Stage 3.
        deepspeed_config: Bucket and prefetch sizes, as a mapping or a file in DeepSpeed's JSON shape.
        async_save: `save` returns once the shard is copied to the host, and writes it in the background.
        collective_timeout: Seconds to wait for the other ranks to enter a save, `gathered` and the like.
        precision: One of "32-true", "bf16-mixed", "16-mixed", "bf16-true" and "64-true".
        device: Where this rank trains. By default, where the model is.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Mapping[str, Optimizer],
        *,
        stage: int = 2,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        deepspeed_config: DeepSpeedConfig | None = None,
        async_save: bool = False,
        collective_timeout: float = DEFAULT_TIMEOUT,
        precision: str = "32-true",
        device: torch.device | str | None = None,
    ) -> None:
        self._settings = settings = Settings.parse(
            deepspeed_config,
            stage=stage,
            offload_optimizer=offload_optimizer,
            offload_parameters=offload_parameters,
            async_save=async_save,
            collective_timeout=collective_timeout,
            precision=precision,
        )
        self._model = model
        make_compiler_notice_freezing()
        with explaining_start(settings, device, model):
            parts = assembly.assemble(model, optimizers, settings, device)
        self._device, self._slots, self._players = parts.device, parts.slots, parts.players
        self._weights, self._gradients, self._engine = parts.weights, parts.gradients, parts.engine
        self.optimizers: dict[str, PlayerOptimizer] = {name: adopt(player) for name, player in self._players.items()}
        self._ranks = Ranks(settings.collective_timeout)
        self._writer = Writer(self._ranks)
        self._peaks = Peaks(self)
        self._gradients.at_fullest = self._peaks.sample  # type: ignore[method-assign]
        for player in self._players.values():
            player.peaks = self._peaks
        self._averages: dict[str, Any] = {}
        self._active: str | None = None
        self._closed = False
        self._shared_scale: LossScale | None = None
        if settings.precision == "16-mixed":
            self._use_loss_scale(LossScale())
        registry.register(self)
        if (pulse := Channel.running_pulse()) is not None:
            pulse.guard(self, settings.collective_timeout)

    @staticmethod
    @contextlib.contextmanager
    def init_sharded(device: torch.device | str, *, offload_parameters: bool = False) -> Iterator[None]:
        """Collective: a context in which modules are built straight into stage 3's shards, on `device`."""
        device = process_group.resolve_device(device)
        process_group.join(device)
        settings = Settings(stage=3, offload_parameters=offload_parameters)
        with explaining_start(settings, device), device, sharding_new_parameters(settings, device):
            yield

    @property
    def engine(self) -> Any:
        """The one `DeepSpeedEngine`, or `None` after `close`."""
        return self._engine

    @contextlib.contextmanager
    def phase(self, player: str) -> Iterator[PlayerOptimizer]:
        """Clear this player's gradients, freeze all other parameters, and enter the precision's autocast."""
        dtype = self._settings.autocast_dtype
        autocast = torch.autocast(self._device.type, dtype, cache_enabled=False) if dtype else contextlib.nullcontext()
        with self._turn(player, player), autocast:
            yield self.optimizers[player]

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Collective: `loss.backward(...)`, averaged over the ranks, and scaled meanwhile under fp16."""
        with torch.autocast(self._device.type, enabled=False) if self._active else contextlib.nullcontext():
            self._backward(loss, lambda scaled: scaled.backward(*args, **kwargs))

    def grad(self, output: Tensor, inputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The differentiable gradients of `output.sum()`, for a penalty. Under fp16 they use the loss scale."""
        scale = self._scale()
        return input_gradients(output, inputs, scale.scale if scale else 1.0)

    def save(self, path: str | os.PathLike[str], extra: Any = None, *, loader: Any = None) -> None:
        """Collective: write a checkpoint directory, each rank its own shard.

        `extra` is rank 0's to keep, such as the iteration and the schedulers' state dicts; `load` returns it. With a
        `loader`, such as torchdata's `StatefulDataLoader`, each rank's position in it is saved too.
        """
        with self._ranks.together("zero.save(path)"):
            position = None if loader is None else loaders.capture(loader, self._ranks.world_size)
        snapshot = saving.take_snapshot(self, self._model.state_dict(keep_vars=True))
        snapshot.rank_state["loader"] = position
        snapshot.state["extra"] = extra
        self._writer.save(path, snapshot, background=self._settings.async_save)

    def load(self, path: str | os.PathLike[str], *, loader: Any = None, weights_only: bool = True) -> Any:
        """Collective: resume from a checkpoint of any stage and number of ranks. Returns the `extra` of `save`.

        With `weights_only=False`, `extra` may hold any pickled object: use it only on a checkpoint that you trust.
        """
        self._writer.wait()
        with self._ranks.together("zero.load(path)"):
            if loader is not None:
                loaders.require_stateful(loader)
            reader = Reader(path, weights_only=weights_only)
            extra = reader.state("extra") if "extra" in reader.sections else None
            state_dict = restoring.stored_state_dict(reader, self._ranks)
            restoring.require_match(self._model.state_dict(keep_vars=True), state_dict, strict=True)
            restoring.check_players(self, reader)
        restoring.restore_model(self, state_dict, strict=True)
        restoring.restore_players(self, reader)
        if loader is not None:
            restoring.restore_loader(reader, self._ranks, loader)
        restoring.restore_random_state(reader, self._ranks, self._device)
        return extra

    def close(self) -> None:
        """Wait for a background save, and release the engine. The weights can still be used and saved."""
        if not self._closed:
            pulse = Channel.running_pulse()
            with pulse.draining() if pulse else contextlib.nullcontext():
                torch.get_device_module(self._device).synchronize(self._device)
            self._closed = True
            self._block("after `close()` or the end of `fit`. Build a new `GANZero`, or call `fit` again.")
            self._gradients.close()
            self._weights.release()
            for slot in self._slots.values():
                if slot.master is not None and slot.master is not slot.weight:
                    slot.master = slot.master.cpu()
            if self._engine is not None:
                self._engine.destroy()
                self._engine = None
        self._writer.wait()

    # What the Lightning adapter uses besides.

    @contextlib.contextmanager
    def _turn(self, player: str, label: str) -> Iterator[None]:
        if player not in self._players:
            raise ValueError(f'There is no player "{player}". Use one of: {", ".join(self._players)}.')
        if self._active is not None:
            raise RuntimeError(f'The phase of "{self._active}" is still open. End it before that of "{player}".')
        self.optimizers[player].zero_grad()
        self._weights.announce(label)
        idle = [slot.param for slot in self._slots.values() if slot.player != player and slot.param.requires_grad]
        self._active = player
        try:
            with frozen(idle), self._peaks.watching(label):
                yield
        finally:
            self._active = None

    def _backward(self, loss: Tensor, run: Callable[[Tensor], None], *, settle: bool = True) -> None:
        if self._closed:
            raise RuntimeError("This `GANZero` is closed. Build a new one to train on.")
        factor = 1.0
        if (scale := self._scale()) is not None:
            factor = scale.scale
            loss = loss.float() * factor
            for player in self._players.values():
                if self._active in (None, player.name):
                    player.scale_in_use = scale
        with self._peaks.watching_backward(loss):
            self._gradients.backward(lambda: run(loss), factor, settle=settle)
        self._weights.end_pass()

    def _scale(self) -> LossScale | None:
        """In a phase, its player's own. Elsewhere a backward may feed any player, so they share one, as in torch."""
        return self._shared_scale if self._active is None else self._players[self._active].own_scale

    def _use_loss_scale(self, scale: LossScale | None) -> None:
        self._shared_scale = scale
        for player in self._players.values():
            player.own_scale, player.scale_in_use = scale and dataclasses.replace(scale), scale

    def _block(self, reason: str | None) -> None:
        for player in self._players.values():
            player.blocked = reason
