// implicit_gemm.hopper_small: plans for layers that give each multiprocessor only a few tiles.
#include <memory>

#include "core/error.h"
#include "core/solver.h"
#include "gpu/cost.h"
#include "implicit_gemm/wgmma_shared/box_model.h"
#include "implicit_gemm/wgmma_shared/matrix_pass.h"
#include "implicit_gemm/wgmma_shared/small_kernel.h"

namespace convprim::wgmma_shared {
namespace {

struct Division {
  int size, cluster, slots;

  int columns() const { return kSmallColumns[size]; }
};

// All but what depends on the pointers.
SmallParameters make_parameters(const MatrixPass& layer, Division division) {
  const Convolution& convolution = layer.convolution;
  constexpr int kSectorColumns = 16;
  SmallParameters parameters{};
  parameters.windows = layer.windows;
  parameters.rows = layer.rows;
  parameters.columns = layer.columns;
  parameters.row_stride = layer.row_stride;
  parameters.tap_stride = layer.tap_stride;
  parameters.steps = layer.steps;
  parameters.writes_floats = layer.result().type == DataType::kFloat;
  parameters.cluster = Divisor(division.cluster);
  parameters.column_tiles = Divisor(ceil_div(parameters.columns, division.columns()));
  parameters.column_step =
      layer.pass != Pass::kForward
          ? division.columns()
          : std::min(round_up(ceil_div(parameters.columns, parameters.column_tiles.value), kSectorColumns),
                     parameters.columns);
  parameters.image_channels = {convolution.group_channels, layer.is_gradient() ? kOctet : kSlice};
  parameters.outputs = layer.pass == Pass::kForward ? BoxCut(parameters.column_step, 1, parameters.column_step)
                                                    : BoxCut(convolution.group_filters, kOctet);
  parameters.row_tiles = Divisor(ceil_div(parameters.rows, kBlock));
  parameters.channel_blocks = Divisor(ceil_div(convolution.group_channels, kBlock));
  parameters.slots = division.slots;
  parameters.share = Divisor(ceil_div(kRowPairs, division.cluster));
  return parameters;
}

int64_t count_blocks(const MatrixPass& layer, const SmallParameters& parameters) {
  return layer.result_taps() * parameters.row_tiles.value * parameters.column_tiles.value * parameters.cluster.value;
}

// A slot for each step, or a ring. Where the blocks outnumber the multiprocessors, two should fit one. 0 if none do.
int count_slots(const MatrixPass& layer, const SmallParameters& parameters, int columns, const Request& request) {
  const DeviceFacts& device = request.device;
  const int steps = parameters.block_steps(), least = std::min(steps, kRefillWarps);
  auto fitting = [&](int room, bool has_residual) {
    return std::min({(room - parameters.shared_bytes(columns, has_residual)) / ((kBlock + columns) * kRowBytes), steps,
                     kMostSmallSlots});
  };
  const int shared = fitting(device.shared_bytes / 2 - kBarrierBytes, request.epilogue.has_residual);
  const int slots =
      count_blocks(layer, parameters) > usable_multiprocessors(device, parameters.cluster.value) && shared >= least
          ? shared
          : fitting(device.shared_bytes, true);
  return slots >= least ? slots : 0;
}

// The constants are fitted together to timings on an H100.
double estimate(const MatrixPass& layer, const SmallParameters& parameters, int columns, const Request& request) {
  constexpr double kStartMicroseconds = 1.29, kRoundMicroseconds = 2.34, kClusterMicroseconds = 0.00856,
                   kRankMicroseconds = 0.0336, kLapMicroseconds = 0.018, kGradientMicroseconds = 0.0935;
  constexpr double kBytesPerCycle = 82.5, kSharedBytesPerCycle = 81.9, kUnitCycles = 0.954, kSmoothCycles = 1;
  constexpr double kMemoryCost = 0.901, kOverlap = 0.602, kSendCycles = 0.185;
  constexpr double kLeastBox = 0.374, kOverhang = 0.413, kSplitLines = 0.213, kUnalignedRows = 0.105,
                   kSplitSectors = 0.295, kShortRows = 0.427, kFilterWeight = 1.37;
  const DeviceFacts& device = request.device;
  const int cluster = parameters.cluster.value;
  const int64_t blocks = count_blocks(layer, parameters);
  const int64_t waves = ceil_div(blocks, usable_multiprocessors(device, cluster));
  const int resident = std::min(device.shared_bytes / parameters.shared_bytes(columns, request.epilogue.has_residual),
                                columns > kBlock ? 2 : 4);
  const int64_t rounds = ceil_div(waves, resident), laps = ceil_div(parameters.block_steps(), parameters.slots);
  // A box loads more slowly if its rows end past the last channel, or start off a line or a sector. The filter's
  // boxes suffer most, since all blocks read the same ones.
  const Convolution& convolution = layer.convolution;
  auto slowness = [&](const Tensor& tensor, bool is_reduced, double weight) {
    const int64_t channels = tensor.dims[kC];
    return box_share(channels, is_reduced ? kSlice : kOctet, kLeastBox, kOverhang) +
           weight * (misalignment(channels, kSplitLines, kUnalignedRows, kSplitSectors) +
                     (channels < kBlock / 2 ? kShortRows : 0));
  };
  const double row_slowness =
      slowness(layer.is_gradient() ? convolution.output : convolution.input, !layer.is_gradient(), 1);
  const double column_slowness =
      slowness(convolution.filter, layer.pass == Pass::kForward, layer.is_gradient() ? 1 : kFilterWeight);
  const double bytes =
      parameters.block_steps() * kRowBytes * (kBlock * row_slowness + parameters.column_step * column_slowness);
  const double units = parameters.share.value * columns / 2.0, sent = cluster > 1 ? kBlock * columns : 0;
  const double cycles = double(waves) * (bytes / kBytesPerCycle + sent * kSendCycles +
                                         units * (kUnitCycles + (request.epilogue.is_smooth() ? kSmoothCycles : 0))) +
                        double(blocks) / device.multiprocessors * bytes / kSharedBytesPerCycle;
  return kStartMicroseconds + kRoundMicroseconds * double(rounds - 1) + kLapMicroseconds * double(rounds * (laps - 1)) +
         (layer.is_gradient() ? kGradientMicroseconds : 0) +
         (cluster > 1 ? kClusterMicroseconds + kRankMicroseconds * cluster : 0) +
         roofline(device, cycles, kMemoryCost * request.problem.bytes(), kOverlap);
}

void run(const MatrixPass& layer, Division division, const Buffers& buffers, Context& context) {
  const Convolution& convolution = layer.convolution;
  SmallParameters parameters = make_parameters(layer, division);
  SmallMaps<kBoxKinds> maps{};
  parameters.image_channels.make_maps(maps.image,
                                      [&](int channels) { return layer.image_map(buffers, channels, kBlock); });
  if (layer.is_gradient()) {
    parameters.outputs.make_maps(
        maps.matrix[0], [&](int filters) { return layer.flat_map(convolution.output, buffers.y, filters, kBlock); });
  } else {
    make_maps(maps.matrix, parameters.image_channels, parameters.outputs,
              [&](int channels, int filters) { return layer.w_map(buffers, channels, filters); });
    parameters.lookahead = Lookahead(convolution.filter, buffers.w, convolution.output, buffers.epilogue);
  }
  parameters.output = buffers.output(layer.pass);
  parameters.epilogue = buffers.epilogue.as<float>();
  launch_small_kernel(context, layer.pass, division.size, convolution.input.type, int(count_blocks(layer, parameters)),
                      parameters, maps);
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr int kMostWaves = 4, kMostBlockSteps = 64;
  constexpr Refusal kTooLarge = "is for layers that give each multiprocessor a few short tiles";
  const Problem& problem = request.problem;
  const DeviceFacts& device = request.device;
  if (const Refusal refusal = refuse_as_matrices(request)) return refusal;
  const int64_t most_blocks = int64_t(kMostWaves) * device.multiprocessors;
  if (problem.output().elements() > most_blocks * 2 * kBlock * kBlock) return kTooLarge;
  const auto layer = std::make_shared<const MatrixPass>(request);
  if (const Refusal refusal = layer->check_tensors(request, 2)) return refusal;

  const size_t first = plans.size();
  for (int size = 0; size < int(std::size(kSmallColumns)); ++size)
    for (const int cluster : {1, 2, 3, 4, 6, kMostSmallCluster}) {
      Division division{size, cluster, 0};
      const int columns = division.columns();
      if (columns < kBlock ? problem.pass != Pass::kForward : columns > kBlock && layer->columns <= kBlock) break;
      SmallParameters parameters = make_parameters(*layer, division);
      if (cluster > std::min(parameters.steps, device.most_cluster) || count_blocks(*layer, parameters) > most_blocks)
        break;
      parameters.slots = division.slots = count_slots(*layer, parameters, columns, request);
      if (parameters.block_steps() > kMostBlockSteps || division.slots == 0) continue;
      plans.push_back(
          {text(kBlock, "x", columns, "x", cluster), estimate(*layer, parameters, columns, request), 0, 0,
           [layer, division](const Buffers& buffers, Context& context) { run(*layer, division, buffers, context); }});
    }
  return plans.size() == first ? kTooLarge : nullptr;
}

const Registration kSolver({"implicit_gemm.hopper_small", Algorithm::kImplicitGemm, Processor::kGpu, plan, kNeeds});

}  // namespace
}  // namespace convprim::wgmma_shared
