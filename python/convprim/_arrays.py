"""What differs between array libraries: how to allocate, and which stream is current."""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from . import _core

ArrayT = TypeVar("ArrayT")


def describe(name: str, array: Any, *, writable: bool = False) -> _core.Array:
    if getattr(array, "requires_grad", False):
        if sys.modules["torch"].is_grad_enabled():
            raise _core.Error(f"{name} requires a gradient: use convprim.torch, or detach it")
        array = array.detach()
    try:
        return _core.import_array(array, writable)
    except _core.Error as error:
        raise _core.Error(f"{name}: {error}") from None


def describe_bias(name: str, array: Any, rank: int, *, writable: bool = False) -> _core.Array:
    """A vector, in the shape that the C API takes. The caller keeps `array` alive."""
    if getattr(array, "ndim", 0) != 1:
        raise _core.Error(f"{name} must be an array of one axis, with an entry per channel")
    return describe(name, array[(None, slice(None), *[None] * (rank - 2))], writable=writable)


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return shape[1] > 1 and strides[1] == 1 and any(size > 1 for size in shape[2:])


def packed_strides(shape: Sequence[int], channels_last: bool) -> list[int]:
    spatial = range(len(shape) - 1, 1, -1)
    strides, step = [0] * len(shape), 1
    for axis in [1, *spatial, 0] if channels_last else [*spatial, 1, 0]:
        if axis < len(shape):  # the library names too low a rank
            strides[axis] = step
            step *= max(shape[axis], 1)
    return strides


class Home:
    """The library, device and layout of a call's first array, in which its output and workspace are made."""

    def __init__(self, name: str, array: Any, stream: int | None) -> None:
        self.view = describe(name, array)
        self.rank = len(self.view.shape)
        self._array = array
        roots = [kind.__module__.partition(".")[0] for kind in type(array).__mro__]
        self._library = next((root for root in roots if root in ("numpy", "torch", "cupy")), None)
        current = self._current_stream()
        if stream is not None and current is not None and stream != current:
            raise _core.Error(f"{self._library} allocates for its current stream: make the stream current instead")
        self.stream = stream or current or 0

    def _current_stream(self) -> int | None:
        if self.view.device < 0:
            return None
        if self._library == "torch":
            return int(sys.modules["torch"].cuda.current_stream(self.view.device).cuda_stream)
        if self._library == "cupy":
            with self._array.device:
                return int(sys.modules["cupy"].cuda.get_current_stream().ptr)
        return None

    def _empty(self, shape: Sequence[int]) -> Any:
        if self._library == "torch":
            return self._array.new_empty(shape)
        if self._library == "numpy":
            return sys.modules["numpy"].empty(shape, self._array.dtype)
        if self._library == "cupy":
            with self._array.device:
                return sys.modules["cupy"].empty(shape, self._array.dtype)
        raise _core.Error(f"convprim cannot make a {type(self._array).__name__}: pass the output as out")

    def output(self, out: Any, shape: Sequence[int]) -> Any:
        """`out`, or else a new array in the first array's layout."""
        if out is not None:
            if list(getattr(out, "shape", shape)) != list(shape):
                raise _core.Error(f"out has the shape {tuple(out.shape)}, but the result has {tuple(shape)}")
            return out
        if min(shape, default=0) < 0:
            raise _core.Error(f"the shape {tuple(shape)} has a negative size")
        if len(shape) < 3 or not is_channels_last(self.view.shape, self.view.strides):
            return self._empty(shape)
        array = self._empty([shape[0], *shape[2:], shape[1]])
        order = (0, len(shape) - 1, *range(1, len(shape) - 1))
        return array.permute(order) if self._library == "torch" else array.transpose(order)

    def workspace(self, size: int) -> tuple[object, int, int]:
        """The owner, the address and the size. A call on another library's array goes without."""
        if self._library is None:
            return None, 0, 0
        array = self._empty([1, 1, -(-size // self._array.itemsize)])
        return array, describe("workspace", array).address, size
