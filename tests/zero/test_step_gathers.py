"""At stages 1 and 2 a step starts its gathers and returns. Whatever reads a weight next must get the new values."""

import contextlib
import copy
import gc
import io
import os
import pickle
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, assert_same_weights, both, build, check, every_device, shard, train
from plain_torch import LATENT, WIDTH, Pair, Plain, alternate, batches, d_loss, g_loss, mlp, update
from torch import nn

from gan_zero.comm import collectives
from gan_zero.patching import patched
from gan_zero.zero.weights.arrival import ArrivingParameter

OVERLAP = {"zero_optimization": {"overlap_comm": True, "reduce_bucket_size": 100}}
both_stages = pytest.mark.parametrize("stage", [1, 2])


@contextlib.contextmanager
def late_gathers():
    """Yields the unfinished gathers. As over a very slow link, their buffers are NaN until they are waited for."""
    unfinished, start = [], collectives.start_all_gather

    class Late:
        def __init__(self, group, flat):
            for work in start(group, flat):
                work.wait()
            self.flat, self.values = flat, flat.clone()
            flat.fill_(torch.nan)
            unfinished.append(self)

        def wait(self):
            self.flat.data.copy_(self.values)
            unfinished.remove(self)

    with patched(collectives, start_all_gather=lambda group, flat: [Late(group, flat)]):
        yield unfinished


def check_late(stage, loop=alternate, **options):
    with late_gathers():
        check(stage, loop, deepspeed_config=OVERLAP, **options)


def step_generator(run, model, z):
    update(run, "generator", lambda: g_loss(model, model.generator(z)))


@both_stages
@pytest.mark.parametrize("size", [2, 3])
@every_device
def test_training_is_exact(ranks, stage, size, device):
    ranks.on(device, size).run(check, stage, device=device, deepspeed_config=OVERLAP)


@both_stages
def test_each_bucket_is_awaited_at_its_first_use(ranks, stage):
    def job():
        zero, model = shard(stage, deepspeed_config=OVERLAP)
        (real, z), seen = batches(1)[0], []
        with late_gathers() as unfinished:
            update(zero, "discriminator", lambda: d_loss(model, real, model.generator(z)))
            assert len(unfinished) == 4  # The first weight, its bias, the second weight, and the rest.
            with zero.phase("generator") as optimizer:
                fake = model.generator(z)
                seen.append(len(unfinished))
                for layer in model.discriminator:
                    fake = layer(fake)
                    seen.append(len(unfinished))
                zero.backward(fake.mean())
                optimizer.step()
            assert seen == [4, 2, 2, 0, 0, 0]
            assert unfinished
            zero.close()
            assert not unfinished
        assert all(type(p) is nn.Parameter for p in model.parameters())
        assert all(type(module._parameters) is dict for module in model.modules())

    ranks(2).run(job)


class Backwards(nn.Sequential):
    def forward(self, x):
        for layer in reversed(self):
            x = layer(x)
        return x


def test_buckets_go_in_the_order_of_their_use(ranks):
    def job():
        zero, model = shard(2, lambda: Pair(Backwards(*reversed(mlp(LATENT, 20, 20, WIDTH)))), deepspeed_config=OVERLAP)
        with late_gathers() as unfinished:
            train(zero, model, count=2)
            started, x = list(unfinished), torch.zeros(LATENT)
            assert len(started) > 3
            for layer in model.generator[::-2]:
                x = layer(x)
                assert unfinished == started[len(started) - len(unfinished) :]
            assert not unfinished
            zero.close()

    ranks(2).run(job)


def test_ranks_that_read_in_different_orders_gather_alike(ranks):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        return model.generator[-1 if dist.get_rank() else 0].weight.sum().item()

    ranks(2).run(check, 2, loop, count=9, deepspeed_config=OVERLAP)


def test_small_tensors_are_waited_for_at_once_unless_the_config_says_otherwise(ranks):
    def job():
        wide = {"generator": lambda: mlp(LATENT, 600, 600, WIDTH)}
        for make, overlap, expected in [({}, None, False), (wide, None, True), (wide, False, False)]:
            config = {"zero_optimization": {"overlap_comm": overlap}}
            zero, model = shard(2, lambda make=make: Pair(*(each() for each in make.values())), deepspeed_config=config)
            with late_gathers() as unfinished:
                train(zero, model, count=1)
                assert bool(unfinished) == expected
                zero.close()

    ranks(2).run(job)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def on_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results


def in_a_forked_child(network):
    read, write = os.pipe()
    if not (child := os.fork()):
        os.write(write, pickle.dumps([p.tolist() for p in network.parameters()]))
        os._exit(0)
    os.waitpid(child, 0)
    with open(read, "rb") as source, open(write, "wb"):
        return pickle.load(source)


def with_func_grad(network):
    def loss(params):
        return torch.func.functional_call(network, params, torch.ones(LATENT)).square().sum()

    return torch.func.grad(loss)(dict(network.named_parameters()))


def in_inference_mode(network):
    with torch.inference_mode():
        return network(torch.ones(LATENT)).clone()


