// The cooperative kernel, as its plan sees it. wgmma_shared/matrix_pass.h says what the rows, the columns and the
// steps of each pass are.
//
// A 1x1 layer may also be channels first. Its planes are then cut into boxes of 128 bytes, which are the steps of
// backward-filter, and which count as 64 rows each in the other passes.
//
// TMA moves only rows that start on a vector, which those of a ragged 1x1 layer do not. But every m-th pixel lies alike
// within its first vector, for an m of 2, 4 or 8. So a block takes the pixels of one residue modulo m, and loads from
// the start of that vector, which shifts its channels. A data pass has a copy of the filter for each residue, shifted
// likewise. Backward-filter makes a partial result of each.
#pragma once
#include "core/call.h"
#include "gpu/lookahead.h"
#include "implicit_gemm/wgmma_shared/boxes.h"
#include "implicit_gemm/wgmma_shared/windows.h"

namespace convprim::wgmma_cooperative {

using wgmma_shared::BoxCut, wgmma_shared::Windows;
using wgmma_shared::kBlock, wgmma_shared::kBoxBytes, wgmma_shared::kBoxKinds, wgmma_shared::kRowBytes;

// Each is a kernel: the data passes on channels-last pixels in their order, on those of a residue or a phase, and on
// planes, and backward-filter on any of these.
enum class Form { kPixels, kScattered, kPlanes, kGradient };

// How the tensor that the taps slide over is loaded: in im2col mode, as a matrix with a row for each pixel, or by
// planes.
enum class Feed : uint8_t { kWindows, kFlat, kPlanes };

// What the store does to the sums. The second, for a data pass, has a scale, a bias, and a ReLU that may be clipped.
enum class Finish : uint8_t { kNothing, kClamped, kAny };

constexpr int kWidths[] = {64, 96, 128, 160, 192, 256};  // the columns of a tile

// As many as the registers allow, with 64 rows each.
HOST_DEVICE constexpr int most_consumers(int width) { return width <= 64 ? 4 : width <= 128 ? 3 : 2; }
HOST_DEVICE constexpr int threads_of(int consumers) { return 128 * consumers + 64; }

constexpr int kWarpRows = 16, kMostSlots = 16;
constexpr int kHeadBytes = 3072;  // the barriers, and each column's scale and bias

// A warp stores its rows in batches of up to 256 bytes of each, and TMA takes a batch in boxes of so many columns.
HOST_DEVICE constexpr int box_columns(int width, bool of_floats) { return of_floats || width % 64 != 0 ? 32 : 64; }
constexpr int kBatchBytes = kWarpRows * 256, kBoxPlanes = 32;
// Of a warp's sums, as they go to another block.
HOST_DEVICE constexpr int sums_bytes(int width) { return kWarpRows * width * int(sizeof(float)); }

// Strided backward-data has several, of which a block takes one. Any other pass is a single phase.
constexpr int kMostPhases = 4;
struct Phase {
  int steps;
  int whole_steps;          // the others have the short block of channels
  int first[kSpatialRank];  // of its elements of dx
  Windows windows;
};

// Where a pixel's channels start within a vector.
HOST_DEVICE constexpr int shift_of(int residue, int channels) { return residue * channels % kOctet; }

// The boxes of each tile along an axis of channels. A short last tile loads nothing past its end, and so has a third
// kind of box.
struct TileCut : BoxCut {
  static constexpr int kKinds = kBoxKinds + 1;
  int last_start = INT32_MAX, last_end = 0;  // of such a tile. The second counts from the first.
  int last_size = 0;                         // of its short box

  TileCut() = default;
  explicit TileCut(const BoxCut& only_tile) : BoxCut(only_tile) {}
  TileCut(int count, int tile, int whole) : BoxCut(std::min(count, tile), kOctet, whole) {
    if (count < tile || count % tile == 0) return;
    last_start = count / tile * tile;
    last_end = round_up(count % tile, kOctet);
    last_size = last_end % first_size;
  }

  // Of the tile that starts at the channel `first`.
  HOST_DEVICE int end_of(int first) const { return first < last_start ? end : last_end; }
  HOST_DEVICE int short_kind_of(int first) const { return first < last_start ? 1 : kBoxKinds; }

  template <class Make>
  void make_maps(CUtensorMap (&maps)[kKinds], Make make) const {
    for (int kind = 0; kind < kinds(); ++kind) maps[kind] = make(size_of(kind));
    if (last_size > 0) maps[kBoxKinds] = make(last_size);
  }
};

struct Parameters {
  // The digits of a block's index, lowest first. Its cluster has blocks `across` the columns, `down` the rows and
  // `deep` into the sum, though on planes it has no depth. Backward-filter's tap lies between the last two. The rest
  // numbers its partial results, the phases, or the rounds.
  Divisor across, down, deep, column_clusters, residues, row_clusters;
  int row_step, row_tiles;  // a block takes every (row_clusters * down)-th tile
  int round_tiles;          // of its round, which has so many
  int splits;               // split s has the steps s, s + splits, ...
  DataType type;            // of the operands
  Feed feed;
  Finish finish;
  bool is_backward, reversed;
  bool resident;  // the columns' operand is loaded for the first tile alone, and has a slot for each step
  bool writes_floats, has_two_batches;
  bool staging_is_ring;  // a block then has one tile
  bool stores_by_tma, is_strided;

  // Offsets in shared memory. A step has a slot of `row_bytes` and one of `column_bytes`.
  int slots, row_bytes, columns_at, column_bytes;
  int staging_at, warp_bytes;  // a warp has those, for the sums that it receives and then for its batches

  TileCut channels;  // backward-filter's rows. A data pass has those of its sum, as one tile.
  TileCut tile_columns;
  Divisor image_boxes;                                      // of planes
  int rows, columns, pixels;                                // of the result, with no room for shifts
  int row_channels;                                         // of a pixel of the rows' operand
  int row_stride, column_stride, tap_stride, image_stride;  // of the result. Its partial results count as images.
  void* output;
  Epilogue<float> epilogue;
  Lookahead lookahead;
  Phase phases[kMostPhases];
  wgmma_shared::SmallTensor dx;  // of a strided pass
  int strides[kSpatialRank];     // likewise
  CUtensorMap row_maps[TileCut::kKinds], column_maps[kBoxKinds][TileCut::kKinds];
  CUtensorMap output_map;  // (columns, taps or residues, rows, partial results), or (pixels, columns, images) of planes
};

// Fills `shifted`, which is channels last and has the residues for its taps.
void shift_filter(Context& context, const Tensor& w, const void* from, const Tensor& shifted, void* to);

// `width` is an index into kWidths.
void launch_kernel(Context& context, Form form, int width, int consumers, int blocks, int shared_bytes,
                   const Parameters& parameters);

}  // namespace convprim::wgmma_cooperative
