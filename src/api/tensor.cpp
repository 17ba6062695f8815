// The C API: tensor descriptors, conversion and bias.
#include <algorithm>

#include "api/descriptors.h"
#include "quantized/quantized.h"
#include "runtime/device.h"
#include "transform/convert_many.h"
#include "transform/transform.h"

namespace convprim {
namespace {

// A descriptor with its type and dims.
TensorDescriptor checked_shape(convprimDataType_t type, int rank, const int64_t* dims) {
  TensorDescriptor descriptor;
  descriptor.tensor.type = checked_enum<DataType>(type, CONVPRIM_DATA_INT32, "type");
  require(rank >= 3 && rank <= kRank, "rank is ", rank, ", but must be 3, 4 or 5: N, C and the spatial axes");
  non_null(dims, "dims");
  descriptor.rank = rank;
  int64_t elements = 1;
  for (int axis = 0; axis < rank; ++axis) {
    const int least = axis == 0 ? 0 : 1;
    require(dims[axis] >= least, "dims[", axis, "] is ", dims[axis], ", but must be at least ", least);
    if (dims[axis] > kMaxSize / elements) {
      fail(CONVPRIM_STATUS_BAD_PARAM, "dims are ", shape_text(dims, rank), ", which is more than 2^48 elements");
    }
    elements *= std::max<int64_t>(dims[axis], 1);
    descriptor.tensor.dims[descriptor.dim(axis)] = dims[axis];
  }
  return descriptor;
}

void set_strides(TensorDescriptor& descriptor, const int64_t* strides) {
  int64_t span = 1;
  for (int axis = 0; axis < descriptor.rank; ++axis) {
    const int64_t steps = descriptor.tensor.dims[descriptor.dim(axis)] - 1;
    descriptor.given_strides[axis] = strides[axis];
    if (steps < 1) continue;
    if (strides[axis] < 0) {
      fail(CONVPRIM_STATUS_NOT_SUPPORTED, "strides[", axis, "] is ", strides[axis],
           ", but negative strides are not supported");
    }
    require(strides[axis] <= (kMaxSize - span) / steps, "strides[", axis, "] is ", strides[axis],
            ", which spreads the tensor over more than 2^48 elements");
    span += steps * strides[axis];
    descriptor.tensor.strides[descriptor.dim(axis)] = strides[axis];
  }
}

}  // namespace

const TensorDescriptor& ready(const TensorDescriptor* descriptor, const char* name) {
  const DataType type = ready_of_any_type(descriptor, name).tensor.type;
  if (!is_real(type))
    fail(CONVPRIM_STATUS_NOT_SUPPORTED, name, " is ", type_name(type), ", but this call takes only the real types");
  return *descriptor;
}

TensorDescriptor with_spatial_sizes(const TensorDescriptor& like, const Axis (&axes)[kSpatialRank],
                                    int64_t Axis::*size) {
  TensorDescriptor result{like.rank, {like.tensor.type, {like.tensor.dims[kN], like.tensor.dims[kC]}}};
  for (int i = 0; i < kSpatialRank; ++i) result.tensor.dims[kD + i] = axes[i].*size;
  return result;
}

void write_dims(const TensorDescriptor& tensor, int64_t* dims) {
  for (int axis = 0; axis < tensor.rank; ++axis) dims[axis] = tensor.tensor.dims[tensor.dim(axis)];
}

void require_dims(const TensorDescriptor& tensor, const char* name, const TensorDescriptor& expected,
                  const char* source) {
  const int64_t* dims = tensor.tensor.dims;
  if (tensor.rank == expected.rank && std::equal(dims, dims + kRank, expected.tensor.dims)) return;
  fail(CONVPRIM_STATUS_BAD_PARAM, name, " is ", tensor.shape(), ", but ", source, " ", expected.shape());
}

void require_type(const TensorDescriptor& tensor, const char* name, const TensorDescriptor& data, const char* data_name,
                  bool float_allowed) {
  const DataType type = tensor.tensor.type, data_type = data.tensor.type;
  if (type == data_type || (float_allowed && type == DataType::kFloat && element_bytes(data_type) == 2)) return;
  fail(CONVPRIM_STATUS_NOT_SUPPORTED, name, " is ", type_name(type), ", but ", data_name, " is ", type_name(data_type),
       ", and that mix of types is not supported");
}

void require_bias(const TensorDescriptor& bias, const char* name, const TensorDescriptor& data, const char* data_name) {
  TensorDescriptor expected{data.rank};
  expected.tensor.dims[kC] = data.tensor.dims[kC];
  require_dims(bias, name, expected, "one value per channel is");
  require_type(bias, name, data, data_name, true);
}

}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimCreateTensorDescriptor(convprimTensorDescriptor_t* tensor) {
  return create_descriptor(tensor, "tensor");
}

convprimStatus_t convprimDestroyTensorDescriptor(convprimTensorDescriptor_t tensor) {
  return destroy_descriptor(tensor);
}

convprimStatus_t convprimSetTensorDescriptor(convprimTensorDescriptor_t tensor, convprimDataType_t type, int rank,
                                             const int64_t* dims, const int64_t* strides) {
  return guarded([&] {
    TensorDescriptor descriptor = checked_shape(type, rank, dims);
    set_strides(descriptor, &non_null(strides, "strides"));
    non_null(tensor, "tensor") = descriptor;
  });
}

