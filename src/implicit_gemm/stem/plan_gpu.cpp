// implicit_gemm.stem: the forward pass and backward-filter of strided layers on a few channels, packed last.
#include "core/solver.h"
#include "gpu/residency.h"
#include "implicit_gemm/stem/kernels.h"
#include "parts/model.h"

namespace convprim::stem {
namespace {

constexpr int kMostChannels = 8, kMostTaps = 16, kMostStride = 8, kMostPairs = kWarps * kUnits * 4;
constexpr double kMatrixCycles = 4, kCopyInstructions = 20;

Refusal examine(const Request& request) {
  const Problem& problem = request.problem;
  const Tensor& x = problem.x;
  const auto& [depth, rows, columns] = problem.axes;
  const int64_t channels = problem.channels();
  if (problem.pass == Pass::kBackwardData) return "has no backward-data pass";
  auto suits = [](const Axis& axis) {
    return axis.dilation == 1 && axis.taps <= kMostTaps && axis.stride <= kMostStride && axis.pad < axis.taps;
  };
  if (problem.groups > 1 || channels > kMostChannels || !depth.is_absent() || !suits(rows) || !suits(columns))
    return "needs a 2-D layer of one group, with up to 8 channels and a small undilated filter";
  if (channels * columns.stride % 2 != 0) return "needs an even stride or an even number of channels";
  if (!x.has_unit_stride(kC) || x.strides[kW] != channels || request.alignment.x < kVectorBytes ||
      (x.dims[kW] * channels | x.strides[kH] | x.strides[kN]) % kOctet != 0 ||
      !parts::has_octets(problem.y, request.alignment.y))
    return "needs aligned channels-last data, whose filters and whose rows of x come in multiples of 8 elements";
  return nullptr;
}

Arguments arguments_for(const Problem& problem) {
  const Tensor &x = problem.x, &y = problem.y;
  const auto& [depth, rows, columns] = problem.axes;
  const int channels = int(problem.channels());
  Arguments arguments{};
  arguments.across = Divisor(ceil_div(columns.output, kSide));
  arguments.down = Divisor(ceil_div(rows.output, kSide));
  arguments.x = {int(rows.input), int(columns.input) * channels, int(x.strides[kN]), int(x.strides[kH]), channels};
  arguments.y = {int(rows.output), int(columns.output), int(y.strides[kN]), int(y.strides[kH]), int(y.strides[kW])};
  arguments.filters = int(problem.filters());
  arguments.row_step = int(rows.stride);
  arguments.top_pad = int(rows.pad);
  arguments.column_step = int(columns.stride) * channels;
  arguments.left_pad = round_up(int(columns.pad) * channels, kOctet);
  arguments.skew = arguments.left_pad - int(columns.pad) * channels;
  arguments.window = int(columns.taps) * channels;
  arguments.row_pairs = Divisor(ceil_div(arguments.skew % 2 + arguments.window, 2));
  arguments.pairs = int(rows.taps) * arguments.row_pairs.value;
  arguments.patch_rows = (kSide - 1) * arguments.row_step + int(rows.taps);
  arguments.patch_octets =
      Divisor(ceil_div(arguments.skew + (kSide - 1) * arguments.column_step + arguments.window, kOctet));
  arguments.channels = Divisor(channels);
  return arguments;
}

// Sizes the walk and the ring. It returns the blocks that a multiprocessor holds, which may be 0.
int fit_ring(Arguments& arguments, const Request& request, int64_t sets, int block_filters, int stage_bytes,
             int (Arguments::*shared_bytes)() const) {
  const int64_t tiles = request.problem.batch() * arguments.across.value * arguments.down.value;
  for (int resident = kResident; resident > 0; --resident) {
    arguments.walk = {ceil_div(arguments.filters, block_filters), sets, tiles,
                      int64_t(resident) * request.device.multiprocessors};
    arguments.walk.stage_bytes = stage_bytes;
    for (arguments.walk.stages = parts::kMostStages; arguments.walk.stages >= parts::kLeastStages;
         --arguments.walk.stages)
      if ((arguments.*shared_bytes)() <= shared_share(request.device, resident)) return resident;
  }
  return 0;
}

Refusal plan_forward(const Request& request, const parts::Parts& parts, Arguments arguments, std::vector<Plan>& plans) {
  constexpr double kStepInstructions = 34, kPieceInstructions = 70, kFilterCopies = 1.5;
  const Problem& problem = request.problem;
  arguments.teams = Divisor(ceil_div(arguments.filters, kSlice) % 2 == 0 ? 2 : 1);
  const int resident = fit_ring(arguments, request, parts.sets(), arguments.teams.value * kSlice,
                                arguments.patch_bytes(), &Arguments::forward_bytes);
  if (resident == 0) return "needs a patch that fits shared memory";
  const int dims[] = {kN, kC, kH, kW};
  for (int i = 0; i < 4; ++i) arguments.filter_strides[i] = int(problem.w.strides[dims[i]]);

  const double pieces = kWarps * arguments.teams.value, steps = pieces * arguments.depth();
  parts::Work work{arguments.walk, resident, kWarps};
  work.instructions = steps * kStepInstructions + pieces * (kPieceInstructions + 32 * parts.store_instructions()) +
                      kCopyInstructions * arguments.patch_bytes() / (32 * kVectorBytes);
  work.shared_cycles = steps * 4 * kMatrixCycles;
  work.operations = 2 * steps * 16 * kSlice * 32;
  work.bytes = problem.bytes() + parts.bytes();
  work.setup_copies = kFilterCopies * arguments.teams.value * kSlice * arguments.depth();
  const int64_t part_count = arguments.walk.shares() * kWarps / arguments.teams.value;
  Plan plan{parts.reduces() ? "fused" : "", parts::microseconds(request, work)};
  parts.charge(plan, request.device, part_count);
  plan.run = [arguments, parts, part_count, type = problem.type()](const Buffers& buffers, Context& context) {
    Arguments call = arguments;
    call.input = static_cast<const uint16_t*>(buffers.x);
    call.filter = static_cast<const uint16_t*>(buffers.w);
    call.store = parts.store(buffers, part_count);
    call.walk.reversed = parts.reverses(context, buffers, false);
    launch_forward(context, type, call);
    parts.combine(context, buffers, call.store, part_count);
  };
  plans.push_back(std::move(plan));
  return nullptr;
}

Refusal plan_gradient(const Request& request, Arguments arguments, std::vector<Plan>& plans) {
  constexpr double kStepInstructions = 70;
  arguments.teams = Divisor(power_of_two_from(ceil_div(arguments.pairs, 4 * kUnits), kWarps));
  arguments.dy_octets = Divisor(power_of_two_from(arguments.filters / kOctet, kGradientFilters / kOctet));
  const int stage_bytes = arguments.patch_bytes() + kSide * kSide * parts::pitch_for(arguments.dy_octets.value);
  const int resident = fit_ring(arguments, request, 1, kGradientFilters, stage_bytes, &Arguments::gradient_bytes);
  if (resident == 0) return "needs a patch that fits shared memory";
  const parts::FilterSums sums(request, Layout::kChannelsLast, arguments.walk);

  const double steps = kSide * arguments.teams.value;
  parts::Work work{arguments.walk, resident, kWarps};
  work.instructions = steps * kStepInstructions + kCopyInstructions * stage_bytes / (32 * kVectorBytes);
  work.shared_cycles = steps * (4 + kUnits) * kMatrixCycles;
  work.operations = 2 * steps * kSide * kGradientFilters * kUnits * 8;
  work.bytes = request.problem.bytes();
  Plan plan{"", parts::microseconds(request, work)};
  sums.charge(plan, request.device);
  plan.run = [arguments, sums, type = request.problem.type()](const Buffers& buffers, Context& context) {
    Arguments call = arguments;
    call.input = static_cast<const uint16_t*>(buffers.x);
    call.dy = static_cast<const uint16_t*>(buffers.y);
    call.sums = sums.filters(buffers);
    launch_gradient(context, type, call);
    sums.add(context, buffers);
  };
  plans.push_back(std::move(plan));
  return nullptr;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  if (const Refusal refusal = examine(request)) return refusal;
  const parts::Parts parts(request);
  if (const Refusal refusal = parts.refusal()) return refusal;
  const Arguments arguments = arguments_for(request.problem);
  if (arguments.pairs > kMostPairs) return "needs a window of at most 320 elements";
  return request.problem.pass == Pass::kForward ? plan_forward(request, parts, arguments, plans)
                                                : plan_gradient(request, arguments, plans);
}

const Registration kSolver({"implicit_gemm.stem", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kSm80 | kSixteenBitData | kNoStrictMath | kShortOffsets, kStatistics});

}  // namespace
}  // namespace convprim::stem
