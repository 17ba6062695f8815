// Sets descriptors from any numbers, and plans what is valid for the host and for described cards.
#include <fuzzer/FuzzedDataProvider.h>

#include <cmath>

#include "descriptors.h"
#include "verify.h"

namespace {

using bench::make_owned;
using bench::Sizes;
using fuzz::accepted;
using fuzz::verify;

class Input : public FuzzedDataProvider {
 public:
  using FuzzedDataProvider::FuzzedDataProvider;

  // Mostly small or near a power of two, and at least `least`; rarely anything.
  int64_t size(int64_t least) {
    const int byte = ConsumeIntegral<uint8_t>();
    if (byte < 128) return least + byte % 8;
    if (byte < 224) return int64_t(1) << byte % 12;
    if (byte < 252) return (int64_t(1) << ConsumeIntegralInRange(1, 49)) + byte % 3 - 1;
    return ConsumeIntegral<int64_t>();
  }
  Sizes sizes(size_t count, int64_t least) {
    Sizes values(count);
    for (int64_t& value : values) value = size(least);
    return values;
  }
  template <class Enum>
  Enum choice(Enum last) {
    const int byte = ConsumeIntegral<uint8_t>();
    return Enum(byte < 252 ? byte % (int(last) + 1) : ConsumeIntegralInRange(0, INT32_MAX));
  }
  bool rarely() { return ConsumeIntegral<uint8_t>() >= 224; }
};

// Null if it is refused.
bench::Tensor describe(Input& input, const Sizes& dims, convprimDataType_t type, convprimLayout_t layout) {
  const bench::Tensor tensor = make_owned(convprimCreateTensorDescriptor, convprimDestroyTensorDescriptor);
  const int rank = int(dims.size());
  if (input.rarely()) {
    type = input.choice(CONVPRIM_DATA_BFLOAT16);
    layout = input.choice(CONVPRIM_LAYOUT_NHWC);
  }
  return accepted(input.rarely()
                      ? convprimSetTensorDescriptor(tensor.get(), type, rank, dims.data(), input.sizes(rank, 0).data())
                      : convprimSetPackedTensorDescriptor(tensor.get(), layout, type, rank, dims.data()))
             ? tensor
             : nullptr;
}

convprimHandle_t open(const char* card) {
  convprimHandle_t handle = nullptr;
  bench::check(card != nullptr ? convprimCreateForCard(&handle, card) : convprimCreate(&handle, CONVPRIM_DEVICE_HOST));
  return handle;
}

struct Problem {
  convprimHandle_t handle;
  convprimPass_t pass;
  convprimTensorDescriptor_t x, w;
  convprimConvolutionDescriptor_t conv;
  convprimTensorDescriptor_t y;
};

// Whether the problem is valid.
bool rank(const Problem& p, size_t limit) {
  std::array<convprimAlgorithmResult_t, 4> results{};
  int count = 0;
  if (!accepted(convprimRankConvolutionAlgorithms(p.handle, p.pass, p.x, p.w, p.conv, p.y, limit, int(results.size()),
                                                  &count, results.data())))
    return false;
  verify(count == 0 || results[0].status == CONVPRIM_STATUS_SUCCESS, "AUTO runs in any workspace");
  for (int i = 0; i < count; ++i) {
    const convprimAlgorithmResult_t& result = results.at(i);
    verify(result.status != CONVPRIM_STATUS_NOT_SUPPORTED || result.algorithm == CONVPRIM_ALGO_FFT,
           "all algorithms but FFT take every problem");
    if (result.status != CONVPRIM_STATUS_SUCCESS) continue;
    verify(std::isfinite(result.microseconds) && result.microseconds >= 0, "an estimate is a time");
    verify(result.leastWorkspace <= result.workspace && result.workspace <= limit, "a workspace fits the limit");
  }
  return true;
}

void plan(Input& input, const Problem& p, convprimFusionDescriptor_t fusion, size_t limit) {
  convprimPlan_t made = nullptr;
  const convprimAlgorithm_t algorithm = input.choice(CONVPRIM_ALGO_FFT);
  accepted(convprimCreatePlan(p.handle, p.pass, p.x, p.w, p.conv, fusion, p.y, algorithm, limit,
                              input.choice(CONVPRIM_FILTER_PREPARED), &made));
  convprimDestroyPlan(made);
}

void plan_pooled(Input& input, Problem p, Sizes dims, convprimDataType_t type, size_t limit) {
  const auto pool = make_owned(convprimCreatePoolingDescriptor, convprimDestroyPoolingDescriptor);
  const auto fusion = make_owned(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  const size_t axes = dims.size() - 2;
  const Sizes window = input.sizes(3 * axes, 1), pad = input.sizes(2 * axes, 0);
  const convprimPoolingMode_t mode = input.choice(CONVPRIM_POOLING_AVERAGE_EXCLUDE_PADDING);
  accepted(convprimSetPoolingDescriptor(pool.get(), mode, int(axes), window.data(), pad.data(), &pad[axes],
                                        &window[axes], &window[2 * axes], int(input.ConsumeBool())));
  accepted(convprimSetFusionPooling(fusion.get(), pool.get()));
  accepted(convprimGetPoolingOutputDims(pool.get(), p.y, dims.data()));
  const bench::Tensor pooled = describe(input, dims, type, input.choice(CONVPRIM_LAYOUT_NHWC));
  p.y = pooled.get();
  plan(input, p, fusion.get(), limit);
}

// Upsampling, a padding mode, and one of the parts after the convolution.
void plan_parts(Input& input, Problem p, size_t axes, convprimDataType_t type, size_t limit) {
  const auto fusion = make_owned(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  const auto norm = make_owned(convprimCreateNormDescriptor, convprimDestroyNormDescriptor);
  if (input.ConsumeBool()) accepted(convprimSetFusionUpsampling(fusion.get(), int(axes), input.sizes(axes, 1).data()));
  if (input.ConsumeBool())
    accepted(convprimSetFusionPaddingMode(fusion.get(), input.choice(CONVPRIM_PADDING_SYMMETRIC)));
  Sizes dims(axes + 2);
  accepted(convprimGetFusedOutputDims(p.x, p.w, p.conv, fusion.get(), dims.data()));
  const bench::Tensor y = describe(input, dims, type, input.choice(CONVPRIM_LAYOUT_NHWC));
  p.y = y.get();
  convprimTensorDescriptor_t output = p.pass == CONVPRIM_PASS_BACKWARD_DATA ? p.x : p.y;
  const convprimNormMode_t mode = input.choice(CONVPRIM_NORM_RMS);
  accepted(convprimSetNormDescriptor(norm.get(), mode, input.size(1), 1, type, nullptr));
  const int part = input.ConsumeIntegralInRange(0, 3);
  if (part == 1) accepted(convprimSetFusionStatistics(fusion.get(), norm.get()));
  if (part == 2) accepted(convprimSetFusionNormGradient(fusion.get(), norm.get(), output, nullptr));
  if (part == 3) accepted(convprimSetFusionPreactivation(fusion.get(), output));
  convprimAlgorithmResult_t kernel{};
  if (accepted(convprimGetFusedKernel(p.handle, p.pass, p.x, p.w, p.conv, fusion.get(), p.y, CONVPRIM_ALGO_AUTO, limit,
                                      &kernel)))
    verify(kernel.workspace <= limit, "a workspace fits the limit");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const convprimHandle_t handles[] = {open("h100"), open(nullptr), open("a100")};
  Input input(data, size);
  const size_t axes = input.ConsumeIntegralInRange(1, CONVPRIM_MAX_SPATIAL_RANK);
  const convprimDataType_t type = input.choice(CONVPRIM_DATA_BFLOAT16);
  const convprimLayout_t layout = input.choice(CONVPRIM_LAYOUT_NHWC);
  const int64_t groups = input.size(1);
  Sizes x_dims = input.sizes(axes + 2, 1), w_dims = input.sizes(axes + 2, 1), y_dims(axes + 2);
  if (!input.rarely()) {
    x_dims[0] = input.size(0);
    x_dims[1] = int64_t(uint64_t(w_dims[1]) * groups);
    w_dims[0] = int64_t(uint64_t(w_dims[0]) * groups);
  }
  const bench::Tensor x = describe(input, x_dims, type, layout), w = describe(input, w_dims, type, layout);
  const auto conv = make_owned(convprimCreateConvolutionDescriptor, convprimDestroyConvolutionDescriptor);
  const Sizes pad = input.sizes(2 * axes, 0), steps = input.sizes(2 * axes, 1);
  accepted(convprimSetConvolutionDescriptor(conv.get(), int(axes), pad.data(), &pad[axes], steps.data(), &steps[axes],
                                            groups));
  accepted(convprimSetConvolutionMath(conv.get(), input.choice(CONVPRIM_MATH_STRICT)));
  accepted(convprimSetConvolutionMode(conv.get(), input.choice(CONVPRIM_MODE_CONVOLUTION)));
  accepted(convprimGetConvolutionInputDims(x.get(), w.get(), conv.get(), pad.data(), Sizes(axes + 2).data()));
  accepted(convprimGetConvolutionOutputDims(x.get(), w.get(), conv.get(), y_dims.data()));
  const bench::Tensor y = describe(input, y_dims, type, layout);

  const Problem problem{input.PickValueInArray(handles),
                        input.choice(CONVPRIM_PASS_BACKWARD_FILTER),
                        x.get(),
                        w.get(),
                        conv.get(),
                        y.get()};
  const size_t limit = input.ConsumeBool() ? size_t(input.size(0)) : SIZE_MAX;
  if (!rank(problem, limit)) return 0;
  if (input.rarely()) plan(input, problem, nullptr, limit);
  if (input.rarely()) plan_pooled(input, problem, y_dims, type, limit);
  if (input.rarely()) plan_parts(input, problem, axes, type, limit);
  return 0;
}
