"""Joins forward calls that follow each other into chains, which the library may run as one kernel."""

from typing import Any

from torch.fx import Graph, Node

from . import _kernels
from . import _operators as kinds
from ._graph import (
    RESHAPES,
    arguments,
    aten,
    first,
    hint,
    inverse,
    is_call,
    live,
    place_after,
    replace,
    same_region,
    same_shape,
    sizes,
    value,
)
from ._operators import add_call, parts_of, producer, result

LAYER_PARTS = {"input", "w", "transposed", "geometry", "scale", "bias", "z", "activation", "parameter"}
_INPUT_PARTS = ("input_activation", "input_parameter")
# These bound the layers that the library has kernels for. A longer chain would only keep more tensors alive.
_MOST_EXPANDED_CHANNELS = 128
_MOST_SECOND_FILTERS = 256


def _is_layer(node: Node | None, *further_parts: str) -> bool:
    if node is None or not node.kwargs.keys() <= {*LAYER_PARTS, *further_parts} or node.kwargs["transposed"]:
        return False
    geometry = parts_of(node)["geometry"]
    is_concatenated = any(is_call(user, aten.cat.default) for user in result(node).users)
    is_resampled = geometry.padding_mode != kinds.ZEROS or max(geometry.upsampling) > 1
    return kinds.wants_channels_last(value(node)) and not is_resampled and not is_concatenated


def _filter_shape(node: Node) -> list[int]:
    return list(map(hint, value(parts_of(node)["w"]).shape))


def _is_pointwise(node: Node | None) -> bool:
    return node is not None and _is_layer(node) and parts_of(node)["geometry"].is_pointwise(_filter_shape(node)[2:])


def _is_depthwise(node: Node) -> bool:
    geometry = parts_of(node)["geometry"]
    is_3x3 = _filter_shape(node) == [geometry.groups, 1, 3, 3] and geometry.dilation == (1, 1)
    return _is_layer(node) and is_3x3 and "z" not in node.kwargs


def _source(node: Node) -> tuple[Node | None, bool]:
    """The call that gives this one's input, perhaps as the rows of a matrix, and whether only this one reads it."""
    path = [parts_of(node)["input"]]
    if is_call(path[0], aten.permute.default):
        path.append(first(path[0]))
        while is_call(path[-1], *RESHAPES):
            path.append(first(path[-1]))
        if not is_call(path[-1], aten.permute.default):
            return None, False
        is_undone = list(arguments(path[-1])["dims"]) == inverse(arguments(path[0])["dims"])
        path.append(first(path[-1]))
        if not is_undone or not same_shape(value(path[0]).shape, value(path[-1]).shape):
            return None, False
    source = producer(path[-1], kinds.convolution)
    if source is None or not same_region(source, node) or node.kwargs.get("z") is path[0]:
        return None, False
    return source, all(len(step.users) == 1 for step in path)


def _join(layers: list[Node]) -> None:
    head, parts = layers[0], list(map(parts_of, layers))
    if not place_after(head, *(part for layer in parts[1:] for name, part in layer.items() if name != "input")):
        return
    terms = [layer.get(name) for layer in parts for name in ("scale", "bias")]
    given = [term for term in terms if term is not None]
    lists: dict[str, Any] = {
        "sizes": [size for layer in layers for size in sizes(head.graph, value(layer).shape)],
        "geometries": [number for layer in parts for number in layer["geometry"].numbers()],
        "terms": given,
        "places": [-1 if term is None else given.index(term) for term in terms],
        "activations": [layer.get("activation", 0) for layer in parts],
        "parameters": [layer.get("parameter", 0.0) for layer in parts],
    }
    lists |= {name: parts[0].get(name) for name in _INPUT_PARTS}
    filters = dict(zip(("w", "second_w", "third_w"), (layer["w"] for layer in parts), strict=False))
    residuals = {"first_z": parts[0].get("z"), "z": parts[-1].get("z")}
    chain = add_call(head, kinds.chain, value(layers[-1]), input=parts[0]["input"], **filters, **residuals, **lists)
    chain.meta["took"] = [part for layer in layers for part in layer.meta["took"]]
    replace(result(layers[-1]), result(chain))
    if not head._erased:
        replace(result(head), result(chain, "first", value(head)))


def _join_around(depthwise: Node) -> None:
    """A depthwise layer, with the expansion before it and the projection after it."""
    layers = [depthwise]
    expansion, is_private = _source(depthwise)
    if expansion and is_private and _is_pointwise(expansion) and "z" not in expansion.kwargs:
        filters, channels = _filter_shape(expansion)[:2]
        layers[:0] = [expansion] if channels <= min(filters - 1, _MOST_EXPANDED_CHANNELS) else []
    reader = next(iter(result(depthwise).users))
    if is_call(reader, kinds.convolution) and _is_pointwise(reader) and _source(reader) == (depthwise, True):
        layers.append(reader)
    if len(layers) > 1:
        _join(layers)


def second_of_line(first: Node, *further_parts: str) -> Node | None:
    """The layer after this one, if the library runs the two as one 1-D kernel. That may have further parts."""
    readers = list(result(first).users) if _is_layer(first, *_INPUT_PARTS) and "z" not in first.kwargs else []
    if len(readers) != 1 or not is_call(readers[0], kinds.convolution) or not _is_layer(readers[0], *further_parts):
        return None
    return readers[0] if _source(readers[0]) == (first, True) and _kernels.is_one_line(first, readers[0]) else None


def join_chains(graph: Graph) -> None:
    for node in live(graph, kinds.convolution):
        if _is_depthwise(node):
            _join_around(node)
    for node in live(graph, kinds.convolution):
        if (second := second_of_line(node)) is not None:
            _join([node, second])
    for node in live(graph, kinds.convolution):
        source, _ = _source(node)
        if source and _is_pointwise(source) and _is_pointwise(node):
            (hidden, channels), filters = _filter_shape(source)[:2], _filter_shape(node)[0]
            if hidden > max(channels, filters) and filters <= _MOST_SECOND_FILTERS:
                _join([source, node])
