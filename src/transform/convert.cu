// Conversion is elementwise where both tensors have the same innermost axis. Otherwise it is a transposition of tiles,
// whose columns run along the output's innermost axis and whose rows along the input's: in registers if the tiles are
// aligned copies, and else through shared memory. Broadcasts and short planes have kernels of their own.
#include <utility>

#include "gpu/spread.h"
#include "transform/elementwise.cuh"
#include "transform/gpu.h"
#include "transform/short_planes.cuh"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256, kThreadBits = 8;

struct Unchanged {
  static constexpr int kInputs = 1;
  template <class Values>
  DEVICE void operator()(Values& /*a*/, const Values& /*b*/) const {}
};

// Operand 0 is the output and 1 the input. A tile has 2^column_bits columns and 2^row_bits rows.
struct Transposition {
  Walk tiles;
  Walk::Axis columns, rows;
  int column_bits, row_bits;

  Transposition(const Walk& walk, int row_axis, int column_bits, int row_bits)
      : tiles(walk.in_tiles(1 << column_bits, row_axis, 1 << row_bits)),
        columns(walk.axes[0]),
        rows(walk.axes[row_axis]),
        column_bits(column_bits),
        row_bits(row_bits) {}

  DEVICE int width(const Walk::Place& tile) const {
    return int(min(columns.size.value - (tile.inner[0] << column_bits), int64_t(1) << column_bits));
  }
  DEVICE int height(const Walk::Place& tile) const {
    return int(min(rows.size.value - (tile.inner[1] << row_bits), int64_t(1) << row_bits));
  }
};

// Written as assignments, most of the stores below would be cut into words by the compiler.
DEVICE void store_whole(void* to, uint2 bits) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(bits.x), "r"(bits.y) : "memory");
}
DEVICE void store_whole(void* to, uint4 bits) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
               : "memory");
}

// A thread owns a square whose sides are packs, a warp 4 by 8 squares, and a block a tile of those.
constexpr int kWarpColumnBits = 2, kWarpRowBits = 3;

template <class T, int kSideBits>
__global__ void __launch_bounds__(kThreads)
    transpose_squares_kernel(const __grid_constant__ Transposition arguments, T* to, const T* from) {
  constexpr int kSide = 1 << kSideBits;
  follow_previous_kernel();
  const Walk::Place tile = arguments.tiles.locate(blockIdx.x);
  const int lane = int(threadIdx.x % 32), warp = int(threadIdx.x / 32);
  const int across_bits = arguments.column_bits - kSideBits - kWarpColumnBits;
  const int column = ((warp & ((1 << across_bits) - 1)) << kWarpColumnBits | lane % (1 << kWarpColumnBits)) * kSide;
  const int row = (warp >> across_bits << kWarpRowBits | lane >> kWarpColumnBits) * kSide;
  if (column >= arguments.width(tile) || row >= arguments.height(tile)) return;
  from += tile.offsets[1] + column * arguments.columns.strides[1] + row;
  to += tile.offsets[0] + row * arguments.rows.strides[0] + column;
  Pack<T, kSide> square[kSide];
#pragma unroll
  for (int i = 0; i < kSide; ++i) square[i] = Pack<T, kSide>::load(from + i * arguments.columns.strides[1]);
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    Pack<T, kSide> pack;
#pragma unroll
    for (int j = 0; j < kSide; ++j) pack.lanes[j] = square[j].lanes[i];
    store_whole(to + i * arguments.rows.strides[0], bit_cast<typename Pack<T, kSide>::Bits>(pack));
  }
}

// A block owns a tile of up to 2^kTileBits elements. A thread reads along one row and writes along one column.
constexpr int kTileBits = 12, kSteps = (1 << kTileBits) / kThreads, kSharedElements = (1 << kTileBits) + kThreads;

template <class From, class To, class Real>
__global__ void __launch_bounds__(kThreads) transpose_tiles_kernel(const __grid_constant__ Transposition arguments,
                                                                   To* to, const From* from, Real alpha, Real beta) {
  __shared__ Accumulator<From> shared[kSharedElements];
  follow_previous_kernel();
  const Walk::Place tile = arguments.tiles.locate(blockIdx.x);
  const int width = arguments.width(tile), height = arguments.height(tile), thread = int(threadIdx.x);
  const int pitch = (1 << arguments.row_bits) + 1;  // odd, against bank conflicts

  int row = thread & ((1 << arguments.row_bits) - 1), column = thread >> arguments.row_bits,
      step = kThreads >> arguments.row_bits;
  int steps = row < height ? (width - column + step - 1) >> (kThreadBits - arguments.row_bits) : 0;
  from += tile.offsets[1] + row * arguments.rows.strides[1] + column * arguments.columns.strides[1];
  From loaded[kSteps];
#pragma unroll
  for (int i = 0; i < kSteps; ++i, from += step * arguments.columns.strides[1])
    if (i < steps) loaded[i] = *from;
#pragma unroll
  for (int i = 0; i < kSteps; ++i)
    if (i < steps) shared[(column + i * step) * pitch + row] = Accumulator<From>(loaded[i]);
  __syncthreads();

  column = thread & ((1 << arguments.column_bits) - 1);
  row = thread >> arguments.column_bits;
  step = kThreads >> arguments.column_bits;
  if (column >= width) return;
  to += tile.offsets[0] + row * arguments.rows.strides[0] + column * arguments.columns.strides[0];
#pragma unroll 4
  for (; row < height; row += step, to += step * arguments.rows.strides[0]) {
    Real value = alpha * shared[column * pitch + row];
    if (beta != 0) value += beta * Accumulator<To>(*to);
    *to = To(Accumulator<To>(value));
  }
}

