"""Turns calls into native operators, and gives Inductor the rest in the form that it would have had."""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy

from . import _operators as kinds
from ._graph import aten, call, first, inherit, insert, is_call, live, prune, replace, sizes, value
from ._layout import has_order, pin
from ._operators import find_result, parts_of, result

_ABSENT = {"int": 0, "float": 0.0, "bool": False, "List[int]": []}


def _result_is_channels_last(node: Node, default: bool) -> bool:
    """A filter's gradient is written in the layout that the graph's caller wants."""
    pins = [user for user in result(node).users if is_call(user, pin)] if node.target is kinds.filter_gradient else []
    if not pins or has_order(value(pins[0]), kinds.axis_order(value(node).dim(), default)):
        return default
    return not default


def _ends_checkpoint(node: Node) -> bool:
    """The partitioner saves the last node of a checkpointed region, but overlooks one that has several results."""
    region = node.meta.get("ac_graph_id")
    readers = (reader for item in node.users for reader in item.users)
    return region is not None and any(reader.meta.get("ac_graph_id", region) > region for reader in readers)


def _emit_call(node: Node) -> None:
    native, parts = kinds.CALLS[node.target], parts_of(node)
    channels_last = kinds.wants_channels_last(value(parts[native._schema.arguments[0].name]))
    parts["channels_last"] = _result_is_channels_last(node, channels_last)
    parts.setdefault("norm_mode", -1)
    if "geometry" in parts:
        parts["geometry"] = parts["geometry"].numbers()
    args: dict[str, Any] = {}
    for argument in native._schema.arguments:
        if argument.name == "size":
            args["size"] = sizes(node.graph, value(node).shape)
        elif argument.name.startswith("wants_"):
            args[argument.name] = find_result(node, argument.name.removeprefix("wants_")) is not None
        else:
            args[argument.name] = parts.get(argument.name, _ABSENT.get(str(argument.type)))
    assert callable(node.target)
    results = node.target(**fx.map_arg(args, lambda operand: operand.meta["val"]))
    emitted = insert(node, native, list(args.values()), {}, list(results.values()))
    emitted.meta |= {"took": node.meta["took"], "channels_last": channels_last}
    if _ends_checkpoint(node):
        emitted.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for item in list(node.users):
        item.args = (emitted, list(results).index(item.args[1]))
        inherit(item, emitted)
    prune(node)


def _return_bias_gradient(node: Node) -> None:
    """Inductor sums a gradient that it computes in the pass that stores it."""
    dy = parts_of(node)["dy"]
    axes = [0, *range(2, value(dy).dim())]
    replace(result(node), call(node, aten.sum.dim_IntList, dy, axes, dtype=value(node).dtype))


def emit_calls(graph: Graph) -> None:
    for node in live(graph, kinds.bias_gradient):
        dy = parts_of(node)["dy"]
        if kinds.producer(dy, name=None) is None and dy.op != "placeholder":
            _return_bias_gradient(node)
    for node in live(graph, *kinds.CALLS):
        _emit_call(node)


def _inline(node: Node, table: dict[Any, Any]) -> None:
    inputs = node.all_input_nodes

    def run(*values: Any) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        assert callable(node.target)
        return node.target(*args, **kwargs)

    # The tracer knows a tensor by its identity, which two nodes may share.
    values = [operand.meta["val"] for operand in inputs]
    traced = make_fx(run, table)(*(v.detach() if isinstance(v, torch.Tensor) else v for v in values)).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with node.graph.inserting_before(node):
        results: Any = node.graph.graph_copy(traced, copies)
    added = [copy for copy in copies.values() if copy not in inputs]
    for copy in added:
        inherit(copy, node)
        copy.meta["decomposed_from"] = (node.name, node.target, node.meta.get("left_because"))
    if isinstance(results, Node):
        replace(node, results)
    else:
        for item in list(node.users):
            assert item.target is operator.getitem and first(item) is node
            item.replace_all_uses_with(results[item.args[1]])
            prune(item)
    for copy in added:
        prune(copy)


def decompose(graph: Graph, targets: set[Any], table: dict[Any, Any]) -> None:
    for node in live(graph):
        if node.target in targets:
            _inline(node, table)
