"""Puts the native kernels in the place of PyTorch's own, below autograd."""

import functools
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _torch
from . import _native

CONVOLUTIONS = ("_convolution", "convolution_backward")
POOLINGS = tuple(
    f"{name}{direction}"
    for name in ("max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d")
    for direction in ("", "_backward")
)
NORMS = tuple(
    f"{name}{direction}"
    for name in ("native_batch_norm", "native_group_norm", "native_layer_norm")
    for direction in ("", "_backward")
)
PORTABLE = CONVOLUTIONS + POOLINGS + NORMS
EVERYTHING = (*PORTABLE, "cudnn_batch_norm", "cudnn_batch_norm_backward")
_KEY_SETS = {key: torch.DispatchKeySet(getattr(torch.DispatchKey, key)) for key in _native.KEYS}

_lock = threading.Lock()
_registrations: list[int] = []
_installed: dict[str, Sequence[str]] = {}
_stock_kernels: dict[tuple[str, str], Any] = {}


def _run_stock(name: str, key: str, *arguments: Any) -> Any:
    return _stock_kernels[name, key].call_boxed(_KEY_SETS[key], *arguments)


@functools.cache
def _prepare() -> None:
    for name in EVERYTHING:
        _native.offer_stock(name, functools.partial(_run_stock, name))
    # PyTorch warns of the first kernel in a process that replaces another, and only Python's can be kept quiet.
    with warnings.catch_warnings(), torch.library._scoped_library("convprim_python", "FRAGMENT") as library:
        warnings.simplefilter("ignore")
        library.impl("is_channels_last", torch.library.fallthrough_kernel, "CPU", allow_override=True)


def _uninstall() -> None:
    _installed.clear()
    while _registrations:
        _torch.uninstall(_registrations.pop())


def replace_kernels(names_by_key: Mapping[str, Sequence[str]]) -> None:
    with _lock:
        if names_by_key == _installed:
            return
        _uninstall()
        _prepare()
        for key, names in names_by_key.items():
            if key == "CUDA" and torch.version.cuda is None:  # AMD's GPUs have this key too
                continue
            _stock_kernels.update({(name, key): torch.library.get_kernel(f"aten::{name}", key) for name in names})
            _registrations.append(_torch.install(key, names))
        _installed.update(names_by_key)


def enable(*, norms: bool = True) -> None:
    """Runs this process's convolutions on convprim from now on, and on a GPU its pooling and by default its norms.

    Like `disable`, it must not be called while another thread runs one of these operators.
    """
    replace_kernels({"CPU": CONVOLUTIONS, "CUDA": EVERYTHING if norms else CONVOLUTIONS + POOLINGS})


def disable() -> None:
    """Gives PyTorch its own kernels back. Converted modules stay on convprim."""
    with _lock:
        _uninstall()


def is_enabled() -> bool:
    return bool(_registrations)
