"""Turns single ATen nodes into calls of the library: convolutions, norms, and linear layers between convolutions."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from . import _kernels
from . import _operators as kinds
from ._activations import BACKWARD, FORWARD, activation_of, gradient_of, saved_by
from ._graph import (
    CAST,
    NARROW_TYPES,
    REARRANGEMENTS,
    RESHAPES,
    arguments,
    aten,
    call,
    can_express,
    cast,
    first,
    hint,
    inverse,
    is_call,
    is_tensor,
    live,
    permute,
    prune,
    replace,
    reshape,
    root,
    users_behind_views,
    value,
)
from ._operators import Geometry, add_call, producer, result
from ._parameters import running_statistics
from ._simplify import is_narrowing, is_widening, replace_rounded, unwidened

TRAINING_BATCH_NORMS = (aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats)
NORMS = (*TRAINING_BATCH_NORMS, aten.native_group_norm.default, aten.native_layer_norm.default)
NORM_GRADIENTS = (
    aten.native_batch_norm_backward.default,
    aten.native_group_norm_backward.default,
    aten.native_layer_norm_backward.default,
)
# The modules of `convprim.torch.convert` call the overrideable ones.
_FORWARD = (aten.convolution.default, aten.convolution_overrideable.default)
CONVOLUTIONS = (*_FORWARD, aten.convolution_backward.default, aten.convolution_backward_overrideable.default)
_POINTWISE = Geometry(1, kinds.ZEROS, (0,), (0,), (1,), (1,), (1,))


def leave(node: Node, reason: str) -> None:
    node.meta["left_because"] = reason


def items(node: Node) -> dict[Any, Node]:
    """The results of an operator that are read, by their number."""
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}


def per_axis(numbers: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(numbers) if len(numbers) == rank else tuple(numbers[:1]) * rank


def refusal(graph: Graph, *tensors: Tensor) -> str | None:
    """Why the library cannot take these as the tensors of one call."""
    for tensor in tensors:
        if tensor.dtype not in kinds.TYPES or tensor.dtype != tensors[0].dtype:
            return f"its type is {tensor.dtype}"
        if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
            return "it is no dense tensor on the host or a GPU"
        if not 3 <= tensor.dim() <= 5:
            return "it has not one to three spatial axes"
        if not can_express(graph, tensor.shape):
            return "its size depends on data"
        if hint(tensor.numel()) == 0:
            return "it is empty"
    return None


def _unrounded(parameter: Node | None) -> Node | None:
    """The library takes a float bias with 16-bit data, which saves autocast's cast."""
    return first(parameter) if parameter is not None and is_narrowing(parameter) else parameter


def _lift_convolution(node: Node) -> None:
    a = arguments(node)
    x, w, transposed = a["input"], a["weight"], a["transposed"]
    y = value(a.get("grad_output", node))
    rank = y.dim() - 2
    lists = [per_axis(a[name], rank) for name in ("padding", "stride", "dilation", "output_padding")]
    padding, stride, dilation, output_padding = lists
    if not all(isinstance(number, int) for numbers in (*lists, [a["groups"]]) for number in numbers):
        return leave(node, "its geometry is symbolic")
    if transposed and any(extra >= step for extra, step in zip(output_padding, stride, strict=True)):
        return leave(node, "its output padding is no less than its stride")
    if reason := refusal(node.graph, value(x), value(w), y):
        return leave(node, reason)
    geometry = Geometry(a["groups"], kinds.ZEROS, padding, padding, stride, dilation, (1,) * rank)

    if node.target in _FORWARD:
        bias = _unrounded(a["bias"])
        lifted = add_call(node, kinds.convolution, y, input=x, w=w, transposed=transposed, geometry=geometry, bias=bias)
        lifted.meta["took"] += ["bias"] * (bias is not None)
        return replace(node, result(lifted))
    dy = a["grad_output"]
    large, small = (dy, x) if transposed else (x, dy)
    passes: list[tuple[Any, dict[str, Any]]] = [
        (kinds.convolution, {"input": dy, "w": w, "transposed": not transposed, "geometry": geometry}),
        (kinds.filter_gradient, {"x": large, "dy": small, "geometry": geometry}),
        (kinds.bias_gradient, {"dy": dy}),
    ]
    # Backward-data comes after backward-filter, so that its result is still in the cache for the next call.
    for index, gradient in sorted(items(node).items(), key=lambda item: (item[0] == 0, item[0])):
        kind, parts = passes[index]
        if is_tensor(gradient):
            replace(gradient, result(add_call(node, kind, value(gradient), **parts)))
    return None


