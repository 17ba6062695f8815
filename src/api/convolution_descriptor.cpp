// The C API: convolution descriptors, and the sizes that follow from them.
#include "api/convolution.h"

namespace convprim {
namespace {

// Checks what x and dy have in common as the input of a filter.
void check_filter(const TensorDescriptor& data, const char* data_name, const TensorDescriptor& w, const char* w_name,
                  const convprimConvolutionDescriptor& conv) {
  const int64_t filters = w.tensor.dims[kN];
  require(data.rank == conv.window.rank + 2, data_name, " has ", data.rank - 2, " spatial axes, but conv has ",
          conv.window.rank);
  require(w.rank == data.rank, w_name, " has ", w.rank - 2, " spatial axes, but conv has ", conv.window.rank);
  require(filters >= 1, w_name, " has 0 filters, but must have at least 1");
  require(filters % conv.groups == 0, w_name, " has ", filters, " filters, which do not divide into ", conv.groups,
          " groups");
}

}  // namespace

OperandNames operand_names(Pass pass) {
  constexpr OperandNames kNames[] = {{"x", "w", "y"}, {"dx", "w", "dy"}, {"x", "dw", "dy"}};
  return kNames[int(pass)];
}

const char* output_name(Pass pass) {
  const OperandNames names = operand_names(pass);
  return pass == Pass::kForward ? names.y : pass == Pass::kBackwardData ? names.x : names.w;
}

TensorDescriptor convolution_output(Pass pass, convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                                    convprimConvolutionDescriptor_t conv, Axis (&axes)[kSpatialRank]) {
  const OperandNames names = operand_names(pass);
  const Tensor& input = ready_of_any_type(x, pass == Pass::kBackwardData ? "dxDesc" : "xDesc").tensor;
  const Tensor& filter = ready_of_any_type(w, pass == Pass::kBackwardFilter ? "dwDesc" : "wDesc").tensor;
  const int64_t groups = ready(conv, "conv").groups, channels = input.dims[kC];
  check_filter(*x, names.x, *w, names.w, *conv);
  require(channels % groups == 0 && channels / groups == filter.dims[kC], names.w, " has ", filter.dims[kC],
          " input channels per group, but ", names.x, " has ", channels, " channels in ", groups,
          groups == 1 ? " group" : " groups");
  for (int i = 0, at = kSpatialRank - conv->window.rank; at < kSpatialRank; ++i, ++at)
    axes[at] = conv->window.slide(i, input.dims[kD + at], filter.dims[kD + at], false, names.w);
  TensorDescriptor y = with_spatial_sizes(*x, axes, &Axis::output);
  y.tensor.dims[kC] = filter.dims[kN];
  return y;
}

}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimCreateConvolutionDescriptor(convprimConvolutionDescriptor_t* conv) {
  return create_descriptor(conv, "conv");
}

convprimStatus_t convprimDestroyConvolutionDescriptor(convprimConvolutionDescriptor_t conv) {
  return destroy_descriptor(conv);
}

convprimStatus_t convprimSetConvolutionDescriptor(convprimConvolutionDescriptor_t conv, int spatialRank,
                                                  const int64_t* padBefore, const int64_t* padAfter,
                                                  const int64_t* stride, const int64_t* dilation, int64_t groups) {
  return guarded([&] {
    require(groups >= 1, "groups is ", groups, ", but must be at least 1");
    non_null(conv, "conv").window = Window::checked(spatialRank, padBefore, padAfter, stride, dilation);
    conv->groups = groups;
  });
}

convprimStatus_t convprimSetConvolution2dDescriptor(convprimConvolutionDescriptor_t conv, int64_t padH, int64_t padW,
                                                    int64_t strideH, int64_t strideW, int64_t dilationH,
                                                    int64_t dilationW, int64_t groups) {
  const int64_t pad[] = {padH, padW}, stride[] = {strideH, strideW}, dilation[] = {dilationH, dilationW};
  return convprimSetConvolutionDescriptor(conv, 2, pad, pad, stride, dilation, groups);
}

