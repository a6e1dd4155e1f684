"""The networks against the published sizes and names, and against a direct reading of the paper."""

import pytest
import stylegan_reference as reference
import torch
from stylegan2.errors import InputError
from stylegan2.losses import mixed_styles, path_length_penalty, r1_penalty
from stylegan2.networks import build_networks
from stylegan2.ops import use_backend

pytestmark = pytest.mark.slow

SMALL = {"latent_dim": 8, "channel_base": 96, "channel_max": 8}


def trained_networks(resolution=16, **changes):
    """Biases and noise strengths start at zero, where mistakes in them would not show."""
    torch.manual_seed(0)
    networks = build_networks("tiny", resolution, **SMALL, **changes)
    with torch.no_grad():
        for network in networks:
            for parameter in network.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.3)
    return networks


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def gradients(loss, network):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(network.parameters()))])


@pytest.mark.parametrize(
    ("preset", "resolution", "classes", "generator_size", "discriminator_size", "num_ws"),
    [
        ("cifar", 32, 0, 19_947_539, 20_720_641, 8),
        ("cifar", 32, 10, 20_215_315, 23_089_664, 8),
        ("auto", 32, 0, 19_947_539, 21_507_073, 8),
        ("auto", 64, 0, 22_243_608, 23_407_361, 10),
        ("auto", 128, 0, 22_949_277, 23_882_369, 12),
        ("auto", 256, 0, 23_191_522, 24_001_089, 14),
        ("paper256", 256, 0, 24_767_458, 24_001_089, 14),
        ("stylegan2", 256, 0, 30_034_338, 28_864_129, 14),
        ("auto", 512, 0, 28_700_647, 28_982_849, 16),
        ("paper512", 512, 0, 30_276_583, 28_982_849, 16),
        ("paper1024", 1024, 0, 30_370_060, 29_012_513, 18),
        ("auto", 1024, 0, 28_794_124, 29_012_513, 18),
        ("stylegan2", 1024, 0, 30_370_060, 29_012_513, 18),
    ],
)
def test_sizes_are_the_official_ones(preset, resolution, classes, generator_size, discriminator_size, num_ws):
    with torch.device("meta"):
        networks = build_networks(preset, resolution, label_dim=classes)
    assert [sum(p.numel() for p in each.parameters()) for each in networks] == [generator_size, discriminator_size]
    assert networks[0].architecture.num_ws == num_ws


def test_wide_preset_has_about_a_billion_parameters():
    with torch.device("meta"):
        networks = build_networks("wide", 256)
    assert sum(p.numel() for each in networks for p in each.parameters()) == pytest.approx(1e9, rel=0.1)


def test_state_dict_names_are_the_official_ones():
    def under(prefixes, leaves):
        return {f"{prefix}.{leaf}" for prefix in prefixes for leaf in leaves.split()}

    generator, discriminator = trained_networks(8, label_dim=3)
    assert set(generator.state_dict()) == (
        {"mapping.w_avg", "synthesis.b4.const"}
        | under(["mapping.embed", "mapping.fc0", "mapping.fc1"], "weight bias")
        | under(
            ["synthesis.b4", "synthesis.b8"],
            "resample_filter torgb.weight torgb.bias torgb.affine.weight torgb.affine.bias",
        )
        | under(
            ["synthesis.b4.conv1", "synthesis.b8.conv0", "synthesis.b8.conv1"],
            "weight bias noise_strength noise_const resample_filter affine.weight affine.bias",
        )
    )
    assert set(discriminator.state_dict()) == (
        {"b8.resample_filter", "b8.skip.weight", "b8.skip.resample_filter"}
        | under(["b8.fromrgb", "b8.conv0", "b8.conv1", "b4.conv"], "weight bias resample_filter")
        | under(["b4.fc", "b4.out", "mapping.embed", *(f"mapping.fc{i}" for i in range(8))], "weight bias")
    )
    state = generator.state_dict()
    shapes = [
        state[f"synthesis.{name}"].shape for name in ("b4.const", "b8.conv0.noise_strength", "b8.conv0.noise_const")
    ]
    assert shapes == [(8, 4, 4), (), (8, 8)]


