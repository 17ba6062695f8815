// Activations are operations of the elementwise kernel.
#include "core/activation_gradient.h"
#include "gpu/quick_activation.cuh"
#include "relu_pool/gpu.h"
#include "transform/elementwise.cuh"

namespace convprim::gpu {
namespace {

template <class T, bool kBackward>
struct Activate {
  using Real = Accumulator<T>;
  static constexpr int kInputs = kBackward ? 2 : 1;
  Activation<Real> activation;

  static DEVICE Real of(const Activation<Real>& known, Real value, Real x) {
    if constexpr (sizeof(T) == 2) {
      return kBackward ? gradient_quickly(known, value, x) : activate_quickly(known, value);
    } else {
      return kBackward ? gradient(known, value, x) : known(value);
    }
  }

  template <int kLanes>
  DEVICE void operator()(Real (&values)[kLanes], const Real (&x)[kLanes]) const {
    with_constant_mode(activation, [&](const Activation<Real>& known) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) values[i] = of(known, values[i], x[i]);
    });
  }
};

template <bool kBackward>
void activate(Context& context, const Activation<double>& activation, const Input& a, const Input& b,
              const Output& out) {
  with_type(a.tensor.type, [&](auto zero) {
    using T = decltype(zero);
    using Real = Accumulator<T>;
    elementwise<T, T>(context, out, a, b, Activate<T, kBackward>{{activation.mode, Real(activation.parameter)}});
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
