"""The backend: Inductor, with one pass over the joint graph of the forward and the backward pass.

Inductor would break norms and activations into arithmetic before any pass sees them. So its decompositions of the
operators that the rules match are withheld, and applied after the rules to the nodes that are left.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, Node

from .. import _quantized_operators
from . import (
    _activations,
    _capture,
    _chain,
    _concatenation,
    _emit,
    _expansion,
    _layout,
    _lift,
    _merge_input,
    _merge_loads,
    _merge_norms,
    _merge_output,
    _merge_shortcut,
    _parameters,
    _pool_first,
    _quantize,
)
from . import _operators as kinds
from ._graph import aten, live, tracing
from ._in_place import write_in_place
from ._simplify import PAD_GRADIENTS, PADS, cancel_casts, drop_copies, drop_scatters

WITHHELD = {
    *_lift.CONVOLUTIONS,
    *_lift.NORMS,
    *_lift.NORM_GRADIENTS,
    *_activations.FORWARD,
    *_activations.BACKWARD,
    *_capture.DECOMPOSITIONS,
    *_quantized_operators.DECOMPOSITIONS,
    *PADS,
    *PAD_GRADIENTS,
    *_merge_output.MAX_POOLS,
    *_merge_output.MAX_POOL_GRADIENTS,
    *_merge_output.AVERAGE_POOLS,
    _merge_output.INFERENCE_BATCH_NORM,
}
_POINTWISE = (*_activations.FORWARD, *_activations.BACKWARD, aten.add.Tensor, aten.mul.Tensor)
# For the targets of a consumer, the rules that may take it, in the order in which they are tried.
_RULES: list[tuple[Sequence[Any], Callable[[Node], bool]]] = [
    ([_merge_output.INFERENCE_BATCH_NORM], _merge_output.merge_batch_norm),
    ([aten.mul.Tensor], _merge_output.merge_scale),
    ([aten.add.Tensor], _merge_norms.merge_residual),
    ([aten.add.Tensor], _merge_output.merge_addition),
    (list(_activations.FORWARD), _merge_output.merge_activation),
    (list(_activations.FORWARD), _merge_norms.merge_activation),
    (list(_activations.BACKWARD), _merge_output.merge_activation_gradient),
    ([*_merge_output.MAX_POOLS, *_merge_output.AVERAGE_POOLS], _merge_output.merge_pooling),
    ([kinds.norm], _merge_norms.merge_statistics),
    ([kinds.norm_gradient], _merge_norms.merge_sums),
]


def _fuse(graph: Graph) -> None:
    drop_copies(graph)
    cancel_casts(graph)
    _lift.lift_convolutions(graph)
    _lift.lift_norms(graph)
    cancel_casts(graph)
    drop_copies(graph)
    _activations.save_outputs(graph)
    _lift.lift_linear_layers(graph)
    _expansion.fold_norms(graph)
    _merge_output.differentiate_before_unpooling(graph)

    for node in live(graph, kinds.convolution, kinds.filter_gradient):
        _merge_input.merge_geometry(node)
    for node in live(graph, *_merge_input.GRADIENTS):
        _merge_input.merge_geometry_gradient(node)
    for node in live(graph):
        if node.target in _POINTWISE:
            node = _merge_output.hoist_above_views(node)
        for targets, rule in _RULES:
            if node.target in targets and rule(node):
                break
    _pool_first.pool_before_norms(graph)
    _lift.lift_weight_gradients(graph)
    for node in live(graph, kinds.convolution):
        _merge_loads.merge_activation(node)
    for node in live(graph, kinds.norm):
        _merge_loads.merge_norm(node)
    _quantize.quantize_layers(graph)
    _lift.lift_pixel_means(graph)
    for node in live(graph, kinds.convolution):
        _merge_input.merge_pointwise_input(node)
    for node in live(graph, kinds.filter_gradient, kinds.bias_gradient):
        _merge_norms.widen_gradient(node)
    for node in live(graph, kinds.bias_gradient):
        _merge_norms.merge_bias_gradient(node)

    _concatenation.simplify_concatenations(graph)
    _merge_shortcut.merge_shortcuts(graph)
    _parameters.fold_batch_norms(graph)
    _parameters.update_running_statistics(graph)
    _parameters.count_batches(graph)
    _parameters.pack_filters(graph)
    _chain.join_chains(graph)
    _emit.emit_calls(graph)


def decompositions() -> dict[Any, Any]:
    return {target: function for target, function in select_decomp_table().items() if target not in WITHHELD}


def rewrite(graph: Graph) -> None:
    """Takes a graph that was traced with `decompositions()`."""
    table = select_decomp_table() | _capture.DECOMPOSITIONS | _quantized_operators.DECOMPOSITIONS
    with tracing(graph):
        if any(live(graph, *_lift.CONVOLUTIONS)):
            _quantize.take_calibrations(graph)
            drop_scatters(graph)
            _layout.pin_strides(graph, WITHHELD)
            _fuse(graph)
            _emit.decompose(graph, {*WITHHELD & table.keys(), *_expansion.FORMULAS, *_pool_first.FORMULAS}, table)
            _layout.propagate(graph)
        else:
            _emit.decompose(graph, WITHHELD & table.keys(), table)
    graph.eliminate_dead_code()
    graph.lint()


class _Pass(CustomGraphPass):
    """One of our passes, after the one that the user may have set in its place."""

    def __init__(self, ours: Callable[[Graph], None], users: Any) -> None:
        self.ours, self.users = ours, users

    def __call__(self, graph: Graph) -> None:
        if self.users is not None:
            self.users(graph)
        self.ours(graph)

    def uuid(self) -> Any:
        ours = get_hash_for_files(tuple(map(str, sorted(Path(__file__).parent.glob("*.py")))))
        if self.users is None:
            return ours
        theirs = self.users.uuid() if isinstance(self.users, CustomGraphPass) else None
        return theirs and (ours, theirs)


class Backend:
    """What `torch.compile(model, backend="convprim")` calls. `mode` and `options` are Inductor's."""

    __name__ = "convprim"

    def __init__(self) -> None:
        self._uses_cuda_graphs = False

    def __call__(
        self, module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None
    ) -> Any:
        patches = torch._TorchCompileInductorWrapper(mode, options, None).config
        self._uses_cuda_graphs |= patches.get("triton.cudagraphs", config.triton.cudagraphs)
        if not _capture.may_convolve(module):
            return compile_fx(module, inputs, config_patches=patches)
        _capture.capture(module)
        patches["use_joint_graph_passes"] = True
        for name, ours in (("joint_custom_pre_pass", rewrite), ("post_grad_custom_post_pass", write_in_place)):
            patches[name] = _Pass(ours, patches.get(name, getattr(config, name)))
        with config.patch(patches):
            table = decompositions()
        return compile_fx(module, inputs, config_patches=patches, decompositions=table)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        if self._uses_cuda_graphs:
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


backend = Backend()
