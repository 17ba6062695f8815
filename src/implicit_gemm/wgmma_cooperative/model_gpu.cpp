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
  constexpr double kLeastBox = 0.665, kOverhang = 0.742, kSplitLines = 0.156, kUnalignedRows = 0.0902,
                   kSplitSectors = 0.326;
  return wgmma_shared::box_share(channels, grain, kLeastBox, kOverhang) *
         (1 + misalignment(channels, kSplitLines, kUnalignedRows, kSplitSectors));
}

// The same for boxes of planes.
double plane_slowness(const Tensor& tensor) {
  constexpr double kSplitLines = 0.22, kSplitSectors = 0.32;
  return 1 + misalignment(tensor.pixels() * element_bytes(tensor.type) / 2, kSplitLines, 0, kSplitSectors);
}

// The share of a step's slices that hold channels.
double depth_of(const Product& pass) {
  const int64_t summed = pass.convolution.group_channels;
  return pass.is_gradient() ? 1 : double(round_up(summed, kSlice)) / double(round_up(summed, kBlock));
}

// Neighbouring blocks that load the same lines cost L2 less than others. This gives an operand's cost for each line.
double line_cost(const Product& pass, const Tiling& tiling, bool of_rows) {
  constexpr double kNeighbours = 9.97, kDistinctCost = 0.828;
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
  return 1 + kDistinctCost * distinct;
}

// In which a block loads one step.
double load_cycles(const Product& pass, const Tiling& tiling, double busy) {
  constexpr double kOverhangCost = 0.41, kWindowCost = 0.952, kCardBytesPerCycle = 71.5, kIssuedBytesPerCycle = 78;
  constexpr double kSharedRows = 0.919, kSharedColumns = 0.876, kSharedBoth = 0.791, kLoadOverlap = 2.45;
  constexpr double kShiftedRows = 1.16, kDeepLoads = 1.22;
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
  if (pass.residues > 1) {
    rows *= kShiftedRows;
    if (pass.is_gradient()) columns *= kShiftedRows;
  }
  const double from_l2 = (rows * line_cost(pass, tiling, true) * (cluster.across > 1 ? kSharedRows : 1) +
                          columns * line_cost(pass, tiling, false) * (cluster.down > 1 ? kSharedColumns : 1)) *
                         (cluster.across * cluster.down > 2                    ? kSharedBoth
                          : cluster.size() == cluster.deep && cluster.deep > 1 ? kDeepLoads
                                                                               : 1);
  const double issued = rows / cluster.across + columns / cluster.down;
  return kRowBytes * soft_maximum(kLoadOverlap, from_l2 * busy / kCardBytesPerCycle, issued / kIssuedBytesPerCycle);
}

// What a step takes however little it holds: the producers' instructions, or the latency of a lap of the ring.
double least_cycles(const Product& pass, const Tiling& tiling) {
  constexpr double kLatencyCycles = 1640, kLoopCycles = 146, kBoxCycles = 48.5, kWindowCycles = 84.8;
  const bool has_row_boxes = pass.is_gradient() != (pass.feed == Feed::kPlanes);
  const bool has_column_boxes = !pass.has_k_major_columns() && !tiling.resident;
  const double boxes =
      std::max(has_row_boxes ? double(tiling.consumers) / tiling.cluster.across : 1,
               has_column_boxes ? double(ceil_div(tiling.columns(), kBlock)) / tiling.cluster.down : 1);
  const bool laps = int64_t(tiling.block_tiles()) * ceil_div(pass.steps, tiling.splits()) > tiling.slots;
  return std::max(kLoopCycles + kBoxCycles * boxes + (pass.feed == Feed::kWindows ? kWindowCycles : 0),
                  laps ? kLatencyCycles / (tiling.slots - 1) : 0);
}

// How many phases the card holds at once.
int lanes_of(const Product& pass, const Tiling& tiling, const DeviceFacts& device) {
  return int(std::min<int64_t>(usable_multiprocessors(device, tiling.cluster.size()) / tiling.blocks,
                               pass.convolution.phases));
}

