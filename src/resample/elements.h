// What each pass of resample.h does at one place, for both devices. A place is kLanes neighbours along the axis
// `along`. With more than one lane, every tensor of the data's shape is contiguous and aligned there.
#pragma once
#include "core/activation_gradient.h"
#include "resample/resample.h"
#ifdef __CUDACC__
#include "gpu/quick_activation.cuh"
#include "transform/pack.cuh"
#define CONVPRIM_UNROLL _Pragma("unroll")
#define CONVPRIM_ELEMENT DEVICE
#else
#define CONVPRIM_UNROLL
#define CONVPRIM_ELEMENT inline
#endif

namespace convprim {

using Place = int64_t[kRank];

CONVPRIM_ELEMENT int64_t offset_at(const Tensor& tensor, const Place& at) {
  return tensor.offset(at[kN], at[kC], at[kD], at[kH], at[kW]);
}

template <class T, int kLanes>
struct Lanes {
  using Real = Accumulator<T>;
  Real at[kLanes];

  static CONVPRIM_ELEMENT Lanes load(const void* data, int64_t offset) {
    const T* const from = static_cast<const T*>(data) + offset;
    Lanes lanes;
    if constexpr (kLanes == 1) lanes.at[0] = Real(*from);
#ifdef __CUDACC__
    if constexpr (kLanes > 1) {
      const auto pack = gpu::Pack<T, kLanes>::load(from);
      CONVPRIM_UNROLL
      for (int i = 0; i < kLanes; ++i) lanes.at[i] = pack[i];
    }
#endif
    return lanes;
  }

  CONVPRIM_ELEMENT void store(void* data, int64_t offset) const {
    if constexpr (kLanes == 1) static_cast<T*>(data)[offset] = T(at[0]);
#ifdef __CUDACC__
    if constexpr (kLanes > 1) gpu::Pack<T, kLanes>::rounded(at).store(static_cast<T*>(data) + offset);
#endif
  }

  // at[i] = function(at[i], i)
  template <class Function>
  CONVPRIM_ELEMENT void update(const Function& function) {
    CONVPRIM_UNROLL
    for (int i = 0; i < kLanes; ++i) at[i] = function(at[i], i);
  }
  CONVPRIM_ELEMENT void add(double factor, const Lanes& other) {
    update([&](Real value, int i) { return value + Real(factor) * other.at[i]; });
  }
};

// activation(value), or value * activation'(x)
template <class T, class Real>
CONVPRIM_ELEMENT Real activate_or_differentiate(const Activation<Real>& activation, bool differentiates, Real value,
                                                Real x) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 2) {
    return differentiates ? gradient_quickly(activation, value, x) : activate_quickly(activation, value);
  } else
#endif
    return differentiates ? gradient(activation, value, x) : activation(value);
}

