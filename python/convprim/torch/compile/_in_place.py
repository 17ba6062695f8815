"""Lets native operators write their results straight into the channels of a concatenation, or over a residual.

This mutates a tensor, so it runs after the graph has been split into its passes, and after Inductor's own rewriting.
"""

import operator

from torch.fx import Graph, Node

from ._graph import arguments, aten, call, can_express, first, is_call, live, prune, same_shape, sizes, tracing, value
from ._layout import has_order
from ._operators import CALLS, CHAIN_INTO, INTO, axis_order, chain, empty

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


def _overwrite_residual(node: Node) -> None:
    """A chain holds two layers' tensors at once, so its first output takes the place of a residual that ends there."""
    z, results = arguments(node)["first_z"], {user.args[1]: user for user in node.users}
    if z is None or len(results) < 2 or node.args.count(z) > 1 or not is_call(z, operator.getitem):
        return
    is_ours = is_call(first(z), *CALLS.values()) and all(is_call(u, *CALLS.values(), CHAIN_INTO) for u in z.users)
    if not is_ours or max(z.users) is not node or not same_shape(value(z).stride(), value(results[1]).stride()):
        return
    like = value(results[0])
    shape = [sizes(node.graph, numbers) for numbers in (like.shape, like.stride())]
    last = call(node, aten.empty_strided.default, *shape, dtype=like.dtype, device=like.device)
    call(node, CHAIN_INTO, z, last, *node.args).meta["took"] = node.meta.get("took", [])
    for old, new in ((results[0], last), (results[1], z)):
        old.replace_all_uses_with(new)
        prune(old)


def write_in_place(graph: Graph) -> None:
    for node in live(graph, CALLS[chain], aten.cat.default):
        with tracing(graph):
            (_concatenate_in_place if node.target is aten.cat.default else _overwrite_residual)(node)
