// 8-bit depthwise layers with small square filters, straight from global memory.
//
// A thread owns four channels of four neighbouring columns, and walks down the rows. Its filters stay in registers, as
// do the sums of every output row that the current input row reaches. Integers are transposed as they arrive, so that a
// word holds four neighbouring pixels of one channel, and dp4a takes up to four taps at once.
#include <array>

#include "direct/square_8bit/kernels.h"
#include "gpu/overlap.cuh"
#include "gpu/sm80/async_copy.cuh"
#include "gpu/strided.cuh"
#include "quantized/fragment.cuh"

namespace convprim::square_8bit {
namespace {

constexpr int kRowsAhead = 4;  // that are prefetched to L2

// The two kinds of arithmetic. Each holds a thread's filters, and the current row in the form that it multiplies.
template <int kTaps, int kStride>
class IntegerTaps {
 public:
  using Sum = int;
  static constexpr int kInputs = (kPixels - 1) * kStride + kTaps;

  DEVICE void set(int channel, int row, int column, uint8_t byte) {
    weights_[channel][row][column / 4] |= uint32_t(byte) << column % 4 * 8;
  }

  DEVICE void take(const uint32_t (&pixels)[kInputs], uint32_t signs) {
    auto pixel = [&](int i) { return pixels[i < kInputs ? i : 0]; };
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t pick = half == 0 ? 0x5140 : 0x7362;
        const uint32_t low = __byte_perm(pixel(4 * group), pixel(4 * group + 1), pick),
                       high = __byte_perm(pixel(4 * group + 2), pixel(4 * group + 3), pick);
        row_[2 * half][group] = __byte_perm(low, high, 0x5410) ^ signs;
        row_[2 * half + 1][group] = __byte_perm(low, high, 0x7632) ^ signs;
      }
    }
  }

  // Bytes past the last tap meet zeros.
  DEVICE int add(int sum, int channel, int row, int column) const {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int first = column * kStride + 4 * word, next = min(first / 4 + 1, kGroups - 1);
      sum = __dp4a(int(__funnelshift_r(row_[channel][first / 4], row_[channel][next], first % 4 * 8)),
                   int(weights_[channel][row][word]), sum);
    }
    return sum;
  }

 private:
  static constexpr int kWords = ceil_div(kTaps, 4), kGroups = ceil_div(kInputs, 4);

  uint32_t weights_[kChannels][kTaps][kWords] = {};
  uint32_t row_[kChannels][kGroups];
};

template <int kTaps, int kStride>
class Float8Taps {
 public:
  using Sum = float;
  static constexpr int kInputs = (kPixels - 1) * kStride + kTaps;

  DEVICE void set(int channel, int row, int column, uint8_t byte) {
    float values[4];
    quantized::widen_float8(byte, values);
    weights_[channel][row][column] = values[0];
  }

  DEVICE void take(const uint32_t (&pixels)[kInputs], uint32_t /*signs*/) {
#pragma unroll
    for (int i = 0; i < kInputs; ++i) quantized::widen_float8(pixels[i], row_[i]);
  }

  DEVICE float add(float sum, int channel, int row, int column) const {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      sum = fmaf(row_[column * kStride + tap][channel], weights_[channel][row][tap], sum);
    return sum;
  }

 private:
  float weights_[kChannels][kTaps][kTaps];
  float row_[kInputs][kChannels];
};

// A warp copies its threads' filters through shared memory, since each thread's bytes lie far from the next one's.
//
// Unsigned bytes are multiplied as signed ones that are 128 less, so the zero point is that much less too.
template <int kTaps, class Taps>
DEVICE void load_filters(const Arguments& arguments, int first_channel, Taps& taps, quantized::ChannelTerms* table) {
  constexpr int kWords = kTaps * kTaps;  // of a thread
  __shared__ uint32_t filters[kThreads * kWords];
  const int lane = int(threadIdx.x % 32);
#pragma unroll
  for (int index = 0; index < 32 * kWords; index += 32) {
    const int word = __shfl_sync(~0U, first_channel / kChannels, (index + lane) / kWords);
    filters[(threadIdx.x - lane) * kWords + index + lane] = arguments.filter[word * kWords + (index + lane) % kWords];
  }
  __syncwarp();
  const int zero = arguments.input_zero - (arguments.target.input_type == DataType::kUint8 ? 128 : 0);
#pragma unroll
  for (int channel = 0; channel < kChannels; ++channel) {
    const uint8_t* const filter =
        reinterpret_cast<const uint8_t*>(filters + threadIdx.x * kWords) + channel * kWords + arguments.first_tap;
    int sum = 0;
#pragma unroll
    for (int tap = 0; tap < kTaps * kTaps; ++tap) {
      const uint8_t byte = filter[tap / kTaps * arguments.rows.tap_stride + tap % kTaps * arguments.columns.tap_stride];
      taps.set(channel, tap / kTaps, tap % kTaps, byte);
      sum += int8_t(byte);
    }
    table[channel * kThreads] = {arguments.target.terms(first_channel + channel), -zero * sum};
  }
}

