"""Makes one 1x1 layer of two whose results are added, as at the start of each stage of a residual network.

    s1 * (w1 a) + s2 * (w2 b) = [s1 w1, s2 w2] [a; b]

The first result is then never stored. `_in_place` has a and b written side by side, where their producers allow it.
"""

import sys
from typing import Any

from torch.fx import Graph, Node

from . import _kernels
from . import _operators as kinds
from ._chain import LAYER_PARTS
from ._graph import aten, call, cast, live, prune, reshape, same_region, same_shape, value
from ._merge_output import combine
from ._operators import parts_of, producer, set_parts

_SHORTCUT_PARTS = LAYER_PARTS - {"z", "activation", "parameter"}


def _is_sampled_product(node: Node, allowed: set[str]) -> bool:
    """Whether this is a 1x1 layer at any stride, with terms for each channel."""
    parts = parts_of(node)
    if not parts.keys() <= allowed or parts["transposed"]:
        return False
    w, terms = value(parts["w"]), [value(parts[name]) for name in ("scale", "bias") if name in parts]
    is_static = all(isinstance(size, int) for size in w.shape)
    return is_static and parts["geometry"].unstrided().is_pointwise(w.shape[2:]) and all(t.dim() == 1 for t in terms)


def _sampled_input(before: Node, parts: dict[str, Any]) -> Node:
    x: Node = parts["input"]
    for axis, stride in enumerate(parts["geometry"].stride, 2):
        x = x if stride == 1 else call(before, aten.slice.Tensor, x, axis, 0, sys.maxsize, stride)
    return x


def _scaled_filter(before: Node, parts: dict[str, Any]) -> Node:
    w: Node = parts["w"]
    if "scale" not in parts:
        return w
    like = value(w)
    scale = reshape(before, parts["scale"], (like.size(0), *[1] * (like.dim() - 1)))
    return cast(before, combine(before, aten.mul.Tensor, w, scale), like.dtype)


def _merge(node: Node) -> None:
    z = parts_of(node).get("z")
    shortcut = producer(z, kinds.convolution)
    if z is None or shortcut is None or len(z.users) > 1 or z is parts_of(node)["input"]:
        return
    if not (_is_sampled_product(node, LAYER_PARTS) and _is_sampled_product(shortcut, _SHORTCUT_PARTS)):
        return
    if not same_region(node, shortcut) or not _kernels.gains_from_one_product(node, shortcut):
        return
    layers = [parts_of(shortcut), parts_of(node)]
    inputs = [_sampled_input(node, layer) for layer in layers]
    if not same_shape(*((value(x).size(0), *value(x).shape[2:]) for x in inputs)):
        for x in inputs:
            prune(x)
        return
    biases = [layer.get("bias") for layer in layers]
    set_parts(
        node,
        *shortcut.meta["took"],
        "shortcut",
        input=call(node, aten.cat.default, inputs, 1),
        w=call(node, aten.cat.default, [_scaled_filter(node, layer) for layer in layers], 1),
        geometry=layers[1]["geometry"].unstrided(),
        bias=biases[0] if biases[1] is None else combine(node, aten.add.Tensor, biases[0], biases[1]),
        scale=None,
        z=None,
    )


def merge_shortcuts(graph: Graph) -> None:
    """Only in inference, since a backward pass would keep the inputs both apart and together."""
    if not any("tangents" in str(node.target) for node in graph.find_nodes(op="placeholder")):
        for node in live(graph, kinds.convolution):
            _merge(node)
