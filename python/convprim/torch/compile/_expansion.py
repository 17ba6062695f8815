"""Trains a batch norm after an expanding 1x1 layer without a pass over that layer's output.

The output y = W x is linear in the narrower x. So y's statistics follow from the covariance of x, and the norm becomes
the layer's scale and bias. The norm's gradient, dy = scale (dz - mean(dz)) - slope (y - mean(y)), is linear in dz and
x. So both backward passes read dz in the place of dy, and small matrices make up the difference.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from . import _kernels
from . import _operators as kinds
from ._graph import call, can_be_read_later, cast, hint, is_call, live, prune, replace, same_region, sizes, value
from ._operators import add_call, find_result, parts_of, producer, result, set_parts
from ._simplify import replace_rounded


def expansion_statistics(
    squares: Tensor, sums: Tensor, count: int, w: Tensor, weight: Tensor, bias: Tensor, epsilon: float
) -> tuple[Tensor, ...]:
    """From the sums of x x' and of x. The last result is the covariance of y with x."""
    matrix, centre = w.flatten(1).to(sums.dtype), sums / count
    covariance = squares.flatten(1) / count - centre[:, None] * centre
    # A matrix product would round to TF32 if the program allows that. The mean is its last column, because Triton 3.6
    # fails to compile a kernel that has the sums of both the mean and the variance.
    product = (matrix[:, None] * torch.cat([covariance, centre[None]])).sum(2)
    mixed, mean = product[:, :-1], product[:, -1].contiguous()
    variance = (matrix * mixed).sum(1).clamp_min(0)
    scale = weight * torch.rsqrt(variance + epsilon)
    return mean, variance, scale, bias - mean * scale, mixed


def expansion_gradients(
    products: Tensor,
    dz_sums: Tensor,
    sums: Tensor,
    count: int,
    w: Tensor,
    variance: Tensor,
    scale: Tensor,
    mixed: Tensor,
    epsilon: float,
) -> tuple[Tensor, ...]:
    """From the sums of dz x' and of dz: dw and the norm's dweight, and then dx's filters for dz and x, and its bias."""
    matrix, centre, inverse = w.flatten(1).to(sums.dtype), sums / count, torch.rsqrt(variance + epsilon)
    centred = products.flatten(1) - dz_sums[:, None] * centre
    dweight = inverse * (matrix * centred).sum(1)
    slope = (scale * inverse * dweight / count)[:, None]
    dw = scale[:, None] * centred - slope * count * mixed
    for_dz = (scale[:, None] * matrix).to(w.dtype)
    for_x = (-slope * matrix).to(w.dtype).T @ w.flatten(1)
    # It is made of the rounded filters, so that dx sums to 0.
    bias = -(for_x * centre).sum(1) - (for_dz * dz_sums[:, None]).sum(0) / count
    return dw.view(w.shape), dweight, for_dz.view(w.shape), for_x.view(*for_x.shape, *w.shape[2:]), bias


FORMULAS = (expansion_statistics, expansion_gradients)


def _apply(before: Node, formula: Callable[..., tuple[Tensor, ...]], *operands: Any) -> list[Node]:
    node = call(before, formula, *operands)
    node.meta["left_because"] = "it works on the filter alone"
    return [call(before, operator.getitem, node, index) for index in range(len(node.meta["val"]))]


def _outer_sums(before: Node, x: Node, dy: Node, geometry: kinds.Geometry, took: str) -> tuple[Node, Node]:
    """The sums of dy x' and of dy over all pixels."""
    shape = [value(dy).size(1), value(x).size(1), *[1] * len(geometry.stride)]
    like = value(x).new_empty(shape, dtype=kinds.statistics_type(value(x)))
    node = add_call(before, kinds.filter_gradient, like, x=x, dy=dy, geometry=geometry)
    set_parts(node, took, as_float=like.dtype != value(x).dtype)
    return result(node), result(node, "dbias", like.new_empty(shape[0]))


