// implicit_gemm.hopper_cooperative: its tiles, its clusters and its shared memory.
#include <memory>

#include "core/error.h"
#include "gpu/cost.h"
#include "gpu/derived_filter.h"
#include "implicit_gemm/wgmma_cooperative/tiling.h"

namespace convprim::wgmma_cooperative {
namespace {

constexpr int kLeastSlots = 3, kWantedSlots = 4;
constexpr int kLeastSplitSteps = 2;
// Tensor cores round toward zero, so a long sum of terms of one sign would fall short.
constexpr int kMostChainSteps = 1024;
constexpr Cluster kClusters[] = {{1, 1, 1}, {1, 2, 1}, {2, 1, 1}, {2, 2, 1}, {1, 1, 2}, {1, 1, 3},
                                 {1, 2, 3}, {2, 1, 3}, {1, 1, 4}, {1, 2, 4}, {2, 1, 4}};

// Shares out the rows among the clusters that the card holds. False if the tile or the cluster would be half idle.
bool cut_rows(Tiling& tiling, const Product& pass, const DeviceFacts& device) {
  const Cluster cluster = tiling.cluster;
  const int column_tiles = ceil_div(pass.columns, tiling.columns()), tile_rows = tiling.consumers * kBlock;
  if (column_tiles % cluster.across != 0) return false;
  tiling.column_clusters = column_tiles / cluster.across;
  const int64_t row_of_clusters = tiling.column_clusters * pass.matrices() * tiling.results;
  const int room =
      int(usable_multiprocessors(device, cluster.size()) / cluster.size() / row_of_clusters / tiling.lanes);
  const int least = ceil_div(pass.rows, tile_rows * cluster.down), waves = ceil_div(least, std::max(room, 1));
  if (room == 0 || (waves > 1 && tiling.splits() > 1)) return false;
  tiling.row_step = !pass.has_pixel_rows()
                        ? tile_rows
                        : std::max(round_up(ceil_div(pass.rows, waves * room * cluster.down), kWarpRows),
                                   tile_rows - kBlock + kWarpRows);
  const int tiles = ceil_div(pass.rows, tiling.row_step);
  if (pass.rows <= tile_rows - kBlock || (tiles % cluster.down != 0 && tiles < 8)) return false;
  tiling.row_tiles = round_up(tiles, cluster.down);
  tiling.row_clusters = std::min(room, tiling.row_tiles / cluster.down);
  tiling.blocks = tiling.row_clusters * row_of_clusters * cluster.size();
  return true;
}

bool fit_shared_memory(Tiling& tiling, const Product& pass, const DeviceFacts& device) {
  const int tiles = tiling.block_tiles();
  const int most = int(std::min<int64_t>(int64_t(tiles) * ceil_div(pass.steps, tiling.splits()), kMostSlots));
  const int limit = device.shared_bytes;
  auto fits = [&](bool resident, int batches, int least) {
    tiling.resident = resident;
    tiling.batches = batches;
    const int room = limit - kHeadBytes - (tiles > 1 ? tiling.staging_bytes() : 0);
    const int64_t slots = resident ? (room - int64_t(pass.steps) * tiling.column_bytes(pass)) / tiling.row_bytes()
                                   : room / (tiling.row_bytes() + tiling.column_bytes(pass));
    tiling.slots = int(std::min<int64_t>(slots, most));
    return slots >= std::min(least, most) && tiling.shared_bytes(pass) <= limit;
  };
  if (tiles > 1 && tiling.cluster.down == 1 && (fits(true, 2, kWantedSlots + 2) || fits(true, 1, kWantedSlots)))
    return true;
  return fits(false, 2, kWantedSlots + 2) || fits(false, tiles > 1 ? 1 : 2, kLeastSlots);
}

bool complete(Tiling& tiling, const Product& pass, const DeviceFacts& device) {
  return (tiling.splits() == 1 || pass.phases.back().steps >= kLeastSplitSteps * tiling.splits()) &&
         cut_rows(tiling, pass, device) && fit_shared_memory(tiling, pass, device);
}

// Each cluster that is offered costs time to plan, so this leaves out those that never won.
bool suits(const Product& pass, Cluster cluster, const Request& request) {
  constexpr int kLeastDataSteps = 16;  // of a split
  constexpr double kMostWindowMicroseconds = 14;
  if (!pass.is_gradient() && cluster.across * cluster.down > 2) return false;
  if (!pass.is_gradient() && cluster.deep > 1)
    return pass.has_pixel_rows() && pass.steps >= kLeastDataSteps * cluster.deep;
  // A longer layer gains more from a patch that serves all its taps.
  return request.problem.taps() == 1 || pass.convolution.strided ||
         request.problem.operations() < kMostWindowMicroseconds * request.device.tensor_rate;
}

// Backward-filter may fill the card with partial results.
void offer(const std::shared_ptr<const Product>& pass, Tiling tiling, const Request& request,
           std::vector<Plan>& plans) {
  const Cluster cluster = tiling.cluster;
  if (!suits(*pass, cluster, request)) return;
  if (pass->is_gradient()) tiling.results = ceil_div(pass->steps, kMostChainSteps * cluster.deep);
  if (cluster.size() > request.device.most_cluster || !complete(tiling, *pass, request.device)) return;
  const size_t least_bytes = tiling.partial_bytes(*pass);
  double microseconds = estimate(*pass, tiling, request);
  if (Tiling split = tiling; pass->is_gradient()) {
    split.results = int(std::min(splits_that_fill(request, tiling.blocks / tiling.results,
                                                  usable_multiprocessors(request.device, cluster.size()), pass->steps,
                                                  int64_t(kLeastSplitSteps) * cluster.deep),
                                 splits_that_fit(request) / pass->residues));
    if (split.results > tiling.results && complete(split, *pass, request.device)) {
      if (const double time = estimate(*pass, split, request); time < microseconds) {
        microseconds = time;
        tiling = split;
      }
    }
  }
  WorkspaceLayout workspace;
  const DerivedFilter shifted =
      pass->shifts_filter() ? DerivedFilter(request, pass->w.bytes(), workspace) : DerivedFilter();
  if (pass->shifts_filter() && !shifted.is_prepared()) microseconds += shifting_microseconds(*pass, request.device);
  if (microseconds > request.microseconds_to_beat) return;
  plans.push_back({text(tiling.consumers * kBlock, "x", tiling.columns(), "_", cluster.down, "x", cluster.across, "x",
                        cluster.deep),
                   microseconds, workspace.bytes() + tiling.partial_bytes(*pass), workspace.bytes() + least_bytes,
                   [pass, tiling](const Buffers& buffers, Context& context) { run(*pass, tiling, buffers, context); }});
  if (!pass->shifts_filter()) return;
  shifted.attach(
      plans.back(),
      [pass](const Buffers& buffers, char* to, Context& context) {
        shift_filter(context, pass->convolution.filter, buffers.w, pass->w, to);
      },
      [pass, tiling](Buffers buffers, char* w, Context& context) {
        buffers.w = w;
        run(*pass, tiling, buffers, context);
      });
}

// Repeated alone, such a layer is quicker here. Between a network's other kernels it is slower, which no race can see.
bool is_tiny_forward(const Request& request) {
  constexpr double kProductMicroseconds = 0.25, kMemoryMicroseconds = 2;
  const Problem& problem = request.problem;
  return problem.pass == Pass::kForward && problem.operations() < kProductMicroseconds * request.device.tensor_rate &&
         problem.bytes() < kMemoryMicroseconds * request.device.bytes_per_us;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr double kMostPadding = 1.25;  // of the columns, over that of the narrowest tile
  if (const Refusal refusal = wgmma_shared::refuse_as_matrices(request, kMostPhases)) return refusal;
  const auto pass = std::make_shared<const Product>(request);
  if (pass->refusal != nullptr) return pass->refusal;
  if (pass->residues == 1 && is_tiny_forward(request)) return "leaves tiny forward passes to other kernels";
  int all_steps = 0;
  for (const Phase& phase : pass->phases) all_steps += phase.steps;
  for (int width = 0; width < int(std::size(kWidths)); ++width) {
    if (round_up(pass->columns, kWidths[width]) > kMostPadding * round_up(pass->columns, kWidths[0])) continue;
    for (int consumers = kWidths[width] > 2 * kBlock ? 2 : 1; consumers <= most_consumers(kWidths[width]); ++consumers)
      for (const Cluster cluster : kClusters)
        offer(pass, {width, consumers, cluster, all_steps / pass->steps}, request, plans);
  }
  return nullptr;
}

const Registration kSolver({"implicit_gemm.hopper_cooperative", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kHopper | kNoDouble | kNoFloatMath | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::wgmma_cooperative
