"""Convolution, pooling and activations on NumPy, PyTorch and other DLPack arrays. docs/python.md is the manual.

Shapes are batch, channels and one to three spatial axes, whatever the order in memory. `convprim.torch` has modules
and gradients for PyTorch.
"""

from . import _core
from ._convolution import (
    AlgorithmResult,
    bias_backward,
    convolution,
    convolution_backward_data,
    convolution_backward_filter,
    rank_algorithms,
)
from ._core import Error
from ._layers import activation, activation_backward, pool, pool_backward

__version__ = f"{_core.version() // 10000}.{_core.version() // 100 % 100}.{_core.version() % 100}"
__all__ = [
    "AlgorithmResult",
    "Error",
    "activation",
    "activation_backward",
    "bias_backward",
    "convolution",
    "convolution_backward_data",
    "convolution_backward_filter",
    "pool",
    "pool_backward",
    "rank_algorithms",
]
