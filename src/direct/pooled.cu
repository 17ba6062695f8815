// A thread owns one pooled element.
#include "direct/pooled.h"
#include "runtime/launch.h"

namespace convprim::direct {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads) pooled_kernel(const __grid_constant__ Pooled pooled, const T* x, const T* w,
                                                          T* y, const Epilogue<Accumulator<T>> epilogue) {
  pooled.compute(int64_t(blockIdx.x) * kThreads + threadIdx.x, x, w, y, epilogue);
}

}  // namespace

void run_pooled_on_gpu(const Pooled& pooled, const Buffers& buffers, Context& context) {
  with_type(pooled.problem.type(), [&](auto zero) {
    using T = decltype(zero);
    launch(context, pooled_kernel<T>, {unsigned(ceil_div(pooled.fused.pooled.elements(), kThreads)), kThreads}, pooled,
           static_cast<const T*>(buffers.x), static_cast<const T*>(buffers.w), static_cast<T*>(buffers.y),
           buffers.epilogue.as<Accumulator<T>>());
  });
}

}  // namespace convprim::direct
