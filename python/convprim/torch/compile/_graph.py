"""Reading and editing a functional ATen graph in place. Every edit keeps the nodes in an order in which they can run.

Each node has a fake tensor with its shape and type. Its strides are out of date until `_layout.propagate` has run.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)
REARRANGEMENTS = (aten.permute.default, *RESHAPES)
NARROW_TYPES = (torch.float16, torch.bfloat16)

# The partitioner reads these to tell the forward pass from the backward pass, and to find what is checkpointed.
_REGION = ("partitioner_tag", "recompute", "ac_graph_id")
_INHERITED = (
    *_REGION,
    "has_backward_hook",
    "stack_trace",
    "nn_module_stack",
    "fwd_nn_module_stack",
    "seq_nr",
    "custom",
)


def value(node: Node) -> Tensor:
    tensor: Tensor = node.meta["val"]
    return tensor


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(first(node))
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def first(node: Node) -> Node:
    operand = node.args[0]
    assert isinstance(operand, Node)
    return operand


def root(node: Node) -> Node:
    """The node that owns the memory which this one views."""
    while is_view(node):
        node = first(node)
    return node


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, with their defaults."""
    assert isinstance(node.target, torch._ops.OpOverload)
    schema = node.target._schema.arguments
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def same_size(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def hint(size: Any) -> int:
    """What a size was when the graph was traced. It may decide speed, but never results."""
    return size if isinstance(size, int) else int(size.node.hint or 2)


def same_region(a: Node, b: Node) -> bool:
    return all(a.meta.get(key) == b.meta.get(key) for key in _REGION)


def is_backward(node: Node) -> bool:
    return bool(node.meta.get("partitioner_tag") == "is_backward")


def _writes(user: Node, node: Node) -> bool:
    formals = user.target._schema.arguments if isinstance(user.target, torch._ops.OpOverload) else []
    return any(given is node and formal.is_write for given, formal in zip(user.args, formals, strict=False))


def is_mutated(node: Node) -> bool:
    return any(_writes(user, node) or (is_view(user) and is_mutated(user)) for user in node.users)


def can_be_read_later(node: Node) -> bool:
    """Whether the backward pass may read this itself, in the place of a copy of it."""
    return not is_mutated(root(node))


def is_steady_input(node: Node) -> bool:
    """Whether this is, or views, an input of the forward pass that has one value all through the graph."""
    source = root(node)
    return source.op == "placeholder" and "tangents" not in str(source.target) and not is_mutated(source)


def users_behind_views(node: Node) -> Iterator[Node]:
    for user in node.users:
        if is_call(user, *REARRANGEMENTS):
            yield from users_behind_views(user)
        else:
            yield user


def live(graph: Graph, *targets: Any) -> Iterator[Node]:
    """The calls of these targets, or all calls, in order. The graph may be edited meanwhile."""
    for node in list(graph.nodes):
        if node.op == "call_function" and not node._erased and (not targets or node.target in targets):
            yield node


def start(graph: Graph) -> Node:
    """The first node that is no input."""
    node: Node = next(node for node in graph.nodes if node.op != "placeholder")
    return node


@contextlib.contextmanager
def tracing(graph: Graph) -> Iterator[None]:
    """The modes in which operators run on the graph's fake tensors."""
    fake_mode = next((node.meta["val"].fake_mode for node in graph.nodes if is_tensor(node)), contextlib.nullcontext())
    with fake_mode, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def evaluate(node: Node) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    assert callable(node.target)
    return node.target(*args, **kwargs)


def inherit(node: Node, origin: Node) -> None:
    for key in _INHERITED:
        node.meta.pop(key, None)
        if key in origin.meta:
            node.meta[key] = origin.meta[key]


def insert(before: Node, target: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], fake: Any) -> Node:
    """Adds a call whose fake value is known."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, tuple(args), kwargs)
    inherit(node, before)
    node.meta["val"] = fake
    return node


def call(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    node = insert(before, target, args, kwargs, None)
    node.meta["val"] = evaluate(node)
    return node


def cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    return node if value(node).dtype == dtype else call(before, CAST, node, dtype)


def permute(before: Node, node: Node, order: Sequence[int]) -> Node:
    if is_call(node, aten.permute.default):
        earlier = arguments(node)["dims"]
        node, order = first(node), [earlier[axis] % len(order) for axis in order]
    return node if list(order) == sorted(order) else call(before, aten.permute.default, node, list(order))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=lambda place: order[place] % len(order))


def reshape(before: Node, node: Node, shape: Sequence[Any]) -> Node:
    """A view, for which `_layout.propagate` adds a copy if the strides turn out to need one."""
    while not same_shape(value(node).shape, shape) and is_call(node, *RESHAPES):
        node = first(node)
    if same_shape(value(node).shape, shape):
        return node
    return insert(before, aten.view.default, (node, sizes(before.graph, shape)), {}, value(node).new_empty(shape))


def prune(node: Node) -> None:
    """Erases the node if nothing needs it, and then those that only it needed."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not node._erased and not node.users and not node.is_impure():
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def replace(old: Node, new: Node) -> None:
    if "quantization" in old.meta:
        new.meta.setdefault("quantization", old.meta["quantization"])
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
    prune(old)


def place_after(node: Node, *operands: Any) -> bool:
    """Moves the node, with all that depends on it, behind the operands. It refuses if one of them depends on it."""
    later = [operand for operand in operands if isinstance(operand, Node) and not operand < node]
    if not later:
        return True
    last = max(later)
    moved, pending = {node}, [node]
    while pending:
        for user in pending.pop().users:
            if user not in moved and not user > last:
                moved.add(user)
                pending.append(user)
    if moved.intersection(later):
        return False
    for dependent in sorted(moved, reverse=True):
        last.append(dependent)
    return True


def _symbols(graph: Graph) -> dict[Any, Node]:
    inputs = graph.find_nodes(op="placeholder")
    return {node.meta["val"].node.expr: node for node in inputs if isinstance(node.meta.get("val"), torch.SymInt)}


def can_express(graph: Graph, shape: Sequence[Any]) -> bool:
    """Whether the sizes follow from the graph's inputs, and so not from data."""
    needed = {symbol for size in shape if not isinstance(size, int) for symbol in size.node.expr.free_symbols}
    return not needed or needed <= _symbols(graph).keys()


def sizes(graph: Graph, shape: Sequence[Any]) -> list[int | Node]:
    """A shape as arguments: numbers, and nodes at the graph's start that compute the symbolic sizes."""
    return [size if isinstance(size, int) else _express(graph, size.node.expr) for size in shape]


def _express(graph: Graph, expression: Any) -> int | Node:
    if expression.is_number:
        return int(expression)
    anchor = start(graph)
    tracer = fx.proxy.GraphAppendingTracer(graph)
    symbols = {symbol: fx.Proxy(node, tracer) for symbol, node in _symbols(graph).items()}
    with graph.inserting_before(anchor):
        result: Node = sympy_interp(PythonReferenceAnalysis, symbols, expression).node
    node = start(graph)
    while node is not anchor:
        node.meta = {"val": evaluate(node)}
        node = node.next
    return result
