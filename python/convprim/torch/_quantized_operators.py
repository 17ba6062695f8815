"""The two operators through which a quantized model tells the backend of torch.compile what was calibrated."""

from typing import Any

import torch
from torch import Tensor

LARGEST = {torch.int8: 127, torch.uint8: 255, torch.float8_e4m3fn: 448}


def calibrated(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """x, which may be stored as `dtype` with that scale."""
    return x.clone()


def dequantized_filter(bits: Tensor, scales: Tensor, dtype: torch.dtype, real: torch.dtype) -> Tensor:
    """The elements and the scales of the filters lie in tensors of integers, which no cast of the model changes."""
    each = scales.view(torch.float32).view(-1, *[1] * (bits.dim() - 1))
    return (bits.view(dtype).float() * each).to(real)


def _define(function: Any) -> Any:
    definition = torch.library.custom_op(f"convprim::{function.__name__}", function, mutates_args=())
    definition.register_fake(function)
    if function is calibrated:
        definition.register_autograd(lambda ctx, dy: (dy, None, None))
    return getattr(torch.ops.convprim, function.__name__).default


CALIBRATED, DEQUANTIZED_FILTER = _define(calibrated), _define(dequantized_filter)
DECOMPOSITIONS = {CALIBRATED: calibrated, DEQUANTIZED_FILTER: dequantized_filter}
