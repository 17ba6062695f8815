#include <algorithm>

#include "core/solver.h"
#include "gpu/partial_sums.h"
#include "parts/parts.h"
#include "runtime/front.h"

namespace convprim::parts {
namespace {

InputTerm term_of(const std::optional<Tensor>& tensor, const void* data) {
  if (!tensor) return {};
  return {data, tensor->strides[kN], tensor->strides[kC], tensor->type == DataType::kFloat};
}

double instructions(ActivationMode mode) {
  constexpr double kRamp = 2, kGelu = 13, kSmooth = 6;
  if (mode <= ActivationMode::kRelu) return int(mode == ActivationMode::kRelu);
  return mode <= ActivationMode::kClippedRelu ? kRamp : mode == ActivationMode::kGelu ? kGelu : kSmooth;
}

}  // namespace

TileWalk::TileWalk(int64_t channel_tile_count, int64_t set_count, int64_t all_tiles, int64_t slots)
    : channel_tiles(channel_tile_count), sets(int(set_count)), tiles(int(all_tiles / set_count)) {
  splits = Divisor(std::clamp<int64_t>(slots / (channel_tile_count * set_count), 1, tiles));
}

bool has_octets(const Tensor& tensor, int alignment) {
  return tensor.has_runs(kC, kOctet) && alignment >= kVectorBytes;
}

Parts::Parts(const Request& request)
    : pass_(request.problem.pass), tensor_(request.problem.output()), epilogue_(request.epilogue) {
  if (request.input != nullptr) input_ = *request.input;
  if (request.fusion != nullptr) output_ = *request.fusion;
}

Refusal Parts::refusal() const {
  if (input_ && !input_->input_activation.is_common())
    return "fuses only a ReLU, SiLU, GELU or hard swish of the input";
  return output_ ? refuse_parts(*output_) : nullptr;
}

const char* Parts::prefix() const { return input_ ? (output_ ? "input_fused_" : "input_") : output_ ? "fused_" : ""; }

int64_t Parts::sets() const {
  if (input_ && input_->input_scale && input_->input_scale->dims[kN] > 1) return input_->input_scale->dims[kN];
  if (input_ && input_->transforms_each_image()) return input_->input_shift->dims[kN];
  return reduces() && output_->norm->is_per_image() ? tensor_.dims[kN] : 1;
}

double Parts::bytes() const {
  if (!output_) return 0;
  const int tensors =
      int(output_->saved.has_value()) + int(output_->norm_input.has_value()) + int(output_->preactivation.has_value());
  return tensors * double(tensor_.bytes());
}

double Parts::input_instructions() const {
  constexpr double kAffine = 3.5;
  return input_ ? kAffine + instructions(input_->input_activation.mode) : 0;
}

double Parts::store_instructions() const {
  constexpr double kStore = 1.5, kOperand = 2.5, kNorm = 4.5;
  double count = kStore + int(epilogue_.has_terms) + (epilogue_.has_residual ? kOperand : 0);
  count += instructions(output_ ? output_->stored_activation().mode : epilogue_.mode);
  return count + kOperand * bytes() / double(tensor_.bytes()) + (reduces() ? kNorm : 0);
}

void Parts::charge(Plan& plan, const DeviceFacts& device, int64_t parts) const {
  if (!reduces()) return;
  plan.microseconds += Partials::microseconds(device, parts, tensor_.dims[kC]);
  plan.least_workspace = plan.workspace = Partials::bytes(parts, tensor_.dims[kC]);
}

InputParts input_parts(const Fusion& fusion, const FusionData& data) {
  const Activation<double>& activation = fusion.input_activation;
  return {true,
          term_of(fusion.input_scale, data.input_scale),
          term_of(fusion.input_shift, data.input_shift),
          {activation.mode, float(activation.parameter)}};
}

InputParts Parts::input(const Buffers& buffers) const {
  return input_ ? input_parts(*input_, *buffers.fusion) : InputParts{};
}

StoreParts Parts::store(const Buffers& buffers, int64_t parts) const {
  StoreParts store{buffers.epilogue.as<float>()};
  store.has_terms = store.epilogue.depends_on_channel() || store.epilogue.alpha != 1;
  store.output = buffers.output(pass_);
  if (!output_) return store;
  const FusionData& data = *buffers.fusion;
  const Activation<double>& activation = output_->stored_activation();
  store.epilogue.activation = {activation.mode, float(activation.parameter)};
  store.adds_late = output_->residual_is_late;
  store.differentiates = differentiates();
  store.preactivation = data.preactivation;
  store.saved = data.saved;
  store.norm_input = data.norm_input;
  if (!reduces()) return store;
  store.norm = NormInputs(*output_->norm, data.norm, tensor_.dims[kC]);
  store.partials = Partials(buffers.workspace, parts, tensor_.dims[kC]);
  return store;
}

bool Parts::reverses(Context& context, const Buffers& buffers, bool fixed) const {
  if (!reduces()) return Front::reverses(context, buffers.input(pass_), buffers.output(pass_));
  Front::record(context, fixed ? buffers.output(pass_) : nullptr);
  return fixed;
}

void Parts::combine(Context& context, const Buffers& buffers, const StoreParts& store, int64_t parts) const {
  if (reduces()) combine_partials(context, *output_, *buffers.fusion, tensor_.dims[kN], parts, store.partials);
}

FilterSums::FilterSums(const Request& request, Layout layout, TileWalk& walk)
    : dw_(request.problem.w), partial_(dw_.packed(layout)), shares_(walk.shares()), least_shares_(walk.sets) {
  if (request.fusion != nullptr) dbias_ = request.fusion->bias_gradient;
  while (walk.splits.value > 1 && bytes(shares_) > request.workspace_limit) {
    walk.splits = Divisor(walk.splits.value / 2);
    shares_ = walk.shares();
  }
}

size_t FilterSums::bytes(int64_t shares) const {
  return round_up(partial_sums_bytes(dw_, shares), kWorkspaceAlignment) +
         (dbias_ ? partial_sums_bytes(*dbias_, shares) : 0);
}

void FilterSums::charge(Plan& plan, const DeviceFacts& device) const {
  plan.workspace = bytes(shares_);
  plan.least_workspace = bytes(least_shares_);
  plan.microseconds += double(plan.workspace) / device.bytes_per_us + partial_sums_microseconds(device, dw_, shares_);
}

float* FilterSums::biases(const Buffers& buffers) const {
  if (!dbias_) return nullptr;
  return reinterpret_cast<float*>(buffers.workspace + round_up(partial_sums_bytes(dw_, shares_), kWorkspaceAlignment));
}

void FilterSums::add(Context& context, const Buffers& buffers, const PlainSum& plain) const {
  Front::record(context, nullptr);
  add_partial_sums(context, {partial_, filters(buffers), int(shares_), dw_, buffers.w, buffers.epilogue}, plain,
                   bias_sums(biases(buffers), int(shares_), dbias_, buffers));
}

}  // namespace convprim::parts
