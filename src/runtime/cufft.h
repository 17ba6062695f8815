// Batched complex transforms on cuFFT, in place and unscaled.
#pragma once
#include <algorithm>
#include <memory>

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

// The work area for transforms of this many bytes in all, and for one. cuFFT mostly needs as much as the data, but
// allows itself 8 times that. A batch for which it asks too much runs in pieces, at worst of one transform each.
constexpr double cufft_work_bytes(double data_bytes, double transform_bytes) {
  return std::max(2 * data_bytes, 8 * transform_bytes) + (64 << 10);
}

// Throws MissingLibrary. A run calls it before writing any output. The cuFFT plans that the run goes on to use are kept
// while `user` lives, so a later run with the same user makes none, and can be captured.
void load_cufft(Context& context, const std::shared_ptr<const void>& user);

// `sign` is that of the exponent. `work_area` is aligned to 256 bytes and has cufft_work_bytes().
void transform(Context& context, const Transforms& transforms, void* data, int sign, void* work_area);

}  // namespace convprim
