// Two ways to name a max window's winner: by its tap, or by its position in its channel of the input, counted with the
// last axis fastest. Both are -1 where there is none.
#pragma once
#include "core/geometry.h"
#include "runtime/context.h"
#include "transform/walk.h"

namespace convprim {

// Translates the elements of a pooled tensor's indices, which have that tensor's strides. The arithmetic has the
// width of Div, which is a Divisor or a WideDivisor.
template <class Div>
class WinnerNames {
 public:
  using Index = decltype(Div::value);
  struct Place {
    Index offset = 0;
    Index corner[kSpatialRank] = {};  // where the window starts
  };

  WinnerNames(const Pooling& pooling, const Tensor& pooled)
      : channels_last_(pooled.nearest_layout() == Layout::kChannelsLast) {
    for (int dim = 0; dim < kRank; ++dim) {
      dims_[dim] = Div(pooled.dims[dim]);
      strides_[dim] = Index(pooled.dims[dim] > 1 ? pooled.strides[dim] : 0);
    }
    for (int i = 0; i < kSpatialRank; ++i) {
      const Axis& axis = pooling.axes[i];
      lines_[i] = {Div(axis.taps), Div(axis.input), Div(axis.dilation), Index(axis.stride), Index(axis.pad)};
      pixels_ *= Index(axis.input);
    }
  }

  // Elements count in the order of the nearest layout.
  HOST_DEVICE Place place_of(Index element) const {
    Place place;
    if (channels_last_) place.offset = dims_[kC].peel(element) * strides_[kC];
    for (int i = kSpatialRank - 1; i >= 0; --i) {
      const Index output = dims_[kD + i].peel(element);
      place.offset += output * strides_[kD + i];
      place.corner[i] = output * lines_[i].stride - lines_[i].pad;
    }
    if (!channels_last_) place.offset += dims_[kC].peel(element) * strides_[kC];
    place.offset += element * strides_[kN];
    return place;
  }

  HOST_DEVICE int64_t other_name(const Place& place, int32_t tap) const {
    if (tap < 0) return -1;
    Index rest = tap, position = 0, scale = 1;
    bool inside = true;
    for (int i = kSpatialRank - 1; i >= 0; --i) {
      const Line& line = lines_[i];
      const Index along = place.corner[i] + line.taps.peel(rest) * line.dilation.value;
      inside &= along >= 0 && along < line.input.value;
      position += inside ? along * scale : 0;
      scale *= line.input.value;
    }
    return inside && rest == 0 ? position : -1;
  }

  HOST_DEVICE int32_t other_name(const Place& place, int64_t position) const {
    if (position < 0 || position >= pixels_) return -1;
    Index rest = Index(position), tap = 0, scale = 1;
    for (int i = kSpatialRank - 1; i >= 0; --i) {
      const Line& line = lines_[i];
      Index along = line.input.peel(rest) - place.corner[i];
      if (along < 0 || line.dilation.peel(along) != 0 || along >= line.taps.value) return -1;
      tap += along * scale;
      scale *= line.taps.value;
    }
    return int32_t(tap);
  }

 private:
  struct Line {
    Div taps, input, dilation;
    Index stride, pad;
  };

  bool channels_last_;
  Div dims_[kRank];
  Index strides_[kRank], pixels_ = 1;
  Line lines_[kSpatialRank];
};

// From taps (int32_t) to positions (int64_t), or back.
template <class From, class To>
void translate_winners(Context& context, const Pooling& pooling, const Tensor& pooled, const From* from, To* to);

namespace gpu {
template <class From, class To>
void translate_winners(Context& context, const Pooling& pooling, const Tensor& pooled, const From* from, To* to);
}

}  // namespace convprim
