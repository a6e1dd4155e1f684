"""What surrounds a recomputed block: other uses of autograd, the handle, copies, the compiler, and the memory."""

import contextlib
import copy
import gc
import inspect
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from test_recomputed_blocks import BLOCKS, WIDTH, Block, assert_same, blocks, first_order, r1, real_and_fake, train
from test_recomputed_blocks import in_float64 as in_float64
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from gan_zero import recompute
from gan_zero.recomputation.operators import unfused_attention

pytestmark = pytest.mark.filterwarnings("error:`recompute`")


def compare(loss, make_block=Block, choose=blocks):
    assert_same(train(make_block, loss, choose), train(make_block, loss))


class Meter(TorchDispatchMode):
    """The operators that run, and the most bytes that their results take at once."""

    def __init__(self):
        super().__init__()
        self.names, self.sizes, self.peak = [], {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.names.append(operator.__name__.partition(".")[0])
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, self.held())
        return result

    def held(self):
        self.sizes = {storage: size for storage, size in self.sizes.items() if not storage.expired()}
        return sum(self.sizes.values())


class Mixed(nn.Module):
    """Nested and keyword arguments, an object that hides a tensor, a list to fill, and results of several kinds."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, pair, box, *, features, scale=1.0, extra=None):
        trunk = self.a(pair[0] * pair[1]["style"] * box.tensor + extra()).tanh()
        features.append(trunk.sum(-1))
        mean, spread = self.b(trunk).chunk(2, -1)
        return {"halves": (mean, spread), "same": pair[0], "unused": self.c(trunk), "index": trunk.argmax(), "n": scale}


def test_tensors_enter_and_leave_by_any_way():
    def loss(network, x):
        box, features = type("Box", (), {"tensor": network[0](x).sin()}), []
        style = network[0].bias.exp()
        out = network[1]([x, {"style": style}], box, features=features, scale=2.0, extra=lambda: network[2].a.bias)
        assert (out["same"] is x, out["n"], len(features), out["index"].dtype) == (True, 2.0, 1, torch.int64)
        total = (out["halves"][0] * out["halves"][1].exp()).sum() + features[0].square().sum()
        return total + sum(each.square().sum() for each in torch.autograd.grad(total, [x, style], create_graph=True))

    compare(loss, Mixed)  # Weight decay would show a gradient of zeros for the unused layer.


def test_a_feature_that_a_hook_has_taken_is_on_the_path_to_the_result():
    def loss(network, x):
        taken = []
        with network[1].a.register_forward_hook(lambda layer, args, y: taken.append(y)):
            score = network(x).sum()
        taken[0].register_hook(lambda gradient: gradient * 2)
        return torch.autograd.grad(score, taken, create_graph=True)[0].square().mean()

    compare(loss)


def test_the_adaptive_weight_of_vqgan_and_two_backwards_of_one_graph():
    def loss(network, x):
        y, last = network(x), network[2].b.weight
        terms = y.abs().mean(), y.sin().mean()
        first, second = (torch.autograd.grad(term, last, retain_graph=True)[0].norm() for term in terms)
        terms[0].backward(retain_graph=True)
        return terms[1] * first / second

    compare(loss, BLOCKS["dropout"])


def test_hooks_on_parameters_and_on_the_block_itself_run_as_often_as_without():
    def loss(network, x):
        network[1].a.weight.register_hook(lambda gradient: gradient * 2)
        network[2].register_full_backward_hook(lambda block, inputs, outputs: (inputs[0] * 3,))
        return real_and_fake(network, x)

    compare(loss)


def test_modes_and_flags_may_change_before_the_backward():
    def loss(network, x):
        network.train()
        network[1].requires_grad_(False)
        value = first_order(network, x)
        network.eval().requires_grad_(True)
        network[2].state.add_(1)  # As DDP's broadcast before a second forward does.
        return value

    compare(loss, lambda: Block(lambda self, x: self.b(F.dropout(self.a(x), 0.5, self.training) + self.state).tanh()))


@pytest.mark.parametrize("loss", [first_order, r1])
def test_a_saved_view_of_a_buffer_sees_a_later_edit_as_it_does_without(loss):
    def forward(self, x):
        y = (self.a(x) * self.state.view(1, 1, -1)).tanh()
        self.state.data.mul_(0.9)
        return y

    compare(loss, lambda: Block(forward))


def test_a_result_may_be_edited_in_place():
    def loss(network, x):
        return r1(lambda x: F.leaky_relu_(network[2](network[1](x).mul_(2)), 0.2), x)

    compare(loss, lambda: Block(lambda self, x: self.b(self.a(x).tanh())))


def test_a_detached_input_leads_to_no_backward():
    def loss(network, x):
        (condition := network[0](x).tanh()).sum().backward()  # Its graph is now freed.
        network[1].function = lambda self, x: self.a(x).tanh() * condition.detach()
        return first_order(network[1], x)

    compare(loss)


@pytest.mark.parametrize("name", ["batch norm", "dropout", "features", "checkpoint inside"])
def test_recomputed_modules_may_be_nested(name):
    compare(real_and_fake, BLOCKS[name], lambda network: network.modules())


@pytest.mark.parametrize(("reentrant", "loss"), [(False, real_and_fake), (True, first_order)])
def test_torchs_checkpointing_may_be_around(reentrant, loss):
    def checkpointed(network, x):
        return loss(lambda x: checkpoint(network, x, use_reentrant=reentrant), x)

    compare(checkpointed, BLOCKS["dropout"])


@pytest.mark.filterwarnings("ignore:`recompute`")
def test_a_block_may_take_a_gradient_or_use_reentrant_checkpointing():
    compare(first_order, lambda: Block(lambda self, x: self.b(checkpoint(self.a, x.sin(), use_reentrant=True)).tanh()))
    compare(
        first_order,
        lambda: Block(lambda self, x: torch.autograd.grad(self.c(x).sin().sum(), x, create_graph=True)[0], c=Block()),
        lambda network: [network[1], network[1].c],
    )


def test_torch_func_passes_through():
    compare(lambda network, x: torch.func.grad(lambda x: network(x).sum())(x).square().mean())


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("name", ["residual", "dropout", "transformer", "custom identity"])
def test_autocast(name, cache):
    def loss(network, x):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache), sdpa_kernel(SDPBackend.MATH):
            return first_order(network, x) + first_order(network, x + 1)

    torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(train(BLOCKS[name], loss, blocks, steps=1), train(BLOCKS[name], loss, steps=1))


def test_an_input_that_is_edited_before_the_backward_is_refused():
    block, x = Block(lambda self, x: self.a(x.sigmoid())), torch.randn(2, WIDTH, requires_grad=True) * 1
    with recompute([block]):
        x += block(x)
    with pytest.raises(RuntimeError, match=r"(?s)modified by an inplace.*`x = x \+ block\(x\)`"):
        x.sum().backward()

    with recompute([block]):
        y = block(torch.randn(2, WIDTH))
    nn.init.zeros_(block.a.bias)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_only_the_second_backward_leaves_the_fused_attention():
    layer, x = BLOCKS["transformer"](), torch.randn(3, 5, WIDTH, requires_grad=True)
    with recompute([layer]), Meter() as first:
        penalty = r1(layer, x)
    with Meter() as second:
        penalty.backward()
    fused = "_scaled_dot_product_flash_attention_for_cpu"
    assert (first.names.count(fused), first.names.count("_safe_softmax")) == (2, 0)
    assert (second.names.count(fused), second.names.count("_safe_softmax")) == (1, 1)


def test_a_last_layer_is_not_computed_again_and_no_grad_costs_nothing():
    block, x = Block(), torch.randn(2, WIDTH)
    with torch.no_grad(), Meter() as without:
        block(x)
    with recompute([block]):
        with torch.no_grad(), Meter() as idle:
            block(x)
        with Meter() as meter:
            block(x).sum().backward()
    assert idle.names == without.names
    assert meter.names.count("addmm") == 3


@pytest.mark.parametrize("fake", [False, True])
def test_a_penalty_holds_two_tensors_for_each_block_and_frees_them_without_the_collector(fake):
    def measure(count):
        network = nn.Sequential(*(BLOCKS["dropout"]() for _ in range(count)))
        x = torch.randn(10_000, WIDTH, requires_grad=True)
        with recompute(network), Meter() as meter:
            r1(network, x).backward()
        assert meter.held() < 1.1 * x.nbytes  # `x.grad`, and the weights' gradients.
        return meter.peak / x.nbytes

    gc.disable()
    try:
        with FakeTensorMode() if fake else contextlib.nullcontext():
            assert measure(8) - measure(4) == pytest.approx(4 * 2, abs=0.1)
    finally:
        gc.enable()


def test_the_handle_leaves_no_trace_and_copies_are_plain():
    network = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    keys, attributes, x = list(network.state_dict()), set(vars(network[1])), torch.randn(2, WIDTH)
    outer = recompute(network)
    with recompute([network[1]]):
        network(x)
        assert list(network.state_dict()) == keys
        assert list(inspect.signature(network[1].forward).parameters) == ["input"]
        pickled = pickle.dumps(network)
        assert b"gan_zero" not in pickled
        for twin in (copy.deepcopy(network), pickle.loads(pickled)):
            nn.init.zeros_(twin[1][0].weight)
            assert twin(x).grad_fn.name() == "TanhBackward0"
            assert torch.equal(twin(x)[0], twin[1][0].bias.tanh())
    assert "Recomputed" in network(x).grad_fn.name()
    outer.remove()
    outer.remove()
    assert network(x).grad_fn.name() == "TanhBackward0"
    assert set(vars(network[1])) == attributes
    assert "forward" not in vars(type(torch.autograd.Function))
    reference = weakref.ref(network[1])
    del network
    assert reference() is None


def test_a_forward_that_raises_leaves_torch_as_it_was():
    block = Block(lambda self, x: self.a(x)[9])
    with recompute([block]), pytest.raises(IndexError):
        block(torch.randn(2, WIDTH))
    assert torch._C._len_torch_dispatch_stack() == 0
    compare(r1)


def test_a_block_may_make_a_constant_among_fake_tensors():
    with FakeTensorMode():
        block, x = BLOCKS["constant"](), torch.randn(2, WIDTH, requires_grad=True)
        with recompute([block]):
            r1(block, x).backward()
    assert block.a.weight.grad.shape == (WIDTH, WIDTH)


def test_forwards_on_two_threads_may_overlap_and_leave_the_compiler_on():
    both_inside, first_has_left, inputs = threading.Barrier(2, timeout=30), threading.Event(), []

    def forward(self, x):
        hidden = self.a(x).tanh()
        both_inside.wait()
        assert x is inputs[0] or first_has_left.wait(30)
        return self.b(hidden)

    block, reference = Block(forward), Block(lambda self, x: self.b(self.a(x).tanh()))
    reference.load_state_dict(block.state_dict())
    inputs += [torch.randn(2, WIDTH, requires_grad=True) for _ in range(2)]
    second = threading.Thread(target=lambda: block(inputs[1]).sum().backward())
    with (
        recompute([block]),
        block.a.register_forward_pre_hook(lambda _, x: second.start() if x[0] is inputs[0] else None),
    ):
        block(inputs[0]).sum().backward()
        first_has_left.set()
        second.join(30)
    assert_same([x.grad for x in inputs], [torch.autograd.grad(reference(x).sum(), x)[0] for x in inputs])
    assert torch._dynamo.eval_frame._stance.stance == "default"


def test_a_module_that_is_only_used_through_other_methods_is_reported():
    block, x = Block(), torch.randn(2, WIDTH)
    with pytest.warns(UserWarning, match="saved nothing, because no forward of Block"), recompute([block]):
        block.function(block, x)
    with recompute([block]):  # As a phase that is skipped.
        pass


def test_what_no_replay_could_do_is_refused():
    block = Block(lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.a(x),)))
    with recompute([block]), pytest.raises(RuntimeError, match=r"can't replay `cond`\. Leave the module"):
        block(torch.randn(2, WIDTH))

    # Only a GPU's kernels take dropout.
    fused, query = torch.ops.aten._scaled_dot_product_flash_attention.default, torch.randn(1, 1, 2, 2)
    with pytest.raises(RuntimeError, match="Set the attention's dropout to 0"):
        unfused_attention(fused, (query, query, query, 0.1), {}, query.stride())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("flash", lambda mask: (0.0, True)),
        ("efficient", lambda mask: (mask, True)),
        ("cudnn", lambda mask: (mask, True, 0.0, False)),
    ],
)
def test_the_arguments_of_the_gpus_attention_kernels_are_read_rightly(name, arguments):
    operator, mask = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention").default, torch.randn(5, 5)
    inputs = tuple(torch.randn(3, 5, 2, 4).transpose(1, 2) for _ in range(3))
    found = unfused_attention(operator, inputs + arguments(mask), {"scale": 0.3}, inputs[0].stride())
    options = {"is_causal": True} if name == "flash" else {"attn_mask": mask}
    assert_same(found, F.scaled_dot_product_attention(*inputs, scale=0.3, **options))
    assert found.stride() == inputs[0].stride()


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match=r"one Block. Pass a list"):
        recompute(Block())
    with pytest.raises(TypeError, match="given a Parameter"):
        recompute(Block().parameters())


@pytest.mark.slow
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("first", [True, False])
def test_a_recomputed_block_runs_eagerly_in_compiled_code_and_is_compiled_otherwise(inside, first):
    layers, graphs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (layers.append(graph.code.count("nn.linear(")), graph(*args))[1]

    torch.compiler.reset()
    block, x = Block(), torch.randn(2, WIDTH, requires_grad=True)
    expected = torch.autograd.grad(block(x.sin()).cos().sum(), x)
    call = torch.compile(block if inside else lambda x: block(x.sin()).cos(), backend=backend)
    counts = []
    for recomputes in (first, not first) * 4:
        layers.clear()
        with recompute([call if inside else block] if recomputes else []):
            y = call(x.sin()).cos() if inside else call(x)
        assert_same(torch.autograd.grad(y.sum(), x), expected)
        assert sum(layers) == (0 if recomputes else 2)
        counts.append(len(graphs))
    assert counts[-1] == counts[2]
