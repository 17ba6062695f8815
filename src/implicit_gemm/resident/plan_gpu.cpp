// implicit_gemm.resident: layers that memory bounds, whose filter or its gradient stays on the multiprocessor.
#include "core/error.h"
#include "core/solver.h"
#include "gpu/residency.h"
#include "implicit_gemm/resident/model.h"

namespace convprim::resident {
namespace {

constexpr int kMostChannels = 2048, kMostReach = 512;
// A tile grows to so many bytes, which makes up for its barrier, while each block still has so many tiles.
constexpr int kTileBytes = 12 << 10, kLeastRounds = 6, kMostSteps = 8;

// A request as rows of pixels.
struct Shape {
  parts::Parts parts;
  int64_t rows;
  Rows x, y;
  Axis axis;
};

bool has_flat_batch(const Tensor& tensor) {
  return tensor.pixels() > 1 && tensor.strides[kN] == tensor.pixels() * tensor.pixel_stride();
}

Refusal examine(const Request& request, Shape& shape) {
  const Problem& problem = request.problem;
  const Tensor &x = problem.x, &y = problem.y;
  const bool is_line = x.pixels() == x.dims[kW] && y.pixels() == y.dims[kW] && problem.taps() == problem.axes[2].taps &&
                       problem.axes[0].pad + problem.axes[1].pad == 0;
  if (problem.groups > 1 || !problem.is_unit_stride() || !(is_line || problem.is_pointwise()))
    return "needs one group, a stride of 1, and a 1x1 filter or one spatial axis";
  if (!parts::has_octets(x, request.alignment.x) || !parts::has_octets(y, request.alignment.y) || !x.is_flat_from(kD) ||
      !y.is_flat_from(kD))
    return "needs aligned channels-last data in multiples of 8 channels";
  shape.axis = problem.axes[2];
  if (std::max(problem.channels(), problem.filters()) > kMostChannels || shape.axis.reach() > kMostReach)
    return "needs a filter that fits shared memory";
  const bool is_one_row = problem.is_pointwise() && shape.parts.sets() == 1 && has_flat_batch(x) && has_flat_batch(y);
  shape.rows = is_one_row ? 1 : problem.batch();
  auto rows_of = [&](const Tensor& tensor) {
    return Rows{int(tensor.strides[kN]), int(tensor.pixel_stride()),
                int(problem.batch() / shape.rows * tensor.pixels()), int(tensor.dims[kC])};
  };
  shape.x = rows_of(x);
  shape.y = rows_of(y);
  return shape.parts.refusal();
}

// It has no pixels yet.
Patch patch_of(const Rows& rows, int64_t pad, int octets, int threads) {
  return {rows, nullptr, int(-pad), 0, Divisor(octets), threads / octets};
}

// Sizes the tiles and the ring, for warps that `tiles` has the lanes of. resize(pixels) gives a stage's bytes.
// Returns the blocks that a multiprocessor holds, which is `most` if shared memory allows, and may be 0.
template <class Resize, class Bytes>
int fit_ring(Tiles& tiles, const Shape& shape, const DeviceFacts& device, int length, int step_pixels, int most,
             int64_t channel_tiles, Resize resize, Bytes shared_bytes) {
  tiles.taps = Divisor(shape.axis.taps);
  tiles.dilation = int(shape.axis.dilation);
  auto set_steps = [&](int steps, int resident) {
    tiles.steps = steps;
    tiles.pixels = steps * tiles.lanes * step_pixels;
    tiles.along = Divisor(ceil_div(length, tiles.pixels));
    tiles.walk = {channel_tiles, shape.parts.sets(), shape.rows * tiles.along.value,
                  int64_t(resident) * device.multiprocessors};
    tiles.walk.stages = parts::kLeastStages;
    tiles.walk.stage_bytes = resize(tiles.pixels);
    return shared_bytes() <= shared_share(device, resident);
  };
  int resident = most;
  while (resident > 0 && !set_steps(1, resident)) --resident;
  if (resident == 0) return 0;
  const int least_pixels = 4 * int(shape.axis.reach() - 1);  // which keeps the halo small
  int steps = 1;
  while (steps < kMostSteps && (tiles.walk.stage_bytes * resident < 2 * kTileBytes || tiles.pixels < least_pixels) &&
         set_steps(steps + 1, resident) && tiles.walk.tiles >= kLeastRounds * tiles.walk.splits.value)
    ++steps;
  set_steps(steps, resident);
  while (tiles.walk.stages < parts::kMostStages &&
         shared_bytes() + tiles.walk.stage_bytes <= shared_share(device, resident))
    ++tiles.walk.stages;
  return resident;
}

// False if the filters of `filter_tiles` blocks do not fit.
bool offer_data(const Request& request, const Shape& shape, int warps, int filter_tiles, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const bool backward = problem.pass == Pass::kBackwardData;
  const Rows &input = backward ? shape.y : shape.x, &output = backward ? shape.x : shape.y;
  const int slices = ceil_div(ceil_div(output.channels, kSlice), filter_tiles), halo = int(shape.axis.reach() - 1);
  if (slices > warps) return false;
  DataArguments arguments{};
  Tiles& tiles = arguments.tiles;
  tiles.slices = Divisor(slices);
  tiles.lanes = warps / slices;
  const int threads = 32 * slices * tiles.lanes, octets = round_up(input.channels / kOctet, 2);
  if (octets > threads) return false;
  arguments.patch = patch_of(input, backward ? halo - shape.axis.pad : shape.axis.pad, octets, threads);
  arguments.output = output;
  arguments.filter_stride = int(problem.w.strides[kN]);
  arguments.tap_stride = int(backward ? -problem.w.strides[kW] : problem.w.strides[kW]);
  arguments.is_backward = backward;
  arguments.filter_lines = Divisor(backward ? octets * kOctet : arguments.filters());
  arguments.filter_pieces = Divisor(backward ? arguments.filters() / 2 : octets);
  if (shape.axis.taps * arguments.filter_lines.value * arguments.filter_pitch() > request.device.shared_bytes)
    return false;
  auto resize = [&](int pixels) {
    arguments.patch.pixels = pixels + halo;
    return arguments.patch.bytes();
  };
  const int resident =
      fit_ring(tiles, shape, request.device, output.length, kStepPixels, 32 * kDataWarps / threads,
               ceil_div(output.channels, arguments.filters()), resize, [&] { return arguments.shared_bytes(); });
  if (resident == 0) return false;

  const int64_t part_count = tiles.walk.shares() * tiles.lanes;
  Plan plan{text(shape.parts.prefix(), arguments.filters(), "x", warps),
            estimate(request, shape.parts, arguments, resident)};
  shape.parts.charge(plan, request.device, part_count);
  if (plan.microseconds > request.microseconds_to_beat) return true;
  plan.run = [arguments, problem, part_count, parts = shape.parts](const Buffers& buffers, Context& context) {
    DataArguments call = arguments;
    call.patch.data = static_cast<const uint16_t*>(buffers.input(problem.pass));
    call.filter = static_cast<const uint16_t*>(buffers.w);
    if (call.is_backward) call.filter -= int64_t(call.tiles.taps.value - 1) * call.tap_stride;
    call.input = parts.input(buffers);
    call.store = parts.store(buffers, part_count);
    call.lookahead = Lookahead(problem.w, buffers.w, problem.output(), buffers.epilogue);
    call.tiles.walk.reversed = parts.reverses(context, buffers, false);
    launch_data(context, problem.type(), call);
    parts.combine(context, buffers, call.store, part_count);
  };
  plans.push_back(std::move(plan));
  return true;
}

Refusal plan_data(const Request& request, const Shape& shape, std::vector<Plan>& plans) {
  constexpr int kMostFilterTiles = 8;
  if (!parts::has_octets(request.problem.w, request.alignment.w)) return "needs an aligned channels-last filter";
  bool fits = false;
  for (const int warps : {kDataWarps, kDataWarps / 2, kDataWarps / 4}) {
    int filter_tiles = 1;
    while (filter_tiles <= kMostFilterTiles && !offer_data(request, shape, warps, filter_tiles, plans)) ++filter_tiles;
    fits |= filter_tiles <= kMostFilterTiles;
  }
  return fits ? kOutrun : "needs a filter that fits shared memory";
}

bool offer_filter(const Request& request, const Shape& shape, int warps, std::vector<Plan>& plans) {
  FilterArguments arguments{};
  Tiles& tiles = arguments.tiles;
  arguments.channel_slices = Divisor(ceil_div(shape.x.channels, kSlice));
  const int units = int(shape.axis.taps) * arguments.channel_slices.value, groups = ceil_div(units, kUnits);
  if (groups > warps) return false;
  const int all_slices = ceil_div(shape.y.channels, kSlice), filter_tiles = ceil_div(all_slices, warps / groups);
  arguments.groups = Divisor(groups);
  arguments.units = ceil_div(units, groups);
  tiles.slices = Divisor(ceil_div(all_slices, filter_tiles));
  tiles.lanes = 32 * warps / arguments.lane_threads();
  const int threads = arguments.lane_threads() * tiles.lanes;
  arguments.x = patch_of(shape.x, shape.axis.pad, shape.x.channels / kOctet, threads);
  arguments.dy = patch_of(shape.y, 0, std::min(shape.y.channels, tiles.slices.value * kSlice) / kOctet, threads);
  auto resize = [&](int pixels) {
    arguments.x.pixels = pixels + int(shape.axis.reach() - 1);
    arguments.dy.pixels = pixels;
    return arguments.x.bytes() + arguments.dy.bytes();
  };
  const int resident =
      fit_ring(tiles, shape, request.device, shape.y.length, kFilterStepPixels, 32 * kFilterWarps / threads,
               ceil_div(all_slices, tiles.slices.value), resize, [&] { return arguments.shared_bytes(); });
  if (resident == 0) return false;

  const parts::FilterSums sums(request, Layout::kChannelsLast, tiles.walk);
  Plan plan{text(shape.parts.prefix(), tiles.slices.value * kSlice, "x", warps),
            estimate(request, shape.parts, arguments, resident)};
  sums.charge(plan, request.device);
  if (plan.microseconds > request.microseconds_to_beat) return true;
  plan.run = [arguments, sums, type = request.problem.type(), parts = shape.parts](const Buffers& buffers,
                                                                                   Context& context) {
    FilterArguments call = arguments;
    call.x.data = static_cast<const uint16_t*>(buffers.x);
    call.dy.data = static_cast<const uint16_t*>(buffers.y);
    call.input = parts.input(buffers);
    call.filters = sums.filters(buffers);
    call.biases = sums.biases(buffers);
    launch_filter(context, type, call);
    sums.add(context, buffers);
  };
  plans.push_back(std::move(plan));
  return true;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  Shape shape{parts::Parts(request)};
  if (const Refusal refusal = examine(request, shape)) return refusal;
  const size_t first = plans.size();
  Refusal refusal = "needs a filter that fits a block's registers";
  if (request.problem.pass != Pass::kBackwardFilter) {
    refusal = plan_data(request, shape, plans);
  } else if (offer_filter(request, shape, kFilterWarps, plans)) {
    offer_filter(request, shape, kFilterWarps / 2, plans);
  }
  return plans.size() > first ? nullptr : refusal;
}

const Registration kSolver({"implicit_gemm.resident", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kSm80 | kSixteenBitData | kNoStrictMath | kShortOffsets,
                            kInput | kDataParts | kBiasGradient});

}  // namespace
}  // namespace convprim::resident
