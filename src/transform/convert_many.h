// Many conversions at once, for tensors so small that a launch for each would cost more than its work.
#pragma once
#include <vector>

#include "runtime/context.h"
#include "transform/operands.h"

namespace convprim {

// The output's alpha is 1 and its beta 0.
struct Conversion {
  Input from;
  Output to;
};

namespace gpu {
// They run in any order.
void convert_many(Context& context, const std::vector<Conversion>& conversions);
}  // namespace gpu

}  // namespace convprim
