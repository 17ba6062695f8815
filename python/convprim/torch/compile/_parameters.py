"""The small work on parameters. Where they are the graph's inputs, one launch does it for all layers on every run."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from . import _operators as kinds
from ._graph import (
    REARRANGEMENTS,
    aten,
    call,
    cast,
    first,
    inverse,
    is_call,
    is_steady_input,
    is_tensor,
    live,
    prune,
    replace,
    root,
    sizes,
    start,
    users_behind_views,
    value,
)
from ._layout import has_order
from ._operators import find_result, ops, parts_of
from ._simplify import is_narrowing

# Each result starts at a multiple of this many elements, which suits every kernel's alignment.
_ALIGNMENT = 128
# The most elements that one launch packs. A large model then never holds a second copy of all its filters.
_PACK_ELEMENTS = 1 << 24
_FOLDED = ("weight", "bias", "convolution_bias", "mean", "variance")


def fold(**parts: Any) -> None:
    """The call that turns a batch norm, of the parts in `_FOLDED` and `epsilon`, into a "scale" and a "shift"."""


def running_statistics(**parts: Any) -> None:
    """The call that gives a batch norm's new "running_mean" and "running_variance"."""


def _is_static(node: Node) -> bool:
    return all(isinstance(size, int) for size in value(node).shape)


def _input_behind(node: Node) -> Node | None:
    """The graph's input that holds this vector."""
    while is_call(node, *REARRANGEMENTS):
        node = first(node)
    is_input = node.op == "placeholder" and is_steady_input(node) and _is_static(node)
    return node if is_input and value(node).squeeze().dim() <= 1 else None


def can_fold(*arrays: Node | None) -> bool:
    given = [array for array in arrays if array is not None]
    forms = {(value(array).dtype, value(array).device, value(array).dim()) for array in given}
    return len(forms) == 1 and value(given[0]).dim() == 1 and all(map(_input_behind, given))


