// A problem in the command's words: "--input 8x3x32x32 --filter 16x3x3x3 --pad same --type bf16".
#pragma once
#include <convprim.h>

#include <array>

#include "text.h"

namespace convprim::words {

// Each part as it was typed, and empty for its default.
struct ProblemText {
  std::string input, filter, pad, stride, dilation, groups;
  std::string type, layout, math, pass;
  std::string output_type, zero_point;  // of an 8-bit problem
  bool flip = false;
  std::string workspace, device;
  // What only the log and tuning files say.
  bool float_dw = false, uint8_w = false;
  std::string w_zero_point;
  std::array<std::string, 3> strides;  // of x, w and y, where they are not packed
  std::string unknown;                 // the first word before any # that is none of the above
};

// Takes a line of the log, or the problem of a tuning file's entry.
ProblemText split_problem(std::string_view line);

// In all that follow, `prefix` goes before a field's name in a message.

// Each is empty for the default, one number for all axes, or one per axis. Padding may also be "same", "valid", or
// before and after with a colon between.
struct WindowText {
  std::string stride, pad, dilation;
};
struct Window {
  Sizes stride, dilation, pad_before, pad_after;  // one per spatial axis
};
Window parse_window(const Sizes& x, const Sizes& w, const WindowText& text, const std::string& prefix);
Sizes per_axis(const std::string& text, size_t rank, int64_t least);

struct Format {
  convprimDataType_t type;
  convprimLayout_t layout;
  convprimMath_t math;
};
Format parse_format(const ProblemText& text, const std::string& prefix);

// What the elements of one tensor are.
struct Elements {
  convprimDataType_t type = CONVPRIM_DATA_FLOAT;
  int zero_point = 0;
};
// Those of x, w and y. `type` is that of the pass's input.
std::array<Elements, 3> parse_elements(const ProblemText& text, convprimDataType_t type, convprimPass_t pass,
                                       const std::string& prefix);
constexpr bool is_8_bit(convprimDataType_t type) { return type >= CONVPRIM_DATA_INT8 && type < CONVPRIM_DATA_INT32; }

// One pass, or all that the type has.
std::vector<convprimPass_t> parse_passes(const std::string& text, convprimDataType_t type, const std::string& prefix);
int64_t parse_groups(const std::string& text);
Sizes parse_strides(const std::string& text, const Sizes& dims);

const Names& type_names();
const Names& layout_names();
const Names& math_names();

}  // namespace convprim::words
