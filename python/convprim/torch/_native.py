"""Binds the native operators of python/torch to this process's PyTorch, and answers what they ask of Python."""

import os
import sys

import torch

from .. import _torch

if torch.__version__ < "2.10.0a0":
    raise ImportError(f"convprim.torch needs PyTorch 2.10 or later, but this is {torch.__version__}")

_TF32_IS_FORBIDDEN = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def allows_tf32() -> bool:
    return not _TF32_IS_FORBIDDEN and torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


_torch.start(torch._C.__file__, sys.modules[__name__])
