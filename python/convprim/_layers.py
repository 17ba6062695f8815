"""Pooling and activations."""

from typing import Any, TypedDict, cast

from typing_extensions import Unpack

from . import _core
from ._arguments import POOLINGS, Padding, PerAxis, choose, make_activation, pad_sides, per_axis
from ._arrays import ArrayT, Home, describe


class PoolingOptions(TypedDict, total=False):
    mode: str
    stride: PerAxis | None
    padding: Padding
    dilation: PerAxis
    ceil_mode: bool


def _pooling(
    x: _core.Array,
    window: PerAxis,
    *,
    mode: str = "max",
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> _core.Pooling:
    rank = len(x.shape) - 2
    taps, gaps = per_axis("window", window, rank), per_axis("dilation", dilation, rank)
    steps = taps if stride is None else per_axis("stride", stride, rank)
    before, after = pad_sides(padding, x.shape[2:], taps, steps, gaps)
    return _core.Pooling(choose("mode", mode, POOLINGS), taps, before, after, steps, gaps, bool(ceil_mode))


def pool(
    x: ArrayT,
    window: PerAxis,
    *,
    out: ArrayT | None = None,
    stream: int | None = None,
    **options: Unpack[PoolingOptions],
) -> ArrayT:
    """The maximum or the average of each window. The stride is the window unless given."""
    home = Home("x", x, stream)
    pooling = _pooling(home.view, window, **options)
    y = home.output(out, pooling.output_shape(home.view))
    _core.pool(pooling, home.view, describe("out", y, writable=True), 0, home.stream)
    return cast(ArrayT, y)


def pool_backward(
    dy: Any,
    x: ArrayT,
    window: PerAxis,
    *,
    out: ArrayT | None = None,
    stream: int | None = None,
    **options: Unpack[PoolingOptions],
) -> ArrayT:
    """The gradient of x."""
    home = Home("x", x, stream)
    dx = home.output(out, home.view.shape)
    pooling = _pooling(home.view, window, **options)
    _core.pool_backward(pooling, describe("dy", dy), home.view, describe("out", dx, writable=True), 0, home.stream)
    return cast(ArrayT, dx)


def activation(
    x: ArrayT,
    mode: str = "relu",
    parameter: float | None = None,
    *,
    out: ArrayT | None = None,
    stream: int | None = None,
) -> ArrayT:
    """The function `mode` of each element. `out` may be x."""
    home = Home("x", x, stream)
    y = home.output(out, home.view.shape)
    _core.activate(make_activation(mode, parameter), home.view, describe("out", y, writable=True), home.stream)
    return cast(ArrayT, y)


def activation_backward(
    dy: Any,
    x: ArrayT,
    mode: str = "relu",
    parameter: float | None = None,
    *,
    out: ArrayT | None = None,
    stream: int | None = None,
) -> ArrayT:
    """The gradient of x. `out` may be dy or x."""
    home = Home("x", x, stream)
    dx = home.output(out, home.view.shape)
    function = make_activation(mode, parameter)
    _core.activate_backward(function, describe("dy", dy), home.view, describe("out", dx, writable=True), home.stream)
    return cast(ArrayT, dx)
