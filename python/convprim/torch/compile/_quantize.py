"""Runs in 8 bits the layers that `convprim.torch.quantize` has prepared, with 8-bit tensors between them.

A tensor's calibration is in its node's meta as "quantization". Inductor converts where 8 and 16 bits meet.
"""

from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from .._quantized_operators import CALIBRATED, DEQUANTIZED_FILTER, LARGEST
from . import _operators as kinds
from ._graph import arguments, aten, call, cast, first, hint, is_call, live, prune, value
from ._lift import leave
from ._operators import add_call, parts_of, result
from ._parameters import can_fold, fold
from ._simplify import is_narrowing

_TAKEN = {"input", "w", "transposed", "geometry", "scale", "bias", "z", "activation", "parameter"}
# A layer with fewer products to an output gains less than the conversion of its input costs.
_LEAST_LONE_DEPTH = 1024


class Quantization(NamedTuple):
    dtype: torch.dtype
    scale: float


def take_calibrations(graph: Graph) -> None:
    for node in live(graph, CALIBRATED):
        a = arguments(node)
        a["x"].meta["quantization"] = Quantization(a["dtype"], a["scale"])
        node.replace_all_uses_with(a["x"])
        prune(node)


def _quantization(node: Node) -> Quantization | None:
    """Autocast's casts leave it as it is."""
    found: Quantization | None = node.meta.get("quantization")
    return found or (_quantization(first(node)) if is_narrowing(node) else None)


def _filter_of(node: Node) -> Node | None:
    w: Node = parts_of(node)["w"]
    w = first(w) if is_narrowing(w) else w
    return w if is_call(w, DEQUANTIZED_FILTER) else None


def _can_run(node: Node) -> bool:
    parts = parts_of(node)
    geometry = parts["geometry"]
    if _filter_of(node) is None or _quantization(parts["input"]) is None or value(node).dtype == torch.float64:
        return False
    is_plain = geometry.padding_mode == kinds.ZEROS and max(geometry.upsampling) == 1 and not parts["transposed"]
    return (
        is_plain
        and parts.keys() <= _TAKEN
        and all(value(parts[n]).dim() == 1 for n in {"scale", "bias"} & parts.keys())
    )


def _choose_outputs(layers: list[Node]) -> set[Node]:
    """The layers that write 8 bits, because a later one reads them so. A residual has as many bits as its output."""
    narrow: set[Node] = set()
    for node in reversed(layers):
        y, z = result(node), parts_of(node).get("z")
        readers = [user for user in y.users if user in layers]
        is_wanted = any(user.kwargs["input"] is y or user in narrow for user in readers)
        if is_wanted and _quantization(y) and (z is None or _quantization(z)):
            narrow.add(node)
    return narrow


def _gains(node: Node, layers: list[Node]) -> bool:
    neighbours = [kinds.producer(parts_of(node)["input"]), *result(node).users]
    w = value(parts_of(node)["w"])
    return any(other in layers for other in neighbours) or hint(w[0].numel()) >= _LEAST_LONE_DEPTH


def _quantized(before: Node, x: Node, quantization: Quantization) -> Node:
    dtype, scale = quantization
    scaled = call(before, aten.mul.Tensor, cast(before, x, torch.float32), 1 / scale)
    if not dtype.is_floating_point:
        scaled = call(before, aten.round.default, scaled)
    scaled = call(before, aten.clamp_min.default, scaled, -LARGEST[dtype] if dtype.is_signed else 0)
    return cast(before, call(before, aten.clamp_max.default, scaled, LARGEST[dtype]), dtype)


def _float_terms(node: Node) -> dict[str, Node | None]:
    scale, bias = (parts_of(node).get(name) for name in ("scale", "bias"))
    if bias is not None and value(bias).dtype != torch.float32 and can_fold(bias):
        bias = result(add_call(node, fold, value(bias).float(), convolution_bias=bias, epsilon=0.0), "shift")
    return {name: term and cast(node, term, torch.float32) for name, term in (("scale", scale), ("bias", bias))}


def quantize_layers(graph: Graph) -> None:
    candidates = [node for node in live(graph, kinds.convolution) if _can_run(node)]
    layers = [node for node in candidates if _gains(node, candidates)]
    for node in live(graph, kinds.convolution):
        if node not in layers and (w := _filter_of(node)) is not None:
            leave(w, "its layer fuses a part that 8-bit calls lack, or would gain nothing alone")
    narrow = _choose_outputs(layers)
    copies: dict[Node, tuple[Node, Quantization]] = {}

    def in_8_bits(before: Node, x: Node) -> tuple[Node, Quantization]:
        if x not in copies:
            quantization = _quantization(x)
            assert quantization is not None
            copies[x] = _quantized(before, x, quantization), quantization
        return copies[x]

    for node in layers:
        parts, y, w = parts_of(node), result(node), _filter_of(node)
        assert w is not None
        x, (_, input_scale) = in_8_bits(node, parts["input"])
        z, z_scale = parts.get("z"), 1.0
        if z is not None and node in narrow:
            z, (_, z_scale) = in_8_bits(node, z)
        dtype, scale = (node in narrow and _quantization(y)) or Quantization(value(y).dtype, 1.0)
        kept = {name: parts.get(name) for name in ("geometry", "activation", "parameter")} | _float_terms(node)
        kept |= {"input": x, "w": arguments(w)["bits"], "filter_scales": arguments(w)["scales"], "z": z}
        kept |= {"type": kinds.ALL_TYPES.index(dtype), "scales": [input_scale, z_scale, scale]}
        layer = add_call(node, kinds.quantized_convolution, value(y).to(dtype), **kept)
        layer.meta["took"] = node.meta["took"]
        new = result(layer)
        if node in narrow:
            wide = call(node, aten.mul.Tensor, cast(node, new, torch.float32), scale)
            bits, new = new, cast(node, wide, value(y).dtype)
            copies[new] = bits, Quantization(dtype, scale)
        new.meta["quantization"] = _quantization(y)
        y.replace_all_uses_with(new)
        prune(y)
    graph.eliminate_dead_code()
