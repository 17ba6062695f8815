// implicit_gemm.hopper_8bit: the plans of data_plan_gpu.cpp on pairs of bytes.
#include <memory>
#include <string_view>

#include "core/error.h"
#include "implicit_gemm/wgmma_shared/data_tiling.h"
#include "quantized/operands.h"
#include "runtime/front.h"

namespace convprim::wgmma_shared {
namespace {

// Two channels as one of 16 bits.
Tensor in_pairs(Tensor tensor) {
  tensor.type = DataType::kBfloat16;
  tensor.dims[kC] /= 2;
  for (const int dim : {kN, kD, kH, kW}) tensor.strides[dim] /= 2;
  return tensor;
}

// That store has no smooth activation, no int32 bias and no largest magnitude.
bool suits_16_bit_store(const Convolution& convolution) {
  return element_bytes(convolution.output.type) == 2 && has_channel_lines(convolution) &&
         !convolution.epilogue.is_smooth() && !convolution.epilogue.has_8_bit_parts;
}

bool suits_byte_store(const Convolution& convolution, TileShape shape, TileSize size) {
  return !convolution.strided && quantized::has_vectors(convolution.output, convolution.output_alignment) &&
         (convolution.groups == 1 || convolution.group_filters % size.filters == 0) &&
         (shape != TileShape::kRun || has_flat_batch(convolution.output));
}

void run(const Tiling& tiling, const Convolution& convolution, const quantized::Call& call, Context& context) {
  const TileSize size = kDataTiles[tiling.size];
  const quantized::Target& target = call.target;
  DataParameters parameters = make_parameters(tiling, convolution);
  parameters.backward = false;  // the filter has been transposed
  parameters.target = target;
  parameters.plain = call.plain;
  parameters.own_filters = call.own_filters;
  parameters.pairs_filters = convolution.stores_bytes();
  make_input_maps(parameters, tiling, convolution, call.input);
  make_filter_maps(parameters, convolution, convolution.filter, call.filter);
  parameters.lookahead.set(0, call.filter, int64_t(convolution.filter.bytes()));
  parameters.schedule.reversed = Front::reverses(context, call.input, target.data);
  if (convolution.stores_bytes()) {
    auto map = [&](const void* data) {
      return output_map(tiling, convolution.output, data, size.filters, size.pixels);
    };
    parameters.stores_by_tma = true;
    parameters.output_map = map(target.data);
    if (target.residual != nullptr) parameters.operand_maps[0] = map(target.residual);
  } else if (element_bytes(target.type) == 2) {
    parameters.destination.data = target.data;
    parameters.destination.epilogue = {
        target.alpha,       target.beta,
        target.residual,    target.bias,
        target.bias_stride, true,
        target.activation,  target.scale != nullptr ? target.scale : target.filter_scales};
    prepare_chunks(parameters, tiling, convolution, context.facts);
  }
  launch_8bit_kernel(context, tiling.size, tiling.blocks, parameters, convolution.carries);
}

Convolution describe_pairs(const Request& request, const quantized::Operands& operands, const Tensor& output) {
  Problem problem = operands.problem();
  problem.input() = in_pairs(problem.input());
  problem.output() = output;
  problem.w.dims[kC] = problem.channels() / problem.groups;
  Convolution convolution = describe(request.inner(problem));
  convolution.filter = in_pairs(operands.filter());
  convolution.plain.reset();
  convolution.is_8_bit = true;
  int64_t slices = ceil_div(convolution.group_channels, kSlice);
  for (const TapAxis& axis : convolution.tap_axes)
    slices *=
        std::max_element(axis.taps, axis.taps + kMaxPhases, [](Taps a, Taps b) { return a.count < b.count; })->count;
  convolution.carries = problem.w.type == DataType::kFloat8 && slices > kCarrySteps * kBlock / kSlice;
  return convolution;
}

// Plans with a prefix are there to store bytes by TMA, and no others are offered.
Refusal offer(const Request& request, const quantized::Operands& operands, std::string_view prefix,
              std::vector<Plan>& plans) {
  constexpr int64_t kMostPixels = int64_t(1) << 30;  // leaves room for the overhang of tiles
  if (operands.refusal() != nullptr) return operands.refusal();
  const Problem& problem = operands.problem();
  if (const Refusal refusal = refuse_strides(problem)) return refusal;
  if (problem.batch() * std::max(problem.x.pixels(), problem.y.pixels()) > kMostPixels)
    return "needs tensors of at most 2^30 pixels";

  const auto into_results = std::make_shared<const Convolution>(describe_pairs(request, operands, problem.output()));
  const auto into_sums = std::make_shared<const Convolution>(describe_pairs(request, operands, operands.sums()));
  const size_t first = plans.size();
  for (Tiling& tiling : tilings_of_any_type(*into_sums)) {
    const TileSize size = kDataTiles[tiling.size];
    if ((into_sums->carries && !can_carry(size)) || (operands.needs_mending() && size.filters > kBlock)) continue;
    const bool stores_results = into_results->stores_bytes() ? suits_byte_store(*into_results, tiling.shape, size)
                                                             : suits_16_bit_store(*into_results);
    if (!prefix.empty() && !(stores_results && into_results->stores_bytes())) continue;
    const auto& convolution = stores_results ? into_results : into_sums;
    tiling.input.tensor = convolution->input;
    if (!make_tiling(tiling, *convolution, request.device)) continue;
    constexpr double kSumPasses = 2;  // over memory, which it costs more to store sums one by one
    const double sum_bytes = stores_results ? 0 : double(convolution->output.bytes());
    const double microseconds =
        estimate(tiling, *convolution, request.device) + kSumPasses * sum_bytes / request.device.bytes_per_us;
    if (microseconds > request.microseconds_to_beat) continue;
    plans.push_back(operands.plan(request, text(prefix, name_of(tiling)), microseconds, stores_results,
                                  [tiling, convolution](const quantized::Call& call, Context& context) {
                                    run(tiling, *convolution, call, context);
                                  }));
  }
  return plans.size() == first ? "needs padding, dilation and stride within TMA's range" : nullptr;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  using Filters = quantized::Form::Filters;
  const Problem& problem = request.problem;
  const quantized::Operands own(request, {kBlock, kVectorBytes, true});
  const Refusal refusal = offer(request, own, "", plans);
  if (refusal != nullptr) return refusal;
  const int64_t groups = own.problem().groups, filters = problem.output().dims[kC] / groups;
  if (groups > 1 && filters % kBlock != 0) {
    const quantized::Operands wide(request, {kBlock, kBlock, true});
    if (wide.problem().groups < groups) offer(request, wide, "wide_", plans);
  }
  if (filters % kVectorBytes != 0)
    offer(request, {request, {kBlock, kVectorBytes, true, Filters::kFilledUp}}, "filled_", plans);
  if (std::max(problem.channels(), problem.filters()) <= kBlock / 2)
    offer(request, {request, {kBlock, kVectorBytes, true, Filters::kOfPairs}}, "pairs_", plans);
  return nullptr;
}

const Registration kSolver({"implicit_gemm.hopper_8bit", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kEightBitData | kHopper | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::wgmma_shared
