"""StyleGAN2 as the paper states it, slow and direct, computed from a state dict with no code from the example."""

import math

import torch
import torch.nn.functional as F

ROOT2 = math.sqrt(2)


def activate(x, clamp=None, gain=1.0):
    x = F.leaky_relu(x, 0.2) * ROOT2 * gain
    return x if clamp is None else x.clamp(-clamp * gain, clamp * gain)


def dense(state, name, x, multiplier=1.0):
    weight = state[f"{name}.weight"]
    return x @ weight.t() * multiplier / math.sqrt(weight.shape[1]) + state[f"{name}.bias"] * multiplier


def blur_weight(x, gain):
    taps = torch.tensor([1.0, 3.0, 3.0, 1.0])
    return (torch.outer(taps, taps) / 64 * gain).repeat(x.shape[1], 1, 1, 1)


def blur(x, padding, stride=1, gain=1):
    return F.conv2d(x, blur_weight(x, gain), padding=padding, stride=stride, groups=x.shape[1])


def mapping(state, z, labels):
    parts = [] if z is None else [z]
    if "mapping.embed.weight" in state:
        parts.append(dense(state, "mapping.embed", labels))
    x = torch.cat([part / (part.square().mean(1, keepdim=True) + 1e-8).sqrt() for part in parts], 1)
    for index in range(8):
        if f"mapping.fc{index}.weight" in state:
            x = activate(dense(state, f"mapping.fc{index}", x, 0.01))
    return x


def styled_conv(state, name, x, w, clamp):
    outputs = []
    for sample, style in zip(x, dense(state, f"{name}.affine", w), strict=True):
        weight = state[f"{name}.weight"] * style[:, None, None]
        weight = weight / (weight.square().sum((1, 2, 3), keepdim=True) + 1e-8).sqrt()
        if name.endswith("conv0"):
            outputs.append(blur(F.conv_transpose2d(sample[None], weight.transpose(0, 1), stride=2), 1, gain=4))
        else:
            outputs.append(F.conv2d(sample[None], weight, padding=1))
    noise = state[f"{name}.noise_const"] * state[f"{name}.noise_strength"]
    return activate(torch.cat(outputs) + noise + state[f"{name}.bias"][:, None, None], clamp)


def synthesis(state, ws, clamp=None):
    x, image, index = state["synthesis.b4.const"].expand(len(ws), -1, -1, -1), None, 0
    for level in range(ws.shape[1] // 2):
        block = f"synthesis.b{4 << level}"
        for layer in ("conv0", "conv1") if level else ("conv1",):
            x, index = styled_conv(state, f"{block}.{layer}", x, ws[:, index], clamp), index + 1
        style = dense(state, f"{block}.torgb.affine", ws[:, index]) / math.sqrt(x.shape[1])
        detail = F.conv2d(x * style[:, :, None, None], state[f"{block}.torgb.weight"], state[f"{block}.torgb.bias"])
        detail = detail if clamp is None else detail.clamp(-clamp, clamp)
        if level:
            image = F.conv_transpose2d(image, blur_weight(image, 4), stride=2, padding=1, groups=image.shape[1])
        image = image + detail if level else detail
    return image


def conv(state, name, x, **options):
    weight = state[f"{name}.weight"]
    return F.conv2d(x, weight / math.sqrt(weight[0].numel()), state.get(f"{name}.bias"), **options)


def discriminator(state, images, labels, group, clamp=None):
    x = activate(conv(state, f"b{images.shape[2]}.fromrgb", images), clamp)
    while (size := x.shape[2]) > 4:
        residual = f"b{size}.skip.weight" in state
        y = activate(conv(state, f"b{size}.conv0", x, padding=1), clamp)
        y = activate(conv(state, f"b{size}.conv1", blur(y, 2), stride=2), clamp, 1 / ROOT2 if residual else 1)
        x = y + conv(state, f"b{size}.skip", blur(x, 1, stride=2)) / ROOT2 if residual else y
    groups = len(x) // group
    stddev = torch.stack([(x[n % groups :: groups].var(0, correction=0) + 1e-8).sqrt().mean() for n in range(len(x))])
    x = torch.cat([x, stddev.view(-1, 1, 1, 1).expand(-1, 1, 4, 4)], 1)
    x = activate(conv(state, "b4.conv", x, padding=1), clamp)
    x = dense(state, "b4.out", activate(dense(state, "b4.fc", x.flatten(1))))
    if "mapping.embed.weight" in state:
        return (x * mapping(state, None, labels)).sum(1) / math.sqrt(x.shape[1])
    return x[:, 0]
