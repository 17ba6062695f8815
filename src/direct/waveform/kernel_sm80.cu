// The forward pass from one input channel into channels-first rows of any length, on the float units.
//
// Writing y takes all the time, and several times as long in short pieces that split sectors. So a block writes one
// long piece, which starts on a sector, of each row in a few classes of filters. A thread keeps the windows of four
// outputs in its registers, and the filters come from shared memory.
#include "direct/waveform/kernel.h"
#include "gpu/overlap.cuh"
#include "gpu/sm80/epilogue.cuh"
#include "transform/pack.cuh"

namespace convprim::waveform {
namespace {

constexpr int kTogether = 4;  // filters that share an epilogue
constexpr int kLoadsInFlight = 12;
template <class T>
constexpr int kClasses = kSectorBytes / int(sizeof(T));

struct alignas(kVectorBytes) Filter {
  float taps[kMostTaps], scale, bias;
};

// A thread's outputs in a few filters. Those from `begin` up to `end` of each run exist.
template <class T>
struct Fragment {
  using Run = gpu::Pack<T, kRun>;

  float (&sums)[kTogether][kRun];
  const Filter* filters;
  int present, offset, step, begin, end;

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& /*epilogue*/, Visit visit) {
#pragma unroll
    for (int i = 0; i < kTogether * kRun; ++i)
      visit(sums[i / kRun][i % kRun], filters[i / kRun].scale, filters[i / kRun].bias);
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, Visit visit) {
    for_each_output([&](float& sum, int at) { visit(sum, float(static_cast<const T*>(epilogue.residual)[at])); });
  }
  DEVICE bool takes_over(const Activation<float>& activation) { return activate_if_smooth<T>(activation, sums); }

  DEVICE void store(T* y) {
    if (end - begin < kRun) return for_each_output([&](float sum, int at) { y[at] = T(sum); });
#pragma unroll
    for (int i = 0; i < kTogether; ++i)
      if (i < present) Run::rounded(sums[i]).store(y + (offset + i * step));
  }

  template <class Visit>
  DEVICE void for_each_output(Visit visit) {
#pragma unroll
    for (int i = 0; i < kTogether * kRun; ++i)
      if (i / kRun < present && i % kRun >= begin && i % kRun < end)
        visit(sums[i / kRun][i % kRun], offset + i / kRun * step + i % kRun);
  }
};

// Writes the block's piece of `count` rows, the first of which starts at `row`. `samples` starts with the window of the
// position `first`.
template <class T>
DEVICE void write_class(const Arguments& arguments, const Epilogue<float>& epilogue, const float* samples,
                        const Filter* filters, int count, T* y, int row, int first) {
  const int own = int(threadIdx.x) * kRun, position = first + own;
  const int begin = max(-position, 0), end = min(arguments.output - position, kRun);
  if (end <= begin) return;
  float windows[kRun][kMostTaps];
#pragma unroll
  for (int i = 0; i < kRun * kMostTaps; ++i) {
    const int output = i / kMostTaps, tap = i % kMostTaps;
    windows[output][tap] = tap < arguments.taps ? samples[(own + output) * arguments.stride + tap] : 0;
  }
  const int step = count > 1 ? kClasses<T> * arguments.output_row : 0;
#pragma unroll 1
  for (int done = 0; done < count; done += kTogether) {
    float sums[kTogether][kRun] = {};
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const Filter filter = filters[done + i];
#pragma unroll
      for (int j = 0; j < kRun * kMostTaps; ++j)
        sums[i][j % kRun] += filter.taps[j / kRun] * windows[j % kRun][j / kRun];
    }
    Fragment<T> fragment{sums, filters + done, count - done, row + position + done * step, step, begin, end};
    if (!epilogue.only_scales() || epilogue.alpha != 1) apply_epilogue(epilogue, fragment);
    fragment.store(y);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    forward_kernel(const __grid_constant__ Arguments arguments, const T* x, const T* w, T* y,
                   const __grid_constant__ Epilogue<float> epilogue) {
  __shared__ Filter filters[kMostClasses * kMostFilters];
  extern __shared__ float samples[];
  const int thread = int(threadIdx.x);
  int image = int(blockIdx.x);
  const int start = arguments.pieces.peel(image) * kPositions;
  int first_filter = arguments.class_groups.peel(image) * arguments.classes;
  first_filter += arguments.filter_tiles.peel(image) * kMostFilters * kClasses<T>;
  follow_previous_kernel();

  // A piece starts up to a sector early.
  x += image * arguments.input_image;
#pragma unroll 1
  for (int first = thread; first < arguments.samples(); first += kLoadsInFlight * kThreads) {
    T values[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int at = (start - kClasses<T>)*arguments.stride - arguments.pad + first + i * kThreads;
      if (unsigned(at) < unsigned(arguments.input)) values[i] = x[at * arguments.input_stride];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      if (first + i * kThreads < arguments.samples()) samples[first + i * kThreads] = float(values[i]);
  }
  if (thread < arguments.classes * kMostFilters) {
    const int index =
        min(first_filter + thread / kMostFilters + thread % kMostFilters * kClasses<T>, arguments.filters - 1);
    Filter filter{{}, epilogue.scale_of<T>(index), epilogue.bias_of<T>(index)};
#pragma unroll
    for (int tap = 0; tap < kMostTaps; ++tap)
      if (tap < arguments.taps)
        filter.taps[tap] = float(w[index * arguments.filter_stride + tap * arguments.tap_stride]);
    filters[thread] = filter;
  }
  __syncthreads();

#pragma unroll 1
  for (int own = 0; own < min(arguments.classes, arguments.filters - first_filter); ++own) {
    const int count = min(ceil_div(arguments.filters - first_filter - own, kClasses<T>), kMostFilters);
    const int row = image * arguments.output_image + (first_filter + own) * arguments.output_row;
    const int lead = row % kClasses<T>;
    write_class(arguments, epilogue, samples + (kClasses<T> - lead) * arguments.stride, filters + own * kMostFilters,
                count, y, row, start - lead);
  }
}

}  // namespace

void launch_forward(Context& context, const Problem& problem, const Arguments& arguments, const Buffers& buffers) {
  const int64_t blocks =
      problem.batch() * arguments.filter_tiles.value * arguments.class_groups.value * arguments.pieces.value;
  with_type(problem.type(), [&](auto zero) {
    using T = decltype(zero);
    if constexpr (!std::is_same_v<T, double>) {
      launch(context, forward_kernel<T>, overlapping(dim3(blocks), kThreads, arguments.samples() * int(sizeof(float))),
             arguments, static_cast<const T*>(buffers.x), static_cast<const T*>(buffers.w), static_cast<T*>(buffers.y),
             buffers.epilogue.as<float>());
    }
  });
}

}  // namespace convprim::waveform
