#include "cpu/spans.h"

namespace convprim::cpu {
namespace {

// The outputs and taps are those of the phase, whose output 0 is `residue` and whose outputs lie `step` apart.
Span* list_phase(Cut cut, const Phase& phase, int64_t residue, int64_t step, Range outputs, Range taps, Span* spans) {
  const Axis& axis = phase.axis;
  auto list = [&](Range some_outputs, Range some_taps) {
    *spans++ = {some_outputs.size(),
                some_taps.size(),
                residue + some_outputs.begin * step,
                phase.first_tap + some_taps.begin * phase.tap_step,
                axis.position(some_outputs.begin, some_taps.begin),
                step,
                phase.tap_step,
                axis.stride,
                axis.dilation};
  };
  if (cut == Cut::kByTap) {
    for (int64_t tap = taps.begin; tap < taps.end; ++tap)
      list(inside(axis.position(0, tap), axis.stride, axis.input, outputs), {tap, tap + 1});
    return spans;
  }
  for (int64_t output = outputs.begin, end = 0; output < outputs.end; output = end) {
    const Range live = inside(axis.position(output, 0), axis.dilation, axis.input, taps);
    // The span ends where the tap before its first enters the image, or its last tap leaves.
    auto served_by = [&](int64_t tap) {
      return inside(axis.position(0, tap), axis.stride, axis.input, {output + 1, outputs.end});
    };
    end = live.begin > taps.begin ? served_by(live.begin - 1).begin : outputs.end;
    if (live.size() > 0) end = std::min(end, served_by(live.end - 1).end);
    list({output, end}, live);
  }
  return spans;
}

}  // namespace

Span* CutAxis::list_spans(Range outputs, Range taps, Span* spans) const {
  if (!transposed) return list_phase(cut, {axis, 0, 1}, 0, 1, outputs, taps, spans);
  if (cut == Cut::kByInput) {
    const Range used = inputs_of(outputs, taps);
    *spans = {used.size(), 1, axis.position(used.begin, taps.begin), taps.begin, used.begin, axis.stride, 0, 1, 0};
    return spans + 1;
  }
  for (int64_t first = outputs.begin; first < outputs.end && first - outputs.begin < axis.stride; ++first) {
    const int64_t residue = first % axis.stride, index = first / axis.stride;
    const Phase phase = phase_of(axis, residue);
    const Range own_taps = inside(taps.end - 1 - phase.first_tap, -phase.tap_step, taps.size(), {0, phase.axis.taps});
    const Range own_outputs{index, index + ceil_div(outputs.end - first, axis.stride)};
    spans = list_phase(cut, phase, residue, axis.stride, own_outputs, own_taps, spans);
  }
  return spans;
}

}  // namespace convprim::cpu