@pytest.mark.parametrize("changes", [{}, {"label_dim": 3, "residual": False, "image_channels": 1}])
def test_networks_compute_what_the_paper_says(changes):
    generator, discriminator = trained_networks(**changes)
    z, labels, ws = torch.randn(8, 8), torch.eye(3)[torch.arange(8) % 3], torch.randn(8, 6, 8)
    assert_close(generator.mapping(z, labels), reference.mapping(generator.state_dict(), z, labels))
    images = generator.synthesis(ws, "const")
    assert_close(images, reference.synthesis(generator.state_dict(), ws))
    assert_close(discriminator(images, labels), reference.discriminator(discriminator.state_dict(), images, labels, 4))


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precision_clamps_and_stays_near_fp32(precision, dtype):
    generator, discriminator = trained_networks(precision=precision)
    seen = []
    for block in (generator.synthesis.b4.conv1, generator.synthesis.b16.conv1, discriminator.b16, discriminator.b4):
        block.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    with torch.no_grad():
        generator.synthesis.b8.conv1.bias.mul_(1000)
        ws = torch.randn(4, 6, 8) * 1000  # unscaled, the modulated input would overflow fp16
        images = generator.synthesis(ws, "const")
        reals = torch.randn(4, 3, 16, 16) * 1000
        logits = discriminator(reals)
    assert seen == [torch.float32, dtype, dtype, torch.float32]
    assert images.dtype == torch.float32
    expected = reference.synthesis(generator.state_dict(), ws, clamp=256)
    tolerance = 16 * torch.finfo(dtype).eps  # some sixteen roundings lie between input and output
    assert (images - expected).norm() < tolerance * expected.norm()
    assert_close(logits, reference.discriminator(discriminator.state_dict(), reals, None, 4, clamp=256), tolerance)


def test_fp16_is_for_the_top_four_resolutions():
    with torch.device("meta"):
        architecture = build_networks("paper256", 256, precision="fp16")[0].architecture
    assert [size for size in architecture.resolutions if architecture.dtype(size) == torch.float16] == [
        32,
        64,
        128,
        256,
    ]


def test_truncation_pulls_the_first_styles_to_the_average():
    generator, _ = trained_networks()
    z = torch.randn(2, 8)
    centre, w = generator.mapping.w_avg.normal_(), generator.mapping(z)
    ws = generator.styles(z, psi=0.25, cutoff=2)
    assert_close(ws, torch.stack([0.75 * centre + 0.25 * w] * 2 + [w] * 4, dim=1))


def test_style_mixing_cuts_at_one_layer_and_tracks_the_first_latents():
    generator, _ = trained_networks()
    first = mixed_styles(generator, torch.zeros(3, 0), 0.9)
    assert_close(generator.mapping.w_avg, 0.005 * first[:, 0].mean(0))
    cuts = []
    for _ in range(300):
        ws = mixed_styles(generator, torch.zeros(3, 0), 0.9)
        changes = (ws[:, 1:] != ws[:, :-1]).any(2).any(0).nonzero().flatten().tolist()
        assert len(changes) <= 1
        cuts.append(changes[0] + 1 if changes else None)
    assert set(cuts) == {None, 1, 2, 3, 4, 5}
    assert 15 <= cuts.count(None) <= 45


def test_r1_is_half_the_squared_gradient():
    _, discriminator = trained_networks()
    images = torch.randn(4, 3, 16, 16, requires_grad=True)
    logits = reference.discriminator(dict(discriminator.named_parameters()), images, None, 4)
    (slope,) = torch.autograd.grad(logits.sum(), images, create_graph=True)
    expected = slope.square().sum() / 4 / 2 + 0 * logits.sum()
    assert_close(
        gradients(r1_penalty(discriminator(images), images), discriminator), gradients(expected, discriminator)
    )


def test_path_length_uses_and_stores_the_updated_mean():
    generator, _ = trained_networks()
    ws, mean = torch.randn(4, 6, 8, requires_grad=True), torch.tensor(0.5)
    images = reference.synthesis(generator.state_dict(keep_vars=True), ws)
    torch.manual_seed(1)
    (jacobian,) = torch.autograd.grad((images * torch.randn(images.shape) / 16).sum(), ws, create_graph=True)
    lengths = jacobian.square().sum(2).mean(1).sqrt()
    updated = 0.5 + 0.01 * (lengths.mean() - 0.5)
    expected = (lengths - updated).square().mean() + 0 * images.sum()
    torch.manual_seed(1)
    actual = path_length_penalty(generator.synthesis(ws, "const"), ws, mean)
    assert_close(mean, updated.detach())
    assert_close(gradients(actual, generator.synthesis), gradients(expected, generator.synthesis))


def test_both_penalties_are_the_same_on_the_fast_path(kernel_device):
    generator, discriminator = (network.to(kernel_device) for network in trained_networks(8))
    results = {}
    for backend in ("plain", "fast"):
        torch.manual_seed(1)
        with use_backend(backend):
            ws = mixed_styles(generator, torch.zeros(4, 0, device=kernel_device), 0.9)
            images = generator.synthesis(ws)
            reals = images.detach().requires_grad_()
            results[backend] = (
                gradients(path_length_penalty(images, ws, images.new_zeros(())), generator),
                gradients(r1_penalty(discriminator(reals), reals), discriminator),
            )
    for fast, plain in zip(results["fast"], results["plain"], strict=True):
        assert_close(fast, plain)


def test_freeze_d_counts_layers_from_the_image():
    _, discriminator = trained_networks()
    discriminator.freeze(5)
    frozen = {name.rpartition(".")[0] for name, each in discriminator.named_parameters() if not each.requires_grad}
    assert frozen == {"b16.fromrgb", "b16.conv0", "b16.conv1", "b16.skip", "b8.conv0"}
    with pytest.raises(InputError, match="has 7 layers"):
        discriminator.freeze(8)
