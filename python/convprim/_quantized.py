"""Arrays of 8-bit numbers: conversion, convolution and pooling. docs/quantization.md has the arithmetic."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from typing_extensions import Unpack

from . import _core
from ._arguments import (
    BACKWARD_DATA,
    BYTE_TYPES,
    FLOAT,
    FORWARD,
    INT32,
    REAL_TYPES,
    TYPES,
    PerAxis,
    choose,
    integer,
    keywords,
    optional_activation,
    real,
)
from ._arrays import Home
from ._convolution import Geometry, PassOptions, describe, run_pass
from ._core import Array, Error
from ._layers import PoolingOptions, describe_pooling

_ANY_TYPE = range(len(TYPES))


class Quantized(NamedTuple):
    """An element q of `values` stands for scale * (q - zero_point).

    A filter's scale may also be an array of floats, with one for each channel of the output.
    """

    values: Any
    scale: Any = 1.0
    zero_point: int = 0


class QuantizedOptions(Geometry, total=False):
    dtype: Any
    output_scale: float
    output_zero_point: int
    residual: Any
    activation: str | None
    activation_parameter: float | None
    largest_magnitude: Any
    algorithm: str
    stream: int | None


def _require_quantized(name: str, value: object) -> None:
    if not isinstance(value, Quantized):
        raise Error(f"{name} is of type {type(value).__name__}: give Quantized(values, scale, zero_point)")


def _set_quantization(name: str, view: Array, scale: object, zero_point: object) -> None:
    given = real(f"{name}'s scale", scale), integer(f"{name}'s zero point", zero_point, -128, 255)
    if view.type in BYTE_TYPES or given != (1, 0):
        try:
            view.set_quantization(*given)
        except Error as error:
            raise Error(f"{name}: {error}") from None


def _home_of(name: str, x: Quantized, stream: int | None) -> Home:
    _require_quantized(name, x)
    home = Home(name, x.values, stream, BYTE_TYPES)
    _set_quantization(name, home.view, x.scale, x.zero_point)
    return home


def _output_types(dtype: Any, usual: int, allowed: Sequence[int]) -> list[int]:
    """The type of a new output first, and then those that `out` may have."""
    if dtype is None:
        return [usual, *allowed]
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    return [allowed[choose("dtype", name, [TYPES[kind] for kind in allowed])]]


@keywords()
def quantize(
    x: Any, scale: float, zero_point: int = 0, *, dtype: Any = None, out: Any = None, stream: int | None = None
) -> Quantized:
    """Divides by the scale, rounds to the nearest with ties to even, adds the zero point and saturates.

    `dtype` is int8, which is the default, uint8 or float8_e4m3fn.
    """
    home = Home("x", x, stream)
    y, y_view = home.output(out, home.view.shape, _output_types(dtype, BYTE_TYPES[0], BYTE_TYPES))
    _set_quantization("the output", y_view, scale, zero_point)
    _core.transform(home.view, y_view, home.stream)
    return Quantized(y, scale, zero_point)


@keywords()
def dequantize(x: Quantized, *, dtype: Any = None, out: Any = None, stream: int | None = None) -> Any:
    """The values that x stands for, in float32 unless `dtype` or `out` says otherwise."""
    home = _home_of("x", x, stream)
    y, y_view = home.output(out, home.view.shape, _output_types(dtype, FLOAT, REAL_TYPES))
    _core.transform(home.view, y_view, home.stream)
    return y


def _convolve(
    home: Home, w: Quantized, bias: Any, input_shape: list[int] | None, out: Any, options: QuantizedOptions
) -> Quantized:
    """The forward pass, or with `input_shape` backward-data."""
    _require_quantized("w", w)
    w_view = home.tensor("w", w.values, types=BYTE_TYPES)
    has_many_scales = getattr(w.scale, "ndim", 0) > 0
    _set_quantization("w", w_view, 1 if has_many_scales else w.scale, w.zero_point)
    geometry = cast(PassOptions, options)
    shape = input_shape or describe(home.view, w_view, geometry).output_shape(home.view, w_view)

    scale, zero_point = options.get("output_scale", 1.0), options.get("output_zero_point", 0)
    usual = home.view.type if "output_scale" in options else FLOAT
    result, result_view = home.output(out, shape, _output_types(options.get("dtype"), usual, _ANY_TYPE))
    _set_quantization("the output", result_view, scale, zero_point)
    x, y = (result_view, home.view) if input_shape else (home.view, result_view)

    conv, largest = describe(x, w_view, geometry), options.get("largest_magnitude")
    conv.transform_output(
        None,
        None if bias is None else home.per_channel("bias", bias, shape, types=(FLOAT, INT32)),
        optional_activation("activation", options.get("activation"), options.get("activation_parameter")),
    )
    conv.requantize(
        home.packed("w's scale", w.scale, shape[1:2], (FLOAT,)) if has_many_scales else None,
        None if largest is None else home.packed("largest_magnitude", largest, [1], (FLOAT,), writable=True),
    )
    if (residual := options.get("residual")) is not None:
        z = residual if isinstance(residual, Quantized) else Quantized(residual)
        z_view = home.tensor("residual", z.values, shape, types=_ANY_TYPE)
        _set_quantization("residual", z_view, z.scale, z.zero_point)
        conv.add_residual(z_view, False)
    run_pass(conv, BACKWARD_DATA if input_shape else FORWARD, home, x, w_view, y, geometry)
    return Quantized(result, scale, zero_point)


@keywords(QuantizedOptions)
def quantized_convolution(
    x: Quantized, w: Quantized, bias: Any = None, *, out: Any = None, **options: Unpack[QuantizedOptions]
) -> Quantized:
    """activation(conv(x, w) + residual + bias), of the values that the arrays stand for.

    With `output_scale` the result is rounded to x's type, and without it is float32. `dtype` names another type.
    """
    return _convolve(_home_of("x", x, options.get("stream")), w, bias, None, out, options)


@keywords(QuantizedOptions)
def quantized_convolution_backward_data(
    dy: Quantized,
    w: Quantized,
    input_shape: Sequence[int],
    bias: Any = None,
    *,
    out: Any = None,
    **options: Unpack[QuantizedOptions],
) -> Quantized:
    """The transposed convolution of dy, with the parts of `quantized_convolution`."""
    home = _home_of("dy", dy, options.get("stream"))
    return _convolve(home, w, bias, home.shape_beside("input_shape", input_shape), out, options)


@keywords(PoolingOptions)
def quantized_pool(x: Quantized, window: PerAxis, *, out: Any = None, **options: Unpack[PoolingOptions]) -> Quantized:
    """As `pool`. The result has x's scale and zero point."""
    home = _home_of("x", x, options.get("stream"))
    pooling = describe_pooling(home, window, options)
    y, y_view = home.output(out, pooling.output_shape(home.view))
    _set_quantization("the output", y_view, x.scale, x.zero_point)
    _core.pool(pooling, home.view, y_view, home.stream)
    return x._replace(values=y)
