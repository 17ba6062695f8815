// What the subcommands share: the problems that the arguments describe, their ranking, and how both are shown.
#pragma once
#include <nlohmann/json.hpp>

#include "arguments.h"
#include "row.h"

namespace cli {

using Json = nlohmann::ordered_json;
using Ranking = std::vector<convprimAlgorithmResult_t>;

constexpr std::array<const char*, 3> kCards = {"h100", "a100", "rtx4090"};

struct Request {
  std::vector<bench::ConvolutionProblem> problems;
  size_t workspace_limit = SIZE_MAX;
  std::optional<convprimAlgorithm_t> algorithm;  // AUTO: the best alone
  bool kernels = false;
  bool is_list = false;  // a layer list or all passes, whose JSON is an array

  explicit Request(const Arguments& arguments);

  // The fastest first, and the refused last.
  Ranking rank(convprimHandle_t handle, const bench::ConvolutionProblem& problem) const;
  void require_runnable(const std::string& device) const;
  void print_json(const Json& answers) const;
};

bool is_card(const std::string& device);
bench::Handle open_card(const std::string& device);
// Applies --threads and --tuning.
void configure(convprimHandle_t handle, const Arguments& arguments);

std::string describe(const bench::ConvolutionProblem& problem);
std::string describe_bytes(double bytes);
Json to_json(const bench::ConvolutionProblem& problem);
Json to_json(const convprimAlgorithmResult_t& result);
void print(const Json& json);

}  // namespace cli
