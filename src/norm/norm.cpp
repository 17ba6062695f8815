// Each call as a sequence of passes, and what lies in its workspace.
#include "core/solver.h"
#include "norm/passes.h"
#include "norm/sweep.h"
#include "runtime/front.h"
#include "transform/transform.h"

namespace convprim {
namespace {

// Up to this many channels in a group, each block of the last pass adds their sums for itself, which saves a launch.
constexpr int64_t kMostChannelsSummedInPlace = 32;

const NormPasses& passes_of([[maybe_unused]] const Context& context) {
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return gpu_norm_passes();
#endif
  return host_norm_passes();
}

// Where each image is one pixel and has no sums of its own, the batch is a row of pixels.
Tensor canonical(const Norm& norm, Tensor tensor) {
  if (norm.is_per_image() || tensor.pixels() > 1) return tensor;
  std::swap(tensor.dims[kN], tensor.dims[kW]);
  std::swap(tensor.strides[kN], tensor.strides[kW]);
  return tensor;
}

template <class Operand>
Operand canonical(const Norm& norm, Operand operand) {
  operand.tensor = canonical(norm, operand.tensor);
  return operand;
}

NormPass pass_over(const Norm& norm, const NormParameters& parameters, const Input& x) {
  NormPass pass{norm, parameters};
  pass.x = canonical(norm, x);
  pass.sets = NormSets(norm, pass.x.tensor);
  return pass;
}

NormResults statistics_of(const NormPass& pass, void* mean, void* variance, const RunningStatistics& running) {
  const Norm& norm = pass.norm;
  const DataType type = statistics_type(norm, pass.x.tensor.type);
  return {type, mean, variance, norm.has_inverted_variance, norm.epsilon, running, double(pass.sets.size)};
}

NormPass backward_pass(const Norm& norm, const NormParameters& parameters, const Input& dy, const Input& x,
                       const Input& saved, const Output& output) {
  const Activation<double>& activation = norm.activation;
  NormPass pass = pass_over(norm, parameters, x);
  pass.dy = canonical(norm, dy);
  pass.output = canonical(norm, output);
  if (activation.mode == ActivationMode::kIdentity || saved.data == nullptr) return pass;
  pass.z = canonical(norm, saved);
  pass.z_is_output = activation.mode == ActivationMode::kRelu || activation.mode == ActivationMode::kClippedRelu ||
                     (activation.mode == ActivationMode::kLeakyRelu && activation.parameter > 0);
  return pass;
}

// A call's second pass starts where the first ended, on what the cache still holds. The small kernel between the two
// has waited for the first, so the second's loads need not wait for that one.
void make_second(NormPass& pass) {
  pass.reversed = false;
  pass.has_settled_inputs = true;
}

// The offsets of a workspace's parts.
struct Room {
  size_t per_set, sums, partials;
  size_t element;  // the bytes of a statistic

