"""What works in stock PyTorch gives the same after `enable()`, and after `convert`."""

import contextlib
import copy
import functools
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_support import declined, derivatives, enabled, log, needs_gpu, network, on_both, relative_error, served, step

import convprim.torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
both_ways = pytest.mark.parametrize("way", ["enable", "convert"])


@contextlib.contextmanager
def on_convprim(way, model):
    with enabled() if way == "enable" else contextlib.nullcontext():
        yield model if way == "enable" else convprim.torch.convert(copy.deepcopy(model))


def tangent(model, x):
    return func.jvp(model, (x,), (x.cos(),))


def dual_numbers(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))))


def per_sample_gradients(model, x):
    def loss(parameters, image):
        return func.functional_call(model, parameters, image[None]).square().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def jacobian(model, x):
    return torch.autograd.functional.jacobian(lambda x: model(x).sum((0, 2, 3)), x, vectorize=True)


def vmap_of_backward(model, x):
    y = model(x := x.clone().requires_grad_())
    return func.vmap(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True))(torch.stack([y, y.cos()]).detach())


def checkpointed(model, x):
    return torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), list(model.parameters()))


def inference(model, x):
    with torch.inference_mode():
        return model(x)


def traced(model, x):
    return step(torch.jit.trace(model, x), x)


def scripted(model, x):
    torch.jit.save(torch.jit.script(model), saved := io.BytesIO())
    return step(torch.jit.load(io.BytesIO(saved.getvalue())), x)


def exported(model, x):
    programs = [torch.export.export(model, (x,), strict=strict) for strict in (False, True)]
    operators = [list(str(node.target).encode()) for program in programs for node in program.graph.nodes]
    return [program.module()(x) for program in programs], operators


def exported_to_onnx(model, x):
    onnx = pytest.importorskip("onnx")
    torch.onnx.export(model, (x,), saved := io.BytesIO(), dynamo=False)
    return [list(node.op_type.encode()) for node in onnx.load_from_string(saved.getvalue()).graph.node]


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        step(model, x)
    return counter.get_total_flops()


def subclass(model, x):
    y = model(TwoTensor(x, 2 * x))
    return y.a, y.b


def complex_numbers(model, x):
    layer = copy.deepcopy(model[0])
    layer.weight, layer.bias = nn.Parameter(layer.weight * 1j), nn.Parameter(layer.bias * 1j)
    return layer(x * (1 + 2j))


def meta_shapes(model, x):
    return copy.deepcopy(model).to("meta")(x.to("meta")).shape


def threads(model, x):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda scale: step(model, scale * x), range(6)))


def deterministic(model, x):
    torch.use_deterministic_algorithms(True)
    try:
        return step(model[:2], x)
    finally:
        torch.use_deterministic_algorithms(False)


