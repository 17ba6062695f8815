// Integer arithmetic that plans and kernels share.
#pragma once
#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#define DEVICE __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

namespace convprim {

// For a >= 0 and b > 0.
template <class A, class B>
HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}
template <class A, class B>
HOST_DEVICE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}
// Rounds toward minus infinity, for b > 0.
template <class T>
HOST_DEVICE constexpr T floor_div(T a, T b) {
  return a >= 0 ? a / b : (a - b + 1) / b;
}

// The first power of two that reaches `least` or `most`.
constexpr int power_of_two_from(int64_t least, int most) {
  int power = 1;
  while (power < least && power < most) power *= 2;
  return power;
}

// Takes the lowest digit off a mixed-radix number, as Divisor::peel does with no preparation.
template <class T, class Radix>
HOST_DEVICE T peel(T& number, Radix radix) {
  const T rest = number / T(radix), digit = number - rest * T(radix);
  number = rest;
  return digit;
}

// Division of a number in [0, 2^31) by a multiplication. The divisor lies in [1, 2^31).
struct Divisor {
  int value = 1;
  uint32_t magic = 1, shift = 0;

  Divisor() = default;
  HOST_DEVICE explicit Divisor(int64_t divisor) : value(int(divisor)) {
    while ((int64_t(1) << shift) < divisor) ++shift;
    magic = uint32_t((((uint64_t(1) << shift) - divisor) << 32) / divisor + 1);
  }
  HOST_DEVICE int quotient(int n) const { return int((uint32_t(uint64_t(uint32_t(n)) * magic >> 32) + n) >> shift); }
  // Takes the lowest digit off a mixed-radix number: returns n % value and leaves n / value in n.
  HOST_DEVICE int peel(int& n) const {
    const int rest = quotient(n), digit = n - rest * value;
    n = rest;
    return digit;
  }
};

}  // namespace convprim
