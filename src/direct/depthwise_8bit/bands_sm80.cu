// 8-bit depthwise layers of unit stride on tensor cores, through halves, which hold every such value.
//
// A block keeps 32 channels, and walks through tiles of up to 16 by 16 pixels. Its threads widen a tile's patch and
// write it to shared memory with a plane for each channel. A warp has four channels. One row of a filter, repeated
// along the diagonals of a 16 by 24 matrix, turns the columns of a plane into those of the tile. The results pass
// through shared memory again, so that whole vectors of channels are stored.
//
// A product takes every second row of the patch, and so serves the tile's even rows with one row of the filter, and
// its odd rows with the one before. A plane therefore has its even rows first, and then its odd ones.
#include "direct/depthwise_8bit/bands.h"
#include "gpu/overlap.cuh"
#include "gpu/shared_address.cuh"
#include "gpu/sm80/mma.cuh"
#include "plain/mend.cuh"
#include "quantized/fragment.cuh"

namespace convprim::depthwise_8bit {
namespace {

constexpr int kWarps = kBandThreads / 32, kOwnChannels = kBandChannels / kWarps;
constexpr int kBlocks = 3;  // of 8 columns, in a plane
constexpr int kRowBytes = kBlocks * kVectorBytes, kPatchSide = kBandSide + kMostBandTaps - 1;
constexpr int kPlaneBytes = kPatchSide * kRowBytes;
constexpr int kVectorPlanesBytes = kVectorBytes * kPlaneBytes + 64;  // the gap parts the banks of a pixel's two vectors
constexpr int kOwnPairs = ceil_div(kPatchSide * kPatchSide, kBandThreads);
constexpr int kOwnPixels = 8;  // of a thread's sums

struct Shared {
  alignas(kVectorBytes) uint8_t planes[2 * kVectorPlanesBytes];
  uint2 results[kWarps][kOwnPixels / 2][32];
  quantized::Terms terms[kBandChannels];
};

// A tile's first output.
struct Corner {
  int image, plane, top, left;

  DEVICE Corner(const BandArguments& arguments, int tile) : image(tile) {
    left = arguments.columns.tiles.peel(image) * arguments.columns.tile;
    top = arguments.rows.tiles.peel(image) * arguments.rows.tile;
    plane = arguments.depth.tiles.peel(image);
  }
};

// Where the sums of a lane lie in a tile.
class Outputs {
 public:
  DEVICE Outputs(const BandArguments& arguments, const Corner& corner, int lane) : arguments_(arguments), lane_(lane) {
    const auto &rows = arguments.rows, &columns = arguments.columns;
    start_ = corner.image * arguments.output_image + corner.plane * arguments.depth.output_stride +
             corner.top * rows.output_stride + corner.left * columns.output_stride;
    height_ = min(rows.tile, rows.output - corner.top);
    width_ = min(columns.tile, columns.output - corner.left);
  }

  DEVICE int row(int pixel) const { return lane_ % 4 * 4 + pixel % 2 * 2 + pixel / 4; }
  DEVICE int column(int pixel) const { return lane_ / 4 + pixel / 2 % 2 * 8; }
  DEVICE bool has(int pixel) const { return row(pixel) < height_ && column(pixel) < width_; }
  DEVICE uint32_t offset(int pixel) const {
    return start_ + row(pixel) * uint32_t(arguments_.rows.output_stride) +
           column(pixel) * uint32_t(arguments_.columns.output_stride);
  }

 private:
  const BandArguments& arguments_;
  int lane_, start_, height_, width_;
};

// A thread's part of a patch: one vector of channels, in some pairs of neighbouring pixels.
class PatchCopy {
 public:
  DEVICE PatchCopy(const BandArguments& arguments, int first_channel) : arguments_(arguments) {
    const auto &rows = arguments.rows, &columns = arguments.columns;
    const int vector = int(threadIdx.x % 2), channel = first_channel + vector * kVectorBytes;
#pragma unroll
    for (int i = 0; i < kOwnPairs; ++i) {
      int line = int(threadIdx.x / 2) + i * kBandThreads / 2;
      const int column = 2 * arguments.row_pairs.peel(line), even_rows = ceil_div(rows.patch(), 2);
      const int row = line < even_rows ? 2 * line : 2 * (line - even_rows) + 1;
      const bool exists = line < rows.patch() && channel < arguments.channels;
      pairs_[i] = {settled(exists ? row : -1), settled(column),
                   settled(row * uint32_t(rows.input_stride) + column * uint32_t(columns.input_stride) + channel),
                   settled(vector * kVectorPlanesBytes + line * kRowBytes + 2 * column)};
    }
  }

