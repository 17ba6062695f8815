// direct.small_planes: depthwise forward and backward-data on channels-first planes of at most 64 pixels.
#include <algorithm>

#include "core/solver.h"
#include "direct/small_planes/kernels.h"
#include "gpu/cost.h"

namespace convprim::small_planes {
namespace {

// A step along an axis moves a pixel's place by that axis's step.
Side side_of(const Tensor& tensor, int element_size, const int64_t (&steps)[kSpatialRank], int64_t first_place) {
  // An odd number of vectors spreads the rows of a tile over the banks.
  const int pixels = int(tensor.pixels()), vectors = kChannels * pixels * element_size / kVectorBytes;
  Side side{pixels, int(tensor.strides[kN]), (vectors | 1) * kVectorBytes, {}};
  int16_t* place = side.places;
  for (int d = 0; d < tensor.dims[kD]; ++d)
    for (int h = 0; h < tensor.dims[kH]; ++h)
      for (int w = 0; w < tensor.dims[kW]; ++w)
        *place++ = int16_t(first_place + d * steps[0] + h * steps[1] + w * steps[2]);
  return side;
}

int64_t span_of(const Axis& axis) { return axis.input + (axis.output - 1) * axis.stride; }

Arguments arguments_of(const Problem& problem) {
  Arguments arguments{};
  int64_t x_steps[kSpatialRank], y_steps[kSpatialRank], first_y_place = 0, distances = 1;
  for (int index = kSpatialRank - 1; index >= 0; --index) {
    const Axis& axis = problem.axes[index];
    x_steps[index] = distances;
    y_steps[index] = -axis.stride * distances;
    first_y_place += (axis.output - 1) * axis.stride * distances;
    distances *= span_of(axis);
    arguments.spans[index] = Divisor(span_of(axis));
    arguments.dilations[index] = Divisor(axis.dilation);
    arguments.first_distance[index] = int(axis.pad - (axis.output - 1) * axis.stride);
    arguments.taps[index] = int(axis.taps);
    arguments.tap_strides[index] = int(problem.w.strides[kD + index]);
  }
  const bool forward = problem.pass == Pass::kForward;
  const int bytes = element_bytes(problem.type()), sum_bytes = sizeof(float);
  (forward ? arguments.in : arguments.out) = side_of(problem.x, forward ? bytes : sum_bytes, x_steps, 0);
  (forward ? arguments.out : arguments.in) = side_of(problem.y, forward ? sum_bytes : bytes, y_steps, first_y_place);
  arguments.batch = int(problem.batch());
  arguments.channels = int(problem.channels());
  arguments.distances = int(distances);
  arguments.channel_blocks = Divisor(ceil_div(arguments.channels, kChannels));
  arguments.filter_stride = int(problem.w.strides[kN]);
  return arguments;
}

bool has_whole_vectors(const Tensor& tensor, int alignment) {
  return tensor.is_packed(Layout::kChannelsFirst) && alignment == kVectorBytes &&
         tensor.dims[kC] * tensor.pixels() * element_bytes(tensor.type) % kVectorBytes == 0;
}

double estimate(const Problem& problem, const DeviceFacts& device, const Arguments& arguments) {
  // Cycles of a multiprocessor: to start and to finish, for a block, and for its product of 8 by 8 pixels.
  constexpr double kLatencyCycles = 10100, kBlockCycles = 1110, kFloatTileCycles = 118, kTileCycles = 59.6;
  const double tile_cycles = problem.type() == DataType::kFloat ? kFloatTileCycles : kTileCycles;
  const double each = waves_of(device, arguments.blocks());
  const double tiles = ceil_div(arguments.in.pixels, 8) * ceil_div(arguments.out.pixels, 8);
  return roofline(device, kLatencyCycles + each * (kBlockCycles + tiles * tile_cycles), problem.bytes(), 1);
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (problem.channels() != problem.groups || problem.filters() != problem.groups)
    return "needs one filter and one channel in each group";
  if (std::max(problem.x.pixels(), problem.y.pixels()) > kMostPixels) return "needs planes of at most 64 pixels";
  if (!has_whole_vectors(problem.x, request.alignment.x) || !has_whole_vectors(problem.y, request.alignment.y))
    return "needs packed channels-first images that start on 16 bytes";
  constexpr double kMostDistances = 1024;
  double distances = 1;
  for (const Axis& axis : problem.axes) distances *= double(span_of(axis));
  if (distances > kMostDistances) return "needs shorter strides";
  const Arguments arguments = arguments_of(problem);
  if (arguments.shared_bytes() > request.device.shared_bytes) return "needs more shared memory";

  auto run = [arguments, plain = PlainSum(problem), type = problem.type(), pass = problem.pass](const Buffers& buffers,
                                                                                                Context& context) {
    launch_data(context, type, arguments, pass == Pass::kForward ? buffers.x : buffers.y, buffers.w,
                {buffers.output(pass), buffers.epilogue, plain.on(buffers)});
  };
  plans.push_back({"", estimate(problem, request.device, arguments), 0, 0, run});
  return nullptr;
}

const Registration kRegistration({"direct.small_planes", Algorithm::kDirect, Processor::kGpu, plan,
                                  kDataPass | kSm80 | kNoDouble | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::small_planes
