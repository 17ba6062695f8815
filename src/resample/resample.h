// The passes over memory that stand in for the parts of a fused call which its kernel does not take on, and nearest
// upsampling. They run on the context's device, on any strides, and need no workspace. Tensors may be empty.
#pragma once
#include "core/epilogue.h"
#include "core/resampling.h"
#include "runtime/context.h"
#include "transform/operands.h"

namespace convprim {

//   u   = scale * resample(in) + shift (+ beta * residual)
//   out = activation(u), or u * activation'(saved)  (+ beta * residual, if it is late)
//
// A part with null data is left out. The scale and shift have the data's type or float. Without resampling, either
// output may be any input of its strides.
struct Pointwise {
  Input in;
  Output out;
  Resampling resampling;
  Input scale, shift, residual, saved;
  Output preactivation;  // gets u, whatever its alpha and beta
  double beta = 0;
  bool residual_is_late = false;
  Activation<double> activation;
};
void pointwise(Context& context, const Pointwise& pass);

// The adjoint of resampling: an element of `small` is the sum of its copies in `large`, through the epilogue.
struct CopySum {
  Input large;
  Tensor small;
  void* data = nullptr;
  Resampling resampling;
  Epilogue<double> epilogue;
};
void sum_copies(Context& context, const CopySum& pass);

// Upsampling by f and then R taps is a transposed convolution of stride f with R + f - 1 taps, each the sum of those
// of the R that meet one element of the small image. `merged` is that filter: the channels, then the filters of a
// group.
struct TapSum {
  Tensor filter, merged;
  void *filter_data = nullptr, *merged_data = nullptr;
  int64_t groups = 1;
  // The adjoint takes a gradient in the type of its sums from `merged` to `filter`, through the epilogue.
  bool is_adjoint = false;
  Epilogue<double> epilogue;

  HOST_DEVICE const Tensor& from() const { return is_adjoint ? merged : filter; }
  HOST_DEVICE const Tensor& to() const { return is_adjoint ? filter : merged; }

  // Calls visit(offset) for the taps of from() that one tap of to() sums. Along each axis, in both directions, tap i
  // sums those from R - 1 - i on, as many as the factor.
  template <class Visit>
  HOST_DEVICE void for_each_term(const int (&tap)[kSpatialRank], const Visit& visit) const {
    int first[kSpatialRank], end[kSpatialRank];
    for (int axis = 0; axis < kSpatialRank; ++axis) {
      const int dim = kD + axis, start = int(filter.dims[dim]) - 1 - tap[axis],
                stop = int(merged.dims[dim]) - tap[axis];
      first[axis] = start > 0 ? start : 0;
      end[axis] = stop < from().dims[dim] ? stop : int(from().dims[dim]);
    }
    for (int d = first[0]; d < end[0]; ++d)
      for (int h = first[1]; h < end[1]; ++h)
        for (int w = first[2]; w < end[2]; ++w) visit(from().offset(0, 0, d, h, w));
  }
};
void sum_taps(Context& context, const TapSum& pass);

namespace gpu {
void pointwise(Context& context, const Pointwise& pass);
void sum_copies(Context& context, const CopySum& pass);
void sum_taps(Context& context, const TapSum& pass);
}  // namespace gpu

}  // namespace convprim
