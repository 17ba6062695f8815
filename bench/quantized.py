"""Times ResNet-50 on a GPU under the convprim backend, in bfloat16 and after convprim.torch.quantize.

With --data it first trains the network on Fashion-MNIST, and also reports the top-1 accuracy of each form on the test
images. docs/benchmark.md has the method. It needs torchvision.
"""

import argparse
import copy
import gzip
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from networks import NETWORKS
from networks_compiled import milliseconds
from torch import Tensor, nn

import convprim.torch

TYPES = {"bfloat16": None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
SIDE, TRAINING_BATCH, TEST_BATCH, CALIBRATION_BATCHES = 64, 512, 500, 4


def read_images(folder: Path, prefix: str) -> tuple[Tensor, Tensor]:
    def contents(name: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header).cuda()

    images = F.interpolate(contents("images-idx3", 16).view(-1, 1, 28, 28) / 64 - 1, SIDE, mode="bilinear")
    return images.bfloat16().expand(-1, 3, -1, -1), contents("labels-idx1", 8).long()


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    steps = len(images) // TRAINING_BATCH
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=epochs * steps)
    convprim.torch.enable()
    for _ in range(epochs):
        for chosen in torch.randperm(len(images), device="cuda").split(TRAINING_BATCH)[:steps]:
            with torch.autocast("cuda", torch.bfloat16):
                F.cross_entropy(model(channels_last(images[chosen])), labels[chosen]).backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    convprim.torch.disable()


def graph_milliseconds(step: Callable[[], object]) -> float:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return milliseconds(graph.replay)


@torch.no_grad()
def report(
    name: str, model: nn.Module, calibration: list[Tensor], measure: Callable[[Callable[..., Tensor]], str]
) -> None:
    model = copy.deepcopy(model).eval().bfloat16()
    if (dtype := TYPES[name]) is not None:
        convprim.torch.quantize(model, calibration, dtype)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    narrow = sum(not isinstance(layer.weight, nn.Parameter) for layer in layers)
    result = measure(torch.compile(model, backend="convprim", dynamic=False))
    print(f"{name:9} {narrow:3} of {len(layers)} layers in 8 bits  {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--data", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    make, shape, batch = NETWORKS["resnet50"]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = make().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = channels_last(torch.randn(batch, *shape).bfloat16())
    calibration = [x]

    def measure(run: Callable[..., Tensor]) -> str:
        return f"{graph_milliseconds(lambda: run(x)):.3f} ms"

    if options.data:
        images, labels = read_images(options.data, "train")
        train(model, images, labels, options.epochs)
        calibration = [channels_last(part) for part in images.split(TEST_BATCH)[:CALIBRATION_BATCHES]]
        images, labels = read_images(options.data, "t10k")

        def measure(run: Callable[..., Tensor]) -> str:
            guesses = torch.cat([run(channels_last(part)).argmax(1) for part in images.split(TEST_BATCH)])
            return f"{100 * (guesses == labels).float().mean():.2f}% right"

    for name in options.type:
        report(name, model, calibration, measure)


if __name__ == "__main__":
    main()
