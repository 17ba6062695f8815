"""Pooling as operators. Max pooling keeps which tap won each window, where a gradient or the caller needs it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _core
from ._tensors import define, empty, packed, stream, view

# `window` is the taps, the padding, the stride and the dilation of each axis, in one list.
_TAIL = "int[] window, int mode, bool ceil_mode, bool channels_last)"
MAX = 0
_ops = torch.ops.convprim


def _axes(window: Sequence[int]) -> list[Sequence[int]]:
    rank = len(window) // 4
    return [window[axis::rank] for axis in range(rank)]


@functools.lru_cache(maxsize=1024)
def _descriptor(window: tuple[int, ...], mode: int, ceil_mode: bool) -> _core.Pooling:
    taps, padding, stride, dilation = zip(*_axes(window), strict=True)
    return _core.Pooling(mode, taps, padding, padding, stride, dilation, ceil_mode)


def positions(taps: Tensor, sizes: Sequence[int], window: Sequence[int]) -> Tensor:
    """Where each winning tap lies in its channel of the input, as PyTorch counts it."""
    position, rest, scale = torch.zeros_like(taps, dtype=torch.int64), taps.long(), 1
    for axis, (count, padding, step, gap) in reversed(list(enumerate(_axes(window)))):
        starts = torch.arange(taps.shape[axis + 2], device=taps.device) * step - padding
        position = position + scale * (starts.view(-1, *[1] * (len(sizes) - 1 - axis)) + rest % count * gap)
        rest, scale = rest // count, scale * sizes[axis]
    return position


def _forward(
    x: Tensor, keep_taps: bool, window: list[int], mode: int, ceil_mode: bool, channels_last: bool
) -> tuple[Tensor, Tensor]:
    x = packed(x, channels_last)
    pooling, x_view = _descriptor(tuple(window), mode, ceil_mode), view(x)
    y, taps = _outputs(x, pooling.output_shape(x_view), keep_taps, channels_last)
    _core.pool(pooling, x_view, view(y), taps.data_ptr() if keep_taps else 0, stream(x))
    return y, taps


def _outputs(x: Tensor, shape: Sequence[int], keep_taps: bool, channels_last: bool) -> tuple[Tensor, Tensor]:
    taps = empty(x, shape, channels_last, torch.int32) if keep_taps else x.new_empty(0, dtype=torch.int32)
    return empty(x, shape, channels_last), taps


def _fake_forward(
    x: Tensor, keep_taps: bool, window: list[int], mode: int, ceil_mode: bool, channels_last: bool
) -> tuple[Tensor, Tensor]:
    shape = list(x.shape[:2])
    for size, (taps, padding, step, gap) in zip(x.shape[2:], _axes(window), strict=True):
        last = (size + 2 * padding - gap * (taps - 1) - 1 + (step - 1 if ceil_mode else 0)) // step
        shape.append(last if ceil_mode and last * step >= size + padding else last + 1)
    return _outputs(x, shape, keep_taps, channels_last)


def _backward(
    dy: Tensor, taps: Tensor, shape: list[int], window: list[int], mode: int, ceil_mode: bool, channels_last: bool
) -> Tensor:
    dy, dx, address = packed(dy, channels_last), empty(dy, shape, channels_last), 0
    if mode == MAX:
        if (taps.shape, taps.dtype, taps.device) != (dy.shape, torch.int32, dy.device):
            raise _core.Error("max pooling's gradient needs the taps that its forward pass kept")
        taps = packed(taps, channels_last)
        address = taps.data_ptr()
    _core.pool_backward(_descriptor(tuple(window), mode, ceil_mode), view(dy), None, view(dx), address, stream(dy))
    return dx


def _fake_backward(
    dy: Tensor, taps: Tensor, shape: list[int], window: list[int], mode: int, ceil_mode: bool, channels_last: bool
) -> Tensor:
    return empty(dy, shape, channels_last)


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)  # or autograd would fill a tensor of zeros for the taps
    ctx.shape, ctx.tail = inputs[0].shape, inputs[2:]


def _forward_gradients(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    dx = None if dy is None else _ops.pool_backward.default(dy, ctx.saved_tensors[0], ctx.shape, *ctx.tail)
    return dx, None, None, None, None, None


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.tail = inputs[3:]


def _backward_gradients(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    (taps,), (window, mode) = ctx.saved_tensors, ctx.tail[:2]
    if mode == MAX:
        empty_window = taps < 0
        index = positions(taps, ddx.shape[2:], window).masked_fill(empty_window, 0)
        ddy = ddx.flatten(2).gather(2, index.flatten(2)).view(taps.shape).masked_fill(empty_window, 0)
    else:
        ddy = _ops.pool.default(ddx, False, *ctx.tail)[0]
    return ddy, None, None, None, None, None, None


define(
    f"pool(Tensor x, bool keep_taps, {_TAIL} -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
    _forward_gradients,
    _save_forward,
)
define(
    f"pool_backward(Tensor dy, Tensor taps, SymInt[] shape, {_TAIL} -> Tensor",
    _backward,
    _fake_backward,
    _backward_gradients,
    _save_backward,
)