  Room(const NormSets& sets, const Tensor& x) : element(element_bytes(sum_type(x.type))) {
    WorkspaceLayout layout;
    per_set = layout.add(2 * element * size_t(sets.count));
    sums = layout.add(2 * element * size_t(sets.images * x.dims[kC]));
    partials = layout.bytes();
  }
};

void fill_with_zeros(Context& context, void* array, DataType type, int64_t count) {
  if (array != nullptr) scale(context, Tensor{type, {1, count, 1, 1, 1}}.packed(Layout::kChannelsLast), array, 0);
}

void zero_gradients(Context& context, const Norm& norm, const Tensor& x, const NormGradients& gradients) {
  for (void* gradient : {gradients.weight, gradients.bias, gradients.input_sum})
    fill_with_zeros(context, gradient, norm.parameter_type, x.dims[kC]);
}

void finish_backward(Context& context, NormPass pass, char* workspace) {
  const Room room(pass.sets, pass.x.tensor);
  if (pass.inverse_count != 0 && (pass.norm.is_per_pixel() || pass.sets.channels > kMostChannelsSummedInPlace)) {
    passes_of(context).sum_sets(context, pass, workspace + room.per_set);
    pass.set_sums = workspace + room.per_set;
  }
  if (pass.reversed) Front::record(context, pass.output.data);
  passes_of(context).apply_backward(context, pass, workspace + room.partials);
}

}  // namespace

size_t norm_workspace(const DeviceFacts& device, const Norm& norm, const Tensor& x) {
  if (x.elements() == 0) return 0;
  return Room(NormSets(norm, x), x).partials +
         (device.is_gpu() ? sweep_partials_bytes(device, norm, canonical(norm, x)) : 0);
}

void norm_statistics(Context& context, const Norm& norm, const Input& x, char* workspace, void* mean, void* variance) {
  NormPass pass = pass_over(norm, {}, x);
  pass.statistics = statistics_of(pass, mean, variance, {});
  if (x.tensor.elements() > 0)
    return passes_of(context).find_statistics(context, pass, workspace + Room(pass.sets, x.tensor).partials);
  for (void* array : {mean, variance}) fill_with_zeros(context, array, pass.statistics.type, pass.sets.count);
}

void norm_apply(Context& context, const Norm& norm, const NormParameters& parameters, const Input& x, const Input& z,
                const Output& y) {
  if (x.tensor.elements() == 0) return;
  NormPass pass = pass_over(norm, parameters, x);
  pass.z = canonical(norm, z);
  pass.output = canonical(norm, y);
  pass.reversed = Front::reverses(context, x.data, y.data);
  passes_of(context).apply(context, pass);
}

void norm_forward(Context& context, const Norm& norm, const NormParameters& parameters, const Input& x, const Input& z,
                  char* workspace, const Output& y, const RunningStatistics& running) {
  void *mean = const_cast<void*>(parameters.mean), *variance = const_cast<void*>(parameters.variance);
  if (x.tensor.elements() == 0) return norm_statistics(context, norm, x, workspace, mean, variance);
  NormPass pass = pass_over(norm, parameters, x);
  pass.z = canonical(norm, z);
  pass.output = canonical(norm, y);
  pass.statistics = statistics_of(pass, mean, variance, running);
  if (norm.is_per_pixel()) pass.reversed = Front::reverses(context, x.data, y.data);
  if (passes_of(context).forward_at_once(context, pass)) return;
  const Room room(pass.sets, x.tensor);
  if (variance == nullptr) {
    mean = workspace + room.per_set;
    variance = workspace + room.per_set + room.element * size_t(pass.sets.count);
    pass.norm.has_narrow_statistics = false;
    pass.parameters = {parameters.weight, parameters.bias, mean, variance};
  }
  NormPass first = pass_over(pass.norm, {}, x);
  first.statistics = statistics_of(first, mean, variance, running);
  passes_of(context).find_statistics(context, first, norm.is_per_pixel() ? nullptr : workspace + room.partials);
  make_second(pass);
  passes_of(context).apply(context, pass);
}

void norm_backward(Context& context, const Norm& norm, const NormParameters& parameters, const Input& dy,
                   const Input& x, const Input& saved, const Input& skip, char* workspace, const Output& dz,
                   const Output& dx, const NormGradients& gradients) {
  if (x.tensor.elements() == 0) return zero_gradients(context, norm, x.tensor, gradients);
  NormPass pass = backward_pass(norm, parameters, dy, x, saved, dx);
  pass.skip = canonical(norm, skip);
  pass.inverse_count = 1 / double(pass.sets.size);
  pass.gradients = gradients;
  const Room room(pass.sets, x.tensor);
  const Output written = canonical(norm, dz);
  if (passes_of(context).backward_at_once(context, pass, written, workspace + room.partials)) return;
  norm_backward_sums(context, norm, parameters, dy, x, saved, workspace, dz, workspace + room.sums);
  if (dz.data != nullptr) {
    pass.dy = {written.tensor, written.data};
    pass.z = {};
    pass.z_is_output = false;
    pass.norm.activation = {};
  }
  pass.sums = workspace + room.sums;
  make_second(pass);
  finish_backward(context, pass, workspace);
}

void norm_backward_sums(Context& context, const Norm& norm, const NormParameters& parameters, const Input& dy,
                        const Input& x, const Input& saved, char* workspace, const Output& dz, void* sums) {
  const NormPass pass = backward_pass(norm, parameters, dy, x, saved, dz);
  if (x.tensor.elements() == 0)
    return fill_with_zeros(context, sums, sum_type(x.tensor.type), 2 * pass.sets.images * x.tensor.dims[kC]);
  passes_of(context).sum_channels(context, pass, workspace + Room(pass.sets, x.tensor).partials, sums);
}

void norm_backward_apply(Context& context, const Norm& norm, const NormParameters& parameters, const void* sums,
                         double count, const Input& dy, const Input& x, const Input& skip, char* workspace,
                         const Output& dx, const NormGradients& gradients) {
  if (x.tensor.elements() == 0) return zero_gradients(context, norm, x.tensor, gradients);
  NormPass pass = backward_pass(norm, parameters, dy, x, {}, dx);
  pass.skip = canonical(norm, skip);
  pass.sums = sums;
  pass.inverse_count = 1 / (count == 0 ? double(pass.sets.size) : count);
  pass.gradients = gradients;
  finish_backward(context, pass, workspace);
}

}  // namespace convprim
