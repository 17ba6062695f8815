// The GPU's side of relu_pool.h, for tensors that are not empty.
#pragma once
#include "relu_pool/relu_pool.h"

namespace convprim::gpu {

void activation_forward(Context& context, const Activation<double>& activation, const Input& x, const Output& y);
void activation_backward(Context& context, const Activation<double>& activation, const Input& dy, const Input& x,
                         const Output& dx);

void pooling_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y, int32_t* indices);
void pooling_backward(Context& context, const Pooling& pooling, const Input& dy, const Input& x, const int32_t* indices,
                      const Output& dx);

// These run nothing, and return false, if they have no kernel for the problem.
bool small_windows_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y, int32_t* indices);
bool small_windows_backward(Context& context, const Pooling& pooling, const Input& dy, const Input& x,
                            const int32_t* indices, const Output& dx);
bool sliding_windows_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y,
                             int32_t* indices);
bool sliding_windows_backward(Context& context, const Pooling& pooling, const Input& dy, const int32_t* indices,
                              const Output& dx);
bool tiled_windows_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y, int32_t* indices);
bool tiled_windows_backward(Context& context, const Pooling& pooling, const Input& dy, const Input& x,
                            const int32_t* indices, const Output& dx);

}  // namespace convprim::gpu
