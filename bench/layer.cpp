#include "layer.h"

#include <algorithm>
#include <stdexcept>

#include "descriptors.h"

namespace bench {
namespace {

// Padding is worked out before the library has checked anything, so these sizes must not overflow a product of two.
constexpr int64_t kLargestWindow = int64_t(1) << 31;
constexpr size_t kMostLayers = 10000;
constexpr std::array<std::string_view, 14> kColumns = {"family", "name",    "n",        "c",        "k",
                                                       "groups", "input",   "filter",   "stride",   "strides",
                                                       "pad",    "padding", "dilation", "dilations"};

Sizes per_axis(const std::string& text, size_t rank, int64_t least) {
  Sizes sizes = trim(text).empty() ? Sizes{least} : parse_sizes(text);
  if (sizes.size() == 1) sizes.resize(rank, sizes[0]);
  if (sizes.size() != rank)
    throw std::runtime_error(quote(text) + " has " + std::to_string(sizes.size()) + " sizes, but the input has " +
                             std::to_string(rank) + " spatial axes");
  for (const int64_t size : sizes)
    if (size < least || size > kLargestWindow)
      throw std::runtime_error(quote(text) + " must be between " + std::to_string(least) + " and 2^31");
  return sizes;
}

void set_padding(Layer& layer, const std::string& text) {
  const size_t rank = layer.stride.size(), colon = text.find(':');
  const bool same = text == "same";
  layer.pad_before = per_axis(same || text == "valid" ? "" : text.substr(0, colon), rank, 0);
  layer.pad_after = colon == std::string::npos ? layer.pad_before : per_axis(text.substr(colon + 1), rank, 0);
  for (size_t axis = 0; same && axis < rank; ++axis) {
    const int64_t size = layer.x[axis + 2], taps = layer.w[axis + 2];
    if (size < 1 || taps < 1 || taps > kLargestWindow) continue;  // the library names the mistake
    const int64_t total = std::max<int64_t>((taps - 1) * layer.dilation[axis] - (size - 1) % layer.stride[axis], 0);
    layer.pad_before[axis] = total / 2;
    layer.pad_after[axis] = total - total / 2;
  }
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
  layer.x = naming("input", [&] { return parse_sizes(table.cell(record, "input")); });
  if (table.cell(record, "filter").empty()) throw std::runtime_error("filter: the cell is empty");
  layer.w = naming("filter", [&] { return per_axis(table.cell(record, "filter"), layer.x.size(), 1); });
  layer.x.insert(layer.x.begin(), {count("n"), channels});
  layer.w.insert(layer.w.begin(), {count("k"), channels / layer.groups});
  auto either = [&](const char* column, const char* alias) {
    return table.cell(record, table.cell(record, column).empty() ? alias : column);
  };
  complete_layer(layer, {either("stride", "strides"), either("pad", "padding"), either("dilation", "dilations")}, "");
  return layer;
}

}  // namespace

std::string Configuration::name() const {
  constexpr std::array<const char*, 4> kTypeNames = {"f32", "f64", "f16", "bf16"};
  std::string data = type == CONVPRIM_DATA_FLOAT && math == CONVPRIM_MATH_TF32 ? "tf32" : kTypeNames.at(type);
  if (math == CONVPRIM_MATH_STRICT) data = type == CONVPRIM_DATA_FLOAT ? "strict" : "strict_" + data;
  return data + (layout == CONVPRIM_LAYOUT_NHWC ? "_nhwc" : "_nchw");
}

// Rounding the output alone costs 1.7e-3 in bfloat16 and 2.1e-4 in half, and truncating both operands to TF32 8e-4.
// Float has the bound that the API promises.
double Configuration::tolerance() const {
  constexpr std::array<double, 4> kByType = {5e-6, 1e-12, 6e-4, 4e-3};
  return type == CONVPRIM_DATA_FLOAT && math == CONVPRIM_MATH_TF32 ? 2e-3 : kByType.at(type);
}

const std::vector<Configuration>& configurations() {
  static const std::vector<Configuration> all = [] {
    std::vector<Configuration> list;
    for (const auto& [type, math] : {std::pair{CONVPRIM_DATA_BFLOAT16, CONVPRIM_MATH_DEFAULT},
                                     {CONVPRIM_DATA_HALF, CONVPRIM_MATH_DEFAULT},
                                     {CONVPRIM_DATA_FLOAT, CONVPRIM_MATH_TF32},
                                     {CONVPRIM_DATA_FLOAT, CONVPRIM_MATH_DEFAULT},
                                     {CONVPRIM_DATA_FLOAT, CONVPRIM_MATH_STRICT},
                                     {CONVPRIM_DATA_DOUBLE, CONVPRIM_MATH_DEFAULT}})
      for (const auto layout : {CONVPRIM_LAYOUT_NHWC, CONVPRIM_LAYOUT_NCHW}) list.push_back({type, layout, math});
    return list;
  }();
  return all;
}

void complete_layer(Layer& layer, const WindowText& window, const std::string& prefix) {
  if (layer.x.size() < 3 || layer.x.size() > CONVPRIM_MAX_RANK)
    throw std::runtime_error(prefix + "input: " + join_sizes(layer.x) +
                             " must be the batch, the channels and 1 to 3 spatial sizes");
  if (layer.w.size() != layer.x.size())
    throw std::runtime_error(prefix + "filter: " + join_sizes(layer.w) + " must have " +
                             std::to_string(layer.x.size()) +
                             " sizes like the input: output channels, input channels per group, then the taps");
  const size_t rank = layer.x.size() - 2;
  layer.stride = naming(prefix + "stride", [&] { return per_axis(window.stride, rank, 1); });
  layer.dilation = naming(prefix + "dilation", [&] { return per_axis(window.dilation, rank, 1); });
  naming(prefix + "pad", [&] { set_padding(layer, lower(trim(window.pad))); });
  const Tensor x = naming(prefix + "input", [&] { return make_tensor(layer.x, {}); });
  const Tensor w = naming(prefix + "filter", [&] { return make_tensor(layer.w, {}); });
  const Convolution conv = naming(prefix + "groups", [&] { return make_convolution(layer, {}); });
  layer.y.resize(layer.x.size());
  naming(prefix + "input and " + prefix + "filter", [&] {
    check(convprimGetConvolutionOutputDims(x.get(), w.get(), conv.get(), layer.y.data()));
    make_tensor(layer.y, {});
  });
}

std::vector<Layer> parse_layers(std::string_view text) {
  const Table table = parse_table(text, {"n", "c", "k", "input", "filter"});
  if (table.records.size() > kMostLayers)
    throw std::runtime_error("there are more than the limit of " + std::to_string(kMostLayers) + " layers");
  // A misspelt column would otherwise leave its default in place unseen.
  for (const std::string& column : table.header)
    if (!column.empty() && std::find(kColumns.begin(), kColumns.end(), column) == kColumns.end())
      std::fprintf(stderr, "note: the column %s is not one of a layer list's, and is ignored\n", quote(column).c_str());
  std::vector<Layer> layers;
  layers.reserve(table.records.size());
  for (const Record& record : table.records)
    layers.push_back(naming("row " + std::to_string(record.row), [&] { return parse_layer(table, record); }));
  return layers;
}

std::vector<Layer> read_layers(const std::string& path) {
  return naming(path, [&] {
    std::vector<Layer> layers = parse_layers(read_text_file(path));
    if (layers.empty()) throw std::runtime_error("there is no layer below the header");
    return layers;
  });
}

}  // namespace bench
