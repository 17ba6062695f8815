// The second step of a split reduction: adds the partial results, in an order that the arguments alone decide.
#pragma once
#include "core/epilogue.h"
#include "core/tensor.h"
#include "plain/sum.h"
#include "runtime/context.h"

namespace convprim {

// `partials` holds `splits` results back to back, as float (double for a double output), and is aligned to 16 bytes.
// `partial` gives the strides of one of them: the output's dims, packed in any axis order, as by output.packed(layout).
// The output has any strides. Its channel, for the bias, is its index along kC. Sums that are not finite are made again
// by `plain`, unless it is empty.
void add_partial_sums(Context& context, const Tensor& partial, const void* partials, int splits, const Tensor& output,
                      void* to, const Epilogue<double>& epilogue, const PlainSum& plain = {});

// The same for the bias's gradient of a fused backward-filter, which gets the call's alpha and beta.
void add_bias_sums(Context& context, const float* partials, int splits, const Tensor& dbias, const Buffers& buffers);

inline size_t partial_sums_bytes(const Tensor& output, int64_t splits) {
  return size_t(output.elements()) * size_t(splits) * (output.type == DataType::kDouble ? 8 : 4);
}

// The launch included. Writing the partial results is not.
inline double partial_sums_microseconds(const DeviceFacts& device, const Tensor& output, int64_t splits) {
  return kLaunchMicroseconds + double(partial_sums_bytes(output, splits) + output.bytes()) / device.bytes_per_us;
}

}  // namespace convprim
