"""Times cuDNN on the work of the benchmark's rows with one more part, and of those in eight bits.

The channels are last, and the data is bfloat16 where it has 16 bits. A row's `fused_us` is the best plan of cuDNN's
graph API for the whole pattern, where that takes it. Its `apart_us` is cuDNN's recorded time for the convolution, plus
PyTorch's operators for the rest, so it holds on an H100 alone. This needs the package nvidia-cudnn-frontend.
"""

import argparse
import contextlib
import csv
import dataclasses
import fcntl
import importlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

cudnn: Any = importlib.import_module("cudnn")  # by name, or the type checker would take the folder bench/cudnn for it
Step = Callable[[], Any]

FOLDER = Path(__file__).parent
PARTS = ("statistics", "norm_gradient", "input_norm", "upsampled", "reflected", "residual")
EIGHT_BITS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
TENSOR_SETS, REPLAYS = 4, 5  # calls rotate over the sets, so that the cache does not hold their tensors


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    x: list[int]
    w: list[int]
    geometry: dict[str, list[int]]

    @staticmethod
    def of(row: dict[str, str]) -> "Layer":
        def sizes(column: str) -> list[int]:
            return list(map(int, row[column].split("x")))

        n, c, k, groups = (int(row[column]) for column in ("n", "c", "k", "groups"))
        geometry = {"padding": sizes("pad"), "stride": sizes("stride"), "dilation": sizes("dilation")}
        return Layer(row["name"], [n, c, *sizes("input")], [k, c // groups, *sizes("filter")], geometry)

    def y(self) -> list[int]:
        x, w = (torch.empty(size, device="meta") for size in (self.x, self.w))
        convolve: Callable[..., Tensor] = F.conv2d if x.dim() == 4 else F.conv3d
        return list(convolve(x, w, groups=self.x[1] // self.w[1], **self.geometry).shape)

    def has(self, part: str) -> bool:
        """As in the benchmark."""
        pad = max(self.geometry["padding"])
        if part == "upsampled":
            return pad > 0 and max(self.geometry["stride"] + self.geometry["dilation"]) == 1 and self.x[2] % 2 == 0
        return part != "reflected" or 0 < 2 * pad < min(self.x[2:])


def image(size: list[int], dtype: torch.dtype = torch.bfloat16) -> Tensor:
    values = torch.randn(size[0], *size[2:], size[1], device="cuda") * (16 if dtype == torch.int8 else 1)
    return values.to(dtype).movedim(-1, 1)


def other_operators(layer: Layer, part: str) -> Step:
    x, y, other_x, other_y = map(image, (layer.x, layer.y()) * 2)
    small = image([*layer.x[:2], *(size // 2 for size in layer.x[2:])])
    ones = torch.ones(layer.x[1], device="cuda")
    rows, columns = layer.geometry["padding"]

    def norm_gradient() -> Any:
        dz = torch.ops.aten.threshold_backward(x, other_x, 0)
        return torch.batch_norm_backward_reduce(dz, other_x, ones, ones, ones, True, True, True)

    steps: dict[str, Step] = {
        "statistics": lambda: torch.batch_norm_stats(y, 0),
        "norm_gradient": norm_gradient,
        "input_norm": lambda: F.batch_norm(x, ones, ones, ones, ones).relu_(),
        "upsampled": lambda: F.interpolate(small, scale_factor=2),
        "reflected": lambda: F.pad(x, (columns, columns, rows, rows), "reflect"),
        "residual": lambda: y.add_(other_y),
    }
    return steps[part]


class Pattern:
    """The graph of a layer and one part."""

    def __init__(self, layer: Layer, part: str) -> None:
        self.handle = cudnn.create_handle()
        types = {"intermediate_data_type": cudnn.data_type.FLOAT, "compute_data_type": cudnn.data_type.FLOAT}
        graph = self.graph = cudnn.pygraph(io_data_type=cudnn.data_type.BFLOAT16, handle=self.handle, **types)
        self.tensors: list[tuple[Any, list[int], torch.dtype]] = []
        if part in EIGHT_BITS:
            self.add_8_bit_layer(layer, EIGHT_BITS[part])
            return
        w, terms = self.input(layer.w), [1, layer.x[1], 1, 1]

        def affine(x: Any) -> Any:
            return graph.add(graph.mul(x, self.input(terms)), self.input(terms))

        if part == "norm_gradient":
            x = self.input(layer.x)
            dx = graph.conv_dgrad(self.input(layer.y()), w, **layer.geometry).set_dim(layer.x)
            dz = self.output(graph.relu_backward(dx, affine(x)), layer.x)
            for term in (dz, graph.mul(dz, x)):
                self.output(graph.reduction(term, cudnn.reduction_mode.ADD), terms, torch.float32)
            return
        x = self.input(layer.x)
        if part == "input_norm":
            x = graph.relu(affine(x)).set_data_type(cudnn.data_type.BFLOAT16)
        y = graph.conv_fprop(x, w, **layer.geometry)
        self.output(graph.add(y, self.input(layer.y())) if part == "residual" else y, layer.y())
        for sums in graph.genstats(y) if part == "statistics" else ():
            self.output(sums, [1, layer.w[0], 1, 1], torch.float32)

    def add_8_bit_layer(self, layer: Layer, dtype: torch.dtype) -> None:
        graph, terms = self.graph, [1, layer.w[0], *[1] * len(layer.w[2:])]
        sums = cudnn.data_type.INT32 if dtype == torch.int8 else cudnn.data_type.FLOAT
        operands = self.input(layer.x, dtype), self.input(layer.w, dtype)
        y = graph.conv_fprop(*operands, **layer.geometry, compute_data_type=sums).set_data_type(sums)
        y = graph.add(graph.mul(y, self.input(terms, torch.float32)), self.input(terms, torch.float32))
        self.output(graph.relu(y), layer.y(), dtype)

    @staticmethod
    def strides(size: list[int]) -> list[int]:
        return list(torch.empty(size[0], *size[2:], size[1], device="meta").movedim(-1, 1).stride())

    def input(self, size: list[int], dtype: torch.dtype = torch.bfloat16) -> Any:
        self.tensors.append((tensor := self.graph.tensor(size, self.strides(size), dtype), size, dtype))
        return tensor

    def output(self, tensor: Any, size: list[int], dtype: torch.dtype = torch.bfloat16) -> Any:
        self.tensors.append((tensor, size, dtype))
        return tensor.set_output(True).set_dim(size).set_stride(self.strides(size)).set_data_type(dtype)

    def build_plans(self, seconds: float) -> list[int]:
        """Most are compiled, so this stops after some time."""
        plans, end = [], time.monotonic() + seconds
        with contextlib.suppress(cudnn.cudnnGraphNotSupportedError):
            self.graph.validate()
            self.graph.build_operation_graph()
            self.graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            self.graph.check_support()
            for index in range(self.graph.get_execution_plan_count()):
                with contextlib.suppress(cudnn.cudnnGraphNotSupportedError):
                    self.graph.build_plan_at_index(index)
                    plans.append(index)
                if plans and time.monotonic() > end:
                    break
        return plans

    def step(self, plan: int) -> Step:
        memory = {tensor: image(size, dtype) for tensor, size, dtype in self.tensors}
        workspace = torch.empty(self.graph.get_workspace_size_plan_at_index(plan) + 1, dtype=torch.uint8, device="cuda")

        def run() -> None:
            cudnn.set_stream(self.handle, torch.cuda.current_stream().cuda_stream)
            self.graph.execute_plan_at_index(memory, workspace, plan, self.handle)

        return run


def microseconds(make_step: Callable[[], Step]) -> float:
    """The median over replays of a CUDA graph."""
    steps, graph = [make_step() for _ in range(TENSOR_SETS)], torch.cuda.CUDAGraph()
    steps[0]()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for step in steps:
            step()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))) * 1000 / TENSOR_SETS


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def measure(job: tuple[Layer, str], lock: Path, seconds: float) -> tuple[str, str, float | None, float | None]:
    layer, part = job
    pattern = None if part in ("upsampled", "reflected") else Pattern(layer, part)
    plans = pattern.build_plans(seconds) if pattern else []
    with locked(lock):
        others = microseconds(partial(other_operators, layer, part)) if part in PARTS else None
        times = [microseconds(partial(pattern.step, plan)) for plan in plans] if pattern else []
    return layer.name, part, others, min(times, default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=8, help="processes that build plans side by side")
    parser.add_argument("--seconds", type=float, default=2, help="for building the plans of one row")
    parser.add_argument("--lock", type=Path, help="a file that is locked while anything is timed")
    options = parser.parse_args()
    layers, peer_times = (
        csv.DictReader((FOLDER / name).read_text().splitlines()) for name in ("layers.csv", "h100_peer_times.csv")
    )
    recorded = {(row["name"], row["pass"]): float(row["peer_us"]) for row in peer_times if row["config"] == "bf16_nhwc"}
    parts = {"dense": (*PARTS, *EIGHT_BITS), "grouped": PARTS, "volume": (*EIGHT_BITS,)}
    rows = [(Layer.of(row), part) for row in layers for part in parts.get(row["family"], ())]
    jobs = [(layer, part) for layer, part in rows if layer.has(part)]
    writer = csv.writer(sys.stdout)
    writer.writerow(["name", "pass", "apart_us", "fused_us"])
    with tempfile.NamedTemporaryFile() as own_lock, multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        work = partial(measure, lock=options.lock or Path(own_lock.name), seconds=options.seconds)
        for name, part, others, fused in pool.imap_unordered(work, jobs):
            convolution = recorded[name, "backward_data" if part == "norm_gradient" else "forward"]
            times = (others and convolution + others, fused)
            writer.writerow([name, part, *("" if time is None else f"{time:.1f}" for time in times)])
            sys.stdout.flush()


if __name__ == "__main__":
    main()
