"""Converted modules and `functional`, against stock PyTorch in double on the host."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch_support import derivatives, log, network, on_both, relative_error, served, step

import convprim
import convprim.torch
from convprim.torch import convert, functional

MODULES = [
    (nn.Conv1d(4, 6, 4, padding="same", dilation=3), (2, 4, 11)),
    (nn.Conv1d(4, 4, 3, stride=2, padding=2, groups=4, padding_mode="circular"), (4, 9)),
    (nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), groups=2, bias=False), (2, 4, 7, 6)),
    (nn.Conv2d(3, 2, 2, padding="same", padding_mode="reflect"), (2, 3, 5, 4)),
    (nn.Conv2d(3, 2, 3, padding=1, padding_mode="replicate"), (3, 5, 4)),
    (nn.Conv2d(3, 2, 1, padding="valid"), (0, 3, 4, 4)),
    (nn.Conv3d(2, 3, 2, stride=(1, 2, 1), padding=1), (1, 2, 3, 4, 3)),
    (nn.ConvTranspose1d(4, 6, 3, stride=3, padding=1, output_padding=2, groups=2), (2, 4, 5)),
    (nn.ConvTranspose2d(2, 3, 3, padding=(1, 3), dilation=3, output_padding=(2, 1)), (2, 2, 4, 3)),
    (nn.ConvTranspose3d(2, 2, 2, stride=2, bias=False), (2, 2, 3, 2)),
    (nn.MaxPool1d(3, 2, 1, dilation=2), (2, 3, 11)),
    (nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 3, 6, 7)),
    (nn.MaxPool3d(2), (2, 4, 5, 4)),
    (nn.AvgPool1d(3, 2, 1, count_include_pad=False), (2, 3, 8)),
    (nn.AvgPool2d(3, 2, 1, ceil_mode=True), (2, 3, 6, 7)),
    (nn.AvgPool2d(2, divisor_override=3), (2, 3, 4, 4)),
    (nn.AvgPool3d((1, 2, 3)), (1, 2, 2, 4, 6)),
]
each_module = pytest.mark.parametrize(("module", "shape"), MODULES, ids=[repr(module) for module, _ in MODULES])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@on_both
@each_module
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_matches_pytorch(device, module, shape, channels_last):
    stock, x = copy.deepcopy(module).double(), torch.randn(shape, dtype=torch.double)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    ours = convert(copy.deepcopy(stock)).to(device)
    assert type(ours) is getattr(convprim.torch, type(stock).__name__)
    assert_close(derivatives(ours, x.to(device)), derivatives(stock, x.contiguous()), check_device=False)


@on_both
def test_max_pool_gives_pytorchs_indices(device):
    x = torch.randn(2, 3, 5, 9, 8).round()  # with ties
    arguments = (2, 3, 2), (1, 2, 3), (1, 1, 0), (1, 2, 1), True, True
    ours = functional.max_pool3d(x.to(device), *arguments)
    assert_close(ours, nn.functional.max_pool3d(x, *arguments), check_device=False)


def test_convert_keeps_the_model():
    class Own(nn.Conv2d):
        pass

    model = nn.Sequential(network(), Own(8, 8, 1))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert convert(convert(model)) is model and type(model[1]) is Own
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    assert type(pickle.loads(pickle.dumps(model[0]))[0]) is convprim.torch.Conv2d


def test_weight_norm():
    stock, x = parametrizations.weight_norm(nn.Conv1d(3, 4, 3)).double(), torch.randn(2, 3, 8, dtype=torch.double)
    ours = convert(copy.deepcopy(stock))
    with log() as lines:
        expected = derivatives(stock, x)
        assert not lines
        assert_close(derivatives(ours, x), expected)
    assert served(lines) == {"convolution_overrideable", "convolution_backward_overrideable"}
    assert type(parametrize.remove_parametrizations(ours, "weight")) is convprim.torch.Conv1d


@on_both
def test_autocast_and_channels_last(device):
    stock, x = network(), torch.randn(4, 3, 16, 16)
    ours = convert(copy.deepcopy(stock)).to(device, memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        results = step(ours, x.to(device))
    assert results[0].dtype is torch.bfloat16 and results[0].is_contiguous(memory_format=torch.channels_last)
    assert results[1].dtype is torch.float32
    assert relative_error(results[0], stock.double()(x.double())) < 2e-2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "taps"), [(1, 3), (3, 1), (3, 3)])
def test_keeps_pytorchs_layout(layout, channels, taps):
    stock, x = nn.Conv2d(channels, 4, taps).to(memory_format=layout), torch.randn(2, channels, 6, 6)
    assert convert(copy.deepcopy(stock))(x).stride() == stock(x).stride()


@on_both
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(device, dynamic):
    torch.compiler.reset()
    model = convert(network()).to(device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for shape in [(2, 3, 12, 12), (3, 3, 16, 14)]:
        x = torch.randn(shape, device=device)
        expected = step(model, x)
        with log() as lines:
            assert_close(step(compiled, x), expected)
        assert served(lines) == {"convolution_overrideable", "convolution_backward_overrideable"}


def test_tools_that_go_by_a_modules_class():
    model = convert(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))).eval()
    x = torch.randn(2, 3, 8, 8)
    assert [node.op for node in torch.fx.symbolic_trace(model).graph.nodes][1:-1] == ["call_module"] * 4
    fused = torch.ao.quantization.fuse_modules(model, [["0", "1", "2"]])
    assert type(fused[0]) is torch.ao.nn.intrinsic.ConvReLU2d
    assert_close(fused(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_quantizes():
    quantization, x = torch.ao.quantization, torch.randn(2, 3, 8, 8)
    model = convert(nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 4, 3), quantization.DeQuantStub())).eval()
    model.qconfig = quantization.default_qconfig
    prepared = quantization.prepare(model)
    prepared(x)
    assert type(quantization.convert(prepared)[1]) is torch.ao.nn.quantized.Conv2d


def test_a_model_that_an_earlier_release_saved_loads():
    module = pickle.loads(b"cconvprim.torch._modules\nConv2d\n)\x81.")
    module.__setstate__(vars(nn.Conv2d(3, 4, 3)))
    with log() as lines:
        module(torch.randn(1, 3, 5, 5))
    assert served(lines) == {"convolution_overrideable"}


@on_both
def test_autocast_casts_a_weight_once_in_a_region(device):
    module, x = convert(nn.Conv2d(4, 4, 3)).to(device), torch.randn(1, 4, 5, 5, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        outputs = [module(x) for _ in range(3)]
    assert len({y.grad_fn._saved_weight.data_ptr() for y in outputs}) == 1
    module.weight.data.zero_()
    with torch.autocast(device, torch.bfloat16):
        assert_close(module(x)[0, :, 0, 0], module.bias.bfloat16())


@pytest.mark.parametrize("module", [nn.MaxPool3d(2), nn.AvgPool3d(2), nn.MaxPool2d(2), nn.AvgPool2d(2)], ids=repr)
def test_pooling_has_pytorchs_type_under_autocast(module):
    x = torch.randn(2, 4, 4, 4).bfloat16()
    with torch.autocast("cpu"):
        assert_close(convert(copy.deepcopy(module))(x), module(x))


def test_runs_on_convprim_under_a_default_device():
    with torch.device("cpu"), log() as lines:
        convert(nn.Conv1d(2, 2, 1))(torch.randn(2, 3))
    assert served(lines) == {"convolution_overrideable"}


def test_mistakes_raise():
    x, w = torch.randn(1, 3, 8, 8), torch.randn(4, 3, 3, 3)
    for call, message in [
        (lambda: functional.conv2d(x[:, :2], w), "channels"),
        (lambda: functional.conv2d(x, w.double()), "type"),
        (lambda: functional.conv1d(x, w), "Expected 2D"),
        (lambda: functional.conv2d(x, w, stride=2, padding="same"), "strided"),
        (lambda: functional.conv_transpose2d(x, w.transpose(0, 1), output_padding=1), "output padding"),
        (lambda: functional.max_pool2d(x, 2, padding=2), "half"),
        (lambda: convprim.convolution(x, w.clone().requires_grad_()), "requires a gradient"),
    ]:
        with pytest.raises(convprim.Error, match=message):
            call()


@on_both
def test_plain_functions_take_tensors(device):
    x, w, bias = (torch.randn(shape).bfloat16() for shape in [(2, 8, 9, 9), (8, 8, 3, 3), (8,)])
    y = convprim.convolution(
        x.to(device, memory_format=torch.channels_last), w.to(device), bias.to(device), algorithm="im2col"
    )
    assert y.device.type == device and y.is_contiguous(memory_format=torch.channels_last)
    assert relative_error(y, nn.functional.conv2d(x.double(), w.double(), bias.double())) < 4e-3


def test_two_processes_train_together():
    example = Path(__file__).parents[2] / "examples" / "distributed" / "train.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run([*launcher, example], env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    lines = [line.split() for line in result.stdout.splitlines() if line.startswith("process")]
    assert len(lines) == 2 and lines[0][-1] == lines[1][-1]  # the same weights, from different data
    assert all(float(line[5]) < float(line[3]) / 2 for line in lines)


@pytest.mark.skipif("CONVPRIM_TEST_PRETRAINED" not in os.environ, reason="it downloads a model")
def test_pretrained_resnet_gives_the_same_logits():
    import timm

    model, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        expected = model(x)
        assert_close(convert(model)(x), expected, rtol=0, atol=1e-4)
    assert not any(type(module) in (nn.Conv2d, nn.MaxPool2d) for module in model.modules())
