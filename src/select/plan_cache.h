// Each handle remembers the best candidate of its recent queries.
#pragma once
#include <unordered_map>

#include "select/candidates.h"

namespace convprim {

// Bytes that two queries share if they are planned alike.
void write_key(const Query& query, size_t workspace_limit, std::string& key);

class PlanCache {
 public:
  // The reference holds until the next call. Throws where best_candidate does.
  const Candidate& best(const Query& query, Context& context);
  // Makes this the plan of a query with no limit on its workspace, for as long as that is in use.
  void replace(const Query& query, Candidate candidate);
  void clear() {
    recent_.clear();
    older_.clear();
  }

 private:
  const Candidate& find(const Query& query, size_t workspace_limit, Context& context);
  const Candidate& add(Candidate candidate);  // under key_

  // When `recent_` is full it replaces `older_`, so a plan goes only after this many others were used without it.
  static constexpr size_t kGeneration = 2048;
  std::unordered_map<std::string, Candidate> recent_, older_;
  std::string key_;  // kept for its capacity, so that a hit allocates nothing
};

}  // namespace convprim
