// Batched complex transforms on cuFFT, in place and unscaled.
#pragma once
#include "core/tensor.h"
#include "runtime/context.h"

namespace convprim {

// Point p of transform t lies at t * batch_stride + p * point_stride, in complex numbers. The last axis is innermost.
// Lengths have no prime factor above 7, and may be 1.
struct Transforms {
  int64_t lengths[kSpatialRank] = {1, 1, 1};
  int64_t batch = 1, batch_stride = 0, point_stride = 1;
  bool is_double = false;
};

// A bound on cuFFT's work area for transforms of this many bytes in all.
constexpr double cufft_work_bytes(double data_bytes) { return 2 * data_bytes + (64 << 10); }

// Throws MissingLibrary. A run calls it before writing any output.
void load_cufft(Context& context);

// `sign` is that of the exponent. `work_area` is aligned to 256 bytes and has cufft_work_bytes().
void transform(Context& context, const Transforms& transforms, void* data, int sign, void* work_area);

}  // namespace convprim
