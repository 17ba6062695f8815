from collections.abc import Callable, Sequence
from typing import TypeAlias

_Sizes: TypeAlias = Sequence[int]
_Allocate: TypeAlias = Callable[[int], tuple[object, int, int]]

class Error(RuntimeError): ...

class Array:
    address: int
    type: int
    device: int
    shape: list[int]
    strides: list[int]
    def __init__(self, address: int, type: int, device: int, shape: _Sizes, strides: _Sizes, /) -> None: ...

class Convolution:
    def __init__(
        self, before: _Sizes, after: _Sizes, stride: _Sizes, dilation: _Sizes, groups: int, math: int, /
    ) -> None: ...
    def output_shape(self, x: Array, w: Array, /) -> list[int]: ...

class Pooling:
    def __init__(
        self,
        mode: int,
        window: _Sizes,
        before: _Sizes,
        after: _Sizes,
        stride: _Sizes,
        dilation: _Sizes,
        ceil_mode: bool,
        /,
    ) -> None: ...
    def output_shape(self, x: Array, /) -> list[int]: ...

class Activation:
    def __init__(self, mode: int, parameter: float, /) -> None: ...

def version() -> int: ...
def import_array(array: object, writable: bool, /) -> Array: ...
def convolve(
    conv: Convolution, pass_: int, x: Array, w: Array, y: Array, algorithm: int, allocate: _Allocate, stream: int, /
) -> None: ...
def convolve_fused(
    conv: Convolution,
    x: Array,
    w: Array,
    y: Array,
    bias: Array | None,
    residual: Array | None,
    activation: Activation | None,
    algorithm: int,
    allocate: _Allocate,
    stream: int,
    /,
) -> None: ...
def bias_backward(dy: Array, dbias: Array, stream: int, /) -> None: ...
def pool(pooling: Pooling, x: Array, y: Array, taps: int, stream: int, /) -> None: ...
def pool_backward(pooling: Pooling, dy: Array, x: Array | None, dx: Array, taps: int, stream: int, /) -> None: ...
def activate(activation: Activation, x: Array, y: Array, stream: int, /) -> None: ...
def activate_backward(activation: Activation, dy: Array, x: Array, dx: Array, stream: int, /) -> None: ...
def rank(
    conv: Convolution, pass_: int, x: Array, w: Array, y: Array, limit: int, card: str | None, /
) -> list[tuple[int, str, float, int, int, str]]: ...
