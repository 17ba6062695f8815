// A thread owns a few elements, and loads them all before it stores any.
#include <algorithm>

#include "relu_pool/positions.h"
#include "runtime/launch.h"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256, kEach = 4;

template <class Names, class From, class To, class Index = typename Names::Index>
__global__ void __launch_bounds__(kThreads)
    translate_winners_kernel(const __grid_constant__ Names names, Index elements, const From* from, To* to) {
  const Index first = Index(blockIdx.x) * kThreads * kEach + Index(threadIdx.x);
  typename Names::Place places[kEach];
  From given[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    places[i] = names.place_of(min(first + i * kThreads, elements - 1));
    given[i] = from[places[i].offset];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (first + i * kThreads < elements) to[places[i].offset] = names.other_name(places[i], given[i]);
}

bool fits_32_bits(const Pooling& pooling, const Tensor& pooled) {
  constexpr int64_t kMost = 1 << 29;
  double pixels = 1;
  for (const Axis& axis : pooling.axes) {
    if (std::max({axis.pad, axis.dilation, axis.reach(), axis.stride * axis.output}) > kMost) return false;
    pixels *= double(axis.input);
  }
  return pixels <= kMost && std::max(pooled.elements(), pooled.span()) <= 2 * kMost;
}

}  // namespace

template <class From, class To>
void translate_winners(Context& context, const Pooling& pooling, const Tensor& pooled, const From* from, To* to) {
  const Grid grid{unsigned(ceil_div(pooled.elements(), kThreads * kEach)), kThreads};
  auto run = [&](const auto& names) {
    using Names = std::decay_t<decltype(names)>;
    launch(context, translate_winners_kernel<Names, From, To>, grid, names, typename Names::Index(pooled.elements()),
           from, to);
  };
  if (fits_32_bits(pooling, pooled)) return run(WinnerNames<Divisor>(pooling, pooled));
  run(WinnerNames<WideDivisor>(pooling, pooled));
}

template void translate_winners(Context&, const Pooling&, const Tensor&, const int32_t*, int64_t*);
template void translate_winners(Context&, const Pooling&, const Tensor&, const int64_t*, int32_t*);

}  // namespace convprim::gpu
