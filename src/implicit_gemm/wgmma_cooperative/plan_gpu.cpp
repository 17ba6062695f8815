// implicit_gemm.hopper_cooperative: its tiles, its clusters and its shared memory.
#include <memory>

#include "core/error.h"
#include "gpu/cost.h"
#include "implicit_gemm/wgmma_cooperative/tiling.h"

namespace convprim::wgmma_cooperative {
namespace {

constexpr int kLeastSlots = 3, kWantedSlots = 4;
constexpr int kLeastSplitSteps = 2;
// Tensor cores round toward zero, so a long sum of terms of one sign would fall short.
constexpr int kMostChainSteps = 1024;
constexpr Cluster kClusters[] = {{1, 1, 1}, {1, 2, 1}, {2, 1, 1}, {2, 2, 1}, {1, 1, 2}, {1, 1, 3},
                                 {1, 2, 3}, {2, 1, 3}, {1, 1, 4}, {1, 2, 4}, {2, 1, 4}};

// Whether TMA can move boxes of a tensor's planes.
bool has_plane_vectors(const Tensor& tensor, int alignment) {
  const int64_t* strides = tensor.strides;
  const int64_t bytes = (strides[kN] | strides[kC] | tensor.pixels()) * element_bytes(tensor.type) | alignment;
  return tensor.pixel_stride() == 1 && tensor.is_flat_from(kD) && bytes % kVectorBytes == 0 &&
         (strides[kC] > 0 || tensor.dims[kC] == 1) && (strides[kN] > 0 || tensor.dims[kN] == 1);
}

// Shares out the rows among the clusters that the card holds. False if the tile or the cluster would be half idle.
bool cut_rows(Tiling& tiling, const Product& pass, const DeviceFacts& device) {
  const Cluster cluster = tiling.cluster;
  const int column_tiles = ceil_div(pass.columns, tiling.columns()), tile_rows = tiling.consumers * kBlock;
  if (column_tiles % cluster.across != 0) return false;
  tiling.column_clusters = column_tiles / cluster.across;
  const int64_t row_of_clusters = tiling.column_clusters * pass.result_taps() * tiling.results;
  const int room = int(usable_multiprocessors(device, cluster.size()) / cluster.size() / row_of_clusters);
  const int least = ceil_div(pass.rows, tile_rows * cluster.down), waves = ceil_div(least, std::max(room, 1));
  if (room == 0 || (waves > 1 && tiling.splits() > 1)) return false;
  // Other rows than channels-last pixels come in boxes of 64.
  tiling.row_step = pass.form() != Form::kPixels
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
  return (tiling.splits() == 1 || pass.steps >= kLeastSplitSteps * tiling.splits()) && cut_rows(tiling, pass, device) &&
         fit_shared_memory(tiling, pass, device);
}

// Each cluster that is offered costs time to plan, so this leaves out those that never won.
bool suits(const Product& pass, Cluster cluster, const Request& request) {
  constexpr int kLeastDataSteps = 16;  // of a split
  constexpr double kMostWindowMicroseconds = 14;
  if (!pass.is_gradient() && cluster.across * cluster.down > 2) return false;
  if (!pass.is_gradient() && cluster.deep > 1)
    return pass.form() == Form::kPixels && pass.steps >= kLeastDataSteps * cluster.deep;
  // A longer layer gains more from a patch that serves all its taps.
  return request.problem.taps() == 1 ||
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
    split.results = int(splits_that_fill(request, tiling.blocks / tiling.results,
                                         usable_multiprocessors(request.device, cluster.size()), pass->steps,
                                         int64_t(kLeastSplitSteps) * cluster.deep));
    if (split.results > tiling.results && complete(split, *pass, request.device)) {
      if (const double time = estimate(*pass, split, request); time < microseconds) {
        microseconds = time;
        tiling = split;
      }
    }
  }
  if (microseconds > request.microseconds_to_beat) return;
  plans.push_back({text(tiling.consumers * kBlock, "x", tiling.columns(), "_", cluster.down, "x", cluster.across, "x",
                        cluster.deep),
                   microseconds, tiling.partial_bytes(*pass), least_bytes,
                   [pass, tiling](const Buffers& buffers, Context& context) { run(*pass, tiling, buffers, context); }});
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
  if (const Refusal refusal = wgmma_shared::refuse_as_matrices(request)) return refusal;
  const auto pass = std::make_shared<const Product>(request);
  if (pass->refusal != nullptr) return pass->refusal;
  if (is_tiny_forward(request)) return "leaves tiny forward passes to other kernels";
  for (int width = 0; width < int(std::size(kWidths)); ++width) {
    if (round_up(pass->columns, kWidths[width]) > kMostPadding * round_up(pass->columns, kWidths[0])) continue;
    for (int consumers = kWidths[width] > 2 * kBlock ? 2 : 1; consumers <= most_consumers(kWidths[width]); ++consumers)
      for (const Cluster cluster : kClusters) offer(pass, {width, consumers, cluster}, request, plans);
  }
  return nullptr;
}

const Registration kSolver({"implicit_gemm.hopper_cooperative", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kHopper | kNoDouble | kNoFloatMath | kNoStrictMath | kShortOffsets});

}  // namespace

Product::Product(const Request& request)
    : MatrixPass(request), discards(pays_to_discard(request.problem, request.device)) {
  constexpr int64_t kMostBoxes = (1 << 30) / kBlock;
  const Problem& problem = request.problem;
  const Alignment& alignment = request.alignment;
  const Tensor& w = problem.w;
  const int size = element_bytes(problem.type());
  if (problem.is_pointwise() && has_plane_vectors(problem.x, alignment.x) &&
      has_plane_vectors(problem.y, alignment.y)) {
    feed = Feed::kPlanes;
    image_boxes = int(ceil_div(problem.x.pixels() * size, kRowBytes));
    const int64_t boxes = problem.batch() * image_boxes;
    if (is_gradient()) steps = int(boxes);
    if (!is_gradient()) rows = int(boxes * kBlock);
    const bool suits_w = w.has_runs(kC, kVectorBytes / element_bytes(w.type)) && alignment.w == kVectorBytes &&
                         (w.strides[kN] > 0 || w.dims[kN] == 1);
    refusal = !suits_w             ? "needs the filter's channels in aligned vectors"
              : boxes > kMostBoxes ? "needs larger planes for so many images"
                                   : nullptr;
  } else {
    if (problem.is_pointwise() && wgmma_shared::has_flat_batch(convolution.input)) feed = Feed::kFlat;
    refusal = tap_stride < 0 ? "cannot take a flipped filter"
                             : check_tensors(request, kVectorBytes / element_bytes(result().type));
  }
  if (size > 2 && (feed != Feed::kPlanes || !is_gradient()))
    refusal = "takes floats only in backward-filter of a 1x1 layer with aligned planes";
}

}  // namespace convprim::wgmma_cooperative
