"""`FabricStrategy` beside plain torch, and beside Fabric's DDP for the meaning of its calls."""

import copy

import pytest
import torch
import torch.distributed as dist
from adapted_gans import (
    GAN,
    MAX_NORM,
    MAX_VALUE,
    MICRO_BATCHES,
    Codebook,
    assert_identical,
    assert_same_gan,
    trained_in_plain_torch,
    values_of,
    windows,
)
from lightning_fabric import Fabric
from lightning_fabric.plugins import MixedPrecision, TorchCheckpointIO
from parity import SMALL, STAGES, assert_same, held
from torch import nn

import gan_zero
from gan_zero.core import state_of


def make(stage, device="cpu", precision=None, plugins=None, **options):
    """`stage="ddp"` gives Fabric's own strategy."""
    strategy = (
        "ddp" if stage == "ddp" else gan_zero.FabricStrategy(stage=stage, **{"deepspeed_config": SMALL} | options)
    )
    ranks = dist.get_world_size()
    fabric = Fabric(accelerator=device, devices=ranks, strategy=strategy, precision=precision, plugins=plugins)
    fabric.launch()
    return fabric


def in_pairs(fabric, gan):
    gan.g, gan.opt_g = fabric.setup(gan.g, gan.opt_g)
    gan.d, gan.opt_d = fabric.setup(gan.d, gan.opt_d)
    is_ours = isinstance(fabric.strategy, gan_zero.FabricStrategy)  # DDP refuses a frozen module.
    gan.teacher = fabric.setup(gan.teacher) if is_ours else fabric.to_device(gan.teacher)
    return gan


def one_by_one(fabric, gan):
    gan.d = fabric.setup_module(gan.d)
    gan.opt_g, gan.opt_d = fabric.setup_optimizers(gan.opt_g, gan.opt_d)
    gan.teacher, gan.g = fabric.setup_module(gan.teacher), fabric.setup_module(gan.g, move_to_device=False)
    return gan


def train(fabric, gan, first=0, last=3, *, penalty=True):
    norms = []
    for window in windows(first, last, fabric.device):
        for index, (real, z) in enumerate(window, 1):
            waits = index < MICRO_BATCHES
            with fabric.no_backward_sync(gan.g, waits), fabric.no_backward_sync(gan.d, waits):
                fabric.backward(gan.d_loss(real, z, penalty) / MICRO_BATCHES, model=gan.d)
                if not waits:
                    fabric.clip_gradients(gan.d, gan.opt_d, clip_val=MAX_VALUE)
                    gan.opt_d.step()
                    gan.opt_d.zero_grad()
                fabric.backward(gan.g_loss(z) / MICRO_BATCHES)
        norms.append(fabric.clip_gradients(gan.g, gan.opt_g, max_norm=MAX_NORM))
        gan.opt_g.step()
        gan.opt_g.zero_grad()
        gan.opt_d.zero_grad()
    return norms


def check(fabric, gan):
    norms = train(fabric, gan)
    plain, plain_norms = trained_in_plain_torch(fabric.device)
    assert_same(norms, plain_norms)
    assert_same_gan(gan, plain)


def test_any_order_of_calls_gives_one_engine_and_the_result_of_plain_torch(ranks):
    def script():
        for stage, set_up in [*zip(STAGES, [in_pairs, one_by_one] * 2, strict=True), (3, in_pairs)]:
            fabric = make(stage)
            check(fabric, gan := set_up(fabric, GAN(building=fabric.init_module)))
            assert len(state_of(fabric.strategy.zero).engines) == 1
            moments = sum(held(state["exp_avg"]).numel() for state in gan.opt_g.state.values())
            assert (moments < sum(p.numel() for p in gan.g.parameters())) == (stage > 0)

    ranks(2).run(script)
    ranks(1).run(lambda: check(fabric := make(3), one_by_one(fabric, GAN(building=fabric.init_module))))


