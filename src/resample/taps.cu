// The sums of taps of resample.h on the GPU. Within a group, the filter that is written is the transpose of the one
// that is read. A thread sums a square of one tap in its registers: it reads along the channels of the source, and
// writes along those of the target.

#include "gpu/overlap.cuh"
#include "resample/resample.h"
#include "transform/pack.cuh"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 128;

// The digits of a thread's index, from the lowest. The group is the rest. A few neighbouring threads go across the
// target's channels, so that they write whole sectors.
struct Squares {
  Divisor near, down, far, taps[kSpatialRank];
  int count;
};

template <int kSide, class From, class To>
__global__ void __launch_bounds__(kThreads)
    sum_taps_kernel(const __grid_constant__ TapSum pass, const __grid_constant__ Squares squares, const From* source,
                    To* target) {
  using Real = Accumulator<To>;
  constexpr int kReadLanes = kSide < kPackLanes<From> ? kSide : kPackLanes<From>;
  const Tensor &from = pass.from(), &to = pass.to();
  int group = int(blockIdx.x * kThreads + threadIdx.x), tap[kSpatialRank];
  follow_previous_kernel();
  if (group >= squares.count) return;
  // Of the target, within its group.
  int column = squares.near.peel(group) * kSide;
  const int row = squares.down.peel(group) * kSide;
  column += squares.far.peel(group) * squares.near.value * kSide;
#pragma unroll
  for (int axis = kSpatialRank - 1; axis >= 0; --axis) tap[axis] = squares.taps[axis].peel(group);

  Real sums[kSide][kSide] = {};
  source += from.offset(group * to.dims[kC] + column, row, 0, 0, 0);
  pass.for_each_term(tap, [&](int64_t term) {
#pragma unroll
    for (int i = 0; i < kSide * kSide; i += kReadLanes) {
      const From* const at = source + term + i / kSide * from.strides[kN] + i % kSide;
      if constexpr (kSide == 1) {
        sums[0][0] += Real(*at);
      } else {
        const auto pack = Pack<From, kReadLanes>::load(at);
#pragma unroll
        for (int lane = 0; lane < kReadLanes; ++lane) sums[i % kSide + lane][i / kSide] += pack[lane];
      }
    }
  });
  const auto alpha = Real(pass.epilogue.alpha), beta = Real(pass.epilogue.beta);
  const bool adds = pass.epilogue.residual != nullptr;
  target += to.offset(group * from.dims[kC] + row, column, tap[0], tap[1], tap[2]);
#pragma unroll
  for (int i = 0; i < kSide; ++i, target += to.strides[kN]) {
    if constexpr (kSide == 1) {
      *target = To(alpha * sums[0][0] + (adds ? beta * Real(*target) : 0));
    } else {
      const auto old = Pack<To>::load_if(adds, target);
#pragma unroll
      for (int lane = 0; lane < kSide; ++lane) sums[i][lane] = alpha * sums[i][lane] + beta * old[lane];
      Pack<To>::rounded(sums[i]).store(target);
    }
  }
}

bool has_vectors(const Tensor& tensor, const void* data, int lanes) {
  return tensor.has_runs(kC, lanes) && is_aligned(data, kPackBytes);
}

template <class From, class To>
void launch_sums(Context& context, const TapSum& pass, const void* source, void* target) {
  constexpr int kLanes = sizeof(To) < sizeof(double) ? kPackLanes<To> : 1, kNearThreads = 4;
  const Tensor &from = pass.from(), &to = pass.to();
  const int side = has_vectors(from, source, kLanes) && has_vectors(to, target, kLanes) ? kLanes : 1;
  const int64_t across = to.dims[kC] / side, down = from.dims[kC] / side;
  const int64_t near = across % kNearThreads == 0 ? kNearThreads : 1;
  const Squares squares{Divisor(near),
                        Divisor(down),
                        Divisor(across / near),
                        {Divisor(to.dims[kD]), Divisor(to.dims[kH]), Divisor(to.dims[kW])},
                        int(to.elements() / side / side)};
  launch(context, side > 1 ? sum_taps_kernel<kLanes, From, To> : sum_taps_kernel<1, From, To>,
         overlapping(unsigned(ceil_div(int64_t(squares.count), kThreads)), kThreads), pass, squares,
         static_cast<const From*>(source), static_cast<To*>(target));
}

}  // namespace

void sum_taps(Context& context, const TapSum& pass) {
  with_type(pass.filter.type, [&](auto zero) {
    using T = decltype(zero);
    if (pass.is_adjoint) return launch_sums<Accumulator<T>, T>(context, pass, pass.merged_data, pass.filter_data);
    launch_sums<T, T>(context, pass, pass.filter_data, pass.merged_data);
  });
}

}  // namespace convprim::gpu