convprimStatus_t convprimSetConvolutionMath(convprimConvolutionDescriptor_t conv, convprimMath_t math) {
  return guarded([&] { non_null(conv, "conv").math = checked_enum<Math>(math, CONVPRIM_MATH_STRICT, "math"); });
}

convprimStatus_t convprimSetConvolutionMode(convprimConvolutionDescriptor_t conv, convprimConvolutionMode_t mode) {
  return guarded([&] { non_null(conv, "conv").flipped = checked_enum<bool>(mode, CONVPRIM_MODE_CONVOLUTION, "mode"); });
}

convprimStatus_t convprimSetConvolutionKernel(convprimConvolutionDescriptor_t conv, const char* kernel) {
  return guarded([&] { non_null(conv, "conv").kernel = kernel != nullptr ? kernel : ""; });
}

convprimStatus_t convprimGetConvolutionDescriptor(convprimConvolutionDescriptor_t conv, int* spatialRank,
                                                  int64_t* padBefore, int64_t* padAfter, int64_t* stride,
                                                  int64_t* dilation, int64_t* groups) {
  return guarded([&] {
    ready(conv, "conv").window.get(spatialRank, padBefore, padAfter, stride, dilation);
    give(groups, conv->groups);
  });
}

convprimStatus_t convprimGetConvolutionMath(convprimConvolutionDescriptor_t conv, convprimMath_t* math) {
  return guarded([&] { give(math, non_null(conv, "conv").math); });
}

convprimStatus_t convprimGetConvolutionMode(convprimConvolutionDescriptor_t conv, convprimConvolutionMode_t* mode) {
  return guarded([&] { give(mode, non_null(conv, "conv").flipped); });
}

convprimStatus_t convprimGetConvolutionOutputDims(convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                  convprimConvolutionDescriptor_t conv, int64_t* dims) {
  return guarded([&] {
    Axis axes[kSpatialRank];
    write_dims(convolution_output(Pass::kForward, xDesc, wDesc, conv, axes), &non_null(dims, "dims"));
  });
}

convprimStatus_t convprimGetConvolutionInputDims(convprimTensorDescriptor_t dyDesc, convprimTensorDescriptor_t wDesc,
                                                 convprimConvolutionDescriptor_t conv, const int64_t* outputPadding,
                                                 int64_t* dims) {
  return guarded([&] {
    const Tensor &dy = ready_of_any_type(dyDesc, "dyDesc").tensor, &w = ready_of_any_type(wDesc, "wDesc").tensor;
    const Window& window = ready(conv, "conv").window;
    check_filter(*dyDesc, "dy", *wDesc, "w", *conv);
    require(dy.dims[kC] == w.dims[kN], "dy has ", dy.dims[kC], " channels, but w has ", w.dims[kN], " filters");
    Axis axes[kSpatialRank];
    for (int i = 0, at = kSpatialRank - window.rank; at < kSpatialRank; ++i, ++at) {
      Axis& axis = axes[at] = window.axis(i, w.dims[kD + at], "w");
      const int64_t steps = dy.dims[kD + at] - 1, extra = outputPadding != nullptr ? outputPadding[i] : 0;
      require(extra >= 0 && extra < axis.stride, "outputPadding[", i, "] is ", extra,
              ", but must be at least 0 and below the stride, ", axis.stride);
      require(steps <= kMaxSize / axis.stride, "dx would pass 2^48 elements along spatial axis ", i);
      axis.input = steps * axis.stride + axis.reach() + extra - axis.pad - window.pad_after[i];
      require(axis.input >= 1, "the padding leaves dx a size of ", axis.input, " along spatial axis ", i);
    }
    TensorDescriptor dx = with_spatial_sizes(*dyDesc, axes, &Axis::input);
    dx.tensor.dims[kC] = w.dims[kC] * conv->groups;
    write_dims(dx, &non_null(dims, "dims"));
  });
}