double step_cycles(const Product& pass, const Tiling& tiling, const DeviceFacts& device) {
  constexpr double kProductCycles = 1.39, kOperandCycles = 24, kIdleRows = 1.09, kSharingCycles = 39.5,
                   kStepOverlap = 1.01;
  constexpr double kSplitBox = 1.09, kSharedFilterCycles = 20.2;
  constexpr double kPowerCycles = 0.773;  // the clock falls as more tensor cores work
  const double rows = std::min(tiling.row_step, pass.rows),
               busy = double(tiling.blocks * lanes_of(pass, tiling, device)) / device.multiprocessors;
  const double products = depth_of(pass) * (rows + kIdleRows * (tiling.consumers * kBlock - rows)) / kBlock *
                          ((kProductCycles + kPowerCycles * busy) * tiling.columns() + kOperandCycles);
  const bool splits_box = !pass.has_k_major_columns() && tiling.columns() % kBlock != 0;
  return soft_maximum(kStepOverlap, products * (splits_box ? kSplitBox : 1), load_cycles(pass, tiling, busy),
                      least_cycles(pass, tiling)) +
         (tiling.cluster.across * tiling.cluster.down > 1 ? kSharingCycles : 0) +
         (tiling.cluster.down > 1 && pass.pass == Pass::kForward ? kSharedFilterCycles : 0);
}

// Between a tile's last product and the next one's first.
double epilogue_cycles(const Product& pass, const Tiling& tiling, const EpilogueKind& epilogue) {
  constexpr double kTileCycles = 457, kColumnCycles = 2.25, kTermCycles = 2.2, kLoopCycles = 22.6, kSmoothCycles = 1.86,
                   kResidualCycles = 15.2;
  constexpr double kOwnStoreCycles = 0.65, kOwnTileCycles = 1680, kClearingCycles = 741;
  const bool loops = epilogue.has_residual || epilogue.is_smooth() || epilogue.mode == ActivationMode::kLeakyRelu;
  const double consumer = (epilogue.is_empty() ? 0 : kTermCycles) + (epilogue.is_smooth() ? kSmoothCycles : 0) +
                          (pass.stores_by_tma() ? 0 : kOwnStoreCycles);
  return kTileCycles + (pass.stores_by_tma() ? 0 : kOwnTileCycles) + (pass.shifts_filter() ? kClearingCycles : 0) +
         tiling.columns() * (kColumnCycles + consumer * tiling.consumers + (loops ? kLoopCycles : 0) +
                             (epilogue.has_residual ? kResidualCycles : 0));
}

// In which a block writes one tile to L2.
double store_cycles(const Product& pass, const Tiling& tiling) {
  constexpr double kStoreBytesPerCycle = 19.1, kNarrowBoxes = 1.06, kSplitLines = 0.0331, kSplitSectors = 0.358;
  const int size = tiling.partials(pass) > 1 ? int(sizeof(float)) : element_bytes(pass.result().type);
  const bool by_planes = pass.form() == Form::kPlanes;
  const double sums = double(std::min(tiling.row_step, pass.rows)) * std::min(tiling.columns(), pass.columns);
  const int64_t words = by_planes ? pass.result().pixels() : int64_t(pass.columns) * size / 2;
  return sums * size / tiling.cluster.deep / kStoreBytesPerCycle *
         (by_planes || size > 2 || tiling.columns() % kBlock == 0 ? 1 : kNarrowBoxes) *
         (1 + misalignment(words, kSplitLines, 0, kSplitSectors));
}

// In which the card's memory moves the tensors.
double traffic_cycles(const Product& pass, const Tiling& tiling, const Request& request) {
  constexpr double kLastWriteShare = 0.73, kSplitLineShare = 0.238;
  constexpr double kRereadShare = 0.211;  // of an operand that several clusters read, and so both halves of L2 hold
  constexpr double kSplitSectorShare = 0.0475;                            // of rows whose tiles meet within a sector
  constexpr double kCachedReadBytes = 0.0879, kCachedWriteBytes = 0.178;  // as shares of L2
  constexpr double kRaggedReadBytes = 41.3, kRaggedWriteBytes = 410;  // for each row, whose ends other blocks move too
  const Convolution& convolution = pass.convolution;
  auto missed = [size = request.problem.bytes() / request.device.l2_bytes](double cached) {
    return 1 - 1 / (1 + size * size * size / (cached * cached * cached));
  };
  auto bytes = [&](const Tensor& tensor, double ends) {
    const bool is_ragged = pass.residues > 1 && tensor.dims[kC] % kSlice != 0;
    return double(tensor.bytes()) + (is_ragged ? ends * double(tensor.dims[kN] * tensor.pixels()) : 0);
  };
  auto read = [&](const Tensor& tensor, double readers) {
    return bytes(tensor, kRaggedReadBytes) * (1 + kRereadShare * (1 - 1 / readers));
  };
  const double written = bytes(pass.result(), kRaggedWriteBytes), tiles = tiling.block_tiles();
  const double reads = read(pass.is_gradient() ? convolution.output : convolution.input,
                            double(tiling.column_clusters * pass.result_taps())) +
                       read(pass.is_gradient() ? convolution.input : convolution.filter, tiling.row_clusters) +
                       (request.epilogue.has_residual ? written : 0);
  const int row_parts = pass.has_pixel_rows() ? tiling.column_clusters * tiling.cluster.across : 1;
  const double writes = written * (tiles - 1 + kLastWriteShare) / tiles *
                        (1 + misalignment(pass.columns, 0, 0, kSplitSectorShare) * (1 - 1.0 / row_parts));
  const double share = 1 + (pass.feed == Feed::kPlanes ? kSplitLineShare * (plane_slowness(convolution.input) - 1) : 0);
  return memory_cycles(request.device, share * (missed(kCachedReadBytes) * reads + missed(kCachedWriteBytes) * writes));
}

