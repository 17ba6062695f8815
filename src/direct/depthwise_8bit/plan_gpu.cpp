// direct.depthwise_8bit
#include <algorithm>

#include "direct/depthwise_8bit/bands.h"
#include "direct/depthwise_8bit/kernels.h"
#include "gpu/cost.h"
#include "gpu/residency.h"
#include "quantized/operands.h"

namespace convprim::depthwise_8bit {
namespace {

constexpr int kMostPacks = 16;

// Each pixel's channels start at an aligned vector, and may be read and written up to the end of their last.
Refusal plan_vectors(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const DeviceFacts& device = request.device;
  // Cycles of a multiprocessor for a warp's turn: for each tap, and for the rest.
  constexpr double kIntegerTapCycles = 40, kFloat8TapCycles = 60, kTurnCycles = 260;
  constexpr double kMemoryCost = 1.1, kOverlap = 0.2, kStartMicroseconds = 4.5;
  const int64_t all_packs = ceil_div(problem.groups, kLanes);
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
  offer_bands(request, plans);
  return nullptr;
}

// Runs on copies whose pixels are filled up to whole vectors. The further lanes repeat the last channel, in its data as
// in the kernel's tables, so they leave the largest magnitude alone.
Refusal plan_on_copies(const Request& request, std::vector<Plan>& plans) {
  const Problem& given = request.problem;
  if (!given.x.is_packed(Layout::kChannelsLast) || !given.y.is_packed(Layout::kChannelsLast) ||
      request.alignment.output(given.pass) < kVectorBytes)
    return "needs aligned channels-last tensors that are packed, or have multiples of 16 channels";
  const int channels = int(given.groups), lanes = int(round_up(given.groups, kLanes));
  Problem problem = given;
  StepCosts costs;
  auto fill_up = [&](Tensor& tensor) {
    tensor.dims[kC] = lanes;
    tensor = tensor.packed(Layout::kChannelsLast);
    const size_t bytes = tensor.bytes();
    tensor.dims[kC] = channels;
    costs.add_pass(request.device, 2 * bytes);
    return costs.workspace.add(bytes);
  };
  const size_t input_at = fill_up(problem.input()), output_at = fill_up(problem.output());
  if (costs.workspace.bytes() > INT32_MAX) return "needs 32-bit offsets";
  if (request.epilogue.has_residual) costs.add_pass(request.device, 2 * given.output().bytes());

  const size_t first = plans.size();
  const Refusal refusal = plan_vectors(costs.inner(request, problem), plans);
  compose(plans, first, costs, [=](const Buffers& buffers, Buffers& step, const RunPlan& run, Context& context) {
    auto resize = [&](const Tensor& tensor, const void* from, int from_length, void* to, int to_length) {
      quantized::resize_rows(context, tensor.elements() / channels, from, from_length, to, to_length);
    };
    void* const input = step.input(given.pass) = buffers.workspace + input_at;
    void* const output = step.output(given.pass) = buffers.workspace + output_at;
    resize(given.input(), buffers.input(given.pass), channels, input, lanes);
    if (buffers.epilogue.residual != nullptr) {
      resize(given.output(), buffers.epilogue.residual, channels, output, lanes);
      step.epilogue.residual = output;
    }
    run(step, context);
    resize(given.output(), output, lanes, buffers.output(given.pass), channels);
  });
  return refusal;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (problem.channels() != problem.groups || problem.filters() != problem.groups)
    return "needs one filter and one channel in each group";
  if (element_bytes(problem.output().type) != 1 || !problem.w.is_flat_from(kD))
    return "needs an 8-bit output, and a packed filter";
  for (const Refusal refusal : {quantized::refuse_operands(problem), quantized::refuse_gathers(problem)})
    if (refusal != nullptr) return refusal;
  const bool has_vectors =
      quantized::has_vectors(problem.x, request.alignment.x) && quantized::has_vectors(problem.y, request.alignment.y);
  return has_vectors ? plan_vectors(request, plans) : plan_on_copies(request, plans);
}

const Registration kSolver({"direct.depthwise_8bit", Algorithm::kDirect, Processor::kGpu, plan,
                            kEightBitData | kSm80 | kShortOffsets});

}  // namespace
}  // namespace convprim::depthwise_8bit
