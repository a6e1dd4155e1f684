"""Blocks of many kinds, each trained with and without `recompute`, in plain torch."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from gan_zero import recompute

WIDTH = 4


class Block(nn.Module):
    """Two linear layers, and a function of the block and its input."""

    def __init__(self, function=lambda self, x: x + self.b(self.a(x).tanh()), wrap=lambda layer: layer, **more):
        super().__init__()
        self.a, self.b = wrap(nn.Linear(WIDTH, WIDTH)), wrap(nn.Linear(WIDTH, WIDTH))
        self.function, self.kept = function, []
        self.register_buffer("state", torch.rand(WIDTH))
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 3)  # No operator shows this.

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 * ctx.saved_tensors[0] ** 2  # Not the true derivative, so it shows whether it has run.


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(x, scale=2.0):
        return x + scale * torch.rand_like(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@torch.library.custom_op("recomputed_blocks::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x


square.register_autograd(
    lambda ctx, g: 2 * g * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
cube = Cube.apply


class HandWrittenSpectralNorm(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.u, self.v = (nn.Parameter(torch.randn(WIDTH), requires_grad=False) for _ in range(2))

    def forward(self, x):
        weight = self.layer.weight
        self.v.data = F.normalize(weight.data.t().mv(self.u.data), dim=0)
        self.u.data = F.normalize(weight.data.mv(self.v.data), dim=0)
        return F.linear(x, weight / self.u.dot(weight.mv(self.v)), self.layer.bias)


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(layer)


def hooked(layer):
    """A hook that both collects a feature and changes it, by an amount that differs from call to call."""
    layer.kept = []
    layer.register_forward_hook(lambda layer, args, y: (layer.kept.append(y), y * (1 + len(layer.kept) / 9))[1])
    return layer


def with_features(self, x):
    self.kept.append(hidden := self.a(x))
    F.leaky_relu_(hidden, 0.2)
    self.kept.append((hidden - self.state).square().mean())
    return self.b(hidden.sin())


def with_moving_average(self, x):
    y = self.a(x) * self.state.exp()
    self.state.data.lerp_(y.detach().flatten(0, -2).mean(0), 0.3)
    return self.b(y.tanh() + self.state.cos())


def with_spectrum(self, x):
    spectrum = torch.fft.rfft(self.a(x))
    return torch.fft.irfft(spectrum * spectrum.conj() + spectrum.conj().imag.sin()).tanh()


def with_new_buffer(self, x):
    y = (self.a(x) + self.state).tanh()
    self.state = y.detach().flatten(0, -2).mean(0)
    return y


def with_masked_weight(self, x):
    self.a.weight.data *= torch.ones(WIDTH, WIDTH).tril()
    return self.a(x).tanh()


def with_max_norm(self, x):
    with torch.no_grad():
        rows = self.a.weight.view(2, -1)
        rows.mul_(0.9).div_(rows.norm().clamp(min=1))
    return F.linear(x, self.a.weight * 2).tanh()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(x):
        x.detach().numpy()[:] *= 2
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, block):
        block.state.add_(1)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def with_slices(self, x):
    y = torch.zeros_like(x)
    y[..., :2] = self.a(x)[..., 2:].sin()
    y[..., 2:] += y[..., :2].clone().cos()
    return self.b(y).chunk(2, -1)[0].repeat(1, 1, 2)


def with_cache(self, x):
    with parametrize.cached():
        return self.a(self.a(x).tanh())


def with_foreign_kernel(self, x):
    scale, shift = torch.empty(WIDTH), torch.zeros(WIDTH)
    torch.from_dlpack(scale).numpy()[:] = shift.numpy()[:2] = random.random()
    return (self.a(x) * scale + shift).tanh()


def with_clipping_in_place(self, x):
    y = self.a(x)
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
    return self.b(y).sin()


def with_sparse(self, x):
    return torch.sparse.mm(torch.eye(15).roll(1, 0).to_sparse(), self.a(x).view(15, WIDTH)).view_as(x).tanh()


def normalised(self, x):
    return self.b(self.norm(self.a(x).transpose(1, 2)).transpose(1, 2).tanh())


def with_masks(self, x):
    padding, future = torch.arange(5) > torch.arange(3)[:, None], torch.ones(5, 5, dtype=torch.bool).triu(1)
    return x + self.c(x, x, x, key_padding_mask=padding, attn_mask=future, need_weights=False)[0]


def attention(self, x, **options):
    query, key = (layer(x).view(3, 5, 2, 2).transpose(1, 2) for layer in (self.a, self.b))
    key = key[:, :1] if options.get("enable_gqa") else key
    return F.scaled_dot_product_attention(query, key, key.sin(), **options).transpose(1, 2).reshape(x.shape)


BLOCKS = {
    "residual": Block,
    "dropout": lambda: Block(lambda self, x: F.dropout(self.b(F.dropout(self.a(x)).tanh()), 0.2)),
    "noise": lambda: Block(lambda self, x: self.b((self.a(x) + torch.randn(x.shape) * self.a.bias).tanh())),
    "rrelu": lambda: Block(lambda self, x: self.b(F.rrelu(self.a(x), training=True).sin())),
    "own generator": lambda: Block(
        lambda self, x: (self.a(x) * torch.rand(x.shape, generator=self.generator)).tanh(), generator=torch.Generator()
    ),
    "python's generator": lambda: Block(lambda self, x: random.choice([self.a, self.b])(x * random.random()).tanh()),
    "batch norm": lambda: Block(normalised, norm=nn.BatchNorm1d(WIDTH, momentum=None)),
    "instance norm": lambda: Block(normalised, norm=nn.InstanceNorm1d(WIDTH, track_running_stats=True)),
    "spectral norm": lambda: Block(wrap=parametrizations.spectral_norm),
    "old spectral norm": lambda: Block(wrap=nn.utils.spectral_norm),
    "hand-written spectral norm": lambda: Block(wrap=HandWrittenSpectralNorm),
    "weight norm": lambda: Block(wrap=parametrizations.weight_norm),
    "old weight norm": lambda: Block(wrap=old_weight_norm),
    "cached parametrization": lambda: Block(with_cache, wrap=parametrizations.weight_norm),
    "hooks": lambda: Block(wrap=hooked),
    "features": lambda: Block(with_features),
    "moving average": lambda: Block(with_moving_average),
    "conjugates": lambda: Block(with_spectrum),
    "reciprocal": lambda: Block(lambda self, x: torch.div(2, self.b(x.tanh()) + 5)),
    "new buffer": lambda: Block(with_new_buffer),
    "masked weight": lambda: Block(with_masked_weight),
    "max norm": lambda: Block(with_max_norm),
    "edits its input": lambda: Block(lambda self, x: self.a(F.leaky_relu_(x, 0.2)).sin() + x),
    "edits its result": lambda: Block(lambda self, x: F.leaky_relu_(self.b(self.a(x).sin()).add_(x), 0.2).mul(2)),
    "edits a view": lambda: Block(lambda self, x: self.b(self.a(x).sin()).mul_(0.5)),
    "clips in place": lambda: Block(with_clipping_in_place),
    "slices": lambda: Block(with_slices),
    "identity": lambda: Block(lambda self, x: x),
    "view of its input": lambda: Block(lambda self, x: x.view(15, WIDTH).view(x.shape)),
    "linear": lambda: Block(lambda self, x: self.b(self.a(x))),
    "gated": lambda: Block(lambda self, x: self.a(x) * self.b(x) / (2 + self.state)),
    "detached branch": lambda: Block(lambda self, x: self.a(x).tanh() * self.b(x).detach()),
    "indices": lambda: Block(lambda self, x: self.b.weight[self.a(x).argmax(-1)] * x.sin() * x.max().item()),
    "constant": lambda: Block(lambda self, x: (self.a(x) * torch.tensor([1.0, 2, 3, 4]).mul_(0.5)).tanh()),
    "sparse": lambda: Block(with_sparse),
    "custom function": lambda: Block(lambda self, x: self.b(cube(self.a(x).tanh()))),
    "custom identity": lambda: Block(lambda self, x: Reversed.apply(self.a(Reversed.apply(x)).tanh() + 1)),
    "custom edit": lambda: Block(lambda self, x: self.b(Doubled.apply(x.sin()).sin())),
    "custom draw": lambda: Block(lambda self, x: Noisy.apply(self.a(x)).sin()),
    "custom operator": lambda: Block(lambda self, x: self.b(square(self.a(x).tanh()))),
    "foreign kernel": lambda: Block(with_foreign_kernel),
    "checkpoint inside": lambda: Block(lambda self, x: self.b(checkpoint(self.a, x.sin(), use_reentrant=False).sin())),
    "attention": lambda: Block(attention),
    "causal attention": lambda: Block(lambda self, x: attention(self, x, is_causal=True, scale=0.3, enable_gqa=True)),
    "masked attention": lambda: Block(lambda self, x: attention(self, x, attn_mask=torch.rand(5, 5) > 0.5)),
    "attention with dropout": lambda: Block(lambda self, x: attention(self, x, dropout_p=0.3)),
    "multi-head attention": lambda: Block(with_masks, c=nn.MultiheadAttention(WIDTH, 2, batch_first=True)),
    "convolution": lambda: Block(lambda self, x: x + self.c(F.leaky_relu(self.c(x), 0.2)), c=nn.Conv1d(5, 5, 3, 1, 1)),
    "recurrent": lambda: Block(lambda self, x: self.c(x)[0], c=nn.LSTM(WIDTH, WIDTH, 2, dropout=0.3)),
    "transformer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0, activation="gelu", batch_first=True),
}  # fmt: skip


def with_gradient_hook(self, x):
    (y := self.a(x).tanh()).register_hook(lambda gradient: None if gradient is None else gradient * 3)
    return self.b(y).sin()


def with_straight_through(self, x):
    y = self.a(self.b(x).tanh())
    y.data = y.data.round()
    return y.sin()


def with_backward_hook(layer):
    layer.register_full_backward_hook(lambda layer, inputs, outputs: tuple(g if g is None else g * 2 for g in inputs))
    return layer


def with_retained_gradient(self, x):
    self.kept.append(y := self.a(x).tanh())
    y.retain_grad()
    return self.b(y)


# These keep a part of their graph, and say so.
KEPT = {
    "gradient hook": lambda: Block(with_gradient_hook),
    "backward hook": lambda: Block(wrap=with_backward_hook),
    "assigns data": lambda: Block(with_straight_through),
    "retains a gradient": lambda: Block(with_retained_gradient),
    "function with a side effect": lambda: Block(lambda self, x: Counted.apply(self.a(x).tanh(), self).sin()),
    "adds to its input": lambda: Block(lambda self, x: x.add_(self.a(x.sigmoid()))),
}


def first_order(network, x):
    return network(x * 1).square().mean()


def r1(network, x):
    (gradient,) = torch.autograd.grad(network(x * 1).sin().sum(), x, create_graph=True)
    return gradient.square().mean()


def real_and_fake(network, x):
    return r1(network, x) + first_order(network, torch.randn(x.shape))


def on_parameters(network, x):
    trained = [param for param in network.parameters() if param.requires_grad]
    gradients = torch.autograd.grad(first_order(network, x), trained, create_graph=True, allow_unused=True)
    return sum(gradient.square().sum() for gradient in gradients if gradient is not None)


def third_order(network, x):
    return torch.autograd.grad(r1(network, x), x, create_graph=True)[0].square().mean()


@pytest.fixture(autouse=True)
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def train(make_block, loss_of, choose=None, steps=2):
    """Return all that two steps leave behind. `choose` picks the modules to recompute."""
    torch.manual_seed(0)
    random.seed(0)
    network = nn.Sequential(nn.Linear(WIDTH, WIDTH), make_block(), make_block(), nn.Tanh())
    optimizer = torch.optim.SGD(network.parameters(), 0.05, momentum=0.9, weight_decay=0.1)
    lists = [module.kept for module in network.modules() if hasattr(module, "kept")]
    seen = []
    if choose:
        recompute(choose(network))
    for _ in range(steps):
        optimizer.zero_grad()
        x = torch.randn(3, 5, WIDTH, requires_grad=True)
        with sdpa_kernel(SDPBackend.MATH if not choose else [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
            loss = loss_of(network, x) + sum(feature.square().mean() for kept in lists for feature in kept)
        loss.backward()
        optimizer.step()
        seen += [loss.detach(), x.grad, [len(kept) for kept in lists]]
        for kept in lists:
            kept.clear()
    generators = [module.generator.get_state() for module in network.modules() if hasattr(module, "generator")]
    return seen, network.state_dict(), torch.get_rng_state(), random.random(), generators


def blocks(network):
    return network[1:3]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.filterwarnings("error:`recompute`")
@pytest.mark.parametrize("name", BLOCKS)
def test_training_ends_as_without(name):
    for loss in (first_order, r1, real_and_fake, on_parameters, third_order):
        if loss is third_order and name in ("batch norm", "instance norm"):  # Torch has no such derivative.
            continue
        try:
            assert_same(train(BLOCKS[name], loss, blocks), train(BLOCKS[name], loss))
        except Exception as error:
            error.add_note(loss.__name__)
            raise


@pytest.mark.parametrize("name", KEPT)
def test_what_no_replay_could_repeat_keeps_its_graph(name):
    for loss in (first_order, real_and_fake):
        with pytest.warns(UserWarning, match="`recompute` keeps"):
            assert_same(train(KEPT[name], loss, blocks), train(KEPT[name], loss))
