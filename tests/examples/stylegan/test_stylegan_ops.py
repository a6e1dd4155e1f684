"""Each fast op against its plain twin, to second order."""

from functools import partial

import numpy as np
import pytest
import torch
from parity import every_device
from scipy.signal import correlate2d
from stylegan2.architecture import DTYPES
from stylegan2.hardware import tf32
from stylegan2.ops import bias_act, conv2d, fir, input_gradients_only, use_backend, warp
from stylegan2.ops.activation import bias_act_plain
from stylegan2.ops.conv import conv2d_plain
from stylegan2.ops.fir import fir_plain
from stylegan2.ops.verify import find_fault
from stylegan2.ops.warp import warp_plain

pytestmark = pytest.mark.slow

RESAMPLINGS = {
    "blur after up-convolution": ((4, 4), {"pad": (1, 1), "size": (5, 7), "gain": 4.0}),
    "blur before down-convolution": ((4, 4), {"pad": (2, 2), "size": (7, 9)}),
    "down": ((4, 4), {"down": (2, 2), "pad": (1, 1), "size": (3, 4)}),
    "up": ((4, 4), {"up": (2, 2), "pad": (2, 2), "size": (12, 16), "gain": 4.0}),
    "rows up": ((1, 12), {"up": (1, 2), "pad": (0, 6), "size": (6, 16)}),
    "columns down and cropped": ((3, 1), {"down": (2, 1), "pad": (-1, 0), "size": (2, 8)}),
    "odd everything": ((3, 5), {"up": (2, 3), "down": (3, 2), "pad": (-1, 4), "size": (5, 13)}),
}


def derivatives(function, *inputs):
    """The output, the gradients of a nonlinear loss, and the gradients of those gradients' squares."""
    inputs = [each.clone().requires_grad_() for each in inputs]
    output = function(*inputs)
    first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(each.square().sum() for each in first), inputs)
    return output, *first, *second


