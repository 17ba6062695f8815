"""Binds the native operators of python/torch to this process's PyTorch, and answers what they ask of Python."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch

if torch.__version__ < "2.10.0a0":
    raise ImportError(f"convprim.torch needs PyTorch 2.10 or later, but this is {torch.__version__}")

KEYS = ("CPU", "CUDA")
_LIBRARY = torch.library.Library("convprim_python", "DEF")
_aten = torch.ops.aten


def cudnn_settings() -> tuple[bool, bool, bool]:
    """Whether it is enabled, whether its convolutions may use TF32, and whether they may be chosen by timing."""
    flags = torch._C
    repeats = flags._get_cudnn_deterministic() or flags._get_deterministic_algorithms()
    allows_tf32 = flags._get_fp32_precision_getter("cuda", "conv") == "tf32"
    return flags._get_cudnn_enabled(), allows_tf32, flags._get_cudnn_benchmark() and not repeats


def offer(name: str, signature: str, function: Callable[..., Any], placeholder: object) -> None:
    """Lets native code call `function(key, *arguments)`. The placeholder stands for its result if it raises."""

    def kernel(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BaseException as exception:
            _torch.fail_call(exception)
            return placeholder

    _LIBRARY.define(name + signature)
    for key in KEYS:
        _LIBRARY.impl(name, functools.partial(kernel, key), key)


def offer_stock(name: str, function: Callable[..., Any]) -> None:
    """Says where the calls of aten's operator go that its native replacement declines."""
    schema = getattr(_aten, name).default._schema
    signature = str(schema).removeprefix(schema.name).replace("SymInt", "int")
    offer(name, signature, function, None if len(schema.returns) == 1 else (None,) * len(schema.returns))


def _is_channels_last(_: object, x: Tensor, w: Tensor, *geometry: Any) -> bool:
    backend = torch._C._select_conv_backend(x, w, None, *geometry)
    if x.dim() == 3:
        x, w = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    layout = torch._C._conv_determine_backend_memory_format(x, w, backend)
    return bool(layout != torch.contiguous_format)


_torch.start(torch._C.__file__, sys.modules[__name__])
offer(
    "is_channels_last",
    "(Tensor x, Tensor w, int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, "
    "int groups) -> bool",
    _is_channels_last,
    False,
)
