// Tiles and plans for the mma.sync kernel on any card from sm_80 on.
#include "core/error.h"
#include "implicit_gemm/ampere/kernel.cuh"
#include "implicit_gemm/ampere/model.h"
#include "implicit_gemm/splits.h"

namespace convprim::ampere {
namespace {

constexpr int kMostSharedBytes = 99 << 10;  // what the RTX cards give a block
constexpr int kLeastSplitSteps = 4;

// Four warps. Two blocks share a multiprocessor, so that one multiplies while the other copies or stores.
template <int kHeight, int kWidth, int kRing, int kBlocks = 2>
struct Tile {
  static constexpr int kRows = kHeight, kColumns = kWidth, kWarpRows = kHeight / 2, kWarpColumns = kWidth / 2;
  static constexpr int kWarpSplits = 1, kStepBytes = 128, kStages = kRing, kResident = kBlocks;
};

template <class C>
void offer(const Request& request, const Shape& shape, std::vector<Plan>& plans) {
  constexpr int kBytes = sizeof(typename C::Shared);
  static_assert(kBytes <= kMostSharedBytes);
  const Problem& problem = request.problem;
  const int resident = std::min(C::kResident, request.device.shared_bytes / kBytes);
  Division division{C::kRows, C::kColumns};
  division.splits =
      int(splits_that_fill(request, shape.tiles(division), int64_t(resident) * request.device.multiprocessors,
                           shape.depth, kLeastSplitSteps * C::kStep));

  Plan& plan = plans.emplace_back();
  plan.variant = text(C::kRows, "x", C::kColumns);
  plan.microseconds = microseconds(request, shape, division, {C::kStepBytes, resident, C::Format::kProducts});
  if (division.splits > 1) {
    plan.workspace = partial_sums_bytes(problem.output(), division.splits);
    plan.microseconds += partial_sums_microseconds(request.device, problem.output(), division.splits);
  }
  plan.run = [problem, division, launches = shape.launches](const Buffers& buffers, Context& context) {
    const PlainSum plain = plain_sum_for<C>(problem, buffers);
    run_splits(
        context, problem, division.splits, buffers,
        [&](const PerTensor<void*>& tensors, const Epilogue<double>& epilogue) {
          launch_product<C, Alone>(context, problem, launches, division, tensors, epilogue, plain);
        },
        plain);
  };
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  if (request.device.capability < 80) return "needs an sm_80 card or a later one";
  Shape shape;
  if (const Refusal refusal = examine(request, shape)) return refusal;
  with_format(request.problem, [&](auto format) {
    using Format = decltype(format);
    // Split floats keep two sets of sums, which leaves no registers for the widest tile.
    if constexpr (Format::kProducts == 1) offer<Config<Format, Tile<128, 128, 3>>>(request, shape, plans);
    offer<Config<Format, Tile<128, 64, 4>>>(request, shape, plans);
    offer<Config<Format, Tile<64, 64, 3, 4>>>(request, shape, plans);
  });
  return nullptr;
}

const Registration kRegistration({"implicit_gemm.ampere", Algorithm::kImplicitGemm, Processor::kGpu, plan});

}  // namespace
}  // namespace convprim::ampere
