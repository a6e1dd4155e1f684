"""What scripts do to a network after `prepare` or `setup`, beside plain torch and the stock frameworks."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from accelerate_scripts import forget_accelerate, make  # noqa: F401
from lightning_fabric import Fabric
from parity import SMALL, STAGES, assert_same
from plain_torch import LATENT, adam, average_gradients, batches, mlp, sgd
from torch import nn

import gan_zero


class WithAccelerate:
    def __init__(self, stage, **options):
        self.accelerator = make(stage, gradient_accumulation_steps=1, **options)
        self.network = self.optimizer = self.accelerator.prepare
        self.backward = self.accelerator.backward

    def save(self, path, state):
        self.accelerator.save_state(path)

    def load(self, path, state):
        self.accelerator.load_state(path)


class WithFabric:
    def __init__(self, stage, precision=None, **options):
        strategy = gan_zero.FabricStrategy(stage=stage, deepspeed_config=SMALL, **options)
        fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy, precision=precision)
        fabric.launch()
        self.network, self.optimizer, self.backward = fabric.setup_module, fabric.setup_optimizers, fabric.backward
        self.save, self.load = fabric.save, fabric.load


class WithPlainTorch:
    """DDP can't be the reference for a cast: its hooks are lost with the old dtype, and it stops averaging."""

    def __init__(self):
        self._networks = nn.ModuleList()

    def network(self, network):
        return self._networks.append(network)[-1]

    def optimizer(self, optimizer):
        return optimizer

    def backward(self, loss):
        loss.backward()
        average_gradients(self._networks)


both_frameworks = pytest.mark.parametrize("framework", [WithAccelerate, WithFabric])


def network_of(*sizes, seed=0):
    gc.freeze()
    torch.manual_seed(seed)
    return mlp(*sizes or (LATENT, 13, 11, 3))


def update(run, optimizer, loss):
    optimizer.zero_grad()
    run.backward(loss.square().mean())
    optimizer.step()


def weights_of(*networks):
    return [param.detach().clone() for network in networks for param in network.parameters()]


@both_frameworks
def test_trained_and_frozen_networks_may_be_cast(ranks, framework):
    def script(run, *casts):
        network, teacher = run.network(network_of()), run.network(network_of(3, 40, 2).requires_grad_(False))
        optimizer = run.optimizer(sgd(network.parameters()))
        for dtype in casts:
            network.to(dtype), teacher.to(dtype)
        for _, z in batches(3):
            update(run, optimizer, teacher(network(z.to(casts[-1]))))
        return weights_of(network, teacher)

    def compare():
        expected = script(WithPlainTorch(), torch.float64)
        for stage in STAGES:
            assert_same(script(framework(stage), torch.float64), expected, rtol=1e-10, atol=1e-12)
        there_and_back = torch.bfloat16, torch.float32
        assert_same(
            script(framework(3, keep_whole=["model_0.2"]), *there_and_back), script(WithPlainTorch(), *there_and_back)
        )

    ranks(2).run(compare)


def test_a_cast_to_bf16_trains_as_one_before_prepare_does(ranks):
    def script(stage, is_late):
        run, network = WithAccelerate(stage), network_of().append(nn.BatchNorm1d(3))
        network = run.network(network if is_late else network.bfloat16())
        optimizer = run.optimizer(adam(network.parameters()))
        network.to(run.accelerator.device, dtype=torch.bfloat16)
        for _, z in batches(3):
            update(run, optimizer, network(z.bfloat16()) - 1)
        return weights_of(network), list(network.buffers()), optimizer.state_dict()["state"]

    def compare():
        for stage in (0, 2, 3):
            assert_same(script(stage, True), script(stage, False), rtol=0, atol=0)

    ranks(2).run(compare)


