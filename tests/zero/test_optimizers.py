import copy
import functools
import warnings

import pytest
from parity import SMALL, assert_same_optimizer, assert_same_weights, build, check, every_stage, train
from plain_torch import Plain, adam, alternate, batches, sgd
from torch import optim
from torch.optim import lr_scheduler

import gan_zero

ELEMENTWISE = {
    "Adadelta": {"lr": 1.0, "weight_decay": 0.1, "eps": 1e-4},
    "Adagrad": {"lr": 0.05, "lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "Adam": {"lr": 1e-2, "eps": 1e-3, "amsgrad": True, "foreach": True},
    "AdamW": {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1, "fused": True},
    "Adamax": {"lr": 1e-2, "eps": 1e-3},
    "ASGD": {"lr": 0.05, "t0": 2},
    "NAdam": {"lr": 1e-2, "eps": 1e-3},
    "RAdam": {"lr": 1e-2, "eps": 1e-3},
    "RMSprop": {"lr": 1e-3, "eps": 1e-3, "momentum": 0.5, "centered": True},
    "Rprop": {"lr": 1e-2},
    "SGD": {"lr": 0.05, "momentum": 0.9, "nesterov": True, "maximize": True},
}
OTHERS = {"Adafactor", "LBFGS", "Muon", "SparseAdam"}


def for_both(make):
    return lambda model: {name: make(network.parameters()) for name, network in model.named_children()}


def test_every_torch_optimizer_is_accounted_for():
    classes = {
        name for name, cls in vars(optim).items() if isinstance(cls, type) and optim.Optimizer in cls.__mro__[1:]
    }
    assert classes == ELEMENTWISE.keys() | OTHERS


@every_stage
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_optimizers(ranks, stage, name):
    ranks(2).run(
        check, stage, optimizers=for_both(functools.partial(getattr(optim, name), **ELEMENTWISE[name])), count=7
    )


SCHEDULERS = {
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 3),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.8),
    "PolynomialLR": lambda o: lr_scheduler.PolynomialLR(o, 6),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 4, 1e-3),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 1e-3, 0.05, 2),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=8),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.ConstantLR(o)], [2]),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(o, 0.9)]),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
}


@every_stage
def test_stock_schedulers(ranks, stage):
    def job(name):
        def optimizers(model):
            made = {
                "generator": adam(model.generator.parameters()),
                "discriminator": sgd(model.discriminator.parameters()),
            }
            made["generator"].scheduler = SCHEDULERS[name](made["generator"])  # Built before sharding.
            return made

        def loop(run, model, index, real, z):
            if index == 0:
                run.optimizers["discriminator"].scheduler = SCHEDULERS[name](run.optimizers["discriminator"])
            alternate(run, model, index, real, z)
            with warnings.catch_warnings(action="error"):
                for optimizer in run.optimizers.values():
                    optimizer.scheduler.step(*([index] if name == "ReduceLROnPlateau" else []))

        check(stage, loop, optimizers=optimizers, count=4)

    ranks(2).run(lambda: [job(name) for name in SCHEDULERS], timeout=120)


@every_stage
def test_hyperparameters_and_state_rewritten_during_training(ranks, stage):
    def optimizers(model):
        first, *rest = model.generator.parameters()
        groups = [{"params": [first], "lr": 1e-3, "weight_decay": 0.1}, {"params": rest}, {"params": []}]
        return {"generator": adam(groups), "discriminator": sgd(model.discriminator.parameters(), momentum=0)}

    def loop(run, model, index, real, z):
        run.optimizers["generator"].param_groups[1].update(lr=0.01 * (index + 1), betas=(0.1 * index, 0.9))
        run.optimizers["discriminator"].param_groups[0]["momentum"] = 0.2 * index
        if index == 3:
            run.optimizers["generator"].state.clear()
        alternate(run, model, index, real, z)

    ranks(2).run(check, stage, loop, optimizers=optimizers)


@every_stage
def test_optimizer_state_dict_goes_both_ways(ranks, stage):
    def job():
        plain_model, optimizers = build()
        plain = Plain(plain_model, optimizers)
        train(plain, plain_model, count=2)
        model, fresh = build()
        model.load_state_dict(plain_model.state_dict())
        fresh["generator"].load_state_dict(copy.deepcopy(optimizers["generator"].state_dict()))  # Before sharding.
        zero = gan_zero.GANZero(model, fresh, stage=stage)
        zero.optimizers["discriminator"].load_state_dict(optimizers["discriminator"].state_dict())
        train(plain, plain_model, count=2)
        train(zero, model, count=2)
        assert_same_weights(model, plain_model)
        for name, optimizer in optimizers.items():
            assert_same_optimizer(zero.optimizers[name], optimizer)

    ranks(3).run(job)


def test_the_same_optimizers_go_on_at_another_stage(ranks):
    def job():
        plain_model, plain_optimizers = build()
        model, optimizers = build()
        for stage in (2, 3, 3, 0, 1):
            train(Plain(plain_model, plain_optimizers), plain_model, count=1)
            train(gan_zero.GANZero(model, optimizers, stage=stage, deepspeed_config=SMALL), model, count=1)
        assert_same_weights(model, plain_model)
        assert_same_optimizer(optimizers["generator"], plain_optimizers["generator"])

    ranks(2).run(job)


@every_stage
def test_players_are_the_users_own_optimizers(ranks, stage):
    def job():
        from deepspeed import DeepSpeedEngine

        model, optimizers = build()
        zero = gan_zero.GANZero(model, optimizers, stage=stage)
        assert zero.optimizers == optimizers
        assert isinstance(optimizers["generator"], optim.Adam)
        assert isinstance(zero.engine, DeepSpeedEngine)
        assert zero.engine.zero_optimization_stage() == stage
        assert [group["player"] for group in zero.engine.basic_optimizer.param_groups] == list(optimizers)

        seen = []
        optimizers["generator"].register_step_pre_hook(lambda o, *_: seen.append(o.param_groups[0]["params"][0]))
        alternate(zero, model, 0, *batches()[0])
        assert len(seen) == 1
        assert seen[0] is model.generator[0].weight
        with pytest.raises(RuntimeError, match=r"zero\.optimizers\[player\]\.step"):
            zero.engine.step()

    ranks(2).run(job)
