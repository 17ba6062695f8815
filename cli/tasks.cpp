#include "tasks.h"

#include <algorithm>
#include <unordered_map>

#include "log_file.h"

namespace cli {
namespace {

using bench::naming;
using bench::ProblemText;

bench::Layer parse_layer(const ProblemText& text) {
  bench::Layer layer;
  layer.x = naming("--input", [&] { return bench::parse_sizes(text.input); });
  layer.w = naming("--filter", [&] { return bench::parse_sizes(text.filter); });
  layer.groups = bench::parse_groups(text.groups);
  bench::complete_layer(layer, {text.stride, text.pad, text.dilation}, "--");
  return layer;
}

ProblemText overridden(ProblemText text, const ProblemText& typed) {
  if (!typed.layout.empty()) text.strides = {};
  if (!typed.type.empty()) text.output_type = text.zero_point = text.w_zero_point = "";
  for (const auto field : {&ProblemText::type, &ProblemText::layout, &ProblemText::math, &ProblemText::pass,
                           &ProblemText::workspace, &ProblemText::output_type, &ProblemText::zero_point})
    if (!(typed.*field).empty()) text.*field = typed.*field;
  text.flip = text.flip || typed.flip;
  return text;
}

// One for each pass.
void add_tasks(std::vector<Task>& tasks, bench::Layer layer, const ProblemText& text, const std::string& prefix,
               int64_t calls = 1) {
  const auto [type, layout, math] = bench::parse_format(text, prefix);
  layer.flipped = text.flip;
  Task task{{layer, {type, layout, math}}};
  if (!text.workspace.empty())
    task.workspace_limit = naming("--workspace", [&] { return bench::parse_bytes(text.workspace); });
  const std::array<const bench::Sizes*, 3> dims = {&layer.x, &layer.w, &layer.y};
  for (size_t i = 0; i < dims.size(); ++i)
    if (!text.strides.at(i).empty()) task.strides.at(i) = bench::parse_strides(text.strides.at(i), *dims.at(i));
  task.calls = calls;
  for (const convprimPass_t pass : bench::parse_passes(text.pass, type, prefix)) {
    task.problem.pass = pass;
    ProblemText of_pass = text;
    of_pass.float_dw = text.float_dw && pass == CONVPRIM_PASS_BACKWARD_FILTER && bench::element_bytes(type) == 2;
    task.elements = bench::parse_elements(of_pass, type, pass, prefix);
    tasks.push_back(task);
  }
}

Tasks tasks_of_list(const Arguments& arguments, const std::string& text) {
  Tasks tasks{Source::kLayerList, {}, arguments.device};
  for (const bench::ListedLayer& listed : bench::parse_layer_list(text)) {
    ProblemText row;
    row.type = listed.type;
    row.layout = listed.layout;
    row.math = listed.math;
    row.pass = listed.pass;
    naming("row " + std::to_string(listed.row),
           [&] { add_tasks(tasks.list, listed.layer, overridden(row, arguments.problem), ""); });
  }
  return tasks;
}

bench::Tensor describe_tensor(const Task& task, size_t which, const bench::Sizes& dims) {
  const auto [type, zero_point] = task.elements.at(which);
  const bench::Sizes& strides = task.strides.at(which);
  bench::Tensor tensor = bench::make_tensor(dims, {type, task.problem.configuration.layout});
  if (!strides.empty())
    bench::check(convprimSetTensorDescriptor(tensor.get(), type, int(dims.size()), dims.data(), strides.data()));
  if (zero_point != 0) bench::check(convprimSetTensorQuantization(tensor.get(), 1, zero_point));
  return tensor;
}

bool is_host(const std::string& device) { return bench::plain(device) == "host" || bench::plain(device) == "cpu"; }

// A run has one device. Of a log with calls on both kinds, it takes those on its own.
Tasks tasks_of_log(const Arguments& arguments, const std::vector<LoggedLine>& lines) {
  Tasks tasks{Source::kLog, {}, arguments.device};
  const auto on_host = size_t(
      std::count_if(lines.begin(), lines.end(), [](const LoggedLine& line) { return is_host(line.problem.device); }));
  if (on_host == lines.size() && bench::plain(tasks.device) == "auto") tasks.device = "host";
  const bool is_mixed = on_host > 0 && on_host < lines.size();
  for (const LoggedLine& line : lines) {
    if (is_mixed && is_host(line.problem.device) != is_host(tasks.device)) continue;
    naming("line " + std::to_string(line.first_line), [&] {
      const bench::Layer layer = parse_layer(line.problem);
      if (layer.x[0] > 0) add_tasks(tasks.list, layer, overridden(line.problem, arguments.problem), "--", line.calls);
    });
  }
  merge_equal(tasks.list);
  if (tasks.list.empty()) throw std::runtime_error("the log has no convolution");
  if (is_mixed)
    std::fprintf(stderr, "note: the log's calls on %s are left out: --device chooses\n",
                 is_host(tasks.device) ? "a GPU" : "the host");
  return tasks;
}

}  // namespace

std::string Task::identity() const {
  const auto& [layer, configuration, pass] = problem;
  std::string text = configuration.name() + std::to_string(configuration.math);
  for (const bench::Sizes& sizes :
       {layer.x, layer.w, layer.stride, layer.pad_before, layer.pad_after, layer.dilation, strides[0], strides[1],
        strides[2], bench::Sizes{layer.groups, int(layer.flipped), pass}})
    text += " " + bench::join_sizes(sizes);
  for (const auto& [type, zero_point] : elements) text += " " + bench::join_sizes({type, zero_point});
  return text;
}

Descriptors::Descriptors(const Task& task) : conv(make_convolution(task.problem.layer, task.problem.configuration)) {
  const bench::Layer& layer = task.problem.layer;
  x = describe_tensor(task, 0, layer.x);
  w = describe_tensor(task, 1, layer.w);
  y = describe_tensor(task, 2, layer.y);
}

Tasks parse_tasks(const Arguments& arguments, const std::string& text, const std::function<std::string()>& more) {
  if (text.empty())
    throw std::runtime_error("the file is empty: it has no header of a layer list, and no line of a log");
  return is_log(text) ? tasks_of_log(arguments, read_log(text, more)) : tasks_of_list(arguments, text);
}

Tasks read_tasks(const Arguments& arguments) {
  const ProblemText& typed = arguments.problem;
  Tasks tasks{Source::kOptions, {}, arguments.device};
  if (arguments.layers.empty()) {
    if (typed.input.empty() || typed.filter.empty())
      throw std::runtime_error(std::string(typed.input.empty() ? "--input" : "--filter") +
                               " is missing: give --input 32x192x40x40 --filter 192x192x3x3, a layer list or a log");
    add_tasks(tasks.list, parse_layer(typed), typed, "--");
    return tasks;
  }
  for (const auto& [flag, text] : {std::pair{"--input", typed.input},
                                   {"--filter", typed.filter},
                                   {"--pad", typed.pad},
                                   {"--stride", typed.stride},
                                   {"--dilation", typed.dilation},
                                   {"--groups", typed.groups}})
    if (!text.empty())
      throw std::runtime_error(
          flag + (" cannot go with a layer list, and " + bench::quote(arguments.layers) + " was taken as one"));
  add_tasks(tasks.list, {}, typed, "--");  // so that a mistake in an option is not laid on the file
  return naming(arguments.layers, [&] {
    bench::InputFile file(arguments.layers);
    return parse_tasks(arguments, file.read(), [&] { return file.read(); });
  });
}

void merge_equal(std::vector<Task>& tasks) {
  std::vector<Task> merged;
  std::unordered_map<std::string, size_t> places;
  for (Task& task : tasks) {
    const auto [place, is_new] = places.try_emplace(task.identity(), merged.size());
    if (is_new) {
      merged.push_back(std::move(task));
      continue;
    }
    Task& first = merged[place->second];
    first.calls += task.calls;
    first.workspace_limit = std::max(first.workspace_limit, task.workspace_limit);
  }
  tasks = std::move(merged);
}

}  // namespace cli
