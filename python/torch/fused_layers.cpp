// The norms and the pooling between fused convolutions, as operators.
#include "fused.h"

namespace convprim::pytorch::fused {
namespace {

Workspace norm_workspace(convprimHandle_t handle, const Norm& norm, const Tensor& x) {
  size_t bytes = 0;
  check(convprimGetNormWorkspaceSize(handle, norm, x.descriptor(), &bytes));
  Workspace workspace(x, bytes);
  if (workspace.bytes() < bytes) throw OutOfMemory("There is no memory for a norm's workspace.");
  return workspace;
}

// Gives y, and then the mean and the variance unless they are given.
Tensors norm(const Tensor& out, const Tensor& x, bool channels_last, int64_t norm_mode, int64_t groups, double epsilon,
             const Optional& weight, const Optional& bias, const Optional& mean, const Optional& variance,
             const Optional& z, int64_t activation, double parameter) {
  convprimHandle_t handle = handle_for(x);
  const Norm norm = describe_norm(norm_mode, groups, epsilon, parameter_type(x, weight, bias), activation, parameter);
  const Tensor y = out ? out : x.new_empty(x.sizes(), channels_last);
  const Tensor arrays[] = {array_of(weight), array_of(bias), array_of(mean), array_of(variance)};
  if (mean) {
    const convprimNormParameters_t parameters{arrays[0].data(), arrays[1].data(), arrays[2].data(), arrays[3].data()};
    check(convprimNormApply(handle, norm, &parameters, x.descriptor(), x.data(), MaybeDescriptor(z), data_of(z),
                            y.descriptor(), y.mutable_data()));
    return {y};
  }
  const Workspace workspace = norm_mode >= CONVPRIM_NORM_LAYER ? Workspace(x, 0) : norm_workspace(handle, norm, x);
  Tensors results{y, new_statistics(x, norm_mode, groups), new_statistics(x, norm_mode, groups)};
  check(convprimNormForward(handle, norm, x.descriptor(), x.data(), arrays[0].data(), arrays[1].data(),
                            MaybeDescriptor(z), data_of(z), workspace.data(), workspace.bytes(),
                            results[1].mutable_data(), results[2].mutable_data(), y.descriptor(), y.mutable_data()));
  return results;
}

// Gives dx, and then what is wanted of dz, dweight, dbias and the sum of dx. With `sums`, dy is dz already.
Tensors norm_gradient(const Tensor& dy, const Tensor& x, bool channels_last, int64_t norm_mode, int64_t groups,
                      double epsilon, const Optional& weight, const Optional& bias, const Tensor& mean,
                      const Tensor& variance, int64_t activation, double parameter, const Optional& saved,
                      const Optional& skip, const Optional& sums, bool wants_dz, bool wants_dweight, bool wants_dbias,
                      bool wants_dx_sum) {
  convprimHandle_t handle = handle_for(x);
  const Type type = parameter_type(x, weight, bias);
  const Norm norm = describe_norm(norm_mode, groups, epsilon, type, activation, parameter);
  const Workspace workspace = norm_workspace(handle, norm, x);
  const Tensor arrays[] = {array_of(weight), array_of(bias), array_of(mean), array_of(variance), array_of(sums)};
  const convprimNormParameters_t parameters{arrays[0].data(), arrays[1].data(), arrays[2].data(), arrays[3].data()};

  const Tensor dx = x.new_empty(x.sizes(), channels_last);
  Tensors results{dx};
  Optional dz;
  if (wants_dz) dz = results.emplace_back(x.new_empty(x.sizes(), channels_last));
  const auto add_vector = [&](bool is_wanted) {
    return is_wanted ? results.emplace_back(Tensor::empty({x.size(1)}, type, x.device())).mutable_data() : nullptr;
  };
  const convprimNormGradients_t gradients{add_vector(wants_dweight), add_vector(wants_dbias), add_vector(wants_dx_sum)};
  if (sums) {
    if (dz) refuse("a norm's gradient that is given its sums gives no dz");
    check(convprimNormBackwardApply(handle, norm, &parameters, arrays[4].data(), 0, dy.descriptor(), dy.data(),
                                    x.descriptor(), x.data(), MaybeDescriptor(skip), data_of(skip), workspace.data(),
                                    workspace.bytes(), dx.descriptor(), dx.mutable_data(), &gradients));
  } else {
    check(convprimNormBackward(handle, norm, &parameters, dy.descriptor(), dy.data(), x.descriptor(), x.data(),
                               MaybeDescriptor(saved), data_of(saved), MaybeDescriptor(skip), data_of(skip),
                               workspace.data(), workspace.bytes(), MaybeDescriptor(dz),
                               dz ? dz->mutable_data() : nullptr, dx.descriptor(), dx.mutable_data(), &gradients));
  }
  return results;
}

// Gives y, and then the taps that won if they are wanted.
Tensors max_pool(const Tensor& out, const Tensor& x, const Ints& size, bool channels_last, const Ints& pooling,
                 bool wants_taps) {
  const PoolingDescriptor pool = describe_pooling(pooling, x.rank() - 2);
  if (out && wants_taps) refuse("pooling into a given tensor gives no taps");
  const Tensor y = out ? out : x.new_empty(size, channels_last);
  if (!wants_taps) {
    check(
        convprimPoolingForward(handle_for(x), pool, 1, x.descriptor(), x.data(), 0, y.descriptor(), y.mutable_data()));
    return {y};
  }
  const Tensor taps = Tensor::empty(size, Type::kInt32, x.device(), channels_last);
  check(convprimPoolingForwardWithIndices(handle_for(x), pool, 1, x.descriptor(), x.data(), 0, y.descriptor(),
                                          y.mutable_data(), static_cast<int32_t*>(taps.mutable_data())));
  return {y, taps};
}

Tensors max_pool_gradient(const Tensor& dy, const Tensor& taps, const Ints& size, bool channels_last,
                          const Ints& pooling) {
  if (taps.sizes() != dy.sizes() || taps.type() != Type::kInt32) refuse("the taps are not those of dy's pooling");
  const Tensor packed_dy = dy.packed(channels_last), packed_taps = taps.packed(channels_last);
  const Tensor dx = dy.new_empty(size, channels_last);
  check(convprimPoolingBackwardWithIndices(
      handle_for(dy), describe_pooling(pooling, dy.rank() - 2), 1, packed_dy.descriptor(), packed_dy.data(),
      static_cast<const int32_t*>(packed_taps.data()), 0, dx.descriptor(), dx.mutable_data()));
  return {dx};
}

// The mean over all spatial axes. `size` keeps them.
Tensors pixel_mean(const Tensor& x, const Ints& size, bool channels_last) {
  const Tensor y = x.new_empty(size, channels_last);
  check(convprimGlobalAveragePoolingForward(handle_for(x), 1, x.descriptor(), x.data(), 0, y.descriptor(),
                                            y.mutable_data()));
  return {y};
}

const auto kNorms = Forms<norm>::define_both(
    "fused_norm",
    "Tensor x, bool channels_last, int norm_mode, int groups, float epsilon, Tensor? weight, Tensor? bias, "
    "Tensor? mean, Tensor? variance, Tensor? z, int activation, float parameter");
const Operator kNormGradient = define<norm_gradient>(
    "fused_norm_gradient(Tensor dy, Tensor x, bool channels_last, int norm_mode, int groups, float epsilon, "
    "Tensor? weight, Tensor? bias, Tensor mean, Tensor variance, int activation, float parameter, Tensor? saved, "
    "Tensor? skip, Tensor? sums, bool wants_dz, bool wants_dweight, bool wants_dbias, bool wants_dx_sum) -> Tensor[]");
const auto kMaxPools = Forms<max_pool>::define_both(
    "fused_max_pool", "Tensor x, SymInt[] size, bool channels_last, int[] pooling, bool wants_taps");
const Operator kMaxPoolGradient = define<max_pool_gradient>(
    "fused_max_pool_gradient(Tensor dy, Tensor taps, SymInt[] size, bool channels_last, int[] pooling) -> Tensor[]");
const Operator kPixelMean =
    define<pixel_mean>("fused_pixel_mean(Tensor x, SymInt[] size, bool channels_last) -> Tensor[]");

}  // namespace
}  // namespace convprim::pytorch::fused
