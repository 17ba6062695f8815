// Direct convolution on the host, for layers with too few channels in a group to fill a vector. The lanes hold a
// row of the filter's taps, so that each input adds to a run of outputs, or neighbouring groups, or neighbouring
// pixels.
#include "cpu/convolve.h"

namespace convprim {
namespace {

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  cpu::offer_plans(request.problem, cpu::Lanes::kTaps, "taps_", plans);
  if (request.problem.groups > 1) cpu::offer_plans(request.problem, cpu::Lanes::kGroups, "groups_", plans);
  cpu::offer_pixel_plans(request.problem, plans);
  cpu::offer_phased_plans(request.problem, plans);
  return nullptr;
}

const Registration kRegistration({"direct.host", Algorithm::kDirect, Processor::kHost, plan});

}  // namespace
}  // namespace convprim
