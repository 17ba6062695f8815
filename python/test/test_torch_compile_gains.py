"""The backend's rules that pay only on some kernels: loads, chains, joined shortcuts, and norms that move."""

import copy

import pytest
import torch
from compile_cases import (
    DEVICES,
    Net,
    bottlenecks,
    compare,
    conv,
    conv_norm,
    convnext,
    each_device,
    error,
    mobilenet,
    prepare,
    residual,
    resnet,
    step,
    summary,
    vocoder,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from convprim import _core
from convprim.torch.compile import Explanation, _kernels, backend
from convprim.torch.compile._explain import recording_backend

CAPABILITY = _core.capability(0) if "cuda" in DEVICES else 0  # of the card that CONVPRIM_CARD names, if any

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def infer_as_accurately_as_stock(model, x, exact_type):
    """Asserts that, and gives the backend's explanation."""
    explanation, exact_model = Explanation(), copy.deepcopy(model.eval()).to(exact_type)
    with torch.no_grad():
        ours, stock = torch.compile(model, backend=recording_backend(explanation))(x), model(x)
        exact = exact_model(x.to(exact_type))
    assert error([ours], [exact]) <= 1.5 * error([stock], [exact])
    return explanation


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("make", [resnet, mobilenet, vocoder])
def test_norms_and_activations_move_into_loads(make, training, monkeypatch):
    """The host has no kernel for which this pays, but gives the same results."""
    monkeypatch.setattr(_kernels, "transforms_as_it_loads", lambda convolution: True)
    model, x = prepare(make)
    with torch.set_grad_enabled(training):
        calls = " | ".join(summary(compare(model.train(training), x)))
    if make is vocoder:
        assert "backward_data | " in calls and calls.count("input_leaky_relu") >= 1 + training
    elif training:
        assert "backward_filter input_" in calls and "fold_batch_norms 1 layer" in calls


@pytest.mark.skipif(CAPABILITY < 80, reason="needs a GPU from sm_80 on")
def test_large_layers_apply_norms_in_their_loads():
    model, x = prepare(lambda: mobilenet(32), "cuda", torch.float32, (16, 8, 168, 168))
    explanation, exact_model, stock_model = Explanation(), copy.deepcopy(model), copy.deepcopy(model)
    ours = step(model, torch.compile(model, backend=recording_backend(explanation)), x, torch.bfloat16)
    stock, exact = step(stock_model, stock_model, x, torch.bfloat16), step(exact_model, exact_model, x)
    assert all(error(ours[i], exact[i]) <= 1.5 * error(stock[i], exact[i]) for i in range(2))
    assert sum("input_batch_norm" in call.took and "/input_" in call.kernel for call in explanation.calls) == 4


def residual_units(width=8):
    def unit(taps, dilation):
        first = nn.Conv1d(width, width, taps, padding="same", dilation=dilation)
        return residual(nn.LeakyReLU(0.1), first, nn.LeakyReLU(0.2), nn.Conv1d(width, width, taps, padding="same"))

    return nn.Sequential(nn.Conv1d(8, width, 1), unit(3, 1), unit(7, 3), nn.ReLU(), nn.Conv1d(width, 8, 2, 2))


@pytest.mark.parametrize("compiler", [None, backend])
def test_residual_units_are_chains_that_activate_their_inputs(compiler, monkeypatch):
    monkeypatch.setattr(_kernels, "is_one_line", lambda first, second: True)
    model, x = prepare(residual_units, shape=(2, 8, 50))
    with torch.no_grad():
        explanation = compare(model, x, backend=compiler)
    chains = [call for call in explanation.calls if call.name == "chain"]
    assert compiler or ["input_leaky_relu" in call.took for call in chains] == [True, True]


def test_residual_units_stay_apart_in_training(monkeypatch):
    monkeypatch.setattr(_kernels, "is_one_line", lambda first, second: True)
    model, x = prepare(residual_units, shape=(2, 8, 50))
    assert not any(call.startswith("chain") or "input_" in call for call in summary(compare(model, x)))


@pytest.mark.skipif(CAPABILITY != 90, reason="needs a Hopper card")
@pytest.mark.parametrize("width", [24, 64])
def test_residual_units_run_as_one_kernel(width):
    model, x = prepare(lambda: residual_units(width), "cuda", torch.bfloat16, (4, 8, 30000))
    explanation = infer_as_accurately_as_stock(model, x, torch.float32)
    assert sum(call.kernel.startswith("chain.line") for call in explanation.calls) == 2


def shortcuts(channels=8, wide=32):
    """Shortcuts at both strides, with and without a norm, and one that is the later of the two layers."""

    def block(inputs, stride):
        layers = conv_norm(inputs, channels, 1, nn.ReLU()), nn.Conv2d(channels, channels, 3, stride, 1)
        skip = nn.Sequential(nn.Conv2d(inputs, wide, 1, stride), nn.BatchNorm2d(wide))
        return residual(*layers, conv_norm(channels, wide, 1), skip=skip, after=nn.ReLU())

    plain = Net(
        lambda m, x: m.a(m.pool(x)) + m.b(x),
        pool=nn.Conv2d(wide, 8, 3, 2, 1),
        a=conv(8, 8, 1),
        b=nn.Conv2d(wide, 8, 1, 2, bias=False),
    )
    first = conv_norm(8, channels, 3, nn.ReLU(), nn.MaxPool2d(3, 1, 1))
    return nn.Sequential(first, block(channels, 1), block(wide, 2), plain)


@each_device
@pytest.mark.parametrize("compiler", [None, backend])
def test_shortcuts_join_their_layers(compiler, device, monkeypatch):
    monkeypatch.setattr(_kernels, "gains_from_one_product", lambda main, shortcut: True)
    model, x = prepare(shortcuts, device)
    with torch.no_grad():
        explanation = compare(model.eval(), x, backend=compiler)
    assert compiler or sum(call.took.count("shortcut") for call in explanation.calls) == 3


def test_shortcuts_with_dynamic_shapes_and_in_training(monkeypatch):
    monkeypatch.setattr(_kernels, "gains_from_one_product", lambda main, shortcut: True)
    model, x = prepare(shortcuts)
    assert not any("shortcut" in call for call in summary(compare(model, x)))
    with torch.no_grad():
        assert any("shortcut" in call for call in summary(compare(model.eval(), x, x[:, :, 1:, 2:], dynamic=True)))


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_large_shortcuts_join_their_layers():
    model, x = prepare(lambda: shortcuts(32, 256), "cuda", torch.bfloat16, (8, 8, 96, 96))
    explanation = infer_as_accurately_as_stock(model, x, torch.float32)
    assert any("shortcut" in call.took for call in explanation.calls)


@pytest.fixture
def covariances(monkeypatch):
    """Every 1x1 layer trains its batch norm from a covariance, whether that pays or not."""
    monkeypatch.setattr(_kernels, "gains_from_covariance", lambda convolution: True)


def expansions():
    blocks = [conv_norm(8, 16, 1, nn.SiLU()), conv_norm(16, 16, 3, groups=16), conv_norm(16, 8, 1)]
    recomputed = Net(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=conv_norm(8, 8, 1, nn.ReLU()))
    recomputed.block[1].track_running_stats = False  # eager PyTorch would update them twice
    return nn.Sequential(conv_norm(8, 8, 1), residual(*blocks), recomputed, nn.Upsample(None, 2), conv_norm(8, 8, 1))


@each_device
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (bottlenecks, {"forward batch_norm residual relu", "backward_data batch_norm_gradient relu_gradient"}),
        (mobilenet, {"forward batch_norm clipped_relu", "forward batch_norm_gradient residual"}),
        (resnet, {"backward_filter batch_norm_gradient"}),
        (expansions, {"forward batch_norm silu"}),
    ],
)
def test_norms_from_covariances(covariances, make, expected, device):
    model, x = prepare(make, device)
    assert expected | {"backward_filter covariance"} <= summary(compare(model, x, x + 3)).keys()


