// The C API: global average pooling, which is an average whose window is the image.
#include <algorithm>

#include "api/descriptors.h"
#include "runtime/device.h"
#include "transform/transform.h"

namespace convprim {
namespace {

Pooling checked_whole_window(const TensorDescriptor& large, const char* large_name, const TensorDescriptor& small,
                             const char* small_name) {
  Pooling pooling;
  pooling.mode = PoolingMode::kAverageExcludePadding;
  for (int i = 0; i < kSpatialRank; ++i) {
    pooling.axes[i].input = large.tensor.dims[kD + i];
    pooling.axes[i].taps = large.tensor.dims[kD + i];
  }
  require_dims(small, small_name, with_spatial_sizes(large, pooling.axes, &Axis::output), "the pooling gives");
  require_type(small, small_name, large, large_name);
  return pooling;
}

}  // namespace
}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimGlobalAveragePoolingForward(convprimHandle_t handle, double alpha,
                                                     convprimTensorDescriptor_t xDesc, const void* x, double beta,
                                                     convprimTensorDescriptor_t yDesc, void* y) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const Pooling pooling = checked_whole_window(ready_to_pool(xDesc), "x", ready_of_any_type(yDesc, "yDesc"), "y");
    pool_checked(context_of(handle), pooling, alpha, *xDesc, x, beta, *yDesc, y);
  });
}

convprimStatus_t convprimGlobalAveragePoolingBackward(convprimHandle_t handle, double alpha,
                                                      convprimTensorDescriptor_t dyDesc, const void* dy, double beta,
                                                      convprimTensorDescriptor_t dxDesc, void* dx) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    checked_whole_window(ready(dxDesc, "dxDesc"), "dx", ready(dyDesc, "dyDesc"), "dy");
    check_operands({{"dy", dyDesc->tensor, dy}}, {"dx", dxDesc->tensor, dx});
    Tensor repeated = dxDesc->tensor;
    std::copy_n(dyDesc->tensor.strides, kRank, repeated.strides);
    convert(context_of(handle), repeated, dy, dxDesc->tensor, dx, alpha / double(repeated.pixels()), beta);
  });
}
