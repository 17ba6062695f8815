// The C API: the quantization of tensors, and the checks of 8-bit calls.
#include "api/quantization.h"

#include <algorithm>
#include <cstdio>

#include "quantized/quantized.h"

namespace convprim {
namespace {

template <class... Parts>
void require_supported(bool condition, const Parts&... parts) {
  if (!condition) fail(CONVPRIM_STATUS_NOT_SUPPORTED, parts...);
}

// Its inverse is finite too.
bool is_scale(double scale) { return scale > 0 && scale < 0x1p127 && std::isnormal(float(scale)); }

std::string number_text(double value) {
  char digits[32];
  std::snprintf(digits, sizeof digits, "%g", value);
  return digits;
}

std::optional<Tensor> checked_term(const TensorDescriptor& term, const char* name, const TensorDescriptor& output,
                                   bool may_be_int32) {
  if (!term.is_set()) return {};
  TensorDescriptor expected{output.rank};
  expected.tensor.dims[kC] = output.tensor.dims[kC];
  require_dims(term, name, expected, "one value per channel is");
  const DataType type = term.tensor.type;
  require_supported(type == DataType::kFloat || (may_be_int32 && type == DataType::kInt32), name, " is ",
                    type_name(type), ", but this 8-bit call needs float", may_be_int32 ? " or int32" : "");
  return term.tensor;
}

}  // namespace

void add_quantizations(Query& query, const TensorDescriptor& x, const TensorDescriptor& w, const TensorDescriptor& y) {
  Problem& problem = query.problem;
  const bool forward = problem.pass == Pass::kForward;
  const OperandNames names = operand_names(problem.pass);
  const TensorDescriptor &input = forward ? x : y, &output = forward ? y : x;
  const char* const input_name = forward ? names.x : names.y;
  const DataType type = input.tensor.type, output_type = output.tensor.type;
  require_supported(problem.pass != Pass::kBackwardFilter, "backward-filter takes only the real types");
  const bool is_integer = quantized::is_byte_integer(type);
  if (!is_integer || !quantized::is_byte_integer(w.tensor.type)) require_type(w, names.w, input, input_name);
  require_supported(type != DataType::kInt32, input_name, " is int32, which only an output or a bias can be");
  if (is_real(type) || output_type == DataType::kDouble || (output_type == DataType::kInt32 && !is_integer))
    require_type(output, output_name(problem.pass), input, input_name);

  problem.input_zero = input.quantization.zero_point;
  problem.filter_zero = w.quantization.zero_point;
  require_supported(output_type != DataType::kInt32 || quantized::largest_sum(problem) <= INT32_MAX,
                    output_name(problem.pass), " is int32, but the sums of so large a filter can pass 2^31: use float");
  query.input_scale = double(input.quantization.scale) * w.quantization.scale;
  query.residual_scale = output.quantization.scale;
  query.requantization = {output.quantization, output_type, output.quantization.zero_point};
}

Fusion quantized_parts(Query& query, const convprimFusionDescriptor& fusion, const TensorDescriptor& output) {
  const bool upsamples = std::any_of(fusion.upsampling, fusion.upsampling + fusion.upsampling_rank,
                                     [](int64_t factor) { return factor > 1; });
  const bool transforms =
      fusion.input_activation.activation.value_or(Activation<double>()).mode != ActivationMode::kIdentity;
  require_supported(!(transforms || fusion.input_scale.is_set() || fusion.input_shift.is_set() || upsamples ||
                      fusion.padding_mode != PaddingMode::kZeros || fusion.preactivation.is_set() ||
                      fusion.residual_is_late || fusion.pooling.is_set() || fusion.statistics.is_set() ||
                      fusion.activation_gradient.is_set() || fusion.norm_gradient.is_set()),
                    "an 8-bit call fuses only a scale, a bias, a residual, and then an activation");
  Fusion parts;
  parts.scale = checked_term(fusion.scale, "scale", output, false);
  parts.bias = checked_term(fusion.bias, "bias", output, query.problem.w.type != DataType::kFloat8);
  parts.activation = fusion.activation.activation.value_or(Activation<double>());
  if (!fusion.residual.is_set()) return parts;
  const TensorDescriptor& z = fusion.residual;
  require_dims(z, "z", output, "the convolution gives");
  if (!quantized::is_byte_integer(z.tensor.type) || !quantized::is_byte_integer(output.tensor.type))
    require_type(z, "z", output, "the output");
  require_supported(z.tensor.same_strides(output.tensor), "z needs the output's strides in an 8-bit call");
  parts.residual = z.tensor;
  query.residual_scale = z.quantization.scale;
  query.requantization.residual_type = z.tensor.type;
  query.requantization.residual_zero = z.quantization.zero_point;
  return parts;
}

void apply_quantizations(const Context& context, const Query& query, Buffers& buffers) {
  if (!query.problem.is_quantized()) return;
  float* const largest = buffers.requantization.largest;
  const float* const scales = buffers.requantization.filter_scales;
  Epilogue<double>& epilogue = buffers.epilogue;
  require(query.output().type != DataType::kInt32 ||
              (epilogue.only_scales() && epilogue.alpha == 1 && largest == nullptr && scales == nullptr),
          "an int32 output takes the sums as they are: it needs an alpha of 1, a beta of 0, and no part of a fusion");
  const double multiplier = std::abs(epilogue.alpha) * query.input_scale / query.requantization.output.scale;
  if (epilogue.alpha != 0 && !(is_scale(multiplier) && is_scale(std::abs(epilogue.alpha) * query.input_scale)))
    fail(CONVPRIM_STATUS_BAD_PARAM, "alpha and the tensors' scales multiply the sums by ", number_text(multiplier),
         ", or on the way by a number that no float holds");
  for (int64_t channel = 0; scales != nullptr && !context.is_gpu() && channel < query.output().dims[kC]; ++channel) {
    if (!is_scale(scales[channel])) {
      fail(CONVPRIM_STATUS_BAD_PARAM, "filterScales[", channel, "] is ", number_text(scales[channel]),
           ", but must be a normal float above 0");
    }
  }
  epilogue.alpha *= query.input_scale;
  epilogue.beta *= query.residual_scale;
  buffers.requantization = query.requantization;
  buffers.requantization.filter_scales = scales;
  buffers.requantization.largest = largest;
}

}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimSetTensorQuantization(convprimTensorDescriptor_t tensor, double scale, int zeroPoint) {
  return guarded([&] {
    const DataType type = ready_of_any_type(tensor, "tensor").tensor.type;
    require(element_bytes(type) == 1, "tensor is ", type_name(type), ", but only the 8-bit types have a quantization");
    if (!is_scale(scale))
      fail(CONVPRIM_STATUS_BAD_PARAM, "scale is ", number_text(scale), ", but must be a normal float above 0");
    const int least = quantized::lowest(type), most = type == DataType::kFloat8 ? 0 : least + 255;
    require(zeroPoint >= least && zeroPoint <= most, "zeroPoint is ", zeroPoint, ", but for ", type_name(type),
            " must be from ", least, " to ", most);
    tensor->quantization = {float(scale), zeroPoint};
  });
}

convprimStatus_t convprimGetTensorQuantization(convprimTensorDescriptor_t tensor, double* scale, int* zeroPoint) {
  return guarded([&] {
    give(scale, ready_of_any_type(tensor, "tensor").quantization.scale);
    give(zeroPoint, tensor->quantization.zero_point);
  });
}