READS = {
    "state_dict": lambda network: {key: value.clone() for key, value in network.state_dict().items()},
    "data": lambda network: [p.data.clone() for p in network.parameters()],
    "foreach": lambda network: torch._foreach_mul(list(network.parameters()), 2),
    "keyword": lambda network: [torch.add(torch.ones(()), other=p) for p in network.parameters()],
    "to_vector": lambda network: nn.utils.parameters_to_vector(network.parameters()),
    "tolist": lambda network: [p.tolist() for p in network.parameters()],
    "deepcopy": lambda network: list(copy.deepcopy(network).parameters()),
    "torch.save": lambda network: list(saved_and_loaded(network).parameters()),
    "to": lambda network: list(copy.deepcopy(network.to("cpu")).parameters()),
    "undispatched": lambda network: [torch.tensor(layer.weight) for layer in network[::2]],
    "new parameter": lambda network: nn.Parameter(next(network.parameters())).clone(),
    "forward": lambda network: network[0].forward(torch.ones(LATENT)),
    "torch.func": with_func_grad,
    "inference_mode": in_inference_mode,
    "thread": lambda network: on_a_thread(lambda: [p.clone() for p in network.parameters()]),
    "fork": in_a_forked_child,
}


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:This process")
def test_any_read_after_a_step_gets_the_new_weights(ranks):
    def loop(run, model, index, real, z):
        step_generator(run, model, z)
        name = list(READS)[index]
        assert isinstance(run, Plain) or all(type(p) is ArrivingParameter for p in model.generator.parameters())
        with torch.no_grad():
            return {name: READS[name](model.generator)}

    ranks(2).run(check_late, 2, loop, count=len(READS))


def test_a_pickled_network_needs_nothing_of_gan_zero(ranks):
    def job():
        zero, model = shard(2, deepspeed_config=OVERLAP)
        train(zero, model, count=1)
        assert b"gan_zero" not in pickle.dumps(model.generator)
        zero.close()

    ranks(2).run(job)


@torch.no_grad()
def clamp(network):
    for p in network.parameters():
        p.clamp_(-0.3, 0.3)


def assign(network):
    for p in network.parameters():
        p.data = torch.full(p.shape, 0.1)


@torch.no_grad()
def set_(network):
    for p in network.parameters():
        p.set_(torch.full(p.shape, 0.1))


def load(network):
    network.load_state_dict({name: torch.full(p.shape, 0.1) for name, p in network.named_parameters()})


@pytest.mark.parametrize("edit", [clamp, assign, set_, load])
def test_an_edit_after_a_step_is_not_overwritten(ranks, edit):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        if index % 2:
            edit(model.generator)

    ranks(2).run(check_late, 2, loop)


@pytest.mark.parametrize("take", [lambda p: p.data, lambda p: p.detach().numpy(), lambda p: p.detach().view(-1)[1:]])
def test_a_weight_whose_data_is_held_is_waited_for_at_once(ranks, take):
    def loop(run, model, index, real, z):
        held = [take(p) for p in model.generator.parameters()]
        step_generator(run, model, z)
        return [each.tolist() for each in held]

    ranks(2).run(check_late, 2, loop)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
def test_a_scripted_copy_gets_the_new_weights(ranks):
    def loop(run, model, index, real, z):
        scripted = torch.jit.trace(model.generator, z)
        step_generator(run, model, z)
        return scripted(z)

    ranks(2).run(check_late, 2, loop)


def test_a_read_that_bypasses_both_the_module_and_the_class_is_refused(ranks):
    def job():
        zero, model = shard(2, deepspeed_config=OVERLAP)
        train(zero, model, count=1)
        with pytest.raises(RuntimeError, match=r"still gathering generator.0.weight.*p.detach\(\).*overlap_comm"):
            torch.tensor(next(model.generator.parameters()))
        zero.close()

    ranks(2).run(job)


def test_the_average_waits_only_for_its_first_update(ranks):
    def job():
        zero, model = shard(2, deepspeed_config=OVERLAP)
        average, (plain_model, optimizers) = zero.ema("generator", decay=0.0), build()
        with late_gathers() as unfinished:
            train(zero, model, count=1)
            average.update()
            train(zero, model, count=1)
            before = list(unfinished)
            average.update()
            assert unfinished == before != []
            for _ in range(2):
                train(Plain(plain_model, optimizers), plain_model, count=1)
            with average.applied():
                assert_same(list(model.generator.parameters()), list(plain_model.generator.parameters()))
            assert_same_weights(model, plain_model)
            zero.close()

    ranks(2).run(job)


def test_an_average_of_weights_in_another_memory_format(ranks):
    def transposed():
        pair = Pair()
        for layer in pair.generator[::2]:
            layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T)
        return pair

    def job():
        (zero, model), (plain_model, optimizers) = shard(2, transposed, deepspeed_config=OVERLAP), build(transposed)
        average = zero.ema("generator", decay=0.5)
        expected = [p.detach().clone() for p in plain_model.generator.parameters()]
        with late_gathers():
            for _ in range(3):
                train(zero, model, count=1)
                average.update()
                train(Plain(plain_model, optimizers), plain_model, count=1)
                torch._foreach_lerp_(expected, [p.detach() for p in plain_model.generator.parameters()], 0.5)
            with average.applied():
                assert_same([p.detach() for p in model.generator.parameters()], expected)
            zero.close()

    ranks(2).run(job)


