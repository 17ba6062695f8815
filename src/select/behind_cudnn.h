// Which layers the front ends that stand in cuDNN's place leave to it. This needs only the C API.
//
// Wide layers are matrix products. On other cards than Hopper they run on the general tensor-core kernel, which nothing
// shows to be as fast as cuDNN's there. A timed search can: no library gains much on a kernel near the card's peak.
#pragma once
#include <convprim.h>

#include <algorithm>
#include <cstdint>

namespace convprim {

constexpr const char* kBehindCudnn = "cuDNN is likely to be faster at wide layers on this card";

constexpr bool is_wide(int64_t channels_per_group, int64_t filters_per_group) {
  return std::min(channels_per_group, filters_per_group) >= 64;
}

// A problem with a mistake in it is not behind, so that the call itself names the mistake.
inline bool is_behind_cudnn(convprimHandle_t handle, convprimPass_t pass, convprimTensorDescriptor_t x,
                            convprimTensorDescriptor_t w, convprimConvolutionDescriptor_t conv,
                            convprimTensorDescriptor_t y) {
  constexpr int kHopper = 90;
  constexpr double kNearPeak = 0.7;
  convprimDeviceProperties_t card{};
  convprimGetDeviceProperties(handle, &card);
  if (card.computeCapability == kHopper || card.computeCapability == 0) return false;

  convprimDataType_t type{};
  convprimMath_t math{};
  int rank = 0, count = 0;
  int64_t w_dims[CONVPRIM_MAX_RANK] = {}, y_dims[CONVPRIM_MAX_RANK] = {}, groups = 1;
  convprimGetTensorDescriptor(w, nullptr, nullptr, w_dims, nullptr);
  convprimGetTensorDescriptor(y, &type, &rank, y_dims, nullptr);
  convprimGetConvolutionDescriptor(conv, nullptr, nullptr, nullptr, nullptr, nullptr, &groups);
  convprimGetConvolutionMath(conv, &math);
  const bool is_tf32 = type == CONVPRIM_DATA_FLOAT && math == CONVPRIM_MATH_TF32;
  const bool is_16_bit = type == CONVPRIM_DATA_HALF || type == CONVPRIM_DATA_BFLOAT16;
  if (!(is_tf32 || is_16_bit) || !is_wide(w_dims[1], w_dims[0] / groups)) return false;

  convprimAlgorithmResult_t best{};
  if (convprimRankConvolutionAlgorithms(handle, pass, x, w, conv, y, SIZE_MAX, 1, &count, &best) !=
      CONVPRIM_STATUS_SUCCESS)
    return false;
  double operations = 2 * double(y_dims[0]), bytes = 0;
  for (int axis = 1; axis < rank; ++axis) operations *= double(w_dims[axis]) * double(y_dims[axis]);
  for (convprimTensorDescriptor_t tensor : {x, w, y}) {
    size_t size = 0;
    convprimGetTensorSizeInBytes(tensor, &size);
    bytes += double(size);
  }
  const double rate = std::max(card.floatFlops, card.tensorFlops / (is_tf32 ? 2 : 1));
  const double least_microseconds = 1e6 * std::max(operations / rate, bytes / card.memoryBytesPerSecond);
  return best.measured == 0 || kNearPeak * best.microseconds > least_microseconds;
}

}  // namespace convprim