template <template <int, int> class Arithmetic, int kTaps, int kStride, int kResident>
__global__ void __launch_bounds__(kThreads, kResident) data_kernel(const __grid_constant__ Arguments arguments) {
  using Taps = Arithmetic<kTaps, kStride>;
  constexpr int kReached = ceil_div(kTaps, kStride);
  __shared__ quantized::ChannelTerms tables[kChannels * kThreads];
  const RowAxis &rows = arguments.rows, &columns = arguments.columns;
  const int number = int(blockIdx.x * kThreads + threadIdx.x);
  int image = min(number, arguments.threads - 1);
  const int word = arguments.words.peel(image), column = arguments.across.peel(image) * kPixels;
  const int first = arguments.down.peel(image) * arguments.thread_rows,
            last = min(first + arguments.thread_rows, rows.output);
  const int channel = word * kChannels, left = column * kStride - columns.pad;
  const int present = number < arguments.threads ? columns.output - column : 0;
  const uint32_t padding = uint8_t(arguments.input_zero) * 0x01010101U;
  const uint32_t signs = arguments.target.input_type == DataType::kUint8 ? 0x80808080 : 0;
  uint32_t inside = 0;
#pragma unroll
  for (int i = 0; i < Taps::kInputs; ++i) inside |= uint32_t(unsigned(left + i) < unsigned(columns.input)) << i;
  const uint8_t* const corner =
      arguments.input + (int64_t(image) * arguments.input_image + int64_t(left) * columns.input_stride + channel);
  const int prefetched = min(columns.pad + word % (kPixels * kStride), 31);  // neighbouring lanes take other pixels
  const int end = min((last - 1) * kStride - rows.pad + kTaps, rows.input);

  uint32_t pixels[kStride][Taps::kInputs];
  auto load = [&](int position, int phase) {
    const int row = position * kStride + phase - rows.pad;
    const uint32_t wanted = row >= 0 && row < end ? inside : 0;
    const uint8_t* const from = corner + int64_t(row) * rows.input_stride;
#pragma unroll
    for (int i = 0; i < Taps::kInputs; ++i)
      pixels[phase][i] =
          (wanted >> i & 1) != 0 ? *reinterpret_cast<const uint32_t*>(strided(from, i, columns.input_stride)) : padding;
    if (row >= -kRowsAhead && row + kRowsAhead < end && (inside >> prefetched & 1) != 0)
      prefetch_to_l2(strided(strided(from, kRowsAhead, rows.input_stride), prefetched, columns.input_stride));
  };
  follow_previous_kernel();
#pragma unroll
  for (int phase = 0; phase < kStride; ++phase) load(first, phase);
  Taps taps;
  load_filters<kTaps>(arguments, channel, taps, tables + threadIdx.x);

  // sums[j] belongs to the output row `position` - j.
  typename Taps::Sum sums[kReached][kPixels][kChannels] = {};
  float largest = 0;
#pragma unroll 1
  for (int position = first; position < last + kReached - 1; ++position) {
#pragma unroll
    for (int phase = 0; phase < kStride; ++phase) {
      taps.take(pixels[phase], signs);
      load(position + 1, phase);
#pragma unroll
      for (int j = kReached - 1; j >= 0; --j) {
#pragma unroll
        for (int i = 0; i < kPixels * kChannels; ++i) {
          auto& sum = sums[j][i / kChannels][i % kChannels];
          if (phase == 0) sum = j > 0 ? sums[max(j - 1, 0)][i / kChannels][i % kChannels] : 0;
          if (j * kStride + phase < kTaps) sum = taps.add(sum, i % kChannels, j * kStride + phase, i / kChannels);
        }
      }
    }
    const int row = position - (kReached - 1);
    if (row < first) continue;
    uint32_t offsets[kPixels];
#pragma unroll
    for (int i = 0; i < kPixels; ++i)
      offsets[i] =
          image * arguments.output_image + row * rows.output_stride + uint32_t(column + i) * columns.output_stride;
    quantized::PixelFragment<kPixels, kChannels> fragment{
        arguments.target, tables + threadIdx.x, kThreads, offsets, channel, present};
    fragment.finish([&](int i, int lane) { return sums[kReached - 1][i][lane]; }, kChannels, largest);
  }
  quantized::raise_largest(arguments.target.largest, arguments.target.real_magnitude(largest));
}

template <template <int, int> class Arithmetic, int kCount>
void launch_square(Context& context, const Arguments& arguments) {
  with_index<kCount>(arguments.square, [&](auto index) {
    constexpr Square kSquare = kSquares[index];
    launch(context, data_kernel<Arithmetic, kSquare.taps, kSquare.stride, kSquare.resident>,
           overlapping(ceil_div(arguments.threads, kThreads), kThreads), arguments);
  });
}

}  // namespace

void launch_data(Context& context, const Arguments& arguments) {
  arguments.target.input_type == DataType::kFloat8
      ? launch_square<Float8Taps, kFloat8Squares>(context, arguments)
      : launch_square<IntegerTaps, std::size(kSquares)>(context, arguments);
}

}  // namespace convprim::square_8bit
