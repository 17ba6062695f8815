// The parts of a fused call that the data kernels take on after the epilogue: what they need, and their launch.
#include <utility>

#include "implicit_gemm/wgmma_shared/data_tiling.h"
#include "norm/norm.h"

namespace convprim::wgmma_shared {
namespace {

const Activation<double>& tail_activation(const Fusion& fusion) {
  return fusion.norm_input ? fusion.norm->activation : fusion.activation;
}

// The tail takes the residual and the activation over from the epilogue.
Tail make_tail(const Fusion& fusion, const FusionData& data, int64_t channels, Epilogue<float>& epilogue) {
  const Activation<double>& activation = tail_activation(fusion);
  Tail tail{static_cast<const uint16_t*>(std::exchange(epilogue.residual, nullptr)),
            static_cast<const uint16_t*>(data.saved),
            static_cast<const uint16_t*>(data.norm_input),
            static_cast<uint16_t*>(data.preactivation),
            epilogue.beta,
            fusion.residual_is_late,
            (fusion.parts() & kGradient) != 0,
            {activation.mode, float(activation.parameter)},
            data.norm};
  if (!fusion.norm) return tail;
  const Norm& norm = *fusion.norm;
  tail.parameters_are_float = norm.parameter_type == DataType::kFloat;
  tail.epsilon = float(norm.epsilon);
  tail.set_channels = Divisor(norm.mode == NormMode::kGroup ? channels / norm.groups : 1);
  tail.image_sets = norm.is_per_image() ? int(channels) / tail.set_channels.value : 0;
  return tail;
}

}  // namespace

Refusal check_fusion(const Convolution& convolution) {
  const Fusion& fusion = *convolution.fusion;
  if (convolution.pools) return "fuses no other part with pooling";
  if (fusion.norm && fusion.norm->is_per_pixel()) return "fuses no norm over channels";
  if (!has_channel_lines(convolution)) return "fuses these parts only into aligned channels-last tensors";
  if (!is_common(tail_activation(fusion).mode)) return "fuses these parts only with a ReLU, SiLU or GELU";
  if (convolution.measures()) return nullptr;
  if ((fusion.parts() & kStatistics) != 0) return "fuses statistics only with the plain epilogue";
  if (fusion.norm && fusion.saved && !fusion.norm->activation.keeps_order())
    return "fuses a norm's residual only under a ReLU";
  return nullptr;
}

bool suits_fusion(const Tiling& tiling, const Convolution& convolution) {
  if (convolution.has_tail() && (tiling.plane_vector > 0 || !has_tail(kDataTiles[tiling.size]))) return false;
  const std::optional<Norm>& norm = convolution.fusion->norm;
  if (!norm) return true;
  const int64_t* sizes = convolution.sizes;
  const bool spans_images = tiling.shape == TileShape::kRun && convolution.output.dims[kN] > 1 &&
                            sizes[0] * sizes[1] * sizes[2] % tiling.tiles.pixels != 0;
  return !(norm->is_per_image() && spans_images) && part_count(tiling, convolution) <= INT32_MAX;
}

void launch_fused(Context& context, const Tiling& tiling, const Convolution& convolution, const Buffers& buffers,
                  DataParameters& parameters) {
  const Fusion& fusion = *convolution.fusion;
  const FusionData& data = *buffers.fusion;
  const int64_t channels = convolution.output.dims[kC], parts = part_count(tiling, convolution);
  auto* const pairs = reinterpret_cast<float*>(buffers.workspace + tiling.partials_at);
  if (fusion.norm)
    parameters.partials = {reinterpret_cast<float2*>(pairs), pairs + 2 * parts * channels, int(channels)};
  const PartialReduction partial{convolution.output.dims[kN], channels, parts, pairs, parameters.partials.counts};
  if (convolution.measures()) {
    launch_channels_kernel(context, tiling.size, tiling.blocks, parameters);
    return combine_statistics(context, *fusion.norm, partial, static_cast<float*>(data.mean),
                              static_cast<float*>(data.variance));
  }
  parameters.tail = make_tail(fusion, data, channels, parameters.destination.epilogue);
  launch_tail_kernel(context, tiling.size, tiling.blocks, parameters);
  if (fusion.norm) combine_backward_sums(context, *fusion.norm, partial, static_cast<float*>(data.sums));
}

}  // namespace convprim::wgmma_shared
