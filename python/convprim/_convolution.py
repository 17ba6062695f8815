"""The three passes, the bias's gradient and the query."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict, cast

from typing_extensions import Unpack

from . import _core
from ._arguments import (
    ALGORITHMS,
    AUTO_DEVICE,
    BACKWARD_DATA,
    BACKWARD_FILTER,
    HOST,
    LAYOUTS,
    MATHS,
    PASSES,
    TYPES,
    Padding,
    PerAxis,
    choose,
    make_activation,
    pad_sides,
    per_axis,
)
from ._arrays import ArrayT, Home, describe, describe_bias, packed_strides

_NO_LIMIT = 2**63


class Geometry(TypedDict, total=False):
    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int
    math: str


def _descriptor(
    x: _core.Array,
    w: _core.Array,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    math: str = "default",
) -> _core.Convolution:
    if len(w.shape) != len(x.shape):
        raise _core.Error(f"the filter has {len(w.shape)} axes, but the input has {len(x.shape)}")
    rank = len(x.shape) - 2
    steps, gaps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    before, after = pad_sides(padding, x.shape[2:], w.shape[2:], steps, gaps)
    return _core.Convolution(before, after, steps, gaps, groups, choose("math", math, MATHS))


def convolution(
    x: ArrayT,
    w: Any,
    bias: Any = None,
    *,
    residual: Any = None,
    activation: str | None = None,
    activation_parameter: float | None = None,
    algorithm: str = "auto",
    out: ArrayT | None = None,
    stream: int | None = None,
    **geometry: Unpack[Geometry],
) -> ArrayT:
    """activation(the cross-correlation of x with w + residual + bias), in one call."""
    home, filter_view = Home("x", x, stream), describe("w", w)
    conv = _descriptor(home.view, filter_view, **geometry)
    y = home.output(out, conv.output_shape(home.view, filter_view))
    _core.convolve_fused(
        conv,
        home.view,
        filter_view,
        describe("out", y, writable=True),
        None if bias is None else describe_bias("bias", bias, home.rank),
        None if residual is None else describe("residual", residual),
        None if activation is None else make_activation(activation, activation_parameter),
        choose("algorithm", algorithm, ALGORITHMS),
        home.workspace,
        home.stream,
    )
    return cast(ArrayT, y)


def _backward(
    pass_: int, home: Home, x: _core.Array, w: _core.Array, y: _core.Array, algorithm: str, geometry: Geometry
) -> None:
    number = choose("algorithm", algorithm, ALGORITHMS)
    _core.convolve(_descriptor(x, w, **geometry), pass_, x, w, y, number, home.workspace, home.stream)


def convolution_backward_data(
    dy: ArrayT,
    w: Any,
    input_shape: Sequence[int],
    *,
    algorithm: str = "auto",
    out: ArrayT | None = None,
    stream: int | None = None,
    **geometry: Unpack[Geometry],
) -> ArrayT:
    """The gradient of x, which is also the transposed convolution of dy."""
    home = Home("dy", dy, stream)
    dx = home.output(out, input_shape)
    _backward(BACKWARD_DATA, home, describe("dx", dx, writable=True), describe("w", w), home.view, algorithm, geometry)
    return cast(ArrayT, dx)


def convolution_backward_filter(
    x: ArrayT,
    dy: Any,
    filter_shape: Sequence[int],
    *,
    algorithm: str = "auto",
    out: ArrayT | None = None,
    stream: int | None = None,
    **geometry: Unpack[Geometry],
) -> ArrayT:
    """The gradient of w."""
    home = Home("x", x, stream)
    dw = home.output(out, filter_shape)
    _backward(
        BACKWARD_FILTER, home, home.view, describe("dw", dw, writable=True), describe("dy", dy), algorithm, geometry
    )
    return cast(ArrayT, dw)


def bias_backward(dy: ArrayT, *, out: ArrayT | None = None, stream: int | None = None) -> ArrayT:
    """The gradient of a bias: dy summed over all axes but the channels."""
    home = Home("dy", dy, stream)
    dbias = home.output(out, home.view.shape[1:2])
    _core.bias_backward(home.view, describe_bias("out", dbias, home.rank, writable=True), home.stream)
    return cast(ArrayT, dbias)


class AlgorithmResult(NamedTuple):
    algorithm: str
    kernel: str
    microseconds: float  # estimated
    workspace: int  # bytes, as preferred within the limit
    least_workspace: int
    refusal: str | None  # why it cannot run


def rank_algorithms(
    input_shape: Sequence[int],
    filter_shape: Sequence[int],
    *,
    dtype: str = "float32",
    layout: str = "nchw",
    pass_: str = "forward",
    device: str | int = "auto",
    workspace_limit: int | None = None,
    **geometry: Unpack[Geometry],
) -> list[AlgorithmResult]:
    """The algorithms, the fastest first by the cost model and the refused last. Nothing is run.

    `device` is "auto", "host", a GPU's number, or a card that need not be present: "h100", "a100" or "rtx4090".
    """
    ordinal = device if isinstance(device, int) else HOST if device == "host" else AUTO_DEVICE
    card = None if isinstance(device, int) or device in ("auto", "host") else device
    kind, channels_last = choose("dtype", dtype, TYPES), bool(choose("layout", layout, LAYOUTS))
    if workspace_limit is not None and workspace_limit < 0:
        raise _core.Error(f"workspace_limit is {workspace_limit}, but must be at least 0")

    def packed(shape: Sequence[int]) -> _core.Array:
        return _core.Array(0, kind, ordinal, shape, packed_strides(shape, channels_last))

    x, w = packed(input_shape), packed(filter_shape)
    conv = _descriptor(x, w, **geometry)
    limit = _NO_LIMIT if workspace_limit is None else min(workspace_limit, _NO_LIMIT)
    lines = _core.rank(conv, choose("pass_", pass_, PASSES), x, w, packed(conv.output_shape(x, w)), limit, card)
    return [
        AlgorithmResult(ALGORITHMS[number], kernel, time, size, least, reason or None)
        for number, kernel, time, size, least, reason in lines
    ]
