#include "implicit_gemm/thin/patch.h"

#include <algorithm>
#include <limits>

namespace convprim::thin {
namespace {

constexpr int kBankSlots = 8;  // the slots that span the banks once

int floor_log2(int value) { return 31 - __builtin_clz(value); }

// The least size that needs no more tiles than `most` does.
int balanced(int64_t total, int most) { return int(ceil_div(total, ceil_div(total, std::max(most, 1)))); }

bool has_whole_lines(const View& view, const Tile& tile) {
  const Window &width = view.axes[kWidth], &height = view.axes[kHeight];
  const auto is_identity = [](const Window& window) {
    return window.size == 1 && window.step == 1 && window.first == 0;
  };
  return is_identity(width) && is_identity(height) && tile.size[kWidth] == width.input && width.rows == width.input &&
         view.input.pixel[kHeight] == width.input;
}

// Whether an axis whose inputs are `pixels` long ends, and is cut into tiles, at multiples of `run` pixels.
bool cuts_at_runs(const Window& window, int tile_rows, int pixels, int run) {
  return window.input * pixels % run == 0 && (tile_rows == window.rows || tile_rows * window.step * pixels % run == 0);
}

// The longest run of pixels that can be read as one vector.
void choose_run(const View& view, const Tile& tile, PatchShape& shape) {
  const Window &width = view.axes[kWidth], &height = view.axes[kHeight];
  if (width.pitch != 1) return;
  Strides flat = view.input;
  flat.pixel[kHeight] = 0;
  for (int run = kItemSlots; run > 1; run /= 2) {
    const bool by_line = cuts_at_runs(width, tile.size[kWidth], 1, run) &&
                         has_vectors(view.input, kWidth, run, view.element_bytes, view.input_alignment);
    shape.is_flat = !by_line && has_whole_lines(view, tile) &&
                    cuts_at_runs(height, tile.size[kHeight], width.input, run) &&
                    has_vectors(flat, kWidth, run, view.element_bytes, view.input_alignment);
    if (by_line || shape.is_flat) {
      shape.vector = run;
      shape.lead = width.first & (run - 1);
      return;
    }
  }
}

void choose_loader(const View& view, const Tile& tile, int units, int channel_step, PatchShape& shape) {
  if (view.folded() > 1) {
    shape.loader = Loader::kFolded;
    return;
  }
  constexpr int kWordBytes = 4;
  for (const int bytes : {kUnitBytes, kWordBytes}) {
    const int run = bytes / view.element_bytes;
    if (run > 1 && channel_step % run == 0 && view.bundle_inputs() % run == 0 &&
        has_vectors(view.input, kAxes, run, view.element_bytes, view.input_alignment)) {
      shape.loader = Loader::kChannels;
      shape.vector = bytes;
      const int pieces = units * kUnitBytes / bytes;
      shape.lane_bits = std::min(floor_log2(pieces + pieces / 3), bytes == kUnitBytes ? 3 : 5);
      return;
    }
  }
  choose_run(view, tile, shape);
  shape.lane_bits = std::min(floor_log2(shape.vector), floor_log2(ceil_div(units * shape.vector, 3)));
}

}  // namespace

int64_t Tile::count(const View& view) const {
  int64_t count = 1;
  for (int axis = kImage; axis < kAxes; ++axis) count *= ceil_div(view.axes[axis].rows, size[axis]);
  return count;
}

Tile choose_tile(const View& view, int rows, int granule, double point_cost, int side) {
  const Window *axes = view.axes, &width = axes[kWidth];
  // Lines are read, and written, in whole sectors: the ends of a line cost about this many points more.
  const int line_points = view.input.pixel[kWidth] == 1 ? 2 * kUnitBytes / view.element_bytes / width.pitch : 1;
  Tile best;
  double least = std::numeric_limits<double>::infinity();
  for (int most = rows;; most = 1 << floor_log2(most - 1)) {
    Tile tile;
    most = std::min(most, width.rows);
    tile.size[kWidth] =
        most == width.rows ? most : std::min(most, round_up(balanced(width.rows, most), 2 * kBankSlots));
    const int lines = rows / tile.size[kWidth];
    for (int depth = 1; depth <= std::min(lines / side, 2 * axes[kDepth].rows - 1); depth *= 2) {
      tile.size[kDepth] = balanced(axes[kDepth].rows, depth);
      tile.size[kHeight] = side * balanced(axes[kHeight].rows / side, lines / tile.size[kDepth] / side);
      tile.size[kImage] = balanced(axes[kImage].rows, lines / (tile.size[kDepth] * tile.size[kHeight]));
      double points = width.points(tile.size[kWidth]) + line_points;
      for (int axis = kImage; axis < kWidth; ++axis) points *= axes[axis].points(tile.size[axis]);
      // A tile that is not full still costs a block, so it pays for half of the rows that it lacks.
      const double cost =
          double(tile.count(view)) * (0.5 * (round_up(tile.rows(), granule) + rows) + point_cost * points);
      if (cost < least) {
        least = cost;
        best = tile;
      }
    }
    if (most <= 2 * kBankSlots) return best;
  }
}

bool has_vectors(const Strides& strides, int axis, int run, int element_bytes, int alignment) {
  if (alignment < run * element_bytes) return false;
  for (int other = kImage; other <= kAxes; ++other) {
    const int stride = other == kAxes ? strides.channel : strides.pixel[other];
    if (other == axis ? stride != 1 : stride % run != 0) return false;
  }
  return true;
}

PatchShape::PatchShape(const View& view, const Tile& tile, int units, int channel_step) {
  for (int axis = kImage; axis < kAxes; ++axis) points[axis] = view.axes[axis].points(tile.size[axis]);
  choose_loader(view, tile, units, channel_step, *this);
  const int row_points = view.axes[kWidth].row_points;
  section_bits = std::min(__builtin_ctz(row_points), 2);
  section_slots = ceil_div(points[kWidth], 1 << section_bits);
  int slots = section_slots << section_bits;
  // Pads a line so that the rows of the next one go on through the banks where its own end.
  const int line_end = tile.size[kWidth] * (row_points >> section_bits);
  for (int pad = 0; pad < kBankSlots && tile.size[kHeight] > 1 && tile.size[kWidth] % kWarpLanes != 0; ++pad) {
    if (((slots + pad) * view.axes[kHeight].row_points - line_end) % kBankSlots != 0) continue;
    if (tile.size[kWidth] % kBankSlots != 0 || view.output.channel != 1) slots += pad;
    break;
  }
  slot_strides[kWidth] = 1;
  for (int axis = kHeight; axis >= kImage; --axis) {
    slot_strides[axis] = slots;
    slots *= points[axis];
  }
  // The lanes that store to different planes at once must meet different banks.
  const int skew = loader == Loader::kChannels && vector == kUnitBytes && lane_bits > 0 ? kBankSlots >> lane_bits : 1;
  plane_slots = round_up(slots + skew, 2 * skew) - skew;
  if (is_flat) {
    points[kWidth] *= points[kHeight];
    points[kHeight] = 1;
  }
  runs = loader == Loader::kFolded ? points[kWidth]
                                   : ceil_div(lead + points[kWidth], loader == Loader::kPixels ? vector : kItemSlots);
}

Patch::Patch(const View& view, const Tile& tile, const PatchShape& shape) : PatchShape(shape), strides(view.input) {
  for (int axis = kImage; axis < kAxes; ++axis) {
    const Window& window = view.axes[axis];
    size[axis] = window.input;
    first[axis] = window.first;
    tile_step[axis] = tile.size[axis] * window.step;
    pitch[axis] = window.pitch;
    items[axis] = Divisor(axis == kWidth ? runs : points[axis]);
    row_slots[axis] = axis == kWidth ? window.row_points >> section_bits : window.row_points * slot_strides[axis];
    jump_points[axis] = window.jump_points;
    jumps[axis] = Divisor(window.jumps);
    fold[axis] = window.fold;
    spacing[axis] = window.spacing;
  }
  if (is_flat) {
    flat_step = tile_step[kHeight] * size[kWidth];
    size[kWidth] *= size[kHeight];
    tile_step[kHeight] = 0;
  }
  std::fill_n(elements, kMaxFoldElements, FoldedElement{0, ~0U});
  if (loader != Loader::kFolded) return;
  FoldedElement* element = elements;
  for (int line = 0; line < fold[kHeight]; ++line) {
    for (int column = 0; column < fold[kWidth]; ++column) {
      const int offset =
          line * spacing[kHeight] * strides.pixel[kHeight] + column * spacing[kWidth] * strides.pixel[kWidth];
      for (int channel = 0; channel < view.bundle_inputs(); ++channel)
        *element++ = {offset + channel * strides.channel, 1U << column | 1U << (kMaxFoldWidth + line)};
    }
  }
}

View pointwise_output(const View& view) {
  View plain = view;
  for (Window& window : plain.axes) {
    window = Window{window.output, window.output};
    window.rows = window.output;
  }
  std::swap(plain.group_inputs, plain.group_outputs);
  std::swap(plain.input, plain.output);
  std::swap(plain.input_alignment, plain.output_alignment);
  return plain;
}

}  // namespace convprim::thin
