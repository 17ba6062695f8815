"""Networks that the score leaves out. They show whether the backend's rules hold for other models of the same parts."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import torchvision.models as vision
from torch import Tensor, nn


def unit(inputs: int, outputs: int, size: int, stride: int = 1, activation: type[nn.Module] = nn.SiLU) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class Skip(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = x + self.branch(x)
        return y


class UNet(nn.Module):
    """For segmentation: max pooling on the way down, and transposed layers and concatenation on the way up."""

    def __init__(self, inputs: int = 3, width: int = 64, levels: int = 4) -> None:
        super().__init__()

        def double(channels: int) -> nn.Module:
            return nn.Sequential(unit(channels, width, 3, 1, nn.ReLU), unit(width, width, 3, 1, nn.ReLU))

        self.down, self.has_inner = double(inputs), levels > 1
        if self.has_inner:
            inner = UNet(width, 2 * width, levels - 1)
            self.inner = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, 2))
            self.up = double(2 * width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(x)
        if self.has_inner:
            y = self.up(torch.cat([y, self.inner(y)], 1))
        return y


class PartialStage(nn.Module):
    """As in YOLO: half of the channels pass through residual blocks, and all the results are concatenated."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        half = width // 2
        self.first, self.last = unit(inputs, width, 1), unit((2 + depth) * half, width, 1)
        self.blocks = nn.ModuleList(Skip(unit(half, half, 3), unit(half, half, 3)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        y: Tensor = self.last(torch.cat(parts, 1))
        return y


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> nn.Module:
            return nn.Sequential(unit(width // 2, width, 3, 2), PartialStage(width, width, depth))

        self.fine = nn.Sequential(unit(3, 32, 3, 2), stage(64, 1), stage(128, 2), stage(256, 2))
        self.coarse = nn.Sequential(stage(512, 1), unit(512, 256, 1))
        self.pyramid = unit(1024, 512, 1)
        self.head = nn.Sequential(PartialStage(768, 256, 1), unit(256, 128, 3), nn.Conv2d(128, 144, 1))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        pooled = [self.coarse(fine)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = F.interpolate(self.pyramid(torch.cat(pooled, 1)), scale_factor=2.0)
        y: Tensor = self.head(torch.cat([coarse, fine], 1))
        return y


class TimedBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(32, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(512, outputs))
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x) + self.time(time)[:, :, None, None]) + self.skip(x)
        return y


class Denoiser(nn.Module):
    """A diffusion model's U-Net without its attention. One pixel of the input stands for the time."""

    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(4, 512), nn.SiLU(), nn.Linear(512, 512))
        self.first = nn.Conv2d(4, 128, 3, padding=1)
        self.down = nn.ModuleList([TimedBlock(128, 128), TimedBlock(128, 256)])
        self.shrink = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for width in (128, 256))
        self.middle = TimedBlock(256, 512)
        self.grow = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for width in (512, 256))
        self.up = nn.ModuleList([TimedBlock(768, 256), TimedBlock(384, 128)])
        self.last = nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 4, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        time, x, skips = self.time(x[:, :, 0, 0]), self.first(x), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(x, time))
            x = shrink(skips[-1])
        x = self.middle(x, time)
        for block, grow in zip(self.up, self.grow, strict=True):
            x = block(torch.cat([grow(F.interpolate(x, scale_factor=2.0)), skips.pop()], 1), time)
        y: Tensor = self.last(x)
        return y


class DenseBlock(nn.Module):
    """As in ESRGAN: each layer reads the results of all those before it."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(64 + 32 * i, 32, 3, padding=1) for i in range(4))
        self.last = nn.Conv2d(192, 64, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for layer in self.layers:
            parts.append(F.leaky_relu(layer(torch.cat(parts, 1)), 0.2))
        y: Tensor = self.last(torch.cat(parts, 1)) * 0.2 + x
        return y


def upscaler() -> nn.Module:
    conv = partial(nn.Conv2d, kernel_size=3, padding=1)
    body = Skip(*(DenseBlock() for _ in range(3)), conv(64, 64))
    return nn.Sequential(conv(3, 64), body, conv(64, 256), nn.PixelShuffle(2), nn.LeakyReLU(0.2), conv(64, 3))


def translator() -> nn.Module:
    """As in CycleGAN: reflected padding and instance norms."""

    def normed(*layers: nn.Module, width: int) -> list[nn.Module]:
        return [*layers, nn.InstanceNorm2d(width), nn.ReLU()]

    layers = normed(nn.ReflectionPad2d(3), nn.Conv2d(3, 64, 7), width=64)
    for width in (128, 256):
        layers += normed(nn.Conv2d(width // 2, width, 3, 2, 1), width=width)
    for _ in range(4):
        first, second = (normed(nn.ReflectionPad2d(1), nn.Conv2d(256, 256, 3), width=256) for _ in range(2))
        layers.append(Skip(*first, *second[:-1]))
    for width in (128, 64):
        layers += normed(nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1), width=width)
    return nn.Sequential(*layers, nn.ReflectionPad2d(3), nn.Conv2d(64, 3, 7), nn.Tanh())


MORE_NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int]] = {
    "resnet18": (vision.resnet18, (3, 224, 224), 128),
    "resnext50": (vision.resnext50_32x4d, (3, 224, 224), 64),
    "regnet_y": (vision.regnet_y_800mf, (3, 224, 224), 64),
    "efficientnet_b0": (vision.efficientnet_b0, (3, 224, 224), 64),
    "mobilenet_v3": (vision.mobilenet_v3_large, (3, 224, 224), 128),
    "densenet": (partial(vision.DenseNet, 32, (4, 6, 8, 4)), (3, 224, 224), 64),
    "vgg16": (lambda: vision.vgg16().features, (3, 224, 224), 32),
    "r3d_18": (vision.video.r3d_18, (3, 16, 112, 112), 8),
    "unet": (lambda: nn.Sequential(UNet(), nn.Conv2d(64, 2, 1)), (3, 256, 256), 8),
    "detector": (Detector, (3, 640, 640), 16),
    "denoiser": (Denoiser, (4, 64, 64), 16),
    "upscaler": (upscaler, (3, 128, 128), 8),
    "translator": (translator, (3, 256, 256), 8),
}
