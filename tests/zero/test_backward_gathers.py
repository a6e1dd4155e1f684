"""Stage 3: what a backward gathers is the same on all ranks, and in a forward and its recomputation."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity import SMALL, assert_same, assert_same_weights, build, check, every_device, shard
from plain_torch import LATENT, WIDTH, Pair, Plain, alternate, batches, g_loss, mlp, update
from stage3_meters import sizes, watching_agreements, watching_gathers
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gan_zero

# Nothing stays whole and nothing is gathered ahead, so every difference between the ranks is a gather.
BARE = sizes(0, prefetch_bucket_size=0, max_reuse_distance=0)


def selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


def on_cpu(function, *inputs):
    with torch.autograd.graph.save_on_cpu():
        return function(*inputs)


CALLS = {
    "plain": lambda function, *inputs: function(*inputs),
    "checkpoint": lambda *call: checkpoint(*call, use_reentrant=False),
    "reentrant": lambda *call: checkpoint(*call, use_reentrant=True),
    "nested": lambda *call: checkpoint(CALLS["checkpoint"], *call, use_reentrant=False),
    "selective": lambda *call: checkpoint(*call, use_reentrant=False, context_fn=selective),
    "on_cpu": on_cpu,
}


class Constant(nn.Module):
    """Views of its weight enter a block: as an input, in a closure, and as the parameter itself."""

    def __init__(self, call):
        super().__init__()
        self.call, self.constant = call, nn.Parameter(torch.randn(WIDTH, WIDTH) / 2)
        self.layer, self.style = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def block(self, x, w):
        return (self.layer(x) * self.style(w)).tanh()

    def forward(self, x):
        x, row = x.tanh(), self.constant.detach()[1]
        x = self.call(self.block, self.constant[:1].expand(len(x), -1), x)
        x = self.call(lambda x: self.block(row.expand(len(x), -1), x), x)
        x = self.call(lambda weight, x: x @ self.layer(weight), self.constant, x)
        return self.call(lambda x: self.block(self.constant.t()[: len(x)], x), x)


def around(middle):
    """Both networks have it between two layers, so that it runs both trained and frozen."""
    return lambda: Pair(
        nn.Sequential(nn.Linear(LATENT, WIDTH), middle(), nn.Linear(WIDTH, WIDTH)),
        nn.Sequential(nn.Linear(WIDTH, WIDTH), middle(), nn.Linear(WIDTH, 1)),
    )


@pytest.mark.parametrize("call", CALLS)
def test_views_of_a_weight_enter_a_block(ranks, call):
    model = around(lambda: Constant(CALLS[call]))
    for config in (
        (BARE, SMALL) if call == "selective" else (BARE,)
    ):  # Prefetching gathers in one run and not the other.
        ranks(2).run(check, 3, model=model, count=3, deepspeed_config=config)


class Using(nn.Module):
    def __init__(self, use, *shape):
        super().__init__()
        self.use, self.weight, self.other = use, nn.Parameter(torch.randn(shape) / 2), nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return self.use(self, x)


def recur(self, x):
    state = x[0]
    for row in x:
        state = (F.linear(state, self.weight) * self.other + row).tanh()
    return x + state


# Each saves a view of its weight for one batch and a copy for another, or saves it more or less often.
BY_SHAPE = {
    "expanded": lambda: Using(lambda self, x: x * self.weight.expand(len(x), -1).contiguous(), 1, WIDTH),
    "cropped": lambda: Using(lambda self, x: self.weight[: len(x), : len(x)].contiguous() @ x, 6, 6),
    "heads": lambda: Using(lambda self, x: (x.view(-1, 3, 1, 3) @ self.weight).view(x.shape), 3, 3, 3),
    "branch": lambda: Using(lambda self, x: x + self.weight if len(x) == 1 else (x + self.weight).tanh(), WIDTH),
    "loop": lambda: Using(recur, WIDTH, WIDTH),
    "gru": lambda: nn.Sequential(nn.GRU(WIDTH, WIDTH), Using(lambda self, pair: pair[0] * self.weight, WIDTH)),
}


def unequal(run, model, index, real, z):
    rows = [(1, 6), (6, 2), (3, 3), (4, 1)][index][dist.get_rank()]
    alternate(run, model, index, real[:rows], z[:rows])


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("name", BY_SHAPE)
def test_what_is_saved_may_depend_on_a_ranks_batch(ranks, name):
    def job():
        check(3, unequal, around(BY_SHAPE[name]), count=4, deepspeed_config=BARE)
        if name != "branch":  # A recomputation ends at the last saved tensor, so the ranks would run different modules.
            model = around(lambda: Recomputed(nn.Linear(WIDTH, WIDTH), BY_SHAPE[name]()))
            check(3, unequal, model, count=4, deepspeed_config=BARE)

    ranks(2).run(job)


@every_device
def test_under_autocast_an_input_may_have_the_size_of_the_weight(ranks, device):
    def middle():
        convolution = nn.Conv1d(3, 6, 3, padding=1, padding_mode="reflect")  # As many elements as 6 rows have.
        return nn.Sequential(nn.Unflatten(1, (3, 3)), convolution, nn.Flatten(), nn.Linear(18, 3), mlp(3, 6, WIDTH))

    def loop(run, model, index, real, z):
        is_logging = index == 2 and dist.get_rank() == 0
        with contextlib.ExitStack() as stack:
            for layer in model.modules() if is_logging else ():
                stack.enter_context(layer.register_forward_hook(lambda *_: None))
            unequal(run, model, index, real, z)

    options = {"autocast": torch.bfloat16, "precision": "bf16-mixed", "deepspeed_config": BARE}
    ranks.on(device, 2).run(check, 3, loop, around(middle), count=4, device=device, **options)


def test_a_checkpointed_forward_inside_gathered_and_its_recomputation_outside(ranks):
    def loop(run, model, index, real, z):
        with run.phase("generator") as optimizer:
            with gan_zero.gathered(model):
                loss = g_loss(model, model.generator(z))
            run.backward(loss)
            optimizer.step()

    model = around(lambda: Recomputed(*mlp(WIDTH, WIDTH, WIDTH, WIDTH)))
    ranks(2).run(check, 3, loop, model, count=2, deepspeed_config=BARE)


def test_after_its_first_run_a_backward_gathers_only_what_was_saved_and_sends_no_message_about_it(ranks):
    def model():
        scaled = Using(lambda self, x: F.linear(x, self.weight * 0.3) * self.other, WIDTH, WIDTH)
        return Pair(nn.Sequential(nn.Embedding(4, WIDTH), scaled, nn.Linear(WIDTH, WIDTH)))

    def job():
        (plain_model, optimizers), (zero, sharded) = build(model), shard(3, model, deepspeed_config=BARE)
        tokens, messages = torch.arange(2) + dist.get_rank(), []
        for _ in range(2):
            update(Plain(plain_model, optimizers), "generator", lambda: plain_model.generator(tokens).square().mean())
            with zero.phase("generator") as optimizer:
                loss = sharded.generator(tokens).square().mean()
                sharded.discriminator(batches(1)[0][0])  # It takes the place of the last layer's weights.
                with watching_gathers() as gathers, watching_agreements() as topics:
                    zero.backward(loss)
                messages.append(len(topics))
                optimizer.step()
        assert_same_weights(sharded, plain_model)
        assert gathers == ["generator.2.weight", "generator.1.other"] and messages[1] <= min(messages[0], 1)

    ranks(2).run(job)


def test_a_weight_that_is_first_saved_in_a_later_run_is_exact_and_refuses_a_stale_backward(ranks):
    def job():
        (plain_model, optimizers), (zero, sharded), seen = build(), shard(3, deepspeed_config=BARE), []
        for run, model in ((Plain(plain_model, optimizers), plain_model), (zero, sharded)):
            for index, (_, z) in enumerate(batches(2)):
                z.requires_grad_(index > 0)  # Only then does the first layer save its weight.
                update(run, "generator", lambda model=model, z=z: g_loss(model, model.generator(z)))
            stale = model.generator[0](z).sum()
            update(run, "generator", lambda model=model, z=z: g_loss(model, model.generator(z)))
            seen.append(z.grad.clone())
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                stale.backward()
        assert_same(*seen)

    ranks(2).run(job)
