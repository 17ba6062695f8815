// chain.pointwise: two 1x1 layers, of which the second has few enough filters for a warpgroup's registers.
#include <algorithm>

#include "chain/chain.h"
#include "chain/pointwise/kernel.h"
#include "core/error.h"
#include "gpu/cost.h"
#include "runtime/front.h"

namespace convprim::chain {
namespace pointwise {
namespace {

constexpr int kMostChannels = 4096;

// From one pixel to the next, through all images. It is 0 if that is not one number.
int64_t pixel_stride(const Tensor& tensor) {
  if (tensor.pixels() == 1) return tensor.dims[kN] > 1 ? tensor.strides[kN] : tensor.dims[kC];
  const bool has_flat_batch = tensor.dims[kN] == 1 || tensor.strides[kN] == tensor.pixels() * tensor.pixel_stride();
  return tensor.is_flat_from(kD) && has_flat_batch ? tensor.pixel_stride() : 0;
}

CUtensorMap map_of(DataType type, const void* data, int64_t channels, int64_t lines, int64_t line_stride) {
  return tiled_map({type, 2, {channels, lines}, {1, line_stride}}, data, {kBox, kBox, 1, 1, 1});
}

// Each ring gets what it cannot do without, and then they grow in the order in which that helps.
bool fit_rings(Arguments& arguments, const Link& first, int width, const DeviceFacts& device) {
  const int warpgroups = warpgroups_for(width), in = arguments.boxes(), out = ceil_div(width, kBox);
  const bool stages = first.is_kept || first.epilogue.has_residual;
  arguments.filter_slots = in + out;
  arguments.end_slots = std::max(in, 2);
  arguments.hidden_slots = stages ? 2 : 0;
  auto fits = [&] { return arguments.shared_bytes(warpgroups) <= device.shared_bytes; };
  auto grow = [&](int& slots, int most) {
    while (slots < most && fits()) ++slots;
    if (!fits()) --slots;
  };
  if (!fits()) return false;
  grow(arguments.filter_slots, 2 * (in + out));
  grow(arguments.hidden_slots, stages ? 3 : 0);
  grow(arguments.end_slots, in + out);
  grow(arguments.hidden_slots, stages ? 4 : 0);
  grow(arguments.filter_slots, 3 * (in + out));
  return true;
}

// The warpgroups' products, and their work on the hidden sums, overlap in part.
double estimate(const Links& links, const DeviceFacts& device, const Arguments& arguments, int width) {
  constexpr double kBoxCycles = 150, kSmoothCycles = 530, kStagingCycles = 650, kTensorCycles = 3.7;
  constexpr double kOverlap = 0.5, kTileCycles = 1500;
  constexpr double kMemoryCost = 1.08, kMemoryOverlap = 0.25, kStartMicroseconds = 4;
  const double tensor = kTensorCycles * (round_up(arguments.channels, kBox / 2) + width);
  const double finish = kBoxCycles + (links[0].epilogue.is_smooth() ? kSmoothCycles : 0) +
                        (arguments.hidden_slots > 0 ? kStagingCycles : 0);
  const double tile =
      kTileCycles + warpgroups_for(width) * arguments.first.boxes() * overlapped(tensor, finish, kOverlap);
  auto bytes = double(links[0].problem.x.bytes());
  for (const Link& link : links)
    bytes += double(link.problem.y.bytes()) * (int(link.is_kept) + int(link.epilogue.has_residual));
  return kStartMicroseconds +
         roofline(device, waves_of(device, arguments.tiles) * tile, kMemoryCost * bytes, kMemoryOverlap);
}

void run(const Links& links, const Arguments& planned, int width, const std::vector<Buffers>& buffers,
         Context& context) {
  Arguments call = planned;
  const DataType type = links[0].problem.type();
  call.input = map_of(type, buffers[0].x, call.channels, call.pixels, pixel_stride(links[0].problem.x));
  for (int i = 0; i < 2; ++i) {
    Layer& layer = i == 0 ? call.first : call.second;
    const Tensor& w = links[i].problem.w;
    layer.filter = map_of(type, buffers[i].w, w.dims[kC], layer.filters, w.strides[kN]);
    layer.epilogue = buffers[i].epilogue.as<float>();
    layer.output = static_cast<uint16_t*>(buffers[i].y);
    if (layer.epilogue.residual != nullptr)
      layer.residual = map_of(type, layer.epilogue.residual, layer.filters, call.pixels, layer.pixel_stride);
    if (w.is_packed(Layout::kChannelsLast)) call.lookahead.set(i, buffers[i].w, int64_t(w.bytes()));
  }
  call.reversed = Front::reverses(context, buffers[0].x, buffers[1].y);
  launch(context, type, width, std::min(call.tiles, context.facts.multiprocessors), call);
}

}  // namespace
}  // namespace pointwise

void offer_pointwise(const Links& links, const DeviceFacts& device, std::vector<Kernel>& kernels) {
  using namespace pointwise;  // NOLINT(google-build-using-namespace)
  auto suits = [](const Link& link) {
    const Problem& problem = link.problem;
    return is_matrix_product(problem) && problem.channels() <= kMostChannels && problem.w.strides[kN] > 0 &&
           pixel_stride(problem.x) > 0 && pixel_stride(problem.y) > 0;
  };
  if (links.size() != 2 || !suits(links[0]) || !suits(links[1]) || links[1].epilogue.is_smooth()) return;
  const Tensor &x = links[0].problem.x, &hidden = links[0].problem.y, &y = links[1].problem.y;
  const int* const width = std::lower_bound(std::begin(kWidths), std::end(kWidths), y.dims[kC]);
  if (width == std::end(kWidths)) return;

  Arguments arguments{};
  arguments.pixels = int(x.dims[kN] * x.pixels());
  arguments.channels = int(x.dims[kC]);
  arguments.tiles = ceil_div(arguments.pixels, warpgroups_for(*width) * kBox);
  arguments.first.filters = int(hidden.dims[kC]);
  arguments.first.pixel_stride = int(pixel_stride(hidden));
  arguments.second.filters = int(y.dims[kC]);
  arguments.second.pixel_stride = int(pixel_stride(y));
  if (!fit_rings(arguments, links[0], *width, device)) return;
  kernels.push_back(
      {text("chain.pointwise/", *width), Algorithm::kImplicitGemm, estimate(links, device, arguments, *width),
       [links, arguments, index = int(width - kWidths)](const std::vector<Buffers>& buffers, Context& context) {
         pointwise::run(links, arguments, index, buffers, context);
       }});
}

}  // namespace convprim::chain
