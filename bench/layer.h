// A layer's shape, the configurations that it runs in, and lists of layers.
#pragma once
#include <convprim.h>

#include <array>
#include <string>

#include "../src/words/problem.h"
#include "text.h"

namespace bench {

struct Configuration {
  convprimDataType_t type = CONVPRIM_DATA_FLOAT;
  convprimLayout_t layout = CONVPRIM_LAYOUT_NCHW;
  convprimMath_t math = CONVPRIM_MATH_DEFAULT;

  std::string name() const;  // "bf16_nhwc"
  double tolerance() const;  // of the relative error in the 2-norm
};

const std::vector<Configuration>& configurations();

constexpr std::array<const char*, 3> kPassNames = {"forward", "backward_data", "backward_filter"};
constexpr std::array<const char*, 5> kAlgorithmNames = {"auto", "direct", "im2col", "implicit_gemm", "fft"};

constexpr size_t element_bytes(convprimDataType_t type) {
  constexpr std::array<size_t, 8> kBytes = {4, 8, 2, 2, 1, 1, 1, 4};
  return kBytes.at(type);
}

inline int64_t product(const Sizes& sizes) {
  int64_t result = 1;
  for (const int64_t size : sizes) result *= size;
  return result;
}

inline Sizes packed_strides(const Sizes& dims, convprimLayout_t layout) {
  const bool channels_last = layout == CONVPRIM_LAYOUT_NHWC;
  Sizes strides(dims.size());
  int64_t step = channels_last ? dims[1] : 1;
  for (size_t axis = dims.size() - 1; axis >= 2; --axis) {
    strides[axis] = step;
    step *= dims[axis];
  }
  strides[1] = channels_last ? 1 : step;
  strides[0] = channels_last ? step : step * dims[1];
  return strides;
}

struct Layer {
  std::string family, name;
  Sizes x, w, y;                                  // dims, as the C API takes them
  Sizes stride, pad_before, pad_after, dilation;  // one per spatial axis
  int64_t groups = 1;
  bool flipped = false;

  double operations() const { return 2 * double(product(y)) * double(product(w)) / double(w[0]); }
};

// Completes a layer that has x, w and groups, and checks it. `prefix` goes before a field's name in a message.
void complete_layer(Layer& layer, const WindowText& window, const std::string& prefix);

// A row of a layer list, whose format is in docs/cli.md. The words are empty where the row does not give them.
struct ListedLayer {
  Layer layer;
  int row = 0;
  std::string type, layout, math, pass;
};

constexpr size_t kMostLayers = 10000;

std::vector<ListedLayer> parse_layer_list(std::string_view text);
// The shapes alone.
std::vector<Layer> parse_layers(std::string_view text);
std::vector<Layer> read_layers(const std::string& path);

}  // namespace bench
