// Forward and backward-data for layers that memory bounds: 1x1, or with taps along one axis and few channels.
//
// A block keeps its filters in shared memory, and tiles of pixels pass through a ring beside them. A warp owns one
// slice of 32 filters, and multiplies 32 pixels at a time, with the pixels as mma's rows. The filters of a slice are
// shuffled so that a thread's 8 sums of a pixel are 8 neighbouring channels:
//
//   column 2 t + e of product j  is  filter 8 t + 2 j + e
//
// So it reads the other tensors and writes the output in whole vectors, with no barrier and no transposition.
#include "gpu/overlap.cuh"
#include "gpu/sm80/mma.cuh"
#include "implicit_gemm/resident/load.cuh"
#include "parts/store.cuh"

namespace convprim::resident {
namespace {

using parts::shuffled_pair;

// Forward has a line for each filter. Backward-data has one for each channel of dy, and shuffles the pairs within it.
DEVICE void copy_filter(const DataArguments& arguments, uint32_t to, int first_filter) {
  const int count = arguments.tiles.taps.value * arguments.filter_lines.value * arguments.filter_pieces.value;
  const int filters = arguments.output.channels, channels = arguments.patch.rows.channels;
#pragma unroll 2
  for (int index = int(threadIdx.x); index < count; index += int(blockDim.x)) {
    int tap = index;
    const int piece = arguments.filter_pieces.peel(tap);
    const uint32_t line_start = to + tap * arguments.filter_pitch();
    const int line = arguments.filter_lines.peel(tap);
    const uint16_t* const from = arguments.filter + tap * arguments.tap_stride;
    if (arguments.is_backward) {
      const int filter = first_filter + 2 * piece;
      copy_async<4>(line_start + 4 * shuffled_pair(piece), from + line * uint32_t(arguments.filter_stride) + filter,
                    line < channels && filter < filters);
    } else {
      const int filter = first_filter + 2 * shuffled_pair(line / 2) + line % 2;
      copy_async<kVectorBytes>(line_start + piece * kVectorBytes,
                               from + filter * uint32_t(arguments.filter_stride) + piece * kOctet,
                               filter < filters && piece * kOctet < channels);
    }
  }
}

template <class T>
struct Loader {
  const DataArguments& arguments;
  uint8_t* shared;

