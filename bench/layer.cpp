#include "layer.h"

#include "descriptors.h"

namespace bench {

std::string Configuration::name() const {
  std::string data = type == CONVPRIM_DATA_FLOAT && math == CONVPRIM_MATH_TF32 ? "tf32" : type_names().at(type)[0];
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
  const Window parsed = parse_window(layer.x, layer.w, window, prefix);
  layer.stride = parsed.stride;
  layer.dilation = parsed.dilation;
  layer.pad_before = parsed.pad_before;
  layer.pad_after = parsed.pad_after;
  const Tensor x = naming(prefix + "input", [&] { return make_tensor(layer.x, {}); });
  const Tensor w = naming(prefix + "filter", [&] { return make_tensor(layer.w, {}); });
  const Convolution conv = naming(prefix + "groups", [&] { return make_convolution(layer, {}); });
  layer.y.resize(layer.x.size());
  naming(prefix + "input and " + prefix + "filter", [&] {
    check(convprimGetConvolutionOutputDims(x.get(), w.get(), conv.get(), layer.y.data()));
    make_tensor(layer.y, {});
  });
}

}  // namespace bench
