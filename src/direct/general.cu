// The direct method for any problem on any card: the last resort, which needs no workspace and no shared tiles.
//
// Forward and backward-data: a warp owns 128 output pixels of one stride phase and four output channels, and a thread
// 4 x 4 of those sums. Backward-filter: a block owns one tap of 4 x 4 channel pairs, and its threads share the pixels.
// Padding is skipped, never multiplied, so a NaN reaches only the outputs that depend on it.
#include <algorithm>

#include "core/phases.h"
#include "core/solver.h"
#include "gpu/partial_sums.h"
#include "runtime/launch.h"

namespace convprim {
namespace {

constexpr int kWarp = 32;
constexpr int kSide = 4;  // of a thread's square of sums
constexpr int kDataThreads = 128, kMostFilterThreads = 256;
constexpr int64_t kMostBlocks = 1 << 20;  // blocks loop over the work beyond these
constexpr int kRun = 64;                  // terms that a float adds up before a double takes them over

DEVICE int64_t peel(int64_t& number, int64_t radix) {
  const int64_t rest = number / radix, digit = number - rest * radix;
  number = rest;
  return digit;
}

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
      total[i] += recent[i / kSide][i % kSide];
      recent[i / kSide][i % kSide] = 0;
    }
    terms = 0;
  }
  DEVICE void count_term() {
    if (std::is_same_v<Real, float> && ++terms == kRun) settle();
  }
};

// Backward-data is described as a forward pass from dy to dx.
struct DataArguments {
  Problem problem;
  Tensor in, out;
  int64_t in_channels, out_channels;  // of a group
  int64_t w_in_stride, w_out_stride;
  int64_t phases[kSpatialRank];
  int64_t channel_tiles, items;

  explicit DataArguments(const Problem& from) : problem(from), in(from.x), out(from.y) {
    in_channels = problem.group_channels();
    out_channels = problem.group_filters();
    w_in_stride = problem.w.strides[kC];
    w_out_stride = problem.w.strides[kN];
    if (is_backward()) {
      std::swap(in, out);
      std::swap(in_channels, out_channels);
      std::swap(w_in_stride, w_out_stride);
    }
    channel_tiles = ceil_div(out_channels, kSide);
    items = channel_tiles * problem.groups;
    int64_t pixels = problem.batch();  // of the largest phase
    for (int a = 0; a < kSpatialRank; ++a) {
      phases[a] = is_backward() ? phase_count(problem.axes[a]) : 1;
      items *= phases[a];
      pixels *= ceil_div(out.dims[kD + a], phases[a]);
    }
    items *= ceil_div(pixels, kWarp * kSide);
  }
  HOST_DEVICE bool is_backward() const { return problem.pass == Pass::kBackwardData; }
};

// One phase along one axis. Its output i is element residue + i * step of the tensor.
struct Walk {
  Phase phase;
  int64_t residue, step;
};

// Out of line, because phase_of is long and runs once for many sums.
__device__ __attribute__((noinline)) Walk walk_of(const Axis& axis, bool backward, int64_t residue) {
  return backward ? Walk{phase_of(axis, residue), residue, axis.stride} : Walk{{axis, 0, 1}, 0, 1};
}

// A thread's output pixels: where their windows start, and where their sums go.
struct Pixels {
  int64_t start[kSide][kSpatialRank], in_offset[kSide], out_offset[kSide];
  bool exists[kSide];
};

