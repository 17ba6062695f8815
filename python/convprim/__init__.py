"""Convolution, norms, pooling and activations on NumPy, PyTorch and other DLPack arrays. docs/python.md is the manual.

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
    convolution_with_statistics,
    rank_algorithms,
)
from ._core import Error
from ._layers import (
    activation,
    activation_backward,
    global_average_pool,
    global_average_pool_backward,
    pool,
    pool_backward,
    upsample,
    upsample_backward,
)
from ._norms import NormGradients, Statistics, norm, norm_backward, norm_statistics
from ._quantized import (
    Quantized,
    dequantize,
    quantize,
    quantized_convolution,
    quantized_convolution_backward_data,
    quantized_pool,
)

__version__ = f"{_core.version() // 10000}.{_core.version() // 100 % 100}.{_core.version() % 100}"
__all__ = [
    "AlgorithmResult",
    "Error",
    "NormGradients",
    "Quantized",
    "Statistics",
    "activation",
    "activation_backward",
    "bias_backward",
    "convolution",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_with_statistics",
    "dequantize",
    "global_average_pool",
    "global_average_pool_backward",
    "norm",
    "norm_backward",
    "norm_statistics",
    "pool",
    "pool_backward",
    "quantize",
    "quantized_convolution",
    "quantized_convolution_backward_data",
    "quantized_pool",
    "rank_algorithms",
    "upsample",
    "upsample_backward",
]
