#include "core/solver.h"
#include "implicit_gemm/resident/model.h"
#include "parts/model.h"

namespace convprim::resident {
namespace {

constexpr double kMatrixCycles = 4;  // in which shared memory gives a warp four matrices

double copy_instructions(const Patch& patch, double per_element) {
  constexpr double kCopy = 8;
  return double(patch.pixels) * patch.octets.value / 32 * (kCopy + kOctet * per_element);
}

}  // namespace

double estimate(const Request& request, const parts::Parts& parts, const DataArguments& arguments, int resident) {
  constexpr double kDepthInstructions = 18, kStepInstructions = 90;
  const Tiles& tiles = arguments.tiles;
  const double steps = double(tiles.steps) * tiles.lanes * tiles.slices.value;
  const double depths = double(tiles.taps.value) * arguments.patch.octets.value / 2;
  parts::Work work{tiles.walk, resident, tiles.lanes * tiles.slices.value};
  work.instructions = steps * (kStepInstructions + depths * kDepthInstructions + 32 * parts.store_instructions()) +
                      copy_instructions(arguments.patch, parts.input_instructions());
  work.shared_cycles = steps * depths * 4 * kMatrixCycles;
  work.operations = 2 * steps * depths * 16 * kSlice * kStepPixels;
  // The store loads its operands without the ring, and hides the wait for one alone.
  const auto output = double(request.problem.output().bytes());
  const double operands = parts.bytes() + (request.epilogue.has_residual ? output : 0);
  work.bytes = request.problem.bytes() + parts.bytes() + (operands > output ? operands - output : 0);
  work.setup_copies = double(tiles.taps.value) * arguments.filter_lines.value * arguments.filter_pieces.value;
  return parts::microseconds(request, work);
}

double estimate(const Request& request, const parts::Parts& parts, const FilterArguments& arguments, int resident) {
  constexpr double kUnitInstructions = 14, kStepInstructions = 16;
  const Tiles& tiles = arguments.tiles;
  const int warps = arguments.lane_threads() / 32 * tiles.lanes;
  const double steps = double(tiles.steps) * warps;
  parts::Work work{tiles.walk, resident, warps};
  work.instructions = steps * (kStepInstructions + arguments.units * kUnitInstructions) +
                      copy_instructions(arguments.x, parts.input_instructions()) + copy_instructions(arguments.dy, 0);
  work.shared_cycles = steps * (1 + arguments.units) * 2 * kMatrixCycles;
  work.operations = 2 * steps * arguments.units * kFilterStepPixels * kSlice * kSlice;
  work.bytes = request.problem.bytes();
  return parts::microseconds(request, work);
}

}  // namespace convprim::resident