def test_init_module_shards_at_stage_3_between_setups_too(ranks):
    def script():
        fabric = make(3, precision="bf16-true")
        for _ in range(2):
            with fabric.init_module(empty_init=False):
                network = nn.Linear(30, 30)
                pretrained = nn.Linear(30, 30, dtype=torch.float32)
            assert network.weight.dtype == torch.bfloat16 and network.weight.ds_tensor.numel() < 500
            both = nn.Sequential(network, pretrained)
            both, optimizer = fabric.setup(both, torch.optim.SGD(both.parameters(), 0.1))
        before = network.weight.detach().clone()
        fabric.backward(both(torch.ones(30)).sum())
        optimizer.step()
        assert not torch.equal(network.weight.detach(), before) and len(state_of(fabric.strategy.zero).engines) == 1

    ranks(2).run(script)


def test_a_codebook_follows_rank_0_as_under_ddp(ranks):
    def script(stage, **options):
        fabric, network = make(stage, **options), Codebook()
        network, optimizer = fabric.setup(network, torch.optim.SGD(network.parameters(), 0.1))
        for (_, z), _ in windows():
            fabric.backward(network(z))
            optimizer.step()
            optimizer.zero_grad()
        return network.weight.detach().clone()

    def compare():
        assert_same(shared := script(2), script("ddp"))
        assert not torch.allclose(script(2, broadcast_buffers=False), shared, rtol=1e-3)

    ranks(2).run(compare)


class Sampler(nn.Linear):
    def sample(self, z):
        return self(z).element_size()


def test_precision_plugins_mean_what_they_do_under_ddp(ranks):
    def script(stage, precision):
        fabric = make(stage, precision=precision)
        sampler = fabric.setup(Sampler(2, 2))
        sampler.mark_forward_method("sample")
        gan = in_pairs(fabric, GAN(seed=0))
        gan.teacher = nn.Identity()  # It is not set up under DDP.
        size = sampler.sample(torch.ones(2))
        train(fabric, gan, last=2, penalty=False)
        return size, values_of(gan)

    def compare():
        for stage, precision, size in [(3, "bf16-mixed", 2), (2, "64-true", 8)]:
            assert_same(found := script(stage, precision), script("ddp", precision))
            assert found[0] == size
        fabric = make(2, deepspeed_config={"bf16": {"enabled": True}})
        assert fabric.setup(nn.Linear(2, 2)).weight.dtype == torch.bfloat16
        fabric, network = make(2, precision="16-true"), nn.Linear(2, 2)
        network, optimizer = fabric.setup(network, torch.optim.SGD(network.parameters()))
        fabric.backward(network(torch.ones(2)).sum())  # The first loss scale overflows.
        optimizer.step()
        assert optimizer.skipped_steps == 1
        with pytest.raises(ValueError, match="asks for precision 'bf16-true'"):
            make(2, precision="bf16-mixed", deepspeed_config={"bf16": {"enabled": True}})
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8.0))
        with pytest.raises(ValueError, match="the `GradScaler` has options of its own"):
            make(2, plugins=plugin, deepspeed_config={"fp16": {"enabled": "auto"}}).setup(nn.Linear(2, 2))

    ranks(2).run(compare)


def fp16_beside_ddp(device, folder):
    def script(stage):
        scaler = torch.amp.GradScaler(device, init_scale=2.0**20, growth_interval=3)
        fabric = make(stage, device, plugins=MixedPrecision("16-mixed", device, scaler))
        gan, scales = in_pairs(fabric, GAN(seed=0)), []
        gan.teacher = nn.Identity()
        for (real, z), _ in windows(last=6, device=fabric.device):
            gan.opt_d.zero_grad()
            fabric.backward(gan.d_loss(real, z, penalty=False))
            fabric.clip_gradients(gan.d, gan.opt_d, max_norm=MAX_NORM, error_if_nonfinite=False)
            gan.opt_d.step()
            gan.opt_g.zero_grad()
            fabric.backward(gan.g_loss(z))
            gan.opt_g.step()
            scales.append(fabric.strategy.precision.scaler.get_scale())
        fabric.save(folder / str(stage), {"opt_g": gan.opt_g})
        return scales, values_of(gan)

    expected = script("ddp")
    assert min(expected[0]) < 2.0**20 and all(expected[1][1])
    assert_same(script(3), expected)
    plugin = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=3.0))
    gan = in_pairs(fabric := make(2, device, plugins=plugin), GAN())
    fabric.load(folder / "3", {"opt_g": gan.opt_g})
    assert fabric.strategy.precision.scaler.get_scale() == expected[0][-1]


