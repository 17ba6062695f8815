// Layer lists, whose format is in docs/cli.md.
#include <algorithm>

#include "layer.h"

namespace bench {
namespace {

const Names& column_names() {
  static const Names names = {{"family"},
                              {"name"},
                              {"n", "batch", "batch_size"},
                              {"c", "in_channels"},
                              {"k", "out_channels"},
                              {"groups"},
                              {"input", "input_size"},
                              {"filter", "kernel_size"},
                              {"stride", "strides"},
                              {"pad", "padding"},
                              {"dilation", "dilations"},
                              {"type", "dtype"},
                              {"layout", "memory_format"},
                              {"math"},
                              {"pass"}};
  return names;
}

// Whether sizes could as well be one number with its thousands set apart, like 44,100 or 44 100.
bool is_like_thousands(const std::string& text) {
  constexpr size_t kGroup = 4;  // three digits and their separator
  for (size_t at = 0; at < text.size(); ++at) {
    const bool separates = (text.size() - at) % kGroup == 0;
    if (separates ? text[at] != ',' && text[at] != ' ' : text[at] < '0' || text[at] > '9') return false;
  }
  return text.size() > kGroup;
}

// Another cell with a size for each axis settles how many axes there are.
void require_one_reading(const Table& table, const Record& record) {
  const std::string input = table.cell(record, "input");
  if (!is_like_thousands(input)) return;
  for (const char* column : {"filter", "stride", "pad", "dilation"}) {
    const std::string cell = table.cell(record, column), sizes = lower(cell.substr(0, cell.find(':')));
    const size_t separator = sizes.find_first_of("x*, \xC3");  // the last begins a multiplication sign
    if (separator != std::string::npos && sizes.find_first_of("0123456789", separator) != std::string::npos &&
        !is_like_thousands(sizes))
      return;
  }
  auto joined = [&](const char* with) { return replace_all(replace_all(input, ",", with), " ", with); };
  throw std::runtime_error("input: " + quote(input) + " can be read in two ways: write " + joined("") + " or " +
                           joined("x"));
}

Layer parse_layer(const Table& table, const Record& record) {
  auto count = [&](const std::string& column, const std::string& otherwise = "") {
    return naming(column, [&] {
      const std::string cell = table.cell(record, column);
      const int64_t value = parse_integer(cell.empty() ? otherwise : cell);
      if (value < 1) throw std::runtime_error(quote(cell) + " must be at least 1");
      return value;
    });
  };
  Layer layer{table.cell(record, "family"), table.cell(record, "name")};
  if (layer.family.empty()) layer.family = "custom";
  if (layer.name.empty()) layer.name = "row_" + std::to_string(record.row);
  layer.groups = count("groups", "1");
  const int64_t channels = count("c");
  if (channels % layer.groups != 0)
    throw std::runtime_error(std::to_string(channels) + " input channels do not divide into " +
                             std::to_string(layer.groups) + " groups");
  require_one_reading(table, record);
  layer.x = naming("input", [&] { return parse_sizes(table.cell(record, "input")); });
  if (table.cell(record, "filter").empty()) throw std::runtime_error("filter: the cell is empty");
  layer.w = naming("filter", [&] { return per_axis(table.cell(record, "filter"), layer.x.size(), 1); });
  layer.x.insert(layer.x.begin(), {count("n"), channels});
  layer.w.insert(layer.w.begin(), {count("k"), channels / layer.groups});
  complete_layer(layer, {table.cell(record, "stride"), table.cell(record, "pad"), table.cell(record, "dilation")}, "");
  return layer;
}

}  // namespace

std::vector<ListedLayer> parse_layer_list(std::string_view text) {
  const Names& columns = column_names();
  const Table table = parse_table(text, {"n", "c", "k", "input", "filter"}, columns);
  if (table.records.empty()) throw std::runtime_error("there is no layer below the header");
  if (table.records.size() > kMostLayers)
    throw std::runtime_error("there are more than the limit of " + std::to_string(kMostLayers) + " layers");
  // A misspelt column would otherwise leave its default in place unseen.
  for (const std::string& column : table.header)
    if (!column.empty() &&
        std::none_of(columns.begin(), columns.end(), [&](const auto& names) { return names[0] == column; }))
      std::fprintf(stderr, "note: the column %s is not one of a layer list's, or repeats one, and is ignored\n",
                   quote(column).c_str());
  std::vector<ListedLayer> list;
  list.reserve(table.records.size());
  for (const Record& record : table.records)
    list.push_back({naming("row " + std::to_string(record.row), [&] { return parse_layer(table, record); }), record.row,
                    table.cell(record, "type"), table.cell(record, "layout"), table.cell(record, "math"),
                    table.cell(record, "pass")});
  return list;
}

std::vector<Layer> parse_layers(std::string_view text) {
  std::vector<Layer> layers;
  bool says_more = false;
  for (ListedLayer& listed : parse_layer_list(text)) {
    says_more = says_more || !(listed.type + listed.layout + listed.math + listed.pass).empty();
    layers.push_back(std::move(listed.layer));
  }
  if (says_more)
    std::fputs("note: the list's types, layouts, maths and passes are ignored: --config and --pass choose them\n",
               stderr);
  return layers;
}

std::vector<Layer> read_layers(const std::string& path) {
  return naming(path, [&] { return parse_layers(InputFile(path).read()); });
}

}  // namespace bench
