// Plans for the general kernel: a tile, and a split of the depth where tiles are few.
#include "core/error.h"
#include "gpu/cost.h"
#include "gpu/split_k.h"
#include "implicit_gemm/general/kernels.h"

namespace convprim::general {
namespace {

constexpr int kLeastSplitDepth = 8 * kStep;  // below this, a block's set-up outweighs its sums

// The time of a launch whose blocks each take `steps` steps.
double microseconds(const Request& request, int rows, int columns, int64_t blocks, double steps) {
  // A step's instructions, in cycles of a multiprocessor: its multiply-adds and the gathering of both operands.
  // A block alone is bound by the latency of its loads.
  constexpr double kGatherCycles = 3, kStepLatency = 1850, kSetUpCycles = 1600, kStoreCycles = 1.6;
  const DeviceFacts& device = request.device;
  const bool is_double = request.problem.type() == DataType::kDouble;
  const double rate =
      (is_double ? device.double_rate : device.float_rate) / device.multiprocessors / device.cycles_per_us;
  const double step = 2.8 * rows * columns * kStep / rate + kGatherCycles * (rows + columns);
  const double queued = waves_of(device, blocks);
  const double busy = queued * (steps * step + kStoreCycles * rows * columns);
  const double waiting = std::ceil(queued / kResident) * (steps * kStepLatency + kSetUpCycles);
  return kLaunchMicroseconds + roofline(device, std::hypot(busy, waiting), request.problem.bytes());
}

Plan plan_tile(const Request& request, int index, const Product& whole, const Product& first_phase) {
  const Tile& tile = kTiles[index];
  const Problem& problem = request.problem;
  const int64_t phases = whole.phases();
  const int64_t row_tiles = ceil_div(first_phase.row_count(), tile.rows);
  const int64_t column_tiles = ceil_div(first_phase.columns, tile.columns);
  const int64_t tiles = row_tiles * column_tiles * phases * problem.groups;
  // No phase is deeper than the whole filter, and on average they share it.
  const int64_t depth = whole.depth_count(), mean_depth = ceil_div(depth, phases);
  const int64_t wanted = phases > 1
                             ? 1
                             : splits_that_fill(request, tiles, int64_t(kResident) * request.device.multiprocessors,
                                                depth, kLeastSplitDepth);
  const int64_t split_depth = std::min(depth, round_up(ceil_div(depth, wanted), kStep)),
                splits = ceil_div(depth, split_depth);

  Plan plan;
  plan.variant = text(tile.rows, "x", tile.columns);
  plan.microseconds = microseconds(request, tile.rows, tile.columns, tiles * splits,
                                   double(ceil_div(std::min(mean_depth, split_depth), kStep)));
  const SplitK split(problem.output(), problem.output().nearest_layout(), splits);
  split.charge(plan, request.device);
  plan.run = [=](const Buffers& buffers, Context& context) {
    const Product product(splits > 1 ? with_partial_output(problem) : problem);
    const PerTensor<Matrix> matrices = product.in_phase(0).matrices();
    Arguments arguments{product,
                        by_role(problem.pass, buffers.x, buffers.w, buffers.y),
                        column_tiles,
                        row_tiles,
                        splits,
                        split_depth,
                        problem.output().elements(),
                        splits > 1 || problem.output().type != problem.type(),
                        matrices.data.inner() == 1,
                        matrices.filter.inner() == 1,
                        matrices.output.inner() == 1,
                        problem.math == Math::kStrict};
    split.run(context, {arguments.tensors.output, buffers.epilogue, {}}, buffers.workspace,
              [&](const SumTarget& target) {
                arguments.tensors.output = target.data;
                launch_product(context, problem.type(), index, tiles * splits, arguments, target.epilogue);
              });
  };
  return plan;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const Product whole(problem), first_phase = whole.in_phase(0);
  // The phases' tiles, which may be more than the output has elements, are numbered like the offsets.
  const bool is_long = !problem.fits_32_bits() || problem.output().elements() >= (int64_t(1) << 28);
  for (int index = 0; index < kTileCount; ++index)
    if (kTiles[index].has_long_offsets == is_long && kTiles[index].serves(problem.type()))
      plans.push_back(plan_tile(request, index, whole, first_phase));
  return nullptr;
}

const Registration kRegistration({"implicit_gemm.general", Algorithm::kImplicitGemm, Processor::kGpu, plan});

}  // namespace
}  // namespace convprim::general
