// A data pass as the forward convolutions that the kernel runs, and where their results go.
#pragma once
#include <vector>

#include "core/solver.h"
#include "implicit_gemm/wgmma_gathered/data_kernel.h"

namespace convprim::wgmma_gathered {

// How the phases of backward-data reach dx. Written in place into channels-first planes, each would fill only parts of
// sectors. So they are written apart and then interleaved, unless a tile holds both phases along W: see StoreOrder.
enum class Phasing { kInPlace, kApart, kPaired, kSpread };

// Either pass as forward convolutions of one input, one for each phase.
struct Forward {
  Tensor input, output;
  int input_alignment, output_alignment;
  Axis axes[kSpatialRank];  // with the most outputs and taps of any phase
  DataGeometry geometry{};  // its taps and phases
  PhaseLayout apart{};      // with no elements unless the phases are written apart
  double mean_taps = 1;
  int phases = 1;
  bool pools = false;  // the output is then the pooled tensor
  Phasing phasing = Phasing::kInPlace;
  bool spreads_rows = false;  // every second row of dx is zeros too

  bool interleaves() const { return phasing == Phasing::kApart; }
};

// The first suits any request. A second may keep the phases along W in its tiles.
std::vector<Forward> forwards_of(const Request& request);

// Says where the kernel writes: to the phases apart, to partial results, or to the output.
void set_destination(DataGeometry& geometry, const Forward& forward);

}  // namespace convprim::wgmma_gathered
