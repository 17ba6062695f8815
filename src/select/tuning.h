// What timed searches have found on a handle's card, and how that changes a ranking.
#pragma once
#include <map>
#include <memory>

#include "select/candidates.h"

namespace convprim {

// The fastest kernel of one algorithm, or the cost model's choice.
struct Winner {
  std::string kernel;
  size_t workspace = 0;
  double microseconds = 0;
};

struct Finding {
  size_t workspace_limit = kNoLimit;  // of the search: it saw no kernel that needs more
  int threads = 1;                    // of the host; 1 on a GPU
  std::vector<Winner> winners;
  std::string entry;  // as the tuning file that it came from had it, if there was one
};

using Findings = std::map<std::string, Finding>;  // by tuning_key

std::string tuning_key(const Problem& problem);

// A handle's state. Handles that start from one file share its findings until they add their own.
class Tuning {
 public:
  const Findings& findings() const { return *findings_; }
  void add(const Findings& more);
  void share(const Tuning& other) { findings_ = other.findings_; }

  // Gives the winners their measured times, and lets nothing that the search passed over rank before them. The
  // first by estimate stays first unless a winner is known to be at least as fast.
  void apply(const Query& query, const DeviceFacts& device, std::vector<Candidate>& candidates) const;

 private:
  std::shared_ptr<Findings> findings_ = std::make_shared<Findings>();
};

// Each of these two also empties the handle's plan cache.
void learn(Context& context, const Findings& findings);
void forget_tuning(Context& context);

}  // namespace convprim
