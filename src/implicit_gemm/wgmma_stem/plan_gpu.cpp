// implicit_gemm.hopper_stem and .hopper_stem_8bit: the passes that read a tensor of a few channels through windows.
#include <algorithm>

#include "implicit_gemm/wgmma_stem/tiles.h"
#include "quantized/operands.h"

namespace convprim::wgmma_stem {
namespace {

constexpr int kMostChannels = 16, kMostWindow = 1024, kMostStride = 16, kMostFilters = 1 << 16;

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const bool is_mirrored =
      problem.pass == Pass::kBackwardData ||
      (problem.pass == Pass::kBackwardFilter && problem.is_unit_stride() && problem.filters() < problem.channels());
  const int64_t channels = is_mirrored ? problem.filters() : problem.channels();
  if (problem.groups > 1 || channels > kMostChannels || channels * problem.taps() > kMostWindow ||
      std::max(problem.filters(), problem.channels()) > kMostFilters)
    return "needs one group, and windows of at most 16 channels and 1,024 elements";
  for (const Axis& axis : problem.axes)
    if (axis.dilation > 1 || axis.stride > (is_mirrored ? 1 : kMostStride))
      return "needs no dilation, and a stride of at most 16, or of 1 in backward-data";
  if (moved_bytes(request) / request.device.bytes_per_us + kPackMicroseconds > request.microseconds_to_beat)
    return kOutrun;
  return problem.pass == Pass::kBackwardFilter ? plan_filter(request, is_mirrored, plans) : plan_data(request, plans);
}

Refusal plan_8bit(const Request& request, std::vector<Plan>& plans) {
  // Hopper's tensor cores keep 24 bits and more of each sum as they align its terms.
  constexpr double kLargestExactSum = 0x1p23;
  const Problem& problem = request.problem;
  if (problem.pass != Pass::kForward || element_bytes(problem.y.type) != 1 ||
      !quantized::has_vectors(problem.y, request.alignment.y, 8))
    return "does only the forward pass, into aligned channels-last 8-bit tensors";
  if (quantized::largest_sum(problem) > kLargestExactSum) return "needs sums below 2^23";
  return plan(request, plans);
}

const Registration k8BitSolver({"implicit_gemm.hopper_stem_8bit", Algorithm::kImplicitGemm, Processor::kGpu, plan_8bit,
                                kEightBitData | kHopper | kNoStrictMath | kShortOffsets});
const Registration kSolver({"implicit_gemm.hopper_stem", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kHopper | kNoDouble | kNoStrictMath | kNoFloatMath | kShortOffsets, kPooling});

}  // namespace
}  // namespace convprim::wgmma_stem
