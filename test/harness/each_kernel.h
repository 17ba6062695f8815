// For a property that every kernel must have: draws cases, and visits each kernel once in each pass.
#pragma once
#include "harness/generate.h"

namespace test {

// The convolution has aligned pointers and holds reals, and the route has its preferred workspace. `adjust` may change
// each case. Returns how often each kernel was visited.
Coverage for_each_kernel(const Device& device, const std::function<void(Convolution&, const Route&)>& visit,
                         const std::function<void(Case&)>& adjust = {});

void remove_fusion(Case& c);

// Runs the route, and gives the output with its gaps and guards.
Buffer::Image output_of(const Convolution& convolution, const Route& route);

}  // namespace test
