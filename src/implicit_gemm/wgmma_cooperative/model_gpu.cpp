// What a tiling costs. The constants are fitted together to timings on an H100, so none alone is a measurement of it.
#include <cmath>

#include "gpu/cost.h"
#include "implicit_gemm/wgmma_cooperative/tiling.h"
#include "implicit_gemm/wgmma_shared/box_model.h"

namespace convprim::wgmma_cooperative {
namespace {

using wgmma_shared::kSlice;

// A maximum to which the others add a share, the more the nearer they are.
double soft_maximum(double share, double a, double b, double c = 0) {
  auto fourth = [](double x) { return x * x * x * x; };
  const double largest = std::max({a, b, c});
  return largest + share * (std::sqrt(std::sqrt(fourth(a) + fourth(b) + fourth(c))) - largest);
}

// How much more slowly TMA moves boxes from lines of so many 16-bit words than whole, aligned ones.
double slowness(int64_t words, int grain) {
  constexpr double kLeastBox = 0.605, kOverhang = 0.659, kSplitLines = 0.209, kUnalignedRows = 0.212,
                   kSplitSectors = 0.414;
  return wgmma_shared::box_share(words, grain, kLeastBox, kOverhang) *
         (1 + wgmma_shared::misalignment(words, kSplitLines, kUnalignedRows, kSplitSectors));
}

// What the boxes of planes cost, whose last is never short.
double plane_slowness(const Product& pass) {
  constexpr double kPlanes = 1.19, kSplitLines = 0.29, kUnalignedRows = 0.00394, kSplitSectors = 0.501,
                   kOverhang = 0.056;
  const Tensor& input = pass.convolution.input;
  const int64_t words = input.pixels() * element_bytes(input.type) / 2;
  return kPlanes + wgmma_shared::misalignment(words, kSplitLines, kUnalignedRows, kSplitSectors) +
         (words % kBlock == 0 ? 0 : kOverhang / pass.image_boxes);
}

// The bytes of a step's two operands, or as many as would load in the same time.
struct StepBytes {
  double rows, columns;
};

StepBytes step_bytes(const Product& pass, const Tiling& tiling, double depth) {
  constexpr double kOverhangCost = 0.228, kWindowCost = 1.06;
  auto lines = [](int count, int tile) {
    return count <= tile ? count : tile + kOverhangCost * (round_up(count, tile) - count);
  };
  const double rows = lines(pass.rows, tiling.row_step), columns = lines(pass.columns, tiling.columns());
  const double summed = slowness(pass.convolution.group_channels, kSlice);
  const double image = pass.feed == Feed::kWindows ? kWindowCost : 1;
  StepBytes bytes{std::min(tiling.row_step, pass.rows) * summed * image,
                  columns * (pass.pass == Pass::kForward ? summed : depth * slowness(pass.columns, kOctet))};
  if (pass.form() == Form::kPlanes) bytes.rows = tiling.row_step * depth * plane_slowness(pass);
  if (pass.is_gradient()) {
    bytes = pass.feed == Feed::kPlanes ? StepBytes{rows * plane_slowness(pass), columns * plane_slowness(pass)}
                                       : StepBytes{rows * slowness(pass.rows, kOctet), bytes.columns * image};
  }
  return {bytes.rows * kRowBytes, bytes.columns * kRowBytes / (tiling.resident ? tiling.block_tiles() : 1)};
}

double step_cycles(const Product& pass, const Tiling& tiling, const DeviceFacts& device) {
  constexpr double kProductCycles = 1.48, kOperandCycles = 0.209, kLoneConsumer = 0.978, kIdleRows = 0.879,
                   kCardPower = 0.942;
  constexpr double kBytesPerCycle = 126, kCardBytesPerCycle = 46.6, kSharedRows = 0.618, kSharedColumns = 0.573;
  constexpr double kLatencyCycles = 1840, kLeastCycles = 133, kBoxCycles = 95.1, kWindowCycles = 52.5,
                   kSharingCycles = 20.7;
  constexpr double kIssuedBytesPerCycle = 110, kWindowIssue = 1.6, kLoadOverlap = 2.69, kStepOverlap = 0.94,
                   kShortStep = 0.0748;
  const Cluster cluster = tiling.cluster;
  const int width = tiling.columns(), tile_rows = tiling.consumers * kBlock;
  const int64_t summed = pass.convolution.group_channels;
  const double depth = pass.is_gradient() ? 1 : double(round_up(summed, kSlice)) / double(round_up(summed, kBlock));
  const double rows = std::min(tiling.row_step, pass.rows), busy = double(tiling.blocks) / device.multiprocessors;
  // The clock falls as more tensor cores work.
  const double products = (depth + kShortStep * (1 - depth)) * (rows + kIdleRows * (tile_rows - rows)) / kBlock *
                          ((kProductCycles + kCardPower * busy) * width + kOperandCycles * kBlock) *
                          (tiling.consumers == 1 ? kLoneConsumer : 1);

  const StepBytes bytes = step_bytes(pass, tiling, depth);
  const double from_l2 =
      bytes.rows * (cluster.across > 1 ? kSharedRows : 1) + bytes.columns * (cluster.down > 1 ? kSharedColumns : 1);
  const double window = pass.feed == Feed::kWindows ? kWindowIssue : 1;
  const double issued = bytes.rows / cluster.across * (pass.is_gradient() ? 1 : window) +
                        bytes.columns / cluster.down * (pass.is_gradient() ? window : 1);
  const double loads = soft_maximum(kLoadOverlap, (bytes.rows + bytes.columns) / kBytesPerCycle,
                                    from_l2 * busy / kCardBytesPerCycle, issued / kIssuedBytesPerCycle);
  const bool has_row_boxes = pass.form() == Form::kPlanes || (pass.is_gradient() && pass.feed != Feed::kPlanes);
  const double boxes =
      std::max(has_row_boxes ? double(tiling.consumers) / cluster.across : 1,
               pass.has_k_major_columns() || tiling.resident ? 1 : double(ceil_div(width, kBlock)) / cluster.down);
  const bool laps = int64_t(tiling.block_tiles()) * ceil_div(pass.steps, tiling.splits()) > tiling.slots;
  const double latency = std::max(kLeastCycles + kBoxCycles * boxes + (pass.feed == Feed::kWindows ? kWindowCycles : 0),
                                  laps ? kLatencyCycles / (tiling.slots - 1) : 0);
  return soft_maximum(kStepOverlap, products, loads, latency) +
         (cluster.across * cluster.down > 1 ? kSharingCycles : 0);
}

// Between a tile's last product and the next one's first.
double epilogue_cycles(const Product& pass, const Tiling& tiling, const EpilogueKind& epilogue) {
  constexpr double kTileCycles = 394, kColumnCycles = 2.46, kConsumerCycles = 0.0301, kPlaneCycles = 0.123;
  constexpr double kPartialCycles = 6, kTermCycles = 1.93, kLoopCycles = 15.6, kSmoothCycles = 4.17,
                   kResidualCycles = 21.3;
  const bool loops = epilogue.has_residual || epilogue.is_smooth() || epilogue.mode == ActivationMode::kLeakyRelu;
  const double consumer =
      kConsumerCycles + (epilogue.is_empty() ? 0 : kTermCycles) + (epilogue.is_smooth() ? kSmoothCycles : 0);
  return kTileCycles + tiling.columns() * (kColumnCycles + consumer * tiling.consumers +
                                           (loops                ? kLoopCycles
                                            : tiling.results > 1 ? kPartialCycles
                                                                 : 0) +
                                           (pass.form() == Form::kPlanes ? kPlaneCycles : 0) +
                                           (epilogue.has_residual ? kResidualCycles : 0));
}

// In which a block writes one tile to L2.
double store_cycles(const Product& pass, const Tiling& tiling) {
  constexpr double kStoreBytesPerCycle = 30.5, kNarrowBoxes = 1.06, kSplitLines = 0.0268, kUnalignedRows = 0.0256,
                   kSplitSectors = 0.497;
  const int size = tiling.results > 1 ? int(sizeof(float)) : element_bytes(pass.result().type);
  const bool by_planes = pass.form() == Form::kPlanes;
  const int64_t words = by_planes ? pass.result().pixels() : pass.columns * size / 2;
  return double(std::min(tiling.row_step, pass.rows)) * std::min(tiling.columns(), pass.columns) * size /
         tiling.cluster.deep / kStoreBytesPerCycle *
         (by_planes || size > 2 || tiling.columns() % kBlock == 0 ? 1 : kNarrowBoxes) *
         (1 + wgmma_shared::misalignment(words, kSplitLines, kUnalignedRows, kSplitSectors));
}

// In which the card's memory moves what the last stores do not.
double traffic_cycles(const Product& pass, const Tiling& tiling, const Request& request) {
  constexpr double kReadShare = 0.988, kWriteShare = 1.09, kLastWriteShare = 0.587, kRereadShare = 0.0467,
                   kPlaneShare = 0.00352;
  constexpr double kSplitLineShare = 0.021, kDeepRingShare = 0.00598;
  // Tensors that fit into L2 several times over are found there.
  constexpr double kCachedReadBytes = 0.0674, kCachedWriteBytes = 0.203;
  const Problem& problem = request.problem;
  auto missed = [&](double bytes) {
    const double size = problem.bytes() / (bytes * request.device.l2_bytes);
    return 1 - 1 / (1 + size * size * size);
  };
  const double written = double(pass.result().bytes()), tiles = tiling.block_tiles();
  const double read = double(pass.convolution.input.bytes() +
                             (pass.is_gradient() ? pass.convolution.output : pass.convolution.filter).bytes());
  const double reads = read * (kReadShare + (tiling.column_clusters > 1 ? kRereadShare : 0)) +
                       (request.epilogue.has_residual ? written : 0);
  const double writes = written * (kWriteShare * (tiles - 1) + kLastWriteShare) / tiles;
  const double share = 1 + kDeepRingShare * tiling.slots * tiling.row_bytes() / request.device.shared_bytes +
                       (pass.feed == Feed::kPlanes ? kPlaneShare + kSplitLineShare * (plane_slowness(pass) - 1) : 0);
  return memory_cycles(request.device, share * (missed(kCachedReadBytes) * reads + missed(kCachedWriteBytes) * writes));
}

}  // namespace

double estimate(const Product& pass, const Tiling& tiling, const Request& request) {
  constexpr double kStartMicroseconds = 1.35, kClusterMicroseconds = 0.114, kAddMicroseconds = 0.0445,
                   kSlotMicroseconds = 0.018;
  constexpr double kSendBytesPerCycle = 9.75, kLastStore = 1.6, kFirstLoad = 0.00939, kBlockBytesPerCycle = 150;
  constexpr double kStoreOverlap = 1, kMemoryOverlap = 1.16, kLastWave = 0.503, kEndsHidden = 0.00331;
  constexpr double kSumMicroseconds = 0.976, kPartialShare = 0.509, kResultMicroseconds = 0.0137;
  const DeviceFacts& device = request.device;
  const Cluster cluster = tiling.cluster;
  // The blocks with a tile less give way to the others.
  const double waves = double(tiling.row_tiles) / (tiling.row_clusters * cluster.down);
  const double tiles = waves + kLastWave * (tiling.block_tiles() - waves);
  const double steps = ceil_div(pass.steps, tiling.splits()) * step_cycles(pass, tiling, device);
  const double epilogue = epilogue_cycles(pass, tiling, tiling.results > 1 ? EpilogueKind() : request.epilogue);
  const double store = store_cycles(pass, tiling), traffic = traffic_cycles(pass, tiling, request);
  const double cycles = steps + (tiles - 1) * soft_maximum(kStoreOverlap, steps + epilogue, store);
  const double own_traffic = traffic * device.bytes_per_us / device.cycles_per_us / kBlockBytesPerCycle * tiles /
                             (double(tiling.blocks) * waves);
  const double body = soft_maximum(kMemoryOverlap, cycles, traffic, own_traffic);

  const double sent = tiling.consumers * 4.0 * sums_bytes(tiling.columns()) * (cluster.deep - 1) / cluster.deep;
  const double ends = (1 - kEndsHidden * traffic / body) *
                      (epilogue + kLastStore * store + kFirstLoad * (tiling.row_step + tiling.columns()) * kRowBytes);
  const double sum = tiling.results == 1 ? 0
                                         : kSumMicroseconds + kResultMicroseconds * tiling.results +
                                               kPartialShare * double(tiling.split(pass).bytes()) / device.bytes_per_us;
  return kStartMicroseconds + kSlotMicroseconds * tiling.slots + (cluster.size() > 1 ? kClusterMicroseconds : 0) +
         (cluster.deep > 1 ? kAddMicroseconds : 0) + (body + ends + sent / kSendBytesPerCycle) / device.cycles_per_us +
         sum;
}

}  // namespace convprim::wgmma_cooperative
