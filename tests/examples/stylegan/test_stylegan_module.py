"""The Lightning module against the paper's training loop in plain torch."""

import copy
import itertools
from dataclasses import asdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from stylegan2.config import read_preset, resolve
from stylegan2.data import Batch, open_dataset, training_loader
from stylegan2.hardware import Hardware
from stylegan2.module import StyleGAN, build_schedule, generator_ema
from stylegan2.ops import use_backend
from stylegan2.training import STAGE_3, build_module, build_trainer, fit

from gan_zero import Schedule, full_state_dict

pytestmark = pytest.mark.slow

ITERATIONS = 17  # through the second R1 phase
SMALL = {"latent_dim": 4, "channel_base": 32, "channel_max": 4, "image_channels": 1, "label_dim": 10, "batch": 8}
ADAPTIVE = {"aug": "ada", "p": 0.3, "ada_kimg": 0.32, "target": 0.1, "gamma": 3.0, "ema_kimg": 0.004}


def small_config(ranks=1, **changes):
    return resolve(read_preset("tiny"), resolution=8, ranks=ranks, **{**SMALL, **ADAPTIVE, **changes})


def averaged(tensor):
    dist.all_reduce(tensor)
    return tensor.div_(dist.get_world_size())


def train_plainly(module, dataset, random_state):
    """Two Adams and data parallelism by hand. Only the losses come from the module."""
    config, generator, discriminator = module.config, module.generator, module.discriminator
    average = copy.deepcopy(generator)
    adam_g = torch.optim.Adam(generator.parameters(), config.lr * 0.8, (0.0, 0.99**0.8), fused=True)
    adam_d = torch.optim.Adam(discriminator.parameters(), config.lr * 16 / 17, (0.0, 0.99 ** (16 / 17)), fused=True)
    phases = [
        (module.generator_loss, generator, adam_g, 1, 1),
        (module.path_length_loss, generator, adam_g, 4, config.path_length_weight),
        (module.discriminator_loss, discriminator, adam_d, 1, 1),
        (module.r1_loss, discriminator, adam_d, 16, config.gamma),
    ]
    real_logits = []
    loader = training_loader(dataset, batch=8, rank=dist.get_rank(), ranks=dist.get_world_size())
    torch.set_rng_state(random_state)
    for iteration, batch in enumerate(itertools.islice(loader, ITERATIONS)):
        if iteration and iteration % 4 == 0:
            sign = averaged(torch.cat(real_logits).sign().mean())
            module.augment.p.copy_((module.augment.p + (sign - config.target).sign() * 8 * 4 / 320).clamp(0, 1))
            real_logits.clear(), module.real_signs.zero_()
            averaged(module.path_length_mean), averaged(generator.mapping.w_avg)
        for loss, network, adam, every, weight in phases:
            if iteration % every or not weight:
                continue
            module.requires_grad_(False), network.requires_grad_(True), adam.zero_grad()
            outputs = []
            with discriminator.register_forward_hook(lambda *call, outputs=outputs: outputs.append(call[2].detach())):
                (loss(batch) * every * weight).backward()
            real_logits += outputs[-1:] if network is discriminator else []
            for parameter in network.parameters():
                averaged(parameter.grad)
            adam.step()
        half_life = min(config.ema_kimg * 1000, 0.05 * iteration * 8)
        with torch.no_grad():
            for mean, live in zip(average.parameters(), generator.parameters(), strict=True):
                mean.lerp_(live, 1 - 0.5 ** (8 / max(half_life, 1e-8)))
    return module.state_dict(), {name: each.detach() for name, each in average.named_parameters()}


# These networks are so small that the example's own threshold would leave every tensor whole.
@mock.patch.dict(STAGE_3["zero_optimization"], stage3_param_persistence_threshold=8)
def train_both_ways(stage, changes):
    hardware = Hardware(devices=dist.get_world_size(), stage=stage)
    config, dataset = small_config(hardware.ranks, **changes), open_dataset("digits", resolution=8, labels="file")
    module, ema, seen = build_module(config, hardware), generator_ema(config), {}

    def keep_average():
        with ema.applied():
            seen["average"] = {name: each.detach().clone() for name, each in module.generator.named_parameters()}

    module.on_train_start = lambda: seen.update(random_state=torch.get_rng_state())
    module.on_train_end = keep_average
    fit(
        build_trainer(hardware, iterations=ITERATIONS, callbacks=[ema], enable_progress_bar=False),
        module,
        dataset,
        hardware,
    )
    actual = full_state_dict(module), seen["average"]
    expected = train_plainly(build_module(config, hardware), dataset, seen["random_state"])
    return actual, expected, module.augment.p.item(), seen["random_state"]


@pytest.mark.parametrize(("stage", "changes"), [(1, {"path_length_weight": 0.0, "gamma": 0.0}), (3, {})])
def test_sharded_training_is_the_papers_loop(ranks, stage, changes):
    (actual, expected, p, random_state), (_, _, other_p, other_state) = ranks(2).run(
        train_both_ways, stage, changes, timeout=180
    )
    torch.testing.assert_close(actual, expected)
    assert p == other_p
    assert not torch.equal(random_state, other_state)


@pytest.mark.parametrize(("start", "sign", "end"), [(0.3, 1, 0.4), (0.3, -1, 0.2), (0.95, 1, 1), (0.05, -1, 0)])
def test_p_follows_overfitting_and_stays_a_probability(ranks, start, sign, end):
    def train():
        config, hardware = small_config(p=start), Hardware()
        module = build_module(config, hardware)
        module.discriminator.register_forward_hook(lambda _, inputs, logits: logits + 1000 * sign)
        trainer = build_trainer(hardware, iterations=5, callbacks=[], enable_progress_bar=False)
        fit(trainer, module, open_dataset("digits", resolution=8, labels="file"), hardware)
        return module.augment.p.item()

    assert ranks(1).run(train, timeout=120) == [pytest.approx(end)]


def test_only_first_order_phases_are_compiled_and_all_are_graphed():
    phases = build_schedule(small_config(micro_batch=4), compiled=True, graphed=True)["phases"]
    assert [phase["name"] for phase in phases if phase.get("compile")] == ["generator", "discriminator"]
    assert [(phase["cuda_graph"], phase["micro_batches"]) for phase in phases] == [(True, 2)] * 4
    schedule = Schedule.load(build_schedule(small_config()))
    assert [phase.name for phase in schedule.due(0)] == ["generator", "path_length", "discriminator", "r1"]


def blank_batch(device):
    return Batch(torch.zeros(4, 1, 8, 8, dtype=torch.uint8, device=device), *torch.ones(4, 4, 10, device=device))


@pytest.mark.parametrize("phase", ["generator", "path_length", "discriminator", "r1"])
def test_no_phase_reads_a_value_back(phase):
    """Meta tensors have no values, so a read raises, as it would while a CUDA graph is captured."""
    module = StyleGAN(asdict(small_config(precision="bf16"))).to("meta")
    getattr(module, f"{phase}_loss")(blank_batch("meta")).backward()
    player = module.generator if phase in ("generator", "path_length") else module.discriminator
    assert all(parameter.grad is not None for parameter in player.parameters())


def test_the_largest_phase_compiles_to_one_graph_around_the_kernel():
    pytest.importorskip("triton")
    module, graphs = StyleGAN(asdict(small_config())).to("meta"), []
    with use_backend("fast"):
        torch.compile(
            module.discriminator_loss, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
        )(blank_batch("meta"))
    assert len(graphs) == 1
    assert "stylegan2.fir" in graphs[0].code
