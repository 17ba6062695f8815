#include "chain/chain.h"

#include <algorithm>

#include "parts/parts.h"

namespace convprim::chain {

#ifdef CONVPRIM_WITH_CUDA
std::vector<Kernel> kernels_for(const Links& links, const DeviceFacts& device) {
  auto is_suitable = [](const Link& link) {
    const Problem& problem = link.problem;
    auto has_octets = [](const Tensor& tensor) { return parts::has_octets(tensor, kVectorBytes); };
    return element_bytes(problem.type()) == 2 && problem.math != Math::kStrict && problem.batch() > 0 &&
           problem.fits_32_bits() && link.epilogue.activation().is_common() && has_octets(problem.x) &&
           has_octets(problem.y) && (problem.groups > 1 || has_octets(problem.w));
  };
  std::vector<Kernel> kernels;
  if (!std::all_of(links.begin(), links.end(), is_suitable)) return kernels;
  if (device.is_hopper()) offer_line(links, device, kernels);
  if (links[0].input_activation.mode != ActivationMode::kIdentity) return kernels;
  if (device.capability >= 80) offer_depthwise(links, device, kernels);
  if (device.is_hopper()) offer_pointwise(links, device, kernels);
  return kernels;
}
#else
std::vector<Kernel> kernels_for(const Links& /*links*/, const DeviceFacts& /*device*/) { return {}; }
#endif

}  // namespace convprim::chain
