// convprim tune: the library's timed search on each problem, kept in a tuning file.
#include <chrono>
#include <csignal>
#include <filesystem>
#include <unordered_map>

#include "progress.h"
#include "request.h"

namespace cli {
namespace {

volatile std::sig_atomic_t stopping_signal = 0;

// The first such signal lets the problem in hand finish, so that all that was found can be saved. A second ends the
// run.
void defer_stopping_signals() {
  struct sigaction defer {};
  defer.sa_handler = [](int number) { stopping_signal = number; };
  defer.sa_flags = int(SA_RESETHAND | SA_RESTART);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    struct sigaction before {};
    if (sigaction(number, nullptr, &before) == 0 && before.sa_handler != SIG_IGN) sigaction(number, &defer, nullptr);
  }
}

// Moves a handle's findings into the file. Each save rewrites the whole of it, so saves are spaced to take a tenth of
// the run at most, which is also all that a run that is killed outright can lose.
class Saver {
 public:
  Saver(convprimHandle_t handle, std::string path) : handle_(handle), path_(std::move(path)) {}

  void save() {
    constexpr int kSearchPerSave = 9;
    const Clock::time_point start = Clock::now();
    bench::naming("--output", [&] { bench::check(convprimExportTuning(handle_, path_.c_str())); });
    bench::check(convprimClearTuning(handle_));
    due_ = Clock::now() + kSearchPerSave * (Clock::now() - start);
  }
  void save_if_due() {
    if (Clock::now() >= due_) save();
  }

 private:
  using Clock = std::chrono::steady_clock;
  convprimHandle_t handle_;
  std::string path_;
  Clock::time_point due_;
};

struct Outcome {
  std::optional<convprimAlgorithmResult_t> best;  // nothing if no kernel could be timed
  std::string untimed_kernel;
  double untimed_microseconds = NAN;
};

Outcome search(convprimHandle_t handle, const Task& task, double seconds) {
  Outcome outcome{std::nullopt, list_kernels(handle, task).at(0).kernel};
  const Descriptors given(task);
  int count = 0;
  bench::check(convprimFindConvolutionAlgorithms(handle, task.problem.pass, given.x.get(), given.w.get(),
                                                 given.conv.get(), given.y.get(), task.workspace_limit, seconds, 0,
                                                 &count, nullptr));
  const Ranking ranking = list_kernels(handle, task);
  if (ranking.at(0).measured != 0) outcome.best = ranking[0];
  for (const convprimAlgorithmResult_t& result : ranking)
    if (result.measured != 0 && result.kernel == outcome.untimed_kernel)
      outcome.untimed_microseconds = result.microseconds;
  return outcome;
}

// A program that gave the preferred workspace will ask for it again, and then give the winner's.
void lift_limit_of_logged(convprimHandle_t handle, Task& task) {
  Task unlimited = task;
  unlimited.workspace_limit = SIZE_MAX;
  if (list_kernels(handle, unlimited).at(0).workspace <= task.workspace_limit) task = unlimited;
}

std::string output_path(const Arguments& arguments) {
  if (!arguments.tuning.empty()) return arguments.tuning;
  if (!std::filesystem::is_regular_file(arguments.layers))
    throw std::runtime_error("--output is missing: name the tuning file to write");
  return std::filesystem::path(arguments.layers).replace_extension(".tuning.json");
}

void print_outcome(const Task& task, const Outcome& outcome) {
  std::printf("%s\n", describe(task).c_str());
  if (!outcome.best) {
    std::printf("  not tuned: no kernel could be timed within --max-seconds and the memory\n");
    return;
  }
  const std::string untimed =
      outcome.best->kernel == outcome.untimed_kernel
          ? "the same"
          : outcome.untimed_kernel + bench::format_number(", with %.1f us", outcome.untimed_microseconds, "");
  std::printf("  %s takes %.1f us; the untimed choice is %s\n", outcome.best->kernel, outcome.best->microseconds,
              untimed.c_str());
}

Json to_json(const Task& task, const Outcome& outcome, const std::string& device) {
  const auto& best = outcome.best;
  return {{"best", best ? Json(bench::kAlgorithmNames.at(best->algorithm)) : Json()},
          {"device", device},
          {"problem", cli::to_json(task)},
          {"calls", task.calls},
          {"kernel", best ? Json(best->kernel) : Json()},
          {"us", best ? best->microseconds : NAN},
          {"untimed_kernel", outcome.untimed_kernel},
          {"untimed_us", outcome.untimed_microseconds}};
}

struct Totals {
  size_t tuned = 0;
  double before = 0, after = 0;  // microseconds

  void add(const Task& task, const Outcome& outcome) {
    if (!outcome.best) return;
    ++tuned;
    if (std::isnan(outcome.untimed_microseconds)) return;
    before += double(task.calls) * outcome.untimed_microseconds;
    after += double(task.calls) * outcome.best->microseconds;
  }
};

}  // namespace

int run_tune(const Arguments& arguments) {
  Request request(arguments);
  request.require_runnable();
  const std::string path = output_path(arguments);
  if (bench::is_same_file(path, arguments.layers.c_str()))
    throw std::runtime_error("--output: " + path + " is the list of problems");
  const bench::Handle handle = bench::naming("--device", [&] { return bench::open_handle(request.device); });
  bench::check(convprimSetHostThreads(handle.get(), arguments.threads));
  bench::check(convprimClearTuning(handle.get()));  // only this run's findings are saved
  request.put_costly_first(handle.get());
  defer_stopping_signals();
  Saver saver(handle.get(), path);
  saver.save();  // a file that will be refused is refused now
  const std::string device = bench::device_properties(handle).name;
  if (!arguments.json) std::printf("device: %s\n", device.c_str());

  const ProgressBar progress;
  std::unordered_map<std::string, Outcome> outcomes;  // a layer list may repeat a problem
  Json answers = Json::array();
  Totals totals;
  try {
    for (Task& task : request.list) {
      if (stopping_signal != 0) break;
      progress.show(double(answers.size()) / double(request.list.size()));
      const auto [place, is_new] = outcomes.try_emplace(task.identity());
      Outcome& outcome = place->second;
      if (is_new && request.source == Source::kLog && arguments.problem.workspace.empty())
        lift_limit_of_logged(handle.get(), task);
      if (is_new)
        outcome = bench::naming(describe(task), [&] { return search(handle.get(), task, arguments.max_seconds); });
      saver.save_if_due();
      progress.clear();
      totals.add(task, outcome);
      answers.push_back(to_json(task, outcome, device));
      if (!arguments.json) print_outcome(task, outcome);
    }
  } catch (const std::exception&) {
    saver.save();
    throw;
  }
  saver.save();

  if (!arguments.json) {
    std::printf("%zu of %zu tuned, in %s\n", totals.tuned, request.list.size(), path.c_str());
    if (request.is_list && totals.tuned > 0)
      std::printf("total: %s before, %s after\n", describe_time(totals.before).c_str(),
                  describe_time(totals.after).c_str());
  } else if (request.is_list || !answers.empty()) {
    request.print_json(answers);
  }
  std::fflush(stdout);
  if (stopping_signal != 0) std::raise(stopping_signal);
  return totals.tuned == request.list.size() ? 0 : 1;
}

}  // namespace cli