def test_fp16_skips_and_scales_as_under_ddp(ranks, tmp_path):
    ranks(2).run(fp16_beside_ddp, "cpu", tmp_path)


@pytest.mark.gpu
def test_on_gpus(ranks, tmp_path):
    ranks(2, backend="nccl").run(fp16_beside_ddp, "cuda", tmp_path, timeout=200)
    ranks(2, backend="nccl").run(lambda: check(fabric := make(3, "cuda"), one_by_one(fabric, GAN())), timeout=200)


def state_of_run(gan, **more):
    return {name: getattr(gan, name) for name in ("g", "d", "teacher", "opt_g", "opt_d")} | more


def test_a_run_resumes_by_key_on_any_layout(ranks, tmp_path):
    def on_two():
        gan = in_pairs(fabric := make(3, async_save=True), GAN())
        scheduler = torch.optim.lr_scheduler.StepLR(gan.opt_g, 1)
        train(fabric, gan, 0, 2)
        average, scheduler.last_epoch, saved = copy.deepcopy(gan.g), 7, values_of(gan)
        fabric.save(tmp_path / "run", state_of_run(gan, average=average.module, scheduler=scheduler, step=2, note="x"))
        assert_identical(list(fabric.load(tmp_path / "run")["d"].values()), saved[0][1])
        train(fabric, gan, 2, 3)
        for stage, set_up, compare in [(3, in_pairs, assert_identical), (1, one_by_one, assert_same)]:
            resumed = set_up(fabric := make(stage), GAN(seed=5))
            scheduler = torch.optim.lr_scheduler.StepLR(resumed.opt_g, 1)
            state = state_of_run(resumed, average=GAN(seed=6).g, scheduler=scheduler, step=0)
            assert fabric.load(tmp_path / "run", state) == {"note": "x"}
            assert (state["step"], scheduler.last_epoch) == (2, 7)
            assert_identical([p.detach() for p in state["average"].parameters()], saved[0][0])
            train(fabric, resumed, 2, 3)
            compare(values_of(resumed), values_of(gan))
        return saved

    def on_one():
        fabric, gan = make(0), GAN(seed=5)
        rest = fabric.load(tmp_path / "run", {"g": gan.g, "opt_g": gan.opt_g})  # Before any setup.
        in_pairs(fabric, gan)
        gan.opt_d.load_state_dict(rest["opt_d"])
        with pytest.raises(KeyError, match="has no entry 'other'"):
            fabric.load(tmp_path / "run", {"d": gan.d, "other": 1})
        fabric.load(tmp_path / "run", {"d": gan.d, "teacher": gan.teacher, "other": 1}, strict=False)
        return values_of(gan)

    saved = ranks(2).run(on_two)[0]
    assert_identical(ranks(1).run(on_one)[0], saved)
    assert_identical(list(gan_zero.load_weights(tmp_path / "run", submodule="g").values()), saved[0][0])


