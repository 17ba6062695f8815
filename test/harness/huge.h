// Cases too large for the oracle. The inputs repeat a pattern of small integers whose length is a prime, so an offset
// that wraps at a power of two reads another value. Every output must be written, and samples of them must be exact.
#pragma once
#include "harness/check.h"

namespace test {

// Each pass of a case without a fusion, a flip, alpha or beta, on the best kernel of each solver that matches the
// prefix. A case that the device has no memory for is left out, with a line that says so.
Coverage check_huge(const Device& device, const Case& c, const std::string& prefix = "");

// On the case's x: its max pooling, whose windows neither overlap nor meet padding, in both passes; ReLU; and
// conversion to the storage of y.
void check_huge_layers(const Device& device, const Case& c);

}  // namespace test
