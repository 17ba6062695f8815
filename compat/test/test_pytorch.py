"""Stock PyTorch on cuDNN's descriptor API, with the preload. CONVPRIM_PRELOAD names libconvprim_cudnn.so."""

import copy
import importlib.util
import os
import subprocess
import sys

import pytest


def train():
    import torch
    from torch import nn

    def step(model, x):
        x = x.detach().requires_grad_()
        y = model(x)
        return [y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])]

    layers = [nn.Conv2d(8, 32, 3, padding=1), nn.Conv2d(32, 32, 3, 2, groups=2), nn.ConvTranspose2d(32, 8, 2, 2)]
    stock, x = nn.Sequential(*layers).double(), torch.randn(4, 8, 21, 21, dtype=torch.double)
    exact = step(stock, x)
    for dtype, tf32, benchmark, layout, tolerance in [
        (torch.float, False, False, torch.contiguous_format, 1e-5),
        (torch.float, True, True, torch.channels_last, 4e-3),
        (torch.half, True, True, torch.contiguous_format, 4e-3),
        (torch.half, True, False, torch.channels_last, 4e-3),
    ]:
        with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=tf32):
            model = copy.deepcopy(stock).to("cuda", dtype, memory_format=layout)
            for got, wanted in zip(step(model, x.to("cuda", dtype, memory_format=layout)), exact, strict=True):
                assert (got.cpu().double() - wanted).norm() < tolerance * wanted.norm(), (dtype, tf32, layout)


def test_pytorch_trains_on_convprim():
    has_both = os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch")
    if not has_both and "CONVPRIM_REQUIRE_GPU" not in os.environ:
        pytest.skip("it needs a GPU and PyTorch")
    settings = {"LD_PRELOAD": os.environ["CONVPRIM_PRELOAD"], "TORCH_CUDNN_V8_API_DISABLED": "1", "CONVPRIM_LOG": "1"}
    result = subprocess.run([sys.executable, __file__], env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "goes to cuDNN" not in result.stderr
    calls = [line for line in result.stderr.splitlines() if line.startswith("--input")]
    for words in ["forward", "backward_data", "backward_filter"]:
        assert sum(f"--pass {words}" in line for line in calls) == 4 * 3, result.stderr


if __name__ == "__main__":
    train()
