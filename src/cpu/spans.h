// Along one axis, cuts a block of outputs and taps into rectangles that meet no padding. So the host never pads an
// image, and never multiplies by the padding's zeros.
#pragma once
#include <algorithm>

#include "core/phases.h"

namespace convprim::cpu {

struct Range {
  int64_t begin = 0, end = 0;

  int64_t size() const { return end - begin; }
};

// The indices i within `limits` for which start + i * step lies in [0, size).
inline Range inside(int64_t start, int64_t step, int64_t size, Range limits) {
  const int64_t first = step == 1 ? -start : -floor_div(start, step);
  const int64_t last = step == 1 ? size - 1 - start : floor_div(size - 1 - start, step);
  const int64_t begin = std::clamp(first, limits.begin, limits.end);
  return {begin, std::clamp(last + 1, begin, limits.end)};
}

// Output `output + i * output_step` and tap `tap + j * tap_step` meet at `input + i * input_per_output + j *
// input_per_tap`, for i < outputs and j < taps. One of the two counts may be 0.
struct Span {
  int64_t outputs, taps;
  int64_t output, tap, input;
  int64_t output_step, tap_step, input_per_output, input_per_tap;
};

enum class Cut {
  kByOutput,  // neighbouring outputs with the same taps in the image; each output is in just one span
  kByTap,     // one tap with all the outputs that it serves; each tap is in just one span of a forward axis
  // Each input adds a whole row of taps to neighbouring outputs, some of which may lie outside the block. There is one
  // span, and its single tap stands for them all. Only for a transposed axis without dilation.
  kByInput,
};

// In a transposed axis, that of backward-data, Axis::input counts the outputs and Axis::output the inputs.
struct CutAxis {
  Axis axis;
  bool transposed = false;
  Cut cut = Cut::kByOutput;

  int64_t inputs() const { return transposed ? axis.output : axis.input; }
  int64_t outputs() const { return transposed ? axis.input : axis.output; }

  // Upper bounds for a block with so many outputs and taps.
  int64_t most_inputs(int64_t outputs, int64_t taps) const {
    const int64_t reach = (taps - 1) * axis.dilation;
    return std::min(inputs(),
                    1 + (transposed ? (outputs - 1 + reach) / axis.stride : (outputs - 1) * axis.stride + reach));
  }
  int64_t most_spans(int64_t outputs, int64_t taps) const { return cut == Cut::kByOutput ? outputs : taps; }

  // From the first input that these outputs and taps can read to the last.
  Range inputs_of(Range outputs, Range taps) const {
    const int64_t first = taps.begin * axis.dilation - axis.pad, last = (taps.end - 1) * axis.dilation - axis.pad;
    if (transposed) return inside(last - outputs.begin, axis.stride, outputs.size() + last - first, {0, axis.output});
    return inside(-first - outputs.begin * axis.stride, 1, (outputs.size() - 1) * axis.stride + last - first + 1,
                  {0, axis.input});
  }

  // Returns the end of the list.
  Span* list_spans(Range outputs, Range taps, Span* spans) const;
};

}  // namespace convprim::cpu
