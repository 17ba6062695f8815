// Long sums whose error does not grow with their length.
#pragma once
#include "core/arithmetic.h"

namespace convprim {

// Moves a short sum into a total. What the addition loses stays in the sum.
template <class Real>
DEVICE void carry(Real& sum, Real& total) {
  const Real before = total;
  total += sum;
  sum = isfinite(total) ? sum - (total - before) : 0;
}

}  // namespace convprim
