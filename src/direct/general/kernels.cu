// The direct method for any problem on any card: the last resort, which needs no workspace and no shared tiles.
//
// Forward and backward-data: a warp owns 128 output pixels of one stride phase and four output channels, and a thread
// 4 x 4 of those sums. Backward-filter: a block owns one tap of 4 x 4 channel pairs, and its threads share the pixels.
// Padding is skipped, never multiplied, so a NaN reaches only the outputs that depend on it.
#include <algorithm>

#include "direct/general/kernels.h"
#include "gpu/carry.cuh"
#include "gpu/overlap.cuh"
#include "plain/mend.cuh"

namespace convprim::direct {
namespace {

constexpr int kDataThreads = 128, kDataResident = 3;
constexpr int64_t kMostBlocks = 1 << 20;  // blocks loop over the work beyond these
constexpr int kRun = 64;                  // terms that are added up before the total takes them over

DEVICE bool is_inside(int64_t position, int64_t size) { return uint64_t(position) < uint64_t(size); }

// Sums whose error does not grow with their length.
template <class Real>
struct Square {
  Real recent[kSide][kSide] = {};
  double total[kSide * kSide] = {};
  int terms = 0;

  DEVICE void settle() {
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) {
      Real& sum = recent[i / kSide][i % kSide];
      if constexpr (std::is_same_v<Real, double>) {
        carry(sum, total[i]);
      } else {
        total[i] += sum;
        sum = 0;
      }
    }
    terms = 0;
  }
  DEVICE void count_term() {
    if (++terms == kRun) settle();
  }
};

// One phase along one axis. Its output i is element residue + i * step of the tensor.
struct PhaseAxis {
  Phase phase;
  int64_t residue, step;
};

// Out of line, because phase_of is long and runs once for many sums.
__device__ __attribute__((noinline)) PhaseAxis phase_axis(const Axis& axis, bool backward, int64_t residue) {
  return backward ? PhaseAxis{phase_of(axis, residue), residue, axis.stride} : PhaseAxis{{axis, 0, 1}, 0, 1};
}

// A thread's output pixels: where their windows start, and where their sums go.
struct Pixels {
  int64_t start[kSide][kSpatialRank], in_offset[kSide], out_offset[kSide];
  bool exists[kSide];
  uint32_t wanted = 0;  // a bit for each sum, by channel and then by pixel
};

DEVICE Pixels find_pixels(const DataArguments& arguments, const PhaseAxis (&axes)[kSpatialRank], int64_t first,
                          int64_t first_channel, int channels) {
  const Marks& marks = arguments.marks;
  Pixels pixels;
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    int64_t index = first + i * kWarp, in = 0, out = 0, number = 0;
#pragma unroll
    for (int a = kSpatialRank - 1; a >= 0; --a) {
      const int64_t o = peel(index, axes[a].phase.axis.output);
      pixels.start[i][a] = axes[a].phase.axis.position(o, 0);
      in += pixels.start[i][a] * arguments.in.strides[kD + a];
      out += (axes[a].residue + o * axes[a].step) * arguments.out.strides[kD + a];
      number += (axes[a].residue + o * axes[a].step) * marks.numbering.strides[kD + a];
    }
    pixels.exists[i] = index < arguments.problem.batch();
    pixels.in_offset[i] = in + index * arguments.in.strides[kN];
    pixels.out_offset[i] = out + index * arguments.out.strides[kN];
#pragma unroll 1
    for (int j = 0; j < channels && pixels.exists[i]; ++j) {
      const bool is_wanted =
          marks.words == nullptr || marks.has(number + marks.numbering.offset(index, first_channel + j, 0, 0, 0));
      pixels.wanted |= uint32_t(is_wanted) << (j * kSide + i);
    }
  }
  return pixels;
}

// Adds one tap of every input channel. Output channels past the last repeat it.
template <class T>
DEVICE void add_tap(const DataArguments& arguments, const Pixels& pixels, const bool (&inside)[kSide], const T* in,
                    const T* w, int channels, Square<Accumulator<T>>& square) {
  using Real = Accumulator<T>;
#pragma unroll 2
  for (int64_t c = 0; c < arguments.in_channels; ++c, in += arguments.in.strides[kC], w += arguments.w_in_stride) {
    Real weights[kSide];
#pragma unroll
    for (int j = 0; j < kSide; ++j) weights[j] = Real(w[min(j, channels - 1) * arguments.w_out_stride]);
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      const Real value = inside[i] ? Real(in[pixels.in_offset[i]]) : 0;
#pragma unroll
      for (int j = 0; j < kSide; ++j)
        if (inside[i]) square.recent[i][j] += value * weights[j];
    }
    square.count_term();
  }
}

