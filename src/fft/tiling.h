// Any pass of any convolution as circular correlations of real tiles.
//
// Along an axis, let the stride and the dilation be s and d after division by their common factor. Outputs with one
// residue modulo d form a split, and taps with one residue modulo s form a phase. A split and a phase together are a
// convolution of unit stride and dilation, so splits count as more images and phases as more channels. Each split is
// cut into overlapping tiles. Every pass is then, for each group,
//
//   result[m][n] = the sum over k of signal[m][k] correlated with kernel[n][k]
//
//                     signal              kernel                         result
//   forward           x[tile][channel]    w[filter][channel]             y[tile][filter]
//   backward-data     dy[tile][filter]    w[channel][filter], reversed   dx[tile][channel]
//   backward-filter   x[channel][tile]    dy[filter][tile]               dw[channel][filter]
//
// A real tile is transformed by folding one axis, of length 2M, into M complex points
// (a[j] + i a[j + M]) * exp(i pi j / 2M). Their transform is the tile's spectrum at frequencies half a step off the
// usual ones, none of which is real or repeats another. What wraps round that axis changes sign, and is never used.
#pragma once
#include <vector>

#include "core/problem.h"

namespace convprim::fft {

// What an index of the product counts.
enum class Role { kTile, kChannel, kFilter };

// The sizes of the product, or a place in it.
struct Extent {
  int64_t groups = 0, m = 0, n = 0, k = 0;
};

// An axis of x or y: element e of split a and phase b lies at origin + a * split_step + b * phase_step + e * step.
struct AxisMap {
  int64_t origin = 0, step = 1, split_step = 0, phase_step = 0;
};

// The convolution of unit stride and dilation that an axis comes down to.
struct LoweredAxis {
  int64_t taps = 1, outputs = 1;
  int64_t splits = 1, phases = 1;
  // Backward-data must also write the elements that no tap reaches. They are further phases, with a filter of zeros:
  // each phase stands for this many neighbouring elements of dx.
  int64_t gaps = 1;
  int64_t whole = 1;  // the least length of a single tile, in which the padding before and after can share their zeros
  AxisMap x, y;
};

struct Lowering {
  explicit Lowering(const Problem& problem);

  Pass pass;
  LoweredAxis axes[kSpatialRank];
  int fold = kSpatialRank - 1;               // the outermost axis with several taps, if there is one
  int64_t batch, groups, channels, filters;  // the last two of one group, phases included

  bool is_transformed(int axis) const { return axis == fold || axes[axis].taps > 1; }
  int rank() const { return int(is_transformed(0)) + int(is_transformed(1)) + int(is_transformed(2)); }
};

struct Tiling {
  int lengths[kSpatialRank] = {1, 1, 1};  // in complex points: the folded axis has twice as many real ones
  int valid[kSpatialRank] = {1, 1, 1};    // outputs of a tile
  int tiles[kSpatialRank] = {1, 1, 1};    // of a split
  Extent extent;

  int points() const { return lengths[0] * lengths[1] * lengths[2]; }
  // A spectrum has one more, for its energy: see noise.h.
  int frequencies() const { return points() + 1; }
};

// The products of `factors` up to `most`, in order.
std::vector<int> smooth_lengths(std::initializer_list<int> factors, int most);

// Tilings from small tiles to large, whose lengths come from the sorted lists and whose points stay within the limit.
// There is none if the filter is too large for that, if an index of the product would pass 2^31, or if nearly all of
// the results would lie outside the tensor.
std::vector<Tiling> tilings(const Lowering& lowering, const std::vector<int>& fold_lengths,
                            const std::vector<int>& other_lengths, int most_points);

}  // namespace convprim::fft
