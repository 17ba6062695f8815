// The C API: the three passes.
#include "api/convolution.h"

#include <algorithm>

#include "api/quantization.h"
#include "select/run.h"

namespace convprim {
namespace {

struct Argument {
  convprimTensorDescriptor_t descriptor;
  const void* data;
};

convprimStatus_t run_pass(convprimHandle_t handle, Pass pass, Argument x, Argument w, Argument y,
                          convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm, void* workspace,
                          size_t bytes, double alpha, double beta) {
  return guarded([&] {
    Context& context = context_of(handle);
    const Query query = checked_query(pass, x.descriptor, w.descriptor, conv, y.descriptor, algorithm);
    Buffers buffers{const_cast<void*>(x.data),
                    const_cast<void*>(w.data),
                    const_cast<void*>(y.data),
                    static_cast<char*>(workspace),
                    {alpha, beta}};
    if (beta != 0) buffers.epilogue.residual = buffers.output(pass);
    run_checked(context, query, bytes, buffers);
  });
}

// Kernels work out the offsets of positions in the padding too, before they find that those are outside.
void require_offsets_fit(const Problem& problem) {
  for (int i = 0; i < kSpatialRank; ++i) {
    const int64_t positions = problem.axes[i].position_bound();
    const int64_t stride = std::max(problem.x.strides[kD + i], problem.y.strides[kD + i]);
    require(double(positions) * double(stride) <= 0x1p58, "conv pads an axis to ", positions, " positions that lie ",
            stride, " elements apart, which reach past 2^58");
  }
}

// Backward-data searches for the taps of each phase of a stride, in as many steps as the smaller of the two numbers.
void require_short_phase_search(const Problem& problem) {
  constexpr int64_t kMostSteps = 1 << 16;
  for (const Axis& axis : problem.axes)
    require(std::min(axis.stride, axis.taps) <= kMostSteps, "conv has a stride of ", axis.stride, " where w has ",
            axis.taps, " taps, but backward-data needs one of them to be at most ", kMostSteps);
}

}  // namespace

Query checked_query(Pass pass, convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                    convprimConvolutionDescriptor_t conv, const TensorDescriptor* y, convprimAlgorithm_t algorithm) {
  const OperandNames names = operand_names(pass);
  Query query;
  Problem& problem = query.problem;
  const TensorDescriptor expected = convolution_output(pass, x, w, conv, problem.axes);
  require_dims(ready_of_any_type(y, pass == Pass::kForward ? "yDesc" : "dyDesc"), names.y, expected,
               "the convolution gives");
  query.algorithm = checked_enum<Algorithm>(algorithm, CONVPRIM_ALGO_FFT, "algorithm");
  query.kernel = conv->kernel;

  problem.pass = pass;
  problem.math = conv->math;
  problem.groups = conv->groups;
  problem.x = x->tensor;
  problem.w = w->tensor;
  problem.y = y->tensor;
  if (is_real(problem.x.type) && is_real(problem.w.type) && is_real(problem.y.type)) {
    require_type(*w, names.w, *x, names.x, pass == Pass::kBackwardFilter);
    require_type(*y, names.y, *x, names.x);
  } else {
    add_quantizations(query, *x, *w, *y);
  }
  require_offsets_fit(problem);
  if (pass == Pass::kBackwardData) require_short_phase_search(problem);
  if (conv->flipped) {
    for (int dim = kD; dim <= kW; ++dim) problem.w.strides[dim] *= -1;
    const int64_t bits = first_tap_offset(problem.w) | kVectorBytes;
    query.alignment.w = int(bits & -bits);
  }
  return query;
}

void check_buffers(const Query& query, size_t workspace_bytes, const Tensor& filter, const Buffers& buffers) {
  const Problem& problem = query.problem;
  const OperandNames names = operand_names(problem.pass);
  const NamedTensor x{names.x, problem.x, buffers.x}, w{names.w, filter, buffers.w};
  const NamedTensor y{names.y, query.pooling ? query.pooling->pooled : problem.y, buffers.y};
  if (problem.pass == Pass::kForward) check_operands({x, w}, y);
  if (problem.pass == Pass::kBackwardData) check_operands({w, y}, x);
  if (problem.pass == Pass::kBackwardFilter) check_operands({x, y}, w);
  check_workspace(buffers.workspace, workspace_bytes, {x, w, y});
}

void run_checked(Context& context, Query query, size_t workspace_bytes, Buffers buffers, Runs runs) {
  const Problem& problem = query.problem;
  check_buffers(query, workspace_bytes, problem.w, buffers);
  buffers.w = static_cast<char*>(buffers.w) + first_tap_offset(problem.w);
  if (problem.pass == Pass::kBackwardFilter && buffers.epilogue.beta != 0) buffers.epilogue.residual = buffers.w;
  apply_quantizations(context, query, buffers);
  query.workspace_limit = workspace_bytes;
  runs(context, query, buffers);
}

}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimConvolutionForward(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t xDesc,
                                            const void* x, convprimTensorDescriptor_t wDesc, const void* w,
                                            convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                            void* workspace, size_t bytes, double beta,
                                            convprimTensorDescriptor_t yDesc, void* y) {
  return run_pass(handle, Pass::kForward, {xDesc, x}, {wDesc, w}, {yDesc, y}, conv, algorithm, workspace, bytes, alpha,
                  beta);
}

convprimStatus_t convprimConvolutionBackwardData(convprimHandle_t handle, double alpha,
                                                 convprimTensorDescriptor_t wDesc, const void* w,
                                                 convprimTensorDescriptor_t dyDesc, const void* dy,
                                                 convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                                 void* workspace, size_t bytes, double beta,
                                                 convprimTensorDescriptor_t dxDesc, void* dx) {
  return run_pass(handle, Pass::kBackwardData, {dxDesc, dx}, {wDesc, w}, {dyDesc, dy}, conv, algorithm, workspace,
                  bytes, alpha, beta);
}

convprimStatus_t convprimConvolutionBackwardFilter(convprimHandle_t handle, double alpha,
                                                   convprimTensorDescriptor_t xDesc, const void* x,
                                                   convprimTensorDescriptor_t dyDesc, const void* dy,
                                                   convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                                   void* workspace, size_t bytes, double beta,
                                                   convprimTensorDescriptor_t dwDesc, void* dw) {
  return run_pass(handle, Pass::kBackwardFilter, {xDesc, x}, {dwDesc, dw}, {dyDesc, dy}, conv, algorithm, workspace,
                  bytes, alpha, beta);
}
