// Holds kernels to the promise that an output depends on its own window alone, on data that tempts them not to.
#pragma once
#include "harness/check.h"

namespace test {

// The "signal" is the operand that windows slide over, and the "weights" are the other: w, or dy in backward-filter.
enum class Oddity {
  kNan,          // a few in the signal, of which some lie in its corners
  kInfinity,     // likewise, of both signs
  kHuge,         // likewise, finite
  kBadWeight,    // one NaN among the weights
  kSilence,      // the signal is zero from a third of each row on
  kPauses,       // three stretches of each row are zero, but for rare clicks
  kMask,         // a small square of ones among zeros, and weights of one
  kWideRange,    // all at least 0, and the signal spans many orders of magnitude
  kFading,       // all at least 0: a loud patch, and a background that fades along each row
  kCancelling,   // a smooth bump that ends in zeros, under weights that add up to nothing
  kAlike,        // a wide range, and the same values in each channel or image that is summed, so that all round alike
  kLarge,        // both so large that a transform overflows, though no sum does
  kTinySignal,   // so small that the low part of a split float underflows
  kTinyWeights,  // likewise
};
constexpr int kOddities = 14;

// As check(), with each oddity in turn. Every element must be within the bound that docs/api.md sets by its own sum
// of |x| |w|.
Coverage check_oddities(const Device& device, const Case& c, const std::string& prefix = "");

}  // namespace test