convprimStatus_t convprimSetPackedTensorDescriptor(convprimTensorDescriptor_t tensor, convprimLayout_t layout,
                                                   convprimDataType_t type, int rank, const int64_t* dims) {
  return guarded([&] {
    const bool last = checked_enum<Layout>(layout, CONVPRIM_LAYOUT_NHWC, "layout") == Layout::kChannelsLast;
    TensorDescriptor descriptor = checked_shape(type, rank, dims);
    int64_t strides[kRank] = {}, stride = last ? dims[1] : 1;
    for (int axis = rank - 1; axis >= 2; --axis) {
      strides[axis] = stride;
      stride *= dims[axis];
    }
    strides[1] = last ? 1 : stride;
    strides[0] = last ? stride : stride * dims[1];
    set_strides(descriptor, strides);
    non_null(tensor, "tensor") = descriptor;
  });
}

convprimStatus_t convprimSetTensor4dDescriptor(convprimTensorDescriptor_t tensor, convprimLayout_t layout,
                                               convprimDataType_t type, int64_t n, int64_t c, int64_t h, int64_t w) {
  const int64_t dims[] = {n, c, h, w};
  return convprimSetPackedTensorDescriptor(tensor, layout, type, 4, dims);
}

convprimStatus_t convprimGetTensorDescriptor(convprimTensorDescriptor_t tensor, convprimDataType_t* type, int* rank,
                                             int64_t* dims, int64_t* strides) {
  return guarded([&] {
    const TensorDescriptor& descriptor = ready_of_any_type(tensor, "tensor");
    give(type, descriptor.tensor.type);
    give(rank, descriptor.rank);
    if (dims != nullptr) write_dims(descriptor, dims);
    if (strides != nullptr) std::copy_n(descriptor.given_strides, descriptor.rank, strides);
  });
}

convprimStatus_t convprimGetTensorSizeInBytes(convprimTensorDescriptor_t tensor, size_t* bytes) {
  return guarded([&] {
    const Tensor& described = ready_of_any_type(tensor, "tensor").tensor;
    non_null(bytes, "bytes") = size_t(described.span()) * element_bytes(described.type);
  });
}

convprimStatus_t convprimTransformTensor(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t xDesc,
                                         const void* x, double beta, convprimTensorDescriptor_t yDesc, void* y) {
  return guarded([&] {
    Context& context = context_of(handle);
    const DeviceScope scope(context);
    const TensorDescriptor &from = ready_of_any_type(xDesc, "xDesc"), &to = ready_of_any_type(yDesc, "yDesc");
    require_dims(to, "y", from, "x is");
    check_operands({{"x", from.tensor, x}}, {"y", to.tensor, y});
    if (is_real(from.tensor.type) && is_real(to.tensor.type))
      return convert(context, from.tensor, x, to.tensor, y, alpha, beta);
    quantized::convert(context, {from.tensor, x, from.quantization}, {to.tensor, y, to.quantization}, alpha, beta);
  });
}

convprimStatus_t convprimTransformTensors(convprimHandle_t handle, int count, const convprimTransform_t* transforms) {
  return guarded([&] {
    Context& context = context_of(handle);
    const DeviceScope scope(context);
    require(count >= 0, "count is ", count, ", but must be at least 0");
    if (count > 0) non_null(transforms, "transforms");
    std::vector<Conversion> conversions;
    for (int i = 0; i < count; ++i) {
      auto [xDesc, x, yDesc, y] = transforms[i];
      const TensorDescriptor &from = ready(xDesc, "xDesc"), &to = ready(yDesc, "yDesc");
      require_dims(to, "y", from, "x is");
      check_operands({{"x", from.tensor, x}}, {"y", to.tensor, y});
      conversions.push_back({{from.tensor, x}, {to.tensor, y}});
    }
#ifdef CONVPRIM_WITH_CUDA
    if (context.is_gpu()) return gpu::convert_many(context, conversions);
#endif
    for (const auto& [from, to] : conversions) convert(context, from.tensor, from.data, to.tensor, to.data);
  });
}

convprimStatus_t convprimAddBias(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t biasDesc,
                                 const void* bias, double beta, convprimTensorDescriptor_t yDesc, void* y) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const TensorDescriptor &from = ready(biasDesc, "biasDesc"), &to = ready(yDesc, "yDesc");
    require_bias(from, "bias", to, "y");
    check_operands({{"bias", from.tensor, bias}}, {"y", to.tensor, y});
    Tensor broadcast = from.tensor;  // its strides are already 0 on the axes that grow
    std::copy_n(to.tensor.dims, kRank, broadcast.dims);
    convert(context_of(handle), broadcast, bias, to.tensor, y, alpha, beta);
  });
}

convprimStatus_t convprimBiasBackward(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t dyDesc,
                                      const void* dy, double beta, convprimTensorDescriptor_t dbiasDesc, void* dbias) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const TensorDescriptor &from = ready(dyDesc, "dyDesc"), &to = ready(dbiasDesc, "dbiasDesc");
    require_bias(to, "dbias", from, "dy");
    check_operands({{"dy", from.tensor, dy}}, {"dbias", to.tensor, dbias});
    bias_backward(context_of(handle), from.tensor, dy, to.tensor, dbias, alpha, beta);
  });
}
