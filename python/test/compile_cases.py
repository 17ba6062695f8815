"""Small networks for the tests of the torch.compile backend, and the comparison that each of them goes through."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from convprim.torch.compile import Explanation
from convprim.torch.compile._explain import recording_backend

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
each_device = pytest.mark.parametrize("device", DEVICES)


class Net(nn.Module):
    """A function of (the module, x), with its layers and parameters."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if isinstance(member, torch.Tensor) else member)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs=8, outputs=8, size=3, **settings):
    return nn.Conv2d(inputs, outputs, size, **{"padding": size // 2, **settings})


def conv_norm(inputs=8, outputs=8, size=3, *after, **settings):
    return nn.Sequential(conv(inputs, outputs, size, bias=False, **settings), nn.BatchNorm2d(outputs), *after)


def residual(*layers, skip=None, after=None):
    return Net(
        lambda m, x: m.after(m.body(x) + m.skip(x)),
        body=nn.Sequential(*layers),
        skip=skip or nn.Identity(),
        after=after or nn.Identity(),
    )


def resnet():
    return nn.Sequential(
        conv_norm(8, 8, 3, nn.ReLU(True), nn.MaxPool2d(3, 2, 1)),
        residual(conv_norm(8, 8, 1, nn.ReLU(True)), conv_norm(8, 16), skip=conv_norm(8, 16, 1), after=nn.ReLU(True)),
        residual(conv_norm(16, 16), after=nn.ReLU(True)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)),
    )


def bottlenecks():
    def block():
        layers = conv_norm(16, 8, 1, nn.ReLU()), conv_norm(8, 8, 3, nn.ReLU()), conv_norm(8, 16, 1)
        return residual(*layers, after=nn.ReLU())

    return nn.Sequential(conv_norm(8, 16), block(), block(), block())


def mobilenet(width=16):
    block = [conv_norm(8, width, 1, nn.ReLU6(True)), conv_norm(width, width, 3, nn.Hardswish(True), groups=width)]
    return nn.Sequential(conv_norm(), residual(*block, conv_norm(width, 8, 1)), conv(8, 8, 1))


def convnext():
    def block(m, x):
        return m.gain * m.mlp(m.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2) + x

    mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
    return nn.Sequential(conv(), Net(block, depthwise=conv(8, 8, 7, groups=8), mlp=mlp, gain=torch.rand(8, 1, 1)))


def decoder():
    body = [layer for _ in range(2) for layer in (nn.GroupNorm(2, 8), nn.SiLU(), conv())]
    return nn.Sequential(conv(), residual(*body), nn.Upsample(scale_factor=2), conv(), nn.GroupNorm(4, 8), conv(8, 3))


def video():
    def causal():
        return Net(lambda m, x: m.conv(F.pad(x, (1, 1, 1, 1, 2, 0))), conv=nn.Conv3d(8, 8, 3))

    return nn.Sequential(causal(), nn.GroupNorm(2, 8), nn.SiLU(), causal(), nn.Upsample(None, (1, 2, 2)), causal())


def vocoder():
    def leaky_conv(taps, dilation):
        return nn.LeakyReLU(0.1), nn.Conv1d(8, 8, taps, padding="same", dilation=dilation)

    up = nn.LeakyReLU(0.1), nn.ConvTranspose1d(8, 8, 4, 2, 1)
    return nn.Sequential(*leaky_conv(3, 1), *up, residual(*leaky_conv(3, 3), *leaky_conv(5, 1)), *up, nn.Tanh())


def diffusion():
    def block(m, x):
        h = m.first(x) + m.embed(x.mean((2, 3)))[:, :, None, None]
        h = m.norm(h)
        return (m.second(h * torch.sigmoid(h)) + x) / 1.0

    return Net(block, first=conv(), embed=nn.Linear(8, 8), norm=nn.GroupNorm(2, 8), second=conv())


def excitation():
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(8, 4, 1), nn.ReLU(), conv(4, 8, 1), nn.Sigmoid())
    return nn.Sequential(conv_norm(8, 8, 3, nn.SiLU(True)), Net(lambda m, x: m.gate(x) * x, gate=gate), conv_norm())


