"""The torch.compile backend. Most tests run the rewritten graphs without Inductor, whose compiler takes long."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from compile_cases import (
    DEVICES,
    NETWORKS,
    Net,
    bottlenecks,
    compare,
    conv,
    conv_norm,
    convnext,
    decoder,
    each_device,
    error,
    inception,
    left,
    prepare,
    residual,
    resnet,
    step,
    summary,
)
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import convprim.torch
from convprim.torch.compile import Explanation, backend
from convprim.torch.compile._explain import recording_backend

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# Calls that each network must make: for inference, and then for training.
EXPECTED = {
    "resnet": (
        ["forward batch_norm relu pooling", "forward batch_norm residual relu", "fold_batch_norms 5 layers"],
        ["forward statistics", "batch_norm residual relu", "backward_data residual relu_gradient norm_sums"],
    ),
    "bottlenecks": (["chain batch_norm residual relu batch_norm relu"], ["batch_norm residual relu"]),
    "mobilenet": (
        ["chain batch_norm clipped_relu batch_norm hardswish batch_norm residual"],
        ["backward_data hardswish_gradient norm_sums", "update_running_statistics 4 layers", "count_batches 4 layers"],
    ),
    "convnext": (
        ["layer_norm", "chain linear gelu linear scale residual"],
        [
            "backward_data linear gelu_gradient",
            "backward_filter linear bias_gradient",
            "layer_norm_gradient bias_gradient",
        ],
    ),
    "decoder": (
        ["group_norm silu", "forward upsampling statistics", "forward residual"],
        ["backward_data upsampling", "backward_filter upsampling", "group_norm_gradient residual bias_gradient"],
    ),
    "video": (
        ["forward padding statistics", "forward padding upsampling"],
        ["backward_data padding silu_gradient norm_sums", "backward_filter padding upsampling"],
    ),
    "vocoder": (
        ["forward residual leaky_relu", "backward_data leaky_relu", "forward leaky_relu input_leaky_relu"],
        ["backward_data leaky_relu_gradient residual", "forward leaky_relu_gradient"],
    ),
    "diffusion": (["forward shift statistics", "group_norm silu"], ["backward_data silu_gradient norm_sums"]),
    "excitation": (["forward batch_norm input_scale", "forward sigmoid"], ["batch_norm_gradient silu_gradient"]),
    "style": (["forward padding statistics", "group_norm elu"], ["backward_data padding elu_gradient norm_sums"]),
    "inception": (
        ["forward batch_norm relu concatenation", "forward pooling", "forward input_mish input_batch_norm"],
        ["batch_norm relu concatenation"],
    ),
    "dense": (
        ["forward leaky_relu concatenation", "forward input_relu input_batch_norm concatenation"],
        ["forward leaky_relu concatenation", "backward_data residual"],
    ),
    "detector": (
        [
            "forward batch_norm silu concatenation",
            "forward batch_norm silu residual concatenation",
            "max_pool concatenation",
        ],
        ["max_pool_gradient"],
    ),
    "plain": (["forward relu pooling"], ["backward_data relu_gradient", "backward_filter bias_gradient"]),
}


@each_device
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("make", NETWORKS)
def test_networks(make, training, device):
    model, x = prepare(make, device)
    with torch.set_grad_enabled(training):
        explanation = compare(model.train(training), x)
    assert not left(explanation) & {"convolution", "convolution_backward"}
    if device == "cpu":  # on a GPU, linear layers and layer norms are taken for 16-bit data alone
        assert set(EXPECTED[make.__name__][training]) <= summary(explanation).keys()


@each_device
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("mean", "is_taken"),
    [
        (lambda y: y.mean((2, 3)), True),
        (lambda y: y.mean((-1, -2), keepdim=True) * y, True),
        (lambda y: F.adaptive_avg_pool2d(y, 1), True),
        (lambda y: y.mean(3), False),
        (lambda y: y.mean((0, 2, 3)), False),
        (lambda y: y.transpose(1, 2).mean((2, 3)), False),
    ],
)
def test_means_over_all_pixels_are_calls(mean, is_taken, training, device):
    model, x = prepare(lambda: Net(lambda m, x: mean(m.layer(x)), layer=conv()), device)
    with torch.set_grad_enabled(training):
        explanation = compare(model, x, x[:1, :, 1:, 2:], dynamic=training)
    # On a GPU, means this small stay with Inductor.
    assert ("pixel_mean" in summary(explanation)) == (is_taken and device == "cpu")


@pytest.mark.parametrize(
    ("make", "device"), [(convnext, "cpu"), (decoder, "cpu"), *itertools.product(NETWORKS, DEVICES[1:])]
)
def test_autocast_is_as_accurate_as_stock(make, device):
    model, x = prepare(make, device, torch.float32)
    exact_model, stock_model = copy.deepcopy(model).double(), copy.deepcopy(model)
    compiled = torch.compile(model, backend=recording_backend(Explanation()))
    ours, stock = [], []
    for x in torch.randn(4, *x.shape, device=device):  # noqa: B020 (one ReLU that flips would decide a single step)
        exact = step(exact_model, exact_model, x.double())
        runs = step(model, compiled, x, torch.bfloat16), step(stock_model, stock_model, x, torch.bfloat16)
        assert [y.dtype for y in runs[0][0]] == [y.dtype for y in runs[1][0]]
        for errors, run in zip((ours, stock), runs, strict=True):
            errors.append([error(run[0], exact[0]), error(run[1], exact[1])])
    assert (torch.tensor(ours).mean(0) <= 1.5 * torch.tensor(stock).mean(0)).all()


def test_casts_to_float_around_layers_vanish():
    """A GPU's autocast runs group norms and upsampling in float."""

    def run(m, x):
        h = F.silu(m.norm(m.first(x).float()))
        return m.third(F.pad(F.interpolate(m.second(h).float(), scale_factor=2), (1, 0, 2, 0)))

    model, x = prepare(lambda: Net(run, first=conv(), norm=nn.GroupNorm(2, 8), second=conv(), third=conv()))
    explanation = Explanation()
    step(model.float(), torch.compile(model, backend=recording_backend(explanation)), x.float(), torch.bfloat16)
    assert {"group_norm silu", "backward_data padding upsampling"} <= summary(explanation).keys()
    casts = sum(count for (name, _), count in explanation.left.items() if name == "convert_element_type")
    assert casts == 2  # of x and of its gradient


