// convprim tune: the library's timed search on each problem, kept in a tuning file.
#include "progress.h"
#include "request.h"

namespace cli {
namespace {

// Nothing if no kernel could be timed.
std::optional<convprimAlgorithmResult_t> search(convprimHandle_t handle, const bench::ConvolutionProblem& problem,
                                                size_t workspace_limit, double seconds) {
  const auto& [layer, configuration, pass] = problem;
  const bench::Tensor x = make_tensor(layer.x, configuration), w = make_tensor(layer.w, configuration),
                      y = make_tensor(layer.y, configuration);
  convprimAlgorithmResult_t best{};
  int count = 0;
  bench::check(convprimFindConvolutionAlgorithms(handle, pass, x.get(), w.get(),
                                                 make_convolution(layer, configuration).get(), y.get(), workspace_limit,
                                                 seconds, 1, &count, &best));
  return best.measured != 0 ? std::optional(best) : std::nullopt;
}

}  // namespace

int run_tune(const Arguments& arguments) {
  const Request request(arguments);
  request.require_runnable(arguments.device);
  if (arguments.tuning.empty()) throw std::runtime_error("--output is missing: name the tuning file to write");
  const bench::Handle handle = bench::naming("--device", [&] { return bench::open_handle(arguments.device); });
  bench::check(convprimSetHostThreads(handle.get(), arguments.threads));
  // Only this run's findings are saved, and after each problem, so that a run that is stopped keeps them.
  const auto save = [&] {
    bench::naming("--output", [&] { bench::check(convprimExportTuning(handle.get(), arguments.tuning.c_str())); });
    bench::check(convprimClearTuning(handle.get()));
  };
  bench::check(convprimClearTuning(handle.get()));
  save();  // a file that will be refused is refused now
  const std::string device = bench::device_properties(handle).name;
  if (!arguments.json) std::printf("device: %s\n", device.c_str());

  const ProgressBar progress;
  Json answers = Json::array();
  size_t tuned = 0;
  for (const bench::ConvolutionProblem& problem : request.problems) {
    progress.show(double(answers.size()) / double(request.problems.size()));
    const convprimAlgorithmResult_t untimed = request.rank(handle.get(), problem).at(0);
    const auto best = bench::naming(describe(problem), [&] {
      return search(handle.get(), problem, request.workspace_limit, arguments.max_seconds);
    });
    save();
    progress.clear();
    tuned += best ? 1 : 0;
    answers.push_back({{"best", best ? Json(bench::kAlgorithmNames.at(best->algorithm)) : Json()},
                       {"device", device},
                       {"problem", to_json(problem)},
                       {"kernel", best ? Json(best->kernel) : Json()},
                       {"us", best ? best->microseconds : NAN},
                       {"untimed_kernel", untimed.kernel}});
    if (arguments.json) continue;
    std::printf("%s\n", describe(problem).c_str());
    if (best) {
      std::printf("  %s takes %.1f us; the untimed choice is %s\n", best->kernel, best->microseconds,
                  std::string_view(best->kernel) == untimed.kernel ? "the same" : untimed.kernel);
    } else {
      std::printf("  not tuned: no kernel could be timed within --max-seconds and the memory\n");
    }
  }
  if (arguments.json) {
    request.print_json(answers);
  } else {
    std::printf("%zu of %zu tuned, in %s\n", tuned, answers.size(), arguments.tuning.c_str());
  }
  return tuned == answers.size() ? 0 : 1;
}

}  // namespace cli
