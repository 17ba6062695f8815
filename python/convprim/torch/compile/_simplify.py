"""Removes what stands between layers and changes no value: copies, and autocast's casts to float and back."""

import math

import torch
from torch import fx
from torch.fx import Graph, Node

from . import _activations
from ._capture import CIRCULAR_PAD, CIRCULAR_PAD_BACKWARD, UPSAMPLE, UPSAMPLE_BACKWARD
from ._graph import (
    CAST,
    NARROW_TYPES,
    REARRANGEMENTS,
    arguments,
    aten,
    call,
    can_be_read_later,
    cast,
    first,
    insert,
    is_call,
    is_tensor,
    live,
    permute,
    replace,
    reshape,
    root,
    same_region,
    same_shape,
    same_size,
    value,
)
from ._layout import pin
from ._operators import CIRCULAR, REFLECT, REPLICATE

_MODES = {"reflection": REFLECT, "replication": REPLICATE}
PADS = {getattr(aten, f"{name}_pad{rank}d").default: mode for name, mode in _MODES.items() for rank in (1, 2, 3)}
PAD_GRADIENTS = {
    getattr(aten, f"{name}_pad{rank}d_backward").default: mode for name, mode in _MODES.items() for rank in (1, 2, 3)
}
PADS[CIRCULAR_PAD] = PAD_GRADIENTS[CIRCULAR_PAD_BACKWARD] = CIRCULAR

# These only move values, so a cast may come before them or after.
_MOVES = (*REARRANGEMENTS, *PADS, UPSAMPLE, aten.constant_pad_nd.default)
# On 16-bit data these compute in float and round once.
_COMPUTED_IN_FLOAT = (*_activations.FORWARD, *_activations.BACKWARD, *PAD_GRADIENTS, UPSAMPLE_BACKWARD)


def is_widening(node: object) -> bool:
    if not isinstance(node, Node) or not is_call(node, CAST):
        return False
    is_wider = value(node).dtype == torch.float32 and value(first(node)).dtype in NARROW_TYPES
    return is_wider and can_be_read_later(first(node))


def is_narrowing(node: object) -> bool:
    if not isinstance(node, Node) or not is_call(node, CAST):
        return False
    return value(node).dtype in NARROW_TYPES and value(first(node)).dtype == torch.float32


def unwidened(node: Node) -> Node:
    return first(node) if is_widening(node) else node


def replace_rounded(old: Node, new: Node) -> None:
    """Readers that widen the old node's views get the same views of the new one, and the others a cast of it."""
    for user in list(old.users):
        if is_call(user, *REARRANGEMENTS) and value(new).dtype != value(old).dtype:
            assert callable(user.target)
            replace_rounded(
                user, insert(user, user.target, (new, *user.args[1:]), {}, value(user).to(value(new).dtype))
            )
        elif is_call(user, CAST) and value(user).dtype == value(new).dtype:
            replace(user, new)
    if not old._erased:
        replace(old, cast(old, new, value(old).dtype))


def _views_all_in_order(node: Node) -> bool:
    """Whether this is an `as_strided` that does the work of a reshape on a vector."""
    if not is_call(node, aten.as_strided.default):
        return False
    view, vector = value(node), value(first(node))
    axes = [axis for axis, size in enumerate(view.shape) if not same_size(size, 1)]
    has = [view.numel(), view.storage_offset(), *vector.stride(), *(view.stride(axis) for axis in axes)]
    return same_shape(has, [vector.numel(), 0, 1, *(math.prod(view.shape[axis + 1 :]) for axis in axes)])


def drop_scatters(graph: Graph) -> None:
    """The gradient of a global average pool over channels-last data is scattered over a vector, and read back whole.

    Inductor can lose that write, and all the layers before the pool would then get gradients of zero.
    """
    for node in live(graph, aten.as_strided.default):
        scatter = first(node)
        if not is_call(scatter, aten.as_strided_scatter.default) or not _views_all_in_order(node):
            continue
        copy = arguments(scatter)["src"]
        if not is_call(copy, aten.copy.default) or not _views_all_in_order(first(copy)):
            continue
        source, is_same_view = arguments(copy)["src"], first(copy).args == (first(scatter), *scatter.args[2:])
        if is_same_view and same_shape(value(source).shape, value(copy).shape):
            replace(node, reshape(node, cast(node, source, value(node).dtype), value(node).shape))


def drop_copies(graph: Graph) -> None:
    for node in live(graph, aten.clone.default, aten.alias.default, aten.mul.Tensor, aten.div.Tensor):
        if not is_tensor(node.args[0]) or node.args[1:] not in ((), (1,)):
            continue
        source = first(node)
        is_seen = any(is_call(user, pin) or user.op == "output" for user in node.users) or is_call(root(node), pin)
        if not is_seen and value(node).dtype == value(source).dtype and can_be_read_later(source):
            replace(node, source)
    for node in live(graph, aten.permute.default):
        if is_call(first(node), aten.permute.default) and not is_call(root(node), pin):
            replace(node, permute(node, first(node), arguments(node)["dims"]))


def _retyped(node: Node, operands: dict[Node, Node], dtype: torch.dtype) -> Node:
    """The node's operator, with other operands in the place of some."""
    assert callable(node.target)
    args = fx.map_arg(node.args, lambda operand: operands.get(operand, operand))
    return insert(node, node.target, args, dict(node.kwargs), value(node).to(dtype))


def _commutes_with_casts(node: Node) -> bool:
    if is_call(node, aten.constant_pad_nd.default):
        return bool(arguments(node)["value"] == 0)
    return is_call(node, *_MOVES, aten.relu.default)


def _delay_widening(node: Node) -> None:
    if _commutes_with_casts(node) and is_widening(first(node)):
        source = first(first(node))
        replace(node, call(node, CAST, _retyped(node, {first(node): source}, value(source).dtype), torch.float32))


def _hasten_narrowing(node: Node) -> None:
    """Moves the cast towards its source, as long as nothing else needs the float."""
    source, dtype = first(node), value(node).dtype
    if is_widening(source):
        if value(first(source)).dtype == dtype:
            replace(node, first(source))
        return
    twin = min(user for user in source.users if is_call(user, CAST) and value(user).dtype == dtype)
    if twin is not node and same_region(twin, node) and can_be_read_later(source):
        replace(node, twin)
    elif _commutes_with_casts(source) and all(user is node or is_call(user, CAST) for user in source.users):
        earlier = cast(source, first(source), dtype)
        replace(node, _retyped(source, {first(source): earlier}, dtype))
        _hasten_narrowing(earlier)
    elif is_call(source, *_COMPUTED_IN_FLOAT):
        operands = list(filter(is_tensor, source.all_input_nodes))
        if all(is_widening(operand) and value(first(operand)).dtype == dtype for operand in operands):
            replace(node, _retyped(source, {operand: first(operand) for operand in operands}, dtype))


def cancel_casts(graph: Graph) -> None:
    for node in live(graph):
        if is_narrowing(node):
            _hasten_narrowing(node)
        else:
            _delay_widening(node)
