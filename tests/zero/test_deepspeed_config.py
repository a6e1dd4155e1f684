"""A DeepSpeed config as people write them: what is read, what is passed over, what is refused, and how it trains."""

import dataclasses
import json
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from parity import SMALL, STAGES, build, check, shard
from plain_torch import Plain, d_loss, g_loss

import gan_zero
from gan_zero.core import state_of
from gan_zero.zero.loss_scale import DynamicLossScale, StaticLossScale
from gan_zero.zero.settings import Settings


def zero(**keys):
    return {"zero_optimization": keys}


ON = {"enabled": True}
DYNAMIC = DynamicLossScale(2.0**16, growth_interval=1000)
READ = [
    (zero(stage=0), {"stage": 0}),
    (zero(stage="auto", reduce_bucket_size="auto", offload_optimizer="auto"), {}),
    ({"zero_optimization": True}, {"stage": 1}),
    ({"zero_optimization": False}, {"stage": 0}),
    (zero(cpu_offload=True, cpu_offload_use_pin_memory=True), {"offload_optimizer": True}),
    (zero(cpu_offload=False, offload_optimizer={"device": "cpu", "ratio": 0.3}), {"offload_optimizer": True}),
    (zero(stage=3, cpu_offload_param=True), {"stage": 3, "offload_parameters": True}),
    (zero(stage=3, cpu_offload_params=True), {"stage": 3, "offload_parameters": True}),
    (zero(offload_param={"device": "cpu"}), {"ignored": ("zero_optimization.offload_param",)}),
    (zero(offload_param={"device": "none", "nvme_path": "/nvme"}, stage3_gather_fp16_weights_on_model_save=True), {}),
    (zero(stage3_max_live_parameters=1e9, max_reuse_distance=0), {"live_elements": 10**9, "reuse_elements": 0}),
    (zero(zero_hpz_partition_size=1, mics_shard_size=-1, zero_quantized_weights=False, _old_stage=3), {}),
    ({"bf16": ON}, {"precision": "bf16-true"}),
    ({"bfloat16": ON}, {"precision": "bf16-true"}),
    ({"bf16": ON | {"loss_scale": 0}, "fp16": {"enabled": False}}, {"precision": "bf16-true"}),
    ({"fp16": ON | {"hysteresis": "auto"}}, {"precision": "16-true", "loss_scale": DYNAMIC}),
    ({"fp16": ON | {"loss_scale": 128}}, {"precision": "16-true", "loss_scale": StaticLossScale(128.0)}),
    ({key: {"enabled": "auto"} for key in ("fp16", "bf16", "amp")}, {"loss_scale": DYNAMIC}),
    ({"torch_autocast": ON | {"dtype": "bfloat16"}}, {"precision": "bf16-mixed"}),
    ({"torch_autocast": ON | {"dtype": "torch.float16"}}, {"precision": "16-mixed"}),
    (
        zero(stage="1", reduce_bucket_size="5e3") | {"gradient_accumulation_steps": "1"},
        {"stage": 1, "bucket_elements": 5000},
    ),
    ({"gradient_clipping": 2}, {"gradient_clipping": 2.0}),
    ({"gradient_clipping": "auto", "gradient_accumulation_steps": "auto", "train_batch_size": "auto"}, {}),
    ({"prescale_gradients": True, "tensorboard": ON, "flops_profiler": ON, "activation_checkpointing": {}}, {}),
    ({"data_types": {"grad_accum_dtype": "fp32"}, "hybrid_engine": {"enabled": False}, "_comment": "mine"}, {}),
    # Earlier releases of DeepSpeed took these.
    (zero(comm_overlap=True, stage3_param_persitence_threshold=1e5, aio={"block_size": 4096}), {}),
    (zero(stage3_max_reuse_distance=-1, offload_optimizer={"pipeline": False}), {"reuse_elements": 0}),
    *(
        (
            {"fp16": ON | {"min_loss_scale": stated, "opt_level": "O2"}},
            {"precision": "16-true", "loss_scale": dataclasses.replace(DYNAMIC, min_scale=least)},
        )
        for stated, least in ((1e-10, 1e-10), ("0.25", 0.25), (0, 2.0**-126))
    ),
    # Release 0.1 took these, though DeepSpeed's classes don't.
    (zero(stage3_prefetch_bucket_size=0.9 * 33**2, sub_group_size=0.5), {"prefetch_elements": 980}),
    (zero(offload_optimizer={"device": "cpu", "buffer_size": 1e8, "max_in_cpu": 1}), {"offload_optimizer": True}),
    ({"fp16": False, "bf16": {"other": 1}, "amp": {"enabled": False}, "optimizer": None, "data_types": None}, {}),
]


