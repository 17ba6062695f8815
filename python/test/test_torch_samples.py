"""PyTorch's own samples of its operators and modules give stock's values, types, strides and errors."""

import contextlib
import copy
import itertools
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_support import enabled, log, on_both, served

import convprim.torch

pytest.importorskip("expecttest", reason="PyTorch's samples need it")
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

# Importing the samples has locked the flags of torch.backends, which other tests set.
torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FUNCTIONS = convprim.torch.functional.__all__
NORMS = ["batch_norm", "group_norm", "instance_norm", "layer_norm"]
OPERATORS = [info for info in op_db if info.name.removeprefix("nn.functional.") in FUNCTIONS + NORMS]
MODULE_NAMES = r"(Conv|ConvTranspose|MaxPool|AvgPool|BatchNorm|InstanceNorm)\dd|GroupNorm|LayerNorm"
MODULES = [info for info in module_db if re.fullmatch(MODULE_NAMES, info.module_cls.__name__)]
MOST_SAMPLES = 40  # max pooling has thousands, of which every so many are taken
# Twice the unit roundoff for 16 bits, since stock rounds before the bias too.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
each_type = pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def without_tf32():
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield
    torch.backends.cudnn.allow_tf32 = before


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


def results(function, arguments, keywords, arrange=lambda tensor: tensor):
    """The outputs, the gradients and the arguments afterwards; or the error."""

    def fresh(tensor):
        return arrange(tensor.detach().clone()).requires_grad_(tensor.requires_grad)

    arguments, keywords = tree_map_only(torch.Tensor, fresh, (arguments, keywords))
    tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
    if isinstance(function, torch.nn.Module):
        tensors += [*function.parameters(), *function.buffers()]
    try:
        outputs = tree_leaves(function(*arguments, **keywords))
        y, inputs = outputs[0], [tensor for tensor in tensors if tensor.requires_grad]
        dy = torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype)
        gradients = torch.autograd.grad(y, inputs, arrange(dy), allow_unused=True) if y.requires_grad else []
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        return error
    return [*outputs, *(gradient for gradient in gradients if gradient is not None), *tensors]


def assert_same(ours, stock, exact, context):
    """`exact` is stock's result in double. We may be as far from it as stock is, and the type's tolerance more."""
    if isinstance(stock, Exception):
        is_a_gap = isinstance(stock, NotImplementedError) or "Unsupported memory format" in str(stock)
        assert is_a_gap or (isinstance(ours, type(stock)) and str(ours) == str(stock)), (ours, stock, context)
        return
    assert not isinstance(ours, Exception), (ours, context)
    for index, (own, theirs, truth) in enumerate(zip(ours, stock, exact, strict=True)):
        assert (own.dtype, own.shape) == (theirs.dtype, theirs.shape), (index, context)
        steps = zip(own.shape, own.stride(), theirs.stride(), strict=True)
        assert all(size == 1 or first == second for size, first, second in steps) or own.numel() == 0, (index, context)
        if not own.is_floating_point():
            assert torch.equal(own, truth), (index, context)
        elif own.numel() > 0:
            own, theirs, truth = (tensor.double().nan_to_num(1e9, 2e9, -2e9) for tensor in (own, theirs, truth))
            allowed = TOLERANCES[stock[0].dtype] * truth.abs().max().clamp(min=1)
            assert (own - truth).abs().max() <= allowed + (theirs - truth).abs().max(), (index, context)


def double(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


@on_both
@each_type
@pytest.mark.parametrize("info", OPERATORS, ids=lambda info: info.full_name)
def test_operator_samples(info, device, dtype):
    if info.variant_test_name == "without_cudnn" and device == "cpu":
        pytest.skip("it is a variant for the GPU")
    samples = list(info.sample_inputs(device, dtype, requires_grad=True))
    samples = samples[:: len(samples) // MOST_SAMPLES | 1]
    if info.error_inputs_func is not None and dtype is torch.float32:
        samples += [error.sample_input for error in info.error_inputs(device)]
    function = getattr(convprim.torch.functional, info.name.removeprefix("nn.functional."), None)
    with log() as lines:
        for sample, arrange in itertools.product(samples, [torch.Tensor.contiguous, channels_last]):
            call = (sample.input, *sample.args), sample.kwargs
            stock, exact = results(info.op, *call, arrange), results(info.op, *call, double)
            with enabled():
                assert_same(results(info.op, *call, arrange), stock, exact, (sample.summary(), arrange))
            if function is not None and not isinstance(stock, Exception):
                assert_same(results(function, *call, arrange), stock, exact, ("functional", sample.summary(), arrange))
    assert served(lines)


@on_both
@pytest.mark.parametrize("way", ["enable", "convert"])
@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
def test_module_samples(info, way, device):
    samples = info.module_inputs_func(info, device=device, dtype=torch.float32, requires_grad=True, training=True)
    for sample, training in itertools.product(samples, [True, False][: 1 + ("Norm" in info.name)]):
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        module = module.to(device).train(training)
        call = sample.forward_input.args, sample.forward_input.kwargs
        stock, exact = results(copy.deepcopy(module), *call), results(copy.deepcopy(module).double(), *call, double)
        with enabled() if way == "enable" else contextlib.nullcontext():
            ours = results(module if way == "enable" else convprim.torch.convert(module), *call)
        assert_same(ours, stock, exact, sample.desc)
