// A timed search on the caller's own tensors, which therefore covers every part of a fused call.
#pragma once
#include <unordered_map>

#include "select/candidates.h"

namespace convprim {

// Only a GPU that is not capturing can.
bool can_race(const Context& context);

// An entrant of a race.
struct Runner {
  std::string kernel;
  double estimate;
  std::function<void()> run;
  bool outgrows_tensors = false;  // its workspace is larger than they are
};
struct Fastest {
  size_t index;
  double microseconds;
};

// The runners come by their estimates, and only the likely ones are timed. The first keeps its place in a near tie,
// and a large workspace must gain as much as in a ranking.
Fastest race(Context& context, const std::vector<Runner>& runners);

// The handle's winners of races between a chain's kernels.
struct RacedChains {
  struct Winner {
    std::string kernel;
    double microseconds;
  };
  static constexpr size_t kMost = 2048;
  std::unordered_map<std::string, Winner> winners;  // by the keys of the layers' queries
};

// Makes the winner of the query's candidates its cached plan. The buffers are as for run_convolution.
void race_convolution(Context& context, Query query, Buffers buffers);

}  // namespace convprim
