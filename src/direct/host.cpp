// Direct convolution on the host, for layers with too few channels in a group to fill a vector. The lanes hold a
// row of the filter's taps, so that each input adds to a run of outputs, or neighbouring groups, or neighbouring
// pixels.
#include "cpu/convolve.h"

namespace convprim {
namespace {

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  cpu::offer_direct_plans(request.problem, plans);
  return nullptr;
}

const Registration kRegistration({"direct.host", Algorithm::kDirect, Processor::kHost, plan});

}  // namespace
}  // namespace convprim