  DEVICE void load(const Corner& corner, int depth_tap) {
    const auto &depth = arguments_.depth, &rows = arguments_.rows, &columns = arguments_.columns;
    const int plane = corner.plane + depth_tap - depth.pad;
    const uint32_t top = corner.top - rows.pad, left = corner.left - columns.pad;
    const uint32_t height = unsigned(plane) < unsigned(depth.input) ? rows.input : 0;
    const uint32_t start = corner.image * arguments_.input_image + plane * uint32_t(depth.input_stride) +
                           top * rows.input_stride + left * columns.input_stride;
    const uint32_t padding = uint8_t(arguments_.input_zero) * 0x01010101U;
#pragma unroll
    for (int i = 0; i < 2 * kOwnPairs; ++i) {
      const Pair& pair = pairs_[i / 2];
      const bool exists = pair.row >= 0 && top + pair.row < height && left + pair.column + i % 2 < columns.input;
      Words& bytes = bytes_[i / 2][i % 2] = {padding, padding, padding, padding};
      // A branch would cost more than the address.
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                   : "+r"(bytes.at[0]), "+r"(bytes.at[1]), "+r"(bytes.at[2]), "+r"(bytes.at[3])
                   : "l"(arguments_.input + (start + pair.offset + i % 2 * columns.input_stride)), "r"(int(exists))
                   : "memory");
    }
  }

  DEVICE void store(uint8_t* planes) const {
    const DataType type = arguments_.target.input_type;
    if (type == DataType::kFloat8) return store_as(planes, quantized::float8_as_halves);
    // An unsigned byte in the last bits of the half 1,024 is that much more.
    const uint32_t signs = type == DataType::kInt8 ? 0x80808080 : 0;
    const uint32_t zeros = (0x6400 + arguments_.input_zero - quantized::lowest(type)) * 0x10001;
    store_as(planes, [&](uint32_t word, int high) {
      uint32_t pair = __byte_perm(word ^ signs, 0x64, high != 0 ? 0x4342 : 0x4140);
      asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(zeros));
      return pair;
    });
  }

 private:
  using Words = quantized::Lanes<uint32_t, kVectorBytes / 4>;

  struct Pair {
    int row, column;  // in the patch; the row is negative if there is no such pair
    uint32_t offset;
    int byte;  // among the planes
  };

  // halves(word, high) widens the low or the high two bytes of a word.
  template <class Halves>
  DEVICE void store_as(uint8_t* planes, Halves halves) const {
#pragma unroll
    for (int i = 0; i < kOwnPairs; ++i) {
      if (pairs_[i].row < 0) break;
      uint8_t* const to = planes + pairs_[i].byte;
#pragma unroll
      for (int channel = 0; channel < kVectorBytes; ++channel) {
        const uint32_t both =
            __byte_perm(bytes_[i][0].at[channel / 4], bytes_[i][1].at[channel / 4], channel % 4 < 2 ? 0x5140 : 0x7362);
        *reinterpret_cast<uint32_t*>(to + channel * kPlaneBytes) = halves(both, channel % 2);
      }
    }
  }

  const BandArguments& arguments_;
  Pair pairs_[kOwnPairs];
  Words bytes_[kOwnPairs][2];
};

// The table is [row of the filter][warp][entry][channel], where entry e has the taps e - 1 and e of that row.
DEVICE void fill_table(const BandArguments& arguments, uint32_t* table, int first_channel) {
  static_assert(kBandThreads == kBandChannels * kBandEntries);
  const auto &depth = arguments.depth, &rows = arguments.rows, &columns = arguments.columns;
  const int thread = int(threadIdx.x), entry = thread / kOwnChannels % kBandEntries;
  const int channel = min(first_channel + thread / 32 * kOwnChannels + thread % kOwnChannels, arguments.channels - 1);
#pragma unroll 4
  for (int row = 0; row < depth.taps * rows.taps; ++row) {
    const uint8_t* const filter = arguments.filter + channel * arguments.filter_stride +
                                  row / rows.taps * depth.tap_stride + row % rows.taps * rows.tap_stride;
    auto tap = [&](int column) {
      const uint8_t byte = unsigned(column) < unsigned(columns.taps) ? filter[column * columns.tap_stride] : 0;
      return arguments.target.input_type == DataType::kFloat8 ? float(bit_cast<Float8>(byte)) : float(int8_t(byte));
    };
    table[row * kBandThreads + thread] = pack_pair<Half>(tap(entry - 1), tap(entry));
  }
}

