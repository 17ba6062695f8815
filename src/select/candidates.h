// Asks every solver for its plans, and ranks them.
#pragma once
#include <optional>
#include <string_view>

#include "convprim.h"
#include "core/solver.h"

namespace convprim {

// Everything that decides which kernel runs. Here, unlike in a Request, the batch may be empty.
struct Query {
  Problem problem;
  std::optional<FusedPooling> pooling;
  Alignment alignment;
  Algorithm algorithm = Algorithm::kAuto;
  size_t workspace_limit = kNoLimit;  // the caller's bytes, at any address
  std::string_view kernel;            // a solver or one of its kernels; empty for any
};

// One plan of a solver, or its refusal.
struct Candidate {
  const Solver* solver = nullptr;
  convprimStatus_t status = CONVPRIM_STATUS_SUCCESS;
  Refusal refusal = nullptr;
  Plan plan;  // its workspace sizes are the caller's: they include room to align the address

  std::string kernel() const;
  std::string reason() const;
};

// Those that run come first, fastest first; then those that need more workspace, least first; then the refusals.
std::vector<Candidate> rank_candidates(const Query& query, const DeviceFacts& device);

// The first of that ranking. Throws unless it runs.
Candidate best_candidate(const Query& query, const DeviceFacts& device);

}  // namespace convprim
