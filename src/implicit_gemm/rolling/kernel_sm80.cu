// Layers with few output channels to a group, on mma.sync: backward-data at any stride, and forward at unit stride.
//
// Few outputs leave a product with few columns, and then each input is read from shared memory once for every tap. Here
// the filter's rows count as columns too. A block walks down a strip of the input, and multiplies each row once by all
// of them, so the sums of several output rows are in its registers at a time:
//
//   input row i      columns of the ring:  | output row i + 2 | output row i | output row i + 1 |
//   32 pixels of     meet filter row:      |        2         |      0       |        1         |
//   each warp                                                   ^ start: finished, stored, and then output row i + 3
//
// The sums stay where they are, and the filter turns: ldmatrix takes an address for each column. A stride's phases are
// further columns. Taps along the row and in depth are part of the reduction.
#include <algorithm>

#include "gpu/overlap.cuh"
#include "gpu/sm80/async_copy.cuh"
#include "implicit_gemm/rolling/store.cuh"

namespace convprim::rolling {
namespace {

constexpr int kPackThreads = 128;

extern __shared__ __align__(16) uint8_t shared[];

DEVICE int peel(int& number, int radix) {
  const int digit = number % radix;
  number /= radix;
  return digit;
}

// A thread writes one element.
template <class T>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const __grid_constant__ Arguments arguments, const T* w, T* to, int elements) {
  constexpr int kPieceElements = kVectorBytes / sizeof(T);
  const ScatterAxis &depth = arguments.depth, &rows = arguments.rows, &columns = arguments.columns;
  const int index = int(blockIdx.x * kPackThreads + threadIdx.x);
  int rest = index;
  const int element = peel(rest, kPieceElements), column = peel(rest, arguments.slice_outputs);
  const int phase = peel(rest, columns.stride), row = peel(rest, rows.stride * rows.jumps), half = peel(rest, 2);
  const int tap = phase + (columns.jumps - 1 - peel(rest, columns.jumps)) * columns.stride;
  const int input = (2 * peel(rest, arguments.steps) + half) * kPieceElements + element;
  const int plane = peel(rest, depth.taps), slice = arguments.bundle_slices.peel(rest);
  const int output =
      slice * arguments.slice_outputs +
      (arguments.channel_step == 1 ? column : column % arguments.packs * kPack + column / arguments.packs);
  const int group = input / arguments.group_inputs;
  const bool exists = index < elements && row < rows.taps && tap < columns.taps && group < arguments.bundle_groups &&
                      group == output / arguments.group_outputs;
  follow_previous_kernel();
  T value(0.F);
  if (exists) {
    value =
        w[arguments.w_origin + (rest * arguments.bundle_groups + group) * arguments.w_group +
          input % arguments.group_inputs * arguments.w_input + output % arguments.group_outputs * arguments.w_output +
          plane * depth.tap_stride + row * rows.tap_stride + tap * columns.tap_stride];
  }
  if constexpr (std::is_same_v<T, float>) value = nudge_for_tf32(value);
  if (index < elements) to[index] = value;
}

// The sums of a warp, and where this lane's columns of the filter lie.
template <class T, int kTiles>
struct Ring {
  static constexpr int kPairs = ceil_div(kTiles, 2);

  float sums[2][kTiles][4] = {};
  uint32_t columns[kPairs];

  // Column `start` is to meet the filter's first row. Columns past the ring meet anything.
  DEVICE void turn(const Arguments& arguments, int start) {
    const int lane = int(threadIdx.x % 32);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const int own = min(16 * pair + lane / 16 * 8 + lane % 8, arguments.ring - 1) - start;
      columns[pair] = shared_address(shared) + (own + (int(own < 0) + lane / 8 % 2) * arguments.ring) * kVectorBytes;
    }
  }

  // `pixels` is this lane's address for ldmatrix in a stage. `filter` moves on to the next stage's part.
  DEVICE void multiply(const Arguments& arguments, uint32_t pixels, int steps, uint32_t& filter) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pixels += 2 * arguments.piece_pitch()) {
#pragma unroll 1
      for (int shift = 0; shift <= arguments.halo;
           shift += arguments.columns.dilation, filter += arguments.ring * kStepBytes) {
        uint32_t a[2][4];
#pragma unroll
        for (int half = 0; half < 2; ++half) load_matrices(a[half], pixels + (shift + 16 * half) * kVectorBytes);
#pragma unroll
        for (int pair = 0; pair < kTiles / 2; ++pair) add<2>(a, pair, filter);
        if constexpr (kTiles % 2 != 0) add<1>(a, kTiles / 2, filter);
      }
    }
  }

 private:
  template <int kCount>
  DEVICE void add(const uint32_t (&a)[2][4], int pair, uint32_t filter) {
    uint32_t b[2 * kCount];
    load_matrices(b, columns[pair] + filter);
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i)
      mma<T>(sums[i % 2][2 * pair + i / 2], a[i % 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
  }
};

