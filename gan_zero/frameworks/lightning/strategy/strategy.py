"""`GANZeroStrategy`: a thin adapter from Lightning to `GANZero`."""

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any, Literal, Unpack, cast

from torch import Tensor
from torch.optim import Optimizer

from gan_zero.comm import collectives, hybrid
from gan_zero.core import GANZero
from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.namespace import lightning, mixed_namespaces, package_of, usage_note
from gan_zero.frameworks.lightning.precision import TrainerPrecision, plugin_for
from gan_zero.frameworks.lightning.strategy.checkpoints import Checkpointing
from gan_zero.frameworks.lightning.strategy.launcher import environment_under_deepspeed
from gan_zero.frameworks.lightning.strategy.reporting import Reporting
from gan_zero.frameworks.scaler import read_loss_scale, refuse_two_loss_scales
from gan_zero.training.players import name_optimizers
from gan_zero.uncompiled import uncompiled
from gan_zero.zero.buffers.networks import ignored_by_ddp
from gan_zero.zero.options import Options, refuse_unknown, takes_options
from gan_zero.zero.settings import Settings
from gan_zero.zero.stage3.init_sharded import sharding_new_parameters
from gan_zero.zero.stage3.weights import coordinator_of


@takes_options
class Strategy(Reporting, Checkpointing):
    """Trains any `LightningModule` under ZeRO, with one or more optimizers, and with the result of DDP.

    Args:
        exclude_frozen_parameters: Checkpoints leave out the weights that the run neither trains nor changes.
        find_unused_parameters: Accepted as in `DDPStrategy`. Unused parameters always work.
    """

    def __init__(
        self,
        *,
        exclude_frozen_parameters: bool = False,
        accelerator: Any = None,
        parallel_devices: Any = None,
        cluster_environment: Any = None,
        precision_plugin: Any = None,
        process_group_backend: str | None = None,
        timeout: datetime.timedelta | None = datetime.timedelta(minutes=30),
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        find_unused_parameters: bool = True,
        **options: Unpack[Options],
    ) -> None:
        refuse_unknown(options, self, Strategy)
        self._options = options
        self.settings = Settings.parse(**self._options)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
        )
        self.exclude_frozen_parameters = exclude_frozen_parameters
        self._changes = contextlib.ExitStack()
        self._launches_from_outside = start_method != "popen"

    def __repr__(self) -> str:
        """Name the namespace too. The other namespace's `Trainer` quotes this when it refuses the strategy."""
        return f"<GANZeroStrategy(stage={self.settings.stage}), {usage_note(self)}>"

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        description = "ZeRO for one or more optimizers"
        strategy_registry.register("gan_zero", cls, description=description, override=True)
        for stage in range(4):
            strategy_registry.register(f"gan_zero_stage_{stage}", cls, description, override=True, stage=stage)

    @property
    def precision_plugin(self) -> Any:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        """Accept a plugin. If the `Trainer` was given no precision, use the one that `deepspeed_config` asks for."""
        if plugin is not None and self.settings.precision != Settings.precision:  # The config asks for one.
            plugins = lightning(self, "plugins")
            if type(plugin) is plugins.Precision and private.is_built_without_precision(self):
                plugin = plugin_for(self.settings.precision, plugins, self.accelerator)
            Settings.parse(**self._options, precision=plugin.precision)
        refuse_two_loss_scales(self.settings, read_loss_scale(plugin))
        plugin = None if plugin is None else TrainerPrecision.of(plugin)
        super(Strategy, type(self)).precision_plugin.fset(self, plugin)  # type: ignore[attr-defined]

    def set_world_ranks(self) -> None:
        self.cluster_environment = environment_under_deepspeed(self.cluster_environment)
        super().set_world_ranks()

    def connect(self, model: Any) -> None:
        if package_of(model) != package_of(self):
            raise mixed_namespaces(self, package_of(model))
        super().connect(model)

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        if self.settings.stage < 3:
            yield
            return
        group = hybrid.divide(self.group, self.settings.shard_size)
        with sharding_new_parameters(self.settings, group, self.root_device, coordinator_of(self._module)):
            yield

    def setup(self, trainer: Any) -> None:
        """Build the optimizers and the `GANZero`, and finish any load that the run began with. Collective."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == "fit"
        self._refuse_incompatible(trainer)
        if fitting and (layer_sync := private.layer_sync(self)):
            self.model = layer_sync.apply(self._module)
        if self.settings.stage < 3 and coordinator_of(self._module) is None:
            self.precision_plugin.convert_module(self._module)
            self.model_to_device()
        if fitting or self._zero is None or self.sharded.model is not self._module:
            optimizers: dict[str, Optimizer] = {}
            if fitting:
                with self._with_loaded_weights():
                    self.setup_optimizers(trainer)
                if any(optimizer.param_groups for optimizer in self.optimizers):
                    optimizers = name_optimizers(self._module, self.optimizers)
            self._zero = GANZero(
                self._module,
                optimizers,
                precision=self.precision_plugin.precision,
                device=self.root_device,
                **self._options,
            )
            self.sharded.buffers.treat_as_one(self._module)
            self.sharded.use_loss_scale(self.precision_plugin.first_loss_scale(self.sharded.settings))
        self._changes.enter_context(self.precision_plugin.scaling_by(self.sharded.shared_scale))
        self.model_to_device()
        self.setup_precision_plugin()  # It also wraps the converted optimizers anew.
        self._finish_loading()
        if not fitting:  # Lightning's DDP evaluates with rank 0's buffers, whatever its options.
            ignored = ignored_by_ddp(self._module, {})
            collectives.broadcast(self.group, (each for each in self._module.buffers() if each not in ignored))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.shard_changes()
        super().on_train_batch_start(batch, batch_idx)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        trainer, is_automatic = self._module.trainer, self._module.automatic_optimization
        # Lightning ends each step of manual optimization under `no_sync`, so only a run's first step has a broadcast.
        if not is_automatic and trainer.global_step:
            self.sharded.buffers.restore(not_due=[""])
        syncs = is_automatic and not private.is_accumulating(trainer)
        with self.sharded.buffers.model_forward(syncs=syncs, on_all_ranks=True):
            return super().training_step(*args, **kwargs)

    @uncompiled
    def backward(
        self, closure_loss: Tensor, optimizer: Any, *args: Any, average_now: bool = True, **kwargs: Any
    ) -> Tensor:
        """Run Lightning's backward, and reduce. See `Gradients.backward` for `average_now`. Collective."""
        self.shard_changes()
        plugin, module = self.precision_plugin, self._module
        loss = plugin.pre_backward(closure_loss, module)
        self.sharded.backward(
            loss, lambda scaled: plugin.backward(scaled, module, optimizer, *args, **kwargs), average_now=average_now
        )
        return plugin.post_backward(loss, module)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """A context that means what DDP's `no_sync` does. Lightning enters it while gradients accumulate."""
        with self.sharded.no_sync(self._module, needs_forward=False):
            yield

    @uncompiled
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        self.shard_changes()
        return super().optimizer_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.sharded.buffers.model_forward(syncs=False, on_all_ranks=False):
            return self._ending_pass(super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._ending_pass(super().test_step(*args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._ending_pass(super().predict_step(*args, **kwargs))

    def teardown(self) -> None:
        try:
            if self._zero is not None:
                self._zero.close()
        finally:
            self._changes.close()
            module: Any = self.lightning_module
            if module is not None and coordinator_of(module) is not None:
                super().connect(cast(Any, None))  # Lightning would move the module to the CPU, which takes a gather.
            try:
                super().teardown()
            finally:
                super().connect(module)

    def _ending_pass(self, result: Any) -> Any:
        """Release stage 3's weights after a batch of evaluation, unless this rank has more batches than others."""
        if self.settings.stage == 3 and self.group.try_agree("ending a batch of evaluation") is not None:
            self.sharded.weights.end_pass()
        return result

    def _refuse_incompatible(self, trainer: Any) -> None:
        callbacks = lightning(self, "callbacks")
        for callback in trainer.callbacks:
            whole_copy = isinstance(callback, callbacks.StochasticWeightAveraging) and self.settings.stage == 3
            if whole_copy or isinstance(callback, callbacks.WeightAveraging):
                raise ValueError(
                    f"{type(callback).__name__} keeps a whole copy of the model on every rank and in checkpoints. "
                    "Use `gan_zero.EMA`, which is sharded."
                )
