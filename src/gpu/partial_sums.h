// The second step of a split reduction: adds the partial results, in an order that the arguments alone decide.
#pragma once
#include <optional>

#include "core/epilogue.h"
#include "core/tensor.h"
#include "plain/sum.h"
#include "runtime/context.h"

namespace convprim {

struct PartialSums {
  Tensor partial;  // the strides of one result: the output's dims in any packed order, as by output.packed(layout)
  const void* partials;  // `splits` results back to back, as float (double for a double output), aligned to 16 bytes
  int splits;
  Tensor output;  // with any strides. Its channel, for the bias, is its index along kC.
  void* to;
  Epilogue<double> epilogue;
  // L2 then drops the partial results, and does not write them to memory. That takes about a microsecond.
  bool discards = true;
};

// Sums that are not finite are made again by `plain`, unless it is empty. The `others` are not mended, and share the
// launch if their output has the same type.
void add_partial_sums(Context& context, const PartialSums& sums, const PlainSum& plain = {},
                      const std::optional<PartialSums>& others = {});

// Those of the bias's gradient of a fused backward-filter, if it has one. It gets the call's alpha and beta.
std::optional<PartialSums> bias_sums(const float* partials, int splits, const std::optional<Tensor>& dbias,
                                     const Buffers& buffers);

inline size_t partial_sums_bytes(const Tensor& output, int64_t splits) {
  return size_t(output.elements()) * size_t(splits) * (output.type == DataType::kDouble ? 8 : 4);
}

// The launch included. Writing the partial results is not.
inline double partial_sums_microseconds(const DeviceFacts& device, const Tensor& output, int64_t splits) {
  return kLaunchMicroseconds + double(partial_sums_bytes(output, splits) + output.bytes()) / device.bytes_per_us;
}

// Where a kernel puts its sums, and what it does to them on the way.
struct SumTarget {
  void* data;
  Epilogue<double> epilogue;
  PlainSum plain;
};

}  // namespace convprim