def shared_layers(m, x):
    return m.block(m.block(x))


def read_twice(m, x):
    y = m.block[0](x)
    z = m.block[1](y)
    return y, z, F.silu(z), F.relu(y) + y


def residual_of_own_input(m, x):
    y = m.block[0](x)
    return F.gelu(m.block[1](y) + y)


def strides_that_show(m, x):
    y = m.block(x)
    return y.as_strided((5, 7), (11, 3)) * 2, y.view(3, -1), y[:, 1:].transpose(1, 2), torch.cumsum(y, 2).sort(1)[0]


def unusual_operands(m, x):
    y = torch.add(m.block[0](x), x, alpha=2)
    y = m.block[0](F.pad(y, (1, 1), value=1)) * x[:1, :1, :, :1] + x[0, 0, 0, 0]
    return m.block[0](F.pad(F.hardtanh(y), (-1, 2))), F.interpolate(m.block[0](x), scale_factor=1.5)


def pieces_without_a_convolution(m, x):
    y = F.pad(F.interpolate(m.block(x), scale_factor=(3, 1)), (2, 1, 0, 3), mode="circular")
    return F.max_pool2d(m.block[0](x), 2, return_indices=True), y, F.instance_norm(y)


def mutated_input(m, x):
    with torch.no_grad():
        m.block[0].weight.mul_(0.5)
    return m.block(x)


def graph_break(m, x):
    y = m.block[0](x)
    torch._dynamo.graph_break()
    return m.block(F.relu(y))


def branches(m, x):
    return torch.cond(x.sum() > 0, lambda x: F.silu(m.block[0](x)), lambda x: F.gelu(m.block[0](x)), (x,))


def checkpointed(m, x):
    for _ in range(2):
        x = checkpoint(lambda x: F.silu(F.group_norm(m.block[0](x), 2)) + x, x, use_reentrant=False)
    return x


def attention(m, x):
    tokens = m.block(x).flatten(2).transpose(1, 2)
    tokens = F.layer_norm(tokens, (8,))[:, None]
    return F.scaled_dot_product_attention(tokens, tokens, tokens)


ODD_MODELS = [
    *(shared_layers, read_twice, residual_of_own_input, strides_that_show, unusual_operands),
    *(pieces_without_a_convolution, mutated_input, graph_break, checkpointed, attention),
]


