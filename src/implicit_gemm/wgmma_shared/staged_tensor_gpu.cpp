#include <cmath>

#include "core/solver.h"
#include "implicit_gemm/wgmma_shared/staged_tensor.h"

namespace convprim::wgmma_shared {

StagedTensor::StagedTensor(const Tensor& given, bool usable, WorkspaceLayout& workspace)
    : given(given), tensor(given), staged(!usable) {
  if (!staged) return;
  tensor.dims[kC] = round_up(given.dims[kC], kOctet);
  tensor = tensor.packed(Layout::kChannelsLast);
  offset = workspace.add(tensor.bytes());
  tensor.dims[kC] = given.dims[kC];
}

bool StagedTensor::stream(int alignment, WorkspaceLayout& workspace) {
  const int64_t* strides = given.strides;
  const int64_t bits = alignment / 2 | strides[kN] | strides[kC] | given.dims[kC] | given.pixels();
  if (!staged || given.pixel_stride() != 1 || !given.is_flat_from(kD) || bits % kOctet != 0 ||
      given.pixels() < kBlock || strides[kC] == 0 || (strides[kN] == 0 && given.dims[kN] > 1))
    return false;
  groups = int(ceil_div(given.dims[kN] * ceil_div(given.pixels(), kBlock), kGroupBoxes));
  counters = workspace.add((kCounterHead + groups + kCounterTail) * sizeof(int));
  return true;
}

Stream stream_of(const StagedTensor& operand, const Sweep (&sweeps)[kSpatialRank], const void* data, char* workspace) {
  Stream stream{};
  if (!operand.streamed()) return stream;
  const Tensor& given = operand.given;
  const int64_t plane = given.strides[kC];
  const TensorView view{given.type,
                        kRank,
                        {given.pixels(), 2, given.dims[kC] / 8, 4, given.dims[kN]},
                        {1, plane, 8 * plane, 2 * plane, given.strides[kN]}};
  stream.map = tiled_map(view, data, {kBlock, 2, 8, 4, 1});
  stream.to = reinterpret_cast<uint16_t*>(workspace + operand.offset);
  stream.counters = reinterpret_cast<int*>(workspace + operand.counters) + kCounterHead;
  stream.channel_blocks = Divisor(ceil_div(given.dims[kC], kBlock));
  stream.image_boxes = Divisor(ceil_div(given.pixels(), kBlock));
  stream.batch = int(given.dims[kN]);
  stream.pixels = int(given.pixels());
  stream.channels = int(given.dims[kC]);
  stream.groups = operand.groups;
  while (sweeps[stream.axis].input == 1 && sweeps[stream.axis].output == 1) ++stream.axis;
  const Sweep& sweep = sweeps[stream.axis];
  stream.stride = int(sweep.stride);
  stream.end = int(sweep.lower + sweep.reach);
  stream.size = int(sweep.input);
  stream.inner = int(given.pixels() / sweep.input);
  return stream;
}

Streams join_streams(const Stream& first, const Stream& second) {
  const int boxes = first.boxes() + second.boxes();
  if (boxes == 0) return {};
  return {{first, second},
          (first.to != nullptr ? first : second).counters - kCounterHead,
          boxes,
          ceil_div(uint64_t(first.boxes()) << 32, boxes)};
}

bool suits_tma(const Tensor& tensor, int alignment) {
  for (int dim = 0; dim < kRank; ++dim)
    if (tensor.dims[dim] > 1 && tensor.strides[dim] <= 0) return false;
  return has_channel_vectors(tensor, alignment, kOctet);
}

TensorView channels_last_view(const Tensor& tensor, int rank) {
  TensorView view{tensor.type, rank, {tensor.dims[kC]}};
  for (int i = 1; i < rank; ++i) {
    const int dim = i == rank - 1 ? int(kN) : kRank - i;
    view.dims[i] = tensor.dims[dim];
    view.strides[i] = tensor.strides[dim];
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
    traversal.lower[i] = int(sweep.lower);
    traversal.upper[i] = int(upper);
    traversal.steps[i] = int(sweep.stride);
  }
  rank = wanted;
}

Refusal check_request(const Request& request) {
  // Below this a tile is mostly zeros, and a copy padded to kOctet several times its tensor.
  constexpr int kLeastChannels = 8;
  constexpr int64_t kMostPixels = int64_t(1) << 30;  // leaves room for the overhang of tiles
  const Problem& problem = request.problem;
  if (problem.batch() * std::max(problem.x.pixels(), problem.y.pixels()) > kMostPixels)
    return "needs tensors of at most 2^30 pixels";
  const int64_t filters = problem.pass == Pass::kForward ? kLeastChannels : problem.group_filters();
  if (std::min(problem.group_channels(), filters) < kLeastChannels)
    return "needs 8 or more channels in a group, and as many filters for the backward passes";
  if (problem.groups > 1 && (problem.group_channels() | problem.group_filters()) % kOctet != 0)
    return "needs a group's channels and filters in multiples of 8";
  return nullptr;
}

double with_staging(const DeviceFacts& device, const StagedTensor& a, const StagedTensor& b, double kernel,
                    int stream_warps) {
  // Fitted to timings on an H100: the bytes of traffic that cost as much as one byte of a copy.
  constexpr double kOctetCost = 1.94, kQuadCost = 1.91, kElementCost = 1.92, kSubsampledCost = 6.45,
                   kChannelsLastCost = 2.87;
  constexpr double kStreamCost = 0.392, kStreamWarpCost = 7.08, kStreamOverlap = 0.136;
  constexpr double kCopyMicroseconds = 2.27, kStreamMicroseconds = 3.83;
  double staged = 0, streamed = 0;
  for (const StagedTensor* operand : {&a, &b}) {
    if (!operand->staged) continue;
    const Tensor& given = operand->given;
    const double microseconds = double(given.bytes()) / device.bytes_per_us;
    const int vector = pixel_vector(given, kVectorBytes, TileShape::kRun);
    const double cost = given.has_unit_stride(kC)  ? kChannelsLastCost
                        : given.pixel_stride() > 1 ? kSubsampledCost
                        : vector == 0              ? kElementCost
                        : vector == 4              ? kQuadCost
                                                   : kOctetCost;
    const double filled = double(given.dims[kC]) / double(round_up(given.dims[kC], kBlock));
    (operand->streamed() ? streamed : staged) += microseconds * (operand->streamed() ? 1 : cost) / std::sqrt(filled);
  }
  if (staged + streamed == 0) return kernel;
  if (streamed > 0)
    kernel = kStreamMicroseconds +
             overlapped(kernel + kStreamCost * streamed, kStreamWarpCost * streamed / stream_warps, kStreamOverlap);
  return kCopyMicroseconds + staged + kernel;
}

}  // namespace convprim::wgmma_shared
