"""The three passes, the bias's gradient and the query."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict, cast

from typing_extensions import Unpack

from . import _core
from ._arguments import (
    ALGORITHMS,
    AUTO_DEVICE,
    BACKWARD_DATA,
    BACKWARD_FILTER,
    FORWARD,
    HOST,
    LAYOUTS,
    MATHS,
    PADDING_MODES,
    PASSES,
    TYPES,
    Padding,
    PerAxis,
    choose,
    flag,
    integer,
    keywords,
    optional_activation,
    pad_sides,
    per_axis,
    tensor_shape,
)
from ._arrays import ArrayT, Home, packed_strides
from ._core import Array, Error
from ._norms import Sets, Statistics

_NO_LIMIT = 2**63


class Geometry(TypedDict, total=False):
    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int
    flip: bool
    math: str


class PassOptions(Geometry, total=False):
    padding_mode: str
    upsample: PerAxis
    algorithm: str
    stream: int | None


class InputOptions(PassOptions, total=False):
    """For the passes that read x."""

    input_scale: Any
    input_shift: Any
    input_activation: str | None
    input_activation_parameter: float | None


class ForwardOptions(InputOptions, total=False):
    scale: Any
    residual: Any
    residual_after_activation: bool
    activation: str | None
    activation_parameter: float | None


def describe(x: Array, w: Array, options: PassOptions) -> _core.Convolution:
    x_shape, w_shape = x.shape, w.shape
    if len(w_shape) != len(x_shape):
        raise Error(f"the filter has {len(w_shape)} axes, but the input has {len(x_shape)}")
    rank = len(x_shape) - 2
    steps = per_axis("stride", options.get("stride", 1), rank, 1)
    gaps = per_axis("dilation", options.get("dilation", 1), rank, 1)
    factors = per_axis("upsample", options.get("upsample", 1), rank, 1)
    sizes = [size * factor for size, factor in zip(x_shape[2:], factors, strict=True)]
    before, after = pad_sides(options.get("padding", 0), sizes, w_shape[2:], steps, gaps)
    groups = integer("groups", options.get("groups", 1), 1)
    kind = choose("math", options.get("math", "default"), MATHS)
    conv = _core.Convolution(before, after, steps, gaps, groups, kind, flag("flip", options.get("flip")))
    conv.resample(factors, choose("padding_mode", options.get("padding_mode", "zeros"), PADDING_MODES))
    return conv


def _term(home: Home, name: str, array: Any, like: Sequence[int]) -> Array | None:
    return None if array is None else home.per_channel(name, array, like)


def _reading_x(home: Home, w: Array, options: InputOptions) -> _core.Convolution:
    conv, shape = describe(home.view, w, options), home.view.shape
    conv.transform_input(
        _term(home, "input_scale", options.get("input_scale"), shape),
        _term(home, "input_shift", options.get("input_shift"), shape),
        optional_activation(
            "input_activation", options.get("input_activation"), options.get("input_activation_parameter")
        ),
    )
    return conv


def run_pass(
    conv: _core.Convolution, pass_: int, home: Home, x: Array, w: Array, y: Array, options: PassOptions
) -> None:
    algorithm = choose("algorithm", options.get("algorithm", "auto"), ALGORITHMS)
    conv.run(pass_, x, w, y, algorithm, home.workspace, home.stream)


def _forward(home: Home, w: Array, bias: Any, options: ForwardOptions) -> tuple[_core.Convolution, list[int]]:
    """The convolution with all its parts, and the shape of its output."""
    conv = _reading_x(home, w, options)
    shape = conv.output_shape(home.view, w)
    conv.transform_output(
        _term(home, "scale", options.get("scale"), shape),
        _term(home, "bias", bias, shape),
        optional_activation("activation", options.get("activation"), options.get("activation_parameter")),
    )
    is_late = flag("residual_after_activation", options.get("residual_after_activation"))
    if options.get("residual") is not None:
        conv.add_residual(home.tensor("residual", options["residual"], shape), is_late)
    return conv, shape


@keywords(ForwardOptions)
def convolution(
    x: ArrayT, w: Any, bias: Any = None, *, out: ArrayT | None = None, **options: Unpack[ForwardOptions]
) -> ArrayT:
    """activation(scale * conv(x', w) + residual + bias), in one call. Each part is optional.

    x' is pad(upsample(input_activation(input_scale * x + input_shift))). As in neural networks, conv is a
    cross-correlation. `flip=True` reverses the filter, which gives the convolution of NumPy and SciPy.
    """
    home = Home("x", x, options.get("stream"))
    w_view = home.tensor("w", w)
    conv, shape = _forward(home, w_view, bias, options)
    y, y_view = home.output(out, shape)
    run_pass(conv, FORWARD, home, home.view, w_view, y_view, options)
    return cast(ArrayT, y)


@keywords(ForwardOptions)
def convolution_with_statistics(
    x: ArrayT,
    w: Any,
    bias: Any = None,
    *,
    norm: str = "batch",
    norm_groups: int = 1,
    out: ArrayT | None = None,
    **options: Unpack[ForwardOptions],
) -> tuple[ArrayT, Statistics]:
    """`convolution`, and what `norm_statistics` would find in its output."""
    home = Home("x", x, options.get("stream"))
    w_view = home.tensor("w", w)
    conv, shape = _forward(home, w_view, bias, options)
    sets = Sets(home, shape, norm, norm_groups, ("norm", "norm_groups"))
    statistics, views = sets.new_statistics()
    conv.gather_statistics(sets.norm(), *views)
    y, y_view = home.output(out, shape)
    run_pass(conv, FORWARD, home, home.view, w_view, y_view, options)
    return cast(ArrayT, y), statistics


@keywords(PassOptions)
def convolution_backward_data(
    dy: ArrayT, w: Any, input_shape: Sequence[int], *, out: ArrayT | None = None, **options: Unpack[PassOptions]
) -> ArrayT:
    """The gradient of x, which is also the transposed convolution of dy."""
    home = Home("dy", dy, options.get("stream"))
    w_view = home.tensor("w", w)
    dx, dx_view = home.output(out, home.shape_beside("input_shape", input_shape))
    run_pass(describe(dx_view, w_view, options), BACKWARD_DATA, home, dx_view, w_view, home.view, options)
    return cast(ArrayT, dx)


@keywords(InputOptions)
def convolution_backward_filter(
    x: ArrayT, dy: Any, filter_shape: Sequence[int], *, out: ArrayT | None = None, **options: Unpack[InputOptions]
) -> ArrayT:
    """The gradient of w."""
    home = Home("x", x, options.get("stream"))
    dw, dw_view = home.output(out, home.shape_beside("filter_shape", filter_shape), (home.view.type, home.sum_type))
    run_pass(
        _reading_x(home, dw_view, options), BACKWARD_FILTER, home, home.view, dw_view, home.tensor("dy", dy), options
    )
    return cast(ArrayT, dw)


@keywords()
def bias_backward(dy: ArrayT, *, out: ArrayT | None = None, stream: int | None = None) -> ArrayT:
    """The gradient of a bias: dy summed over all axes but the channels."""
    home = Home("dy", dy, stream)
    dbias = home.empty(home.view.shape[1:2]) if out is None else out
    _core.bias_backward(home.view, home.per_channel("out", dbias, home.view.shape, writable=True), home.stream)
    return cast(ArrayT, dbias)


class AlgorithmResult(NamedTuple):
    algorithm: str
    kernel: str
    microseconds: float  # estimated
    workspace: int  # bytes, as preferred within the limit
    least_workspace: int
    refusal: str | None  # why it cannot run


@keywords(Geometry)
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

    `device` is "auto", "host", a GPU's number, or a card that need not be present: "h100", "h200", "a100", "rtx4090",
    "t4", "b200" or "rtx5090".
    """
    if isinstance(device, str):
        ordinal, card = HOST if device == "host" else AUTO_DEVICE, None if device in ("auto", "host") else device
    else:
        ordinal, card = integer("device", device, AUTO_DEVICE, 2**31 - 1), None
    kind = choose("dtype", dtype if isinstance(dtype, str) else getattr(dtype, "name", dtype), TYPES)
    channels_last = bool(choose("layout", layout, LAYOUTS))
    limit = (
        _NO_LIMIT
        if workspace_limit is None
        else min(integer("workspace_limit", workspace_limit, 0, math.inf), _NO_LIMIT)
    )

    def packed(name: str, sizes: Sequence[int]) -> Array:
        shape = tensor_shape(name, sizes)
        return _core.imagine_array(kind, ordinal, shape, packed_strides(shape, channels_last))

    x, w = packed("input_shape", input_shape), packed("filter_shape", filter_shape)
    conv = describe(x, w, cast(PassOptions, geometry))
    lines = conv.rank(choose("pass_", pass_, PASSES), x, w, packed("the output", conv.output_shape(x, w)), limit, card)
    return [
        AlgorithmResult(ALGORITHMS[number], kernel, time, size, least, reason or None)
        for number, kernel, time, size, least, reason in lines
    ]
