// Checks the parts of a fusion against a convolution and its pass.
#include <algorithm>
#include <utility>

#include "api/norm.h"
#include "api/quantization.h"

namespace convprim {
namespace {

// No descriptor has vouched for the size of such a tensor.
void require_countable(const TensorDescriptor& tensor, const char* source) {
  double elements = 1;
  for (const int64_t size : tensor.tensor.dims) elements *= double(size > 0 ? size : 1);
  if (elements > double(kMaxSize))
    fail(CONVPRIM_STATUS_BAD_PARAM, source, " gives ", tensor.shape(), ", which is more than 2^48 elements");
}

// x', and its convolution, which has no padding where x' holds that.
struct Resampled {
  TensorDescriptor x;
  convprimConvolutionDescriptor conv;
  Resampling resampling;

  Resampled(const TensorDescriptor& given, const convprimConvolutionDescriptor& given_conv,
            const convprimFusionDescriptor& fusion)
      : x(given), conv(given_conv) {
    const int rank = x.rank - 2;
    require(fusion.upsampling_rank == 0 || fusion.upsampling_rank == rank, "fusion upsamples ", fusion.upsampling_rank,
            " spatial axes, but x has ", rank);
    for (int i = 0; i < rank; ++i) {
      AxisMap& map = resampling.axes[kSpatialRank - rank + i];
      int64_t& size = x.tensor.dims[x.dim(2 + i)];
      map.factor = fusion.upsampling_rank > 0 ? fusion.upsampling[i] : 1;
      require(map.factor <= kMaxSize / size, "upsampling makes spatial axis ", i, " longer than 2^48");
      if (fusion.padding_mode != PaddingMode::kZeros) {
        map = {map.factor, std::exchange(conv.window.pad_before[i], 0), std::exchange(conv.window.pad_after[i], 0),
               fusion.padding_mode};
        const int64_t pad = std::max(map.pad_before, map.pad_after),
                      most = size * map.factor - int(map.mode == PaddingMode::kReflect);
        require(pad <= most || map.mode == PaddingMode::kReplicate, "conv pads spatial axis ", i, " by ", pad,
                ", but the fusion's padding mode allows at most ", most, " for a size of ", size * map.factor);
      }
      size = map.mapped_size(size);
    }
    if (resampling.is_identity()) return;
    require_countable(x, "the fusion's upsampling and padding");
    x.tensor = x.tensor.packed(given.tensor.nearest_layout());
  }
};

// A scale, shift or bias of `data`.
std::optional<Tensor> checked_term(const TensorDescriptor& term, const char* name, const TensorDescriptor& data,
                                   const char* data_name) {
  if (!term.is_set()) return {};
  TensorDescriptor one_image = term;
  if (term.tensor.dims[kN] == data.tensor.dims[kN]) one_image.tensor.dims[kN] = 1;
  require_bias(one_image, name, data, data_name);
  return term.tensor;
}

std::optional<Tensor> checked_companion(const TensorDescriptor& tensor, const char* name,
                                        const TensorDescriptor& output, const char* data_name) {
  if (!tensor.is_set()) return {};
  require_dims(tensor, name, output, "the convolution gives");
  require_type(tensor, name, output, data_name);
  return tensor.tensor;
}

void require_parts_go_together(Pass pass, const convprimFusionDescriptor& fusion) {
  const int gradients = int(fusion.activation_gradient.is_set()) + int(fusion.norm_gradient.is_set());
  const bool activates = fusion.activation.is_set() || fusion.preactivation.is_set();
  const bool has_output_parts = gradients > 0 || activates || fusion.scale.is_set() || fusion.bias.is_set() ||
                                fusion.residual.is_set() || fusion.statistics.is_set();
  require(pass != Pass::kBackwardFilter || !has_output_parts,
          "fusion has a part that follows the convolution, but backward-filter takes only those before it");
  require(pass == Pass::kForward || !fusion.pooling.is_set(), "fusion has pooling, but pass is ", int(pass),
          ", which is not FORWARD");
  require(pass == Pass::kBackwardFilter || !fusion.bias_gradient.is_set(),
          "fusion has a bias's gradient, which only backward-filter gives");
  require(gradients + int(activates) <= 1,
          "fusion has more than one of an activation or preactivation, an activation's gradient and a norm's gradient");
  require(gradients == 0 || !(fusion.pooling.is_set() || fusion.statistics.is_set()),
          "fusion has a gradient, which goes with neither pooling nor statistics");
  require(!fusion.norm_gradient.is_set() || !(fusion.residual.is_set() && fusion.residual_is_late),
          "fusion has a norm's gradient, so its residual must come before the activation");
}

// `unpooled` is what the convolution gives, and `output` what the call writes.
Fusion checked_parts(const convprimFusionDescriptor& given, const TensorDescriptor& input, const char* input_name,
                     const TensorDescriptor& unpooled, const TensorDescriptor& output) {
  require(!given.has_filter_scales && !given.finds_largest,
          "fusion has the filter's scales or the largest magnitude, which are for 8-bit calls");
  Fusion fusion;
  fusion.input_scale = checked_term(given.input_scale, "inputScale", input, input_name);
  fusion.input_shift = checked_term(given.input_shift, "inputShift", input, input_name);
  fusion.input_activation = given.input_activation.activation.value_or(Activation<double>());
  fusion.scale = checked_term(given.scale, "scale", unpooled, input_name);
  fusion.bias = checked_term(given.bias, "bias", unpooled, input_name);
  fusion.residual = checked_companion(given.residual, "z", unpooled, input_name);
  fusion.preactivation = checked_companion(given.preactivation, "preactivation", unpooled, input_name);
  fusion.saved = checked_companion(given.norm_gradient.is_set() ? given.norm_saved : given.activation_saved, "saved",
                                   unpooled, input_name);
  fusion.norm_input = checked_companion(given.norm_input, "normInput", unpooled, input_name);
  fusion.activation = (given.activation.is_set() ? given.activation : given.activation_gradient)
                          .activation.value_or(Activation<double>());
  fusion.residual_is_late = given.residual_is_late && fusion.residual &&
                            (fusion.activation.mode != ActivationMode::kIdentity || fusion.preactivation);
  fusion.norm = (given.statistics.is_set() ? given.statistics : given.norm_gradient).norm;
  if (given.bias_gradient.is_set()) {
    require_bias(given.bias_gradient, "dbias", unpooled, "dy");
    fusion.bias_gradient = given.bias_gradient.tensor;
    check_no_overlap(*fusion.bias_gradient, "dbias");
  }
  if (fusion.preactivation) check_no_overlap(*fusion.preactivation, "preactivation");
  if (fusion.norm) {
    require_norm_fits(*fusion.norm, output, "the output", false);
    require(!fusion.norm->has_narrow_statistics && !fusion.norm->has_inverted_variance,
            "fusion has a norm whose statistics are narrow or inverted");
    require(output.tensor.dims[kN] > 0 || fusion.norm->mode != NormMode::kBatch,
            "fusion has a batch norm, but the batch is empty");
    require(!fusion.norm_input || !fusion.norm->is_per_pixel(),
            "fusion has a norm's gradient, which must be that of a batch, group or instance norm");
  }
  return fusion;
}

}  // namespace

TensorDescriptor fused_output(convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                              convprimConvolutionDescriptor_t conv, const convprimFusionDescriptor& fusion) {
  Resampled resampled(ready_of_any_type(x, "xDesc"), ready(conv, "conv"), fusion);
  Axis axes[kSpatialRank];
  const TensorDescriptor unpooled = convolution_output(Pass::kForward, &resampled.x, w, &resampled.conv, axes);
  return fusion.pooling.is_set()
             ? with_spatial_sizes(unpooled, pooling_over(fusion.pooling, unpooled, "x").axes, &Axis::output)
             : unpooled;
}

Query fused_query(convprimPass_t pass, convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                  convprimConvolutionDescriptor_t conv, const convprimFusionDescriptor& fusion,
                  convprimTensorDescriptor_t y, convprimAlgorithm_t algorithm, size_t workspace_limit) {
  const Pass checked = checked_enum<Pass>(pass, CONVPRIM_PASS_BACKWARD_FILTER, "pass");
  const bool backward = checked == Pass::kBackwardData;
  require_parts_go_together(checked, fusion);
  Resampled resampled(ready_of_any_type(x, backward ? "dxDesc" : "xDesc"), ready(conv, "conv"), fusion);

  // With pooling, the problem's y is the residual's, or one that exists only if a step needs it.
  TensorDescriptor unpooled = ready_of_any_type(y, checked == Pass::kForward ? "yDesc" : "dyDesc");
  std::optional<Pooling> pooling;
  if (fusion.pooling.is_set()) {
    Axis axes[kSpatialRank];
    unpooled = convolution_output(checked, &resampled.x, w, &resampled.conv, axes);
    require_countable(unpooled, "the convolution");
    pooling = pooling_over(fusion.pooling, unpooled, "x");
    require_dims(*y, "y", with_spatial_sizes(unpooled, pooling->axes, &Axis::output), "the pooling gives");
    require_type(*y, "y", *x, "x");
    unpooled.tensor = checked_companion(fusion.residual, "z", unpooled, "x")
                          .value_or(unpooled.tensor.packed(y->tensor.nearest_layout()));
  }
  Query query = checked_query(checked, &resampled.x, w, &resampled.conv, &unpooled, algorithm);
  query.problem.x = x->tensor;
  query.kernel = conv->kernel;
  query.workspace_limit = workspace_limit;

  Fusion parts = query.problem.is_quantized() ? quantized_parts(query, fusion, backward ? *x : *y)
                 : backward                   ? checked_parts(fusion, *y, "dy", *x, *x)
                                              : checked_parts(fusion, *x, "x", unpooled, *y);
  parts.resampling = resampled.resampling;
  query.epilogue = {parts.scale || parts.bias, parts.residual.has_value(),
                    fusion.activation.is_set() ? parts.activation.mode : ActivationMode::kIdentity,
                    fusion.finds_largest || (parts.bias && parts.bias->type == DataType::kInt32)};
  if (pooling) query.pooling = FusedPooling{*pooling, y->tensor, parts.activation.keeps_order() && !parts.residual};
  if (!parts.is_epilogue(query.problem.output())) query.fusion = parts;
  check_no_overlap(query.output(), output_name(checked));
  return query;
}

}  // namespace convprim
