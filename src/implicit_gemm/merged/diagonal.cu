// A thread owns one element of the filter that is written. These kernels are shorter than a launch, so they let the
// next one start before they do.
#include "gpu/overlap.cuh"
#include "implicit_gemm/merged/diagonal.h"
#include "transform/coordinates.h"

namespace convprim::merged {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  Diagonal diagonal;
  Coordinates written;
};

// T is any type of the elements' size.
template <class T>
__global__ void __launch_bounds__(kThreads)
    widen_kernel(const __grid_constant__ Arguments arguments, const T* from, T* to) {
  const Tensor &narrow = arguments.diagonal.narrow, &wide = arguments.diagonal.wide;
  int64_t at[kRank];
  const bool exists = arguments.written.find(int64_t(blockIdx.x) * kThreads + threadIdx.x, at);
  const int64_t channel = at[kC] - arguments.diagonal.first_channel(int(at[kN]));
  int copy = int(at[kN]);
  const int filter = arguments.diagonal.filters.peel(copy);
  allow_next_kernel();
  wait_for_previous_kernel();
  if (!exists) return;
  to[wide.offset(at[kN], at[kC], at[kD], at[kH], at[kW])] =
      channel >= 0 && channel < narrow.dims[kC] ? from[narrow.offset(filter, channel, at[kD], at[kH], at[kW])] : 0;
}

template <class T>
__global__ void __launch_bounds__(kThreads) narrow_kernel(const __grid_constant__ Arguments arguments,
                                                          const float* from, T* to, const Epilogue<float> epilogue) {
  const Tensor &narrow = arguments.diagonal.narrow, &wide = arguments.diagonal.wide;
  int64_t at[kRank];
  const bool exists = arguments.written.find(int64_t(blockIdx.x) * kThreads + threadIdx.x, at);
  const int64_t channel = at[kC] + arguments.diagonal.first_channel(int(at[kN]));
  const int64_t offset = narrow.offset(at[kN], at[kC], at[kD], at[kH], at[kW]);
  allow_next_kernel();
  wait_for_previous_kernel();
  if (!exists) return;
  float sum = 0;
  for (int64_t copy = 0; copy * narrow.dims[kN] < wide.dims[kN]; ++copy)
    sum += from[wide.offset(at[kN] + copy * narrow.dims[kN], channel + copy * narrow.dims[kC], at[kD], at[kH], at[kW])];
  to[offset] = epilogue.finish<T>(sum, offset, 0);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    repeat_kernel(const Epilogue<float> epilogue, int channels, int count, float* terms) {
  const int index = int(blockIdx.x * kThreads + threadIdx.x);
  allow_next_kernel();
  wait_for_previous_kernel();
  if (index >= count) return;
  terms[index] = epilogue.scale_of<T>(index % channels);
  terms[count + index] = epilogue.bias_of<T>(index % channels);
}

Grid grid_for(const Tensor& written) { return overlapping(unsigned(ceil_div(written.elements(), kThreads)), kThreads); }

}  // namespace

void widen(Context& context, const Diagonal& diagonal, const void* narrow, void* wide) {
  auto copy = [&](auto zero) {
    using T = decltype(zero);
    launch(context, widen_kernel<T>, grid_for(diagonal.wide), {diagonal, Coordinates(diagonal.wide)},
           static_cast<const T*>(narrow), static_cast<T*>(wide));
  };
  diagonal.wide.type == DataType::kFloat ? copy(uint32_t{}) : copy(uint16_t{});
}

void narrow(Context& context, const Diagonal& diagonal, const void* wide, void* narrow,
            const Epilogue<float>& epilogue) {
  with_type(diagonal.narrow.type, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (sizeof(T) <= sizeof(float)) {
      launch(context, narrow_kernel<T>, grid_for(diagonal.narrow), {diagonal, Coordinates(diagonal.narrow)},
             static_cast<const float*>(wide), static_cast<T*>(narrow), epilogue);
    }
  });
}

Epilogue<double> repeat_terms(Context& context, const Epilogue<double>& epilogue, DataType type, int channels,
                              int copies, float* terms) {
  const int count = channels * copies;
  launch(context, type == DataType::kHalf ? repeat_kernel<Half> : repeat_kernel<Bfloat16>,
         overlapping(ceil_div(count, kThreads), kThreads), epilogue.as<float>(), channels, count, terms);
  return {1, epilogue.beta, epilogue.residual, terms + count, 1, true, epilogue.activation, terms};
}

}  // namespace convprim::merged
