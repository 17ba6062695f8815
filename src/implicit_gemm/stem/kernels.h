// What the kernels of implicit_gemm.stem are given. With so few channels, packed last, a row of a window is a run of
// neighbouring elements. The kernels read it in aligned *pairs*, of which the first and the last may be half outside.
#pragma once
#include <algorithm>

#include "parts/parts.h"

namespace convprim::stem {

// A tile is kSide by kSide pixels of y.
constexpr int kSide = 16, kWarps = 8, kThreads = 32 * kWarps, kResident = 2;
// A warp's filters in the forward pass. In backward-filter it has kGradientFilters by kUnits units of four pairs.
constexpr int kSlice = 32, kGradientFilters = 64, kUnits = 5;

struct Image {
  int height, width;  // the width of x counts elements
  int n, h, w;        // strides
};

struct Arguments {
  parts::TileWalk walk;
  Divisor across, down;  // the tiles of an image
  Image x, y;
  const uint16_t* input;
  int filters;
  int row_step, top_pad;
  int column_step, left_pad;  // in elements; the padding is rounded up to an octet
  int skew, window;           // the elements from that octet's start to a window's, and those in a row of the window
  Divisor row_pairs;
  int pairs, patch_rows;
  Divisor patch_octets;
  Divisor teams;  // of warps, which have other filters or other units; the warps of a team have other pixels

  // Of the forward pass. Shared memory holds the ring, the filter, the table of pairs and the store's terms.
  const uint16_t* filter;
  Divisor channels;
  int filter_strides[4];  // of the filters, the channels, the rows and the columns
  parts::StoreParts store;

  // Of backward-filter, whose stages have x and then dy.
  const uint16_t* dy;
  Divisor dy_octets;
  float* sums;  // [share][filter][row][column][channel]

  HOST_DEVICE int pitch() const { return parts::pitch_for(patch_octets.value); }
  HOST_DEVICE int patch_bytes() const { return patch_rows * pitch(); }
  HOST_DEVICE int depth() const { return ceil_div(pairs, 8); }  // in steps of mma
  HOST_DEVICE int filter_start() const { return walk.stages * walk.stage_bytes; }
  HOST_DEVICE int filter_pitch() const { return parts::pitch_for(2 * depth()); }
  HOST_DEVICE int table_start() const { return filter_start() + teams.value * kSlice * filter_pitch(); }
  HOST_DEVICE int terms_start() const { return table_start() + depth() * 4 * kVectorBytes; }
  int forward_bytes() const { return terms_start() + teams.value * kSlice * int(sizeof(parts::StoreTerms)); }
  // The warps add their sums through the ring, and their filters may overhang the last line of dy.
  int gradient_bytes() const {
    return std::max(filter_start() + kGradientFilters * 2,
                    kGradientFilters * teams.value * kUnits * 8 * int(sizeof(float)));
  }

  // Of a pair in the patch, from its window's first octet. Those past the last are the last.
  HOST_DEVICE int pair_bytes(int pair) const {
    int row = pair < pairs ? pair : pairs - 1;
    const int column = row_pairs.peel(row);
    return row * pitch() + (skew / 2 + column) * 4;
  }
  // The place in its row of the window of element 2 * pair + i, and that row. It is -1 if the element is outside.
  HOST_DEVICE int place_of(int element, int& row) const {
    row = element / 2;
    const int place = 2 * row_pairs.peel(row) + element % 2 - skew % 2;
    return element < 2 * pairs && place < window ? place : -1;
  }
};

void launch_forward(Context& context, DataType type, const Arguments& arguments);
void launch_gradient(Context& context, DataType type, const Arguments& arguments);

}  // namespace convprim::stem
