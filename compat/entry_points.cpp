// The functions of cuDNN that this library takes over. docs/from-cudnn.md says how each behaves.
#include <algorithm>

#include "translation.h"

namespace compat {
namespace {

constexpr convprimPass_t kForward = CONVPRIM_PASS_FORWARD, kData = CONVPRIM_PASS_BACKWARD_DATA,
                         kFilter = CONVPRIM_PASS_BACKWARD_FILTER;
// Every algorithm number runs the fastest kernel that fits the workspace. Queries offer these two, which in all three
// passes are cuDNN's most general, so that a program may reuse them on a problem that goes to cuDNN.
constexpr int kNoWorkspace = 0, kPreferred = 1;
constexpr double kSearchSeconds = 0.25;

// Runs `own`, or else cuDNN's function.
template <class Own, class Function, class... Arguments>
cudnnStatus_t serve(const Own& own, const Real<Function>& real, Arguments... arguments) {
  try {
    if (!is_inside_cudnn) {
      own();
      return CUDNN_STATUS_SUCCESS;
    }
  } catch (const Declined& reason) {
    log_remark(real.name, "goes to cuDNN", reason.what());
  } catch (const std::exception& error) {
    log_remark(real.name, "failed", error.what());
    return CUDNN_STATUS_EXECUTION_FAILED;
  }
  return real(arguments...);
}

void check_number(convprimPass_t pass, int algorithm) {
  constexpr int kCounts[] = {CUDNN_CONVOLUTION_FWD_ALGO_COUNT, CUDNN_CONVOLUTION_BWD_DATA_ALGO_COUNT,
                             CUDNN_CONVOLUTION_BWD_FILTER_ALGO_COUNT};
  decline_unless(algorithm >= 0 && algorithm < kCounts[pass], "the algorithm is not one of cuDNN's");
}

void give_workspace(convprimPass_t pass, const Descriptors& given, int algorithm, size_t* bytes) {
  check_number(pass, algorithm);
  const Translation call(pass, given);
  check(convprimGetConvolutionWorkspaceSize(call.handle(), pass, call.x(), call.w(), call.conv(), call.y(),
                                            CONVPRIM_ALGO_AUTO, bytes));
  if (algorithm == kNoWorkspace) *bytes = 0;
}

template <class Result>
void give_algorithms(convprimPass_t pass, const Descriptors& given, bool timed, size_t limit, int capacity, int* count,
                     Result* results) {
  decline_unless(capacity > 0 && count != nullptr && results != nullptr, "there is no room for a result");
  const Translation call(pass, given);
  convprimAlgorithmResult_t best{};
  int ranked = 0;
  if (timed) {
    // The search has tensors of its own. Where there is no room for them, the estimates serve.
    const convprimStatus_t status = convprimFindConvolutionAlgorithms(
        call.handle(), pass, call.x(), call.w(), call.conv(), call.y(), limit, kSearchSeconds, 0, &ranked, nullptr);
    if (status != CONVPRIM_STATUS_ALLOC_FAILED) check(status);
  }
  *count = std::min(capacity, 2);
  for (int i = 0; i < *count; ++i) {
    check(convprimRankConvolutionAlgorithms(call.handle(), pass, call.x(), call.w(), call.conv(), call.y(),
                                            i == 0 ? limit : 0, 1, &ranked, &best));
    results[i] = {decltype(Result::algo)(i == 0 ? kPreferred : kNoWorkspace),
                  CUDNN_STATUS_SUCCESS,
                  std::max(float(best.microseconds / 1e3), i == 0 ? 0 : results[0].time),
                  best.workspace,
                  CUDNN_DETERMINISTIC,
                  call.math()};
  }
}

}  // namespace
}  // namespace compat

using namespace compat;

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  forget(handle);
  return REAL(cudnnDestroy)(handle);
}

