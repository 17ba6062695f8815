#include "core/fusion.h"
#include "gpu/partial_sums.h"

namespace convprim {

std::optional<PartialSums> bias_sums(const float* partials, int splits, const std::optional<Tensor>& dbias,
                                     const Buffers& buffers) {
  if (!dbias) return {};
  void* const to = buffers.fusion->bias_gradient;
  const Epilogue<double>& given = buffers.epilogue;
  return {{dbias->packed(Layout::kChannelsLast),
           partials,
           splits,
           *dbias,
           to,
           {given.alpha, given.beta, given.beta != 0 ? to : nullptr}}};
}

}  // namespace convprim
