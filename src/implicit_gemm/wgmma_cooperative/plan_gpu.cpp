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

// A block with one tile may be quicker with a shorter ring than fits.
//
// A short sum leaves room for a block of the next kernel, unless it would then wait for its loads. In backward-filter
// many blocks load the same lines, and should do so together: L2 then answers neighbours at once, and memory is read
// once. So the ring just covers the latency of memory, and a block that gets ahead waits there for the others.
int most_slots(const Tiling& tiling, const Product& pass, const DeviceFacts& device) {
  constexpr int kCoveringSlots = 7, kCoveringBytes = 180 << 10;
  constexpr double kCachedShare = 0.125;  // of L2, for tensors that are likely to be found there
  const int steps = tiling.block_steps(pass), slot_bytes = tiling.row_bytes() + tiling.column_bytes(pass);
  if (tiling.block_tiles() > 1) return std::min(steps, kMostSlots);
  const int half = (half_shared_bytes(device) - kHeadBytes) / slot_bytes;
  const bool has_quick_loads =
      pass.residues == 1 &&
      double(pass.convolution.input.bytes() + pass.convolution.output.bytes()) < kCachedShare * device.l2_bytes;
  if (half >= kWantedSlots + (has_quick_loads ? 0 : 2) && steps <= half * (half - 1)) return std::min(steps, half);
  if (!pass.is_gradient()) return std::min(steps, kMostSlots);
  const int waits = int(tiling.cluster.across * tiling.cluster.down > 2);  // for the slowest of four blocks
  return std::min(steps, std::clamp(kCoveringBytes / slot_bytes, kWantedSlots, kCoveringSlots) + waits);
}

bool fit_shared_memory(Tiling& tiling, const Product& pass, const DeviceFacts& device) {
  const int tiles = tiling.block_tiles(), most = most_slots(tiling, pass, device);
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

// Where memory is the limit and much of its work is writing, some multiprocessors get little more than half the share
// of others. With several rounds of blocks, the card gives the quicker ones more tiles.
int rounds_of(const Tiling& tiling, const Product& pass, const Request& request) {
  constexpr double kBlockBytes = 320 << 10;  // enough to hide a block's start behind the work of the others
  constexpr double kLeastWrittenShare = 0.3, kMostProductShare = 0.33;
  const DeviceFacts& device = request.device;
  const double bytes = request.problem.bytes();
  if (pass.is_gradient() || pass.form() == Form::kScattered ||
      double(pass.result().bytes()) < kLeastWrittenShare * bytes ||
      request.problem.operations() / device.tensor_rate > kMostProductShare * bytes / device.bytes_per_us)
    return 1;
  return std::max(1, std::min(int(bytes / (kBlockBytes * double(tiling.blocks))), tiling.block_tiles()));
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
  tiling.rounds = rounds_of(tiling, *pass, request);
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
