// How the host runs a convolution: which index lies across a vector's lanes, how the loops are cut into blocks, and
// which tensors are packed.
//
// Every pass is ten loops over three operands. Backward-data is a forward pass with transposed axes, whose image is dy
// and whose result is dx. Backward-filter has the forward pass's operands, and writes the filter. An index that the
// written operand has is *kept*, and the others are *summed*. A task is one block of the kept indices.
#pragma once
#include "core/problem.h"
#include "cpu/spans.h"
#include "cpu/view.h"

namespace convprim::cpu {

constexpr double kCyclesPerMicrosecond = 3000;

enum Index { kBatch, kPixelD, kPixelH, kPixelW, kTapD, kTapH, kTapW, kGroup, kIn, kOut, kIndices };
enum Role { kImage, kFilter, kResult, kRoles };

// The index along each axis of an operand's views. The image's spatial axes follow both the pixel and the tap.
constexpr int kLastAxis = kSpatialRank - 1;
constexpr int kWidthDim = 3, kGroupDim = 4, kChannelDim = 5;
constexpr Index kIndexOf[kRoles][kViewRank] = {{kBatch, kPixelD, kPixelH, kPixelW, kGroup, kIn},
                                               {kOut, kTapD, kTapH, kTapW, kGroup, kIn},
                                               {kBatch, kPixelD, kPixelH, kPixelW, kGroup, kOut}};

// What lies across the lanes of a vector.
enum class Lanes {
  kFilters,  // the columns of the matrix product: channels of the output, or in backward-filter those of dy
  kGroups,
  kTaps,  // a row of taps times the channels of the output, or in backward-filter those of x
};

// A tensor as the caller holds it.
struct GivenTensor {
  DataType type = DataType::kFloat;
  Sizes strides = {};
  int64_t offset = 0;
  bool packed = true;                                        // whether each block goes through scratch memory
  std::array<int, kViewRank> order = {}, packed_order = {};  // its axes and those of a packed block, innermost first
};

// A packed block of the largest size.
struct Packing {
  Sizes strides = {};
  int64_t origin = 0, panel_stride = 0, elements = 0;
  bool has_spare_lanes = false;
};

struct Schedule {
  // All that decides the order of the sums, and for one thread the rest.
  Schedule(const Problem& problem, InstructionSet set, Lanes lanes);
  // Cuts more of the kept indices, which changes no result, until the threads have even shares.
  void share_among(int threads);

  // Until the last thread is done.
  double cycles(int threads) const;
  double microseconds() const;  // on one thread
  // About how many steps of depth the micro-kernel takes in a block, over all tiles.
  double steps() const;

  bool is_summed(int index) const {
    return c == kFilter ? index <= kPixelW : index == kIn || (index >= kTapD && index <= kTapW);
  }
  int64_t count_blocks(bool summed) const;
  Range piece(int index, int64_t number) const;
  // The sizes of the largest block of an operand.
  Sizes block(Role role) const;
  Packing packing(Role role) const;
  int width() const { return vector_bytes(set) / element_bytes(real); }
  int panel_vectors() const;
  bool is_paneled() const { return operands[b].packed && lanes == Lanes::kFilters; }
  // Whether a thread keeps all the packed blocks of the filter that a task uses, for its next task.
  bool keeps_filter() const;
  // How many summed blocks may add up in floats, before their sum must move to a double.
  int64_t blocks_per_flush() const;

  InstructionSet set;
  DataType real;  // the type of the sums
  Pass pass;
  Lanes lanes;
  Index lane_index = kOut;
  Role a = kImage, b = kFilter, c = kResult;  // their parts in the matrix product
  CutAxis axes[kSpatialRank];
  GivenTensor operands[kRoles];
  bool taps_innermost = false;  // or the input channels
  bool overwrites = false;      // whether the first summed block writes each element of a task just once
  int64_t extents[kIndices] = {}, granules[kIndices] = {}, pieces[kIndices] = {};
  int64_t sizes[kIndices] = {};  // of the largest piece
  int64_t splits = 1;            // backward-filter shares a task's summed blocks among this many partial sums
  bool shares_splits = false;    // among threads, or else one thread runs them all
  double live_fraction[kSpatialRank] = {}, span_count[kSpatialRank] = {};  // of pairs of a pixel and a tap; uncut
};

}  // namespace convprim::cpu
