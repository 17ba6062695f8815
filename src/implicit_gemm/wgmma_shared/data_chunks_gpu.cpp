// The store that goes through a tile in chunks: what it takes on, and its launch.
#include "implicit_gemm/wgmma_shared/data_tiling.h"

namespace convprim::wgmma_shared {
namespace {

Tail make_tail(const Convolution& convolution, const Buffers& buffers, int staging_bytes) {
  static const Fusion kNoFusion;
  const Fusion& fusion = convolution.fusion ? *convolution.fusion : kNoFusion;
  const FusionData data = convolution.fusion ? *buffers.fusion : FusionData();
  const Epilogue<double>& epilogue = buffers.epilogue;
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
  tail.slots = kMostTailSlots * tail.slot_bytes <= staging_bytes ? kMostTailSlots : kLeastTailSlots;
  tail.adds_early = adds && !fusion.residual_is_late;
  tail.adds_late = adds && fusion.residual_is_late;
  tail.differentiates = (fusion.parts() & kGradient) != 0;
  tail.has_saved = fusion.saved.has_value();
  tail.has_ragged_phases = convolution.has_ragged_phases;
  const Activation<double>& activation = convolution.fusion ? fusion.stored_activation() : epilogue.activation;
  tail.activation = {activation.mode, float(activation.parameter)};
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
  if (tiling.plane_vector > 0 || !stores_chunks(kDataTiles[tiling.size])) return false;
  const std::optional<Norm>& norm = convolution.fusion->norm;
  if (!norm) return true;
  const int64_t* sizes = convolution.sizes;
  const bool spans_images = tiling.shape == TileShape::kRun && convolution.output.dims[kN] > 1 &&
                            sizes[0] * sizes[1] * sizes[2] % tiling.tiles.pixels != 0;
  return !(norm->is_per_image() && spans_images) && part_count(tiling, convolution) <= INT32_MAX;
}

bool prefers_chunks(const Tiling& tiling, const Convolution& convolution, const EpilogueKind& epilogue) {
  if (convolution.fusion) return true;
  if (tiling.plane_vector > 0 || !stores_chunks(kDataTiles[tiling.size]) || !epilogue.activation().is_common() ||
      !has_channel_lines(convolution))
    return false;
  // Unrolled code is the faster once it is in the cache, which takes a consumer's first tile.
  constexpr int kMostWaves = 4;
  const bool runs_briefly = tiling.items <= int64_t(kMostWaves) * tiling.blocks;
  return epilogue.is_smooth() || (runs_briefly && (epilogue.is_ramp() || epilogue.has_residual));
}

void launch_in_chunks(Context& context, const Tiling& tiling, const Convolution& convolution, const Buffers& buffers,
                      DataParameters& parameters) {
  parameters.tail = make_tail(convolution, buffers, parameters.staging_bytes);
  if (!convolution.fusion || !convolution.fusion->norm)
    return launch_chunks_kernel(context, tiling.size, tiling.blocks, parameters);
  const int64_t parts = part_count(tiling, convolution);
  parameters.partials = Partials(buffers.workspace + tiling.partials_at, parts, convolution.output.dims[kC]);
  launch_chunks_kernel(context, tiling.size, tiling.blocks, parameters);
  combine_partials(context, *convolution.fusion, *buffers.fusion, convolution.output.dims[kN], parts,
                   parameters.partials);
}

}  // namespace convprim::wgmma_shared
