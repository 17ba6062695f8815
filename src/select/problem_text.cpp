#include "select/problem_text.h"

#include <algorithm>

#include "core/error.h"

namespace convprim {
namespace {

// The first of the three axes that the problem uses.
int first_axis(const Problem& problem) {
  int first = 0;
  while (first < kSpatialRank - 1 && problem.axes[first].is_absent()) ++first;
  return first;
}

template <class Value>
std::string per_axis(const Problem& problem, Value value) {
  std::string joined;
  for (int i = first_axis(problem); i < kSpatialRank; ++i) joined += text(joined.empty() ? "" : "x", value(i));
  return joined;
}

std::string per_dim(const Problem& problem, const int64_t* values) {
  return text(values[kN], "x", values[kC], "x", per_axis(problem, [&](int i) { return values[kD + i]; }));
}

// A problem keeps no stride for an axis with one output, so this is the least that gives just one.
int64_t stride_of(const Axis& axis) {
  return axis.output > 1 ? axis.stride : std::max<int64_t>(1, axis.input + axis.pad - axis.reach() + 1);
}

// The padding before if that gives the axis its outputs, else the least that does.
int64_t pad_after(const Axis& axis) {
  const int64_t least = (axis.output - 1) * stride_of(axis) + axis.reach() - axis.pad - axis.input;
  return axis.pad >= least && axis.pad < least + stride_of(axis) ? axis.pad : std::max<int64_t>(least, 0);
}

// The filter as the caller described it.
Tensor unflipped(Tensor w) {
  for (int64_t& stride : w.strides) stride = std::abs(stride);
  return w;
}

Layout common_layout(const Problem& problem) {
  auto packed = [&](Layout layout) {
    return int(problem.x.is_packed(layout)) + int(unflipped(problem.w).is_packed(layout)) +
           int(problem.y.is_packed(layout));
  };
  const int first = packed(Layout::kChannelsFirst), last = packed(Layout::kChannelsLast);
  return first == last ? problem.x.nearest_layout() : first > last ? Layout::kChannelsFirst : Layout::kChannelsLast;
}

const char* type_word(DataType type) {
  constexpr const char* kTypes[] = {"f32", "f64", "f16", "bf16", "int8", "uint8", "fp8", "int32"};
  return kTypes[int(type)];
}

}  // namespace

std::string problem_arguments(const Problem& problem) {
  constexpr const char* kPasses[] = {"forward", "backward_data", "backward_filter"};
  const Axis* axes = problem.axes;
  std::string words =
      text("--input ", per_dim(problem, problem.x.dims), " --filter ", per_dim(problem, problem.w.dims));
  auto option = [&](const char* flag, const std::string& value, int64_t usual) {
    if (value != per_axis(problem, [&](int) { return usual; })) words += text(flag, value);
  };
  const std::string before = per_axis(problem, [&](int i) { return axes[i].pad; });
  const std::string after = per_axis(problem, [&](int i) { return pad_after(axes[i]); });
  option(" --pad ", before == after ? before : text(before, ":", after), 0);
  option(" --stride ", per_axis(problem, [&](int i) { return stride_of(axes[i]); }), 1);
  option(" --dilation ", per_axis(problem, [&](int i) { return axes[i].dilation; }), 1);
  if (problem.groups > 1) words += text(" --groups ", problem.groups);
  if (!problem.w.same_strides(unflipped(problem.w))) words += " --flip";
  words += text(" --type ", type_word(problem.input().type), " --layout ",
                common_layout(problem) == Layout::kChannelsLast ? "nhwc" : "nchw");
  if (problem.is_quantized() && problem.x.type != problem.y.type)
    words += text(" --output-type ", type_word(problem.output().type));
  if (problem.input_zero != 0) words += text(" --zero-point ", problem.input_zero);
  if (problem.math != Math::kDefault) words += problem.math == Math::kTf32 ? " --math tf32" : " --math strict";
  return text(words, " --pass ", kPasses[int(problem.pass)]);
}

std::string problem_oddities(const Problem& problem) {
  const Layout layout = common_layout(problem);
  std::string items = !problem.is_quantized() && problem.w.type != problem.type() ? ", float dw" : "";
  if (problem.w.type == DataType::kUint8) items += ", uint8 w";
  if (problem.filter_zero != 0) items += text(", w zero point ", problem.filter_zero);
  for (const auto& [name, tensor] : {std::pair{"x", problem.x}, {"w", unflipped(problem.w)}, {"y", problem.y}})
    if (!tensor.is_packed(layout)) items += text(", ", name, " strides ", per_dim(problem, tensor.strides));
  return items;
}

}  // namespace convprim