def _is_expansion(convolution: Node, norm: Node) -> bool:
    parts, norm_parts = parts_of(convolution), parts_of(norm)
    if norm_parts["norm_mode"] != kinds.BATCH_NORM or not {"weight", "bias"} <= norm_parts.keys():
        return False
    if parts["transposed"] or "bias" in parts or not same_region(convolution, norm):
        return False
    is_static = all(isinstance(size, int) for size in value(parts["w"]).shape)
    is_product = is_static and parts["geometry"].is_pointwise(list(map(hint, value(parts["w"]).shape[2:])))
    return is_product and can_be_read_later(parts["w"]) and _kernels.gains_from_covariance(convolution)


def _backward_calls(convolution: Node, norm: Node) -> tuple[Node, Node, Node | None] | None:
    """The norm's gradient, backward-filter and backward-data, if nothing else reads y or dy."""
    others = [user for user in result(convolution).users if user is not norm]
    if len(others) != 1 or not is_call(others[0], kinds.norm_gradient) or others[0].kwargs["dy"] is result(convolution):
        return None
    dy, parts = find_result(others[0], "y"), parts_of(convolution)
    if dy is None or others[0].kwargs["mean"] is not find_result(norm, "mean"):
        return None
    shared = {"geometry": parts["geometry"]}
    wanted = (
        {"x": parts["input"], "dy": dy, **shared},
        {"input": dy, "w": parts["w"], "transposed": True, **shared},
    )
    for_w, for_x = (next((user for user in dy.users if user.kwargs == kwargs), None) for kwargs in wanted)
    return (others[0], for_w, for_x) if for_w is not None and len(dy.users) == 1 + (for_x is not None) else None


def _fold_norm(norm: Node) -> None:
    convolution = producer(parts_of(norm)["x"], kinds.convolution)
    if convolution is None or not _is_expansion(convolution, norm):
        return
    if (calls := _backward_calls(convolution, norm)) is None:
        return
    gradient, backward_filter, backward_data = calls
    x, w, geometry = (parts_of(convolution)[name] for name in ("input", "w", "geometry"))
    weight, bias, epsilon = (parts_of(norm)[name] for name in ("weight", "bias", "epsilon"))
    (count,) = sizes(norm.graph, [value(x).numel() // value(x).size(1)])

    squares, sums = _outer_sums(norm, x, x, geometry, "covariance")
    mean, variance, scale, shift, mixed = _apply(
        norm, expansion_statistics, squares, sums, count, w, weight, bias, epsilon
    )
    forward = add_call(norm, kinds.convolution, value(norm), **parts_of(convolution))
    set_parts(forward, "batch_norm", scale=scale, bias=shift)

    dz = parts_of(gradient)["dy"]
    products, dz_sums = _outer_sums(gradient, x, dz, geometry, "batch_norm_gradient")
    operands = (products, dz_sums, sums, count, w, variance, scale, mixed, epsilon)
    dw, dweight, for_dz, for_x, dx_bias = _apply(gradient, expansion_gradients, *operands)
    if backward_data is not None:
        rest = add_call(backward_data, kinds.convolution, value(x), **parts_of(convolution))
        set_parts(rest, "batch_norm_gradient", w=for_x, bias=dx_bias)
        set_parts(backward_data, "batch_norm_gradient", input=dz, w=for_dz, z=result(rest))
    for name, new in (("dweight", dweight), ("dbias", dz_sums)):
        if (old := find_result(gradient, name)) is not None:
            replace(old, cast(old, new, value(old).dtype))
    replace_rounded(result(backward_filter), dw)
    for name, new in (("mean", mean), ("variance", variance), ("y", result(forward))):
        if not norm._erased and (old := find_result(norm, name)) is not None:
            replace(old, new)
    for unread in (mean, dweight, for_dz, for_x, dx_bias):
        prune(unread)


def fold_norms(graph: Graph) -> None:
    for node in live(graph, kinds.norm):
        _fold_norm(node)