// ---- Forward ----

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t handle, cudnnTensorDescriptor_t xDesc,
                                                      cudnnFilterDescriptor_t wDesc, cudnnConvolutionDescriptor_t conv,
                                                      cudnnTensorDescriptor_t yDesc,
                                                      cudnnConvolutionFwdAlgo_t algorithm, size_t* bytes) {
  const auto own = [&] { give_workspace(kForward, {handle, xDesc, wDesc, conv, yDesc}, algorithm, bytes); };
  return serve(own, REAL(cudnnGetConvolutionForwardWorkspaceSize), handle, xDesc, wDesc, conv, yDesc, algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t handle, cudnnTensorDescriptor_t xDesc,
                                                     cudnnFilterDescriptor_t wDesc, cudnnConvolutionDescriptor_t conv,
                                                     cudnnTensorDescriptor_t yDesc, int capacity, int* count,
                                                     cudnnConvolutionFwdAlgoPerf_t* results) {
  const auto own = [&] {
    give_algorithms(kForward, {handle, xDesc, wDesc, conv, yDesc}, false, SIZE_MAX, capacity, count, results);
  };
  return serve(own, REAL(cudnnGetConvolutionForwardAlgorithm_v7), handle, xDesc, wDesc, conv, yDesc, capacity, count,
               results);
}

cudnnStatus_t cudnnFindConvolutionForwardAlgorithm(cudnnHandle_t handle, cudnnTensorDescriptor_t xDesc,
                                                   cudnnFilterDescriptor_t wDesc, cudnnConvolutionDescriptor_t conv,
                                                   cudnnTensorDescriptor_t yDesc, int capacity, int* count,
                                                   cudnnConvolutionFwdAlgoPerf_t* results) {
  const auto own = [&] {
    give_algorithms(kForward, {handle, xDesc, wDesc, conv, yDesc}, true, SIZE_MAX, capacity, count, results);
  };
  return serve(own, REAL(cudnnFindConvolutionForwardAlgorithm), handle, xDesc, wDesc, conv, yDesc, capacity, count,
               results);
}

cudnnStatus_t cudnnFindConvolutionForwardAlgorithmEx(cudnnHandle_t handle, cudnnTensorDescriptor_t xDesc, const void* x,
                                                     cudnnFilterDescriptor_t wDesc, const void* w,
                                                     cudnnConvolutionDescriptor_t conv, cudnnTensorDescriptor_t yDesc,
                                                     void* y, int capacity, int* count,
                                                     cudnnConvolutionFwdAlgoPerf_t* results, void* workspace,
                                                     size_t bytes) {
  const auto own = [&] {
    give_algorithms(kForward, {handle, xDesc, wDesc, conv, yDesc}, true, bytes, capacity, count, results);
  };
  return serve(own, REAL(cudnnFindConvolutionForwardAlgorithmEx), handle, xDesc, x, wDesc, w, conv, yDesc, y, capacity,
               count, results, workspace, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha, cudnnTensorDescriptor_t xDesc,
                                      const void* x, cudnnFilterDescriptor_t wDesc, const void* w,
                                      cudnnConvolutionDescriptor_t conv, cudnnConvolutionFwdAlgo_t algorithm,
                                      void* workspace, size_t bytes, const void* beta, cudnnTensorDescriptor_t yDesc,
                                      void* y) {
  const auto own = [&] {
    check_number(kForward, algorithm);
    const Translation call(kForward, {handle, xDesc, wDesc, conv, yDesc});
    check(convprimConvolutionForward(call.handle(), call.scalar(alpha), call.x(), x, call.w(), w, call.conv(),
                                     CONVPRIM_ALGO_AUTO, workspace, bytes, call.scalar(beta), call.y(), y));
  };
  return serve(own, REAL(cudnnConvolutionForward), handle, alpha, xDesc, x, wDesc, w, conv, algorithm, workspace, bytes,
               beta, yDesc, y);
}

cudnnStatus_t cudnnConvolutionBiasActivationForward(
    cudnnHandle_t handle, const void* alpha, cudnnTensorDescriptor_t xDesc, const void* x,
    cudnnFilterDescriptor_t wDesc, const void* w, cudnnConvolutionDescriptor_t conv,
    cudnnConvolutionFwdAlgo_t algorithm, void* workspace, size_t bytes, const void* beta, cudnnTensorDescriptor_t zDesc,
    const void* z, cudnnTensorDescriptor_t biasDesc, const void* bias, cudnnActivationDescriptor_t activation,
    cudnnTensorDescriptor_t yDesc, void* y) {
  const auto own = [&] {
    check_number(kForward, algorithm);
    const Translation call(kForward, {handle, xDesc, wDesc, conv, yDesc});
    const bool adds = call.scalar(beta) != 0;
    check(convprimFusedConvolutionForward(call.handle(), call.scalar(alpha), call.x(), x, call.w(), w, call.conv(),
                                          CONVPRIM_ALGO_AUTO, workspace, bytes,
                                          call.fusion(adds ? zDesc : nullptr, biasDesc, activation), call.scalar(beta),
                                          adds ? z : nullptr, bias, call.y(), y));
  };
  return serve(own, REAL(cudnnConvolutionBiasActivationForward), handle, alpha, xDesc, x, wDesc, w, conv, algorithm,
               workspace, bytes, beta, zDesc, z, biasDesc, bias, activation, yDesc, y);
}

// ---- Backward-data, where x and y stand for dx and dy ----

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t handle, cudnnFilterDescriptor_t wDesc,
                                                           cudnnTensorDescriptor_t yDesc,
                                                           cudnnConvolutionDescriptor_t conv,
                                                           cudnnTensorDescriptor_t xDesc,
                                                           cudnnConvolutionBwdDataAlgo_t algorithm, size_t* bytes) {
  const auto own = [&] { give_workspace(kData, {handle, xDesc, wDesc, conv, yDesc}, algorithm, bytes); };
  return serve(own, REAL(cudnnGetConvolutionBackwardDataWorkspaceSize), handle, wDesc, yDesc, conv, xDesc, algorithm,
               bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(cudnnHandle_t handle, cudnnFilterDescriptor_t wDesc,
                                                          cudnnTensorDescriptor_t yDesc,
                                                          cudnnConvolutionDescriptor_t conv,
                                                          cudnnTensorDescriptor_t xDesc, int capacity, int* count,
                                                          cudnnConvolutionBwdDataAlgoPerf_t* results) {
  const auto own = [&] {
    give_algorithms(kData, {handle, xDesc, wDesc, conv, yDesc}, false, SIZE_MAX, capacity, count, results);
  };
  return serve(own, REAL(cudnnGetConvolutionBackwardDataAlgorithm_v7), handle, wDesc, yDesc, conv, xDesc, capacity,
               count, results);
}

cudnnStatus_t cudnnFindConvolutionBackwardDataAlgorithm(cudnnHandle_t handle, cudnnFilterDescriptor_t wDesc,
                                                        cudnnTensorDescriptor_t yDesc,
                                                        cudnnConvolutionDescriptor_t conv,
                                                        cudnnTensorDescriptor_t xDesc, int capacity, int* count,
                                                        cudnnConvolutionBwdDataAlgoPerf_t* results) {
  const auto own = [&] {
    give_algorithms(kData, {handle, xDesc, wDesc, conv, yDesc}, true, SIZE_MAX, capacity, count, results);
  };
  return serve(own, REAL(cudnnFindConvolutionBackwardDataAlgorithm), handle, wDesc, yDesc, conv, xDesc, capacity, count,
               results);
}

cudnnStatus_t cudnnFindConvolutionBackwardDataAlgorithmEx(cudnnHandle_t handle, cudnnFilterDescriptor_t wDesc,
                                                          const void* w, cudnnTensorDescriptor_t yDesc, const void* y,
                                                          cudnnConvolutionDescriptor_t conv,
                                                          cudnnTensorDescriptor_t xDesc, void* x, int capacity,
                                                          int* count, cudnnConvolutionBwdDataAlgoPerf_t* results,
                                                          void* workspace, size_t bytes) {
  const auto own = [&] {
    give_algorithms(kData, {handle, xDesc, wDesc, conv, yDesc}, true, bytes, capacity, count, results);
  };
  return serve(own, REAL(cudnnFindConvolutionBackwardDataAlgorithmEx), handle, wDesc, w, yDesc, y, conv, xDesc, x,
               capacity, count, results, workspace, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha, cudnnFilterDescriptor_t wDesc,
                                           const void* w, cudnnTensorDescriptor_t yDesc, const void* y,
                                           cudnnConvolutionDescriptor_t conv, cudnnConvolutionBwdDataAlgo_t algorithm,
                                           void* workspace, size_t bytes, const void* beta,
                                           cudnnTensorDescriptor_t xDesc, void* x) {
  const auto own = [&] {
    check_number(kData, algorithm);
    const Translation call(kData, {handle, xDesc, wDesc, conv, yDesc});
    check(convprimConvolutionBackwardData(call.handle(), call.scalar(alpha), call.w(), w, call.y(), y, call.conv(),
                                          CONVPRIM_ALGO_AUTO, workspace, bytes, call.scalar(beta), call.x(), x));
  };
  return serve(own, REAL(cudnnConvolutionBackwardData), handle, alpha, wDesc, w, yDesc, y, conv, algorithm, workspace,
               bytes, beta, xDesc, x);
}

// ---- Backward-filter, where w and y stand for dw and dy ----

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(cudnnHandle_t handle, cudnnTensorDescriptor_t xDesc,
                                                             cudnnTensorDescriptor_t yDesc,
                                                             cudnnConvolutionDescriptor_t conv,
                                                             cudnnFilterDescriptor_t wDesc,
                                                             cudnnConvolutionBwdFilterAlgo_t algorithm, size_t* bytes) {
  const auto own = [&] { give_workspace(kFilter, {handle, xDesc, wDesc, conv, yDesc}, algorithm, bytes); };
  return serve(own, REAL(cudnnGetConvolutionBackwardFilterWorkspaceSize), handle, xDesc, yDesc, conv, wDesc, algorithm,
               bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(cudnnHandle_t handle, cudnnTensorDescriptor_t xDesc,
                                                            cudnnTensorDescriptor_t yDesc,
                                                            cudnnConvolutionDescriptor_t conv,
                                                            cudnnFilterDescriptor_t wDesc, int capacity, int* count,
                                                            cudnnConvolutionBwdFilterAlgoPerf_t* results) {
  const auto own = [&] {
    give_algorithms(kFilter, {handle, xDesc, wDesc, conv, yDesc}, false, SIZE_MAX, capacity, count, results);
  };
  return serve(own, REAL(cudnnGetConvolutionBackwardFilterAlgorithm_v7), handle, xDesc, yDesc, conv, wDesc, capacity,
               count, results);
}

cudnnStatus_t cudnnFindConvolutionBackwardFilterAlgorithm(cudnnHandle_t handle, cudnnTensorDescriptor_t xDesc,
                                                          cudnnTensorDescriptor_t yDesc,
                                                          cudnnConvolutionDescriptor_t conv,
                                                          cudnnFilterDescriptor_t wDesc, int capacity, int* count,
                                                          cudnnConvolutionBwdFilterAlgoPerf_t* results) {
  const auto own = [&] {
    give_algorithms(kFilter, {handle, xDesc, wDesc, conv, yDesc}, true, SIZE_MAX, capacity, count, results);
  };
  return serve(own, REAL(cudnnFindConvolutionBackwardFilterAlgorithm), handle, xDesc, yDesc, conv, wDesc, capacity,
               count, results);
}

cudnnStatus_t cudnnFindConvolutionBackwardFilterAlgorithmEx(cudnnHandle_t handle, cudnnTensorDescriptor_t xDesc,
                                                            const void* x, cudnnTensorDescriptor_t yDesc, const void* y,
                                                            cudnnConvolutionDescriptor_t conv,
                                                            cudnnFilterDescriptor_t wDesc, void* w, int capacity,
                                                            int* count, cudnnConvolutionBwdFilterAlgoPerf_t* results,
                                                            void* workspace, size_t bytes) {
  const auto own = [&] {
    give_algorithms(kFilter, {handle, xDesc, wDesc, conv, yDesc}, true, bytes, capacity, count, results);
  };
  return serve(own, REAL(cudnnFindConvolutionBackwardFilterAlgorithmEx), handle, xDesc, x, yDesc, y, conv, wDesc, w,
               capacity, count, results, workspace, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha, cudnnTensorDescriptor_t xDesc,
                                             const void* x, cudnnTensorDescriptor_t yDesc, const void* y,
                                             cudnnConvolutionDescriptor_t conv,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm, void* workspace, size_t bytes,
                                             const void* beta, cudnnFilterDescriptor_t wDesc, void* w) {
  const auto own = [&] {
    check_number(kFilter, algorithm);
    const Translation call(kFilter, {handle, xDesc, wDesc, conv, yDesc});
    check(convprimConvolutionBackwardFilter(call.handle(), call.scalar(alpha), call.x(), x, call.y(), y, call.conv(),
                                            CONVPRIM_ALGO_AUTO, workspace, bytes, call.scalar(beta), call.w(), w));
  };
  return serve(own, REAL(cudnnConvolutionBackwardFilter), handle, alpha, xDesc, x, yDesc, y, conv, algorithm, workspace,
               bytes, beta, wDesc, w);
}
