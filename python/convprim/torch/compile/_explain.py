"""Shows what the backend makes of a model, by running the rewritten graphs node by node, without Inductor."""

import copy
import dataclasses
import operator
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _capture
from ._backend import WITHHELD, decompositions, rewrite
from ._graph import arguments, aten, is_tensor, is_view
from ._in_place import write_in_place
from ._operators import BATCH_NORM, CHAIN_INTO, GROUP_NORM, INTO, LAYER_NORM, ops

_NORM_NAMES = {BATCH_NORM: "batch_norm", GROUP_NORM: "group_norm", LAYER_NORM: "layer_norm"}
_NO_WORK = (operator.getitem, aten.empty_strided.default)
_TIMED_RUNS = 5
# The GPU idles for about 2 ms while the host queues the timed runs, so that their times are the kernels' alone.
_HEAD_START_CYCLES = 4_000_000


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of the library."""

    layer: str
    name: str
    shapes: str
    took: tuple[str, ...]
    kernel: str
    microseconds: float


@dataclasses.dataclass
class Explanation:
    """The calls in the order in which they ran, and how often each operator was left to Inductor for which reason."""

    calls: list[Call] = dataclasses.field(default_factory=list)
    left: Counter[tuple[str, str]] = dataclasses.field(default_factory=Counter)

    def __str__(self) -> str:
        calls = [(c.layer, c.name, c.shapes, ", ".join(c.took), c.kernel, f"{c.microseconds:.1f}") for c in self.calls]
        left = [(name, str(count), reason) for (name, reason), count in self.left.most_common()]
        total = f"{len(calls)} calls, {sum(call.microseconds for call in self.calls):.0f} us"
        tables = [_table(("layer", "call", "shapes", "took in", "kernel", "us"), calls), total]
        return "\n\n".join([*tables, _table(("left to Inductor", "count", "why"), left)] if left else tables)

    __repr__ = __str__


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (heading, *rows))


def _name(node: Node) -> str:
    a = arguments(node)
    name = str(node.target).split(".")[1].removeprefix("fused_").removesuffix("_into")
    if name == "convolution":
        return "backward_data" if a["transposed"] else "forward"
    if name == "quantized_convolution":
        return "forward_8bit"
    if name.startswith("norm"):
        return _NORM_NAMES[a["norm_mode"]] + name.removeprefix("norm")
    return "backward_filter" if name == "filter_gradient" else name


def _layer(node: Node) -> str:
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("",)}
    path: str = list(modules.values())[-1][0]
    return ".".join(path.replace("_modules['", "").replace("']", "").split(".")[1:])


def _microseconds(run: Callable[[], Any], like: Tensor) -> float:
    if not like.is_cuda:
        begin = time.perf_counter()
        run()
        return 1e6 * (time.perf_counter() - begin)
    with torch.cuda.device(like.device):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        torch.cuda._sleep(_HEAD_START_CYCLES)
        events[0].record()
        for _ in range(_TIMED_RUNS):
            run()
        events[1].record()
        events[1].synchronize()
    return float(1e3 * events[0].elapsed_time(events[1]) / _TIMED_RUNS)


class _Recorder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, explanation: Explanation, timed: bool) -> None:
        super().__init__(module)
        self.explanation, self.timed = explanation, timed
        self.decomposed: set[str] = set()

    def run_node(self, node: Node) -> Any:
        results = super().run_node(node)
        if "took" in node.meta:
            self._record_call(node)
        elif "decomposed_from" in node.meta:
            name, target, reason = node.meta["decomposed_from"]
            if name not in self.decomposed:
                self.decomposed.add(name)
                self._record_left(target, reason)
        elif node.op == "call_function" and is_tensor(node) and not is_view(node) and node.target not in _NO_WORK:
            self._record_left(node.target, node.meta.get("left_because"))
        return results

    def _record_left(self, target: Any, reason: str | None) -> None:
        could_fuse = target in WITHHELD or target in (aten.add.Tensor, aten.mul.Tensor)
        reason = reason or ("no call next to it can take it in" if could_fuse else "the library has no such part")
        self.explanation.left[getattr(target, "overloadpacket", target).__name__, reason] += 1

    def _record_call(self, node: Node) -> None:
        args, _ = self.fetch_args_kwargs_from_env(node)
        target: Any = node.target
        like = next(leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
        is_chain = _name(node) == "chain"
        has_kernel = is_chain or "geometry" in arguments(node)
        kernel = bytes(ops.fused_kernel_name(like)).decode() if has_kernel else ""
        outputs = 2 if target is CHAIN_INTO else int(target in INTO.values())
        operands = args[outputs:][: 4 if is_chain else 1 + has_kernel]
        images = [arg for arg in operands if isinstance(arg, Tensor)]
        shapes = " * ".join("x".join(map(str, image.shape)) for image in images)
        if self.timed and target._schema.is_mutable and target not in INTO.values():
            args = tree_map_only(Tensor, torch.clone, args)
        microseconds = _microseconds(lambda: target(*args), like) if self.timed else 0.0
        self.explanation.calls.append(
            Call(_layer(node), _name(node), shapes, tuple(node.meta["took"]), kernel, microseconds)
        )


def recording_backend(explanation: Explanation, timed: bool = False) -> Callable[..., Any]:
    """A backend that computes what ours does, and adds to the explanation on each run."""

    def runner(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        write_in_place(module.graph)

        def run(args: list[Any]) -> Any:
            return _Recorder(module, explanation, timed).run(*args)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def rewritten(module: fx.GraphModule) -> fx.GraphModule:
        rewrite(module.graph)
        module.recompile()
        return module

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        _capture.capture(module)
        return aot_autograd(
            fw_compiler=runner,
            inference_compiler=lambda graph, inputs: runner(rewritten(graph), inputs),
            partition_fn=lambda graph, *args, **kw: min_cut_rematerialization_partition(rewritten(graph), *args, **kw),
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )(module, inputs)

    return backend


def record(model: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]) -> Explanation:
    model = getattr(model, "_orig_mod", model)
    explanation = Explanation()

    def fresh(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(Tensor, fresh, (inputs, keywords))
    with torch.random.fork_rng(), torch._dynamo.config.patch(recompile_limit=1 << 10):
        compiled = torch.compile(
            copy.deepcopy(model), backend=recording_backend(explanation, timed=True), dynamic=False
        )
        outputs = [y for y in tree_leaves(compiled(*args, **kwargs)) if isinstance(y, Tensor) and y.requires_grad]
        if outputs:
            torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
    return explanation
