// The store that goes through a tile in chunks: what it takes on, and its launch.
#include "implicit_gemm/wgmma_shared/data_tiling.h"

namespace convprim::wgmma_shared {
namespace {

Tail make_tail(const Convolution& convolution, const Epilogue<float>& epilogue, const FusionData* given) {
  static const Fusion kNoFusion;
  const Fusion& fusion = convolution.fusion ? *convolution.fusion : kNoFusion;
  const FusionData data = convolution.fusion ? *given : FusionData();
  const bool adds = epilogue.residual != nullptr;
  Tail tail{};
  auto read = [&](const void* tensor) {
    tail.operands[tail.operand_count] = static_cast<const uint16_t*>(tensor);
    return tail.operand_count++ * kChunkBytes;
  };
  if (adds) read(epilogue.residual);
  if (fusion.saved) tail.saved_at = read(data.saved);
  if (fusion.norm_input) tail.norm_input_at = read(data.norm_input);
  if (!fusion.saved) tail.saved_at = tail.norm_input_at;
  if (fusion.preactivation) tail.preactivation = static_cast<uint16_t*>(data.preactivation);
  tail.slot_bytes = convolution.slot_bytes(adds);
  tail.preactivation_at = tail.slot_bytes - kChunkBytes;
  tail.adds_early = adds && !fusion.residual_is_late;
  tail.adds_late = adds && fusion.residual_is_late;
  tail.differentiates = (fusion.parts() & kGradient) != 0;
  tail.has_saved = fusion.saved.has_value();
  const Activation<double>& stored = fusion.stored_activation();
  tail.activation = convolution.fusion ? Activation<float>{stored.mode, float(stored.parameter)} : epilogue.activation;
  tail.rectifies = tail.activation.mode == ActivationMode::kRelu && !tail.adds_late && !tail.differentiates;
  if (tail.rectifies) tail.activation = {};
  tail.has_rare_parts =
      tail.activation.mode != ActivationMode::kIdentity || tail.adds_late || tail.preactivation != nullptr;
  if (fusion.norm) tail.norm = NormInputs(*fusion.norm, data.norm, convolution.output.dims[kC]);
  return tail;
}

}  // namespace

Refusal check_fusion(const Convolution& convolution) {
  const Fusion& fusion = *convolution.fusion;
  if (convolution.pools) return "fuses no other part with pooling";
  if (!has_channel_lines(convolution)) return "fuses these parts only into aligned channels-last tensors";
  if ((fusion.parts() & kStatistics) != 0 && convolution.has_ragged_phases)
    return "fuses statistics only where the stride divides the size";  // a tile's first column must exist
  return refuse_parts(fusion);
}

bool suits_fusion(const Tiling& tiling, const Convolution& convolution) {
  const TileSize size = kDataTiles[tiling.size];
  if (tiling.plane_vector > 0 || tiling.input.streamed()) return false;
  if ((convolution.fusion->parts() & kGradient) != 0 && !can_differentiate(size.pixels, size.filters)) return false;
  const std::optional<Norm>& norm = convolution.fusion->norm;
  if (!norm) return true;
  const int64_t* sizes = convolution.sizes;
  const bool spans_images = tiling.shape == TileShape::kRun && convolution.output.dims[kN] > 1 &&
                            sizes[0] * sizes[1] * sizes[2] % tiling.tiles.pixels != 0;
  return !(norm->is_per_image() && spans_images) && part_count(tiling, convolution) <= INT32_MAX;
}

// The warps that would move chunks also load a channels-first input.
bool stores_chunks(const Tiling& tiling, const Convolution& convolution, const Activation<float>& activation) {
  return convolution.fusion || (tiling.plane_vector == 0 && !tiling.input.streamed() && activation.is_common() &&
                                has_channel_lines(convolution));
}

void prepare_chunks(DataParameters& parameters, const Tiling& tiling, const Convolution& convolution,
                    const DeviceFacts& device, const FusionData* data) {
  constexpr int kWantedSlots = 4;
  Tail& tail = parameters.tail = make_tail(convolution, parameters.destination.epilogue, data);
  grow_staging(parameters, tiling, convolution, device, kWantedSlots * tail.slot_bytes,
               kMostChunkSlots * tail.slot_bytes, tail.slot_bytes);
  tail.slots = std::min(parameters.staging_bytes / tail.slot_bytes, kMostChunkSlots);
  parameters.stores_by_tma = can_store_by_tma(convolution, tiling.shape);
  if (!parameters.stores_by_tma) return;
  parameters.stores_im2col = walks_rows(convolution, tiling.shape);
  auto map = [&](const void* tensor) { return chunk_map(tiling, convolution, tensor); };
  parameters.output_map = map(parameters.destination.data);
  if (tail.preactivation != nullptr) parameters.preactivation_map = map(tail.preactivation);
  for (int i = 0; i < tail.operand_count; ++i) parameters.operand_maps[i] = map(tail.operands[i]);
}

void launch_in_chunks(Context& context, const Tiling& tiling, const Convolution& convolution, const Buffers& buffers,
                      DataParameters& parameters) {
  prepare_chunks(parameters, tiling, convolution, context.facts, buffers.fusion);
  const auto launch = convolution.input_parts ? launch_input_kernel : launch_chunks_kernel;
  if (!convolution.fusion || !convolution.fusion->norm) return launch(context, tiling.size, tiling.blocks, parameters);
  const int64_t parts = part_count(tiling, convolution);
  parameters.partials = Partials(buffers.workspace + tiling.partials_at, parts, convolution.output.dims[kC]);
  launch(context, tiling.size, tiling.blocks, parameters);
  combine_partials(context, *convolution.fusion, *buffers.fusion, convolution.output.dims[kN], parts,
                   parameters.partials);
}

}  // namespace convprim::wgmma_shared
