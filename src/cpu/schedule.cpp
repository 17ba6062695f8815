// A schedule starts as one block, and halves one index at a time, whichever the cost model finds cheapest.
#include "cpu/schedule.h"

#include <cmath>
#include <numeric>

#include "cpu/blocking.h"
#include "cpu/gemm.h"

namespace convprim::cpu {
namespace {

// The three blocks of a product should stay in a core's second-level cache.
double block_bytes_limit(InstructionSet set) { return 1024 * (set == InstructionSet::kAvx512 ? 600 : 400); }
constexpr double kKeptFilterBytes = 1 << 20;
// Terms of one sum in a block: with kMostAdditions, they bound the rounding error.
constexpr double kDeepestBlock = 16 * kLongestChain;
// Backward-filter splits its sums until it has work for many threads. Each split costs a pass over dw.
constexpr int64_t kMostSplits = 32;
constexpr double kPartialSumElements = 600e3, kPartialOutputElements = 250e3, kLeastSplitPixels = 384;
// Taps times channels across the lanes. More would gain nothing, and widen the margins of a block.
constexpr int64_t kMostFoldedLanes = 256;

int dim_of(Role role, Index index) {
  return int(std::find(kIndexOf[role], kIndexOf[role] + kViewRank, index) - kIndexOf[role]);
}

// The terms of one sum within a block.
double depth_of(const Schedule& schedule) {
  double depth = 1;
  for (int index = 0; index < kIndices; ++index)
    if (schedule.is_summed(index)) depth *= double(schedule.sizes[index]);
  return depth;
}

double block_bytes(const Schedule& schedule) {
  double elements = 0, spans = 0;
  for (const Role role : {kImage, kFilter, kResult}) {
    Sizes sizes = schedule.block(role);
    const int dim = dim_of(role, schedule.lane_index);
    if (dim < kViewRank && schedule.lanes != Lanes::kTaps) sizes[dim] = round_up(sizes[dim], schedule.width());
    elements += product_of(sizes);
  }
  for (int axis = 0; axis < kSpatialRank; ++axis)
    spans += double(schedule.axes[axis].most_spans(schedule.sizes[kPixelD + axis], schedule.sizes[kTapD + axis]));
  return elements * element_bytes(schedule.real) + spans * sizeof(Span) / 4;  // most of the table is never touched
}

void set_pieces(Schedule& schedule, int index, int64_t pieces) {
  const int64_t granule = schedule.granules[index], units = ceil_div(schedule.extents[index], granule);
  schedule.pieces[index] = std::min(pieces, units);
  schedule.sizes[index] = std::min(schedule.extents[index], ceil_div(units, schedule.pieces[index]) * granule);
}

// Halves the allowed index that lowers measure() at the least cost. Returns whether there was one.
template <class Allowed, class Measure>
bool halve(Schedule& schedule, int threads, const Allowed& allowed, const Measure& measure) {
  const double old_measure = measure(), old_cycles = schedule.cycles(threads);
  int best = -1;
  double best_price = 0;
  for (int index = 0; index < kIndices; ++index) {
    const int64_t pieces = schedule.pieces[index], size = schedule.sizes[index];
    if (size <= schedule.granules[index] || !allowed(index)) continue;
    set_pieces(schedule, index, 2 * pieces);
    const double gain = std::max(1 - measure() / old_measure, 1e-9);
    // The constant settles near ties in favour of the larger gain.
    const double loss = schedule.cycles(threads) / old_cycles - 1 + 1e-3, price = loss > 0 ? loss / gain : loss;
    if (best < 0 || price < best_price) {
      best = index;
      best_price = price;
    }
    schedule.pieces[index] = pieces;
    schedule.sizes[index] = size;
  }
  if (best >= 0) set_pieces(schedule, best, 2 * schedule.pieces[best]);
  return best >= 0;
}

GivenTensor operand_of(const Tensor& tensor, int64_t group_stride, int64_t first_stride, int64_t channel_stride) {
  return {tensor.type,
          {first_stride, tensor.strides[kD], tensor.strides[kH], tensor.strides[kW], group_stride, channel_stride}};
}

// The extents, the operands and the axes.
void describe(Schedule& schedule, const Problem& problem) {
  const bool transposed = problem.pass == Pass::kBackwardData;
  int64_t* extents = schedule.extents;
  extents[kBatch] = problem.batch();
  extents[kGroup] = problem.groups;
  extents[kIn] = transposed ? problem.group_filters() : problem.group_channels();
  extents[kOut] = transposed ? problem.group_channels() : problem.group_filters();
  const Tensor &image = transposed ? problem.y : problem.x, &result = transposed ? problem.x : problem.y,
               &w = problem.w;
  GivenTensor* operands = schedule.operands;
  operands[kImage] = operand_of(image, extents[kIn] * image.strides[kC], image.strides[kN], image.strides[kC]);
  operands[kResult] = operand_of(result, extents[kOut] * result.strides[kC], result.strides[kN], result.strides[kC]);
  operands[kFilter] = operand_of(w, problem.group_filters() * w.strides[kN], w.strides[transposed ? kC : kN],
                                 w.strides[transposed ? kN : kC]);
  for (int dim = 1; dim <= kSpatialRank; ++dim) {
    Axis axis = problem.axes[dim - 1];
    if (!transposed && axis.taps == 1 && axis.pad == 0) {  // the inputs that the stride skips need not be packed
      operands[kImage].strides[dim] *= axis.stride;
      axis.input = ceil_div(axis.input, axis.stride);
      axis.stride = 1;
    }
    schedule.axes[dim - 1] = {axis, transposed};
    extents[kPixelD + dim - 1] = schedule.axes[dim - 1].outputs();
    extents[kTapD + dim - 1] = axis.taps;
  }
}

// Puts a row of taps across the lanes, if neighbouring taps of one input add to neighbouring outputs.
void fold_taps(Schedule& schedule) {
  CutAxis& last = schedule.axes[kLastAxis];
  Axis& axis = last.axis;
  if (axis.dilation != 1 || (!last.transposed && axis.stride != 1)) return;
  last.cut = Cut::kByInput;
  if (last.transposed) return;
  // At unit stride, a forward axis is a transposed one with its taps reversed.
  GivenTensor& filter = schedule.operands[kFilter];
  filter.offset = (axis.taps - 1) * filter.strides[kWidthDim];
  filter.strides[kWidthDim] *= -1;
  axis = {axis.output, axis.input, axis.taps, 1, 1, axis.taps - 1 - axis.pad};
  last.transposed = true;
}

void choose_cuts(Schedule& schedule) {
  const int64_t* extents = schedule.extents;
  schedule.overwrites = schedule.lanes != Lanes::kTaps;
  for (int index = 0; index < kSpatialRank; ++index) {
    CutAxis& cut = schedule.axes[index];
    const Axis& axis = cut.axis;
    // How far the windows reach into the padding, and how much of the image only some of the taps see.
    const auto before = double(std::max<int64_t>(axis.pad, 0)), reach = double(axis.reach() - 1);
    const double after = std::max(0.0, double(axis.position(axis.output - 1, axis.taps - 1) - axis.input + 1));
    const double overhang = std::min(before, reach) + std::min(after, reach),
                 step = double(axis.stride) * double(axis.dilation);
    auto lost = [&](double padding) { return std::min(padding, reach) * (padding + 1) / (2 * step); };
    const double pairs = double(axis.output) * double(axis.taps), outputs = double(cut.outputs());
    const double live = std::max(pairs - lost(before) - lost(after), std::min(pairs, double(axis.input)) / 2);
    schedule.live_fraction[index] = live / (outputs * double(axis.taps));
    const double borders = (cut.transposed ? 2 * reach - overhang : overhang) / double(axis.dilation);
    schedule.span_count[index] = std::min(outputs, (cut.transposed ? double(axis.stride) : 1) + borders);

    if (schedule.c == kFilter) {
      // Rows must come from the taps where the channels are too few to fill tiles.
      const bool by_tap = schedule.lanes == Lanes::kTaps ? index != kLastAxis : extents[kIn] >= 12;
      if (by_tap || axis.taps == 1) cut.cut = Cut::kByTap;
      schedule.overwrites = schedule.overwrites && cut.cut == Cut::kByTap;
    } else {
      // Where most pixels are at a border, few have the same taps, and the tiles would be short.
      const bool by_tap =
          index == kLastAxis && 2 * borders > outputs && extents[kIn] >= 16 && extents[kBatch] < kTileRows;
      if (by_tap && cut.cut == Cut::kByOutput) cut.cut = Cut::kByTap;
      schedule.overwrites = schedule.overwrites && cut.cut == Cut::kByOutput;
    }
  }
}

// Groups that do not fill whole vectors can still be read in place, as long as the block holds them all.
bool overlaps_last_vector(const Schedule& schedule) {
  constexpr int64_t kMostGroups = 256;
  const int64_t groups = schedule.extents[kGroup];
  return schedule.lanes == Lanes::kGroups && groups % schedule.width() != 0 && groups > schedule.width() &&
         groups <= kMostGroups &&
         (schedule.operands[kImage].strides[kGroupDim] == 1 || schedule.operands[kResult].strides[kGroupDim] == 1);
}

void choose_packing(Schedule& schedule, Role role) {
  GivenTensor& operand = schedule.operands[role];
  const Sizes sizes = schedule.block(role);
  auto distance = [&](int dim) { return sizes[dim] == 1 ? INT64_MAX : std::abs(operand.strides[dim]); };
  std::iota(operand.order.begin(), operand.order.end(), 0);
  std::sort(operand.order.begin(), operand.order.end(), [&](int x, int y) { return distance(x) < distance(y); });
  const bool is_real = operand.type == schedule.real;
  const int lane_dim = dim_of(role, schedule.lane_index);
  if (lane_dim == kViewRank) {
    // A is read one element at a time, so it needs packing only to bring the terms of a sum together.
    const bool planes = operand.order[0] != kChannelDim && operand.order[0] != kGroupDim;
    const bool transposes = planes && schedule.c != kFilter && schedule.extents[kIn] > 8;
    operand.packed = !is_real || transposes;
    operand.packed_order = operand.order;
    if (transposes) operand.packed_order = {kChannelDim, kGroupDim, 3, 2, 1, 0};
    schedule.taps_innermost = planes && !transposes && schedule.extents[kTapW] >= schedule.extents[kIn] &&
                              schedule.axes[kLastAxis].cut == Cut::kByOutput && schedule.lanes == Lanes::kFilters;
    return;
  }
  operand.packed_order = {kChannelDim, 3, 2, 1, 0, kGroupDim};
  if (role == kFilter && schedule.taps_innermost) operand.packed_order = {3, 2, 1, kChannelDim, 0, kGroupDim};
  if (role == kFilter && schedule.axes[kLastAxis].cut == Cut::kByInput)
    operand.packed_order = {3, kChannelDim, 2, 1, 0, kGroupDim};
  int* const lane = std::find(operand.packed_order.begin(), operand.packed_order.end(), lane_dim);
  std::rotate(operand.packed_order.begin(), lane, lane + 1);

  const int64_t lanes = sizes[lane_dim];
  const bool has_vectors =
      is_real && operand.strides[lane_dim] == 1 && (lanes % schedule.width() == 0 || overlaps_last_vector(schedule));
  const bool one_panel = lanes <= tile_vectors(schedule.set) * schedule.width();
  operand.packed = !has_vectors || schedule.axes[kLastAxis].cut == Cut::kByInput ||
                   (role == schedule.c ? !schedule.overwrites
                                       : schedule.lanes == Lanes::kFilters && (role == kFilter || !one_panel));
}

void cut_into_blocks(Schedule& schedule) {
  if (schedule.axes[kLastAxis].cut == Cut::kByInput) {
    set_pieces(schedule, kOut, ceil_div(schedule.extents[kOut], kMostFoldedLanes));
    set_pieces(schedule, kTapW, ceil_div(schedule.extents[kTapW], kMostFoldedLanes / schedule.sizes[kOut]));
  }
  auto depth = [&] { return depth_of(schedule); };
  auto bytes = [&] { return block_bytes(schedule); };
  auto is_summed = [&](int index) { return schedule.is_summed(index); };
  int64_t splits = 1;
  if (schedule.c == kFilter || schedule.lanes == Lanes::kFilters) {
    const auto elements = double(round_up(schedule.extents[schedule.lane_index], schedule.width())) /
                          double(schedule.extents[schedule.lane_index]) * product_of(schedule.block(schedule.c));
    const double room = schedule.c == kFilter ? kPartialSumElements : kPartialOutputElements;
    const double most = std::min({double(kMostSplits), room / elements, depth() / kLeastSplitPixels});
    while (double(2 * splits) <= most) splits *= 2;
  }
  while (depth() > kDeepestBlock || schedule.count_blocks(true) < splits) {
    if (halve(schedule, 1, is_summed, depth)) continue;
    if (schedule.granules[kIn] == 1) break;
    schedule.granules[kIn] = 1;
  }
  auto any = [](int /*index*/) { return true; };
  while (bytes() > block_bytes_limit(schedule.set) && halve(schedule, 1, any, bytes)) continue;
  schedule.splits = std::min(splits, schedule.count_blocks(true));
  if (schedule.splits > 1 || schedule.count_blocks(true) > schedule.blocks_per_flush())
    schedule.operands[schedule.c].packed = true;
}

}  // namespace

Schedule::Schedule(const Problem& problem, InstructionSet set, Lanes lanes)
    : set(set), real(sum_type(problem.type())), pass(problem.pass), lanes(lanes) {
  describe(*this, problem);
  if (pass == Pass::kBackwardFilter) {
    b = kResult;
    c = kFilter;
  }
  if (lanes == Lanes::kGroups) lane_index = kGroup;
  if (lanes == Lanes::kTaps && c == kFilter) {
    lane_index = kIn;
    a = kResult;
    b = kImage;
  }
  if (lanes == Lanes::kTaps && c != kFilter) fold_taps(*this);
  choose_cuts(*this);
  std::fill_n(granules, kIndices, 1);
  if (lanes != Lanes::kGroups) granules[kIn] = 8;  // a square to transpose
  if (axes[kLastAxis].cut != Cut::kByInput)
    granules[lane_index] = width() * (extents[lane_index] > 2 * width() ? 2 : 1);
  if (overlaps_last_vector(*this)) granules[kGroup] = extents[kGroup];
  for (int index = 0; index < kIndices; ++index) set_pieces(*this, index, 1);
  for (const Role role : {a, b, c}) choose_packing(*this, role);
  cut_into_blocks(*this);
}

void Schedule::share_among(int threads) {
  constexpr int kEnoughTasks = 4;  // for each thread
  // The spans depend on the taps of a block, and the folded lanes on its channels.
  auto changes_no_sum = [&](int index) {
    return !is_summed(index) && (index < kTapD || index > kTapW) &&
           (index != kOut || axes[kLastAxis].cut != Cut::kByInput);
  };
  if (threads == 1) return;
  const Schedule alone = *this;
  double least = alone.cycles(1);
  for (const bool shares : {false, true}) {
    if (shares && splits == 1) break;
    Schedule trial = alone;
    trial.shares_splits = shares;
    auto items = [&] { return double(trial.count_blocks(false)) * double(shares ? splits : 1); };
    do {
      // A thread that falls behind holds the others up for part of an item.
      const double now = trial.cycles(threads) * (1 + 0.15 * std::min(1.0, threads / items()));
      if (now < least) {
        least = now;
        *this = trial;
      }
    } while (items() < kEnoughTasks * threads && halve(trial, threads, changes_no_sum, [&] { return 1 / items(); }));
  }
}

int64_t Schedule::count_blocks(bool summed) const {
  int64_t count = 1;
  for (int index = 0; index < kIndices; ++index)
    if (is_summed(index) == summed) count *= pieces[index];
  return count;
}

Range Schedule::piece(int index, int64_t number) const {
  const int64_t count = pieces[index], units = ceil_div(extents[index], granules[index]);
  auto start = [&](int64_t i) { return (units / count * i + units % count * i / count) * granules[index]; };
  return {start(number), std::min(extents[index], start(number + 1))};
}

Sizes Schedule::block(Role role) const {
  Sizes result;
  for (int dim = 0; dim < kViewRank; ++dim) result[dim] = sizes[kIndexOf[role][dim]];
  if (role != kImage) return result;
  for (int axis = 0; axis < kSpatialRank; ++axis)
    result[axis + 1] = axes[axis].most_inputs(result[axis + 1], sizes[kTapD + axis]);
  return result;
}

Packing Schedule::packing(Role role) const {
  Sizes box = block(role);
  const bool by_input = axes[kLastAxis].cut == Cut::kByInput, has_lanes = dim_of(role, lane_index) < kViewRank;
  const int64_t margin = by_input && role == kResult ? sizes[kTapW] - 1 : 0;
  box[kWidthDim] += 2 * margin;
  const std::array<int, kViewRank>& order = operands[role].packed_order;
  const int64_t panel_lanes = int64_t(panel_vectors()) * width(), lane_count = box[order[0]];
  const bool paneled = role == b && is_paneled();
  // Lanes are rounded up to whole vectors after this many axes. Where taps join the lanes, there can be no gap.
  const int lane_axes = !has_lanes ? 0 : lanes != Lanes::kTaps ? 1 : by_input && role == kFilter ? 2 : kViewRank;
  Packing packing;
  int64_t stride = 1;
  for (int i = 0; i < kViewRank; ++i) {
    packing.strides[order[i]] = stride;
    stride *= box[order[i]];
    if (i + 1 == lane_axes) stride = paneled ? panel_lanes : round_up(stride, width());
    const bool ends_row = has_lanes ? i == 0 && lane_axes == 1 && !paneled : i == 1;
    if (ends_row && stride * element_bytes(real) % kAliasingBytes == 0) stride += 16;
  }
  packing.origin = margin * packing.strides[kWidthDim];
  packing.panel_stride = stride;
  // The last vector may pass the end.
  packing.elements = round_up(stride * (paneled ? ceil_div(lane_count, panel_lanes) : 1), 16) + 16;
  packing.has_spare_lanes = has_lanes && (lanes == Lanes::kTaps || extents[lane_index] % width() != 0);
  return packing;
}

int Schedule::panel_vectors() const {
  const int64_t vectors = ceil_div(sizes[lane_index] * (lanes == Lanes::kTaps ? sizes[kTapW] : 1), width());
  return int(ceil_div(vectors, ceil_div(vectors, tile_vectors(set))));
}

bool Schedule::keeps_filter() const {
  if (b != kFilter || !operands[kFilter].packed ||
      pieces[kBatch] * pieces[kPixelD] * pieces[kPixelH] * pieces[kPixelW] == 1)
    return false;
  Sizes box = block(kFilter);
  int64_t& lane_count = box[dim_of(kFilter, lane_index)];
  lane_count = round_up(lane_count, width());
  return product_of(box) * double(count_blocks(true)) * element_bytes(real) <= kKeptFilterBytes;
}

int64_t Schedule::blocks_per_flush() const {
  if (real == DataType::kDouble) return INT64_MAX;
  double products = 1;  // that add to one sum, in a block
  for (int axis = 0; axis < kSpatialRank; ++axis) {
    if (c == kFilter && axes[axis].cut == Cut::kByOutput)
      products *= std::min(span_count[axis], double(sizes[kPixelD + axis]));
    if (c != kFilter && axes[axis].cut != Cut::kByOutput) products *= double(sizes[kTapD + axis]);
  }
  return int64_t(std::max(1.0, double(kMostAdditions) / (products + depth_of(*this) / kLongestChain)));
}

}  // namespace convprim::cpu