def assert_same(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        # Rounding in a sum scales with its largest terms.
        torch.testing.assert_close(a, e, rtol=0, atol=1e-5 * e.abs().max().item())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", RESAMPLINGS)
def test_plain_fir_follows_its_definition(case):
    shape, options = RESAMPLINGS[case]
    x, taps = torch.randn(6, 8).double(), torch.randn(shape).double()
    up, down, pad, size = options.get("up", (1, 1)), options.get("down", (1, 1)), options["pad"], options["size"]
    stuffed = np.zeros((100, 100))
    stuffed[20 : 20 + 6 * up[0] : up[0], 20 : 20 + 8 * up[1] : up[1]] = x
    filtered = correlate2d(stuffed[20 - pad[0] :, 20 - pad[1] :], taps, mode="valid") * options.get("gain", 1)
    expected = filtered[:: down[0], :: down[1]][: size[0], : size[1]]
    np.testing.assert_allclose(fir_plain(x[None, None], taps, **options)[0, 0], expected, atol=1e-12)


@pytest.mark.parametrize("channels", [3, 6])
@pytest.mark.parametrize("case", RESAMPLINGS)
def test_fir_kernel_matches_its_twin(kernel_device, case, channels):
    shape, options = RESAMPLINGS[case]
    x, taps = torch.randn(2, channels, 6, 8, device=kernel_device), torch.randn(shape, device=kernel_device) / 4
    with use_backend("fast"):
        assert "stylegan2_fir" in fir(x.clone().requires_grad_(), taps, **options).grad_fn.name()
        actual = derivatives(partial(fir, taps=taps, **options), x)
    assert_same(actual, derivatives(partial(fir_plain, taps=taps, **options), x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("counted_in", [32, 64])
def test_kernels_cover_several_tiles_in_half_precision(kernel_device, dtype, counted_in, monkeypatch):
    if counted_in == 64:
        monkeypatch.setattr("stylegan2.ops.kernels.NARROW_PIXELS", 0)
    x = torch.randn(2, 130, 5, 5, device=kernel_device).to(dtype).requires_grad_()
    taps, bias = torch.rand(4, 4, device=kernel_device) / 8, torch.randn(130, device=kernel_device)
    with use_backend("fast"):
        filtered, activated = fir(x, taps, pad=(2, 2), size=(6, 6)), bias_act(x, bias, clamp=2.0)
    torch.testing.assert_close(filtered, fir_plain(x.float(), taps, pad=(2, 2), size=(6, 6)).to(dtype))
    torch.testing.assert_close(activated, bias_act_plain(x.float(), bias, clamp=2.0).to(dtype))
    slopes = torch.where(activated.abs() < 2, torch.where(activated > 0, 1, 0.2), 0)
    torch.testing.assert_close(torch.autograd.grad(activated, x, x)[0], (x * slopes).to(dtype))


@pytest.mark.gpu
@pytest.mark.real_gpu("the interpreter would take hours")
@pytest.mark.parametrize("channels", [1, 32])
def test_kernels_reach_the_end_of_two_billion_elements(channels):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB on the GPU")
    shape = 2**11 // channels + 1, 1024, 1024, channels
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16).permute(0, 3, 1, 2).requires_grad_()
    taps, bias = torch.rand(4, 4, device="cuda") / 8, torch.randn(channels, device="cuda")
    last, options = x[-1:].detach().float(), {"pad": (2, 2), "size": (1024, 1024)}
    with tf32(False):
        torch.testing.assert_close(fir(x, taps, **options)[-1:], fir_plain(last, taps, **options).bfloat16())
    activated = bias_act(x, bias)
    torch.testing.assert_close(activated[-1:], bias_act_plain(last, bias).bfloat16())
    expected = last * torch.where(activated[-1:] > 0, 1, 0.2)
    torch.testing.assert_close(torch.autograd.grad(activated, x, x)[0][-1:], expected.bfloat16())
    del x, activated
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_sound_kernels_pass_the_check_at_the_start(kernel_device, dtype):
    assert find_fault(torch.device(kernel_device), dtype) is None


@pytest.mark.parametrize("kernel", ["fir", "bias_act", "gate"])
def test_the_check_at_the_start_finds_a_wrong_kernel(kernel_device, kernel, monkeypatch):
    from stylegan2.ops import kernels

    sound = getattr(kernels, kernel)
    monkeypatch.setattr(kernels, kernel, lambda x, *arguments: sound(x * 0.9, *arguments))
    assert "disagrees with its plain twin" in find_fault(torch.device(kernel_device), torch.bfloat16)


@pytest.mark.parametrize("channels", [3, 6])
def test_fir_op_is_fit_for_the_compiler(kernel_device, channels):
    x = torch.randn(1, channels, 4, 4, device=kernel_device, requires_grad=True)
    arguments = x, torch.randn(2, 2, device=kernel_device), [2, 2], [1, 1], [1, 1], [8, 8], 1.0, False
    results = torch.library.opcheck(torch.ops.stylegan2.fir, arguments, test_utils=("test_schema", "test_faketensor"))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("clamp", [None, 0.7])
@pytest.mark.parametrize("noise_batch", [None, 1, 2])
def test_activation_kernel_matches_its_twin(kernel_device, noise_batch, clamp):
    shapes = [(2, 5, 3, 4), (5,)] + ([(2, 5), (noise_batch, 1, 3, 4)] if noise_batch else [])
    inputs = [torch.randn(shape, device=kernel_device) for shape in shapes]

    def calling(function):
        return lambda x, bias, scale=None, noise=None: function(x, bias, scale=scale, noise=noise, clamp=clamp)

    with use_backend("fast"):
        actual = derivatives(calling(bias_act), *inputs)
    assert "BiasAct" in actual[0].grad_fn.name()
    assert_same(actual, derivatives(calling(bias_act_plain), *inputs))


def test_clamped_half_values_get_no_gradient(kernel_device):
    x = torch.tensor([100.0, 300.0, -2000.0], device=kernel_device).half().view(1, 3, 1, 1).requires_grad_()
    with use_backend("fast"):
        bias_act(x, torch.zeros(3, device=kernel_device), clamp=256 * 0.5**0.5).sum().backward()
    assert x.grad.flatten().tolist() == [1, 0, 0]


@every_device
@pytest.mark.parametrize(
    ("kernel", "options"),
    [(3, {"padding": 1}), (1, {}), (3, {"stride": 2}), (3, {"stride": 2, "transposed": True})],
)
def test_convolution_matches_its_twin(device, kernel, options):
    x = torch.randn(2, 3, 7, 8, device=device).double()
    weight = torch.randn((3, 4) + (kernel,) * 2 if options.get("transposed") else (4, 3) + (kernel,) * 2).to(x)
    with use_backend("fast"):
        actual = derivatives(partial(conv2d, **options), x, weight)
    assert "_Conv" in actual[0].grad_fn.name()
    torch.testing.assert_close(actual, derivatives(partial(conv2d_plain, **options), x, weight))


def test_penalty_gradient_skips_the_weights_and_still_trains_them():
    x, weight = torch.randn(2, 3, 5, 5, requires_grad=True), torch.randn(4, 3, 3, 3, requires_grad=True)

    def penalty_gradient():
        with input_gradients_only():
            inner, skipped = torch.autograd.grad(
                conv2d(x, weight).square().sum(), (x, weight), create_graph=True, allow_unused=True
            )
        return torch.autograd.grad(inner.square().sum(), weight), skipped

    with use_backend("fast"):
        actual, skipped = penalty_gradient()
    assert skipped is None
    assert_same(actual, penalty_gradient()[0])


@every_device
def test_warp_matches_the_matrix_of_its_twin(device):
    image = torch.randn(1, 1, 4, 5, device=device).double()
    grid = torch.rand(1, 3, 6, 2, device=device).double() * 2.6 - 1.3
    matrix = warp_plain(torch.eye(20).to(image).view(1, 20, 4, 5), grid).view(20, 18)
    torch.testing.assert_close(
        derivatives(lambda x: warp(x, grid), image),
        derivatives(lambda x: (x.flatten() @ matrix).view(1, 1, 3, 6), image),
    )
