// Forward and backward-data on flat planes, on mma.sync.
//
// A block owns a bundle, whose block-diagonal filter each warp keeps in registers. Shared memory holds that filter, the
// scales and biases, and two tiles of the input. A warp takes 16 pixels at a time, and stores their sums from its
// registers. Rows r and r + 8 of its products are a pair of pixels, and in each octet a thread holds the channels lane
// % 4 and lane % 4 + 4, of the input and of the output alike.
#include "gpu/lookahead.h"
#include "gpu/sm80/epilogue.cuh"
#include "gpu/strided.cuh"
#include "implicit_gemm/flat/tiles.cuh"
#include "plain/mend.cuh"
#include "transform/pack.cuh"

namespace convprim::flat {
namespace {

using gpu::Pack;

// The filter's strides as a data pass meets them: reversed and transposed in backward-data.
struct FilterStrides {
  int first, group, in, out, row, column;
};

FilterStrides filter_strides(const Problem& problem) {
  const auto& strides = problem.w.strides;
  const int filter = int(strides[kN]), channel = int(strides[kC]), row = int(strides[kH]), column = int(strides[kW]);
  const int group = int(problem.groups > 1 ? problem.group_filters() * filter : 0);
  if (problem.pass == Pass::kForward) return {0, group, channel, filter, row, column};
  return {(kSide - 1) * (row + column), group, filter, channel, -row, -column};
}

template <class T, int kOctets>
struct Filter {
  static constexpr int kWidth = kOctets * kOctet;
  using Weights = typename Pack<T, 2>::Bits;  // of a thread's two channels
  Weights weights[kOctets][kTaps * kOctets];  // by the output's octet, the tap and the input's octet

  // The block reads the filter once, and puts it in shared memory in the order of the registers.
  DEVICE void load(const Arguments& arguments, const FilterStrides& strides, const T* filter, int bundle) {
    constexpr int kRounds = ceil_div(kWidth * kWidth, kThreads);
    T values[kRounds][kTaps];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int index = round * kThreads + int(threadIdx.x);
      const bool exists =
          index / kWidth < arguments.out.bundle_channels && index % kWidth < arguments.in.bundle_channels;
      int out_group = bundle * arguments.out.bundle_channels + index / kWidth;
      int in_group = bundle * arguments.in.bundle_channels + index % kWidth;
      int offset = strides.first + arguments.out.group_channels.peel(out_group) * strides.out +
                   arguments.in.group_channels.peel(in_group) * strides.in;
      offset += in_group * strides.group;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap)
        values[round][tap] = exists && in_group == out_group
                                 ? filter[offset + tap / kSide * strides.row + tap % kSide * strides.column]
                                 : T{};
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int index = round * kThreads + int(threadIdx.x), out = index / kWidth, in = index % kWidth;
      const int lane = (out % 4 * 2 + out / 4 % 2) * 4 + in % 4;
      T* const first = reinterpret_cast<T*>(shared_memory) + out / kOctet * kOctet * kTaps * kWidth + in / kOctet * 64 +
                       lane * 2 + in / 4 % 2;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        if constexpr (sizeof(T) == 4) values[round][tap] = nudge_for_tf32(values[round][tap]);
        if (out < kWidth) first[tap * kOctet * kWidth] = values[round][tap];
      }
    }
    __syncthreads();
    read();
  }

  DEVICE void read() {
    const auto* const from = reinterpret_cast<const Weights*>(shared_memory) + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kOctets * kTaps * kOctets; ++i)
      weights[i / (kTaps * kOctets)][i % (kTaps * kOctets)] = from[i * 32];
  }

  // Adds the products of one row of taps. A product takes one octet of floats, or any two of 16-bit values.
  DEVICE void multiply(float (&sums)[kOctets][4], int row, const Window<T> (&windows)[kOctets][2]) const {
    constexpr int kCount = kSide * kOctets;
#pragma unroll
    for (int first = 0; first < kCount; first += 4 / sizeof(T)) {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int octet = first + (sizeof(T) == 2 ? i / 2 : 0), pixel = octet / kOctets + i % 2;
        const auto& own = windows[octet % kOctets];
        a[i] = sizeof(T) == 4 ? own[i / 2].words[pixel] : octet < kCount ? own[0].joined(pixel, own[1], pixel) : 0;
      }
#pragma unroll
      for (int out = 0; out < kOctets; ++out) {
        const auto* const b = weights[out] + row * kCount + first;
        if constexpr (sizeof(T) == 4) {
          mma<T>(sums[out], a, b->x, b->y);
        } else {
          mma<T>(sums[out], a, b[0], first + 1 < kCount ? b[1] : 0);
        }
      }
    }
  }
};

// A thread's sums as a fragment: a pair of pixels, in every fourth channel from its first.
template <class T, int kOctets>
struct Pairs {
  float (&sums)[kOctets][4];
  const float2* terms;  // the scale and the bias, from the first channel on
  int channels;         // likewise, or 0 if the pixels do not exist
  int offset, channel_stride;

