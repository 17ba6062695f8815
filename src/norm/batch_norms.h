// The small arrays of many batch norms at once: running statistics, and folding for inference.
#pragma once
#include "convprim.h"
#include "norm/pass.h"

namespace convprim {

HOST_DEVICE void process_channel(const convprimRunningStatistics_t& norm, int64_t channel) {
  const auto type = DataType(norm.type);
  update_running({norm.runningMean, norm.runningVariance, type, norm.momentum}, channel, double(norm.count),
                 read_as<double>(norm.mean, sum_type(type), channel),
                 read_as<double>(norm.variance, sum_type(type), channel));
}

HOST_DEVICE void process_channel(const convprimBatchNormFold_t& norm, int64_t channel) {
  const auto type = DataType(norm.type);
  auto read = [&](const void* array, double absent) { return read_or(array, type, channel, absent); };
  const double scale = read(norm.weight, 1) / std::sqrt(read(norm.runningVariance, 1) + norm.epsilon);
  const double shift = (read(norm.convolutionBias, 0) - read(norm.runningMean, 0)) * scale + read(norm.bias, 0);
  write_as(norm.scale, sum_type(type), channel, scale);
  write_as(norm.shift, sum_type(type), channel, shift);
}

namespace gpu {
// Entry is either of the two structs.
template <class Entry>
void process_batch_norms(Context& context, const Entry* norms, int count);
}  // namespace gpu

template <class Entry>
void process_batch_norms([[maybe_unused]] Context& context, const Entry* norms, int count) {
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::process_batch_norms(context, norms, count);
#endif
  for (int i = 0; i < count; ++i)
    for (int64_t channel = 0; channel < norms[i].channels; ++channel) process_channel(norms[i], channel);
}

}  // namespace convprim