def _offsets(counts: Sequence[int]) -> tuple[list[int], int]:
    offsets = [0]
    for count in counts:
        offsets.append(offsets[-1] + -(-count // _ALIGNMENT) * _ALIGNMENT)
    return offsets[:-1], offsets[-1]


def _shared_call(before: Node, target: Any, *args: Any) -> Node:
    """A call for many layers, which belongs to no checkpointed region."""
    node = call(before, target, *args)
    node.meta = {"val": node.meta["val"]}
    return node


def _slice(flat: Node, offset: int, shape: Sequence[int], order: Sequence[int]) -> Node:
    before = flat.next
    nodes = [_shared_call(before, aten.slice.Tensor, flat, 0, offset, offset + torch.Size(shape).numel())]
    if len(shape) > 1:
        nodes.append(_shared_call(before, aten.view.default, nodes[-1], [shape[axis] for axis in order]))
    if list(order) != sorted(order):
        nodes.append(_shared_call(before, aten.permute.default, nodes[-1], inverse(order)))
    return nodes[-1]


def fold_batch_norms(graph: Graph) -> None:
    groups = defaultdict(list)
    for node in live(graph, fold):
        groups[value(node).device, value(node).dtype].append(node)
    for nodes in groups.values():
        arrays: list[Node | None] = []
        places = []
        for part in (parts_of(node).get(name) for node in nodes for name in _FOLDED):
            places.append(-1 if part is None else len(arrays))
            if part is not None:
                arrays.append(_input_behind(part))
        offsets, size = _offsets([value(node).numel() for node in nodes for _ in range(2)])
        epsilons = [node.kwargs["epsilon"] for node in nodes]
        flat = _shared_call(start(graph), ops.fold_batch_norms.default, arrays, places, epsilons, offsets, size)
        flat.meta["took"] = [f"{len(nodes)} layers"]
        for index, node in enumerate(nodes):
            for offset, name in zip(offsets[2 * index :], ("scale", "shift"), strict=False):
                if (old := find_result(node, name)) is not None:
                    replace(old, _slice(flat, offset, value(old).shape, [0]))


def fold_statistics(before: Node, parts: dict[str, Any]) -> tuple[Node, Node]:
    """The scale and the shift of a batch norm that has the statistics of this batch."""
    like = value(parts["mean"])
    given = {name: cast(before, parts[name], like.dtype) for name in _FOLDED if name in parts}
    places = [list(given).index(name) if name in given else -1 for name in _FOLDED]
    offsets, size = _offsets([like.numel()] * 2)
    flat = _shared_call(
        before, ops.fold_batch_norms.default, list(given.values()), places, [parts["epsilon"]], offsets, size
    )
    flat.meta["took"] = ["1 layer"]
    return _slice(flat, offsets[0], like.shape, [0]), _slice(flat, offsets[1], like.shape, [0])


def _store_of(new: Node | None, buffer: Node) -> Node | None:
    """The copy of a buffer's new value into it, if nothing else reads either."""
    if new is None or buffer.op != "placeholder" or len(new.users) != 1 or len(buffer.users) != 2:
        return None
    (store,) = new.users
    is_store = is_call(store, aten.copy_.default) and store.args[:2] == (buffer, new) and not store.users
    return store if is_store and value(buffer).is_contiguous() else None


def _update_by_arithmetic(node: Node) -> None:
    parts = parts_of(node)
    (count,) = sizes(node.graph, [node.meta["count"]])
    less_one = count - 1 if isinstance(count, int) else call(node, operator.sub, count, 1)
    unbiased = call(node, aten.div.Tensor, call(node, aten.mul.Tensor, parts["variance"], count), less_one)
    for name, batch in (("running_mean", parts["mean"]), ("running_variance", unbiased)):
        if (old := find_result(node, name)) is not None:
            kept = call(node, aten.mul.Tensor, cast(node, parts[name], value(batch).dtype), 1 - parts["momentum"])
            new = call(node, aten.add.Tensor, kept, batch, alpha=parts["momentum"])
            replace(old, cast(node, new, value(old).dtype))
    prune(unbiased)


def _pass_of(store: Node) -> Any:
    return store.meta.get("partitioner_tag")


def _replace_stores(stores: list[Node], target: Any, *args: Any) -> None:
    node = call(max(stores), target, *args)
    node.meta["took"] = [f"{len(args[0])} layers"]
    for store in stores:
        new = store.all_input_nodes[1]
        store.graph.erase_node(store)
        prune(new)


def update_running_statistics(graph: Graph) -> None:
    groups = defaultdict(list)
    for node in live(graph, running_statistics):
        parts = parts_of(node)
        buffers = {name: parts[name] for name in ("running_mean", "running_variance")}
        stores = [store for name, buffer in buffers.items() if (store := _store_of(find_result(node, name), buffer))]
        types = {kinds.statistics_type(value(buffer)) for buffer in buffers.values()} | {value(node).dtype}
        if len(stores) == 2 and len(types) == len({value(buffer).dtype for buffer in buffers.values()}) == 1:
            (count,) = sizes(graph, [node.meta["count"]])
            row = (*buffers.values(), parts["mean"], parts["variance"], count, parts["momentum"])
            groups[value(node).device, _pass_of(stores[0])].append((stores, row))
        else:
            _update_by_arithmetic(node)
    for group in groups.values():
        columns = map(list, zip(*(row for _, row in group), strict=True))
        copies = [store for stores, _ in group for store in stores]
        _replace_stores(copies, ops.update_running_statistics.default, *columns)


def count_batches(graph: Graph) -> None:
    groups = defaultdict(list)
    for node in live(graph, aten.add.Tensor):
        is_step = node.args[1:] == (1,) and not node.kwargs and value(node).dim() == 0
        store = _store_of(node, first(node)) if is_step and value(node).dtype == torch.int64 else None
        if store is not None:
            groups[value(node).device, _pass_of(store)].append(store)
    for stores in groups.values():
        if len(stores) > 1:
            _replace_stores(stores, ops.count_batches.default, list(map(first, stores)))


def _filters_to_pack(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Each filter or matrix that needs another type or layout, with the graph's input that it is made from."""
    products = (aten.mm.default, aten.addmm.default)
    for node in list(graph.nodes):
        source = first(node) if is_narrowing(node) else node
        if source.op != "placeholder" or not is_tensor(source) or not _is_static(source):
            continue
        readers = list(users_behind_views(node))
        is_filter = any(is_call(user, kinds.convolution) and root(parts_of(user)["w"]) is node for user in readers)
        if not is_steady_input(source) or not 1 <= value(node).dim() <= 5:
            continue
        if node is source:
            order = kinds.axis_order(value(node).dim(), kinds.wants_channels_last(value(node)))
            if is_filter and value(node).dim() >= 3 and not has_order(value(node), order):
                yield node, source
        elif is_filter or (value(node).dim() <= 2 and readers and all(is_call(user, *products) for user in readers)):
            yield node, source


def _pack(filters: list[tuple[Node, Node]]) -> None:
    like = value(filters[0][0])
    channels_last = kinds.wants_channels_last(like)
    readers = [
        user for node, source in filters for user in node.users if node is not source or _reads_filter(user, node)
    ]
    before = min(readers)
    sources = []
    for _, source in filters:
        shape = value(source).shape
        for axis in range(len(shape), 3):
            source = _shared_call(before, aten.unsqueeze.default, source, axis)
        sources.append(source)
    offsets, size = _offsets([value(source).numel() for source in sources])
    flat = _shared_call(
        before, ops.pack_filters.default, sources, offsets, size, kinds.TYPES.index(like.dtype), channels_last
    )
    flat.meta["took"] = [f"{len(filters)} tensors"]
    for (node, source), offset in zip(filters, offsets, strict=True):
        rank = value(node).dim()
        packed = _slice(flat, offset, value(node).shape, kinds.axis_order(rank, channels_last and rank > 2))
        if node is source:
            for user in [user for user in node.users if _reads_filter(user, node)]:
                user.replace_input_with(node, packed)
        else:
            replace(node, packed)


def _reads_filter(user: Node, w: Node) -> bool:
    return is_call(user, kinds.convolution) and user.kwargs["w"] is w


def pack_filters(graph: Graph) -> None:
    groups: dict[Any, list[list[tuple[Node, Node]]]] = defaultdict(lambda: [[]])
    for node, source in _filters_to_pack(graph):
        if value(source).dtype not in kinds.TYPES or value(source).device.type not in ("cpu", "cuda"):
            continue
        if node is source and not any(_reads_filter(user, node) for user in node.users):
            continue
        batches = groups[value(node).device, value(node).dtype]
        if sum(value(packed).numel() for packed, _ in batches[-1]) >= _PACK_ELEMENTS:
            batches.append([])
        batches[-1].append((node, source))
    for batches in groups.values():
        for batch in batches:
            _pack(batch)
