#include <algorithm>
#include <utility>

#include "core/pixel_pairs.h"
#include "quantized/operands.h"

namespace convprim::quantized {
namespace {

constexpr int kMostFoldedChannels = 8, kMostFoldedBytes = 128;
constexpr double kByteCost = 3, kFinishCost = 3;  // of a byte that moves alone, in bytes that move in vectors

bool meets_padding(const Axis& axis) {
  return axis.pad > 0 || axis.position(axis.output - 1, axis.taps - 1) >= axis.input;
}

bool pads_with_zero_point(const Problem& problem) {
  return problem.input_zero != 0 && std::any_of(problem.axes, problem.axes + kSpatialRank, meets_padding);
}

// So many groups become one.
int64_t merger(const Problem& problem, int64_t channels, int64_t filters, const Form& form) {
  constexpr int64_t kMost = 64;
  int64_t best = 1;
  for (int64_t count = 1; count <= kMost; ++count) {
    if (problem.groups % count != 0 || count * channels % kVectorBytes != 0 ||
        count * filters % form.filter_multiple != 0)
      continue;
    best = count;
    if (count * std::min(channels, filters) >= form.least_channels) break;
  }
  return best;
}

// Whether the row of each window of a forward pass lies in x as whole aligned vectors.
bool has_vectors_along_taps(const Problem& problem, int alignment) {
  const Axis& axis = problem.axes[2];
  Tensor windows = problem.x;
  if (problem.groups > 1 || axis.dilation > 1 || meets_padding(axis) || windows.strides[kW] != windows.dims[kC])
    return false;
  windows.dims[kC] *= axis.taps;
  windows.strides[kW] *= axis.stride;
  return has_vectors(windows, alignment);
}

Coordinates vectors_of(Tensor tensor) {
  tensor.dims[kC] /= kVectorBytes;
  return Coordinates(tensor.packed(Layout::kChannelsLast));
}

}  // namespace

bool has_vectors(const Tensor& tensor, int alignment, int bytes) {
  for (const int dim : {kN, kD, kH, kW})
    if (tensor.dims[dim] > 1 && tensor.strides[dim] <= 0) return false;
  return tensor.has_runs(kC, bytes / element_bytes(tensor.type)) && alignment >= bytes;
}

void resize_rows(Context& context, int64_t rows, const void* from, int64_t from_length, void* to, int64_t to_length) {
  const int bytes = int(rows * to_length);
  gpu::run(context, ceil_div(bytes, kVectorBytes),
           ResizeRows{static_cast<const uint8_t*>(from), static_cast<uint8_t*>(to), int(from_length),
                      Divisor(to_length), bytes});
}

Operands::Operands(const Request& request, const Form& form)
    : given_(request.problem), problem_(given_), filters_(form.filters), refusal_(refuse_operands(given_)) {
  if (given_.pass == Pass::kBackwardData && given_.input_zero != 0 && !given_.is_pointwise())
    refusal_ = "needs a zero point of 0 for a transposed convolution";
  if (refusal_ == nullptr) refusal_ = reshape_output(request);
  if (refusal_ != nullptr) return;
  const int64_t channels = given_.input().dims[kC] / given_.groups, filters = given_.output().dims[kC] / given_.groups;
  const bool has_nan = given_.w.type == DataType::kFloat8;
  if (form.mends || !has_nan) problem_.groups /= merger(given_, channels, filters, form);
  const bool mixes_groups =
      given_.groups > 1 && (problem_.groups < given_.groups || channels % form.least_channels != 0);
  needs_mending_ = form.mends && has_nan && (mixes_groups || filters_ == Form::Filters::kOfPairs);
  group_channels_ = int(problem_.input().dims[kC] / problem_.groups);
  reshape_input(request.alignment.input(given_.pass));
  if (refusal_ == nullptr) reshape_filter(request);
  if (refusal_ == nullptr && !problem_.fits_32_bits()) refusal_ = "needs 32-bit offsets";
}

Refusal Operands::reshape_output(const Request& request) {
  if (filters_ == Form::Filters::kOwn) return nullptr;
  Tensor& y = problem_.y;
  if (given_.pass != Pass::kForward || given_.groups > 1 || element_bytes(y.type) != 1 ||
      !y.is_packed(Layout::kChannelsLast) || request.alignment.y < kVectorBytes)
    return "needs the forward pass of one group, into a packed 8-bit tensor";
  if (filters_ == Form::Filters::kFilledUp) {
    y.dims[kC] = round_up(y.dims[kC], kVectorBytes);
    y = y.packed(Layout::kChannelsLast);
    return y.dims[kC] > given_.filters() ? nullptr : "has whole vectors of filters already";
  }
  if (!can_pair_pixels(given_) || !has_vectors(given_.x, request.alignment.x) || pads_with_zero_point(given_))
    return "needs packed channels-last rows of an even length, and a window without gaps";
  problem_ = in_pixel_pairs(given_);
  return nullptr;
}

void Operands::reshape_input(int alignment) {
  Tensor& input = problem_.input();
  const int64_t taps = given_.axes[2].taps;
  const bool forward = given_.pass == Pass::kForward;
  if (forward && group_channels_ <= kMostFoldedChannels && group_channels_ * taps <= kMostFoldedBytes)
    folded_taps_ = int(taps);
  if (const Axis& rows = given_.axes[1]; folded_taps_ > 1 && rows.stride >= rows.taps) folded_rows_ = int(rows.taps);
  const bool pads = pads_with_zero_point(given_);
  reads_vectors_ = group_channels_ % kVectorBytes == 0 && has_vectors(input, alignment);
  copies_input_ = pads || !reads_vectors_;
  if (!copies_input_) return;
  if (folded_taps_ > 1) reads_vectors_ = has_vectors_along_taps(given_, alignment);
  input.dims[kC] = problem_.groups * folded_rows_ * round_up(group_channels_ * folded_taps_, kVectorBytes);
  auto elements = double(input.dims[kN]) * double(input.dims[kC]);
  for (int i = 0; i < kSpatialRank; ++i) {
    Axis &axis = problem_.axes[i], &copied = copied_axes_[i];
    copied = {input.dims[kD + i]};
    if ((i == 2 && folded_taps_ > 1) || (i == 1 && folded_rows_ > 1)) {
      copied = axis;
      axis = {axis.output, axis.output};
    } else if (pads) {
      copied.pad = std::exchange(axis.pad, 0);
      axis.input = axis.position(axis.output - 1, axis.taps - 1) + 1;
    }
    if (forward) input.dims[kD + i] = axis.input;
    elements *= double(input.dims[kD + i]);
  }
  if (elements > INT32_MAX) {
    refusal_ = "needs 32-bit offsets";
    return;
  }
  input = input.packed(Layout::kChannelsLast);
}

void Operands::reshape_filter(const Request& request) {
  Tensor& w = problem_.w;
  w.dims[kN] = problem_.filters();
  w.dims[kC] = problem_.channels() / problem_.groups;
  w.dims[kH] = problem_.axes[1].taps;
  w.dims[kW] = problem_.axes[2].taps;
  w = w.packed(Layout::kChannelsLast);
  filter_ = w;
  filter_.dims[kN] = problem_.output().dims[kC];
  filter_.dims[kC] = problem_.input().dims[kC] / problem_.groups;
  filter_ = filter_.packed(Layout::kChannelsLast);
  const bool is_same = given_.pass == Pass::kForward && std::equal(w.dims, w.dims + kRank, given_.w.dims) &&
                       w.same_strides(given_.w) && request.alignment.w >= kVectorBytes;
  copies_filter_ = !is_same || request.prepares_filter;
}

Tensor Operands::sums() const {
  Tensor sums = given_.output().packed(Layout::kChannelsLast);
  sums.type = given_.w.type == DataType::kFloat8 ? DataType::kFloat : DataType::kInt32;
  return sums;
}

size_t Operands::prepared_bytes() const {
  return corrections_at() + (given_.input_zero != 0 ? filter_.dims[kN] * sizeof(int32_t) : 0);
}

void Operands::prepare(Context& context, const void* w, char* to) const {
  const int vectors = int(filter_.dims[kC] / kVectorBytes);
  if (filters_ == Form::Filters::kOfPairs) {
    const PairFilter pass{given_.w, static_cast<const uint8_t*>(w), reinterpret_cast<uint8_t*>(to), vectors_of(filter_),
                          int(given_.axes[2].pad % 2)};
    gpu::run(context, filter_.elements() / kVectorBytes, pass);
  } else if (copies_filter_) {
    const CopyFilter pass{{given_.w, static_cast<const uint8_t*>(w), reinterpret_cast<uint8_t*>(to),
                           vectors_of(filter_), vectors, vectors / folded_rows_, group_channels_, folded_taps_},
                          int(given_.output().dims[kC] / given_.groups),
                          int(given_.input().dims[kC] / given_.groups),
                          int(given_.output().dims[kC]),
                          given_.pass == Pass::kBackwardData};
    gpu::run(context, filter_.elements() / kVectorBytes, pass);
  }
  if (given_.input_zero == 0) return;
  gpu::sum_rows(context, copies_filter_ ? to : w, int(filter_.dims[kN]), int(vectors * filter_.pixels()),
                -given_.input_zero, reinterpret_cast<int32_t*>(to + corrections_at()));
}

void Operands::copy_input(Context& context, const void* input, char* to) const {
  const Tensor& copy = problem_.input();
  const int vectors = int(filter_.dims[kC] / kVectorBytes);
  const CopyInput pass{{given_.input(), static_cast<const uint8_t*>(input), reinterpret_cast<uint8_t*>(to),
                        vectors_of(copy), vectors, vectors / folded_rows_, group_channels_, folded_taps_},
                       {copied_axes_[0], copied_axes_[1], copied_axes_[2]},
                       uint8_t(given_.input_zero),
                       reads_vectors_};
  gpu::run(context, copy.elements() / kVectorBytes, pass);
}

Plan Operands::plan(const Request& request, std::string variant, double microseconds, bool stores_results,
                    std::function<void(const Call&, Context&)> launch) const {
  const bool is_prepared = request.prepares_filter && !needs_mending_;  // plain sums read the filter itself
  const Tensor& output = given_.output();
  const bool finishes = !stores_results && !(output.type == DataType::kInt32 && output.same_strides(sums()) &&
                                             request.alignment.output(given_.pass) >= kVectorBytes);
  StepCosts costs{{}, microseconds};
  const size_t input_at = costs.workspace.add(copies_input_ ? problem_.input().bytes() : 0);
  const size_t filter_at = costs.workspace.add(is_prepared ? 0 : prepared_bytes());
  const size_t sums_at = costs.workspace.add(finishes ? sums().bytes() : 0);
  const bool resizes = filters_ == Form::Filters::kFilledUp;
  const size_t results_at = costs.workspace.add(resizes ? problem_.y.bytes() : 0);
  auto add_pass = [&](bool runs, double bytes) {
    if (runs) costs.add_pass(request.device, size_t(bytes));
  };
  add_pass(copies_input_, double(problem_.input().bytes()) * (reads_vectors_ ? 2 : kByteCost));
  add_pass(copies_filter_ && !is_prepared, kByteCost * double(filter_.bytes()));
  add_pass(given_.input_zero != 0 && !is_prepared, double(filter_.bytes()));
  add_pass(finishes, kFinishCost * double(sums().bytes()));
  add_pass(resizes, kByteCost * double(problem_.y.bytes()));
  add_pass(resizes && request.epilogue.has_residual, kByteCost * double(problem_.y.bytes()));

  const auto self = std::make_shared<const Operands>(*this);
  Plan plan{std::move(variant), costs.microseconds, costs.workspace.bytes(), costs.workspace.bytes()};
  const PlainSum plain = needs_mending_ ? PlainSum(given_) : PlainSum();
  plan.run = [=, launch = std::move(launch)](const Buffers& buffers, Context& context) {
    const Problem& given = self->given_;
    char* const prepared = is_prepared ? static_cast<char*>(buffers.w) : buffers.workspace + filter_at;
    if (!is_prepared) self->prepare(context, buffers.w, prepared);
    Call call{buffers.input(given.pass), self->copies_filter_ ? prepared : buffers.w, Target(given, buffers)};
    call.own_filters = {int(given.output().dims[kC]), self->filters_ == Form::Filters::kOfPairs};
    if (self->needs_mending_) call.plain = plain.on(buffers);
    if (self->copies_input_) {
      self->copy_input(context, call.input, buffers.workspace + input_at);
      call.input = buffers.workspace + input_at;
    }
    if (given.input_zero != 0) call.target.corrections = reinterpret_cast<int32_t*>(prepared + self->corrections_at());
    if (resizes) {
      const int64_t filled = self->problem_.filters(), pixels = given.y.elements() / given.filters();
      void* const results = call.target.data = buffers.workspace + results_at;
      if (call.target.residual != nullptr)
        resize_rows(context, pixels, std::exchange(call.target.residual, results), given.filters(), results, filled);
      launch(call, context);
      return resize_rows(context, pixels, results, filled, buffers.y, given.filters());
    }
    if (!finishes) return launch(call, context);
    const Target results = call.target;
    call.target.data = buffers.workspace + sums_at;
    call.target.type = DataType::kInt32;
    launch(call, context);
    finish(context, {self->sums(), call.target.data}, given.output(), results);
  };
  if (!is_prepared) return plan;
  plan.prepared_bytes = prepared_bytes();
  plan.prepare = [self](const Buffers& buffers, void* prepared, Context& context) {
    self->prepare(context, buffers.w, static_cast<char*>(prepared));
  };
  return plan;
}

}  // namespace convprim::quantized