template <class T>
DEVICE void add_taps(const DataArguments& arguments, const PhaseAxis (&axes)[kSpatialRank], const Pixels& pixels,
                     const T* in, const T* w, int channels, Square<Accumulator<T>>& square) {
  int64_t tap[kSpatialRank];
  for (tap[0] = 0; tap[0] < axes[0].phase.axis.taps; ++tap[0])
    for (tap[1] = 0; tap[1] < axes[1].phase.axis.taps; ++tap[1])
      for (tap[2] = 0; tap[2] < axes[2].phase.axis.taps; ++tap[2]) {
        bool inside[kSide] = {pixels.exists[0], pixels.exists[1], pixels.exists[2], pixels.exists[3]};
        int64_t in_offset = 0, w_offset = 0;
#pragma unroll
        for (int a = 0; a < kSpatialRank; ++a) {
          const Phase& phase = axes[a].phase;
          const int64_t shift = tap[a] * phase.axis.dilation;
          in_offset += shift * arguments.in.strides[kD + a];
          w_offset += (phase.first_tap + tap[a] * phase.tap_step) * arguments.problem.w.strides[kD + a];
#pragma unroll
          for (int i = 0; i < kSide; ++i) inside[i] &= is_inside(pixels.start[i][a] + shift, arguments.in.dims[kD + a]);
        }
        add_tap(arguments, pixels, inside, in + in_offset, w + w_offset, channels, square);
      }
}

