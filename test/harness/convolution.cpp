#include "harness/convolution.h"

#include <cmath>

#include "harness/oracle.h"
#include "harness/report.h"

namespace test {
namespace {

Storage storage_for(Storage storage, bool is_output) {
  if (is_output && storage.layout == Layout::kBroadcast) storage.layout = Layout::kNchw;
  return storage;
}

double reduction_length(const Case& c) {
  if (c.pass == kBackwardFilter) return double(c.n * product(c.y_dims(), 2));
  return double(product(c.w_dims(), 2) * (c.pass == kForward ? c.c : c.k)) / double(c.groups);
}

// docs/api.md bounds the error in the 2-norm. A sum of L products of unit variance has the size sqrt(L), and one
// element may be four times as far off as the mean, or be a single product as large as 12.
Tolerance tolerance_of(const Case& c) {
  constexpr double kFloatError = 5e-6, kTf32Error = 0x1p-9, kDoubleError = 1e-14;
  const double length = reduction_length(c);
  double error = c.type == kDouble ? kDoubleError : kFloatError;
  if (c.type == kFloat && c.math == CONVPRIM_MATH_TF32) error = kTf32Error;
  // Tensor cores truncate the float sum of 16-bit data once in every 16 products.
  if (bytes_of(c.type) == 2) error += length / 16 * 0x1p-23;
  Tolerance tolerance;
  tolerance.absolute = error * (std::abs(c.alpha) * (4 * std::sqrt(length) + 12) + std::abs(c.beta) + 1);
  if (bytes_of(c.type) > 2 && !c.is_fused()) tolerance.norm = error;
  return tolerance;
}

bool is_eighths(double value) { return value * 8 == std::round(value * 8); }

}  // namespace

std::string Route::text() const {
  constexpr const char* kNames[] = {"AUTO", "DIRECT", "IM2COL", "IMPLICIT_GEMM", "FFT"};
  return (kernel.empty() ? kNames[algorithm] : kernel) + " in " + std::to_string(workspace) + " bytes";
}

Convolution::Convolution(const Device& device, const Case& c)
    : device_(device),
      case_(c),
      x(device, c.type, c.x_dims(), storage_for(c.x, c.pass == kBackwardData)),
      w(device, c.w_type(), c.w_dims(), storage_for(c.w, c.pass == kBackwardFilter)),
      y(device, c.type, c.pool ? c.pool->output_dims(c.y_dims()) : c.y_dims(), storage_for(c.y, c.pass == kForward)),
      conv_(c.describe()),
      fusion_(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor) {
  if (c.z || (c.pool && c.beta != 0)) z.emplace(device, c.type, c.y_dims(), c.z.value_or(c.y));
  if (z || c.beta != 0) ok(convprimSetFusionResidual(fusion_, (z ? *z : y).descriptor()));
  if (c.has_bias()) {
    Dims dims(c.size.size() + 2, 1);
    dims[1] = c.k;
    bias.emplace(device, c.float_bias && bytes_of(c.type) == 2 ? kFloat : c.type, dims,
                 Storage{c.w.layout == Layout::kOdd ? Layout::kOdd : Layout::kNhwc, 0, c.w.shift});
    ok(convprimSetFusionBias(fusion_, bias->descriptor()));
  }
  if (c.activation.mode != CONVPRIM_ACTIVATION_IDENTITY)
    ok(convprimSetFusionActivation(fusion_, c.activation.describe()));
  if (c.pool) ok(convprimSetFusionPooling(fusion_, c.pool->describe(c.size.size())));
}

DeviceTensor& Convolution::output() { return case_.pass == kForward ? y : case_.pass == kBackwardData ? x : w; }

void Convolution::randomize(Data data) {
  Random random(case_.seed);
  for (DeviceTensor* tensor : {&x, &w, &y, z ? &*z : nullptr, bias ? &*bias : nullptr}) {
    if (tensor == nullptr || (tensor == &output() && (case_.beta == 0 || z))) continue;
    tensor->write(random_values(tensor->dims(), data, tensor->type(), random));
  }
}

Convolution::Expected Convolution::expected() const {
  const Case& c = case_;
  Values result = c.pass == kForward        ? oracle::forward(c, x.written(), w.written())
                  : c.pass == kBackwardData ? oracle::backward_data(c, w.written(), y.written())
                                            : oracle::backward_filter(c, x.written(), y.written());
  result = oracle::blend(c.alpha, std::move(result), c.beta, c.beta == 0 ? Values() : (z ? *z : output()).written());
  if (bias) result = oracle::add_bias(std::move(result), bias->written());
  result = oracle::activation_forward(c.activation, std::move(result));

  Tolerance tolerance = tolerance_of(c);
  const bool averages = c.pool && c.pool->mode != CONVPRIM_POOLING_MAX;
  // Pooling may be a step of its own, which reads rounded values.
  if (averages) {
    for (double& value : result.data)
      if (const double rounded = round_to(c.type, value); std::isinf(rounded)) value = rounded;
    tolerance.absolute += roundoff(c.type) * result.largest();
  }
  if (c.pool) result = oracle::pooling_forward(*c.pool, result);
  const bool is_exact = is_eighths(c.alpha) && is_eighths(c.beta) && is_eighths(c.activation.parameter) &&
                        c.activation.mode <= CONVPRIM_ACTIVATION_CLIPPED_RELU && !averages;
  return {std::move(result), tolerance, is_exact};
}

std::vector<convprimAlgorithmResult_t> Convolution::kernels() const {
  const Dims dims = case_.y_dims();
  const TensorDescriptor unpooled = describe_tensor(case_.type, dims, strides_of(dims, storage_for(case_.y, true)));
  ok(convprimSetConvolutionKernel(conv_, nullptr));
  std::vector<convprimAlgorithmResult_t> results;
  for (int count = 64; size_t(count) != results.size();) {
    results.resize(count);
    ok(convprimListConvolutionKernels(device_, *case_.pass, x.descriptor(), w.descriptor(), conv_,
                                      case_.pool ? unpooled : y.descriptor(), SIZE_MAX, int(results.size()), &count,
                                      results.data()));
    if (size_t(count) < results.size()) results.resize(count);
  }
  return results;
}

convprimStatus_t Convolution::query(Route& route) const {
  ok(convprimSetConvolutionKernel(conv_, route.kernel.c_str()));
  if (case_.is_fused())
    return convprimGetFusedConvolutionWorkspaceSize(device_, x.descriptor(), w.descriptor(), conv_, fusion_,
                                                    y.descriptor(), route.algorithm, &route.workspace);
  return convprimGetConvolutionWorkspaceSize(device_, *case_.pass, x.descriptor(), w.descriptor(), conv_,
                                             y.descriptor(), route.algorithm, &route.workspace);
}

convprimStatus_t Convolution::call(const Route& route, void* workspace) const {
  const Case& c = case_;
  ok(convprimSetConvolutionKernel(conv_, route.kernel.c_str()));
  if (c.is_fused()) {
    const void* residual = z ? z->data() : c.beta != 0 ? y.data() : nullptr;
    return convprimFusedConvolutionForward(device_, c.alpha, x.descriptor(), x.data(), w.descriptor(), w.data(), conv_,
                                           route.algorithm, workspace, route.workspace, fusion_, c.beta, residual,
                                           bias ? bias->data() : nullptr, y.descriptor(), y.data());
  }
  const auto function = c.pass == kForward        ? convprimConvolutionForward
                        : c.pass == kBackwardData ? convprimConvolutionBackwardData
                                                  : convprimConvolutionBackwardFilter;
  const DeviceTensor &first = c.pass == kBackwardData ? w : x, &second = c.pass == kForward ? w : y;
  return function(device_, c.alpha, first.descriptor(), first.data(), second.descriptor(), second.data(), conv_,
                  route.algorithm, workspace, route.workspace, c.beta, output().descriptor(), output().data());
}

convprimStatus_t Convolution::run(const Route& route) const {
  output().restore();
  if (route.workspace == 0) return call(route, nullptr);
  if (!workspace_ || workspace_->bytes() != route.workspace)
    workspace_.emplace(device_, route.workspace, case_.workspace_shift * bytes_of(case_.type));
  workspace_->fill_with_nan();
  const convprimStatus_t status = call(route, workspace_->data());
  if (status != CONVPRIM_STATUS_SUCCESS) return status;
  const std::string damage = workspace_->damage();
  expect(damage.empty(), "round the workspace, " + damage);
  return status;
}

bool Convolution::inputs_are_unchanged() const {
  for (const DeviceTensor* tensor : {&x, &w, &y, z ? &*z : nullptr, bias ? &*bias : nullptr})
    if (tensor != nullptr && tensor != &output() && !tensor->is_unchanged()) return false;
  return true;
}

}  // namespace test
