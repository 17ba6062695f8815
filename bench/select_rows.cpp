// Which rows there are, which of them are scored, and which the options select.
#include <algorithm>

#include "built_in.h"
#include "row.h"

namespace bench {
namespace {

bool is_scored(const std::string& family, const std::string& configuration) {
  if (configuration == "f32_nchw") return !matches({"*thin", "*grouped", "*volume", "*sequence"}, family);
  if (configuration == "bf16_nhwc" || configuration == "tf32_nchw") return family != "large_filter";
  return configuration == "bf16_nchw";
}

void add_convolution_rows(std::vector<Row>& rows, std::vector<Layer> layers, bool usual, int64_t batch) {
  for (Layer& layer : layers) {
    if (batch > 0) layer.x[0] = layer.y[0] = batch;
    for (const Configuration& configuration : configurations()) {
      const size_t first = rows.size();
      if (layer.family == "fused") {
        for (const bool pooled : {false, true}) rows.push_back(fused_row(layer, configuration, pooled));
      } else {
        for (const auto pass : {CONVPRIM_PASS_FORWARD, CONVPRIM_PASS_BACKWARD_DATA, CONVPRIM_PASS_BACKWARD_FILTER})
          rows.push_back(convolution_row({layer, configuration, pass}));
      }
      const size_t parts = rows.size();
      if (layer.family != "fused") add_part_rows(rows, layer, configuration);
      if (layer.family != "fused") add_quantized_rows(rows, layer, configuration);
      for (size_t i = first; i < rows.size(); ++i) {
        rows[i].usual_layer = usual;
        rows[i].usual_configuration = is_scored(layer.family, configuration.name());
        rows[i].usual_pass = i == first || (i < parts && layer.family != "batch1" && layer.family != "large_filter");
      }
      if (layer.family != "large_filter") continue;
      rows.push_back(silent_row(rows[first]));
      rows.back().usual_layer = false;
    }
  }
}

std::vector<Row> all_rows(const Options& options) {
  std::vector<Row> rows;
  for (const ConvolutionProblem& problem : random_problems(options.random, options.seed))
    rows.emplace_back(convolution_row(problem)).usual_layer = true;
  if (options.random > 0) return rows;
  if (!options.layers.empty()) {
    add_convolution_rows(rows, read_layers(options.layers), true, options.batch);
    return rows;
  }
  add_convolution_rows(rows, parse_layers(kScoredLayers), true, options.batch);
  add_convolution_rows(rows, parse_layers(kMoreLayers), false, options.batch);
  add_memory_rows(rows, options.batch);
  add_norm_rows(rows, options.batch);
  return rows;
}

// A misspelt filter would otherwise quietly shrink the run.
template <class Field>
void require_matches(const std::vector<Row>& rows, const char* flag, const std::vector<std::string>& patterns,
                     Field field) {
  for (const std::string& pattern : patterns)
    if (std::none_of(rows.begin(), rows.end(), [&](const Row& row) { return matches({pattern}, field(row)); }))
      throw std::runtime_error(flag + (": no row matches " + quote(pattern)));
}

}  // namespace

std::vector<Row> select_rows(const Options& options, bool on_gpu) {
  std::vector<Row> rows = all_rows(options);
  require_matches(rows, "--family", options.families, [](const Row& row) { return row.family; });
  require_matches(rows, "--name", options.names, [](const Row& row) { return row.name; });
  require_matches(rows, "--config", options.configurations, [](const Row& row) { return row.configuration.name(); });
  require_matches(rows, "--pass", options.passes, [](const Row& row) { return row.pass; });
  auto unwanted = [&](const Row& row) {
    auto passes = [](const std::vector<std::string>& patterns, const std::string& text, bool usual) {
      return patterns.empty() ? usual : matches(patterns, text);
    };
    const std::string configuration = row.configuration.name();
    if (options.prepared && (!row.convolution || row.convolution->pass == CONVPRIM_PASS_BACKWARD_FILTER)) return true;
    return !(passes(options.families, row.family, row.usual_layer || !options.names.empty()) &&
             passes(options.names, row.name, true) && passes(options.passes, row.pass, row.usual_pass) &&
             passes(options.configurations, configuration,
                    on_gpu || options.random > 0 ? row.usual_configuration : configuration == "f32_nchw"));
  };
  rows.erase(std::remove_if(rows.begin(), rows.end(), unwanted), rows.end());
  if (rows.empty()) throw std::runtime_error("no row passes all the filters");
  if (options.prepared) std::transform(rows.begin(), rows.end(), rows.begin(), prepared_row);
  return rows;
}

}  // namespace bench
