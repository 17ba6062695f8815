// An inverted residual block in one kernel. A block owns a tile of y, 14 or 7 pixels wide, and copies the patch of x
// under it into shared memory. The expansion's results, which are the largest tensor, never leave the registers.
//
// A warp takes 16 channels of a band of rows, and goes down it. For each row of the patch two products, with the
// channels as mma's rows, leave a thread with two channels of four neighbouring pixels:
//
//   column 2 t + e of product j  is  pixel 4 t + 2 j + e
//
// It gets two more pixels from the next lane, and adds the row's taps to the three rows of results that it belongs to.
// Finished rows go to shared memory, from where the whole block projects them (results.cuh).
#include "chain/depthwise/results.cuh"
#include "gpu/overlap.cuh"
#include "gpu/sm80/async_copy.cuh"

namespace convprim::chain::depthwise {
namespace {

// What is outside the image arrives as zeros.
template <int kStride>
DEVICE void copy_patch(const Arguments& arguments, const Tile& tile, uint32_t patch) {
  const Image& x = arguments.x;
  const int top = tile.top * kStride - arguments.top_pad, left = tile.left * kStride - arguments.left_pad;
  const int count = ((tile.rows - 1) * kStride + kTaps) * kColumns * arguments.octets.value;
#pragma unroll 2
  for (int index = int(threadIdx.x); index < count; index += int(blockDim.x)) {
    int pixel = index;
    const int octet = arguments.octets.peel(pixel);
    const unsigned row = top + (pixel >> 4), column = left + (pixel & 15);
    const int place = (pixel & ~14) | (pixel & 2) << 2 | (pixel >> 1 & 6);
    copy_async<16>(patch + place * arguments.pixel_bytes() + octet * 16,
                   arguments.input + (tile.image * x.n + row * x.h + column * x.w + octet * 8),
                   row < unsigned(x.height) && column < unsigned(x.width) && octet * 8 < x.channels);
  }
  commit_copies();
}

template <class Sums>
DEVICE void activate(const Activation<float>& activation, Sums& sums) {
  if (!activate_if_common(activation, sums)) activate_linearly(activation, sums);
}

// A thread's two channels, which lie 8 apart. Those past the last stand in for the last, and are not stored.
struct Channels {
  int first, end;

  DEVICE int operator[](int half) const { return min(first + 8 * half, end - 1); }
  DEVICE bool has(int half) const { return first + 8 * half < end; }
};

// The depthwise layer's input, a row at a time.
template <class T, int kDepth>
class Expansion {
 public:
  DEVICE Expansion(const Arguments& arguments, const Channels& channels, int left) : layer_(arguments.expansion) {
    if constexpr (kDepth > 0) {
      const Layer& layer = layer_;
      const int word = int(threadIdx.x % 4);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto* const line = reinterpret_cast<const uint32_t*>(layer.filter + channels[half] * layer.filter_stride);
#pragma unroll
        for (int octet = 0; octet < 2 * kDepth; ++octet)
          weights_[octet / 2][octet % 2 * 2 + half] = octet * 8 < arguments.x.channels ? line[octet * 4 + word] : 0;
        scales_[half] = layer.epilogue.scale_of<T>(channels[half]);
        // The padding must stay zero, which it does without its bias.
        const float bias = layer.epilogue.bias_of<T>(channels[half]);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          biases_[half][i] = unsigned(left + 4 * word + i) < unsigned(arguments.x.width) ? bias : 0;
      }
    }
  }

  template <bool kClips>
  DEVICE void compute(float (&values)[2][4], uint32_t address) const {
    if constexpr (kDepth == 0) {
      uint32_t words[4];
      load_matrices<true>(words, address);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i / 2 % 2][i / 4 * 2 + i % 2] = bit_cast<gpu::Pack<T, 2>>(words[i / 2])[i % 2];
    } else {
      float d[2][4] = {};
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        uint32_t b[4];
        load_matrices(b, address + step * 32);
        mma<T>(d[0], weights_[step], b[0], b[1]);
        mma<T>(d[1], weights_[step], b[2], b[3]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int i = 0; i < 4; ++i) values[half][i] = scales_[half] * d[i / 2][2 * half + i % 2] + biases_[half][i];
      if (!kClips) return activate(layer_.epilogue.activation, values);
      for_each_sum(values, [&](float& value) { value = smaller(larger(value, 0), layer_.ceiling); });
    }
  }

