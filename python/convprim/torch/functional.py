"""The functions of `torch.nn.functional` with the same names, on convprim."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._arguments import POOLINGS, PerAxis, pad_sides, per_axis
from . import _convolution  # noqa: F401 (it defines operators)
from ._pooling import MAX, positions
from ._tensors import prefers_channels_last

__all__ = [
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
]


def _autocast(tensor: Tensor) -> Tensor:
    device = "cuda" if tensor.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype is not torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _batched(rank: int, input: Tensor, weight: Tensor | None = None) -> Tensor:
    if input.dim() not in (rank + 1, rank + 2):
        raise _core.Error(f"the input has {input.dim()} axes, but must have {rank + 2}, or {rank + 1} without a batch")
    if weight is not None and weight.dim() != rank + 2:
        raise _core.Error(f"the weight has {weight.dim()} axes, but must have {rank + 2}")
    return input if input.dim() == rank + 2 else input.unsqueeze(0)


def _like_input(output: Tensor, input: Tensor) -> Tensor:
    return output if output.dim() == input.dim() else output.squeeze(0)


def _conv(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: str | PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Tensor:
        x, w = _autocast(_batched(rank, input, weight)), _autocast(weight)
        steps, gaps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
        if not isinstance(padding, str):
            before = after = per_axis("padding", padding, rank)
        elif padding == "same" and max(steps) > 1:
            raise _core.Error("padding='same' needs a stride of 1, as in PyTorch")
        else:
            before, after = pad_sides(padding, [1] * rank, [int(taps) for taps in w.shape[2:]], steps, gaps)
        channels_last = prefers_channels_last(x) or prefers_channels_last(w)
        bias = None if bias is None else _autocast(bias)
        y = torch.ops.convprim.convolution.default(x, w, bias, before + after + steps + gaps, groups, channels_last)
        return _like_input(y, input)

    return conv


def _conv_transpose(rank: int) -> Callable[..., Tensor]:
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
    ) -> Tensor:
        x, w = _autocast(_batched(rank, input, weight)), _autocast(weight)
        steps, gaps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
        before, extras = per_axis("padding", padding, rank), per_axis("output_padding", output_padding, rank)
        shape, after, zeros = [x.shape[0], w.shape[1] * groups], list(before), [0] * 2 * rank
        for axis, extra in enumerate(extras):
            if not 0 <= extra < max(steps[axis], gaps[axis]):
                raise _core.Error("output_padding must be at least 0, and less than the stride or the dilation")
            reach = (x.shape[axis + 2] - 1) * steps[axis] + gaps[axis] * (w.shape[axis + 2] - 1) + 1
            if extra >= steps[axis]:  # too much for the gradient of any convolution: crop less, then append zeros
                after[axis] = max(before[axis] - extra, 0)
                zeros[-1 - 2 * axis] = max(extra - before[axis], 0)
            shape.append(reach - 2 * before[axis] + extra - zeros[-1 - 2 * axis])
        channels_last = prefers_channels_last(x) or prefers_channels_last(w)
        window = before + after + steps + gaps
        y = torch.ops.convprim.convolution_backward_data.default(x, w, shape, window, groups, channels_last)
        if any(zeros):
            y = torch.nn.functional.pad(y, zeros)
        if bias is not None:
            y = y.add_(_autocast(bias).view(shape[1], *[1] * rank))
        return _like_input(y, input)

    return conv_transpose


def _pool_window(rank: int, size: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis) -> list[int]:
    taps, pads, gaps = (
        per_axis("kernel_size", size, rank),
        per_axis("padding", padding, rank),
        per_axis("dilation", dilation, rank),
    )
    if any(2 * pads[axis] > gaps[axis] * (taps[axis] - 1) + 1 for axis in range(rank)):
        raise _core.Error("the padding must be at most half of the window, as in PyTorch")
    return taps + pads + (taps if stride is None or stride in ([], ()) else per_axis("stride", stride, rank)) + gaps


def _max_pool(rank: int) -> Callable[..., Any]:
    def max_pool(
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        x, window = _batched(rank, input), _pool_window(rank, kernel_size, stride, padding, dilation)
        keep_taps = return_indices or (x.requires_grad and torch.is_grad_enabled())
        y, taps = torch.ops.convprim.pool.default(x, keep_taps, window, MAX, ceil_mode, prefers_channels_last(x))
        if return_indices:
            return _like_input(y, input), _like_input(positions(taps, x.shape[2:], window), input)
        return _like_input(y, input)

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    def avg_pool(
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        if divisor_override is not None:  # the library has no such mode
            stock: Callable[..., Tensor] = getattr(torch.nn.functional, f"avg_pool{rank}d")
            return stock(input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
        x, window = _batched(rank, input), _pool_window(rank, kernel_size, stride, padding, 1)
        mode = POOLINGS.index("average_include_padding" if count_include_pad else "average_exclude_padding")
        y, _ = torch.ops.convprim.pool.default(x, False, window, mode, ceil_mode, prefers_channels_last(x))
        return _like_input(y, input)

    return avg_pool


conv1d, conv2d, conv3d = _conv(1), _conv(2), _conv(3)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _conv_transpose(1), _conv_transpose(2), _conv_transpose(3)
max_pool1d, max_pool2d, max_pool3d = _max_pool(1), _max_pool(2), _max_pool(3)
avg_pool1d, avg_pool2d, avg_pool3d = _avg_pool(1), _avg_pool(2), _avg_pool(3)