@each_device
def test_norms_from_covariances_with_dynamic_shapes_and_inductor(covariances, device):
    model, x = prepare(lambda: residual(conv_norm(8, 16, 1, nn.ReLU()), conv(16, 8)), device)
    with torch._inductor.config.patch(fx_graph_cache=False), torch._dynamo.config.patch(error_on_recompile=True):
        compare(model, x, torch.randn(5, 8, 7, 14).to(x), backend=backend, dynamic=True)


@each_device
@pytest.mark.parametrize(("mean", "shared"), [(0, 0), (30, 0), (0, 30)])
def test_norms_from_covariances_are_as_accurate_as_stock(covariances, mean, shared, device):
    """Also for channels with a large mean, and for a large signal that they share and the filters cancel."""
    side = 40 if device == "cpu" else 200
    model, x = prepare(lambda: conv_norm(32, 96, 1), device, torch.float32, (8, 32, side, side))
    model[0].weight.data -= model[0].weight.mean(1, keepdim=True) * bool(shared)
    x = x + mean + shared * torch.randn_like(x[:, :1])
    explanation, exact_model, stock_model = Explanation(), copy.deepcopy(model).double(), copy.deepcopy(model)
    ours = step(model, torch.compile(model, backend=recording_backend(explanation)), x, torch.bfloat16)
    stock, exact = step(stock_model, stock_model, x, torch.bfloat16), step(exact_model, exact_model, x.double())
    assert "backward_filter covariance" in summary(explanation)
    for a, b, c in zip(*([*run[0], *run[1], *run[2][:2]] for run in (ours, stock, exact)), strict=True):
        assert error([a], [c]) <= 1.5 * error([b], [c])