 private:
  const Layer& layer_;
  uint32_t weights_[kDepth > 0 ? kDepth : 1][4];
  float scales_[2], biases_[2][4];
};

// The depthwise filter, with its scale.
template <class T, int kStride>
class Window {
 public:
  static constexpr int kOutputs = 4 / kStride, kInputs = 4 + kTaps - kStride;
  using Row = float[2][kInputs];
  using Sums = float[2][kOutputs];

  DEVICE Window(const Arguments& arguments, const Channels& channels) {
    const Layer& layer = arguments.depthwise;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T* const taps = reinterpret_cast<const T*>(layer.filter) + channels[half] * layer.filter_stride;
      const float scale = layer.epilogue.scale_of<T>(channels[half]);
      biases_[half] = layer.epilogue.bias_of<T>(channels[half]);
#pragma unroll
      for (int tap = 0; tap < kTaps * kTaps; ++tap)
        weights_[half][tap] =
            scale * float(taps[tap / kTaps * arguments.row_stride + tap % kTaps * arguments.column_stride]);
    }
  }

  // sums = earlier + one row of taps. The first row starts from the bias instead.
  template <int kRow>
  DEVICE void add(Sums& sums, const Sums& earlier, const Row& row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) {
        float sum = kRow == 0 ? biases_[half] : earlier[half][i];
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) sum += weights_[half][kRow * kTaps + tap] * row[half][i * kStride + tap];
        sums[half][i] = sum;
      }
  }

 private:
  float weights_[2][kTaps * kTaps], biases_[2];
};

// The tile's rows from `first` to `end`, in one group. With kClips the activations are ReLUs, clipped or not, which
// spares the loop all choices between modes.
template <class T, int kStride, int kDepth, bool kClips>
DEVICE void convolve_rows(const Arguments& arguments, const Tile& tile, const Channels& channels,
                          const Expansion<T, kDepth>& expansion, const Window<T, kStride>& taps, uint32_t patch,
                          int first, int end) {
  using Taps = Window<T, kStride>;
  using Rounded = gpu::Pack<T, Taps::kOutputs>;
  const int lane = int(threadIdx.x % 32), row_bytes = kColumns * arguments.pixel_bytes();
  uint32_t from = patch + first * kStride * row_bytes + lane / 8 % 2 * 16 +
                  (lane / 16 * 8 + lane % 8) * arguments.pixel_bytes() +
                  (kDepth == 0 ? channels.first / kGroup * 32 : 0);
  int image_row = (tile.top + first) * kStride - arguments.top_pad;
  typename Taps::Row row;
  auto next_row = [&] {
    float values[2][4];
    expansion.template compute<kClips>(values, from);
    if (kDepth > 0 && unsigned(image_row) >= unsigned(arguments.x.height))
      for_each_sum(values, [](float& value) {
        asm volatile("mov.f32 %0, 0.0;" : "=f"(value));
      });  // a branch, and no selects
    from += row_bytes;
    ++image_row;
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int i = 0; i < Taps::kInputs; ++i)
        row[half][i] = i < 4 ? values[half][i] : __shfl_down_sync(~0U, values[half][i % 4], 1);
  };

  // The shuffle keeps the address in a register. A group's second half of channels exists for all lanes or for none.
  const int slot = slot_of(channels.first);
  uint32_t to = __shfl_sync(
      ~0U,
      patch + arguments.results_start() + first / kStride * arguments.line_bytes() +
          (kStride == 1 ? slot_offset(slot, lane / 2 % 2) + lane % 2 * 8 : slot_offset(slot, first % 2) + lane % 4 * 4),
      lane);
  const bool has_both = __all_sync(~0U, channels.has(1));
  auto store = [&](typename Taps::Sums& sums, int at) {
    if (!kClips) activate(arguments.depthwise.epilogue.activation, sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Rounded words = kClips ? Rounded::rectified(sums[half]).capped(bit_cast<T>(arguments.ceiling_bits))
                                   : Rounded::rounded(sums[half]);
      if (half == 0 || has_both) words.store(in_shared<T>(to ^ half * 2 * kSlotBytes));
    }
    to = kStride == 1 ? to + arguments.line_bytes() : (to ^ 16) + (at & 1) * arguments.line_bytes();
  };

  typename Taps::Sums one_row = {}, two_rows = {}, whole;
