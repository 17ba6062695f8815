#include "implicit_gemm/thin/filter_tiling.h"

#include <algorithm>
#include <utility>

#include "gpu/residency.h"
#include "gpu/split_k.h"
#include "implicit_gemm/thin/forms.h"
#include "implicit_gemm/thin/model.h"

namespace convprim::thin {
namespace {

// Fitted to timings on an H100.
constexpr double kTileInstructions = 543;
constexpr double kGradientStepInstructions = 28;
constexpr double kEndInstructions = 1360;
constexpr double kGradientStart = 1.14;
constexpr double kPartialStores = 1.22;

// Float sums of more steps than this could drift beyond the promised error.
constexpr int64_t kMaxSteps = 1 << 14;

bool is_split(const Problem& problem) { return problem.type() == DataType::kFloat && problem.math != Math::kTf32; }

int warp_steps(const GradientShape& shape) {
  return ceil_div(shape.rows() / (2 * shape.view.unit_elements()), shape.team_warps);
}

double estimate(const Request& request, const GradientShape& shape, const View& plain) {
  const View& view = shape.view;
  const bool split = is_split(request.problem);
  const double tiles = double(ceil_div(shape.tile.count(view), shape.parts));
  const int a = shape.window.tiles, b = shape.plain.tiles;
  BlockCost cost;
  cost.add_loads(view, shape.window_patch, shape.window_units(), shape.warps(), tiles);
  cost.add_loads(plain, shape.plain_patch, shape.plain_units(), shape.warps(), tiles);
  cost.steps = tiles * warp_steps(shape);
  const double steps = cost.steps * shape.warps();
  cost.products = steps * a * b * (split ? 2 : 1);
  cost.instructions += steps * (kGradientStepInstructions + 4 * a + (view.element_bytes == 4 ? 2 * (a + b) : 0) +
                                (split ? 24 + 12 * a + 9 * a * b : 0)) +
                       shape.warps() * (tiles * kTileInstructions + kEndInstructions);
  cost.wavefronts += steps * (4 * a + 2 * b + 1);
  cost.stores = kPartialStores * double(request.problem.w.elements()) / shape.slabs() / 4;
  return kGradientStart + partial_sums_microseconds(request.device, request.problem.w, shape.parts) +
         kernel_microseconds(request.device, cost, double(shape.slabs()) * shape.parts, shape.warps(),
                             shape.shared_bytes(), request.problem.bytes());
}

// Completes a shape whose teams are set, for blocks that have 1 / resident of a multiprocessor.
void add_shapes(const Request& request, GradientShape shape, int resident, std::vector<GradientShape>& shapes) {
  const View &view = shape.view, plain = pointwise_output(view);
  shape.team_warps = kResidentWarps / resident / shape.teams();
  if (shape.team_warps == 0) return;
  const int room = shared_share(request.device, resident);
  const int64_t most_parts = std::min<int64_t>(std::max(resident * request.device.multiprocessors / shape.slabs(), 1),
                                               splits_that_fit(request));
  const double point_cost = double(shape.window_units()) / (shape.plain_units() + shape.teams() * shape.window.tiles);
  int found = 0;
  for (int rows = 2048; rows >= 32 && found < 2; rows = rows % 3 == 0 ? rows / 3 * 2 : rows / 4 * 3) {
    if (int64_t(rows) * (shape.plain_units() + shape.window_units()) * kUnitBytes > room * 5 / 4) continue;
    if (rows > 64 && request.problem.y.elements() / request.problem.filters() < most_parts * rows / 4) continue;
    const Tile last = shape.tile;
    shape.tile = choose_tile(view, rows, kRowGranule, point_cost);
    if (found > 0 && shape.tile.rows() == last.rows()) continue;
    double points = 1;
    for (int axis = kImage; axis < kAxes; ++axis) points *= view.axes[axis].points(shape.tile.size[axis]);
    if (points * shape.window_units() * kUnitBytes > room) continue;
    shape.window_patch = PatchShape(view, shape.tile, shape.window_units(), view.bundle_inputs());
    shape.plain_patch = PatchShape(plain, shape.tile, shape.plain_units(), plain.bundle_inputs());
    if (shape.plain_patch.plane_slots < shape.rows()) shape.plain_patch.plane_slots += kRowGranule;
    if (shape.shared_bytes() > room) continue;
    const int64_t tiles = shape.tile.count(view), part_tiles = ceil_div(tiles, most_parts);
    if (is_split(request.problem) && part_tiles * warp_steps(shape) > kMaxSteps) continue;
    shape.parts = int(ceil_div(tiles, part_tiles));
    shape.microseconds = estimate(request, shape, plain);
    shapes.push_back(shape);
    ++found;
  }
}

Strips cut(int tiles) {
  const int count = ceil_div(tiles, kMaxWarpTiles);
  return {ceil_div(tiles, count), count, count};
}

void add_teams(const Request& request, const View& view, bool mirrored, std::vector<GradientShape>& shapes) {
  GradientShape shape{view, mirrored};
  shape.window = cut(ceil_div(view.jumps() * view.point_units() * view.unit_elements(), kWindowTile));
  shape.plain = cut(ceil_div(view.bundle_outputs(), kPlainTile));
  const bool whole_units =
      view.bundle_inputs() % view.unit_elements() == 0 && view.bundle_outputs() % view.unit_elements() == 0;
  for (const int resident : {1, 2, 4}) {
    const int warps = kResidentWarps / resident;
    shape.window.per_block = ceil_div(shape.window.count, ceil_div(shape.window.count, warps));
    const int most = std::min(warps / shape.window.per_block, shape.plain.count);
    for (int strips = most, last = 0; strips > 0 && strips * 4 >= most; strips /= 2) {
      shape.plain.per_block = ceil_div(shape.plain.count, ceil_div(shape.plain.count, strips));
      if (std::exchange(last, shape.plain.per_block) == shape.plain.per_block) continue;
      const bool whole = whole_units && shape.window.slabs() == 1 && shape.plain.slabs() == 1;
      for (shape.block_bundles = 1; shape.block_bundles <= (whole ? std::min(view.bundles(), 8) : 1);
           shape.block_bundles *= 2)
        add_shapes(request, shape, resident, shapes);
    }
  }
}

}  // namespace

std::vector<GradientShape> gradient_shapes(const Request& request) {
  const Problem& problem = request.problem;
  const bool mirrored = problem.is_unit_stride() && problem.group_filters() < problem.group_channels();
  std::vector<GradientShape> shapes;
  for (const View& form :
       reduction_forms(View(problem, mirrored, request.alignment.x, request.alignment.y), kMaxWarpTiles * kPlainTile))
    add_teams(request, form, mirrored, shapes);
  return shapes;
}

}  // namespace convprim::thin
