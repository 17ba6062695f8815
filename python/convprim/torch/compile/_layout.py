"""The fused calls choose their layouts, and whatever can tell the difference gets the original strides back."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._inductor import inductor_prims, lowering
from torch._inductor.ir import ExternKernel, FallbackKernel, IRNode, TensorBox, get_stride_order
from torch.fx import Graph, Node
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._pytree import tree_map_only

from ._graph import (
    arguments,
    aten,
    call,
    can_express,
    evaluate,
    first,
    hint,
    inherit,
    insert,
    inverse,
    is_call,
    is_tensor,
    is_view,
    permute,
    root,
    same_shape,
    sizes,
    value,
)
from ._operators import CALLS, CHAIN_INTO, INTO, axis_order, ops

_READ_STRIDES = (aten.as_strided, aten.as_strided_scatter, aten.sym_stride, aten.view_as_complex)
_IMAGES = ("input", "w", "second_w", "third_w", "x", "dy", "first_z", "z", "saved", "norm_input", "skip")


def _keep_stride_order(node: Node, *args: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Has Inductor store the images that it computes for us as `propagate` laid them out."""

    def constrain(arg: Any, operand: Any, argument: Any) -> Any:
        if argument.name not in _IMAGES or arg is None:
            return arg
        return ExternKernel.require_stride_order(arg, get_stride_order(list(map(hint, value(operand).stride()))))

    assert isinstance(node.target, torch._ops.OpOverload)
    return tuple(map(constrain, args, node.args, node.target._schema.arguments)), {}


class _Call(FallbackKernel):
    """Inductor prints a call with all that leads to it, whenever it meets an operator that it has no lowering for.

    Through the residuals of a network that is all calls, that text would double with each block.
    """

    def __repr__(self) -> str:
        return f"{self.op_overload}(...)"

    __str__ = __repr__


def _register(overload: Any) -> None:
    def lower(*args: Any, **kwargs: Any) -> Any:
        return tree_map_only(IRNode, TensorBox.create, _Call.create(overload, *args, **kwargs))

    lowering.make_fallback(overload, _keep_stride_order, warn=False)
    lowering.register_lowering(overload, type_promotion_kind=None)(lower)


for _operator in (*CALLS.values(), *INTO.values(), CHAIN_INTO):
    _register(_operator)


def pin(tensor: Tensor) -> Tensor:
    """Stands in the graph for a tensor with the strides that it had before the rewriting, and memory of its own."""
    return tensor


def _sees_strides(node: Node, known: set[Any]) -> bool:
    if node.op == "output" or "unbacked_bindings" in node.meta or node.target is aten.view.dtype:
        return True
    if node.op != "call_function" or node.target is operator.getitem or node.target in known:
        return False
    if getattr(node.target, "overloadpacket", None) in _READ_STRIDES:
        return True
    is_inductors = node.target in lowering.lowerings and node.target not in lowering.fallbacks
    return not (isinstance(node.target, torch._ops.OpOverload) and is_inductors) and node.target != aten.sym_size.int


def pin_strides(graph: Graph, known: set[Any]) -> None:
    """Pins what the outputs and all operators view, but for those that are `known` or that Inductor generates."""
    pins: dict[Node, Node] = {}
    for consumer in [node for node in graph.nodes if _sees_strides(node, known)]:
        # Its fake value stays right, and running it again could invent new symbols for sizes that depend on data.
        consumer.meta["has_pinned_operands"] = not is_view(consumer)
        for operand in consumer.all_input_nodes:
            reader = consumer
            while is_view(operand):
                reader, operand = operand, first(operand)
            if operand.op != "call_function" or not is_tensor(operand) or is_call(operand, pin) or operand.is_impure():
                continue
            if operand not in pins:
                pins[operand] = insert(operand.next, pin, (operand,), {}, value(operand))
                inherit(pins[operand], operand)
            reader.replace_input_with(operand, pins[operand])


def _order_of(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda axis: -hint(tensor.stride(axis)))


