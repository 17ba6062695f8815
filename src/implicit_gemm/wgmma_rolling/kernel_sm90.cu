// Layers with few output channels to a group, on wgmma: backward-data at any stride, and forward at unit stride.
//
// Few outputs leave a product with few columns, and then each input is read from shared memory once for every tap. Here
// the filter's rows count as columns too. A block walks down a section of the input, and multiplies each row once by
// all of them, so the sums of several output rows are in its registers at a time:
//
//   input row i adds to the columns of   | output row i | output row i + 1 | output row i + 2 |
//                                           finished      <--- move down ---     from zero
//
// A stride's phases are further columns. Taps along the row and in depth are part of the reduction: an operand in
// shared memory may start at any pixel. A warp has 32 neighbouring pixels, as alternate groups of eight in two
// products.
#include <algorithm>
#include <array>

#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm90/barriers.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "gpu/spread.h"
#include "implicit_gemm/wgmma_rolling/store.cuh"

namespace convprim::wgmma_rolling {
namespace {

constexpr int kPackThreads = 128;

// A thread writes one element.
template <class T>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const __grid_constant__ Arguments arguments, const T* w, T* to, int elements) {
  constexpr int kPieceElements = kVectorBytes / sizeof(T);
  const ScatterAxis &depth = arguments.depth, &rows = arguments.rows, &columns = arguments.columns;
  const int index = int(blockIdx.x * kPackThreads + threadIdx.x);
  int rest = index;
  const int element = peel(rest, kPieceElements);
  int row = peel(rest, arguments.filter_columns);
  const int column = peel(row, arguments.slice_outputs), phase = peel(row, columns.stride), half = peel(rest, 2);
  const int tap = phase + (columns.jumps - 1 - peel(rest, columns.jumps)) * columns.stride;
  const int input = (2 * peel(rest, arguments.steps) + half) * kPieceElements + element;
  const int plane = peel(rest, depth.taps), slice = arguments.bundle_slices.peel(rest);
  const int output = slice * arguments.slice_outputs + column;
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

// Starts the products of a stage. `pixels` is where the warpgroup's lie, and `filter` moves on to the next stage's
// part.
template <class T, int kSums>
DEVICE void multiply(float (&sums)[2][kSums], const Arguments& arguments, uint32_t pixels, int steps,
                     uint64_t& filter) {
  constexpr int kGroupPixels = 8, kPixelUnits = kPixelBytes / kVectorBytes;
  uint64_t first = shared_operand<kPixelBytes>(pixels, 2 * kGroupPixels * kPixelBytes);

#pragma unroll 1
  for (int step = 0; step < steps; ++step, first += 2) {
#pragma unroll 1
    for (int shift = 0; shift <= arguments.halo;
         shift += arguments.columns.dilation, filter += 2 * arguments.filter_columns) {
      wgmma_fence();
#pragma unroll
      for (int half = 0; half < 2; ++half)
        wgmma<T>(sums[half], first + unsigned(shift + half * kGroupPixels) * kPixelUnits, filter, true);
      wgmma_commit();
    }
  }
}

template <class T, int kColumns, bool kVectors>
__global__ void __launch_bounds__(most_groups(kColumns) * kGroupThreads, 1)
    rolling_kernel(const __grid_constant__ Arguments arguments) {
  const ScatterAxis& rows = arguments.rows;
  int share = int(blockIdx.x);
  const int slice = arguments.slices.peel(share);
  int bundle = slice;
  const int skipped = arguments.bundle_slices.peel(bundle) * arguments.slice_outputs;
  const int first_output = bundle * arguments.bundle_outputs() + skipped;
  const int outputs = min(arguments.slice_outputs, arguments.bundle_outputs() - skipped);
  extern __shared__ __align__(16) uint8_t memory[];
  const uint32_t base = round_up(shared_address(memory), kSwizzleAlignment),
                 filter_start = base + 2 * arguments.stage_bytes();
  uint8_t* const shared = memory + (base - shared_address(memory));
  const uint32_t pixels = base + warp_index() / 4 * kGroupThreads * kPixelBytes;
  follow_previous_kernel();

  const char* const packed = static_cast<const char*>(arguments.filter) + int64_t(slice) * arguments.filter_bytes();
  for (int at = int(threadIdx.x) * kVectorBytes; at < arguments.filter_bytes(); at += arguments.threads * kVectorBytes)
    copy_async<kVectorBytes>(filter_start + at, packed + at);
  commit_copies();
  Store<T>::fill_terms(arguments, shared, first_output, outputs);
  Store<T>::clear_staging(arguments, shared);

  int stage = 0;
  const int end = min(arguments.total_rows, (share + 1) * arguments.block_rows);
#pragma unroll 1
  for (int next = share * arguments.block_rows; next < end;) {
    int section = next;
    const int done = arguments.section_rows.peel(section), count = min(rows.positions - done, end - next);
    const int first = rows.first + done, last = first + count;
    next += count;
    int row = min(first, max(first - (rows.jumps - 1), 0));
    Loader<T, kVectors> loader(arguments, section, bundle, max(row, 0), min(last, rows.input));
    loader.fetch();
    const Store<T> store(arguments, shared, section, first_output, outputs);
    wait_for_copies<0>();
    __syncthreads();
    float sums[2][kColumns / 2] = {};
#pragma unroll 1
    for (; row < last; ++row) {
      // Columns past those that are reached meet whatever follows their rows of the filter.
      uint64_t filter = shared_operand<0>(filter_start, 8 * kVectorBytes, arguments.filter_columns * kVectorBytes);
#pragma unroll 1
      for (int tap = 0; tap < arguments.depth.taps && unsigned(row) < unsigned(rows.input); ++tap) {
#pragma unroll 1
        for (int step = 0; step < arguments.steps; step += kPixelBytes / kStepBytes, stage ^= 1) {
          const int offset = stage * arguments.stage_bytes();
          loader.deposit(shared + offset);
          async_proxy_fence();
          loader.advance();
          loader.fetch();
          wgmma_wait<0>();  // so the other stage is free after the barrier
          __syncthreads();
          multiply<T>(sums, arguments, pixels + offset, min(arguments.steps - step, kPixelBytes / kStepBytes), filter);
        }
      }
      wgmma_wait<0>();
      pin_sums(sums);
      store.stage(sums);
      if (__builtin_expect(row >= first && !store.write(row), 0)) {
        store.mend(row);
        // Loading the stage again lets the mending have its registers.
        loader.clear();
        loader.fetch();
      }
      store.move_down(sums);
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
  const int blocks = arguments.slices.value * arguments.shares;
  const Grid grid = spread(context.facts, overlapping(blocks, arguments.threads, arguments.shared_bytes()));
  const auto variant = std::find(std::begin(kColumnCounts), std::end(kColumnCounts), arguments.width) - kColumnCounts;
  with_operand(type, [&](auto zero) {
    with_index<std::size(kColumnCounts)>(int(variant), [&](auto index) {
      using T = decltype(zero);
      constexpr int kColumns = kColumnCounts[index];
      launch(context, arguments.loads_vectors ? rolling_kernel<T, kColumns, true> : rolling_kernel<T, kColumns, false>,
             grid, arguments);
    });
  });
}

}  // namespace convprim::wgmma_rolling