FEATURES = [
    *(derivatives, tangent, dual_numbers, per_sample_gradients, jacobian, vmap_of_backward, checkpointed, inference),
    *(traced, scripted, exported, exported_to_onnx, flops, subclass, complex_numbers, meta_shapes, threads),
    deterministic,
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@on_both
@both_ways
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gives_what_stock_gives(device, way, feature):
    stock, x = network().to(device, torch.double), torch.randn(2, 3, 12, 12, device=device, dtype=torch.double)
    expected = feature(stock, x)
    with on_convprim(way, stock) as model:
        assert_close(feature(model, x), expected)


@both_ways
def test_the_tangent_of_a_large_filter_and_gradients_without_a_bias(way):
    for stock, x, feature in [
        (nn.Conv2d(1, 6, 30), torch.randn(1, 1, 32, 32), tangent),
        (nn.Conv1d(4, 3, 3, bias=False), torch.randn(5, 4, 8), per_sample_gradients),
    ]:
        expected = feature(stock.double(), x.double())
        with on_convprim(way, stock) as model:
            assert_close(feature(model, x.double()), expected)


@on_both
def test_enable_and_disable(device):
    model, x = network().to(device), torch.randn(2, 3, 12, 12, device=device)
    for _ in range(2):
        convprim.torch.enable()
        convprim.torch.enable()
        try:
            with log() as lines:
                step(model, x)
                y = model(x)
            assert convprim.torch.is_enabled()
        finally:
            convprim.torch.disable()
        assert served(lines) >= {"_convolution", "convolution_backward"} and not declined(lines)
        with log() as lines:
            y.sum().backward()
            step(model, x)
        assert not lines and not convprim.torch.is_enabled()


def test_the_log_says_why_a_call_is_left_to_pytorch():
    x = torch.ones(1, 1, 4, dtype=torch.int64)
    with enabled(), log() as lines:
        assert nn.functional.conv1d(x, x).item() == 4
    assert len(lines) == 1 and "aten::_convolution is left to PyTorch: a tensor is not float32" in lines[0]


@needs_gpu
@pytest.mark.parametrize(("rows", "width", "is_ours"), [(2048, 768, True), (512, 4096, False), (8, 4096, True)])
def test_large_layer_norms_of_wide_rows_are_left_to_pytorch(rows, width, is_ours):
    x = torch.randn(rows, width, device="cuda")
    with enabled(), log() as lines:
        y = nn.functional.layer_norm(x, [width])
    assert ("native_layer_norm" in served(lines)) == is_ours
    torch.testing.assert_close(y, nn.functional.layer_norm(x, [width]))


@needs_gpu
@pytest.mark.parametrize(("size", "is_ours"), [(2, True), (3, False)])
def test_large_volumes_with_overlapping_max_windows_are_left_to_pytorch(size, is_ours):
    x = torch.randn(1, 64, 32, 64, 64, device="cuda")
    with enabled(), log() as lines:
        y = nn.functional.max_pool3d(x, size, 2)
    assert ("max_pool3d_with_indices" in served(lines)) == is_ours
    assert torch.equal(y, nn.functional.max_pool3d(x, size, 2))


@on_both
def test_mistakes_raise_pytorchs_errors(device):
    functional, x, w = nn.functional, torch.randn(1, 3, 8, 8, device=device), torch.randn(4, 3, 3, 3, device=device)
    for call in [
        lambda: functional.conv2d(x[:, :2], w),
        lambda: functional.conv2d(x.bool(), w.bool()),
        lambda: functional.conv2d(x.half(), w.half(), w[:, 0, 0, 0]),
        lambda: functional.conv2d(x, w, w[0, 0, 0]),
        lambda: functional.conv2d(x[..., :2], w),
        lambda: functional.conv2d(x, w, padding=-1),
        lambda: functional.conv2d(x, w, stride=0),
        lambda: functional.conv2d(x, w, groups=0),
        lambda: functional.conv_transpose2d(x, w.transpose(0, 1), output_padding=1),
        lambda: functional.max_pool2d(x, 2, padding=2),
        lambda: functional.avg_pool2d(x, 9),
        lambda: functional.avg_pool2d(x, 2, divisor_override=0),
    ]:
        with pytest.raises(RuntimeError) as expected:
            call()
        with enabled(), pytest.raises(RuntimeError) as ours:
            call()
        assert (ours.type, str(ours.value)) == (expected.type, str(expected.value))


@on_both
@both_ways
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_average_with_a_divisor(device, way, ceil_mode):
    stock, x = nn.AvgPool2d(3, 2, 1, ceil_mode, divisor_override=5), torch.randn(2, 8, 8, 7, dtype=torch.double)

    def output_and_gradient(module, x):
        y = module(x.requires_grad_())
        return y, *torch.autograd.grad(y.sin().sum(), x)

    expected = output_and_gradient(stock, x.clone())
    with on_convprim(way, stock) as module:
        ours = output_and_gradient(module, x.to(device, memory_format=torch.channels_last))
    assert_close(ours, expected, check_device=False)


@on_both
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("forward_is_ours", [False, True])
def test_either_side_reads_what_the_other_saved(device, layout, forward_is_ours, request):
    # Stock's own float error here grows with its threads, to past the tolerance.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = nn.BatchNorm2d(16), nn.MaxPool2d(3, 2, 1), nn.Tanh(), nn.GroupNorm(2, 16), nn.Tanh(), nn.LayerNorm(8)
    model, x = nn.Sequential(*layers).to(device), torch.randn(4, 16, 16, 16, device=device).to(memory_format=layout)
    inputs = [x.requires_grad_(), *model.parameters()]
    exact = copy.deepcopy(model).double()
    expected = [g.float() for g in torch.autograd.grad(exact(x.double()).sin().mean(), [x, *exact.parameters()])]
    with enabled() if forward_is_ours else contextlib.nullcontext():
        loss = model(x).sin().mean()
    with contextlib.nullcontext() if forward_is_ours else enabled():
        assert_close(torch.autograd.grad(loss, inputs), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_stand_in_for_cudnns_batch_norm_on_the_host(training, dtype):
    x = torch.randn(4, 6, 5, 3).to(dtype, memory_format=torch.channels_last).requires_grad_()
    weight, bias, running = torch.randn(6).requires_grad_(), torch.randn(6).requires_grad_(), torch.rand(2, 6) + 1

    def results(function):
        statistics = running.clone()
        y = function(x, weight, bias, *statistics, training, 0.3, 1e-3)[0]
        return y, statistics, *torch.autograd.grad(y, (x, weight, bias), x.detach().cos())

    expected = results(torch.native_batch_norm)
    registration = convprim._torch.install("CPU", ["cudnn_batch_norm", "cudnn_batch_norm_backward"])
    try:
        with enabled():
            assert_close(results(torch.cudnn_batch_norm), expected)
    finally:
        convprim._torch.uninstall(registration)


def test_weights_at_an_odd_address():
    x, w, bias = torch.randn(1, 2, 5), torch.randn(3, 2, 3), torch.randn(3)
    stored = [
        torch.frombuffer(bytearray(b"." + part.numpy().tobytes()), dtype=part.dtype, offset=1) for part in (w, bias)
    ]
    with enabled(), log() as lines:
        y = torch.conv1d(x, stored[0].view_as(w), stored[1])
    assert served(lines) == {"_convolution"}
    assert_close(y, torch.conv1d(x, w, bias))


def test_workers_of_a_data_loader():
    images, w = torch.randn(4, 3, 32, 32), torch.randn(8, 3, 3, 3)

    def collate(batch):
        return nn.functional.conv2d(torch.stack(batch), w)

    with enabled():
        expected = collate(list(images))
        batches = list(torch.utils.data.DataLoader(images, 2, num_workers=1, collate_fn=collate, timeout=60))
    assert_close(torch.cat(batches), expected)


def test_runs_a_script_unchanged(tmp_path):
    (tmp_path / "beside.py").write_text("SIZE = 5")
    (tmp_path / "script.py").write_text(
        "import sys, torch, beside\n"
        "torch.nn.Conv1d(2, 2, 3)(torch.ones(2, beside.SIZE))\n"
        "print(__name__, sys.argv[1:])\n"
        "sys.exit(3)\n"
    )
    command = [sys.executable, "-m", "convprim.torch", tmp_path / "script.py", "-m", "--help", "--", "a b"]
    result = subprocess.run(command, env=os.environ | {"CONVPRIM_LOG": "1"}, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (3, "__main__ ['-m', '--help', '--', 'a b']\n")
    assert served(result.stderr.splitlines()) == {"_convolution"} and "Warning" not in result.stderr


@needs_gpu
@both_ways
def test_follows_the_tf32_flag(way):
    stock, x = nn.Conv2d(128, 128, 3, bias=False), torch.randn(16, 128, 28, 28)
    exact = step(copy.deepcopy(stock).double().cuda(), x.double().cuda())
    with on_convprim(way, stock.cuda()) as model:
        for uses_cudnn, allowed, least, most in [(1, 0, 0, 5e-6), (0, 1, 0, 5e-6), (1, 1, 5e-5, 2e-3)]:
            with torch.backends.cudnn.flags(enabled=bool(uses_cudnn), allow_tf32=bool(allowed)):
                for ours, expected in zip(step(model, x.cuda()), exact, strict=True):
                    assert least < relative_error(ours, expected.cpu()) < most


@needs_gpu
def test_nvidias_override_forbids_tf32():
    program = """if True:
        import torch, convprim.torch
        x, w = torch.randn(16, 128, 28, 28).cuda(), torch.randn(128, 128, 3, 3).cuda()
        exact = torch.conv2d(x.double(), w.double())
        convprim.torch.enable()
        for y in torch.conv2d(x, w), convprim.torch.functional.conv2d(x, w):
            assert (y - exact).norm() / exact.norm() < 5e-6"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}, check=True)


@needs_gpu
@both_ways
def test_replays_in_a_cuda_graph(way):
    x, side, graph = torch.randn(4, 3, 16, 16, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with on_convprim(way, network().cuda()) as model:
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            step(model, x)
        with torch.cuda.graph(graph, stream=side):
            captured = step(model, x)
        x.normal_()
        graph.replay()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            assert_close(captured, step(model, x), rtol=0, atol=0)


@needs_gpu
def test_running_out_of_memory_raises_pytorchs_error():
    x, w = torch.ones(1, 1, 4096, 4096, device="cuda"), torch.ones(1 << 14, 1, 1, 1, device="cuda")
    with enabled(), pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        torch.conv2d(x, w)
