// The tiles of the general implicit GEMM, and what its kernel is given.
#pragma once
#include <array>

#include "core/epilogue.h"
#include "gpu/product.h"
#include "runtime/context.h"

namespace convprim::general {

constexpr int kStep = 16;     // depth of a shared tile
constexpr int kResident = 2;  // blocks on a multiprocessor

struct Tile {
  int rows, columns;
  bool has_long_offsets;
  int least_bytes, most_bytes;  // of an element: wide sums leave registers for fewer of them

  constexpr bool serves(DataType type) const {
    return element_bytes(type) >= least_bytes && element_bytes(type) <= most_bytes;
  }
};
constexpr Tile kTiles[] = {{64, 32, false, 2, 8},   {64, 64, false, 8, 8}, {128, 64, false, 2, 4},
                           {128, 128, false, 4, 4}, {64, 32, true, 8, 8},  {64, 64, true, 2, 4}};
constexpr int kTileCount = int(std::size(kTiles));

struct Arguments {
  Product product;
  PerTensor<void*> tensors;
  int64_t column_tiles, row_tiles;
  int64_t splits, split_depth, split_stride;                        // the stride is between the partial results
  bool writes_sums;                                                 // the output has the type of the sums
  bool data_along_depth, filter_along_depth, output_along_columns;  // which way neighbouring threads go
  bool strict;
  int64_t first_block = 0;
};

void launch_product(Context& context, DataType type, int tile, int64_t blocks, const Arguments& arguments,
                    const Epilogue<double>& epilogue);

}  // namespace convprim::general