template <class T, int kTiles>
__global__ void __launch_bounds__(32 * most_warps(kTiles), 1)
    rolling_kernel(const __grid_constant__ Arguments arguments) {
  const ScatterAxis& rows = arguments.rows;
  int share = int(blockIdx.x);
  const int slice = arguments.slices.peel(share), lane = int(threadIdx.x % 32);
  int bundle = slice;
  const int skipped = arguments.bundle_slices.peel(bundle) * arguments.slice_outputs;
  const int first_output = bundle * arguments.bundle_outputs() + skipped;
  const int outputs = min(arguments.slice_outputs, arguments.bundle_outputs() - skipped);
  const uint32_t pixels =
      shared_address(shared) + (threadIdx.x - lane + lane % 16) * kVectorBytes + lane / 16 * arguments.piece_pitch();
  follow_previous_kernel();

  const char* const filter = static_cast<const char*>(arguments.filter) + int64_t(slice) * arguments.filter_bytes();
  for (int at = int(threadIdx.x) * kVectorBytes; at < arguments.filter_bytes(); at += arguments.threads * kVectorBytes)
    copy_async<kVectorBytes>(shared_address(shared) + at, filter + at);
  commit_copies();
  // The last warp reads past the pixels that are loaded, and what it finds there must not look spoiled.
  for (int at = arguments.filter_bytes() + int(threadIdx.x) * kVectorBytes; at < arguments.terms_start();
       at += arguments.threads * kVectorBytes)
    *reinterpret_cast<uint4*>(shared + at) = {};
  Store<T>::fill_terms(arguments, shared, first_output, outputs);

  int stage = 0;
  const int end = min(arguments.total_rows, (share + 1) * arguments.block_rows);
#pragma unroll 1
  for (int next = share * arguments.block_rows; next < end;) {
    int strip = next;
    const int done = arguments.strip_rows.peel(strip), count = min(rows.positions - done, end - next);
    const int first = rows.first + done, last = first + count, last_input = min(last, rows.input);
    next += count;
    int row = min(first, max(first - (rows.jumps - 1), 0));
    Loader<T> loader(arguments, strip, bundle, max(row, 0));
    loader.fetch(last_input);
    const Store<T> store(arguments, shared, strip, first_output, outputs);
    wait_for_copies<0>();
    __syncthreads();
    Ring<T, kTiles> ring;
#pragma unroll 1
    for (int start = 0; row < last; ++row) {
      ring.turn(arguments, start);
      uint32_t part = 0;
#pragma unroll 1
      for (int tap = 0; tap < arguments.depth.taps && unsigned(row) < unsigned(rows.input); ++tap) {
#pragma unroll 1
        for (int step = 0; step < arguments.steps; step += kChunkBytes / kStepBytes, stage ^= 1) {
          const int offset = arguments.filter_bytes() + stage * arguments.stage_bytes();
          loader.deposit(shared + offset);
          loader.advance();
          loader.fetch(last_input);
          __syncthreads();
          ring.multiply(arguments, pixels + offset, min(arguments.steps - step, kChunkBytes / kStepBytes), part);
        }
      }
      if (__builtin_expect(!store.take(ring.sums, start) && row >= first, 0)) {
        store.mend(row);
        loader.fetch(last_input);  // again, so that mending has the registers
      }
      if (row >= first) store.write(row);
      start += arguments.finished;
      if (start == arguments.ring) start = 0;
    }
  }
}

}  // namespace

void pack_filter(Context& context, DataType type, const Arguments& arguments, const void* w, void* to) {
  with_operand(type, [&](auto zero) {
    using T = decltype(zero);
    const int elements = arguments.slices.value * (arguments.filter_bytes() / int(sizeof(T)));
    launch(context, pack_kernel<T>, overlapping(ceil_div(elements, kPackThreads), kPackThreads), arguments,
           static_cast<const T*>(w), static_cast<T*>(to), elements);
  });
}

void launch_rolling(Context& context, DataType type, const Arguments& arguments) {
  const Grid grid = overlapping(arguments.slices.value * arguments.shares, arguments.threads, arguments.shared_bytes());
  const auto variant = std::find(std::begin(kTileCounts), std::end(kTileCounts), arguments.tiles) - kTileCounts;
  with_operand(type, [&](auto zero) {
    with_index<std::size(kTileCounts)>(int(variant), [&](auto index) {
      launch(context, rolling_kernel<decltype(zero), kTileCounts[index]>, grid, arguments);
    });
  });
}

}  // namespace convprim::rolling
