#include <cmath>

#include "core/solver.h"
#include "implicit_gemm/wgmma_shared/staged_tensor.h"
#include "runtime/context.h"
#include "transform/short_planes.h"

namespace convprim::wgmma_shared {
namespace {

// Of a stream, as many boxes as the first wave of tiles may read.
int early_groups(const DeviceFacts& device, int boxes) {
  constexpr int kBlockBoxes = 4;
  return std::min(kBlockBoxes * device.multiprocessors, boxes / 2) / kGroupTickets;
}

Stream stream_of(const StagedInput& input, int tickets, char* workspace) {
  const auto& [operand, data, sweeps] = input;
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
  stream.box_tickets = ceil_div(uint64_t(tickets) << 32, operand.boxes);
  stream.channel_blocks = Divisor(ceil_div(given.dims[kC], kBlock));
  stream.image_boxes = Divisor(ceil_div(given.pixels(), kBlock));
  stream.boxes = operand.boxes;
  stream.pixels = int(given.pixels());
  stream.channels = int(given.dims[kC]);
  while (sweeps[stream.axis].input == 1 && sweeps[stream.axis].output == 1) ++stream.axis;
  const Sweep& sweep = sweeps[stream.axis];
  stream.stride = int(sweep.stride);
  stream.end = int(sweep.lower + sweep.reach);
  stream.size = int(sweep.input);
  stream.inner = int(given.pixels() / sweep.input);
  return stream;
}

}  // namespace

StagedTensor::StagedTensor(const Tensor& given, bool usable, WorkspaceLayout& workspace)
    : given(given), tensor(given), staged(!usable) {
  if (!staged) return;
  tensor.dims[kC] = round_up(given.dims[kC], kOctet);
  tensor = tensor.packed(Layout::kChannelsLast);
  offset = workspace.add(tensor.bytes());
  tensor.dims[kC] = given.dims[kC];
}

bool StagedTensor::stream(int alignment, WorkspaceLayout& workspace, int earlier_boxes) {
  const int64_t* strides = given.strides;
  const int64_t bits = alignment / 2 | strides[kN] | strides[kC] | given.dims[kC] | given.pixels();
  if (!staged || given.pixel_stride() != 1 || !given.is_flat_from(kD) || bits % kOctet != 0 ||
      given.pixels() < kBlock || strides[kC] == 0 || (strides[kN] == 0 && given.dims[kN] > 1))
    return false;
  boxes = int(given.dims[kN] * ceil_div(given.pixels(), kBlock) * ceil_div(given.dims[kC], kBlock));
  const int groups = ceil_div(earlier_boxes + boxes, kGroupTickets);
  counters = workspace.add((kCounterHead + groups + kCounterTail) * sizeof(int));
  return true;
}

Streams stage(Context& context, const StagedInput& first, const StagedInput& second, char* workspace) {
  Streams streams{};
  if (const int boxes = first.tensor.boxes + second.tensor.boxes; boxes > 0) {
    const size_t counters = (second.tensor.streamed() ? second : first).tensor.counters;
    streams = {{stream_of(first, boxes, workspace), stream_of(second, boxes, workspace)},
               reinterpret_cast<int*>(workspace + counters),
               boxes,
               early_groups(context.facts, boxes),
               ceil_div(uint64_t(first.tensor.boxes) << 32, boxes)};
  }
  if (first.tensor.staged || second.tensor.staged) launch_copies(context, first, second, streams, workspace);
  return streams;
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
                    double written_bytes, double waves) {
  // Fitted to timings on an H100: the bytes of traffic that cost as much as one byte of a copy.
  constexpr double kOctetCost = 2, kQuadCost = 2.05, kElementCost = 2.12, kSubsampledCost = 4.93,
                   kChannelsLastCost = 2.87, kShortCost = 1.86;
  constexpr double kEarlyCost = 1.16, kStreamCost = 0.436, kWaitCost = 2.7;
  // A stream's own pace is that of memory, which it shares with the kernel's output.
  constexpr double kStreamTraffic = 2.43, kWrittenTraffic = 0.722, kStreamOverlap = 0.09;
  constexpr double kCopyMicroseconds = 1.26, kStreamMicroseconds = 1.96;
  constexpr double kElementMicroseconds = 0.467;  // more, for a copy that loads single elements
  double staged = 0, streamed = 0, latency = 0;
  for (const StagedTensor* operand : {&a, &b}) {
    if (!operand->staged) continue;
    const Tensor& given = operand->given;
    const double microseconds = double(given.bytes()) / device.bytes_per_us;
    const int vector = pixel_vector(given, kVectorBytes, TileShape::kRun);
    const double cost = given.has_unit_stride(kC)                    ? kChannelsLastCost
                        : given.pixel_stride() > 1                   ? kSubsampledCost
                        : has_short_planes(given) && vector < kOctet ? kShortCost
                        : vector == 0                                ? kElementCost
                        : vector == 4                                ? kQuadCost
                                                                     : kOctetCost;
    if (!has_short_planes(given) && vector == 0) latency = kElementMicroseconds;
    const double filled = double(given.dims[kC]) / double(round_up(given.dims[kC], kBlock));
    (operand->streamed() ? streamed : staged) += microseconds * (operand->streamed() ? 1 : cost) / std::sqrt(filled);
  }
  if (staged + streamed == 0) return kernel;
  if (const int boxes = a.boxes + b.boxes; boxes > 0) {
    const double early = streamed * early_groups(device, boxes) * kGroupTickets / boxes, later = streamed - early;
    const double memory = kStreamTraffic * later + kWrittenTraffic * written_bytes / device.bytes_per_us;
    // The first wave waits for its share of the stream.
    const double wait = kWaitCost * std::max(streamed / waves - early, 0.0);
    kernel = kStreamMicroseconds + kEarlyCost * early +
             overlapped(wait + kernel + kStreamCost * later, memory, kStreamOverlap);
  }
  return kCopyMicroseconds + latency + staged + kernel;
}

}  // namespace convprim::wgmma_shared
