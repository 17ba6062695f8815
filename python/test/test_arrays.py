"""The package on NumPy arrays, against plain NumPy."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import convprim

ALGORITHMS = ["direct", "im2col", "implicit_gemm", "fft"]
GEOMETRY = {"stride": (2, 1), "padding": [(1, 2), 0]}


def random(*shape):
    return np.random.default_rng(math.prod(shape)).standard_normal(shape)


def reference(x, w):
    """The convolution with GEOMETRY."""
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 0)]), w.shape[2:], (2, 3))[:, :, ::2]
    return np.einsum("ncpqrs,kcrs->nkpq", windows, w)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_three_passes(algorithm):
    x, w = random(2, 3, 9, 8), random(4, 3, 3, 2)
    y = convprim.convolution(x, w, algorithm=algorithm, **GEOMETRY)
    assert_allclose(y, reference(x, w), atol=1e-12)
    dy, other_x, other_w = random(*y.shape), x[::-1] ** 2, w[::-1] ** 2
    dx = convprim.convolution_backward_data(dy, w, x.shape, algorithm=algorithm, **GEOMETRY)
    dw = convprim.convolution_backward_filter(x, dy, w.shape, algorithm=algorithm, **GEOMETRY)
    assert_allclose(np.vdot(dx, other_x), np.vdot(dy, reference(other_x, w)))
    assert_allclose(np.vdot(dw, other_w), np.vdot(dy, reference(x, other_w)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-2)])
def test_fuses_and_keeps_the_layout(dtype, tolerance):
    x = random(2, 9, 8, 3).astype(dtype).transpose(0, 3, 1, 2)
    w, bias, z = (array.astype(dtype) for array in (random(4, 3, 3, 2), random(8), random(2, 4, 5, 7)))
    y = convprim.convolution(x, w, bias[::2], residual=z, activation="relu", **GEOMETRY)
    assert y.dtype == dtype and y.transpose(0, 2, 3, 1).flags.c_contiguous
    expected = reference(x.astype(float), w.astype(float)) + z + bias[::2, None, None]
    assert_allclose(y, np.maximum(expected, 0), atol=tolerance)


def test_writes_into_a_view_and_nowhere_else():
    x, w, whole = random(2, 3, 9, 8), random(4, 3, 3, 2), np.full((2, 6, 5, 7), 7.0)
    x.flags.writeable = False
    out = whole[:, 1:5]
    assert convprim.convolution(x, w, out=out, **GEOMETRY) is out
    assert_allclose(whole[:, 1:5], reference(x, w), atol=1e-12)
    assert_array_equal(whole[:, [0, 5]], 7)


def test_takes_any_dlpack_array():
    class Wrapped:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    x, w, y = random(2, 3, 9, 8), random(4, 3, 3, 2), np.empty((2, 4, 5, 7))
    convprim.convolution(Wrapped(x), Wrapped(w), out=Wrapped(y), **GEOMETRY)
    assert_allclose(y, reference(x, w), atol=1e-12)
    with pytest.raises(convprim.Error, match="pass the output as out"):
        convprim.convolution(Wrapped(x), w)


def test_same_padding_and_an_empty_batch():
    assert convprim.convolution(random(1, 2, 11), random(3, 2, 4), padding="same", stride=2).shape == (1, 3, 6)
    assert convprim.convolution(np.empty((0, 2, 11)), random(3, 2, 4)).shape == (0, 3, 8)


def test_pooling_bias_and_activations():
    x = random(2, 3, 4, 6)
    windows = x.reshape(2, 3, 2, 2, 3, 2)
    top = windows.max((3, 5), keepdims=True)
    assert_array_equal(convprim.pool(x, 2), top.reshape(2, 3, 2, 3))
    assert_allclose(convprim.pool(x, 2, mode="average_include_padding"), windows.mean((3, 5)))
    assert_array_equal(convprim.pool_backward(np.ones((2, 3, 2, 3)), x, 2), (windows == top).reshape(x.shape))
    assert_allclose(convprim.bias_backward(x), x.sum((0, 2, 3)))
    assert_allclose(convprim.activation(x, "leaky_relu"), np.where(x > 0, x, 0.01 * x))
    assert_allclose(convprim.activation_backward(x, x, "tanh"), x / np.cosh(x) ** 2)
    expected = np.clip(x, 0, 0.5)
    assert_array_equal(convprim.activation(x, "clipped_relu", 0.5, out=x), expected)


def test_ranks():
    ranking = convprim.rank_algorithms((8, 16, 32, 32), (16, 16, 3, 3), device="host", math="strict")
    assert sorted(result.algorithm for result in ranking) == sorted(ALGORITHMS)
    assert [result.refusal is None for result in ranking] == [True, True, True, False]
    assert ranking[0].microseconds <= ranking[1].microseconds
    with pytest.raises(convprim.Error, match="rtx4090"):
        convprim.rank_algorithms((1, 1, 4), (1, 1, 1), device="v100")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": random(4, 5, 3, 3)}, "5 input channels"),
        ({"w": random(4, 3, 3)}, "3 axes"),
        ({"w": random(4, 3, 3, 3).astype(np.float32)}, "w holds float32, but must hold float64"),
        ({"w": random(4, 3, 3, 3)[..., ::-1]}, "negative stride.*flip=True"),
        ({"x": np.zeros((1, 3, 8, 8), np.uint8)}, "x holds uint8, but must hold one of float32"),
        ({"x": np.zeros((1, 3, 8, 8), complex)}, "x holds complex128"),
        ({"x": np.zeros((1, 3, 8, 8), ">f8")}, "x holds >f8"),
        ({"x": np.zeros((1, 3, 8, 8), object)}, "x holds object"),
        ({"x": [[[1.0]]]}, "x is of type list"),
        ({"x": None}, "x is of type NoneType"),
        ({"x": random(8, 8)}, r"x has the shape \(8, 8\).*x\[None, None\]"),
        ({"x": np.empty((1, 3, 0, 8))}, "only a batch may be empty"),
        ({"x": random(1, 3, 8, 8)[..., ::-1]}, r"negative stride: give x.copy\(\)"),
        ({"x": np.ma.masked_greater(random(1, 3, 8, 8), 1)}, "x is a masked array"),
        ({"bias": np.ma.masked_equal([1.0, 2, 3, 4], 2)}, "bias is a masked array"),
        ({"out": np.ma.masked_all((1, 4, 6, 6))}, "out is a masked array"),
        ({"out": np.broadcast_to(0.0, (1, 4, 6, 6))}, "out: it is read-only"),
        ({"out": np.empty((1, 4, 6, 5))}, "out has the shape"),
        ({"bias": random(5)}, r"bias has the shape \(5,\), but must have \(4,\)"),
        ({"residual": random(1, 4, 6, 5)}, "residual has the shape"),
        ({"stride": 0}, "stride has 0, but must be at least 1"),
        ({"stride": 1.5}, "whole numbers"),
        ({"stride": "2"}, "stride takes whole numbers, but has '2'"),
        ({"dilation": 2**70}, "dilation .* at most"),
        ({"groups": 1.0}, "groups takes whole numbers, but has 1.0"),
        ({"padding": -1}, "padding has -1"),
        ({"padding": (1, 2, 3)}, "3 entries"),
        ({"padding": "reflect"}, "'same', 'full'"),
        ({"padding_mode": "edge"}, "'replicate'"),
        ({"flip": "no"}, "True or False"),
        ({"algorithm": "winograd"}, "implicit_gemm"),
        ({"activation": np.tanh}, "activation is <ufunc"),
        ({"activation": "elu", "activation_parameter": "1"}, "activation_parameter is '1', but must be a number"),
        ({"stream": -1}, "stream has -1"),
    ],
)
def test_names_each_mistake(change, message):
    with pytest.raises(convprim.Error, match=message):
        convprim.convolution(**{"x": random(1, 3, 8, 8), "w": random(4, 3, 3, 3)} | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: convprim.norm(x, mode="group", groups=3), "4 channels.* 3 groups"),
        (lambda x: convprim.norm(x, groups=2), "only 'group' takes it"),
        (lambda x: convprim.norm(x[:1, :, :1]), "more than one value"),
        (lambda x: convprim.norm(x, random(8)[::2]), "weight has gaps"),
        (lambda x: convprim.norm(x, statistics=(random(4), random(5))), "the variance of statistics has the shape"),
        (lambda x: convprim.norm(x, mode="layer", running=(random(4), random(4))), "batch norm"),
        (lambda x: convprim.norm_backward(x, x, statistics=convprim.norm_statistics(x)), "training=True"),
        (lambda x: convprim.norm_backward(x, x, training=False), "needs the statistics"),
        (lambda x: convprim.upsample_backward(x, 4), "does not divide"),
        (lambda x: convprim.pool(x, 0), "window has 0"),
        (lambda x: convprim.pool_backward(x, x, 2), r"dy has the shape \(2, 4, 6\), but must have \(2, 4, 3\)"),
        (lambda x: convprim.convolution_backward_data(x, x, x), "input_shape is an array"),
        (lambda x: convprim.convolution_backward_filter(x, x, (4, 4, 1, 1)), "filter_shape has 4 axes"),
        (lambda x: convprim.rank_algorithms(x.shape, x.shape, workspace_limit="1G"), "workspace_limit takes whole"),
    ],
)
def test_names_each_mistake_in_other_functions(call, message):
    with pytest.raises(convprim.Error, match=message):
        call(random(2, 4, 6))


@pytest.mark.parametrize("name", [name for name in convprim.__all__ if name.islower()])
def test_lists_the_keywords_after_an_unknown_one(name):
    with pytest.raises(TypeError, match=rf"^{name}\(\) has no keyword 'strides': it takes \w+, "):
        getattr(convprim, name)(strides=2)


def test_takes_a_masked_array_that_hides_nothing():
    x = random(1, 2, 8)
    assert_array_equal(convprim.activation(np.ma.masked_invalid(x)), np.maximum(x, 0))


@pytest.mark.parametrize("knows_versions", [True, False])
@pytest.mark.parametrize(("stream", "told"), [(None, 1), (0, 1), (4096, 4096)])
def test_tells_a_gpu_library_the_stream(stream, told, knows_versions):
    streams = []

    class Pretender:
        """Claims to be on a GPU, but hands over the host's memory."""

        def __init__(self, array):
            self.array = array

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, *, stream=None, **options):
            if options and not knows_versions:
                raise TypeError("unknown keyword")
            streams.append(stream)
            return self.array.__dlpack__(**options)

    x, w, bias, y = random(2, 3, 9, 8), random(4, 3, 3, 2), np.ones(4), np.empty((2, 4, 5, 7))
    convprim.convolution(Pretender(x), Pretender(w), Pretender(bias), out=Pretender(y), stream=stream, **GEOMETRY)
    assert streams == [told] * 4
    assert_allclose(y, reference(x, w) + 1, atol=1e-12)


