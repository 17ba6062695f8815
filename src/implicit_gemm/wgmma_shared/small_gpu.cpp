// implicit_gemm.hopper_small: plans for forward passes whose operands fit in the card's shared memory all at once.
#include <memory>

#include "core/error.h"
#include "gpu/cost.h"
#include "implicit_gemm/wgmma_shared/data_tiling.h"
#include "implicit_gemm/wgmma_shared/small_kernel.h"

namespace convprim::wgmma_shared {
namespace {

struct Division {
  int size, cluster;
};

// All but what depends on the pointers.
SmallParameters make_parameters(const Convolution& convolution, Division division) {
  const Tensor& y = convolution.output;
  SmallParameters parameters{};
  parameters.tiles = PixelTiles(TileShape::kRun, kBlock, y.dims[kN], convolution.sizes);
  parameters.cluster = Divisor(division.cluster);
  parameters.filter_tiles = Divisor(ceil_div(convolution.group_filters, kSmallFilters[division.size]));
  parameters.channel_blocks = Divisor(ceil_div(convolution.group_channels, kBlock));
  for (int i = 0; i < kSpatialRank; ++i) {
    const TapAxis& axis = convolution.tap_axes[i];
    parameters.taps[i] = Divisor(axis.taps[0].count);
    parameters.stride[i] = axis.stride;
    parameters.lower[i] = axis.lower;
    parameters.dilation[i] = axis.dilation;
  }
  parameters.im2col_rank = convolution.im2col.rank;
  parameters.steps = int(convolution.taps) * parameters.channel_blocks.value;
  parameters.block_steps = ceil_div(parameters.steps, division.cluster);
  parameters.share = Divisor(ceil_div(kRowPairs, division.cluster));
  parameters.pixels = int(y.dims[kN] * y.pixels());
  parameters.filters = int(convolution.group_filters);
  parameters.pixel_stride = int(flat_view(y).strides[1]);
  return parameters;
}

int64_t count_blocks(const SmallParameters& parameters) {
  return parameters.tiles.count * parameters.filter_tiles.value * parameters.cluster.value;
}

// The constants are fitted together to timings on an H100.
double estimate(const SmallParameters& parameters, int filters, const Request& request) {
  constexpr double kStartMicroseconds = 1.38, kRoundMicroseconds = 1.61, kClusterMicroseconds = 0.473,
                   kRankMicroseconds = 0.0742;
  constexpr double kBytesPerCycle = 86.2, kSharedBytesPerCycle = 47.1, kUnitCycles = 0.977, kSmoothCycles = 1;
  constexpr double kMemoryCost = 1.14, kOverlap = 0.114;
  const DeviceFacts& device = request.device;
  const int cluster = parameters.cluster.value;
  const int64_t blocks = count_blocks(parameters);
  // A cluster lies within a group of multiprocessors, and large ones leave some of each group idle.
  const int usable = std::max(device.multiprocessors * (cluster > 2 ? 9 : 10) / 10, 1);
  const int64_t waves = ceil_div(blocks, usable);
  const int64_t rounds = ceil_div(waves, device.shared_bytes / parameters.shared_bytes(filters));
  const double bytes = parameters.block_steps * (kBlock + filters) * kRowBytes,
               units = parameters.share.value * filters / 2.0;
  const double cycles = double(waves) * (bytes / kBytesPerCycle +
                                         units * (kUnitCycles + (request.epilogue.is_smooth() ? kSmoothCycles : 0))) +
                        double(blocks) / device.multiprocessors * bytes / kSharedBytesPerCycle;
  return kStartMicroseconds + kRoundMicroseconds * double(rounds - 1) +
         (cluster > 1 ? kClusterMicroseconds + kRankMicroseconds * cluster : 0) +
         roofline(device, cycles, kMemoryCost * request.problem.bytes(), kOverlap);
}

void run(const Convolution& convolution, Division division, const Buffers& buffers, Context& context) {
  SmallParameters parameters = make_parameters(convolution, division);
  parameters.input_map = im2col_map(channels_last_view(convolution.input, convolution.im2col.rank), buffers.x,
                                    convolution.im2col.traversal, kBlock, kBlock);
  parameters.filter_map = filter_map(convolution, convolution.filter, buffers.w, kSmallFilters[division.size], false);
  parameters.output = buffers.y;
  parameters.epilogue = buffers.epilogue.as<float>();
  parameters.lookahead = Lookahead(convolution.filter, buffers.w, convolution.output, buffers.epilogue);
  launch_small_kernel(context, division.size, convolution.output.type, int(count_blocks(parameters)), parameters);
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr int kMostCluster = 8, kMostWaves = 3;
  constexpr Refusal kTooLarge = "needs a layer whose operands fit in shared memory all at once";
  const Problem& problem = request.problem;
  const DeviceFacts& device = request.device;
  if (problem.pass != Pass::kForward || problem.groups > 1) return "does only forward passes of one group";
  if (const Refusal refusal = check_request(request)) return refusal;
  const int64_t steps = problem.taps() * ceil_div(problem.channels(), kBlock);
  if (steps > kMostCluster * kMostSmallSteps ||
      problem.y.elements() > int64_t(kMostWaves) * device.multiprocessors * kBlock * kBlock)
    return kTooLarge;
  const auto convolution = std::make_shared<const Convolution>(describe(request));
  const Tensor &w = problem.w, &y = problem.y;
  if (!suits_tma(convolution->input, request.alignment.x) || !suits_tma(w, request.alignment.w) ||
      !w.is_flat_from(kD) || !has_channel_vectors(y, request.alignment.y, 2) || !has_flat_batch(y) ||
      problem.filters() % 2 != 0)
    return "needs aligned channels-last tensors, and an even number of filters";
  if (convolution->im2col.rank == 0) return "needs padding, dilation and stride within TMA's range";

  const size_t first = plans.size();
  for (int size = 0; size < int(std::size(kSmallFilters)); ++size)
    for (const int cluster : {1, 2, 3, 4, 6, kMostCluster}) {
      if (cluster > std::min<int64_t>(steps, device.most_cluster)) break;
      const Division division{size, cluster};
      const SmallParameters parameters = make_parameters(*convolution, division);
      const int filters = kSmallFilters[size];
      if (parameters.block_steps > kMostSmallSteps || parameters.shared_bytes(filters) > device.shared_bytes ||
          count_blocks(parameters) > int64_t(kMostWaves) * device.multiprocessors)
        continue;
      plans.push_back({text(kBlock, "x", filters, "x", cluster), estimate(parameters, filters, request), 0, 0,
                       [convolution, division](const Buffers& buffers, Context& context) {
                         run(*convolution, division, buffers, context);
                       }});
    }
  return plans.size() == first ? kTooLarge : nullptr;
}

const Registration kSolver({"implicit_gemm.hopper_small", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kDataPass | kNeeds});

}  // namespace
}  // namespace convprim::wgmma_shared
