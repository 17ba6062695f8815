// implicit_gemm.mma_8bit
#include <algorithm>

#include "core/error.h"
#include "gpu/cost.h"
#include "implicit_gemm/mma_8bit/kernels.h"
#include "quantized/operands.h"

namespace convprim::mma_8bit {
namespace {

double estimate(const Problem& problem, const DeviceFacts& device, const Arguments& arguments, int slices,
                const std::vector<quantized::Gather>& gathers, const Tensor& written) {
  // Cycles of a multiprocessor for one block: to start, for a step's copies, and for each slice's products and store.
  constexpr double kBlockCycles = 500, kCopyCycles = 110, kProductCycles = 50, kStoreCycles = 300, kLatencyCycles = 450;
  constexpr double kMemoryCost = 1.15, kOverlap = 0.25, kLaunchTime = 4;
  const double slowness = (problem.w.type == DataType::kFloat8 ? 3 : 1) * tensor_slowness(device);
  double cycles = 0;
  for (const quantized::Gather& gather : gathers) {
    const double steps = double(ceil_div(int64_t(gather.taps) * arguments.vectors.value * kVectorBytes, kStepBytes));
    const int64_t blocks =
        int64_t(ceil_div(gather.pixels, kTilePixels)) * problem.groups * arguments.filter_tiles.value;
    const double block =
        kBlockCycles + steps * (kCopyCycles + slices * kProductCycles * slowness) + slices * kStoreCycles;
    cycles += std::max(waves_of(device, blocks) * block, steps * kLatencyCycles);
  }
  const double bytes = double(problem.input().bytes() + problem.w.bytes() + written.bytes());
  return kLaunchTime * double(gathers.size()) + roofline(device, cycles, kMemoryCost * bytes, kOverlap);
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const quantized::Operands operands(request, {kSlice});
  if (operands.refusal() != nullptr) return operands.refusal();
  const Problem& problem = operands.problem();
  if (const Refusal refusal = quantized::refuse_gathers(problem)) return refusal;
  const Tensor& output = problem.output();
  const int64_t filters = output.dims[kC] / problem.groups;
  const bool stores_results = element_bytes(output.type) == 1 && filters % 8 == 0 &&
                              quantized::has_vectors(output, request.alignment.output(problem.pass), 8);
  const Tensor written = stores_results ? output : operands.sums();
  const std::vector<quantized::Gather> gathers = quantized::gathers_of(problem, written);
  for (const int slices : {1, 2}) {
    if (slices > 1 && filters <= kSlice) break;
    Arguments arguments{};
    arguments.vectors = Divisor(operands.filter().dims[kC] / kVectorBytes);
    arguments.filter_tiles = Divisor(ceil_div(filters, slices * kSlice));
    arguments.groups = Divisor(problem.groups);
    arguments.group_filters = int(filters);
    arguments.filter_stride = int(operands.filter().strides[kN]);
    auto launch = [=](const quantized::Call& call, Context& context) {
      Arguments phase = arguments;
      phase.input = static_cast<const uint8_t*>(call.input);
      phase.filter = static_cast<const uint8_t*>(call.filter);
      phase.target = call.target;
      for (const quantized::Gather& gather : gathers) {
        phase.gather = gather;
        launch_tiles(context, slices, phase);
      }
    };
    plans.push_back(operands.plan(request, text(kTilePixels, "x", slices * kSlice),
                                  estimate(problem, request.device, arguments, slices, gathers, written),
                                  stores_results, launch));
  }
  return nullptr;
}

const Registration kSolver({"implicit_gemm.mma_8bit", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kEightBitData | kSm80 | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::mma_8bit
