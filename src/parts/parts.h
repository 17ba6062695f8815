// For 16-bit channels-last kernels that take on every part of a fused call. Their blocks stay on the multiprocessors,
// keep one range of channels, and copy tiles of the input through a ring in shared memory. A thread keeps a few of the
// channels, so a norm's sums never leave its registers.
#pragma once
#include "norm/in_kernel.h"
#include "plain/sum.h"

namespace convprim::parts {

constexpr int kLeastStages = 2, kMostStages = 4;

// The bytes from one line of shared memory to the next. An odd number of octets puts 8 lines in different banks.
HOST_DEVICE constexpr int pitch_for(int octets) { return (octets | 1) * kVectorBytes; }

// A block's index has the digits: its range of channels, its split, its set. Where a part has values for each image,
// the sets are the images, and else there is one. Split s takes the tiles s, s + splits, ... of its set.
struct TileWalk {
  Divisor channel_tiles, splits;
  int sets = 1, tiles = 0;  // the tiles are those of a set
  bool reversed = false;
  int stages = 0, stage_bytes = 0;

  TileWalk() = default;
  // The card holds `slots` blocks at a time.
  TileWalk(int64_t channel_tile_count, int64_t set_count, int64_t all_tiles, int64_t slots);
  int64_t shares() const { return int64_t(sets) * splits.value; }
  int64_t blocks() const { return shares() * channel_tiles.value; }
  // The tiles that one of the slots goes through.
  int64_t rounds(int64_t slots) const { return ceil_div(blocks(), slots) * ceil_div(tiles, splits.value); }
};

struct InputTerm {
  const void* data = nullptr;
  int64_t image_stride = 0, channel_stride = 0;
  bool is_float = false;
};

// x' = activation(scale * x + shift)
struct InputParts {
  bool is_present = false;
  InputTerm scale, shift;
  Activation<float> activation;
};

InputParts input_parts(const Fusion& fusion, const FusionData& data);

// The tensors have the output's strides.
struct StoreParts {
  Epilogue<float> epilogue;  // with a gradient, its activation is the one whose derivative is taken
  bool has_terms = false, adds_late = false, differentiates = false;
  void *output = nullptr, *preactivation = nullptr;
  const void *saved = nullptr, *norm_input = nullptr;
  NormInputs norm;
  Partials partials;  // what one warp of a block sums is a part
};

// Shared memory holds these for each of a block's channels.
struct StoreTerms {
  float4 norm;   // the mean, the weight over the deviation, the bias, and the inverse deviation
  float2 terms;  // the scale and the bias
};

// Whether the channels come in whole aligned octets.
bool has_octets(const Tensor& tensor, int alignment);

// The parts of a request, for its plans.
class Parts {
 public:
  explicit Parts(const Request& request);

  Refusal refusal() const;
  // Begins the name of a plan.
  const char* prefix() const;
  int64_t sets() const;
  bool transforms_input() const { return input_.has_value(); }
  bool reduces() const { return output_ && output_->norm; }
  bool differentiates() const { return output_ && output_->differentiates(); }
  bool sums_dy() const { return output_ && output_->bias_gradient; }

  // What the kernel moves beside the problem's tensors and a residual.
  double bytes() const;
  // Instructions for each element of the input, and of the output.
  double input_instructions() const;
  double store_instructions() const;
  // Counts a norm's partial results, and the kernel that combines them.
  void charge(Plan& plan, const DeviceFacts& device, int64_t parts) const;

  InputParts input(const Buffers& buffers) const;
  StoreParts store(const Buffers& buffers, int64_t parts) const;
  // The order changes a norm's sums, so with those it is `fixed`.
  bool reverses(Context& context, const Buffers& buffers, bool fixed) const;
  void combine(Context& context, const Buffers& buffers, const StoreParts& store, int64_t parts) const;

 private:
  Pass pass_;
  Tensor tensor_;  // the output
  EpilogueKind epilogue_;
  std::optional<Fusion> input_, output_;
};

// Backward-filter: each share of a walk writes float partial results, of dw and perhaps of the bias's gradient.
class FilterSums {
 public:
  // Takes splits from the walk until they fit the workspace.
  FilterSums(const Request& request, Layout layout, TileWalk& walk);

  void charge(Plan& plan, const DeviceFacts& device) const;
  float* filters(const Buffers& buffers) const { return reinterpret_cast<float*>(buffers.workspace); }
  float* biases(const Buffers& buffers) const;
  // `plain` makes sums again that are not finite, unless it is empty.
  void add(Context& context, const Buffers& buffers, const PlainSum& plain = {}) const;

 private:
  size_t bytes(int64_t shares) const;

  Tensor dw_, partial_;
  std::optional<Tensor> dbias_;
  int64_t shares_, least_shares_;
};

}  // namespace convprim::parts
