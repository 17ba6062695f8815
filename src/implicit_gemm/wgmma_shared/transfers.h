// What the kernels are told of the two transfers that they do without TMA.
#pragma once
#include "core/epilogue.h"
#include "implicit_gemm/wgmma_shared/pixel_tiles.h"

namespace convprim::wgmma_shared {

// A channels-first input that is read as it lies, into boxes whose rows are 64 pixels of one channel.
struct Planes {
  const uint16_t* data = nullptr;
  SmallTensor tensor;
  int vector = 0;  // pixels to a copy: 8 or 4, or 0 where TMA reads this input
};

// The sum at (row, column) goes to data[row * row_stride + the column's offset].
struct Destination {
  void* data = nullptr;
  DataType type = DataType::kHalf;
  int row_stride = 0;
  bool along_rows = false;  // whether neighbouring rows, rather than columns, are neighbours in the output
  int vector = 1;           // how many of those go in one aligned store: 8, 4 (columns only) or 1
  Epilogue<float> epilogue;
};

// Backward-data of one tap at a stride of 2 along W leaves most of dx zero. Each result is then stored as a word, with
// the zero after it. Words of zeros go below it, in the next row and in the planes up to the next result's.
struct Gaps {
  int planes = 0, plane_stride = 0;  // the stride along D, or 0 if there are no gaps to fill; the elements of a plane
  int row_stride = 0;                // 0 at a stride of 1 along H

  // The elements that are stored for each result.
  int spread() const { return planes == 0 ? 1 : planes * (row_stride > 0 ? 4 : 2); }
};

constexpr int kSectorPixels = 16;  // of a plane, in the 32 bytes that L2 moves at a time

// A warp stores the rows of a tile so many at a time, unless it transposes them.
constexpr int kStoredRows = 8;
constexpr int row_staging_bytes(int columns) { return 4 * kStoredRows * 2 * round_up(columns, kBlock); }

constexpr int kMaxColumns = 256;
constexpr int kNoOffset = INT32_MIN;  // of a column that is not stored; a flipped filter has negative ones

// The head of shared memory: the barriers, then one table of column offsets for each of up to three consumers.
// It keeps the tiles behind it aligned to the swizzle's period.
constexpr int kBarrierBytes = 1024, kTableBytes = kMaxColumns * 4, kHeadBytes = kBarrierBytes + 3 * kTableBytes;
constexpr int kSwizzlePeriod = 1024;

}  // namespace convprim::wgmma_shared
