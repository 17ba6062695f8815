"""Turns words and sizes into the C API's numbers and lists, and words a mistake in the caller's terms."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, SupportsFloat, SupportsIndex, TypeAlias, TypeVar, cast

from ._core import Activation, Error

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | tuple[int, int]]

HOST, AUTO_DEVICE = -1, -2
FORWARD, BACKWARD_DATA, BACKWARD_FILTER = range(3)
FLOAT, DOUBLE, HALF, BFLOAT16, INT8, UINT8, FLOAT8, INT32 = range(8)
REAL_TYPES, BYTE_TYPES = (FLOAT, DOUBLE, HALF, BFLOAT16), (INT8, UINT8, FLOAT8)
# Each in the order of its enum.
PASSES = ("forward", "backward_data", "backward_filter")
TYPES = ("float32", "float64", "float16", "bfloat16", "int8", "uint8", "float8_e4m3fn", "int32")
LAYOUTS = ("nchw", "nhwc")
ALGORITHMS = ("auto", "direct", "im2col", "implicit_gemm", "fft")
MATHS = ("default", "tf32", "strict")
PADDING_MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
POOLINGS = ("max", "average_include_padding", "average_exclude_padding")
NORMS = ("batch", "group", "instance", "layer", "rms")
ACTIVATIONS = (
    *("identity", "relu", "leaky_relu", "clipped_relu", "sigmoid", "tanh", "elu", "silu", "gelu"),
    *("gelu_tanh", "hardsigmoid", "hardswish", "mish"),
)
_DEFAULT_PARAMETERS = {"leaky_relu": 0.01, "clipped_relu": 6.0, "elu": 1.0}
_LARGEST_SIZE = 2**48

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def keywords(options: Any = None) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Makes a function refuse an unknown keyword by listing those that it takes: its own and those of `options`."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        own = inspect.signature(function).parameters.values()
        names = [parameter.name for parameter in own if parameter.kind != parameter.VAR_KEYWORD]
        known = dict.fromkeys([*names, *getattr(options, "__annotations__", ())]).keys()

        @functools.wraps(function)
        def checked(*arguments: _Parameters.args, **given: _Parameters.kwargs) -> _Result:
            for name in given.keys() - known:
                raise TypeError(f"{function.__name__}() has no keyword {name!r}: it takes {', '.join(known)}")
            return function(*arguments, **given)

        return checked

    return decorate


def choose(name: str, word: object, words: Sequence[str]) -> int:
    if not isinstance(word, str) or word not in words:
        raise Error(f"{name} is {word!r}, but must be one of {', '.join(map(repr, words))}")
    return words.index(word)


def integer(name: str, value: object, least: int, most: float = _LARGEST_SIZE) -> int:
    try:
        number = operator.index(cast(SupportsIndex, value))
    except TypeError:
        raise Error(f"{name} takes whole numbers, but has {value!r}") from None
    if not least <= number <= most:
        raise Error(f"{name} has {number}, but must be {f'at least {least}' if number < least else f'at most {most}'}")
    return number


def real(name: str, value: object) -> float:
    try:
        return float(cast(SupportsFloat, value).__float__())
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise Error(f"{name} is {value!r}, but must be a number") from None


def flag(name: str, value: object) -> bool:
    if value is not None and (hasattr(value, "__len__") or value not in (False, True)):
        raise Error(f"{name} is {value!r}, but must be True or False")
    return bool(value)


def _entries(value: object) -> list[object]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    return list(cast(Iterable[object], value)) if is_list else [value]


def _spread(name: str, value: object, rank: int) -> list[object]:
    values = _entries(value)
    if len(values) not in (1, rank):
        raise Error(f"{name} has {len(values)} entries, but must have one, or one for each of {rank} spatial axes")
    return values * rank if len(values) == 1 else values


def per_axis(name: str, value: PerAxis, rank: int, least: int = 0) -> list[int]:
    if type(value) is int:  # the usual case, without the costly tests for a list
        return [integer(name, value, least)] * rank
    return [integer(name, entry, least) for entry in _spread(name, value, rank)]


def require_rank(name: str, shape: Sequence[int]) -> None:
    if not 3 <= len(shape) <= 5:
        hint = f": for one signal or image, give {name}[None, None]" if 0 < len(shape) < 3 and "_" not in name else ""
        raise Error(f"{name} has the shape {tuple(shape)}, but must have two axes and then 1 to 3 spatial ones{hint}")


def tensor_shape(name: str, value: object) -> list[int]:
    if getattr(value, "ndim", 1) > 1:
        raise Error(f"{name} is an array of {cast(Any, value).ndim} axes, but must be a shape")
    shape = [integer(name, size, 0) for size in _entries(value)]
    require_rank(name, shape)
    return shape


def pad_sides(
    padding: Padding, sizes: Sequence[int], taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[list[int], list[int]]:
    """The padding before and after each spatial axis."""
    if isinstance(padding, str):
        choose("padding", padding, ("valid", "same", "full"))
        totals = [
            {"valid": 0, "same": (count - 1) * gap - (size - 1) % step, "full": 2 * (count - 1) * gap}[padding]
            for size, count, step, gap in zip(sizes, taps, stride, dilation, strict=True)
        ]
        return [max(total // 2, 0) for total in totals], [max(total - total // 2, 0) for total in totals]
    if type(padding) is int:
        sides = per_axis("padding", padding, len(sizes))
        return sides, sides
    pairs = [_entries(entry) for entry in _spread("padding", padding, len(sizes))]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise Error(f"padding is {padding!r}, but each entry must be a number, or a pair: before and after")
    return [integer("padding", pair[0], 0) for pair in pairs], [integer("padding", pair[-1], 0) for pair in pairs]


def make_activation(
    mode: object, parameter: object, name: str = "mode", parameter_name: str = "parameter"
) -> Activation:
    number = choose(name, mode, ACTIVATIONS)
    default = _DEFAULT_PARAMETERS.get(ACTIVATIONS[number], 0.0)
    return Activation(number, default if parameter is None else real(parameter_name, parameter))


def optional_activation(name: str, mode: object, parameter: object) -> Activation | None:
    """For the keywords `name` and `name_parameter`."""
    return None if mode is None else make_activation(mode, parameter, name, f"{name}_parameter")
