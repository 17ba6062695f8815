// A solver is one family of kernels. It looks at a request and either refuses it or offers plans.
#pragma once
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "core/call.h"

#ifdef __CUDACC__
#error "Planning belongs in .cpp files. A kernel's file includes core/call.h, which is far quicker to compile."
#endif

namespace convprim {

enum class Algorithm { kAuto, kDirect, kIm2col, kImplicitGemm, kFft };
enum class Processor { kHost, kGpu };

constexpr size_t kNoLimit = ~size_t(0) / 2;

constexpr Refusal kOutrun = "is slower than another solver";

struct Request {
  const Problem& problem;
  const DeviceFacts& device;
  Alignment alignment;
  size_t workspace_limit = kNoLimit;
  const FusedPooling* pooling = nullptr;  // given only to solvers that fuse pooling
  bool prepares_filter = false;           // the caller will run many times on one filter: see Plan::prepare
  // A solver may leave out plans whose estimates would exceed this. Planning then costs least for the quickest
  // problems, where it matters most.
  double microseconds_to_beat = INFINITY;
  const Fusion* fusion = nullptr;  // given only to solvers that fuse all its parts after the epilogue
  EpilogueKind epilogue;
  // Given only where the kernel is to apply its scale, shift and activation of the input.
  const Fusion* input = nullptr;
  // What the problem's padding holds. Only solvers that fuse kPadding get another mode, and never in backward-data.
  PaddingMode padding = PaddingMode::kZeros;

  // The request for a problem that runs beside steps which take this much of the workspace and of the time.
  Request inner(const Problem& other, size_t bytes = 0, double microseconds = 0) const {
    return {other,
            device,
            alignment,
            workspace_limit > bytes ? workspace_limit - bytes : 0,
            pooling,
            prepares_filter,
            microseconds_to_beat - microseconds,
            fusion,
            epilogue,
            input,
            padding};
  }
};

// For a kernel that fuses only the maxima of squares, with no residual and 32-bit offsets.
inline Refusal refuse_other_pooling(const Request& request) {
  const FusedPooling* fused = request.pooling;
  if (fused == nullptr) return nullptr;
  if (!fused->pooling.is_max_of_squares() || !fused->keeps_order)
    return "fuses only 2x2 max pooling, with no residual and no activation but a ReLU";
  return fused->pooled.span() > INT32_MAX ? "needs 32-bit offsets" : nullptr;
}

// One way to run a request. A plan shrinks to the workspace limit if it can, and is offered at its least if it cannot.
struct Plan {
  std::string variant;  // tells a solver's plans apart, such as "128x64"; empty if there is one
  double microseconds = 0;
  size_t workspace = 0, least_workspace = 0;
  std::function<void(const Buffers&, Context&)> run;  // owns a copy of all it needs
  bool loads_library = false;  // cuBLAS or cuFFT, whose first call takes long: such a plan loses a near tie

  // Where the request prepares its filter, a solver that repacks, splits or transforms it may do that here, once.
  // `prepare` reads Buffers::w, may use the workspace, and writes `prepared_bytes` at an address aligned to
  // kVectorBytes. `run` then finds that address in Buffers::w, and the estimate is for `run` alone.
  // A solver that leaves this empty is offered packed copies of the filter instead.
  size_t prepared_bytes = 0;
  std::function<void(const Buffers&, void* prepared, Context&)> prepare;
};

struct Solver {
  const char* name;  // "backend.family"
  Algorithm algorithm;
  Processor processor;
  // Gets only requests that meet the needs. It is pure and quick, since it runs on every new shape, and it calls no
  // CUDA function.
  Refusal (*offer)(const Request&, std::vector<Plan>&);
  unsigned needs = kNothing;
  unsigned fuses = 0;  // Parts

  // Appends the solver's plans, or says why it has none.
  Refusal plan(const Request& request, std::vector<Plan>& plans) const;
};

// A solver joins the list through a Registration at namespace scope in its own file.
struct Registration {
  explicit Registration(const Solver& solver) noexcept;
};

// Implicit GEMM first, since it most often sets the time to beat. Then by name, so that the link order decides no tie.
const std::vector<Solver>& solvers();

}  // namespace convprim
