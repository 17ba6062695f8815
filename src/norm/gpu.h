// The GPU's side of passes.h.
#pragma once
#include "norm/passes.h"

namespace convprim::gpu {

class GpuNormPasses : public NormPasses {
  // channels.cu
  void find_statistics(Context& context, const NormPass& pass, char* partials) const override;
  void apply(Context& context, const NormPass& pass) const override;
  void sum_channels(Context& context, const NormPass& pass, char* partials, void* sums) const override;
  void apply_backward(Context& context, const NormPass& pass, char* partials) const override;
  // pixels.cu
  bool forward_at_once(Context& context, const NormPass& pass) const override;
  bool backward_at_once(Context& context, const NormPass& pass, const Output& dz, char* partials) const override;
  // planes.cu
  static bool forward_on_planes(Context& context, const NormPass& pass);
  static bool backward_on_planes(Context& context, const NormPass& pass, const Output& dz, char* partials);
  // sets.cu
  void sum_sets(Context& context, const NormPass& pass, void* set_sums) const override;
  static void find_pixel_statistics(Context& context, const NormPass& pass);
};

}  // namespace convprim::gpu
