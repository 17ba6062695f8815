// The last step of im2col.folded: each output adds up the products that its taps made of their inputs.
#pragma once
#include "core/call.h"

namespace convprim::im2col {

constexpr int kMostTerms = 64, kMostJumps = 32;  // of an output, and of all axes added up
constexpr int kTermsInFlight = 4;
static_assert(kMostTerms % kTermsInFlight == 0);

// As in a transposed convolution, input i and tap t reach the output i * stride + t * dilation - pad. The stride or the
// dilation is 1. So if o + pad = q * stride + r, the j-th term of output o has the tap r + j * stride and the input
// q - j * dilation, for each j below `jumps` where both exist.
struct FoldAxis {
  Divisor outputs, stride;
  int inputs, taps, dilation, pad, jumps;
  int input_step, tap_step;  // in the products
  int output_stride;
};

struct Fold {
  // One jump along each axis, in one split of the sum.
  struct Term {
    int offset;
    uint32_t jumps;  // a bit for each; the innermost axis has the lowest
  };

  FoldAxis axes[kSpatialRank];
  int images, channels;
  int origin, image_step, channel_step;  // in the products
  int image_stride, channel_stride;      // of the output
  int term_count;
  Term terms[kMostTerms];
};

void launch_fold(Context& context, const Fold& fold, const float* products, DataType type, void* output,
                 const Epilogue<float>& epilogue);

}  // namespace convprim::im2col
