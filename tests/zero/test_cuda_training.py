"""Whole jobs on GPUs over NCCL, each against plain torch."""

import lightning_support
import pytest
import torch
from parity import SMALL, assert_same, assert_same_optimizer, assert_same_weights, build, every_stage, shard, train
from plain_torch import Pair, Plain, adam, alternate, batches, d_loss, g_loss, two_optimizers, update

import gan_zero

pytestmark = pytest.mark.gpu
OFFLOADS = {
    "nothing": {},
    "optimizer": {"offload_optimizer": True},
    "parameters": {"offload_parameters": True},
    "both": {"offload_optimizer": True, "offload_parameters": True},
}


@every_stage
def test_the_strategy_trains_saves_and_resumes_with_a_penalty_and_an_average(ranks, stage, tmp_path):
    phases = [{"name": "discriminator"}, {"name": "r1", "player": "discriminator", "every": 2}, {"name": "generator"}]

    def job():
        model, optimizers = build(device="cuda")
        plain, average = Plain(model, optimizers), model.generator[0].weight.detach().clone()
        for index, (real, z) in enumerate(batches(4, device="cuda") * 2):
            update(plain, "discriminator", lambda real=real, z=z: d_loss(model, real, model.generator(z)))
            if index % 2 == 0:
                update(plain, "discriminator", lambda real=real: lightning_support.r1(model, real))
            update(plain, "generator", lambda z=z: g_loss(model, model.generator(z)))
            average.lerp_(model.generator[0].weight.detach(), 0.5)

        for epochs, checkpoint in ((1, None), (2, tmp_path / "saved.ckpt")):
            module, ema = lightning_support.Scheduled({"phases": phases}), gan_zero.EMA("generator", decay=0.5)
            trainer = lightning_support.trainer(stage, accelerator="cuda", max_epochs=epochs, callbacks=[ema])
            trainer.fit(module, lightning_support.loader(batches(4)), ckpt_path=checkpoint)
            trainer.save_checkpoint(tmp_path / "saved.ckpt")
        assert_same_weights(module, model)
        assert_same(gan_zero.load_weights(tmp_path / "saved.ckpt", ema=True)["generator.0.weight"], average)

    ranks.on("cuda", 2).run(job)


@pytest.mark.parametrize("offload", OFFLOADS)
def test_a_model_built_into_shards_trains_like_a_whole_one(ranks, offload):
    def job():
        options = OFFLOADS[offload]
        torch.manual_seed(0)
        with torch.device("cuda"):
            plain_model = Pair()
        train(Plain(plain_model, two_optimizers(plain_model)), plain_model, device="cuda")
        torch.manual_seed(0)
        with gan_zero.GANZero.init_sharded("cuda", offload_parameters="offload_parameters" in options):
            model = Pair()
        zero = gan_zero.GANZero(model, two_optimizers(model), stage=3, deepspeed_config=SMALL, **options)
        train(zero, model, device="cuda")
        assert_same_weights(model, plain_model)
        partition = model.generator[0].weight.ds_tensor
        assert partition.is_pinned() if "offload_parameters" in options else partition.is_cuda
        moment = zero.optimizers["generator"].state[model.generator[0].weight]["exp_avg"]
        assert moment.is_cpu == ("offload_optimizer" in options)

    ranks.on("cuda", 2).run(job)


@pytest.mark.parametrize(("stage", "offload"), [(0, "nothing"), (2, "optimizer"), (3, "parameters"), (3, "both")])
def test_a_default_device_of_cuda_changes_nothing(ranks, stage, offload, tmp_path):
    def job():
        data, (plain_model, optimizers) = batches(4, device="cuda"), build(device="cuda")
        for index, batch in enumerate(data):
            alternate(Plain(plain_model, optimizers), plain_model, index, *batch)
        model, own = build(device="cuda")
        with torch.device("cuda"):
            zero = gan_zero.GANZero(model, own, stage=stage, async_save=True, **OFFLOADS[offload])
            for index, batch in enumerate(data):
                alternate(zero, model, index, *batch)
                zero.save(tmp_path / "saved")
                zero.load(tmp_path / "saved")
            gan_zero.memory_report(model)
            assert_same_weights(model, plain_model)
            assert_same_optimizer(own["generator"], optimizers["generator"])
            assert all(tensor.is_cpu for tensor in gan_zero.load_weights(tmp_path / "saved").values())
            zero.close()

    ranks.on("cuda", 2).run(job)


@pytest.mark.parametrize(("on_gpus", "on_cpu"), [(3, 1), (2, 3), (0, 2)])
@pytest.mark.parametrize("fused", [False, True])
def test_a_run_moves_from_gpus_to_the_cpu_and_back(ranks, on_gpus, on_cpu, fused, tmp_path):
    def optimizers(model):
        return two_optimizers(model) | {"generator": adam(model.generator.parameters(), fused=fused)}

    def leg(number, stage, device):
        zero, model = shard(stage, optimizers=optimizers, device=device)
        if number:
            assert zero.load(tmp_path / "saved") == number
        for index in (2 * number, 2 * number + 1):
            alternate(zero, model, index, *batches(6, device=device)[index])
        zero.save(tmp_path / "saved", number + 1)
        if number == 2:
            plain_model, plain_optimizers = build(optimizers=optimizers, device=device)
            train(Plain(plain_model, plain_optimizers), plain_model, count=6, device=device)
            assert_same_weights(model, plain_model)
            for name, optimizer in plain_optimizers.items():
                assert_same_optimizer(zero.optimizers[name], optimizer)

    for number, (stage, device) in enumerate([(on_gpus, "cuda"), (on_cpu, "cpu"), (on_gpus, "cuda")]):
        ranks.on(device, 2).run(leg, number, stage, device)
