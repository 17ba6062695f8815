// Moves a chunk of a matrix between its tensor and the workspace.
#pragma once
#include "im2col/chunks.h"
#include "runtime/context.h"

namespace convprim::im2col {

// A chunk, and how its copy lies: group by group, with the matrix's inner walk contiguous.
struct Chunk {
  const Matrix& matrix;
  Range groups, ranges[2];

  int64_t leading() const { return round_up(ranges[matrix.inner()].size(), kLeadingMultiple); }
  int64_t group_elements() const { return leading() * ranges[1 - matrix.inner()].size(); }
  int64_t elements() const { return group_elements() * groups.size(); }
};

// For the data, this writes a chunk of Dm.
void gather(Context& context, const Chunk& chunk, DataType type, const void* tensor, void* copy);

// What a chunk of the depth has left for a chunk of the output.
struct Sums {
  const void* pieces;  // copies back to back, in float, or double for double
  int64_t piece_count;
  double* totals;  // of the earlier chunks of the depth
  bool is_first, is_last;
};

// Adds the pieces to the totals, and after the last chunk of the depth writes the output instead.
void scatter(Context& context, const Chunk& chunk, const Sums& sums, DataType type, void* tensor,
             const Epilogue<double>& epilogue, const ColumnChannels& channels);

}  // namespace convprim::im2col
