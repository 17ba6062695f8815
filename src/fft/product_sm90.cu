// The complex product for each frequency, on tensor cores.
//
// A persistent block takes 128 rows by kColumns columns of one frequency's result at a time. One warp has the copy
// engine fill a ring with 16 complex numbers of each row of both operands. The kernel's spectrum is operand B as it
// lies, real and imaginary parts in turn. The signal is operand A, in registers: rows r and r + 8 of a warp are one row
// as (re, im) and as (im, -re), which give the real and the imaginary part of the product with B's conjugate.
//
// For float accuracy, a bfloat16 product adds what TF32 drops of either operand. Three warps write B's side of it,
// word for word beside B. Tensor cores truncate as they add, so each slot's sums start from zero.
#include <algorithm>

#include "fft/kernels.h"
#include "gpu/sm80/mma.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/tma.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "runtime/launch.h"

namespace convprim::fft {
namespace {

constexpr int kThreads = 384, kConsumerWarps = 8, kSplitterWarps = 3;
constexpr int kRowBytes = 128, kSlotWords = kRowBytes / 4;
constexpr int kGroupRows = 32, kParts = 2, kPartRows = kProductRows / kParts;
constexpr int kRingBytes = 192 << 10, kSwizzleAlignment = 1024;

template <int kColumns_>
struct Config {
  static constexpr int kColumns = kColumns_;
  static constexpr int kSignalBytes = kProductRows * kRowBytes, kKernelBytes = kColumns * kRowBytes;
  static constexpr int kSlotBytes = kSignalBytes + 2 * kKernelBytes, kSlots = kRingBytes / kSlotBytes;
  static constexpr int kSharedBytes = kRingBytes + 2 * kSwizzleAlignment;  // the barriers have the second
};

struct Shape {
  Divisor column_tiles, row_tiles;
  int tiles, rows, pitch, depth;
  float4* result;
  bool accumulate;
};

struct Tile {
  int matrix, row, column;

  DEVICE Tile(const Shape& shape, int number, int columns) : matrix(number) {
    column = shape.column_tiles.peel(matrix) * columns;
    row = shape.row_tiles.peel(matrix) * kProductRows;
  }
};

// Their dot product is a * b less the product of the TF32 parts.
DEVICE uint32_t signal_correction(float a) { return bfloat16_pair(a, a - cut_to_tf32(a)); }
DEVICE uint32_t kernel_correction(float b) { return bfloat16_pair(b - cut_to_tf32(b), cut_to_tf32(b)); }

// Adds one slot's products to the sums of the warpgroup's 32 rows. `row` is this thread's row of the signal.
template <class C>
DEVICE void multiply_slot(const float* row, uint32_t kernel, float (&sums)[C::kColumns / 2]) {
  constexpr int kBatches = 2, kSteps = 2;  // the registers hold no more of A at a time
  const int lane = int(threadIdx.x % 32), word = lane % 4, swizzle = lane / 4;
  const float sign = word % 2 == 0 ? 1 : -1;
  const uint64_t b = shared_operand(kernel), b_correction = shared_operand(kernel + C::kKernelBytes);
  float partial[C::kColumns / 2];
#pragma unroll
  for (int batch = 0; batch < kBatches; ++batch) {
    uint32_t a[kSteps][4], a_correction[kSteps][4];
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int chunk = (batch * kSteps * 2 + i / 2) ^ swizzle;
      const float value = i % 2 == 0 ? row[4 * chunk + word] : sign * row[4 * chunk + (word ^ 1)];
      a[i / 4][i % 4] = __float_as_uint(value);
      a_correction[i / 4][i % 4] = signal_correction(value);
    }
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int advance = (batch * kSteps + step) * 2;  // 32 bytes a step
      wgmma<Bfloat16>(partial, a_correction[step], b_correction + advance, advance > 0);
      wgmma<float>(partial, a[step], b + advance, true);
    }
    wgmma_commit();
    wgmma_wait<0>();
  }
  pin_sums(reinterpret_cast<float(&)[1][C::kColumns / 2]>(partial));
#pragma unroll
  for (int i = 0; i < C::kColumns / 2; ++i) sums[i] += partial[i];
}