DEVICE Pixels find_pixels(const DataArguments& arguments, const Walk (&walks)[kSpatialRank], int64_t first) {
  Pixels pixels;
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    int64_t index = first + i * kWarp, in = 0, out = 0;
#pragma unroll
    for (int a = kSpatialRank - 1; a >= 0; --a) {
      const int64_t o = peel(index, walks[a].phase.axis.output);
      pixels.start[i][a] = walks[a].phase.axis.position(o, 0);
      in += pixels.start[i][a] * arguments.in.strides[kD + a];
      out += (walks[a].residue + o * walks[a].step) * arguments.out.strides[kD + a];
    }
    pixels.exists[i] = index < arguments.problem.batch();
    pixels.in_offset[i] = in + index * arguments.in.strides[kN];
    pixels.out_offset[i] = out + index * arguments.out.strides[kN];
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
DEVICE void add_taps(const DataArguments& arguments, const Walk (&walks)[kSpatialRank], const Pixels& pixels,
                     const T* in, const T* w, int channels, Square<Accumulator<T>>& square) {
  int64_t tap[kSpatialRank];
  for (tap[0] = 0; tap[0] < walks[0].phase.axis.taps; ++tap[0])
    for (tap[1] = 0; tap[1] < walks[1].phase.axis.taps; ++tap[1])
      for (tap[2] = 0; tap[2] < walks[2].phase.axis.taps; ++tap[2]) {
        bool inside[kSide] = {pixels.exists[0], pixels.exists[1], pixels.exists[2], pixels.exists[3]};
        int64_t in_offset = 0, w_offset = 0;
#pragma unroll
        for (int a = 0; a < kSpatialRank; ++a) {
          const Phase& phase = walks[a].phase;
          const int64_t shift = tap[a] * phase.axis.dilation;
          in_offset += shift * arguments.in.strides[kD + a];
          w_offset += (phase.first_tap + tap[a] * phase.tap_step) * arguments.problem.w.strides[kD + a];
#pragma unroll
          for (int i = 0; i < kSide; ++i) inside[i] &= is_inside(pixels.start[i][a] + shift, arguments.in.dims[kD + a]);
        }
        add_tap(arguments, pixels, inside, in + in_offset, w + w_offset, channels, square);
      }
}

template <class T>
__global__ void __launch_bounds__(kDataThreads, 3)
    general_data_kernel(const __grid_constant__ DataArguments arguments, const T* in, const T* w, T* out,
                        const Epilogue<Accumulator<T>> epilogue) {
  constexpr int kWarps = kDataThreads / kWarp;
  for (int64_t item = blockIdx.x * kWarps + threadIdx.x / kWarp; item < arguments.items; item += gridDim.x * kWarps) {
    int64_t rest = item;
    const int64_t first = peel(rest, arguments.channel_tiles) * kSide, group = peel(rest, arguments.problem.groups);
    const int channels = int(min(arguments.out_channels - first, int64_t(kSide)));
    Walk walks[kSpatialRank];
#pragma unroll
    for (int a = 0; a < kSpatialRank; ++a)
      walks[a] = walk_of(arguments.problem.axes[a], arguments.is_backward(), peel(rest, arguments.phases[a]));
    const Pixels pixels = find_pixels(arguments, walks, rest * kWarp * kSide + threadIdx.x % kWarp);

    Square<Accumulator<T>> square;
    const int64_t w_offset = group * (arguments.is_backward() ? arguments.in_channels : arguments.out_channels) *
                             arguments.problem.w.strides[kN];
    add_taps(arguments, walks, pixels, in + group * arguments.in_channels * arguments.in.strides[kC],
             w + w_offset + first * arguments.w_out_stride, channels, square);
    square.settle();

    // Copies, which the loop that is not unrolled can index.
    Accumulator<T> sums[kSide * kSide];
    int64_t offsets[kSide];
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) sums[i] = square.total[i];
#pragma unroll
    for (int i = 0; i < kSide; ++i) offsets[i] = pixels.exists[i] ? pixels.out_offset[i] : -1;
#pragma unroll 1
    for (int at = 0; at < kSide * channels; ++at) {
      const int i = at % kSide, j = at / kSide;
      const int64_t channel = group * arguments.out_channels + first + j,
                    offset = offsets[i] + channel * arguments.out.strides[kC];
      if (offsets[i] >= 0) out[offset] = epilogue.template finish<T>(sums[i * kSide + j], offset, channel);
    }
  }
}

struct FilterArguments {
  Problem problem;
  Tensor target;  // dw, or one split's partial sums
  int64_t channel_tiles, filter_tiles, splits = 1;
  int threads = kWarp;
  int64_t step[kSpatialRank + 1] = {};  // between a thread's pixels, as the digits of (N, D, H, W)

  explicit FilterArguments(const Problem& from)
      : problem(from),
        target(from.w),
        channel_tiles(ceil_div(from.group_channels(), kSide)),
        filter_tiles(ceil_div(from.group_filters(), kSide)) {}
  HOST_DEVICE int64_t items() const { return channel_tiles * filter_tiles * problem.groups * problem.taps() * splits; }
};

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
  for (int64_t item = blockIdx.x; item < arguments.items(); item += gridDim.x) {
    int64_t rest = item, tap[kSpatialRank];
#pragma unroll
    for (int a = kSpatialRank - 1; a >= 0; --a) tap[a] = peel(rest, problem.axes[a].taps);
    const int64_t c = peel(rest, arguments.channel_tiles) * kSide,
                  k_in_group = peel(rest, arguments.filter_tiles) * kSide;
    const int64_t group = peel(rest, problem.groups), split = rest, k = group * problem.group_filters() + k_in_group;
    const int channels = int(min(problem.group_channels() - c, int64_t(kSide)));
    const int filters = int(min(problem.group_filters() - k_in_group, int64_t(kSide)));

    Square<Real> square;
    add_pixels(arguments, split * blockDim.x + threadIdx.x, tap,
               x + (group * problem.group_channels() + c) * problem.x.strides[kC], dy + k * problem.y.strides[kC],
               channels, filters, square);
    square.settle();
    const auto sum = Real(add_squares(square));

    const int i = int(threadIdx.x) / kSide, j = int(threadIdx.x) % kSide;
    if (i >= filters || j >= channels) continue;
    const int64_t offset =
        split * arguments.target.elements() + arguments.target.offset(k + i, c + j, tap[0], tap[1], tap[2]);
    if (arguments.target.type == kDataType<Real>) {
      static_cast<Real*>(target)[offset] = epilogue.template finish<Real>(sum, offset, 0);
    } else {
      static_cast<T*>(target)[offset] = epilogue.template finish<T>(sum, offset, 0);
    }
  }
}

