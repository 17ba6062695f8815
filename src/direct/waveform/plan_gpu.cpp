// direct.waveform: the first layer of an audio model, such as wav2vec 2.0, with channels first.
#include <algorithm>

#include "core/solver.h"
#include "direct/waveform/kernel.h"
#include "gpu/cost.h"

namespace convprim::waveform {
namespace {

double estimate(const Request& request, const Arguments& arguments) {
  // Cycles of a multiprocessor for a block: to start, for each sample, and for each filter.
  constexpr double kBlockCycles = 2500, kSampleCycles = 0.15, kFilterCycles = 170;
  constexpr double kStartMicroseconds = 3, kMemoryShare = 1.05, kOverlap = 0.15;
  const int64_t tiles = int64_t(arguments.class_groups.value) * arguments.filter_tiles.value;
  const double block =
      kBlockCycles + kSampleCycles * arguments.samples() + kFilterCycles * double(ceil_div(arguments.filters, tiles));
  const double blocks = waves_of(request.device, request.problem.batch() * tiles * arguments.pieces.value);
  return kStartMicroseconds +
         roofline(request.device, blocks * block, kMemoryShare * request.problem.bytes(), kOverlap);
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr int kMostStride = 8, kLeastWaves = 4;
  const Problem& problem = request.problem;
  const Tensor &x = problem.x, &w = problem.w, &y = problem.y;
  const Axis& axis = problem.axes[2];
  if (problem.pass != Pass::kForward || problem.channels() > 1) return "does only the forward pass of one channel";
  if (!problem.has_one_axis() || axis.taps > kMostTaps || axis.stride > kMostStride || axis.dilation > 1)
    return "needs one axis with up to 12 taps, a stride of up to 8, and no dilation";
  if (y.strides[kW] != 1 || request.alignment.y < kVectorBytes) return "needs an aligned output with contiguous rows";
  const int classes = kSectorBytes / element_bytes(problem.type());
  Arguments arguments{int(axis.input),
                      int(axis.output),
                      int(axis.taps),
                      int(axis.stride),
                      int(axis.pad),
                      int(x.strides[kN]),
                      int(x.strides[kW]),
                      int(y.strides[kN]),
                      int(y.strides[kC]),
                      int(problem.filters()),
                      int(w.strides[kN]),
                      int(w.strides[kW]),
                      Divisor(ceil_div(axis.output + classes - 1, kPositions)),
                      Divisor(),
                      Divisor(ceil_div(problem.filters(), classes * kMostFilters))};
  // A block shares its samples among more classes while the card still gets a few waves of blocks.
  const int64_t rows = problem.batch() * arguments.pieces.value * arguments.filter_tiles.value;
  for (arguments.classes = kMostClasses;; arguments.classes /= 2) {
    arguments.class_groups = Divisor(ceil_div(std::min(classes, arguments.filters), arguments.classes));
    if (arguments.classes == 1 || waves_of(request.device, rows * arguments.class_groups.value) >= kLeastWaves) break;
  }
  plans.push_back({"", estimate(request, arguments), 0, 0, [=](const Buffers& buffers, Context& context) {
                     launch_forward(context, problem, arguments, buffers);
                   }});
  return nullptr;
}

const Registration kRegistration({"direct.waveform", Algorithm::kDirect, Processor::kGpu, plan,
                                  kSm80 | kNoDouble | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::waveform