// A thread has both parts of two neighbouring columns. The rows' padding is written too.
template <int kSums, class Transfer>
DEVICE void transfer_row(const Shape& shape, const Tile& tile, int row, float (&sums)[kSums],
                         const Transfer& transfer) {
  if (row >= shape.rows) return;
  const int column = tile.column + 2 * int(threadIdx.x % 4);
  float4* to = shape.result + ((int64_t(tile.matrix) * shape.rows + row) * shape.pitch + column) / 2;
#pragma unroll
  for (int i = 0; i < kSums; i += 4)
    if (column + 2 * i < shape.pitch) transfer(to[i], sums[i], sums[i + 2], sums[i + 1], sums[i + 3]);
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ CUtensorMap signal, const __grid_constant__ CUtensorMap kernel,
                   const __grid_constant__ Shape shape) {
  extern __shared__ char shared[];
  const uint32_t base = round_up(shared_address(shared), kSwizzleAlignment);
  char* slots = shared + (base - shared_address(shared));
  Ring ring{base + kRingBytes, C::kSlots};
  const Ring split{ring.end(), C::kSlots};  // only its "full" barriers are used, in step with the ring's
  const int warp = warp_index();
  ring.init(kConsumerWarps);
  split.init(1, kSplitterWarps);
  barrier_init_fence();
  __syncthreads();
  follow_previous_kernel();

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0 && !elect_one()) return;
    for (int number = int(blockIdx.x); number < shape.tiles; number += int(gridDim.x)) {
      const Tile tile(shape, number, C::kColumns);
      for (int word = 0; word < 2 * shape.depth; word += kSlotWords, ring.next()) {
        const int slot = ring.slot * C::kSlotBytes;
        if (warp == 0) {
          const uint32_t barrier = ring.acquire(C::kSignalBytes + C::kKernelBytes);
          tma_load(base + slot, signal, barrier, {word, tile.row, tile.matrix});
          tma_load(base + slot + C::kSignalBytes, kernel, barrier, {word, tile.column, tile.matrix});
          continue;
        }
        ring.wait_full();
        const auto* from = reinterpret_cast<const float4*>(slots + slot + C::kSignalBytes);
        auto* to = reinterpret_cast<uint4*>(slots + slot + C::kSignalBytes + C::kKernelBytes);
#pragma unroll 2
        for (int index = int(threadIdx.x) - 32; index < C::kKernelBytes / 16; index += 32 * kSplitterWarps) {
          const float4 b = from[index];
          to[index] = {kernel_correction(b.x), kernel_correction(b.y), kernel_correction(b.z), kernel_correction(b.w)};
        }
        async_proxy_fence();
        __syncwarp();
        if (threadIdx.x % 32 == 0) barrier_arrive(split.full(ring.slot));
      }
    }
  } else {
    grow_registers<232>();
    const int group_row = (warp / 4 - 1) * kGroupRows, own_row = 8 * (warp - 4) + int(threadIdx.x % 32) / 4;
    for (int number = int(blockIdx.x); number < shape.tiles; number += int(gridDim.x)) {
      const int rows_left = shape.rows - Tile(shape, number, C::kColumns).row - group_row;
      float sums[kParts][C::kColumns / 2] = {};
      auto transfer = [&](const auto& move) {
        const Tile tile(shape, number, C::kColumns);
#pragma unroll
        for (int part = 0; part < kParts; ++part)
          transfer_row(shape, tile, tile.row + part * kPartRows + own_row, sums[part], move);
      };
      if (shape.accumulate)
        transfer([](float4 result, float& a, float& b, float& c, float& d) {
          a = result.x;
          b = result.y;
          c = result.z;
          d = result.w;
        });
      for (int k = 0; k < shape.depth; k += kProductDepth, ring.next()) {
        ring.wait_full();
        barrier_wait(split.full(ring.slot), ring.phase);
        const int slot = ring.slot * C::kSlotBytes;
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const auto* row = reinterpret_cast<const float*>(slots + slot + (part * kPartRows + own_row) * kRowBytes);
          if (part * kPartRows < rows_left) multiply_slot<C>(row, base + slot + C::kSignalBytes, sums[part]);
        }
        ring.release(ring.slot);
      }
      transfer([](float4& result, float a, float b, float c, float d) { result = {a, b, c, d}; });
    }
  }
}

CUtensorMap map_of(const Spectrum& spectrum, int box_rows) {
  const Range& range = spectrum.range;
  const int64_t row = int64_t(2) * spectrum.pitch.value;
  const TensorView view{DataType::kFloat,
                        3,
                        {int64_t(2) * range.columns, range.rows, int64_t(range.groups) * spectrum.frequencies()},
                        {1, row, row * range.rows},
                        kRowBytes};
  return tiled_map(view, spectrum.data, {kSlotWords, box_rows, 1});
}

template <class C>
void launch_product(Context& context, const Product& product) {
  const Range& range = product.result.range;
  const int column_tiles = ceil_div(range.columns, C::kColumns), row_tiles = ceil_div(range.rows, kProductRows);
  const int tiles = product.result.frequencies() * range.groups * row_tiles * column_tiles;
  const Shape shape{Divisor(column_tiles),
                    Divisor(row_tiles),
                    tiles,
                    range.rows,
                    product.result.pitch.value,
                    product.signal.range.columns,
                    static_cast<float4*>(product.result.data),
                    product.accumulate};
  launch(context, product_kernel<C>,
         overlapping(dim3(std::min(tiles, context.facts.multiprocessors)), kThreads, C::kSharedBytes),
         map_of(product.signal, kProductRows), map_of(product.kernel, C::kColumns), shape);
}

}  // namespace

void multiply_on_tensor_cores(Context& context, const Product& product) {
  if (product_columns(product.result.range.columns) == 128) {
    launch_product<Config<128>>(context, product);
  } else {
    launch_product<Config<64>>(context, product);
  }
}

}  // namespace convprim::fft
