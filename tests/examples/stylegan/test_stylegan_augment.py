"""The augmentations: their resampling against a direct form, and their draws against the paper's distributions."""

import functools
import math

import numpy as np
import pytest
import torch
from scipy import ndimage, signal
from stylegan2.augment import (
    SYM6,
    Augment,
    filter_bands,
    random_band_gains,
    random_geometry,
    transform_colour,
    transform_geometry,
)
from stylegan2.hardware import tf32
from stylegan2.ops import use_backend

pytestmark = pytest.mark.slow

DRAWS = 100_000


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def resampled_directly(image, matrix):
    """Pads by a whole image on every side, doubles, samples and halves."""
    size, taps = len(image), np.array(SYM6) / sum(SYM6)
    doubled = np.pad(image, size - 1, mode="reflect")
    for axis in (0, 1):
        doubled = signal.upfirdn(2 * taps, doubled, up=2, axis=axis).take(range(5, 5 + 2 * doubled.shape[axis]), axis)
    position = (np.arange(2 * (size + 6)) + 0.5) / 2 - (size + 6) / 2
    x, y = np.meshgrid(position, position)
    source = np.tensordot(matrix, np.stack([x, y, np.ones_like(x)]), 1)
    sampled = ndimage.map_coordinates(doubled, 2 * source[::-1] + (len(doubled) - 1) / 2, order=1, mode="grid-constant")
    return signal.correlate2d(sampled, np.outer(taps, taps), mode="valid")[1::2, 1::2][:size, :size]


def test_geometry_equals_padding_by_a_whole_image():
    images, matrices = torch.randn(8, 1, 32, 32), random_geometry(8, 32, torch.tensor(1.0))
    matrices[0] = torch.tensor([[1.0, 0, 20], [0, 1, -22]])  # far enough to leave the one period that is stored
    actual = transform_geometry(images, matrices, Augment().taps)
    for result, image, matrix in zip(actual, images, matrices, strict=True):
        np.testing.assert_allclose(result[0], resampled_directly(image[0].numpy(), matrix.numpy()), atol=1e-4)


def test_geometry_is_zero_beyond_the_first_reflection():
    matrix = torch.tensor([[[1.0, 0, 40], [0, 1, 0]]])
    assert not transform_geometry(torch.ones(1, 1, 16, 16), matrix, Augment().taps).any()


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 32, 32)])
def test_nothing_changes_at_p_zero(shape):
    images = torch.randn(4, *shape)
    torch.testing.assert_close(Augment(0, "bgcfnc")(images), images, atol=1e-4, rtol=0)


def test_geometry_is_drawn_as_in_the_paper():
    p = 0.5
    matrices = random_geometry(DRAWS, 64, torch.tensor(p)).double()
    linear, offset = matrices[:, :, :2], matrices[:, :, 2]
    determinant = torch.linalg.det(linear)
    assert (determinant < 0).float().mean() == pytest.approx(p / 2, abs=0.01)
    assert (determinant.abs().log2() / 2).std() == pytest.approx(0.2 * math.sqrt(p), rel=0.02)
    stretch = torch.linalg.svdvals(linear).log2().diff().square().mean().sqrt() / 2
    assert stretch == pytest.approx(0.2 * math.sqrt(p), rel=0.02)
    aligned = linear[:, 0].abs().amin(1) < 1e-5
    assert aligned.float().mean() == pytest.approx(1 - p, abs=0.01)
    assert (linear[aligned, 0, 0].abs() < 1e-5).float().mean() == pytest.approx(p / 2, abs=0.01)
    rigid = offset[(linear - linear.round()).abs().amax((1, 2)) < 1e-6]
    whole = (rigid - rigid.round()).abs().amax(1) < 1e-4
    assert whole.float().mean() == pytest.approx(1 - p, abs=0.02)
    assert rigid[whole].abs().max().round() == 8
    assert rigid.var() == pytest.approx(p * (8**2 / 3 + 8**2), rel=0.05)


def test_colour_is_drawn_as_in_the_paper():
    p = 0.5
    probe = torch.tensor([[0.0, 0, 0], [1, 1, 1], [1, -1, 0]]).t().reshape(1, 3, 1, 3).double()
    black, white, chroma = transform_colour(probe.expand(DRAWS, -1, -1, -1), torch.tensor(p))[:, :, 0].unbind(2)
    torch.testing.assert_close(white, white[:, :1].expand(-1, 3))  # grey stays grey
    contrast, chroma = (white - black)[:, 0], chroma - black
    assert (contrast < 0).float().mean() == pytest.approx(p / 2, abs=0.01)
    assert contrast.abs().log2().std() == pytest.approx(0.5 * math.sqrt(p), rel=0.02)
    assert (black[:, 0] / contrast).std() == pytest.approx(0.2 * math.sqrt(p), rel=0.02)
    assert chroma.sum(1).abs().max() < 1e-6
    assert (chroma.norm(dim=1) / math.sqrt(2) / contrast.abs()).log2().std() == pytest.approx(math.sqrt(p), rel=0.02)
    hue = ((chroma[:, 0] - chroma[:, 1]) / chroma.norm(dim=1) / math.sqrt(2)).clamp(-1, 1).acos()
    assert hue.mean() == pytest.approx(p * math.pi / 2, rel=0.02)


