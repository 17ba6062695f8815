// implicit_gemm.hopper_tf32: the plans of data_plan_gpu.cpp on channels-last floats.
#include <memory>

#include "core/compose.h"
#include "implicit_gemm/wgmma_shared/data_tiling.h"
#include "runtime/front.h"
#include "transform/transform.h"

namespace convprim::wgmma_shared {
namespace {

// A float as two channels of 16 bits.
Tensor in_words(Tensor tensor) {
  tensor.type = DataType::kBfloat16;
  tensor.dims[kC] *= 2;
  for (const int dim : {kN, kD, kH, kW}) tensor.strides[dim] *= 2;
  return tensor;
}

bool floats_suit_tma(const Tensor& tensor, int alignment) {
  return tensor.strides[kC] == 1 && suits_tma(in_words(tensor), alignment);
}

// What all the plans of a request have in common.
struct FloatConvolution {
  Convolution convolution;  // its input and its filter are in words
  Tensor input;
  // With the channels of the output first, since wgmma cannot transpose floats.
  Tensor given_filter, filter;
  bool copies_filter;
  StepCosts copy;

  explicit FloatConvolution(const Request& request)
      : convolution(describe(request)), input(convolution.input), given_filter(request.problem.w) {
    if (convolution.backward) {
      std::swap(given_filter.dims[kN], given_filter.dims[kC]);
      std::swap(given_filter.strides[kN], given_filter.strides[kC]);
    }
    filter = given_filter;
    copies_filter =
        !floats_suit_tma(filter, request.alignment.w) || !filter.is_flat_from(kD) || filter.dims[kN] % kPairedRows != 0;
    if (copies_filter) {
      // What lies between the channels is never loaded, and the sums of the added filters are never stored.
      filter.dims[kN] = round_up(filter.dims[kN], kPairedRows);
      filter.dims[kC] = round_up(filter.dims[kC], kChannelAlignment / 2);
      filter = filter.packed(Layout::kChannelsLast);
      copy.workspace.add(filter.bytes());
      copy.add_pass(request.device, 2 * filter.bytes());
      std::copy_n(given_filter.dims, kRank, filter.dims);
    }
    convolution.is_float = true;
    convolution.input = in_words(input);
    convolution.filter = in_words(filter);
    convolution.group_channels *= 2;
  }
};

void run(const Tiling& tiling, const FloatConvolution& floats, const Buffers& buffers, Context& context) {
  const Convolution& convolution = floats.convolution;
  const Pass pass = convolution.backward ? Pass::kBackwardData : Pass::kForward;
  const void* const filter = floats.copies_filter ? buffers.workspace : buffers.w;
  DataParameters parameters = make_parameters(tiling, convolution);
  parameters.backward = false;  // the filter has been transposed
  parameters.pairs_filters = true;
  parameters.destination.data = buffers.output(pass);
  parameters.destination.epilogue = buffers.epilogue.as<float>();
  parameters.input_map = input_map(tiling, convolution, buffers.input(pass));
  parameters.filter_map = paired_filter_map(floats.filter, filter, kDataTiles[tiling.size].filters);
  parameters.lookahead = Lookahead(floats.filter, filter, convolution.output, buffers.epilogue);
  parameters.schedule.reversed = Front::reverses(context, buffers.input(pass), buffers.output(pass));
  if (floats.copies_filter) convert(context, floats.given_filter, buffers.w, floats.filter, buffers.workspace);
  launch_tf32_kernel(context, tiling.size, tiling.blocks, parameters);
}

Refusal refuse(const Request& request) {
  const Problem& problem = request.problem;
  if (problem.math != Math::kTf32) return "needs TF32 to be allowed";
  if (problem.groups > 1) return "needs one group";
  if (const Refusal refusal = check_request(request)) return refusal;
  const Tensor &input = problem.input(), &output = problem.output();
  if (!floats_suit_tma(input, request.alignment.input(problem.pass)))
    return "needs a channels-last input whose pixels are aligned to 16 bytes";
  if (output.dims[kC] % 2 != 0 || !has_channel_vectors(in_words(output), request.alignment.output(problem.pass), 4))
    return "needs a channels-last output with aligned pairs of channels";
  return refuse_strides(problem);
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  if (const Refusal refusal = refuse(request)) return refusal;
  const auto floats = std::make_shared<const FloatConvolution>(request);
  const Convolution& convolution = floats->convolution;
  const size_t first = plans.size(), workspace = floats->copy.workspace.bytes();
  for (const TileShape shape : shapes_of(convolution))
    for (const Shared shared : {Shared::kNothing, Shared::kPatches, Shared::kFilters})
      for (int index = 0; index < int(std::size(kDataTiles)); ++index) {
        const TileSize size = kDataTiles[index];
        if (!takes_any_type(size) || (size.filters > kBlock && convolution.group_filters <= kBlock)) continue;
        Tiling tiling{index, shape, 0, shared};
        tiling.input.tensor = floats->input;
        if (!make_tiling(tiling, convolution, request.device)) continue;
        const double microseconds = floats->copy.microseconds + estimate(tiling, convolution, request.device);
        if (microseconds > request.microseconds_to_beat) continue;
        plans.push_back(
            {name_of(tiling), microseconds, workspace, workspace,
             [tiling, floats](const Buffers& buffers, Context& context) { run(tiling, *floats, buffers, context); }});
      }
  return plans.size() == first ? "needs padding, dilation and stride within TMA's range" : nullptr;
}

const Registration kSolver({"implicit_gemm.hopper_tf32", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kDataPass | kHopper | kFloatData | kShortOffsets});

}  // namespace
}  // namespace convprim::wgmma_shared
