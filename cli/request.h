// What the subcommands share: the problems, their ranking, and how both are shown.
#pragma once
#include <nlohmann/json.hpp>

#include "parts.h"

namespace cli {

using Json = nlohmann::ordered_json;
using Ranking = std::vector<convprimAlgorithmResult_t>;

inline constexpr std::array kCards = {"h100", "h200", "a100", "rtx4090", "t4", "b200", "rtx5090"};
std::string card_list();  // with commas between them

struct Request : Tasks {
  std::optional<convprimAlgorithm_t> algorithm;  // AUTO: the best alone
  Parts parts;
  bool kernels = false;
  bool is_list = false;  // a file or all passes, whose JSON is an array

  explicit Request(const Arguments& arguments);

  // The fastest first, and the refused last.
  Ranking rank(convprimHandle_t handle, const Task& task) const;
  // Orders a log's problems by the estimated time of all their calls. A layer list keeps its order.
  void put_costly_first(convprimHandle_t handle);
  void require_runnable() const;
  void print_json(const Json& answers) const;
};

Ranking list_kernels(convprimHandle_t handle, const Task& task);

bool is_card(const std::string& device);
bench::Handle open_card(const std::string& device);
// Applies --threads and --tuning.
void configure(convprimHandle_t handle, const Arguments& arguments);

std::string describe(const Task& task);
std::string describe_time(double microseconds);
std::string describe_bytes(double bytes);
Json to_json(const Task& task);
Json to_json(const convprimAlgorithmResult_t& result);
void print(const Json& json);

}  // namespace cli
