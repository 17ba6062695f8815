#include "request.h"

#include <algorithm>
#include <map>

namespace cli {
namespace {

using bench::naming;
using bench::plain;

Ranking ask(decltype(convprimListConvolutionKernels)* function, convprimHandle_t handle, const Task& task) {
  const Descriptors given(task);
  return bench::query(function, handle, task.problem.pass, given.x, given.w, given.conv, given.y, task.workspace_limit);
}

}  // namespace

Request::Request(const Arguments& arguments)
    : Tasks(read_tasks(arguments)),
      parts(naming("--fuse", [&] { return Parts(arguments.parts); })),
      kernels(arguments.kernels),
      is_list(source != Source::kOptions || list.size() > 1) {
  const bench::Names names = {{"auto", "best"}, {"direct"}, {"im2col", "gemm"}, {"implicit_gemm"}, {"fft"}, {"all"}};
  const size_t chosen = naming("--algorithm", [&] { return bench::choose(arguments.algorithm, names); });
  if (chosen < bench::kAlgorithmNames.size()) algorithm = convprimAlgorithm_t(chosen);
  // CONVPRIM_LOG may still name the log from the program's run, and this run's calls must not be added to it.
  if (bench::is_same_file(arguments.layers, std::getenv("CONVPRIM_LOG")))
    bench::check(convprimSetLogCallback([](const char*, void*) {}, nullptr));
}

Ranking list_kernels(convprimHandle_t handle, const Task& task) {
  return ask(convprimListConvolutionKernels, handle, task);
}

Ranking Request::rank(convprimHandle_t handle, const Task& task) const {
  Ranking ranking;
  if (parts.empty()) {
    ranking = kernels ? list_kernels(handle, task) : ask(convprimRankConvolutionAlgorithms, handle, task);
  } else {
    for (const convprimAlgorithmResult_t& result : naming("--fuse", [&] { return parts.list_kernels(handle, task); })) {
      auto is_same = [&](const convprimAlgorithmResult_t& better) { return better.algorithm == result.algorithm; };
      if (kernels || std::none_of(ranking.begin(), ranking.end(), is_same)) ranking.push_back(result);
    }
  }
  if (algorithm == CONVPRIM_ALGO_AUTO) return {ranking.at(0)};
  auto other = [&](const convprimAlgorithmResult_t& result) { return algorithm && result.algorithm != algorithm; };
  ranking.erase(std::remove_if(ranking.begin(), ranking.end(), other), ranking.end());
  return ranking;
}

void Request::put_costly_first(convprimHandle_t handle) {
  if (source != Source::kLog) return;
  std::multimap<double, Task, std::greater<>> by_cost;
  for (const Task& task : list) {
    const double estimate = naming(describe(task), [&] { return list_kernels(handle, task).at(0).microseconds; });
    by_cost.emplace(double(task.calls) * estimate, task);
  }
  list.clear();
  for (const auto& [cost, task] : by_cost) list.push_back(task);
}

void Request::require_runnable() const {
  if (list[0].problem.layer.x[0] == 0) throw std::runtime_error("--input: an empty batch has nothing to time");
  if (is_card(device))
    throw std::runtime_error("--device: " + bench::quote(device) +
                             " is a card's description, for `query` alone: give auto, host or a GPU's number");
}

void Request::print_json(const Json& answers) const { print(is_list ? answers : answers.at(0)); }

std::string card_list() {
  std::string list;
  for (const char* card : kCards) list += (list.empty() ? "" : ", ") + std::string(card);
  return list;
}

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

std::string describe(const Task& task) {
  using bench::join_sizes;
  const auto& [layer, configuration, pass] = task.problem;
  std::string text = layer.name.empty() ? "" : bench::quote(layer.name) + ": ";
  text += "input " + join_sizes(layer.x) + ", filter " + join_sizes(layer.w) + ", output " + join_sizes(layer.y);
  text += std::string(", ") + bench::kPassNames.at(pass) + ", " + bench::type_names()[configuration.type][0] + " " +
          bench::layout_names()[configuration.layout][0];
  if (configuration.math != CONVPRIM_MATH_DEFAULT) text += ", " + bench::math_names()[configuration.math][0] + " math";
  if (task.elements[1].type == CONVPRIM_DATA_FLOAT && configuration.type != CONVPRIM_DATA_FLOAT) text += ", float dw";
  if (task.output().type != configuration.type) text += ", output in " + bench::type_names()[task.output().type][0];
  if (task.input().zero_point != 0) text += ", zero point " + std::to_string(task.input().zero_point);
  for (size_t i = 0; i < task.strides.size(); ++i)
    if (!task.strides.at(i).empty())
      text += std::string(", ") + "xwy"[i] + " strides " + join_sizes(task.strides.at(i));
  return task.calls == 1 ? text : text + ", " + std::to_string(task.calls) + " calls";
}

std::string describe_time(double microseconds) {
  return microseconds < 1e4 ? bench::format_number("%.1f us", microseconds)
                            : bench::format_number("%.1f ms", microseconds / 1e3);
}

std::string describe_bytes(double bytes) {
  constexpr std::array<const char*, 5> kFormats = {"%.0f B", "%.1f KB", "%.1f MB", "%.1f GB", "%.1f TB"};
  size_t power = 0;
  for (; bytes >= 1024 && power + 1 < kFormats.size(); ++power) bytes /= 1024;
  return bench::format_number(kFormats.at(power), bytes);
}

Json to_json(const Task& task) {
  const auto& [layer, configuration, pass] = task.problem;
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
          {"type", bench::type_names()[configuration.type][0]},
          {"output_type", bench::type_names()[task.output().type][0]},
          {"zero_point", task.input().zero_point},
          {"layout", bench::layout_names()[configuration.layout][0]},
          {"math", bench::math_names()[configuration.math][0]},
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
