// The first example of docs/cpp.md, which proves the installed C++ headers.
#include <convprim.hpp>
namespace cp = convprim;

int main() {
  const auto x = cp::Tensor::full({8, 3, 32, 32}, 1).on(CONVPRIM_DEVICE_AUTO);
  const auto w = cp::Tensor::full({16, 3, 3, 3}, 0.5).on(x.device());
  const cp::Tensor y = cp::max_pool(cp::relu(cp::conv(x, w, {/*stride*/ 1, /*pad*/ 1})));
  return y.values() == std::vector<float>(8 * 16 * 16 * 16, 13.5) ? 0 : 1;
}
