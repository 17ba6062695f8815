#include "problem.h"

#include <algorithm>

namespace convprim::words {
namespace {

constexpr int64_t kLargestSize = int64_t(1) << 48;

// An option's value runs to the next option, since "[32, 3, 224, 224]" has spaces.
void take_options(const std::string& text, ProblemText& problem) {
  using Field = std::string ProblemText::*;
  constexpr std::pair<std::string_view, Field> kOptions[] = {{"input", &ProblemText::input},
                                                             {"filter", &ProblemText::filter},
                                                             {"pad", &ProblemText::pad},
                                                             {"padding", &ProblemText::pad},
                                                             {"stride", &ProblemText::stride},
                                                             {"dilation", &ProblemText::dilation},
                                                             {"groups", &ProblemText::groups},
                                                             {"type", &ProblemText::type},
                                                             {"dtype", &ProblemText::type},
                                                             {"layout", &ProblemText::layout},
                                                             {"math", &ProblemText::math},
                                                             {"pass", &ProblemText::pass},
                                                             {"workspace", &ProblemText::workspace},
                                                             {"device", &ProblemText::device},
                                                             {"output-type", &ProblemText::output_type},
                                                             {"zero-point", &ProblemText::zero_point}};
  problem.unknown = trim(text.substr(0, text.find("--")));
  for (size_t start = text.find("--"); start != std::string::npos;) {
    const size_t end = text.find("--", start + 2);
    const std::string option = trim(text.substr(start + 2, end - start - 2));
    const size_t name_end = std::min(option.find_first_of(" \t="), option.size());
    const std::string name = option.substr(0, name_end),
                      value = trim(option.substr(std::min(name_end + 1, option.size())));
    const auto* const known =
        std::find_if(std::begin(kOptions), std::end(kOptions), [&](const auto& each) { return each.first == name; });
    if (known != std::end(kOptions)) {
      if (value.empty()) throw std::runtime_error("--" + name + " has no value");
      problem.*known->second = value;
    } else if (option == "flip") {
      problem.flip = true;
    } else if (name != "algorithm" && problem.unknown.empty()) {
      problem.unknown = "--" + option;
    }
    start = end;
  }
}

// False if it is not one that describes the convolution.
bool take_item(const std::string& item, ProblemText& problem) {
  constexpr std::string_view kStrides = " strides ", kZero = "w zero point ";
  const size_t tensor = item.empty() ? std::string_view::npos : std::string_view("xwy").find(item[0]);
  if (tensor != std::string_view::npos && item.compare(1, kStrides.size(), kStrides) == 0) {
    problem.strides.at(tensor) = item.substr(1 + kStrides.size());
    return true;
  }
  if (item.compare(0, kZero.size(), kZero) == 0) {
    problem.w_zero_point = item.substr(kZero.size());
    return true;
  }
  problem.float_dw = problem.float_dw || item == "float dw";
  problem.uint8_w = problem.uint8_w || item == "uint8 w";
  return item == "float dw" || item == "uint8 w";
}

// A comma before a letter begins an item, and any other is part of a list of sizes.
std::vector<std::string> split_at_items(const std::string& text) {
  std::vector<std::string> parts(1);
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t next = text[at] == ',' ? text.find_first_not_of(' ', at + 1) : std::string::npos;
    if (next != std::string::npos && text[next] >= 'a' && text[next] <= 'z') {
      parts.emplace_back();
    } else {
      parts.back() += text[at];
    }
  }
  for (std::string& part : parts) part = trim(part);
  return parts;
}

void set_padding(Window& window, const Sizes& x, const Sizes& w, const std::string& text) {
  const size_t rank = window.stride.size(), colon = text.find(':');
  const bool same = text == "same";
  window.pad_before = per_axis(same || text == "valid" ? "" : text.substr(0, colon), rank, 0);
  window.pad_after = colon == std::string::npos ? window.pad_before : per_axis(text.substr(colon + 1), rank, 0);
  for (size_t axis = 0; same && axis < rank; ++axis) {
    const int64_t size = x[axis + 2], taps = w[axis + 2], dilation = window.dilation[axis];
    if (size < 1 || taps < 1 || taps - 1 > kLargestSize / dilation) continue;  // the library names the mistake
    const int64_t total = std::max<int64_t>((taps - 1) * dilation - (size - 1) % window.stride[axis], 0);
    window.pad_before[axis] = total / 2;
    window.pad_after[axis] = total - total / 2;
  }
}

size_t choose_or_first(const std::string& field, const std::string& text, const Names& names) {
  return text.empty() ? 0 : naming(field, [&] { return choose(text, names); });
}

int parse_zero_point(const std::string& field, const std::string& text, convprimDataType_t type) {
  if (text.empty()) return 0;
  return naming(field, [&] {
    const int64_t zero = parse_integer(text), least = type == CONVPRIM_DATA_INT8 ? INT8_MIN : 0;
    const int64_t most = type == CONVPRIM_DATA_INT8 ? INT8_MAX : type == CONVPRIM_DATA_UINT8 ? UINT8_MAX : 0;
    if (zero < least || zero > most)
      throw std::runtime_error(type_names()[type][0] + " has no zero point of " + quote(text));
    return int(zero);
  });
}

}  // namespace

ProblemText split_problem(std::string_view line) {
  const std::string text = replace_all(replace_all(lower(trim(line)), "'", ""), "\"", "");
  const size_t remark = std::min(text.find('#'), text.size());
  const std::vector<std::string> parts = split_at_items(text.substr(0, remark));
  ProblemText problem;
  take_options(parts[0], problem);
  for (size_t i = 1; i < parts.size(); ++i)
    if (!take_item(parts[i], problem) && problem.unknown.empty()) problem.unknown = parts[i];
  for (const std::string& item : split_at_items(text.substr(remark))) take_item(item, problem);
  return problem;
}

