"""Rewrites Dynamo's graph, before autograd breaks some layers into pieces that are hard to recognise."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ._graph import is_call, same_size


# No compiled graph calls these four operators: a convolution takes each in, or Inductor gets its function.
def upsample(x: Tensor, factors: Sequence[int]) -> Tensor:
    for axis, factor in enumerate(factors, 2):
        x = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], factor, *x.shape[axis + 1 :]).flatten(axis, axis + 1)
    return x.clone()


def upsample_backward(dy: Tensor, factors: Sequence[int]) -> Tensor:
    axes = [size for whole, factor in zip(dy.shape[2:], factors, strict=True) for size in (whole // factor, factor)]
    return dy.reshape(*dy.shape[:2], *axes).sum(list(range(3, 2 + len(axes), 2)), dtype=dy.dtype)


def circular_pad(x: Tensor, padding: Sequence[int]) -> Tensor:
    for axis, before, after in zip(range(-1, -x.dim(), -1), padding[::2], padding[1::2], strict=False):
        x = torch.cat([x.narrow(axis, x.size(axis) - before, before), x, x.narrow(axis, 0, after)], axis)
    return x


def circular_pad_backward(dy: Tensor, padding: Sequence[int]) -> Tensor:
    for axis, before, after in zip(range(-1, -dy.dim(), -1), padding[::2], padding[1::2], strict=False):
        size = dy.size(axis) - before - after
        front, middle, back = dy.split([before, size, after], axis)
        inner = [0, 0] * (-1 - axis)
        dy = middle + F.pad(front, [*inner, size - before, 0]) + F.pad(back, [*inner, 0, size - after])
    return dy


def _define(function: Any, adjoint: Any) -> Any:
    """Both functions are linear, so each is the other's gradient."""

    def laid_out_as_input(x: Tensor, numbers: Sequence[int]) -> Tensor:
        layout = torch._prims_common.suggest_memory_format(x) if function is upsample else torch.contiguous_format
        y: Tensor = function(x, numbers).contiguous(memory_format=layout)
        return y

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.numbers = inputs[1]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return getattr(torch.ops.convprim, adjoint.__name__)(gradient, ctx.numbers), None

    name, schema = f"convprim::{function.__name__}", "(Tensor x, int[] numbers) -> Tensor"
    definition = torch.library.custom_op(name, laid_out_as_input, mutates_args=(), schema=schema)
    definition.register_fake(laid_out_as_input)
    definition.register_autograd(backward, setup_context=save)
    overload = getattr(torch.ops.convprim, function.__name__).default
    DECOMPOSITIONS[overload] = laid_out_as_input
    return overload


DECOMPOSITIONS: dict[Any, Any] = {}
UPSAMPLE, UPSAMPLE_BACKWARD = _define(upsample, upsample_backward), _define(upsample_backward, upsample)
CIRCULAR_PAD = _define(circular_pad, circular_pad_backward)
CIRCULAR_PAD_BACKWARD = _define(circular_pad_backward, circular_pad)


def _example(node: Any) -> Tensor | None:
    example = node.meta.get("example_value") if isinstance(node, Node) else None
    return example if type(example) is FakeTensor and example.is_floating_point() and example.dim() >= 3 else None


def _bind(node: Node, *names: str) -> dict[str, Any]:
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _whole_factors(node: Node) -> list[int] | None:
    a = _bind(node, "input", "size", "scale_factor", "mode")
    x, y = _example(a["input"]), _example(node)
    if x is None or y is None or a.get("mode", "nearest") not in ("nearest", "nearest-exact"):
        return None
    # A scale of 2.1 may double a small size too, but it picks other pixels.
    scales = a.get("scale_factor") or 1
    if not all(
        isinstance(s, int | float) and s % 1 == 0 for s in (scales if isinstance(scales, Sequence) else [scales])
    ):
        return None
    pairs = zip(x.shape[2:], y.shape[2:], strict=True)
    factors = [next((f for f in range(1, 17) if same_size(small * f, large)), 0) for small, large in pairs]
    return factors if all(factors) else None


