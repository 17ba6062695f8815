// What a tiling costs. The constants are fitted together to timings on an H100, so none alone is a measurement of it.
#include <cmath>

#include "gpu/cost.h"
#include "implicit_gemm/wgmma_cooperative/tiling.h"
#include "implicit_gemm/wgmma_shared/box_model.h"

namespace convprim::wgmma_cooperative {
namespace {

using wgmma_shared::Convolution, wgmma_shared::kSlice, wgmma_shared::misalignment;

// A maximum to which the others add a share, the more the nearer they are.
double soft_maximum(double share, double a, double b, double c = 0) {
  auto fourth = [](double x) { return x * x * x * x; };
  const double largest = std::max({a, b, c});
  return largest + share * (std::sqrt(std::sqrt(fourth(a) + fourth(b) + fourth(c))) - largest);
}

// How much more slowly TMA loads boxes of so many channels than whole, aligned ones.
double slowness(int64_t channels, int grain) {
  constexpr double kLeastBox = 0.737, kOverhang = 0.887, kSplitLines = 0.109, kUnalignedRows = 0.143,
                   kSplitSectors = 0.457;
  return wgmma_shared::box_share(channels, grain, kLeastBox, kOverhang) *
         (1 + misalignment(channels, kSplitLines, kUnalignedRows, kSplitSectors));
}

// The same for boxes of planes.
double plane_slowness(const Tensor& tensor) {
  constexpr double kAligned = 1.03, kSplitLines = 0.272, kSplitSectors = 0.488;
  return kAligned + misalignment(tensor.pixels() * element_bytes(tensor.type) / 2, kSplitLines, 0, kSplitSectors);
}

// The share of a step's slices that hold channels.
double depth_of(const Product& pass) {
  const int64_t summed = pass.convolution.group_channels;
  return pass.is_gradient() ? 1 : double(round_up(summed, kSlice)) / double(round_up(summed, kBlock));
}

// In which a block loads one step.
double load_cycles(const Product& pass, const Tiling& tiling, double busy) {
  constexpr double kOverhangCost = 0.488, kWindowCost = 1.08, kCardBytesPerCycle = 58, kIssuedBytesPerCycle = 94.1;
  constexpr double kSharedRows = 0.758, kSharedColumns = 0.877, kSharedBoth = 0.716, kLoadOverlap = 4.44;
  const Cluster cluster = tiling.cluster;
  auto lines = [](int count, int tile) {
    return count <= tile ? count : tile + kOverhangCost * (round_up(count, tile) - count);
  };
  const double depth = depth_of(pass), summed = slowness(pass.convolution.group_channels, kSlice);
  const double image = pass.feed == Feed::kWindows  ? kWindowCost
                       : pass.feed == Feed::kPlanes ? plane_slowness(pass.convolution.input)
                                                    : 1;
  double rows = std::min(tiling.row_step, pass.rows) * image * (pass.feed == Feed::kPlanes ? depth : summed);
  double columns = lines(pass.columns, tiling.columns()) / (tiling.resident ? tiling.block_tiles() : 1);
  if (!pass.is_gradient()) {
    columns *= pass.pass == Pass::kForward ? summed : depth * slowness(pass.columns, kOctet);
  } else {
    rows = lines(pass.rows, tiling.row_step) * (pass.feed == Feed::kPlanes ? image : slowness(pass.rows, kOctet));
    columns *= image * (pass.feed == Feed::kPlanes ? 1 : slowness(pass.columns, kOctet));
  }
  const double from_l2 =
      (rows * (cluster.across > 1 ? kSharedRows : 1) + columns * (cluster.down > 1 ? kSharedColumns : 1)) *
      (cluster.across * cluster.down > 2 ? kSharedBoth : 1);
  const double issued = rows / cluster.across + columns / cluster.down;
  return kRowBytes * soft_maximum(kLoadOverlap, from_l2 * busy / kCardBytesPerCycle, issued / kIssuedBytesPerCycle);
}

// What a step takes however little it holds: the producers' instructions, or the latency of a lap of the ring.
double least_cycles(const Product& pass, const Tiling& tiling) {
  constexpr double kLatencyCycles = 1630, kLoopCycles = 127, kBoxCycles = 62.6, kWindowCycles = 61.4;
  const bool has_row_boxes = pass.is_gradient() != (pass.feed == Feed::kPlanes);
  const bool has_column_boxes = !pass.has_k_major_columns() && !tiling.resident;
  const double boxes =
      std::max(has_row_boxes ? double(tiling.consumers) / tiling.cluster.across : 1,
               has_column_boxes ? double(ceil_div(tiling.columns(), kBlock)) / tiling.cluster.down : 1);
  const bool laps = int64_t(tiling.block_tiles()) * ceil_div(pass.steps, tiling.splits()) > tiling.slots;
  return std::max(kLoopCycles + kBoxCycles * boxes + (pass.feed == Feed::kWindows ? kWindowCycles : 0),
                  laps ? kLatencyCycles / (tiling.slots - 1) : 0);
}

double step_cycles(const Product& pass, const Tiling& tiling, const DeviceFacts& device) {
  constexpr double kProductCycles = 1.2, kOperandCycles = 16.2, kIdleRows = 0.964, kSharingCycles = 36.2,
                   kStepOverlap = 1.16;
  constexpr double kSplitBox = 1.11;
  constexpr double kPowerCycles = 1.06;  // the clock falls as more tensor cores work
  const double rows = std::min(tiling.row_step, pass.rows),
               busy = double(tiling.blocks * tiling.lanes) / device.multiprocessors;
  const double products = depth_of(pass) * (rows + kIdleRows * (tiling.consumers * kBlock - rows)) / kBlock *
                          ((kProductCycles + kPowerCycles * busy) * tiling.columns() + kOperandCycles);
  const bool splits_box = !pass.has_k_major_columns() && tiling.columns() % kBlock != 0;
  return soft_maximum(kStepOverlap, products * (splits_box ? kSplitBox : 1), load_cycles(pass, tiling, busy),
                      least_cycles(pass, tiling)) +
         (tiling.cluster.across * tiling.cluster.down > 1 ? kSharingCycles : 0);
}

// Between a tile's last product and the next one's first.
double epilogue_cycles(const Tiling& tiling, const EpilogueKind& epilogue) {
  constexpr double kTileCycles = 459, kColumnCycles = 2.1, kTermCycles = 2.2, kLoopCycles = 22.6, kSmoothCycles = 1.86,
                   kResidualCycles = 15.2;
  const bool loops = epilogue.has_residual || epilogue.is_smooth() || epilogue.mode == ActivationMode::kLeakyRelu;
  const double consumer = (epilogue.is_empty() ? 0 : kTermCycles) + (epilogue.is_smooth() ? kSmoothCycles : 0);
  return kTileCycles + tiling.columns() * (kColumnCycles + consumer * tiling.consumers + (loops ? kLoopCycles : 0) +
                                           (epilogue.has_residual ? kResidualCycles : 0));
}

// In which a block writes one tile to L2.
double store_cycles(const Product& pass, const Tiling& tiling) {
  constexpr double kStoreBytesPerCycle = 33.9, kNarrowBoxes = 1.04, kSplitLines = 0.0879, kSplitSectors = 0.568;
  constexpr double kOwnStores = 1.3;
  const int size = tiling.partials(pass) > 1 ? int(sizeof(float)) : element_bytes(pass.result().type);
  const bool by_planes = pass.form() == Form::kPlanes;
  const double sums = double(std::min(tiling.row_step, pass.rows)) * std::min(tiling.columns(), pass.columns);
  const int64_t words = by_planes ? pass.result().pixels() : int64_t(pass.columns) * size / 2;
  return sums * size / tiling.cluster.deep / kStoreBytesPerCycle *
         (by_planes || size > 2 || tiling.columns() % kBlock == 0 ? 1 : kNarrowBoxes) *
         (pass.stores_by_tma() ? 1 : kOwnStores) * (1 + misalignment(words, kSplitLines, 0, kSplitSectors));
}

// In which the card's memory moves the tensors.
double traffic_cycles(const Product& pass, const Tiling& tiling, const Request& request) {
  constexpr double kReadShare = 1.03, kWriteShare = 1.07, kLastWriteShare = 0.616, kSplitLineShare = 0.117;
  constexpr double kRereadShare = 0.202;  // of an operand that several clusters read, and so both halves of L2 hold
  constexpr double kCachedReadBytes = 0.0749, kCachedWriteBytes = 0.195;  // as shares of L2
  const Convolution& convolution = pass.convolution;
  auto missed = [size = request.problem.bytes() / request.device.l2_bytes](double cached) {
    return 1 - 1 / (1 + size * size * size / (cached * cached * cached));
  };
  auto read = [](const Tensor& tensor, double readers) {
    return double(tensor.bytes()) * (kReadShare + kRereadShare * (1 - 1 / readers));
  };
  const double written = double(pass.result().bytes()), tiles = tiling.block_tiles();
  const double reads = read(pass.is_gradient() ? convolution.output : convolution.input,
                            double(tiling.column_clusters * pass.result_taps())) +
                       read(pass.is_gradient() ? convolution.input : convolution.filter, tiling.row_clusters) +
                       (request.epilogue.has_residual ? written : 0);
  const double writes = written * (kWriteShare * (tiles - 1) + kLastWriteShare) / tiles;
  const double share = 1 + (pass.feed == Feed::kPlanes ? kSplitLineShare * (plane_slowness(convolution.input) - 1) : 0);
  return memory_cycles(request.device, share * (missed(kCachedReadBytes) * reads + missed(kCachedWriteBytes) * writes));
}

}  // namespace

double shifting_microseconds(const Product& pass, const DeviceFacts& device) {
  constexpr double kShiftMicroseconds = 1.7, kShiftShare = 2;
  return kShiftMicroseconds + kShiftShare * double(pass.w.bytes()) / device.bytes_per_us;
}

double estimate(const Product& pass, const Tiling& tiling, const Request& request) {
  constexpr double kStartMicroseconds = 0.997, kClusterMicroseconds = 0.057, kSlotMicroseconds = 0.0351;
  constexpr double kSendBytesPerCycle = 10.6, kLastStore = 1.8, kFirstLineCycles = 2.68;
  constexpr double kStoreOverlap = 1.65, kMemoryOverlap = 1.09, kLastWave = 0.667, kRestartCycles = 2000;
  constexpr double kSumMicroseconds = 0.97, kPartialShare = 0.771;
  const DeviceFacts& device = request.device;
  const Cluster cluster = tiling.cluster;
  // The blocks with a tile less give way to the others.
  const double waves = double(tiling.row_tiles) / (tiling.row_clusters * cluster.down);
  const double tiles = waves + kLastWave * (tiling.block_tiles() - waves);
  const double step = step_cycles(pass, tiling, device);
  const double epilogue = epilogue_cycles(tiling, tiling.partials(pass) > 1 ? EpilogueKind() : request.epilogue);
  const double store = store_cycles(pass, tiling);
  const double sent = tiling.consumers * 4.0 * sums_bytes(tiling.columns()) * (cluster.deep - 1) / cluster.deep;
  const double ends = kFirstLineCycles * (tiling.row_step + tiling.columns()) + sent / kSendBytesPerCycle + epilogue +
                      kLastStore * store;
  double lanes[kMostPhases] = {};
  for (const Phase& phase : pass.phases) {
    const double steps = ceil_div(phase.steps, tiling.splits()) * step;
    double& lane = *std::min_element(lanes, lanes + tiling.lanes);
    if (lane > 0) lane += ends + kRestartCycles;
    lane += steps + (tiles - 1) * soft_maximum(kStoreOverlap, steps + epilogue, store);
  }
  const double body = soft_maximum(kMemoryOverlap, *std::max_element(lanes, lanes + tiling.lanes),
                                   traffic_cycles(pass, tiling, request));
  const double partials = double(tiling.partial_bytes(pass));
  return kStartMicroseconds + kSlotMicroseconds * tiling.slots + (cluster.size() > 1 ? kClusterMicroseconds : 0) +
         (body + ends) / device.cycles_per_us +
         (partials > 0 ? kSumMicroseconds + kPartialShare * partials / device.bytes_per_us : 0);
}

}  // namespace convprim::wgmma_cooperative
