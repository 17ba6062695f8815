"""Lets filters' gradients run beside the rest of a backward pass, when that is captured in a CUDA graph.

Only the graph's caller reads them, so they can fill the gaps that the other kernels leave. Such a call is a branch
until the next one starts, or until the join at the graph's end. Meanwhile the operator keeps its operands alive,
`_layout` keeps Inductor from using their buffers again, and nothing here writes to them.
"""

import os

import torch
from torch._inductor import config
from torch.fx import Graph, Node

from ._graph import CAST, aten, insert, is_call, is_tensor, is_view, live, root, value
from ._operators import CALLS, IN_BRANCH, JOIN_BRANCH, filter_gradient

# With these and the pointwise operators, Inductor never writes a result over an operand that may not be used again.
_READERS = (*CALLS.values(), IN_BRANCH, CAST, aten.mm.default, aten.addmm.default, aten.sum.dim_IntList)


def _is_captured_whole(graph: Graph) -> bool:
    """Inductor ends a CUDA graph at work on the host, at control flow, and at sizes that depend on data."""

    def is_plain(node: Node) -> bool:
        is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims", "convprim")
        return not is_foreign and "unbacked_bindings" not in node.meta and (not is_tensor(node) or value(node).is_cuda)

    return not config.triton.cudagraph_skip_dynamic_graphs and all(map(is_plain, graph.nodes))


def _is_only_read(node: Node) -> bool:
    def reads(user: Node) -> bool:
        if is_view(user):
            return _is_only_read(user)
        is_pointwise = torch.Tag.pointwise in getattr(user.target, "tags", ())
        return user.op == "output" or is_call(user, *_READERS) or (is_pointwise and not user.is_impure())

    return all(map(reads, node.users))


def _views_to_output(node: Node) -> list[Node] | None:
    """The views by which the graph returns this, unless anything else reads it."""
    views: list[Node] = []
    for user in (user for user in node.users if user.op != "output"):
        if not is_view(user) or (further := _views_to_output(user)) is None:
            return None
        views += [user, *further]
    return views


def branch_filter_gradients(graph: Graph) -> None:
    if not _is_captured_whole(graph) or os.environ.get("X_BRANCH") == "off":
        return
    results: list[Node] = []
    views: list[Node] = []
    for node in live(graph, CALLS[filter_gradient]):
        found = [_views_to_output(item) for item in node.users]
        if None in found or not all(_is_only_read(root(x)) for x in filter(is_tensor, node.all_input_nodes)):
            continue
        node.target = IN_BRANCH
        if os.environ.get("X_BRANCH") == "late":
            later = [u for u in node.args[1].users if u > node and is_call(u, *_READERS[:3], aten.mm.default)]
            if later:
                for moved in sorted([node, *node.users], reverse=True):
                    min(later).append(moved)
        results += node.users
        views += [view for each in found for view in each or ()]
    if results:
        output = graph.output_node()
        insert(output, JOIN_BRANCH, (results,), {}, None)
        for view in sorted(views):
            output.prepend(view)
