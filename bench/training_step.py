"""Times a training step of whole networks on a GPU, in stock PyTorch with cudnn.benchmark and after convprim's convert.

A step is the forward pass, the loss, the backward pass and SGD's update. It needs torchvision.
"""

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import convprim.torch

CLASSES = 10
WARM_UP_STEPS, TIMED_STEPS = 3, 7


class UNet3d(nn.Module):
    """One level of a 3-D U-Net, with the levels below it inside."""

    def __init__(self, inputs: int, width: int, levels: int) -> None:
        super().__init__()
        self.down = self.block(inputs, width)
        self.below = None
        if levels > 1:
            inner = UNet3d(width, 2 * width, levels - 1)
            self.below = nn.Sequential(nn.MaxPool3d(2), inner, nn.ConvTranspose3d(2 * width, width, 2, stride=2))
            self.up = self.block(2 * width, width)

    @staticmethod
    def block(inputs: int, width: int) -> nn.Module:
        halves = [
            (nn.Conv3d(channels, width, 3, padding=1, bias=False), nn.BatchNorm3d(width), nn.ReLU(inplace=True))
            for channels in (inputs, width)
        ]
        return nn.Sequential(*halves[0], *halves[1])

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(x)
        if self.below is not None:
            y = self.up(torch.cat([y, self.below(y)], 1))
        return y


def make_model(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    """The network, a batch and its labels."""
    with torch.device("cuda"):
        if name == "unet3d":
            network = nn.Sequential(UNet3d(1, 32, 4), nn.Conv3d(32, CLASSES, 1))
            return network, torch.randn(2, 1, 96, 96, 96), torch.randint(CLASSES, (2, 96, 96, 96))
        import torchvision

        return torchvision.models.get_model(name), torch.randn(128, 3, 224, 224), torch.randint(CLASSES, (128,))


def milliseconds(step: Callable[[], None]) -> float:
    """Steps follow each other with no wait, as in training, so the host may run ahead of the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(TIMED_STEPS):
        step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / TIMED_STEPS


def time_model(model: nn.Module, x: Tensor, labels: Tensor, bfloat16: bool) -> tuple[float, float]:
    """A step's time when eager, and under a CUDA graph."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=bfloat16, cache_enabled=False):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
        eager = milliseconds(step)
    with torch.cuda.graph(graph, stream=stream):
        step()
    graph.replay()
    return eager, milliseconds(graph.replay)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, choices in [
        ("--model", ["resnet50", "mobilenet_v2", "convnext_tiny", "unet3d"]),
        ("--type", ["bf16", "tf32"]),
        ("--layout", ["nhwc", "nchw"]),
    ]:
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True

    headings = "".join(f"{mode + ': stock':>14}{'convprim':>10}{'speed-up':>10}" for mode in ("eager", "graph"))
    print(f"{'milliseconds':24}{headings}")
    speedups = []
    for name, kind, layout in itertools.product(options.model, options.type, options.layout):
        model, x, labels = make_model(name)
        if layout == "nhwc":
            order = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
            model, x = model.to(memory_format=order), x.to(memory_format=order)  # type: ignore[call-overload]
        ours = time_model(convprim.torch.convert(copy.deepcopy(model)), x, labels, kind == "bf16")
        pairs = list(zip(time_model(model, x, labels, kind == "bf16"), ours, strict=True))
        speedups.append([stock / own for stock, own in pairs])
        cells = "".join(f"{stock:14.2f}{own:10.2f}{stock / own:10.2f}" for stock, own in pairs)
        print(f"{name:14}{kind} {layout} {cells}", flush=True)
    means = [statistics.geometric_mean(column) for column in zip(*speedups, strict=True)]
    print(f"{'geometric mean':24}{means[0]:34.2f}{means[1]:34.2f}")


if __name__ == "__main__":
    main()
