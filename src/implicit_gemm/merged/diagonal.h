// A grouped filter as the diagonal blocks of a filter with fewer, wider groups. Or one filter in each of those blocks.
#pragma once
#include "core/call.h"

namespace convprim::merged {

struct Diagonal {
  Tensor narrow, wide;  // the second is packed, with channels last
  Divisor group_filters, merged;
  Divisor filters;  // of the narrow one, which the wide one may repeat

  // The wide filter's channel that is the first of a filter's own.
  HOST_DEVICE int first_channel(int filter) const {
    int group = group_filters.quotient(filter);
    return merged.peel(group) * int(narrow.dims[kC]);
  }
};

// Writes the whole of the wide filter, zeros included.
void widen(Context& context, const Diagonal& diagonal, const void* narrow, void* wide);

// Takes a gradient from the blocks of a wide float one, through the epilogue. Those of a repeated filter are added.
void narrow(Context& context, const Diagonal& diagonal, const void* wide, void* narrow,
            const Epilogue<float>& epilogue);

// Writes `copies` times the scales of so many channels, and then as many biases, as floats. Gives the epilogue of
// those.
Epilogue<double> repeat_terms(Context& context, const Epilogue<double>& epilogue, DataType type, int channels,
                              int copies, float* terms);

}  // namespace convprim::merged
