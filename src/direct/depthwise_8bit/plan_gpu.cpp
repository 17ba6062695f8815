// direct.depthwise_8bit
#include <algorithm>

#include "direct/depthwise_8bit/kernels.h"
#include "gpu/cost.h"
#include "gpu/residency.h"
#include "quantized/operands.h"

namespace convprim::depthwise_8bit {
namespace {

constexpr int kMostPacks = 16;

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const DeviceFacts& device = request.device;
  if (problem.channels() != problem.groups || problem.filters() != problem.groups)
    return "needs one filter and one channel in each group";
  if (element_bytes(problem.output().type) != 1 || !quantized::has_vectors(problem.x, request.alignment.x) ||
      !quantized::has_vectors(problem.y, request.alignment.y) || !problem.w.is_flat_from(kD))
    return "needs aligned channels-last 8-bit tensors in multiples of 16 channels, and a packed filter";
  for (const Refusal refusal : {quantized::refuse_operands(problem), quantized::refuse_gathers(problem)})
    if (refusal != nullptr) return refusal;

  // Cycles of a multiprocessor for a warp's turn: for each tap, and for the rest.
  constexpr double kIntegerTapCycles = 40, kFloat8TapCycles = 60, kTurnCycles = 260;
  constexpr double kMemoryCost = 1.1, kOverlap = 0.2, kStartMicroseconds = 4.5;
  const int64_t all_packs = problem.groups / kLanes;
  std::vector<Arguments> phases;
  double cycles = 0;
  for (const quantized::Gather& gather : quantized::gathers_of(problem, problem.output())) {
    Arguments arguments{gather,
                        nullptr,
                        nullptr,
                        int(problem.groups),
                        int(problem.w.strides[kN]),
                        int(problem.w.pixel_stride()),
                        problem.input_zero};
    int64_t most = kMostPacks;
    do {
      arguments.packs = Divisor(ceil_div(all_packs, ceil_div(all_packs, most)));
    } while (arguments.shared_bytes() > shared_share(device, kResident) && (most /= 2) > 0);
    if (most == 0) return "needs a filter that fits shared memory";
    arguments.channel_tiles = Divisor(ceil_div(all_packs, arguments.packs.value));
    arguments.pixel_lanes = kMostThreads / arguments.packs.value;
    const int tiles = ceil_div(gather.pixels, kPixels * arguments.pixel_lanes);
    arguments.splits = std::clamp(kResident * device.multiprocessors / arguments.channel_tiles.value, 1, tiles);
    const double tap_cycles = problem.w.type == DataType::kFloat8 ? kFloat8TapCycles : kIntegerTapCycles;
    cycles += double(ceil_div(tiles, arguments.splits)) *
              ceil_div(arguments.splits * arguments.channel_tiles.value, device.multiprocessors) * kMostThreads / 32 *
              (kTurnCycles + gather.taps * tap_cycles);
    phases.push_back(arguments);
  }
  const double microseconds =
      kStartMicroseconds * double(phases.size()) + roofline(device, cycles, kMemoryCost * problem.bytes(), kOverlap);
  plans.push_back({"", microseconds, 0, 0, [phases, problem](const Buffers& buffers, Context& context) {
                     for (Arguments phase : phases) {
                       phase.input = static_cast<const uint8_t*>(buffers.input(problem.pass));
                       phase.filter = static_cast<const uint8_t*>(buffers.w);
                       phase.target = quantized::Target(problem, buffers);
                       launch_phase(context, phase);
                     }
                   }});
  return nullptr;
}

const Registration kSolver({"direct.depthwise_8bit", Algorithm::kDirect, Processor::kGpu, plan,
                            kEightBitData | kSm80 | kShortOffsets});

}  // namespace
}  // namespace convprim::depthwise_8bit
