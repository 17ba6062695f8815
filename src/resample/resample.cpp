// The passes of resample.h on the host, and the choice of device.
#include "cpu/parallel.h"
#include "resample/elements.h"

namespace convprim {
namespace {

template <class Pass>
void on_host(Context& context, const Pass& pass) {
  const Tensor places = places_of(pass);
  const Order order(places);
  const int along = order.dims[0];
  with_type(places.type, [&](auto zero) {
    cpu::parallel_for(context, places.elements() / places.dims[along], [&](int64_t row) {
      Place at = {};
      for (int i = 1; i < kRank; ++i) {
        at[order.dims[i]] = row % places.dims[order.dims[i]];
        row /= places.dims[order.dims[i]];
      }
      for (; at[along] < places.dims[along]; ++at[along]) visit<decltype(zero), 1>(pass, at, along);
    });
  });
}

}  // namespace

void pointwise(Context& context, const Pointwise& pass) {
  if (pass.out.tensor.elements() == 0) return;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::pointwise(context, pass);
#endif
  on_host(context, pass);
}

void sum_copies(Context& context, const CopySum& pass) {
  if (pass.small.elements() == 0) return;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::sum_copies(context, pass);
#endif
  on_host(context, pass);
}

void sum_taps(Context& context, const TapSum& pass) {
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::sum_taps(context, pass);
#endif
  on_host(context, pass);
}

}  // namespace convprim