#pragma unroll 1
  for (int at = first - 3 + kStride;; ++at) {
    next_row();
    if (at >= first) {
      taps.template add<2>(whole, two_rows, row);
      store(whole, at);
    }
    if (at == end - 1) break;
    if (kStride == 1) taps.template add<1>(two_rows, one_row, row);
    taps.template add<0>(one_row, one_row, row);
    if (kStride == 1) continue;
    next_row();
    taps.template add<1>(two_rows, one_row, row);
  }
}

// The projection multiplies whole steps of 32 channels, so those past the last must be zeros.
DEVICE void clear_last_step(const Arguments& arguments, uint8_t* shared) {
  constexpr int kVectors = kStepBytes / 16;
  if (arguments.channels % (2 * kGroup) == 0) return;
  uint8_t* const first = shared + arguments.results_start() + arguments.line_bytes() - kStepBytes;
#pragma unroll 1
  for (int i = int(threadIdx.x); i < arguments.lines() * kVectors; i += int(blockDim.x))
    *reinterpret_cast<uint4*>(first + i / kVectors * arguments.line_bytes() + i % kVectors * 16) = {};
}

// A block has no more warps than items, so each of them comes to the first barrier.
template <class T, int kStride, int kDepth>
__global__ void __launch_bounds__(32 * most_warps(kDepth), 1)
    depthwise_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) uint8_t shared[];
  const Tile tile(arguments, tile_width(kStride));
  const int warp = __shfl_sync(~0U, int(threadIdx.x / 32), 0);
  if (warp == 0) prefetch(arguments.lookahead);
  follow_previous_kernel();

  copy_patch<kStride>(arguments, tile, shared_address(shared));
  clear_last_step(arguments, shared);
#pragma unroll 1
  for (int item = warp; item < arguments.items; item += int(blockDim.x / 32)) {
    int band = item;
    const int group = arguments.groups.peel(band);
    const int first = band * arguments.band_rows, end = min(first + arguments.band_rows, tile.rows);
    const Channels channels{group * kGroup + int(threadIdx.x % 32 / 4), arguments.channels};
    const Expansion<T, kDepth> expansion(arguments, channels, tile.left * kStride - arguments.left_pad);
    const Window<T, kStride> taps(arguments, channels);
    if (item == warp) {
      wait_for_copies<0>();
      __syncthreads();
    }
    if (first >= end) continue;
    if (arguments.clips) {
      convolve_rows<T, kStride, kDepth, true>(arguments, tile, channels, expansion, taps, shared_address(shared), first,
                                              end);
    } else {
      convolve_rows<T, kStride, kDepth, false>(arguments, tile, channels, expansion, taps, shared_address(shared),
                                               first, end);
    }
  }
  __syncthreads();
  const Results<kStride> results(arguments, tile, shared_address(shared) + arguments.results_start());
  arguments.projection.filter != nullptr ? results.template project<T>() : results.store();
}

template <class T, int kStride, int... kDepths>
auto kernel_for(int depth, std::integer_sequence<int, kDepths...> /*depths*/) {
  void (*kernel)(Arguments) = nullptr;
  ((kernel = depth == kDepths ? depthwise_kernel<T, kStride, kDepths> : kernel), ...);
  return kernel;
}

template <class T>
auto kernel_for(int stride, int depth) {
  return stride == 1 ? kernel_for<T, 1>(depth, Depths{}) : kernel_for<T, 2>(depth, Depths{});
}

}  // namespace

void launch(Context& context, DataType type, int depth, int blocks, int warps, const Arguments& arguments) {
  convprim::launch(context,
                   type == DataType::kHalf ? kernel_for<Half>(arguments.stride, depth)
                                           : kernel_for<Bfloat16>(arguments.stride, depth),
                   overlapping(dim3(blocks), 32 * warps, arguments.shared_bytes()), arguments);
}

}  // namespace convprim::chain::depthwise
