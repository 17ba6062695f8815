// The GPU's 8-bit kernels take one form of a problem, and these steps bring any other into it:
//
// - The input is channels-last, and a group's channels are whole aligned vectors. Its padding is zeros. Where the zero
//   point is another number, a copy holds the padding, and a correction of each channel's sums takes the zero point
//   out.
// - The filter is [output channel][tap][channel], whichever the pass.
// - The output is channels-last. A kernel stores results where it can, and else int32 or float sums for a last pass.
//
// On the way, narrow groups may be merged, and the taps along W of a layer with few channels are folded into those.
// So are its taps along H, where windows do not overlap there. A Form may also change the output's channels.
#pragma once
#include "core/compose.h"
#include "plain/sum.h"
#include "quantized/passes.h"

namespace convprim::quantized {

// Whether the channels of a tensor come in aligned vectors of so many bytes.
bool has_vectors(const Tensor& tensor, int alignment, int bytes = kVectorBytes);

// Runs ResizeRows, of passes.h.
void resize_rows(Context& context, int64_t rows, const void* from, int64_t from_length, void* to, int64_t to_length);

// What a kernel is given.
struct Call {
  const void *input, *filter;
  Target target;
  PlainSum plain;  // empty unless Operands::needs_mending
  OwnFilters own_filters;
};

// What a kernel asks of its operands.
struct Form {
  // For the forward pass of one group into a packed 8-bit output, which the kernel must then store itself: it may
  // write a copy whose filters are filled up to whole vectors, or take two neighbouring pixels for one.
  enum class Filters { kOwn, kFilledUp, kOfPairs };

  // Groups are merged until they have so many channels, if they allow that, and a multiple of so many filters.
  int least_channels, filter_multiple = kVectorBytes;
  // Zeros carry a NaN of fp8 into other groups, so those are merged only for a kernel that mends such sums.
  bool mends = false;
  Filters filters = Filters::kOwn;
};

class Operands {
 public:
  Operands(const Request& request, const Form& form);

  Refusal refusal() const { return refusal_; }
  // Its w has only the dims. Its output is the caller's, but for what the Form changes.
  const Problem& problem() const { return problem_; }
  const Tensor& filter() const { return filter_; }
  // Whether a product over Form::least_channels at a time can meet fp8 from outside an output's group or window.
  bool needs_mending() const { return needs_mending_; }
  // What a kernel writes that does not store results.
  Tensor sums() const;

  // Puts the steps around a kernel that takes so long. launch(call, context) runs it.
  Plan plan(const Request& request, std::string variant, double microseconds, bool stores_results,
            std::function<void(const Call&, Context&)> launch) const;

 private:
  Refusal reshape_output(const Request& request);
  void reshape_input(int alignment);
  void reshape_filter(const Request& request);
  size_t corrections_at() const { return copies_filter_ ? round_up(filter_.bytes(), kWorkspaceAlignment) : 0; }
  size_t prepared_bytes() const;
  void prepare(Context& context, const void* w, char* to) const;
  void copy_input(Context& context, const void* input, char* to) const;

  Problem given_, problem_;
  Form::Filters filters_;
  Tensor filter_;
  Axis copied_axes_[kSpatialRank];
  int group_channels_ = 0;  // of a merged group, before folding and padding
  int folded_taps_ = 1, folded_rows_ = 1;
  bool copies_input_ = false, copies_filter_ = false, reads_vectors_ = false, needs_mending_ = false;
  Refusal refusal_ = nullptr;
};

}  // namespace convprim::quantized
