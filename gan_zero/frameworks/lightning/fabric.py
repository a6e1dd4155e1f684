"""`FabricStrategy`: a thin adapter from Lightning Fabric to `GANZero`."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Unpack

from torch import Tensor, nn
from torch.optim import Optimizer

from gan_zero.comm import launch
from gan_zero.core import GANZero
from gan_zero.frameworks import named_entries
from gan_zero.frameworks.builder import GANZeroBuilder, check_options
from gan_zero.frameworks.lightning import private
from gan_zero.frameworks.lightning.namespace import fabric, usage_note
from gan_zero.frameworks.lightning.precision import FabricPrecision, plugin_for
from gan_zero.frameworks.lightning.strategy.launcher import environment_under_deepspeed
from gan_zero.frameworks.scaler import Scaler, read_loss_scale
from gan_zero.frameworks.serving import serve_readers
from gan_zero.zero.optimizer import PlayerOptimizer
from gan_zero.zero.options import Options, refuse_unknown, takes_options
from gan_zero.zero.state_dict.load import open_checkpoint
from gan_zero.zero.state_dict.loaders import is_stateful
from gan_zero.zero.state_dict.modules import state_dict_of
from gan_zero.zero.state_dict.save import Contents, save_checkpoint

if TYPE_CHECKING:
    from lightning_fabric.strategies import DDPStrategy
else:
    DDPStrategy = object

_Filter = Callable[[str, Any], bool]


@takes_options
class Strategy(DDPStrategy):
    """Trains all the networks and optimizers that Fabric sets up under ZeRO, in one engine.

    `keep_whole` and `offload_parameters` call the networks "model_0", "model_1" and so on, in the order in which they
    are set up. The arguments that are not listed here are those of Fabric's `DDPStrategy`.

    Args:
        find_unused_parameters: Accepted as in `DDPStrategy`. Unused parameters always work.
    """

    def __init__(
        self,
        *,
        accelerator: Any = None,
        parallel_devices: Any = None,
        cluster_environment: Any = None,
        precision: Any = None,
        process_group_backend: str | None = None,
        timeout: datetime.timedelta | None = datetime.timedelta(minutes=30),
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        find_unused_parameters: bool = True,
        **options: Unpack[Options],
    ) -> None:
        refuse_unknown(options, self, Strategy)
        self._options: dict[str, Any] = dict(options)
        self._configured_precision = check_options(self._options).precision
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            precision=precision,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
        )
        private.control_backward_sync(self)

    def __repr__(self) -> str:
        """Name the namespace too. The other namespace's `Fabric` quotes this when it refuses the strategy."""
        return f"<FabricStrategy, {usage_note(self, for_fabric=True)}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Strategy":
        """Return this strategy itself. Modules refer to it, and users copy them for a moving average."""
        return self

    def setup_environment(self) -> None:
        with launch.ignoring_earlier_attempts():
            super().setup_environment()

    @property
    def zero(self) -> GANZero:
        """The `GANZero` that trains what has been set up."""
        return self._builder.begin_training()

    @property
    def precision(self) -> Any:
        return super().precision

    @precision.setter
    def precision(self, plugin: Any) -> None:
        """Accept a plugin. In place of Fabric's default one, use what `deepspeed_config` asks for."""
        plugins = fabric(self, "plugins")
        if type(plugin) is plugins.Precision and self._configured_precision != plugin.precision:
            plugin = plugin_for(self._configured_precision, plugins, self.accelerator)
        if plugin is not None:
            check_options(self._options | {"precision": plugin.precision})
            plugin = FabricPrecision.of(plugin)
        fabric(self, "strategies").Strategy.precision.fset(self, plugin)

    @property
    def cluster_environment(self) -> Any:
        return self._environment

    @cluster_environment.setter
    def cluster_environment(self, environment: Any) -> None:
        self._environment = environment_under_deepspeed(environment)

    @property
    def checkpoint_io(self) -> Any:
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: Any) -> None:
        raise ValueError(
            f"Each rank writes its own shard, which a {type(plugin).__name__} can't. Remove the plugin. To save in the "
            "background, pass `async_save=True`."
        )

    @functools.cached_property
    def _builder(self) -> GANZeroBuilder:
        """What builds the `GANZero`. Each rank makes one, once Fabric has chosen the device and precision."""
        plugin = self.precision
        options = self._options | {"precision": plugin.precision}
        builder = GANZeroBuilder("`fabric.setup`", options, self.root_device, read_loss_scale(plugin))
        if builder.loss_scale is not None:
            plugin.scaler = Scaler(builder.loss_scale)
        return builder

    # Setting up.

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with self._builder.building(), super().module_init_context(empty_init):
            yield

    def setup_module_and_optimizers(self, *args: Any, **kwargs: Any) -> Any:
        with self._builder.adding_at_once():
            return super().setup_module_and_optimizers(*args, **kwargs)

    def setup_module(self, module: nn.Module) -> Any:
        wrapper = self._builder.wrappers.setdefault(module, _Forwarding(module))
        self._builder.add(networks=[module])
        return wrapper

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._builder.add(optimizers=[optimizer])
        return optimizer

    # Training.

    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        plain = super().backward
        with self.precision.without_scaler():
            self._builder.backward(tensor, lambda scaled: plain(scaled, module, *args, **kwargs))

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return self._builder.no_sync(module) if enabled else contextlib.nullcontext()

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self._builder.require_player(optimizer)
        with self.precision.without_scaler():
            return super().optimizer_step(optimizer, **kwargs)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        norm = self._player(optimizer).clip_grad_norm_(max_norm, norm_type)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                "The total norm of the gradients is non-finite, so they can't be clipped. Pass "
                "`error_if_nonfinite=False` to go on, as fp16 training must when its loss scale overflows."
            )
        return norm

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self._player(optimizer).clip_grad_value_(clip_val)

    def _player(self, optimizer: Optimizer) -> PlayerOptimizer:
        self._builder.require_player(optimizer)
        if not isinstance(optimizer, PlayerOptimizer):
            raise ValueError("This optimizer has not been set up. Pass it to `fabric.setup_optimizers` first.")
        return optimizer

    # Fabric's collectives.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        serve_readers()
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        serve_readers()
        return super().broadcast(obj, src)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        serve_readers(group)
        return super().all_gather(tensor, group, sync_grads)

    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        serve_readers(group)
        return super().all_reduce(tensor, group, reduce_op)

    # Checkpoints.

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: dict[str, _Filter] | None = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("FabricStrategy takes no `storage_options`. Set a store's options in `fsspec.config`.")
        if (sharded := self._builder.state) is None:  # Nothing is set up, so this is Fabric's ordinary file.
            super().save_checkpoint(path, state, filter=filter)
        else:
            collect = functools.partial(_contents, self._builder, state, filter or {})
            save_checkpoint(sharded, path, "fabric.save(path)", collect, exclude_frozen=False)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        builder, what = self._builder, "fabric.load(path)"
        _, is_sharded = named_entries.find(builder, what, lambda: path)
        if not is_sharded:
            return super().load_checkpoint(path, state, strict, weights_only)
        if not isinstance(state, Mapping | None):
            raise ValueError(f"{path} holds several entries. Name the one to load: `fabric.load(path, {{key: obj}})`.")
        with open_checkpoint(
            builder.group, builder.state, path, what, weights_only=weights_only is not False
        ) as opened:
            entries = named_entries.NamedEntries(builder, opened, what)
            if strict and (missing := [name for name in state or () if name not in entries.remaining]):
                raise KeyError(f"{path} has no entry {missing[0]!r}. Pass `strict=False` to do without it.")
            _load(entries, state or {}, strict)
            return entries.remaining

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(_inside(module))

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        super().load_module_state_dict(_inside(module), state_dict, strict)


