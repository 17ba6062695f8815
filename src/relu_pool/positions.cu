// A thread owns one element.
#include "relu_pool/positions.h"
#include "runtime/launch.h"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256;

template <class From, class To>
__global__ void __launch_bounds__(kThreads)
    translate_winners_kernel(const __grid_constant__ WinnerNames names, const From* from, To* to) {
  names.translate(int64_t(blockIdx.x) * kThreads + threadIdx.x, from, to);
}

}  // namespace

template <class From, class To>
void translate_winners(Context& context, const WinnerNames& names, const From* from, To* to) {
  const Grid grid{unsigned(ceil_div(names.elements(), kThreads)), kThreads};
  launch(context, translate_winners_kernel<From, To>, grid, names, from, to);
}

template void translate_winners(Context&, const WinnerNames&, const int32_t*, int64_t*);
template void translate_winners(Context&, const WinnerNames&, const int64_t*, int32_t*);

}  // namespace convprim::gpu
