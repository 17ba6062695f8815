// pool(epilogue(convolution)) with no workspace: each pooled element computes the outputs in its own window. Slow, but
// it takes every problem, so a fused call always has a kernel.
#pragma once
#include "core/call.h"
#include "relu_pool/window.h"
#include "transform/coordinates.h"

namespace convprim::direct {

struct Pooled {
  Problem problem;
  FusedPooling fused;
  Coordinates coordinates;  // of the pooled tensor

  Pooled(const Problem& problem, const FusedPooling& fused)
      : problem(problem), fused(fused), coordinates(fused.pooled) {}

  // In double, which meets the bound on errors at any length.
  template <class T>
  HOST_DEVICE double convolve(const T* x, const T* w, int64_t o, int64_t p, int64_t q) const {
    using Real = Accumulator<T>;
    const Axis* axes = problem.axes;
    const Span planes(axes[0], o), rows(axes[1], p), columns(axes[2], q);
    double sum = 0;
    for (int64_t t = planes.first; t < planes.end; ++t)
      for (int64_t r = rows.first; r < rows.end; ++r)
        for (int64_t s = columns.first; s < columns.end; ++s) {
          const T* input =
              x + problem.x.offset(0, 0, axes[0].position(o, t), axes[1].position(p, r), axes[2].position(q, s));
          const T* weight = w + problem.w.offset(0, 0, t, r, s);
          for (int64_t c = 0; c < problem.group_channels(); ++c)
            sum += double(Real(input[c * problem.x.strides[kC]])) * Real(weight[c * problem.w.strides[kC]]);
        }
    return sum;
  }

  // Writes the pooled tensor's element number `index`, if there is one.
  template <class T, class Real = Accumulator<T>>
  HOST_DEVICE void compute(int64_t index, const T* x, const T* w, T* y, const Epilogue<Real>& epilogue) const {
    int64_t at[kRank];
    if (!coordinates.find(index, at)) return;
    const int64_t n = at[kN], k = at[kC];
    x += problem.x.offset(n, k / problem.group_filters() * problem.group_channels(), 0, 0, 0);
    w += k * problem.w.strides[kN];
    auto output = [&](int64_t o, int64_t p, int64_t q) {
      return Real(epilogue.template finish<T>(Real(convolve(x, w, o, p, q)), problem.y.offset(n, k, o, p, q), k));
    };
    int32_t winner = 0;
    const Window window(fused.pooling, at[kD], at[kH], at[kW]);
    y[fused.pooled.offset(n, k, at[kD], at[kH], at[kW])] = T(window.pool<Real>(winner, output));
  }
};

void run_pooled_on_gpu(const Pooled& pooled, const Buffers& buffers, Context& context);

}  // namespace convprim::direct
