"""Rules that move a node into the store of the convolution before it, forward or backward-data.

    y = pool(activation(scale * convolution + z + bias))

A rule gets the consumer, and says whether it took it. A part can be added only while no later part is there.
"""

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node, map_arg

from . import _operators as kinds
from ._activations import activation_of, gradient_of, saved_by
from ._capture import UPSAMPLE
from ._graph import (
    REARRANGEMENTS,
    arguments,
    aten,
    call,
    can_express,
    cast,
    first,
    hint,
    insert,
    inverse,
    is_call,
    is_tensor,
    live,
    permute,
    place_after,
    replace,
    reshape,
    same_region,
    same_shape,
    same_size,
    sizes,
    users_behind_views,
    value,
)
from ._lift import items, leave, per_axis, refusal
from ._operators import absorb, add_call, parts_of, producer, result, set_parts
from ._parameters import can_fold, fold
from ._simplify import PADS

INFERENCE_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
MAX_POOLS = (aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
MAX_POOL_GRADIENTS = (aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default)
AVERAGE_POOLS = (aten.avg_pool2d.default, aten.avg_pool3d.default)
STORE_PARTS = ("scale", "bias", "z", "activation", "pooling", "norm_mode")
# These read their operands from memory, so Inductor would have to store an activation for them.
_READ_MEMORY = (*kinds.CALLS, *PADS, UPSAMPLE, aten.constant_pad_nd.default, aten.mm.default, aten.addmm.default)


def open_convolution(y: Any, consumer: Node, *allowed: str, shared: bool = False) -> Node | None:
    """The convolution that gives y to this consumer alone, unless `shared`, if its store has only allowed parts."""
    node = producer(y, kinds.convolution)
    if node is None or not same_region(node, consumer) or not (shared or len(y.users) == 1):
        return None
    return None if any(part in node.kwargs for part in STORE_PARTS if part not in allowed) else node


def operand_pairs(node: Node) -> Iterator[tuple[Node, Node]]:
    """Both orders of the operands of a plain sum or product, first with the later one that has the result's form."""
    if node.kwargs.get("alpha", 1) == 1 and all(map(is_tensor, node.args)) and len(node.all_input_nodes) == 2:
        a, b = sorted(node.all_input_nodes)
        yield from ((main, other) for main, other in ((b, a), (a, b)) if is_like(main, node))


def is_like(a: Node, b: Node) -> bool:
    return value(a).dtype == value(b).dtype and same_shape(value(a).shape, value(b).shape)


def channel_values(before: Node, operand: Node, like: Node) -> Node | None:
    """The operand as [C] or [N][C], if it is broadcast over the pixels of `like`."""
    full, tensor = value(like).shape, value(operand)
    shape = (1,) * (len(full) - tensor.dim()) + tuple(tensor.shape)
    if len(shape) != len(full) or tensor.dtype != value(like).dtype or tensor.device != value(like).device:
        return None
    if not same_size(shape[1], full[1]) or not all(same_size(size, 1) for size in shape[2:]):
        return None
    return reshape(before, operand, full[1:2] if same_size(shape[0], 1) else full[:2])


def combine(before: Node, target: Any, a: Node | None, b: Node) -> Node:
    """The sum or the product of values for each channel, in float."""
    if a is None:
        return b
    return call(before, target, *(cast(before, node, kinds.statistics_type(value(b))) for node in (a, b)))


def batch_norm_affine(before: Node, a: dict[str, Any], earlier_bias: Node | None) -> tuple[Node, Node]:
    """The scale and the shift that do the work of an inference batch norm and of a bias before it."""
    mean, variance, weight, bias = a["running_mean"], a["running_var"], a["weight"], a["bias"]
    like = value(mean).to(kinds.statistics_type(value(mean)))
    if can_fold(mean, variance, weight, bias, earlier_bias):
        parts = {"mean": mean, "variance": variance, "weight": weight, "bias": bias, "convolution_bias": earlier_bias}
        folded = add_call(before, fold, like, **parts, epsilon=float(a["eps"]))
        return result(folded, "scale"), result(folded, "shift")
    padded = call(before, aten.add.Tensor, cast(before, variance, like.dtype), a["eps"])
    scale = combine(before, aten.mul.Tensor, weight, call(before, aten.rsqrt.default, padded))
    centred = combine(before, aten.add.Tensor, earlier_bias, call(before, aten.neg.default, mean))
    return scale, combine(before, aten.add.Tensor, bias, combine(before, aten.mul.Tensor, centred, scale))


def is_foldable(node: Any) -> bool:
    if not is_call(node, INFERENCE_BATCH_NORM) or list(items(node)) != [0]:
        return False
    a = arguments(node)
    same_precision = kinds.statistics_type(value(a["running_mean"])) == kinds.statistics_type(value(first(node)))
    return same_precision and not isinstance(a["eps"], Node)


def merge_batch_norm(node: Node) -> bool:
    convolution = open_convolution(first(node), node, "scale", "bias")
    if convolution is None or not is_foldable(node):
        leave(node, "it does not directly follow a convolution whose result only it reads")
        return False
    parts = parts_of(convolution)
    scale, shift = batch_norm_affine(node, arguments(node), parts.get("bias"))
    scale = combine(node, aten.mul.Tensor, parts.get("scale"), scale)
    place_after(convolution, scale, shift)
    absorb(convolution, items(node)[0], "batch_norm", scale=scale, bias=shift)
    return True


def _scalings(node: Node) -> Iterator[tuple[Node, Node]]:
    """The convolution that a product scales, with a factor for each channel."""
    for y, other in operand_pairs(node):
        convolution = open_convolution(y, node, "scale", "bias")
        if convolution is not None and (factors := channel_values(node, other, y)) is not None:
            yield convolution, factors
    convolution, factor = open_convolution(node.args[0], node, "scale", "bias"), node.args[1]
    if convolution is not None and isinstance(factor, int | float):
        like = value(node)
        settings = {"dtype": kinds.statistics_type(like), "device": like.device}
        yield convolution, call(node, aten.full.default, sizes(node.graph, like.shape[1:2]), factor, **settings)


def merge_scale(node: Node) -> bool:
    for convolution, factors in _scalings(node):
        scale, bias = (parts_of(convolution).get(name) for name in ("scale", "bias"))
        if scale is None and bias is not None and can_fold(factors, bias):
            like = value(bias).to(kinds.statistics_type(value(bias)))
            folded = add_call(node, fold, like, weight=factors, convolution_bias=bias, epsilon=0.0)
            scale, bias = result(folded, "scale"), result(folded, "shift")
        else:
            scale = combine(node, aten.mul.Tensor, scale, factors)
            bias = bias and combine(node, aten.mul.Tensor, bias, factors)
        place_after(convolution, scale, bias)
        absorb(convolution, node, "scale", scale=scale, bias=bias)
        return True
    return False


def _pass_on_residual(convolution: Node, node: Node, other: Node) -> bool:
    """A convolution whose residual is the plain result of another leaves a second residual to that one."""
    earlier = open_convolution(parts_of(convolution)["z"], node, "scale", "bias")
    if earlier is None or parts_of(convolution)["input"] is result(earlier) or not place_after(earlier, other):
        return False
    set_parts(earlier, "residual", z=other)
    absorb(convolution, node)
    return True


def _has_taps(y: Node) -> bool:
    convolution = producer(y, kinds.convolution)
    if convolution is None or convolution.kwargs.get("transposed"):
        return False
    return any(hint(taps) > 1 for taps in value(parts_of(convolution)["w"]).shape[2:])


def merge_addition(node: Node) -> bool:
    # A residual's load hides behind a long sum, but adds to the time of a 1x1 layer.
    for y, other in sorted(operand_pairs(node), key=lambda pair: not _has_taps(pair[0])):
        convolution = open_convolution(y, node, "scale", "bias", "z")
        if convolution is not None and (shifts := channel_values(node, other, y)) is not None:
            bias = combine(node, aten.add.Tensor, parts_of(convolution).get("bias"), shifts)
            place_after(convolution, bias)
            absorb(convolution, node, "shift", bias=bias)
            return True
        if not is_like(other, y):
            continue
        if convolution is not None and "z" in convolution.kwargs and _pass_on_residual(convolution, node, other):
            return True
        if (convolution := open_convolution(y, node, "scale", "bias", "activation")) is None:
            continue
        if place_after(convolution, other):
            absorb(convolution, node, "residual", z=other, z_last="activation" in convolution.kwargs or None)
            return True
    return False


def merge_activation(node: Node) -> bool:
    activation, y = activation_of(node), first(node)
    convolution = open_convolution(y, node, "scale", "bias", "z", shared=True)
    if activation is None or convolution is None:
        return False
    others = [user for user in y.users if user is not node]
    if others:
        if not any(is_call(user, *_READ_MEMORY) for user in users_behind_views(node)):
            leave(node, "its input is needed too, and Inductor fuses it with what follows")
            return False
        raw = result(convolution, "preactivation")
        for user in others:
            user.replace_input_with(y, raw)
        set_parts(convolution, preactivation=True)
    absorb(convolution, node, activation.name, **activation.parts())
    return True


def merge_activation_gradient(node: Node) -> bool:
    activation, saved = gradient_of(node), saved_by(node)
    convolution = open_convolution(first(node), node, "scale", "bias", "z")
    if activation is None or convolution is None or not is_like(saved, node) or not place_after(convolution, saved):
        return False
    absorb(convolution, node, f"{activation.name}_gradient", saved=saved, **activation.parts())
    return True


def _pooling(node: Node) -> list[int] | None:
    a = arguments(node)
    rank = 2 if "2d" in str(node.target) else 3
    if value(first(node)).dim() != rank + 2 or a.get("divisor_override") is not None:
        return None
    mode = kinds.MAX_POOLING
    if node.target in AVERAGE_POOLS:
        mode = kinds.AVERAGE_WITH_PADDING if a["count_include_pad"] else kinds.AVERAGE_WITHOUT_PADDING
    lists = (a["kernel_size"], a["padding"], a["stride"] or a["kernel_size"], a.get("dilation", 1))
    numbers = [n for numbers in lists for n in per_axis([numbers] if isinstance(numbers, int) else numbers, rank)]
    return [mode, int(a["ceil_mode"]), *numbers] if all(isinstance(number, int) for number in numbers) else None


def merge_pooling(node: Node) -> bool:
    """Pooling goes into the convolution. Max pooling after any other call, or for training, is a call of its own."""
    x, pooling = first(node), _pooling(node)
    results = items(node) if node.target in MAX_POOLS else {0: node}
    if pooling is None or 0 not in results or refusal(node.graph, value(x), value(results[0])):
        return False
    convolution = open_convolution(x, node, "scale", "bias", "z", "activation")
    parts = {} if convolution is None else parts_of(convolution)
    if convolution and len(results) == 1 and not any(map(parts.get, ("transposed", "preactivation", "saved"))):
        absorb(convolution, results[0], "pooling", pooling=pooling)
        return True
    gradients = list(results[1].users) if 1 in results else []
    if node.target in AVERAGE_POOLS or producer(x, name=None) is None:
        return False
    if not all(is_call(gradient, *MAX_POOL_GRADIENTS) for gradient in gradients):
        leave(node, "its indices are read")
        return False
    pool = add_call(node, kinds.max_pool, value(results[0]), x=x, pooling=pooling)
    for gradient in gradients:
        taps = result(pool, "taps")
        backward = add_call(gradient, kinds.max_pool_gradient, value(x), dy=first(gradient), taps=taps, pooling=pooling)
        replace(gradient, result(backward))
    replace(results[0], result(pool))
    return True


def _pooled(gradient: Node) -> Node | None:
    """The maxima whose gradient this spreads, if they are those of an activation of a convolution."""
    a = arguments(gradient)
    x, pool = a["self"], first(a["indices"]) if is_call(a["indices"], operator.getitem) else None
    if pool is None or not is_call(pool, *MAX_POOLS) or first(pool) is not x or not activation_of(x):
        return None
    return items(pool).get(0) if producer(first(x), kinds.convolution) else None


def differentiate_before_unpooling(graph: Graph) -> None:
    """Only a maximum gets a gradient, so the activation's derivative can be taken of the small tensors."""
    for node in live(graph, *MAX_POOL_GRADIENTS):
        x, maxima, users = arguments(node)["self"], _pooled(node), list(node.users)
        if maxima is None or len(users) != 1 or not gradient_of(users[0]) or saved_by(users[0]) is not x:
            continue
        args = map_arg(users[0].args, {node: first(node), x: maxima}.__getitem__)
        assert callable(users[0].target)
        node.update_arg(0, call(node, users[0].target, *args, **users[0].kwargs))
        replace(users[0], node)


def _pull_back(before: Node, operand: Node, views: list[Node]) -> Node | None:
    """Undoes the views, the last of which is listed first, on an operand that is broadcast against their result."""
    for view in views:
        outer, inner, shape = value(view).shape, value(first(view)).shape, tuple(value(operand).shape)
        if len(shape) > len(outer):
            return None
        shape = (1,) * (len(outer) - len(shape)) + tuple(shape)
        if is_call(view, aten.permute.default):
            operand = permute(before, reshape(before, operand, shape), inverse(arguments(view)["dims"]))
        elif same_shape(shape, outer):
            operand = reshape(before, operand, inner)
        elif all(same_size(size, 1) for size in shape[:-1]) and same_size(outer[-1], inner[-1]):
            operand = reshape(before, operand, shape[-1:])
        else:
            return None
    return operand


def hoist_above_views(node: Node) -> Node:
    """Moves a pointwise node before the views of a convolution's result that it reads, and gives the moved node."""
    given: tuple[Any, ...] = node.args
    operands = given[:1] if gradient_of(node) else given
    for operand in sorted((operand for operand in operands if isinstance(operand, Node)), reverse=True):
        views, y = [], operand
        while is_call(y, *REARRANGEMENTS):
            views.append(y)
            y = first(y)
        convolution = open_convolution(y, node, "scale", "bias", "z", "activation", shared=True)
        if not views or convolution is None or not is_like(operand, node):
            continue
        if not all(can_express(node.graph, value(view).shape) for view in views):
            continue
        if not activation_of(node) and len(list(users_behind_views(y))) > 1:
            continue
        args = [y if arg is operand else _pull_back(node, arg, views) if is_tensor(arg) else arg for arg in given]
        if any(new is None for new in args):
            continue
        assert callable(node.target)
        moved = viewed = insert(node, node.target, args, dict(node.kwargs), value(y))
        for view in reversed(views):
            assert callable(view.target)
            viewed = insert(node, view.target, (viewed, *view.args[1:]), {}, value(view))
        replace(node, viewed)
        return moved
    return node
