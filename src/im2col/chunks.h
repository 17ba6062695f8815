// How the GPU's im2col cuts a product into chunks that fit the workspace, and which of its matrices need no copy.
#pragma once
#include "core/call.h"
#include "gpu/product.h"

namespace convprim::im2col {

// The leading dimension of a copy is a multiple of this, which lets cuBLAS use its fastest kernels.
constexpr int64_t kLeadingMultiple = 8;

// `pieces` consecutive runs of `length` indices. Pieces go to cuBLAS as a batch.
struct Range {
  int64_t first = 0, length = 1, pieces = 1;

  HOST_DEVICE int64_t size() const { return length * pieces; }
};

// Cuts an index into ranges. No piece crosses the end of a plane.
struct Cut {
  int64_t size = 1, plane = 1;
  int64_t longest_piece = 1, longest_chunk = 1;  // what accuracy and cuBLAS allow
  int64_t chunk = 1;                             // what the workspace allows

  Range range(int64_t first) const;
  bool is_whole() const { return range(0).size() == size; }
};

struct Chunks {
  PerTensor<Matrix> matrices;
  PerTensor<bool> in_place;  // whether cuBLAS can address the tensor itself
  Cut groups, rows, columns, depth;
  PerTensor<size_t> offsets;  // of the copies in the workspace; the output's holds the sums of each piece of the depth
  size_t totals_offset = 0;   // of the running sums, in double, if the depth takes several chunks
  size_t bytes = 0;

  // The chunks are as large as `room` allows, down to a least size.
  Chunks(const Problem& problem, const PerTensor<Matrix>& matrices, int multiprocessors, size_t room);

 private:
  void lay_out(DataType type);
};

// Column j of a group's output is in its channel j / step % count.
struct ColumnChannels {
  int64_t step, count;
};

// A pass is one product, or for backward-data one for each phase.
class Products {
 public:
  explicit Products(const Problem& problem);
  int64_t count() const { return product_.phases(); }
  PerTensor<Matrix> matrices(int64_t index) const;
  ColumnChannels channels() const;
  // The product with the longest depth along every axis.
  int64_t deepest() const;

 private:
  bool scatters_patches_;
  Product product_;
};

}  // namespace convprim::im2col