def _substitute(node: Node) -> tuple[Any, ...] | None:
    """The function and the arguments that compute the same in a form that the backend knows."""
    if node.target is F.interpolate and (factors := _whole_factors(node)):
        return UPSAMPLE, _bind(node, "input")["input"], factors
    if node.target in (F.pad, torch._C._nn.pad):
        a = _bind(node, "input", "pad", "mode")
        if a.get("mode") == "circular" and all(isinstance(size, int) and size >= 0 for size in a["pad"]):
            return CIRCULAR_PAD, a["input"], list(a["pad"])
    if node.target is F.instance_norm:
        a = _bind(node, "input", "running_mean", "running_var", "weight", "bias", "use_input_stats", "momentum", "eps")
        x = _example(a["input"])
        if x is not None and isinstance(x.size(1), int) and a.get("running_mean") is a.get("running_var") is None:
            return torch.group_norm, a["input"], x.size(1), a.get("weight"), a.get("bias"), a.get("eps", 1e-5)
    if node.target is operator.mul and len(node.prev.users) == 1 and node.prev.args:
        gate, gated = node.prev, node.prev.args[0]
        is_gate = is_call(gate, torch.sigmoid, F.sigmoid) or (gate.op, gate.target) == ("call_method", "sigmoid")
        if is_gate and node.args in ((gated, gate), (gate, gated)):
            return F.silu, gated
    return None


_CATS = (torch.cat, torch.concat, torch.concatenate)
# These change no image that they are given, and keep no hook on it.
_READERS = (*_CATS, torch.conv1d, torch.conv2d, torch.conv3d, F.batch_norm, F.group_norm)


def _channel_pieces(node: Node) -> tuple[Node, ...]:
    a = _bind(node, "tensors", "dim")
    whole, pieces = _example(node), a.get("tensors")
    if not is_call(node, *_CATS) or whole is None or a.keys() != {"tensors", "dim"} or a["dim"] != 1:
        return ()
    if not isinstance(pieces, Sequence) or any(getattr(_example(p), "dtype", None) != whole.dtype for p in pieces):
        return ()
    return tuple(pieces)


def _can_stand_for(inner: Node, pieces: tuple[Node, ...], place: Node) -> bool:
    """Whether an earlier concatenation still has the values of these pieces there, and passes gradients to them."""
    whole, *tensors = (node.meta["example_value"] for node in (inner, *pieces))
    if whole.requires_grad != any(tensor.requires_grad for tensor in tensors):
        return False
    storages = {tensor.untyped_storage() for tensor in tensors}
    node = inner.next
    while node is not place:
        operands = tree_leaves([operand.meta.get("example_value") for operand in node.all_input_nodes])
        images = (t for t in operands if isinstance(t, Tensor) and t.layout == torch.strided)
        if not is_call(node, *_READERS) and any(image.untyped_storage() in storages for image in images):
            return False
        node = node.next
    return all(is_call(user, *_READERS) for user in inner.users)


def _nest_concatenations(graph: fx.Graph) -> None:
    """cat(a, b, c) becomes cat(cat(a, b), c) where the inner one exists. Their gradients then add up in a chain."""
    earlier: dict[tuple[Node, ...], Node] = {}
    for node in graph.nodes:
        pieces = _channel_pieces(node)
        if (inner := earlier.get(pieces[:-1])) and _can_stand_for(inner, pieces[:-1], node):
            node.args, node.kwargs = ([inner, pieces[-1]], 1), {}
        if len(pieces) > 1:
            earlier[pieces] = node


def _nodes(module: fx.GraphModule) -> list[Node]:
    return [node for inner in module.modules() if isinstance(inner, fx.GraphModule) for node in inner.graph.nodes]


def may_convolve(module: fx.GraphModule) -> bool:
    """Dynamo inlines modules, but for a few, such as those of TorchScript."""
    calls = (node for node in _nodes(module) if node.op in ("call_function", "call_module"))
    names = ("conv1d", "conv2d", "conv3d", "conv_transpose", "convolution")
    return any(node.op == "call_module" or any(name in str(node.target) for name in names) for node in calls)


def capture(module: fx.GraphModule) -> None:
    nodes = _nodes(module)
    # The operators above have no rules for torch.func's transforms or for forward-mode gradients.
    transforms = ("functorch", "forward_ad")
    if any(name in str(getattr(node.target, "__module__", "")) for node in nodes for name in transforms):
        return
    for node in nodes:
        example = _example(node)
        if node.op != "call_function" or example is None or (substitute := _substitute(node)) is None:
            continue
        with node.graph.inserting_before(node):
            inner = node.graph.call_function(substitute[0], substitute[1:])
        inner.meta = dict(node.meta)
        # Autocast may have given the original another type than the substitute has.
        node.op, node.target, node.args, node.kwargs = "call_method", "to", (inner, example.dtype), {}
    for inner_module in module.modules():
        if isinstance(inner_module, fx.GraphModule):
            _nest_concatenations(inner_module.graph)
            inner_module.recompile()
