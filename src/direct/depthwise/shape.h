// A depthwise problem as one core sees it, before a tile is chosen.
#pragma once
#include "core/solver.h"
#include "direct/depthwise/arguments.h"

namespace convprim::depthwise {

// Along each of the five axes, a tile is a whole number of units. A *cell* is one output of every stride phase (for the
// banded core's columns, one octet). A unit is a cell, or along the slide axis `interleave` strips of cells.
struct Extent {
  int in_size = 1, out_size = 1;
  int in_cell = 1, out_cell = 1;
  int in_unit = 1, out_unit = 1;
  int interleave = 1;
  int lead = 0, span = 1;  // the first unit reads `span` inputs, from -lead
  int units = 1;           // that cover the axis
  int grain = 1;           // tiles of a multiple of this many units start on whole chunks and pooling windows

  int in_extent(int tile_units) const { return span + (tile_units - 1) * in_unit; }
};

// One axis's part in a segment.
struct Term {
  int in, tap, taps, band;
};

struct AxisTerms {
  int phases = 1;
  int phase_out = 1;  // the outputs from one phase's first to the next's
  int ends[kMostPhases] = {};
  Term terms[kMostSegments];

  int count() const { return ends[phases - 1]; }
};

struct Shape {
  Problem problem;
  Core core;
  int strip;
  Tensor in, out;
  bool pools;  // `out` then has the pooled tensor's strides
  int in_alignment, out_alignment, w_alignment;
  int bytes;         // of an element
  int order[kRank];  // the axes in memory order, innermost first
  int multiplier;    // filters for each channel of x
  int slide = kH;
  int in_chunk, out_chunk;  // the elements that the alignment of the innermost axis lets move at once

  Extent extents[kRank];
  AxisTerms axes[kSpatialRank];
  int tap_step = 1;  // between a segment's taps, along the slide axis
  Band band;

  bool is_backward_data() const { return problem.pass == Pass::kBackwardData; }
  bool is_backward_filter() const { return problem.pass == Pass::kBackwardFilter; }
  int phase_count() const { return axes[0].phases * axes[1].phases * axes[2].phases; }
  int segment_count() const {
    return axes[0].count() * axes[1].count() * axes[2].count() * (is_backward_data() ? multiplier : 1);
  }
  int longest_segment() const;
};

// The layout that the kernels would read.
inline Layout layout_of(const Problem& problem) {
  return (problem.pass == Pass::kBackwardData ? problem.y : problem.x).nearest_layout();
}

Refusal describe(const Request& request, Core core, int strip, Shape& shape);

}  // namespace convprim::depthwise
