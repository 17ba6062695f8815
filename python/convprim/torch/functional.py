"""The functions of `torch.nn.functional` with the same names, on convprim.

Each makes PyTorch's own call wherever that could be told apart from ours: see `is_plain`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import _core
from .._arguments import POOLINGS, PerAxis, per_axis
from ._operators import Pooling, autocast, is_plain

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

_Function = TypeVar("_Function", bound=Callable[..., Any])
_convolution = torch.ops.aten.convolution_overrideable.default


def _with_our_errors(function: _Function) -> _Function:
    """A convprim.Error is a RuntimeError too, so PyTorch's own becomes one with the same message."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except RuntimeError as error:
            if type(error) is not RuntimeError:
                raise
            raise _core.Error(*error.args) from None

    return cast(_Function, call)


def _can_convolve(rank: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return is_plain(input, weight, bias) and weight.dim() == rank + 2 and input.dim() in (rank + 1, rank + 2)


def _convolve(x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    if x.dim() < w.dim():
        return _convolve(x.unsqueeze(0), w, bias, *geometry).squeeze(0)
    if torch._C._is_any_autocast_enabled():
        x, w, bias = autocast(x), autocast(w), None if bias is None else autocast(bias)
    y: Tensor = _convolution(x, w, bias, *geometry)
    return y


def _conv(rank: int) -> Callable[..., Tensor]:
    stock: Callable[..., Tensor] = getattr(torch.nn.functional, f"conv{rank}d")

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: str | PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Tensor:
        if not _can_convolve(rank, input, weight, bias):
            return stock(input, weight, bias, stride, padding, dilation, groups)
        steps, gaps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
        if not isinstance(padding, str):
            pads = per_axis("padding", padding, rank)
        elif padding == "valid":
            pads = [0] * rank
        elif padding == "same" and steps == [1] * rank:
            totals = [gaps[axis] * (weight.shape[axis + 2] - 1) for axis in range(rank)]
            pads = [total // 2 for total in totals]
            if any(total % 2 for total in totals):
                input = torch.nn.functional.pad(input, [side for total in totals[::-1] for side in (0, total % 2)])
        else:
            return stock(input, weight, bias, stride, padding, dilation, groups)
        return _convolve(input, weight, bias, steps, pads, gaps, False, [0] * rank, groups)

    return _with_our_errors(conv)


def _conv_transpose(rank: int) -> Callable[..., Tensor]:
    stock: Callable[..., Tensor] = getattr(torch.nn.functional, f"conv_transpose{rank}d")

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
        if not _can_convolve(rank, input, weight, bias):
            return stock(input, weight, bias, stride, padding, output_padding, groups, dilation)
        steps, gaps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
        pads, extras = per_axis("padding", padding, rank), per_axis("output_padding", output_padding, rank)
        return _convolve(input, weight, bias, steps, pads, gaps, True, extras, groups)

    return _with_our_errors(conv_transpose)


def _pool(
    rank: int,
    stock: Callable[[Tensor], Tensor],
    x: Tensor,
    window: tuple[PerAxis, PerAxis | None, PerAxis, PerAxis],
    ceil_mode: bool,
    mode: str,
    divisor: int | None = None,
) -> Tensor:
    # A compiler fuses pooling with its neighbours, and the CPU's autocast pools three dimensions in float.
    if (
        torch.compiler.is_compiling()
        or not is_plain(x)
        or (rank == 3 and x.is_cpu and torch.is_autocast_enabled("cpu"))
    ):
        return stock(x)
    size, stride, padding, dilation = window
    try:
        lists = [
            per_axis("a window", part, rank)
            for part in (size, size if stride in (None, (), []) else stride, padding, dilation)
        ]
        if rank == 1:  # as PyTorch does, which decides the strides
            lists = [[neutral, *part] for neutral, part in zip((1, 1, 0, 1), lists, strict=True)]
        image = x.unsqueeze(-2) if rank == 1 else x
        arguments = *lists, ceil_mode, POOLINGS.index(mode), divisor
        y: Tensor | None
        if x.requires_grad and torch.is_grad_enabled():
            same = (lambda image: stock(image.squeeze(-2)).unsqueeze(-2)) if rank == 1 else stock
            y = Pooling.apply(image, same, mode == "max", *arguments)  # type: ignore[no-untyped-call]
        else:
            is_contiguous = rank == 1 and mode == "max" and x.is_cpu  # PyTorch has a kernel of its own for this
            y, _ = torch.ops.convprim.pool.default(image.contiguous() if is_contiguous else image, False, *arguments)
    except (RuntimeError, IndexError):  # declined, so PyTorch serves the call or names its mistake
        y = None
    if y is None:
        return stock(x)
    return y.squeeze(-2) if rank == 1 else y


def _max_pool(rank: int) -> Callable[..., Any]:
    function = getattr(torch.nn.functional, f"max_pool{rank}d")

    def max_pool(
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        window = kernel_size, stride, padding, dilation

        def stock(x: Tensor) -> Any:
            return function(x, *window, ceil_mode=ceil_mode, return_indices=return_indices)

        return stock(input) if return_indices else _pool(rank, stock, input, window, ceil_mode, "max")

    return _with_our_errors(max_pool)


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    function = getattr(torch.nn.functional, f"avg_pool{rank}d")

    def avg_pool(
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        def stock(x: Tensor) -> Any:
            divisor = () if divisor_override is None else (divisor_override,)
            return function(
                x, kernel_size, () if stride is None else stride, padding, ceil_mode, count_include_pad, *divisor
            )

        mode = "average_include_padding" if count_include_pad else "average_exclude_padding"
        return _pool(rank, stock, input, (kernel_size, stride, padding, 1), ceil_mode, mode, divisor_override)

    return _with_our_errors(avg_pool)


conv1d, conv2d, conv3d = _conv(1), _conv(2), _conv(3)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _conv_transpose(1), _conv_transpose(2), _conv_transpose(3)
max_pool1d, max_pool2d, max_pool3d = _max_pool(1), _max_pool(2), _max_pool(3)
avg_pool1d, avg_pool2d, avg_pool3d = _avg_pool(1), _avg_pool(2), _avg_pool(3)
