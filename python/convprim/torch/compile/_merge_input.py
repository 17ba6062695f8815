"""Rules that move a node into the load of the convolution after it, and its gradient into backward-data.

x' = pad(upsample(activation(scale * x + shift)))
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from . import _operators as kinds
from ._activations import activation_of
from ._capture import UPSAMPLE, UPSAMPLE_BACKWARD
from ._concatenation import is_in_memory
from ._graph import arguments, aten, can_be_read_later, first, is_call, same_region, value
from ._lift import refusal
from ._merge_output import batch_norm_affine, channel_values, is_foldable, open_convolution, operand_pairs
from ._operators import Geometry, absorb, parts_of, set_parts
from ._simplify import PAD_GRADIENTS, PADS

GRADIENTS = (aten.constant_pad_nd.default, *PAD_GRADIENTS, UPSAMPLE_BACKWARD)


def _padded(geometry: Geometry, mode: int, padding: Sequence[Any]) -> Geometry | None:
    """`padding` is in PyTorch's order, from the last axis to the first."""
    rank = len(geometry.before)
    if not all(isinstance(size, int) and size >= 0 for size in padding) or any(padding[2 * rank :]):
        return None
    is_padded = any(geometry.before) or any(geometry.after)
    if max(geometry.upsampling) > 1 or (is_padded and not mode == geometry.padding_mode == kinds.ZEROS):
        return None
    padding = [*padding, *[0] * 2 * rank][: 2 * rank]
    before = tuple(a + b for a, b in zip(geometry.before, padding[-2::-2], strict=True))
    after = tuple(a + b for a, b in zip(geometry.after, padding[::-2], strict=True))
    return dataclasses.replace(geometry, padding_mode=mode, before=before, after=after)


def _with(geometry: Geometry, node: Node, is_gradient: bool) -> Geometry | None:
    """The geometry that does the work of a padding or upsampling too, or that of its gradient."""
    numbers: Any = node.args[-1] if node.args else None
    modes = PAD_GRADIENTS if is_gradient else PADS
    if is_call(node, UPSAMPLE_BACKWARD if is_gradient else UPSAMPLE):
        factors = tuple(a * b for a, b in zip(geometry.upsampling, numbers, strict=True))
        return dataclasses.replace(geometry, upsampling=factors)
    if is_call(node, *modes):
        return _padded(geometry, modes[node.target], numbers)
    if is_call(node, aten.constant_pad_nd.default):
        a = arguments(node)
        if a["value"] == 0 and all(isinstance(size, int) for size in a["pad"]):
            return _padded(geometry, kinds.ZEROS, [-size if is_gradient else size for size in a["pad"]])
    return None


def _name(node: Node) -> str:
    return "upsampling" if is_call(node, UPSAMPLE, UPSAMPLE_BACKWARD) else "padding"


def merge_geometry(node: Node) -> None:
    """For the forward pass and backward-filter."""
    operand = "input" if node.target is kinds.convolution else "x"
    while not node.kwargs.get("transposed"):
        parts = parts_of(node)
        geometry = _with(parts["geometry"], parts[operand], is_gradient=False)
        if geometry is None:
            break
        source = first(parts[operand])
        if refusal(node.graph, value(source)) or not can_be_read_later(source):
            break
        set_parts(node, _name(parts[operand]), geometry=geometry, **{operand: source})


def merge_geometry_gradient(node: Node) -> bool:
    convolution = open_convolution(first(node), node)
    if convolution is None or not convolution.kwargs["transposed"] or refusal(node.graph, value(node)):
        return False
    geometry = _with(parts_of(convolution)["geometry"], node, is_gradient=True)
    if geometry is not None:
        absorb(convolution, node, _name(node), geometry=geometry)
    return geometry is not None


def merge_pointwise_input(node: Node) -> None:
    """Only where the source lies in memory already. Otherwise Inductor does this work as it stores the source."""

    def is_private(operand: Node) -> bool:
        return len(operand.users) == 1 and same_region(operand, node)

    x = parts_of(node)["input"]
    if any(x is part or name.startswith("input_") for name, part in node.kwargs.items() if name != "input"):
        return
    took: list[str] = []
    parts: dict[str, Any] = {}
    if (activation := activation_of(x)) and is_private(x):
        took, parts, x = [activation.name], activation.parts("input_"), first(x)
    if is_private(x) and x.args and is_foldable(x.args[0]) and is_in_memory(first(first(x))):
        parts["input_scale"], parts["input_shift"] = batch_norm_affine(node, arguments(first(x)), None)
        took, x = [*took, "batch_norm"], first(first(x))
    elif is_private(x) and is_call(x, aten.mul.Tensor):
        for source, other in operand_pairs(x):
            if is_in_memory(source) and (factors := channel_values(node, other, source)) is not None:
                took, parts["input_scale"], x = [*took, "scale"], factors, source
                break
    if took and is_in_memory(x):
        set_parts(node, *(f"input_{name}" for name in took), input=x, **parts)
