// Backward-data of depthwise layers at a stride of 2, straight from global memory. Upsampling by 2 and then a depthwise
// layer is such a pass too.
//
// A cell is the 2x2 elements of dx, one of each phase, that meet the same square of dy. A thread walks down a column
// of cells in a pack of channels, or in one plane. Its filters and that square stay in its registers, and the square's
// next row loads while it multiplies. The filters of packs come through shared memory, since those of a warp lie in
// many lines.
#include "direct/small_window/strip.cuh"
#include "gpu/overlap.cuh"
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/mma.cuh"

namespace convprim::small_window {
namespace {

// By the whole block. Shared memory has the packs from the block's first one on, and round to the start.
template <int kLanes, int kArea, class T>
DEVICE void load_weights(float (&weights)[kLanes * kArea], const T* filter, const Divisor& all_packs, int first_thread,
                         int pack) {
  using Lanes = Pack<T, kLanes>;
  if constexpr (kLanes == 1) {
#pragma unroll
    for (int i = 0; i < kArea; ++i) weights[i] = float(filter[pack * kArea + i]);
  } else {
    constexpr int kPitch = kArea | 1;
    __shared__ Lanes filters[kThreads * kPitch];
    const int packs = all_packs.value, first_pack = all_packs.peel(first_thread);
    Lanes own[kArea];
#pragma unroll
    for (int i = 0; i < kArea; ++i) {
      const int index = i * kThreads + int(threadIdx.x), at = first_pack * kArea + index;
      own[i] = Lanes::load_if(index < packs * kArea, filter + (at < packs * kArea ? at : at - packs * kArea) * kLanes);
    }
#pragma unroll
    for (int i = 0; i < kArea; ++i) {
      const unsigned index = i * kThreads + threadIdx.x;
      filters[kPitch == kArea ? index : index + index / kArea] = own[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kArea; ++i) {
      const Lanes some = filters[(pack - first_pack + (pack < first_pack ? packs : 0)) * kPitch + i];
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) weights[i * kLanes + lane] = some[lane];
    }
  }
}

template <class T, int kLanes, int kWidth>
__global__ void __launch_bounds__(kThreads, cells_residency(kWidth, kLanes))
    cells_kernel(const __grid_constant__ CellArguments arguments, const T* dy, const T* filter, T* dx,
                 const __grid_constant__ Epilogue<float> epilogue) {
  using Lanes = Pack<T, kLanes>;
  constexpr int kArea = kWidth * kWidth, kReach = ceil_div(kWidth, 2);
  const Image &in = arguments.in, &out = arguments.out;
  const int first_thread = int(arguments.call.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * kThreads;
  int image = first_thread + int(threadIdx.x), pack = 0;
  const bool exists = image < arguments.threads;
  if (kLanes > 1) pack = arguments.packs.peel(image);
  const int column = arguments.columns.peel(image) + arguments.left_pad / 2;
  const int first_row = arguments.strips.peel(image) * arguments.strip_cells + arguments.top_pad / 2;
  if (kLanes == 1) pack = arguments.packs.peel(image);
  const int channel = pack * kLanes;
  if (threadIdx.x < 32) prefetch(arguments.call.lookahead);
  follow_previous_kernel();

  dy += image * in.n + channel * in.c;
  auto load_row = [&](Lanes(&to)[kReach], int row) {
#pragma unroll
    for (int j = 0; j < kReach; ++j) {
      const bool inside = exists && unsigned(row) < unsigned(in.height) && unsigned(column - j) < unsigned(in.width);
      to[j] = Lanes::load_if(inside, dy + int(unsigned(row) * in.h + unsigned(column - j) * in.w));
    }
  };
  Lanes rows[kReach][kReach];  // row i lies i above the cell's own
#pragma unroll
  for (int i = 0; i < kReach; ++i) load_row(rows[i], first_row - i);
  Terms<T, kLanes> terms{};
  if (!arguments.call.is_plain) terms.load(epilogue, arguments.call.has_packed_terms, channel);
  const int end_row = min(first_row + arguments.strip_cells, ceil_div(out.height + arguments.top_pad, 2));
#pragma unroll 1
  for (int row = first_row + 1; exists && column < in.width && row < min(end_row, in.height); ++row)
    prefetch_to_l2(dy + (row * in.h + column * in.w));

  float weights[kLanes * kArea], square[kReach][kReach][kLanes];
  load_weights<kLanes, kArea>(weights, filter, arguments.packs, first_thread, pack);
  if (!exists) return;
  auto for_each_of_row = [](auto visit) {
#pragma unroll
    for (int i = 0; i < kReach * kLanes; ++i) visit(i / kLanes, i % kLanes);
  };
#pragma unroll
  for (int i = 1; i < kReach; ++i) for_each_of_row([&](int j, int lane) { square[i][j][lane] = rows[i][j][lane]; });

  const int left = 2 * column - arguments.left_pad;
  const unsigned origin = image * out.n + channel * out.c + unsigned(left) * out.w;
#pragma unroll 1
  for (int row = first_row; row < end_row; ++row) {
    for_each_of_row([&](int j, int lane) { square[0][j][lane] = rows[0][j][lane]; });
    load_row(rows[0], row + 1 < end_row ? row + 1 : -1);
#pragma unroll
    for (int phase = 0; phase < 2; ++phase) {
      float sums[2][kLanes] = {};
#pragma unroll
      for (int r = phase; r < kWidth; r += 2)
#pragma unroll
        for (int i = 0; i < kWidth * kLanes; ++i) {
          const int s = i / kLanes, lane = i % kLanes;
          sums[s % 2][lane] += square[r / 2][s / 2][lane] * weights[lane * kArea + r * kWidth + s];
        }
      const unsigned line = 2 * row + phase - arguments.top_pad;
      const int present = line < unsigned(out.height) ? out.width - left : 0;
      Strip<T, kLanes, 2> pair{sums, terms, int(origin + line * out.h), out.w, present, int(left < 0)};
      if (!arguments.call.is_plain) apply_epilogue(epilogue, pair);
      pair.store(dx);
    }
#pragma unroll
    for (int i = kReach - 1; i > 0; --i)
      for_each_of_row([&](int j, int lane) { square[i][j][lane] = square[i - 1][j][lane]; });
  }
}

template <class T, int kWidth>
auto kernel_for(int lanes) {
  constexpr int kLeast = kWidth <= kWideSide ? 1 : 2;
  if constexpr (sizeof(T) == 2) {
    if (lanes > 1) return lanes > 2 ? cells_kernel<T, most_cell_lanes(kWidth), kWidth> : cells_kernel<T, 2, kWidth>;
  }
  return cells_kernel<T, kLeast, kWidth>;
}

}  // namespace

void launch_cells(Context& context, const Problem& problem, CellArguments arguments, const Buffers& buffers) {
  arguments.call = Call(context, problem, buffers);
  with_operand(problem.type(), [&](auto element) {
    using T = decltype(element);
    with_index<(sizeof(T) == 2 ? kWidestSide : kWideSide) + 1, kSide>(arguments.width, [&](auto width) {
      launch(context, kernel_for<T, width>(arguments.lanes),
             overlapping(dim3(ceil_div(arguments.threads, kThreads)), kThreads), arguments,
             static_cast<const T*>(buffers.y), static_cast<const T*>(buffers.w), static_cast<T*>(buffers.x),
             buffers.epilogue.as<float>());
    });
  });
}

}  // namespace convprim::small_window