Sizes per_axis(const std::string& text, size_t rank, int64_t least) {
  Sizes sizes = trim(text).empty() ? Sizes{least} : parse_sizes(text);
  if (sizes.size() == 1) sizes.resize(rank, sizes[0]);
  if (sizes.size() != rank)
    throw std::runtime_error(quote(text) + " has " + std::to_string(sizes.size()) + " sizes, but the input has " +
                             std::to_string(rank) + " spatial axes");
  for (const int64_t size : sizes)
    if (size < least || size > kLargestSize)
      throw std::runtime_error(quote(text) + " must be between " + std::to_string(least) + " and 2^48");
  return sizes;
}

Window parse_window(const Sizes& x, const Sizes& w, const WindowText& text, const std::string& prefix) {
  if (x.size() < 3 || x.size() > CONVPRIM_MAX_RANK)
    throw std::runtime_error(prefix + "input: " + join_sizes(x) +
                             " must be the batch, the channels and 1 to 3 spatial sizes");
  if (w.size() != x.size())
    throw std::runtime_error(prefix + "filter: " + join_sizes(w) + " must have " + std::to_string(x.size()) +
                             " sizes like the input: output channels, input channels per group, then the taps");
  const size_t rank = x.size() - 2;
  Window window{naming(prefix + "stride", [&] { return per_axis(text.stride, rank, 1); }),
                naming(prefix + "dilation", [&] { return per_axis(text.dilation, rank, 1); })};
  naming(prefix + "pad", [&] { set_padding(window, x, w, lower(trim(text.pad))); });
  return window;
}

Format parse_format(const ProblemText& text, const std::string& prefix) {
  Format format{convprimDataType_t(choose_or_first(prefix + "type", text.type, type_names())),
                convprimLayout_t(choose_or_first(prefix + "layout", text.layout, layout_names())),
                convprimMath_t(choose_or_first(prefix + "math", text.math, math_names()))};
  if (format.type == CONVPRIM_DATA_INT32) throw std::runtime_error(prefix + "type: only an output can be int32");
  if (plain(text.type) == "tf32") {
    if (format.math == CONVPRIM_MATH_STRICT)
      throw std::runtime_error(prefix + "type tf32 contradicts " + prefix + "math strict");
    format.math = CONVPRIM_MATH_TF32;
  }
  return format;
}

std::array<Elements, 3> parse_elements(const ProblemText& text, convprimDataType_t type, convprimPass_t pass,
                                       const std::string& prefix) {
  const Elements input{type, parse_zero_point(prefix + "zero-point", text.zero_point, type)};
  Elements w{type}, output{type};
  if (!text.output_type.empty())
    output.type = convprimDataType_t(choose_or_first(prefix + "output-type", text.output_type, type_names()));
  if (output.type != type && !is_8_bit(type))
    throw std::runtime_error(prefix + "output-type: only an 8-bit problem has an output of another type");
  if (type == CONVPRIM_DATA_INT8 || type == CONVPRIM_DATA_UINT8)
    w.type = text.uint8_w ? CONVPRIM_DATA_UINT8 : CONVPRIM_DATA_INT8;
  if (text.float_dw) w.type = CONVPRIM_DATA_FLOAT;
  w.zero_point = parse_zero_point("w zero point", text.w_zero_point, w.type);
  return pass == CONVPRIM_PASS_BACKWARD_DATA ? std::array{output, w, input} : std::array{input, w, output};
}

std::vector<convprimPass_t> parse_passes(const std::string& text, convprimDataType_t type, const std::string& prefix) {
  static const Names names = {{"forward", "fwd", "fprop"},
                              {"backward_data", "bwd_data", "dgrad"},
                              {"backward_filter", "bwd_filter", "backward_weight", "backward_weights", "wgrad"},
                              {"all"}};
  const size_t chosen = choose_or_first(prefix + "pass", text, names);
  if (chosen + 1 < names.size()) return {convprimPass_t(chosen)};
  if (is_8_bit(type)) return {CONVPRIM_PASS_FORWARD, CONVPRIM_PASS_BACKWARD_DATA};
  return {CONVPRIM_PASS_FORWARD, CONVPRIM_PASS_BACKWARD_DATA, CONVPRIM_PASS_BACKWARD_FILTER};
}

int64_t parse_groups(const std::string& text) {
  return text.empty() ? 1 : naming("--groups", [&] { return parse_integer(text); });
}

Sizes parse_strides(const std::string& text, const Sizes& dims) {
  Sizes strides = parse_sizes(text);
  if (strides.size() != dims.size())
    throw std::runtime_error("the strides " + quote(text) + " do not go with the sizes " + join_sizes(dims));
  return strides;
}

const Names& type_names() {
  static const Names names = {{"f32", "float", "float32", "fp32", "single", "tf32"},
                              {"f64", "double", "float64", "fp64"},
                              {"f16", "half", "float16", "fp16"},
                              {"bf16", "bfloat16", "bfloat"},
                              {"int8", "i8", "s8"},
                              {"uint8", "u8"},
                              {"fp8", "e4m3", "fp8_e4m3", "float8", "float8_e4m3fn"},
                              {"int32", "i32", "s32"}};
  return names;
}

const Names& layout_names() {
  static const Names names = {{"nchw", "ncw", "ncl", "ncdhw", "channels_first", "contiguous_format"},
                              {"nhwc", "nwc", "nlc", "ndhwc", "channels_last", "channels_last_3d"}};
  return names;
}

const Names& math_names() {
  static const Names names = {{"default"}, {"tf32"}, {"strict"}};
  return names;
}

}  // namespace convprim::words
