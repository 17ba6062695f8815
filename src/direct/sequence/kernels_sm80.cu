// Depthwise layers with a short filter over channels-first sequences, straight from global memory. The rows may start
// anywhere, as they do when padding has made them longer by a few elements.
//
// A warp owns a piece of a row. A lane takes aligned vectors of y, and reads their windows of x as words, which it
// shifts into place. What lies before the row's first such vector and after its last goes one element at a time.
#include "direct/sequence/kernels.h"
#include "gpu/overlap.cuh"
#include "gpu/sm80/epilogue.cuh"
#include "transform/pack.cuh"

namespace convprim::sequence {
namespace {

using gpu::Pack;

constexpr int kTogether = 2;  // vectors that a lane has in flight

// A warp's piece. Positions count along the row of y, and the window of one starts at windows + position in x.
template <class T, int kTaps>
struct Piece {
  static constexpr int kLanes = gpu::kPackLanes<T>, kReach = kLanes + kTaps - 1;
  static constexpr int kSlack = sizeof(T) == 2 ? 1 : 0;  // that whole words may add to a window, at either end

  int image, channel, index;
  int windows, row;  // offsets
  int begin, end;    // of the row's vectors

  DEVICE explicit Piece(const Arguments& arguments, int warp) : image(warp) {
    const Rows &windowed = arguments.windowed, &vectored = arguments.vectored;
    index = arguments.pieces.peel(image);
    channel = arguments.channels.peel(image);
    windows = image * windowed.image_stride + channel * windowed.channel_stride - arguments.pad;
    row = image * vectored.image_stride + channel * vectored.channel_stride;
    const int least = max(arguments.pad + kSlack, 0);
    const int most = min(vectored.length, windowed.length + arguments.pad - (kTaps - 1) - kSlack);
    begin = least + (-(row + least) & (kLanes - 1));
    end = most - ((row + most) & (kLanes - 1));
    if (end <= begin) begin = end = 0;
  }

  // Calls visit(position) for the first of each kTogether vectors of this lane, which lie kApart apart.
  static constexpr int kApart = 32 * kLanes;
  template <class Visit>
  DEVICE void for_each_turn(Visit visit) const {
    const int first = begin + index * kPieceVectors * kLanes, last = min(first + kPieceVectors * kLanes, end);
#pragma unroll 1
    for (int position = first + int(threadIdx.x % 32) * kLanes; position < last; position += kTogether * kApart)
      visit(position);
  }

  // Calls visit(position) for this lane's elements outside the vectors.
  template <class Visit>
  DEVICE void for_each_edge(const Arguments& arguments, Visit visit) const {
    const int count = index == 0 ? arguments.vectored.length - (end - begin) : 0;
#pragma unroll 1
    for (int i = int(threadIdx.x % 32); i < count; i += 32) visit(i < begin ? i : i + end - begin);
  }

  // Calls visit(tap, value) for those of one element's taps that meet no padding.
  template <class Visit>
  DEVICE void for_each_tap(const Arguments& arguments, const T* x, int position, Visit visit) const {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      if (tap < arguments.taps && unsigned(position + tap - arguments.pad) < unsigned(arguments.windowed.length))
        visit(tap, float(x[windows + position + tap]));
  }

  // The windows of one vector.
  class Window {
   public:
    DEVICE void load(const T* x, int offset, bool exists) {
      shift_ = offset & kSlack;
      const auto* const first = reinterpret_cast<const uint32_t*>(x + (offset - shift_));
#pragma unroll
      for (int i = 0; i < kWords; ++i) words_[i] = exists ? first[i] : 0;
    }
    DEVICE float operator[](int i) const {
      if constexpr (sizeof(T) == 4) {
        return __uint_as_float(words_[i]);
      } else {
        return bit_cast<Pack<T, 2>>(
            __funnelshift_r(words_[i / 2], words_[min(i / 2 + 1, kWords - 1)], 16 * shift_))[i % 2];
      }
    }

   private:
    static constexpr int kWords = (kReach + kSlack) * sizeof(T) / 4;
    uint32_t words_[kWords];
    int shift_;
  };
};

template <class T, int kApart>
struct Fragment {
  float (&sums)[kTogether][gpu::kPackLanes<T>];
  float scale, bias;
  int offset, left;  // `left` elements of the row's vectors lie from the first sum on

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& /*epilogue*/, Visit visit) {
    for_each_sum(sums, [&](float& sum) { visit(sum, scale, bias); });
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, Visit visit) {
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const auto residual =
          Pack<T>::load_if(i * kApart < left, static_cast<const T*>(epilogue.residual) + (offset + i * kApart));
#pragma unroll
      for (int lane = 0; lane < gpu::kPackLanes<T>; ++lane) visit(sums[i][lane], residual[lane]);
    }
  }
  DEVICE bool takes_over(const Activation<float>& activation) { return activate_if_smooth<T>(activation, sums); }
};

