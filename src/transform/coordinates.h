// Numbers a tensor's elements in the order of its nearest layout.
#pragma once
#include "transform/walk.h"

namespace convprim {

class Coordinates {
 public:
  explicit Coordinates(const Tensor& tensor) : channels_last_(tensor.nearest_layout() == Layout::kChannelsLast) {
    for (int dim = 0; dim < kRank; ++dim) dims_[dim] = WideDivisor(tensor.dims[dim]);
  }

  // False past the last element.
  HOST_DEVICE bool find(int64_t index, int64_t (&at)[kRank]) const {
    if (channels_last_) at[kC] = dims_[kC].peel(index);
    for (int dim = kW; dim >= kD; --dim) at[dim] = dims_[dim].peel(index);
    if (!channels_last_) at[kC] = dims_[kC].peel(index);
    at[kN] = index;
    return index < dims_[kN].value;
  }

 private:
  WideDivisor dims_[kRank];
  bool channels_last_;
};

}  // namespace convprim
