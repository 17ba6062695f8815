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
  tail.differentiates = fusion.differentiates();
  tail.has_saved = fusion.saved.has_value();
  const Activation<double>& stored = fusion.stored_activation();
  tail.activation = convolution.fusion ? Activation<float>{stored.mode, float(stored.parameter)} : epilogue.activation;
  tail.rectifies = tail.activation.mode == ActivationMode::kRelu && !tail.adds_late && !tail.differentiates;
  if (tail.rectifies) tail.activation = {};
  tail.has_rare_parts =
      tail.activation.mode != ActivationMode::kIdentity || tail.adds_late || tail.preactivation != nullptr;
  if (fusion.bias) tail.bias_image_stride = int(fusion.bias->strides[kN]);
  if (fusion.norm) tail.norm = NormInputs(*fusion.norm, data.norm, convolution.output.dims[kC]);
  return tail;
}

}  // namespace

Refusal check_fusion(const Convolution& convolution) {
  const Fusion& fusion = *convolution.fusion;
  if (convolution.pools) return "fuses no other part with pooling";
  if (!has_channel_lines(convolution)) return "fuses these parts only into aligned channels-last tensors";
  if (fusion.finds_statistics() && convolution.has_ragged_phases)
    return "fuses statistics only where the stride divides the size";  // a tile's first column must exist
  if (fusion.bias && fusion.bias->span() > INT32_MAX) return "needs 32-bit offsets";
  if (fusion.has_other_strides(convolution.output)) {
    bool suits = !convolution.strided;
    fusion.for_each_companion([&](const Tensor& tensor) {
      suits &= suits_tma(tensor, convolution.output_alignment) &&
               (has_flat_batch(tensor) || !has_flat_batch(convolution.output));
    });
    if (!suits)
      return "fuses a tensor of other strides than the output's only if it is aligned, with the channels last";
  }
  return refuse_parts(fusion);
}

bool suits_fusion(const Tiling& tiling, const Convolution& convolution) {
  const TileSize size = kDataTiles[tiling.size];
  const Fusion& fusion = *convolution.fusion;
  if (tiling.plane_vector > 0 || tiling.input.streamed()) return false;
  if (fusion.differentiates() && !can_differentiate(size.pixels, size.filters)) return false;
  if (fusion.has_other_strides(convolution.output) && !can_store_by_tma(convolution, tiling.shape)) return false;
  const int64_t* sizes = convolution.sizes;
  const bool spans_images = tiling.shape == TileShape::kRun && convolution.output.dims[kN] > 1 &&
                            sizes[0] * sizes[1] * sizes[2] % tiling.tiles.pixels != 0;
  const bool is_per_image = fusion.biases_each_image() || (fusion.norm && fusion.norm->is_per_image());
  return !(is_per_image && spans_images) && part_count(tiling, convolution) <= INT32_MAX;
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
  parameters.output_map = chunk_map(tiling, convolution, convolution.output, parameters.destination.data);
  if (!convolution.fusion) {
    if (tail.operand_count > 0)
      parameters.operand_maps[0] = chunk_map(tiling, convolution, convolution.output, tail.operands[0]);
    return;
  }
  const Fusion& fusion = *convolution.fusion;
  int next = 0;
  auto map_operand = [&](const Tensor& tensor) {
    parameters.operand_maps[next] = chunk_map(tiling, convolution, tensor, tail.operands[next]);
    ++next;
  };
  if (tail.adds_early || tail.adds_late) map_operand(fusion.residual.value_or(convolution.output));
  if (fusion.saved) map_operand(*fusion.saved);
  if (fusion.norm_input) map_operand(*fusion.norm_input);
  if (fusion.preactivation)
    parameters.preactivation_map = chunk_map(tiling, convolution, *fusion.preactivation, tail.preactivation);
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
