// The problems that the arguments describe: one, a layer list's, or a log's.
#pragma once
#include "arguments.h"
#include "row.h"

namespace cli {

struct Task {
  bench::ConvolutionProblem problem;
  size_t workspace_limit = SIZE_MAX;
  std::array<bench::Elements, 3> elements;  // of x, w and y
  // What only a log says.
  std::array<bench::Sizes, 3> strides;  // where they are not packed
  int64_t calls = 1;

  // Equal for tasks that differ at most in name, workspace limit and calls.
  std::string identity() const;
  const bench::Elements& input() const { return elements[problem.pass == CONVPRIM_PASS_BACKWARD_DATA ? 2 : 0]; }
  const bench::Elements& output() const { return elements[problem.pass == CONVPRIM_PASS_BACKWARD_DATA ? 0 : 2]; }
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
