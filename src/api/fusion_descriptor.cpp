// The C API: fusion descriptors.
#include <algorithm>

#include "api/fusion.h"

using namespace convprim;

namespace {

template <class Part>
Part copy_of(const Part* part, const char* name) {
  return part != nullptr ? ready<Part>(part, name) : Part();
}

template <class Part>
convprimStatus_t set_part(convprimFusionDescriptor_t fusion, Part convprimFusionDescriptor::*member, const Part* part,
                          const char* name) {
  return guarded([&] { non_null(fusion, "fusion").*member = copy_of(part, name); });
}

// For a setter of several members, which changes none if it fails.
template <class Change>
convprimStatus_t change_whole(convprimFusionDescriptor_t fusion, const Change& change) {
  return guarded([&] {
    convprimFusionDescriptor changed = non_null(fusion, "fusion");
    change(changed);
    *fusion = changed;
  });
}

}  // namespace

convprimStatus_t convprimCreateFusionDescriptor(convprimFusionDescriptor_t* fusion) {
  return create_descriptor(fusion, "fusion");
}

convprimStatus_t convprimDestroyFusionDescriptor(convprimFusionDescriptor_t fusion) {
  return destroy_descriptor(fusion);
}

convprimStatus_t convprimSetFusionBias(convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t biasDesc) {
  return set_part(fusion, &convprimFusionDescriptor::bias, biasDesc, "biasDesc");
}

convprimStatus_t convprimSetFusionResidual(convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t zDesc) {
  return set_part(fusion, &convprimFusionDescriptor::residual, zDesc, "zDesc");
}

convprimStatus_t convprimSetFusionActivation(convprimFusionDescriptor_t fusion,
                                             convprimActivationDescriptor_t activation) {
  return set_part(fusion, &convprimFusionDescriptor::activation, activation, "activation");
}

convprimStatus_t convprimSetFusionPooling(convprimFusionDescriptor_t fusion, convprimPoolingDescriptor_t pool) {
  return set_part(fusion, &convprimFusionDescriptor::pooling, pool, "pool");
}

convprimStatus_t convprimSetFusionScale(convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t scaleDesc) {
  return set_part(fusion, &convprimFusionDescriptor::scale, scaleDesc, "scaleDesc");
}

convprimStatus_t convprimSetFusionResidualOrder(convprimFusionDescriptor_t fusion, convprimResidualOrder_t order) {
  return guarded([&] {
    non_null(fusion, "fusion").residual_is_late =
        checked_enum<bool>(order, CONVPRIM_RESIDUAL_AFTER_ACTIVATION, "order");
  });
}

convprimStatus_t convprimSetFusionInput(convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t scaleDesc,
                                        convprimTensorDescriptor_t shiftDesc,
                                        convprimActivationDescriptor_t activation) {
  return change_whole(fusion, [&](convprimFusionDescriptor& changed) {
    changed.input_scale = copy_of(scaleDesc, "scaleDesc");
    changed.input_shift = copy_of(shiftDesc, "shiftDesc");
    changed.input_activation = copy_of(activation, "activation");
  });
}

convprimStatus_t convprimSetFusionUpsampling(convprimFusionDescriptor_t fusion, int spatialRank,
                                             const int64_t* factors) {
  return change_whole(fusion, [&](convprimFusionDescriptor& changed) {
    changed.upsampling_rank = factors != nullptr ? spatialRank : 0;
    if (factors == nullptr) return;
    require(spatialRank >= 1 && spatialRank <= kSpatialRank, "spatialRank is ", spatialRank, ", but must be 1, 2 or 3");
    for (int i = 0; i < spatialRank; ++i)
      require(factors[i] >= 1, "factors[", i, "] is ", factors[i], ", but must be at least 1");
    std::copy_n(factors, spatialRank, changed.upsampling);
  });
}

convprimStatus_t convprimSetFusionPaddingMode(convprimFusionDescriptor_t fusion, convprimPaddingMode_t mode) {
  return guarded([&] {
    non_null(fusion, "fusion").padding_mode = checked_enum<PaddingMode>(mode, CONVPRIM_PADDING_SYMMETRIC, "mode");
  });
}

convprimStatus_t convprimSetFusionPreactivation(convprimFusionDescriptor_t fusion,
                                                convprimTensorDescriptor_t preactivationDesc) {
  return set_part(fusion, &convprimFusionDescriptor::preactivation, preactivationDesc, "preactivationDesc");
}

convprimStatus_t convprimSetFusionBiasGradient(convprimFusionDescriptor_t fusion,
                                               convprimTensorDescriptor_t dbiasDesc) {
  return set_part(fusion, &convprimFusionDescriptor::bias_gradient, dbiasDesc, "dbiasDesc");
}

convprimStatus_t convprimSetFusionFilterScales(convprimFusionDescriptor_t fusion, int wanted) {
  return guarded([&] { non_null(fusion, "fusion").has_filter_scales = wanted != 0; });
}

convprimStatus_t convprimSetFusionLargestMagnitude(convprimFusionDescriptor_t fusion, int wanted) {
  return guarded([&] { non_null(fusion, "fusion").finds_largest = wanted != 0; });
}

convprimStatus_t convprimSetFusionStatistics(convprimFusionDescriptor_t fusion, convprimNormDescriptor_t norm) {
  return set_part(fusion, &convprimFusionDescriptor::statistics, norm, "norm");
}

convprimStatus_t convprimSetFusionActivationGradient(convprimFusionDescriptor_t fusion,
                                                     convprimActivationDescriptor_t activation,
                                                     convprimTensorDescriptor_t savedDesc) {
  return change_whole(fusion, [&](convprimFusionDescriptor& changed) {
    changed.activation_gradient = copy_of(activation, "activation");
    changed.activation_saved = activation != nullptr ? ready(savedDesc, "savedDesc") : TensorDescriptor();
  });
}

convprimStatus_t convprimSetFusionNormGradient(convprimFusionDescriptor_t fusion, convprimNormDescriptor_t norm,
                                               convprimTensorDescriptor_t normInputDesc,
                                               convprimTensorDescriptor_t savedDesc) {
  return change_whole(fusion, [&](convprimFusionDescriptor& changed) {
    changed.norm_gradient = copy_of(norm, "norm");
    changed.norm_input = norm != nullptr ? ready(normInputDesc, "normInputDesc") : TensorDescriptor();
    changed.norm_saved = copy_of(norm != nullptr ? savedDesc : nullptr, "savedDesc");
  });
}
