// The tile that a block multiplies, and what it costs.
#pragma once
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/call.h"
#include "implicit_gemm/wgmma_gathered/planes.h"

namespace convprim::wgmma_gathered {

constexpr int kStep = 8;        // the reduction length of one TF32 instruction
constexpr int kRowFloats = 32;  // a swizzled row of shared memory, and a line of the cache
constexpr int kRowBytes = 128;
constexpr int kSwizzleBytes = 8 * kRowBytes;  // what is swizzled starts on a multiple of it
constexpr int kMostSlots = 8;                 // of a ring

// A warpgroup's store buffer has room for whole rounds of 64 rows. The pitch spreads a warp's sums over the banks.
constexpr int kRoundColumns = 16, kPitchBytes = (64 + 4) * sizeof(float), kRoundBytes = kRoundColumns * kPitchBytes;

// Which way neighbouring elements of the output lie in a tile, and whether they come in aligned fours.
// The last two serve backward-data at a stride of 2, where two rows give four neighbours in dx. In kPairs an even
// column and the next are the two phases of one channel. In kSpread the second phase meets no taps, and is zeros.
enum class StoreOrder { kRows, kRowVectors, kColumns, kColumnVectors, kPairs, kSpread };

struct StoreLayout {
  StoreOrder order;
  int column_stride;         // in the output; of pairs, half a channel's
  int zeros_offset;          // from a spread row of dx to the next, if that one meets no taps either
  int offset;                // of the buffers in shared memory
  int rounds, first_rounds;  // that a buffer holds, and that are left over when a tile is cut into such batches

  HOST_DEVICE bool rows_are_neighbours() const {
    return order != StoreOrder::kColumns && order != StoreOrder::kColumnVectors;
  }
  HOST_DEVICE bool has_pairs() const { return order == StoreOrder::kPairs; }
};

// What tensor cores truncate grows with a sum's length, even with Carries. This many terms keep it near 1e-6.
constexpr int64_t kLongestFloatSum = 20480;

struct TileShape {
  bool is_split;  // float accuracy from two products, instead of TF32
  int consumers;  // warpgroups, which share operand B
  int blocks;     // of 64 rows, to a warpgroup
  int columns;
  int depth;        // of a stage, along the reduction
  double slowness;  // of the main loop, over the tensor cores' own time at the peak clock

  constexpr int rows() const { return 64 * blocks * consumers; }
  constexpr int products() const { return is_split ? 2 : 1; }
  constexpr int round_bytes() const { return consumers * kRoundBytes; }
  // The fewest parts into which a sum must be split.
  constexpr int64_t least_splits(int64_t terms) const { return is_split ? ceil_div(terms, kLongestFloatSum) : 1; }

  // Gives the store buffers what room there is after `offset`, and returns where they end.
  int place_store(StoreLayout& store, int offset, int end) const {
    const int all = columns / kRoundColumns;
    store.offset = offset;
    store.rounds = std::min((end - offset) / round_bytes(), all);
    store.first_rounds = (all - 1) % store.rounds + 1;
    return offset + store.rounds * round_bytes();
  }

  // Of a stage's products, if bank conflicts cost so many cycles for every row and step.
  double product_cycles(double conflict_cycles) const {
    return rows() * (columns * products() / 128.0 * slowness + conflict_cycles) * depth / kStep;
  }
};

// The lines that a run of floats touches, on average, if such runs start at multiples of `granule` floats.
inline double lines_of(int64_t floats, int64_t granule) {
  return 1 + double(floats - std::gcd(granule, kRowFloats)) / kRowFloats;
}

}  // namespace convprim::wgmma_gathered
