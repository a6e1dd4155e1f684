"""Seeded random programs of backward, zero_grad, freeze, clip, step and more, run by gan_zero and by plain torch.

Their forwards take views of weights, and use checkpointing and autocast. Each rank's batch has a length of its own.
"""

import copy
import functools
import random

import pytest
import torch
from parity import assert_same, assert_same_optimizer, assert_same_weights, build, every_stage, shard
from plain_torch import WIDTH, Plain, adam, average_gradients, batches, mlp, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

PLAYERS = ("a", "b", "c")
LENGTH = 60
ROWS = 11  # Of the largest batch. It then has as many elements as a weight.


class Block(nn.Module):
    """Two layers and a constant. `view` takes rows of the constant, and `call` runs the layers."""

    def __init__(self, *sizes):
        super().__init__()
        self.layers, self.constant = mlp(*sizes), nn.Parameter(torch.randn(ROWS, WIDTH) / 2)

    def forward(self, x, view, call):
        return call(lambda x, rows: self.layers(x * rows) + self.constant[0] * x, x, view(self.constant, len(x)))


VIEWS = (
    lambda constant, rows: constant[:rows],
    lambda constant, rows: constant[:1].expand(rows, -1),
    lambda constant, rows: constant[:1].expand(rows, -1).contiguous(),  # A view for one row, and else a copy.
    lambda constant, rows: constant.t()[:, :rows].t().detach(),
)
CALLS = (
    lambda function, *inputs: function(*inputs),
    lambda *call: checkpoint(*call, use_reentrant=False),
    lambda *call: checkpoint(*call, use_reentrant=True),
)


def model():
    return nn.ModuleDict({name: nn.ModuleList(Block(WIDTH, ROWS, WIDTH) for _ in range(2)) for name in PLAYERS})


def optimizers(model):
    makers = {"a": adam, "b": sgd, "c": lambda params: adam(params, weight_decay=0.1, amsgrad=True)}
    return {name: makers[name](model[name].parameters()) for name in PLAYERS}


class Tuned(torch.optim.SGD):
    """It stops being elementwise at its third step, and has a method that rewrites the weights."""

    def step(self):
        group = self.param_groups[0]
        group["steps"] = group.get("steps", 0) + 1
        for p in group["params"] if group["steps"] > 2 else ():
            if p.grad is not None:
                p.grad.div_(1 + p.grad.norm())
        super().step()

    @torch.no_grad()
    def rewind(self):
        for p in self.param_groups[0]["params"]:
            if (momentum := self.state[p].get("momentum_buffer")) is not None:
                p.add_(momentum, alpha=0.05)


def replace(run, network, name, shared):
    make = shared.choice([adam, sgd, torch.optim.Adafactor, lambda params: Tuned(params, 0.05, momentum=0.5)])
    run.optimizers[name] = make(network.parameters())


def grow(run, network, name, shared):
    torch.manual_seed(shared.randrange(100))
    network.append(added := Block(WIDTH, WIDTH))
    run.optimizers[name].add_param_group({"params": added.parameters()})


def assign(run, network, name, shared):
    for p in shared.sample(list(network.parameters()), 2):
        p.data = 0.9 * p.data.t().contiguous().t()


def reload(run, network, name, shared):
    network.load_state_dict({key: 0.9 * value for key, value in network.state_dict().items()})
    run.optimizers[name].load_state_dict(copy.deepcopy(run.optimizers[name].state_dict()))


def rewind(run, network, name, shared):
    if isinstance(run.optimizers[name], Tuned):
        run.optimizers[name].rewind()


RARE = {change.__name__: change for change in (replace, grow, assign, reload, rewind)}


def backward(run, model, loss, *, is_bare, **options):
    if not is_bare:
        run.backward(loss, **options)
    else:
        loss.backward(**options)
        if isinstance(run, Plain):
            average_gradients(model)


def execute(run, model, seed, rank_salt):
    """`rank_salt` makes each rank go through other networks."""
    shared, own = random.Random(seed), random.Random(f"{seed}/{rank_salt}")
    lengths = random.Random(f"{seed}/{torch.distributed.get_rank()}/rows")
    stepped, observed = set(), []
    for real, _ in batches(LENGTH, ROWS):
        name = shared.choice(PLAYERS)
        optimizer, params = run.optimizers[name], list(model[name].parameters())
        action = shared.choice(
            ["backward"] * 4 + ["step"] * 3 + ["zero", "freeze", "clip", "read"] + [*RARE, "replace"]
        )
        if action in RARE:
            RARE[action](run, model[name], name, shared)
        elif action == "zero" or (name in stepped and action in ("step", "clip", "read")):
            shared.choice([optimizer, model[name]]).zero_grad(set_to_none=shared.random() < 0.7)
            stepped.discard(name)
        elif action == "backward":
            x = real[: lengths.choice([1, 4, WIDTH, ROWS])].requires_grad_()
            with torch.autocast("cpu", torch.float16, enabled=shared.random() < 0.3, cache_enabled=False):
                for _ in range(own.randint(1, 3)):
                    block = own.choice(model[own.choice(PLAYERS)])
                    x = own.choice(CALLS)(functools.partial(block, view=own.choice(VIEWS), call=own.choice(CALLS)), x)
            is_bare = rank_salt is None and shared.random() < 0.4  # It must reach a parameter on all ranks or none.
            backward(run, model, x.square().mean(), is_bare=is_bare, retain_graph=True)
            if shared.random() < 0.3:
                run.backward(x.mean())
        elif action == "step":
            optimizer.step()
            stepped.add(name)
            if shared.random() < 0.6:
                optimizer.zero_grad()
                stepped.discard(name)
        elif action == "freeze":
            for p in shared.sample(params, 3):
                p.requires_grad_(not p.requires_grad)
        elif action == "clip":
            observed.append(torch.nn.utils.clip_grad_norm_(params, 0.1))
        elif (p := shared.choice(params)).grad is not None:
            observed.append(p.grad.clone())
    return observed


@every_stage
@pytest.mark.parametrize("size", [1, 2, 3])
def test_random_programs_equal_plain_torch(ranks, size, stage):
    def job():
        for seed in range(10 * size + stage, 160, 40):
            salt = torch.distributed.get_rank() if stage < 3 and seed % 80 < 40 else None
            plain_model, plain_optimizers = build(model, optimizers)
            expected = execute(Plain(plain_model, plain_optimizers), plain_model, seed, salt)
            zero, sharded = shard(stage, model, optimizers)
            assert_same(execute(zero, sharded, seed, salt), expected)
            assert_same_weights(sharded, plain_model)
            for name in PLAYERS:
                assert_same_optimizer(zero.optimizers[name], plain_optimizers[name])

    ranks(size).run(job, timeout=120)