def style():
    modes = ("reflect", "replicate", "circular")
    blocks = [(conv(padding_mode=mode), nn.InstanceNorm2d(8, affine=mode == "reflect"), nn.ELU()) for mode in modes]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def inception():
    return Net(
        lambda m, x: m.last(torch.cat([m.a(x), m.b(x), x], 1)),
        a=conv_norm(8, 8, 1, nn.ReLU()),
        b=conv_norm(8, 16, 3, nn.ReLU()),
        last=nn.Sequential(conv(32, 8), nn.AvgPool2d(2), nn.BatchNorm2d(8), nn.Mish(), conv()),
    )


def dense():
    def grow(m, x):
        parts = [m.first(x)]
        for layer in m.layers:
            parts.append(layer(torch.cat(parts, 1)))
        return m.last(torch.cat(parts, 1)) + parts[0]

    layers = [nn.Sequential(conv(width, 8), nn.LeakyReLU(0.2, True)) for width in (8, 16, 24)]
    layers.append(nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(True), conv(32, 8, 1)))
    return Net(grow, first=conv(), layers=nn.ModuleList(layers), last=conv(40, 8))


def detector():
    def run(m, x):
        parts = list(m.first(x).chunk(2, 1))
        parts.append(m.block(parts[-1]))
        pooled = [m.second(torch.cat(parts, 1))]
        for _ in range(2):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        return m.last(torch.cat(pooled, 1))

    first, second = conv_norm(8, 16, 1, nn.SiLU()), conv_norm(24, 8, 1, nn.SiLU())
    return Net(run, first=first, block=residual(conv_norm(8, 8, 3, nn.SiLU())), second=second, last=conv(24, 8, 1))


def plain():
    stages = [(conv(), nn.ReLU(True), nn.MaxPool2d(2)), (conv(), nn.LeakyReLU(0.1), nn.MaxPool2d(3, 2, 1))]
    return nn.Sequential(*stages[0], *stages[1], conv(), nn.ReLU6(), nn.MaxPool2d(2, 1))


IMAGE = (3, 8, 10, 12)
SHAPES = {video: (2, 8, 3, 6, 5), vocoder: (3, 8, 20)}
NETWORKS = [
    resnet,
    bottlenecks,
    mobilenet,
    convnext,
    decoder,
    video,
    vocoder,
    diffusion,
    excitation,
    style,
    inception,
    dense,
    detector,
    plain,
]


def prepare(make, device="cpu", dtype=torch.float64, shape=None):
    """The network with no parameter or buffer at a value that could hide a fault, and an input."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model = make()
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.copy_(torch.rand_like(tensor) + 0.5 if tensor.min() > 0 else torch.randn_like(tensor) / 2)
    return model.to(device, dtype), torch.randn(shape or SHAPES.get(make, IMAGE)).to(device, dtype)


def step(model, run, x, autocast=None):
    """The outputs, then the gradients if there are any, and then the buffers."""
    model.zero_grad()
    x = x.detach().requires_grad_(torch.is_grad_enabled())
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        outputs = tree_leaves(run(x))
    gradients = []
    if torch.is_grad_enabled():
        weights = torch.Generator().manual_seed(1)
        floats = [y for y in outputs if y.requires_grad]
        sum((y * torch.randn(y.shape, generator=weights).to(y.device)).sum() for y in floats).backward()
        gradients = [tensor.grad for tensor in (x, *model.parameters()) if tensor.grad is not None]
    return outputs, gradients, [buffer.clone() for buffer in model.buffers()]


def compare(model, *inputs, backend=None, tolerance=1e-9, **settings):
    """Asserts that the compiled model does what the eager one does, and gives the backend's explanation."""
    # Doubles are compared on the host: on a GPU, PyTorch's hard activations have a float's 1/6.
    device = "cpu" if inputs[0].dtype is torch.float64 else inputs[0].device
    explanation, twin = Explanation(), copy.deepcopy(model).to(device)
    compiled = torch.compile(model, backend=backend or recording_backend(explanation), **settings)
    for x in inputs:
        ours, stock = step(model, compiled, x), step(twin, twin, x.to(device))
        torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance, check_device=False)
    return explanation


def error(results, exact):
    ours, theirs = (
        torch.cat([tensor.detach().double().flatten() for tensor in tensors]) for tensors in (results, exact)
    )
    return float((ours - theirs).norm() / theirs.norm())


def summary(explanation):
    """How often each call was made, with all that it took in but a bias."""
    calls = (call for call in explanation.calls if call.name != "pack_filters")
    return dict(Counter(" ".join([c.name, *(part for part in c.took if part != "bias")]) for c in calls))


def left(explanation):
    return {name for name, _ in explanation.left}
