"""The options that the four constructors share: in `help`, in `LightningCLI`'s parser, and misspelt."""

import inspect
import pydoc

import jsonargparse
import pytest
import pytorch_lightning as pl
import torch

import gan_zero

DEFAULTS = {
    "stage": None,
    "offload_optimizer": None,
    "offload_parameters": None,
    "keep_whole": (),
    "shard_size": None,
    "broadcast_buffers": True,
    "forward_sync_buffers": None,
    "deepspeed_config": None,
    "async_save": False,
    "collective_timeout": None,
}
every_constructor = pytest.mark.parametrize("name", ["GANZero", "GANZeroStrategy", "FabricStrategy", "Accelerator"])


@every_constructor
def test_help_shows_each_option_with_its_default_and_meaning(name):
    constructor = getattr(gan_zero, name)
    parameters, text = inspect.signature(constructor).parameters, pydoc.render_doc(constructor)
    assert {option: parameters[option].default for option in DEFAULTS} == DEFAULTS
    assert "stage: 0 shards nothing" in text and "collective_timeout: A limit in seconds" in text


@every_constructor
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("ofload_optimizer", 'no option `ofload_optimizer`. Did you mean "offload_optimizer"'),
        ("bucket_elements", "no option `bucket_elements`. It takes .*stage"),  # Only a config sets this one.
    ],
)
def test_an_unknown_option_is_refused(name, option, message):
    arguments = (torch.nn.Linear(1, 1), {}) if name == "GANZero" else ()
    with pytest.raises(TypeError, match=f"{name} has {message}"):
        getattr(gan_zero, name)(*arguments, **{option: True})


def test_a_scaler_with_options_is_refused_beside_a_configs_loss_scale():
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=5))
    strategy = gan_zero.GANZeroStrategy(deepspeed_config={"fp16": {"enabled": "auto"}})
    with pytest.raises(ValueError, match="the `GradScaler` has options of its own"):
        pl.Trainer(accelerator="cpu", strategy=strategy, plugins=plugin)


def test_a_config_file_sets_the_options_and_is_checked(tmp_path):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--strategy", type=pl.strategies.Strategy)

    def settings(**options):
        parsed = parser.parse_object({"strategy": {"class_path": "gan_zero.GANZeroStrategy", "init_args": options}})
        return parser.instantiate(parser.parse_string(parser.dump(parsed))).strategy.settings

    found = settings(stage=3, keep_whole=["teacher"], offload_parameters=["critic"], shard_size="node")
    assert (found.stage, found.keep_whole, found.offload_parameters) == (3, ("teacher",), ("critic",))
    assert found.shard_size == "node" and settings().stage == 2
    assert settings(deepspeed_config={"zero_optimization": {"stage": 1}}).stage == 1
    assert settings(deepspeed_config={"zero_optimization": {"cpu_offload": True}}).offload_optimizer
    (path := tmp_path / "ds_config.json").write_text('{"zero_optimization": {"stage": 0}}')
    assert settings(deepspeed_config=str(path)).stage == 0
    for options in ({"stag": 3}, {"stage": "three"}):
        with pytest.raises(jsonargparse.ArgumentError, match="stag"):
            settings(**options)
