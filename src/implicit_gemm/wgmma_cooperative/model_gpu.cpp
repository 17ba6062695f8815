// What a tiling costs. The constants are fitted together to timings on an H100, so none alone is a measurement of it.
#include <cmath>

#include "gpu/cost.h"
#include "implicit_gemm/wgmma_cooperative/tiling.h"
#include "implicit_gemm/wgmma_shared/box_model.h"

namespace convprim::wgmma_cooperative {
namespace {

using wgmma_shared::Convolution, wgmma_shared::kSlice, wgmma_shared::misalignment;

// A maximum to which the others add a share, the more the nearer they are.
double soft_maximum(double a, double b, double c = 0, double share = 1) {
  auto fourth = [](double x) { return x * x * x * x; };
  const double largest = std::max({a, b, c});
  return largest + share * (std::sqrt(std::sqrt(fourth(a) + fourth(b) + fourth(c))) - largest);
}

// The share of a step's slices that hold channels.
double depth_of(const Product& pass) {
  const int64_t summed = pass.convolution.group_channels;
  return pass.is_gradient() ? 1 : double(round_up(summed, kSlice)) / double(round_up(summed, kBlock));
}

// The share of the tensors that L2 does not keep from one call to the next. It is half at `cached` times L2's size.
double missed_share(const Request& request, double cached) {
  const double size = request.problem.bytes() / (cached * request.device.l2_bytes);
  return 1 - 1 / (1 + size * size * size * size);
}
double missed_reads(const Request& request) {
  constexpr double kCachedReads = 0.16;
  return missed_share(request, kCachedReads);
}

// How much more slowly TMA loads a step whose lines lie `pitch` elements apart than aligned ones.
double slowness(int64_t pitch) {
  constexpr double kSplitLines = 0.601, kSplitSectors = 2.47;
  return 1 + misalignment(pitch, kSplitLines, 0, kSplitSectors);
}

// The same for x, y or a gradient of theirs, which has so many channels.
double data_slowness(const Product& pass, int64_t channels) {
  constexpr double kShiftedLines = 3.32, kPlaneLines = 1.36, kPlaneSectors = 2.73;
  const Tensor& input = pass.convolution.input;
  if (pass.feed == Feed::kPlanes)
    return 1 + misalignment(input.pixels() * element_bytes(input.type) / 2, kPlaneLines, 0, kPlaneSectors);
  return pass.residues > 1 ? kShiftedLines : slowness(channels);
}

// In which a block's TMA goes through its share of a step's lines.
double tma_cycles(const Product& pass, const Tiling& tiling) {
  constexpr double kTmaBytesPerCycle = 120, kOverhang = 0.46, kWindowLines = 1.3;
  const int64_t summed = pass.convolution.group_channels;
  const double boxes = summed % kSlice == 0 ? 1 : 1 + kOverhang / double(ceil_div(summed, kBlock));
  double rows = std::min(tiling.row_step, pass.rows), columns = std::min(tiling.columns(), pass.columns);
  if (pass.is_gradient()) {
    rows *= data_slowness(pass, pass.rows);
    columns *= data_slowness(pass, pass.columns);
  } else {
    rows *= (pass.feed == Feed::kPlanes ? depth_of(pass) : boxes) * data_slowness(pass, summed);
    columns *= pass.pass == Pass::kForward ? boxes * slowness(summed) : depth_of(pass) * slowness(pass.columns);
  }
  if (pass.feed == Feed::kWindows) (pass.is_gradient() ? columns : rows) *= kWindowLines;
  if (tiling.resident) columns /= tiling.block_tiles();
  return kRowBytes * (rows / tiling.cluster.across + columns / tiling.cluster.down) / kTmaBytesPerCycle;
}

// In which the slower producer issues a step.
double producer_cycles(const Product& pass, const Tiling& tiling) {
  constexpr double kLoopCycles = 148, kBoxCycles = 43.7, kWindowCycles = 91.3;
  const bool has_row_boxes = pass.is_gradient() != (pass.feed == Feed::kPlanes);
  const bool has_column_boxes = !pass.has_k_major_columns() && !tiling.resident;
  const double boxes =
      std::max(has_row_boxes ? double(tiling.consumers) / tiling.cluster.across : 1,
               has_column_boxes ? double(ceil_div(tiling.columns(), kBlock)) / tiling.cluster.down : 1);
  return kLoopCycles + kBoxCycles * boxes + (pass.feed == Feed::kWindows ? kWindowCycles : 0);
}

// A step's part of the latency of a load, where a slot is used again.
double latency_cycles(const Product& pass, const Tiling& tiling, const Request& request) {
  constexpr double kHitCycles = 277, kMissCycles = 715, kSharingCycles = 96.8, kHeldSlots = 2.19;
  if (tiling.block_steps(pass) <= tiling.slots) return 0;
  const int shared_operands = tiling.cluster.across + tiling.cluster.down - 2;
  return (kHitCycles + kMissCycles * missed_reads(request) + kSharingCycles * shared_operands) /
         std::max(tiling.slots - kHeldSlots, 0.5);
}

// Of a step, for a block that has L2 to itself. `busy` is the share of the multiprocessors that have a block.
double step_cycles(const Product& pass, const Tiling& tiling, const Request& request, double busy) {
  constexpr double kProductCycles = 1.75, kOperandCycles = 8.76, kStepOverlap = 1.21, kSharedFilterCycles = 15;
  constexpr double kPowerCycles = 0.256;  // the clock falls as more tensor cores work
  const double products =
      depth_of(pass) * tiling.consumers * ((kProductCycles + kPowerCycles * busy) * tiling.columns() + kOperandCycles);
  return soft_maximum(products, std::max(producer_cycles(pass, tiling), tma_cycles(pass, tiling)),
                      latency_cycles(pass, tiling, request), kStepOverlap) +
         (tiling.cluster.down > 1 && pass.pass == Pass::kForward ? kSharedFilterCycles : 0);
}

// Up to six multiprocessors share a port to L2, through which a line that several ask for at once passes once. This
// gives an operand's cost there for each line. Blocks of nearby indices are the likeliest to meet at a port.
double line_cost(const Product& pass, const Tiling& tiling, bool of_rows) {
  constexpr double kNeighbours = 13, kMostSaving = 0.386;
  const Cluster cluster = tiling.cluster;
  // The digits of a block's index, and whether the operand is the same along each.
  const std::pair<int64_t, bool> digits[] = {{cluster.across, of_rows},      {cluster.down, !of_rows},
                                             {cluster.deep, false},          {tiling.column_clusters, of_rows},
                                             {pass.residues, false},         {pass.result_taps(), true},
                                             {tiling.row_clusters, !of_rows}};
  double distinct = 1, left = kNeighbours;
  for (const auto& [count, is_same] : digits) {
    const double taken = std::min(double(count), left);
    if (is_same) distinct /= taken;
    left /= taken;
  }
  return 1 - kMostSaving * (1 - distinct);
}

// In which a block's step passes that port. Multicast saves little there, since a cluster's blocks may lie at several.
double port_cycles(const Product& pass, const Tiling& tiling) {
  constexpr double kPortBytesPerCycle = 270, kSharedBoth = 0.879, kDeepLoads = 1.19, kSplitBox = 1.13;
  constexpr double kWindowCost = 1.26, kWindowSharing = 0.874, kPlaneCost = 1.19, kShiftedCost = 2.51;
  const Cluster cluster = tiling.cluster;
  auto lines = [](int count, int tile) { return double(count) / ceil_div(count, tile); };
  double rows = pass.is_gradient() ? lines(pass.rows, tiling.row_step) : std::min(tiling.row_step, pass.rows);
  double columns = lines(pass.columns, tiling.columns()) / (tiling.resident ? tiling.block_tiles() : 1);
  if (!pass.has_k_major_columns() && tiling.columns() % kBlock != 0 && pass.columns > tiling.columns())
    columns *= kSplitBox;
  (pass.is_gradient() ? columns : rows) *= pass.feed == Feed::kPlanes ? kPlaneCost
                                           : pass.residues > 1        ? kShiftedCost
                                                                      : 1;
  const bool has_window_rows = pass.feed == Feed::kWindows && !pass.is_gradient();
  if (has_window_rows && cluster.across > 1) rows *= kWindowSharing;
  const int sharers = cluster.across * cluster.down;
  const bool shares_nothing = sharers == 1 && cluster.deep > 1 && !has_window_rows;
  const double share = (sharers > 2      ? kSharedBoth
                        : shares_nothing ? kDeepLoads
                                         : 1) *
                       (pass.feed == Feed::kWindows ? kWindowCost : 1);
  return share * depth_of(pass) * kRowBytes *
         (rows * line_cost(pass, tiling, true) + columns * line_cost(pass, tiling, false)) / kPortBytesPerCycle;
}

// How many phases the card holds at once.
int lanes_of(const Product& pass, const Tiling& tiling, const DeviceFacts& device) {
  return int(std::min<int64_t>(usable_multiprocessors(device, tiling.cluster.size()) / tiling.blocks,
                               pass.convolution.phases));
}

// Between a tile's last product and the next one's first.
double epilogue_cycles(const Product& pass, const Tiling& tiling, const EpilogueKind& epilogue) {
  constexpr double kTileCycles = 533, kColumnCycles = 2.22, kTermCycles = 2.2, kLoopCycles = 22.6, kSmoothCycles = 1.86,
                   kResidualCycles = 15.2;
  constexpr double kOwnStoreCycles = 0.65, kOwnTileCycles = 1100, kClearingCycles = 528;
  const bool loops = epilogue.has_residual || epilogue.is_smooth() || epilogue.mode == ActivationMode::kLeakyRelu;
  const double consumer = (epilogue.is_empty() ? 0 : kTermCycles) + (epilogue.is_smooth() ? kSmoothCycles : 0) +
                          (pass.stores_by_tma() ? 0 : kOwnStoreCycles);
  return kTileCycles + (pass.stores_by_tma() ? 0 : kOwnTileCycles) + (pass.shifts_filter() ? kClearingCycles : 0) +
         tiling.columns() * (kColumnCycles + consumer * tiling.consumers + (loops ? kLoopCycles : 0) +
                             (epilogue.has_residual ? kResidualCycles : 0));
}

// Of a block's part of a tile, with more for rows that split sectors.
double stored_bytes(const Product& pass, const Tiling& tiling) {
  constexpr double kSplitSectors = 0.645, kPlaneLines = 0.0216;
  const int size = tiling.partials(pass) > 1 ? int(sizeof(float)) : element_bytes(pass.result().type);
  const bool by_planes = pass.form() == Form::kPlanes;
  const double sums = double(std::min(tiling.row_step, pass.rows)) * std::min(tiling.columns(), pass.columns);
  const int64_t words = by_planes ? pass.result().pixels() : int64_t(pass.columns) * size / 2;
  return sums * size / tiling.cluster.deep * (1 + misalignment(words, by_planes ? kPlaneLines : 0, 0, kSplitSectors));
}

// In which the card's memory moves the tensors.
double traffic_cycles(const Product& pass, const Tiling& tiling, const Request& request) {
  constexpr double kLastWriteShare = 0.493, kSplitLineShare = 0.04;
  constexpr double kRereadShare = 0.152;  // of an operand that several clusters read, and so both halves of L2 hold
  constexpr double kSplitSectorShare = 0.216;  // of rows whose tiles meet within a sector
  constexpr double kReadCost = 0.937, kWriteCost = 1.04, kCachedWrites = 0.554;
  constexpr double kRaggedReadBytes = 14.4, kRaggedWriteBytes = 325;  // for each row, whose ends other blocks move too
  const Convolution& convolution = pass.convolution;
  auto ragged_rows = [&](const Tensor& tensor) {
    return pass.residues > 1 && tensor.dims[kC] % kSlice != 0 ? double(tensor.dims[kN] * tensor.pixels()) : 0;
  };
  auto read = [&](const Tensor& tensor, double readers) {
    return (double(tensor.bytes()) + kRaggedReadBytes * ragged_rows(tensor)) * (1 + kRereadShare * (1 - 1 / readers));
  };
  const double written = double(pass.result().bytes()), tiles = tiling.block_tiles();
  const double reads = read(pass.is_gradient() ? convolution.output : convolution.input,
                            double(tiling.column_clusters * pass.result_taps())) +
                       read(pass.is_gradient() ? convolution.input : convolution.filter, tiling.row_clusters) +
                       (request.epilogue.has_residual ? written : 0) + kRaggedWriteBytes * ragged_rows(pass.result());
  const int row_parts = pass.has_pixel_rows() ? tiling.column_clusters * tiling.cluster.across : 1;
  const double writes = written * (tiles - 1 + kLastWriteShare) / tiles *
                        (1 + misalignment(pass.columns, 0, 0, kSplitSectorShare) * (1 - 1.0 / row_parts));
  const double share = 1 + (pass.feed == Feed::kPlanes ? kSplitLineShare * (data_slowness(pass, 0) - 1) : 0);
  return memory_cycles(request.device, share * (kReadCost * missed_reads(request) * reads +
                                                kWriteCost * missed_share(request, kCachedWrites) * writes));
}

// Of the kernel that adds the partial results, if there are any.
double adding_microseconds(const Product& pass, const Tiling& tiling, const DeviceFacts& device) {
  constexpr double kSumMicroseconds = 0.549, kHalvingMicroseconds = 0.102, kResultShare = 0.943, kPartialShare = 0.651;
  const double partials = tiling.partials(pass), bytes = double(partial_sums_bytes(pass.result(), 1));
  if (partials == 1) return 0;
  return kSumMicroseconds + kHalvingMicroseconds * std::log2(partials) +
         (kPartialShare * partials + kResultShare) * bytes / device.bytes_per_us;
}

}  // namespace

double shifting_microseconds(const Product& pass, const DeviceFacts& device) {
  constexpr double kShiftMicroseconds = 1, kShiftShare = 1.38;
  return kShiftMicroseconds + kShiftShare * double(pass.w.bytes()) / device.bytes_per_us;
}

// The slowest block, the busiest port and the card's memory each set a limit.
double estimate(const Product& pass, const Tiling& tiling, const Request& request) {
  constexpr double kStartMicroseconds = 0.899, kClusterMicroseconds = 0.0542, kSlotMicroseconds = 0.0334;
  constexpr double kSetUpMicroseconds = 0.0515;  // of a block that starts only when the one before it has ended
  constexpr double kFirstLineCycles = 2.35, kFirstMissCycles = 2710, kWindowMissCycles = 1090, kSumCycles = 0.0266,
                   kSendBytesPerCycle = 12.5;
  constexpr double kStoreBytesPerCycle = 77.4, kPortStoreBytesPerCycle = 183, kLastStore = 1.16, kStoreOverlap = 0.781;
  constexpr double kRestartShare = 1.06, kCrowding = 0.676;
  constexpr double kOneBatch = 0.125;  // the share of its store for which a warp with one batch waits
  constexpr int kPortBlocks = 6;
  const DeviceFacts& device = request.device;
  const Cluster cluster = tiling.cluster;
  const int lane_count = lanes_of(pass, tiling, device), tiles = tiling.block_tiles();
  const double busy = double(tiling.blocks * lane_count) / device.multiprocessors;
  const double crowd = kPortBlocks * std::pow(busy, kCrowding);
  const double waves = double(tiling.row_tiles) / (tiling.row_clusters * cluster.down);
  const double step = step_cycles(pass, tiling, request, busy), port_step = crowd * port_cycles(pass, tiling);
  const double epilogue = epilogue_cycles(pass, tiling, tiling.partials(pass) > 1 ? EpilogueKind() : request.epilogue);
  const double stored = stored_bytes(pass, tiling), port_store = crowd * stored / kPortStoreBytesPerCycle;
  const double store = stored / kStoreBytesPerCycle + port_store, sums = tiling.consumers * kBlock * tiling.columns();
  const double sent = sums * sizeof(float) * (cluster.deep - 1) / cluster.deep;
  const double ends = kFirstLineCycles * (tiling.row_step + tiling.columns()) + kSumCycles * sums +
                      sent / kSendBytesPerCycle + epilogue + kLastStore * store;
  const double between = epilogue + (tiling.batches == 1 ? kOneBatch * store : 0);
  double lanes[kMostPhases] = {};  // each phase follows on the one that ends first
  double* const end = lanes + lane_count;
  for (const Phase& phase : pass.phases) {
    const int steps = ceil_div(phase.steps, tiling.splits());
    double& lane = *std::min_element(lanes, end);
    lane += (lane > 0 ? kRestartShare * ends : 0) +
            soft_maximum(steps * step + (tiles - 1) * std::max(steps * step + between, store),
                         waves * steps * port_step + (waves - 1) * kStoreOverlap * port_store);
  }
  const double body = soft_maximum(*std::max_element(lanes, end), traffic_cycles(pass, tiling, request));
  const double first_misses =
      (pass.feed == Feed::kWindows ? kWindowMissCycles : kFirstMissCycles) * missed_reads(request);
  const bool waits_for_room = tiling.partials(pass) == 1 && tiling.shared_bytes(pass) > half_shared_bytes(device);
  return kStartMicroseconds + kSlotMicroseconds * tiling.slots + (cluster.size() > 1 ? kClusterMicroseconds : 0) +
         (waits_for_room ? kSetUpMicroseconds : 0) + (first_misses + body + ends) / device.cycles_per_us +
         adding_microseconds(pass, tiling, device);
}

}  // namespace convprim::wgmma_cooperative
