"""The native operators of python/torch/fused*.cpp, and their form while the graph is being rewritten.

There an operator is a *call*: a node whose keyword arguments are its parts, and whose results are `getitem` nodes that
name them. A part that is absent is not among the arguments. `_emit` turns calls into the operators themselves.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .. import _native  # noqa: F401
from ._graph import inherit, insert, is_call, prune, replace, value

ops = torch.ops.convprim

# These follow the enums of convprim.h.
TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
ALL_TYPES = (*TYPES, torch.int8, torch.uint8, torch.float8_e4m3fn)
BATCH_NORM, GROUP_NORM, LAYER_NORM = 0, 1, 3
ZEROS, REFLECT, REPLICATE, CIRCULAR = range(4)
MAX_POOLING, AVERAGE_WITH_PADDING, AVERAGE_WITHOUT_PADDING = range(3)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Of the forward convolution, whichever pass runs."""

    groups: int
    padding_mode: int
    before: tuple[int, ...]
    after: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    upsampling: tuple[int, ...]

    def numbers(self) -> list[int]:
        axes = (*self.before, *self.after, *self.stride, *self.dilation, *self.upsampling)
        return [self.groups, self.padding_mode, *axes]

    def unstrided(self) -> "Geometry":
        return dataclasses.replace(self, stride=(1,) * len(self.stride))

    def is_pointwise(self, taps: Sequence[int]) -> bool:
        """Whether a filter of these sizes makes one matrix product of the layer."""
        return max(self.groups, *taps, *self.stride, *self.upsampling) == 1 and not any(self.before + self.after)


def statistics_type(data: Tensor) -> torch.dtype:
    return torch.promote_types(data.dtype, torch.float32)


def wants_channels_last(data: Tensor) -> bool:
    """The library's faster layout. Its float kernels for the GPU are faster with channels first."""
    return data.element_size() <= 2 or not data.is_cuda


def axis_order(rank: int, channels_last: bool) -> list[int]:
    """From the outermost axis in memory to the innermost."""
    return [0, *range(2, rank), 1] if channels_last else list(range(rank))


