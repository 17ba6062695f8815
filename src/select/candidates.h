// Asks every solver for its plans, and ranks them.
#pragma once
#include <optional>
#include <string_view>

#include "convprim.h"
#include "core/fusion.h"
#include "core/solver.h"
#include "runtime/context.h"

namespace convprim {

// Everything that decides which kernel runs. Here, unlike in a Request, the batch may be empty.
struct Query {
  Problem problem;
  std::optional<FusedPooling> pooling;
  Alignment alignment;
  Algorithm algorithm = Algorithm::kAuto;
  size_t workspace_limit = kNoLimit;  // the caller's bytes, at any address
  std::string_view kernel;            // a solver or one of its kernels; empty for any
  bool prepares_filter = false;
  EpilogueKind epilogue;
  std::optional<Fusion> fusion;
  // Of an 8-bit call. They decide nothing.
  double input_scale = 1;  // that of the input, times that of the filter
  float residual_scale = 1;
  Requantization requantization;

  // What the call writes.
  const Tensor& output() const { return pooling ? pooling->pooled : problem.output(); }
};

// A smaller gain is worth neither loading cuBLAS or cuFFT, nor a workspace that is larger than the tensors.
constexpr double kWorthwhileGain = 1.05;

// One plan of a solver, or its refusal.
struct Candidate {
  const Solver* solver = nullptr;
  convprimStatus_t status = CONVPRIM_STATUS_SUCCESS;
  Refusal refusal = nullptr;
  Plan plan;                      // its workspace sizes are the caller's: they include room to align the address
  bool outgrows_tensors = false;  // its workspace is larger than they are
  bool measured = false;          // the plan's time is from a timed search

  std::string kernel() const;
  std::string reason() const;
};

// Those that run come first, fastest first; then those that need more workspace, least first; then the refusals.
std::vector<Candidate> rank_candidates(const Query& query, Context& context);
// The same, without what the handle has learnt from timed searches.
std::vector<Candidate> rank_by_estimate(const Query& query, const DeviceFacts& device);

// The first of rank_candidates. Throws unless it runs.
Candidate best_candidate(const Query& query, Context& context);

}  // namespace convprim
