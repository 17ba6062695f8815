// The element types, and the conversions of the 16-bit ones on the host and on the GPU. Choices among them are switches
// without a default, so that the compiler names each one which a new type must join.
#pragma once
#include <cstring>
#include <exception>
#include <type_traits>

#include "core/arithmetic.h"

namespace convprim {

// The first four are the real types, which every operation takes. quantized/elements.h converts the others.
enum class DataType { kFloat, kDouble, kHalf, kBfloat16, kInt8, kUint8, kFloat8, kInt32 };

HOST_DEVICE constexpr bool is_real(DataType type) { return type <= DataType::kBfloat16; }

constexpr int kOctet = 8;  // the 16-bit elements in a vector of 16 bytes

HOST_DEVICE constexpr int element_bytes(DataType type) {
  switch (type) {
    case DataType::kDouble:
      return 8;
    case DataType::kFloat:
    case DataType::kInt32:
      return 4;
    case DataType::kInt8:
    case DataType::kUint8:
    case DataType::kFloat8:
      return 1;
    case DataType::kHalf:
    case DataType::kBfloat16:
      break;
  }
  return 2;
}
constexpr const char* type_name(DataType type) {
  constexpr const char* kNames[] = {"float", "double", "half", "bfloat16", "int8", "uint8", "fp8", "int32"};
  return kNames[int(type)];
}

template <class To, class From>
HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// Both 16-bit types round to nearest even. Their host conversions are selects, not branches, so that loops vectorise.
struct Bfloat16 {
  uint16_t bits;

  Bfloat16() = default;
  HOST_DEVICE explicit Bfloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto word = bit_cast<uint32_t>(value);
    const bool nan = (word & 0x7fffffff) > 0x7f800000;
    bits = uint16_t((nan ? word | 0x400000 : word + 0x7fff + (word >> 16 & 1)) >> 16);
#endif
  }
  HOST_DEVICE explicit operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

struct Half {
  uint16_t bits;

  Half() = default;
  HOST_DEVICE explicit Half(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t word = bit_cast<uint32_t>(value), size = word & 0x7fffffff;
    // Floats next to 0.5 lie as far apart as subnormal halves, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5F) - 0x3f000000;
    const uint32_t normal = (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t finite = size < (113U << 23) ? subnormal : normal, other = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = uint16_t((size < (143U << 23) ? finite : other) | (word >> 16 & 0x8000));
#endif
  }
  HOST_DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const uint32_t size = bits & 0x7fff;
    const auto subnormal = bit_cast<uint32_t>(float(int(size)) * 0x1p-24F);
    const uint32_t normal = (size << 13) + (size < 0x7c00 ? 112U << 23 : 224U << 23);
    return bit_cast<float>((size < 0x400 ? subnormal : normal) | uint32_t(bits & 0x8000) << 16);
#endif
  }
};

// The type in which sums of elements are kept.
HOST_DEVICE constexpr DataType sum_type(DataType type) {
  return type == DataType::kDouble ? DataType::kDouble : DataType::kFloat;
}
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr DataType data_type_of() {
  if constexpr (std::is_same_v<T, float>) {
    return DataType::kFloat;
  } else if constexpr (std::is_same_v<T, double>) {
    return DataType::kDouble;
  } else if constexpr (std::is_same_v<T, Half>) {
    return DataType::kHalf;
  } else {
    static_assert(std::is_same_v<T, Bfloat16>);
    return DataType::kBfloat16;
  }
}
template <class T>
constexpr DataType kDataType = data_type_of<T>();

struct NoRealType : std::exception {
  const char* what() const noexcept override { return "a quantized tensor reached code for real types"; }
};

// Calls function(T{}) with the C++ type of a real `type`.
template <class Function>
auto with_type(DataType type, Function&& function) {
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
    case DataType::kUint8:
    case DataType::kFloat8:
    case DataType::kInt32:
      break;
  }
  throw NoRealType();
}

}  // namespace convprim
