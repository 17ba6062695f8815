// Implicit GEMM on the host. The micro-kernel reads Dm straight from the image, or from a channels-last copy of a block
// of it, and multiplies it by packed panels of the filter. The planes variant packs Dm and reads the filter in place.
#include "cpu/convolve.h"

namespace convprim {
namespace {

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  cpu::offer_gemm_plans(request.problem, plans);
  return nullptr;
}

const Registration kRegistration({"implicit_gemm.host", Algorithm::kImplicitGemm, Processor::kHost, plan});

}  // namespace
}  // namespace convprim
