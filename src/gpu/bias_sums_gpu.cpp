#include "core/fusion.h"
#include "gpu/partial_sums.h"

namespace convprim {

void add_bias_sums(Context& context, const float* partials, int splits, const Tensor& dbias, const Buffers& buffers) {
  void* const to = buffers.fusion->bias_gradient;
  const Epilogue<double>& given = buffers.epilogue;
  add_partial_sums(context, dbias.packed(Layout::kChannelsLast), partials, splits, dbias, to,
                   {given.alpha, given.beta, given.beta != 0 ? to : nullptr});
}

}  // namespace convprim
