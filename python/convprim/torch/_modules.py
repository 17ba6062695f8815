"""PyTorch's modules with another `forward`. They add no state, so a module can change class in place."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from . import functional

_Model = TypeVar("_Model", bound=nn.Module)


def _conv(module: Any, function: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = module.padding
    if module.padding_mode != "zeros":
        input, padding = nn.functional.pad(input, module._reversed_padding_repeated_twice, module.padding_mode), 0
    return function(input, weight, bias, module.stride, padding, module.dilation, module.groups)


def _conv_transpose(
    module: Any, function: Callable[..., Tensor], input: Tensor, output_size: list[int] | None
) -> Tensor:
    stride, padding, dilation = module.stride, module.padding, module.dilation
    extra = module._output_padding(input, output_size, stride, padding, module.kernel_size, len(stride), dilation)
    return function(input, module.weight, module.bias, stride, padding, extra, module.groups, dilation)


def _max_pool(module: Any, function: Callable[..., Any], input: Tensor) -> Any:
    window = module.kernel_size, module.stride, module.padding, module.dilation
    return function(input, *window, module.ceil_mode, module.return_indices)


def _avg_pool(module: Any, function: Callable[..., Tensor], input: Tensor) -> Tensor:
    window = module.kernel_size, module.stride, module.padding
    return function(
        input, *window, module.ceil_mode, module.count_include_pad, getattr(module, "divisor_override", None)
    )


class Conv1d(nn.Conv1d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _conv(self, functional.conv1d, input, weight, bias)


class Conv2d(nn.Conv2d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _conv(self, functional.conv2d, input, weight, bias)


class Conv3d(nn.Conv3d):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _conv(self, functional.conv3d, input, weight, bias)


class ConvTranspose1d(nn.ConvTranspose1d):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return _conv_transpose(self, functional.conv_transpose1d, input, output_size)


class ConvTranspose2d(nn.ConvTranspose2d):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return _conv_transpose(self, functional.conv_transpose2d, input, output_size)


class ConvTranspose3d(nn.ConvTranspose3d):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return _conv_transpose(self, functional.conv_transpose3d, input, output_size)


class MaxPool1d(nn.MaxPool1d):
    def forward(self, input: Tensor) -> Any:
        return _max_pool(self, functional.max_pool1d, input)


class MaxPool2d(nn.MaxPool2d):
    def forward(self, input: Tensor) -> Any:
        return _max_pool(self, functional.max_pool2d, input)


class MaxPool3d(nn.MaxPool3d):
    def forward(self, input: Tensor) -> Any:
        return _max_pool(self, functional.max_pool3d, input)


class AvgPool1d(nn.AvgPool1d):
    def forward(self, input: Tensor) -> Tensor:
        return _avg_pool(self, functional.avg_pool1d, input)


class AvgPool2d(nn.AvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        return _avg_pool(self, functional.avg_pool2d, input)


class AvgPool3d(nn.AvgPool3d):
    def forward(self, input: Tensor) -> Tensor:
        return _avg_pool(self, functional.avg_pool3d, input)


_REPLACEMENTS: dict[type, type[nn.Module]] = {
    ours.__bases__[0]: ours
    for ours in (
        Conv1d,
        Conv2d,
        Conv3d,
        ConvTranspose1d,
        ConvTranspose2d,
        ConvTranspose3d,
        MaxPool1d,
        MaxPool2d,
        MaxPool3d,
        AvgPool1d,
        AvgPool2d,
        AvgPool3d,
    )
}


def convert(model: _Model) -> _Model:
    """Moves a model's convolutions and pooling to convprim in place, and returns it.

    Parameters, hooks and the state_dict stay as they were. A subclass of one of these modules is left alone, since its
    `forward` may be its own.
    """
    for module in model.modules():
        ours = _REPLACEMENTS.get(parametrize.type_before_parametrizations(module))
        if ours is None:
            continue
        if parametrize.is_parametrized(module):  # PyTorch keeps the parametrized properties in a class of their own
            ours = type(type(module).__name__, (ours,), dict(vars(type(module))))
        module.__class__ = ours
    return model
