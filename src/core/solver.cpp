#include "core/solver.h"

#include <algorithm>
#include <string_view>

#include "core/compose.h"

namespace convprim {
namespace {

std::vector<Solver>& registry() {
  static std::vector<Solver> list;
  return list;
}

}  // namespace

Refusal Solver::plan(const Request& request, std::vector<Plan>& plans) const {
  const Problem& problem = request.problem;
  const DeviceFacts& device = request.device;
  const bool is_filter_pass = problem.pass == Pass::kBackwardFilter;
  auto lacks = [&](Need need, bool is_met) { return (needs & need) != 0 && !is_met; };
  if (lacks(kSm80, device.capability >= 80)) return "needs compute capability 8.0 or later";
  if (lacks(kTuring, device.capability == 75)) return "is for compute capability 7.5";
  if (lacks(kHopper, device.is_hopper())) return "needs a Hopper GPU";
  if (lacks(kDataPass, !is_filter_pass)) return "does not do backward-filter";
  if (lacks(kFilterPass, is_filter_pass)) return "does only backward-filter";
  if (lacks(kNoDouble, problem.type() != DataType::kDouble)) return "does not take double";
  if (lacks(kFloatData, problem.type() == DataType::kFloat)) return "needs float data";
  if (lacks(kSixteenBitData, element_bytes(problem.type()) == 2)) return "needs half or bfloat16 data";
  if (lacks(kNoStrictMath, problem.math != Math::kStrict))
    return "does not keep to the products and sums of STRICT math";
  if (lacks(kNoFloatMath, problem.type() != DataType::kFloat || problem.math == Math::kTf32))
    return "needs 16-bit data or TF32 math";
  if (lacks(kCublas, device.has_cublas)) return "needs cuBLAS, which could not be loaded";
  if (lacks(kCufft, device.has_cufft)) return "needs cuFFT, which could not be loaded";
  if ((needs & kShortOffsets) != 0 && !problem.fits_32_bits()) return "needs 32-bit offsets";
  return offer(request, plans);
}

Registration::Registration(const Solver& solver) noexcept {
  std::vector<Solver>& list = registry();
  auto key = [](const Solver& s) {
    return std::pair(s.algorithm != Algorithm::kImplicitGemm, std::string_view(s.name));
  };
  auto is_later = [&](const Solver& other) { return key(other) > key(solver); };
  list.insert(std::find_if(list.begin(), list.end(), is_later), solver);
}

const std::vector<Solver>& solvers() { return registry(); }

const Solver& solver_named(std::string_view name) {
  return *std::find_if(solvers().begin(), solvers().end(), [&](const Solver& solver) { return solver.name == name; });
}

}  // namespace convprim
