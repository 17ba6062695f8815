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

// Within a group, row i and column j of one filter are row j and column i of the other.
template <class T>
void sum_row_of_taps(const TapSum& pass, int64_t row) {
  using Real = Accumulator<T>;
  const Tensor &from = pass.from(), &to = pass.to();
  const int64_t group = row / from.dims[kC];
  const Epilogue<Real> epilogue = pass.epilogue.as<Real>();
  for (int index = 0; index < to.pixels(); ++index) {
    const int line = index / int(to.dims[kW]);
    const int tap[] = {line / int(to.dims[kH]), line % int(to.dims[kH]), index % int(to.dims[kW])};
    for (int64_t column = 0; column < to.dims[kC]; ++column) {
      const int64_t source = from.offset(group * to.dims[kC] + column, row - group * from.dims[kC], 0, 0, 0);
      const int64_t target = to.offset(row, column, tap[0], tap[1], tap[2]);
      Real sum = 0;
      pass.for_each_term(tap, [&](int64_t term) {
        sum += pass.is_adjoint ? static_cast<const Real*>(pass.merged_data)[source + term]
                               : Real(static_cast<const T*>(pass.filter_data)[source + term]);
      });
      static_cast<T*>(pass.is_adjoint ? pass.filter_data : pass.merged_data)[target] =
          epilogue.template finish<T>(sum, target, 0);
    }
  }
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
  with_type(pass.filter.type, [&](auto zero) {
    cpu::parallel_for(context, pass.to().dims[kN], [&](int64_t row) { sum_row_of_taps<decltype(zero)>(pass, row); });
  });
}

}  // namespace convprim
