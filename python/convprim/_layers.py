"""Pooling, upsampling and activations."""

from collections.abc import Sequence
from typing import Any, TypedDict, cast

from typing_extensions import Unpack

from . import _core
from ._arguments import POOLINGS, Padding, PerAxis, choose, flag, keywords, make_activation, pad_sides, per_axis
from ._arrays import ArrayT, Home


class PoolingOptions(TypedDict, total=False):
    mode: str
    stride: PerAxis | None
    padding: Padding
    dilation: PerAxis
    ceil_mode: bool
    stream: int | None


def describe_pooling(home: Home, window: PerAxis, options: PoolingOptions) -> _core.Pooling:
    rank, stride = home.rank - 2, options.get("stride")
    taps, gaps = per_axis("window", window, rank, 1), per_axis("dilation", options.get("dilation", 1), rank, 1)
    steps = taps if stride is None else per_axis("stride", stride, rank, 1)
    before, after = pad_sides(options.get("padding", 0), home.view.shape[2:], taps, steps, gaps)
    mode = choose("mode", options.get("mode", "max"), POOLINGS)
    return _core.Pooling(mode, taps, before, after, steps, gaps, flag("ceil_mode", options.get("ceil_mode")))


@keywords(PoolingOptions)
def pool(x: ArrayT, window: PerAxis, *, out: ArrayT | None = None, **options: Unpack[PoolingOptions]) -> ArrayT:
    """The maximum or the average of each window. The stride is the window unless given."""
    home = Home("x", x, options.get("stream"))
    pooling = describe_pooling(home, window, options)
    y, y_view = home.output(out, pooling.output_shape(home.view))
    _core.pool(pooling, home.view, y_view, home.stream)
    return cast(ArrayT, y)


@keywords(PoolingOptions)
def pool_backward(
    dy: Any, x: ArrayT, window: PerAxis, *, out: ArrayT | None = None, **options: Unpack[PoolingOptions]
) -> ArrayT:
    """The gradient of x."""
    home = Home("x", x, options.get("stream"))
    pooling = describe_pooling(home, window, options)
    dx, dx_view = home.output(out, home.view.shape)
    _core.pool_backward(
        pooling, home.tensor("dy", dy, pooling.output_shape(home.view)), home.view, dx_view, home.stream
    )
    return cast(ArrayT, dx)


@keywords()
def global_average_pool(x: ArrayT, *, out: ArrayT | None = None, stream: int | None = None) -> ArrayT:
    """The mean of each image's channels. Every spatial axis of the result has size 1."""
    home = Home("x", x, stream)
    y, y_view = home.output(out, home.view.shape[:2] + [1] * (home.rank - 2))
    _core.average(home.view, y_view, home.stream)
    return cast(ArrayT, y)


@keywords()
def global_average_pool_backward(
    dy: ArrayT, input_shape: Sequence[int], *, out: ArrayT | None = None, stream: int | None = None
) -> ArrayT:
    """The gradient of x."""
    home = Home("dy", dy, stream)
    dx, dx_view = home.output(out, home.shape_beside("input_shape", input_shape))
    _core.average_backward(home.view, dx_view, home.stream)
    return cast(ArrayT, dx)


@keywords()
def upsample(x: ArrayT, factor: PerAxis, *, out: ArrayT | None = None, stream: int | None = None) -> ArrayT:
    """Repeats each pixel `factor` times along each spatial axis."""
    home = Home("x", x, stream)
    shape, factors = home.view.shape, [1, 1, *per_axis("factor", factor, home.rank - 2, 1)]
    y, y_view = home.output(out, [size * times for size, times in zip(shape, factors, strict=True)])
    _core.upsample(home.view, y_view, home.stream)
    return cast(ArrayT, y)


@keywords()
def upsample_backward(dy: ArrayT, factor: PerAxis, *, out: ArrayT | None = None, stream: int | None = None) -> ArrayT:
    """The gradient of x: the sum over each pixel's copies."""
    home = Home("dy", dy, stream)
    axes = list(zip(home.view.shape, [1, 1, *per_axis("factor", factor, home.rank - 2, 1)], strict=True))
    if any(size % times for size, times in axes):
        raise _core.Error(f"dy has the shape {tuple(home.view.shape)}, which the factor {factor} does not divide")
    dx, dx_view = home.output(out, [size // times for size, times in axes])
    _core.upsample_backward(home.view, dx_view, home.stream)
    return cast(ArrayT, dx)


@keywords()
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
    y, y_view = home.output(out, home.view.shape)
    _core.activate(make_activation(mode, parameter), home.view, y_view, home.stream)
    return cast(ArrayT, y)


@keywords()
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
    dx, dx_view = home.output(out, home.view.shape)
    dy_view = home.tensor("dy", dy, home.view.shape)
    _core.activate_backward(make_activation(mode, parameter), dy_view, home.view, dx_view, home.stream)
    return cast(ArrayT, dx)