// Of the kernel that adds the partial results, if there are any.
double adding_microseconds(const Product& pass, const Tiling& tiling, const DeviceFacts& device) {
  constexpr double kSumMicroseconds = 0.264, kHalvingMicroseconds = 0.23, kResultShare = 1.37, kPartialShare = 0.721;
  const double partials = tiling.partials(pass), bytes = double(partial_sums_bytes(pass.result(), 1));
  if (partials == 1) return 0;
  return kSumMicroseconds + kHalvingMicroseconds * std::log2(partials) +
         (kPartialShare * partials + kResultShare) * bytes / device.bytes_per_us;
}

}  // namespace

double shifting_microseconds(const Product& pass, const DeviceFacts& device) {
  constexpr double kShiftMicroseconds = 0.866, kShiftShare = 2.49;
  return kShiftMicroseconds + kShiftShare * double(pass.w.bytes()) / device.bytes_per_us;
}

double estimate(const Product& pass, const Tiling& tiling, const Request& request) {
  constexpr double kStartMicroseconds = 0.87, kClusterMicroseconds = 0.064, kSlotMicroseconds = 0.0352;
  constexpr double kSendBytesPerCycle = 11, kLastStore = 0.877, kFirstLineCycles = 3.91;
  constexpr double kStoreOverlap = 2.32, kMemoryOverlap = 0.97, kRestartShare = 1.13, kLastWave = 0.636;
  constexpr double kOneBatch = 0.155;  // the share of its store for which a warp with one batch waits
  const DeviceFacts& device = request.device;
  const Cluster cluster = tiling.cluster;
  // The blocks with a tile less give way to the others.
  const double waves = double(tiling.row_tiles) / (tiling.row_clusters * cluster.down);
  const double tiles = waves + kLastWave * (tiling.block_tiles() - waves);
  const double step = step_cycles(pass, tiling, device);
  const double epilogue = epilogue_cycles(pass, tiling, tiling.partials(pass) > 1 ? EpilogueKind() : request.epilogue);
  const double store = store_cycles(pass, tiling);
  const double sent = tiling.consumers * 4.0 * sums_bytes(tiling.columns()) * (cluster.deep - 1) / cluster.deep;
  const double ends = kFirstLineCycles * (tiling.row_step + tiling.columns()) + sent / kSendBytesPerCycle + epilogue +
                      kLastStore * store;
  const double between = epilogue + (tiling.batches == 1 ? kOneBatch * store : 0);
  double lanes[kMostPhases] = {};  // each phase follows on the one that ends first
  double* const end = lanes + lanes_of(pass, tiling, device);
  for (const Phase& phase : pass.phases) {
    const double steps = ceil_div(phase.steps, tiling.splits()) * step;
    double& lane = *std::min_element(lanes, end);
    lane += (lane > 0 ? kRestartShare * ends : 0) + steps +
            (tiles - 1) * soft_maximum(kStoreOverlap, steps + between, store);
  }
  const double body =
      soft_maximum(kMemoryOverlap, *std::max_element(lanes, end), traffic_cycles(pass, tiling, request));
  return kStartMicroseconds + kSlotMicroseconds * tiling.slots + (cluster.size() > 1 ? kClusterMicroseconds : 0) +
         (body + ends) / device.cycles_per_us + adding_microseconds(pass, tiling, device);
}

}  // namespace convprim::wgmma_cooperative
