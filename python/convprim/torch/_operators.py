"""How converted modules reach the native kernels without `enable`, and when they may."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from .. import _torch
from . import _native

_aten = torch.ops.aten
_this_thread = threading.local()


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors and nothing traces or transforms the call. Else it must be PyTorch's own."""
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in (Tensor, nn.Parameter)
            and (tensor.is_cuda or tensor.is_cpu)
            and tensor.layout is torch.strided
            and tensor.is_floating_point()
            and not tensor.is_nested
        ):
            return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    if torch.compiler.is_compiling():
        return not torch.compiler._is_exporting_flag  # Dynamo takes is_exporting() to be always true
    if torch._C._is_tracing() or torch._C._len_torch_dispatch_stack():
        return False
    return not torch._C._is_torch_function_mode_enabled() or all(
        isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack()
    )


def _kept_casts(device: str) -> dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]]:
    """A dictionary that lasts as long as autocast's own cache, which Python cannot reach.

    It belongs to a tensor that nothing but that cache keeps alive.
    """
    owner = _this_thread.owner() if hasattr(_this_thread, "owner") else None
    if owner is None:
        owner = torch.empty(0, 0, dtype=torch.float32, device=device, requires_grad=True)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.tensor):
            torch.mm(owner, owner)
        owner.casts = {}  # type: ignore[attr-defined]
        _this_thread.owner = weakref.ref(owner)
    casts: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = owner.casts  # type: ignore[union-attr]
    return casts


def autocast(tensor: Tensor) -> Tensor:
    """What autocast does to a convolution's argument. A parameter is cast once in a region."""
    device = "cuda" if tensor.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device) or tensor.dtype is torch.float64:
        return tensor
    dtype = torch.get_autocast_dtype(device)
    is_parameter = tensor.dtype is torch.float32 and tensor.requires_grad and tensor.is_leaf
    if (
        torch.compiler.is_compiling()
        or not (is_parameter and torch.is_autocast_cache_enabled())
        or torch.is_inference_mode_enabled()
    ):
        return tensor.to(dtype)
    casts, key = _kept_casts(device), (id(tensor), dtype)
    if key not in casts:
        with torch.enable_grad():
            casts[key] = tensor, tensor.to(dtype)  # the first keeps the id from being reused
    return casts[key][1]


class Pooling(torch.autograd.Function):
    """`stock` is the same pooling in PyTorch, which gives the gradient wherever that is itself traced or derived."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stock: Callable[[Tensor], Tensor], is_max: bool, *window: Any) -> Any:
        y, taps = torch.ops.convprim.pool.default(x, is_max, *window)
        ctx.save_for_backward(x, taps)
        ctx.stock, ctx.window = stock, window
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, taps = ctx.saved_tensors
        is_derived = torch.is_grad_enabled()
        if is_derived or torch.compiler.is_compiling() or not is_plain(dy):
            with torch.enable_grad():
                x = x.view_as(x)  # or x's hooks would run twice
                # PyTorch's gradient of an average with a divisor is wrong for channels-last data on a GPU.
                (dx,) = torch.autograd.grad(ctx.stock(x.contiguous()), x, dy, create_graph=is_derived)
        else:
            dx = torch.ops.convprim.pool_backward.default(dy, x, taps, *ctx.window)
        return dx, None, None, *[None] * len(ctx.window)


def _stock_gradients(dy: Tensor, x: Tensor, w: Tensor, *rest: Any) -> Any:
    return _aten.convolution_backward.default(dy, x, w, [dy.shape[1]], *rest)


for _name, _stock in (
    ("convolution_overrideable", _aten.convolution.default),
    ("convolution_backward_overrideable", _stock_gradients),
):
    _native.offer_stock(_name, lambda _, *arguments, stock=_stock: stock(*arguments))
    torch.library.register_fake(f"aten::{_name}", _stock)
    for _key in _native.KEYS:
        _torch.install(_key, [_name])
