"""PyTorch's modules with another `forward`. They add no state, so a module can change class in place."""

from abc import ABCMeta
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch._jit_internal import is_scripting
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


def _set_attribute(module: nn.Module, name: str, value: Any) -> None:
    """Quantization insists on PyTorch's exact classes, so a module that is marked for it goes back to its own."""
    if name == "qconfig" and value is not None and "_stock" in vars(type(module)):
        module.__class__ = type(module).__bases__[0]
    nn.Module.__setattr__(module, name, value)


def _renamed(function: FunctionType, name: str) -> FunctionType:
    """TorchScript knows a method by its function's name."""
    twin = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    twin.__annotations__ = function.__annotations__
    return twin


class _Twin(ABCMeta):
    """Lets the classes below pass for PyTorch's own with tools that rewrite a model.

    Fusion and quantization look a module's class up, so each equals its base. torch.fx keeps a module whole if the
    module's `__module__` is torch.nn's, while pickle asks the class for it. A subclass of one of them is ordinary.
    """

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any], **keywords: Any) -> "_Twin":
        if "_stock" in members:
            members["__module__"] = bases[0].__module__
            members["__setattr__"] = _set_attribute
            members["_stock"] = _renamed(members["_stock"], "_stock")
        return super().__new__(cls, name, bases, members, **keywords)

    @property
    def __module__(cls) -> Any:  # type: ignore[override]
        return __name__ if "_stock" in vars(cls) else vars(cls)["__module__"]

    def __repr__(cls) -> str:
        return f"<class '{cls.__module__}.{cls.__qualname__}'>"

    def __eq__(cls, other: object) -> bool:
        return other is cls or ("_stock" in vars(cls) and other is cls.__bases__[0])

    def __hash__(cls) -> int:
        return type.__hash__(cls.__bases__[0] if "_stock" in vars(cls) else cls)


# TorchScript compiles only the branch that calls `_stock`.
class Conv1d(nn.Conv1d, metaclass=_Twin):
    _stock = nn.Conv1d._conv_forward

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_scripting():
            return _conv(self, functional.conv1d, input, weight, bias)
        return self._stock(input, weight, bias)  # type: ignore[no-any-return]


class Conv2d(nn.Conv2d, metaclass=_Twin):
    _stock = nn.Conv2d._conv_forward

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_scripting():
            return _conv(self, functional.conv2d, input, weight, bias)
        return self._stock(input, weight, bias)  # type: ignore[no-any-return]


class Conv3d(nn.Conv3d, metaclass=_Twin):
    _stock = nn.Conv3d._conv_forward

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_scripting():
            return _conv(self, functional.conv3d, input, weight, bias)
        return self._stock(input, weight, bias)  # type: ignore[no-any-return]


class ConvTranspose1d(nn.ConvTranspose1d, metaclass=_Twin):
    _stock = nn.ConvTranspose1d.forward

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not is_scripting():
            return _conv_transpose(self, functional.conv_transpose1d, input, output_size)
        return self._stock(input, output_size)


class ConvTranspose2d(nn.ConvTranspose2d, metaclass=_Twin):
    _stock = nn.ConvTranspose2d.forward

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not is_scripting():
            return _conv_transpose(self, functional.conv_transpose2d, input, output_size)
        return self._stock(input, output_size)


class ConvTranspose3d(nn.ConvTranspose3d, metaclass=_Twin):
    _stock = nn.ConvTranspose3d.forward

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not is_scripting():
            return _conv_transpose(self, functional.conv_transpose3d, input, output_size)
        return self._stock(input, output_size)


class MaxPool1d(nn.MaxPool1d, metaclass=_Twin):
    _stock = nn.MaxPool1d.forward

    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        if not is_scripting():
            return _max_pool(self, functional.max_pool1d, input)
        return self._stock(input)


class MaxPool2d(nn.MaxPool2d, metaclass=_Twin):
    _stock = nn.MaxPool2d.forward

    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        if not is_scripting():
            return _max_pool(self, functional.max_pool2d, input)
        return self._stock(input)


class MaxPool3d(nn.MaxPool3d, metaclass=_Twin):
    _stock = nn.MaxPool3d.forward

    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        if not is_scripting():
            return _max_pool(self, functional.max_pool3d, input)
        return self._stock(input)


class AvgPool1d(nn.AvgPool1d, metaclass=_Twin):
    _stock = nn.AvgPool1d.forward

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            return _avg_pool(self, functional.avg_pool1d, input)
        return self._stock(input)


class AvgPool2d(nn.AvgPool2d, metaclass=_Twin):
    _stock = nn.AvgPool2d.forward

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            return _avg_pool(self, functional.avg_pool2d, input)
        return self._stock(input)


class AvgPool3d(nn.AvgPool3d, metaclass=_Twin):
    _stock = nn.AvgPool3d.forward

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            return _avg_pool(self, functional.avg_pool3d, input)
        return self._stock(input)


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
        if ours is None or isinstance(module, ours):
            continue
        if parametrize.is_parametrized(module):  # PyTorch keeps the parametrized properties in a class of their own
            ours = type(type(module).__name__, (ours,), dict(vars(type(module))))
        module.__class__ = ours
    return model
