// Plans the copy of a tile between global and shared memory.
#pragma once
#include "direct/depthwise/arguments.h"

namespace convprim::depthwise {

// One axis of the tiles of a tensor, in elements but for the strides, which are in bytes.
struct Span {
  int64_t size = 1, extent = 1;
  int64_t step = 0, lead = 0;  // tile i starts at i * step - lead; the step is 0 if there is one tile
  int64_t global_stride = 0, shared_stride = 0;

  // Where there is one tile, only its part inside the tensor is copied, and the rest must have been cleared.
  bool is_clipped() const { return step == 0 && inside() > 0 && inside() < extent; }
  int64_t head() const { return lead > 0 ? lead : 0; }
  int64_t inside() const { return (extent - lead < size ? extent - lead : size) + lead - head(); }
};

struct Spans {
  Span sides[kRank];  // innermost first

  bool is_clipped() const;
};

Box plan_box(Spans spans, int element_bytes, int alignment, int shared_offset, int threads);

}  // namespace convprim::depthwise
