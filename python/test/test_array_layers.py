"""The array functions on PyTorch's tensors, on the host and on a GPU, against PyTorch in double."""

import pytest

import convprim

torch = pytest.importorskip("torch")
F = torch.nn.functional
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "clipped_relu": F.relu6,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "elu": F.elu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    # PyTorch's own two hold a sixth in float, even for double data.
    "hardsigmoid": lambda x: F.relu6(x + 3) / 6,
    "hardswish": lambda x: x * F.relu6(x + 3) / 6,
    "mish": F.mish,
}
NORMS = {
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    "layer": lambda x, w, b: F.layer_norm(x.movedim(1, -1), w.shape, w, b).movedim(-1, 1),
    "rms": lambda x, w, b: (F.rms_norm(x.movedim(1, -1), w.shape, w, 1e-5) + b).movedim(-1, 1),
}
# Of the largest expected value, for each time that a tensor is stored.
TOLERANCES = {torch.float64: 5e-13, torch.float32: 5e-6, torch.bfloat16: 2**-8}


class Maker:
    def __init__(self, device, dtype, channels_last):
        self.device, self.dtype, self.channels_last = device, dtype, channels_last
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape, dtype=None):
        values = torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last and len(shape) > 2 else values

    def check(self, result, expected, roundings=2):
        assert result.device.type == self.device
        bound = roundings * TOLERANCES[self.dtype] * expected.abs().max().item()
        torch.testing.assert_close(result.cpu().double(), expected.detach(), rtol=0, atol=bound)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[(torch.float64, False), (torch.float32, False), (torch.float32, True), (torch.bfloat16, True)], ids=str
)
def make(request, device):
    return Maker(device, *request.param)


def leaves(*tensors):
    return [tensor.cpu().double().contiguous().clone().requires_grad_() for tensor in tensors]


def gradients(y, inputs, dy):
    return torch.autograd.grad(y, inputs, dy.cpu().double().contiguous())


def spread(values):
    return values[..., None, None]


def pad(x, sides, mode):
    """Along H and W."""
    if mode != "symmetric":
        return F.pad(x, [*sides[1], *sides[0]], "constant" if mode == "zeros" else mode)
    for axis, (before, after) in zip((2, 3), sides, strict=True):
        size = x.shape[axis]
        x = torch.cat([x.flip(axis), x, x.flip(axis)], axis).narrow(axis, size - before, before + size + after)
    return x


@pytest.mark.parametrize("mode", ACTIVATIONS)
def test_activations(make, mode):
    x, dy = 3 * make(2, 5, 37) + 0.001, make(2, 5, 37)
    (exact,) = leaves(x)
    y = ACTIVATIONS[mode](exact)
    make.check(convprim.activation(x, mode), y)
    make.check(convprim.activation_backward(dy, x, mode), *gradients(y, [exact], dy))


@pytest.mark.parametrize("upsample", [1, (2, 3)])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular", "symmetric"])
def test_padding_modes_and_upsampling_in_three_passes(make, mode, upsample):
    x, w, sides = make(2, 8, 6, 7), make(16, 4, 3, 4), [(1, 2), (3, 0)]
    options = {
        "padding": sides,
        "padding_mode": mode,
        "upsample": upsample,
        "stride": (2, 1),
        "groups": 2,
        "flip": True,
    }
    exact = leaves(x, w)
    large = F.interpolate(exact[0], scale_factor=upsample)
    y = F.conv2d(pad(large, sides, mode), exact[1].flip(2, 3), stride=(2, 1), groups=2)
    dy = make(*y.shape)
    dx, dw = gradients(y, exact, dy)
    make.check(convprim.convolution(x, w, **options), y)
    make.check(convprim.convolution_backward_data(dy, w, x.shape, **options), dx)
    make.check(convprim.convolution_backward_filter(x, dy, w.shape, **options), dw)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("images", [(), (3,)])
def test_all_fused_parts(make, images, late):
    x, w, residual, dy = make(3, 8, 5, 6), make(16, 8, 3, 3), make(3, 16, 10, 12), make(3, 16, 10, 12)
    terms = [make(*images, channels) for channels in (8, 8, 16, 16)]
    before = {
        "input_scale": terms[0],
        "input_shift": terms[1],
        "input_activation": "silu",
        "upsample": 2,
        "padding": "same",
    }
    after = {"scale": terms[2], "bias": terms[3], "activation": "hardswish", "residual": residual}
    exact_x, exact_w, z, a, b, scale, bias = leaves(x, w, residual, *terms)
    sums = F.conv2d(F.interpolate(F.silu(spread(a) * exact_x + spread(b)), scale_factor=2), exact_w, padding=1)
    inner, activate = spread(scale) * sums + spread(bias), ACTIVATIONS["hardswish"]
    y = activate(inner) + z if late else activate(inner + z)
    roundings = 4  # x', the sums, the activation's input and y may each pass through memory
    make.check(convprim.convolution(x, w, **before, **after, residual_after_activation=late), y, roundings)
    make.check(convprim.convolution_backward_filter(x, dy, w.shape, **before), *gradients(sums, [exact_w], dy))


