// Backward-data with a large stride, one phase of D and H at a time. A block of neighbouring rows of dx meets every row
// of the filter, and uses each just once. A phase meets only its own few rows, and uses each for all of its pixels.
#include "cpu/convolve.h"

namespace convprim::cpu {
namespace {

// A phase as a backward-data problem of its own, with unit stride along D and H.
struct Phased {
  Problem problem;
  int64_t x_offset = 0, w_offset = 0;

  Phased(const Problem& whole, int64_t d, int64_t h) : problem(whole) {
    take(0, d);
    take(1, h);
  }

  void take(int index, int64_t residue) {
    const int dim = kD + index;
    Axis& axis = problem.axes[index];
    const Phase phase = phase_of(axis, residue);
    const int64_t size = phase.axis.output, taps = std::max<int64_t>(phase.axis.taps, 1);
    const int64_t dilation = taps > 1 ? phase.axis.dilation : 1;
    x_offset += residue * problem.x.strides[dim];
    problem.x.dims[dim] = size;
    problem.x.strides[dim] *= size > 1 ? axis.stride : 0;
    w_offset += (phase.first_tap + (taps - 1) * phase.tap_step) * problem.w.strides[dim];
    problem.w.dims[dim] = taps;
    problem.w.strides[dim] *= taps > 1 ? -phase.tap_step : 0;
    // A phase without taps must still be written. It gets one tap, which meets nothing.
    axis = {size, axis.output, taps, 1, dilation, phase.axis.taps > 0 ? (taps - 1) * dilation - phase.axis.pad : -size};
  }
};

void run_phases(const Problem& whole, InstructionSet set, const Buffers& buffers, Context& context) {
  for (int64_t d = 0; d < phase_count(whole.axes[0]); ++d) {
    for (int64_t h = 0; h < phase_count(whole.axes[1]); ++h) {
      const Phased phased(whole, d, h);
      const int64_t x_bytes = phased.x_offset * element_bytes(whole.x.type);
      Buffers own = buffers;
      own.x = static_cast<char*>(buffers.x) + x_bytes;
      own.w = static_cast<char*>(buffers.w) + phased.w_offset * element_bytes(whole.w.type);
      if (own.epilogue.residual != nullptr)
        own.epilogue.residual = static_cast<const char*>(own.epilogue.residual) + x_bytes;
      convolve(Schedule(phased.problem, set, Lanes::kTaps), own, context);
    }
  }
}

}  // namespace

void offer_phased_plans(const Problem& problem, std::vector<Plan>& plans) {
  constexpr double kLeastPhases = 4, kPhaseMicroseconds = 15;  // to make a phase's schedule, and start its threads
  const double phases = double(phase_count(problem.axes[0])) * double(phase_count(problem.axes[1]));
  if (problem.pass != Pass::kBackwardData || phases < kLeastPhases) return;
  // The phase of the first tap has the most taps.
  auto fullest = [](const Axis& axis) {
    return (axis.stride - axis.pad % axis.stride) % axis.stride % phase_count(axis);
  };
  const Phased typical(problem, fullest(problem.axes[0]), fullest(problem.axes[1]));
  for_each_instruction_set([&](InstructionSet set) {
    const double each = Schedule(typical.problem, set, Lanes::kTaps).microseconds() + kPhaseMicroseconds;
    plans.push_back(
        {std::string("phased_") + set_name(set), phases * each, 0, 0,
         [problem, set](const Buffers& buffers, Context& context) { run_phases(problem, set, buffers, context); }});
  });
}

}  // namespace convprim::cpu
