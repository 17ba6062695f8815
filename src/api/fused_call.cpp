// The C API: the fused call and its queries.
#include <algorithm>

#include "api/fusion.h"
#include "api/norm.h"
#include "select/plan_cache.h"
#include "select/race.h"

namespace convprim {
namespace {

// The arrays that a fusion's norm reads or writes, as tensors.
struct NormArrays {
  Tensor statistics, sums, parameters;

  NormArrays(const Norm& norm, const Tensor& output) {
    const DataType type = sum_type(output.type);
    const int64_t images = norm.mode == NormMode::kBatch ? 1 : output.dims[kN], channels = output.dims[kC];
    const int64_t sets = norm.is_per_pixel() ? output.pixels() : norm.mode == NormMode::kGroup ? norm.groups : channels;
    auto packed = [](DataType of, int64_t rows, int64_t columns) {
      return Tensor{of, {rows, columns, 1, 1, 1}}.packed(Layout::kChannelsFirst);
    };
    statistics = packed(type, images, sets);
    sums = packed(type, 2 * images, channels);
    parameters = packed(norm.parameter_type, 1, channels);
  }
};

// The operands of a call, which must keep clear of each other and of the workspace.
class Operands {
 public:
  Operands(const Query& query, const Buffers& buffers) {
    const Problem& problem = query.problem;
    const OperandNames names = operand_names(problem.pass);
    written_.push_back({output_name(problem.pass), query.output(), buffers.output(problem.pass)});
    if (problem.pass != Pass::kBackwardData) shared_.push_back({names.x, problem.x, buffers.x});
    if (problem.pass != Pass::kForward) shared_.push_back({names.y, problem.y, buffers.y});
    if (problem.pass != Pass::kBackwardFilter && !query.prepares_filter)
      shared_.push_back({names.w, problem.w, buffers.w});
  }

  const void* read(const NamedTensor& operand, bool may_be_output = false) {
    for (const NamedTensor& output : written_)
      check_operands({operand}, output, may_be_output && &output == written_.data());
    own_.push_back(operand);
    return operand.data;
  }

  // These come before any that is read.
  void write(const NamedTensor& operand) {
    for (const auto* others : {&shared_, &written_})
      for (const NamedTensor& other : *others) check_operands({other}, operand);
    written_.push_back(operand);
    own_.push_back(operand);
  }

  void check_clear_of(const void* workspace, size_t bytes) const {
    for (const NamedTensor& operand : own_) check_workspace(workspace, bytes, {operand});
  }

