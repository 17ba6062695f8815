#include <algorithm>

#include "core/phases.h"
#include "quantized/gather.h"

namespace convprim::quantized {
namespace {

int64_t phases_of(const Problem& problem, const Axis& axis) {
  return problem.pass == Pass::kBackwardData ? phase_count(axis) : 1;
}

}  // namespace

Refusal refuse_gathers(const Problem& problem) {
  constexpr int64_t kBits = 32, kMostPhases = 64;
  int64_t taps = 0, phases = 1;
  for (const Axis& axis : problem.axes) {
    taps += axis.taps;
    phases *= phases_of(problem, axis);
  }
  if (taps > kBits) return "needs a filter whose three sizes add up to 32 or less";
  return phases > kMostPhases ? "needs strides whose product is 64 or less" : nullptr;
}

std::vector<Gather> gathers_of(const Problem& problem, const Tensor& output) {
  const Tensor& input = problem.input();
  Gather whole{};
  whole.pixels = int(problem.batch());
  whole.taps = 1;
  whole.input_image_stride = int(input.strides[kN]);
  whole.output_image_stride = int(output.strides[kN]);
  std::vector<Gather> gathers = {whole};
  int64_t tap_stride = 1, first_bit = 0;
  for (int i = kSpatialRank - 1; i >= 0; --i) {
    const Axis& given = problem.axes[i];
    const bool backward = problem.pass == Pass::kBackwardData;
    std::vector<Gather> longer;
    for (int64_t residue = 0; residue < phases_of(problem, given); ++residue) {
      const auto [axis, first_tap, tap_step] = backward ? phase_of(given, residue) : Phase{given, 0, 1};
      for (Gather gather : gathers) {
        gather.axes[i] = {Divisor(axis.output),
                          int(axis.input),
                          int(axis.taps),
                          int(axis.stride),
                          int(axis.dilation),
                          int(axis.pad),
                          int(input.strides[kD + i]),
                          int(output.strides[kD + i] * (backward ? given.stride : 1)),
                          int(tap_step * tap_stride),
                          int(first_bit)};
        gather.tap_digits[i] = Divisor(std::max<int64_t>(axis.taps, 1));
        gather.pixels *= int(axis.output);
        gather.taps *= int(axis.taps);
        gather.first_output += int(residue * output.strides[kD + i]);
        gather.first_tap += int(first_tap * tap_stride);
        longer.push_back(gather);
      }
    }
    gathers = std::move(longer);
    tap_stride *= given.taps;
    first_bit += given.taps;
  }
  return gathers;
}

}  // namespace convprim::quantized