template <class T, int kTaps>
__global__ void __launch_bounds__(kThreads)
    data_kernel(const __grid_constant__ Arguments arguments, const T* input, const T* filter, T* output,
                const __grid_constant__ Epilogue<float> epilogue) {
  using Own = Piece<T, kTaps>;
  const int warp = int(blockIdx.x * kWarps + threadIdx.x / 32);
  follow_previous_kernel();
  if (warp >= arguments.warps) return;
  const Own piece(arguments, warp);
  float weights[kTaps];
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap)
    weights[tap] =
        tap < arguments.taps ? float(filter[piece.channel * arguments.filter_stride + tap * arguments.tap_stride]) : 0;
  const float scale = epilogue.scale_of<T>(piece.channel), bias = epilogue.bias_of<T>(piece.channel);

  piece.for_each_turn([&](int position) {
    const int left = piece.end - position;
    typename Own::Window windows[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i)
      windows[i].load(input, piece.windows + position + i * Own::kApart, i * Own::kApart < left);
    float sums[kTogether][Own::kLanes] = {};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
      for (int i = 0; i < kTogether * Own::kLanes; ++i)
        if (tap < arguments.taps)
          sums[i / Own::kLanes][i % Own::kLanes] += weights[tap] * windows[i / Own::kLanes][i % Own::kLanes + tap];
    }
    apply_epilogue(epilogue, Fragment<T, Own::kApart>{sums, scale, bias, piece.row + position, left});
#pragma unroll
    for (int i = 0; i < kTogether; ++i)
      if (i * Own::kApart < left) Pack<T>::rounded(sums[i]).store(output + (piece.row + position + i * Own::kApart));
  });
  piece.for_each_edge(arguments, [&](int position) {
    float sum = 0;
    piece.for_each_tap(arguments, input, position, [&](int tap, float value) { sum += weights[tap] * value; });
    output[piece.row + position] = epilogue.finish<T>(sum, piece.row + position, piece.channel);
  });
}

template <class T, int kTaps>
__global__ void __launch_bounds__(kThreads)
    filter_kernel(const __grid_constant__ Arguments arguments, const T* x, const T* dy, float* partials) {
  using Own = Piece<T, kTaps>;
  const int warp = int(blockIdx.x * kWarps + threadIdx.x / 32);
  follow_previous_kernel();
  if (warp >= arguments.warps) return;
  const Own piece(arguments, warp);
  float sums[kTaps] = {};
  piece.for_each_turn([&](int position) {
    typename Own::Window windows[kTogether];
    Pack<T> vectors[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int own = position + i * Own::kApart;
      windows[i].load(x, piece.windows + own, own < piece.end);
      vectors[i] = Pack<T>::load_if(own < piece.end, dy + (piece.row + own));
    }
#pragma unroll
    for (int i = 0; i < kTogether * Own::kLanes; ++i) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap)
        sums[tap] += vectors[i / Own::kLanes][i % Own::kLanes] * windows[i / Own::kLanes][i % Own::kLanes + tap];
    }
  });
  piece.for_each_edge(arguments, [&](int position) {
    const auto gradient = float(dy[piece.row + position]);
    piece.for_each_tap(arguments, x, position, [&](int tap, float value) { sums[tap] += gradient * value; });
  });

  const int64_t share = int64_t(piece.image) * arguments.pieces.value + piece.index;
  partials += (share * arguments.channels.value + piece.channel) * arguments.taps;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) sums[tap] += __shfl_xor_sync(~0U, sums[tap], distance);
    if (threadIdx.x % 32 == 0 && tap < arguments.taps) partials[tap] = sums[tap];
  }
}

// Calls function(T{}, grid).
template <class Function>
void with_grid(DataType type, const Arguments& arguments, Function function) {
  with_type(type, [&](auto zero) {
    if constexpr (!std::is_same_v<decltype(zero), double>)
      function(zero, overlapping(dim3(ceil_div(arguments.warps, kWarps)), kThreads));
  });
}

}  // namespace

void launch_data(Context& context, DataType type, const Arguments& arguments, const void* input, const void* filter,
                 void* output, const Epilogue<float>& epilogue) {
  with_grid(type, arguments, [&](auto zero, const Grid& grid) {
    using T = decltype(zero);
    launch(context, arguments.taps <= kFewTaps ? data_kernel<T, kFewTaps> : data_kernel<T, kMostTaps>, grid, arguments,
           static_cast<const T*>(input), static_cast<const T*>(filter), static_cast<T*>(output), epilogue);
  });
}

void launch_filter(Context& context, DataType type, const Arguments& arguments, const void* x, const void* dy,
                   float* partials) {
  with_grid(type, arguments, [&](auto zero, const Grid& grid) {
    using T = decltype(zero);
    launch(context, arguments.taps <= kFewTaps ? filter_kernel<T, kFewTaps> : filter_kernel<T, kMostTaps>, grid,
           arguments, static_cast<const T*>(x), static_cast<const T*>(dy), partials);
  });
}

}  // namespace convprim::sequence
