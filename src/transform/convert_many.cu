// Converts many small tensors, such as a network's filters, in one launch. The list travels in the kernel's arguments.
// A block owns a stretch of one output, and a thread a few elements of it that lie a block's width apart.
#include <algorithm>

#include "core/arithmetic.h"
#include "gpu/overlap.cuh"
#include "transform/convert_many.h"
#include "transform/gpu.h"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256, kSteps = 8, kBlockElements = kThreads * kSteps;
constexpr int kMostEntries = 56;  // the arguments of a kernel may have 4 KB

// The output is packed. In its order the input has three axes at most, listed from the innermost.
struct Entry {
  const void* from;
  void* to;
  Divisor sizes[2];
  int strides[3];
  int elements;
};

struct List {
  Entry entries[kMostEntries];
  int first_blocks[kMostEntries + 1];
  int count;
};

template <class From, class To>
__global__ void __launch_bounds__(kThreads) convert_many_kernel(const __grid_constant__ List list) {
  int low = 0;
  for (int high = list.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (list.first_blocks[middle] <= int(blockIdx.x) ? low : high) = middle;
  }
  const Entry& entry = list.entries[low];
  const int first = (int(blockIdx.x) - list.first_blocks[low]) * kBlockElements + int(threadIdx.x);
  follow_previous_kernel();
  From loaded[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    int rest = min(first + step * kThreads, entry.elements - 1);
    int offset = entry.sizes[0].peel(rest) * entry.strides[0];
    offset += entry.sizes[1].peel(rest) * entry.strides[1];
    loaded[step] = static_cast<const From*>(entry.from)[offset + rest * entry.strides[2]];
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int index = first + step * kThreads;
    if (index < entry.elements) static_cast<To*>(entry.to)[index] = To(float(loaded[step]));
  }
}

// False if the tensors do not suit.
bool add_entry(List& list, const Input& from, const Output& to) {
  constexpr int64_t kMostElements = 1 << 30;
  const Walk walk{to.tensor, from.tensor};
  const bool has_doubles = from.tensor.type == DataType::kDouble || to.tensor.type == DataType::kDouble;
  if (has_doubles || walk.rank > 3 || to.tensor.span() != walk.elements) return false;
  if (std::max(from.tensor.span(), walk.elements) > kMostElements) return false;
  Entry& entry = list.entries[list.count];
  entry = {from.data, to.data, {Divisor(walk.size(0)), Divisor(walk.size(1))}, {}, int(walk.elements)};
  for (int axis = 0; axis < 3; ++axis) entry.strides[axis] = int(walk.axes[axis].strides[1]);
  list.first_blocks[list.count + 1] = list.first_blocks[list.count] + int(ceil_div(walk.elements, kBlockElements));
  ++list.count;
  return true;
}

void flush(Context& context, List& list, DataType from, DataType to) {
  if (list.count == 0) return;
  with_type(from, [&](auto from_zero) {
    with_type(to, [&](auto to_zero) {
      using From = decltype(from_zero);
      using To = decltype(to_zero);
      if constexpr (sizeof(From) < sizeof(double) && sizeof(To) < sizeof(double)) {
        launch(context, convert_many_kernel<From, To>, overlapping(list.first_blocks[list.count], kThreads), list);
      }
    });
  });
  list.count = 0;
}

}  // namespace

void convert_many(Context& context, const std::vector<Conversion>& conversions) {
  List list{};
  DataType from_type{}, to_type{};
  for (const auto& [from, to] : conversions) {
    if (to.tensor.elements() == 0) continue;
    if (list.count == kMostEntries || from.tensor.type != from_type || to.tensor.type != to_type) {
      flush(context, list, from_type, to_type);
    }
    from_type = from.tensor.type;
    to_type = to.tensor.type;
    if (!add_entry(list, from, to)) convert(context, from, to);
  }
  flush(context, list, from_type, to_type);
}

}  // namespace convprim::gpu