@pytest.mark.parametrize("mode", NORMS)
def test_a_convolution_hands_its_statistics_to_a_norm(make, mode):
    x, w, weight, bias, groups = make(3, 8, 9, 6), make(16, 8, 3, 3), make(16), make(16), 2 if mode == "group" else 1
    y, statistics = convprim.convolution_with_statistics(x, w, norm=mode, norm_groups=groups, padding=1)
    make.check(y, F.conv2d(*leaves(x, w), padding=1))
    result = convprim.norm(y, weight, bias, mode=mode, groups=groups, statistics=statistics)
    make.check(result, NORMS[mode](*leaves(y, weight, bias)))


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu"])
@pytest.mark.parametrize("pixels", [(11,), (5, 6), (2, 3, 4)])
@pytest.mark.parametrize("mode", NORMS)
def test_norms(make, mode, pixels, activation):
    x, residual, dy = (make(3, 8, *pixels) for _ in range(3))
    weight, bias, sets = make(8), make(8), {"mode": mode, "groups": 2 if mode == "group" else 1}
    options = {**sets, "residual": residual, "activation": activation}
    exact = leaves(x, weight, bias, residual)
    y = ACTIVATIONS[activation or "identity"](NORMS[mode](*exact[:3]) + exact[3])
    make.check(convprim.norm(x, weight, bias, **options), y)
    expected = gradients(y, exact, dy)
    for kept in ({}, {"statistics": convprim.norm_statistics(x, **sets), "training": True}):
        for result, gradient in zip(
            convprim.norm_backward(dy, x, weight, bias, **options, **kept), expected, strict=True
        ):
            make.check(result, gradient)


def test_batch_norm_trains_and_then_infers(make):
    kind = torch.promote_types(make.dtype, torch.float32)
    x, dy, weight, bias = make(4, 8, 5, 6) + 2, make(4, 8, 5, 6), make(8, dtype=kind), make(8, dtype=kind)
    running = make(8, dtype=kind), make(8, dtype=kind).abs()
    exact, exact_running = leaves(x, weight, bias), [values.cpu().double().clone() for values in running]
    y = F.batch_norm(exact[0], *exact_running, *exact[1:], training=True, momentum=0.3)
    make.check(convprim.norm(x, weight, bias, running=running, momentum=0.3), y)
    for result, expected in zip(running, exact_running, strict=True):
        make.check(result, expected)
    y = F.gelu(F.batch_norm(exact[0], *exact_running, *exact[1:]))
    make.check(convprim.norm(x, weight, bias, statistics=running, activation="gelu"), y)
    results = convprim.norm_backward(dy, x, weight, bias, statistics=running, activation="gelu", training=False)
    assert results.residual is None
    for result, expected in zip(results[:3], gradients(y, exact, dy), strict=True):
        make.check(result, expected)


def test_upsampling_and_global_average_pooling(make):
    x, large, small = make(2, 8, 3, 4, 5), make(2, 8, 3, 8, 15), make(2, 8, 1, 1, 1)
    exact = leaves(x)
    y, mean = F.interpolate(*exact, scale_factor=(1, 2, 3)), F.adaptive_avg_pool3d(*exact, 1)
    make.check(convprim.upsample(x, (1, 2, 3)), y)
    make.check(convprim.upsample_backward(large, (1, 2, 3)), *gradients(y, exact, large))
    make.check(convprim.global_average_pool(x), mean)
    make.check(convprim.global_average_pool_backward(small, x.shape), *gradients(mean, exact, small))


def test_refuses_tensors_that_mean_more_than_their_memory():
    with pytest.raises(convprim.Error, match="resolve_neg"):
        convprim.activation(torch.ones(1, 1, 4, dtype=torch.complex64).conj().imag)
    with pytest.raises(convprim.Error, match="requires a gradient"):
        convprim.activation(torch.ones(1, 1, 4, requires_grad=True))


@needs_gpu
def test_waits_for_the_stream_on_which_another_library_writes():
    side = torch.cuda.Stream()

    class Foreign:
        """An array whose library works on a stream of its own."""

        def __init__(self, tensor):
            self.tensor = tensor

        def __dlpack_device__(self):
            return self.tensor.__dlpack_device__()

        def __dlpack__(self, **options):
            with torch.cuda.stream(side):
                return self.tensor.__dlpack__(**options)

    x, w = torch.ones(1, 1, 64, device="cuda"), torch.zeros(1, 1, 1, device="cuda")
    convprim.convolution(x, Foreign(w))
    w.fill_(1)  # loading a kernel would wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        w.fill_(3)
    assert convprim.convolution(x, Foreign(w)).eq(3).all()
