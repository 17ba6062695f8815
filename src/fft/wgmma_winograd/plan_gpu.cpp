// Plans Winograd's forward and backward-data passes on an H100: one plan for each width of tile.
#include <numeric>
#include <optional>

#include "core/error.h"
#include "fft/wgmma_winograd/model.h"
#include "gpu/derived_filter.h"
#include "plain/repair.h"

namespace convprim::fft::wgmma_winograd {
namespace {

// Fewer leave most of a tile empty, and the sizes of many more parts would outgrow the precision of bfloat16.
constexpr int kLeastChannels = 16, kMostChannels = 4096;
// What tensor cores truncate over 96 channels stays under 4e-6 even where all terms have one sign.
constexpr int kMostPartSteps = 12;
constexpr int kVectorFloats = kVectorBytes / sizeof(float), kMostBoxFloats = 256;

// The padding of the forward convolution that a pass is, before its input and after.
std::pair<int64_t, int64_t> padding_of(const Axis& axis, Pass pass) {
  const int64_t after = axis.output + kTaps - 1 - axis.input - axis.pad;
  if (pass == Pass::kForward) return {axis.pad, after};
  return {kTaps - 1 - axis.pad, kTaps - 1 - after};
}

bool takes_flat_boxes(const Tensor& input) {
  return input.is_flat_from(kH) && input.strides[kC] % kVectorFloats == 0 && input.strides[kN] % kVectorFloats == 0;
}

Refusal refuse(const Request& request) {
  const Problem& problem = request.problem;
  const Tensor& input = problem.input();
  if (!problem.axes[0].is_absent()) return "needs two spatial axes";
  for (const Axis& axis : {problem.axes[1], problem.axes[2]}) {
    if (axis.taps != kTaps || axis.stride != 1 || axis.dilation != 1)
      return "needs a 3x3 filter with no stride or dilation";
    const auto [before, after] = padding_of(axis, problem.pass);
    if (std::min(before, after) < 0 || std::max(before, after) >= kTaps) return "needs padding from 0 to 2";
  }
  if (problem.groups > 1) return "needs one group";
  if (std::min(problem.channels(), problem.filters()) < kLeastChannels ||
      std::max(problem.channels(), problem.filters()) > kMostChannels)
    return "needs from 16 to 4,096 channels and filters";
  if (!input.has_unit_stride(kW) || !problem.output().has_unit_stride(kW)) return "needs channels first";
  if (input.dims[kW] % 2 != 0) return "needs an input of even width";
  for (const int dim : {kN, kC, kH})
    if (input.dims[dim] > 1 && input.strides[dim] == 0) return "needs an input that is not broadcast";
  if (request.alignment.input(problem.pass) < kVectorBytes) return "needs an input that is aligned to 16 bytes";
  return nullptr;
}

// Backward-data swaps the filter's first two axes, and reverses its taps.
PackedFilter packed_filter(const Problem& problem, int tile_filters) {
  const bool is_forward = problem.pass == Pass::kForward;
  const Tensor& w = problem.w;
  PackedFilter packed{};
  packed.filters = int(problem.output().dims[kC]);
  packed.channels = int(problem.input().dims[kC]);
  packed.tile_filters = tile_filters;
  packed.tiles = ceil_div(packed.filters, tile_filters);
  packed.steps = ceil_div(packed.channels, kStepChannels);
  packed.step_pairs = Divisor(ceil_div(packed.steps, 2));
  packed.samples = kTaps * kTaps * packed.step_pairs.value;
  packed.first_tap = is_forward ? 0 : int(w.offset(0, 0, 0, kTaps - 1, kTaps - 1));
  packed.filter_stride = int(w.strides[is_forward ? kN : kC]);
  packed.channel_stride = int(w.strides[is_forward ? kC : kN]);
  packed.row_stride = int(is_forward ? w.strides[kH] : -w.strides[kH]);
  packed.column_stride = int(is_forward ? w.strides[kW] : -w.strides[kW]);
  return packed;
}

// With panels so many squares wide, or flat boxes for 0, and so many pairs of rows to a box. Nothing if TMA cannot.
std::optional<Tiling> tiling_of(const Problem& problem, int panel_squares, int box_pairs) {
  const Tensor &input = problem.input(), &output = problem.output();
  Tiling tiling{};
  tiling.is_flat = panel_squares == 0;
  if (!(tiling.is_flat ? takes_flat_boxes(input) : input.has_runs(kW, kVectorFloats))) return {};
  tiling.pad_top = int(padding_of(problem.axes[1], problem.pass).first);
  tiling.pad_left = int(padding_of(problem.axes[2], problem.pass).first);
  const int64_t across = ceil_div(output.dims[kW] - tiling.first_column(), 2), down = ceil_div(output.dims[kH], 2);
  tiling.squares_across = Divisor(tiling.is_flat ? across : panel_squares);
  tiling.squares_down = Divisor(down);
  tiling.panels = Divisor(ceil_div(across, tiling.squares_across.value));
  tiling.box_pairs = Divisor(box_pairs);
  tiling.panel_boxes = Divisor(ceil_div(down + 1, box_pairs));

  const int64_t width = input.dims[kW];
  tiling.lead = tiling.is_flat ? int(tiling.pad_top * width % kVectorFloats) : Tiling::kMargin;
  const int64_t line = tiling.is_flat ? tiling.lead + 2 * width * box_pairs : 2 * (panel_squares + Tiling::kMargin);
  // At an odd multiple of 8 floats apart, the four channels that a warp reads lie in different banks.
  const int64_t floats = round_up(line + 8, 16) - 8;
  const int64_t squares = input.dims[kN] * tiling.panels.value * down * tiling.squares_across.value;
  if (floats > kMostBoxFloats || squares > INT32_MAX / 2) return {};
  tiling.squares = int(squares);
  tiling.box_floats = int(floats);
  tiling.row_bytes = tiling.is_flat ? int(width * sizeof(float)) : kStepChannels * tiling.channel_bytes();
  tiling.box_bytes = kStepChannels * tiling.channel_bytes() * (tiling.is_flat ? 1 : 2 * box_pairs);
  return tiling;
}

// How many ends of rows, or of panels, of so many squares can lie inside a tile.
int most_ends(int64_t squares) { return int((squares - std::gcd(squares, kTileSquares) + kTileSquares - 1) / squares); }

int most_boxes(const Tiling& tiling) {
  const int across = tiling.squares_across.value, down = tiling.squares_down.value, pairs = tiling.box_pairs.value;
  const int panel_ends = most_ends(int64_t(across) * down);
  // From the first pair of rows to the last. Those that end a panel's last box start no square.
  const int distance = most_ends(across) + 1 + panel_ends * (tiling.panel_boxes.value * pairs - down);
  return int(std::min<int64_t>(ceil_div(distance, pairs) + 1, int64_t(panel_ends + 1) * tiling.panel_boxes.value));
}

double mean_boxes(const Tiling& tiling) {
  const int across = tiling.squares_across.value, down = tiling.squares_down.value, pairs = tiling.box_pairs.value;
  auto mean_ends = [](int64_t squares) {
    return double(kTileSquares - std::gcd(squares, kTileSquares)) / double(squares);
  };
  const double panel_ends = mean_ends(int64_t(across) * down);
  if (tiling.panel_boxes.value == 1) return panel_ends + 1;
  return (mean_ends(across) + 1 + panel_ends * (tiling.panel_boxes.value * pairs - down)) / pairs + 1;
}

// Gives the ring of stages what the patches and the stash leave. False if that is less than a step's.
bool fit_rings(Geometry& geometry, const DeviceFacts& device) {
  const int boxes = most_boxes(geometry.tiling), filters = geometry.filter.tile_filters;
  if (boxes > kMostBoxes) return false;
  geometry.patch_bytes = boxes * geometry.tiling.box_bytes;
  const int room = device.shared_bytes - kHeaderBytes - kPatchSlots * geometry.patch_bytes - stash_bytes(filters);
  geometry.filter_slots = std::min(room / stage_bytes(filters), kMostFilterSlots);
  return geometry.filter_slots >= kTaps;
}

struct Candidate {
  Geometry geometry;
  double microseconds;
};

// Tries each tiling for one width of tile.
std::optional<Candidate> best_candidate(const Request& request, int tile_filters) {
  const Problem& problem = request.problem;
  Geometry geometry{{}, packed_filter(problem, tile_filters), problem.input(), problem.output()};
  const PackedFilter& filter = geometry.filter;
  geometry.filter_tiles = Divisor(filter.tiles);
  geometry.part_steps = ceil_div(filter.steps, ceil_div(filter.steps, kMostPartSteps));
  const auto whole_plane = int(std::min<int64_t>(ceil_div(geometry.output.dims[kH], 2) + 1, kMostBoxFloats / 2));
  std::optional<Candidate> best;
  for (const int panel_squares : {0, 32, 16, 8}) {
    for (const int box_pairs : {1, 2, 3, whole_plane}) {
      const std::optional<Tiling> tiling = tiling_of(problem, panel_squares, box_pairs);
      if (!tiling) continue;
      geometry.tiling = *tiling;
      geometry.tiles = ceil_div(tiling->squares, kTileSquares) * filter.tiles;
      geometry.stores_pairs = tiling->first_column() == 0 && geometry.output.has_runs(kW, 2) &&
                              request.alignment.output(problem.pass) >= int(2 * sizeof(float));
      if (!fit_rings(geometry, request.device)) continue;
      const double microseconds = estimate(request, geometry, mean_boxes(*tiling));
      if (!best || microseconds < best->microseconds) best = {geometry, microseconds};
    }
  }
  return best;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  if (const Refusal refusal = refuse(request)) return refusal;
  if (least_microseconds(request) > request.microseconds_to_beat) return kOutrun;
  const Problem& problem = request.problem;
  const size_t offered = plans.size();
  for (const int tile_filters : kTileFilters) {
    const std::optional<Candidate> best = best_candidate(request, tile_filters);
    if (!best) continue;
    const Geometry& geometry = best->geometry;
    WorkspaceLayout workspace;
    workspace.add(Marks::bytes(geometry.output));  // Repair takes the start
    const DerivedFilter derived(request, geometry.filter.bytes(), workspace);
    plans.push_back(
        {text(4 * kTileSquares, "x", tile_filters), best->microseconds, workspace.bytes(), workspace.bytes()});
    derived.attach(
        plans.back(),
        [filter = geometry.filter](const Buffers& buffers, char* to, Context& context) {
          transform_filter(context, filter, buffers.w, to);
        },
        [geometry, pass = problem.pass, repair = Repair(problem)](const Buffers& buffers, const char* packed,
                                                                  Context& context) {
          repair.run(context, buffers, [&](const Buffers& /*rest*/, const Marks& marks) {
            convolve(context, {geometry, static_cast<const float*>(buffers.input(pass)), packed,
                               static_cast<float*>(buffers.output(pass)), buffers.epilogue.as<float>(), marks});
          });
        });
  }
  if (plans.size() > offered) return nullptr;
  return "needs input rows that start at multiples of 16 bytes, or short packed ones in planes that do";
}

const Registration kRegistration({"fft.hopper_winograd", Algorithm::kFft, Processor::kGpu, plan,
                                  kDataPass | kHopper | kFloatData | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::fft::wgmma_winograd
