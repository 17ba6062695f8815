// Seeded random cases, in families that reach the tuned kernels.
#pragma once
#include "harness/check.h"

namespace test {

enum class Family {
  kAnything,     // small, with any strides, alignment and geometry
  kDense,        // channels in multiples of 8 to 64
  kPointwise,    // the same, with a filter of one tap
  kDepthwise,    // one input channel to a group
  kSmallGroups,  // 2 to 32 channels to a group
  kThin,         // few input or output channels, and patch embeddings
  kLargeFilter,
  kSequence,  // one spatial axis
  kVolume,    // three
};
constexpr int kFamilies = 9;

constexpr double kHostMultiplyAdds = 1.5e6, kGpuMultiplyAdds = 3e7;

// A case with a pass, of at most about `multiply_adds`. A third of the forward ones are fused.
Case generate(Family family, Random& random, double multiply_adds = kGpuMultiplyAdds);
// Pooling that fits an input of this size.
Pool generate_pool(const Dims& size, Random& random);

struct Sweep {
  int cases = 50;                // $CONVPRIM_TEST_CASES replaces it
  std::vector<Family> families;  // taken in turn; empty for all
  std::string prefix;            // of the kernels to run
  // May change a case, or return false to draw another.
  std::function<bool(Case&, Random&)> adjust;
};

// Checks generated cases. $CONVPRIM_TEST_SEED picks others, and after $CONVPRIM_TEST_SECONDS no more are begun.
// $CONVPRIM_TEST_THREADS share them.
Coverage sweep(const Device& device, const Sweep& options);

}  // namespace test
