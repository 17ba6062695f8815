#include "direct/depthwise/box.h"

#include <algorithm>
#include <cstdlib>

namespace convprim::depthwise {
namespace {

// Folds whole inner sides into the next wherever both memories run straight on. Returns the innermost that is left.
int merge_inner_sides(Spans& spans, int bytes) {
  int inner = 0;
  for (; inner < kRank - 1; ++inner) {
    Span &side = spans.sides[inner], &next = spans.sides[inner + 1];
    const int64_t run = side.size * bytes;
    const bool is_whole = side.step == 0 && side.lead == 0 && side.extent == side.size;
    const bool runs_on =
        (next.size == 1 || next.global_stride == run) && (next.extent == 1 || next.shared_stride == run);
    const bool is_contiguous = side.size == 1 || (side.global_stride == bytes && side.shared_stride == bytes);
    if (!is_whole || !runs_on || !is_contiguous || run * next.size > INT32_MAX) break;
    next = {next.size * side.size, next.extent * side.size, next.step * side.size, next.lead * side.size, bytes, bytes};
    side = {};
  }
  return inner;
}

// Makes the inner side count chunks, and returns their size.
int choose_chunk(Spans& spans, int inner, int bytes, int alignment, int shared_offset) {
  Span& run = spans.sides[inner];
  if (run.global_stride != bytes || run.shared_stride != bytes) return bytes;
  int64_t bits = alignment | shared_offset | (run.size | run.extent | run.step | run.lead) * bytes;
  for (int i = inner + 1; i < kRank; ++i)
    bits |= spans.sides[i].global_stride | (spans.sides[i].extent > 1 ? spans.sides[i].shared_stride : 0);
  const int64_t chunk = std::max<int64_t>(bits & -bits, bytes), elements = chunk / bytes;
  run = {run.size / elements, run.extent / elements, run.step / elements, run.lead / elements, chunk, chunk};
  return int(chunk);
}

struct WalkChoice {
  int side = 0;
  int64_t spread = 1;
};

// Finding a start costs as much as several steps, so walks should be long, with lanes on neighbouring chunks.
WalkChoice choose_walk(const Spans& spans, int inner, int chunk, int threads) {
  constexpr double kStepsPerStart = 8, kLineBytes = 128;
  int64_t chunks = 1;
  for (const Span& side : spans.sides) chunks *= side.extent;
  WalkChoice best;
  double least = 0;
  for (int i = inner; i < kRank; ++i) {
    const int64_t extent = spans.sides[i].extent, others = chunks / extent;
    const int64_t least_spread = i == inner ? int64_t(kLineBytes) / chunk : 1;
    const int64_t spread = std::min(std::max(threads / others, least_spread), extent);
    const int64_t starts = others * spread, steps = ceil_div(extent, spread);
    const int64_t run = (i == inner ? spread : spans.sides[inner].extent) * chunk;
    // Short runs that are not neighbours cost more requests.
    const double scatter = i == inner + 1 && spread == 1 ? 1 + kLineBytes / 8 / double(run) : 1;
    const int64_t warps = ceil_div(starts, kWarp) + ceil_div(starts, threads) * threads / kWarp;
    const double cost = double(warps) * (kStepsPerStart + double(steps) * scatter);
    if (i == inner || cost < least) {
      best = {i, spread};
      least = cost;
    }
  }
  return best;
}

}  // namespace

bool Spans::is_clipped() const {
  return std::any_of(sides, sides + kRank, [](const Span& side) { return side.is_clipped(); });
}

Box plan_box(Spans spans, int element_bytes, int alignment, int shared_offset, int threads) {
  for (Span& side : spans.sides) {
    if (!side.is_clipped()) continue;
    shared_offset += int(side.head() * side.shared_stride);
    const int64_t inside = side.inside();
    side.lead -= side.head();
    side.extent = inside;
  }
  const int inner = merge_inner_sides(spans, element_bytes);
  Box box;
  box.shared_offset = shared_offset;
  box.chunk = choose_chunk(spans, inner, element_bytes, alignment, shared_offset);
  const WalkChoice walk = choose_walk(spans, inner, box.chunk, threads);
  box.starts = 1;
  for (int i = 0; i < kRank; ++i) {
    const Span& span = spans.sides[i];
    const Divisor spread(i == walk.side ? walk.spread : span.extent);
    box.sides[i] = {spread,         int(span.size),          int(span.step),
                    int(span.lead), int(span.global_stride), int(span.shared_stride)};
    box.starts *= spread.value;
  }
  const Span& walked = spans.sides[walk.side];
  box.walk_side = walk.side;
  box.walk_extent = int(walked.extent);
  box.walk_size = int(walked.size);
  box.walk_step = int(walk.spread);
  box.walk_shared_stride = int(walk.spread * walked.shared_stride);
  box.walk_global_stride = walk.spread * walked.global_stride;
  return box;
}

}  // namespace convprim::depthwise
