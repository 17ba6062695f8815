// Random problems, on which the cost model's choice is judged.
#include <algorithm>

#include "row.h"

namespace bench {
namespace {

// From a few microseconds on an H100 to about a millisecond.
constexpr double kLeastOperations = 2e7, kMostOperations = 6e10, kMostElements = 6e7;

class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(scramble(seed)) {}
  int64_t between(int64_t low, int64_t high) { return low + int64_t(scramble(++state_) % uint64_t(high - low + 1)); }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, int64_t(choices.size()) - 1)];
  }

 private:
  uint64_t state_;
};

int64_t channels(Dice& dice) {
  if (dice.one_in(10)) return dice.between(9, 300);
  return dice.pick<int64_t>({8, 16, 32, 64, 128}) * dice.between(1, 8);
}

void draw_channels(Dice& dice, Layer& layer) {
  const int64_t batch = dice.pick<int64_t>({1, 2, 4, 8, 16, 24, 32, 64, 128, 256}), kind = dice.between(0, 9);
  int64_t c = channels(dice), k = dice.one_in(2) ? c : channels(dice);
  if (kind == 0) {  // a first layer
    c = dice.between(1, 4);
    k = std::min<int64_t>(k, 128);
  }
  if (kind == 1 || kind == 2) k = layer.groups = c;  // depthwise
  if (kind == 3) {
    layer.groups = 1 << dice.between(1, 5);
    k = c = layer.groups << dice.between(2, 6);
  }
  layer.x = {batch, c};
  layer.w = {k, c / layer.groups};
}

Layer draw_layer(Dice& dice) {
  Layer layer{"random"};
  draw_channels(dice, layer);
  const int64_t rank = dice.pick<int64_t>({1, 2, 2, 2, 2, 2, 2, 3});
  const int64_t taps =
      rank == 3 ? dice.pick<int64_t>({1, 3, 3, 3, 5}) : dice.pick<int64_t>({1, 1, 2, 3, 3, 3, 3, 5, 7, 11});
  const int64_t doublings = dice.between(0, rank == 3 ? 2 : 4), least = int64_t(rank == 1 ? 64 : 7) << doublings;
  const int64_t size = dice.one_in(2) ? least : dice.between(least, 2 * least);
  layer.x.insert(layer.x.end(), rank, size);
  layer.w.insert(layer.w.end(), rank, taps);
  WindowText window{dice.one_in(4) ? "2" : "1", "same"};
  if (dice.one_in(10)) {
    window.dilation = std::to_string(dice.between(2, 4));
  } else if (size >= taps && dice.one_in(6)) {
    window.pad = "valid";
  }
  complete_layer(layer, window, "");
  // The name holds the shape, so that a row can be run again from the output alone.
  layer.name = join_sizes(layer.x) + "_w" + join_sizes(layer.w) + "_s" + window.stride + "_p" +
               std::to_string(layer.pad_after[0]) + "_d" + std::to_string(layer.dilation[0]);
  return layer;
}

}  // namespace

std::vector<ConvolutionProblem> random_problems(int count, uint64_t seed) {
  constexpr Configuration kBfloat16{CONVPRIM_DATA_BFLOAT16}, kHalf{CONVPRIM_DATA_HALF}, kFloat{};
  constexpr Configuration kTf32{CONVPRIM_DATA_FLOAT, CONVPRIM_LAYOUT_NCHW, CONVPRIM_MATH_TF32};
  Dice dice(seed);
  std::vector<ConvolutionProblem> problems;
  while (int(problems.size()) < count) {
    const Layer layer = draw_layer(dice);
    if (layer.operations() < kLeastOperations || layer.operations() > kMostOperations) continue;
    if (double(product(layer.x) + product(layer.w) + product(layer.y)) > kMostElements) continue;
    Configuration configuration = dice.pick({kBfloat16, kBfloat16, kHalf, kTf32, kFloat});
    configuration.layout = dice.pick({CONVPRIM_LAYOUT_NCHW, CONVPRIM_LAYOUT_NHWC});
    problems.push_back({layer, configuration, convprimPass_t(dice.between(0, 2))});
  }
  return problems;
}

}  // namespace bench
