// implicit_gemm.hopper_rolling: forward and backward-data of layers with few outputs to a group.
#include <algorithm>
#include <utility>

#include "core/error.h"
#include "gpu/derived_filter.h"
#include "gpu/residency.h"
#include "implicit_gemm/wgmma_rolling/model.h"

namespace convprim::wgmma_rolling {
namespace {

constexpr int kMostSlices = 4;  // of a bundle, each of which reads the whole input
constexpr int kMostHalo = 64, kMostInputs = 4096;
constexpr int64_t kMostPackedBytes = 1 << 28;
constexpr Refusal kTooWide = "needs few outputs to a group, and a filter that fits shared memory";

// The forward pass is the transposed convolution with the taps in reverse.
ScatterAxis scatter_axis(const Problem& problem, int dim, int& w_origin) {
  const Axis& axis = problem.axes[dim - kD];
  const bool forward = problem.pass == Pass::kForward;
  ScatterAxis scatter{int(problem.input().dims[dim]),
                      int(problem.output().dims[dim]),
                      int(axis.taps),
                      int(axis.stride),
                      int(axis.dilation),
                      int(forward ? axis.reach() - 1 - axis.pad : axis.pad)};
  scatter.first = floor_div(scatter.pad, scatter.stride);
  scatter.positions = floor_div(scatter.output - 1 + scatter.pad, scatter.stride) + 1 - scatter.first;
  scatter.jumps = ceil_div(scatter.taps, scatter.stride);
  scatter.in_stride = int(problem.input().strides[dim]);
  scatter.out_stride = int(problem.output().strides[dim]);
  scatter.tap_stride = int(forward ? -problem.w.strides[dim] : problem.w.strides[dim]);
  if (forward) w_origin -= (scatter.taps - 1) * scatter.tap_stride;
  return scatter;
}

Refusal examine(const Problem& problem) {
  const auto& [depth, rows, columns] = problem.axes;
  const bool forward = problem.pass == Pass::kForward;
  if (forward && !problem.is_unit_stride()) return "needs unit stride in the forward pass";
  if (depth.stride > 1 || depth.taps > kMostDepthTaps || rows.dilation > 1 ||
      (columns.stride > 1 && columns.dilation > 1))
    return "needs up to 8 taps and no stride in depth, and no dilation in height or together with a stride";
  if ((ceil_div(columns.taps, columns.stride) - 1) * columns.dilation > kMostHalo)
    return "needs a filter that reaches at most 64 inputs along a row";
  const int64_t inputs = forward ? problem.group_channels() : problem.group_filters();
  const int64_t outputs = forward ? problem.group_filters() : problem.group_channels();
  const double output_columns = double(round_up(rows.taps, rows.stride)) * double(columns.stride);
  return inputs > kMostInputs || double(outputs) > kMostSlices * std::floor(kMostColumns / output_columns) ? kTooWide
                                                                                                           : nullptr;
}

// What does not depend on how the work is cut.
Arguments arguments_for(const Problem& problem) {
  const Tensor &in = problem.input(), &out = problem.output(), &w = problem.w;
  const bool forward = problem.pass == Pass::kForward;
  Arguments arguments{};
  arguments.depth = scatter_axis(problem, kD, arguments.w_origin);
  arguments.rows = scatter_axis(problem, kH, arguments.w_origin);
  const ScatterAxis& columns = arguments.columns = scatter_axis(problem, kW, arguments.w_origin);
  arguments.in_image = int(in.strides[kN]);
  arguments.in_channel = int(in.strides[kC]);
  arguments.out_image = int(out.strides[kN]);
  arguments.out_channel = int(out.strides[kC]);
  arguments.w_group = problem.groups > 1 ? int(problem.group_filters() * w.strides[kN]) : 0;
  arguments.w_input = int(w.strides[forward ? kC : kN]);
  arguments.w_output = int(w.strides[forward ? kN : kC]);
  arguments.group_inputs = int(in.dims[kC] / problem.groups);
  arguments.group_outputs = int(out.dims[kC] / problem.groups);
  arguments.halo = (columns.jumps - 1) * columns.dilation;
  // A plane's last positions may read the padding before the next plane as their own.
  const int lead = arguments.halo - columns.first, read = columns.positions + arguments.halo;
  arguments.period =
      Divisor(std::max({columns.positions, std::min(columns.input + lead, read), read - std::max(lead, 0)}));
  arguments.planes = Divisor(arguments.depth.output);
  arguments.plane_count = int(problem.batch()) * arguments.depth.output;
  arguments.section_rows = Divisor(arguments.rows.positions);
  arguments.phases = Divisor(columns.stride);
  return arguments;
}

// False if a slice has more columns than the registers hold, or if there would be an empty one.
bool cut_channels(Arguments& arguments, const Request& request, int bundle_groups, int slices) {
  const Problem& problem = request.problem;
  const int bytes = element_bytes(problem.type());
  arguments.bundle_groups = bundle_groups;

  arguments.slice_outputs = ceil_div(arguments.bundle_outputs(), slices);
  arguments.finished = arguments.rows.stride * arguments.columns.stride * arguments.slice_outputs;
  arguments.reached = arguments.rows.jumps * arguments.finished;
  if (arguments.reached > kMostColumns || ceil_div(arguments.bundle_outputs(), arguments.slice_outputs) < slices)
    return false;
  arguments.width = *std::lower_bound(std::begin(kColumnCounts), std::end(kColumnCounts), arguments.reached);
  arguments.moves_thirds =
      arguments.width % 24 == 0 && arguments.reached == arguments.width && arguments.rows.jumps == 3;
  arguments.bundle_slices = Divisor(slices);
  arguments.slices = Divisor(problem.groups / bundle_groups * slices);
  arguments.steps = ceil_div(arguments.bundle_inputs() * bytes, kStepBytes);
  // Whole groups of 8 columns, as wgmma reads them, unless a large filter has no room for that.
  arguments.filter_columns = round_up(arguments.reached, 8);
  if (2 * arguments.filter_bytes() > request.device.shared_bytes) arguments.filter_columns = arguments.reached;
  arguments.stores_vectors =
      problem.output().has_runs(kC, kPack, arguments.bundle_outputs() | arguments.slice_outputs) &&
      request.alignment.output(problem.pass) >= kPack * bytes;
  arguments.loads_vectors = problem.input().has_runs(kC, kVectorBytes / bytes, arguments.bundle_inputs()) &&
                            request.alignment.input(problem.pass) == kVectorBytes;
  return int64_t(arguments.slices.value) * arguments.filter_bytes() <= kMostPackedBytes;
}

// Gives each block as many rows as any other, in as many waves as is best. Returns infinity if a block does not fit.
double cut_rows(Arguments& arguments, const Request& request, int groups) {
  constexpr int kMostWaves = 3;
  arguments.threads = groups * kGroupThreads;
  const int resident =
      std::min(most_groups(arguments.width) / groups, room_for_blocks(request.device, arguments.shared_bytes()));
  const int64_t line = int64_t(arguments.plane_count) * arguments.period.value;
  const int64_t rows = ceil_div(line, arguments.section_pixels()) * arguments.rows.positions;
  if (resident == 0 || std::max(line, rows) > INT32_MAX / 2) return INFINITY;
  arguments.total_rows = int(rows);
  auto share_out = [&](int waves) {
    const int shares = std::max(waves * resident * request.device.multiprocessors / arguments.slices.value, 1);
    arguments.block_rows = ceil_div(arguments.total_rows, shares);
    arguments.shares = ceil_div(arguments.total_rows, arguments.block_rows);
    return std::pair(microseconds(request, arguments, resident), waves);
  };
  auto best = share_out(1);
  for (int waves = 2; waves <= kMostWaves; ++waves) best = std::min(best, share_out(waves));
  return share_out(best.second).first;
}

void offer(const Request& request, Arguments arguments, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  for (int groups = 1; groups <= std::min(most_groups(arguments.width), 3); ++groups) {
    WorkspaceLayout layout;
    const DerivedFilter filter(request, size_t(arguments.slices.value) * arguments.filter_bytes(), layout);
    const double time = cut_rows(arguments, request, groups) + (filter.is_prepared() ? 0 : kPackMicroseconds);
    if (std::isinf(time) || time > request.microseconds_to_beat) continue;
    plans.push_back({text(arguments.threads, "x", arguments.bundle_inputs(), "x", arguments.slice_outputs), time,
                     layout.bytes(), layout.bytes()});
    auto pack = [arguments, type = problem.type()](const Buffers& buffers, char* to, Context& context) {
      pack_filter(context, type, arguments, buffers.w, to);
    };
    auto run = [arguments, plain = PlainSum(problem)](const Buffers& buffers, char* packed, Context& context) {
      Arguments call = arguments;
      call.input = buffers.input(plain.pass);
      call.filter = packed;
      call.output = buffers.output(plain.pass);
      call.epilogue = buffers.epilogue.as<float>();
      call.stores_sums = call.epilogue.only_scales() && call.epilogue.alpha == 1;
      call.plain = plain.on(buffers);
      launch_rolling(context, plain.type, call);
    };
    filter.attach(plans.back(), pack, run);
  }
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (const Refusal refusal = examine(problem)) return refusal;
  if (problem.bytes() / request.device.bytes_per_us + kPackMicroseconds > request.microseconds_to_beat) return kOutrun;
  Arguments arguments = arguments_for(problem);
  const size_t earlier = plans.size();
  // Bundles fill a stage, or half of one.
  int last = 0;
  for (const int bytes : {kPixelBytes, kStepBytes}) {
    int groups = std::max(bytes / element_bytes(problem.type()) / arguments.group_inputs, 1);
    while (groups > 1 && (problem.groups % groups != 0 || !cut_channels(arguments, request, groups, 1))) --groups;
    if (std::exchange(last, groups) == groups) continue;
    for (int slices = 1; slices <= (groups > 1 ? 1 : kMostSlices); ++slices)
      if (cut_channels(arguments, request, groups, slices)) offer(request, arguments, plans);
  }
  return plans.size() > earlier ? nullptr : std::isinf(request.microseconds_to_beat) ? kTooWide : kOutrun;
}

const Registration kSolver({"implicit_gemm.hopper_rolling", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kDataPass | kHopper | kNoDouble | kNoStrictMath | kNoFloatMath | kShortOffsets});

}  // namespace
}  // namespace convprim::wgmma_rolling
