// im2col.folded: a data pass as one 1x1 layer, which multiplies each input pixel by every tap of every output channel,
// and a kernel that adds those products into the outputs (col2im). The products are floats in the workspace:
//
//   [column: an output channel and a tap][split of the sum][image][input pixel]
//
// That pays where they are few: with a handful of output channels, which taps then make up to a tile, and with few
// pixels beside a large filter, which backward-data then reads as it lies.
#include <algorithm>
#include <utility>

#include "core/compose.h"
#include "core/error.h"
#include "core/keep_better.h"
#include "core/subsample.h"
#include "im2col/fold.h"
#include "transform/transform.h"

namespace convprim::im2col {
namespace {

constexpr int kPitchPixels = 16;  // whole sectors, and whole groups of filters for implicit_gemm.hopper_tf32

// Fitted on an H100. The fold's bytes are those that take as long in memory: for each product, and for each output's
// batch of terms.
constexpr double kFoldMicroseconds = 0.679, kTermMicroseconds = 0.0653, kProductBytes = 0.294, kBatchBytes = 9.3;
constexpr double kCopyMicroseconds = 1.43, kCopyShare = 1.98;  // the second, of the time that its bytes take
constexpr double kPlainShare = 1.07, kSwappedShare = 1.18;     // of the 1x1 layer's own estimate

// A tensor of the given strides. Those of axes that have one element become 0.
Tensor view(DataType type, const int64_t (&dims)[kRank], const int64_t (&strides)[kRank]) {
  Tensor tensor{type};
  for (int dim = 0; dim < kRank; ++dim) {
    tensor.dims[dim] = dims[dim];
    tensor.strides[dim] = dims[dim] > 1 ? strides[dim] : 0;
  }
  return tensor;
}

// A step ahead of the product, into the workspace.
struct Copy {
  Tensor from, to;
  size_t offset;

  Copy(const Tensor& from, const Tensor& to, size_t bytes, const DeviceFacts& device, StepCosts& costs)
      : from(from), to(to), offset(costs.workspace.add(bytes)) {
    // Pixels that a stride skips are read all the same.
    const double share = kCopyShare * (from.has_unit_stride(kC) || from.pixel_stride() == 1 ? 1 : 2);
    costs.microseconds += kCopyMicroseconds + share * double(from.bytes()) / device.bytes_per_us;
  }
  void* make(Context& context, const void* data, char* workspace) const {
    convert(context, from, data, to, workspace + offset);
    return workspace + offset;
  }
};

// The filter as a matrix of columns by summed channels. It is copied unless one stride leads through the columns.
struct FilterMatrix {
  int64_t columns, column_stride, depth_stride;
  int64_t channel_columns, tap_columns;  // from one output channel to the next, and from one tap
  int alignment;
  std::optional<Copy> copy;

