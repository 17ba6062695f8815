"""convprim.torch.quantize, and the 8-bit calls that the backend makes of a quantized model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compile_cases import DEVICES, Net, conv, conv_norm, prepare, residual, summary
from torch import nn

from convprim.torch import quantize
from convprim.torch.compile import Explanation
from convprim.torch.compile._explain import recording_backend

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SHAPE = (4, 3, 12, 10)
# Of the relative error in the 2-norm, after some layers.
TOLERANCES = {torch.int8: 0.04, torch.float8_e4m3fn: 0.15}


def resnet():
    def body(inputs):
        return (
            conv_norm(inputs, 16, 1, nn.ReLU(True)),
            conv_norm(16, 16, 3, nn.ReLU6(), groups=16),
            conv_norm(16, 32, 1),
        )

    return nn.Sequential(
        conv_norm(3, 16, 3, nn.ReLU(True), nn.MaxPool2d(3, 2, 1)),
        residual(*body(16), skip=conv_norm(16, 32, 1), after=nn.ReLU(True)),
        residual(*body(32), after=nn.ReLU(True)),
        conv(32, 16),
    )


def quantized(make, device="cpu", real=torch.float32, dtype=torch.int8):
    model, x = prepare(make, device, real, SHAPE)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.weight.data[:2] *= x.new_tensor([-1, 0])  # trained norms have such weights too
    exact = copy.deepcopy(model).double().eval()
    assert quantize(model, [x, (x.flip(2), "labels")], dtype) is model
    return model, exact, x


@torch.no_grad()
def run(model, x, **settings):
    explanation = Explanation()
    return torch.compile(model, backend=recording_backend(explanation), **settings)(x), explanation


def error(y, exact):
    return float((y.double() - exact.detach()).norm() / exact.detach().norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("real", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_tensors_between_layers_have_8_bits(device, real, dtype):
    model, exact, x = quantized(resnet, device, real, dtype)
    y, explanation = run(model, x, fullgraph=True)
    assert [call.name for call in explanation.calls].count("forward_8bit") == 8
    assert summary(explanation)["forward_8bit batch_norm residual relu"] == 2
    conversions = sum(count for (name, _), count in explanation.left.items() if name == "clamp_max")
    assert conversions == 1 and y.dtype == real
    assert 0 < error(y, exact(x.double())) < TOLERANCES[dtype]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCES)
@torch.no_grad()
def test_with_inductor_after_a_cast_of_the_model(device, dtype):
    model, exact, x = quantized(resnet, device, dtype=dtype)
    model = model.bfloat16().to(memory_format=torch.channels_last)
    for compiled in (model, torch.compile(model, backend="convprim")):
        assert error(compiled(x.bfloat16()), exact(x.double())) < TOLERANCES[dtype]


def test_other_readers_get_the_values_of_an_8_bit_tensor():
    def forward(m, x):
        h = F.relu(m.second(F.relu(m.first(x))))
        return m.third(h) + h.mean((2, 3), keepdim=True) + F.interpolate(m.fourth(h), scale_factor=1)

    layers = {"first": conv(3, 16), "second": conv(16, 16), "third": conv(16, 16), "fourth": conv(16, 16, 1)}
    model, exact, x = quantized(lambda: Net(forward, **layers))
    y, explanation = run(model, x, dynamic=True)
    assert "forward_8bit relu" in summary(explanation)
    assert error(y, exact(x.double())) < TOLERANCES[torch.int8]
    with torch.autocast("cpu", torch.bfloat16):
        y, explanation = run(model, x)
    assert "forward_8bit relu" in summary(explanation)
    assert error(y, exact(x.double())) < TOLERANCES[torch.int8]


def test_a_layer_that_would_lose_accuracy_stays():
    def make():
        model = nn.Sequential(conv(3, 16), conv(16, 16), conv(16, 16))
        model[0].weight.data[0] *= 1e4
        model[1].weight.data[:, 0] = 0
        return model

    model, _, _ = quantized(make)
    assert [isinstance(layer.weight, nn.Parameter) for layer in model] == [True, True, False]


def test_nothing_goes_stale_and_gradients_reach_the_input():
    model, _, x = quantized(resnet)
    state = copy.deepcopy(model.state_dict())
    before = run(model, x)[0]
    model[3].weight = -model[3].weight
    model[3].bias.data.neg_()
    torch.testing.assert_close(run(model, x)[0], -before)
    model.load_state_dict(state)
    torch.testing.assert_close(run(model, x)[0], before)
    x.requires_grad_()
    compiled = torch.compile(model, backend=recording_backend(Explanation()))
    ours, eager = (torch.autograd.grad(function(x).sum(), x)[0] for function in (compiled, model))
    assert error(ours, eager) < 0.2


@pytest.mark.parametrize(
    ("batches", "dtype", "words"),
    [
        ([], torch.int8, "batches is empty"),
        (torch.zeros(SHAPE), torch.int8, "put it in a list"),
        ([torch.zeros(SHAPE)], torch.uint8, "must be torch.int8 or"),
        ([torch.zeros(4, 5, 6, 7)], torch.int8, "3 channels"),
    ],
)
def test_bad_input_changes_nothing(batches, dtype, words):
    model = resnet()
    names = list(model.state_dict())
    with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
        quantize(model, batches, dtype)
    assert list(model.state_dict()) == names and not any(module._forward_hooks for module in model.modules())
    with pytest.raises(ValueError, match="quantized already"):
        quantize(quantized(resnet)[0], batches if isinstance(batches, list) else [batches])
