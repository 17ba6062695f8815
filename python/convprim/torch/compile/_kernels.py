"""Which parts the GPU's kernels take on for a layer. Elsewhere the library runs a part as a pass of its own."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from ... import _core
from . import _operators as kinds
from ._graph import NARROW_TYPES, hint, value
from ._operators import ZEROS, parts_of, producer

_HOPPER = 90
_OCTET = 8  # one vector of 16-bit elements
# These bound the layers for which the library chooses direct.tiled and implicit_gemm.resident.
_LEAST_TILED_SIDE = 12
_MOST_RESIDENT_WEIGHTS = 1 << 15
_MOST_LINE_WEIGHTS = 1 << 14
# These bound the layers of chain.line: their channels, and the bytes of both filters with those padded.
_LINE_WIDTHS = (32, 64)
_MOST_LINE_BYTES = 176 << 10
# A smaller tensor passes through the cache in about the time of the launch that would fold its norm.
_LEAST_BYTES = 10 << 20
# What the small launches of a norm that works from a covariance cost, in bytes of memory traffic.
_COVARIANCE_BYTES = 100 << 20
# The same for the launches that join two layers' filters and biases, or that give channels a sign.
_JOINING_BYTES = 30 << 20
# Inductor joins a smaller mean with its neighbours, which saves more than our kernel does.
_LEAST_MEAN_ELEMENTS = 1 << 17


def _is_tuned(data: Tensor) -> bool:
    return data.is_cuda and data.dtype in NARROW_TYPES


def _takes_every_part(convolution: Node) -> bool:
    parts = parts_of(convolution)
    geometry, x, y, w = parts["geometry"], value(parts["input"]), value(convolution), value(parts["w"])
    filters, channels, *taps = map(hint, w.shape)
    if geometry.padding_mode != ZEROS or max(geometry.upsampling) > 1 or "pooling" in parts:
        return False
    if not _is_tuned(x) or filters % _OCTET or channels * geometry.groups % _OCTET:
        return False
    if geometry.groups == 1:
        is_line = len(taps) == 1 or (math.prod(taps) == 1 and not any(geometry.before + geometry.after))
        most = _MOST_RESIDENT_WEIGHTS if taps[-1] == 1 else _MOST_LINE_WEIGHTS
        return is_line and max(geometry.stride) == 1 and filters * channels * taps[-1] <= most
    side = min(map(hint, (y if parts["transposed"] else min(x, y, key=lambda tensor: hint(tensor.numel()))).shape[2:]))
    is_3x3 = taps == [3, 3] and geometry.dilation == (1, 1) and geometry.stride in ((1, 1), (2, 2))
    return is_3x3 and channels == 1 and filters == geometry.groups and side >= _LEAST_TILED_SIDE


def transforms_as_it_loads(convolution: Node) -> bool:
    """Whether this forward pass, and its backward-filter, gain from applying a norm or an activation themselves."""
    x = value(parts_of(convolution)["input"])
    return _takes_every_part(convolution) and hint(x.numel()) * x.element_size() >= _LEAST_BYTES


def is_one_line(first: Node, second: Node) -> bool:
    """Whether the card has a kernel for these two layers together, which also applies an activation as it loads."""
    x, layers = value(parts_of(first)["input"]), [parts_of(first), parts_of(second)]
    if x.dim() != 3 or not _is_tuned(x) or _core.capability(x.device.index) != _HOPPER:
        return False
    if any(layer["geometry"].groups > 1 or layer["geometry"].stride != (1,) for layer in layers):
        return False
    shapes = [list(map(hint, value(layer["w"]).shape)) for layer in layers]
    channels, taps = [*shapes[0][:2], shapes[1][0]], shapes[0][2] + shapes[1][2]
    width = next((width for width in _LINE_WIDTHS if max(channels) <= width), None)
    if width is None or any(count % _OCTET for count in channels):
        return False
    return taps > 2 and taps * width * width * x.element_size() <= _MOST_LINE_BYTES


def gains_from_covariance(convolution: Node) -> bool:
    """Whether `_expansion` pays for this 1x1 layer: it saves three passes over y or more, and adds four over x."""
    x, y = value(parts_of(convolution)["input"]), value(convolution)
    saved = (3 * hint(y.numel()) - 4 * hint(x.numel())) * x.element_size()
    products = hint(y.size(1)) * hint(x.size(1)) ** 2  # each takes about the time of a byte
    # Its small matrices would underflow in half.
    return x.is_cuda and x.dtype == torch.bfloat16 and saved >= _COVARIANCE_BYTES + products


def gains_from_one_product(main: Node, shortcut: Node) -> bool:
    """Whether `_merge_shortcut` pays: it saves two passes over y, and may add two over what a layer reads."""
    y = value(main)
    saved = 2 * hint(y.numel())
    for parts in map(parts_of, (main, shortcut)):
        x = parts["input"]
        is_in_place = max(parts["geometry"].stride) == 1 and producer(x, kinds.convolution) is not None
        saved -= 0 if is_in_place else 2 * hint(y.numel()) // hint(y.size(1)) * hint(value(x).size(1))
    # A scaled filter could leave the range of half.
    return y.is_cuda and y.dtype == torch.bfloat16 and saved * y.element_size() >= _JOINING_BYTES


def gains_from_pooling_first(pool: Node) -> bool:
    """Whether `_pool_first` pays: four passes go over the maxima in the place of x."""
    x = value(parts_of(pool)["x"])
    saved = 4 * (hint(x.numel()) - hint(value(pool).numel())) * x.element_size()
    return saved >= _JOINING_BYTES


def gains_from_own_mean(x: Tensor) -> bool:
    return not x.is_cuda or hint(x.numel()) >= _LEAST_MEAN_ELEMENTS


def finds_sums_as_it_stores(convolution: Node) -> bool:
    """After the other kernels a pass of its own reads their result and writes dz."""
    parts = parts_of(convolution)
    data = value(parts["input"])
    is_depthwise = parts["geometry"].groups > 1 and hint(value(parts["w"]).size(1)) == 1
    has_channels = not is_depthwise and hint(data.size(1)) >= _OCTET
    return not data.is_cuda or (has_channels and _is_tuned(data)) or _takes_every_part(convolution)
