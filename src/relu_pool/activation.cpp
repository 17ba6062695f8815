// Activations on the host, and the choice of device.
#include "core/activation_gradient.h"
#include "relu_pool/gpu.h"
#include "transform/host_blocks.h"

namespace convprim {
namespace {

// Applies function(activation, a, b) to every element.
template <class Function>
void activate(Context& context, const Activation<double>& activation, const Input& a, const Input* b, const Output& out,
              const Function& function) {
  with_real(a.tensor.type, a.tensor.type, [&](auto real) {
    using Real = decltype(real);
    const Activation<Real> rounded{activation.mode, Real(activation.parameter)};
    host_elementwise<Real>(context, out, a, b, [&](Real* values, const Real* others, int64_t count) {
      cpu::with_vectors(cpu::best_instruction_set(), [&](auto /*set*/) {
        with_constant_mode(rounded, [=](const Activation<Real> known) {
#pragma omp simd
          for (int64_t i = 0; i < count; ++i) values[i] = function(known, values[i], others[i]);
        });
      });
    });
  });
}

}  // namespace

void activation_forward(Context& context, const Activation<double>& activation, const Input& x, const Output& y) {
  if (y.tensor.elements() == 0) return;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::activation_forward(context, activation, x, y);
#endif
  activate(context, activation, x, nullptr, y,
           [](const auto& known, auto value, const auto& /*unset*/) { return known(value); });
}

void activation_backward(Context& context, const Activation<double>& activation, const Input& dy, const Input& x,
                         const Output& dx) {
  if (dx.tensor.elements() == 0) return;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu::activation_backward(context, activation, dy, x, dx);
#endif
  activate(context, activation, dy, &x, dx,
           [](const auto& known, auto slope, auto input) { return gradient(known, slope, input); });
}

}  // namespace convprim
