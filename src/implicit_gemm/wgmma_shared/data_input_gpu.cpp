// Which of the parts before a convolution the data kernel takes on: a padding mode, and a transform of the input.
#include <algorithm>

#include "implicit_gemm/wgmma_shared/data_tiling.h"

namespace convprim::wgmma_shared {
namespace {

// A patch with a halo must hold what its padding repeats.
bool can_pad_halos(const Convolution& convolution) {
  for (int i = 0; i < kSpatialRank; ++i) {
    const Sweep& sweep = convolution.sweeps[i];
    if (2 * std::max<int64_t>(-sweep.lower, convolution.padding.after[i]) >= sweep.reach) return false;
  }
  return convolution.padding.mode != PaddingMode::kCircular;
}

// Runs are padded along H and W, by whole vectors. An axis of one tap may have lost the inputs that it skips.
bool can_pad_runs(const Convolution& convolution) {
  for (int i = 0; i < kSpatialRank; ++i) {
    const Sweep& sweep = convolution.sweeps[i];
    if ((sweep.lower < 0 || convolution.padding.after[i] > 0) && (i == 0 || sweep.reach == 1)) return false;
  }
  return convolution.input.dims[kC] % kOctet == 0;
}

}  // namespace

Refusal check_input_parts(const Convolution& convolution) {
  constexpr int64_t kMostChannels = 4096;
  if (!convolution.input_parts) return nullptr;
  const Fusion& input = *convolution.input_parts;
  for (int i = 0; i < kSpatialRank; ++i)
    if (convolution.sweeps[i].lower != 0 || convolution.padding.after[i] > 0)
      return "transforms only an input without padding";
  if (convolution.backward || convolution.taps > 1 || convolution.groups > 1 ||
      convolution.group_channels > kMostChannels)
    return "transforms the input only in the forward pass of a 1x1 layer, with one group of up to 4,096 channels";
  if (convolution.gates() && convolution.group_channels % kOctet != 0)
    return "scales each image of the input only where the channels are a multiple of 8";
  if (!convolution.gates() && (input.transforms_each_image() || !input.input_activation.is_common()))
    return "transforms the input only by a gate, or by terms for each channel and a ReLU, SiLU, GELU or hard swish";
  if (!has_channel_lines(convolution) || !convolution.epilogue.activation().is_common() ||
      (convolution.fusion && convolution.fusion->differentiates()))
    return "transforms the input only for an aligned channels-last output, with a common activation";
  return nullptr;
}

bool suits_input_parts(const Tiling& tiling, const Convolution& convolution) {
  if (convolution.repeats_padding())
    return tiling.plane_vector == 0 && !tiling.input.streamed() &&
           (tiling.has_halo() ? can_pad_halos(convolution) : can_pad_runs(convolution));
  if (convolution.gates() && !can_gate(kDataTiles[tiling.size].pixels)) return false;
  return !convolution.input_parts || (can_transform(kDataTiles[tiling.size]) && tiling.plane_vector == 0 &&
                                      !tiling.input.streamed() && tiling.patch_slots > 2);
}

}  // namespace convprim::wgmma_shared
