// Short Fourier transforms in registers, for scalars on the GPU and for vectors on the host.
#pragma once
#include <numeric>
#include <utility>

#include "core/arithmetic.h"

#ifdef __CUDACC__
#define BUTTERFLY_INLINE HOST_DEVICE
#else
#define BUTTERFLY_INLINE [[gnu::always_inline]] inline
#endif

namespace convprim::fft {

constexpr double kPi = 3.14159265358979323846;

// V is a real number or a vector of them.
template <class V>
struct alignas(2 * sizeof(V)) Complex {
  V re, im;
};

template <class V>
BUTTERFLY_INLINE Complex<V> operator+(const Complex<V>& a, const Complex<V>& b) {
  return {a.re + b.re, a.im + b.im};
}
template <class V>
BUTTERFLY_INLINE Complex<V> operator-(const Complex<V>& a, const Complex<V>& b) {
  return {a.re - b.re, a.im - b.im};
}
template <class V, class W>
BUTTERFLY_INLINE Complex<V> operator*(const Complex<V>& a, const Complex<W>& b) {
  return {a.re * b.re - a.im * b.im, a.im * b.re + a.re * b.im};
}
template <class V, class W>
BUTTERFLY_INLINE Complex<V> times_conjugate(const Complex<V>& a, const Complex<W>& b) {
  return {a.re * b.re + a.im * b.im, a.im * b.re - a.re * b.im};
}
template <class V, class W>
BUTTERFLY_INLINE void add_times_conjugate(Complex<V>& sum, const Complex<V>& a, const Complex<W>& b) {
  sum = {sum.re + a.re * b.re + a.im * b.im, sum.im + a.im * b.re - a.re * b.im};
}

// exp(2 pi i * numerator / denominator) by its series, which a constant expression can sum.
constexpr Complex<double> root_of_unity(int numerator, int denominator) {
  constexpr int kTerms = 32;  // pi^32 / 32! is below double's rounding
  const int reduced = (numerator % denominator + denominator) % denominator;
  const double angle = 2 * kPi * (2 * reduced > denominator ? reduced - denominator : reduced) / denominator;
  Complex<double> sum{1, 0};
  for (int term = kTerms; term > 0; --term) sum = {1 - sum.im * angle / term, sum.re * angle / term};
  return sum;
}

// a * exp(2 pi i * kNumerator / kDenominator)
template <class Real, int kNumerator, int kDenominator, class V>
BUTTERFLY_INLINE Complex<V> rotate(const Complex<V>& a) {
  if constexpr (4 * kNumerator % kDenominator == 0) {
    constexpr int kQuarters = (4 * kNumerator / kDenominator % 4 + 4) % 4;
    if constexpr (kQuarters == 0) return a;
    if constexpr (kQuarters == 1) return {-a.im, a.re};
    if constexpr (kQuarters == 2) return {-a.re, -a.im};
    if constexpr (kQuarters == 3) return {a.im, -a.re};
  } else {
    constexpr auto kRoot = root_of_unity(kNumerator, kDenominator);
    return a * Complex<Real>{Real(kRoot.re), Real(kRoot.im)};
  }
}

template <class Body, int... kIndex>
BUTTERFLY_INLINE void unrolled_over(const Body& body, std::integer_sequence<int, kIndex...> /*indices*/) {
  (body(std::integral_constant<int, kIndex>{}), ...);
}
// Calls body(index) for each index in [0, kCount), which the body can use as a constant: `decltype(index)::value`.
template <int kCount, class Body>
BUTTERFLY_INLINE void unrolled(const Body& body) {
  unrolled_over(body, std::make_integer_sequence<int, kCount>{});
}

// The length of the first of the two transforms that make up one of `length`; `length` itself if that is prime.
constexpr int first_factor(int length) {
  if (length % 4 == 0 && length > 4) return 4;
  int factor = 2;
  while (length % factor != 0) ++factor;
  return factor;
}

// x[k] = the sum over n of x[n] * exp(kSign * 2 pi i * n * k / kLength), both in natural order.
template <class Real, int kSign, int kLength, class V>
BUTTERFLY_INLINE void butterfly(Complex<V> (&x)[kLength]) {
  constexpr int kP = first_factor(kLength), kQ = kLength / kP;
  if constexpr (kLength == 2) {
    const Complex<V> difference = x[0] - x[1];
    x[0] = x[0] + x[1];
    x[1] = difference;
  } else if constexpr (kQ == 1) {
    // Inputs n and -n share a cosine and have opposite sines, and so do outputs k and -k.
    constexpr int kPairs = kLength / 2;
    const Complex<V> first = x[0];
    Complex<V> sums[kPairs], differences[kPairs];
    unrolled<kPairs>([&](auto n) {
      sums[n] = x[n + 1] + x[kLength - 1 - n];
      differences[n] = x[n + 1] - x[kLength - 1 - n];
      x[0] = x[0] + sums[n];
    });
    unrolled<kPairs>([&](auto k) {
      Complex<V> even = first, odd{};
      unrolled<kPairs>([&](auto n) {
        constexpr auto kRoot = root_of_unity(kSign * (decltype(n)::value + 1) * (decltype(k)::value + 1), kLength);
        constexpr auto kCosine = Real(kRoot.re), kSine = Real(kRoot.im);
        even = even + Complex<V>{sums[n].re * kCosine, sums[n].im * kCosine};
        const Complex<V> term{differences[n].im * -kSine, differences[n].re * kSine};
        odd = n == 0 ? term : odd + term;
      });
      x[k + 1] = even + odd;
      x[kLength - 1 - k] = even - odd;
    });
  } else {
    // With coprime factors, numbering the points by their residues leaves no twiddle factors.
    constexpr bool kCoprime = std::gcd(kP, kQ) == 1;
    Complex<V> rows[kP][kQ];
    unrolled<kQ>([&](auto q) {
      Complex<V> column[kP];
      unrolled<kP>([&](auto p) { column[p] = x[(p * kQ + q * (kCoprime ? kP : 1)) % kLength]; });
      butterfly<Real, kSign>(column);
      unrolled<kP>([&](auto p) {
        constexpr int kTurns = kCoprime ? 0 : kSign * decltype(p)::value * decltype(q)::value;
        rows[p][q] = rotate<Real, kTurns, kLength>(column[p]);
      });
    });
    unrolled<kP>([&](auto p) { butterfly<Real, kSign>(rows[p]); });
    unrolled<kLength>([&](auto k) { x[k] = rows[k % kP][kCoprime ? k % kQ : k / kP]; });
  }
}

constexpr int kForward = -1, kInverse = 1;

}  // namespace convprim::fft