def test_filters_and_ordinary_files(ranks, tmp_path):
    def script():
        stock = in_pairs(fabric := make("ddp"), GAN(seed=0))
        train(fabric, stock, last=1, penalty=False)
        fabric.save(tmp_path / "file", state_of_run(stock))
        gan = in_pairs(fabric := make(3), GAN(seed=5))
        fabric.load(tmp_path / "file", state_of_run(gan))
        assert_identical(values_of(gan), values_of(stock))
        torch.save(GAN(seed=6).d.state_dict(), raw := tmp_path / f"raw-{fabric.global_rank}")
        fabric.load_raw(raw, gan.d)
        filters = {"d": lambda key, value: value.ndim == 1, "opt_d": lambda key, value: key == "param_groups"}
        fabric.save(tmp_path / "part", {"d": gan.d, "opt_d": gan.opt_d}, filter=filters)
        found = fabric.load(tmp_path / "part")
        assert_identical(dict(found["d"]), {key: value for key, value in torch.load(raw).items() if "bias" in key})
        assert list(found["opt_d"]) == ["param_groups"]
        with pytest.raises(gan_zero.CheckpointError, match="Missing key"):
            fabric.load(tmp_path / "part", {"d": gan.d})
        fabric.load(tmp_path / "part", {"d": gan.d}, strict=False)

    ranks(2).run(script)


def test_a_save_on_rank_0_alone_is_an_error_that_names_the_fix(ranks, tmp_path):
    def script():
        gan = in_pairs(fabric := make(2), GAN())
        if fabric.is_global_zero:
            with pytest.raises(gan_zero.CollectiveError, match=r"call fabric.save\(path\) on every rank"):
                fabric.save(tmp_path, state_of_run(gan))
        train(fabric, gan, last=1)

    ranks(2).run(script)


def test_the_others_serve_rank_0_from_fabrics_collectives(ranks):
    def script(stage):
        gan, seen = in_pairs(fabric := make(stage), GAN(seed=0)), []
        train(fabric, gan, last=1, penalty=False)
        rank = torch.tensor(float(fabric.global_rank))
        for wait in (fabric.broadcast, fabric.all_gather, fabric.all_reduce, lambda _: fabric.barrier()):
            if fabric.is_global_zero:
                with torch.no_grad():
                    seen.append((gan.g.module(torch.ones(5)), copy.deepcopy(gan.opt_g.state_dict()["state"])))
            seen.append(wait(rank.clone()))
        train(fabric, gan, 1, 2, penalty=False)
        return seen, values_of(gan)

    ranks(2).run(lambda: assert_same(script(3), script("ddp")))


def test_each_namespace_has_its_class_and_what_cannot_work_is_refused(ranks):
    def script():
        import lightning.fabric

        import gan_zero.lightning

        with pytest.raises(ValueError, match=r"for `lightning.fabric`, import it from `gan_zero.lightning`"):
            lightning.fabric.Fabric(strategy=gan_zero.FabricStrategy())
        with pytest.raises(ValueError, match="which a TorchCheckpointIO can't"):
            make(2, plugins=TorchCheckpointIO())
        fabric = lightning.fabric.Fabric(accelerator="cpu", strategy=gan_zero.lightning.FabricStrategy())
        fabric.launch()
        check(fabric, gan := one_by_one(fabric, GAN()))
        fabric.backward(gan.g(torch.ones(5)).sum() * torch.nan)
        with pytest.raises(RuntimeError, match="non-finite"):
            fabric.clip_gradients(gan.g, gan.opt_g, max_norm=1)

    ranks(1).run(script)


def test_the_loss_scale_of_a_phase_resumes(ranks, tmp_path):
    def start():
        fabric, network = make(2, precision="16-true"), nn.Linear(2, 1)
        network, optimizer = fabric.setup(network, torch.optim.SGD(network.parameters(), 0.0))
        return fabric, {"network": network, "optimizer": optimizer}

    def train_phases(fabric, network, count):
        for _ in range(count):
            with fabric.strategy.zero.phase("optimizer_0") as optimizer:
                fabric.backward(2 * network(torch.ones(2)).sum())
                optimizer.step()
        return optimizer.skipped_steps

    def script():
        # From GradScaler's 2**16, the gradient of 2 overflows fp16 twice, until the scale has halved to 2**14.
        fabric, state = start()
        assert train_phases(fabric, state["network"], 3) == 2
        fabric.save(tmp_path / "run", state)
        fabric, state = start()
        fabric.load(tmp_path / "run", state)
        assert train_phases(fabric, state["network"], 3) == 2

    ranks(1).run(script)
