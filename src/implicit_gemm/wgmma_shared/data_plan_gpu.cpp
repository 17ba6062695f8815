// Plans for the forward and backward-data passes on half and bfloat16.
#include <algorithm>
#include <memory>

#include "core/error.h"
#include "implicit_gemm/wgmma_shared/data_plan.h"
#include "implicit_gemm/wgmma_shared/data_tiling.h"
#include "runtime/front.h"

namespace convprim::wgmma_shared {
namespace {

void run(const Tiling& tiling, const Convolution& convolution, const Buffers& buffers, Context& context) {
  const void* const given = convolution.backward ? buffers.y : buffers.x;
  const void* const input = tiling.input.address(given, buffers.workspace);
  void* const output = convolution.backward ? buffers.x : buffers.y;
  const TileSize size = kDataTiles[tiling.size];
  const Epilogue<double>& epilogue = buffers.epilogue;

  DataParameters parameters = make_parameters(tiling, convolution);
  parameters.planes.data = static_cast<const uint16_t*>(input);
  parameters.destination.data = parameters.maxima.data = output;
  parameters.destination.epilogue = epilogue.as<float>();
  parameters.lookahead = Lookahead(convolution.filter, buffers.w, convolution.output, epilogue);
  if (convolution.input_parts) parameters.input = parts::input_parts(*convolution.input_parts, *buffers.fusion);
  if (convolution.plain) parameters.plain = convolution.plain->on(buffers);
  if (tiling.plane_vector == 0) make_input_maps(parameters, tiling, convolution, input);
  make_filter_maps(parameters, convolution, tiling.filter.tensor, tiling.filter.address(buffers.w, buffers.workspace));
  // A stream comes in order, and the pass that follows a norm's sums goes in reverse.
  const bool has_order = tiling.input.streamed() || (convolution.fusion && convolution.fusion->norm);
  parameters.schedule.reversed = !has_order && Front::reverses(context, given, output);
  parameters.streams =
      stage(context, {tiling.input, given, convolution.sweeps}, {tiling.filter, buffers.w}, buffers.workspace);
  if (stores_chunks(tiling, convolution, parameters.destination.epilogue.activation))
    return launch_in_chunks(context, tiling, convolution, buffers, parameters);
  if (can_store_pairs(tiling, convolution) && epilogue.only_scales())
    parameters.joint_phases = joint_phases(convolution);
  if (epilogue.residual != nullptr) {
    const int tile_bytes = ceil_div(size.pixels, kBlock) * size.filters * kRowBytes;
    grow_staging(parameters, tiling, convolution, context.facts, tile_bytes, tile_bytes, kBoxBytes);
  }
  launch_data_kernel(context, tiling.size, tiling.blocks, parameters);
}

void offer_sizes(const std::shared_ptr<const Convolution>& convolution, TileShape shape, int plane_vector, bool streams,
                 Shared shared, const Request& request, std::vector<Plan>& plans) {
  const Tensor& w = convolution->filter;
  WorkspaceLayout workspace;
  Tiling tiling{0, shape, plane_vector, shared};
  tiling.filter = StagedTensor(w, suits_tma(w, convolution->filter_alignment) && w.is_flat_from(kD), workspace);
  tiling.input = StagedTensor(
      convolution->input, plane_vector > 0 || suits_tma(convolution->input, convolution->input_alignment), workspace);
  if (streams && !tiling.input.stream(convolution->input_alignment, workspace)) return;
  for (; tiling.size < int(std::size(kDataTiles)); ++tiling.size) {
    const TileSize size = kDataTiles[tiling.size];
    if (size.filters > kBlock && convolution->group_filters <= kBlock) continue;
    if (!is_worth_offering(size.filters, convolution->group_filters)) continue;
    if (plane_vector > 0 && (size.pixels % kBlock != 0 || size.pixels > kMostPlanePixels)) continue;
    if (!make_tiling(tiling, *convolution, request.device)) continue;
    if (!suits_input_parts(tiling, *convolution)) continue;
    if (convolution->fusion && !suits_fusion(tiling, *convolution)) continue;
    WorkspaceLayout all = workspace;
    if (convolution->fusion && convolution->fusion->norm)
      tiling.partials_at = all.add(Partials::bytes(part_count(tiling, *convolution), convolution->output.dims[kC]));
    const double microseconds = estimate(tiling, *convolution, request.device);
    // A spread plan is built on the best of these, and may win where that does not.
    if (microseconds > request.microseconds_to_beat && !convolution->strided) continue;
    plans.push_back({text(convolution->input_parts ? "input_" : "",
                          convolution->pools    ? "pooled_"
                          : convolution->fusion ? "fused_"
                                                : "",
                          name_of(tiling), streams ? "_streamed" : ""),
                     microseconds, all.bytes(), all.bytes(),
                     [tiling, convolution](const Buffers& buffers, Context& context) {
                       run(tiling, *convolution, buffers, context);
                     }});
  }
}

void offer(const std::shared_ptr<const Convolution>& convolution, TileShape shape, int plane_vector,
           const Request& request, std::vector<Plan>& plans) {
  for (const Shared shared : kSharings)
    for (const bool streams : {true, false})
      offer_sizes(convolution, shape, plane_vector, streams, shared, request, plans);
}

}  // namespace

Refusal plan_product(const Request& request, std::vector<Plan>& plans, const Gaps& gaps) {
  if (const Refusal refusal = refuse_strides(request.problem)) return refusal;
  const size_t first = plans.size();
  const auto convolution = std::make_shared<const Convolution>(describe(request, gaps));
  if (const Refusal refusal = convolution->fusion ? check_fusion(*convolution) : nullptr) return refusal;
  if (const Refusal refusal = check_input_parts(*convolution)) return refusal;
  const Sweep* sweeps = convolution->sweeps;
  const bool pointwise = convolution->taps == 1 && std::all_of(sweeps, sweeps + kSpatialRank, [](const Sweep& sweep) {
                           return sweep.stride == 1 && sweep.lower == 0 && sweep.input == sweep.output;
                         });
  const bool halo = sweeps[0].stride * sweeps[1].stride * sweeps[2].stride == 1;
  // A strip would write a channels-first tensor in parts of sectors.
  const Tensor& written = convolution->pools ? convolution->pooled : convolution->output;
  const bool bands = convolution->sizes[1] > 1 && band_width(*convolution) <= kBlock && written.has_unit_stride(kW);
  auto offer_planes = [&](TileShape shape) {
    const int vector = pointwise ? pixel_vector(convolution->input, convolution->input_alignment, shape) : 0;
    if (vector > 0) offer(convolution, shape, vector, request, plans);
  };
  if (request.pooling != nullptr) {
    if (!halo || !request.pooling->pooling.is_max_of_squares() || convolution->pooled.span() > INT32_MAX)
      return "fuses only 2x2 max pooling, after a stride of 1";
    offer_planes(bands ? TileShape::kBand : TileShape::kStrip);
    offer(convolution, TileShape::kStrip, 0, request, plans);
    return nullptr;
  }
  offer_planes(TileShape::kRun);
  for (const TileShape shape : shapes_of(*convolution, bands)) offer(convolution, shape, 0, request, plans);
  if (plans.size() == first && convolution->repeats_padding()) return "cannot fill in this padding";
  return plans.size() == first ? "needs padding, dilation and stride within TMA's range" : nullptr;
}

}  // namespace convprim::wgmma_shared
