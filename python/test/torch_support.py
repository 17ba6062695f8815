"""What the tests of convprim.torch share."""

import contextlib
import ctypes
import os
import re

import pytest
import torch
from torch import nn

import convprim.torch
from convprim import _core
from convprim.torch import _enable

HAS_GPU = torch.cuda.is_available() or "CONVPRIM_REQUIRE_GPU" in os.environ
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@contextlib.contextmanager
def enabled():
    """With the kernels that `enable` installs only for a GPU on the host too, so that CI runs them."""
    _enable.replace_kernels({"CPU": _enable.PORTABLE, "CUDA": _enable.EVERYTHING})
    try:
        yield
    finally:
        convprim.torch.disable()


@contextlib.contextmanager
def log():
    """Gives a list that grows by the library's log."""
    lines, set_callback = [], ctypes.CDLL(_core.__file__).convprimSetLogCallback
    callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(lambda line, _: lines.append(line.decode()))
    set_callback(callback, None)
    try:
        yield lines
    finally:
        set_callback(None, None)


def served(lines):
    return set(re.findall(r"aten::(\w+) ran on convprim", "\n".join(lines)))


def declined(lines):
    return [line for line in lines if "is left to PyTorch" in line]


def network():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3, groups=16)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(16, 8, 2, stride=2), nn.AvgPool2d(3, 2, ceil_mode=True))


def derivatives(module, x):
    """The output, and first and second derivatives of a function of it."""
    x = x.detach().requires_grad_()
    inputs, y = [x, *module.parameters()], module(x)
    first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
    return [y, *first, *torch.autograd.grad(sum(part.square().sum() for part in first), inputs)]


def step(model, x):
    y = model(x)
    return [y, *torch.autograd.grad(y.float().square().sum(), list(model.parameters()))]


def relative_error(ours, exact):
    return ((ours.cpu().double() - exact).norm() / exact.norm()).item()
