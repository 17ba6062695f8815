"""What the operators share. They pass addresses to the library, which is several times quicker than DLPack."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._arguments import TYPES

_TYPES = {getattr(torch, name): number for number, name in enumerate(TYPES)}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_BACKENDS = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
_LIBRARY = torch.library.Library("convprim", "FRAGMENT")


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any],
    save: Callable[..., None],
) -> None:
    """Makes an operator that autograd and torch.compile know, at less cost per call than torch.library.custom_op."""
    name = _LIBRARY.define(schema)
    for backend in _BACKENDS:
        _LIBRARY.impl(name, run, backend.name)
    torch.library.register_fake(f"convprim::{name}", fake, lib=_LIBRARY)
    operator = getattr(torch.ops.convprim, name).default

    # torch.library.register_autograd is slower: on each call it fills in defaults, and dispatches again.
    def below_autograd(keys: Any, *arguments: Any) -> Any:
        keys = keys & torch._C._after_autograd_keyset
        with torch._C._AutoDispatchBelowAutograd():
            is_plain = keys.highestPriorityTypeId() in _BACKENDS
            return run(*arguments) if is_plain else operator.redispatch(keys, *arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = below_autograd(arguments[-1], *arguments[:-1])
        save(ctx, arguments[:-1], output)
        return output

    def backward_with_keys(ctx: Any, *gradients: Any) -> Any:
        return *backward(ctx, *gradients), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward_with_keys)}
    function: Any = type(f"convprim_{name}", (torch.autograd.Function,), methods)

    def with_autograd(keys: Any, *arguments: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return function.apply(*arguments, keys)
        return below_autograd(keys, *arguments)

    _LIBRARY.impl(name, with_autograd, "Autograd", with_keyset=True)


def prefers_channels_last(tensor: Tensor) -> bool:
    """A tensor of one channel is contiguous in both layouts, so its strides decide, as in PyTorch."""
    return tensor.dim() > 3 and tensor.stride(1) == 1 and (tensor.stride(0) > tensor.size(1) or tensor.stride(-1) > 1)


def _memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    return _CHANNELS_LAST[rank] if channels_last else torch.contiguous_format


def packed(tensor: Tensor, channels_last: bool) -> Tensor:
    """The library takes any strides, but its tuned kernels want all of a call's tensors in one layout."""
    return tensor.contiguous(memory_format=_memory_format(tensor.dim(), channels_last))


def empty(like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    layout = _memory_format(len(shape), channels_last)
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)


def view(tensor: Tensor) -> _core.Array:
    """The caller keeps the tensor alive."""
    if tensor.dtype not in _TYPES:
        raise _core.Error(f"a tensor is {tensor.dtype}, but convprim takes {', '.join(TYPES)}")
    return _core.Array(tensor.data_ptr(), _TYPES[tensor.dtype], tensor.get_device(), tensor.shape, tensor.stride())


def stream(tensor: Tensor) -> int:
    # torch.cuda.current_stream gives the same, in a Python object that takes microseconds to build.
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def allocator(like: Tensor) -> Callable[[int], tuple[object, int, int]]:
    def allocate(size: int) -> tuple[object, int, int]:
        try:
            workspace = like.new_empty(size, dtype=torch.uint8)
        except torch.OutOfMemoryError:
            return None, 0, 0  # the library then takes a kernel that needs none
        return workspace, workspace.data_ptr(), size

    return allocate
