// The launchers of the depthwise kernels.
#pragma once
#include "core/call.h"
#include "direct/depthwise/arguments.h"
#include "gpu/lookahead.h"
#include "plain/sum.h"

namespace convprim::depthwise {

// Which kernel runs a plan, and on what grid.
struct Launch {
  DataType type = DataType::kFloat;
  Core core = Core::kScalar;
  int strip = 0;  // its length
  int taps = 0;   // the length to which the scalar core pads segments in backward-filter
  int blocks = 0, threads = 0, shared_bytes = 0;
};

// Forward and backward-data.
void launch_data(Context& context, const Launch& how, const Arguments& arguments, const void* in, const void* w,
                 void* out, const Epilogue<float>& epilogue, const PlainSum& plain, const Lookahead& lookahead);

void launch_filter(Context& context, const Launch& how, const Arguments& arguments, const Reduction& reduction,
                   const void* x, const void* dy, void* target, const Epilogue<float>& epilogue, const PlainSum& plain);

}  // namespace convprim::depthwise
