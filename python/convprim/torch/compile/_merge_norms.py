"""Rules for norms that compute statistics, and for the gradients of parameters.

A norm is statistics, which go into the convolution before it, and then one pass with the residual and the activation.
Its gradient is two sums, which go into the backward-data before it, and then one pass with the skip's gradient.
"""

from torch.fx import Node

from . import _kernels
from . import _operators as kinds
from ._activations import activation_of, gradient_of, saved_by
from ._graph import cast, first, is_call, place_after, replace, same_region, value
from ._merge_output import is_like, open_convolution, operand_pairs
from ._operators import absorb, find_result, parts_of, producer, result, set_parts
from ._simplify import is_widening

_SETTINGS = ("norm_mode", "groups", "epsilon")


def _gradients_of(norm: Node) -> list[Node]:
    mean = parts_of(norm).get("mean") or find_result(norm, "mean")
    return [user for user in mean.users if is_call(user, kinds.norm_gradient)] if mean else []


def merge_statistics(node: Node) -> bool:
    parts = parts_of(node)
    convolution = open_convolution(parts["x"], node, "scale", "bias", "z", "activation", shared=True)
    if convolution is None or parts["norm_mode"] == kinds.LAYER_NORM or "saved" in convolution.kwargs:
        return False
    set_parts(convolution, "statistics", **{name: parts[name] for name in _SETTINGS})
    for name in ("mean", "variance"):
        new = result(convolution, name, kinds.statistics(value(node), parts["norm_mode"], parts["groups"]))
        set_parts(node, **{name: new})
        if (old := find_result(node, name)) is not None:
            replace(old, new)
    return True


def merge_residual(node: Node) -> bool:
    """Adds the residual to a norm, or the gradient of a skip connection to a norm's gradient."""
    for y, other in operand_pairs(node):
        norm = producer(y, kinds.norm, kinds.norm_gradient)
        if norm is None or len(y.users) > 1 or not same_region(norm, node) or not is_like(other, y):
            continue
        part, closed = ("z", "activation") if norm.target is kinds.norm else ("skip", "skip")
        if part not in norm.kwargs and closed not in norm.kwargs and place_after(norm, other):
            absorb(norm, node, "residual", **{part: other})
            return True
    return False


def merge_activation(node: Node) -> bool:
    """The norm's gradient takes the activation's too, and computes its input again, so that is never stored."""
    activation, y = activation_of(node), first(node)
    norm = producer(y, kinds.norm)
    if activation is None or norm is None or "activation" in norm.kwargs or not same_region(norm, node):
        return False
    merged = {node}
    backwards = [
        backward
        for backward in _gradients_of(norm)
        if gradient_of(dz := parts_of(backward)["dy"]) == activation and saved_by(dz) in (y, node)
    ]
    merged.update(parts_of(backward)["dy"] for backward in backwards)
    if not merged.issuperset(y.users):
        return False
    saved = parts_of(norm).get("z")
    if saved is not None and activation.output_serves_gradient():
        saved = node
    for backward in backwards:
        dz = parts_of(backward)["dy"]
        # It reads only what the forward pass made, besides dy, so it can run before dz's other users.
        if any(user is not backward and user < backward for user in dz.users):
            for moved in (backward, *backward.users):
                dz.prepend(moved)
        set_parts(backward, f"{activation.name}_gradient", dy=first(dz), saved=saved, **activation.parts())
        if not dz._erased:
            replace(dz, result(backward, "dz"))
    absorb(norm, node, activation.name, **activation.parts())
    return True


def move_sums(node: Node, convolution: Node, **instead: Node) -> bool:
    """Has a backward-data take the activation's derivative and find the sums for a norm's gradient."""
    parts = parts_of(node) | instead
    moved = {name: parts.get(name) for name in (*_SETTINGS, "mean", "variance", "activation", "parameter", "saved")}
    moved |= {"norm_input": parts["x"], "norm_weight": parts.get("weight"), "norm_bias": parts.get("bias")}
    if not place_after(convolution, *moved.values()):
        return False
    set_parts(convolution, *node.meta["took"], "norm_sums", **moved)
    node.meta["took"] = []
    sums = result(convolution, "sums", kinds.sums(value(convolution), parts_of(node)["norm_mode"]))
    set_parts(node, sums=sums, activation=None, parameter=None, saved=None)
    return True


def merge_sums(node: Node) -> bool:
    parts = parts_of(node)
    dy, has_activation = parts["dy"], "activation" in parts
    convolution = open_convolution(dy, node, "scale", "bias", "z", shared=not has_activation)
    if convolution is None or parts["norm_mode"] == kinds.LAYER_NORM:
        return False
    if has_activation and find_result(node, "dz") is None and not _kernels.finds_sums_as_it_stores(convolution):
        return False  # the norm's own gradient never stores dz
    if not move_sums(node, convolution):
        return False
    if (dz := find_result(node, "dz")) is not None:
        replace(dz, dy)
    return True


def widen_gradient(node: Node) -> None:
    """Under autocast the gradient of a filter or a bias is written as float, which saves a cast and a rounding."""
    y = result(node)
    if len(y.users) == 1 and is_widening(user := next(iter(y.users))):
        absorb(node, user, as_float=True)


def _merge_into_norm(node: Node) -> bool:
    norm = producer(parts_of(node)["dy"], kinds.norm_gradient)
    if norm is None:
        return False
    weight, bias = (value(part) if (part := parts_of(norm).get(name)) else None for name in ("weight", "bias"))
    like = kinds.parameter_vector(value(norm), weight, bias)
    if like.element_size() < value(node).element_size():
        return False
    norm.meta["took"].append("bias_gradient")
    replace(result(node), cast(node, result(norm, "dx_sum", like), value(node).dtype))
    return True


def merge_bias_gradient(node: Node) -> None:
    """It goes into the norm's gradient that writes dy, or else into the backward-filter pass that reads it."""
    dy = parts_of(node)["dy"]
    if _merge_into_norm(node) or producer(dy, name=None) is None:
        return
    for user in dy.users:
        reads_dy = is_call(user, kinds.filter_gradient) and user.kwargs["dy"] is dy and user < node
        if reads_dy and value(user).dtype == value(node).dtype and same_region(user, node):
            user.meta["took"].append("bias_gradient")
            return replace(result(node), result(user, "dbias", value(node)))
    return None
