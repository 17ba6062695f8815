// While a CUDA graph is captured, work can go into a branch of its own, beside what follows it on the stream.
#pragma once
#include <functional>

#include "tensor.h"

namespace convprim::pytorch {

// What `launch` issues on the handle's stream becomes a branch, which keeps `used` alive until it is joined. Outside a
// capture this just calls `launch`. A thread has one branch at a time, so an earlier one is joined first.
convprimStatus_t launch_in_branch(convprimHandle_t handle, std::vector<Tensor> used,
                                  const std::function<convprimStatus_t()>& launch);

// What follows on the stream of this thread's branch waits for that, if there is one.
void join_branch();

}  // namespace convprim::pytorch
