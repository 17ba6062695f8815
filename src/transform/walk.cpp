#include "transform/walk.h"

#include <algorithm>
#include <cstdlib>

namespace convprim {

WideDivisor::WideDivisor(int64_t divisor) : value(divisor) {
  while ((uint64_t(1) << shift) < uint64_t(divisor)) ++shift;
  magic = uint64_t((__uint128_t((uint64_t(1) << shift) - divisor) << 64) / uint64_t(divisor) + 1);
}

Walk::Walk(std::initializer_list<Tensor> tensors) {
  const Tensor& lead = *tensors.begin();
  int order[kRank] = {kW, kH, kD, kC, kN};
  std::sort(order, order + kRank, [&](int a, int b) {
    return std::pair(std::abs(lead.strides[a]), b) < std::pair(std::abs(lead.strides[b]), a);
  });
  for (const int dim : order) {
    if (lead.dims[dim] == 1) continue;
    Axis next;
    bool joins = rank > 0;
    int operand = 0;
    for (const Tensor& tensor : tensors) {
      next.strides[operand] = tensor.strides[dim];
      joins = joins && tensor.strides[dim] == axes[rank - 1].strides[operand] * size(rank - 1);
      ++operand;
    }
    if (!joins) axes[rank++] = next;
    axes[rank - 1].size = WideDivisor(size(rank - 1) * lead.dims[dim]);
    elements *= lead.dims[dim];
  }
}

int Walk::nearest_axis(int operand) const {
  int nearest = 0;
  for (int axis = 1; axis < rank; ++axis) {
    const int64_t stride = std::abs(axes[axis].strides[operand]);
    if (stride != 0 && stride < std::abs(axes[nearest].strides[operand])) nearest = axis;
  }
  return nearest;
}

bool Walk::is_flat(int operand) const {
  int64_t expected = 1;
  for (int axis = 0; axis < rank; expected *= size(axis++))
    if (axes[axis].strides[operand] != expected) return false;
  return true;
}

bool Walk::has_runs(int operand, int count) const {
  auto is_aligned = [&](const Axis& axis) { return axis.strides[operand] % count == 0; };
  return axes[0].strides[operand] == 1 && size(0) % count == 0 && std::all_of(axes + 1, axes + rank, is_aligned);
}

Walk Walk::in_tiles(int64_t first, int axis, int64_t second) const {
  Walk tiles = *this;
  std::swap(tiles.axes[1], tiles.axes[axis]);
  for (int i = 0; i < 2; ++i) {
    const int64_t side = i == 0 ? first : second, count = ceil_div(tiles.size(i), side);
    tiles.elements = tiles.elements / tiles.size(i) * count;
    tiles.axes[i].size = WideDivisor(count);
    for (int64_t& stride : tiles.axes[i].strides) stride *= side;
  }
  return tiles;
}

}  // namespace convprim