template <class T, bool kToChannelsLast>
__global__ void __launch_bounds__(ShortPlanes::kThreads)
    short_planes_kernel(const __grid_constant__ ShortPlanes arguments, void* to, const void* from) {
  extern __shared__ uint4 packs[];
  follow_previous_kernel();
  arguments.copy<T, kToChannelsLast>(int(blockIdx.x), from, to, packs);
}

bool is_copy(const Input& from, const Output& to) {
  return from.tensor.type == to.tensor.type && to.alpha == 1 && to.beta == 0;
}

// False if the tensors do not suit.
template <bool kToChannelsLast>
bool transpose_short_planes(Context& context, const Input& from, const Output& to) {
  const ShortPlanes arguments = kToChannelsLast ? ShortPlanes(from.tensor, from.data, to.tensor, to.data)
                                                : ShortPlanes(to.tensor, to.data, from.tensor, from.data);
  if (arguments.blocks() == 0 || !is_copy(from, to) || to.tensor.type == DataType::kDouble) return false;
  launch(context,
         to.tensor.type == DataType::kFloat ? short_planes_kernel<uint32_t, kToChannelsLast>
                                            : short_planes_kernel<uint16_t, kToChannelsLast>,
         spread(context.facts, overlapping(arguments.blocks(), ShortPlanes::kThreads, arguments.shared_bytes())),
         arguments, to.data, from.data);
  return true;
}

int bits_to_cover(int64_t size, int most) {
  int bits = 0;
  while (bits < most && (int64_t(1) << bits) < size) ++bits;
  return bits;
}

// False if the tensors do not suit. T is any type of the elements' size.
template <class T, int kSideBits>
bool transpose_squares(Context& context, const Walk& walk, int row_axis, const Input& from, const Output& to) {
  constexpr int kSide = 1 << kSideBits, kBytes = kSide * sizeof(T), kSideSquareBits = kThreadBits / 2;
  Walk input_order = walk;
  std::swap(input_order.axes[0], input_order.axes[row_axis]);
  if (!is_copy(from, to) || element_bytes(to.tensor.type) != sizeof(T) || !walk.has_runs(0, kSide) ||
      !input_order.has_runs(1, kSide) || !is_aligned(from.data, kBytes) || !is_aligned(to.data, kBytes))
    return false;
  const int least_row_bits = std::max(bits_to_cover(walk.size(row_axis) / kSide, kSideSquareBits), kWarpRowBits);
  const int column_bits = std::max(bits_to_cover(walk.size(0) / kSide, kThreadBits - least_row_bits), kWarpColumnBits);
  const Transposition arguments(walk, row_axis, kSideBits + column_bits, kSideBits + kThreadBits - column_bits);
  launch(context, transpose_squares_kernel<T, kSideBits>,
         spread(context.facts, overlapping(unsigned(arguments.tiles.elements), kThreads)), arguments,
         static_cast<T*>(to.data), static_cast<const T*>(from.data));
  return true;
}

template <class From, class To>
void transpose_tiles(Context& context, const Walk& walk, int row_axis, const Input& from, const Output& to) {
  using Real = decltype(Accumulator<From>() + Accumulator<To>());
  // Square, unless one axis is short and leaves room for more of the other.
  const int least_row_bits = bits_to_cover(walk.size(row_axis), kTileBits / 2);
  const int column_bits = bits_to_cover(walk.size(0), std::min(kThreadBits, kTileBits - least_row_bits));
  const int row_bits = bits_to_cover(walk.size(row_axis), std::min(kThreadBits, kTileBits - column_bits));
  const Transposition arguments(walk, row_axis, column_bits, row_bits);
  launch(context, transpose_tiles_kernel<From, To, Real>,
         spread(context.facts, overlapping(unsigned(arguments.tiles.elements), kThreads),
                kSharedElements * sizeof(Accumulator<From>)),
         arguments, static_cast<To*>(to.data), static_cast<const From*>(from.data), Real(to.alpha), Real(to.beta));
}

}  // namespace

void convert(Context& context, const Input& from, const Output& to) {
  const Walk walk{to.tensor, from.tensor};
  if (broadcast(context, walk, from, to)) return;
  const int row_axis = from.data == nullptr ? 0 : walk.nearest_axis(1);
  if (row_axis != 0 &&
      (transpose_short_planes<true>(context, from, to) || transpose_short_planes<false>(context, from, to)))
    return;
  // A tile with fewer elements than threads gains nothing.
  const bool transposes = row_axis != 0 && walk.size(0) * walk.size(row_axis) >= kThreads;
  if (transposes && (transpose_squares<uint16_t, 3>(context, walk, row_axis, from, to) ||
                     transpose_squares<uint16_t, 2>(context, walk, row_axis, from, to) ||
                     transpose_squares<uint32_t, 2>(context, walk, row_axis, from, to)))
    return;
  with_type(from.tensor.type, [&](auto from_zero) {
    with_type(to.tensor.type, [&](auto to_zero) {
      using From = decltype(from_zero);
      using To = decltype(to_zero);
      if (transposes) return transpose_tiles<From, To>(context, walk, row_axis, from, to);
      elementwise<From, To>(context, to, from, {from.tensor}, Unchanged{});
    });
  });
}

}  // namespace convprim::gpu