// A warp sums one marked output at a time, where scattered marks would cost its 512 outputs each. Neighbouring words of
// marks go to different warps.
template <class T>
DEVICE void sum_few(const DataArguments& arguments, T* out, const Epilogue<Accumulator<T>>& epilogue) {
  const Marks& marks = arguments.marks;
  const int64_t words = ceil_div(marks.numbering.elements(), 32), lane_words = ceil_div(words, kWarp);
  const int lane = int(threadIdx.x % kWarp);
  for (int64_t turn = (blockIdx.x * kDataThreads + threadIdx.x) / kWarp; turn < lane_words;
       turn += gridDim.x * kDataThreads / kWarp) {
    uint32_t own = lane * lane_words + turn < words ? marks.words[1 + lane * lane_words + turn] : 0;
    while (const uint32_t lanes = __ballot_sync(~0U, own != 0)) {
      const int owner = __ffs(int(lanes)) - 1;
      int64_t number = (owner * lane_words + turn) * 32 + __shfl_sync(~0U, __ffs(int(own)) - 1, owner), at[kRank];
      if (lane == owner) own &= own - 1;
      for (int dim = kW; dim >= kN; --dim) at[dim] = peel(number, marks.numbering.dims[dim]);
      const double sum =
          sum_of_lanes(arguments.plain.add<T>(arguments.plain.terms_of(at), INFINITY, lane, kWarp).value);
      const int64_t offset = arguments.out.offset(at[kN], at[kC], at[kD], at[kH], at[kW]);
      if (lane == 0) out[offset] = epilogue.template finish<T>(Accumulator<T>(sum), offset, at[kC]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kDataThreads, kDataResident)
    general_data_kernel(const __grid_constant__ DataArguments arguments, const T* in, const T* w, T* out,
                        const Epilogue<Accumulator<T>> epilogue) {
  constexpr int kWarps = kDataThreads / kWarp;
  follow_previous_kernel();
  if (arguments.marks.words != nullptr && !arguments.marks.any()) return;
  if (arguments.marks.words != nullptr && arguments.marks.are_few()) return sum_few(arguments, out, epilogue);
  for (int64_t item = blockIdx.x * kWarps + threadIdx.x / kWarp; item < arguments.items; item += gridDim.x * kWarps) {
    int64_t rest = item;
    const int64_t first = peel(rest, arguments.channel_tiles) * kSide, group = peel(rest, arguments.problem.groups);
    const int channels = int(min(arguments.out_channels - first, int64_t(kSide)));
    PhaseAxis axes[kSpatialRank];
#pragma unroll
    for (int a = 0; a < kSpatialRank; ++a)
      axes[a] = phase_axis(arguments.problem.axes[a], arguments.is_backward(), peel(rest, arguments.phases[a]));
    const Pixels pixels = find_pixels(arguments, axes, rest * kWarp * kSide + threadIdx.x % kWarp,
                                      group * arguments.out_channels + first, channels);
    if (!__any_sync(~0U, pixels.wanted != 0)) continue;

    Square<Accumulator<T>> square;
    const int64_t w_offset = group * (arguments.is_backward() ? arguments.in_channels : arguments.out_channels) *
                             arguments.problem.w.strides[kN];
    add_taps(arguments, axes, pixels, in + group * arguments.in_channels * arguments.in.strides[kC],
             w + w_offset + first * arguments.w_out_stride, channels, square);
    square.settle();

    // Copies, which the loop that is not unrolled can index.
    Accumulator<T> sums[kSide * kSide];
    int64_t offsets[kSide];
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) sums[i] = square.total[i];
#pragma unroll
    for (int i = 0; i < kSide; ++i) offsets[i] = pixels.out_offset[i];
#pragma unroll 1
    for (int at = 0; at < kSide * channels; ++at) {
      const int i = at % kSide, j = at / kSide;
      const int64_t channel = group * arguments.out_channels + first + j,
                    offset = offsets[i] + channel * arguments.out.strides[kC];
      if ((pixels.wanted >> at & 1) != 0)
        out[offset] = epilogue.template finish<T>(sums[i * kSide + j], offset, channel);
    }
  }
}

// Adds a thread's pixels, from the one numbered `index`. Channels and filters past the last repeat it.
template <class T>
DEVICE void add_pixels(const FilterArguments& arguments, int64_t index, const int64_t (&tap)[kSpatialRank], const T* x,
                       const T* dy, int channels, int filters, Square<Accumulator<T>>& square) {
  using Real = Accumulator<T>;
  const Problem& problem = arguments.problem;
  int64_t at[kSpatialRank + 1];
#pragma unroll
  for (int a = kSpatialRank - 1; a >= 0; --a) at[a + 1] = peel(index, problem.axes[a].output);
  for (at[0] = index; at[0] < problem.batch(); at[0] += arguments.step[0]) {
    int64_t x_offset = at[0] * problem.x.strides[kN];
    const int64_t y_offset = problem.y.offset(at[0], 0, at[1], at[2], at[3]);
    bool inside = true;
#pragma unroll
    for (int a = 0; a < kSpatialRank; ++a) {
      const int64_t position = problem.axes[a].position(at[a + 1], tap[a]);
      inside &= is_inside(position, problem.axes[a].input);
      x_offset += position * problem.x.strides[kD + a];
    }
    if (inside) {
#pragma unroll
      for (int i = 0; i < kSide; ++i)
#pragma unroll
        for (int j = 0; j < kSide; ++j)
          square.recent[i][j] += Real(dy[y_offset + min(i, filters - 1) * problem.y.strides[kC]]) *
                                 Real(x[x_offset + min(j, channels - 1) * problem.x.strides[kC]]);
    }
    square.count_term();
#pragma unroll
    for (int a = kSpatialRank - 1; a >= 0; --a) {
      at[a + 1] += arguments.step[a + 1];
      if (at[a + 1] >= problem.axes[a].output) {
        at[a + 1] -= problem.axes[a].output;
        ++at[a];
      }
    }
  }
}

// Returns sum number threadIdx.x of the whole block's squares, to the first kSide * kSide threads.
template <class Real>
DEVICE double add_squares(const Square<Real>& square) {
  __shared__ double warp_sums[kMostFilterThreads / kWarp][kSide * kSide];
  __syncthreads();  // the last item's sums have been read
#pragma unroll
  for (int i = 0; i < kSide * kSide; ++i) {
    double sum = square.total[i];
    for (int distance = kWarp / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp][i] = sum;
  }
  __syncthreads();
  double sum = 0;
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) sum += warp_sums[warp][threadIdx.x % (kSide * kSide)];
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kMostFilterThreads)
    general_filter_kernel(const __grid_constant__ FilterArguments arguments, const T* x, const T* dy, void* target,
                          const Epilogue<Accumulator<T>> epilogue) {
  using Real = Accumulator<T>;
  const Problem& problem = arguments.problem;
  const Marks& marks = arguments.marks;
  follow_previous_kernel();
  if (marks.words != nullptr && !marks.any()) return;
  for (int64_t item = blockIdx.x; item < arguments.items(); item += gridDim.x) {
    int64_t rest = item, tap[kSpatialRank];
#pragma unroll
    for (int a = kSpatialRank - 1; a >= 0; --a) tap[a] = peel(rest, problem.axes[a].taps);
    const int64_t c = peel(rest, arguments.channel_tiles) * kSide,
                  k_in_group = peel(rest, arguments.filter_tiles) * kSide;
    const int64_t group = peel(rest, problem.groups), split = rest, k = group * problem.group_filters() + k_in_group;
    const int channels = int(min(problem.group_channels() - c, int64_t(kSide)));
    const int filters = int(min(problem.group_filters() - k_in_group, int64_t(kSide)));
    const int i = int(threadIdx.x) / kSide, j = int(threadIdx.x) % kSide;
    bool is_wanted = i < filters && j < channels;
    if (marks.words != nullptr) {
      auto from_lowest = [&](int a) {
        return problem.w.strides[kD + a] < 0 ? problem.axes[a].taps - 1 - tap[a] : tap[a];
      };
      is_wanted =
          is_wanted && marks.has(marks.numbering.offset(k + i, c + j, from_lowest(0), from_lowest(1), from_lowest(2)));
      if (__syncthreads_or(int(is_wanted)) == 0) continue;
    }

    Square<Real> square;
    add_pixels(arguments, split * blockDim.x + threadIdx.x, tap,
               x + (group * problem.group_channels() + c) * problem.x.strides[kC], dy + k * problem.y.strides[kC],
               channels, filters, square);
    square.settle();
    const auto sum = Real(add_squares(square));

    if (!is_wanted) continue;
    const int64_t offset =
        split * arguments.target.elements() + arguments.target.offset(k + i, c + j, tap[0], tap[1], tap[2]);
    if (arguments.target.type == kDataType<Real>) {
      static_cast<Real*>(target)[offset] = epilogue.template finish<Real>(sum, offset, 0);
    } else {
      static_cast<T*>(target)[offset] = epilogue.template finish<T>(sum, offset, 0);
    }
  }
}

// Most calls have no marks, and all blocks then end at once, so there must not be more than fit on the card.
dim3 blocks_for(const Context& context, int64_t wanted, const Marks& marks, int resident) {
  return unsigned(
      std::min(wanted, marks.words != nullptr ? int64_t(resident) * context.facts.multiprocessors : kMostBlocks));
}

}  // namespace