template <class T, int kLanes>
CONVPRIM_ELEMENT void visit(const Pointwise& pass, const Place& at, int along) {
  using Real = Accumulator<T>;
  using Values = Lanes<T, kLanes>;
  auto read = [&](const Input& input) {
    return input.data != nullptr ? Values::load(input.data, offset_at(input.tensor, at)) : Values{};
  };
  Place source = {at[kN], at[kC]};
  CONVPRIM_UNROLL
  for (int i = 0; i < kSpatialRank; ++i) {
    const AxisMap& map = pass.resampling.axes[i];
    source[kD + i] = map.is_identity() ? at[kD + i] : map.source(at[kD + i], pass.in.tensor.dims[kD + i]);
  }
  Values values = Values::load(pass.in.data, offset_at(pass.in.tensor, source));
  const Values residual = read(pass.residual), saved = read(pass.saved);

  auto apply = [&](const Input& term, auto combine) {
    if (term.data == nullptr) return;
    const int64_t first = term.tensor.offset(at[kN], at[kC], 0, 0, 0), step = along == kC ? term.tensor.strides[kC] : 0;
    auto from = [&](const auto* data) {
      values.update([&](Real value, int i) { return combine(value, Real(data[first + i * step])); });
    };
    term.tensor.type == kDataType<T> ? from(static_cast<const T*>(term.data))
                                     : from(static_cast<const Real*>(term.data));
  };
  apply(pass.scale, [](Real value, Real scale) { return value * scale; });
  apply(pass.shift, [](Real value, Real shift) { return value + shift; });
  if (pass.residual.data != nullptr && !pass.residual_is_late) values.add(pass.beta, residual);
  if (pass.preactivation.data != nullptr)
    values.store(pass.preactivation.data, offset_at(pass.preactivation.tensor, at));

  with_constant_mode(
      Activation<Real>{pass.activation.mode, Real(pass.activation.parameter)}, [&](const Activation<Real>& known) {
        if (pass.saved.data != nullptr) {
          values.update(
              [&](Real value, int i) { return activate_or_differentiate<T>(known, true, value, saved.at[i]); });
        } else {
          values.update(
              [&](Real value, int /*i*/) { return activate_or_differentiate<T>(known, false, value, value); });
        }
      });
  if (pass.residual.data != nullptr && pass.residual_is_late) values.add(pass.beta, residual);

  const int64_t offset = offset_at(pass.out.tensor, at);
  values.update([&](Real value, int /*i*/) { return Real(pass.out.alpha) * value; });
  if (pass.out.beta != 0) values.add(pass.out.beta, Values::load(pass.out.data, offset));
  values.store(pass.out.data, offset);
}

// Lanes run along the channels.
template <class T, int kLanes>
CONVPRIM_ELEMENT void visit(const CopySum& pass, const Place& at, int /*along*/) {
  using Real = Accumulator<T>;
  using Values = Lanes<T, kLanes>;
  const Tensor& large = pass.large.tensor;
  auto for_each_copy = [&](int axis, int64_t offset, auto body) {
    const AxisMap& map = pass.resampling.axes[axis];
    for (int region = 0; region < (map.pad_before + map.pad_after > 0 ? AxisMap::kRegions : 1); ++region) {
      const auto range = map.copies(at[kD + axis], pass.small.dims[kD + axis], region);
      for (int64_t i = range.begin; i < range.end; ++i) body(offset + i * large.strides[kD + axis]);
    }
  };
  // Each row has a sum of its own, which keeps the error of large factors small.
  Values sums{};
  for_each_copy(0, large.offset(at[kN], at[kC], 0, 0, 0), [&](int64_t plane) {
    for_each_copy(1, plane, [&](int64_t row) {
      Values row_sums{};
      for_each_copy(2, row, [&](int64_t offset) { row_sums.add(1, Values::load(pass.large.data, offset)); });
      sums.add(1, row_sums);
    });
  });
  const int64_t offset = offset_at(pass.small, at);
  const Epilogue<Real> epilogue = pass.epilogue.as<Real>();
  if (epilogue.only_scales()) {
    sums.update([&](Real sum, int /*i*/) { return epilogue.alpha * sum; });
  } else {
    sums.update([&](Real sum, int i) { return Real(epilogue.template finish<T>(sum, offset + i, at[kC] + i)); });
  }
  sums.store(pass.data, offset);
}

// The places of a pass, as a tensor's dims. Its strides give the best order to visit them in.
inline Tensor places_of(const Pointwise& pass) { return pass.out.tensor; }
inline Tensor places_of(const CopySum& pass) { return pass.small; }

// The axes from the innermost out.
struct Order {
  int dims[kRank];

  explicit Order(const Tensor& places) : dims{kW, kH, kD, kC, kN} {
    if (places.pixels() == 1 || (places.dims[kC] > 1 && places.nearest_layout() == Layout::kChannelsLast))
      *this = Order(kC, kW, kH, kD);
  }

 private:
  Order(int first, int second, int third, int fourth) : dims{first, second, third, fourth, kN} {}
};

}  // namespace convprim
