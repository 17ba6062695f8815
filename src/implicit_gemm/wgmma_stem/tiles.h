// What the plans of implicit_gemm.hopper_stem share: a layer's geometry, and the tiles that they try.
#pragma once
#include <vector>

#include "implicit_gemm/wgmma_stem/model.h"

namespace convprim::wgmma_stem {

constexpr int kHeights[] = {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 24, 32};
constexpr Refusal kNoRoom = "needs a patch that fits shared memory";

// A mirrored layer has y for its narrow tensor, and its taps in reverse.
inline Geometry geometry_of(const Problem& problem, bool is_mirrored) {
  const Tensor &narrow = is_mirrored ? problem.y : problem.x, &wide = is_mirrored ? problem.x : problem.y;
  auto window = [&](int dim) {
    const Axis& axis = problem.axes[dim - kD];
    return WindowAxis{int(narrow.dims[dim]),
                      int(wide.dims[dim]),
                      int(axis.taps),
                      int(axis.stride),
                      int(is_mirrored ? axis.taps - 1 - axis.pad : axis.pad),
                      int(narrow.strides[dim]),
                      int(wide.strides[dim])};
  };
  Geometry geometry{window(kD),
                    window(kH),
                    window(kW),
                    Divisor(narrow.dims[kC]),
                    int(wide.dims[kC]),
                    int(narrow.strides[kN]),
                    int(narrow.strides[kC]),
                    int(wide.strides[kN]),
                    int(wide.strides[kC])};
  geometry.planes = Divisor(geometry.depth.wide);
  return geometry;
}

inline void set_tile_width(Geometry& geometry, int width) {
  constexpr int kLanes = kVectorBytes / 2;
  geometry.tile_columns = Divisor(width);
  geometry.patch_run = ((width - 1) * geometry.columns.stride + geometry.columns.taps) * geometry.channels.value;
  geometry.row_vectors = Divisor(ceil_div(geometry.patch_run + kLanes - 1, kLanes));
  geometry.patch_pitch = geometry.copies_vectors
                             ? geometry.row_vectors.value * kVectorBytes
                             : round_up((geometry.skew + geometry.patch_run) * geometry.element_step, 4);
}

// It follows the width, and `across`. False if the patch is out of all proportion.
inline bool set_tile_height(Geometry& geometry, int64_t batch, int height, int down) {
  geometry.tile_rows = height;
  geometry.down = Divisor(down);
  geometry.patch_rows = (height - 1) * geometry.rows.stride + geometry.rows.taps;
  geometry.tiles = int(batch) * geometry.planes.value * down * geometry.across.value;
  return int64_t(geometry.depth.taps) * geometry.patch_rows * geometry.patch_pitch <= 1 << 20;
}

// Calls visit() for each size of tile that is worth trying, as long as it returns true for the lower ones. Tiles are as
// even as their number allows, and their width is a multiple of `unit`.
template <class Visit>
void for_each_tile(Geometry& geometry, int64_t batch, int unit, const Visit& visit) {
  constexpr int kMostPixels = 4096;
  const WindowAxis &rows = geometry.rows, &columns = geometry.columns;
  for (const int width : {64, 256, 1024}) {
    geometry.across = Divisor(ceil_div(columns.wide, width));
    const int even = round_up(ceil_div(columns.wide, geometry.across.value), geometry.across.value > 1 ? 16 : unit);
    set_tile_width(geometry, even);
    for (const int height : kHeights)
      if (height > rows.wide || height * even > kMostPixels ||
          !set_tile_height(geometry, batch, height, ceil_div(rows.wide, height)) || !visit())
        break;
    if (width >= columns.wide) break;
  }
}

// Whether each `run` neighbours along a row are one aligned vector.
inline bool has_runs_of_pixels(const Geometry& geometry, int run) {
  return geometry.columns.wide_stride == 1 &&
         (geometry.wide_image | geometry.wide_channel | geometry.depth.wide_stride | geometry.rows.wide_stride |
          geometry.columns.wide) %
                 run ==
             0;
}

inline bool has_runs_of_filters(const Geometry& geometry, int run) {
  return geometry.wide_channel == 1 && (geometry.filters | geometry.wide_image | geometry.depth.wide_stride |
                                        geometry.rows.wide_stride | geometry.columns.wide_stride) %
                                               run ==
                                           0;
}

Refusal plan_data(const Request& request, std::vector<Plan>& plans);
Refusal plan_filter(const Request& request, bool is_mirrored, std::vector<Plan>& plans);

}  // namespace convprim::wgmma_stem
