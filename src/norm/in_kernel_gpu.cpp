#include "norm/in_kernel.h"
#include "norm/norm.h"

namespace convprim {

Refusal refuse_parts(const Fusion& fusion) {
  if (fusion.norm && fusion.norm->is_per_pixel()) return "fuses no norm over channels";
  if (!fusion.stored_activation().is_common()) return "fuses these parts only with a ReLU, SiLU, GELU or hard swish";
  if (fusion.norm && fusion.saved && !fusion.norm->activation.keeps_order())
    return "fuses a norm's residual only under a ReLU";
  return nullptr;
}

void combine_partials(Context& context, const Fusion& fusion, const FusionData& data, int64_t images, int64_t parts,
                      const Partials& partials) {
  const PartialReduction partial{images, partials.channels, parts, reinterpret_cast<const float*>(partials.pairs),
                                 partials.counts};
  if (fusion.norm_input) return combine_backward_sums(context, *fusion.norm, partial, static_cast<float*>(data.sums));
  combine_statistics(context, *fusion.norm, partial, static_cast<float*>(data.mean),
                     static_cast<float*>(data.variance));
}

}  // namespace convprim
