"""Trains a batch norm and its activation after the max pooling that follows them, where the tensor is smaller.

Both keep the order of a channel's values if the norm's weight is not negative. So the convolution multiplies each
channel by its weight's sign, and the norm takes the weight's magnitude. Only maxima get a gradient, so the two sums of
the norm's gradient are those of the small tensors too. Its last pass keeps the signed weight, which undoes the sign.
"""

import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from . import _kernels
from . import _operators as kinds
from ._activations import NAMES, Activation
from ._graph import aten, call, cast, is_call, live, replace, same_region, value
from ._merge_norms import move_sums
from ._merge_output import combine, open_convolution
from ._operators import add_call, find_result, parts_of, producer, result, set_parts


def sign_and_magnitude(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return torch.where(weight < 0, -1, 1).to(dtype), weight.abs()


FORMULAS: tuple[Callable[..., tuple[Tensor, ...]], ...] = (sign_and_magnitude,)


def _only_user(node: Node | None, kind: Callable[..., kinds.Results]) -> Node | None:
    users = [] if node is None else list(node.users)
    return users[0] if len(users) == 1 and is_call(users[0], kind) else None


def _keeps_order(norm: Node) -> bool:
    parts = parts_of(norm)
    activation = Activation(NAMES[parts.get("activation", 0)], parts.get("parameter", 0.0))
    is_rising = activation.name == "identity" or activation.output_serves_gradient()
    return is_rising and parts["norm_mode"] == kinds.BATCH_NORM and "weight" in parts and "z" not in parts


def _backward_calls(convolution: Node, norm: Node, pool: Node) -> tuple[Node, Node, Node] | None:
    """A backward-data that can find the norm's sums, and the gradients of the pooling and of the norm after it."""
    unpool = _only_user(find_result(pool, "taps"), kinds.max_pool_gradient)
    gradient = unpool and _only_user(find_result(unpool, "y"), kinds.norm_gradient)
    if unpool is None or gradient is None or set(result(convolution).users) != {norm, gradient}:
        return None
    if gradient.kwargs["dy"] is not result(unpool) or "saved" in gradient.kwargs or find_result(gradient, "dz"):
        return None
    backward_data = open_convolution(unpool.kwargs["dy"], unpool, "scale", "bias", "z")
    if backward_data is None or backward_data < pool or not _kernels.finds_sums_as_it_stores(backward_data):
        return None
    return backward_data, unpool, gradient


def _restore_sign(node: Node, sign: Node, *keepers: Node) -> None:
    """Gives the users of a vector, but for the keepers, the value that it had before the channels got their signs."""
    users = [user for user in node.users if user not in keepers]
    if users:
        restored = cast(min(users), combine(min(users), aten.mul.Tensor, sign, node), value(node).dtype)
        for user in users:
            user.replace_input_with(node, restored)


def _pool_first(pool: Node) -> None:
    norm = producer(parts_of(pool)["x"], kinds.norm)
    convolution = norm and producer(parts_of(norm)["x"], kinds.convolution)
    if norm is None or convolution is None or len(result(norm).users) > 1 or not _keeps_order(norm):
        return
    parts, bias = parts_of(norm), parts_of(convolution).get("bias")
    has_other_parts = {"scale", "z", "activation"} & convolution.kwargs.keys() or (bias and value(bias).dim() > 1)
    if has_other_parts or producer(parts.get("mean"), name="mean") is not convolution:
        return
    if not (parts["weight"] < convolution and same_region(norm, pool) and _kernels.gains_from_pooling_first(pool)):
        return
    if (calls := _backward_calls(convolution, norm, pool)) is None:
        return
    backward_data, unpool, gradient = calls

    both = call(convolution, sign_and_magnitude, parts["weight"], kinds.statistics_type(value(convolution)))
    both.meta["left_because"] = "it works on the norm's weight alone"
    sign, magnitude = (call(convolution, operator.getitem, both, index) for index in range(2))
    set_parts(convolution, "sign", scale=sign, bias=bias and combine(convolution, aten.mul.Tensor, sign, bias))
    _restore_sign(parts["mean"], sign, norm, gradient)

    early = add_call(pool, kinds.max_pool, value(pool), **parts_of(pool) | {"x": parts["x"]})
    small = {"x": result(early), "weight": magnitude}
    late = add_call(pool, kinds.norm, value(pool), **parts | small)
    late.meta["took"] = norm.meta["took"]
    set_parts(unpool, taps=result(early, "taps", value(result(pool, "taps"))))
    replace(result(pool), result(late))

    move_sums(gradient, backward_data, **small)
    if (dweight := find_result(gradient, "dweight")) is not None:
        _restore_sign(dweight, sign)


def pool_before_norms(graph: Graph) -> None:
    for node in live(graph, kinds.max_pool):
        _pool_first(node)
