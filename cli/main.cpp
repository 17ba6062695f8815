// The command `convprim`. docs/cli.md is its manual.
#include <convprim.h>

#include <CLI/CLI.hpp>
#include <cstdio>

#include "arguments.h"
#include "request.h"

namespace {

void add_problem_options(CLI::App& command, cli::Arguments& arguments) {
  command.add_option("--input", arguments.problem.input, "Batch, channels and 1 to 3 spatial sizes: 32x192x40x40");
  command.add_option("--filter", arguments.problem.filter,
                     "Output channels, input channels per group, taps: 192x192x3x3");
  command.add_option("--pad,--padding", arguments.problem.pad, "1, 1x2, same, or before:after (default 0)");
  command.add_option("--stride", arguments.problem.stride, "2 or 2x1 (default 1)");
  command.add_option("--dilation", arguments.problem.dilation, "2 or 2x1 (default 1)");
  command.add_option("--groups", arguments.problem.groups, "How many (default 1)");
  command.add_option("layers,--layers", arguments.layers, "A CSV file of layers or a log, instead of the above");
  command.add_flag("--flip", arguments.problem.flip, "True convolution, instead of cross-correlation");
  command.add_option("--type,--dtype", arguments.problem.type, "f32, f64, f16, bf16, int8, uint8 or fp8 (default f32)");
  command.add_option("--output-type", arguments.problem.output_type, "Of an 8-bit problem (default as --type)");
  command.add_option("--zero-point", arguments.problem.zero_point, "Of an 8-bit problem's input (default 0)");
  command.add_option("--layout", arguments.problem.layout, "nchw or nhwc (default nchw)");
  command.add_option("--pass", arguments.problem.pass,
                     "forward, backward_data, backward_filter or all (default forward)");
  command.add_option("--math", arguments.problem.math, "default, tf32 or strict");
  command.add_option("--workspace", arguments.problem.workspace, "The limit, such as 0 or 64MB (default unlimited)");
  command.add_option("--threads", arguments.threads, "Of the host device")->check(CLI::Range(1, 1024));
  command.add_flag("--json", arguments.json, "Print JSON");
}

void add_ranking_options(CLI::App& command, cli::Arguments& arguments) {
  command
      .add_option("--algorithm,--backend", arguments.algorithm,
                  "direct, im2col, implicit_gemm, fft, all, or auto for the best alone")
      ->capture_default_str();
  command.add_flag("--kernels", arguments.kernels, "Every kernel, instead of each algorithm's best");
  command.add_option("--tuning", arguments.tuning, "Rank by the times in this tuning file");
}

// The shell splits an unquoted [32, 3, 224, 224] into words, and not every shell drops the remark that ends a line of
// the log. CLI11 takes the words last first.
std::vector<std::string> words_of(int argc, char** argv) {
  std::vector<std::string> words;
  for (int i = 1; i < argc && std::string_view(argv[i]) != "#"; ++i) {
    const bool continues = !words.empty() && !words.back().empty() && words.back().back() == ',' && argv[i][0] != '-';
    (continues ? words.back() : words.emplace_back()) += argv[i];
  }
  return {words.rbegin(), words.rend()};
}

int run(int argc, char** argv) {
  cli::Arguments arguments;
  CLI::App app("Says which convolution algorithm suits a shape, and measures them.", "convprim");
  app.set_version_flag("--version", "convprim " CONVPRIM_VERSION_TEXT);
  app.require_subcommand(0, 1);
  CLI::App* query = app.add_subcommand("query", "Rank the algorithms by the cost model, with nothing run");
  CLI::App* bench = app.add_subcommand("bench", "Run the algorithms, check their results and time them");
  CLI::App* tune = app.add_subcommand("tune", "Time the likely kernels, and add the winners to a tuning file");
  CLI::App* check = app.add_subcommand("check", "Verify and time the benchmark's layers on this device, for a report");
  CLI::App* info = app.add_subcommand("info", "Show the build and the devices");
  for (CLI::App* command : {query, bench, tune}) add_problem_options(*command, arguments);
  for (CLI::App* command : {query, bench}) add_ranking_options(*command, arguments);
  query->add_option("--fuse", arguments.parts, "Parts of a fused call, such as bias,residual,relu")
      ->delimiter(',')
      ->allow_extra_args(false);
  query
      ->add_option("--device", arguments.device,
                   "auto, host, a GPU's number, or a card that need not be present: " + cli::card_list())
      ->capture_default_str();
  for (CLI::App* command : {bench, tune, check})
    command->add_option("--device", arguments.device, "auto, host or a GPU's number")->capture_default_str();
  bench->add_option("--max-seconds", arguments.max_seconds, "Skip an algorithm whose call is estimated to take longer")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  bench->add_option("--csv", arguments.csv, "Write the results to this file too");
  tune->add_option("-o,--output,--tuning", arguments.tuning,
                   "The tuning file (default: beside the list or log, as NAME.tuning.json)")
      ->envname("CONVPRIM_TUNING");
  tune->add_option("--max-seconds", arguments.max_seconds, "What the search may take per problem")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  check->add_option("-o,--output", arguments.report, "The report (default: a new convprim-check-DEVICE.csv)");
  check->add_option("--minutes", arguments.minutes, "Start no further layer after this time")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  info->add_flag("--json", arguments.json, "Print JSON");
  try {
    std::vector<std::string> words = words_of(argc, argv);
    app.parse(words);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }
  if (query->parsed()) return cli::run_query(arguments);
  if (bench->parsed()) return cli::run_bench(arguments);
  if (tune->parsed()) return cli::run_tune(arguments);
  if (check->parsed()) return cli::run_check(arguments);
  if (info->parsed()) return cli::run_info(arguments);
  throw std::runtime_error("name a subcommand: query, bench, tune, check or info (--help says more)");
}

}  // namespace

int main(int argc, char** argv) try {
  const int status = run(argc, argv);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw std::runtime_error("the output could not be written");
  return status;
} catch (const std::exception& error) {
  std::fprintf(stderr, "convprim: %s\n", error.what());
  return 2;
}
