#include "implicit_gemm/thin/data_tiling.h"

#include <algorithm>

#include "core/solver.h"
#include "implicit_gemm/thin/forms.h"
#include "implicit_gemm/thin/model.h"

namespace convprim::thin {
namespace {

// Fitted to timings on an H100.
constexpr double kPieceInstructions = 265;
constexpr double kStagedInstructions = 37.7;
constexpr double kStagedWavefronts = 1.28;
constexpr double kStepInstructions = 34.1;
constexpr double kFilterSectorShare = 0.326;
constexpr double kGatherStart = 1.82;

constexpr int kPixelRun = 4;
// Of the packed filter, which zeros can make hundreds of times larger than the given one.
constexpr int64_t kMostFilterBytes = 1 << 30;

// Whether every four rows of every tile are one aligned run of the output.
bool has_pixel_runs(const View& view, const Tile& tile) {
  const Window &width = view.axes[kWidth], &height = view.axes[kHeight];
  const auto has_runs = [&](const Strides& strides) {
    return has_vectors(strides, kWidth, kPixelRun, view.element_bytes, view.output_alignment);
  };
  if (width.phases > 1) return false;
  if (width.output % kPixelRun == 0 && tile.size[kWidth] % kPixelRun == 0 && has_runs(view.output)) return true;
  Strides flat = view.output;
  flat.pixel[kHeight] = 0;
  return height.phases == 1 && tile.size[kWidth] == width.output && view.output.pixel[kHeight] == width.output &&
         tile.size[kHeight] * width.output % kPixelRun == 0 && height.output * width.output % kPixelRun == 0 &&
         has_runs(flat);
}

void choose_store(GatherShape& shape, bool pools) {
  const View& view = shape.view;
  shape.store = pools ? Store::kMaxima : has_pixel_runs(view, shape.tile) ? Store::kPixels : Store::kStaged;
  shape.store_run = 1;
  for (int run = view.unit_elements(); run >= 4; run /= 2) {
    if (shape.strip_tiles % (run / 2) == 0 && view.bundle_outputs() % run == 0 &&
        has_vectors(view.output, kAxes, run, view.element_bytes, view.output_alignment)) {
      shape.store = pools ? Store::kMaxima : Store::kChannels;
      shape.store_run = run;
      return;
    }
  }
}

double estimate(const Request& request, const GatherShape& shape) {
  const View& view = shape.view;
  const bool split = view.element_bytes == 4 && request.problem.math != Math::kTf32;
  const double pieces = shape.pieces(), steps = shape.chunks * shape.chunk_steps(), tiles = shape.strip_tiles;
  BlockCost cost;
  cost.add_loads(view, shape.patch, shape.patch_units(), shape.warps, shape.chunks);
  cost.products = pieces * steps * 4 * tiles * (split ? 2 : 1);
  cost.instructions +=
      cost.products + pieces * (kPieceInstructions + steps * (kStepInstructions + (split ? 48 + 22 * tiles : 0)));
  const bool conflicts = view.axes[kWidth].row_points >> shape.patch.section_bits != 1 &&
                         (view.axes[kWidth].row_points >> shape.patch.section_bits) % 2 == 0;
  cost.wavefronts += pieces * steps * (16 * (conflicts ? 2 : 1) + 1 + 2 * tiles);
  cost.steps = ceil_div(shape.pieces(), shape.warps) * steps;
  cost.sectors += kFilterSectorShare * shape.slab_strips * steps * tiles * kFragmentBytes / 32;
  const double columns = double(view.bundle_outputs()) * view.phases() / shape.bundle_strips;
  const double written =
      pieces * kWarpRows * columns * view.element_bytes / 32 / (shape.store == Store::kMaxima ? 4 : 1);
  cost.sectors += written;
  // Of a thread, for each of its sums. An activation that is not inline goes through the stage, one element at a time.
  constexpr double kCommonInstructions = 10, kRareInstructions = 90;
  if (request.epilogue.is_smooth())
    cost.instructions +=
        pieces * tiles * 16 *
        (request.epilogue.activation().is_inline(view.element_bytes) ? kCommonInstructions : kRareInstructions);
  // The bytes that one store writes side by side.
  double stretch = 0;
  if (shape.store == Store::kStaged) {
    cost.instructions += pieces * tiles * 16 * kStagedInstructions;
    cost.wavefronts += pieces * tiles * 16 * kStagedWavefronts;
    stretch = view.element_bytes * (view.output.channel == 1
                                        ? std::min<double>(columns, view.bundle_outputs() * view.axes[kWidth].phases)
                                        : std::min(32, shape.tile.size[kWidth]));
    cost.stores = written * 32 / stretch;
  } else {
    stretch = view.element_bytes * (shape.store == Store::kPixels ? std::min(32, shape.tile.size[kWidth])
                                    : shape.store_run == 1        ? 8
                                                           : std::min(4 * shape.store_run, view.bundle_outputs()));
    cost.wavefronts += written * 32 / stretch;
    cost.stores = stretch < 64 ? written * (32 / stretch) * (32 / stretch) / 2 : 0;
  }
  return 2 * kGatherStart + kernel_microseconds(request.device, cost, double(shape.tile.count(view)) * shape.slabs(),
                                                shape.warps, shape.shared_bytes(shape.store == Store::kStaged),
                                                request.problem.bytes());
}

// For one block to walk a reduction without padding. No form of the view has a shorter one.
double least_microseconds(const Request& request, const View& view) {
  BlockCost cost;
  cost.round_trips = 1;
  cost.steps = double(view.jumps()) * view.group_inputs / (view.unit_elements() * kStepUnits);
  return 2 * kGatherStart + kernel_microseconds(request.device, cost, 1, 1, 0, request.problem.bytes());
}

// Completes a shape whose view and strips are set, for blocks of about `warps` warps that take `rounds` pieces each.
void add_shapes(const Request& request, GatherShape shape, int warps, int rounds, std::vector<GatherShape>& shapes) {
  const View& view = shape.view;
  const int row_tiles = warps * rounds / shape.slab_strips, units = view.point_units();
  if (row_tiles == 0) return;
  const int slab_bundles = ceil_div(shape.slab_strips, shape.bundle_strips);
  const double point_cost = 4.0 * slab_bundles * units / (shape.slab_strips * (view.jumps() * units / 2.0 + 4));
  const bool pools = request.pooling != nullptr;
  shape.tile = choose_tile(view, row_tiles * kWarpRows, kWarpRows, point_cost, pools ? 2 : 1);
  if (shape.pieces() * 2 <= warps * rounds && (rounds > 1 || warps > 4)) return;
  shape.warps = ceil_div(shape.pieces(), ceil_div(shape.pieces(), warps));
  choose_store(shape, pools);
  double points = 1;
  for (int axis = kImage; axis < kAxes; ++axis) points *= view.axes[axis].points(shape.tile.size[axis]);
  if (points > kMaxPlaneSlots) return;
  const bool may_chunk = slab_bundles == 1 && shape.pieces() == shape.warps && view.folded() == 1;
  int found = 0;
  for (int most = units; most > 0 && found < 3;
       most = may_chunk && most > 1 ? 1 << (31 - __builtin_clz(most - 1)) : 0) {
    shape.chunks = ceil_div(units, most);
    shape.chunk_units = ceil_div(units, shape.chunks);
    if (shape.filter_bytes() > kMostFilterBytes) continue;
    if (points * shape.patch_units() * kUnitBytes > request.device.shared_bytes) continue;
    shape.patch = PatchShape(view, shape.tile, shape.patch_units(), view.bundle_inputs());
    if (shape.patch.plane_slots > kMaxPlaneSlots || shape.shared_bytes(true) > request.device.shared_bytes) continue;
    const int resident =
        resident_blocks(request.device, shape.warps, shape.shared_bytes(shape.store == Store::kStaged));
    if (resident * shape.warps < 8 && most > 1 && may_chunk) continue;
    shape.microseconds = estimate(request, shape);
    shapes.push_back(shape);
    found += resident == kResidentWarps / shape.warps ? 3 : 1;
  }
}

void add_strips(const Request& request, const View& view, std::vector<GatherShape>& shapes) {
  GatherShape shape{view};
  const int tiles = ceil_div(view.bundle_outputs() * view.phases(), kTileColumns);
  shape.bundle_strips = ceil_div(tiles, kMaxStripTiles);
  shape.strip_tiles = ceil_div(tiles, shape.bundle_strips);
  // An even count lets threads write whole vectors of channels.
  if (shape.strip_tiles == 3 && view.output.channel == 1 && view.bundle_outputs() % 4 == 0) shape.strip_tiles = 4;
  const int most_bundles = view.bundle_inputs() % view.unit_elements() == 0 ? std::min(view.bundles(), 8) : 1;
  for (int strips = 1; strips <= std::min(most_bundles * shape.bundle_strips, 32); ++strips) {
    const int bundles = strips / shape.bundle_strips;
    if (bundles == 0 ? shape.bundle_strips % strips != 0
                     : strips % shape.bundle_strips != 0 || (bundles & (bundles - 1)) != 0)
      continue;
    shape.slab_strips = strips;
    for (const int warps : {4, 8})
      for (const int rounds : {1, 2, 4})
        add_shapes(request, shape, strips % 3 == 0 ? warps / 4 * 3 : warps, rounds, shapes);
  }
}

std::vector<GatherShape> shapes_of(const Request& request) {
  const View plain(request.problem, request.problem.pass == Pass::kBackwardData, request.alignment.x,
                   request.alignment.y);
  std::vector<GatherShape> shapes;
  if (least_microseconds(request, plain) > request.microseconds_to_beat) return shapes;
  constexpr int kSpreads[][2] = {{1, 1}, {2, 1}, {1, 2}, {4, 1}, {2, 2}, {4, 2}};
  for (const auto& [lines, columns] : kSpreads) {
    if (request.pooling != nullptr && lines * columns > 1) break;
    View view = plain;
    Window &height = view.axes[kHeight], &width = view.axes[kWidth];
    if (lines > std::min(height.rows, height.size + 1) || columns > std::min(width.rows, width.size + 1)) continue;
    if ((lines > 1 && height.size == 1) || (columns > 1 && width.size == 1)) continue;
    height.set_phases(height.phases * lines);
    width.set_phases(width.phases * columns);
    if (std::max({view.axes[kDepth].phases, height.phases, width.phases}) > kMaxPhases) continue;
    if (lines * columns > 1 && view.group_outputs * view.phases() > kStripColumns) continue;
    // A phase's channels lie side by side in a channels-last output, and should fill whole sectors.
    const int most_outputs = kStripColumns / (view.output.channel == 1 ? lines * columns : view.phases());
    for (const View& form : reduction_forms(view, most_outputs)) add_strips(request, form, shapes);
  }
  return shapes;
}

}  // namespace

std::vector<GatherShape> gather_shapes(const Request& request) {
  if (request.pooling == nullptr) return shapes_of(request);
  return shapes_of(request.inner(request.pooling->covered(request.problem)));
}

}  // namespace convprim::thin
