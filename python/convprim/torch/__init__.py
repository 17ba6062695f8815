"""PyTorch on convprim: `enable()` for a whole process, or `convert(model)` for one model. See docs/pytorch.md."""

from . import functional
from ._enable import disable, enable, is_enabled
from ._explain import explain
from ._modules import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    convert,
)
from ._quantize import quantize

__all__ = [
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "convert",
    "disable",
    "enable",
    "explain",
    "functional",
    "is_enabled",
    "quantize",
]
