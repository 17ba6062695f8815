// Sets descriptors from any numbers, and plans what is valid for the host and for the GPUs of test/stand_in/cards.cpp.
// On those it also makes the calls, whose launches they check.
#include <cmath>

#include "input.h"

using namespace fuzz;  // NOLINT(google-build-using-namespace)

namespace {

enum Part { kNone, kStatistics, kNormGradient, kPreactivation };

struct Problem {
  convprimHandle_t handle;
  convprimPass_t pass;
  convprimTensorDescriptor_t x, w;
  convprimConvolutionDescriptor_t conv;
  convprimTensorDescriptor_t y;
};

void launch(Input& input, const Problem& p, convprimFusionDescriptor_t fusion, const convprimAlgorithmResult_t& kernel,
            Part part) {
  constexpr double kMostMicroseconds = 2e4;  // which bounds the number of launches
  int device = 0;
  bench::check(convprimGetDevice(p.handle, &device));
  if (device == CONVPRIM_DEVICE_HOST || kernel.microseconds > kMostMicroseconds) return;
  Memory memory(input, p.handle, kernel.kernel[0] == 0 && input.rarely());
  convprimTensorDescriptor_t output = p.pass == CONVPRIM_PASS_BACKWARD_DATA ? p.x : p.y;
  convprimFusionData_t data{1};
  if (part == kStatistics) {
    data.mean = memory.bytes();
    data.variance = memory.bytes();
  } else if (part == kNormGradient) {
    data.normInput = memory.tensor(output);
    data.norm = {nullptr, nullptr, memory.bytes(), memory.bytes()};
    data.sums = memory.bytes();
  } else if (part == kPreactivation) {
    data.preactivation = memory.tensor(output);
  }
  void *const x = memory.tensor(p.x), *const w = memory.tensor(p.w), *const y = memory.tensor(p.y);
  void* const workspace = memory.bytes(kernel.workspace);
  if (!memory.fits()) return;
  bench::check(convprimSetConvolutionKernel(p.conv, kernel.kernel));
  const convprimStatus_t status = convprimFusedConvolution(p.handle, p.pass, p.x, x, p.w, w, p.conv, CONVPRIM_ALGO_AUTO,
                                                           workspace, kernel.workspace, fusion, &data, p.y, y);
  accepted(status);  // an output may overlap itself, which only a call finds
  verify(status != CONVPRIM_STATUS_WORKSPACE_TOO_SMALL, "a call runs in the workspace that the query gave");
  bench::check(convprimSetConvolutionKernel(p.conv, ""));
}

// Any listed kernel by its name, or AUTO in the workspace of the first.
void launch_any(Input& input, const Problem& p, convprimFusionDescriptor_t fusion, size_t limit, Part part = kNone) {
  static std::array<convprimAlgorithmResult_t, 256> kernels;
  int count = 0;
  if (!accepted(convprimListFusedKernels(p.handle, p.pass, p.x, p.w, p.conv, fusion, p.y, limit, int(kernels.size()),
                                         &count, kernels.data())))
    return;
  const auto runs = [](const convprimAlgorithmResult_t& kernel) { return kernel.status == CONVPRIM_STATUS_SUCCESS; };
  count = int(std::count_if(kernels.begin(), kernels.begin() + count, runs));
  if (count == 0) return;
  convprimAlgorithmResult_t& kernel = kernels.at(input.rarely() ? 0 : input.ConsumeIntegralInRange(0, count - 1));
  verify(kernel.workspace <= limit, "a workspace fits the limit");
  if (&kernel == kernels.data()) kernel.kernel[0] = 0;
  launch(input, p, fusion, kernel, part);
}

// Whether the problem is valid.
bool rank(const Problem& p, size_t limit, bool is_real) {
  std::array<convprimAlgorithmResult_t, 4> results{};
  int count = 0;
  if (!accepted(convprimRankConvolutionAlgorithms(p.handle, p.pass, p.x, p.w, p.conv, p.y, limit, int(results.size()),
                                                  &count, results.data())))
    return false;
  verify(count == 0 || !is_real || results[0].status == CONVPRIM_STATUS_SUCCESS, "AUTO runs in any workspace");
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
  const auto pool = describe_pooling(input, dims.size() - 2);
  const auto fusion = make_owned(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  accepted(convprimSetFusionPooling(fusion.get(), pool.get()));
  accepted(convprimGetPoolingOutputDims(pool.get(), p.y, dims.data()));
  const bench::Tensor pooled = describe(input, dims, type, input.choice(CONVPRIM_LAYOUT_NHWC));
  p.y = pooled.get();
  plan(input, p, fusion.get(), limit);
  launch_any(input, p, fusion.get(), limit);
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
  const auto part = Part(input.ConsumeIntegralInRange<int>(kNone, kPreactivation));
  if (part == kStatistics) accepted(convprimSetFusionStatistics(fusion.get(), norm.get()));
  if (part == kNormGradient) accepted(convprimSetFusionNormGradient(fusion.get(), norm.get(), output, nullptr));
  if (part == kPreactivation) accepted(convprimSetFusionPreactivation(fusion.get(), output));
  launch_any(input, p, fusion.get(), limit, part);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const convprimHandle_t handles[] = {open(kH100), open(CONVPRIM_DEVICE_HOST), open(kA100), open(kH100),
                                             open(kT4)};
  Input input(data, size);
  const size_t axes = input.ConsumeIntegralInRange(1, CONVPRIM_MAX_SPATIAL_RANK);
  const convprimDataType_t type = input.choice(CONVPRIM_DATA_FP8_E4M3);
  const convprimLayout_t layout = input.choice(CONVPRIM_LAYOUT_NHWC);
  const int64_t groups = input.size(1);
  Sizes x_dims = input.sizes(axes + 2, 1), w_dims = input.sizes(axes + 2, 1), y_dims(axes + 2);
  if (!input.rarely()) {
    x_dims[0] = input.size(0);
    x_dims[1] = int64_t(uint64_t(w_dims[1]) * groups);
    w_dims[0] = int64_t(uint64_t(w_dims[0]) * groups);
  }
  const bench::Tensor x = describe(input, x_dims, type, layout),
                      w = describe(input, w_dims, type == CONVPRIM_DATA_UINT8 ? CONVPRIM_DATA_INT8 : type, layout);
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
  if (!rank(problem, limit, type <= CONVPRIM_DATA_BFLOAT16)) return 0;
  launch_any(input, problem, make_owned(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor).get(), limit);
  if (input.rarely()) plan(input, problem, nullptr, limit);
  if (input.rarely()) plan_pooled(input, problem, y_dims, type, limit);
  if (input.rarely()) plan_parts(input, problem, axes, type, limit);
  return 0;
}