 private:
  std::vector<NamedTensor> shared_, written_, own_;  // check_buffers sees to the first
};

convprimStatus_t run_fused(convprimHandle_t handle, convprimPass_t pass, convprimTensorDescriptor_t xDesc,
                           convprimTensorDescriptor_t wDesc, convprimConvolutionDescriptor_t conv,
                           convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t yDesc,
                           convprimAlgorithm_t algorithm, size_t bytes, const convprimFusionData_t* data,
                           Buffers buffers, Runs runs = run_convolution) {
  return guarded([&] {
    Context& context = context_of(handle);
    const Query query = fused_query(pass, xDesc, wDesc, conv, non_null(fusion, "fusion"), yDesc, algorithm, bytes);
    FusionData checked;
    add_fusion_data(query, *fusion, non_null(data, "data"), bytes, checked, buffers);
    run_checked(context, query, bytes, buffers, runs);
  });
}

}  // namespace

void add_fusion_data(const Query& query, const convprimFusionDescriptor& fusion, const convprimFusionData_t& data,
                     size_t workspace_bytes, FusionData& checked, Buffers& buffers) {
  require(std::all_of(std::begin(data.reserved), std::end(data.reserved), [](uint64_t word) { return word == 0; }),
          "data's reserved words must be 0: start from a struct of zeros");
  Epilogue<double>& epilogue = buffers.epilogue = {data.alpha, data.beta};
  const bool scales_output = query.problem.pass == Pass::kBackwardFilter;
  require(fusion.residual.is_set() || (data.z == nullptr && (data.beta == 0 || scales_output)),
          "z or a beta other than 0 is given, but fusion has no residual: call convprimSetFusionResidual");
  auto has = [](bool is_set, const void* pointer, const char* name, const char* setter) {
    require(is_set || pointer == nullptr, name, " is given, but fusion has none: call convprimSetFusion", setter);
    return is_set;
  };

  Operands operands(query, buffers);
  const bool statistics = fusion.statistics.is_set(), gradient = fusion.norm_gradient.is_set();
  const NormArrays arrays(query.fusion && query.fusion->norm ? *query.fusion->norm : Norm(), query.output());
  auto write = [&](bool is_set, const Tensor& tensor, void* pointer, const char* name, const char* setter) {
    if (has(is_set, pointer, name, setter)) operands.write({name, tensor, pointer});
    return pointer;
  };
  checked.preactivation = write(fusion.preactivation.is_set(), fusion.preactivation.tensor, data.preactivation,
                                "preactivation", "Preactivation");
  checked.mean = write(statistics, arrays.statistics, data.mean, "mean", "Statistics");
  checked.variance = write(statistics, arrays.statistics, data.variance, "variance", "Statistics");
  checked.sums = write(gradient, arrays.sums, data.sums, "sums", "NormGradient");
  checked.bias_gradient = write(fusion.bias_gradient.is_set(), fusion.bias_gradient.tensor, data.biasGradient,
                                "biasGradient", "BiasGradient");
  const Tensor one_float;
  write(fusion.finds_largest, one_float, data.largestMagnitude, "largestMagnitude", "LargestMagnitude");
  buffers.requantization.largest = data.largestMagnitude;

  auto read = [&](const TensorDescriptor& part, const void* pointer, const char* name, const char* setter) {
    return has(part.is_set(), pointer, name, setter) ? operands.read({name, part.tensor, pointer}) : nullptr;
  };
  if (data.beta != 0 && !scales_output) {
    // A step that adds the residual comes after the convolution has written the output.
    const bool is_deferred = query.fusion && (query.fusion->residual_is_late || query.fusion->scales_each_image());
    epilogue.residual = operands.read({"z", fusion.residual.tensor, data.z}, !query.pooling && !is_deferred);
  }
  epilogue.scale = read(fusion.scale, data.scale, "scale", "Scale");
  epilogue.bias = read(fusion.bias, data.bias, "bias", "Bias");
  epilogue.bias_stride = fusion.bias.tensor.strides[kC];
  epilogue.bias_is_float = fusion.bias.is_set() && fusion.bias.tensor.type == DataType::kFloat;
  epilogue.activation = fusion.activation.activation.value_or(Activation<double>());
  const Tensor filter_scales{DataType::kFloat, {query.output().dims[kC], 1, 1, 1, 1}, {1}};
  if (has(fusion.has_filter_scales, data.filterScales, "filterScales", "FilterScales"))
    operands.read({"filterScales", filter_scales, buffers.requantization.filter_scales = data.filterScales});
  checked.input_scale = read(fusion.input_scale, data.inputScale, "inputScale", "Input");
  checked.input_shift = read(fusion.input_shift, data.inputShift, "inputShift", "Input");
  checked.saved =
      read(gradient ? fusion.norm_saved : fusion.activation_saved, data.saved, "saved", "ActivationGradient");
  checked.norm_input = read(fusion.norm_input, data.normInput, "normInput", "NormGradient");
  if (gradient) {
    checked.norm.mean = operands.read({"norm.mean", arrays.statistics, data.norm.mean});
    checked.norm.variance = operands.read({"norm.variance", arrays.statistics, data.norm.variance});
    if (data.norm.weight != nullptr)
      checked.norm.weight = operands.read({"norm.weight", arrays.parameters, data.norm.weight});
    if (data.norm.bias != nullptr) checked.norm.bias = operands.read({"norm.bias", arrays.parameters, data.norm.bias});
  }
  operands.check_clear_of(buffers.workspace, workspace_bytes);
  buffers.fusion = &checked;
}

}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimGetFusedOutputDims(convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                            convprimConvolutionDescriptor_t conv, convprimFusionDescriptor_t fusion,
                                            int64_t* dims) {
  return guarded(
      [&] { write_dims(fused_output(xDesc, wDesc, conv, non_null(fusion, "fusion")), &non_null(dims, "dims")); });
}

