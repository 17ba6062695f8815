// What the opaque pointers of the C API point to.
#pragma once
#include <memory>
#include <optional>

#include "api/checks.h"
#include "core/activation.h"
#include "core/norm.h"
#include "core/problem.h"
#include "core/quantization.h"
#include "runtime/context.h"

namespace convprim {

// A sliding window as the caller gave it: the first `rank` entries count.
struct Window {
  int rank = 0;
  int64_t pad_before[kSpatialRank] = {}, pad_after[kSpatialRank] = {};
  int64_t stride[kSpatialRank] = {}, dilation[kSpatialRank] = {};

  static Window checked(int rank, const int64_t* pad_before, const int64_t* pad_after, const int64_t* stride,
                        const int64_t* dilation);
  void get(int* rank_out, int64_t* pad_before_out, int64_t* pad_after_out, int64_t* stride_out,
           int64_t* dilation_out) const;
  // The caller's axis `i` with all but its sizes. `name` is what has the taps.
  Axis axis(int i, int64_t taps, const char* name) const;
  // The same over an input, with the number of outputs.
  Axis slide(int i, int64_t input, int64_t taps, bool ceil_mode, const char* name) const;
};

}  // namespace convprim

struct convprimHandle {
  std::unique_ptr<convprim::Context> context;
};

struct convprimTensorDescriptor {
  int rank = 0;
  convprim::Tensor tensor;
  int64_t given_strides[convprim::kRank] = {};  // for the getter: `tensor` has 0 on an axis of size 1
  convprim::Quantization quantization;

  bool is_set() const { return rank > 0; }
  // Where the caller's axis lies among the tensor's five.
  int dim(int axis) const { return axis < 2 ? axis : axis + convprim::kRank - rank; }
  std::string shape() const { return convprim::shape_text(tensor, rank); }
};

struct convprimConvolutionDescriptor {
  convprim::Window window;
  int64_t groups = 1;
  convprim::Math math = convprim::Math::kDefault;
  bool flipped = false;
  std::string kernel;

  bool is_set() const { return window.rank > 0; }
};

struct convprimPoolingDescriptor {
  convprim::Window window;
  convprim::PoolingMode mode = convprim::PoolingMode::kMax;
  int64_t taps[convprim::kSpatialRank] = {};
  bool ceil_mode = false;

  bool is_set() const { return window.rank > 0; }
};

struct convprimActivationDescriptor {
  std::optional<convprim::Activation<double>> activation;

  bool is_set() const { return activation.has_value(); }
};

struct convprimNormDescriptor {
  std::optional<convprim::Norm> norm;

  bool is_set() const { return norm.has_value(); }
};

namespace convprim {

using TensorDescriptor = convprimTensorDescriptor;

// Only the calls that ask for ready_of_any_type take tensors that are not real.
const TensorDescriptor& ready(const TensorDescriptor* descriptor, const char* name);
inline const TensorDescriptor& ready_of_any_type(const TensorDescriptor* descriptor, const char* name) {
  return ready<TensorDescriptor>(descriptor, name);
}

inline Context& context_of(convprimHandle_t handle) { return *non_null(handle, "handle").context; }

template <class Descriptor>
convprimStatus_t create_descriptor(Descriptor** descriptor, const char* name) {
  return guarded([&] {
    non_null(descriptor, name);
    *descriptor = new Descriptor();
  });
}

// Like free, it accepts null.
template <class Descriptor>
convprimStatus_t destroy_descriptor(Descriptor* descriptor) {
  delete descriptor;
  return CONVPRIM_STATUS_SUCCESS;
}

// The dims alone, with no strides.
TensorDescriptor with_spatial_sizes(const TensorDescriptor& like, const Axis (&axes)[kSpatialRank],
                                    int64_t Axis::*size);
void write_dims(const TensorDescriptor& tensor, int64_t* dims);

// `source` says where the expected dims come from, and ends where they would follow: "the convolution gives".
void require_dims(const TensorDescriptor& tensor, const char* name, const TensorDescriptor& expected,
                  const char* source);
// With `float_allowed`, a float tensor may go with 16-bit data.
void require_type(const TensorDescriptor& tensor, const char* name, const TensorDescriptor& data, const char* data_name,
                  bool float_allowed = false);
// A bias for `data`: its rank and channels, size 1 elsewhere, and its type or float.
void require_bias(const TensorDescriptor& bias, const char* name, const TensorDescriptor& data, const char* data_name);

Pooling pooling_over(const convprimPoolingDescriptor& pool, const TensorDescriptor& x, const char* x_name);
// The forward pass takes 8-bit tensors too. The second checks the pointers, and runs it.
const TensorDescriptor& ready_to_pool(const TensorDescriptor* x);
void pool_checked(Context& context, const Pooling& pooling, double alpha, const TensorDescriptor& from, const void* x,
                  double beta, const TensorDescriptor& to, void* y);

}  // namespace convprim