  DEVICE Octets octets(int tile) const { return {arguments.patch, Start(arguments.tiles, tile)}; }
  DEVICE float2* table() const { return reinterpret_cast<float2*>(shared + arguments.input_start()); }
  DEVICE void copy(int tile, int stage) const { octets(tile).copy(shared_address(shared) + stage); }
  DEVICE void transform(int tile, int stage) const {
    if (arguments.input.is_present) octets(tile).template transform<T>(shared + stage, arguments.input, table());
  }
};

// `pixels` and `filter` are the addresses of the warp's first line of each.
template <class T, bool kBackward>
DEVICE void multiply(float (&sums)[4][kOctet], const DataArguments& arguments, uint32_t pixels, uint32_t filter) {
  const int lane = int(threadIdx.x % 32), pitch = arguments.patch.pitch(), filter_pitch = arguments.filter_pitch();
  pixels += lane % 16 * pitch + lane / 16 * kVectorBytes;
  filter += kBackward ? lane % 16 * filter_pitch + lane / 16 * kVectorBytes
                      : (lane / 16 * 8 + lane % 8) * filter_pitch + lane / 8 % 2 * kVectorBytes;
  const int depth_bytes = kBackward ? 16 * filter_pitch : 32, half_bytes = kBackward ? 32 : 16 * filter_pitch;
  const int line_bytes = arguments.patch.octets.value * kVectorBytes;
  float d[2][4][4] = {};
#pragma unroll 1
  for (int tap = 0; tap < arguments.tiles.taps.value; ++tap, pixels += arguments.tiles.dilation * pitch) {
    uint32_t depth = filter + tap * arguments.filter_lines.value * filter_pitch;
#pragma unroll 1
    for (int at = 0; at < line_bytes; at += 32, depth += depth_bytes) {
      uint32_t a[2][4], b[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_matrices(a[half], pixels + at + half * 16 * pitch);
        load_matrices<kBackward>(b[half], depth + half * half_bytes);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j)
#pragma unroll
        for (int half = 0; half < 2; ++half) mma<T>(d[half][j], a[half], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
#pragma unroll
    for (int channel = 0; channel < kOctet; ++channel)
      sums[i][channel] = d[i / 2][channel / 2][i % 2 * 2 + channel % 2];
}

template <class T, bool kGradient>
__global__ void __launch_bounds__(32 * kDataWarps, 1) data_kernel(const __grid_constant__ DataArguments arguments) {
  using Store = parts::Store<T, 4, kOctet, kGradient>;
  extern __shared__ __align__(16) uint8_t shared[];
  const Tiles& tiles = arguments.tiles;
  const Rows& output = arguments.output;
  parts::Walker walker(tiles.walk);
  int pixel_lane = __shfl_sync(~0U, int(threadIdx.x / 32), 0);
  const int slice = tiles.slices.peel(pixel_lane), first_filter = walker.channel_tile * arguments.filters();
  const int pack = slice * 4 + int(threadIdx.x % 4), channel = first_filter + pack * kOctet;
  const uint32_t filters = shared_address(shared) + arguments.filter_start();
  auto* const table = reinterpret_cast<parts::StoreTerms*>(shared + arguments.terms_start());
  const Loader<T> loader{arguments, shared};
  if (threadIdx.x < 32) prefetch(arguments.lookahead);
  follow_previous_kernel();

  copy_filter(arguments, filters, first_filter);
  walker.start(loader);
  parts::fill_input_table<T>(arguments.input, loader.table(), walker.set, 0, arguments.patch.rows.channels);
  Store::fill_table(arguments.store, table, tiles.slices.value * 4, walker.set, first_filter, output.channels);
  __syncthreads();

  Store store(arguments.store, table, tiles.slices.value * 4, pack);
  auto place_of = [&](const Start& start, int line) {
    const int pixel = start.pixel + line + int(threadIdx.x % 32 / 4);
    return parts::Place{int(start.row * output.row_stride + pixel * uint32_t(output.pixel_stride) + channel),
                        int(8 * uint32_t(output.pixel_stride)),
                        channel < output.channels ? (output.length - pixel + 7) >> 3 : 0};
  };
  const bool reads = kGradient || arguments.store.epilogue.residual != nullptr;
#pragma unroll 1
  for (; walker.has_tile(); walker.advance()) {
    const Start start(tiles, walker.tile());
    int stage = 0;
#pragma unroll 1
    for (int step = 0; step < tiles.steps; ++step) {
      const int line = (step * tiles.lanes + pixel_lane) * kStepPixels;
      const parts::Place place = place_of(start, line);
      typename Store::Operands operands;
      store.load(operands, place);
      if (step == 0) stage = walker.receive(loader);
      if (reads && walker.has_next()) store.prefetch(place_of(Start(tiles, walker.next_tile()), line));
      if (start.pixel + line >= output.length) break;
      const uint32_t pixels = shared_address(shared) + stage + line * arguments.patch.pitch();
      typename Store::Sums sums;
      if (arguments.is_backward) {
        multiply<T, true>(sums, arguments, pixels, filters + slice * kSlice * 2);
      } else {
        multiply<T, false>(sums, arguments, pixels, filters + slice * kSlice * arguments.filter_pitch());
      }
      store.finish(sums, operands, place);
    }
  }
  store.template write_partials<4>(walker.share * tiles.lanes + pixel_lane, channel);
}

template <class T>
auto kernel_for(const DataArguments& arguments) {
  return arguments.store.differentiates ? data_kernel<T, true> : data_kernel<T, false>;
}

}  // namespace

void launch_data(Context& context, DataType type, const DataArguments& arguments) {
  const Tiles& tiles = arguments.tiles;
  launch(context, type == DataType::kHalf ? kernel_for<Half>(arguments) : kernel_for<Bfloat16>(arguments),
         overlapping(dim3(tiles.walk.blocks()), 32 * tiles.slices.value * tiles.lanes, arguments.shared_bytes()),
         arguments);
}

}  // namespace convprim::resident
