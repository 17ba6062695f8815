// The C API: pooling.
#include <algorithm>

#include "api/descriptors.h"
#include "quantized/quantized.h"
#include "relu_pool/positions.h"
#include "relu_pool/relu_pool.h"
#include "runtime/device.h"

namespace convprim {

Pooling pooling_over(const convprimPoolingDescriptor& pool, const TensorDescriptor& x, const char* x_name) {
  const int rank = pool.window.rank;
  require(x.rank == rank + 2, x_name, " has ", x.rank - 2, " spatial axes, but pool has ", rank);
  Pooling pooling;
  pooling.mode = pool.mode;
  for (int i = 0, at = kSpatialRank - rank; i < rank; ++i, ++at) {
    pooling.axes[at] = pool.window.slide(i, x.tensor.dims[kD + at], pool.taps[i], pool.ceil_mode, "pool's window");
    pooling.pad_after[at] = pool.window.pad_after[i];
  }
  return pooling;
}

const TensorDescriptor& ready_to_pool(const TensorDescriptor* x) {
  return element_bytes(ready_of_any_type(x, "xDesc").tensor.type) == 1 ? *x : ready(x, "xDesc");
}

void pool_checked(Context& context, const Pooling& pooling, double alpha, const TensorDescriptor& from, const void* x,
                  double beta, const TensorDescriptor& to, void* y) {
  check_operands({{"x", from.tensor, x}}, {"y", to.tensor, y});
  if (is_real(from.tensor.type))
    return pooling_forward(context, pooling, {from.tensor, x}, {to.tensor, y, alpha, beta}, nullptr);
  quantized::pool(context, pooling, {from.tensor, x, from.quantization}, {to.tensor, y, to.quantization}, alpha, beta);
}

namespace {

// The pooling that takes `large` to `small`.
Pooling checked_pooling(convprimPoolingDescriptor_t pool, const TensorDescriptor& large, const char* large_name,
                        const TensorDescriptor& small, const char* small_name) {
  const Pooling pooling = pooling_over(ready(pool, "pool"), large, large_name);
  require_dims(small, small_name, with_spatial_sizes(large, pooling.axes, &Axis::output), "the pooling gives");
  require_type(small, small_name, large, large_name);
  return pooling;
}

// Indices are described as floats, which have their size.
Tensor indices_like(const Pooling& pooling, Tensor tensor) {
  require(pooling.mode == PoolingMode::kMax, "pool averages, but only max pooling has indices");
  tensor.type = DataType::kFloat;
  return tensor;
}

template <class From, class To>
convprimStatus_t translate(convprimHandle_t handle, convprimPoolingDescriptor_t pool, convprimTensorDescriptor_t x,
                           convprimTensorDescriptor_t y, const From* from, To* to) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const Pooling pooling = checked_pooling(pool, ready(x, "xDesc"), "x", ready(y, "yDesc"), "y");
    const Tensor indices = indices_like(pooling, y->tensor);
    Tensor positions = indices;
    positions.type = DataType::kDouble;
    if constexpr (std::is_same_v<To, int64_t>) {
      check_operands({{"indices", indices, from}}, {"positions", positions, to});
    } else {
      check_operands({{"positions", positions, from}}, {"indices", indices, to});
    }
    translate_winners(context_of(handle), pooling, y->tensor, from, to);
  });
}

}  // namespace
}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimCreatePoolingDescriptor(convprimPoolingDescriptor_t* pool) {
  return create_descriptor(pool, "pool");
}

convprimStatus_t convprimDestroyPoolingDescriptor(convprimPoolingDescriptor_t pool) { return destroy_descriptor(pool); }

convprimStatus_t convprimSetPoolingDescriptor(convprimPoolingDescriptor_t pool, convprimPoolingMode_t mode,
                                              int spatialRank, const int64_t* window, const int64_t* padBefore,
                                              const int64_t* padAfter, const int64_t* stride, const int64_t* dilation,
                                              int ceilMode) {
  return guarded([&] {
    convprimPoolingDescriptor descriptor{Window::checked(spatialRank, padBefore, padAfter, stride, dilation)};
    descriptor.mode = checked_enum<PoolingMode>(mode, CONVPRIM_POOLING_AVERAGE_EXCLUDE_PADDING, "mode");
    descriptor.ceil_mode = ceilMode != 0;
    non_null(window, "window");
    int64_t taps = 1;
    for (int i = 0; i < spatialRank; ++i) {
      require(window[i] >= 1, "window[", i, "] is ", window[i], ", but must be at least 1");
      require(window[i] <= INT32_MAX / taps, "window is ", shape_text(window, spatialRank),
              ", which is 2^31 taps or more");
      taps *= descriptor.taps[i] = window[i];
    }
    non_null(pool, "pool") = descriptor;
  });
}

