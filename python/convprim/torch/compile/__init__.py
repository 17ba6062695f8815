"""The backend of `torch.compile(model, backend="convprim")`. docs/compile.md says what it does.

| Module | Job |
| --- | --- |
| `_backend` | The entry point, and the order of the steps below. |
| `_capture` | Keeps a few layers whole on their way through autograd. |
| `_simplify`, `_activations` | Removes copies and casts between layers, and recognises activations. |
| `_lift` | Makes a call of each convolution, norm and linear layer. |
| `_expansion` | Trains the batch norm of an expanding 1x1 layer from the covariance of its input. |
| `_merge_input`, `_merge_output`, `_merge_norms` | The rules that move a neighbour into a call. |
| `_merge_loads`, `_merge_shortcut`, `_kernels` | The rules that pay only on some kernels, and which those are. |
| `_quantize` | Makes 8-bit calls of the layers that were calibrated. |
| `_parameters` | Folds batch norms, packs filters and updates running statistics, for all layers at once. |
| `_chain` | Joins calls that the library may run as one kernel. |
| `_emit`, `_layout` | Makes operators of the calls, and settles the strides. |
| `_concatenation` | Has the pieces of a concatenation written into its channels, and read there. |
| `_in_place` | Lets operators write over an operand. |
"""

from ._backend import backend
from ._explain import Call, Explanation

__all__ = ["Call", "Explanation", "backend"]
