// A call is refused exactly when what it writes shares a byte with something else that it was given.
#include <random>
#include <set>

#include "harness/harness.h"
#include "harness/refusals.h"

namespace {

// A view of one axis of pixels in a buffer of bytes.
struct View {
  convprimDataType_t type;
  Dims dims, strides;
  int64_t first;  // in elements

  int64_t size() const { return type == kFloat ? 4 : 2; }
  std::multiset<int64_t> bytes() const {
    std::multiset<int64_t> all;
    for (int64_t i = 0; i < dims[0] * dims[1] * dims[2] * size(); ++i) {
      const int64_t element = i / size(), n = element % dims[0], c = element / dims[0] % dims[1];
      all.insert((first + n * strides[0] + c * strides[1] + element / dims[0] / dims[1] * strides[2]) * size() +
                 i % size());
    }
    return all;
  }
};

}  // namespace

HOST_TEST("overlap is found exactly, among random views of one buffer", "[errors]") {
  std::mt19937 random(1);
  auto below = [&](int64_t end) { return int64_t(random() % end); };
  std::vector<float> memory(2048);
  int outcomes[3] = {};
  for (int round = 0; round < 3000; ++round) {
    const Dims dims{1 + below(3), 1 + below(4), 1 + below(5)};
    const int64_t scale = 1 + below(3);
    auto view = [&] {
      return View{
          below(3) > 0 ? kFloat : kHalf, dims, {scale * below(40), scale * below(12), scale * below(25)}, below(60)};
    };
    const View x = view(), y = view();
    const std::multiset<int64_t> read = x.bytes(), written = y.bytes();
    const bool within = std::adjacent_find(written.begin(), written.end()) != written.end();
    const bool between = std::any_of(read.begin(), read.end(), [&](int64_t byte) { return written.count(byte) > 0; });
    char* const base = reinterpret_cast<char*>(memory.data());
    const convprimStatus_t status =
        convprimTransformTensor(device, 1, describe_tensor(x.type, dims, x.strides), base + x.first * x.size(), 0,
                                describe_tensor(y.type, dims, y.strides), base + y.first * y.size());
    ++outcomes[within ? 0 : between ? 1 : 2];
    if (!within && !between) ok(status);
    if (within || between)
      expect_refusal(status, CONVPRIM_STATUS_BAD_PARAM, within ? "its elements overlap" : "y and x",
                     "round " + std::to_string(round));
  }
  CHECK(*std::min_element(outcomes, outcomes + 3) > 500);
}

DEVICE_TEST("a convolution takes interleaved slices, and refuses an output or a workspace inside its input",
            "[errors]") {
  const Case c = "n=4 c=24 k=8 size=64x64 filter=3 pad=1";
  const auto conv = c.describe();
  const DeviceTensor w(device, kFloat, Values(c.w_dims(), 1));
  for (const Storage& storage : {kNchw, kNhwc}) {
    const Dims dims{4, 32, 64, 64}, strides = strides_of(dims, storage);
    const DeviceTensor both(device, kFloat, Values(dims, 1), storage);
    auto* const x = static_cast<float*>(both.data());
    float* const y = x + 24 * strides[1];
    const auto x_slice = describe_tensor(kFloat, c.x_dims(), strides),
               y_slice = describe_tensor(kFloat, c.y_dims(), strides);
    auto call = [&](float* output, void* workspace = nullptr, size_t bytes = 0) {
      return convprimConvolutionForward(device, 1, x_slice, x, w.descriptor(), w.data(), conv, CONVPRIM_ALGO_AUTO,
                                        workspace, bytes, 0, y_slice, output);
    };
    expect_refusal(call(y - 1), CONVPRIM_STATUS_BAD_PARAM, "y and x overlap", "an output one element early");
    expect_refusal(call(y, x + 5, 16), CONVPRIM_STATUS_BAD_PARAM, "workspace and x overlap", "a workspace in x");
    expect_refusal(call(y, y + 1, 16), CONVPRIM_STATUS_BAD_PARAM, "workspace and y overlap", "a workspace in y");
    CHECK(both.is_unchanged());
    ok(call(y));
    CHECK(both.read().data.back() == 24 * 4);
  }
}
