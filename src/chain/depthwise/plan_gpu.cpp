// chain.depthwise: a depthwise 3x3 layer with the 1x1 layer before it, or after it, or both.
#include <algorithm>

#include "chain/chain.h"
#include "chain/depthwise/kernel.h"
#include "core/error.h"
#include "gpu/cost.h"
#include "gpu/residency.h"
#include "runtime/front.h"

namespace convprim::chain {
namespace depthwise {
namespace {

constexpr int kMostChannels = 4096, kMostRows = 28;

// The links by their jobs.
struct Roles {
  const Link *expansion = nullptr, *depthwise = nullptr, *projection = nullptr;
  int depth = 0;
};

// -1 if there is none.
template <int... kDepths>
int depth_for(int64_t channels, std::integer_sequence<int, kDepths...> /*depths*/) {
  for (const int depth : {kDepths...})
    if (16 * depth >= channels) return depth;
  return -1;
}

bool is_depthwise_3x3(const Problem& problem) {
  const Axis &depth = problem.axes[0], &rows = problem.axes[1], &columns = problem.axes[2];
  auto suits = [&](const Axis& axis) { return axis.taps == kTaps && axis.dilation == 1 && axis.stride == rows.stride; };
  return problem.groups == problem.channels() && problem.groups == problem.filters() &&
         problem.groups <= kMostChannels && depth.is_absent() && rows.stride <= 2 && suits(rows) && suits(columns);
}

bool assign(const Links& links, Roles& roles) {
  size_t next = 0;
  auto take = [&](bool (*suits)(const Problem&)) {
    return next < links.size() && suits(links[next].problem) ? &links[next++] : nullptr;
  };
  roles = {take(is_matrix_product), take(is_depthwise_3x3), take(is_matrix_product)};
  if (roles.depthwise == nullptr || next < 2 || next < links.size()) return false;
  if (roles.expansion != nullptr) roles.depth = depth_for(roles.expansion->problem.channels(), Depths{});
  const bool passes_on = std::none_of(links.begin(), links.end() - 1,
                                      [](const Link& link) { return link.is_kept || link.epilogue.has_residual; });
  return passes_on && roles.depth >= 0 && !roles.depthwise->epilogue.has_residual &&
         (roles.projection == nullptr || !roles.projection->epilogue.is_smooth());
}

Image image_of(const Tensor& tensor) {
  return {int(tensor.dims[kH]),    int(tensor.dims[kW]),    int(tensor.dims[kC]),
          int(tensor.strides[kN]), int(tensor.strides[kH]), int(tensor.strides[kW])};
}

// It has no rows yet.
Arguments arguments_for(const Links& links, const Roles& roles) {
  const Problem& problem = roles.depthwise->problem;
  Arguments arguments{};
  arguments.stride = int(problem.axes[1].stride);
  arguments.channels = int(problem.channels());
  arguments.groups = Divisor(ceil_div(arguments.channels, kGroup));
  arguments.octets = Divisor(2 * (roles.depth > 0 ? roles.depth : arguments.groups.value));
  arguments.top_pad = int(problem.axes[1].pad);
  arguments.left_pad = int(problem.axes[2].pad);
  arguments.row_stride = int(problem.w.strides[kH]);
  arguments.column_stride = int(problem.w.strides[kW]);
  auto clips = [](const Link* link) {
    return link == nullptr || link->epilogue.mode == ActivationMode::kRelu ||
           link->epilogue.mode == ActivationMode::kClippedRelu;
  };
  arguments.clips = clips(roles.expansion) && clips(roles.depthwise);
  arguments.x = image_of(links.front().problem.x);
  arguments.y = image_of(links.back().problem.y);
  arguments.across = Divisor(ceil_div(arguments.y.width, tile_width(arguments.stride)));
  arguments.filter_groups = Divisor(ceil_div(arguments.y.channels, kGroup));
  return arguments;
}

struct Shape {
  Arguments arguments;
  int blocks, warps, resident;
  double microseconds = INFINITY;
};

// A multiprocessor is bound by the instructions that it issues, or with few warps by the path of a single one.
double estimate(const Links& links, const Roles& roles, const DeviceFacts& device, const Shape& shape) {
  constexpr double kRow = 100, kDownRow = 55, kDepth = 9, kSmooth = 45, kItem = 200, kStep = 90, kProjection = 300,
                   kCopy = 20;
  constexpr double kIssueCycles = 0.33, kLatencyCycles = 3, kBlockCycles = 3000, kOverlap = 0.3,
                   kStartMicroseconds = 2.5;
  const Arguments& arguments = shape.arguments;
  const int smooth =
      int(roles.depthwise->epilogue.is_smooth()) + int(roles.depth > 0 && roles.expansion->epilogue.is_smooth());
  const double row =
      (arguments.stride == 1 ? kRow : kDownRow) + kDepth * roles.depth + (roles.depth > 0 ? 24 : 0) + kSmooth * smooth;
  const double band = kItem + row * ((arguments.band_rows - 1) * arguments.stride + kTaps);
  const int steps = ceil_div(arguments.channels, 2 * kGroup);
  const bool projects = roles.projection != nullptr;
  const int stores =
      projects ? ceil_div(arguments.lines(), kLines) * arguments.filter_groups.value : arguments.lines() * steps;
  const double store = projects ? kProjection + kStep * steps : kStep / 2;
  const double copy = kCopy * arguments.patch_rows * kColumns * arguments.octets.value / 32;

  const double issue = kIssueCycles * (copy + arguments.items * band + stores * store);
  const double path =
      kBlockCycles + kLatencyCycles * (copy / shape.warps + ceil_div(arguments.items, shape.warps) * band +
                                       ceil_div(stores, shape.warps) * store);
  const int blocks = ceil_div(shape.blocks, device.multiprocessors);
  const double cycles = overlapped(blocks * issue, ceil_div(blocks, shape.resident) * path, kOverlap);
  const double bytes = double(links.front().problem.x.bytes() + links.back().problem.y.bytes());
  return kStartMicroseconds + roofline(device, cycles, bytes, kOverlap);
}

void offer(const Links& links, const Roles& roles, const Shape& shape, std::vector<Kernel>& kernels) {
  const Arguments& tiled = shape.arguments;
  const int bands = tiled.items / tiled.groups.value;
  auto run = [links, shape, depth = roles.depth](const std::vector<Buffers>& buffers, Context& context) {
    Arguments call = shape.arguments;
    Layer* const layers[] = {&call.expansion, &call.depthwise, &call.projection};
    for (int i = 0; i < int(links.size()); ++i) {
      const Tensor& w = links[i].problem.w;
      const Epilogue<float> epilogue = buffers[i].epilogue.as<float>();
      const float ceiling =
          epilogue.activation.mode == ActivationMode::kClippedRelu ? epilogue.activation.parameter : INFINITY;
      *layers[i + int(depth == 0)] = {static_cast<const uint16_t*>(buffers[i].w), int(w.strides[kN]), epilogue,
                                      ceiling};
      if (w.is_packed(Layout::kChannelsLast)) call.lookahead.set(i, buffers[i].w, int64_t(w.bytes()));
    }
    const float ceiling = call.depthwise.ceiling;
    call.ceiling_bits = links[0].problem.type() == DataType::kHalf ? Half(ceiling).bits : Bfloat16(ceiling).bits;
    call.input = static_cast<const uint16_t*>(buffers.front().x);
    call.output = static_cast<uint16_t*>(buffers.back().y);
    call.reversed = Front::reverses(context, call.input, call.output);
    launch(context, links[0].problem.type(), depth, shape.blocks, shape.warps, call);
  };
  kernels.push_back({text("chain.depthwise/", tiled.rows, "x", bands, "x", shape.warps), Algorithm::kDirect,
                     shape.microseconds, run});
}

// Offers the best division of tiles of so many rows among warps.
void offer_rows(const Links& links, const Roles& roles, const DeviceFacts& device, Arguments arguments, int rows,
                std::vector<Kernel>& kernels) {
  constexpr int kMostResident = 5, kLeastBandRows = 4;
  arguments.rows = rows;
  arguments.patch_rows = (rows - 1) * arguments.stride + kTaps;
  arguments.down = Divisor(ceil_div(arguments.y.height, rows));
  const int blocks = int(links[0].problem.batch()) * arguments.down.value * arguments.across.value;
  const int room = std::min(kMostResident, room_for_blocks(device, arguments.shared_bytes()));
  Shape best{};
  for (int bands = 1; bands == 1 || bands * kLeastBandRows <= rows; bands *= 2) {
    arguments.band_rows = ceil_div(rows, bands);
    arguments.items = ceil_div(rows, arguments.band_rows) * arguments.groups.value;
    int last = 0;
    for (int resident = 1; resident <= room; ++resident) {
      const int most = most_warps(roles.depth);
      const int warps = ceil_div(arguments.items, ceil_div(arguments.items, most / resident));
      if (warps == std::exchange(last, warps)) continue;
      Shape shape{arguments, blocks, warps, std::min(room, most / warps)};
      shape.microseconds = estimate(links, roles, device, shape);
      if (shape.microseconds < best.microseconds) best = shape;
    }
  }
  if (room > 0) offer(links, roles, best, kernels);
}

}  // namespace
}  // namespace depthwise

void offer_depthwise(const Links& links, const DeviceFacts& device, std::vector<Kernel>& kernels) {
  depthwise::Roles roles;
  if (!depthwise::assign(links, roles)) return;
  const depthwise::Arguments arguments = depthwise::arguments_for(links, roles);
  int last = 0;
  for (const int most : {depthwise::kMostRows, 16, 10, 8, 5, 4, 2}) {
    const int rows = ceil_div(arguments.y.height, ceil_div(arguments.y.height, most));
    if (rows != std::exchange(last, rows)) depthwise::offer_rows(links, roles, device, arguments, rows, kernels);
  }
}

}  // namespace convprim::chain