def test_a_cast_may_be_followed_by_a_first_backward_under_no_sync(ranks):
    def script(stage):
        run, network = WithAccelerate(stage), network_of()
        network = run.network(network.double() if stage == "stock" else network)
        optimizer, data = run.optimizer(sgd(network.parameters())), [z.double() for _, z in batches(2)]
        with network.double().no_sync():
            run.backward(network(data[0]).square().mean())
            run.accelerator.clip_grad_norm_(network.parameters(), 0.01)
        run.backward(network(data[1]).square().mean())
        optimizer.step()
        return weights_of(network)

    ranks(2).run(lambda: assert_same(script(1), script("stock")))


def test_a_cast_that_cannot_be_followed_is_refused(ranks):
    def script():
        z = batches(1)[0][1]
        network = (run := WithFabric(2, "bf16-true")).network(network_of()).float()
        with pytest.raises(RuntimeError, match='"bf16-true" gives all weights one dtype'):
            run.backward(network.module(z).sum())
        for stage in (2, 3):
            network = (run := WithAccelerate(stage)).network(network_of())
            update(run, optimizer := run.optimizer(sgd(network.parameters())), network(z))
            optimizer.zero_grad()
            with pytest.raises(RuntimeError, match=r"Convert (and move )?the model before"):
                update(run, optimizer, network.double()(z.double()))

    ranks(2).run(script)


@both_frameworks
def test_a_new_optimizer_takes_over_and_the_old_one_can_still_step_and_be_saved(ranks, framework, tmp_path):
    def script(run, *, at_start=False, saves=False, loads=False):
        network = run.network(layers := network_of(seed=5 * loads))
        first, second = run.optimizer(adam(layers[:3].parameters())), adam(layers[2:].parameters())
        data = [z for _, z in batches(5)]
        if at_start:
            second = run.optimizer(second)
        if not loads:
            update(run, first, network(data[0]))
        if not at_start:
            second = run.optimizer(second)
        state = {"network": network, "first": first, "second": second}
        if not loads:
            update(run, second, network(data[1]))
        network.zero_grad()
        if saves or loads:
            (run.save if saves else run.load)(tmp_path / "saved", state)
        update(run, first, network(data[2]))
        update(run, second, network(data[3]))
        first.add_param_group({"params": layers[4].parameters()})
        update(run, first, network(data[4]))
        return weights_of(network), first.state_dict()["state"], second.state_dict()["state"]

    def compare():
        expected = script(WithPlainTorch())
        for stage in STAGES:
            assert_same(script(framework(stage), at_start=stage in (1, 3), saves=stage == 2), expected)
        assert_same(script(framework(3), loads=True), expected)

    ranks(2).run(compare)


def test_fabric_frees_an_optimizer_that_the_script_has_dropped(ranks):
    def script():
        network, z = (run := WithFabric(2)).network(network_of()), batches(1)[0][1]
        update(run, optimizer := run.optimizer(adam(network.parameters())), network(z))
        moment = weakref.ref(optimizer.state[next(network.parameters())]["exp_avg"])
        update(run, optimizer := run.optimizer(sgd(network.parameters())), network(z))
        gc.collect()
        assert moment() is None

    ranks(2).run(script)


def test_a_prepared_model_has_no_sync_and_can_still_be_copied(ranks):
    def script(stage):
        network = (run := WithAccelerate(stage)).network(network_of())
        optimizer, data = run.optimizer(sgd(network.parameters())), batches(3)
        with network.no_sync():
            for _, z in data[: 2 if stage in (2, 3) else 1 + dist.get_rank()]:  # A collective would not match.
                run.backward(network(z).square().mean() * (z is data[0][1] or dist.get_rank()))
        run.backward(network(data[2][1]).square().mean())
        optimizer.step()
        network = run.accelerator.unwrap_model(network)
        if stage == 2:
            torch.save(copy.deepcopy(network), file := io.BytesIO())
            assert b"gan_zero" not in file.getvalue()
        return weights_of(network)

    def compare():
        expected = script("stock")
        for stage in STAGES:
            assert_same(script(stage), expected)

    ranks(2).run(compare)
