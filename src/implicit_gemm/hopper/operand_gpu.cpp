#include "implicit_gemm/hopper/operand.h"

namespace convprim::hopper {

Operand::Operand(const Tensor& given, bool usable, WorkspaceLayout& workspace)
    : given(given), tensor(given), staged(!usable) {
  if (!staged) return;
  tensor.dims[kC] = round_up(given.dims[kC], kChannelAlignment);
  tensor = tensor.packed(Layout::kChannelsLast);
  offset = workspace.add(tensor.bytes());
  tensor.dims[kC] = given.dims[kC];
}

bool suits_copy_engine(const Tensor& tensor, int alignment) {
  for (int dim = 0; dim < kRank; ++dim)
    if (tensor.dims[dim] > 1 && tensor.strides[dim] <= 0) return false;
  return has_channel_vectors(tensor, alignment, kChannelAlignment);
}

void subsample(Tensor& x, Axis (&axes)[kSpatialRank]) {
  for (int i = 0; i < kSpatialRank; ++i) {
    Axis& axis = axes[i];
    if (axis.taps > 1 || axis.pad != 0 || axis.position(axis.output - 1, 0) >= axis.input) continue;
    x.strides[kD + i] *= axis.output > 1 ? axis.stride : 0;
    x.dims[kD + i] = axis.input = axis.output;
    axis.stride = 1;
  }
}

TensorView channels_last_view(const Tensor& tensor, int rank) {
  TensorView view{tensor.type, rank, {tensor.dims[kC]}};
  for (int i = 1; i < rank; ++i) {
    const int dim = i == rank - 1 ? int(kN) : kRank - i;
    view.dims[i] = tensor.dims[dim], view.strides[i] = tensor.strides[dim];
  }
  return view;
}

bool has_flat_batch(const Tensor& tensor) {
  return tensor.is_flat_from(kD) && (tensor.dims[kN] == 1 || tensor.pixels() == 1 ||
                                     tensor.strides[kN] == tensor.pixels() * tensor.pixel_stride());
}

TensorView flat_view(const Tensor& tensor) {
  const int64_t stride = tensor.pixels() > 1 ? tensor.pixel_stride() : tensor.strides[kN];
  return {tensor.type, kRank, {tensor.dims[kC], tensor.dims[kN] * tensor.pixels(), 1, 1, 1}, {1, stride}};
}

Im2col::Im2col(const Sweep (&sweeps)[kSpatialRank]) {
  auto is_absent = [](const Sweep& s) { return s.input == 1 && s.output == 1 && s.lower == 0 && s.reach == 1; };
  const int wanted = !is_absent(sweeps[0]) ? 5 : !is_absent(sweeps[1]) ? 4 : 3;
  const int64_t limit = im2col_corner_limit(wanted);
  for (int i = 0; i < wanted - 2; ++i) {
    const Sweep& sweep = sweeps[kSpatialRank - 1 - i];
    const int64_t upper = sweep.lower + (sweep.output - 1) * sweep.stride - (sweep.input - 1);
    if (std::min(sweep.lower, upper) < -limit || std::max(sweep.lower, upper) >= limit) return;
    if (sweep.reach > im2col_offset_limit(wanted) || sweep.stride > kIm2colMaxStep) return;
    traversal.lower[i] = int(sweep.lower), traversal.upper[i] = int(upper), traversal.steps[i] = int(sweep.stride);
  }
  rank = wanted;
}

Refusal check_request(const Request& request) {
  // Below this a tile is mostly zeros, and a copy padded to kChannelAlignment several times its tensor.
  constexpr int kLeastChannels = 8;
  constexpr int64_t kMostPixels = int64_t(1) << 30;  // leaves room for the overhang of tiles
  const Problem& problem = request.problem;
  if (!request.device.is_hopper()) return "needs a Hopper GPU";
  if (element_bytes(problem.type()) != 2) return "needs half or bfloat16 data";
  if (problem.math == Math::kStrict) return "uses tensor cores, which STRICT forbids";
  if (!problem.fits_32_bits() || problem.batch() * std::max(problem.x.pixels(), problem.y.pixels()) > kMostPixels)
    return "needs tensors of under 2^31 elements";
  if (std::min(problem.group_channels(), problem.group_filters()) < kLeastChannels)
    return "needs 8 or more channels and filters in a group";
  if (problem.groups > 1 && (problem.group_channels() | problem.group_filters()) % kChannelAlignment != 0)
    return "needs a group's channels and filters in multiples of 8";
  return nullptr;
}

double staging_microseconds(const DeviceFacts& device, const Operand& a, const Operand& b) {
  double bytes = 0;
  for (const Operand* operand : {&a, &b})
    if (operand->staged) bytes += double(operand->given.bytes()) * (operand->given.pixel_stride() > 1 ? 3 : 2);
  return bytes > 0 ? kLaunchMicroseconds + bytes / device.bytes_per_us : 0;
}

}  // namespace convprim::hopper
