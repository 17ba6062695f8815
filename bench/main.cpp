// convprim_bench: times convprim on the layers of public networks. docs/benchmark.md has the method.
#include <CLI/CLI.hpp>
#include <cstdio>

#include "options.h"
#include "text.h"

namespace {

void add_options(CLI::App& app, bench::Options& options) {
  auto list = [&](const char* flag, std::vector<std::string>& values, const char* help) {
    return app.add_option(flag, values, help)->delimiter(',');
  };
  list("--family", options.families, "Families, such as dense,thin. Every list is of shell patterns");
  list("--name", options.names, "Layers, such as 'resnet_3x3_*'");
  list("--config", options.configurations, "bf16, f16, tf32, f32, strict or f64, then _nhwc or _nchw");
  list("--pass", options.passes, "forward, backward_data, backward_filter");
  list("--backend", options.backends, "Choose only among these backends")
      ->check(CLI::IsMember({"direct", "im2col", "implicit_gemm", "fft"}, CLI::ignore_case));
  list("--kernel", options.kernels, "Choose only among kernels whose names start so");
  app.add_flag("--all-kernels", options.all_kernels, "Time the other candidates too");
  app.add_option("--hopeless", options.hopeless, "Skip candidates estimated at this many times the best estimate")
      ->capture_default_str();
  app.add_option("--slowest", options.slowest, "Skip candidates estimated at more microseconds than this");
  app.add_option_function<std::string>(
      "--workspace",
      [&](const std::string& text) {
        options.workspace = bench::naming("--workspace", [&] { return bench::parse_bytes(text); });
      },
      "The limit, such as 0 or 64MB");
  app.add_flag("--prepared", options.prepared, "Run plans whose filters are prepared once, beside the plain call")
      ->excludes("--all-kernels", "--kernel", "--backend");
  app.add_option("--batch", options.batch, "Instead of each layer's own")->check(CLI::Range(1, 1 << 20));
  app.add_option("--layers", options.layers, "A CSV file of layers, instead of the built-in lists");
  app.add_option("--random", options.random, "This many random problems, instead of the built-in lists")
      ->check(CLI::Range(1, 100000))
      ->excludes("--layers", "--batch");
  app.add_option("--seed", options.seed, "Which random problems")->capture_default_str();
  app.add_option("--device", options.device, "auto, host or a GPU's number")->capture_default_str();
  app.add_option("--threads", options.threads, "Of the host device")->check(CLI::Range(1, 1024));
  app.add_option("--bursts", options.bursts, "Of timing per row; more are steadier")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  app.add_option("--peer", options.peer, "What to compare with")
      ->transform(
          CLI::IsMember({"recorded", "cudnn", "cudnn_sm80", "cutlass_sm80", "onednn", "none"}, CLI::ignore_case))
      ->capture_default_str();
  app.add_option("--peer-seconds", options.peer_seconds, "For a live peer's search, per row")->capture_default_str();
  app.add_option("--csv", options.csv, "Write the results to this file too");
  app.add_flag("--list", options.list, "Name the selected rows, and run nothing");
}

}  // namespace

int main(int argc, char** argv) try {
  bench::Options options;
  CLI::App app("Times convprim on the layers of public networks, and checks each result.");
  add_options(app, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }
  return bench::run_benchmark(options);
} catch (const std::exception& error) {
  std::fprintf(stderr, "convprim_bench: %s\n", error.what());
  return 2;
}
