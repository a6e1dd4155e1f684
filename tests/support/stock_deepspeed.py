"""Runs of stock DeepSpeed that leave a checkpoint. Nothing here imports gan_zero. Call them on disposable ranks."""

import logging

import torch
from plain_torch import LATENT, WIDTH, Pair, adam, batches, d_loss, g_loss, mlp
from torch import nn

PLAYERS = ("generator", "discriminator")


def build(seed=0):
    """With buffers, a tied weight, a frozen network, and tensors that have fewer elements than there are ranks."""
    torch.manual_seed(seed)
    generator = nn.Sequential(mlp(LATENT, 7, 7, 7, WIDTH), nn.BatchNorm1d(WIDTH))
    generator[0][4].weight = generator[0][2].weight
    return Pair(generator, teacher=mlp(WIDTH, 5, 2).requires_grad_(False))


def groups_of(model, player):
    matrices, vectors = ([p for p in getattr(model, player).parameters() if p.dim() == rank] for rank in (2, 1))
    lr = {"generator": 0.01, "discriminator": 0.02}[player]
    return [{"params": matrices, "lr": lr, "weight_decay": 0.1}, {"params": vectors, "lr": lr / 2}]


def merged_adam(model):
    return adam([group for player in PLAYERS for group in groups_of(model, player)])


def turns(model, count=2, dtype=torch.float32):
    """Each turn's player and loss, with the other network frozen."""
    for real, z in batches(count):
        real, z = real.to(dtype), z.to(dtype)
        for player in reversed(PLAYERS):
            for name in PLAYERS:
                getattr(model, name).requires_grad_(name == player)
            fake = model.generator(z)
            yield player, g_loss(model, fake) if player == "generator" else d_loss(model, real, fake)


def config(stage, zero=(), **others):
    zero = {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0, **dict(zero)}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
        **others,
    }


def start():
    import deepspeed

    deepspeed.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True  # Slow on most CPUs, but right.
    deepspeed.init_distributed("gloo", dist_init_required=False)
    return deepspeed


def step(engine, loss):
    engine.optimizer.clear_backward_seen_flag()  # What `engine.forward` would do; a loss calls two networks.
    engine.backward(loss)
    engine.step()


def held(model, engines, slots=("exp_avg", "exp_avg_sq")):
    """The whole weights and optimizer state, as the live engines give them."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    for engine in engines:  # It links parameters to their state after the first group's step, when no other has any.
        getattr(engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
    weights, moments = {name: buffer.clone() for name, buffer in model.named_buffers()}, {}
    for name, param in model.named_parameters(remove_duplicate=False):
        if name.startswith(PLAYERS):
            weights[name] = safe_get_full_fp32_param(param.requires_grad_()).clone()
            moments[name] = {slot: safe_get_full_optimizer_state(param, slot).clone() for slot in slots}
        else:
            with deepspeed.zero.GatheredParameters([param]):
                weights[name] = param.detach().clone()
    return weights, moments


def one_engine(
    folder, settings, make_optimizer=merged_adam, slots=("exp_avg", "exp_avg_sq"), client_state=(), wrapper=None
):
    model = build().to(torch.bfloat16 if "bf16" in settings else torch.float16 if "fp16" in settings else torch.float32)
    optimizer = make_optimizer(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    outer = nn.ModuleDict({wrapper: model}) if wrapper else model
    engine = start().initialize(model=outer, optimizer=optimizer, lr_scheduler=scheduler, config=settings)[0]
    for _, loss in turns(model, dtype=next(model.parameters()).dtype):
        step(engine, loss)
    engine.save_checkpoint(folder, client_state={"epoch": 7, **dict(client_state)})  # The discriminator is frozen now.
    return held(model, [engine], slots)


def two_saves(folder, settings, seed):
    """Tags "1" and "2", after so many iterations."""
    model = build(seed).to(torch.bfloat16 if "bf16" in settings else torch.float32)
    engine = start().initialize(model=model, optimizer=merged_adam(model), config=settings)[0]
    for tag in ("1", "2"):
        for _, loss in turns(model, 1, next(model.parameters()).dtype):
            step(engine, loss)
        engine.save_checkpoint(folder, tag)


def two_engines(folder, stages):
    model, engines = build(), {}
    del model.teacher
    for player, stage in zip(PLAYERS, stages, strict=True):
        network, optimizer = getattr(model, player), adam(groups_of(model, player))
        engines[player] = start().initialize(model=network, optimizer=optimizer, config=config(stage))[0]
    for player, loss in turns(model):
        step(engines[player], loss)
    for player, engine in engines.items():
        engine.save_checkpoint(folder / player, client_state={"of": player})
    return held(model, engines.values())
