"""The failures are the allocator's own, from a request that no machine can meet."""

import pytest
import torch
from memory_models import FEATURES, Manual, Scheduled, fit, networks
from torch import nn

from gan_zero import GANZero
from gan_zero.memory.out_of_memory import explain
from gan_zero.memory.remedies import next_setting
from gan_zero.zero.settings import Settings

pytestmark = pytest.mark.heap


def exhaust(*_):
    torch.empty(2**60, dtype=torch.uint8)


def message_of(function, *args, **kwargs):
    with pytest.raises(RuntimeError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


class InForward(Scheduled):
    def r1_loss(self, batch):
        exhaust()


class InBackward(Scheduled):
    def generator_loss(self, batch):
        (loss := super().generator_loss(batch)).register_hook(exhaust)
        return loss


class InStep(Manual):
    def configure_optimizers(self):
        optimizers = super().configure_optimizers()
        self.on_before_optimizer_step = lambda optimizer: optimizer is optimizers[1] and exhaust()
        return optimizers


class InManualForward(Manual):
    def loss(self, player, batch):
        return exhaust() if player == "discriminator" else super().loss(player, batch)


class InBuilding(Scheduled):
    def configure_model(self):
        exhaust()


class InCallback(Scheduled):
    def on_train_batch_end(self, *args):
        exhaust()


@pytest.mark.parametrize(
    ("kind", "where", "blames_activations"),
    [
        (InForward, 'in phase "r1"', True),
        (InBackward, 'in the backward of phase "generator"', True),
        (InStep, 'in the step of phase "discriminator"', False),
        (InManualForward, 'in phase "discriminator"', True),
        (InBuilding, "while the model was being built and sharded", False),
        (InCallback, "outside the phases, in Lightning's train loop", False),
    ],
)
def test_error_names_the_phase_and_the_next_stage(ranks, kind, where, blames_activations):
    def run():
        module = kind()
        if kind is InForward:
            module.schedule = {"phases": [{"name": "generator"}, {"name": "r1", "player": "discriminator"}]}
        return message_of(fit, module, stage=1)

    for rank, message in enumerate(ranks(2).run(run)):
        assert "DefaultCPUAllocator" in message
        assert f"Rank {rank} of 2 ran out of host memory {where}, at stage 1." in message
        assert message.count("Next, try `stage=2`") == 1
        assert ("`micro_batches`" in message and "`recompute`" in message) == blames_activations


def test_start_up_without_lightning(ranks):
    class Huge(nn.Linear):
        def _apply(self, *args, **kwargs):
            exhaust()

    def build():
        with GANZero.init_sharded("cpu"):
            nn.Linear(2**29, 2**29)

    def run():
        model = Huge(2, 2)
        return message_of(GANZero, model, {"only": torch.optim.Adam(model.parameters())}), message_of(build)

    constructing, building = ranks(2).run(run)[0]
    assert "built and sharded, at stage 2.\nNext, try `stage=3`" in constructing
    assert "built and sharded, at stage 3.\nNext, try more nodes" in building


def test_following_the_advice_climbs_the_whole_ladder():
    def advice(ranks, on_host=False, **settings):
        shards = settings.get("shard_size", ranks)
        return next_setting(Settings(**settings), ranks, shards=shards, on_host=on_host, has_gpu=True)

    for stage in range(3):
        assert advice(8, stage=stage).startswith(f"`stage={stage + 1}`")
    assert advice(8, stage=3).startswith("`offload_optimizer=True`")
    assert advice(8, stage=3, offload_optimizer=True).startswith("`offload_parameters=True`")
    assert advice(8, stage=3, offload_optimizer=True, offload_parameters=True).startswith("more GPUs")
    # What was spent on speed is taken back before anything is offloaded.
    assert advice(16, stage=2, shard_size=8).startswith("`stage=3`")
    assert advice(16, stage=3, shard_size=8, keep_whole=["critic"]).startswith("leaving out `keep_whole`")
    assert advice(16, stage=3, shard_size=8).startswith("a `shard_size` above 8")
    assert advice(16, stage=2, shard_size=1).startswith("a `shard_size` above 1")
    assert "or a `shard_size` above 8" in advice(16, on_host=True, shard_size=8, offload_optimizer=True)
    assert advice(8, stage=3, offload_optimizer=True, offload_parameters=["critic"]).startswith("`offload_parameters=T")
    # One rank has nobody to shard with.
    assert advice(1, stage=0).startswith("`stage=2` with `offload_optimizer=True`")
    assert advice(1, stage=2, offload_optimizer=True).startswith("`stage=3` with `offload_parameters=True`")
    assert advice(8, on_host=True, stage=2, offload_optimizer=True).startswith("`offload_optimizer=False`")


def test_lightning_still_recognises_the_error_and_others_are_left_alone():
    from pytorch_lightning.utilities.memory import is_oom_error

    errors = torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("shapes differ")
    for error in errors:
        explain(error, 'in phase "r1"', Settings(), torch.device("cuda", 2))
    assert is_oom_error(errors[0]) and 'out of GPU memory in phase "r1"' in str(errors[0])
    assert str(errors[1]) == "shapes differ"


@pytest.mark.gpu
def test_on_a_gpu(ranks):
    def run():
        model = networks()[1].cuda()
        zero = GANZero(model, {"discriminator": torch.optim.Adam(model.parameters())})
        with pytest.raises(torch.OutOfMemoryError) as caught, zero.phase("discriminator"):
            model(torch.empty(2**36, FEATURES, device="cuda"))
        return str(caught.value)

    message = ranks(1, backend="nccl").run(run, timeout=120)[0]
    assert 'out of GPU memory in phase "discriminator"' in message and "`offload_optimizer=True`" in message
