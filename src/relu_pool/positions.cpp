#include "relu_pool/positions.h"

#include "cpu/parallel.h"

namespace convprim {

template <class From, class To>
void translate_winners(Context& context, const Pooling& pooling, const Tensor& pooled, const From* from, To* to) {
  if (pooled.elements() == 0) return;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::translate_winners(context, pooling, pooled, from, to);
#endif
  const WinnerNames<WideDivisor> names(pooling, pooled);
  cpu::parallel_for(context, pooled.elements(), [&](int64_t element) {
    const auto place = names.place_of(element);
    to[place.offset] = names.other_name(place, from[place.offset]);
  });
}

template void translate_winners(Context&, const Pooling&, const Tensor&, const int32_t*, int64_t*);
template void translate_winners(Context&, const Pooling&, const Tensor&, const int64_t*, int32_t*);

}  // namespace convprim