using Sums = float[kOwnChannels][2][4];

// Adds one plane of the filter, whose rows of the table start at `entries`.
DEVICE void multiply_plane(Sums& sums, const BandArguments& arguments, const uint8_t* planes, const uint4* entries) {
  const int lane = int(threadIdx.x % 32), channel = int(threadIdx.x / 32) * kOwnChannels + lane / 8;
  // A band crosses only one of a lane's two registers.
  const int diagonal = lane % 4 * 2 - lane / 4 + 1;
  const uint32_t in_first = 1 + (diagonal >> 31), in_second = 1 - in_first;
  entries += threadIdx.x / 32 * kBandEntries + (diagonal & 7);
  const uint32_t even = shared_address(planes) + channel / kVectorBytes * kVectorPlanesBytes +
                        channel % kVectorBytes * kPlaneBytes + lane % 8 * kRowBytes;
  const uint32_t odd = even + ceil_div(arguments.rows.patch(), 2) * kRowBytes;

  // The first two blocks of channels 0 and 1, those of 2 and 3, and the last block of all four.
  using Row = uint32_t[kBlocks][4];
  const int in_pairs = (lane / 16 - lane / 8) * kPlaneBytes + lane / 8 % 2 * kVectorBytes;
  auto load = [&](Row& row, uint32_t address) {
    load_matrices(row[0], address + in_pairs);
    load_matrices(row[1], address + in_pairs + 2 * kPlaneBytes);
    load_matrices(row[2], address + 2 * kVectorBytes);
  };
  auto multiply = [&](const Row& upper, const Row& lower, int row) {
    const auto taps = bit_cast<quantized::Lanes<uint32_t, kOwnChannels>>(entries[row * kWarps * kBandEntries]);
#pragma unroll
    for (int i = 0; i < 2 * kOwnChannels; ++i) {
      const int c = i / 2;
      const Row& data = i % 2 == 0 ? upper : lower;
      const uint32_t near = taps.at[c] * in_first, far = taps.at[c] * in_second;
      float(&d)[4] = sums[c][i % 2];
      mma<Half>(d, {near, 0, far, near}, data[c / 2][c % 2 * 2], data[c / 2][c % 2 * 2 + 1]);
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(0), "r"(far), "r"(data[2][c]));
    }
  };
  Row first, second;
  load(first, even);
#pragma unroll 1
  for (int row = 0; row < arguments.rows.taps; row += 2) {
    load(second, odd + row / 2 * kRowBytes);
    multiply(first, second, row);
    if (row + 1 == arguments.rows.taps) break;
    load(first, even + (row / 2 + 1) * kRowBytes);
    multiply(second, first, row + 1);
  }
}

// A word is one pixel.
struct Fragment {
  static constexpr int kWords = kOwnPixels;

  const quantized::Target& target;
  Shared& shared;
  const Outputs& outputs;
  int channel;
  bool has_channels;
  float sums[kOwnPixels][kOwnChannels];