convprimStatus_t convprimGetPoolingDescriptor(convprimPoolingDescriptor_t pool, convprimPoolingMode_t* mode,
                                              int* spatialRank, int64_t* window, int64_t* padBefore, int64_t* padAfter,
                                              int64_t* stride, int64_t* dilation, int* ceilMode) {
  return guarded([&] {
    ready(pool, "pool").window.get(spatialRank, padBefore, padAfter, stride, dilation);
    give(mode, pool->mode);
    give(ceilMode, pool->ceil_mode);
    if (window != nullptr) std::copy_n(pool->taps, pool->window.rank, window);
  });
}

convprimStatus_t convprimGetPoolingOutputDims(convprimPoolingDescriptor_t pool, convprimTensorDescriptor_t xDesc,
                                              int64_t* dims) {
  return guarded([&] {
    const Pooling pooling = pooling_over(ready(pool, "pool"), ready_of_any_type(xDesc, "xDesc"), "x");
    write_dims(with_spatial_sizes(*xDesc, pooling.axes, &Axis::output), &non_null(dims, "dims"));
  });
}

convprimStatus_t convprimPoolingForward(convprimHandle_t handle, convprimPoolingDescriptor_t pool, double alpha,
                                        convprimTensorDescriptor_t xDesc, const void* x, double beta,
                                        convprimTensorDescriptor_t yDesc, void* y) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const Pooling pooling = checked_pooling(pool, ready_to_pool(xDesc), "x", ready_of_any_type(yDesc, "yDesc"), "y");
    pool_checked(context_of(handle), pooling, alpha, *xDesc, x, beta, *yDesc, y);
  });
}

convprimStatus_t convprimPoolingForwardWithIndices(convprimHandle_t handle, convprimPoolingDescriptor_t pool,
                                                   double alpha, convprimTensorDescriptor_t xDesc, const void* x,
                                                   double beta, convprimTensorDescriptor_t yDesc, void* y,
                                                   int32_t* indices) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const Pooling pooling = checked_pooling(pool, ready(xDesc, "xDesc"), "x", ready(yDesc, "yDesc"), "y");
    const NamedTensor input{"x", xDesc->tensor, x}, output{"y", yDesc->tensor, y};
    check_operands({input}, output);
    check_operands({input, output}, {"indices", indices_like(pooling, yDesc->tensor), indices});
    pooling_forward(context_of(handle), pooling, {xDesc->tensor, x}, {yDesc->tensor, y, alpha, beta}, indices);
  });
}

convprimStatus_t convprimPoolingBackward(convprimHandle_t handle, convprimPoolingDescriptor_t pool, double alpha,
                                         convprimTensorDescriptor_t dyDesc, const void* dy,
                                         convprimTensorDescriptor_t xDesc, const void* x, double beta,
                                         convprimTensorDescriptor_t dxDesc, void* dx) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const Pooling pooling = checked_pooling(pool, ready(dxDesc, "dxDesc"), "dx", ready(dyDesc, "dyDesc"), "dy");
    const NamedTensor output{"dx", dxDesc->tensor, dx};
    check_operands({{"dy", dyDesc->tensor, dy}}, output);
    Input input{dxDesc->tensor};
    if (pooling.mode == PoolingMode::kMax) {
      require_dims(ready(xDesc, "xDesc"), "x", *dxDesc, "dx is");
      require_type(*xDesc, "x", *dxDesc, "dx");
      check_operands({{"x", xDesc->tensor, x}}, output);
      input = {xDesc->tensor, x};
    }
    pooling_backward(context_of(handle), pooling, {dyDesc->tensor, dy}, input, nullptr,
                     {dxDesc->tensor, dx, alpha, beta});
  });
}

convprimStatus_t convprimPoolingBackwardWithIndices(convprimHandle_t handle, convprimPoolingDescriptor_t pool,
                                                    double alpha, convprimTensorDescriptor_t dyDesc, const void* dy,
                                                    const int32_t* indices, double beta,
                                                    convprimTensorDescriptor_t dxDesc, void* dx) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const Pooling pooling = checked_pooling(pool, ready(dxDesc, "dxDesc"), "dx", ready(dyDesc, "dyDesc"), "dy");
    check_operands({{"dy", dyDesc->tensor, dy}, {"indices", indices_like(pooling, dyDesc->tensor), indices}},
                   {"dx", dxDesc->tensor, dx});
    pooling_backward(context_of(handle), pooling, {dyDesc->tensor, dy}, {dxDesc->tensor}, indices,
                     {dxDesc->tensor, dx, alpha, beta});
  });
}

convprimStatus_t convprimPoolingIndicesToPositions(convprimHandle_t handle, convprimPoolingDescriptor_t pool,
                                                   convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t yDesc,
                                                   const int32_t* indices, int64_t* positions) {
  return translate(handle, pool, xDesc, yDesc, indices, positions);
}

convprimStatus_t convprimPoolingPositionsToIndices(convprimHandle_t handle, convprimPoolingDescriptor_t pool,
                                                   convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t yDesc,
                                                   const int64_t* positions, int32_t* indices) {
  return translate(handle, pool, xDesc, yDesc, positions, indices);
}
