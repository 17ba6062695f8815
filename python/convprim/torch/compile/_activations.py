"""Which ATen nodes are the library's activations, or their gradients."""

from typing import Any, NamedTuple

from torch.fx import Graph, Node

from ._graph import arguments, aten, first, is_call, live, prune, same_region, value

# In the order of convprimActivationMode_t.
NAMES = (
    *("identity", "relu", "leaky_relu", "clipped_relu", "sigmoid", "tanh", "elu", "silu", "gelu", "gelu_tanh"),
    *("hardsigmoid", "hardswish", "mish"),
)
# Those that the tuned kernels have inline.
COMMON = {"relu", "leaky_relu", "clipped_relu", "silu", "gelu", "hardswish"}
_PLAIN = ("relu", "sigmoid", "tanh", "silu", "hardsigmoid", "hardswish", "mish")
FORWARD = {getattr(aten, name).default: name for name in (*_PLAIN, "leaky_relu", "hardtanh", "elu", "gelu")}
# The gradients of sigmoid and tanh are not here: ATen computes them from the output, and the library from the input.
BACKWARD = {
    getattr(aten, f"{name}_backward").default: name
    for name in ("threshold", "silu", "hardsigmoid", "hardswish", "mish", "leaky_relu", "hardtanh", "elu", "gelu")
}


class Activation(NamedTuple):
    name: str
    parameter: float = 0.0

    def parts(self, prefix: str = "") -> dict[str, Any]:
        return {f"{prefix}activation": NAMES.index(self.name), f"{prefix}parameter": self.parameter}

    def output_serves_gradient(self) -> bool:
        return self.name in ("relu", "clipped_relu") or (self.name == "leaky_relu" and self.parameter > 0)


def _identify(name: str, a: dict[str, Any]) -> Activation | None:
    if any(isinstance(a.get(key), Node) for key in ("negative_slope", "max_val", "alpha")):
        return None
    if name == "threshold":
        return Activation("relu") if a["threshold"] == 0 else None
    if name == "leaky_relu":
        return Activation(name, float(a["negative_slope"]))
    if name == "hardtanh":
        return Activation("clipped_relu", float(a["max_val"])) if a["min_val"] == 0 < a["max_val"] else None
    if name == "elu":
        is_plain = a["scale"] == 1 and a["input_scale"] == 1 and not a.get("is_result")
        return Activation(name, float(a["alpha"])) if is_plain else None
    if name == "gelu":
        return Activation("gelu_tanh" if a["approximate"] == "tanh" else name)
    return Activation(name)


def activation_of(node: Any) -> Activation | None:
    """The node's first argument is the input."""
    if not is_call(node, *FORWARD) or value(node).dtype != value(first(node)).dtype:
        return None
    return _identify(FORWARD[node.target], arguments(node))


def gradient_of(node: Any) -> Activation | None:
    """The node's arguments are dy, and then the activation's input or, where that serves, its output."""
    if not is_call(node, *BACKWARD) or not value(first(node)).dtype == value(saved_by(node)).dtype == value(node).dtype:
        return None
    return _identify(BACKWARD[node.target], arguments(node))


def saved_by(gradient: Node) -> Node:
    saved = gradient.args[-1 if gradient.target is aten.elu_backward.default else 1]
    assert isinstance(saved, Node)
    return saved


def save_outputs(graph: Graph) -> None:
    """Lets gradients read an activation's output, which the next layer keeps anyway, where it serves as the input."""
    for node in live(graph, *BACKWARD):
        activation, saved = gradient_of(node), saved_by(node)
        if activation is None or not activation.output_serves_gradient() or activation_of(saved) == activation:
            continue
        for user in saved.users:
            if activation_of(user) == activation and user < node and same_region(user, saved):
                node.update_arg(1, user)
                prune(saved)
                break
