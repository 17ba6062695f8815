// The passes of resample.h over data, on the GPU. A thread owns one place: 16 bytes along the output's innermost axis
// where all the tensors allow it, and else one element.
#include <algorithm>
#include <initializer_list>

#include "gpu/overlap.cuh"
#include "resample/elements.h"
#include "resample/quick_passes.h"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256;

// The places, as a number whose digits are the axes from the innermost out.
struct Places {
  bool channels_last;
  int64_t count, sizes[kRank];
  Divisor divisors[kRank];  // where the count is below 2^31

  Places(const Tensor& tensor, int lanes) : count(tensor.elements() / lanes) {
    const Order order(tensor);
    channels_last = order.dims[0] == kC;
    for (int i = 0; i < kRank; ++i) {
      sizes[i] = tensor.dims[order.dims[i]] / (i == 0 ? lanes : 1);
      if (count <= INT32_MAX) divisors[i] = Divisor(sizes[i]);
    }
  }
};

template <class T, int kLanes, class Pass>
__global__ void __launch_bounds__(kThreads)
    visit_places(const __grid_constant__ Places places, const __grid_constant__ Pass pass) {
  follow_previous_kernel();
  int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x, digits[kRank];
  if (index >= places.count) return;
  if (places.count <= INT32_MAX) {
    int rest = int(index);
#pragma unroll
    for (int i = 0; i < kRank; ++i) digits[i] = i + 1 < kRank ? places.divisors[i].peel(rest) : rest;
  } else {
#pragma unroll
    for (int i = 0; i < kRank; ++i) {
      digits[i] = index % places.sizes[i];
      index /= places.sizes[i];
    }
  }
  const bool last = places.channels_last;
  const Place at = {digits[4], last ? digits[0] * kLanes : digits[3], last ? digits[3] : digits[2],
                    last ? digits[2] : digits[1], last ? digits[1] : digits[0] * kLanes};
  visit<T, kLanes>(pass, at, last ? kC : kW);
}

bool has_vectors(int along, std::initializer_list<Input> operands) {
  return std::all_of(operands.begin(), operands.end(), [&](const Input& operand) {
    return operand.data == nullptr ||
           (operand.tensor.has_runs(along, kPackBytes / element_bytes(operand.tensor.type)) &&
            is_aligned(operand.data, kPackBytes));
  });
}

template <class Pass>
void run(Context& context, const Pass& pass, bool vectors) {
  with_type(places_of(pass).type, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kLanes = sizeof(T) < sizeof(double) ? kPackLanes<T> : 1;
    const Places places(places_of(pass), vectors ? kLanes : 1);
    launch(context, vectors ? visit_places<T, kLanes, Pass> : visit_places<T, 1, Pass>,
           overlapping(unsigned(ceil_div(places.count, kThreads)), kThreads), places, pass);
  });
}

}  // namespace

void pointwise(Context& context, const Pointwise& pass) {
  const int along = Order(pass.out.tensor).dims[0];
  const bool vectors = (along == kC || pass.resampling.axes[2].is_identity()) &&
                       has_vectors(along, {pass.in,
                                           pass.residual,
                                           pass.saved,
                                           {pass.out.tensor, pass.out.data},
                                           {pass.preactivation.tensor, pass.preactivation.data}});
  if (vectors && along == kC && is_input_copy(pass)) return copy_input(context, pass);
  run(context, pass, vectors);
}

void sum_copies(Context& context, const CopySum& pass) {
  const bool vectors = Order(pass.small).dims[0] == kC && has_vectors(kC, {pass.large, {pass.small, pass.data}});
  if (vectors && is_padding_sum(pass)) return sum_padding(context, pass);
  run(context, pass, vectors);
}

}  // namespace convprim::gpu
