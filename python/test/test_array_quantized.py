"""The array functions on 8-bit numbers."""

import numpy as np
import pytest

import convprim
from convprim import Quantized

RANDOM = np.random.default_rng(8)


def random_bytes(shape, dtype):
    limits = np.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def stands_for(x):
    return (x.values.astype(float) - x.zero_point) * np.reshape(x.scale, (-1, 1, 1, 1))


def test_quantizing_rounds_to_even_and_saturates():
    x = np.float32([[[0.25, 0.75, 1.25, -100, 1000, np.nan]]])
    quantized = convprim.quantize(x, 0.5, 10, dtype=np.uint8)
    assert quantized.values.ravel().tolist() == [10, 12, 12, 0, 255, 10]
    assert convprim.dequantize(quantized).ravel().tolist() == [0, 1, 1, -5, 122.5, 0]
    assert convprim.dequantize(quantized, dtype="float64").dtype == np.float64


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_convolution_with_every_part(channels_last):
    def laid_out(values):
        return values.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2) if channels_last else values

    x = Quantized(laid_out(random_bytes((2, 8, 9, 9), np.uint8)), 1 / 64, 120)
    w = Quantized(random_bytes((6, 4, 3, 3), np.int8), np.float32(2.0 ** RANDOM.integers(-10, -7, 6)))
    z = Quantized(laid_out(random_bytes((2, 6, 9, 9), np.int8)), 1 / 32)
    bias, largest = np.arange(6, dtype=np.float32) / 4, np.zeros(1, np.float32)
    options = {"padding": 1, "groups": 2, "activation": "relu"}
    expected = convprim.convolution(stands_for(x), stands_for(w), bias.astype(float), residual=stands_for(z), **options)
    y = convprim.quantized_convolution(
        x, w, bias, residual=z, output_scale=1 / 16, output_zero_point=3, largest_magnitude=largest, **options
    )
    assert (y.values.dtype, y.scale, y.zero_point) == (np.uint8, 1 / 16, 3)
    np.testing.assert_array_equal(y.values, np.minimum(np.rint(16 * expected) + 3, 255))
    assert largest[0] == expected.max()


def test_without_an_output_scale_the_result_is_float():
    dy, w = Quantized(random_bytes((1, 4, 5, 5), np.int8), 0.5), Quantized(random_bytes((4, 3, 2, 2), np.int8), 0.25)
    dx = convprim.quantized_convolution_backward_data(dy, w, (1, 3, 10, 10), stride=2).values
    assert dx.dtype == np.float32
    expected = convprim.convolution_backward_data(stands_for(dy), stands_for(w), dx.shape, stride=2)
    np.testing.assert_array_equal(dx, expected)


def test_pooling_keeps_the_quantization():
    x = Quantized(random_bytes((2, 3, 6, 6), np.uint8), 0.1, 7)
    y = convprim.quantized_pool(x, 2)
    assert y[1:] == x[1:]
    np.testing.assert_array_equal(y.values, x.values.reshape(2, 3, 3, 2, 3, 2).max((3, 5)))


def test_the_query_takes_8_bit_types():
    ranking = convprim.rank_algorithms((8, 128, 28, 28), (128, 128, 3, 3), dtype="int8", layout="nhwc", device="host")
    assert [line.algorithm for line in ranking if line.refusal] == ["fft"]


X, W = Quantized(np.ones((1, 2, 4), np.int8)), Quantized(np.ones((3, 2, 1), np.int8))


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        (X.values, W, {}, "x is of type ndarray: give Quantized"),
        (X._replace(scale=0), W, {}, "x: scale is 0"),
        (X, W._replace(scale=np.nan), {}, "scale"),
        (X, W._replace(scale=np.float32([1, -1, 1])), {}, r"filterScales\[1\] is -1"),
        (X, W._replace(scale=np.float32([1, 1])), {}, r"w's scale has the shape \(2,\), but must have \(3,\)"),
        (X._replace(zero_point=200), W, {}, "must be from -128 to 127"),
        (Quantized(np.ones((1, 2, 4), np.float32)), W, {}, "x holds float32, but must hold one of int8"),
        (X, W, {"output_zero_point": 3}, "only the 8-bit types have a quantization"),
        (X, W, {"dtype": "int16"}, "dtype"),
        (X, W, {"dtype": "float8_e4m3fn"}, "numpy has no type float8_e4m3fn"),
    ],
)
def test_a_mistake_is_named(x, w, options, message):
    with pytest.raises(convprim.Error, match=message):
        convprim.quantized_convolution(x, w, **options)
