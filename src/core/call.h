// What plans and the launchers of their kernels both know: a call's memory and fused parts, and a solver's needs.
#pragma once
#include <cmath>

#include "core/device_facts.h"
#include "core/epilogue.h"
#include "core/problem.h"
#include "core/quantization.h"
#include "core/resampling.h"

namespace convprim {

class Context;
struct Fusion;
struct FusionData;
struct Plan;
struct Request;

// Why a solver does not apply, as a string literal that can follow its name: "needs 16-bit data". Null if it does.
using Refusal = const char*;

constexpr int kVectorBytes = 16;
constexpr size_t kWorkspaceAlignment = 256;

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
