// A convolution to test, as a struct and as a line of text.
#pragma once
#include <optional>

#include "harness/device.h"

namespace test {

constexpr convprimPass_t kForward = CONVPRIM_PASS_FORWARD, kBackwardData = CONVPRIM_PASS_BACKWARD_DATA,
                         kBackwardFilter = CONVPRIM_PASS_BACKWARD_FILTER;

// A sliding window. Each list has a number per spatial axis, or one for all of them.
struct Window {
  Dims filter = {1}, stride = {1}, dilation = {1}, pad = {0};
  Dims after;  // the padding after; empty for the same as `pad`

  // The same window with `rank` numbers in every list.
  Window expanded(size_t rank) const;
  // A size is below 1 where the window does not fit.
  Dims output_size(const Dims& input_size, bool ceil_mode = false) const;
};

struct Pool : Window {
  convprimPoolingMode_t mode = CONVPRIM_POOLING_MAX;
  bool ceil_mode = false;

  Dims output_dims(const Dims& input_dims) const;
  Owned<convprimPoolingDescriptor_t> describe(size_t spatial_rank) const;
};

struct Activation {
  convprimActivationMode_t mode = CONVPRIM_ACTIVATION_IDENTITY;
  double parameter = 0;

  Owned<convprimActivationDescriptor_t> describe() const;
};

// The text is words in any order, and what it leaves out keeps the default below:
//   n=2 c=64 k=64 groups=1 size=14x14 filter=3x3 stride=2 dilation=1 pad=1 after=0x1 flip
//   pass=forward|data|filter type=float|double|half|bfloat16 math=default|tf32|strict float_dw alpha=2 beta=-0.5
//   layout=S for all tensors, or x=S w=S y=S z=S, where S is nchw|nhwc|odd|broadcast[,gap8][,shift1]
//   workspace_shift=1 seed=7
// and, for the fused call (beta then scales z, or y if there is no z=S):
//   bias float_bias activation=relu|leaky|clipped|sigmoid|tanh|elu|silu|gelu parameter=0.25
//   pool=max|average|average_inside pool_filter=2 pool_stride=2 pool_dilation=1 pool_pad=0 pool_after=0 pool_ceil
struct Case : Window {
  std::optional<convprimPass_t> pass;  // none: all three, or forward alone if anything is fused
  convprimDataType_t type = kFloat;
  convprimMath_t math = CONVPRIM_MATH_DEFAULT;
  int64_t n = 1, c = 1, k = 1, groups = 1;  // c and k count all groups
  Dims size = {1};                          // of the input; its length is the spatial rank
  bool flip = false, float_dw = false;
  Storage x, w, y;
  int64_t workspace_shift = 1;  // in elements; aligning it then leaves no slack to hide an overrun
  double alpha = 1, beta = 0;   // results are compared exactly if both are multiples of 1/8
  int64_t seed = 0;             // of the data

  bool bias = false, float_bias = false;  // either gives a bias
  std::optional<Storage> z;
  Activation activation;
  std::optional<Pool> pool;

  Case() = default;
  Case(const std::string& text);                       // NOLINT(google-explicit-constructor)
  Case(const char* text) : Case(std::string(text)) {}  // NOLINT(google-explicit-constructor)
  std::string text() const;
  // A copy with more words applied.
  Case with(const std::string& words) const { return {text() + " " + words}; }

  bool has_bias() const { return bias || float_bias; }
  bool is_fused() const { return has_bias() || z || pool || activation.mode != CONVPRIM_ACTIVATION_IDENTITY; }
  Dims x_dims() const;
  Dims w_dims() const;
  Dims y_dims() const;  // before any pooling
  convprimDataType_t w_type() const;
  double multiply_adds() const;
  Owned<convprimConvolutionDescriptor_t> describe() const;
};

}  // namespace test
