"""Rules that leave a norm or an activation to the loads of the layer after it, so that its result is never stored.

The forward pass and backward-filter each apply it again. That pays only on the kernels that `_kernels` names.
"""

from typing import Any

from torch.fx import Node

from . import _kernels
from . import _operators as kinds
from ._activations import COMMON, NAMES
from ._chain import second_of_line
from ._graph import can_be_read_later, is_call, replace, same_region, value
from ._operators import find_result, parts_of, result, set_parts
from ._parameters import fold_statistics

_INPUT_PARTS = ("input_scale", "input_shift", "input_activation")
_OPERANDS: dict[object, str] = {kinds.convolution: "input", kinds.filter_gradient: "x"}


def _reads_as(user: Node, y: Node) -> list[str]:
    return [name for name, part in user.kwargs.items() if part is y]


def _loads(user: Node, y: Node) -> bool:
    is_loaded = is_call(user, *_OPERANDS) and _reads_as(user, y) == [_OPERANDS[user.target]]
    return is_loaded and not any(part in user.kwargs for part in _INPUT_PARTS)


def _is_one_layer(users: list[Node], y: Node, source: Node) -> bool:
    """Whether they are a forward pass that gains, and perhaps its backward-filter."""
    forwards = [user for user in users if is_call(user, kinds.convolution)]
    if len(forwards) != 1 or not all(_loads(user, y) for user in users) or not same_region(forwards[0], source):
        return False
    return not forwards[0].kwargs["transposed"] and _kernels.transforms_as_it_loads(forwards[0])


def _starts_line(users: list[Node], y: Node, source: Node) -> bool:
    """Whether they are just the first layer of a 1-D chain. Its second may yet lose a preactivation in this way."""
    if len(users) != 1 or not is_call(users[0], kinds.convolution) or not _loads(users[0], y):
        return False
    is_relu = NAMES[parts_of(source).get("activation", 0)].endswith("relu")
    return is_relu and same_region(users[0], source) and second_of_line(users[0], "preactivation") is not None


def _activation(node: Node) -> tuple[list[str], dict[str, Any]]:
    parts = parts_of(node)
    names = [NAMES[parts["activation"]]] if "activation" in parts else []
    return names, {"input_activation": parts.get("activation"), "input_parameter": parts.get("parameter")}


def _rewire(users: list[Node], source: Node, took: list[str], parts: dict[str, Any]) -> None:
    for user in users:
        set_parts(user, *(f"input_{name}" for name in took), **parts, **{_OPERANDS[user.target]: source})


def merge_norm(node: Node) -> None:
    """For a batch norm whose statistics the layer before it has found."""
    parts, y = parts_of(node), find_result(node, "y")
    took, activation = _activation(node)
    if y is None or parts["norm_mode"] != kinds.BATCH_NORM or "z" in parts or "mean" not in parts:
        return
    if not isinstance(value(y).size(1), int):
        return
    users = list(y.users)
    if set(took) <= COMMON and can_be_read_later(parts["x"]) and _is_one_layer(users, y, node):
        scale, shift = fold_statistics(node, parts)
        _rewire(users, parts["x"], [*took, "batch_norm"], activation | {"input_scale": scale, "input_shift": shift})


def merge_activation(node: Node) -> None:
    """For a convolution that stores both its activation's input and its output."""
    parts, y = parts_of(node), find_result(node, "y")
    took, activation = _activation(node)
    if y is None or not parts.get("preactivation") or {"z_last", "norm_mode", "pooling"} & parts.keys():
        return

    def differentiates(user: Node) -> bool:
        is_same = all(user.kwargs.get(name) == parts.get(name) for name in ("activation", "parameter"))
        return is_call(user, kinds.convolution) and _reads_as(user, y) == ["saved"] and is_same

    users = [user for user in y.users if not differentiates(user)]
    if set(took) <= COMMON and (_is_one_layer(users, y, node) or _starts_line(users, y, node)):
        raw = result(node, "preactivation")
        _rewire(users, raw, took, activation)
        set_parts(node, activation=None, parameter=None, preactivation=None)
        node.meta["took"].remove(*took)
        replace(raw, result(node))
