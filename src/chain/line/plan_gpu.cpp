// chain.line: two 1-D layers whose filters both fit in shared memory.
#include <algorithm>

#include "chain/chain.h"
#include "chain/line/kernel.h"
#include "core/error.h"
#include "gpu/cost.h"
#include "runtime/front.h"

namespace convprim::chain {
namespace line {
namespace {

constexpr int kLeastGroups = 2, kMostReach = 1 << 10;

bool suits(const Link& link) {
  const Axis& columns = link.problem.axes[2];
  return link.problem.groups == 1 && link.problem.has_one_axis() && columns.stride == 1 &&
         columns.reach() <= kMostReach && columns.position_bound() <= 1 << 29;
}

Sequence sequence_of(const Tensor& tensor) {
  return {int(tensor.dims[kW]), int(tensor.dims[kC]), int(tensor.strides[kN]), int(tensor.strides[kW])};
}

Layer layer_of(const Problem& problem) {
  const Axis& axis = problem.axes[2];
  const int64_t* strides = problem.w.strides;
  return {
      nullptr,       int(strides[kN]),      int(strides[kW]), int(axis.taps), axis.taps > 1 ? int(axis.dilation) : 0,
      int(axis.pad), sequence_of(problem.y)};
}

// A product reads both operands from shared memory, which bounds it. One warpgroup's other work hides behind the
// products of the rest.
double estimate(const Links& links, const DeviceFacts& device, const Arguments& arguments) {
  constexpr double kProductCycles = 2, kTileCycles = 2000, kTileLatency = 5500, kSmoothCycles = 700;
  constexpr double kFilterCycles = 0.03, kMemoryCost = 1.1, kMemoryOverlap = 0.3, kStartMicroseconds = 2.5;
  const double products = kProductCycles * (arguments.first.taps + arguments.second.taps) * (64 + arguments.width);
  const double busy = products + kTileCycles + (links[0].epilogue.is_smooth() ? kSmoothCycles : 0);
  const double tiles = waves_of(device, arguments.tiles), rounds = std::ceil(tiles / arguments.groups);
  const double cycles = std::max(tiles * busy, rounds * (busy + kTileLatency));
  // A residual is most often x itself.
  const auto bytes = double(links[0].problem.x.bytes() + links[1].problem.y.bytes());
  return kStartMicroseconds + kFilterCycles * arguments.buffer_start(0) / device.cycles_per_us +
         roofline(device, cycles, kMemoryCost * bytes, kMemoryOverlap);
}

void run(const Links& links, Arguments call, const std::vector<Buffers>& buffers, Context& context) {
  call.x = static_cast<const uint16_t*>(buffers[0].x);
  call.y = static_cast<uint16_t*>(buffers[1].y);
  for (int i = 0; i < 2; ++i) {
    Layer& layer = i == 0 ? call.first : call.second;
    const Tensor& w = links[i].problem.w;
    layer.filter = static_cast<const uint16_t*>(buffers[i].w);
    layer.epilogue = buffers[i].epilogue.as<float>();
    if (w.is_packed(Layout::kChannelsLast)) call.lookahead.set(i, buffers[i].w, int64_t(w.bytes()));
  }
  call.reversed = Front::reverses(context, call.x, call.y);
  launch(context, links[0].problem.type(), std::min(call.tiles, context.facts.multiprocessors), call);
}

}  // namespace
}  // namespace line

void offer_line(const Links& links, const DeviceFacts& device, std::vector<Kernel>& kernels) {
  using namespace line;  // NOLINT(google-build-using-namespace)
  if (links.size() != 2 || !suits(links[0]) || !suits(links[1])) return;
  const Link &first = links[0], &second = links[1];
  if (first.is_kept || first.epilogue.has_residual || second.epilogue.is_smooth() ||
      !first.input_activation.is_piecewise_linear())
    return;
  const int64_t channels = std::max({first.problem.channels(), first.problem.filters(), second.problem.filters()});
  const int* const width = std::lower_bound(std::begin(kWidths), std::end(kWidths), channels);
  if (width == std::end(kWidths)) return;

  Arguments arguments{};
  arguments.input = sequence_of(first.problem.x);
  arguments.input_activation = {first.input_activation.mode, float(first.input_activation.parameter)};
  arguments.first = layer_of(first.problem);
  arguments.second = layer_of(second.problem);
  arguments.width = *width;
  if (2 * arguments.outputs() < rows_for(*width)) return;
  const int rows = rows_for(*width) + std::max(arguments.first.halo(), arguments.second.halo());
  arguments.buffer_bytes = round_up(rows * *width * 2, kSwizzleAlignment);
  arguments.image_tiles = Divisor(ceil_div(arguments.second.output.length, arguments.outputs()));
  arguments.tiles = int(first.problem.batch() * arguments.image_tiles.value);
  arguments.groups = kMostGroups;
  while (arguments.shared_bytes() > device.shared_bytes)
    if (--arguments.groups < kLeastGroups) return;
  kernels.push_back({text("chain.line/", *width), Algorithm::kImplicitGemm, estimate(links, device, arguments),
                     [links, arguments](const std::vector<Buffers>& buffers, Context& context) {
                       line::run(links, arguments, buffers, context);
                     }});
}

}  // namespace convprim::chain
