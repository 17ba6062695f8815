// A thread owns one element of the filter that is written.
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
  follow_previous_kernel();
  if (!exists) return;
  to[wide.offset(at[kN], at[kC], at[kD], at[kH], at[kW])] =
      channel >= 0 && channel < narrow.dims[kC] ? from[narrow.offset(at[kN], channel, at[kD], at[kH], at[kW])] : 0;
}

template <class T>
__global__ void __launch_bounds__(kThreads) narrow_kernel(const __grid_constant__ Arguments arguments,
                                                          const float* from, T* to, const Epilogue<float> epilogue) {
  const Tensor &narrow = arguments.diagonal.narrow, &wide = arguments.diagonal.wide;
  int64_t at[kRank];
  const bool exists = arguments.written.find(int64_t(blockIdx.x) * kThreads + threadIdx.x, at);
  const int64_t channel = at[kC] + arguments.diagonal.first_channel(int(at[kN]));
  const int64_t offset = narrow.offset(at[kN], at[kC], at[kD], at[kH], at[kW]);
  follow_previous_kernel();
  if (exists) to[offset] = epilogue.finish<T>(from[wide.offset(at[kN], channel, at[kD], at[kH], at[kW])], offset, 0);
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

}  // namespace convprim::merged
