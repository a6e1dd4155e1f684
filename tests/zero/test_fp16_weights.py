"""The precision "16-true": fp16 weights, fp32 masters, and the loss scale of a DeepSpeed config."""

import itertools
import math
import random

import pytest
import torch
from parity import SMALL, STAGES, assert_same, assert_same_optimizer, assert_same_weights, build, every_device, shard
from plain_fp16 import FP16, TINY, PlainFp16, deepspeeds_scaler, tiny_loss, tiny_optimizers, update_scale
from plain_torch import batches
from pytorch_lightning.plugins import HalfPrecision
from safetensors.torch import load_file

from gan_zero.cli import main
from gan_zero.core import state_of
from gan_zero.zero.settings import Settings

COUNT = 6
PLAYERS = ("discriminator", "generator")


@pytest.mark.parametrize(
    ("hysteresis", "consecutive", "window"), list(itertools.product((1, 3), (False, True), (1, 4)))
)
def test_the_dynamic_scale_follows_deepspeeds_down_to_its_minimum(hysteresis, consecutive, window):
    section = {"enabled": True, "hysteresis": hysteresis, "consecutive_hysteresis": consecutive}
    section |= {"loss_scale_window": window, "min_loss_scale": 3, "initial_scale_power": 60}
    settings, theirs, draws = Settings.parse({"fp16": section}), deepspeeds_scaler(section), random.Random(0)
    ours = settings.new_loss_scale()
    for step in itertools.count():
        overflowed = step >= 60 or draws.random() < 0.3
        try:
            update_scale(theirs, overflowed)
        except Exception:
            break
        saved, ours = ours.saved(), settings.new_loss_scale()
        ours.restore(saved)
        ours.update(overflowed)
        assert ours.scale == theirs.loss_scale
    assert ours.scale == 3
    with pytest.raises(FloatingPointError, match="even at the `min_loss_scale` of 3"):
        ours.update(True)


def start(stage, device="cpu", fp16=FP16, optimizers=tiny_optimizers, config=SMALL, **options):
    return shard(stage, optimizers=optimizers, device=device, deepspeed_config=config | {"fp16": fp16}, **options)


def train(zero, model, indices=range(COUNT), device="cpu", parts=1, between=lambda network: None):
    for index in indices:
        real, z = batches(COUNT, device=device)[index]
        for player in PLAYERS:
            with zero.phase(player) as optimizer:
                for half in zip(real.chunk(parts), z.chunk(parts), strict=True):
                    zero.backward(tiny_loss(model, player, *half, index))
                    between(getattr(model, player))
                optimizer.step()


def assert_equals(zero, model, plain, atol=0.0):
    assert_same_weights(model, plain.model, rtol=0, atol=atol)
    for name, optimizer in plain.optimizers.items():
        assert_same_optimizer(zero.optimizers[name], optimizer, rtol=1e-4, atol=2e-6 * TINY)
        assert zero.optimizers[name].skipped_steps == plain.skipped[name]
        assert state_of(zero).players[name].own_scale.scale == plain.scalers[name].loss_scale


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("fp16", [FP16, {"enabled": True, "loss_scale": 2**26}], ids=["dynamic", "static"])
@every_device
def test_small_gradients_reach_fp32_masters_and_overflows_are_skipped(ranks, size, fp16, device):
    def job():
        plain = PlainFp16(build(device=device)[0], fp16).train(batches(COUNT, device=device))
        for stage, offload in [*((stage, False) for stage in STAGES), (2, True), (3, True)]:
            offloads = {"offload_optimizer": offload, "offload_parameters": offload and stage == 3}
            zero, model = start(stage, device, fp16, **offloads)
            train(zero, model, device=device)
            assert_equals(zero, model, plain)

    ranks.on(device, size).run(job)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("reads", [False, True])
def test_neither_accumulating_nor_reading_rounds_a_gradient(ranks, size, reads):
    def read(network):
        assert all(p.grad.clone().dtype == torch.float16 for p in network.parameters() if reads)

    def job():
        plain = PlainFp16(build()[0]).train(batches(COUNT), parts=2)
        for stage in STAGES:
            zero, model = start(stage)
            train(zero, model, parts=2, between=read)
            assert_equals(zero, model, plain)

    ranks(size).run(job)