  // Calls visit(channel, even sum, odd sum), with channels counted from the first.
  template <class Visit>
  DEVICE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) visit(4 * i, sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
  }
  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>&, Visit visit) {
    for_each_pair([&](int channel, float& even, float& odd) {
      const auto [scale, bias] = terms[channel];
      visit(even, scale, bias);
      visit(odd, scale, bias);
    });
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, Visit visit) {
    const T* const first = static_cast<const T*>(epilogue.residual) + offset;
    for_each_pair([&](int channel, float& even, float& odd) {
      const auto pair = Pack<T, 2>::load_if(channel < channels, strided(first, channel, channel_stride));
      visit(even, pair[0]);
      visit(odd, pair[1]);
    });
  }
  DEVICE bool takes_over(const Activation<float>& activation) { return activate_if_smooth<T>(activation, sums); }

  DEVICE void store(T* output) const {
    for_each_pair([&](int channel, float even, float odd) {
      const auto pair = Pack<T, 2>::rounded({even, odd});
      T* const to = strided(output + offset, channel, channel_stride);
      if (channel < channels) pair.store(to);
    });
  }

  // An input meets zeros in the filter for the other groups of its bundle, and spoils all the sums of its pixel.
  DEVICE void mend(const PlainSum& plain) const {
    mend_sums<T>(
        plain, sums, [](int i) { return i == 0 || i == 2; },
        [&](int i, int64_t(&at)[kRank]) {
          const int channel = i / 4 * kOctet + i % 2 * 4;
          return channel < channels && plain.locate(offset + channel * channel_stride + i / 2 % 2, at);
        });
  }
};

template <class T, int kOctets>
__global__ void __launch_bounds__(kThreads, (Shape{false, sizeof(T), kOctets}.blocks()))
    flat_data_kernel(const __grid_constant__ Arguments arguments, const FilterStrides strides, const T* input,
                     const T* weights, T* output, const __grid_constant__ Epilogue<float> epilogue, bool has_epilogue,
                     const __grid_constant__ PlainSum plain, const __grid_constant__ Lookahead lookahead) {
  constexpr Shape kShape{false, sizeof(T), kOctets};
  constexpr int kBytes = sizeof(T);
  const Planes &in = arguments.in, &out = arguments.out;
  const int warp = int(uniform(threadIdx.x / 32)), pair = int(threadIdx.x % 32 / 4), channel = int(threadIdx.x % 4);
  if (warp == 0) prefetch(lookahead);
  auto* const terms = reinterpret_cast<float2*>(shared_memory + kShape.filter_bytes());
  Filter<T, kOctets> filter;
  auto prepare = [&](int bundle) {
    const int own = bundle * out.bundle_channels + min(int(threadIdx.x), out.bundle_channels - 1);
    const float2 own_terms{epilogue.scale_of<T>(own), epilogue.bias_of<T>(own)};
    filter.load(arguments, strides, weights, bundle);
    if (threadIdx.x < kOctets * kOctet) terms[threadIdx.x] = own_terms;
  };
  auto load = [&](const Tile& tile, char* stage) { load_tile<kOctets * kOctet>(arguments, in, tile, input, stage); };
  auto compute = [&](const Tile& tile, const char* stage) {
    const int pixels = tile.pixels(arguments), first = tile.offset(out);
    // Four threads ask for a channel's residual. A tile earlier, L2 would drop much of it again.
    if (epilogue.residual != nullptr && int(threadIdx.x / 4) < out.bundle_channels) {
      constexpr int kPiece = 64 / kBytes;  // the pixels that memory moves at once
      const T* const run =
          strided(static_cast<const T*>(epilogue.residual) + first, threadIdx.x / 4, out.channel_stride);
      for (int pixel = channel * kPiece; pixel < pixels; pixel += 4 * kPiece) prefetch_to_l2(run + pixel);
    }
#pragma unroll 1
    for (int step = warp * kStepPixels; step < pixels; step += kWarps * kStepPixels) {
      const int pixel = step + 2 * pair, width = arguments.width.value;
      const int column = tile.column(arguments, pixel);
      const Place above(stage + channel * in.pitch + (in.halo + pixel - width) * kBytes);
      float sums[kOctets][4] = {};
#pragma unroll
      for (int row = 0; row < kSide; ++row) {
        Window<T> windows[kOctets][2];
#pragma unroll
        for (int i = 0; i < 2 * kOctets; ++i)
          windows[i / 2][i % 2] = {above.at(4 * i * in.pitch + row * width * kBytes), column > 0, column + 2 < width};
        filter.multiply(sums, row, windows);
      }
      const Pairs<T, kOctets> pairs{sums, terms + channel, pixel < pixels ? out.bundle_channels - channel : 0,
                                    first + channel * out.channel_stride + pixel, out.channel_stride};
      if (__builtin_expect(__any_sync(~0U, !isfinite(sums[0][0] + sums[0][2])), 0)) {
        pairs.mend(plain);
        filter.read();  // which has left its registers to the plain sums
      }
      if (has_epilogue) apply_epilogue(epilogue, pairs);
      pairs.store(output);
    }
  };
  stream_tiles(arguments, shared_memory + kShape.stages_start(), load, prepare, compute);
}

}  // namespace

void launch_data(Context& context, const Problem& problem, const Arguments& arguments, const Buffers& buffers,
                 const PlainSum& plain) {
  const Epilogue<float> epilogue = buffers.epilogue.as<float>();
  with_bundle<false>(problem.type(), arguments, [&](auto element, auto octets, const Grid& grid) {
    using T = decltype(element);
    launch(context, flat_data_kernel<T, octets>, grid, arguments, filter_strides(problem),
           static_cast<const T*>(buffers.input(problem.pass)), static_cast<const T*>(buffers.w),
           static_cast<T*>(buffers.output(problem.pass)), epilogue, !epilogue.only_scales() || epilogue.alpha != 1,
           plain, Lookahead(problem.w, buffers.w, problem.output(), buffers.epilogue));
  });
}

}  // namespace convprim::flat
