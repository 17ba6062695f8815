#include "request.h"

#include <algorithm>

namespace cli {
namespace {

using bench::naming;

// For each value of an enum, its own name and then the others that people use.
using Names = std::vector<std::vector<std::string>>;
const Names kTypes = {{"f32", "float", "float32", "fp32", "single", "tf32"},
                      {"f64", "double", "float64", "fp64"},
                      {"f16", "half", "float16", "fp16"},
                      {"bf16", "bfloat16", "bfloat"}};
const Names kLayouts = {{"nchw", "ncw", "ncl", "ncdhw", "channels_first"},
                        {"nhwc", "nwc", "nlc", "ndhwc", "channels_last", "channels_last_3d"}};
const Names kMaths = {{"default"}, {"tf32"}, {"strict"}};
const Names kPasses = {{"forward", "fwd", "fprop"},
                       {"backward_data", "bwd_data", "dgrad"},
                       {"backward_filter", "bwd_filter", "backward_weight", "backward_weights", "wgrad"},
                       {"all"}};
const Names kAlgorithms = {{"auto", "best"}, {"direct"}, {"im2col", "gemm"}, {"implicit_gemm"}, {"fft"}, {"all"}};

// Without letter case, word separators, or the library that it was copied from.
std::string plain(const std::string& text) {
  std::string word = bench::lower(bench::trim(text));
  for (const std::string_view library : {"torch.", "numpy.", "np."})
    if (word.rfind(library, 0) == 0) word.erase(0, library.size());
  word.erase(std::remove_if(word.begin(), word.end(), [](char c) { return c == '_' || c == '-' || c == ' '; }),
             word.end());
  return word;
}

size_t choose(const std::string& flag, const std::string& text, const Names& names) {
  std::string choices;
  for (size_t value = 0; value < names.size(); ++value) {
    for (const std::string& name : names[value])
      if (plain(name) == plain(text)) return value;
    choices += (value == 0 ? "" : value + 1 == names.size() ? " or " : ", ") + names[value][0];
  }
  throw std::runtime_error(flag + ": " + bench::quote(text) + " is not " + choices);
}

bench::Configuration parse_configuration(const Arguments& arguments) {
  bench::Configuration configuration{convprimDataType_t(choose("--type", arguments.type, kTypes)),
                                     convprimLayout_t(choose("--layout", arguments.layout, kLayouts)),
                                     convprimMath_t(choose("--math", arguments.math, kMaths))};
  if (plain(arguments.type) == "tf32") {
    if (configuration.math == CONVPRIM_MATH_STRICT) throw std::runtime_error("--type tf32 contradicts --math strict");
    configuration.math = CONVPRIM_MATH_TF32;
  }
  return configuration;
}

std::vector<bench::Layer> parse_layers(const Arguments& arguments) {
  if (!arguments.layers.empty()) {
    for (const auto& [flag, text] : {std::pair{"--input", arguments.input},
                                     {"--filter", arguments.filter},
                                     {"--pad", arguments.pad},
                                     {"--stride", arguments.stride},
                                     {"--dilation", arguments.dilation},
                                     {"--groups", arguments.groups}})
      if (!text.empty())
        throw std::runtime_error(
            flag + (" cannot go with a layer list, and " + bench::quote(arguments.layers) + " was taken as one"));
    return bench::read_layers(arguments.layers);
  }
  if (arguments.input.empty() || arguments.filter.empty())
    throw std::runtime_error(std::string(arguments.input.empty() ? "--input" : "--filter") +
                             " is missing: give --input 32x192x40x40 --filter 192x192x3x3, or --layers FILE");
  bench::Layer layer;
  layer.x = naming("--input", [&] { return bench::parse_sizes(arguments.input); });
  layer.w = naming("--filter", [&] { return bench::parse_sizes(arguments.filter); });
  if (!arguments.groups.empty())
    layer.groups = naming("--groups", [&] { return bench::parse_integer(arguments.groups); });
  bench::complete_layer(layer, {arguments.stride, arguments.pad, arguments.dilation}, "--");
  return {layer};
}

}  // namespace

Request::Request(const Arguments& arguments)
    : workspace_limit(naming("--workspace", [&] { return bench::parse_bytes(arguments.workspace); })),
      kernels(arguments.kernels) {
  const bench::Configuration configuration = parse_configuration(arguments);
  const size_t chosen = choose("--algorithm", arguments.algorithm, kAlgorithms);
  if (chosen < bench::kAlgorithmNames.size()) algorithm = convprimAlgorithm_t(chosen);
  const size_t wanted = choose("--pass", arguments.pass, kPasses), all = bench::kPassNames.size();
  is_list = !arguments.layers.empty() || wanted == all;
  for (bench::Layer& layer : parse_layers(arguments)) {
    layer.flipped = arguments.flip;
    for (size_t pass = 0; pass < all; ++pass)
      if (wanted == pass || wanted == all) problems.push_back({layer, configuration, convprimPass_t(pass)});
  }
}

Ranking Request::rank(convprimHandle_t handle, const bench::ConvolutionProblem& problem) const {
  Ranking ranking = bench::query(kernels ? convprimListConvolutionKernels : convprimRankConvolutionAlgorithms, handle,
                                 problem.layer, problem.configuration, problem.pass, workspace_limit);
  if (algorithm == CONVPRIM_ALGO_AUTO) return {ranking.at(0)};
  auto other = [&](const convprimAlgorithmResult_t& result) { return algorithm && result.algorithm != algorithm; };
  ranking.erase(std::remove_if(ranking.begin(), ranking.end(), other), ranking.end());
  return ranking;
}

void Request::require_runnable(const std::string& device) const {
  if (problems[0].layer.x[0] == 0) throw std::runtime_error("--input: an empty batch has nothing to time");
  if (is_card(device))
    throw std::runtime_error("--device: " + bench::quote(device) +
                             " is a card's description, for `query` alone: give auto, host or a GPU's number");
}

void Request::print_json(const Json& answers) const { print(is_list ? answers : answers.at(0)); }

bool is_card(const std::string& device) { return std::count(kCards.begin(), kCards.end(), plain(device)) > 0; }

bench::Handle open_card(const std::string& device) {
  convprimHandle_t handle = nullptr;
  bench::check(convprimCreateForCard(&handle, plain(device).c_str()));
  return {handle, convprimDestroy};
}

void configure(convprimHandle_t handle, const Arguments& arguments) {
  bench::check(convprimSetHostThreads(handle, arguments.threads));
  if (!arguments.tuning.empty())
    naming("--tuning", [&] { bench::check(convprimImportTuning(handle, arguments.tuning.c_str())); });
}

std::string describe(const bench::ConvolutionProblem& problem) {
  using bench::join_sizes;
  const auto& [layer, configuration, pass] = problem;
  std::string text = layer.name.empty() ? "" : bench::quote(layer.name) + ": ";
  text += "input " + join_sizes(layer.x) + ", filter " + join_sizes(layer.w) + ", output " + join_sizes(layer.y);
  text += std::string(", ") + bench::kPassNames.at(pass) + ", " + kTypes[configuration.type][0] + " " +
          kLayouts[configuration.layout][0];
  return configuration.math == CONVPRIM_MATH_DEFAULT ? text : text + ", " + kMaths[configuration.math][0] + " math";
}

std::string describe_bytes(double bytes) {
  constexpr std::array<const char*, 5> kFormats = {"%.0f B", "%.1f KB", "%.1f MB", "%.1f GB", "%.1f TB"};
  size_t power = 0;
  for (; bytes >= 1024 && power + 1 < kFormats.size(); ++power) bytes /= 1024;
  return bench::format_number(kFormats.at(power), bytes);
}

Json to_json(const bench::ConvolutionProblem& problem) {
  const auto& [layer, configuration, pass] = problem;
  return {{"name", layer.name.empty() ? Json() : Json(layer.name)},
          {"input", layer.x},
          {"filter", layer.w},
          {"output", layer.y},
          {"pad_before", layer.pad_before},
          {"pad_after", layer.pad_after},
          {"stride", layer.stride},
          {"dilation", layer.dilation},
          {"groups", layer.groups},
          {"flip", layer.flipped},
          {"type", kTypes[configuration.type][0]},
          {"layout", kLayouts[configuration.layout][0]},
          {"math", kMaths[configuration.math][0]},
          {"pass", bench::kPassNames.at(pass)}};
}

Json to_json(const convprimAlgorithmResult_t& result) {
  const bool runs = result.status == CONVPRIM_STATUS_SUCCESS;
  return {{"algorithm", bench::kAlgorithmNames.at(result.algorithm)},
          {"kernel", result.kernel},
          {"status", runs                                                   ? "ok"
                     : result.status == CONVPRIM_STATUS_WORKSPACE_TOO_SMALL ? "workspace_too_small"
                                                                            : "not_supported"},
          {"reason", runs ? Json() : Json(result.reason)},
          {"estimate_us", result.microseconds},
          {"tuned", result.measured != 0},
          {"workspace_bytes", result.workspace},
          {"least_workspace_bytes", result.leastWorkspace}};
}

void print(const Json& json) { std::printf("%s\n", json.dump(2, ' ', false, Json::error_handler_t::replace).c_str()); }

}  // namespace cli
