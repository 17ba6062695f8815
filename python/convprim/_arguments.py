"""Turns words and sizes into the C API's numbers and lists."""

import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from . import _core

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | tuple[int, int]]

HOST, AUTO_DEVICE = -1, -2
FORWARD, BACKWARD_DATA, BACKWARD_FILTER = range(3)
# Each in the order of its enum.
PASSES = ("forward", "backward_data", "backward_filter")
TYPES = ("float32", "float64", "float16", "bfloat16")
LAYOUTS = ("nchw", "nhwc")
ALGORITHMS = ("auto", "direct", "im2col", "implicit_gemm", "fft")
MATHS = ("default", "tf32", "strict")
POOLINGS = ("max", "average_include_padding", "average_exclude_padding")
ACTIVATIONS = ("identity", "relu", "leaky_relu", "clipped_relu", "sigmoid", "tanh", "elu", "silu", "gelu")
_DEFAULT_PARAMETERS = {"leaky_relu": 0.01, "clipped_relu": 6.0, "elu": 1.0}


def choose(name: str, word: str, words: Sequence[str]) -> int:
    if word not in words:
        raise _core.Error(f"{name} is {word!r}, but must be one of {', '.join(words)}")
    return words.index(word)


def _spread(name: str, value: object, rank: int) -> list[object]:
    values = list(value) if isinstance(value, Iterable) else [value]
    if len(values) not in (1, rank):
        raise _core.Error(f"{name} has {len(values)} entries, but there are {rank} spatial axes")
    return values * rank if len(values) == 1 else values


def _integer(name: str, value: object) -> int:
    if not hasattr(value, "__index__"):
        raise _core.Error(f"{name} must be made of whole numbers, but has {value!r}")
    return operator.index(value)


def per_axis(name: str, value: PerAxis, rank: int) -> list[int]:
    if type(value) is tuple and len(value) == rank and all(type(entry) is int for entry in value):
        return list(value)  # as PyTorch's modules give it, on every call
    return [_integer(name, entry) for entry in _spread(name, value, rank)]


def pad_sides(
    padding: Padding, sizes: Sequence[int], taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[list[int], list[int]]:
    """The padding before and after each spatial axis."""
    if isinstance(padding, str):
        same = choose("padding", padding, ("valid", "same"))
        axes = zip(sizes, taps, stride, dilation, strict=False)  # the library names a mismatch of ranks
        totals = [same * max((count - 1) * gap - (size - 1) % max(step, 1), 0) for size, count, step, gap in axes]
        return [total // 2 for total in totals], [total - total // 2 for total in totals]
    pairs = [
        list(entry) if isinstance(entry, Iterable) else [entry, entry]
        for entry in _spread("padding", padding, len(sizes))
    ]
    if any(len(pair) != 2 for pair in pairs):
        raise _core.Error("each entry of padding must be a number, or a pair: before and after")
    return [_integer("padding", pair[0]) for pair in pairs], [_integer("padding", pair[1]) for pair in pairs]


def make_activation(mode: str, parameter: float | None) -> _core.Activation:
    number = choose("the activation", mode, ACTIVATIONS)
    return _core.Activation(number, _DEFAULT_PARAMETERS.get(mode, 0.0) if parameter is None else parameter)