def test_flips_and_pads_in_full():
    x, w = random(20), random(6)
    assert_allclose(
        convprim.convolution(x[None, None], w[None, None], flip=True, padding="full")[0, 0], np.convolve(x, w)
    )


def test_threads_share_nothing():
    inputs, w = [random(n, 3, 9, 8) for n in range(1, 33)], random(4, 3, 3, 2)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: convprim.convolution(x, w, **GEOMETRY), inputs))
    for x, y in zip(inputs, outputs, strict=True):
        assert_allclose(y, reference(x, w), atol=1e-12)


def test_other_threads_run_during_a_call():
    x, w = random(64, 32, 32, 32), random(32, 32, 5, 5)

    def sees_the_output_half_written():
        y, seen = np.full((64, 32, 28, 28), np.nan), False
        worker = threading.Thread(target=convprim.convolution, args=(x, w), kwargs={"out": y, "algorithm": "direct"})
        worker.start()
        while worker.is_alive():
            seen |= len(set(np.isnan(y[:, 0, 0, 0].tolist()))) == 2  # tolist holds the GIL
            time.sleep(0.001)
        return seen

    assert any(sees_the_output_half_written() for _ in range(50))


@pytest.mark.parametrize("channels", [128, 1024])
def test_transforms_keep_their_bound_where_all_channels_round_alike(channels):
    numbers = np.random.default_rng(0)
    image, taps = (np.float32(10 ** numbers.normal(0, 1.5, shape)) for shape in [(4, 1, 42, 42), (64, 1, 3, 3)])
    exact = channels * convprim.convolution(np.float64(image), np.float64(taps), algorithm="direct")
    y = convprim.convolution(image.repeat(channels, 1), taps.repeat(channels, 1), algorithm="fft")
    np.testing.assert_allclose(y, exact, rtol=2**-8)
