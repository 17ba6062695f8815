// Plans for the general kernel: a tile, and a split of the depth where tiles are few.
#include "core/error.h"
#include "implicit_gemm/general_kernel.cuh"
#include "implicit_gemm/splits.h"
#include "runtime/launch.h"

namespace convprim::general {
namespace {

constexpr int kResident = 2;                       // blocks on a multiprocessor
constexpr int kLeastSplitDepth = 8 * kStep;        // below this, a block's set-up outweighs its sums
constexpr int64_t kMostBlocks = int64_t(1) << 30;  // in one launch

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
  const auto queued = double(ceil_div(blocks, device.multiprocessors));
  const double busy = queued * (steps * step + kStoreCycles * rows * columns);
  const double waiting = std::ceil(queued / kResident) * (steps * kStepLatency + kSetUpCycles);
  const double traffic = request.problem.bytes() / device.bytes_per_us;
  return kLaunchMicroseconds + std::max(std::hypot(busy, waiting) / device.cycles_per_us, traffic);
}

template <class Tiling>
void offer(const Request& request, const Product& whole, const Product& first_phase, std::vector<Plan>& plans) {
  using Real = typename Tiling::Real;
  const Problem& problem = request.problem;
  const int64_t phases = whole.phases();
  const int64_t row_tiles = ceil_div(first_phase.row_count(), Tiling::kRows);
  const int64_t column_tiles = ceil_div(first_phase.columns, Tiling::kColumns);
  const int64_t tiles = row_tiles * column_tiles * phases * problem.groups;
  // No phase is deeper than the whole filter, and on average they share it.
  const int64_t depth = whole.depth_count(), mean_depth = ceil_div(depth, phases);
  const int64_t wanted = phases > 1
                             ? 1
                             : splits_that_fill(request, tiles, int64_t(kResident) * request.device.multiprocessors,
                                                depth, kLeastSplitDepth);
  const int64_t split_depth = std::min(depth, round_up(ceil_div(depth, wanted), kStep)),
                splits = ceil_div(depth, split_depth);

  Plan& plan = plans.emplace_back();
  plan.variant = text(Tiling::kRows, "x", Tiling::kColumns);
  plan.microseconds = microseconds(request, Tiling::kRows, Tiling::kColumns, tiles * splits,
                                   double(ceil_div(std::min(mean_depth, split_depth), kStep)));
  if (splits > 1) {
    plan.workspace = partial_sums_bytes(problem.output(), splits);
    plan.microseconds += partial_sums_microseconds(request.device, problem.output(), splits);
  }
  plan.run = [=](const Buffers& buffers, Context& context) {
    run_splits(context, problem, splits, buffers,
               [&](const PerTensor<void*>& tensors, const Epilogue<double>& epilogue) {
                 const Product product(splits > 1 ? with_partial_output(problem) : problem);
                 const PerTensor<Matrix> matrices = product.in_phase(0).matrices();
                 Arguments<Real> arguments{product,
                                           tensors,
                                           epilogue.as<Real>(),
                                           0,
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
                 for (; arguments.first_block < tiles * splits; arguments.first_block += kMostBlocks) {
                   const auto blocks = unsigned(std::min(kMostBlocks, tiles * splits - arguments.first_block));
                   launch(context, general_kernel<Tiling>, {blocks, kThreads}, arguments);
                 }
               });
  };
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Product whole(request.problem), first_phase = whole.in_phase(0);
  // The phases' tiles, which may be more than the output has elements, are numbered in 32 bits too.
  const bool narrow = request.problem.fits_32_bits() && request.problem.output().elements() < (int64_t(1) << 28);
  with_type(request.problem.type(), [&](auto zero) {
    using T = decltype(zero);
    if (!narrow)
      return offer<Block<T, int64_t, 64, std::is_same_v<T, double> ? 32 : 64>>(request, whole, first_phase, plans);
    offer<Block<T, int, 64, 32>>(request, whole, first_phase, plans);
    offer<Block<T, int, std::is_same_v<T, double> ? 64 : 128, 64>>(request, whole, first_phase, plans);
    if constexpr (std::is_same_v<T, float>) offer<Block<T, int, 128, 128>>(request, whole, first_phase, plans);
  });
  return nullptr;
}

const Registration kRegistration({"implicit_gemm.general", Algorithm::kImplicitGemm, Processor::kGpu, plan});

}  // namespace
}  // namespace convprim::general
