// The C API: nearest upsampling.
#include "api/descriptors.h"
#include "resample/resample.h"
#include "runtime/device.h"

using namespace convprim;

namespace {

Resampling checked_factors(const TensorDescriptor& small, const char* small_name, const TensorDescriptor& large,
                           const char* large_name) {
  require_type(large, large_name, small, small_name);
  const int64_t *from = small.tensor.dims, *to = large.tensor.dims;
  bool fits = small.rank == large.rank && from[kN] == to[kN] && from[kC] == to[kC];
  Resampling resampling;
  for (int i = 0; i < kSpatialRank; ++i) {
    resampling.axes[i].factor = to[kD + i] / from[kD + i];
    fits = fits && to[kD + i] % from[kD + i] == 0;
  }
  if (!fits) {
    fail(CONVPRIM_STATUS_BAD_PARAM, large_name, " is ", large.shape(), ", but must have the batch and channels of ",
         small_name, ", which is ", small.shape(), ", and a whole multiple of each spatial size");
  }
  return resampling;
}

}  // namespace

convprimStatus_t convprimUpsampleForward(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t xDesc,
                                         const void* x, double beta, convprimTensorDescriptor_t yDesc, void* y) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const Resampling resampling = checked_factors(ready(xDesc, "xDesc"), "x", ready(yDesc, "yDesc"), "y");
    check_operands({{"x", xDesc->tensor, x}}, {"y", yDesc->tensor, y});
    pointwise(context_of(handle), {{xDesc->tensor, x}, {yDesc->tensor, y, alpha, beta}, resampling});
  });
}

convprimStatus_t convprimUpsampleBackward(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t dyDesc,
                                          const void* dy, double beta, convprimTensorDescriptor_t dxDesc, void* dx) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const Resampling resampling = checked_factors(ready(dxDesc, "dxDesc"), "dx", ready(dyDesc, "dyDesc"), "dy");
    check_operands({{"dy", dyDesc->tensor, dy}}, {"dx", dxDesc->tensor, dx});
    sum_copies(context_of(handle),
               {{dyDesc->tensor, dy}, dxDesc->tensor, dx, resampling, {alpha, beta, beta != 0 ? dx : nullptr}});
  });
}
