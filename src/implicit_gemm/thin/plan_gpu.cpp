// The solver for layers with few channels to a group, on one side or on both.
#include <algorithm>

#include "core/solver.h"
#include "implicit_gemm/thin/data_tiling.h"
#include "implicit_gemm/thin/filter_tiling.h"

namespace convprim::thin {
namespace {

constexpr int kMostChannels = 64;  // beyond which plain tiles of the product waste nothing
// These keep the sizes of windows, patches and packed filters within 32 bits.
constexpr int64_t kMostReach = 1 << 10, kMostFilterElements = 1 << 22, kMostLength = 1 << 30;

Refusal refusal(const Request& request) {
  const Problem& problem = request.problem;
  if (std::min(problem.group_channels(), problem.group_filters()) > kMostChannels)
    return "needs few channels to a group";
  if (problem.groups > 1 && problem.group_channels() * problem.group_filters() == 1)
    return "does not take depthwise layers";
  if (problem.w.elements() > kMostFilterElements) return "needs a smaller filter";
  for (const Axis& axis : problem.axes) {
    if (axis.reach() > kMostReach || axis.stride > kMaxPhases) return "needs a shorter window and stride";
    if (axis.input + axis.pad + axis.output * axis.stride > kMostLength) return "needs 32-bit offsets";
  }
  return refuse_other_pooling(request);
}

template <class Shape>
Refusal offer(const Request& request, const std::vector<Shape>& shapes, Plan (*make)(const Request&, const Shape&),
              std::vector<Plan>& plans) {
  if (shapes.empty()) return "finds no tile that fits in shared memory";
  const auto is_faster = [](const Shape& a, const Shape& b) { return a.microseconds < b.microseconds; };
  plans.push_back(make(request, *std::min_element(shapes.begin(), shapes.end(), is_faster)));
  return nullptr;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  if (const Refusal reason = refusal(request)) return reason;
  return request.problem.pass == Pass::kBackwardFilter ? offer(request, gradient_shapes(request), gradient_plan, plans)
                                                       : offer(request, gather_shapes(request), gather_plan, plans);
}

const Registration kRegistration({"implicit_gemm.thin", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                                  kSm80 | kNoDouble | kNoStrictMath | kShortOffsets, kPooling});

}  // namespace
}  // namespace convprim::thin
