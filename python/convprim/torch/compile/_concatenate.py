"""Lets native operators write their results straight into the channels of a concatenation.

This mutates a tensor, so it runs after the graph has been split into its passes, and after Inductor's own rewriting.
"""

import operator

from torch.fx import Graph, Node

from ._graph import arguments, aten, call, can_express, first, is_call, live, prune, sizes, tracing, value
from ._layout import has_order
from ._operators import CALLS, INTO, axis_order, empty

# The tuned kernels want each slice to start at a multiple of this many bytes.
_ALIGNMENT = 16


def _writer(piece: Node, concatenation: Node) -> Node | None:
    """The operator that has this piece as its one result, if all that reads the piece takes any strides."""
    if not is_call(piece, operator.getitem) or not is_call(first(piece), *INTO) or len(first(piece).meta["val"]) > 1:
        return None
    readers = (*CALLS.values(), *INTO.values())
    is_free = all(user is concatenation or is_call(user, *readers) for user in piece.users)
    return first(piece) if is_free and len(first(piece).users) == 1 else None


def _concatenate_in_place(node: Node) -> None:
    pieces, like = arguments(node)["tensors"], value(node)
    if like.dim() < 3 or arguments(node)["dim"] % like.dim() != 1 or not can_express(node.graph, like.shape):
        return
    if len(set(pieces)) < len(pieces) or any(value(p).dtype != like.dtype or value(p).dim() < 3 for p in pieces):
        return
    widths = [value(piece).size(1) for piece in pieces]
    writers = [_writer(piece, node) for piece in pieces]
    layouts = {arguments(writer)["channels_last"] for writer in writers if writer is not None}
    if len(layouts) != 1 or not all(isinstance(w, int) and w * like.element_size() % _ALIGNMENT == 0 for w in widths):
        return
    (channels_last,) = layouts
    if not has_order(like, axis_order(like.dim(), channels_last)):
        return

    strides = empty(like, like.shape, channels_last).stride()
    shape = [sizes(node.graph, numbers) for numbers in (like.shape, strides)]
    earliest = min(writer for writer in writers if writer is not None)
    whole = call(earliest, aten.empty_strided.default, *shape, dtype=like.dtype, device=like.device)
    begin = 0
    for piece, writer, width in zip(pieces, writers, widths, strict=True):
        place = call(writer or node, aten.slice.Tensor, whole, 1, begin, begin + width)
        begin += width
        if writer is None:
            call(node, aten.copy_.default, place, piece)
            continue
        call(writer, INTO[writer.target], place, *writer.args).meta["took"] = [
            *writer.meta.get("took", ()),
            "concatenation",
        ]
        piece.replace_all_uses_with(place)
        prune(piece)
    node.replace_all_uses_with(whole)
    node.graph.erase_node(node)


def concatenate_in_place(graph: Graph) -> None:
    for node in live(graph, aten.cat.default):
        with tracing(graph):
            _concatenate_in_place(node)
