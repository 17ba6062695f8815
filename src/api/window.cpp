// The geometry that convolution and pooling descriptors share.
#include <algorithm>

#include "api/descriptors.h"

namespace convprim {
namespace {

void read_values(const int64_t* values, int rank, int64_t least, const char* name, int64_t* to) {
  non_null(values, name);
  for (int i = 0; i < rank; ++i) {
    if (least == 0 && values[i] < 0) {
      fail(CONVPRIM_STATUS_NOT_SUPPORTED, name, "[", i, "] is ", values[i], ", but negative padding is not supported");
    }
    require(values[i] >= least && values[i] <= kMaxSize, name, "[", i, "] is ", values[i], ", but must be from ", least,
            " to 2^48");
    to[i] = values[i];
  }
}

}  // namespace

Window Window::checked(int rank, const int64_t* pad_before, const int64_t* pad_after, const int64_t* stride,
                       const int64_t* dilation) {
  require(rank >= 1 && rank <= kSpatialRank, "spatialRank is ", rank, ", but must be 1, 2 or 3");
  Window window;
  window.rank = rank;
  read_values(pad_before, rank, 0, "padBefore", window.pad_before);
  read_values(pad_after, rank, 0, "padAfter", window.pad_after);
  read_values(stride, rank, 1, "stride", window.stride);
  read_values(dilation, rank, 1, "dilation", window.dilation);
  return window;
}

void Window::get(int* rank_out, int64_t* pad_before_out, int64_t* pad_after_out, int64_t* stride_out,
                 int64_t* dilation_out) const {
  give(rank_out, rank);
  for (const auto& [from, to] : {std::pair(pad_before, pad_before_out), std::pair(pad_after, pad_after_out),
                                 std::pair(stride, stride_out), std::pair(dilation, dilation_out)})
    if (to != nullptr) std::copy_n(from, rank, to);
}

Axis Window::axis(int i, int64_t taps, const char* name) const {
  require(taps - 1 <= kMaxSize / dilation[i], name, " has ", taps, " taps at dilation ", dilation[i],
          " along spatial axis ", i, ", which reach past 2^48");
  return {1, 1, taps, stride[i], taps > 1 ? dilation[i] : 1, pad_before[i]};
}

Axis Window::slide(int i, int64_t input, int64_t taps, bool ceil_mode, const char* name) const {
  Axis result = axis(i, taps, name);
  const int64_t padded = input + pad_before[i] + pad_after[i];
  result.input = input;
  result.output = floor_div(padded - result.reach() + (ceil_mode ? stride[i] - 1 : 0), stride[i]) + 1;
  // In ceil mode the last window must start inside the input or the padding before it.
  if (ceil_mode && result.position(result.output - 1, 0) >= input) --result.output;
  require(result.output >= 1, name, " spans ", result.reach(), " along spatial axis ", i, ", but the input has ", input,
          " there (", padded, " with padding)");
  if (result.output == 1) result.stride = 1;
  return result;
}

}  // namespace convprim
