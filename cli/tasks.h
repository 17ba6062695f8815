// The problems that the arguments describe: one, a layer list's, or a log's.
#pragma once
#include "arguments.h"
#include "row.h"

namespace cli {

struct Task {
  bench::ConvolutionProblem problem;
  size_t workspace_limit = SIZE_MAX;
  // What only a log says.
  std::array<bench::Sizes, 3> strides;  // of x, w and y, where they are not packed
  bool float_dw = false;
  int64_t calls = 1;

  // Equal for tasks that differ at most in name, workspace limit and calls.
  std::string identity() const;
};

struct Descriptors {
  bench::Tensor x, w, y;
  bench::Convolution conv;

  explicit Descriptors(const Task& task);
};

enum class Source { kOptions, kLayerList, kLog };

struct Tasks {
  Source source = Source::kOptions;
  std::vector<Task> list;
  std::string device;  // as typed, but `host` for a log of calls on the host
};

// An option that was typed holds for every row or line, in place of what that says.
Tasks read_tasks(const Arguments& arguments);
// The same for a file's text, of which `more` gives the rest.
Tasks parse_tasks(const Arguments& arguments, const std::string& text, const std::function<std::string()>& more);

// Makes one of the tasks with the same identity, which has the calls of all and the largest limit.
void merge_equal(std::vector<Task>& tasks);

}  // namespace cli
