// A kernel moves through its tensors as one front, and leaves the last of its output in L2. So the next kernel starts
// where that one ended, if the order changes none of its results.
#pragma once
#include "runtime/context.h"

namespace convprim {

class Front {
 public:
  // Whether to go from the last pixel to the first. An input from elsewhere was most likely written from the first on.
  static bool reverses(Context& context, const void* input, const void* output) {
    const bool is_reversed = input != context.state<Front>().written_in_reverse_;
    record(context, is_reversed ? output : nullptr);
    return is_reversed;
  }
  // For a kernel that always goes in reverse, or with null for one that always goes from the first pixel on.
  static void record(Context& context, const void* output) { context.state<Front>().written_in_reverse_ = output; }

 private:
  const void* written_in_reverse_ = nullptr;
};

}  // namespace convprim
