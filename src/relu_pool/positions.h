// Two ways to name a max window's winner: by its tap, or by its position in its channel of the input, counted with the
// last axis fastest. Both are -1 where there is none.
#pragma once
#include "core/geometry.h"
#include "runtime/context.h"
#include "transform/coordinates.h"

namespace convprim {

// Translates each element of a pooled tensor's indices, which have that tensor's strides.
class WinnerNames {
 public:
  WinnerNames(const Pooling& pooling, const Tensor& pooled) : pooled_(pooled), coordinates_(pooled) {
    for (int i = 0; i < kSpatialRank; ++i) {
      axes_[i] = pooling.axes[i];
      taps_[i] = WideDivisor(axes_[i].taps);
      inputs_[i] = WideDivisor(axes_[i].input);
      dilations_[i] = WideDivisor(axes_[i].dilation);
    }
  }

  int64_t elements() const { return pooled_.elements(); }

  // Does nothing past the last element.
  template <class From, class To>
  HOST_DEVICE void translate(int64_t element, const From* from, To* to) const {
    int64_t at[kRank];
    if (!coordinates_.find(element, at)) return;
    const int64_t offset = pooled_.offset(at[kN], at[kC], at[kD], at[kH], at[kW]);
    to[offset] = other_name(at + kD, from[offset]);
  }

 private:
  HOST_DEVICE int64_t other_name(const int64_t* output, int32_t tap) const {
    if (tap < 0) return -1;
    int64_t rest = tap, position = 0, scale = 1;
    bool inside = true;
    for (int i = kSpatialRank - 1; i >= 0; --i) {
      const int64_t along = axes_[i].position(output[i], taps_[i].peel(rest));
      inside &= along >= 0 && along < axes_[i].input;
      position += inside ? along * scale : 0;
      scale *= axes_[i].input;
    }
    return inside && rest == 0 ? position : -1;
  }

  HOST_DEVICE int32_t other_name(const int64_t* output, int64_t position) const {
    if (position < 0) return -1;
    int64_t tap = 0, scale = 1;
    for (int i = kSpatialRank - 1; i >= 0; --i) {
      int64_t along = inputs_[i].peel(position) - axes_[i].position(output[i], 0);
      if (along < 0 || dilations_[i].peel(along) != 0 || along >= axes_[i].taps) return -1;
      tap += along * scale;
      scale *= axes_[i].taps;
    }
    return position == 0 ? int32_t(tap) : -1;
  }

  Tensor pooled_;
  Coordinates coordinates_;
  Axis axes_[kSpatialRank];
  WideDivisor taps_[kSpatialRank], inputs_[kSpatialRank], dilations_[kSpatialRank];
};

// From taps (int32_t) to positions (int64_t), or back.
template <class From, class To>
void translate_winners(Context& context, const Pooling& pooling, const Tensor& pooled, const From* from, To* to);

namespace gpu {
template <class From, class To>
void translate_winners(Context& context, const WinnerNames& names, const From* from, To* to);
}

}  // namespace convprim
