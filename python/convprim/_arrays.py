"""Takes in a call's arrays, and knows what differs between their libraries: allocation and the current stream."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from . import _core
from ._arguments import DOUBLE, FLOAT, REAL_TYPES, TYPES, integer, require_rank, tensor_shape
from ._core import Array, Error

ArrayT = TypeVar("ArrayT")

_DLPACK_GPUS = (2, 13)  # CUDA, and its managed memory
_DLPACK_DEFAULT_STREAM = 1  # the protocol forbids 0 as ambiguous


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return shape[1] > 1 and strides[1] == 1 and any(size > 1 for size in shape[2:])


def packed_strides(shape: Sequence[int], channels_last: bool = False) -> list[int]:
    last = len(shape) - 1
    strides, step = [0] * len(shape), 1
    for axis in [1, *range(last, 1, -1), 0] if channels_last else range(last, -1, -1):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return strides


@functools.lru_cache
def _library_of(kind: type) -> str | None:
    roots = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((root for root in roots if root in ("numpy", "torch", "cupy")), None)


def _gpu_of(array: Any) -> int | None:
    try:
        kind, number = array.__dlpack_device__()
    except (AttributeError, TypeError, ValueError):  # what is no array is named as such later
        return None
    return int(number) if kind in _DLPACK_GPUS else None


def _place(view: Array) -> str:
    return "the host" if view.device < 0 else f"GPU {view.device}"


def _plain(name: str, array: Any) -> Any:
    """The array, unless it means something that its memory does not say."""
    masked = sys.modules.get("numpy.ma")
    if (masked is not None and masked.is_masked(array)) or hasattr(array, "get_mask"):
        raise Error(f"{name} is a masked array, and convprim knows no masks: fill it first, as with {name}.filled(0)")
    if _library_of(array.__class__) != "torch" or not hasattr(array, "is_neg"):
        return array
    if array.is_neg():
        raise Error(f"{name} is a view that PyTorch negates on reading: give {name}.resolve_neg()")
    if array.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise Error(f"{name} requires a gradient: use convprim.torch, or detach it")
    return array.detach() if array.requires_grad else array


class Home:
    """The library, device, type and layout of a call's first array, in which its outputs and workspace are made.

    It keeps every array that it takes in alive.
    """

    def __init__(self, name: str, array: Any, stream: int | None, types: Sequence[int] = REAL_TYPES) -> None:
        self.name, self._array, self._library = name, array, _library_of(array.__class__)
        self._views: list[Array] = []
        current = self._current_stream()
        given = None if stream is None else integer("stream", stream, 0, 2**64 - 1)
        if given is not None and current is not None and given != current:
            raise Error(f"{self._library} allocates for its current stream: make the stream current instead")
        self.stream = given or current or 0
        self.view = self._as_tensor(name, self._import(name, array, types, writable=False))
        self.rank = len(self.view.shape)
        self.sum_type = DOUBLE if self.view.type == DOUBLE else FLOAT

    def _current_stream(self) -> int | None:
        gpu = _gpu_of(self._array)
        if gpu is not None and self._library == "torch":
            return int(sys.modules["torch"].cuda.current_stream(gpu).cuda_stream)
        if gpu is not None and self._library == "cupy":
            with self._array.device:
                return int(sys.modules["cupy"].cuda.get_current_stream().ptr)
        return None

    def _ordered(self, array: Any) -> Any:
        """The array, or a capsule of it, once its library's pending work on it comes before our stream's."""
        if _gpu_of(array) is None or self._library == _library_of(array.__class__) == "torch":
            return array
        stream = self.stream or _DLPACK_DEFAULT_STREAM
        try:
            try:
                return array.__dlpack__(stream=stream, max_version=(1, 0))
            except TypeError:  # a library from before DLPack 1.0
                return array.__dlpack__(stream=stream)
        except BufferError as error:
            raise Error(f"its library does not export it: {error}") from None

    def _import(self, name: str, array: Any, known: Sequence[int], *, writable: bool) -> Array:
        plain = _plain(name, array)
        try:
            view = _core.import_array(self._ordered(plain), writable)
        except Error as error:
            raise Error(f"{name}: {error}") from None
        if view is not None and view.type in known:
            self._views.append(view)
            return view
        dtype, names = str(getattr(array, "dtype", "another type")), [TYPES[kind] for kind in sorted(set(known))]
        if view is None and (not getattr(array, "ndim", 0) or dtype.removeprefix("torch.") in names):
            kind = type(array).__name__
            raise Error(f"{name} is of type {kind}, which DLPack cannot describe: copy it, as with numpy.array")
        raise Error(f"{name} holds {dtype}, but must hold one of {', '.join(names)}: convert it first")

    def _import_beside(self, name: str, array: Any, types: Sequence[int], *, writable: bool) -> Array:
        view = self._import(
            name, array, (*REAL_TYPES, *types) if self.view.type in REAL_TYPES else types, writable=writable
        )
        if view.device != self.view.device:
            raise Error(f"{name} is on {_place(view)}, but {self.name} is on {_place(self.view)}")
        if view.type not in types:
            wanted = " or ".join(dict.fromkeys(TYPES[kind] for kind in types))
            raise Error(f"{name} holds {TYPES[view.type]}, but must hold {wanted} to go with {self.name}")
        return view

    @staticmethod
    def _describe(name: str, view: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        is_reversed = min(strides) < 0
        if is_reversed and any(size > 1 and stride < 0 for size, stride in zip(shape, strides, strict=True)):
            hint = ", or the filter unflipped and flip=True" if name == "w" else ""
            raise Error(f"{name} is a reversed view, with a negative stride: give {name}.copy(){hint}")
        if 0 in shape[1:]:
            raise Error(f"{name} has the shape {tuple(view.shape)}, but only a batch may be empty")
        try:
            return view.described(shape, [abs(stride) for stride in strides] if is_reversed else strides)
        except Error as error:
            raise Error(f"{name}: {error}") from None

    def _as_tensor(self, name: str, view: Array) -> Array:
        shape = view.shape
        require_rank(name, shape)
        return self._describe(name, view, shape, view.strides)

    def tensor(
        self,
        name: str,
        array: Any,
        shape: Sequence[int] | None = None,
        *,
        writable: bool = False,
        types: Sequence[int] = (),
    ) -> Array:
        """An array of one of `types`, or without them of the first array's type."""
        view = self._import_beside(name, array, types or (self.view.type,), writable=writable)
        if shape is not None and view.shape != list(shape):
            raise Error(f"{name} has the shape {tuple(view.shape)}, but must have {tuple(shape)}")
        return self._as_tensor(name, view)

    def per_channel(
        self, name: str, array: Any, like: Sequence[int], *, writable: bool = False, types: Sequence[int] = ()
    ) -> Array:
        """Values for each channel of a tensor of the shape `like`, or for each image and channel, as a tensor."""
        view = self._import_beside(name, array, types or (self.view.type, self.sum_type), writable=writable)
        shape, strides, spatial = view.shape, view.strides, [1] * (self.rank - 2)
        if shape == [like[1]]:
            return self._describe(name, view, [1, *shape, *spatial], [1, *strides, *spatial])
        if shape == list(like[:2]):
            return self._describe(name, view, shape + spatial, strides + spatial)
        raise Error(
            f"{name} has the shape {tuple(shape)}, but must have ({like[1]},) for each channel, "
            f"or {tuple(like[:2])} for each image and channel"
        )

    def packed(
        self, name: str, array: Any, shape: Sequence[int], types: Sequence[int], *, writable: bool = False
    ) -> Array:
        """An array that the C API takes by its address alone."""
        view = self._import_beside(name, array, types, writable=writable)
        if view.shape != list(shape):
            raise Error(f"{name} has the shape {tuple(view.shape)}, but must have {tuple(shape)}")
        axes = zip(shape, view.strides, packed_strides(shape), strict=True)
        if 0 not in shape and any(size > 1 and stride != wanted for size, stride, wanted in axes):
            raise Error(f"{name} has gaps in memory, but must be contiguous: give a copy")
        return view

    def shape_beside(self, name: str, value: object) -> list[int]:
        shape = tensor_shape(name, value)
        if len(shape) != self.rank:
            raise Error(f"{name} has {len(shape)} axes, but {self.name} has {self.rank}")
        return shape

    def empty(self, shape: Sequence[int], kind: int | None = None) -> Any:
        """A new contiguous array, of the first array's type unless `kind` names another."""
        if self._library is None:
            owner = type(self._array).__name__
            raise Error(f"convprim can make NumPy, PyTorch and CuPy arrays, but no {owner}: pass the output as out")
        library = sys.modules[self._library]
        dtype = self._array.dtype if kind in (None, self.view.type) else getattr(library, TYPES[kind or FLOAT], None)
        if dtype is None:
            raise Error(f"{self._library} has no type {TYPES[kind or FLOAT]}: use PyTorch's tensors for it")
        if self._library == "torch":
            return self._array.new_empty(shape, dtype=dtype)
        if self._library == "numpy":
            return library.empty(shape, dtype)
        with self._array.device:
            return library.empty(shape, dtype)

    def output(self, out: Any, shape: Sequence[int], types: Sequence[int] = ()) -> tuple[Any, Array]:
        """`out`, or else a new array in the first array's layout and the first of `types`; and its view."""
        kind = types[0] if types else None
        if out is None and is_channels_last(self.view.shape, self.view.strides):
            array = self.empty([shape[0], *shape[2:], shape[1]], kind)
            order = (0, len(shape) - 1, *range(1, len(shape) - 1))
            out = array.permute(order) if self._library == "torch" else array.transpose(order)
        elif out is None:
            out = self.empty(shape, kind)
        return out, self.tensor("out", out, shape, writable=True, types=types)

    def workspace(self, size: int) -> tuple[object, int]:
        """The owner and the address. A call on another library's array goes without."""
        if self._library is None:
            return None, 0
        array = self.empty([-(-size // self._array.itemsize)])
        return array, self._import("workspace", array, (self.view.type,), writable=False).address
