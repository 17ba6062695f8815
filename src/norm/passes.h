// The passes that norm.cpp composes, for tensors that are not empty. `partials` is room for partial results.
#pragma once
#include "norm/pass.h"

namespace convprim {

class NormPasses {
 public:
  virtual ~NormPasses() = default;

  virtual void find_statistics(Context& context, const NormPass& pass, char* partials) const = 0;
  virtual void apply(Context& context, const NormPass& pass) const = 0;
  // Writes NormPass::sums, and dz as the output.
  virtual void sum_channels(Context& context, const NormPass& pass, char* partials, void* sums) const = 0;
  // Writes NormPass::set_sums: from dy for a norm that is per pixel, and otherwise from `sums`.
  virtual void sum_sets(Context& context, const NormPass& pass, void* set_sums) const = 0;
  // Writes dx as the output, and the gradients.
  virtual void apply_backward(Context& context, const NormPass& pass, char* partials) const = 0;

  // A whole norm at once, where the device has a kernel for that. They return false otherwise.
  virtual bool forward_at_once(Context& /*context*/, const NormPass& /*pass*/) const { return false; }
  virtual bool backward_at_once(Context& /*context*/, const NormPass& /*pass*/, const Output& /*dz*/,
                                char* /*partials*/) const {
    return false;
  }
};

const NormPasses& host_norm_passes();
const NormPasses& gpu_norm_passes();

}  // namespace convprim