convprimStatus_t convprimGetFusedKernel(convprimHandle_t handle, convprimPass_t pass, convprimTensorDescriptor_t xDesc,
                                        convprimTensorDescriptor_t wDesc, convprimConvolutionDescriptor_t conv,
                                        convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t yDesc,
                                        convprimAlgorithm_t algorithm, size_t workspaceLimit,
                                        convprimAlgorithmResult_t* kernel) {
  return guarded([&] {
    Context& context = context_of(handle);
    const Query query =
        fused_query(pass, xDesc, wDesc, conv, non_null(fusion, "fusion"), yDesc, algorithm, workspaceLimit);
    non_null(kernel, "kernel") = to_result(context, context.state<PlanCache>().best(query, context));
  });
}

convprimStatus_t convprimListFusedKernels(convprimHandle_t handle, convprimPass_t pass,
                                          convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                          convprimConvolutionDescriptor_t conv, convprimFusionDescriptor_t fusion,
                                          convprimTensorDescriptor_t yDesc, size_t workspaceLimit, int capacity,
                                          int* count, convprimAlgorithmResult_t* results) {
  return guarded([&] {
    Context& context = context_of(handle);
    const Query query =
        fused_query(pass, xDesc, wDesc, conv, non_null(fusion, "fusion"), yDesc, CONVPRIM_ALGO_AUTO, workspaceLimit);
    write_results(context, rank_candidates(query, context), capacity, count, results);
  });
}

convprimStatus_t convprimFusedConvolution(convprimHandle_t handle, convprimPass_t pass,
                                          convprimTensorDescriptor_t xDesc, void* x, convprimTensorDescriptor_t wDesc,
                                          void* w, convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                          void* workspace, size_t bytes, convprimFusionDescriptor_t fusion,
                                          const convprimFusionData_t* data, convprimTensorDescriptor_t yDesc, void* y) {
  return run_fused(handle, pass, xDesc, wDesc, conv, fusion, yDesc, algorithm, bytes, data,
                   {x, w, y, static_cast<char*>(workspace)});
}

convprimStatus_t convprimFindFusedKernel(convprimHandle_t handle, convprimPass_t pass, convprimTensorDescriptor_t xDesc,
                                         void* x, convprimTensorDescriptor_t wDesc, void* w,
                                         convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                         void* workspace, size_t bytes, convprimFusionDescriptor_t fusion,
                                         const convprimFusionData_t* data, convprimTensorDescriptor_t yDesc, void* y) {
  return run_fused(handle, pass, xDesc, wDesc, conv, fusion, yDesc, algorithm, bytes, data,
                   {x, w, y, static_cast<char*>(workspace)}, [](Context& context, Query query, Buffers buffers) {
                     const void* const residual = buffers.epilogue.residual;
                     require(residual == nullptr || residual != buffers.output(query.problem.pass),
                             "the call reads its output, which a search would overwrite");
                     race_convolution(context, query, buffers);
                   });
}

convprimStatus_t convprimGetFusedConvolutionWorkspaceSize(convprimHandle_t handle, convprimTensorDescriptor_t xDesc,
                                                          convprimTensorDescriptor_t wDesc,
                                                          convprimConvolutionDescriptor_t conv,
                                                          convprimFusionDescriptor_t fusion,
                                                          convprimTensorDescriptor_t yDesc,
                                                          convprimAlgorithm_t algorithm, size_t* bytes) {
  return guarded([&] {
    Context& context = context_of(handle);
    non_null(bytes, "bytes");
    *bytes = preferred_workspace(context, fused_query(CONVPRIM_PASS_FORWARD, xDesc, wDesc, conv,
                                                      non_null(fusion, "fusion"), yDesc, algorithm, kNoLimit));
  });
}

convprimStatus_t convprimFusedConvolutionForward(convprimHandle_t handle, double alpha,
                                                 convprimTensorDescriptor_t xDesc, const void* x,
                                                 convprimTensorDescriptor_t wDesc, const void* w,
                                                 convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                                 void* workspace, size_t bytes, convprimFusionDescriptor_t fusion,
                                                 double beta, const void* z, const void* bias,
                                                 convprimTensorDescriptor_t yDesc, void* y) {
  const convprimFusionData_t data = basic_data(alpha, beta, z, bias);
  return run_fused(handle, CONVPRIM_PASS_FORWARD, xDesc, wDesc, conv, fusion, yDesc, algorithm, bytes, &data,
                   {const_cast<void*>(x), const_cast<void*>(w), y, static_cast<char*>(workspace)});
}
