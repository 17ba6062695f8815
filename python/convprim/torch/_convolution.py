"""The three passes as operators. The gradients of each are the other two, so derivatives of any order work."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._arguments import BACKWARD_DATA, BACKWARD_FILTER, FORWARD, MATHS
from ._tensors import allocator, define, empty, packed, stream, view

# `window` is the padding before, the padding after, the stride and the dilation of each axis, in one list.
_TAIL = "int[] window, int groups, bool channels_last) -> Tensor"
_AUTO = 0
_ops = torch.ops.convprim
_cudnn: Any = torch.backends.cudnn  # it makes its attributes at run time


def _parts(window: Sequence[int]) -> list[Sequence[int]]:
    rank = len(window) // 4
    return [window[part * rank : (part + 1) * rank] for part in range(4)]


@functools.lru_cache(maxsize=1024)
def _cached_descriptor(window: tuple[int, ...], groups: int, tf32: bool) -> _core.Convolution:
    before, after, stride, dilation = _parts(window)
    return _core.Convolution(before, after, stride, dilation, groups, MATHS.index("tf32" if tf32 else "default"))


def _descriptor(data: Tensor, window: list[int], groups: int) -> _core.Convolution:
    tf32 = data.is_cuda and data.dtype is torch.float32 and _cudnn.conv.fp32_precision == "tf32"
    return _cached_descriptor(tuple(window), groups, tf32)


def _forward(x: Tensor, w: Tensor, bias: Tensor | None, window: list[int], groups: int, channels_last: bool) -> Tensor:
    x, w = packed(x, channels_last), packed(w, channels_last)
    conv, x_view, w_view = _descriptor(x, window, groups), view(x), view(w)
    y = empty(x, conv.output_shape(x_view, w_view), channels_last)
    if bias is None:
        _core.convolve(conv, FORWARD, x_view, w_view, view(y), _AUTO, allocator(x), stream(x))
    else:
        bias = bias.reshape(1, -1, *[1] * (x.dim() - 2))
        _core.convolve_fused(conv, x_view, w_view, view(y), view(bias), None, None, _AUTO, allocator(x), stream(x))
    return y


def _backward_data(
    dy: Tensor, w: Tensor, shape: list[int], window: list[int], groups: int, channels_last: bool
) -> Tensor:
    dy, w, dx = packed(dy, channels_last), packed(w, channels_last), empty(dy, shape, channels_last)
    conv = _descriptor(dy, window, groups)
    _core.convolve(conv, BACKWARD_DATA, view(dx), view(w), view(dy), _AUTO, allocator(dy), stream(dy))
    return dx


def _backward_filter(
    x: Tensor, dy: Tensor, shape: list[int], window: list[int], groups: int, channels_last: bool
) -> Tensor:
    x, dy, dw = packed(x, channels_last), packed(dy, channels_last), empty(x, shape, channels_last)
    conv = _descriptor(x, window, groups)
    _core.convolve(conv, BACKWARD_FILTER, view(x), view(dw), view(dy), _AUTO, allocator(x), stream(x))
    return dw


def _fake_forward(
    x: Tensor, w: Tensor, bias: Tensor | None, window: list[int], groups: int, channels_last: bool
) -> Tensor:
    axes = zip(x.shape[2:], w.shape[2:], *_parts(window), strict=True)
    sizes = [
        (size + before + after - gap * (taps - 1) - 1) // step + 1 for size, taps, before, after, step, gap in axes
    ]
    return empty(x, [x.shape[0], w.shape[0], *sizes], channels_last)


def _fake_backward(
    first: Tensor, second: Tensor, shape: list[int], window: list[int], groups: int, channels_last: bool
) -> Tensor:
    return empty(first, shape, channels_last)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second = inputs[:2]
    ctx.save_for_backward(first if ctx.needs_input_grad[1] else None, second if ctx.needs_input_grad[0] else None)
    ctx.shapes = first.shape, second.shape
    ctx.tail = inputs[3:]


def _forward_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, w), (x_shape, w_shape) = ctx.saved_tensors, ctx.shapes
    dy = packed(dy, ctx.tail[-1])  # once, for both passes
    dx = None if w is None else _ops.convolution_backward_data.default(dy, w, x_shape, *ctx.tail)
    dw = None if x is None else _ops.convolution_backward_filter.default(x, dy, w_shape, *ctx.tail)
    dbias = dy.sum([0, *range(2, dy.dim())]) if ctx.needs_input_grad[2] else None
    return dx, dw, dbias, None, None, None


def _backward_data_gradients(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    dy, w = ctx.saved_tensors
    ddy = None if w is None else _ops.convolution.default(ddx, w, None, *ctx.tail)
    dw = None if dy is None else _ops.convolution_backward_filter.default(ddx, dy, ctx.shapes[1], *ctx.tail)
    return ddy, dw, None, None, None, None


def _backward_filter_gradients(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
    x, dy = ctx.saved_tensors
    dx = None if dy is None else _ops.convolution_backward_data.default(dy, ddw, ctx.shapes[0], *ctx.tail)
    ddy = None if x is None else _ops.convolution.default(x, ddw, None, *ctx.tail)
    return dx, ddy, None, None, None, None


define(f"convolution(Tensor x, Tensor w, Tensor? bias, {_TAIL}", _forward, _fake_forward, _forward_gradients, _save)
define(
    f"convolution_backward_data(Tensor dy, Tensor w, SymInt[] shape, {_TAIL}",
    _backward_data,
    _fake_backward,
    _backward_data_gradients,
    _save,
)
define(
    f"convolution_backward_filter(Tensor x, Tensor dy, SymInt[] shape, {_TAIL}",
    _backward_filter,
    _fake_backward,
    _backward_filter_gradients,
    _save,
)
