// direct.small_window: depthwise layers on the float units. Square filters run straight from global memory, and those
// that are 5 or 7 wide also from a patch.
#include <algorithm>

#include "core/error.h"
#include "direct/small_window/plan.h"
#include "gpu/cost.h"
#include "runtime/front.h"

namespace convprim::small_window {
namespace {

// How many channels, up to `lanes`, all three tensors give in one load.
int widest_pack(const Request& request, int lanes) {
  const Problem& problem = request.problem;
  const Alignment& alignment = request.alignment;
  while (lanes > 1 && !(has_packs(problem.x, alignment.x, lanes) && has_packs(problem.y, alignment.y, lanes) &&
                        alignment.w >= lanes * element_bytes(problem.type())))
    lanes /= 2;
  return lanes;
}

double estimate(const Problem& problem, const DeviceFacts& device, const Arguments& arguments) {
  // Cycles of a multiprocessor for a warp: to start, for each load, for each 16-bit element that it widens, and for
  // each product.
  constexpr double kWarpCycles = 4.99, kLoadCycles = 3.21, kWidenCycles = 1.66, kProductCycles = 0.25;
  constexpr double kMemoryShare = 1.22, kOverlap = 0.34, kStartMicroseconds = 1.36;
  const int lanes = arguments.lanes, side = arguments.side, loads = ((kStrip - 1) * arguments.stride + side) * side;
  const double widening = element_bytes(problem.type()) == 2 ? lanes * kWidenCycles : 0;
  constexpr double kPieceCycles = 0.366;  // for each further row of a plane that a load touches
  const double pieces = lanes == 1 ? 32.0 / std::min(arguments.columns.value, 32) - 1 : 0;
  const double warp = kWarpCycles + loads * (kLoadCycles + kPieceCycles * pieces + widening) +
                      kStrip * side * side * lanes * kProductCycles;
  const double blocks = waves_of(device, ceil_div(arguments.threads, kThreads));
  return kStartMicroseconds + roofline(device, blocks * kThreads / 32 * warp, kMemoryShare * problem.bytes(), kOverlap);
}

// Of the input, when backward-data is seen as a forward pass with the filter reversed.
int pad_of(const Problem& problem, const Axis& axis) {
  return int(problem.pass == Pass::kBackwardData ? axis.taps - 1 - axis.pad : axis.pad);
}

Refusal plan_strips(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const Axis &rows = problem.axes[1], &columns = problem.axes[2];
  const bool backward = problem.pass == Pass::kBackwardData;
  if (rows.stride != columns.stride || rows.stride > (rows.taps == kWidestSide ? 1 : 2))
    return "needs the same stride along both axes: 1, or 2 with a filter up to 5x5";

  const Tensor &in = backward ? problem.y : problem.x, &out = problem.output();
  const int lanes = widest_pack(request, most_strip_lanes(int(rows.taps), element_bytes(problem.type())));
  if (lanes == 1 && !(in.has_unit_stride(kW) && out.has_unit_stride(kW)))
    return "needs contiguous rows, or aligned pairs of channels";
  const int stride = int(rows.stride);
  const int64_t strips = ceil_div(out.dims[kH], kStrip), threads = out.elements() / out.dims[kH] / lanes * strips;
  if (threads > INT32_MAX - kThreads) return "needs 32-bit offsets";
  const Arguments arguments{Image(in),
                            Image(out),
                            Divisor(problem.groups / lanes),
                            Divisor(out.dims[kW]),
                            Divisor(strips),
                            int(threads),
                            pad_of(problem, rows),
                            pad_of(problem, columns),
                            int(rows.taps),
                            stride,
                            lanes,
                            backward};

  auto run = [arguments, problem](const Buffers& buffers, Context& context) {
    launch_data(context, problem, arguments, buffers);
  };
  plans.push_back({"", estimate(problem, request.device, arguments), 0, 0, run});
  return nullptr;
}

double estimate(const Problem& problem, const DeviceFacts& device, const CellArguments& arguments) {
  // Cycles of a multiprocessor for a warp: to start, and for each load of its filters; for each cell, and for each
  // product of that. A warp also waits.
  constexpr double kWarpCycles = 24.8, kWeightCycles = 5.37, kCellCycles = 21.3, kProductCycles = 0.567;
  constexpr double kWarpLatency = 447, kCellLatency = 620;
  constexpr double kMemoryShare = 1.04, kOverlap = 0.485, kStartMicroseconds = 1.79;
  // The same in planes. In narrow ones a warp has several strips, whose rows lie the further apart the longer those
  // are.
  constexpr double kPlaneWeightCycles = 2.18, kPlaneCellCycles = 14.8, kPlaneShare = 0.976, kPlaneStart = 1.25;
  constexpr double kScatterCycles = 37.1, kScatterShare = 1.58;
  const int area = arguments.width * arguments.width, cells = arguments.strip_cells;
  const bool has_planes = arguments.lanes == 1;
  const double scatter = double(cells) / arguments.columns.value;
  const double cell = (has_planes ? kPlaneCellCycles + kScatterCycles * scatter : kCellCycles) +
                      kProductCycles * area * arguments.lanes;
  const double warp = kWarpCycles + (has_planes ? kPlaneWeightCycles : kWeightCycles) * area + cells * cell;
  const double blocks = waves_of(device, ceil_div(arguments.threads, kThreads));
  const double waiting =
      std::ceil(blocks / cells_residency(arguments.width, arguments.lanes)) * (kWarpLatency + cells * kCellLatency);
  const double cycles = overlapped(blocks * kThreads / 32 * warp, waiting, kOverlap);
  const double share = has_planes ? kPlaneShare + kScatterShare * scatter : kMemoryShare;
  return (has_planes ? kPlaneStart : kStartMicroseconds) + roofline(device, cycles, share * problem.bytes(), kOverlap);
}

Refusal plan_cells(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const Axis &rows = problem.axes[1], &columns = problem.axes[2];
  if (rows.taps != columns.taps || rows.taps < kSide || rows.taps > kWidestSide ||
      std::min(rows.pad, columns.pad) < 0 || std::max(rows.pad, columns.pad) > kMostPad)
    return "needs a square filter from 3x3 to 7x7 for backward-data at a stride of 2";
  CellArguments arguments{Image(problem.y), Image(problem.x),
                          int(rows.taps),   widest_pack(request, most_cell_lanes(int(rows.taps))),
                          int(rows.pad),    int(columns.pad)};
  if (element_bytes(problem.type()) != 2) arguments.lanes = 1;
  if (arguments.lanes == 1 &&
      (rows.taps > kWideSide || !problem.x.has_unit_stride(kW) || !problem.y.has_unit_stride(kW)))
    return "needs 16-bit data in aligned pairs of channels, or contiguous rows and at most 5x5 taps, for backward-data "
           "at a stride of 2";
  auto cells = [](const Axis& axis) { return ceil_div(axis.input + axis.pad % 2, 2); };
  arguments.packs = Divisor(problem.groups / arguments.lanes);
  arguments.columns = Divisor(cells(columns));
  // Long strips load the filters less often, and short ones fill the card and keep its writes close together.
  for (const int most_cells : {2, 4, 8, 16}) {
    arguments.strips = Divisor(ceil_div(cells(rows), most_cells));
    arguments.strip_cells = int(ceil_div(cells(rows), arguments.strips.value));
    arguments.threads = int(problem.batch()) * arguments.strips.value * arguments.columns.value * arguments.packs.value;
    plans.push_back({text("cells", most_cells), estimate(problem, request.device, arguments), 0, 0,
                     [arguments, problem](const Buffers& buffers, Context& context) {
                       launch_cells(context, problem, arguments, buffers);
                     }});
    if (arguments.strips.value == 1 || 2 * most_cells > problem.taps()) break;
    if (arguments.lanes == 1 && 6 * most_cells > arguments.columns.value) break;  // the next would scatter its stores
  }
  return nullptr;
}

Refusal plan_patch(const Request& request, std::vector<Plan>& plans) {
  constexpr int kMostRows = 14, kMostHalfWarps = 16, kLeastThreads = 128;
  const Problem& problem = request.problem;
  const Axis &rows = problem.axes[1], &columns = problem.axes[2];
  if (element_bytes(problem.type()) != 2 || rows.stride * columns.stride > 1 ||
      std::max(rows.pad, columns.pad) > kMostPad)
    return "needs 16-bit data and a stride of 1 for filters other than 3x3";
  if (!has_packs(problem.x, request.alignment.x, kOctet) || !has_packs(problem.y, request.alignment.y, kOctet) ||
      request.alignment.w < kVectorBytes)
    return "needs aligned channels in multiples of 8 for filters other than 3x3";
  const bool backward = problem.pass == Pass::kBackwardData;
  const Tensor &in = backward ? problem.y : problem.x, &out = problem.output();
  PatchArguments arguments{Image(in),
                           Image(out),
                           int(problem.groups),
                           pad_of(problem, rows),
                           pad_of(problem, columns),
                           int(rows.taps),
                           int(columns.taps),
                           backward};
  arguments.channel_tiles = Divisor(ceil_div(problem.groups, kPatchChannels));

  // Tiles shrink until every multiprocessor has one, or each of their half warps has a single strip.
  int64_t blocks = 0;
  for (const auto& [strips, most_rows] : {std::pair{2, kMostRows}, {1, kMostRows}, {1, kMostRows / 2}}) {
    arguments.strips = out.dims[kW] > kStrip ? strips : 1;
    arguments.across = Divisor(ceil_div(out.dims[kW], arguments.strips * kStrip));
    arguments.down = Divisor(ceil_div(out.dims[kH], most_rows));
    blocks = out.dims[kN] * arguments.down.value * arguments.across.value * arguments.channel_tiles.value;
    if (blocks >= request.device.multiprocessors) break;
  }
  arguments.rows = Divisor(ceil_div(out.dims[kH], arguments.down.value));
  arguments.pitch = Divisor((arguments.strips * kStrip + columns.taps - 1) | 1);
  const int rounds = ceil_div(arguments.items(), kMostHalfWarps), warps = ceil_div(arguments.items(), 2 * rounds);
  const int threads = std::max(32 * warps, kLeastThreads);

  // Instructions of a warp: for each strip, and for each of its rows of taps. Four warps issue at a time.
  constexpr double kStripInstructions = 223, kIssueShare = 0.446, kStartMicroseconds = 1.65, kMemoryShare = 1.4;
  const double row_instructions = 3 * (kStrip + double(columns.taps) - 1) + (2 * kStrip + 1) * double(columns.taps);
  const double met_rows = double(rows.taps) * (1 - std::min(0.5, double(rows.taps) / 4 / double(in.dims[kH])));
  const double strip = kStripInstructions + met_rows * row_instructions;
  const double issued = waves_of(request.device, blocks) * rounds * warps * strip / 4;
  const double microseconds =
      kStartMicroseconds + roofline(request.device, issued / kIssueShare, kMemoryShare * problem.bytes());
  plans.push_back({"patch", microseconds, 0, 0, [=](const Buffers& buffers, Context& context) {
                     launch_patch(context, problem, arguments, int(blocks), threads, buffers);
                   }});
  return nullptr;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const auto& [depth, rows, columns] = problem.axes;
  if (problem.channels() != problem.groups || problem.filters() != problem.groups)
    return "needs one filter and one channel in each group";
  if (!depth.is_absent() || rows.dilation != 1 || columns.dilation != 1 || !problem.w.is_packed(Layout::kChannelsFirst))
    return "needs a packed filter of two axes, with no dilation";
  if (problem.pass == Pass::kBackwardFilter) return plan_filter(request, plans);
  if (problem.pass == Pass::kBackwardData && rows.stride == 2 && columns.stride == 2) return plan_cells(request, plans);
  if (rows.taps == kSide && columns.taps == kSide) return plan_strips(request, plans);
  if (rows.taps == 1 || rows.taps > kWidestSide || (columns.taps != kWideSide && columns.taps != kWidestSide))
    return "needs a filter that is 3x3, or 5 or 7 wide and from 2 to 7 high";
  const Refusal refusal = plan_patch(request, plans);
  return rows.taps == columns.taps && plan_strips(request, plans) == nullptr ? nullptr : refusal;
}

const Registration kRegistration({"direct.small_window", Algorithm::kDirect, Processor::kGpu, plan,
                                  kSm80 | kNoDouble | kNoStrictMath | kShortOffsets});

}  // namespace

Call::Call(Context& context, const Problem& problem, const Buffers& buffers)
    : lookahead(problem.w, buffers.w, problem.output(), buffers.epilogue) {
  const Epilogue<double>& epilogue = buffers.epilogue;
  is_plain = epilogue.only_scales() && epilogue.alpha == 1;
  has_packed_terms = (uintptr_t(epilogue.scale) | uintptr_t(epilogue.bias)) % kVectorBytes == 0 &&
                     (epilogue.bias == nullptr || epilogue.bias_stride == 1);
  reversed =
      Front::reverses(context, problem.pass == Pass::kForward ? buffers.x : buffers.y, buffers.output(problem.pass));
}

}  // namespace convprim::small_window
