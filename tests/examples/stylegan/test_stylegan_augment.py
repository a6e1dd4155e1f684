"""The `bgc` pipeline: its resampling against a direct form, and its draws against the paper's distributions."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage, signal
from stylegan2.augment import SYM6, Augment, random_geometry, transform_colour, transform_geometry
from stylegan2.ops import use_backend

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
    torch.testing.assert_close(Augment(0)(images), images, atol=1e-4, rtol=0)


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


def test_second_order_gradients_pass_through_on_both_paths(kernel_device):
    results = []
    for backend in ("plain", "fast"):
        torch.manual_seed(1)
        images = torch.randn(1, 3, 8, 8, device=kernel_device, requires_grad=True)
        with use_backend(backend):
            (first,) = torch.autograd.grad(Augment(1).to(kernel_device)(images).sin().sum(), images, create_graph=True)
            results.append((first, *torch.autograd.grad(first.square().sum(), images)))
    assert results[0][1].abs().max() > 0.1
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_no_value_is_read_back_from_the_device():
    """A meta tensor has no values, so any read raises, as it would while a CUDA graph is captured."""
    assert Augment(0.5).to("meta")(torch.empty(4, 3, 16, 16, device="meta")).shape == (4, 3, 16, 16)