// `steps` are the kSide x kSide multiply-adds of all threads, and `chain` is how many of them one thread does.
double estimate(const Request& request, double steps, double chain, double instructions_per_step) {
  constexpr double kLoadMicroseconds = 0.243;  // each step waits for its operands
  constexpr double kIssueShare = 0.46, kStartMicroseconds = 5.42;
  const double lanes_per_us = kIssueShare * request.device.float_rate;
  const double doubles =
      request.problem.type() == DataType::kDouble ? steps * 2 * kSide * kSide / request.device.double_rate : 0;
  return kStartMicroseconds + request.problem.bytes() / request.device.bytes_per_us +
         std::max({steps * instructions_per_step / lanes_per_us, doubles, chain * kLoadMicroseconds});
}

Plan plan_data(const Request& request) {
  const DataArguments arguments(request.problem);
  const double phases = double(arguments.phases[0]) * double(arguments.phases[1]) * double(arguments.phases[2]);
  const double chain = double(arguments.problem.taps()) * double(arguments.in_channels) / phases;
  // Lanes are pixels, so with channels last each of them reads its own sector.
  const double step = arguments.in.nearest_layout() == Layout::kChannelsLast ? 500 : 150;
  constexpr double kStepsPerTap = 1, kStepsPerItem = 20;  // the index arithmetic around the channel loop
  const double steps = chain * (1 + kStepsPerTap / double(arguments.in_channels)) + kStepsPerItem;

  Plan plan;
  plan.microseconds = estimate(request, double(arguments.items) * kWarp * steps, steps, step);
  plan.run = [arguments](const Buffers& buffers, Context& context) {
    const Grid grid{unsigned(std::min(ceil_div(arguments.items, kDataThreads / kWarp), kMostBlocks)), kDataThreads};
    with_type(arguments.problem.type(), [&](auto zero) {
      using T = decltype(zero);
      launch(context, general_data_kernel<T>, grid, arguments,
             static_cast<const T*>(arguments.is_backward() ? buffers.y : buffers.x), static_cast<const T*>(buffers.w),
             static_cast<T*>(buffers.output(arguments.problem.pass)), buffers.epilogue.as<Accumulator<T>>());
    });
  };
  return plan;
}

void run_filter(const FilterArguments& arguments, const Buffers& buffers, Context& context) {
  const bool is_split = arguments.splits > 1;
  with_type(arguments.problem.type(), [&](auto zero) {
    using T = decltype(zero);
    launch(context, general_filter_kernel<T>, {unsigned(std::min(arguments.items(), kMostBlocks)), arguments.threads},
           arguments, static_cast<const T*>(buffers.x), static_cast<const T*>(buffers.y),
           is_split ? buffers.workspace : buffers.w,
           is_split ? Epilogue<Accumulator<T>>{} : buffers.epilogue.as<Accumulator<T>>());
  });
  if (is_split)
    add_partial_sums(context, arguments.target, buffers.workspace, int(arguments.splits), arguments.problem.w,
                     buffers.w, buffers.epilogue);
}

Plan plan_filter(const Request& request) {
  constexpr int64_t kLeastChain = 16;  // pixels for each thread, to pay for adding the threads' sums
  constexpr int64_t kThreadsPerMultiprocessor = 2048;
  const Problem& problem = request.problem;
  FilterArguments arguments(problem);
  const int64_t pixels = problem.batch() * problem.y.pixels();
  const int64_t sharers = std::clamp(request.device.multiprocessors * kThreadsPerMultiprocessor / arguments.items(),
                                     int64_t(1), ceil_div(pixels, kLeastChain));
  arguments.threads = int(std::min<int64_t>(round_up(sharers, kWarp), kMostFilterThreads));
  const auto splits_that_fit = int64_t(request.workspace_limit / partial_sums_bytes(problem.w, 1));
  arguments.splits = std::max<int64_t>(1, std::min(sharers / arguments.threads, splits_that_fit));
  int64_t step = arguments.threads * arguments.splits;
  const double chain = double(ceil_div(pixels, step)) + kLeastChain;
  for (int a = kSpatialRank - 1; a >= 0; --a) {
    arguments.step[a + 1] = step % problem.axes[a].output;
    step /= problem.axes[a].output;
  }
  arguments.step[0] = step;

  Plan plan;
  const double instructions = problem.x.nearest_layout() == Layout::kChannelsLast ? 800 : 250;
  plan.microseconds = estimate(request, double(arguments.items()) * arguments.threads * chain, 2 * chain, instructions);
  if (arguments.splits > 1) {
    arguments.target = problem.w.packed(Layout::kChannelsFirst);
    if (problem.type() != DataType::kDouble) arguments.target.type = DataType::kFloat;
    plan.workspace = partial_sums_bytes(problem.w, arguments.splits);
    plan.microseconds += partial_sums_microseconds(request.device, problem.w, arguments.splits);
  }
  plan.run = [arguments](const Buffers& buffers, Context& context) { run_filter(arguments, buffers, context); };
  return plan;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  plans.push_back(request.problem.pass == Pass::kBackwardFilter ? plan_filter(request) : plan_data(request));
  return nullptr;
}

const Registration kRegistration({"direct.general", Algorithm::kDirect, Processor::kGpu, plan});

}  // namespace
}  // namespace convprim