def _follows_convolution(node: Node) -> bool:
    """Whether only what a fused call takes in, and layer norms, lie between a convolution and this node."""
    while producer(node, kinds.convolution, name=None) is None:
        if (norm := producer(node, kinds.norm)) is not None:
            node = kinds.parts_of(norm)["x"]
        elif is_call(node, CAST, *REARRANGEMENTS, *FORWARD):
            node = first(node)
        else:
            return False
    return True


def _suits_layer_norm(node: Node) -> bool:
    """Inductor fuses a layer norm with the pointwise work around it, so ours gains only between convolutions."""
    a, y = arguments(node), items(node)[0]
    if len(a["normalized_shape"]) != 1 or not kinds.wants_channels_last(value(unwidened(a["input"]))):
        return False
    readers = list(users_behind_views(y))
    if is_widening(a["input"]):
        return all(map(is_narrowing, readers)) and _follows_convolution(a["input"])
    return _follows_convolution(a["input"]) or any(is_call(reader, kinds.convolution) for reader in readers)


def _lift_norm(node: Node) -> None:
    """A norm and its gradient are lifted together, since ours keep the variance where ATen's keep its inverse root."""
    a, results = arguments(node), items(node)
    is_layer_norm = node.target is aten.native_layer_norm.default
    # Autocast runs some norms in float. Ours compute in float too, but read and write the 16-bit type.
    x = unwidened(a["input"])
    weight, bias = a["weight"], a["bias"]
    gradients = sorted({user for index in (1, 2) if index in results for user in results[index].users})
    types = {value(parameter).dtype for parameter in (weight, bias) if parameter is not None}
    if reason := refusal(node.graph, value(x)):
        return leave(node, reason)
    if 0 not in results or len(gradients) > 1 or not all(is_call(other, *NORM_GRADIENTS) for other in gradients):
        return leave(node, "its statistics are read")
    if len(types) > 1 or not types <= {value(x).dtype, kinds.statistics_type(value(x))}:
        return leave(node, "its parameters have other types")
    if not a.get("training", True) or any(isinstance(a.get(name), Node) for name in ("group", "eps", "momentum")):
        return leave(node, "its settings are symbolic")
    if is_call(x, *RESHAPES) and root(x).op == "placeholder":
        return leave(node, "it reshapes an input, as the standardisation of a filter does")
    if is_layer_norm and not _suits_layer_norm(node):
        return leave(node, "it does not lie between convolutions")

    rank = value(x).dim()
    order = [0, rank - 1, *range(1, rank - 1)] if is_layer_norm else list(range(rank))
    x = permute(node, x, order)
    mode = kinds.LAYER_NORM if is_layer_norm else kinds.GROUP_NORM if "group" in a else kinds.BATCH_NORM
    groups = a.get("group", 1)
    shared = {"x": x, "weight": weight, "bias": bias, "norm_mode": mode, "groups": groups, "epsilon": float(a["eps"])}
    lifted = add_call(node, kinds.norm, value(x), **shared)
    like = kinds.statistics(value(x), mode, groups)
    statistics = {name: result(lifted, name, like) for name in ("mean", "variance")}

    def restore(old: Node, new: Node) -> None:
        replace(old, cast(old, permute(old, new, inverse(order)), value(old).dtype))

    for gradient in gradients:
        dy = permute(gradient, cast(gradient, first(gradient), value(x).dtype), order)
        backward = add_call(gradient, kinds.norm_gradient, value(x), dy=dy, **shared, **statistics)
        vector = kinds.parameter_vector(value(x), *(p if p is None else value(p) for p in (weight, bias)))
        for index, old in items(gradient).items():
            if index == 0:
                restore(old, result(backward))
            else:
                replace(old, cast(old, result(backward, ("dweight", "dbias")[index - 1], vector), value(old).dtype))
    if "running_mean" in a:
        running = {"running_mean": a["running_mean"], "running_variance": a["running_var"]}
        count = value(x).size(0) * math.prod(value(x).shape[2:])
        update = add_call(node, running_statistics, like, **statistics, **running, momentum=float(a["momentum"]))
        update.meta["count"] = count
        for index, name in enumerate(running, 3):
            if index in results:
                replace(results[index], result(update, name, value(results[index])))
        prune(update)
    restore(results[0], result(lifted))
    for unread in statistics.values():
        prune(unread)
    return None


def _gains_as_convolution(node: Node, x: Node) -> bool:
    """Whether a matrix product lies between convolutions, and has a neighbour that a fused call would take in."""
    readers = list(users_behind_views(node))
    if len(readers) == 1 and gradient_of(readers[0]):
        return _follows_convolution(saved_by(readers[0]))
    others = [reader for reader in readers if not is_call(reader, *BACKWARD)]
    if len(others) != 1 or value(node).dtype != getattr(others[0].meta.get("val"), "dtype", None):
        return False
    is_arithmetic = is_call(others[0], aten.mul.Tensor, aten.add.Tensor) and len(readers) == 1
    return (is_arithmetic or activation_of(others[0]) is not None) and _follows_convolution(x)