@pytest.mark.parametrize(("config", "fields"), READ)
def test_only_what_a_config_states_counts(config, fields):
    before = json.dumps(config)
    assert Settings.parse(config, stage=None, precision=None) == Settings(**fields)
    assert json.dumps(config) == before


@pytest.mark.parametrize(
    "arguments",
    [{"offload_parameters": ("teacher",)}, {"offload_parameters": False}, {"offload_optimizer": False}],
    ids=str,
)
def test_an_argument_decides_what_is_offloaded(arguments):
    config = zero(stage=3, offload_param={"device": "cpu"}, offload_optimizer={"device": "cpu"})
    stated = {"stage": 3, "offload_parameters": True, "offload_optimizer": True}
    assert Settings.parse(config, **arguments) == Settings(**stated | arguments)
    assert Settings.parse(config, **dict.fromkeys(arguments)) == Settings(**stated)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "16-true", "bf16-true"])
def test_the_argument_decides_a_precision_that_is_auto_or_not_enabled(precision):
    scaled = precision.startswith("16")
    for enabled, start in (("auto", 2.0**9), (False, 2.0**16)):
        config = {"fp16": {"enabled": enabled, "initial_scale_power": 9}, "bf16": {"enabled": enabled}}
        settings = Settings.parse(config, precision=precision)
        assert settings.precision == precision
        assert getattr(settings.new_loss_scale(), "scale", None) == (start if scaled else None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_may_have_comments_and_trailing_commas(tmp_path, encoding):
    text = '{\r\n  // Größe\r\n  "zero_optimization": {"stage": 3, "reduce_bucket_size": 5e8,},  # Large.\r\n}'
    (path := tmp_path / "ds_config.json").write_bytes(text.encode(encoding))
    assert Settings.parse(path) == Settings.parse(str(path), stage=3) == Settings(stage=3, bucket_elements=5 * 10**8)


@pytest.mark.parametrize(("encoding", "comment"), [("utf-16", "Größe"), ("utf-16-le", "size"), ("latin-1", "Größe")])
def test_a_file_in_another_encoding_is_refused(tmp_path, encoding, comment):
    (path := tmp_path / "ds_config.json").write_bytes(f'{{"gradient_clipping": 1}} // {comment}'.encode(encoding))
    with pytest.raises(ValueError, match=r"ds_config\.json.*not UTF-8.*save the file as UTF-8"):
        Settings.parse(path)


REFUSED = [
    (zero(stage=3), "asks for stage 3, but `stage` is 2. Pass `stage=3`, or leave it out"),
    ({"bf16": ON}, "asks for precision 'bf16-true', but `precision` is '16-mixed'"),
    ({"fp16": ON}, "asks for precision '16-true', but `precision` is '16-mixed'"),
    ({"fp16": ON, "bf16": ON}, "`fp16` and `bf16` are enabled together"),
    ({"gradient_accumulation_steps": 2}, "micro_batches"),
    ({"gradient_allreduce_op": "sum"}, "multiply the loss"),
    ({"tensor_parallel": {"autotp_size": 2}}, "another kind of parallelism"),
    ({"sequence_parallel_size": 2}, "another kind of parallelism"),
    ({"compression_training": {"weight_quantization": {}}}, "Quantized"),
    ({"hifloat8": ON}, "Quantized"),
    ({"low_precision": ON}, "Quantized"),
    ({"amp": ON}, 'precision="16-mixed"'),
    ({"bf16": ON | {"bf16_master_weights_and_grads": True}}, "always fp32"),
    ({"torch_autocast": ON}, '`torch_autocast.dtype` must be "bfloat16" or "float16"'),
    (zero(zero_hpz_partition_size=8), "shard_size="),
    (zero(zenflow={}), "in the background"),
    (zero(stage=4), "`zero_optimization.stage` must be 0, 1, 2 or 3, not 4"),
    (zero(stage=True), "`zero_optimization.stage` must be 0, 1, 2 or 3"),
    (zero(cpu_offload=True, offload_optimizer={}), "deprecated parameter 'cpu_offload'"),
    (zero(offload_optimizer={"device": "gpu"}), "`zero_optimization.offload_optimizer.device` is invalid"),
    (zero(offload_optimizer=True), "`zero_optimization.offload_optimizer` must be a mapping"),
    (zero(reduce_bucket_size="large"), "must be a number of elements"),
    ({"fp16": ON | {"loss_scale": -1}}, "`fp16.loss_scale` is invalid"),
    ({"fp16": ON | {"initial_scale_power": 10**9}}, "`fp16.initial_scale_power` must be between 0 and 126"),
    ({"fp16": ON | {"loss_scale_windw": 5}}, "Did you mean `fp16.loss_scale_window`?"),
    ({"fp16": ON | {"min_loss_scale": "low"}}, "`fp16.min_loss_scale` must be between 0 and"),
    ({"fp16": True}, "`fp16` must be a mapping"),
    ({"gradient_clipping": "1,5"}, "`gradient_clipping` must be a norm"),
    ({"zero_optimisation": {"stage": 3}}, "Did you mean `zero_optimization`?"),
    ({"x" * 5000: 1, "zero_optimization": {"y" * 5000: 1}}, "is not a setting of DeepSpeed's. Remove it"),
    ([{"fp16": ON}], "must be a mapping"),
    (b"", "not valid JSON"),
    (b"zero_optimization:\n  stage: 3\n", "not valid JSON"),
    (b'{"zero_optimization": {"stage": 3', "not valid JSON"),
    (b'{"a": "\xe9"}', "not UTF-8"),
    (b'{"a":' * 50_000, "not valid JSON"),
    (b" " * 2**21, "larger than 1 MB"),
]


@pytest.mark.parametrize(("config", "message"), REFUSED, ids=lambda value: str(value)[:40])
def test_a_refusal_is_short_and_names_the_file(tmp_path, config, message):
    (path := tmp_path / "ds.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
    with pytest.raises(ValueError, match=re.escape(message)) as refusal:
        Settings.parse(path, stage=2, precision="16-mixed")
    assert str(refusal.value).startswith(str(path)) and len(str(refusal.value)) < len(str(path)) + 250


def test_no_section_that_deepspeed_reads_is_called_unknown():
    """The notice says that DeepSpeed ignores such keys too, so a new release's must be sorted into the tables."""
    from deepspeed.runtime.config import DeepSpeedConfig

    asked = set()

    class Watched(dict):
        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

        def keys(self):
            return self

    DeepSpeedConfig(Watched(train_batch_size=1))
    assert len(asked) > 50
    config = dict.fromkeys(asked, False) | {"communication_data_type": "fp32"}
    assert set(Settings.parse(config).ignored) == {"optimizer", "scheduler"}


def test_one_notice_says_what_gives_way(ranks):
    def job():
        config = {"optimizer": {"type": "Lamb", "params": {"lr": 9}}, "scheduler": {"type": "WarmupLR"}, "epochs": 3}
        config |= {"train_batch_size": 48, "train_micro_batch_size_per_gpu": 6, "steps_per_print": 1}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            check(1, deepspeed_config=config)
            shard(1, deepspeed_config={"train_batch_size": 12, "train_micro_batch_size_per_gpu": 6})
        return [str(each.message) for each in caught if "deepspeed_config" in str(each.message)]

    (notice,), on_rank_1 = ranks(2).run(job)
    assert re.search("in place of `optimizer` and `scheduler`.*no effect.*: `epochs`.*accumulate 4 backwards", notice)
    assert not on_rank_1


def test_stage_and_precision_come_from_the_file(ranks, tmp_path):
    (path := tmp_path / "ds_config.json").write_text(json.dumps(zero(stage=3) | {"bf16": ON}))

    def job():
        model, optimizers = build()
        state = state_of(gan_zero.GANZero(model, optimizers, deepspeed_config=path))
        assert state.engines[0].zero_optimization_stage() == 3
        assert {p.dtype for p in model.parameters()} == {torch.bfloat16}

    ranks(2).run(job)


def losses_of(model):
    return {
        "discriminator": lambda batch: d_loss(model, batch[0], model.generator(batch[1])),
        "generator": lambda batch: g_loss(model, model.generator(batch[1])),
    }


def clipped_update(run, model, player, batch, max_norm):
    """Plain torch clips by hand. Its norm shows that the limit bites."""
    with run.phase(player) as optimizer:
        run.backward(losses_of(model)[player](batch))
        if isinstance(run, Plain):
            assert torch.nn.utils.clip_grad_norm_(getattr(model, player).parameters(), max_norm) > max_norm
        optimizer.step()


@pytest.mark.parametrize("size", [1, 2])
def test_gradient_clipping_clips_each_player_by_its_own_norm(ranks, size):
    def loop(run, model, index, *batch):
        for player in ("discriminator", "generator"):
            clipped_update(run, model, player, batch, 0.02)

    ranks(size).run(
        lambda: [check(stage, loop, deepspeed_config=SMALL | {"gradient_clipping": 0.02}) for stage in STAGES]
    )


def test_a_schedules_clip_norm_replaces_it_for_that_player(ranks):
    limits = {"discriminator": 0.1, "generator": 0.02}
    schedule = {"phases": [{"name": name} for name in limits], "players": {"discriminator": {"clip_norm": 0.1}}}

    def loop(run, model, index, *batch):
        if isinstance(run, Plain):
            for player, max_norm in limits.items():
                clipped_update(run, model, player, batch, max_norm)
        else:
            run.run(schedule, losses_of(model), batch)

    ranks(2).run(check, 2, loop, deepspeed_config=SMALL | {"gradient_clipping": 0.02})


def test_an_optimizer_that_runs_its_closure_sees_clipped_gradients(ranks):
    def loop(run, model, index, real, z):
        def closure():
            optimizer.zero_grad()
            run.backward(loss := d_loss(model, real, model.generator(z)))
            if isinstance(run, Plain):
                torch.nn.utils.clip_grad_norm_(model.discriminator.parameters(), 0.05)
                dist.all_reduce(loss := loss.detach() / 2)
            return loss

        with run.phase("discriminator") as optimizer:
            optimizer.step(closure)

    def optimizers(model):
        return {"discriminator": torch.optim.LBFGS(model.discriminator.parameters(), lr=0.1, max_iter=1)}

    ranks(2).run(check, 0, loop, optimizers=optimizers, count=1, deepspeed_config={"gradient_clipping": 0.05})


def test_each_run_starts_from_the_configs_loss_scale():
    settings = Settings.parse({"fp16": ON | {"hysteresis": 1}})
    settings.new_loss_scale().update(True)
    assert settings.new_loss_scale() == dataclasses.replace(DYNAMIC, hysteresis=1)