@pytest.mark.parametrize(
    ("function", "mode"), [*itertools.product(ODD_MODELS, ["inference", "training"]), (read_twice, "frozen")]
)
def test_odd_models(function, mode):
    model, x = prepare(lambda: Net(function, block=nn.Sequential(conv(), nn.BatchNorm2d(8), nn.ReLU())))
    with torch.set_grad_enabled(mode != "inference"):
        compare(model.train(mode == "training"), x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_outputs_and_gradients_keep_their_strides(layout):
    model, x = prepare(decoder)
    model, x = model.to(memory_format=layout), x.to(memory_format=layout).requires_grad_()
    y = torch.compile(model, backend=recording_backend(Explanation()))(x)
    gradients = torch.autograd.grad(y.sum(), [x, model[0].weight])
    assert all(tensor.is_contiguous(memory_format=layout) for tensor in (y, *gradients))


def test_checkpoints_save_only_their_inputs():
    def saved_bytes(function):
        model, x = prepare(lambda: Net(function, block=nn.Sequential(conv())), shape=(3, 8, 40, 40))
        saved = []
        compiled = torch.compile(model, backend=recording_backend(Explanation()))
        compiled(x).sum().backward()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
            compiled(x)
        return sum(saved) / x.nbytes

    assert 2 <= saved_bytes(checkpointed) < 2.1


def test_a_constant_factor_and_a_standardised_filter():
    def run(m, x):
        w = F.batch_norm(m.w.view(1, 8, -1), None, None, training=True).view_as(m.w)
        return F.conv2d(x, w, m.b, padding=1) * 0.2 + x

    model, x = prepare(lambda: Net(run, w=torch.randn(8, 8, 3, 3), b=torch.randn(8)))
    calls = summary(compare(model, x))
    assert "forward scale residual" in calls and "batch_norm" not in calls


def test_a_cache_that_the_forward_pass_overwrites():
    def run(m, x):
        y = m.conv(F.pad(m.cache, (2, 0)))
        m.cache.copy_(x.detach())
        return y + x

    model, x = prepare(lambda: Net(run, conv=conv(padding=(1, 0))))
    model.register_buffer("cache", torch.randn_like(x))
    compare(model, x, 2 * x)


def test_converted_models_are_fused_too():
    model, x = prepare(lambda: convprim.torch.convert(conv_norm(8, 8, 3, nn.ReLU())))
    assert {"forward statistics", "backward_filter"} <= summary(compare(model, x)).keys()


def test_dynamic_shapes():
    model, x = prepare(lambda: nn.Sequential(conv_norm(8, 8, 3, nn.ReLU(), stride=2), nn.Upsample(None, 2), conv()))
    with torch._dynamo.config.patch(error_on_recompile=True):
        compare(model, x, torch.randn(5, 8, 17, 14, dtype=x.dtype), dynamic=True)


@each_device
def test_a_deep_residual_network_with_inductor(device):
    """Inductor describes what leads to an operator that it does not know, which must not double with each block."""
    blocks = [residual(conv_norm(8, 8, 1), after=nn.ReLU()) for _ in range(32)]
    model, x = prepare(lambda: nn.Sequential(conv(), *blocks), device)
    compare(model, x, backend="convprim")


@each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_pass_a_global_pool_and_a_layer_norm_with_inductor(device, dynamic):
    """This is the head of ConvNeXt, in which stock Inductor 2.11 loses the gradient on the host."""

    def forward(m, x):
        pooled = F.adaptive_avg_pool2d(m.conv(x), 1)
        return m.linear(m.norm(pooled.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).flatten(1))

    model, x = prepare(lambda: Net(forward, conv=conv(), norm=nn.LayerNorm(8), linear=nn.Linear(8, 3)), device)
    compare(model, x.contiguous(memory_format=torch.channels_last), backend="convprim", dynamic=dynamic)


@each_device
def test_nothing_goes_stale_with_inductor(device):
    """Trains, evaluates and loads other weights, in step with an eager twin."""
    model, x = prepare(lambda: nn.Sequential(conv_norm(), residual(conv_norm(), after=nn.ReLU())), device)
    twin, first_state = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    runs = [(model, torch.compile(model, backend=backend)), (twin, twin)]

    def check():
        torch.testing.assert_close(*(step(module, run, x) for module, run in runs), rtol=1e-9, atol=1e-9)

    for _ in range(2):
        model.train(), twin.train()
        check()
        for module, _ in runs:
            torch.optim.SGD(module.parameters(), lr=0.01).step()
        model.eval(), twin.eval()
        with torch.no_grad():
            check()
    model.load_state_dict(first_state), twin.load_state_dict(first_state)
    with torch.no_grad():
        check()


@each_device
def test_concatenation_and_branches_with_inductor(device):
    model, x = prepare(lambda: nn.Sequential(inception(), Net(branches, block=nn.Sequential(conv()))), device)
    with torch.no_grad():
        compare(model.eval(), x, -x, backend=backend)


@each_device
@pytest.mark.parametrize("returns_residual", [False, True])
def test_chains_overwrite_only_residuals_that_end_with_inductor(device, returns_residual):
    def run(m, x):
        h = m.layers[:2](x)
        return m.layers[2:](h), h if returns_residual else x

    model, x = prepare(lambda: Net(run, layers=bottlenecks()), device)
    with torch.no_grad():
        compare(model.eval(), x, -x, x[:2], backend=backend)


@each_device
@pytest.mark.parametrize("returns_residual", [False, True])
def test_a_row_of_chains_adds_to_one_residual_with_inductor(device, returns_residual):
    def run(m, x):
        h = m.first(x)
        return m.third(m.second(h)), h if returns_residual else x

    def make():
        return Net(run, first=convnext(), second=convnext()[1], third=convnext()[1])

    model, x = prepare(make, device, torch.bfloat16)  # a GPU has chains for 16-bit data alone
    exact = copy.deepcopy(model).double().eval()
    with torch.no_grad():
        ours, code = run_and_get_code(torch.compile(model.eval(), backend=backend), x)
        assert error(ours, exact(x.double())) <= 1.5 * error(model(x), exact(x.double()))
    assert code[0].count("convprim.fused_chain_into.default(") == 3 - returns_residual


@each_device
@pytest.mark.parametrize("returns_input", [False, True])
def test_norms_overwrite_only_inputs_that_end_with_inductor(device, returns_input):
    def run(m, x):
        h = m.widen(x)
        return m.body(h) + m.skip(h), h if returns_input else x

    def make():
        body = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), conv(16, 8))
        return Net(run, widen=conv(8, 16), body=body, skip=nn.Conv2d(16, 8, 1))

    model, x = prepare(make, device)
    with torch.no_grad():
        compare(model, x, -x, backend=backend)
        calls = [call.name for call in compare(model, x).calls if call.name in ("forward", "group_norm")]
    assert calls.index("group_norm") == (1 if returns_input else 2)


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_a_timed_search_changes_no_result():
    model, x = prepare(resnet, "cuda", shape=(2, 8, 11, 13))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        compare(model, x, 2 * x)


