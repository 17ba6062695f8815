// A solver is one family of kernels. It looks at a request and either refuses it or offers plans.
#pragma once
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "core/device_facts.h"
#include "core/epilogue.h"
#include "core/problem.h"
#include "core/quantization.h"
#include "core/resampling.h"

namespace convprim {

class Context;
struct Fusion;
struct FusionData;

enum class Algorithm { kAuto, kDirect, kIm2col, kImplicitGemm, kFft };
enum class Processor { kHost, kGpu };

constexpr int kVectorBytes = 16;
constexpr size_t kWorkspaceAlignment = 256;
constexpr size_t kNoLimit = ~size_t(0) / 2;

// The largest power of two, up to kVectorBytes, that divides each pointer. Tensors of the output's shape count with it.
// Queries plan for aligned pointers, so a solver that needs a workspace to run at all should not need more for others.
struct Alignment {
  int x = kVectorBytes, w = kVectorBytes, y = kVectorBytes;

  int& output(Pass pass) { return pass == Pass::kForward ? y : pass == Pass::kBackwardData ? x : w; }
  int output(Pass pass) const { return pass == Pass::kForward ? y : pass == Pass::kBackwardData ? x : w; }
  int& input(Pass pass) { return pass == Pass::kBackwardData ? y : x; }
  int input(Pass pass) const { return pass == Pass::kBackwardData ? y : x; }
  bool is_below(const Alignment& other) const { return x < other.x || w < other.w || y < other.y; }
};

// Why a solver does not apply, as a string literal that can follow its name: "needs 16-bit data". Null if it does.
using Refusal = const char*;
constexpr Refusal kOutrun = "is slower than another solver";

// Pooling that follows the epilogue. Buffers::y then points to `pooled`, and Problem::y describes the residual alone.
struct FusedPooling {
  Pooling pooling;
  Tensor pooled;
  // There is no residual, and the activation is piecewise linear and never falls: a maximum may come before it.
  bool keeps_order = false;

  // The forward problem of just the outputs that squares cover, with the pooled tensor for its y.
  Problem covered(Problem problem) const {
    problem.y = pooled;
    for (int i = 1; i < kSpatialRank; ++i) problem.axes[i].output = 2 * pooled.dims[kD + i];
    return problem;
  }
};

// What a call's Epilogue will hold. For real types only estimates may depend on it: every plan runs with any Epilogue.
struct EpilogueKind {
  bool has_terms = false, has_residual = false;  // the terms are the scale and the bias
  ActivationMode mode = ActivationMode::kIdentity;
  bool has_8_bit_parts = false;  // an int32 bias, or the largest magnitude

  Activation<float> activation() const { return {mode}; }
  bool is_empty() const { return !has_terms && !has_residual && mode == ActivationMode::kIdentity; }
  bool is_smooth() const { return !activation().is_piecewise_linear(); }
  bool is_ramp() const { return mode == ActivationMode::kLeakyRelu || mode == ActivationMode::kClippedRelu; }
};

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

struct Buffers {
  void *x = nullptr, *w = nullptr, *y = nullptr;  // the pass writes one of them
  char* workspace = nullptr;                      // aligned to kWorkspaceAlignment, and holding anything
  Epilogue<double> epilogue;
  const FusionData* fusion = nullptr;
  Requantization requantization;

  void* input(Pass pass) const { return pass == Pass::kBackwardData ? y : x; }
  void*& input(Pass pass) { return pass == Pass::kBackwardData ? y : x; }
  void* output(Pass pass) const { return pass == Pass::kForward ? y : pass == Pass::kBackwardData ? x : w; }
  void*& output(Pass pass) { return pass == Pass::kForward ? y : pass == Pass::kBackwardData ? x : w; }
};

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

// The parts of a fused call that a solver's kernels may take on beside the Epilogue. `select` runs the rest as steps.
enum Part : unsigned {
  kPooling = 1,     // Request::pooling
  kInput = 2,       // Request::input
  kStatistics = 4,  // this and those below are in Request::fusion
  kPreactivation = 8,
  kGradient = 16,
  kLateResidual = 32,
  kBiasGradient = 64,
  kPadding = 128,       // Request::padding
  kImageBias = 256,     // the Epilogue's bias has values for each image, at the strides of Fusion::bias
  kOtherStrides = 512,  // a tensor of the output's shape, even the Epilogue's residual, has the strides in the Fusion
  kDataParts = kStatistics | kPreactivation | kGradient | kLateResidual,
};

// What a solver asks of every request, whatever its shape.
enum Need : unsigned {
  kNothing = 0,
  kDataPass = 1 << 0,  // forward or backward-data
  kFilterPass = 1 << 1,
  kSm80 = 1 << 2,  // or a later card
  kHopper = 1 << 3,
  kNoDouble = 1 << 4,
  kFloatData = 1 << 5,
  kSixteenBitData = 1 << 6,
  kNoStrictMath = 1 << 7,
  kShortOffsets = 1 << 8,  // of 32 bits
  kCublas = 1 << 9,
  kCufft = 1 << 10,
  kEightBitData = 1 << 11,  // the other solvers get such a problem widened: see select/widened.h
  kTuring = 1 << 12,
  kNoFloatMath = 1 << 13,  // floats only under TF32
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

// Hands out aligned slices of a workspace, as offsets.
class WorkspaceLayout {
 public:
  size_t add(size_t bytes) {
    const size_t offset = bytes_;
    bytes_ += round_up(bytes, kWorkspaceAlignment);
    return offset;
  }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

}  // namespace convprim