def test_clipping_is_in_true_units_and_whole_tensor_optimizers_work(ranks):
    def optimizers(model):
        return tiny_optimizers(model) | {"generator": torch.optim.Adafactor(model.generator.parameters())}

    def job():
        plain = PlainFp16(build()[0], max_norm=0.02 * TINY, optimizers=optimizers).train(batches(COUNT))
        for stage in STAGES:
            zero, model = start(stage, optimizers=optimizers, config=SMALL | {"gradient_clipping": 0.02 * TINY})
            train(zero, model)
            assert_equals(zero, model, plain)

    ranks(2).run(job)


@pytest.mark.parametrize("size", [1, 2])
def test_a_gradient_that_underflows_in_p_grad_is_kept_until_it_is_zeroed(ranks, size):
    def job():
        for stage, has_hook in itertools.product(STAGES, (False, True)):
            zero, model = start(stage, optimizers=lambda m: {"generator": torch.optim.SGD(m.parameters(), 2.0**26)})
            bias = model.generator[-1].bias
            bias.data.zero_()
            if has_hook:
                bias.register_post_accumulate_grad_hook(lambda param: None)
            for count in range(3):
                zero.backward(model.generator(batches()[0][1].half()).float().mean(0).sum() * 2.0**-30)
                assert not bias.grad.clone().any()
                if count == 0:
                    model.zero_grad(set_to_none=False)
            zero.optimizers["generator"].step()
            assert_same(bias.detach().float(), torch.full((len(bias),), -0.125), rtol=2e-3, atol=0)

    ranks(size).run(job)


def test_a_static_scale_that_always_overflows_stops_the_run(ranks):
    def job():
        zero, model = start(2, fp16={"enabled": True, "loss_scale": 1})
        with pytest.raises(FloatingPointError, match=r"50 updates in a row.*static `loss_scale`"):
            for _ in range(50):
                with zero.phase("generator") as optimizer:
                    zero.backward(model.generator[0].bias.float().sum() * 1e6)
                    optimizer.clip_grad_value_(1.0)  # It must not hide the overflow, even with nothing to unscale.
                    optimizer.step()
        with pytest.raises(RuntimeError, match='scale the loss, as "16-true" must'):
            model.zero_grad()
            (model.generator[0].bias.sum() * math.pi).backward()

    ranks(1).run(job)


def test_a_rank_that_owns_nothing_of_a_player_checks_for_overflow_under_lightnings_default_dtype(ranks):
    def job():
        zero, model = start(2, optimizers=lambda m: {"bias": torch.optim.SGD([m.discriminator[-1].bias], 1.0)})
        (bias := model.discriminator[-1].bias).data.zero_()
        with HalfPrecision("16-true").forward_context(), zero.phase("bias") as optimizer:
            zero.backward(bias.float().sum() * TINY)
            optimizer.step()
        return bias.item()

    assert ranks(2).run(job) == [-TINY, -TINY]


@pytest.mark.gpu
def test_cuda_graphs_replay_scaled_gradients(ranks):
    def job():
        schedule = {"phases": [{"name": player, "cuda_graph": True} for player in PLAYERS]}
        fp16, data = {"enabled": True, "loss_scale": 2**26}, batches(COUNT, device="cuda")
        plain = PlainFp16(build(device="cuda")[0], fp16)
        zero, model = start(2, "cuda", fp16)
        losses = {player: lambda batch, player=player: tiny_loss(model, player, *batch, 0) for player in PLAYERS}
        for batch in data:
            zero.run(schedule, losses, batch)
            for player in PLAYERS:
                plain.update(player, [tiny_loss(plain.model, player, *batch, 0)])
        assert_equals(zero, model, plain)

    ranks.on("cuda", 2).run(job)


@every_device
def test_a_run_resumes_bit_for_bit_at_another_stage_and_exports_its_masters(ranks, device, tmp_path):
    def job():
        plain = PlainFp16(build(device=device)[0]).train(batches(COUNT, device=device))
        for saved, loaded in ((0, 3), (3, 2), (2, 0)):
            zero, model = start(saved, device)
            train(zero, model, range(2), device)  # It ends between the two overflows that lower the scale.
            zero.save(tmp_path / "middle")
            zero, model = start(loaded, device)
            zero.load(tmp_path / "middle")
            train(zero, model, range(2, COUNT), device)
            assert_equals(zero, model, plain)
        zero.save(tmp_path / "end")
        return dict(plain.masters.cpu().state_dict())

    masters = ranks.on(device, 2).run(job)[0]
    assert main(["export", str(tmp_path / "end"), str(tmp_path / "end.safetensors")]) == 0
    assert_same(load_file(tmp_path / "end.safetensors"), masters)
