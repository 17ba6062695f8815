"""Times eager PyTorch on a GPU: stock with cudnn.benchmark, and after convprim.torch.enable().

`networks` times the networks of networks.py, `call` the calling thread's time for one small layer, and `sizes` a first
pass of ResNet-50 over images that all differ in size. A training step is the forward and the backward pass.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from networks import NETWORKS
from torch import Tensor, nn

import convprim.torch

TASKS, TYPES, LAYOUTS = ("inference", "training", "batch1"), ("bf16", "tf32"), ("nhwc", "nchw")
WARM_UP_STEPS = 2


@contextlib.contextmanager
def on_convprim() -> Iterator[None]:
    convprim.torch.enable()
    try:
        yield
    finally:
        convprim.torch.disable()


def milliseconds(step: Callable[[], object], steps: int) -> float:
    """Steps follow each other with no wait, so the host may run ahead of the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / steps


def make_step(name: str, task: str, kind: str, layout: str) -> Callable[[], None]:
    """bfloat16 is the model's type in inference, and autocast's in training."""
    make, shape, batch = NETWORKS[name]
    with torch.device("cuda"):
        model, x = make().train(task == "training"), torch.randn(1 if task == "batch1" else batch, *shape)
    if layout == "nhwc" and x.dim() > 3:
        order = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        model, x = model.to(memory_format=order), x.to(memory_format=order)  # type: ignore[call-overload]
    if task != "training" and kind == "bf16":
        model, x = model.bfloat16(), x.bfloat16()

    @torch.no_grad()
    def infer() -> None:
        model(x)

    def train() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=kind == "bf16"):
            y: Tensor = model(x)
        y.float().mean().backward()
        model.zero_grad()

    return train if task == "training" else infer


def measure(step: Callable[[], None], seconds: float) -> tuple[float, float]:
    """A step's milliseconds, and the most memory that it holds, in MB."""
    step()
    torch.cuda.reset_peak_memory_stats()
    first = milliseconds(step, WARM_UP_STEPS - 1)
    return milliseconds(step, max(int(1e3 * seconds / first), 1)), torch.cuda.max_memory_allocated() / 1e6


def time_networks(options: argparse.Namespace) -> None:
    print(f"{'':36}{'stock, ms':>10}{'convprim':>10}{'speed-up':>10}{'stock, MB':>10}{'convprim':>10}")
    for task in options.task:
        speedups = []
        for name, kind, layout in itertools.product(options.network, options.type, options.layout):
            step = make_step(name, task, kind, layout)
            stock, stock_memory = measure(step, options.seconds)
            with on_convprim():
                ours, our_memory = measure(step, options.seconds)
            speedups.append(stock / ours)
            cells = f"{stock:10.2f}{ours:10.2f}{stock / ours:10.2f}{stock_memory:10.0f}{our_memory:10.0f}"
            print(f"{name:15}{task:11}{kind} {layout} {cells}", flush=True)
        print(f"{'geometric mean':56}{statistics.geometric_mean(speedups):10.2f}")


def time_call(_: argparse.Namespace) -> None:
    """The layer is so small that the GPU keeps up."""
    layer, x = nn.Conv2d(16, 16, 3, padding=1).cuda().bfloat16(), torch.randn(1, 16, 8, 8).cuda().bfloat16()
    x, layer = x.to(memory_format=torch.channels_last), layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def microseconds() -> float:
        return 1e3 * statistics.median(milliseconds(lambda: layer(x), 200) for _ in range(7))

    stock = microseconds()
    with on_convprim():
        ours = microseconds()
    convprim.torch.convert(layer)
    print(f"microseconds a call: stock {stock:.1f}, after enable {ours:.1f}, converted {microseconds():.1f}")


def time_sizes(options: argparse.Namespace) -> None:
    """Each contender has run one other size before. cuDNN's two settings share plans, so their sizes differ."""
    with torch.device("cuda"):
        model = NETWORKS["resnet50"][0]().eval().bfloat16().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    sizes = random.Random(0).sample(list(itertools.product(range(200, 640), repeat=2)), 2 * options.images)

    @torch.no_grad()
    def per_image(sizes: list[tuple[int, ...]]) -> float:
        images = [
            torch.empty(1, 3, *size, device="cuda", dtype=torch.bfloat16, memory_format=torch.channels_last).normal_()
            for size in [(192, 192), *sizes]
        ]
        model(images.pop(0))
        return milliseconds(lambda: model(images.pop()), len(sizes))

    torch.backends.cudnn.benchmark = False
    stock = per_image(sizes[::2])
    with on_convprim():
        ours = per_image(sizes[::2])
    print(f"milliseconds an image: stock {stock:.2f}, convprim {ours:.2f}", flush=True)
    torch.backends.cudnn.benchmark = True
    print(f"with cudnn.benchmark, on two images: stock {per_image(sizes[1:4:2]):.2f}")


def main() -> None:
    benchmarks = {"networks": time_networks, "call": time_call, "sizes": time_sizes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks, nargs="?", default="networks")
    for flag, choices in [("--network", list(NETWORKS)), ("--task", TASKS), ("--type", TYPES), ("--layout", LAYOUTS)]:
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each step is timed for")
    parser.add_argument("--images", type=int, default=200)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    torch.backends.cudnn.benchmark = True
    benchmarks[options.benchmark](options)


if __name__ == "__main__":
    main()
