// Elements of any type as numbers, and numbers as elements, on either device.
#pragma once
#include <cmath>

#include "core/quantization.h"

namespace convprim {

// fp8 e4m3: it has no infinity, and one NaN of each sign. It rounds to nearest even, and saturates at kLargest.
struct Float8 {
  static constexpr float kLargest = 448;
  uint8_t bits;

  Float8() = default;
  HOST_DEVICE explicit Float8(float value) {
    const uint32_t word = bit_cast<uint32_t>(value), size = word & 0x7fffffff;
    // Floats next to 2^14 lie as far apart as the subnormal numbers, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0x1p14F) - 0x46800000;
    const uint32_t normal = (size - (120U << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
    const uint32_t finite = size < (121U << 23) ? subnormal : normal < 0x7e ? normal : 0x7e;
    bits = uint8_t(size > 0x7f800000 ? 0x7f : finite | (word >> 24 & 0x80));
  }
  HOST_DEVICE explicit operator float() const {
    const uint32_t size = bits & 0x7f;
    const auto subnormal = bit_cast<uint32_t>(float(int(size)) * 0x1p-9F);
    const uint32_t normal = size == 0x7f ? 0x7fc00000 : (size << 20) + (120U << 23);
    return bit_cast<float>((size < 8 ? subnormal : normal) | uint32_t(bits & 0x80) << 24);
  }
};

namespace quantized {

// The least value of an 8-bit integer type. The greatest is 255 more.
HOST_DEVICE constexpr int lowest(DataType type) { return type == DataType::kInt8 ? -128 : 0; }
HOST_DEVICE constexpr bool is_byte_integer(DataType type) {
  return type == DataType::kInt8 || type == DataType::kUint8;
}

// Rounds to nearest even, adds the zero point and saturates. NaN counts as 0.
HOST_DEVICE int to_integer(float value, int least, int zero_point) {
  constexpr float kRounder = 0x1.8p23F;  // the floats next to it are the integers
  const auto low = float(least - zero_point), high = low + 255;
  const float bounded = value > high ? high : value >= low ? value : value < low ? low : 0;
  return bit_cast<int>(bounded + kRounder) - bit_cast<int>(kRounder) + zero_point;
}

// Neighbouring elements, aligned to their size or to 16 bytes.
template <class T, int kLanes>
struct alignas(kLanes * sizeof(T) < 16 ? kLanes * sizeof(T) : 16) Lanes {
  T at[kLanes];
};

// Calls function(T{}) with the C++ type of any `type`.
template <class Function>
HOST_DEVICE void with_any_type(DataType type, const Function& function) {
  switch (type) {
    case DataType::kFloat:
      return function(float{});
    case DataType::kDouble:
      return function(double{});
    case DataType::kHalf:
      return function(Half{});
    case DataType::kBfloat16:
      return function(Bfloat16{});
    case DataType::kInt8:
      return function(int8_t{});
    case DataType::kUint8:
      return function(uint8_t{});
    case DataType::kFloat8:
      return function(Float8{});
    case DataType::kInt32:
      return function(int32_t{});
  }
}

template <class Real, int kLanes>
HOST_DEVICE void read(DataType type, const void* data, int64_t offset, Real (&values)[kLanes]) {
  with_any_type(type, [&](auto zero) {
    using T = decltype(zero);
    using Exact = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
    const auto lanes = *reinterpret_cast<const Lanes<T, kLanes>*>(static_cast<const T*>(data) + offset);
    for (int i = 0; i < kLanes; ++i) values[i] = Real(Exact(lanes.at[i]));
  });
}

template <class Real>
HOST_DEVICE Real read(DataType type, const void* data, int64_t offset) {
  Real values[1] = {};
  read(type, data, offset, values);
  return values[0];
}

// `value` is in units of the tensor's scale.
template <class T, class Real>
HOST_DEVICE T to_element(Real value, int zero_point) {
  if constexpr (std::is_same_v<T, int32_t>) {
    const double whole = std::rint(double(value));
    return whole > INT32_MAX ? INT32_MAX : whole >= INT32_MIN ? int32_t(whole) : whole < INT32_MIN ? INT32_MIN : 0;
  } else if constexpr (std::is_integral_v<T>) {
    return T(to_integer(float(value), std::is_signed_v<T> ? -128 : 0, zero_point));
  } else {
    return T(Accumulator<T>(value));
  }
}

template <class Real, int kLanes>
HOST_DEVICE void write(DataType type, void* data, int64_t offset, const Real (&values)[kLanes], int zero_point) {
  with_any_type(type, [&](auto zero) {
    using T = decltype(zero);
    Lanes<T, kLanes> lanes;
    for (int i = 0; i < kLanes; ++i) lanes.at[i] = to_element<T>(values[i], zero_point);
    *reinterpret_cast<Lanes<T, kLanes>*>(static_cast<T*>(data) + offset) = lanes;
  });
}

}  // namespace quantized
}  // namespace convprim
