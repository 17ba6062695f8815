"""Lets native operators write their results over an operand, or straight into a concatenation.

This mutates a tensor, so it runs after the graph has been split into its passes, and after Inductor's own rewriting.
"""

import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node

from ._concatenation import assemble_in_place
from ._graph import (
    REARRANGEMENTS,
    arguments,
    aten,
    call,
    first,
    hint,
    is_call,
    is_mutated,
    is_view,
    live,
    prune,
    root,
    same_shape,
    sizes,
    tracing,
    value,
)
from ._layout import has_order
from ._operators import CALLS, CHAIN_INTO, INTO, chain, convolution, norm


def _has_form(operand: Node, like: Node) -> bool:
    return value(operand).dtype == value(like).dtype and same_shape(value(operand).stride(), value(like).stride())


def _is_private(operand: Node, readers: Iterable[Node]) -> bool:
    """Whether only native operators write and read this."""
    is_result = is_call(operand, operator.getitem) and is_call(first(operand), *CALLS.values())
    return is_result and all(is_call(reader, *CALLS.values(), CHAIN_INTO) for reader in readers)


def _is_ready(operand: Node, place: Node) -> bool:
    """Whether it has its final value there, or views something that has."""
    if operand < place:
        return not is_mutated(root(operand))
    return is_view(operand) and all(_is_ready(source, place) for source in operand.all_input_nodes)


def _can_go_before(reader: Node, node: Node, x: Node) -> bool:
    """Whether this is a convolution that could run earlier, and would hold less memory meanwhile than x does."""
    if not is_call(reader, CALLS[convolution]):
        return False
    is_smaller = sum(hint(result.numel()) for result in reader.meta["val"]) < hint(value(x).numel())
    return is_smaller and all(_is_ready(operand, node) for operand in reader.all_input_nodes)


def _move_before(node: Node, place: Node) -> None:
    if node > place:
        for operand in node.all_input_nodes:
            _move_before(operand, place)
        place.prepend(node)


def _overwrite_input(node: Node) -> None:
    """A norm that is given its statistics works in place, if its input ends there."""
    x = first(node)
    if len(node.meta["val"]) > 1 or len(node.users) != 1 or node.args.count(x) > 1:
        return
    (y,) = node.users
    later = sorted(user for user in x.users if user > node)
    if not (_is_private(x, x.users) and _has_form(x, y)) or not all(
        _can_go_before(reader, node, x) for reader in later
    ):
        return
    for reader in later:
        _move_before(reader, node)
    call(node, INTO[node.target], x, *node.args).meta["took"] = node.meta.get("took", [])
    y.replace_all_uses_with(x)
    prune(y)


def _is_rearrangement(node: Node) -> bool:
    """Inductor has turned each view into a reshape, which copies nothing if its operand is contiguous."""
    if is_call(node, aten.reshape.default):
        return has_order(value(first(node)), list(range(value(first(node)).dim())))
    return is_call(node, *REARRANGEMENTS)


def _readers(node: Node) -> list[Node]:
    """What reads this, or a rearrangement of it."""
    return [reader for user in node.users for reader in (_readers(user) if _is_rearrangement(user) else [user])]


def _ends_in(residual: Node | None, node: Node, like: Node) -> bool:
    """Whether this call's result can take the residual's place, which only earlier native operators have read."""
    if residual is None or not _has_form(residual, like):
        return False
    owner = residual
    while _is_rearrangement(owner):
        owner = first(owner)
    readers = _readers(owner)
    is_read_once = readers.count(node) == 1 and node.args.count(residual) == 1
    return _is_private(owner, readers) and is_read_once and max(readers) is node


def _overwrite_residuals(node: Node) -> None:
    """A chain holds several layers' tensors at once, so each output takes the place of a residual that ends there."""
    results: dict[Any, Node] = {user.args[1]: user for user in node.users}
    if len(results) < len(node.meta["val"]):
        return
    residuals = (arguments(node)["z"], arguments(node)["first_z"])
    places = {i: residuals[i] for i, result in results.items() if _ends_in(residuals[i], node, result)}
    if not places or (1 in results and 1 not in places):
        return
    if 0 not in places:
        like = value(results[0])
        shape = [sizes(node.graph, numbers) for numbers in (like.shape, like.stride())]
        places[0] = call(node, aten.empty_strided.default, *shape, dtype=like.dtype, device=like.device)
    call(node, CHAIN_INTO, places.get(1), places[0], *node.args).meta["took"] = node.meta.get("took", [])
    for i, result in results.items():
        result.replace_all_uses_with(places[i])
        prune(result)


def write_in_place(graph: Graph) -> None:
    for node in live(graph, CALLS[chain]):
        with tracing(graph):
            _overwrite_residuals(node)
    for node in reversed(list(live(graph, aten.cat.default))):
        if not node._erased:
            with tracing(graph):
                assemble_in_place(node)
    for node in live(graph, CALLS[norm]):
        with tracing(graph):
            _overwrite_input(node)
