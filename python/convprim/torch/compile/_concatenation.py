"""Concatenations of channels that copy nothing: their pieces are written side by side in the first place.

In a dense block each layer reads all the results before it. `_capture` nests those concatenations, so that each has
the last one for its first piece, and the whole block then shares the buffer of the outermost.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from . import _operators as kinds
from ._graph import (
    arguments,
    aten,
    call,
    can_express,
    first,
    is_backward,
    is_call,
    live,
    prune,
    root,
    same_region,
    sizes,
    value,
)
from ._layout import has_order
from ._operators import CALLS, INTO, axis_order, empty, producer

# The tuned kernels want each slice to start at a multiple of this many bytes.
_ALIGNMENT = 16
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


def _joins_channels(node: Any) -> bool:
    """Whether this concatenates distinct pieces of its own type along the channels, each in whole vectors."""
    if not is_call(node, aten.cat.default):
        return False
    pieces, like = arguments(node)["tensors"], value(node)
    if like.dim() < 3 or arguments(node)["dim"] % like.dim() != 1 or len(set(pieces)) < len(pieces):
        return False
    if any(value(piece).dtype != like.dtype or value(piece).dim() != like.dim() for piece in pieces):
        return False
    widths = [value(piece).size(1) for piece in pieces]
    return all(isinstance(width, int) and width * like.element_size() % _ALIGNMENT == 0 for width in widths)


def _pieces(node: Node, begin: int = 0) -> Iterator[tuple[Node, int]]:
    """Each with its first channel."""
    for piece in arguments(node)["tensors"]:
        yield piece, begin
        begin += value(piece).size(1)


def _slice(before: Node, whole: Node, piece: Node, begin: int) -> Node:
    return call(before, aten.slice.Tensor, whole, 1, begin, begin + value(piece).size(1))


def is_in_memory(node: Node) -> bool:
    """Whether reading this costs no pass that would otherwise be saved."""
    source = root(node)
    if _joins_channels(source):
        return any(is_in_memory(piece) and root(piece).op != "placeholder" for piece, _ in _pieces(source))
    return source.op == "placeholder" or producer(source, name=None) is not None


def _rejoin_splits(node: Node) -> None:
    """All the parts of a split, in their order, are the tensor that was split."""
    pieces = list(arguments(node)["tensors"])
    for split in {first(piece) for piece in pieces if is_call(piece, operator.getitem)}:
        if not is_call(split, *_SPLITS) or arguments(split)["dim"] % value(node).dim() != 1:
            continue
        parts = [(split, index) for index in range(len(split.meta["val"]))]
        found = [piece.args if is_call(piece, operator.getitem) else None for piece in pieces]
        if parts[0] in found and found[(at := found.index(parts[0])) : at + len(parts)] == parts:
            pieces[at : at + len(parts)] = [first(split)]
    node.update_arg(0, pieces)


def _read_through(whole: Node, node: Node, begin: int) -> None:
    for piece, at in _pieces(node, begin):
        is_nested = _joins_channels(piece)
        if not same_region(piece, whole) or not (is_nested or producer(piece, kinds.convolution, kinds.norm)):
            continue
        for reader in [user for user in piece.users if is_backward(user)]:
            reader.replace_input_with(piece, _slice(reader, whole, piece, at))
        if is_nested:
            _read_through(whole, piece, at)


def simplify_concatenations(graph: Graph) -> None:
    """Where the backward pass keeps a concatenation, it reads the pieces there, so that they need no memory."""
    for node in reversed(list(filter(_joins_channels, live(graph, aten.cat.default)))):
        _rejoin_splits(node)
        is_kept = any(is_backward(user) and is_call(user, *CALLS) for user in node.users)
        if is_kept and not is_backward(node) and "recompute" not in node.meta:
            _read_through(node, node, 0)


def _takes_any_strides(user: Node) -> bool:
    if is_call(user, aten.slice.Tensor, *_SPLITS) or (
        is_call(user, operator.getitem) and first(user).target in _SPLITS
    ):
        return all(map(_takes_any_strides, user.users))
    return is_call(user, *CALLS.values(), *INTO.values())


class _Place(NamedTuple):
    piece: Node
    begin: int
    parent: Node  # the concatenation that has this piece
    writer: Node | None  # an operator that has it as its one result, or a concatenation; otherwise it is copied


def _places(node: Node, begin: int = 0) -> Iterator[_Place]:
    """A nested concatenation comes after its own pieces."""
    for piece, at in _pieces(node, begin):
        is_free = all(user is node or _takes_any_strides(user) for user in piece.users)
        writer = first(piece) if is_call(piece, operator.getitem) and is_call(first(piece), *INTO) else None
        if is_free and _joins_channels(piece):
            yield from _places(piece, at)
            yield _Place(piece, at, node, piece)
        else:
            is_alone = writer is not None and len(writer.meta["val"]) == len(writer.users) == 1
            yield _Place(piece, at, node, writer if is_free and is_alone else None)


def assemble_in_place(node: Node) -> None:
    """This mutates a tensor: see `_in_place`."""
    like = value(node)
    if not _joins_channels(node) or not can_express(node.graph, like.shape):
        return
    places = list(_places(node))
    layouts = {arguments(p.writer)["channels_last"] for p in places if p.writer and p.writer is not p.piece}
    if len(layouts) != 1:
        return
    (channels_last,) = layouts
    if not has_order(like, axis_order(like.dim(), channels_last)):
        return

    strides = empty(like, like.shape, channels_last).stride()
    shape = [sizes(node.graph, numbers) for numbers in (like.shape, strides)]
    earliest = min(place.writer or place.parent for place in places)
    whole = call(earliest, aten.empty_strided.default, *shape, dtype=like.dtype, device=like.device)
    for piece, begin, parent, writer in places:
        view = _slice(writer or parent, whole, piece, begin)
        if writer is None:
            call(parent, aten.copy_.default, view, piece)
            continue
        if writer is not piece:
            took = [*writer.meta.get("took", ()), "concatenation"]
            call(writer, INTO[writer.target], view, *writer.args).meta["took"] = took
        piece.replace_all_uses_with(view)
        prune(piece)
    node.replace_all_uses_with(whole)
    prune(node)
