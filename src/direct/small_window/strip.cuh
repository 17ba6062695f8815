// A thread's outputs as a fragment for the epilogue: some evenly spaced pixels, of a few neighbouring channels.
#pragma once
#include "direct/small_window/kernels.h"
#include "gpu/sm80/epilogue.cuh"
#include "transform/pack.cuh"

namespace convprim::small_window {

using gpu::Pack;

template <class T, int kLanes>
struct Terms {
  Pack<float, kLanes> scales, biases;
  Pack<T, kLanes> narrow_biases;  // as they lie in memory, so that nothing waits for them before the sums are done

  // They are packed if kernels.h says so.
  DEVICE void load(const Epilogue<float>& epilogue, bool are_packed, int channel) {
    const auto* const scale = static_cast<const float*>(epilogue.scale);
    if (are_packed) {
      const bool has_bias = epilogue.bias != nullptr, is_narrow = sizeof(T) == 2 && !epilogue.bias_is_float;
      scales = scales.load_if(scale != nullptr, scale + channel);
      biases = biases.load_if(has_bias && !is_narrow, static_cast<const float*>(epilogue.bias) + channel);
      narrow_biases = narrow_biases.load_if(has_bias && is_narrow, static_cast<const T*>(epilogue.bias) + channel);
      return;
    }
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      if (scale != nullptr) scales.lanes[lane] = scale[channel + lane];
      biases.lanes[lane] = epilogue.bias_of<T>(channel + lane);
    }
  }
};

template <class T, int kLanes, int kPixels = kStrip>
struct Strip {
  float (&sums)[kPixels][kLanes];
  const Terms<T, kLanes>& terms;
  int offset, step, end, begin = 0;  // the pixels from `begin` to `end` exist

  DEVICE bool exists(int i) const { return i >= begin && i < end; }

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& epilogue, Visit visit) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const float scale = epilogue.alpha * (epilogue.scale != nullptr ? terms.scales[lane] : 1);
      const float bias = terms.biases[lane] + terms.narrow_biases[lane];  // one of them is zero
#pragma unroll
      for (auto& pixel : sums) visit(pixel[lane], scale, bias);
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, Visit visit) {
    const T* const first = static_cast<const T*>(epilogue.residual) + offset;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const auto residual = Pack<T, kLanes>::load_if(exists(i), first + int64_t(i) * step);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) visit(sums[i][lane], residual[lane]);
    }
  }
  DEVICE bool takes_over(const Activation<float>& activation) { return activate_if_smooth<T>(activation, sums); }

  DEVICE void store(T* out) const {
    out += offset;
#pragma unroll
    for (int i = 0; i < kPixels; ++i, out += step) {
      const auto pack = Pack<T, kLanes>::rounded(sums[i]);
      if (exists(i)) pack.store(out);
    }
  }
};

}  // namespace convprim::small_window