def test_distributed_data_parallel():
    """Each filter of a megabyte ends a bucket, where Dynamo splits the graph."""
    layers = [conv_norm(8, 128, 1, nn.ReLU()), conv_norm(128, 128, 3, nn.ReLU()), conv(128, 128)]
    model, x = prepare(lambda: Net(lambda m, x: m.layers(x), layers=nn.Sequential(*layers)), shape=(2, 8, 4, 4))
    twin, explanation = copy.deepcopy(model), Explanation()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        compiled = torch.compile(parallel, backend=recording_backend(explanation))
        torch.testing.assert_close(step(model, compiled, x), step(twin, twin, x))
    finally:
        torch.distributed.destroy_process_group()
    assert summary(explanation)["backward_filter"] == 3


def train_with_synchronised_norms(rank, store):
    """Two processes share a GPU. Each has half of a batch, and must get its half of the whole batch's results."""
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    whole, x = prepare(resnet, "cuda", shape=(4, 8, 10, 12))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
    compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend=backend)
    ours, exact = compiled(x.chunk(2)[rank]), whole(x)
    (2 * ours.square().sum()).backward()
    exact.square().sum().backward()
    torch.testing.assert_close(ours, exact.chunk(2)[rank])
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in whole.parameters()])
    torch.testing.assert_close(model.state_dict(), whole.state_dict())
    torch.distributed.destroy_process_group()


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_synchronised_batch_norm_with_inductor(tmp_path):
    torch.multiprocessing.spawn(train_with_synchronised_norms, (tmp_path / "store",), nprocs=2)


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_cuda_graphs():
    model, x = prepare(resnet, "cuda")
    compare(model, x, 2 * x, x + 1, -x, backend=backend, mode="reduce-overhead")


def test_explain_prints_the_calls_and_changes_nothing(capsys):
    model, x = prepare(resnet)
    state = copy.deepcopy(model.state_dict())
    explanation = convprim.torch.explain(model, x)
    first = next(call for call in explanation.calls if call.name == "forward")
    assert (first.layer, first.shapes, first.took) == ("0.0", "3x8x10x12 * 8x8x3x3", ("statistics",))
    assert first.microseconds > 0 and first.kernel in capsys.readouterr().out and "/" in first.kernel
    assert "addmm" in left(explanation)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_backend_has_its_name():
    assert torch._dynamo.lookup_backend("convprim") is backend
