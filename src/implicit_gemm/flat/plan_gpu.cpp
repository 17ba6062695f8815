// implicit_gemm.flat: 3x3 layers with small groups on channels-first planes, which need no transposition.
#include <algorithm>

#include "core/error.h"
#include "gpu/cost.h"
#include "gpu/planes.h"
#include "gpu/residency.h"
#include "gpu/split_k.h"
#include "implicit_gemm/flat/kernels.h"

namespace convprim::flat {
namespace {

constexpr int kRoundPixels = kWarps * kStepPixels;  // which keep all of a block's warps busy

bool has_chunks(const Request& request, int chunk_bytes) {
  return has_plane_vectors(request.problem.x, request.alignment.x, chunk_bytes) &&
         has_plane_vectors(request.problem.y, request.alignment.y, chunk_bytes);
}

// All but the tiles.
Arguments arguments_of(const Request& request, const Shape& shape, int merged) {
  const Problem& problem = request.problem;
  const int width = int(problem.x.dims[kW]);
  const auto planes = [&](const Tensor& tensor, int reach) {
    const int group = int(tensor.dims[kC] / problem.groups);
    return Planes{int(tensor.strides[kN]), int(tensor.strides[kC]), Divisor(group), merged * group,
                  round_up(reach, kVectorBytes / shape.element_bytes)};
  };
  Arguments arguments{shape, planes(problem.input(), shape.reduces ? width : width + 1),
                      planes(problem.pass == Pass::kBackwardData ? problem.x : problem.y, 1),
                      Divisor(problem.groups / merged)};
  arguments.width = Divisor(width);
  arguments.pixels = int(problem.x.pixels());
  arguments.chunk_bytes = has_chunks(request, kVectorBytes) ? kVectorBytes : kVectorBytes / 2;
  return arguments;
}

// Cuts a plane into even tiles of at most `most_pixels`, and divides them among one wave of blocks. Returns how many of
// those a multiprocessor holds.
int set_tiles(const Request& request, int most_pixels, Arguments& arguments) {
  const Shape& shape = arguments.shape;
  const int even = ceil_div(arguments.pixels, ceil_div(arguments.pixels, most_pixels));
  const int whole = round_up(even, kRoundPixels);
  const bool is_even_enough = whole < arguments.pixels && (arguments.pixels - 1) % whole >= whole / 2;
  arguments.tile_pixels = is_even_enough ? whole : round_up(even, kStepPixels);
  arguments.image_tiles = Divisor(ceil_div(arguments.pixels, arguments.tile_pixels));
  arguments.tiles = int(request.problem.batch()) * arguments.image_tiles.value;
  // An odd multiple of the bytes that a warp reads of each channel spreads the channels over the banks.
  const int read = shape.reduces && shape.element_bytes == 2 ? 16 : 32;
  for (Planes* planes : {&arguments.in, &arguments.out})
    planes->pitch = (ceil_div((arguments.tile_pixels + 2 * planes->halo) * shape.element_bytes, read) | 1) * read;
  arguments.stage_bytes = shape.channels() * (arguments.in.pitch + (shape.reduces ? arguments.out.pitch : 0));
  const int totals_bytes = kWarps * shape.channels() * shape.channels() * kTaps * int(sizeof(float));
  arguments.shared_bytes = std::max(shape.stages_start() + 2 * arguments.stage_bytes, shape.reduces ? totals_bytes : 0);
  // Where registers leave room for a further block, a grid that starts early spreads unevenly over the card.
  if (shape.octets == shape.least_octets())
    arguments.shared_bytes =
        std::max(arguments.shared_bytes, shared_share(request.device, shape.blocks() + 1) + kVectorBytes);
  const int resident = std::min(shape.blocks(), room_for_blocks(request.device, arguments.shared_bytes));
  constexpr int kMostSummedPixels = 1 << 16;  // by a block, since the tensor cores truncate as they add
  const int least = shape.reduces ? ceil_div(arguments.tiles, kMostSummedPixels / arguments.tile_pixels) : 1;
  arguments.splits =
      std::clamp(resident * request.device.multiprocessors / arguments.bundles.value, least, arguments.tiles);
  return resident;
}

// The constants are fitted together to timings on an H100.
double estimate(const Request& request, const Arguments& arguments, int resident) {
  // Cycles of a multiprocessor for an octet: of a step, and of its epilogue. Then for a product.
  constexpr double kDataCycles = 7.8, kFilterCycles = 6.56, kEpilogueCycles = 10.3, kProductCycles = 3.11;
  // The same for a block, by the square of its octets.
  constexpr double kFilterLoadCycles = 106, kTotalsCycles = 346;
  // Cycles of a block that is alone: for a tile, for an octet of a step, and by the square of its octets.
  constexpr double kTileLatency = 1350, kStepLatency = 98.6, kBlockLatency = 181;
  constexpr double kMemoryShare = 1.05, kHaloShare = 0.28, kOverlap = 0.202, kFirstOverlap = 0.842, kDataStart = 1.07,
                   kFilterStart = 0.263;
  const Problem& problem = request.problem;
  const Shape& shape = arguments.shape;
  const double octets = shape.octets, words = octets * shape.element_bytes / 2;
  const double step = (shape.reduces ? kFilterCycles * words : kDataCycles * octets) +
                      kProductCycles * kTaps * words * octets / 2 * tensor_slowness(request.device) +
                      (request.epilogue.is_empty() ? 0 : kEpilogueCycles * octets);
  const double steps = double(arguments.pixels) / arguments.image_tiles.value / kStepPixels;
  const double blocks = waves_of(request.device, int64_t(arguments.bundles.value) * arguments.splits);
  const double tiles = double(arguments.tiles) / arguments.splits;
  const double busy =
      blocks * (tiles * steps * step + (shape.reduces ? kTotalsCycles : kFilterLoadCycles) * octets * octets);
  const double tile = kTileLatency + kStepLatency * octets * ceil_div(arguments.tile_pixels, kRoundPixels);
  const double alone = std::ceil(blocks / resident) * (std::ceil(tiles) * tile + kBlockLatency * octets * octets);
  const double halos = 2.0 * arguments.in.halo * (arguments.image_tiles.value - 1) / arguments.pixels;
  const double bytes = problem.bytes() + kHaloShare * halos * double(problem.input().bytes());
  const double overlap = kOverlap + kFirstOverlap / tiles;  // nothing hides the loads of a block's first tile
  return (shape.reduces ? kFilterStart : kDataStart) +
         roofline(request.device, std::hypot(busy, alone), kMemoryShare * bytes, overlap);
}

Plan plan_of(const Request& request, const Arguments& arguments, int resident) {
  const Problem& problem = request.problem;
  Plan plan{text(arguments.tile_pixels), estimate(request, arguments, resident)};
  if (!arguments.shape.reduces) {
    plan.run = [=, plain = PlainSum(problem)](const Buffers& buffers, Context& context) {
      launch_data(context, problem, arguments, buffers, plain.on(buffers));
    };
    return plan;
  }
  const SplitK split(problem.w, problem.w.packed(Layout::kChannelsLast), arguments.splits, true);
  split.charge(plan, request.device);
  plan.least_workspace = plan.workspace;
  plan.run = [=, type = problem.type(), plain = PlainSum(problem)](const Buffers& buffers, Context& context) {
    split.run(context, {buffers.w, buffers.epilogue, plain.on(buffers)}, buffers.workspace,
              [&](const SumTarget& target) {
                launch_filter(context, type, arguments, buffers, static_cast<float*>(target.data));
              });
  };
  return plan;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr int kMostWidth = 1024;  // whose halos would fill shared memory
  const Problem& problem = request.problem;
  const auto keeps_size = [](const Axis& axis) {
    return axis.taps == kSide && axis.stride == 1 && axis.dilation == 1 && axis.pad == 1 && axis.output == axis.input;
  };
  if (!problem.axes[0].is_absent() || !keeps_size(problem.axes[1]) || !keeps_size(problem.axes[2]))
    return "needs a 3x3 filter with a padding of 1, and no stride or dilation";
  if (problem.x.dims[kW] % 2 != 0 || problem.x.dims[kW] > kMostWidth || !has_chunks(request, kVectorBytes / 2))
    return "needs packed channels-first planes of an even width up to 1,024, in multiples of 8 bytes";
  Shape shape{problem.pass == Pass::kBackwardFilter, element_bytes(problem.type())};
  const int64_t group = std::max(problem.group_channels(), problem.group_filters());
  if (group > shape.most_octets() * kOctet) return "needs few channels to a group";
  shape.octets = std::max(shape.least_octets(), int(ceil_div(group, kOctet)));
  int merged = int(shape.channels() / group);
  while (problem.groups % merged != 0) --merged;

  Arguments arguments = arguments_of(request, shape, merged);
  const size_t offered = plans.size();
  for (const int most_pixels : {64, 128, 256, 320, 448, 640}) {
    const int last = arguments.tile_pixels, resident = set_tiles(request, most_pixels, arguments);
    if (resident > 1 && arguments.tile_pixels != last) plans.push_back(plan_of(request, arguments, resident));
  }
  return plans.size() > offered ? nullptr : "finds no tile that fits in shared memory";
}

const Registration kRegistration({"implicit_gemm.flat", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                                  kSm80 | kNoDouble | kNoFloatMath | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::flat
