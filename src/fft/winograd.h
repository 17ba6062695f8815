// The transforms of Winograd's F(4, 3), which gives four outputs of a three-tap filter from six products.
//
// The signal and the filter are evaluated as polynomials at 0, at plus and minus kNear and kFar, and at infinity. These
// points are exact in binary, and round less than the usual 1 and 2.
#pragma once
#include "cpu/vector.h"

namespace convprim::fft::winograd {

constexpr int kTaps = 3, kOutputs = 4, kPoints = 6;  // along one axis
constexpr float kNear = 0.625F, kFar = 1.5F, kNear2 = kNear * kNear, kFar2 = kFar * kFar;

struct Signal {
  static constexpr int kFrom = kPoints, kTo = kPoints;

  template <class V>
  VECTOR_INLINE static void apply(const V (&d)[kFrom], V (&v)[kTo]) {
    const V near_even = d[4] - kFar2 * d[2], near_odd = d[3] - kFar2 * d[1];
    const V far_even = d[4] - kNear2 * d[2], far_odd = d[3] - kNear2 * d[1];
    v[0] = kNear2 * kFar2 * d[0] + (near_even - kNear2 * d[2]);
    v[1] = near_even + kNear * near_odd;
    v[2] = near_even - kNear * near_odd;
    v[3] = far_even + kFar * far_odd;
    v[4] = far_even - kFar * far_odd;
    v[5] = d[5] - (kFar2 * far_odd + kNear2 * d[3]);
  }
};

// It also divides by the denominators of the interpolation.
struct Filter {
  static constexpr int kFrom = kTaps, kTo = kPoints;

  template <class V>
  VECTOR_INLINE static void apply(const V (&g)[kFrom], V (&u)[kTo]) {
    constexpr float kNearScale = 1 / (2 * kNear2 * (kNear2 - kFar2)), kFarScale = 1 / (2 * kFar2 * (kFar2 - kNear2));
    const V near_even = kNearScale * g[0] + kNearScale * kNear2 * g[2];
    const V far_even = kFarScale * g[0] + kFarScale * kFar2 * g[2];
    u[0] = 1 / (kNear2 * kFar2) * g[0];
    u[1] = near_even + kNearScale * kNear * g[1];
    u[2] = near_even - kNearScale * kNear * g[1];
    u[3] = far_even + kFarScale * kFar * g[1];
    u[4] = far_even - kFarScale * kFar * g[1];
    u[5] = g[2];
  }
};

struct Result {
  static constexpr int kFrom = kPoints, kTo = kOutputs;

  template <class V>
  VECTOR_INLINE static void apply(const V (&m)[kFrom], V (&y)[kTo]) {
    const V near_even = m[1] + m[2], near_odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
    y[0] = m[0] + near_even + far_even;
    y[1] = kNear * near_odd + kFar * far_odd;
    y[2] = kNear2 * near_even + kFar2 * far_even;
    y[3] = m[5] + kNear * kNear2 * near_odd + kFar * kFar2 * far_odd;
  }
};

// Applies a transform along both axes of a square of vectors, which `from` gives and `to` takes in row-major order.
template <class Transform, class V, class From, class To>
VECTOR_INLINE void transform_square(From& from, To& to) {
  V rows[Transform::kFrom][Transform::kTo];
#pragma GCC unroll 6
  for (int row = 0; row < Transform::kFrom; ++row) {
    V line[Transform::kFrom];
#pragma GCC unroll 6
    for (int column = 0; column < Transform::kFrom; ++column) from(row, column, line[column]);
    Transform::apply(line, rows[row]);
  }
#pragma GCC unroll 6
  for (int column = 0; column < Transform::kTo; ++column) {
    V line[Transform::kFrom], results[Transform::kTo];
#pragma GCC unroll 6
    for (int row = 0; row < Transform::kFrom; ++row) line[row] = rows[row][column];
    Transform::apply(line, results);
#pragma GCC unroll 6
    for (int row = 0; row < Transform::kTo; ++row) to(row, column, results[row]);
  }
}

}  // namespace convprim::fft::winograd
