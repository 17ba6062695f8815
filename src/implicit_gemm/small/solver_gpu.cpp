// Plans for the kernel for small layers: for each of its warp tiles, the division that should be fastest.
#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "implicit_gemm/small/layout.h"

namespace convprim::small {
namespace {

constexpr double kMostOperations = 16e9;  // beyond which kernels on wgmma always win
constexpr int kMostWarpSlices = 32;       // of a piece: a lane keeps the offsets of each
constexpr int kAccurateDepth = 288;       // tensor cores truncate as they add, which shows in a longer float sum

int tiles(const Geometry& geometry, const Division& division) {
  return geometry.groups * ceil_div(geometry.filters, division.filters()) *
         ceil_div(geometry.pixels, division.pixels());
}

// Infinite if the division does not fit.
double microseconds(const Request& request, const Geometry& geometry, const Division& division) {
  const DeviceFacts& device = request.device;
  const int size = geometry.element_bytes, splits = division.splits();
  const int slices = geometry.taps * division.piece * size / kSliceBytes;
  if (geometry.channels % division.piece != 0 || geometry.channels < division.cluster * division.piece ||
      slices > kMostWarpSlices * splits)
    return INFINITY;
  const int pieces = ceil_div(geometry.channels / division.piece, division.cluster);
  const bool split_floats = size == 4 && request.problem.math != Math::kTf32;
  if (split_floats && pieces * ceil_div(slices, splits) * 8 > kAccurateDepth) return INFINITY;
  const Memory memory(geometry, division);
  if (memory.bytes > device.shared_bytes) return INFINITY;
  const WarpTile& tile = kWarpTiles[division.tile];
  auto reads = [&](const Box& box, int count) { return count / (size == 2 && box.channel_pitch > 2 ? 2 : 4); };
  const double multiply =
      double(slices) * kWarps / splits * (reads(memory.data, tile.pixels) + reads(memory.filter, tile.filters)) * (split_floats ? 1.6 : 1.1);
  const double copy = memory.stage_bytes / 64.0 + memory.data.places * memory.data.lines / 16.0;
  const double block = copy + pieces * (multiply + 150) + (pieces - 1) * copy / 2 + tile.filters * tile.pixels / 2.0 +
                       division.filters() * division.pixels() / 8.0 / division.cluster + (division.cluster > 1 ? 500 : 0);
  const int waves = ceil_div(tiles(geometry, division) * division.cluster, device.multiprocessors);
  return 1.7 + (memory.bytes > 113 << 10 ? 0.8 : 0) + waves * block / device.cycles_per_us;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  if (!request.device.is_hopper()) return "needs a Hopper card";
  if (request.problem.operations() > kMostOperations) return "is for small layers";
  Geometry geometry{};
  if (const Refusal refusal = examine(request, geometry)) return refusal;
  std::vector<std::pair<double, Division>> all;
  for (int tile = 0; tile < 3; ++tile)
    for (int f = 1; f <= 4; f *= 2)
      for (int p = 1; p * f <= 8; p *= 2)
        for (int cluster : {1, 2, 3, 4, 6, 8})
          for (int piece = kSliceBytes / geometry.element_bytes; piece <= 512; piece *= 2) {
            const Division division{tile, f, p, cluster, piece};
            const double time = microseconds(request, geometry, division);
            if (std::isfinite(time)) all.emplace_back(time, division);
          }
  std::sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.first < b.first; });
  const int each = getenv("EACH") ? atoi(getenv("EACH")) : 1;
  int taken[3] = {};
  for (const auto& [time, d] : all) {
    if (taken[d.tile]++ >= each) continue;
    Plan& plan = plans.emplace_back();
    plan.variant = text("t", d.tile, "f", d.filter_warps, "p", d.pixel_warps, "c", d.cluster, "k", d.piece);
    plan.microseconds = time;
    plan.run = [problem = request.problem, geometry, division = d](const Buffers& buffers, Context& context) {
      launch_kernel(context, problem, geometry, division, buffers);
    };
  }
  return all.empty() ? "needs a patch and a filter that fit shared memory" : nullptr;
}

const Registration kRegistration({"implicit_gemm.small", Algorithm::kImplicitGemm, Processor::kGpu, plan});

}  // namespace
}  // namespace convprim::small