def empty(like: Tensor, size: Sequence[Any], channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    strides, stride = [1] * len(size), 1
    for axis in reversed(axis_order(len(size), channels_last)):
        strides[axis] = stride
        stride = stride * size[axis]
    return like.new_empty_strided(size, strides, dtype=dtype or like.dtype)


def statistics(x: Tensor, mode: int, groups: int) -> Tensor:
    counts = {BATCH_NORM: x.size(1), GROUP_NORM: x.size(0) * groups, LAYER_NORM: x.size(0) * math.prod(x.shape[2:])}
    return x.new_empty(counts[mode], dtype=statistics_type(x))


def sums(x: Tensor, mode: int) -> Tensor:
    return x.new_empty(2 * (1 if mode == BATCH_NORM else x.size(0)) * x.size(1), dtype=statistics_type(x))


def parameter_vector(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    given = [parameter.dtype for parameter in (weight, bias) if parameter is not None]
    return x.new_empty(x.size(1), dtype=given[0] if given else statistics_type(x))


# Each of these gives an operator's results by name, in its order, from its arguments by name.
Results = dict[str, Tensor]


def convolution(**a: Any) -> Results:
    """The forward pass, or with `transposed` backward-data."""
    results = {"y": empty(a["input"], a["size"], a["channels_last"])}
    if a["preactivation"]:
        results["preactivation"] = empty(a["input"], a["size"], a["channels_last"])
    if a["norm_input"] is not None:
        results["sums"] = sums(results["y"], a["norm_mode"])
    elif a["norm_mode"] >= 0:
        results |= {name: statistics(results["y"], a["norm_mode"], a["groups"]) for name in ("mean", "variance")}
    return results


def chain(**a: Any) -> Results:
    """Two or three forward passes, each of which reads the one before it."""
    rank = a["input"].dim()
    results = {"y": empty(a["input"], a["sizes"][-rank:], a["channels_last"])}
    return results | ({"first": empty(a["input"], a["sizes"][:rank], a["channels_last"])} if a["wants_first"] else {})


def quantized_convolution(**a: Any) -> Results:
    return {"y": empty(a["input"], a["size"], a["channels_last"], ALL_TYPES[a["type"]])}


def filter_gradient(**a: Any) -> Results:
    dw = empty(a["x"], a["size"], a["channels_last"], torch.float32 if a["as_float"] else None)
    return {"y": dw} | ({"dbias": dw.new_empty(dw.size(0))} if a["wants_dbias"] else {})


def bias_gradient(**a: Any) -> Results:
    return {"y": a["dy"].new_empty(a["dy"].size(1), dtype=torch.float32 if a["as_float"] else a["dy"].dtype)}


def norm(**a: Any) -> Results:
    results = {"y": empty(a["x"], a["x"].shape, a["channels_last"])}
    if a["mean"] is None:
        results |= {name: statistics(a["x"], a["norm_mode"], a["groups"]) for name in ("mean", "variance")}
    return results


def norm_gradient(**a: Any) -> Results:
    results = {"y": empty(a["x"], a["x"].shape, a["channels_last"])}
    if a["wants_dz"]:
        results["dz"] = empty(a["x"], a["x"].shape, a["channels_last"])
    vectors = [name for name in ("dweight", "dbias", "dx_sum") if a[f"wants_{name}"]]
    return results | {name: parameter_vector(a["x"], a["weight"], a["bias"]) for name in vectors}


def max_pool(**a: Any) -> Results:
    results = {"y": empty(a["x"], a["size"], a["channels_last"])}
    if a["wants_taps"]:
        results["taps"] = empty(a["x"], a["size"], a["channels_last"], torch.int32)
    return results


def max_pool_gradient(**a: Any) -> Results:
    return {"y": empty(a["dy"], a["size"], a["channels_last"])}


def pixel_mean(**a: Any) -> Results:
    return {"y": empty(a["x"], a["size"], a["channels_last"])}


CALLS: dict[Any, Any] = {
    kind: getattr(ops, f"fused_{kind.__name__}").default
    for kind in (
        *(convolution, chain, quantized_convolution, filter_gradient, bias_gradient),
        *(norm, norm_gradient, max_pool, max_pool_gradient, pixel_mean),
    )
}

# These take a tensor first, and write their one result into it.
INTO: dict[Any, Any] = {
    CALLS[kind]: getattr(ops, f"fused_{kind.__name__}_into").default for kind in (convolution, norm, max_pool)
}
# This takes tensors for a chain's first and last outputs.
CHAIN_INTO = ops.fused_chain_into.default


def _register_fake(kind: Callable[..., Results], native: Any) -> None:
    names = [argument.name for argument in native._schema.arguments]
    torch.library.register_fake(native, lambda *args: list(kind(**dict(zip(names, args, strict=True))).values()))


for _kind, _operator in CALLS.items():
    _register_fake(_kind, _operator)


def _packed(filters: list[Tensor], offsets: list[int], size: int, type: int, channels_last: bool) -> Tensor:
    return filters[0].new_empty(size, dtype=TYPES[type])


def _folded(arrays: list[Tensor], places: list[int], epsilons: list[float], offsets: list[int], size: int) -> Tensor:
    return arrays[0].new_empty(size, dtype=statistics_type(arrays[0]))


torch.library.register_fake(ops.pack_filters.default, _packed)
torch.library.register_fake(ops.fold_batch_norms.default, _folded)
for _operator in (*INTO.values(), CHAIN_INTO, ops.update_running_statistics.default):
    torch.library.register_fake(_operator, lambda *args: None)


@torch.library.custom_op("convprim::count_batches", mutates_args=["counters"])
def _count_batches(counters: list[Tensor]) -> None:
    torch._foreach_add_(counters, 1)


def add_call(before: Node, kind: Callable[..., Any], like: Tensor, **parts: Any) -> Node:
    """Adds a call whose main result, "y", has the shape and the type of `like`."""
    node = insert(before, kind, (), {name: part for name, part in parts.items() if part is not None}, like)
    node.meta["took"] = []
    return node


def find_result(node: Node, name: str) -> Node | None:
    return next((user for user in node.users if user.args[1] == name), None)


def result(node: Node, name: str = "y", like: Tensor | None = None) -> Node:
    """One of a call's results, which is added if it was not read so far."""
    found = find_result(node, name)
    if found is None:
        found = insert(node.next, operator.getitem, (node, name), {}, value(node) if like is None else like)
        inherit(found, node)
    return found


def producer(node: Any, *kinds: Any, name: str | None = "y") -> Node | None:
    """The call that gives this node as that result, if it is of one of these kinds, or of any kind."""
    if is_call(node, operator.getitem) and is_call(node.args[0], *(kinds or CALLS)) and name in (None, node.args[1]):
        source: Node = node.args[0]
        return source
    return None


def parts_of(node: Node) -> dict[str, Any]:
    return dict(node.kwargs)


def set_parts(node: Node, *took: str, **parts: Any) -> None:
    """Changes a call's parts. None removes one. `took` names what the call has thereby taken in."""
    before = node.all_input_nodes
    node.kwargs = {name: part for name, part in {**node.kwargs, **parts}.items() if part is not None}
    node.meta["took"] += took
    for operand in before:
        prune(operand)


def absorb(node: Node, consumer: Node, *took: str, **parts: Any) -> None:
    """Gives a call the parts that do a consumer's work, so that its main result replaces that consumer."""
    set_parts(node, *took, **parts)
    y = result(node)
    node.meta["val"] = y.meta["val"] = value(consumer)
    y.meta.pop("quantization", None)
    replace(consumer, y)
