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
        ({"w": random(4, 3, 3, 3).astype(np.float32)}, "float"),
        ({"x": np.zeros((1, 3, 8, 8), int)}, "x: its type"),
        ({"x": [[[1.0]]]}, "x: it is not an array"),
        ({"x": random(1, 3, 8, 8)[..., ::-1]}, "x: .*stride"),
        ({"out": np.broadcast_to(0.0, (1, 4, 6, 6))}, "out: it is read-only"),
        ({"out": np.empty((1, 4, 6, 5))}, "out has the shape"),
        ({"bias": random(5)}, "bias"),
        ({"stride": 0}, "stride"),
        ({"stride": 1.5}, "whole numbers"),
        ({"padding": (1, 2, 3)}, "3 entries"),
        ({"algorithm": "winograd"}, "implicit_gemm"),
    ],
)
def test_names_each_mistake(change, message):
    with pytest.raises(convprim.Error, match=message):
        convprim.convolution(**{"x": random(1, 3, 8, 8), "w": random(4, 3, 3, 3)} | change)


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
