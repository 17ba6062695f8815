// What the mma.sync kernel is told about a product (gpu/product.h), in 32 bits.
#pragma once
#include "core/call.h"
#include "gpu/lookahead.h"
#include "gpu/product.h"
#include "plain/sum.h"

namespace convprim::mma_sync {

// The positions along the padded axes are bit fields of one word, each biased so that its top bit says "not negative".
// Subtracting the word from a limit gives fields whose top bits say "inside the extent". The word's last two bits are
// guards too, which a row or a depth past the end clears.
constexpr uint32_t kRowGuard = 1U << 30, kDepthGuard = 1U << 31, kLastGuards = kRowGuard | kDepthGuard;

// What a row or a depth adds to the data's offset and position word. Sums wrap round, and are right if the element
// exists.
struct alignas(8) DataTerm {
  uint32_t offset, position;
};

struct IndexMap {
  struct Radix {
    Divisor size;
    uint32_t data_stride, other_stride, position_step;
  };
  Radix radices[kDigits];
  DataTerm first;
  uint32_t other_first;
  int size;

  // `other` gets the offset in the output for a row, and in the filter for a depth.
  HOST_DEVICE DataTerm decode(int index, uint32_t& other) const {
    DataTerm term = first;
    other = other_first;
    for (int i = 0; i < kDigits; ++i) {
      const Radix& radix = radices[i];
      const uint32_t digit = i + 1 < kDigits ? radix.size.peel(index) : index;
      term.offset += digit * radix.data_stride;
      term.position += digit * radix.position_step;
      other += digit * radix.other_stride;
    }
    return term;
  }
};

// How a tensor's tile is moved: along which of its matrix's walks, and how many bytes at a time.
struct Access {
  int inner, bytes;
};

struct Bounds {
  uint32_t guards, limit;

  HOST_DEVICE bool contain(uint32_t position) const { return (~(position & (limit - position)) & guards) == 0; }
};

struct PhaseMap {
  IndexMap rows, depth;
  Bounds bounds;
  PerTensor<Access> access;
  int split_depth;
};

// The general main loop, or the form of steady_loop.cuh in which both operands, the data alone, or neither lies along
// the depth. On channels-last tensors, those are the three passes.
enum class Loop { kGeneral, kBothAlong, kDataAlong, kNeitherAlong };

constexpr int kLineBytes = 128;  // of L1
constexpr int kPhasesPerLaunch = 4;
constexpr int kOutputRun = 4;  // elements that a thread stores together

struct Arguments {
  PerTensor<void*> tensors;
  PerTensor<int> column_strides, group_strides;
  int columns;
  Divisor cluster, column_tiles, phase_count, row_tiles,
      splits;        // the digits of a block's index; the group is the rest
  Divisor share;     // of a tile's runs, which one block of a cluster adds up and stores
  int split_stride;  // between the partial results in the workspace
  bool writes_floats;
  Loop loop;
  int tables_at;  // in shared memory
  Epilogue<float> epilogue;
  Lookahead lookahead;
  PhaseMap phases[kPhasesPerLaunch];
  PlainSum plain;  // may be empty
};

// How a product is shared out among blocks.
struct Division {
  int rows, columns;  // of a tile
  int cluster = 1;    // blocks that split the depth and add their sums on chip
  int splits = 1;     // clusters that split it and add their sums through the workspace
  Loop loop = Loop::kGeneral;
};

// What planning reads off a problem once, for all its tiles.
struct Shape {
  int64_t rows, columns, depth;  // the most rows of a phase, and the mean depth
  int64_t phases, deepest;
  int64_t products;  // groups times phases
  int launches;
  PerTensor<Access> access;
  Loop steady_loop;  // the one that suits all phases, if any

  int64_t tiles(const Division& division) const {
    return ceil_div(rows, division.rows) * ceil_div(columns, division.columns) * products;
  }
};

// Fills `shape` unless it refuses.
Refusal examine(const Request& request, Shape& shape);

// The arguments of the launch that starts at `first_phase`, and its number of blocks.
Arguments make_arguments(const Problem& problem, const Division& division, const PerTensor<void*>& tensors,
                         const Epilogue<double>& epilogue, int first_phase, unsigned& blocks);

}  // namespace convprim::mma_sync
