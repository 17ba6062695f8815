// Times calls for the search.
#pragma once
#include <functional>

#include "runtime/context.h"

namespace convprim {

// Microseconds per call on the GPU, without the host's time to launch it. `expected` is a rough time of one call,
// which has run before.
double time_on_gpu(Context& context, const std::function<void()>& call, double expected);

bool is_capturing(const Context& context);

}  // namespace convprim