@pytest.fixture
def pooling_first(monkeypatch):
    monkeypatch.setattr(_kernels, "gains_from_pooling_first", lambda pool: True)
    monkeypatch.setattr(_kernels, "finds_sums_as_it_stores", lambda convolution: True)


def pooled_norms():
    """The first three pool before their norms. SiLU does not keep the order, and a skip reads the last one's result."""
    biased = conv(), nn.BatchNorm2d(8), nn.LeakyReLU(0.2), nn.MaxPool2d(2, 1)
    skipped = Net(lambda m, x: m.last(m.pool(x)) + x, pool=nn.MaxPool2d(3, 1, 1), last=conv())
    return nn.Sequential(
        *(conv_norm(8, 8, 3, nn.ReLU(True), nn.MaxPool2d(3, 2, 1)), *biased, conv_norm(8, 8, 1, nn.MaxPool2d(2, 1))),
        *(conv_norm(8, 8, 3, nn.SiLU(), nn.MaxPool2d(2, 1)), conv_norm(8, 8, 3, nn.ReLU()), skipped),
    )


def with_signed_norms(make, device, **settings):
    model, x = prepare(make, device, **settings)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.weight.data[::3] *= -1
    return model, x


@each_device
@pytest.mark.parametrize(("make", "count"), [(resnet, 1), (pooled_norms, 3)])
def test_pooling_before_norms(pooling_first, make, count, device):
    model, x = with_signed_norms(make, device)
    assert sum("sign" in call.took for call in compare(model, x).calls) == count


@each_device
def test_pooling_before_norms_with_dynamic_shapes_and_inductor(pooling_first, device):
    model, x = with_signed_norms(lambda: conv_norm(8, 8, 3, nn.ReLU(), nn.MaxPool2d(3, 2, 1), conv()), device)
    with torch._inductor.config.patch(fx_graph_cache=False):
        compare(model, x, torch.randn(5, 8, 14, 18).to(x), backend=backend, dynamic=True)


@each_device
def test_pooling_before_norms_is_as_accurate_as_stock(pooling_first, device):
    model, x = with_signed_norms(resnet, device, dtype=torch.float32, shape=(8, 8, 40, 40))
    explanation, exact_model, stock_model = Explanation(), copy.deepcopy(model).double(), copy.deepcopy(model)
    ours = step(model, torch.compile(model, backend=recording_backend(explanation)), x, torch.bfloat16)
    stock, exact = step(stock_model, stock_model, x, torch.bfloat16), step(exact_model, exact_model, x.double())
    assert any("sign" in call.took for call in explanation.calls)
    for a, b, c in zip(ours, stock, exact, strict=True):
        assert error(a, c) <= 1.5 * error(b, c)


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
@pytest.mark.parametrize("searches", [False, True])
@pytest.mark.parametrize("make", [bottlenecks, mobilenet, convnext])
def test_chains_of_16_bit_layers(make, searches):
    model, x = prepare(make, "cuda", torch.bfloat16, (16, 8, 90, 90))
    with torch.backends.cudnn.flags(enabled=True, benchmark=searches):
        explanation = infer_as_accurately_as_stock(model, x, torch.float64)
    assert any(call.name == "chain" for call in explanation.calls)