def _lift_linear(node: Node) -> None:
    """The rows become the pixels of one image, and the product a 1x1 convolution, or its backward-data pass."""
    a = arguments(node)
    x, matrix, bias = (a["mat1"], a["mat2"], a["self"]) if "mat1" in a else (a["self"], a["mat2"], None)
    y = value(node)
    is_plain = a.get("alpha", 1) == a.get("beta", 1) == 1 and (bias is None or value(bias).shape == y.shape[1:])
    # Floats on a GPU stay with cuBLAS, whose TF32 has a switch of its own.
    is_suitable = y.dtype in NARROW_TYPES or not y.is_cuda
    if not (is_plain and is_suitable and _gains_as_convolution(node, x)) or refusal(
        node.graph, value(x)[None], y[None]
    ):
        return
    transposed = not is_call(matrix, aten.permute.default)
    w = call(node, aten.unsqueeze.default, matrix if transposed else permute(node, matrix, [1, 0]), 2)
    image = _as_image(node, x)
    parts = {"input": image, "w": w, "transposed": transposed, "geometry": _POINTWISE, "bias": _unrounded(bias)}
    lifted = add_call(node, kinds.convolution, y.T[None], **parts)
    lifted.meta["took"] += ["linear", *["bias"] * (bias is not None)]
    replace(node, call(node, aten.squeeze.dim, permute(node, result(lifted), [0, 2, 1]), 0))


def _as_image(before: Node, rows: Node) -> Node:
    return permute(before, call(before, aten.unsqueeze.default, rows, 0), [0, 2, 1])


def _lift_weight_gradient(node: Node) -> None:
    """Where one of our calls has written dy, backward-filter gives the bias's gradient as it reads it."""
    transposed, x = node.all_input_nodes[0], node.all_input_nodes[-1]
    if not is_call(transposed, aten.permute.default) or value(node).dtype not in (*NARROW_TYPES, torch.float64):
        return
    dy = source = first(transposed)
    while is_call(source, *REARRANGEMENTS):
        source = first(source)
    sums = [user for user in dy.users if is_call(user, aten.sum.dim_IntList) and user.args[1] == [0] and user > node]
    if (
        len(sums) != 1
        or producer(source, kinds.convolution) is None
        or refusal(node.graph, value(x)[None], value(dy)[None])
    ):
        return
    parts = {"x": _as_image(node, x), "dy": _as_image(node, dy), "geometry": _POINTWISE}
    lifted = add_call(node, kinds.filter_gradient, value(node)[..., None], **parts)
    lifted.meta["took"] += ["linear", "bias_gradient"]
    # Autocast's gradients are cast to float next, and lose nothing if they are never rounded.
    dtype = kinds.statistics_type(value(node))
    kinds.set_parts(lifted, as_float=value(node).dtype in NARROW_TYPES)
    lifted.meta["val"] = value(lifted).to(dtype)
    for old, name, like in ((sums[0], "dbias", value(lifted)[:, 0, 0]), (node, "y", value(lifted))):
        replace_rounded(old, reshape(old, result(lifted, name, like), value(old).shape))


def lift_pixel_means(graph: Graph) -> None:
    """Global average pooling of a call's result. Inductor is slow at short sums of channels-last data."""
    for node in live(graph, aten.mean.dim):
        x = first(node)
        if producer(x, name=None) is None or refusal(graph, value(x)) or value(node).dtype != value(x).dtype:
            continue
        if not _kernels.gains_from_own_mean(value(x)):
            continue
        axes = list(range(2, value(x).dim()))
        if sorted(axis % value(x).dim() for axis in arguments(node)["dim"] or ()) == axes:
            mean = add_call(node, kinds.pixel_mean, value(x).mean(axes, keepdim=True), x=x)
            replace(node, reshape(node, result(mean), value(node).shape))


def lift_weight_gradients(graph: Graph) -> None:
    for node in live(graph, aten.mm.default):
        _lift_weight_gradient(node)


def lift_convolutions(graph: Graph) -> None:
    for node in live(graph, *CONVOLUTIONS):
        _lift_convolution(node)


def lift_norms(graph: Graph) -> None:
    for node in live(graph, *NORMS):
        _lift_norm(node)


def lift_linear_layers(graph: Graph) -> None:
    for node in live(graph, aten.mm.default, aten.addmm.default):
        _lift_linear(node)