  FilterMatrix(const Request& request, StepCosts& costs) : alignment(request.alignment.w) {
    Tensor w = request.problem.w;
    if (request.problem.pass == Pass::kBackwardData) {
      std::swap(w.dims[kN], w.dims[kC]);
      std::swap(w.strides[kN], w.strides[kC]);
    }
    const int64_t channels = w.dims[kN], taps = w.pixels();
    const bool taps_outside = taps == 1 || w.pixel_stride() == channels * w.strides[kN];
    const bool taps_inside = channels == 1 || w.strides[kN] == taps * w.pixel_stride();
    if (!w.is_flat_from(kD) || w.pixel_stride() < 0 || (!taps_outside && !taps_inside)) {
      copy.emplace(w, w.packed(Layout::kChannelsLast), w.bytes(), request.device, costs);
      w = copy->to;
      alignment = kVectorBytes;
    }
    const bool by_tap = taps == 1 || (taps_outside && channels > 1 && !copy);
    columns = channels * taps;
    column_stride = by_tap ? w.strides[kN] : w.pixel_stride();
    depth_stride = w.strides[kC];
    channel_columns = by_tap ? 1 : taps;
    tap_columns = by_tap ? channels : 1;
  }
};

int64_t jumps_of(const Axis& axis) { return ceil_div(axis.taps, axis.stride); }
int64_t terms_of(const Problem& problem) {
  return jumps_of(problem.axes[0]) * jumps_of(problem.axes[1]) * jumps_of(problem.axes[2]);
}
int64_t pitch_of(const Problem& problem) { return round_up(problem.batch() * problem.input().pixels(), kPitchPixels); }

// The forward pass is the transposed convolution with the taps in reverse.
Fold fold_of(const Problem& problem, const FilterMatrix& filter, int splits) {
  const Tensor &input = problem.input(), &output = problem.output();
  const bool forward = problem.pass == Pass::kForward;
  const int64_t pitch = pitch_of(problem);
  Fold fold{};
  int64_t input_step = 1, tap_step = (forward ? -1 : 1) * filter.tap_columns * splits * pitch;
  fold.term_count = splits;
  for (int split = 0; split < splits; ++split) fold.terms[split].offset = int(split * pitch);
  for (int a = kSpatialRank - 1, bit = 0; a >= 0; --a) {
    const Axis& axis = problem.axes[a];
    const int jumps = int(jumps_of(axis)), earlier = fold.term_count;
    fold.axes[a] = {Divisor(output.dims[kD + a]),
                    Divisor(axis.stride),
                    int(input.dims[kD + a]),
                    int(axis.taps),
                    int(axis.dilation),
                    int(forward ? axis.reach() - 1 - axis.pad : axis.pad),
                    jumps,
                    int(input_step),
                    int(tap_step),
                    int(output.strides[kD + a])};
    if (forward) fold.origin -= int((axis.taps - 1) * tap_step);
    fold.term_count *= jumps;
    for (int i = fold.term_count - 1; i >= 0; --i) {
      const Fold::Term inner = fold.terms[i % earlier];
      fold.terms[i] = {int(inner.offset + i / earlier * (axis.stride * tap_step - axis.dilation * input_step)),
                       inner.jumps | 1U << (bit + i / earlier)};
    }
    bit += jumps;
    input_step *= input.dims[kD + a];
    tap_step *= axis.taps;
  }
  fold.images = int(problem.batch());
  fold.channels = int(output.dims[kC]);
  fold.image_step = int(input.pixels());
  fold.channel_step = int(filter.channel_columns * splits * pitch);
  fold.image_stride = int(output.strides[kN]);
  fold.channel_stride = int(output.strides[kC]);
  return fold;
}

// The forward 1x1 layer that makes the products.
struct Layer {
  Problem problem;
  Alignment alignment;
  std::optional<Copy> input;  // if the layer is swapped
};

Layer plain_layer(const Request& request, const FilterMatrix& filter) {
  const Tensor& input = request.problem.input();
  const int64_t* dims = input.dims;
  Layer layer{{Pass::kForward, request.problem.math, input},
              {request.alignment.input(request.problem.pass), filter.alignment}};
  Problem& problem = layer.problem;
  problem.w = view(input.type, {filter.columns, dims[kC], 1, 1, 1}, {filter.column_stride, filter.depth_stride});
  problem.y = view(DataType::kFloat, {dims[kN], filter.columns, dims[kD], dims[kH], dims[kW]},
                   {input.pixels(), pitch_of(request.problem), dims[kH] * dims[kW], dims[kW], 1});
  for (int a = 0; a < kSpatialRank; ++a) problem.axes[a] = {dims[kD + a], dims[kD + a]};
  return layer;
}

// The wgmma solvers for floats copy a filter, but read an image in either layout where it lies. So a large filter
// becomes the image, with a pixel for each column, and a copy of the input becomes the filters. Groups split the sum.
Layer swapped_layer(const Request& request, const FilterMatrix& filter, int splits, StepCosts& costs) {
  const Tensor& input = request.problem.input();
  const int64_t depth = input.dims[kC] / splits, pitch = pitch_of(request.problem);
  Layer layer{{Pass::kForward, request.problem.math}, {filter.alignment}};
  Problem& problem = layer.problem;
  problem.x =
      view(input.type, {1, input.dims[kC], 1, 1, filter.columns}, {0, filter.depth_stride, 0, 0, filter.column_stride});
  problem.w = Tensor{input.type, {splits * pitch, depth, 1, 1, 1}}.packed(Layout::kChannelsLast);
  problem.y = Tensor{input.type, {1, splits * pitch, 1, 1, filter.columns}}.packed(Layout::kChannelsLast);
  problem.groups = splits;
  problem.axes[2] = {filter.columns, filter.columns};
  const int64_t dims[] = {splits, depth, input.dims[kN], input.dims[kD] * input.dims[kH], input.dims[kW]};
  const int64_t channel = input.strides[kC], row = input.strides[input.dims[kH] > 1 ? kH : kD];
  layer.input.emplace(view(input.type, dims, {depth * channel, channel, input.strides[kN], row, input.strides[kW]}),
                      view(input.type, dims, {pitch * depth, 1, input.pixels() * depth, input.dims[kW] * depth, depth}),
                      problem.w.bytes(), request.device, costs);
  return layer;
}

void offer(const Request& request, bool swaps, int splits, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  StepCosts costs;
  const FilterMatrix filter(request, costs);
  const Layer layer = swaps ? swapped_layer(request, filter, splits, costs) : plain_layer(request, filter);
  const int64_t products = filter.columns * splits * pitch_of(problem), terms = splits * terms_of(problem);
  const size_t products_at = costs.workspace.add(size_t(products) * sizeof(float));
  const auto batches = double(problem.output().elements() * ceil_div(terms, kTermsInFlight));
  costs.microseconds += kFoldMicroseconds + kTermMicroseconds * double(terms) +
                        (kProductBytes * double(products) + kBatchBytes * batches) / request.device.bytes_per_us;
  Request inner = costs.inner(request, layer.problem);
  if (inner.microseconds_to_beat < kLaunchMicroseconds) return;
  inner.alignment = layer.alignment;
  inner.prepares_filter = false;
  inner.epilogue = {};
  std::vector<Plan> offered;
  solver_named(swaps && filter.depth_stride == 1 ? "implicit_gemm.hopper_tf32" : "implicit_gemm.float_data")
      .plan(inner, offered);
  if (!swaps)
    for (const char* name : {"implicit_gemm.ampere", "implicit_gemm.cluster"}) solver_named(name).plan(inner, offered);
  std::optional<Plan> best = best_of(std::move(offered), inner.workspace_limit);
  if (!best) return;
  best->variant = swaps ? text("swapped_", splits) : "plain";
  best->microseconds *= swaps ? kSwappedShare : kPlainShare;
  plans.push_back(std::move(*best));
  compose(plans, plans.size() - 1, costs,
          [filter_copy = filter.copy, input_copy = layer.input, fold = fold_of(problem, filter, splits), products_at,
           pass = problem.pass,
           type = problem.type()](const Buffers& given, Buffers& step, const RunPlan& multiply, Context& context) {
            auto* const sums = reinterpret_cast<float*>(given.workspace + products_at);
            if (filter_copy) step.w = filter_copy->make(context, given.w, given.workspace);
            step.x = given.input(pass);
            if (input_copy) step.x = std::exchange(step.w, input_copy->make(context, step.x, given.workspace));
            step.y = sums;
            step.epilogue = {};
            multiply(step, context);
            launch_fold(context, fold, sums, type, given.output(pass), given.epilogue.as<float>());
          });
}

Refusal check_layer(const Problem& problem) {
  constexpr int64_t kLeastDepth = 32, kMostLastChannels = 16;
  constexpr size_t kCachedBytes = 32 << 20;
  const Tensor &input = problem.input(), &output = problem.output();
  if (problem.groups > 1 || input.dims[kC] < kLeastDepth) return "needs one group, and sums over 32 or more channels";
  if (output.nearest_layout() == Layout::kChannelsLast && output.dims[kC] > kMostLastChannels)
    return "needs an output with channels first, or with at most 16";
  int64_t jumps = 0;
  for (const Axis& axis : problem.axes) {
    if (axis.stride > 1 && (problem.pass == Pass::kForward || axis.dilation > 1 || axis.pad < 0))
      return "takes a stride only in backward-data, and without dilation";
    jumps += jumps_of(axis);
  }
  if (jumps > kMostJumps || terms_of(problem) > kMostTerms) return "needs a smaller window";
  const double bytes = double(pitch_of(problem)) * double(output.dims[kC] * problem.taps()) * sizeof(float);
  return bytes > double(std::max(kCachedBytes, input.bytes())) ? "needs few pixels, or few output channels" : nullptr;
}

Refusal plan(const Request& given, std::vector<Plan>& plans) {
  constexpr int kLeastSplitDepth = 128;
  Problem problem = given.problem;
  if (problem.pass == Pass::kForward) subsample(problem.x, problem.axes);
  const Request request = given.inner(problem);
  if (const Refusal refusal = check_layer(problem)) return refusal;
  const size_t first = plans.size();
  if (!problem.is_pointwise()) offer(request, false, 1, plans);
  const Tensor& input = problem.input();
  const bool has_even_rows =
      input.dims[kD] == 1 || input.dims[kH] == 1 || input.strides[kD] == input.dims[kH] * input.strides[kH];
  if (problem.type() == DataType::kFloat && problem.math == Math::kTf32 && problem.w.bytes() > input.bytes() &&
      has_even_rows) {
    for (const int splits : {1, 2, 3, 4, 6}) {
      const bool divides = input.dims[kC] % (splits * kOctet) == 0 && input.dims[kC] >= splits * kLeastSplitDepth;
      if (splits == 1 || (divides && splits * terms_of(problem) <= kMostTerms)) offer(request, true, splits, plans);
    }
  }
  return plans.size() > first ? nullptr : "takes a 1x1 layer only under TF32, and if its filter outweighs its input";
}

const Registration kRegistration({"im2col.folded", Algorithm::kIm2col, Processor::kGpu, plan,
                                  kDataPass | kSm80 | kNoDouble | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::im2col
