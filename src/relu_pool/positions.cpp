#include "relu_pool/positions.h"

#include "cpu/parallel.h"

namespace convprim {

template <class From, class To>
void translate_winners(Context& context, const Pooling& pooling, const Tensor& pooled, const From* from, To* to) {
  if (pooled.elements() == 0) return;
  const WinnerNames names(pooling, pooled);
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::translate_winners(context, names, from, to);
#endif
  cpu::parallel_for(context, names.elements(), [&](int64_t element) { names.translate(element, from, to); });
}

template void translate_winners(Context&, const Pooling&, const Tensor&, const int32_t*, int64_t*);
template void translate_winners(Context&, const Pooling&, const Tensor&, const int64_t*, int32_t*);

}  // namespace convprim
