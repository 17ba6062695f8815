#include "comparison.h"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>

#include "built_in.h"

namespace bench {
namespace {

// A peer's Winograd and FFT kernels round more than convprim may, and count all the same. In float this still shuts
// out TF32, whose error is 3e-4.
double peer_tolerance(const Configuration& configuration) { return std::max(5 * configuration.tolerance(), 1e-4); }

// By shape and not by name, so that another batch or another list never meets a time that is not its own.
std::string key(const Layer& layer, const std::string& configuration, const std::string& pass) {
  std::string text = configuration + " " + pass;
  for (const Sizes* sizes : {&layer.x, &layer.w, &layer.stride, &layer.pad_before, &layer.pad_after, &layer.dilation})
    text += " " + join_sizes(*sizes);
  return text;
}

std::map<std::string, double> recorded_times() {
  std::map<std::string, Layer> layers;
  for (const char* list : {kScoredLayers, kMoreLayers})
    for (const Layer& layer : parse_layers(list)) layers[layer.name] = layer;
  std::map<std::string, double> times;
  const Table table = parse_table(kPeerTimes, {"name", "config", "pass", "peer_us"});
  for (const Record& record : table.records) {
    auto cell = [&](const char* column) { return table.cell(record, column); };
    if (!cell("peer_us").empty())
      times[key(layers.at(cell("name")), cell("config"), cell("pass"))] = std::stod(cell("peer_us"));
  }
  return times;
}

std::unique_ptr<Peer> load_peer(const std::string& name, Device& device) {
  void* module = dlopen(("libconvprim_bench_" + name + ".so").c_str(), RTLD_NOW);
  void* make = module != nullptr ? dlsym(module, "convprim_bench_make_peer") : nullptr;
  if (make == nullptr)
    throw std::runtime_error(dlerror() + (" (the module is built only where CMake finds " + name + ")"));
  return std::unique_ptr<Peer>(reinterpret_cast<decltype(convprim_bench_make_peer)*>(make)(device.handle()));
}

}  // namespace

Comparison::Comparison(Device& device, const Options& options) : options_(options), device_(device) {
  if (options.peer == "none") return;
  if (device.is_h100()) recorded_ = recorded_times();
  if (options.peer != "recorded") peer_ = naming("--peer", [&] { return load_peer(options.peer, device); });
}

std::string Comparison::name() const {
  return peer_ ? peer_->name() : recorded_.empty() ? "none" : "cuDNN's recorded times";
}

PeerTime Comparison::time(const Row& row, Workload& workload) const {
  PeerTime time;
  const auto found = recorded_.find(
      key((row.quantized ? row.quantized->real : *row.convolution).layer, row.configuration.name(), row.pass));
  if (found != recorded_.end()) time.recorded = found->second;
  if (!peer_) return {time.recorded, time.recorded, ""};

  const double tolerance = std::max(row.tolerance, peer_tolerance(row.configuration));
  const std::vector<Candidate> candidates =
      row.quantized ? peer_->quantized_candidates(*row.quantized)
                    : peer_->candidates(*row.convolution, workload.first_set(), options_.peer_seconds);
  const Candidate* winner = nullptr;
  double best = INFINITY;
  bool cut_short = false;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(options_.peer_seconds);
  for (const Candidate& candidate : candidates) {
    cut_short = winner != nullptr && std::chrono::steady_clock::now() > deadline;
    if (cut_short) break;
    const Measurement trial = workload.measure(candidate, 1, give_up_time(best / 2), tolerance);
    if (!trial.failure.empty() && !device_.usable()) throw std::runtime_error(candidate.kernel + " " + trial.failure);
    if (!trial.failure.empty() || trial.microseconds >= best) continue;
    best = trial.microseconds;
    winner = &candidate;
  }
  if (winner == nullptr) return time;
  // Timed afresh, since the best of many trials is partly luck.
  time.microseconds = workload.measure(*winner, options_.bursts, INFINITY, tolerance).microseconds;
  time.kernel = winner->kernel + (cut_short ? " (search cut short)" : "");
  return time;
}

}  // namespace bench
