"""Calibrates a model for 8-bit inference. docs/quantization.md describes the method."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

from ._quantized_operators import CALIBRATED, DEQUANTIZED_FILTER, LARGEST, dequantized_filter

Model = TypeVar("Model", bound=nn.Module)

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_VECTOR = 16  # the tuned kernels take channels in multiples of this
_GROUP, _MOST_DEPTHWISE_TAPS = 64, 9  # 16 bits are much faster in narrower groups, and with more taps
_SAMPLES = 1 << 17  # of a tensor, over all batches
_CLIPS = [2 ** (-step / 4) for step in range(13)]  # of the largest magnitude
_TYPES = (torch.int8, torch.float8_e4m3fn)
# A layer stays as it is if 8 bits in it alone change the model's outputs by more than this share of their deviation.
_TOLERANCE = 0.06


def _rounded(x: Tensor, dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    scaled = (x.float() / scale).clamp(-LARGEST[dtype] if dtype.is_signed else 0, LARGEST[dtype])
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype)


@dataclasses.dataclass(frozen=True)
class _Mark:
    """A hook that marks a layer's input, or its output, for the backend."""

    dtype: torch.dtype
    scale: float

    def __call__(self, layer: nn.Module, inputs: tuple[Any, ...], output: Tensor | None = None) -> Any:
        if not torch.compiler.is_compiling():
            return None
        if output is not None:
            return CALIBRATED(output, self.dtype, self.scale)
        return (CALIBRATED(inputs[0], self.dtype, self.scale), *inputs[1:]) if inputs else None