def has_order(tensor: Tensor, order: list[int]) -> bool:
    """Gaps are allowed, as between the pixels of a slice of channels."""
    strides = [hint(tensor.stride(axis)) for axis in order if hint(tensor.size(axis)) != 1]
    return strides == sorted(set(strides), reverse=True) and strides[-1:] in ([], [1])


def _copy_in_order(before: Node, node: Node, order: list[int]) -> Node:
    copy = call(before, aten.clone.default, permute(before, node, order), memory_format=torch.contiguous_format)
    copy.meta["left_because"] = "it changes a layout"
    return permute(before, copy, inverse(order))


def _same_strides(a: Tensor, b: Tensor) -> bool:
    axes = [axis for axis, size in enumerate(a.shape) if not isinstance(size, int) or size != 1]
    strides = [[tensor.storage_offset(), *(tensor.stride(axis) for axis in axes)] for tensor in (a, b)]
    return same_shape(*strides)


def _resolve(node: Node, claimed: set[Node]) -> None:
    source, wanted = first(node), value(node)
    owner = root(source)
    is_shared = owner in claimed or owner.op != "call_function" or is_call(owner, ops.pack_filters.default)
    if is_shared or not _same_strides(value(source), wanted):
        source = _copy_in_order(node, source, _order_of(wanted))
        # Inductor chooses the layout of a copy, unless that is an output.
        if any(user.op != "output" for user in node.users) and can_express(node.graph, wanted.shape):
            strides = sizes(node.graph, value(source).stride())
            source = call(node, inductor_prims.force_stride_order, source, strides)
    claimed.add(root(source))
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)


def _lay_out_operands(node: Node, copies: dict[tuple[Node, bool], Node]) -> None:
    assert isinstance(node.target, torch._ops.OpOverload)
    channels_last = node.meta["channels_last"]
    for place, (argument, operand) in enumerate(zip(node.target._schema.arguments, node.args, strict=True)):
        if argument.name in _IMAGES and isinstance(operand, Node):
            order = axis_order(value(operand).dim(), channels_last)
            if not has_order(value(operand), order):
                if (operand, channels_last) not in copies:
                    copies[operand, channels_last] = _copy_in_order(node, operand, order)
                node.update_arg(place, copies[operand, channels_last])


def _lay_out_pieces(node: Node) -> None:
    """A concatenation has its pieces' layout only if they agree, so the others follow ours."""
    pieces = arguments(node)["tensors"]
    writers = [first(piece) for piece in pieces if is_call(piece, operator.getitem) and "took" in first(piece).meta]
    if writers and all(value(piece).dim() == value(node).dim() >= 3 for piece in pieces):
        order = axis_order(value(node).dim(), writers[0].meta["channels_last"])
        node.update_arg(0, [p if has_order(value(p), order) else _copy_in_order(node, p, order) for p in pieces])


def _can_view(node: Node) -> bool:
    source = value(first(node))
    return source.reshape(value(node).shape).untyped_storage() is source.untyped_storage()


def propagate(graph: Graph) -> None:
    """Brings all strides up to date, and adds copies where they do not suit. Inductor fuses most of those away."""
    natives = tuple(CALLS.values())
    copies: dict[tuple[Node, bool], Node] = {}
    claimed: set[Node] = set()
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if is_call(node, pin):
            _resolve(node, claimed)
            continue
        if is_call(node, *natives):
            _lay_out_operands(node, copies)
        elif is_call(node, aten.cat.default):
            _lay_out_pieces(node)
        elif is_call(node, aten.view.default, aten._unsafe_view.default) and not _can_view(node):
            node.update_arg(0, _copy_in_order(node, first(node), list(range(value(first(node)).dim()))))
        if not node.meta.pop("has_pinned_operands", False) and isinstance(node.meta.get("val"), Tensor | tuple | list):
            node.meta["val"] = evaluate(node)
            if is_tensor(node):
                node.meta["tensor_meta"] = _extract_tensor_metadata(value(node))
