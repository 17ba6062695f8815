"""The array functions on the test vectors of ONNX's operators, which the onnx package makes."""

import importlib

import numpy as np
import pytest

import convprim

onnx = pytest.importorskip("onnx")


def window_options(node, x, taps):
    rank = x.ndim - 2
    stride, dilation = node.get("strides", [1] * rank), node.get("dilations", [1] * rank)
    pads = node.get("pads", [0] * 2 * rank)
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if node.get("auto_pad") == b"SAME_UPPER":
        padding = "same"
    if node.get("auto_pad") == b"SAME_LOWER":
        axes = zip(x.shape[2:], taps, stride, dilation, strict=True)
        totals = [(count - 1) * gap - (size - 1) % step for size, count, step, gap in axes]
        padding = [(total - total // 2, total // 2) for total in totals]
    return {"stride": stride, "dilation": dilation, "padding": padding}


def conv(node, x, w, bias=None):
    return [convprim.convolution(x, w, bias, groups=node.get("group", 1), **window_options(node, x, w.shape[2:]))]


def pool(node, x, mode):
    taps = node["kernel_shape"]
    return [convprim.pool(x, taps, mode=mode, ceil_mode=node.get("ceil_mode", 0), **window_options(node, x, taps))]


def average_pool(node, x):
    (y,) = pool(node, x, "average_include_padding" if node.get("count_include_pad") else "average_exclude_padding")
    if not node.get("count_include_pad") or not node.get("ceil_mode"):
        return [y]
    # ONNX also counts what a window overhangs in ceil mode. We follow PyTorch, so that must be given as padding.
    taps = node["kernel_shape"]
    options = window_options(node, x, taps)
    before, after = np.transpose(options["padding"])
    spans = (np.array(y.shape[2:]) - 1) * options["stride"] + (np.array(taps) - 1) * options["dilation"] + 1
    options["padding"] = np.transpose([before, np.maximum(after, spans - x.shape[2:] - before)])
    return [convprim.pool(x, taps, mode="average_include_padding", **options)]


def norm(node, x, weight, bias, **options):
    return convprim.norm(x, weight, bias, epsilon=node.get("epsilon", 1e-5), **options)


def batch_norm(node, x, weight, bias, mean, variance):
    if not node.get("training_mode"):
        return [norm(node, x, weight, bias, statistics=(mean, variance))]
    # ONNX's momentum is the share that stays, and its running variance is biased where PyTorch's is not.
    running, kept = (mean.copy(), variance.copy()), node.get("momentum", 0.9)
    y = norm(node, x, weight, bias, running=running, momentum=1 - kept)
    return [y, running[0], kept * variance + (1 - kept) * convprim.norm_statistics(x).variance]


def trailing_norm(node, mode, x, weight, bias=None):
    """The axes that ONNX normalises over become the channels."""
    rows = x.reshape(-1, weight.size, 1)
    y = norm(node, rows, weight.ravel(), None if bias is None else bias.ravel(), mode=mode).reshape(x.shape)
    mean, variance = convprim.norm_statistics(rows, mode=mode)
    shape = x.shape[: x.ndim - weight.ndim] + (1,) * weight.ndim
    return [y, mean.reshape(shape), (variance.reshape(shape) + node.get("epsilon", 1e-5)) ** -0.5]


def activation(x, mode, parameter=None):
    return [convprim.activation(x.reshape(1, 1, -1), mode, parameter).reshape(x.shape)]


def hardsigmoid(node, x):
    """Ours has PyTorch's slope of 1/6 and offset of 1/2."""
    return activation((6 * (node.get("alpha", 0.2) * x + node.get("beta", 0.5)) - 3).astype(x.dtype), "hardsigmoid")


def as_tensor(x):
    return np.ascontiguousarray(x).reshape(1, 1, -1)


def integer_conv(node, x, w, w_zero, convolve):
    """A zero point for each filter takes a call for each."""
    options = {"groups": node.get("group", 1), **window_options(node, x, w.shape[2:])}
    zeros = np.ravel(w_zero)
    parts = zip(np.split(w, len(zeros)), zeros, strict=True)
    return [np.concatenate([convolve(part, zero, options).values for part, zero in parts], axis=1)]


def conv_integer(node, x, w, x_zero=0, w_zero=0):
    def convolve(part, zero, options):
        data, filters = convprim.Quantized(x, 1, int(x_zero)), convprim.Quantized(part, 1, zero)
        return convprim.quantized_convolution(data, filters, dtype="int32", **options)

    return integer_conv(node, x, w, w_zero, convolve)


def qlinear_conv(node, x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias=None):
    def convolve(part, zero, options):
        data, filters = convprim.Quantized(x, x_scale, x_zero), convprim.Quantized(part, w_scale, zero)
        options |= {"output_scale": y_scale, "output_zero_point": y_zero, "dtype": y_zero.dtype}
        return convprim.quantized_convolution(data, filters, bias, **options)

    return integer_conv(node, x, w, w_zero, convolve)


def quantize_linear(node, x, scale, zero=None):
    """A scale for each index or block of an axis takes a call for each."""
    axis, y = node.get("axis", 1), np.empty(x.shape, np.uint8 if zero is None else zero.dtype)
    scales, zeros = np.asarray(scale), np.zeros_like(scale, int) if zero is None else np.asarray(zero)
    if node.get("block_size"):
        scales, zeros = (np.repeat(each, node["block_size"], axis) for each in (scales, zeros))
    elif scales.size > 1:
        scales, zeros = (each.reshape(-1, *[1] * (x.ndim - axis - 1)) for each in (scales, zeros))
    scales, zeros = np.broadcast_to(scales, x.shape), np.broadcast_to(zeros, x.shape)
    for one_scale, one_zero in set(zip(scales.flat, zeros.flat, strict=True)):
        chosen = (scales == one_scale) & (zeros == one_zero)
        y[chosen] = convprim.quantize(as_tensor(x[chosen]), one_scale, one_zero, dtype=y.dtype).values.ravel()
    return [y]


EXACT_OPERATORS = {"convinteger": conv_integer, "qlinearconv": qlinear_conv, "quantizelinear": quantize_linear}
OPERATORS = {
    "conv": conv,
    "maxpool": lambda node, x: pool(node, x, "max"),
    "averagepool": average_pool,
    "globalaveragepool": lambda node, x: [convprim.global_average_pool(x)],
    "upsample": lambda node, x, scales: [convprim.upsample(x, scales[2:].astype(int))],
    "batch_normalization": batch_norm,
    "instance_normalization": lambda node, *inputs: [norm(node, *inputs, mode="instance")],
    "groupnormalization": lambda node, *inputs: [norm(node, *inputs, mode="group", groups=node["num_groups"])],
    "layernormalization": lambda node, *inputs: trailing_norm(node, "layer", *inputs),
    "rmsnormalization": lambda node, *inputs: trailing_norm(node, "rms", *inputs),
    "gelu": lambda node, x: activation(x, "gelu_tanh" if node.get("approximate") == b"tanh" else "gelu"),
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda node, x: activation(x, "hardswish"),
    "mish": lambda node, x: activation(x, "mish"),
    "elu": lambda node, x: activation(x, "elu", node.get("alpha")),
    "leakyrelu": lambda node, x: activation(x, "leaky_relu", node.get("alpha")),
}


def cases_of(module):
    """Importing an operator's module makes its vectors. The public collector would make those of every operator."""
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    before = len(cases)
    importlib.import_module(f"onnx.backend.test.case.node.{module}")
    return [case for case in cases[before:] if "_expanded" not in case.name]


def attributes_of(case):
    (node,) = case.model.graph.node
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


@pytest.mark.parametrize("module", EXACT_OPERATORS)
def test_matches_the_8_bit_vectors_bit_for_bit(module):
    checked = 0
    for case in cases_of(module):
        inputs, (expected,) = ([as_array(value) for value in values] for values in case.data_sets[0])
        if expected.dtype.name == "float8_e4m3fn":
            torch = pytest.importorskip("torch")
            x = torch.from_numpy(as_tensor(inputs[0]))
            result = convprim.quantize(x, inputs[1], dtype="float8_e4m3fn").values.view(torch.uint8).numpy()
        elif expected.dtype.name in ("int8", "uint8", "int32"):
            (result,) = EXACT_OPERATORS[module](attributes_of(case), *inputs)
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype), case.name
        else:
            continue
        assert result.tobytes() == expected.tobytes(), case.name
        checked += 1
    assert checked > 0


@pytest.mark.parametrize("module", OPERATORS)
def test_matches_the_vectors(module):
    checked = 0
    for case in cases_of(module):
        ((inputs, outputs),) = case.data_sets
        if inputs[0].dtype.kind != "f":
            continue
        results = OPERATORS[module](attributes_of(case), *inputs)
        for result, expected in zip(results, outputs, strict=False):  # ONNX also has the maxima's indices
            assert result.shape == expected.shape, case.name
            np.testing.assert_allclose(result, expected, rtol=case.rtol, atol=2e-6, err_msg=case.name)
        checked += 1
    assert checked > 0
