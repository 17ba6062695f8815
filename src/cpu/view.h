// A box of elements with any strides, and what one thread does to such boxes: the packing that hides layout and type
// from the micro-kernel.
#pragma once
#include <array>
#include <functional>
#include <numeric>

#include "core/activation.h"
#include "cpu/prefetch.h"
#include "cpu/vector.h"

namespace convprim::cpu {

// A tensor's five axes, and the groups as an axis of their own.
constexpr int kViewRank = 6;
using Sizes = std::array<int64_t, kViewRank>;

inline double product_of(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies<>());
}

struct View {
  char* data = nullptr;
  DataType type = DataType::kFloat;
  Sizes strides = {};

  View from(int dim, int64_t index) const { return {data + index * strides[dim] * element_bytes(type), type, strides}; }
  View from(const Sizes& corner) const {
    int64_t offset = 0;
    for (int dim = 0; dim < kViewRank; ++dim) offset += corner[dim] * strides[dim];
    return {data + offset * element_bytes(type), type, strides};
  }
};

// Inputs are viewed as outputs are.
inline View view_of(const void* data, DataType type, const Sizes& strides) {
  return {static_cast<char*>(const_cast<void*>(data)), type, strides};  // NOLINT(cppcoreguidelines-pro-type-const-cast)
}

// to = scale * from, and to += scale * from. The types are both double, or one is float and the other is not double.
// The two views are one and the same, or share no element.
void copy(InstructionSet set, const Sizes& sizes, const View& from, const View& to, double scale = 1);
void add(InstructionSet set, const Sizes& sizes, const View& from, const View& to, double scale = 1);

// As copy, but `to` holds each `width` positions along `dim` as a panel, and the panels lie `panel_stride` apart.
void copy_to_panels(InstructionSet set, Sizes sizes, const View& from, const View& to, int dim, int64_t width,
                    int64_t panel_stride);

// Does nothing if the box has no runs of neighbours.
void enqueue(const Sizes& sizes, const View& view, PrefetchQueue& queue);

// to *= factors, both float or both double.
void multiply(const Sizes& sizes, const View& factors, const View& to);

// In place, on float or double.
void activate(InstructionSet set, const Sizes& sizes, const View& view, const Activation<double>& activation);

}  // namespace convprim::cpu