class _Observations:
    """The extremes of a tensor, and evenly spread samples of it."""

    def __init__(self) -> None:
        self.extremes: list[Tensor] = []
        self.samples: list[Tensor] = []

    def add(self, x: Tensor) -> None:
        if x.numel() == 0:
            return
        self.extremes.append(torch.stack(torch.aminmax(x)).float())
        generator = torch.Generator(x.device).manual_seed(len(self.extremes))
        self.samples.append(x.take(torch.randint(x.numel(), (_SAMPLES,), device=x.device, generator=generator)).float())
        self.samples = [samples[: max(1, _SAMPLES // len(self.samples))] for samples in self.samples]

    def mark(self, dtype: torch.dtype) -> _Mark | None:
        """Integers clip where that gives the least squared error. A tensor with no negative value is unsigned."""
        extremes = torch.stack(self.extremes) if self.extremes else torch.zeros(1)
        if not 2**-100 < (largest := float(extremes.abs().max())) < 2**100:
            return None
        if dtype.is_floating_point:
            return _Mark(dtype, largest / LARGEST[dtype])
        dtype = torch.uint8 if extremes.min() >= 0 else dtype
        samples = torch.cat(self.samples)
        scales = largest / LARGEST[dtype] * samples.new_tensor(_CLIPS)[:, None]
        errors = (_rounded(samples, dtype, scales) * scales - samples).square().sum(1)
        return _Mark(dtype, float(scales[errors.argmin()]))


class _Filter(nn.Module):
    """The parametrization that makes a layer's weight of 8-bit elements, with a scale for each filter."""

    like: Tensor

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.register_buffer("like", weight.new_empty(0), persistent=False)  # it follows the model's casts

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        largest = weight.float().abs().amax(list(range(1, weight.dim())), keepdim=True)
        scales = largest.clamp_min(2**-40) / LARGEST[self.dtype]
        bits = _rounded(weight, self.dtype, scales).view(torch.int8)
        return bits.movedim(1, -1).contiguous().movedim(-1, 1), scales.flatten().view(torch.int32)

    def forward(self, bits: Tensor, scales: Tensor) -> Tensor:
        weight: Tensor = DEQUANTIZED_FILTER(bits, scales, self.dtype, self.like.dtype)
        return weight


def _may_gain(layer: Any) -> bool:
    if not isinstance(layer, _CONVOLUTIONS) or parametrize.is_parametrized(layer) or layer.padding_mode != "zeros":
        return False
    is_depthwise = layer.groups == layer.in_channels == layer.out_channels
    if is_depthwise and math.prod(layer.kernel_size) > _MOST_DEPTHWISE_TAPS:
        return False
    multiple = _VECTOR if is_depthwise or layer.groups == 1 else _GROUP * layer.groups
    return isinstance(layer.weight, nn.Parameter) and layer.in_channels % multiple == layer.out_channels % multiple == 0


def _run(model: nn.Module, batch: Any) -> list[Tensor]:
    if isinstance(batch, Mapping):
        outputs = model(**batch)
    else:
        outputs = model(batch[0] if isinstance(batch, Sequence) else batch)
    return [y.float() for y in tree_leaves(outputs) if isinstance(y, Tensor) and y.is_floating_point() and y.numel()]


@contextlib.contextmanager
def _simulating(layer: Any, mark: _Mark, dtype: torch.dtype) -> Iterator[None]:
    """The layer rounds its input and its filter to 8 bits."""

    def round_input(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return ((_rounded(inputs[0], mark.dtype, mark.scale).float() * mark.scale).to(inputs[0].dtype), *inputs[1:])

    weight = layer.weight
    rounded = dequantized_filter(*_Filter(weight, dtype).right_inverse(weight), dtype, weight.dtype)
    with layer.register_forward_pre_hook(round_input):
        layer.weight = nn.Parameter(rounded)
        try:
            yield
        finally:
            layer.weight = weight


def _is_near(outputs: list[Tensor], exact: list[Tensor]) -> bool:
    def is_near(y: Tensor, right: Tensor) -> bool:
        spread = right - right.mean() if right.numel() > 1 else right
        return y.shape == right.shape and bool((y - right).norm() <= _TOLERANCE * spread.norm())

    return len(outputs) == len(exact) and all(map(is_near, outputs, exact))


@torch.no_grad()
def quantize(model: Model, batches: Iterable[Any], dtype: torch.dtype = torch.int8) -> Model:
    """Calibrates the model on some batches, in place, and returns it in evaluation mode.

    Its convolutions then hold 8-bit filters, and `torch.compile(model, backend="convprim")` runs them with 8-bit
    tensors between them. A layer that would lose accuracy or speed stays as it is.

    A batch is a tensor, a sequence that begins with one, such as (images, labels), or a mapping of keyword arguments.
    `dtype` is `torch.int8` or `torch.float8_e4m3fn`.
    """
    if dtype not in _TYPES:
        raise ValueError(f"dtype is {dtype}, but must be torch.int8 or torch.float8_e4m3fn")
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("batches is one batch: put it in a list")
    eager: nn.Module = getattr(model, "_orig_mod", model)
    if any(isinstance(module, _Filter) for module in eager.modules()):
        raise ValueError("the model is quantized already")
    convolutions = [layer for layer in eager.modules() if _may_gain(layer)]
    layers = [*convolutions, *(layer for layer in eager.modules() if isinstance(layer, _NORMS))]
    inputs: dict[nn.Module, _Observations] = defaultdict(_Observations)
    outputs: dict[nn.Module, _Observations] = defaultdict(_Observations)

    def observe(layer: nn.Module, given: tuple[Any, ...], y: Any) -> None:
        if isinstance(y, Tensor):
            outputs[layer].add(y)
        if isinstance(layer, _CONVOLUTIONS) and given and isinstance(given[0], Tensor):
            inputs[layer].add(given[0])

    batch = None
    model.eval()
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(observe))
        for batch in batches:
            exact = _run(eager, batch)
    if batch is None:
        raise ValueError("batches is empty, but calibration needs data")
    if not exact or not all(y.isfinite().all() for y in exact):
        raise ValueError("the model must give tensors of finite numbers, by which each layer's accuracy is judged")

    chosen = {}
    for layer in convolutions:
        if mark := inputs[layer].mark(dtype):
            with _simulating(layer, mark, dtype):
                if _is_near(_run(eager, batch), exact):
                    chosen[layer] = mark
    for layer, mark in chosen.items():
        layer.register_forward_pre_hook(mark)
        layer.weight = nn.Parameter(weight := layer.get_parameter("weight").detach(), requires_grad=False)
        parametrize.register_parametrization(layer, "weight", _Filter(weight, dtype))
    for layer in layers if chosen else []:
        if mark := outputs[layer].mark(dtype):
            layer.register_forward_hook(mark)
    return model
