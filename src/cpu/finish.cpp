#include "cpu/finish.h"

#include "cpu/schedule.h"

namespace convprim::cpu {

void finish(InstructionSet set, const Epilogue<double>& epilogue, const Piece& sums, const View& output,
            int64_t group_channels) {
  const View target = output.from(sums.corner);
  if (epilogue.only_scales()) {
    if (sums.view.data != target.data || epilogue.alpha != 1) copy(set, sums.sizes, sums.view, target, epilogue.alpha);
    return;
  }
  auto by_channel = [&](const void* data, DataType type, int64_t stride) {
    Sizes strides = {};
    strides[kGroupDim] = group_channels * stride;
    strides[kChannelDim] = stride;
    return view_of(data, type, strides).from(sums.corner);
  };
  if (epilogue.alpha != 1) copy(set, sums.sizes, sums.view, sums.view, epilogue.alpha);
  if (epilogue.scale != nullptr) multiply(sums.sizes, by_channel(epilogue.scale, sums.view.type, 1), sums.view);
  if (epilogue.residual != nullptr) {
    const View residual = view_of(epilogue.residual, output.type, output.strides);
    add(set, sums.sizes, residual.from(sums.corner), sums.view, epilogue.beta);
  }
  if (epilogue.bias != nullptr) {
    const DataType type = epilogue.bias_is_float ? DataType::kFloat : output.type;
    add(set, sums.sizes, by_channel(epilogue.bias, type, epilogue.bias_stride), sums.view);
  }
  if (epilogue.activation.mode != ActivationMode::kIdentity) activate(set, sums.sizes, sums.view, epilogue.activation);
  if (sums.view.data != target.data) copy(set, sums.sizes, sums.view, target);
}

}  // namespace convprim::cpu
