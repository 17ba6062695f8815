// Host code moves a tensor through small buffers of float or double, so that only this file knows types and strides.
#pragma once
#include "core/arithmetic.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"
#include "transform/operands.h"
#include "transform/walk.h"

namespace convprim {

// Rows and columns of a tensor's elements. Element (r, c) is at [r * pitch + c] in the buffer.
struct Block {
  int64_t offset, rows, row_stride, columns, column_stride, pitch;
};

// Where the rows are the contiguous axis, a pitch that is a multiple of this lets whole vectors be transposed. Reading
// may then also fill the buffer's columns up to the next such multiple.
constexpr int kBlockLanes = 16;

// Null data reads as zeros.
template <class Real>
void read_block(const Input& input, const Block& given, Real* buffer);
template <class Real>
void write_block(const Output& output, const Block& given, const Real* buffer);

// Calls function(Real{}) with the type that holds both types' values.
template <class Function>
void with_real(DataType a, DataType b, Function&& function) {
  a == DataType::kDouble || b == DataType::kDouble ? function(double{}) : function(float{});
}

// Below this many elements, waking the threads takes longer than the work.
constexpr int64_t kElementsWorthThreads = 1 << 15;

// parallel_runs over `count` tasks that touch `elements` in all.
template <class Body>
void run_tasks(Context& context, int64_t count, int64_t elements, size_t scratch_bytes, const Body& body) {
  if (elements >= kElementsWorthThreads) return cpu::parallel_runs(context, count, scratch_bytes, body);
  body(int64_t(0), count, context.state<cpu::Scratch>().reserve(scratch_bytes));
}

// out = alpha * f(a, b) + beta * out, where operation(a, b, count) leaves f in `a`. `b` may be absent.
template <class Real, class Operation>
void host_elementwise(Context& context, const Output& out, const Input& a, const Input* b, const Operation& operation) {
  constexpr int64_t kTile = 2048, kTransposedColumns = 64;  // two tiles and their sources stay in the first cache
  const Walk walk{out.tensor, a.tensor, b != nullptr ? b->tensor : a.tensor};
  const int nearest = walk.nearest_axis(1), row_axis = std::max(nearest, 1);
  const int64_t columns = std::min(walk.size(0), nearest == 0 ? kTile : kTransposedColumns);
  const int64_t pitch = nearest == 0 ? columns : round_up(columns, kBlockLanes), rows = kTile / pitch;
  const Walk tiles = walk.in_tiles(columns, row_axis, rows);
  run_tasks(context, tiles.elements, walk.elements, 0, [&](int64_t begin, int64_t end, char* /*scratch*/) {
    alignas(cpu::kCacheLineBytes) Real first[kTile], second[kTile];
    for (int64_t tile = begin; tile < end; ++tile) {
      const Walk::Place place = tiles.locate(tile);
      const int64_t height = std::min(rows, walk.size(row_axis) - place.inner[1] * rows);
      const int64_t width = std::min(columns, walk.size(0) - place.inner[0] * columns);
      auto block = [&](int i) {
        return Block{place.offsets[i], height, walk.axes[row_axis].strides[i], width, walk.axes[0].strides[i], pitch};
      };
      read_block(a, block(1), first);
      if (b != nullptr) read_block(*b, block(2), second);
      if (width == pitch) operation(first, second, height * width);
      for (int64_t row = 0; width != pitch && row < height; ++row)
        operation(first + row * pitch, second + row * pitch, width);
      write_block(out, block(0), first);
    }
  });
}

}  // namespace convprim
