// Activations are operations of the elementwise kernel.
#include "relu_pool/gpu.h"
#include "relu_pool/gradient.h"
#include "transform/elementwise.cuh"

namespace convprim::gpu {
namespace {

template <class Real, bool kBackward>
struct Activate {
  static constexpr int kInputs = kBackward ? 2 : 1;
  Activation<Real> activation;

  template <int kLanes>
  DEVICE void operator()(Real (&values)[kLanes], const Real (&x)[kLanes]) const {
    with_constant_mode(activation, [&](const Activation<Real>& known) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) values[i] = kBackward ? gradient(known, values[i], x[i]) : known(values[i]);
    });
  }
};

template <bool kBackward>
void activate(Context& context, const Activation<double>& activation, const Input& a, const Input& b,
              const Output& out) {
  with_type(a.tensor.type, [&](auto zero) {
    using T = decltype(zero);
    using Real = Accumulator<T>;
    elementwise<T, T>(context, out, a, b, Activate<Real, kBackward>{{activation.mode, Real(activation.parameter)}});
  });
}

}  // namespace

void activation_forward(Context& context, const Activation<double>& activation, const Input& x, const Output& y) {
  activate<false>(context, activation, x, {x.tensor}, y);
}

void activation_backward(Context& context, const Activation<double>& activation, const Input& dy, const Input& x,
                         const Output& dx) {
  activate<true>(context, activation, dy, x, dx);
}

}  // namespace convprim::gpu