def test_blit_only_moves_pixels_and_geom_never_mirrors():
    image = np.arange(64.0).reshape(8, 8)
    turned = [np.pad(np.rot90(each, turns), 1, "reflect") for each in (image, image.T) for turns in range(4)]
    allowed = {each[y : y + 8, x : x + 8].tobytes() for each in turned for y in range(3) for x in range(3)}
    moved = Augment(1, "blit")(torch.from_numpy(image).expand(3000, 1, 8, 8))
    assert {each.tobytes() for each in moved.numpy()} == allowed
    assert torch.linalg.det(random_geometry(1000, 8, torch.tensor(1.0), blit=False)[:, :, :2]).min() > 0


@pytest.mark.parametrize("pipe", ["bg", "bgc", "bgcf", "bgcfn", "bgcfnc"])
def test_a_pipe_is_its_groups_in_order(pipe):
    images = torch.randn(4, 3, 8, 8)
    torch.manual_seed(1)
    actual = Augment(0.8, pipe)(images)
    torch.manual_seed(1)
    expected = transform_geometry(images, random_geometry(4, 8, torch.tensor(0.8)), Augment().taps)
    for group in ("color", "filter", "noise", "cutout")[: len(pipe) - 2]:
        expected = Augment(0.8, group)(expected)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("size", [8, 64])
def test_filtering_is_the_sym2_filter_bank_on_a_mirrored_image(size):
    sym2 = np.array([1 - 3**0.5, 3 - 3**0.5, 3 + 3**0.5, 1 + 3**0.5]) / (4 * 2**0.5)
    low, high = (np.convolve(taps, taps[::-1]) / 2 for taps in (sym2, sym2 * [1, -1, 1, -1]))

    def cascade(*stages):
        taps = functools.reduce(np.convolve, (signal.upfirdn([1], each, 2**n) for n, each in enumerate(stages)))
        return np.pad(taps, (43 - len(taps)) // 2)

    bands = np.stack([cascade(low, low, low), cascade(low, low, high), cascade(low, high), cascade(high)])
    images, gains = torch.randn(3, 2, size, size), torch.rand(3, 4) * 2
    for result, image, taps in zip(filter_bands(images, gains), images.numpy(), gains.numpy() @ bands, strict=True):
        expected = ndimage.convolve1d(ndimage.convolve1d(image, taps, 1, mode="mirror"), taps, 2, mode="mirror")
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_filtering_noise_and_cutout_are_drawn_as_in_the_paper():
    p = 0.5
    gains = random_band_gains(DRAWS, torch.tensor(p))
    assert (gains == 1).all(1).float().mean() == pytest.approx((1 - p) ** 4, abs=0.005)
    assert (gains[:, 1] / gains[:, 2]).log2().std() == pytest.approx(math.sqrt(2 * p), rel=0.02)
    one_band = gains[(gains[:, 1:] == gains[:, 1:2]).all(1)]
    torch.testing.assert_close(one_band.square() @ torch.tensor([10.0, 1, 1, 1]) / 13, torch.ones(len(one_band)))

    noise = Augment(p, "noise")(torch.zeros(DRAWS, 1, 2, 2))
    assert noise.flatten(1).any(1).float().mean() == pytest.approx(p, abs=0.01)
    assert noise.std() == pytest.approx(0.1 * math.sqrt(p), rel=0.02)

    areas = (1 - Augment(p, "cutout")(torch.ones(DRAWS, 1, 8, 8))).sum((1, 2, 3))
    assert (areas > 0).float().mean() == pytest.approx(p, abs=0.01)
    assert (areas.max(), areas[areas > 0].min()) == (16, 4)
    assert areas.mean() == pytest.approx(p * (8 * 7 / 16) ** 2, rel=0.02)


def test_second_order_gradients_pass_through_on_both_paths(kernel_device):
    results = []
    for backend in ("plain", "fast"):
        torch.manual_seed(1)
        images = torch.randn(1, 3, 8, 8, device=kernel_device, requires_grad=True)
        with use_backend(backend):
            (first,) = torch.autograd.grad(
                Augment(1, "bgcfnc").to(kernel_device)(images).sin().sum(), images, create_graph=True
            )
            results.append((first, *torch.autograd.grad(first.square().sum(), images)))
    assert results[0][1].abs().max() > 0.1
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_every_group_can_be_captured_in_a_cuda_graph():
    images = torch.randn(2, 3, 8, 8, device="cuda")
    augment = torch.nn.Sequential(Augment(0, "blit"), Augment(0, "bgcfnc")).cuda()
    with use_backend("plain"), tf32(False):
        augment(images)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = augment(images)
    images.normal_()
    graph.replay()
    torch.testing.assert_close(result, images, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pipe", ["blit", "bgcfnc"])
def test_no_value_is_read_back_from_the_device(pipe):
    """A meta tensor has no values, so any read raises, as it would while a CUDA graph is captured."""
    assert Augment(0.5, pipe).to("meta")(torch.empty(4, 3, 16, 16, device="meta")).shape == (4, 3, 16, 16)