void launch_data(Context& context, const DataArguments& arguments, const Buffers& buffers) {
  const Grid grid =
      overlapping(blocks_for(context, ceil_div(arguments.items, kDataThreads / kWarp), arguments.marks, kDataResident),
                  kDataThreads);
  with_type(arguments.problem.type(), [&](auto zero) {
    using T = decltype(zero);
    launch(context, general_data_kernel<T>, grid, arguments,
           static_cast<const T*>(arguments.is_backward() ? buffers.y : buffers.x), static_cast<const T*>(buffers.w),
           static_cast<T*>(buffers.output(arguments.problem.pass)), buffers.epilogue.as<Accumulator<T>>());
  });
}

void launch_filter(Context& context, const FilterArguments& arguments, const Buffers& buffers,
                   const SumTarget& target) {
  const int resident = 2 * kMostFilterThreads / arguments.threads;
  const Grid grid = overlapping(blocks_for(context, arguments.items(), arguments.marks, resident), arguments.threads);
  with_type(arguments.problem.type(), [&](auto zero) {
    using T = decltype(zero);
    launch(context, general_filter_kernel<T>, grid, arguments, static_cast<const T*>(buffers.x),
           static_cast<const T*>(buffers.y), target.data, target.epilogue.as<Accumulator<T>>());
  });
}

}  // namespace convprim::direct