  DEVICE float& value(int word, int byte) { return sums[word][byte]; }
  template <class Visit>
  DEVICE void visit_terms(Visit visit) {
#pragma unroll
    for (int c = 0; c < kOwnChannels; ++c) {
      const quantized::Terms own = shared.terms[threadIdx.x / 32 * kOwnChannels + c];
#pragma unroll
      for (auto& pixel : sums) visit(pixel[c], own);
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(Visit visit) {
    const auto* const first = static_cast<const uint8_t*>(target.residual) + channel;
#pragma unroll
    for (int i = 0; i < kOwnPixels; ++i)
      visit(i, has_channels && outputs.has(i) ? *reinterpret_cast<const uint32_t*>(first + outputs.offset(i)) : 0);
  }
  DEVICE void activate_smoothly(const Activation<float>& activation) { activate_if_smooth<int8_t>(activation, sums); }
  template <class Pack>
  DEVICE void store(Pack pack) {
#pragma unroll
    for (int i = 0; i < kOwnPixels; i += 2)
      shared.results[threadIdx.x / 32][i / 2][threadIdx.x % 32] = {pack(i), pack(i + 1)};
  }
};

// A thread stores one vector of channels, in two of the pixels that some lane has summed.
DEVICE void store_tile(const BandArguments& arguments, const Shared& shared, const Corner& corner, int first_channel) {
  const int vector = int(threadIdx.x % 2), lane = int(threadIdx.x / 2 % 32), pair = int(threadIdx.x / 64);
  const int channel = first_channel + vector * kVectorBytes;
  const Outputs outputs(arguments, corner, lane);
  uint2 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = shared.results[4 * vector + i][pair][lane];
  auto store = [&](int pixel, uint4 bytes) {
    if (channel < arguments.channels && outputs.has(pixel))
      *reinterpret_cast<uint4*>(static_cast<uint8_t*>(arguments.target.data) + (outputs.offset(pixel) + channel)) =
          bytes;
  };
  store(2 * pair, {words[0].x, words[1].x, words[2].x, words[3].x});
  store(2 * pair + 1, {words[0].y, words[1].y, words[2].y, words[3].y});
}

__global__ void __launch_bounds__(kBandThreads, kBandResident)
    bands_kernel(const __grid_constant__ BandArguments arguments) {
  __shared__ Shared shared;
  extern __shared__ uint4 table[];
  const quantized::Target& target = arguments.target;
  int tile = int(blockIdx.x);
  const int thread = int(threadIdx.x), first_channel = arguments.channel_tiles.peel(tile) * kBandChannels;
  const int channel = first_channel + thread / 32 * kOwnChannels;
  // What no patch covers meets the zeros of the bands, and must be finite.
  for (int i = thread; i < int(sizeof(shared.planes)) / kVectorBytes; i += kBandThreads)
    reinterpret_cast<uint4*>(shared.planes)[i] = {};
  follow_previous_kernel();

  PatchCopy patch(arguments, first_channel);
  Corner next(arguments, tile);
  patch.load(next, 0);
  fill_table(arguments, reinterpret_cast<uint32_t*>(table), first_channel);
  if (thread < kBandChannels) shared.terms[thread] = target.terms(min(first_channel + thread, arguments.channels - 1));
  __syncthreads();

  float largest = 0;
#pragma unroll 1
  for (; tile < arguments.tiles; tile += arguments.splits) {
    const Corner corner = next;
    Sums sums = {};
#pragma unroll 1
    for (int tap = 0; tap < arguments.depth.taps; ++tap) {
      if (tap > 0) __syncthreads();
      patch.store(shared.planes);
      __syncthreads();
      const bool is_last = tap + 1 == arguments.depth.taps;
      if (is_last) next = Corner(arguments, tile + arguments.splits);
      if (!is_last || tile + arguments.splits < arguments.tiles) patch.load(next, is_last ? 0 : tap + 1);
      multiply_plane(sums, arguments, shared.planes, table + tap * arguments.rows.taps * kWarps * kBandEntries);
    }

    const Outputs outputs(arguments, corner, thread % 32);
    // A band's zeros spread a NaN along the rows.
    if (arguments.plain) {
      mend_sums<Float8>(
          arguments.plain, sums, [](int i) { return i % 4 < 2; },
          [&](int i, int64_t(&at)[kRank]) {
            at[kN] = corner.image;
            at[kC] = min(channel + i / kOwnPixels, arguments.channels - 1);
            at[kD] = corner.plane;
            at[kH] = corner.top + outputs.row(i % kOwnPixels);
            at[kW] = corner.left + outputs.column(i % kOwnPixels);
            return outputs.has(i % kOwnPixels);
          });
    }
    Fragment fragment{target, shared, outputs, channel, channel < round_up(arguments.channels, kVectorBytes)};
#pragma unroll
    for (int i = 0; i < kOwnPixels * kOwnChannels; ++i)
      fragment.sums[i % kOwnPixels][i / kOwnPixels] = sums[i / kOwnPixels][i / 4 % 2][i % 4];
    quantized::store_results(target, fragment, largest,
                             [&](int word, int) { return fragment.has_channels && outputs.has(word); });
    __syncthreads();
    store_tile(arguments, shared, corner, first_channel);
  }
  quantized::raise_largest(target.largest, target.real_magnitude(largest));
}

}  // namespace

void launch_bands(Context& context, const BandArguments& arguments) {
  launch(context, bands_kernel,
         overlapping(dim3(arguments.splits * arguments.channel_tiles.value), kBandThreads, arguments.table_bytes()),
         arguments);
}

}  // namespace convprim::depthwise_8bit