def test_saving_and_loading_right_after_a_step(ranks, tmp_path):
    def job():
        (zero, model), (plain_model, optimizers) = shard(2, deepspeed_config=OVERLAP), build()
        train(Plain(plain_model, optimizers), plain_model, count=2)
        with late_gathers():
            train(zero, model, count=2)
            zero.save(tmp_path / "saved")
            train(zero, model, count=1)
            zero.load(tmp_path / "saved")
            assert_same_weights(model, plain_model)
            zero.close()

    ranks(2).run(job)


def test_a_model_that_is_dropped_with_gathers_under_way_is_freed(ranks):
    def job():
        zero, model = shard(2, deepspeed_config=OVERLAP)
        train(zero, model, count=1)
        reference = weakref.ref(next(model.generator.parameters()))
        del zero, model
        gc.collect()  # The engine, and then the parameters that it held.
        gc.collect()
        assert reference() is None

    ranks(2).run(job)


@every_device
def test_the_gathers_are_finished_before_the_process_group_is_destroyed(ranks, device):
    def job():
        plain_model, optimizers = build(device=device)
        train(Plain(plain_model, optimizers), plain_model, count=1, device=device)
        zero, model = shard(2, device=device, deepspeed_config=OVERLAP)
        train(zero, model, count=1, device=device)
        dist.destroy_process_group()
        assert all(type(p) is nn.Parameter for p in model.parameters())
        assert_same(list(model.parameters()), list(plain_model.parameters()))

    ranks.on(device, 2).run(job, disposable=True)


@pytest.mark.slow
def test_code_that_is_compiled_late_is_compiled_once(ranks):
    def job():
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        torch.compiler.reset()
        compiled = torch.compile(lambda network, z: network(z), backend=backend, fullgraph=True)

        def loop(run, model, index, real, z):
            alternate(run, model, index, real, z)
            return compiled(model.generator, z) if index else None

        check_late(2, loop)
        assert len(graphs) == 1

    ranks(2).run(job)


class Residual(nn.Linear):
    def forward(self, x):
        return x + nn.functional.linear(x, self.weight, self.bias).tanh()


@pytest.mark.slow
def test_repeated_blocks_are_compiled_once(ranks):
    def job():
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        def make():
            blocks = [Residual(WIDTH, WIDTH) for _ in range(4)]
            for block in blocks:
                block.compile(backend=backend, fullgraph=True)
            return Pair(nn.Sequential(nn.Linear(LATENT, WIDTH), *blocks))

        torch.compiler.reset()
        check_late(2, lambda run, model, index, real, z: step_generator(run, model, z), model=make, count=3)
        assert len(graphs) == 1

    ranks(2).run(job)


class NeedsWholes(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params := list(params), {})
        self.kept = params

    @torch.no_grad()
    def step(self):
        for p in self.kept:
            if p.grad is not None:
                p.sub_(p.grad, alpha=0.1)


@pytest.mark.filterwarnings("ignore:.*needs whole tensors")
def test_a_step_that_writes_nothing(ranks):
    def loop(run, model, index, real, z):
        model.zero_grad()
        run.optimizers["generator"].step()
        alternate(run, model, index, real, z)

    ranks(2).run(check_late, 2, loop, optimizers=both(NeedsWholes), count=2)


@pytest.mark.gpu
@pytest.mark.parametrize("stream", [torch.cuda.Stream, torch.Stream])
def test_layers_of_one_bucket_on_several_streams(ranks, stream):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        main, sides, results = torch.cuda.current_stream(), [stream(device=z.device) for _ in range(2)], []
        for side in sides:
            side.wait_stream(main)
        for side in sides:
            with side, torch.no_grad():
                results.append(model.generator(z))
        for side in sides:
            torch.accelerator.current_stream().wait_stream(side)
        return results

    ranks.on("cuda", 2).run(check, 2, loop, device="cuda", deepspeed_config=OVERLAP)


@pytest.mark.gpu
def test_a_copy_on_a_stream_that_has_waited_for_the_step(ranks):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        state = model.state_dict()
        with torch.cuda.stream(side):
            copies = [value.clone() for value in state.values()]
        torch.cuda.current_stream().wait_stream(side)
        return copies

    ranks.on("cuda", 2).run(check, 2, loop, device="cuda", deepspeed_config=OVERLAP)


@pytest.mark.gpu
def test_a_graph_of_the_users_own(ranks):
    def loop(run, model, index, real, z):
        alternate(run, model, index, real, z)
        if index == 1:
            model.graph, model.z = torch.cuda.CUDAGraph(), z
            with torch.cuda.graph(model.graph), torch.no_grad():
                model.sample = model.generator(z)
        if index >= 1:
            model.graph.replay()
            return model.sample.clone()
        return None

    ranks.on("cuda", 2).run(check, 2, loop, device="cuda", deepspeed_config=OVERLAP)
