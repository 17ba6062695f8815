// What the kernels for small groups of channels-last data are given.
//
// A block keeps kChannels channels, which are whole groups. Its warps form teams of two, and each team has a tile of
// its own in every stage of the ring. A warp has one slice of the channels, and keeps its filters or their gradient in
// registers. Groups narrower than a slice share a block-diagonal filter.
#pragma once
#include <algorithm>

#include "gpu/lookahead.h"
#include "parts/parts.h"

namespace convprim::bundled {

constexpr int kSide = 3, kTaps = kSide * kSide;
constexpr int kSlice = 16, kChannels = 2 * kSlice, kOctets = kChannels / kOctet;
constexpr int kTeamThreads = 32 * kChannels / kSlice, kMostTeams = 4, kMostThreads = kMostTeams * kTeamThreads;
constexpr int kColumns = 8;                        // of a tile
constexpr int kPitch = parts::pitch_for(kOctets);  // of the pixels in shared memory

// Pixels in shared memory. At a stride of 2 a row has its even columns first, so that a tap's pixels are neighbours.
struct Square {
  int rows, columns, stride;

  HOST_DEVICE constexpr unsigned byte(unsigned row, unsigned column) const {
    return (row * columns + column / stride + column % stride * ceil_div(columns, stride)) * kPitch;
  }
  HOST_DEVICE constexpr int bytes() const { return rows * columns * kPitch; }
};

// A tile is of the output, or of dy in backward-filter, and its patch is what its windows cover.
HOST_DEVICE constexpr Square tile_of(int stride) { return {kColumns / stride, kColumns, 1}; }
HOST_DEVICE constexpr Square patch_of(int stride) {
  return {(tile_of(stride).rows - 1) * stride + kSide, (kColumns - 1) * stride + kSide, stride};
}

// The teams of a data pass that a multiprocessor's registers hold.
HOST_DEVICE constexpr int data_teams(int slices) { return 2 * kMostTeams / slices; }

struct Arguments {
  parts::TileWalk walk;  // each of its tiles is one for every team
  Divisor across, down;  // the tiles of an image
  Tensor patched, tiled;
  Divisor dilation;  // a tile takes pixels so far apart, and as many neighbouring tiles interleave
  int stride, top_pad, left_pad;
  int group, teams;
  Divisor run_vectors;  // of four filters in a data pass, and of one filter's gradient in backward-filter
  const uint16_t* patched_data;

  // Of the data passes.
  bool is_backward;
  const uint16_t* filter;
  parts::StoreParts store;
  PlainSum plain;
  Lookahead lookahead;

  // Of backward-filter.
  const uint16_t* dy;
  float* partials;  // [share][filter][tap][channel]

  int slices() const { return ceil_div(group, kSlice); }  // that a warp's filters read

  // Shared memory holds the store's terms and the ring. The filter arrives in the last stage, and may reach past it.
  HOST_DEVICE static constexpr int ring_start() { return kChannels * int(sizeof(parts::StoreTerms)); }
  HOST_DEVICE int filter_start() const { return ring_start() + (walk.stages - 1) * walk.stage_bytes; }
  // In the end the teams add up the gradient through the ring. The gap spreads the filters over the banks.
  HOST_DEVICE int gradient_pitch() const { return kTaps * group + kOctet; }
  int shared_bytes(bool reduces) const {
    if (reduces)
      return std::max(walk.stages * walk.stage_bytes, teams * kChannels * gradient_pitch() * int(sizeof(float)));
    return filter_start() + std::max(walk.stage_bytes, kChannels / 4 * (run_vectors.value + 1) * kVectorBytes);
  }
};

void launch_data(Context& context, const Arguments& arguments);
void launch_filter(Context& context, const Arguments& arguments);

}  // namespace convprim::bundled