def backward_disguised_as(base: Any) -> Any:
    """Return our strategy's `backward`, wrapped so that Fabric takes it for that of the class `base`.

    With an override, Fabric refuses any gradient that is taken outside `fabric.backward`, even that of a penalty.
    """
    return functools.wraps(base.backward)(lambda *args, **kwargs: Strategy.backward(*args, **kwargs))


class _Forwarding(nn.Module):
    """A wrapper in the place of DDP's. Only with one does Fabric give marked forward methods their precision."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _inside(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, _Forwarding) else module


def _contents(builder: GANZeroBuilder, state: Mapping[str, Any], filters: Mapping[str, _Filter]) -> Contents:
    """Return what to save for the arguments of `fabric.save`. Collective."""
    state_dicts, optimizers, extra = {}, {}, {}
    for name, value in state.items():
        if isinstance(value, nn.Module):
            state_dicts[name] = _filtered(state_dict_of(_inside(value)), filters.get(name))
        elif isinstance(value, Optimizer) and name not in filters:
            optimizers[name] = value
        else:
            extra[name] = _filtered(value.state_dict() if is_stateful(value) else value, filters.get(name))
    return named_entries.contents_of(builder, state_dicts, optimizers, extra, {})


def _filtered(entries: Any, keep: _Filter | None) -> Any:
    if keep is None or not isinstance(entries, dict):
        return entries
    return {key: value for key, value in entries.items() if keep(key, value)}


def _load(entries: named_entries.NamedEntries, state: Any, strict: bool) -> None:
    """Load each object of `state` from the entry of its name, or replace it if it is a plain value. Collective."""
    found = {name: value for name, value in state.items() if name in entries.remaining}
    networks = {name: _inside(value) for name, value in found.items() if isinstance(value, nn.Module)}
    optimizers = {name: value for name, value in found.items() if isinstance(value, Optimizer)}
    entries.load_networks(networks, strict=strict)
    entries.load_optimizers(optimizers)
    for name in (name for name in found if name not in networks and name not in optimizers):
        if is_stateful(state[name]):
            state[name].load_state_dict(entries.remaining.pop(name))
        else:
            state[name] = entries.remaining.pop(name)
